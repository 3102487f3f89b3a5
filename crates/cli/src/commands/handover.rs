//! `berth import`, `move` and `export`.

use std::io::IsTerminal;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use berth_api::TenantCluster;
use berth_api::address::HostPort;
use berth_client::Target;
use berth_client::handover::export::ToKubeadm;
use berth_client::handover::import::{FromKubeadm, RETIRED};
use berth_client::handover::relocation::Relocation;
use berth_kube::Query;
use berth_plan::objects::Typed;
use futures::{StreamExt, stream};
use serde_json::json;

use super::backup::StorageChoice;
use crate::output::{self, harmless};
use crate::target::Global;

const HANDED_OVER: &str = "it is handed over already, so run the command without --cancel to finish";

#[derive(clap::Args)]
struct Mode {
    /// Change nothing, and list all that stands in the way
    #[arg(long)]
    check: bool,
    /// Turn back a try that was interrupted before its handover
    #[arg(long, conflicts_with = "check")]
    cancel: bool,
}

#[derive(clap::Args)]
pub struct Import {
    /// The name of the new tenant
    name: String,
    /// Import the cluster whose control plane runs on this machine
    #[arg(long, required = true)]
    from_kubeadm: bool,
    /// Keep its data in this DataStore, and not in an etcd of its own
    #[arg(long, value_name = "NAME")]
    datastore: Option<String>,
    #[command(flatten)]
    mode: Mode,
}

impl Import {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (target, name) = (global.target().await?, &self.name);
        let storage = self.datastore.map(|store| json!({ "dataStore": store }));
        let import = FromKubeadm::new(&target, name, storage).await?;
        if self.mode.check {
            import.check().await?;
            eprintln!("The cluster can be imported as {name}.");
        } else if self.mode.cancel {
            ensure!(import.turn_back().await?, HANDED_OVER);
            eprintln!("The cluster runs as before.");
        } else {
            import.run().await?;
            eprintln!(
                "The cluster is now tenant {name}. This machine leads its old address there, so keep it running."
            );
            eprintln!("The old control plane's pods are in {RETIRED}, and its etcd's data stays where it was.");
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Move {
    #[arg(required_unless_present = "all")]
    name: Option<String>,
    /// The kubeconfig's context of the management cluster that it goes to
    #[arg(long, value_name = "CONTEXT")]
    to_context: String,
    /// Move every tenant of the management cluster, or with --namespace of that namespace
    #[arg(long, conflicts_with = "name")]
    all: bool,
    /// How many of them move at a time
    #[arg(long, default_value_t = 3, requires = "all", value_parser = clap::value_parser!(u16).range(1..=50))]
    at_once: u16,
    /// Where the old gateway reaches the new one, if not where that one's machines do
    #[arg(long, value_name = "HOST:PORT")]
    gateway: Option<HostPort>,
    #[command(flatten)]
    storage: StorageChoice,
    #[command(flatten)]
    mode: Mode,
}

impl Move {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (from, to) = (global.target().await?, global.in_context(&self.to_context).await?);
        if let Some(name) = &self.name {
            return Box::pin(self.one(&from, &to, (&from.namespace, name))).await;
        }
        let query = global.namespace.as_deref().map(Query::within).unwrap_or_default();
        let mut tenants: Vec<TenantCluster> = from.cluster.all(query).await?;
        let here: Vec<TenantCluster> = to.cluster.all(query).await?;
        // One that has left for this cluster may not have been started yet.
        let has_gone_there = |tenant: &TenantCluster| {
            let departure = tenant.record().and_then(|record| record.departure.as_ref());
            let is_its = |other: &&TenantCluster| other.metadata.uid.as_ref() == departure.map(|it| &it.receiver);
            !self.mode.check && !self.mode.cancel && here.iter().any(|other| is_its(&other))
        };
        tenants.retain(|tenant| !tenant.is_handed_over() || has_gone_there(tenant));
        let one = async |tenant: &TenantCluster| {
            let outcome = Box::pin(self.one(&from, &to, (tenant.namespace_name(), tenant.name()))).await;
            outcome
                .inspect_err(|error| eprintln!("error: {}/{}: {error:#}", tenant.namespace_name(), tenant.name()))
                .is_ok()
        };
        let outcomes: Vec<_> = stream::iter(&tenants).map(one).buffer_unordered(self.at_once.into()).collect().await;
        let failed = outcomes.iter().filter(|has_worked| !**has_worked).count();
        ensure!(failed == 0, "{failed} of {} tenants failed", tenants.len());
        Ok(())
    }

    async fn one(&self, from: &Target, to: &Target, (namespace, name): (&str, &str)) -> Result<()> {
        let [from, to] = &[from, to].map(|target| Target { namespace: namespace.into(), ..target.clone() });
        let (storage, gateway) = (self.storage.spec().map(|storage| json!(storage)), self.gateway.clone());
        let (relocation, context) = (Relocation { from, to, name, storage, gateway }, &self.to_context);
        if self.mode.check {
            Box::pin(relocation.check()).await?;
            eprintln!("Tenant {namespace}/{name} can be moved to {context}.");
        } else if self.mode.cancel {
            ensure!(!Box::pin(relocation.turn_back()).await?.is_handed_over(), HANDED_OVER);
            eprintln!("Tenant {namespace}/{name} stays where it is.");
        } else {
            let status = Box::pin(relocation.run()).await?.status.unwrap_or_default();
            eprintln!(
                "Tenant {namespace}/{name} runs in {context}. The old gateway forwards its names until it is deleted there."
            );
            match status.nodes.and_then(|nodes| nodes.hosts_line).map_or(status.gateway, |_| None) {
                Some(route) => {
                    let names = [route.names.users(), route.names.nodes(), route.names.tunnel()];
                    let names = harmless(&[&names[..], &route.custom_names].concat().join(", "));
                    eprintln!("Before that, point these at the new gateway: {names}");
                }
                None => eprintln!(
                    "Before that, fetch new kubeconfigs, and run `berth join-command --move` for its machines."
                ),
            }
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Export {
    name: String,
    /// A new or empty directory. It gets the tenant's keys and data, not encrypted
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// The IP address of the machine that is to run the control plane
    #[arg(long, value_name = "IP")]
    address: IpAddr,
    /// Do not ask on a terminal
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    mode: Mode,
}

impl Export {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (target, name, directory) = (global.target().await?, &self.name, self.to.display());
        let export = ToKubeadm { from: &target, name, directory: &self.to, address: self.address };
        if self.mode.check {
            export.check().await?;
            eprintln!("Tenant {name} can be exported.");
            return Ok(());
        } else if self.mode.cancel {
            ensure!(export.turn_back().await?, HANDED_OVER);
            eprintln!("Tenant {name} runs as before.");
            return Ok(());
        }
        if !self.yes && std::io::stdin().is_terminal() {
            output::confirm(&format!(
                "Stop tenant {name} for good? It has no API until you start it on {}.",
                self.address
            ))?;
        }
        Box::pin(export.run()).await?;
        eprintln!(
            "Tenant {name} has stopped for good. {directory} holds its CA, keys and data, NOT ENCRYPTED. As root:"
        );
        eprintln!("  1. Copy it to {}, and run `sh control-plane.sh` in it.", self.address);
        eprintln!("  2. Run `sh node.sh` on each other machine.");
        eprintln!("  3. Run `sh remove-agent.sh` on the control plane, and delete every copy of the directory.");
        if target.tenant(name).await?.spec.addons.pod_network.enabled.0 {
            eprintln!(
                "  4. Install a pod network. Berth's keeps its routes until a machine boots, and learns no new node."
            );
        }
        Ok(())
    }
}
