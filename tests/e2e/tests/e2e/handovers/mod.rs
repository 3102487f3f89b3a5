//! Clusters that serve are imported, moved to a second management cluster, and exported.

mod faults;
mod hosts;
mod kamaji;
mod lost;
mod page;
mod workers;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Contents, Kubeadm, Kubectl, Lab, Machine, Run, Space, Watcher, Writer};
use berth_e2e::{eventually, refusal, step};
use berth_plan::objects::{items, name, text};
use berth_sandbox::Version;
use serde_json::{Value, json};

use self::faults::Faults;

const ENCRYPTION: &str = r#"mkdir -p /etc/own; echo '{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
    "resources": [{"resources": ["secrets"], "providers": [{"aesgcm": {"keys": [{"name": "a", "secret": "MDEyMzQ1Njc4OWFiY2RlZg=="}]}}]}]}' >/etc/own/keys"#;
/// busybox has no TLS that an API server takes, so a pod shows its way there by the answer to plain HTTP.
const REACH_THE_API: &str =
    "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w 5 $KUBERNETES_SERVICE_HOST 443 | grep 'HTTPS server'";

fn second_management_cluster(space: &Space, flags: &str) -> Result<Kubeadm> {
    let second = Kubeadm::init(space, &format!("{}-second", space.name()), "10.245", json!({}), "")?;
    second.install_berth(flags)?;
    second.kubectl.run(&format!("create namespace {}", space.name())).map(|_| second)
}

/// For a tenant `demo` that is yet to be made.
fn give_hosts_line(space: &Space, workers: &[Machine]) -> Result<()> {
    let names = berth_api::gateway::GatewayNames::new(space.name(), "demo", berth_api::gateway::UNRESOLVED_DOMAIN);
    let line = format!("{} {} {}", space.lab.access.gateway_for_machines.ip(), names.nodes(), names.tunnel());
    workers.iter().try_for_each(|worker| worker.shell(&format!("echo {line} >>/etc/hosts")).map(drop))
}

/// What is seen of the cluster, through its first address and with its first kubeconfig, all the way.
struct Witness<'a> {
    kubectl: &'a Kubectl,
    writer: Writer,
    watcher: Watcher,
    containers: BTreeMap<String, Value>,
    contents: Contents,
    token: String,
}

fn containers(kubectl: &Kubectl) -> Result<BTreeMap<String, Value>> {
    let is_workload =
        |pod: &&Value| pod["metadata"]["ownerReferences"][0]["kind"] != "Node" && !name(pod).starts_with("berth-");
    let ids =
        |pod: &Value| items(&pod["status"]["containerStatuses"]).iter().map(|it| it["containerID"].clone()).collect();
    Ok(kubectl
        .list("pods --all-namespaces")?
        .iter()
        .filter(is_workload)
        .map(|pod| (name(pod).into(), ids(pod)))
        .collect())
}

fn contents(kubectl: &Kubectl) -> Result<Contents> {
    let is_furniture = |key: &str| {
        key.contains("/default/") && !["ConfigMap/default/w", "Pod/", "Endpoint"].iter().any(|it| key.starts_with(it))
    };
    Ok(Contents::of(kubectl)?.only(is_furniture))
}

impl<'a> Witness<'a> {
    fn start(kubectl: &'a Kubectl, workers: &[Machine]) -> Result<Self> {
        kubectl.furnish(120)?;
        for Machine { name, .. } in workers {
            let container =
                json!({ "name": "c", "image": BUSYBOX, "command": ["sh", "-c", "echo hello; exec sleep 1d"] });
            let spec = json!({ "nodeName": name, "containers": [container], "terminationGracePeriodSeconds": 1 });
            kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec }))?;
        }
        for namespace in ["default", "kube-system"].into_iter().filter(|_| !workers.is_empty()) {
            kubectl.within(namespace).run("wait pods --all --for=condition=Ready --timeout=5m")?;
        }
        let (token, watcher) = (kubectl.run("create token default")?, Watcher::start(kubectl)?);
        Ok(Self {
            containers: containers(kubectl)?,
            contents: contents(kubectl)?,
            writer: Writer::start(kubectl)?,
            kubectl,
            watcher,
            token,
        })
    }

    fn check(&self, stage: &str, workers: &[Machine]) -> Result<()> {
        let kubectl = self.kubectl;
        self.watcher.check(&self.writer.check(stage)?)?;
        contents(kubectl)?.must_equal(&self.contents)?;
        let review =
            json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": { "token": self.token } });
        assert_eq!(
            kubectl.command("create -f - -o jsonpath={.status.authenticated}").run_with(&review.to_string())?,
            "true"
        );
        let since = jiff::Timestamp::now();
        for Machine { name, .. } in workers {
            assert_eq!(eventually(|| kubectl.run(&format!("logs {name}")))?, "hello");
            eventually(|| kubectl.shell(name, REACH_THE_API))?;
            eventually(|| {
                let lease = kubectl.within("kube-node-lease").get(&format!("lease {name}"))?;
                ensure!(
                    text(&lease["spec"]["renewTime"]).parse::<jiff::Timestamp>()? > since,
                    "{name} does not report"
                );
                Ok(())
            })?;
        }
        assert_eq!(containers(kubectl)?, self.containers, "{stage}");
        Ok(())
    }
}

