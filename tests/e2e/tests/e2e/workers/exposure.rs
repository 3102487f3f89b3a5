//! One tenant, with IPv6 first, goes through every exposure and takes its nodes along.

use anyhow::{Result, ensure};
use berth_e2e::{Machine, Run, Space, Tenant, eventually, refusal};
use berth_plan::objects::text;
use serde_json::{Value, json};

use super::joining::Token;
use super::probes::{Probe, Probes};
use super::put;
use super::step;

const MACHINE: &str = "mover";
const WORKER: &str = "demo-worker-0";
/// Every name below it leads to the management machine.
const DOMAIN: &str = "gateway.sandbox.local";

#[test]
fn soak_nodes_follow_a_tenant_through_every_exposure() -> Result<()> {
    Space::test("exposure", |space| {
        let spec = json!({
            "replicas": 2,
            // Kubernetes gives out the lowest node ports last.
            "endpoint": { "type": "NodePort", "port": 30043, "tunnelPort": 30032, "ipFamilies": ["IPv6", "IPv4"], "extraNames": [format!("extra.{DOMAIN}")] },
            "network": { "podCIDRs": ["fd00:210::/56", "10.210.0.0/16"], "serviceCIDRs": ["fd00:211::/112", "10.211.0.0/16"] },
        });
        space.apply("TenantCluster", "demo", &spec)?;
        let machine = Machine::add(space.lab, MACHINE, "")?;
        step("JoinTokens", || join_with_a_token(space, &machine))?;
        step("NodePort", || node_port(space))?;
        step("ClusterIP", || cluster_ip(space))?;
        step("Gateway, with a name of its own", || gateway(space, &machine))?;
        step("LoadBalancer with an IP", || load_balancer(space, &machine))?;
        step("LoadBalancer with a host name", || named_load_balancer(space, &machine))
    })
}

fn join_with_a_token(space: &Space, machine: &Machine) -> Result<()> {
    let tenant = settled(space, "https://[fd77::a]:30043")?;
    let brief = Token::create(&tenant, "brief", "30s")?;
    brief.wait_for_answer(machine, "200")?;
    let lasting = Token::create(&tenant, "lasting", "1h")?;
    assert_eq!(lasting.part("hostsLine"), "");
    machine.shell(&lasting.part("command"))?;
    Probes::new(space)?.deploy(&tenant.kubectl)?;
    Probe::on(&tenant.kubectl, MACHINE)?;

    lasting.wait_for_answer(machine, "200")?;
    space.kubectl.run("delete jointoken lasting")?;
    lasting.wait_for_answer(machine, "401")?;
    space.kubectl.wait_for_fault("jointoken brief", "Ready", "Expired")?;
    brief.wait_for_answer(machine, "401")?;
    space.kubectl.wait_until_gone("secret brief-join lasting-join")
}

fn node_port(space: &Space) -> Result<()> {
    let tenant = settled(space, "https://[fd77::a]:30043")?;
    let probe = works(&tenant, MACHINE)?;
    assert!(probe.ip.starts_with("fd00:210:") || probe.ip.starts_with("10.210."), "{}", probe.ip);
    assert!(tenant.kubectl.shell(&probe.pod, "echo $KUBERNETES_SERVICE_HOST")?.starts_with("fd00:211:"));
    // The Service picks a replica at random, and that one passes the agent on to the other.
    eventually(|| {
        let page = space.lab.shell(MACHINE, "curl -sS http://127.0.0.1:10267/metrics")?;
        ensure!(page.contains("berth_agent_tunnel_sessions 2"), page);
        Ok(())
    })?;
    (0..10).try_for_each(|_| probe.exec(&tenant.kubectl))?;
    tenant.kubectl.run(&format!("get nodes --server=https://extra.{DOMAIN}:30043"))?;
    refusal(
        tenant.kubectl.run(&format!("get nodes --server=https://other.{DOMAIN}:30043")),
        "certificate is valid for",
    );
    Ok(())
}

/// The machine cannot reach this address, and is cut off until the next step.
fn cluster_ip(space: &Space) -> Result<()> {
    expose(space, json!({ "type": "ClusterIP", "port": 443 }))?;
    let ip = eventually(|| {
        let service = space.kubectl.get("service demo-endpoint")?;
        ensure!(service["spec"]["type"] == "ClusterIP", "the Service is as it was");
        Ok(text(&service["spec"]["clusterIP"]).to_owned())
    })?;
    let host = if ip.contains(':') { format!("[{ip}]") } else { ip };
    let tenant = settled(space, &format!("https://{host}:443"))?;
    space.apply("WorkerPool", "demo", &json!({ "cluster": "demo", "replicas": 1 }))?;
    works(&tenant, WORKER).map(drop)
}

fn gateway(space: &Space, machine: &Machine) -> Result<()> {
    let own = format!("api.demo.{DOMAIN}");
    let names = [format!("more.demo.{DOMAIN}"), format!("ungranted.{DOMAIN}")];
    expose(space, json!({ "type": "Gateway", "address": own, "port": 30443, "extraNames": names }))?;
    let advice = space.kubectl.wait_for_fault("tc demo", "EndpointReady", "NameNotGranted")?;
    assert!(advice.contains("berth.dev/gateway-names"), "{advice}");
    space
        .kubectl
        .run(&format!("annotate --overwrite namespace {} berth.dev/gateway-names=*.demo.{DOMAIN}", space.name()))?;
    let tenant = settled(space, &format!("https://{own}:30443"))?;
    assert!(!std::fs::read_to_string(&tenant.kubectl.kubeconfig)?.contains("tls-server-name"));
    tenant.kubectl.run(&format!("get nodes --server=https://{}:30443", names[0]))?;
    refusal(tenant.kubectl.run(&format!("get nodes --server=https://{}:30443", names[1])), "unrecognized name");
    space.kubectl.wait_until_gone("service demo-endpoint demo-replicas")?;

    space.apply("TenantCluster", "rival", &json!({ "endpoint": { "address": own } }))?;
    space.kubectl.wait_for_fault("tc rival", "EndpointReady", "NameTaken")?;
    space.kubectl.run("delete tc rival --wait=false")?;

    move_machine(space, machine)?;
    works(&tenant, MACHINE)?;
    works(&tenant, WORKER)?;
    space.kubectl.run("delete workerpool demo --timeout=5m").map(drop)
}

