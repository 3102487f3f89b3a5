//! What breaks. Each fault is over when it returns, though its effects are not.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_e2e::{Lab, Run, Space, eventually};
use berth_plan::objects::{is_terminating, name, text};
use serde_json::{Value, json};

use super::resident::HOST;

/// The tenant whose disk is filled, and its volume.
pub const CRAMPED: &str = "cramped";
const DISK: &str = "/var/lib/cramped";
/// Longer than the deadlines of Berth's requests and of a controller manager's Lease.
const OUTAGE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    OperatorKilled,
    GatewayKilled,
    GatewayRolledOut,
    OperatorCutOff,
    ManagementApiRestarted,
    EtcdKilled,
    ApiServerKilled,
    EtcdCutOff,
    GatewayCutOff,
    DiskFull,
    DataStoreCutOff,
    WorkerKilled,
    HostLosesPower,
}

impl Fault {
    pub const ALL: [Self; 13] = [
        Self::OperatorKilled,
        Self::GatewayKilled,
        Self::GatewayRolledOut,
        Self::OperatorCutOff,
        Self::ManagementApiRestarted,
        Self::EtcdKilled,
        Self::ApiServerKilled,
        Self::EtcdCutOff,
        Self::GatewayCutOff,
        Self::DiskFull,
        Self::DataStoreCutOff,
        Self::WorkerKilled,
        Self::HostLosesPower,
    ];

    /// An operator that cannot renew its Lease ends itself.
    pub fn ends_berth(self) -> bool {
        matches!(
            self,
            Self::OperatorKilled
                | Self::GatewayKilled
                | Self::GatewayRolledOut
                | Self::OperatorCutOff
                | Self::ManagementApiRestarted
        )
    }

    pub fn strike(self, space: &Space, tenant: &str) -> Result<()> {
        let lab = space.lab;
        let role = |component| ("berth-system", format!("app.kubernetes.io/component={component}"));
        let own =
            |component| (space.name(), format!("berth.dev/tenant={tenant},app.kubernetes.io/component={component}"));
        match self {
            Self::OperatorKilled => lab.kill_operator(),
            Self::GatewayKilled => kill(lab, &role("gateway"), "gateway"),
            Self::GatewayRolledOut => {
                lab.kubectl.within("berth-system").run("rollout restart deploy/berth-gateway").map(drop)
            }
            Self::OperatorCutOff => cut_off(lab, &role("operator")),
            Self::ManagementApiRestarted => {
                kill(lab, &("kube-system", "component=kube-apiserver".into()), "kube-apiserver")?;
                eventually(|| lab.kubectl.run("get --raw /readyz")).map(drop)
            }
            Self::EtcdKilled => kill(lab, &own("etcd"), "etcd"),
            Self::ApiServerKilled => kill(lab, &own("control-plane"), "kube-apiserver"),
            Self::EtcdCutOff => cut_off(lab, &own("etcd")),
            Self::GatewayCutOff => cut_off(lab, &role("gateway")),
            Self::DiskFull => fill_disk(space),
            Self::DataStoreCutOff => cut_off(lab, &(space.name(), "app=postgres".into())),
            Self::WorkerKilled => kill(lab, &(space.name(), "app.kubernetes.io/component=worker".into()), "worker"),
            Self::HostLosesPower => {
                lab.bare_berth("sandbox machine halt").arg(HOST).run()?;
                sleep(OUTAGE);
                lab.bare_berth("sandbox machine boot").arg(HOST).run().map(drop)
            }
        }
    }
}

/// The newest that runs and stays.
fn pod(lab: &Lab, (namespace, selector): &(&str, String)) -> Result<Value> {
    let pods =
        lab.kubectl.within(namespace).list(&format!("pods -l {selector} --sort-by=.metadata.creationTimestamp"))?;
    pods.into_iter().rfind(|pod| !is_terminating(pod) && pod["status"]["podIP"].is_string()).context("no such pod runs")
}

fn kill(lab: &Lab, place: &(&str, String), container: &str) -> Result<()> {
    eventually(|| lab.kill(place.0, name(&pod(lab, place)?), container))
}

/// Drops all its packets, within its own network.
fn cut_off(lab: &Lab, place: &(&str, String)) -> Result<()> {
    let address = eventually(|| pod(lab, place))?["status"]["podIP"].take();
    let script = r#"for net in /run/netns/*; do
        nsenter --net="$net" ip -o address | grep -qF " $1/" || continue
        nsenter --net="$net" sh -ec "iptables -I INPUT -j DROP; iptables -I OUTPUT -j DROP; sleep $2; iptables -F"
        exit
    done; exit 1"#;
    let mut shell = lab.bare_berth("sandbox exec management -- sh -ec");
    shell.args([script, "cut", text(&address), &OUTAGE.as_secs().to_string()]).run().map(drop)
}

/// A volume with a file system of its own. Returns the claim that takes it.
pub fn small_volume(space: &Space) -> Result<Value> {
    space.lab.shell("management", &format!("mkdir -p {DISK}; mount -t tmpfs -o size=400M small {DISK}"))?;
    let anywhere = json!({ "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "Exists" }] });
    let spec = json!({
        "storageClassName": CRAMPED,
        "accessModes": ["ReadWriteOnce"],
        "capacity": { "storage": "400Mi" },
        "local": { "path": DISK },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [anywhere] } },
    });
    space.kubectl.apply(
        &json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": CRAMPED }, "spec": spec }),
    )?;
    Ok(json!({ "size": "400Mi", "storageClassName": CRAMPED }))
}

/// Until the tenant refuses a write, since etcd has some room set aside.
fn fill_disk(space: &Space) -> Result<()> {
    let tenant = space.tenant(CRAMPED)?;
    space.lab.shell("management", &format!("! cat /dev/zero >{DISK}/filler"))?;
    let large = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "generateName": "large-" }, "data": { "a": "x".repeat(900_000) } });
    let write = || tenant.kubectl.command("create --request-timeout=10s --filename=-").run_with(&large.to_string());
    let refused = (0..100).find_map(|_| write().err());
    sleep(OUTAGE);
    space.lab.shell("management", &format!("rm {DISK}/filler"))?;
    refused.map(drop).context("a full disk refused no write")
}
