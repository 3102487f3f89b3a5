//! Tenants that go to zero pods or stop their processes, and come back when somebody connects.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Contents, Processes, Run, Space, Tenant, eventually, step};
use berth_plan::objects::{name, text};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::admission::refusing_all;

/// As a runc leaves a pod if it is killed at the wrong moment. Its worker must stop all the same.
fn freeze(tenant: &Tenant, pod: &Value) -> Result<()> {
    let cgroup = format!("*/pod{}", text(&pod["metadata"]["uid"]));
    let script = format!(
        "file=$(find /sys/fs/cgroup/ -path '{cgroup}/freezer.state' -o -path '{cgroup}/cgroup.freeze' | head -1)
         case $file in *.state) echo FROZEN;; *) echo 1;; esac >\"$file\""
    );
    tenant.space.lab.shell("management", &script).map(drop)
}

fn falls_asleep(tenant: &Tenant) -> Result<()> {
    tenant.wait_for_status("/sleep/state", "Asleep")?;
    tenant.space.kubectl.wait_until_gone("pods")?;
    eventually(|| {
        let rules = tenant.space.lab.shell("management", "iptables-save")?;
        ensure!(rules.contains("default/kubernetes:"), "these are not kube-proxy's rules");
        ensure!(!rules.contains(&format!("\"{}/", tenant.space.name())), "kube-proxy keeps rules for it");
        Ok(())
    })
}

/// With a kubeconfig, and through `berth connect`. This command sends no read first, and a paused tenant cannot wake.
fn writes_through_a_slow_wake(tenant: &Tenant, sleep_now: impl FnOnce() -> Result<()>) -> Result<()> {
    let (space, file) = (tenant.space, tenant.space.path("filler"));
    let script = r#"echo in; until [ -e "$0" ]; do sleep 0.1; done; kubectl create configmap relayed --from-file "$0""#;
    let relayed = space.berth("connect demo -- sh -c").arg(script).arg(&file).start()?;
    eventually(|| relayed.stdout()?.contains("in").then_some(()).context("it has not connected"))?;
    sleep_now()?;
    tenant.edit(&json!({ "paused": true }))?;
    std::fs::rename(space.file("draft", &"a".repeat(500_000))?, &file)?;
    let direct = tenant.kubectl.command("create configmap direct --v=6 --from-file").arg(file).start()?;
    sleep(Duration::from_secs(10));
    tenant.edit(&json!({ "paused": false }))?;
    let log = direct.finish_for_messages()?;
    ensure!(log.contains("429") && !log.contains("GET"), "the write did not wait: {log}");
    relayed.finish().map(drop)
}

fn leaders(tenant: &Tenant) -> Result<String> {
    let system = tenant.kubectl.within("kube-system");
    system.run("get leases kube-controller-manager kube-scheduler -o=jsonpath={..holderIdentity}")
}

/// The pods, their restarts, and who leads.
fn identities(tenant: &Tenant) -> Result<String> {
    let pods = "get pods -l app.kubernetes.io/component!=worker -o=jsonpath={..metadata.uid}{..restartCount}";
    Ok(tenant.space.kubectl.run(pods)? + &leaders(tenant)?)
}

fn sleeps_lightly(tenant: &Tenant, time: Duration) -> Result<()> {
    let (kubectl, before) = (&tenant.space.kubectl, identities(tenant)?);
    let failed_probes = || {
        let failures = kubectl.list("events --field-selector=reason=Unhealthy")?;
        let own = failures.iter().filter(|it| name(it).starts_with("demo-api-"));
        anyhow::Ok(own.map(|it| it["count"].clone()).collect::<Vec<_>>())
    };
    let failed_before = failed_probes()?;
    tenant.space.berth("sleep demo").run()?;
    tenant.wait_until_suspended()?;
    sleep(time);
    assert_eq!(kubectl.get("tc demo")?["status"]["sleep"]["state"], "Asleep");
    tenant.kubectl.run(&format!("create namespace after-{}", time.as_secs()))?;
    tenant.wait_until(&["Ready"])?;
    eventually(|| tenant.kubectl.within(&format!("after-{}", time.as_secs())).get("serviceaccount default"))?;
    assert_eq!((identities(tenant)?, failed_probes()?), (before, failed_before));
    Ok(())
}

