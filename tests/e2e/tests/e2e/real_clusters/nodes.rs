//! A management node is drained, and another is lost, under a tenant with three replicas.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use berth_e2e::{Run, Tenant, Writer, eventually, step};
use berth_plan::objects::{is_ready, name, text};
use serde_json::json;

use super::in_a_realistic_cluster;

fn nodes_of(tenant: &Tenant, component: &str) -> Result<BTreeSet<String>> {
    let pods = tenant.pods(component)?;
    Ok(pods.iter().filter(|pod| is_ready(pod)).map(|pod| text(&pod["spec"]["nodeName"]).to_owned()).collect())
}

fn wait_until_whole(tenant: &Tenant) -> Result<()> {
    eventually(|| {
        ensure!(nodes_of(tenant, "etcd")?.len() == 3, "etcd is not on three nodes");
        Ok(())
    })?;
    tenant.wait_until(&["Ready", "UpToDate", "StorageReady"])?;
    tenant.space.kubectl.wait_until("workerpool demo", &["Ready"])?;
    tenant.kubectl.run("rollout status deploy/web --timeout=5m").map(drop)
}

#[test]
fn soak_three_replicas_outlast_a_drained_node_and_a_lost_one() -> Result<()> {
    in_a_realistic_cluster("nodes", |space| {
        let lab = space.lab;
        lab.berth("install --replicas 2").run()?;
        // The sandbox has one DNS pod, and no API server finds its etcd without it.
        let (system, stays) = (lab.kubectl.within("kube-system"), json!({ "kubernetes.io/hostname": "management" }));
        system.patch("deploy coredns", &json!({ "spec": { "template": { "spec": { "nodeSelector": stays } } } }))?;
        system.run("rollout status deploy/coredns --timeout=3m")?;
        let tenant = space.create("demo", &json!({ "replicas": 3, "storage": { "etcd": { "members": 3 } } }), 3)?;
        tenant.serve_web("web", 3)?;
        wait_until_whole(&tenant)?;
        for component in ["control-plane", "worker"] {
            assert_eq!(nodes_of(&tenant, component)?.len(), 3, "{component}");
        }
        let writer = Writer::start(&tenant.kubectl)?;

        step("a drain", || {
            let drain = "drain management-2 --ignore-daemonsets --delete-emptydir-data --timeout=5m";
            // The gateway goes last, so that what it may cut off is not mistaken for a failure of the tenant's pods.
            let outcome = (|| {
                lab.kubectl.run(&format!("{drain} --pod-selector=app.kubernetes.io/component!=gateway"))?;
                let failures = writer.check("a drain")?.failures;
                ensure!(failures.is_empty(), "{failures:#?}");
                lab.kubectl.run(drain)?;
                writer.check("the gateway's eviction")?.check_after_stopping_gateways(1)
            })();
            lab.kubectl.run("uncordon management-2")?;
            outcome.and_then(|()| wait_until_whole(&tenant))
        })?;
        step("a loss", || {
            lab.bare_berth("sandbox machine halt management-3").run()?;
            let outcome = (|| {
                lab.kubectl.run("wait node/management-3 --for=condition=Ready=Unknown --timeout=3m")?;
                writer.check("a loss")?;
                tenant.wait_until(&["Ready"])?;
                // Until the tenant has noticed, its scheduler may still choose a worker of that node.
                for worker in tenant.pods("worker")?.iter().filter(|it| it["spec"]["nodeName"] == "management-3") {
                    let node = name(worker);
                    tenant.kubectl.run(&format!("wait node/{node} --for=condition=Ready=Unknown --timeout=3m"))?;
                }
                tenant.serve_web("later", 1)?;
                eventually(|| tenant.kubectl.shell("deploy/later", "wget -qO- -T 3 web.default.svc.cluster.local"))
            })();
            lab.bare_berth("sandbox machine boot management-3").run()?;
            outcome.and_then(|_| wait_until_whole(&tenant))
        })?;
        writer.finish("the node's return")?;
        lab.berth("install --replicas 1").run().map(drop)
    })
}
