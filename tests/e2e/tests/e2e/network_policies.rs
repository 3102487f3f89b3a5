//! NetworkPolicies in a tenant. The agent's own tests have each kind of rule.

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, Kubectl, Machine, Run, Space, eventually, step, upstream};
use serde_json::{Value, json};

fn policy(name: &str, spec: &Value) -> Value {
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": name }, "spec": spec })
}

/// From its first moment, it logs each page that it gets from `address`.
fn run_client(kubectl: &Kubectl, name: &str, node: &str, address: &str) -> Result<()> {
    let script =
        format!("trap exit TERM; echo began; while :; do timeout 1 wget -qO- {address} 2>/dev/null; sleep 0.2; done");
    let spec = json!({ "nodeName": node, "containers": [{ "name": "main", "image": BUSYBOX, "command": ["sh", "-c", script] }] });
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "labels": { "role": name } }, "spec": spec }))
}

fn pages(kubectl: &Kubectl, client: &str) -> Result<usize> {
    let log = kubectl.run(&format!("logs {client}"))?;
    ensure!(log.starts_with("began"), "{client} has not begun");
    Ok(log.matches("web-").count())
}

#[test]
fn soak_policies_hold_on_a_machine_from_a_pods_first_packet_and_through_a_boot() -> Result<()> {
    Space::test("policies", |space| {
        let tenant = space.create("demo", &json!({ "kubelet": { "config": { "maxPods": 42 } } }), 0)?;
        let (kubectl, machine) = (&tenant.kubectl, Machine::add(space.lab, "guarded", "")?);
        machine.shell(&space.berth("join-command demo").run()?)?;
        assert_eq!(kubectl.wait_until("node guarded", &["Ready"])?["status"]["capacity"]["pods"], "42");
        tenant.serve_web("web", 1)?;
        let address = kubectl.run("get service web --output=jsonpath={.spec.clusterIP}")?;
        let role = |name: &str| json!({ "matchLabels": { "role": name } });
        kubectl.apply(&policy("no-way-out", &json!({ "podSelector": role("caged"), "policyTypes": ["Egress"] })))?;
        let from = json!([{ "podSelector": role("friend") }, { "podSelector": role("caged") }]);
        kubectl.apply(&policy(
            "web",
            &json!({ "podSelector": { "matchLabels": { "app": "web" } }, "ingress": [{ "from": from }] }),
        ))?;
        for client in ["caged", "stranger", "friend"] {
            run_client(kubectl, client, "guarded", &address)?;
        }
        let only_the_friend_gets_pages = || {
            eventually(|| Some(pages(kubectl, "friend")?).filter(|count| *count > 10).context("it gets no pages"))?;
            assert_eq!([eventually(|| pages(kubectl, "caged"))?, eventually(|| pages(kubectl, "stranger"))?], [0, 0]);
            Ok(())
        };
        step("new pods", only_the_friend_gets_pages)?;
        step("after a boot", || {
            for verb in ["halt", "boot"] {
                space.lab.bare_berth(&format!("sandbox machine {verb} guarded")).run()?;
            }
            kubectl.run("wait pods caged stranger friend --for=jsonpath={.status.containerStatuses[0].restartCount}=1 --timeout=4m")?;
            only_the_friend_gets_pages()
        })?;
        step("turned off", || {
            tenant.change(&json!({ "addons": { "networkPolicy": { "enabled": false } } }))?;
            eventually(|| {
                Some(pages(kubectl, "caged")?.min(pages(kubectl, "stranger")?))
                    .filter(|it| *it > 0)
                    .context("it is still on")
            })
            .map(drop)
        })
    })
}

#[test]
fn soak_upstreams_network_policy_tests_pass() -> Result<()> {
    crate::real_clusters::in_a_realistic_cluster("upstream-policies", |space| {
        // Not every kernel has SCTP.
        let passed = upstream::run(&space.create("demo", &json!({}), 2)?, "Netpol", Some("SCTPConnectivity"), 4)?;
        ensure!(passed >= 47, "only {passed} tests were found");
        Ok(())
    })
}
