//! `berth import --from-kubeadm`, on the machine that is the cluster's control plane.
//!
//! Nothing changes on the other machines, since this one goes on answering at the API's address, and leads to the tenant.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_api::TenantCluster;
use berth_api::address::HostPort;
use berth_api::condition::{Conditioned, READY, TUNNEL_READY};
use berth_api::connection::Tls;
use berth_api::roles::ForwarderConfig;
use berth_api::tenant::HANDED_OVER_ANNOTATION;
use berth_backup::lines::{self, Destination, Layout};
use berth_kube::{Cluster, Query};
use berth_plan::inside::{self, SYSTEM};
use berth_plan::join_token::hosts_command;
use berth_plan::kubeadm::import::{Found, Import, translate};
use berth_plan::objects::{Key, Typed, annotation, items, kind, text};
use berth_store::data::Data;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::process::Command;

use super::Source;
use super::arrival::{Arrival, Blueprint};
pub use super::machine::RETIRED;
use super::machine::{self, Machine};
use crate::Target;
use crate::file_stream::Line;
use crate::wait::{Check, why_not};

pub struct FromKubeadm<'a> {
    to: &'a Target,
    name: &'a str,
    storage: Option<Value>,
    machine: Machine,
    /// The cluster at its old address, which leads to the tenant after the handover.
    cluster: Cluster,
}

struct Etcd<'a> {
    machine: &'a Machine,
    access: Arc<(Vec<HostPort>, Tls, String)>,
}

impl Source for Etcd<'_> {
    async fn line(&self) -> Result<Line> {
        let access = self.access.clone();
        let dial = async move |destination| {
            ensure!(matches!(destination, Destination::Store), "the cluster has volumes of Berth's virtual workers");
            let (servers, tls, prefix) = &*access;
            Ok((berth_store::etcd::dial_any(servers, tls).await?, Layout { prefix: prefix.clone(), is_kine: false }))
        };
        Ok(Line::to(|line| lines::answer(line, dial)))
    }

    async fn stop(&self) -> Result<()> {
        self.machine.stop().await?;
        let (servers, tls, prefix) = &*self.access;
        let store = Data::over(berth_store::etcd::dial_any(servers, tls).await?, prefix.clone(), false).await?;
        let leases = store.scan_of("masterleases", 0).next().await?.unwrap_or_default();
        let own = format!("masterleases/{}", self.machine.advertised_address());
        ensure!(leases.iter().all(|lease| lease.key == own.as_bytes()), "another API server uses its etcd: stop that");
        Ok(())
    }
}

impl<'a> FromKubeadm<'a> {
    pub async fn new(to: &'a Target, name: &'a str, storage: Option<Value>) -> Result<Self> {
        let machine = Machine::find()?;
        let admin = Kubeconfig::read_from(machine::ADMIN_KUBECONFIG).ok();
        let admin = admin.with_context(|| format!("{} cannot be read", machine::ADMIN_KUBECONFIG))?;
        let config = kube::Config::from_custom_kubeconfig(admin, &KubeConfigOptions::default()).await?;
        Ok(Self { to, name, storage, machine, cluster: Cluster::new(config.try_into()?) })
    }

    /// Changes nothing, and fails with all that stands in the way.
    pub async fn check(&self) -> Result<()> {
        ensure!(Machine::receiver()?.is_none(), "it is handed over already: run the command without --check to finish");
        self.prepare().await.map(drop)
    }

    /// Returns the tenant once it is ready, and reaches all nodes.
    pub async fn run(&self) -> Result<TenantCluster> {
        if self.turn_back().await? {
            let (import, blueprint) = self.prepare().await?;
            if let Err(error) = Box::pin(self.hand_over(import, &blueprint)).await {
                let unknown = || format!("{error:#}. Run the command again, to finish or to turn back");
                if self.turn_back().await.with_context(unknown)? {
                    return Err(error.context("the import failed, and the cluster runs as before"));
                }
            }
        }
        self.start().await
    }

    /// Undoes a try. Returns false if that was handed over.
    pub async fn turn_back(&self) -> Result<bool> {
        if Machine::receiver()?.is_some() {
            return Ok(false);
        }
        Machine::turn_back().and_then(|()| Machine::remove_forwarder())?;
        let answers =
            async || Ok(self.cluster.get(&system()).await.map_or_else(|it| Check::NotYet(it.to_string()), Check::Done));
        let identity = self.to.wait_for("the cluster's own API server", answers).await?.unwrap_or_default();
        Box::pin(Arrival::discard_earlier(self.to, self.name, text(&identity["metadata"]["uid"]))).await?;
        Ok(true)
    }

    async fn prepare(&self) -> Result<(Import, Blueprint)> {
        let kubelets =
            self.cluster.get(&Key::new(kind::CONFIG_MAP, SYSTEM, "kubelet-config")).await?.unwrap_or_default();
        let kubelets = serde_saphyr::from_str(text(&kubelets["data"]["kubelet"])).unwrap_or_default();
        let found = Found { pods: &self.machine.pods, kubelets: &kubelets, read: &machine::read };
        let mut import = translate(&found, &self.to.namespace, self.name);
        let [own, other] = [self.cluster.get(&system()).await?, self.to.cluster.get(&system()).await?]
            .map(|found| text(&found.unwrap_or_default()["metadata"]["uid"]).to_owned());
        let blueprint = Blueprint {
            manifest: import.manifest.clone(),
            storage: self.storage.clone(),
            keeps_its_prefix: import.has_own_encryption,
            has_volumes: false,
            metadata: json!({}),
            named: import.files.clone().into_iter().collect(),
            source: own.clone(),
        };
        let mut obstacles = std::mem::take(&mut import.obstacles);
        if own == other {
            obstacles.push("a cluster cannot run itself: name the management cluster with --kubeconfig".into());
        }
        obstacles.extend(self.check_cluster(&import).await?);
        obstacles.extend(blueprint.obstacles(self.to).await?);
        super::refuse("the cluster cannot be imported", &obstacles).map(|()| (import, blueprint))
    }

