//! Berth's NetworkPolicies, by dialling from a tenant's pods.

use anyhow::{Context, Result, ensure};
use berth_e2e::{Machine, Run, Space, Tenant, eventually, step};
use berth_plan::objects::{name, text};
use berth_sandbox::addresses::{FIRST_MACHINE, PUBLIC, SWITCH};
use serde_json::{Value, json};

use super::in_a_realistic_cluster;

const MANAGEMENT_API: &str = "10.96.0.1:443";

fn address(pod: &Value) -> &str {
    text(&pod["status"]["podIP"])
}

fn answers(tenant: &Tenant, pod: &str, place: &str) -> Result<bool> {
    let (host, port) = place.rsplit_once(':').context("it has no port")?;
    Ok(tenant.kubectl.shell(pod, &format!("nc -w 2 {host} {port} -e true && echo yes || echo no"))? == "yes")
}

#[test]
fn soak_a_tenants_pods_reach_what_they_must_and_nothing_else() -> Result<()> {
    in_a_realistic_cluster("isolated", |space| {
        space.apply("TenantCluster", "neighbour", &json!({}))?;
        space.apply("WorkerPool", "neighbour", &json!({ "cluster": "neighbour" }))?;
        let (tenant, machine) = (space.create("demo", &json!({}), 2)?, Machine::add(space.lab, "bystander", "")?);
        tenant.wait_until(&["Isolated"])?;
        assert!(space.berth("doctor demo").run()?.contains("the management cluster enforces NetworkPolicies"));
        let workers = tenant.pods("worker")?;
        assert_ne!(workers[0]["spec"]["nodeName"], workers[1]["spec"]["nodeName"]);
        tenant.serve_web("web", 2)?;
        let pods = tenant.kubectl.list("pods -l app=web")?;
        assert_ne!(pods[0]["spec"]["nodeName"], pods[1]["spec"]["nodeName"]);
        machine.shell(&format!("systemd-run busybox httpd -f -p {}:53", machine.address()?))?;

        // Not even on the port of DNS.
        let on_machine = format!("{}:53", machine.address()?);
        for (pod, other) in pods.iter().zip(pods.iter().rev()) {
            let open = [
                "kubernetes.default.svc.cluster.local:443".to_owned(),
                "web.default.svc.cluster.local:80".into(),
                format!("{}:8080", address(other)),
                format!("{PUBLIC}:80"),
            ];
            for place in open {
                eventually(|| {
                    answers(&tenant, name(pod), &place)?.then_some(()).with_context(|| format!("{place} is closed"))
                })?;
            }
            let mut reached = Vec::new();
            // No NetworkPolicy stands between a pod and its own node.
            let worker = workers.iter().find(|it| name(it) == pod["spec"]["nodeName"]).context("it has no worker")?;
            let own_node = format!("{}:", text(&worker["status"]["hostIP"]));
            let places = closed_places(space, &tenant)?.into_iter().filter(|place| !place.starts_with(&own_node));
            let is_beside_the_api = worker["spec"]["nodeName"] == "management";
            for place in places.filter(|it| !is_beside_the_api || it != MANAGEMENT_API).chain([on_machine.clone()]) {
                reached.extend(answers(&tenant, name(pod), &place)?.then_some(place));
            }
            ensure!(reached.is_empty(), "{} has reached {reached:?}", name(pod));
        }
        step("allowEgress", || {
            space.let_workers_meet(&machine)?;
            eventually(|| answers(&tenant, name(&pods[0]), &on_machine)?.then_some(()).context("the machine is closed"))
        })?;
        step("without policies, all of those answer", || {
            space.kubectl.patch("tenantpolicy isolated", &json!({ "spec": { "isolation": { "enabled": false } } }))?;
            for place in closed_places(space, &tenant)? {
                eventually(|| {
                    answers(&tenant, name(&pods[0]), &place)?
                        .then_some(())
                        .with_context(|| format!("nothing listens at {place}"))
                })?;
            }
            Ok(())
        })?;
        space.kubectl.run("delete tenantpolicy isolated").map(drop)
    })
}

fn closed_places(space: &Space, tenant: &Tenant) -> Result<Vec<String>> {
    space.kubectl.wait_until("workerpool neighbour", &["Ready"])?;
    let neighbour = space.tenant("neighbour")?;
    let mut places = vec![
        MANAGEMENT_API.to_owned(),
        format!("{FIRST_MACHINE}:6443"),
        format!("{FIRST_MACHINE}:2379"),
        format!("{SWITCH}:80"),
    ];
    for node in space.kubectl.list("nodes")? {
        places.push(format!("{}:10250", text(&node["status"]["addresses"][0]["address"])));
    }
    for (owner, component, port) in [
        (tenant, "etcd", 2379),
        (tenant, "control-plane", 8080),
        (&neighbour, "etcd", 2379),
        (&neighbour, "control-plane", 6443),
        (&neighbour, "worker", 10250),
    ] {
        places.push(format!("{}:{port}", address(&owner.pods(component)?[0])));
    }
    for pod in space
        .kubectl
        .within("berth-system")
        .list("pods -l app.kubernetes.io/component!=probe,app.kubernetes.io/component!=confinement-probe")?
    {
        places.push(format!("{}:8080", address(&pod)));
    }
    Ok(places)
}
