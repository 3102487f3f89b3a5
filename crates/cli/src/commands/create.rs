//! `berth create`.

use anyhow::{Context, Result, bail};
use berth_api::condition::{READY, TUNNEL_READY};
use berth_api::tenant::Exposure;
use berth_api::version::Version;
use berth_api::{TenantCluster, WorkerPool, without_empty_fields};
use berth_plan::objects::{Key, Object, drift, is_terminating, kind};
use serde_json::json;

use crate::output::Data;
use crate::target::{Global, Target};

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// The Kubernetes version, such as v1.34.3
    #[arg(long)]
    version: Option<Version>,
    /// How many virtual workers it gets, in a pool of the same name
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=1000))]
    workers: u16,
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
    let all = [Exposure::Gateway, Exposure::NodePort, Exposure::LoadBalancer, Exposure::ClusterIP];
    let named = all.into_iter().find(|it| format!("{it:?}").eq_ignore_ascii_case(&text.replace('-', "")));
    named.context("expected Gateway, NodePort, LoadBalancer or ClusterIP")
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        if self.dry_run {
            let documents = self.resources(global.namespace.as_deref()).into_iter().map(|it| it.body).collect();
            return self.output.unwrap_or_default().print_documents(documents);
        }
        if let Some(version) = self.version.filter(|_| global.sandbox) {
            version
                .to_string()
                .parse::<berth_sandbox::Version>()
                .context("the sandbox has no images of that version")?;
        }
        let target = global.target().await?;
        target.require_berth().await?;
        for resource in self.resources(Some(&target.namespace)) {
            create(&target, &resource).await?;
        }
        if !self.no_wait {
            let next_step =
                || format!("{} is not ready; `{} describe {}` shows more", self.name, global.invocation(), self.name);
            self.wait(&target).await.with_context(next_step)?;
            self.welcome(global, &target).await?;
        }
        match self.output {
            Some(format) => format.print_resource(&target.tenant(&self.name).await?),
            None => Ok(()),
        }
    }

    /// With only what the user chose, so that they are fit to keep in git.
    fn resources(&self, namespace: Option<&str>) -> Vec<Object> {
        let spec = json!({
            "version": self.version.map(|version| version.to_string()),
            "replicas": self.replicas,
            "storage": self.datastore.as_ref().map(|name| json!({ "dataStore": name })),
            "endpoint": self.expose.map(|exposure| json!({ "type": exposure })),
        });
        let key = |kind| Key { kind, namespace: namespace.map(str::to_owned), name: self.name.clone() };
        let tenant = Object::verbatim(key(kind::TENANT_CLUSTER), without_empty_fields(json!({ "spec": spec })));
        let pool = (self.workers > 0).then(|| pool(key(kind::WORKER_POOL), &self.name, self.workers));
        [tenant].into_iter().chain(pool).collect()
    }

    async fn wait(&self, target: &Target) -> Result<()> {
        target.wait_until::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, &self.name), &[READY]).await?;
        if self.workers > 0 {
            target.wait_until::<WorkerPool>(&target.key(kind::WORKER_POOL, &self.name), &[READY]).await?;
            target
                .wait_until::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, &self.name), &[READY, TUNNEL_READY])
                .await?;
        }
        Ok(())
    }

    async fn welcome(&self, global: &Global, target: &Target) -> Result<()> {
        let (name, berth) = (&self.name, global.invocation());
        let status = target.tenant(name).await?.status.unwrap_or_default();
        let (version, endpoint) = (status.version.unwrap_or_default(), status.endpoint.unwrap_or_default());
        eprintln!("Tenant {name} is ready: Kubernetes {version} at {endpoint}\n");
        let image = if target.sandbox.is_some() { "sandbox.local/busybox" } else { "busybox" };
        if self.workers > 0 {
            eprintln!("  Run a pod:      {berth} connect {name} -- kubectl run shell -it --rm --image={image}");
        } else {
            eprintln!("  Add a worker:   {berth} scale {name} --workers 1");
        }
        eprintln!("  Open a shell:   {berth} connect {name}");
        eprintln!("  Get a config:   {berth} kubeconfig {name}");
        if target.sandbox.as_ref().is_some_and(|sandbox| !sandbox.uplink) {
            let berth = crate::output::program_name();
            eprintln!(
                "\nThe sandbox has no way out. To pull public images, run `{berth} sandbox up --uplink`; tenants are kept."
            );
        }
        Ok(())
    }
}

pub fn pool(key: Key, tenant: &str, workers: u16) -> Object {
    Object::verbatim(key, json!({ "spec": { "cluster": tenant, "replicas": workers, "virtual": {} } }))
}

/// What already exists as it was asked for is fine, so that a command which was interrupted can be run again.
pub async fn create(target: &Target, resource: &Object) -> Result<()> {
    let key = &resource.key;
    match target.cluster.create(resource).await {
        Err(error) if error.has_code(409) => {}
        created => return Ok(created.map(drop)?),
    }
    let found = target.cluster.get(key).await?.unwrap_or_default();
    if is_terminating(&found) {
        bail!("{key} is still being deleted: wait for that, or choose another name");
    }
    if !drift::is_current(&resource.body["spec"], &found["spec"]) {
        bail!("{key} exists with other settings: choose another name, or change it");
    }
    eprintln!("{key} exists already.");
    Ok(())
}