#[test]
fn a_light_sleeper_keeps_its_pods_and_its_leases() -> Result<()> {
    Space::test("light-sleep", |space| {
        let tenant = space.create("demo", &json!({ "sleep": { "depth": "Light" } }), 0)?;
        // Longer than a Lease lasts.
        sleeps_lightly(&tenant, Duration::from_secs(17))?;
        step("an open watch wakes it", || {
            let watch = tenant.kubectl.command("get namespaces --watch").start()?;
            eventually(|| watch.stdout()?.contains("default").then_some(()).context("it has not begun"))?;
            space.berth("sleep demo --no-wait").run()?;
            tenant.wait_for_status("/sleep/state", "Asleep")?;
            tenant.wait_for_status("/sleep/state", "Awake")
        })?;
        let to_deep_sleep = || {
            space.berth("sleep demo").run()?;
            tenant.wait_until_suspended()?;
            tenant.edit(&json!({ "sleep": { "depth": "Deep" } }))?;
            falls_asleep(&tenant)
        };
        step("deep sleep, and writes that wait", || writes_through_a_slow_wake(&tenant, to_deep_sleep))
    })
}

#[test]
fn soak_two_replicas_and_a_worker_come_back_from_a_long_light_sleep() -> Result<()> {
    Space::test("long-light-sleep", |space| {
        let tenant = space.create("demo", &json!({ "replicas": 2, "sleep": { "depth": "Light" } }), 1)?;
        tenant.serve_web("web", 1)?;
        tenant.wait_until(&["Ready", "UpToDate"])?;
        let first_leaders = leaders(&tenant)?;
        // Longer than any probe's patience, and than a Node's.
        sleeps_lightly(&tenant, Duration::from_mins(3))?;
        space.berth("wake demo").run()?;
        eventually(|| tenant.kubectl.shell("deploy/web", "wget -qO- -T5 http://web.default.svc.cluster.local"))?;

        space.berth("sleep demo").run()?;
        tenant.wait_until_suspended()?;
        step("containers that are killed", || {
            sleep(Duration::from_secs(20));
            let all = || Processes::of(&tenant.pods("control-plane")?);
            let sidecars = all()?.only("cmdline", |words| words.contains("\0sidecar\0"))?;
            let api_servers = || all()?.only("comm", |name| name.starts_with("kube-apiserver"));
            let killed = api_servers()?.0;
            let ids = sidecars.0.iter().chain(&killed).filter_map(|it| it.file_name());
            Command::new("kill").arg("-KILL").args(ids).run()?;
            // A killed process is still listed while it ends.
            eventually(|| {
                let started = api_servers()?.0.iter().filter(|it| !killed.contains(it)).count();
                ensure!(started == killed.len(), "{started} API servers have started again");
                Ok(())
            })?;
            tenant.wait_until_suspended()?;
            space.berth("wake demo").run()?;
            assert_eq!(leaders(&tenant)?, first_leaders);
            space.berth("sleep demo").run()?;
            tenant.wait_until_suspended()
        })?;
        step("a pod that is replaced", || {
            space.kubectl.run(&format!("delete pod {} --timeout=25s", name(&tenant.pods("control-plane")?[0])))?;
            eventually(|| {
                let programs =
                    Processes::of(&tenant.pods("control-plane")?)?.only("comm", |it| it.starts_with("kube-"))?;
                ensure!(programs.0.len() == 6 && programs.running().is_empty(), "these run: {:?}", programs.running());
                Ok(())
            })
        })?;
        space.berth("backup demo --no-encrypt --to").arg(space.path("backup")).run()?;
        assert_eq!(space.kubectl.get("tc demo")?["status"]["sleep"]["state"], "Asleep");
        space.berth("wake demo").run()?;
        space.berth("sleep demo").run()?;
        tenant.wait_until_suspended()?;
        space.berth("delete demo").run().map(drop)
    })
}

