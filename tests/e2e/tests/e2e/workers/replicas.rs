//! The tunnel with several API servers, while they come and go.

use std::thread;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Machine, Tenant, eventually, refusal};
use berth_plan::objects::{is_ready, name};
use serde_json::json;

use super::probes::Probe;

/// Drops all packets, as a pulled cable does. Unlike taking the interface down, it keeps the routes.
const CUT: &str = "nft 'add table inet cut; \
    add chain inet cut in { type filter hook prerouting priority -500; }; add rule inet cut in iifname eth0 drop; \
    add chain inet cut out { type filter hook postrouting priority 500; }; add rule inet cut out oifname eth0 drop'";

pub fn scale_up(tenant: &Tenant, pods: &[Probe]) -> Result<()> {
    tenant.edit(&json!({ "replicas": 3 }))?;
    // A replica that took traffic before it had its agents would fail one of these.
    eventually(|| {
        pods.iter().try_for_each(|pod| pod.exec(&tenant.kubectl)).expect("an exec failed while replicas were added");
        ready_replicas(tenant)
    })?;
    assert_eq!(tenant.kubectl.within("berth-tunnel").list("leases")?.len(), 3);
    let before = metrics(tenant, DIALS)?;
    hundred_execs(tenant, pods);
    let after = metrics(tenant, DIALS)?;
    assert!(
        before.iter().zip(&after).all(|(before, after)| after > before),
        "a replica was idle: {before:?} {after:?}"
    );
    Ok(())
}

pub fn kill_one(tenant: &Tenant, pods: &[Probe]) -> Result<()> {
    let victim = ready_replicas(tenant)?.remove(0);
    for container in ["kube-apiserver", "sidecar"] {
        tenant.space.lab.kill(tenant.space.name(), &victim, container)?;
    }
    hundred_execs(tenant, pods);
    wait_for_sessions(tenant, 3)
}

/// `pods[0]` is on `machine`.
pub fn cut_a_link(tenant: &Tenant, machine: &Machine, pods: &[Probe]) -> Result<()> {
    let replaced = ready_replicas(tenant)?.remove(0);
    machine.shell(CUT)?;
    // Its successor must not wait for ever for the agent that is away, and that agent must find it later.
    tenant.space.kubectl.run(&format!("delete pod {replaced}"))?;
    wait_for_sessions(tenant, 2)?;
    refusal(pods[0].exec(&tenant.kubectl), &format!("no tunnel agent is connected from node {}", machine.name));
    pods[1].exec(&tenant.kubectl)?;

    machine.shell("nft delete table inet cut")?;
    wait_for_sessions(tenant, 3)?;
    hundred_execs(tenant, pods);
    Ok(())
}

fn hundred_execs(tenant: &Tenant, pods: &[Probe]) {
    let some = |first: usize| -> Vec<_> {
        (first..first + 25).filter_map(|turn| pods[turn % pods.len()].exec(&tenant.kubectl).err()).collect()
    };
    let failures = thread::scope(|scope| {
        let runs = [0, 25, 50, 75].map(|first| scope.spawn(move || some(first)));
        runs.into_iter()
            .flat_map(|run| run.join().expect("a thread panicked"))
            .map(|error| format!("{error:#}"))
            .collect::<Vec<_>>()
    });
    assert!(failures.is_empty(), "{} of 100 execs failed: {failures:#?}", failures.len());
}

fn ready_replicas(tenant: &Tenant) -> Result<Vec<String>> {
    let pods = tenant.pods("control-plane")?;
    let ready: Vec<_> = pods.iter().filter(|pod| is_ready(pod)).map(|pod| name(pod).to_owned()).collect();
    ensure!(ready.len() == 3, "the ready replicas are {ready:?}");
    Ok(ready)
}

fn wait_for_sessions(tenant: &Tenant, nodes: u64) -> Result<()> {
    eventually(|| {
        let agents = metrics(tenant, "berth_tunnel_agents")?;
        ensure!(agents == [nodes; 3], "the replicas have {agents:?} agents");
        Ok(())
    })
}

const DIALS: &str = r#"berth_tunnel_dials_total{outcome="connected"}"#;

/// The value at each of the three replicas.
fn metrics(tenant: &Tenant, series: &str) -> Result<Vec<u64>> {
    let of = |pod: &String| {
        let path = format!("/api/v1/namespaces/{}/pods/{pod}:8080/proxy/metrics", tenant.space.name());
        let page = tenant.space.kubectl.run(&format!("get --raw {path}"))?;
        let value = page.lines().find_map(|line| line.strip_prefix(series)).unwrap_or("0");
        value.trim().parse().with_context(|| format!("{series} is {value}"))
    };
    ready_replicas(tenant)?.iter().map(of).collect()
}
