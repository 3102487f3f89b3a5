//! Two pods of one worker among a thousand others, with a thousand NetworkPolicies that all select one of the two.
//!
//! The others are objects with an address and no node, which is all that an agent knows of another node's pods.

use std::time::Instant;

use anyhow::Result;
use berth_e2e::{BUSYBOX, Kubectl, Run, Space};
use serde_json::{Value, json};

use super::Options;
use super::figure::{Figure, Target};

const COUNT: u16 = 1000;
const BUDGET_SECONDS: f64 = 2.0;
const MIB: u32 = 4096;
/// The client may always reach the first.
const PORTS: [u16; 2] = [80, 81];

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-policies", |space| {
        let tenant = space.create("demo", &json!({}), 1)?;
        let (kubectl, [open, closed]) = (&tenant.kubectl, PORTS);
        let address = start_both(kubectl)?;
        add_the_others(kubectl)?;
        kubectl.apply(&policy("always", "client", open))?;
        let fetch = format!("timeout 0.1 wget -qO- {address}:{closed}/small 2>/dev/null");
        let until_open =
            || kubectl.command("exec client -- sh -c").arg(format!("until {fetch}; do sleep 0.01; done")).start();
        // One slow answer does not show that it is closed.
        let until_closed =
            || kubectl.shell("client", &format!("while {fetch} || {fetch} || {fetch} || {fetch}; do :; done"));

        let mut delay =
            Figure::new("budget", ("A change among 1,000 NetworkPolicies is in force", "s", Target::AtMost(1.0)));
        for _ in 0..options.samples {
            until_closed()?;
            let (opened, began) = (until_open()?, Instant::now());
            kubectl
                .command("create --validate=false --filename=-")
                .run_with(&policy("now", "client", closed).to_string())?;
            opened.finish()?;
            delay.add(began.elapsed().as_secs_f64(), BUDGET_SECONDS);
            kubectl.run("delete networkpolicy now")?;
        }

        let mut speed = Figure::new("not enforced", ("Pod to pod, with those policies", "MiB/s", Target::AtLeast(0.9)));
        let measure = |is_enforced: bool| {
            tenant.change(&json!({ "addons": { "networkPolicy": { "enabled": is_enforced } } }))?;
            kubectl.run("rollout status daemonset/berth-agent --namespace=kube-system --timeout=4m")?;
            if is_enforced {
                until_closed()?
            } else {
                until_open()?.finish()?
            };
            let began = Instant::now();
            kubectl.shell("client", &format!("wget -qO /dev/null {address}:{open}/large"))?;
            anyhow::Ok(f64::from(MIB) / began.elapsed().as_secs_f64())
        };
        for _ in 0..options.samples {
            speed.add(measure(true)?, measure(false)?);
        }
        Ok(vec![delay, speed])
    })
}

/// Returns the server's address.
fn start_both(kubectl: &Kubectl) -> Result<String> {
    let [first, second] = PORTS;
    let serve = format!(
        "mkdir /www; cd /www; echo >small; truncate -s {MIB}M large; httpd -p {second}; exec httpd -f -p {first}"
    );
    for (name, script) in [("server", &*serve), ("client", "exec sleep 1d")] {
        kubectl.command(&format!("run {name} --image={BUSYBOX} -- sh -c")).arg(script).run()?;
    }
    kubectl.run("wait pods server client --for=condition=Ready --timeout=4m")?;
    kubectl.run("get pod server --output=jsonpath={.status.podIP}")
}

fn add_the_others(kubectl: &Kubectl) -> Result<()> {
    let apply = |flags: &str, item: &dyn Fn(String, u16) -> Value| {
        let items: Value = (0..COUNT).map(|index| item(format!("other-{index}"), index)).collect();
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        kubectl.command(&format!("apply --server-side --filename=- {flags}")).run_with(&list.to_string())
    };
    apply("", &|name, _| {
        let spec = json!({ "schedulerName": "none", "containers": [{ "name": "main", "image": BUSYBOX }] });
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "labels": { "run": name } }, "spec": spec })
    })?;
    apply("--subresource=status", &|name, index| {
        let ip = format!("198.18.{}.{}", index / 100, index % 100 * 2);
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "status": { "podIP": ip, "podIPs": [{ "ip": ip }] } })
    })?;
    apply("", &|name, index| policy(&name, &name, 1000 + index)).map(drop)
}

/// It selects the server and the pod of its own name, and lets `peer` in.
fn policy(name: &str, peer: &str, port: u16) -> Value {
    let spec = json!({
        "podSelector": { "matchExpressions": [{ "key": "run", "operator": "In", "values": ["server", name] }] },
        "ingress": [{ "from": [{ "podSelector": { "matchLabels": { "run": peer } } }], "ports": [{ "port": port }] }],
    });
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": name }, "spec": spec })
}
