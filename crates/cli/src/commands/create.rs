//! `berth create`.

use anyhow::{Context, Result};
use berth_api::tenant::Exposure;
use berth_api::version::Version;
use berth_client::choices::EXPOSURES;
use berth_client::create::TenantRequest;

use crate::output::Data;
use crate::target::{Global, Target};

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// The Kubernetes version, such as v1.37.2
    #[arg(long)]
    version: Option<Version>,
    /// How many workers it gets, in a pool of the same name [with --shared: 1]
    #[arg(long, default_value_t = 0, default_value_if("shared", "true", "1"), value_parser = clap::value_parser!(u16).range(..=1000))]
    workers: u16,
    /// Run its pods as pods of the management cluster, and not in virtual workers
    #[arg(long)]
    shared: bool,
    /// How many control-plane pods it gets [default: 1]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=15))]
    replicas: Option<u16>,
    /// How its API is reached: Gateway, NodePort, LoadBalancer or ClusterIP [default: Gateway]
    #[arg(long, value_name = "TYPE", value_parser = parse_exposure)]
    expose: Option<Exposure>,
    /// Keep its data in this DataStore, and not in an etcd of its own
    #[arg(long, value_name = "NAME")]
    datastore: Option<String>,
    /// Print the resources, and create nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the resources exist
    #[arg(long)]
    no_wait: bool,
    /// Print the resulting tenant as data
    #[arg(short, long)]
    output: Option<Data>,
}

fn parse_exposure(text: &str) -> Result<Exposure> {
    let named = EXPOSURES.into_iter().find(|it| format!("{it:?}").eq_ignore_ascii_case(&text.replace('-', "")));
    named.context("expected Gateway, NodePort, LoadBalancer or ClusterIP")
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let tenant = TenantRequest {
            name: self.name.clone(),
            version: self.version,
            workers: self.workers,
            is_shared: self.shared,
            replicas: self.replicas,
            exposure: self.expose,
            data_store: self.datastore.clone(),
        };
        if self.dry_run {
            let documents = tenant.resources(global.namespace.as_deref()).into_iter().map(|it| it.body).collect();
            return self.output.unwrap_or_default().print_documents(documents);
        }
        let target = global.target().await?;
        target.require_images(self.version)?;
        tenant.create(&target).await?;
        if !self.no_wait {
            let next_step =
                || format!("{} is not ready; `{} describe {}` shows more", self.name, global.invocation(), self.name);
            tenant.wait(&target).await.with_context(next_step)?;
            self.welcome(global, &target).await?;
        }
        match self.output {
            Some(format) => format.print_resource(&target.tenant(&self.name).await?),
            None => Ok(()),
        }
    }

    async fn welcome(&self, global: &Global, target: &Target) -> Result<()> {
        let (name, berth) = (&self.name, global.invocation());
        let status = target.tenant(name).await?.status.unwrap_or_default();
        let (version, endpoint) = (status.version.unwrap_or_default(), status.endpoint.unwrap_or_default());
        eprintln!("Tenant {name} is ready: Kubernetes {version} at {endpoint}\n");
        let sandbox = target.sandbox_behind();
        let image = if sandbox.is_some() { "sandbox.local/busybox" } else { "busybox" };
        if self.workers > 0 {
            eprintln!("  Run a pod:      {berth} connect {name} -- kubectl run shell -it --rm --image={image}");
        } else {
            eprintln!("  Add a worker:   {berth} scale {name} --workers 1");
        }
        eprintln!("  Open a shell:   {berth} connect {name}");
        eprintln!("  Get a config:   {berth} kubeconfig {name}");
        if sandbox.is_some_and(|sandbox| !sandbox.uplink) {
            let berth = crate::output::program_name();
            eprintln!(
                "\nThe sandbox cannot reach the internet. To pull public images, run `{berth} sandbox up --uplink`; tenants are kept."
            );
        }
        Ok(())
    }
}