#[test]
fn a_tenant_sleeps_until_somebody_connects() -> Result<()> {
    Space::test("sleep", |space| {
        let tenant = space.create("demo", &json!({}), 0)?;
        let kubectl = &tenant.kubectl;
        step("a first join", || refusing_all(&tenant, || space.berth("scale demo --workers 1").run().map(drop)))?;
        kubectl.furnish(3)?;
        tenant.serve_web("web", 1)?;
        let contents =
            || anyhow::Ok(Contents::of(kubectl)?.only(|key| key.contains("/default/") && !key.starts_with("Pod/")));
        let before = contents()?;

        step("by command", || {
            refusing_all(&tenant, || {
                freeze(&tenant, &kubectl.list("pods")?[0])?;
                space.berth("sleep demo").run()?;
                assert_eq!(space.kubectl.run("get pods --field-selector=status.phase=Running --output=name")?, "");
                assert!(space.berth("list").run()?.contains("Asleep"));
                let described = space.berth("describe demo").run()?;
                assert!(!described.contains("agents ready") && !described.contains("etcd-0 Leader"), "{described}");
                assert!(kubectl.run("get pods")?.contains("web-"));
                space.berth("wake demo").run()?;
                kubectl.shell("deploy/web", "true").map(drop)
            })?;
            eventually(|| kubectl.shell("deploy/web", "wget -qO- -T5 http://web.default.svc.cluster.local"))?;
            contents()?.must_equal(&before)
        })?;
        step("an open watch keeps it awake", || {
            let since = tenant.wait_until(&["Ready"])?["status"]["sleep"]["since"].take();
            let _watch = kubectl.command("get configmaps --watch").start()?;
            tenant.edit(&json!({ "sleep": { "afterIdle": "15s" } }))?;
            sleep(Duration::from_secs(25));
            assert_eq!(space.kubectl.get("tc demo")?["status"]["sleep"]["since"], since);
            kubectl.run("create service loadbalancer outside --tcp=80")?;
            tenant.wait_until(&["LoadBalancersReady"]).map(drop)
        })?;
        step("so do a LoadBalancer and a machine", || {
            tenant.wait_for_status("/sleep/keptAwake", "LoadBalancer")?;
            kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "metal" } }))?;
            kubectl.run("delete service outside")?;
            tenant.wait_for_status("/sleep/keptAwake", "metal is no virtual worker")?;
            kubectl.run("delete node metal").map(drop)
        })?;
        step("its own worker and Berth do not", || falls_asleep(&tenant))?;
        step("a backup does not wake it", || {
            let since = space.kubectl.get("tc demo")?["status"]["sleep"]["since"].take();
            space.berth("backup demo --no-encrypt --to").arg(space.path("backup")).run()?;
            assert_eq!(space.kubectl.get("tc demo")?["status"]["sleep"]["since"], since);
            falls_asleep(&tenant)
        })?;
        space.berth("delete demo").run()?;
        space.kubectl.wait_until_gone("pvc")
    })
}

#[test]
fn soak_every_gateway_wakes_a_tenant_whose_certificates_have_expired() -> Result<()> {
    Space::test_alone("long-sleep", |space| {
        let (lab, own) = (space.lab, space.kubectl.within("berth-system"));
        let tenant = space.create("demo", &json!({ "replicas": 2, "certificates": { "lifetime": "5m" } }), 0)?;
        let config: Value = serde_json::from_str(&tenant.kubectl.run("config view --output=json")?)?;
        let name = text(&config["clusters"][0]["cluster"]["tls-server-name"]);
        lab.berth("install --replicas 2").run()?;
        let outcome = step("each gateway", || {
            let gateways = own.list("pods -l app.kubernetes.io/component=gateway")?;
            ensure!(gateways.len() == 2, "{gateways:?}");
            gateways.iter().try_for_each(|pod| {
                space.berth("sleep demo").run()?;

                let place = format!("::{}:{}", text(&pod["status"]["podIP"]), berth_api::roles::port::GATEWAY);
                let mut curl = lab.bare_berth(
                    "sandbox exec management -- curl -fsSk --retry 20 --retry-delay 1 --retry-all-errors --connect-to",
                );
                curl.args([&place, &format!("https://{name}/readyz")]).run().map(drop)
            })
        });
        outcome.and(lab.berth("install --replicas 1").run())?;

        step("by schedule, for longer than its certificates last", || {
            let minute =
                |later| format!("{} * * * *", (Timestamp::now() + SignedDuration::from_mins(later)).strftime("%-M"));
            tenant.edit(&json!({ "sleep": { "schedule": { "sleep": minute(1), "wake": minute(7) } } }))?;
            falls_asleep(&tenant)?;
            sleep(Duration::from_mins(5));
            tenant.wait_for_status("/sleep/state", "Awake")?;
            space.tenant("demo")?.kubectl.run("create namespace fresh")?;
            eventually(|| space.tenant("demo")?.kubectl.within("fresh").get("serviceaccount default")).map(drop)
        })
    })
}
