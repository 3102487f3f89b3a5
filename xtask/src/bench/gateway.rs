//! The gateway beside HAProxy, which runs in the gateway's own network and cgroups, and routes the same name to the same server.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use berth_api::gateway::GatewayNames;
use berth_api::names::SET_LABEL;
use berth_api::roles::port;
use berth_e2e::{Processes, Run, Space, eventually, tools};
use berth_plan::objects::text;
use serde_json::json;

use super::figure::{Figure, Target};
use super::{Options, load};
use crate::programs::as_root;

const HAPROXY_PORT: u16 = 8553;
const FIGURES: [(&str, &str, Target); 2] = [
    ("Gateway: bytes per CPU second", "GiB", Target::AtLeast(1.0)),
    ("Gateway: added connect time", "µs", Target::AtMost(1.0)),
];

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-gateway", |space| {
        let system = space.kubectl.within("berth-system");
        let address = system.list("pods -l app.kubernetes.io/component=gateway")?.remove(0)["status"]["podIP"].take();
        let server = SocketAddr::new(space.lab.access.gateway_for_machines.ip(), port::TUNNEL);
        let (name, gateway) = (route_to(space, server)?, Processes::of_role(space.lab, "gateway")?);
        let settings = space.file("haproxy.cfg", &haproxy_settings(&name, server))?;
        let _running = haproxy(&gateway.0[0])?.arg(&settings).start()?;
        let is_haproxy = |words: &str| words.contains(&*settings.to_string_lossy()) && words.contains("ld-linux");
        let node = Processes::of(&space.kubectl.within("kube-system").list("pods -l k8s-app=kube-proxy")?)?;
        let node = node.only("comm", |program| program.trim() == "kube-proxy")?;
        let load = |port: u16| {
            let mut command = in_network_of(&node.0[0]);
            command.arg(std::env::current_exe()?).args([
                "load",
                &server.to_string(),
                &format!("{}:{port}", text(&address)),
                &name,
            ]);
            anyhow::Ok(command)
        };
        let sample = |port, proxy: &Processes| {
            let (added, before) = (eventually(|| load(port)?.run())?.parse()?, proxy.cpu_seconds());
            load(port)?.arg("--bulk").run()?;
            anyhow::Ok([f64::from(load::GIB) / (proxy.cpu_seconds() - before), added])
        };
        let (mut figures, haproxy) =
            (FIGURES.map(|it| Figure::new("HAProxy", it)), eventually(|| Processes::matching("cmdline", is_haproxy))?);
        join_cgroups(&haproxy.0[0], &gateway.0[0])?;
        for _ in 0..options.samples {
            let samples = sample(port::GATEWAY, &gateway)?.into_iter().zip(sample(HAPROXY_PORT, &haproxy)?);
            figures.iter_mut().zip(samples).for_each(|(figure, (berth, baseline))| figure.add(berth, baseline));
        }
        Ok(figures.into())
    })
}

fn in_network_of(process: &Path) -> Command {
    let mut command = as_root("nsenter");
    command.arg(format!("--net={}", process.join("ns/net").display())).arg("--");
    command
}

/// The kernel's accounting costs a process more, the deeper its cgroup is.
fn join_cgroups(process: &Path, other: &Path) -> Result<()> {
    let id = process.file_name().unwrap_or_default().to_string_lossy();
    for line in std::fs::read_to_string(other.join("cgroup"))?.lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let members =
            Path::new("/sys/fs/cgroup").join(controllers).join(group.trim_start_matches('/')).join("cgroup.procs");
        if members.exists() {
            as_root("tee").arg(members).run_with(&id)?;
        }
    }
    Ok(())
}

fn haproxy(gateway: &Path) -> Result<Command> {
    let (root, mut command) = (tools::debian("haproxy")?, in_network_of(gateway));
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    command.arg(libraries.join("ld-linux-x86-64.so.2")).arg("--library-path").arg(libraries);
    command.arg(root.join("usr/sbin/haproxy")).args(["-db", "-f"]);
    Ok(command)
}

/// Tuned as the gateway is: one thread, and splicing through pipes of the same size.
fn haproxy_settings(name: &str, server: SocketAddr) -> String {
    format!(
        "global
           nbthread 1
           maxconn 100
           tune.pipesize 524288
         defaults
           mode tcp
           option splice-request
           option splice-response
           timeout connect 2s
           timeout client 20s
           timeout server 20s
         frontend all
           bind :{HAPROXY_PORT}
           tcp-request inspect-delay 10s
           tcp-request content accept if {{ req.ssl_hello_type 1 }}
           use_backend tenant if {{ req.ssl_sni -i {name} }}
         backend tenant
           server only {server}\n"
    )
}

/// A paused tenant has no pods, and its route is whatever its status says. Returns the server name.
fn route_to(space: &Space, server: SocketAddr) -> Result<String> {
    let names = GatewayNames::new(space.name(), "demo", berth_api::gateway::UNRESOLVED_DOMAIN);
    space.apply("TenantCluster", "demo", &json!({ "paused": true }))?;
    space.kubectl.wait_until("tc demo", &["Paused"])?;
    let route = json!({ "gateway": { "names": names, "service": "load" } });
    space.kubectl.patch("tc demo --subresource=status", &json!({ "status": route }))?;
    space.kubectl.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": { "name": "load", "labels": { "kubernetes.io/service-name": "load", SET_LABEL: "bench" } },
        "addressType": "IPv4",
        "endpoints": [{ "addresses": [server.ip()] }],
    }))?;
    Ok(names.tunnel())
}