fn round_trip(space: &Space, workers: u8, has_faults: bool) -> Result<()> {
    let namespace = space.name();
    let volume = json!({ "name": "own", "hostPath": "/etc/own", "mountPath": "/etc/mounted" });
    let flags =
        [("encryption-provider-config", "/etc/mounted/keys"), ("service-account-issuer", "https://old.example")];
    let flags = flags.map(|(name, value)| json!({ "name": name, "value": value }));
    let own = json!({ "apiServer": { "extraArgs": flags, "extraVolumes": [volume] } });
    let old = Kubeadm::init(space, &format!("{namespace}-old"), "10.246", own, ENCRYPTION)?;
    let workers = (1..=workers).map(|it| old.join(&format!("{namespace}-{it}"), it)).collect::<Result<Vec<_>>>()?;
    let second = second_management_cluster(space, "--gateway-domain=second.invalid")?;
    old.give_command(&second, namespace)?;
    let (machine, witness) = (&old.control_plane, Witness::start(&old.kubectl, &workers)?);
    let (there, mut faults) = (second.kubectl.within(namespace), Faults::new(space, &old, &second, has_faults)?);

    step("import", || {
        machine.shell("mv /etc/kubernetes/pki/ca.key /root")?;
        for obstacle in ["ca.key cannot be read", "lowercase"] {
            refusal(old.berth("import Demo --from-kubeadm --check").run(), obstacle);
        }
        machine.shell("mv /root/ca.key /etc/kubernetes/pki")?;
        old.berth("import demo --from-kubeadm --check").run()?;
        assert_eq!(space.kubectl.list("tc,secrets")?.len(), 0);
        give_hosts_line(space, &workers)?;
        faults.run(
            &page::command("--from-kubeadm", &[])?,
            &space.kubectl,
            "transfer",
            &["Filling", "Pausing", "Sealing", "Sealed"],
        )?;
        eventually(|| machine.shell("! pidof kube-apiserver etcd && test -e /var/lib/etcd/member/snap/db"))?;
        witness.check("imported", &workers)
    })?;
    step("move", || {
        let stages = ["Copying", "Stopping", "Stopped", "HandedOver"];
        let words = page::command("move", &[("other", "second")])?;
        let words = format!("{words} --gateway {}:30443", second.control_plane.address()?);
        faults.run(&words, &space.kubectl, "departure", &stages)?;
        witness.check("moved", &workers)?;
        let fleet = old.berth(&page::command("list", &[])?).args(["-n", namespace]).run()?;
        let rows: Vec<_> =
            fleet.lines().skip(1).map(|line| line.split_whitespace().take(4).collect::<Vec<_>>()).collect();
        assert_eq!(rows, [["first", namespace, "demo", "HandedOver"], ["second", namespace, "demo", "Ready"]]);
        // Nothing starts it again.
        space.kubectl.run("annotate tc demo berth.dev/departure- berth.dev/wake=now --overwrite")?;
        refusal(old.berth("move demo --to-context second --cancel").run(), "handed over already");
        refusal(old.berth("move demo --to-context first").run(), "not to a tenant that this cluster has");
        refusal(old.berth("--context second move demo --to-context second").run(), "lead to the same cluster");
        space.kubectl.wait_until_gone("pods")
    })?;
    step("export", || {
        let export = page::command("export", &[("out", "/root/out"), ("203.0.113.5", &machine.address()?)])?;
        let export = format!("--context second {export}");
        faults.run(&export, &there, "departure", &["Copying", "Stopping", "Stopped", "HandedOver"])?;
        assert_eq!(
            machine.shell("find /root/out -perm /044 ! -type d ! -name .berth-export; stat -c %a /root/out")?,
            "700"
        );
        machine.shell("sh /root/out/control-plane.sh")?;
        let for_nodes = machine.shell("cat /root/out/node.sh")?;
        workers.iter().try_for_each(|worker| worker.shell(&for_nodes).map(drop))?;
        machine.shell("sh /root/out/remove-agent.sh")?;
        space.berth("delete demo").run()?;
        old.kubectl.within("kube-system").wait_until_gone("pods -l k8s-app=berth-agent")?;
        witness.check("exported", &workers)
    })
}

#[test]
fn a_kubeadm_cluster_is_imported_moved_and_exported_with_no_pod_restarted() -> Result<()> {
    Space::test("trip", |space| round_trip(space, 1, false))
}

#[test]
fn soak_a_cluster_is_imported_moved_and_exported_whatever_is_killed() -> Result<()> {
    Lab::apart(Version::V1_34, |lab| Space::test_in(lab, "rough", |space| round_trip(space, 2, true)))
}
