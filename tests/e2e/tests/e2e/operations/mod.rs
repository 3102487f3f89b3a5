//! Operations on a tenant's two hosts, and on a kubeadm cluster that runs Berth.

mod management;
mod steering;

use anyhow::{Result, ensure};
use berth_e2e::{Machine, Run, Space, Tenant, eventually, refusal, step};
use berth_plan::objects::{items, text};
use serde_json::{Value, json};

const HOSTS: [&str; 2] = ["rack-1", "rack-2"];

#[test]
fn soak_hosts_are_upgraded_rebooted_and_steered() -> Result<()> {
    Space::test("operations", |space| {
        let forget = || space.kubectl.command("delete hosts --ignore-not-found --timeout=5m").args(HOSTS).run();
        forget()?;
        space.apply("TenantCluster", "demo", &json!({ "version": "v1.33.4" }))?;
        let pool = json!({ "cluster": "demo", "replicas": 2, "hosts": { "version": "v1.33.4" } });
        space.apply("WorkerPool", "demo", &pool)?;
        // Hosts enrol only with an operator that leads, which a new one does not at once.
        space.kubectl.wait_until("tc demo", &["CredentialsReady"])?;
        let line = space.berth("host enroll-command --approve --uses 2").run()?;
        let enrol = |name| Machine::add(space.lab, name, "--version 1.33").and_then(|it| it.shell(&line).map(|_| it));
        let machines = [enrol(HOSTS[0])?, enrol(HOSTS[1])?];
        // With no node yet, an upgrade would have nothing to refuse.
        space.kubectl.wait_until("workerpool demo", &["Ready", "UpToDate"])?;
        step("refusals", || bad_operations_are_refused(space))?;
        let tenant = space.tenant("demo")?;
        tenant.serve_web("web", 2)?;
        tenant.kubectl.run("create pdb web --selector=app=web --min-available=1")?;

        step("steering", || steering::run(&tenant, &machines))?;
        step("a dry run", || a_dry_run_checks_and_changes_nothing(&tenant, &machines[0]))?;
        step("an upgrade", || hosts_are_upgraded_in_turn(&tenant, &machines[0]))?;
        step("a reboot", || a_host_is_rebooted(&tenant, &machines[1]))?;
        space.berth("delete demo").run()?;
        assert_eq!(space.kubectl.run("get operations,configmaps --output=name")?, "configmap/kube-root-ca.crt");
        forget().map(drop)
    })
}

/// Returns the status.
fn wait_for_phase(space: &Space, operation: &str, phase: &str) -> Result<Value> {
    eventually(|| {
        let status = space.kubectl.get(&format!("operation {operation}"))?["status"].take();
        ensure!(status["phase"] == phase, "{operation} is not {phase}: {status}");
        Ok(status)
    })
}

fn bad_operations_are_refused(space: &Space) -> Result<()> {
    let custom = |step: Value| json!({ "custom": { "groups": [{ "name": "all", "steps": [step] }] } });
    for (spec, cause) in [
        (json!({ "reboot": {}, "mode": "DryRum" }), "Unsupported value"),
        (json!({}), "set one of"),
        (json!({ "upgrade": { "version": "latest" } }), "must be a whole Kubernetes version"),
        (json!({ "cluster": "demo", "renewCertificates": {} }), "berth rotate"),
        (custom(json!({ "action": "Run" })), "must be set for Run"),
        (custom(json!({ "action": "Install" })), "must be set for the steps"),
    ] {
        refusal(space.apply("Operation", "bad", &spec), cause);
    }
    refusal(space.berth("operation create bad --management --reboot").run(), "only one in berth-system");
    refusal(space.kubectl.patch("operation bad", &json!({ "spec": { "cluster": "demo" } })), "cannot be changed");
    space.kubectl.run("delete operation bad")?;
    refusal(
        space.berth("operation create early --cluster demo --upgrade 1.34.3").run(),
        "newer than the control plane",
    );
    Ok(())
}

fn a_dry_run_checks_and_changes_nothing(tenant: &Tenant, machine: &Machine) -> Result<()> {
    let space = tenant.space;
    let files =
        "/etc /opt /usr/bin /usr/local /var/lib/berth-host /var/lib/kubelet/*.* /proc/sys/kernel/random/boot_id";
    let disk =
        || machine.shell(&format!("find {files} -printf '%p %s %T@\\n' | sort; systemctl show kubelet -p MainPID"));
    let nodes = || tenant.kubectl.run("get nodes --output=jsonpath={..annotations}{..spec}");
    tenant.change(&json!({ "version": "v1.34.3" }))?;
    let before = (disk()?, nodes()?);

    let plan = space.berth("operation create trial --cluster demo --upgrade 1.34.3 --mode DryRun").run()?;
    assert!(plan.contains("Preflight, Fetch, Drain, UpgradeNode, Install") && plan.contains("rack-2"), "{plan}");
    let missing = space.berth("operation create missing --cluster demo --upgrade 1.33.99 --mode DryRun").run();
    refusal(missing, "v1.33.99/bin/linux/amd64/kubeadm.sha256");
    space.kubectl.run("delete operation missing --timeout=5m")?;
    assert_eq!((disk()?, nodes()?), before);
    Ok(())
}

fn hosts_are_upgraded_in_turn(tenant: &Tenant, machine: &Machine) -> Result<()> {
    let (space, service) = (tenant.space, tenant.kubectl.get("service web")?);
    let address = text(&service["spec"]["clusterIP"]);
    eventually(|| machine.shell(&format!("curl -fsS -m 5 {address}")))?;
    space.lab.visit_during(&machine.name, address, || space.berth("upgrade demo --version 1.34.3").run().map(drop))?;

    assert_eq!(
        tenant.kubectl.run("get nodes --output=jsonpath={..kubeletVersion}{..unschedulable}")?,
        "v1.34.3 v1.34.3"
    );
    assert_eq!(machine.shell("/opt/berth/kubernetes/kubeadm version --output=short")?, "v1.34.3");
    let status = wait_for_phase(space, "demo-pool-v1-34-3", "Succeeded")?;
    let [second, first] = items(&status["tasks"]) else { panic!("{status}") };
    assert!(text(&first["finishedAt"]).parse::<jiff::Timestamp>()? <= text(&second["startedAt"]).parse()?, "{status}");
    Ok(())
}

fn a_host_is_rebooted(tenant: &Tenant, machine: &Machine) -> Result<()> {
    let boots = || tenant.kubectl.run("get nodes --output=jsonpath={..bootID}");
    let (before, only) = (boots()?, format!("--selector kubernetes.io/hostname={}", machine.name));
    tenant.space.berth(&format!("operation create again --cluster demo --reboot {only}")).run()?;
    let changed: Vec<_> = before.split(' ').zip(boots()?.split(' ')).map(|(old, new)| old != new).collect();
    assert_eq!(changed, [false, true]);
    steering::nothing_is_left(tenant)
}