/// Nothing in the sandbox balances loads, but kube-proxy serves an address that the status names.
fn load_balancer(space: &Space, machine: &Machine) -> Result<()> {
    let before = space.tenant("demo")?.seen_from_the_lab()?;
    let settings = json!({ "class": "example.com/lb", "annotations": { "example.com/size": "small" }, "sourceRanges": ["10.77.0.0/24"] });
    expose(space, json!({ "type": "LoadBalancer", "port": 16443, "tunnelPort": 18132, "loadBalancer": settings }))?;
    before.wait_for_fault("EndpointReady", "AddressPending")?;
    // The old address serves until there is a new one.
    Probe::on(&before.kubectl, MACHINE)?;
    let service = space.kubectl.get("service demo-endpoint")?;
    assert_eq!(service["spec"]["loadBalancerClass"], "example.com/lb");
    assert_eq!(service["spec"]["loadBalancerSourceRanges"], json!(["10.77.0.0/24"]));
    assert_eq!(service["metadata"]["annotations"]["example.com/size"], "small");

    report_ingress(space, &json!({ "ip": "10.77.0.10" }))?;
    let tenant = settled(space, "https://10.77.0.10:16443")?;
    assert!(tenant.wait_until(&["Ready"])?["status"]["gateway"].is_null());
    move_machine(space, machine)?;
    works(&tenant, MACHINE).map(drop)
}

/// A second Service stands for the balancer behind the name.
fn named_load_balancer(space: &Space, machine: &Machine) -> Result<()> {
    let ports = [("api", 16443, 6443), ("tunnel", 18132, 8132)];
    let spec = json!({
        "externalIPs": ["10.77.0.10"],
        "selector": space.kubectl.get("service demo-endpoint")?["spec"]["selector"],
        "ports": ports.map(|(name, port, target)| json!({ "name": name, "port": port, "targetPort": target })),
    });
    put(
        &space.kubectl,
        &json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "balancer" }, "spec": spec }),
    )?;
    report_ingress(space, &json!({ "hostname": format!("balancer.{DOMAIN}") }))?;
    let tenant = settled(space, &format!("https://balancer.{DOMAIN}:16443"))?;
    move_machine(space, machine)?;
    works(&tenant, MACHINE).map(drop)
}

/// Replaces the whole endpoint.
fn expose(space: &Space, endpoint: Value) -> Result<()> {
    let changes = [("replicas", json!(1)), ("endpoint", endpoint)];
    let patch =
        changes.map(|(field, value)| json!({ "op": "replace", "path": format!("/spec/{field}"), "value": value }));
    space.kubectl.command("patch tc demo --type=json --patch").arg(json!(patch).to_string()).run().map(drop)
}

fn report_ingress(space: &Space, ingress: &Value) -> Result<()> {
    let status = json!({ "status": { "loadBalancer": { "ingress": [ingress] } } });
    space.kubectl.patch("service demo-endpoint --subresource=status", &status)
}

/// Waits until the status, the kubeconfig and `cluster-info` have the address, and it answers.
fn settled<'a>(space: &'a Space, url: &str) -> Result<Tenant<'a>> {
    let nodes = eventually(|| {
        let status = space.kubectl.wait_until("tc demo", &["Ready", "UpToDate"])?["status"].take();
        ensure!(status["endpoint"] == url, "the endpoint is {}", status["endpoint"]);
        Ok(text(&status["nodes"]["address"]).to_owned())
    })?;
    let tenant = space.tenant("demo")?.seen_from_the_lab()?;
    assert_eq!(tenant.kubectl.run("config view --output=jsonpath={.clusters[0].cluster.server}")?, url);
    eventually(|| {
        let info = tenant.kubectl.within("kube-public").get("configmap cluster-info")?;
        ensure!(text(&info["data"]["kubeconfig"]).contains(&nodes), "cluster-info is {info}");
        Ok(())
    })?;
    Ok(tenant)
}

fn move_machine(space: &Space, machine: &Machine) -> Result<()> {
    machine.shell(&space.berth("join-command demo --move").run()?).map(drop)
}

/// Waits until the node's agent dials the present address, and a pod there is in reach and reaches the API.
fn works(tenant: &Tenant, node: &str) -> Result<Probe> {
    let address = text(&tenant.wait_until(&["Ready"])?["status"]["nodes"]["address"]).to_owned();
    let agents = format!("pods -l k8s-app=berth-agent --field-selector=spec.nodeName={node},status.phase=Running");
    eventually(|| {
        let pods = tenant.kubectl.within("kube-system").list(&agents)?;
        ensure!(
            pods.iter().any(|pod| pod["spec"].to_string().contains(&address)),
            "no agent on {node} dials {address}"
        );
        Ok(())
    })?;
    let probe = Probe::on(&tenant.kubectl, node)?;
    probe.reach_the_api(&tenant.kubectl).map(|()| probe)
}
