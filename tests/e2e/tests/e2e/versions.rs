//! The minors of Kubernetes that the sandbox has no packages of.

use anyhow::{Result, ensure};
use berth_api::minors::{DEFAULT, MINORS, OLDEST};
use berth_e2e::databases::push_etcd;
use berth_e2e::{Machine, Run, Space, Tenant, Writer, eventually, refusal, step};
use berth_plan::objects::{condition, name, text};
use serde_json::json;

#[test]
fn soak_a_tenant_with_a_worker_and_a_machine_goes_through_every_minor_and_fails_no_request() -> Result<()> {
    Space::test("minors", |space| {
        let path: Vec<_> =
            MINORS.into_iter().filter(|it| it.version > OLDEST.version && it.version <= DEFAULT.version).collect();
        path.iter().try_for_each(|minor| space.lab.add_kubernetes(*minor))?;
        push_etcd(space.lab)?;
        let spec = json!({ "version": OLDEST.version.to_string(), "storage": { "etcd": { "version": OLDEST.etcd } } });
        let tenant = space.create("demo", &spec, 1)?;
        let machine = Machine::add(space.lab, "climber", &format!("--version {}", OLDEST.version))?;
        tenant.join(&machine)?;
        tenant.serve_web("web", 2)?;
        assert!(tenant.wait_for_fault("Supported", "OutOfSupport")?.contains("1.33 left support on 2026-06-28"));
        let writer = Writer::start(&tenant.kubectl)?;
        for minor in path {
            let version = minor.version.to_string();
            step(&version, || {
                if minor.version.minor == 35 && machine.shell("test ! -e /sys/fs/cgroup/cgroup.controllers").is_ok() {
                    cgroup_v1_stops_the_upgrade_before_the_drain(&tenant, &machine, &version)?;
                }
                space.berth(&format!("upgrade demo --version {version}")).run()?;
                assert_eq!(
                    tenant.kubectl.run("get nodes --output=jsonpath={..kubeletVersion}")?,
                    format!("{version} {version}")
                );
                every_pod_reaches_the_others(&tenant)?;
                let failures = writer.check(&version)?.failures;
                ensure!(failures.is_empty(), "{failures:#?}");
                Ok(())
            })?;
        }
        Ok(())
    })
}

/// Leaves the setting in the tenant's spec, in place of the machine's own.
fn cgroup_v1_stops_the_upgrade_before_the_drain(tenant: &Tenant, machine: &Machine, version: &str) -> Result<()> {
    machine.shell("sed -i /failCgroupV1/d /etc/kubelet.conf.d/*")?;
    let upgrade = tenant.space.berth(&format!("upgrade demo --version {version}")).run();
    refusal(upgrade, "the node is on cgroup v1, which Kubernetes 1.35 refuses");
    ensure!(
        tenant.kubectl.get(&format!("node {}", machine.name))?["spec"]["unschedulable"].is_null(),
        "it was drained"
    );
    tenant.space.kubectl.run("delete operations --all --timeout=2m")?;
    tenant.change(&json!({ "kubelet": { "config": { "failCgroupV1": false } } })).map(drop)
}

fn every_pod_reaches_the_others(tenant: &Tenant) -> Result<()> {
    tenant.kubectl.run("rollout status deploy/web --timeout=5m")?;
    eventually(|| {
        for pod in tenant.kubectl.list("pods -l app=web")? {
            tenant.kubectl.shell(name(&pod), "wget -qO- -T 5 web.default.svc.cluster.local")?;
        }
        Ok(())
    })
}

#[test]
fn soak_a_real_installation_defaults_to_the_newest_minor_that_has_run() -> Result<()> {
    crate::real_clusters::in_a_realistic_cluster("defaults", |space| {
        let tenant = space.create("demo", &json!({}), 1)?;
        let resource = tenant.wait_until(&["UpToDate"])?;
        assert_eq!(
            [&resource["status"]["version"], &resource["status"]["record"]["etcdVersion"]],
            [&*DEFAULT.version.to_string(), DEFAULT.etcd]
        );
        let is_supported = DEFAULT.out_of_support(jiff::Timestamp::now()).is_none();
        assert_eq!(condition(&resource, "Supported").is_some_and(|it| it["status"] == "True"), is_supported);
        let node = tenant.kubectl.get("node demo-worker-0")?["status"].take();
        assert_eq!(node["nodeInfo"]["kubeletVersion"], DEFAULT.version.to_string());
        assert!(text(&node["nodeInfo"]["containerRuntimeVersion"]).starts_with("containerd://2."));
        eventually(|| {
            let images = tenant.kubectl.get("node demo-worker-0")?["status"]["images"].to_string();
            ensure!(
                images.contains(DEFAULT.core_dns) && images.contains(&format!("pause:{}", DEFAULT.pause)),
                "{images}"
            );
            Ok(())
        })?;
        tenant.serve_web("web", 1)?;
        every_pod_reaches_the_others(&tenant)
    })
}