    async fn check_cluster(&self, import: &Import) -> Result<Vec<String>> {
        let mut obstacles = Vec::new();
        let servers = self.cluster.get(&api_endpoints()[1]).await?.unwrap_or_default();
        // One that is down now could return.
        let pods = self.cluster.list(&kind::POD, Query::within(SYSTEM).labels("component=kube-apiserver")).await?;
        if items(&servers["endpoints"]).len() > 1 || pods.len() > 1 {
            let mend = "move kube-apiserver.yaml, kube-controller-manager.yaml and kube-scheduler.yaml out of \
                        /etc/kubernetes/manifests on the other machines, where etcd must go on running";
            obstacles.push(format!("it has more API servers than this one: {mend}"));
        }
        if !self.machine.api_server_runs() {
            obstacles.push("no process here is the API server of kube-apiserver.yaml: wait for the kubelet".into());
        }
        let nodes = self.cluster.list(&kind::NODE, Query { only_metadata: true, ..Query::default() }).await?;
        if nodes.iter().any(|node| annotation(node, "cluster.x-k8s.io/machine").is_some()) {
            obstacles.push("Cluster API keeps its machines, and would replace this one: detach them first".into());
        }
        let (servers, tls) = &import.etcd;
        let unreached = berth_store::etcd::dial_any(servers, tls).await.err();
        obstacles.extend(unreached.map(|error| format!("etcd cannot be reached from here: {error}")));
        if let Some(files) = &import.files
            && self.to.cluster.get(&files.key).await?.is_some_and(|found| found["data"] != files.body["data"])
        {
            obstacles.push(format!("{} exists, with other files: delete it", files.key));
        }
        Ok(obstacles)
    }

    async fn hand_over(&self, import: Import, blueprint: &Blueprint) -> Result<()> {
        let arrival = blueprint.create(self.to).await?;
        let status = arrival.read().await?.status.unwrap_or_default();
        let (nodes, route) = status.nodes.zip(status.gateway).context("a policy keeps it from the gateway")?;
        if let Some(line) = &nodes.hosts_line {
            let command = hosts_command(line).map_err(|why| anyhow!(why))?;
            machine::run(Command::new("sh").args(["-ec", &command])).await?;
            self.to
                .reporter
                .note(&format!("The gateway has no domain, so run this on every other machine:\n{command}"));
        }
        let gateway: HostPort = nodes.address.parse()?;
        let dialled =
            berth_net::socket::connect(&gateway.host(), gateway.port(), std::time::Duration::from_secs(5)).await;
        dialled.with_context(|| format!("this machine cannot reach the gateway at {gateway}"))?;
        let (port, ca) = (self.machine.port(), machine::CA.into());
        Machine::install_forwarder(&ForwarderConfig { port, gateway, names: route.names, ca })?;

        let access = Arc::new((import.etcd.0, import.etcd.1, import.manifest.prefix.unwrap_or_default()));
        super::copy(&Etcd { machine: &self.machine, access }, &arrival).await?;
        self.machine.hand_over(&arrival.uid)
    }

    async fn start(&self) -> Result<TenantCluster> {
        let Some(arrival) = Arrival::with_uid(self.to, self.name, &Machine::receiver()?.unwrap_or_default()).await?
        else {
            bail!("the cluster was handed over, and not to a tenant {} of this namespace: see {RETIRED}", self.name);
        };
        tokio::try_join!(arrival.tell(HANDED_OVER_ANNOTATION), Machine::forward())?;
        let kubeadms = ["kubeadm-config", "kubelet-config"].map(|name| Key::new(kind::CONFIG_MAP, SYSTEM, name));
        self.adopt(&[&kubeadms[..], &[inside::cluster_info_key()]].concat()).await?;
        // Until then, pods go on reaching the API at the old address.
        self.wait_until(&arrival, TUNNEL_READY).await?;
        self.adopt(&api_endpoints()).await?;
        let tenant = self.wait_until(&arrival, READY).await?;
        // They were not encrypted, unless by a provider that has come along.
        self.cluster
            .rewrite_secrets()
            .await
            .with_context(|| format!("cannot encrypt the Secrets of {}", tenant.name()))?;
        Ok(tenant)
    }

    /// No fault is final, since `NameInUse` lasts until all is adopted.
    async fn wait_until(&self, arrival: &Arrival<'_>, kind: &str) -> Result<TenantCluster> {
        let check = async || {
            let tenant = arrival.read().await?;
            Ok(if tenant.is(kind) { Check::Done(tenant) } else { Check::NotYet(why_not(&tenant, kind)) })
        };
        self.to.wait_for(self.name, check).await
    }

    /// Makes them Berth's to keep.
    async fn adopt(&self, keys: &[Key]) -> Result<()> {
        let marks = json!({ "metadata": inside::set().marks() });
        for key in keys {
            let mark = async || match self.cluster.patch(key, &marks).await {
                Err(error) if !error.has_code(404) => Ok(Check::NotYet(error.to_string())),
                _ => Ok(Check::Done(())),
            };
            self.to.wait_for("the tenant's API, at the old address", mark).await?;
        }
        Ok(())
    }
}

/// Its UID tells a cluster from all others.
fn system() -> Key {
    Key::new(kind::NAMESPACE, "", SYSTEM)
}

fn api_endpoints() -> [Key; 2] {
    [kind::ENDPOINTS, kind::ENDPOINT_SLICE].map(|kind| Key::new(kind, "default", "kubernetes"))
}
