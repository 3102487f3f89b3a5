//! The one process that stands on both sides of the sandbox's wall.
//!
//! Its main thread is *inside*, in the switch's network namespace. One other thread stays *outside*, on the computer's
//! network, for the uplink. A socket belongs for good to the side on which it was made, which is how a listener on the
//! computer's loopback address can be served from inside.

mod balancers;
mod dns;
mod forward;
pub mod releases;
pub mod volumes;

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::config::KubeConfigOptions;
use kube::{Client, Config};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use self::forward::Forward;
use super::cgroup::Group;
use super::{cluster, network, process, progress};
use crate::addresses::{API_PORT, FIRST_MACHINE, GATEWAY_PORT, INGRESS_PORTS, REGISTRY_PORT, SWITCH};
use crate::paths::Paths;
use crate::state::State;
use crate::{Task, files, system};

/// Before another try, after something has failed.
const PAUSE: Duration = Duration::from_secs(1);

fn group(paths: &Paths) -> Group {
    Group::sandbox(paths).child("daemon")
}

/// Unless it is running.
pub fn start(paths: &Paths) -> Result<()> {
    let alive = || files::is_held(&paths.daemon_alive());
    if alive() {
        return Ok(());
    }
    // A daemon that was killed leaves its children.
    stop(paths)?;
    process::launch(paths, &Task::Daemon, "the sandbox's daemon", &paths.daemon_log(), alive)
}

pub fn stop(paths: &Paths) -> Result<()> {
    group(paths).destroy()
}

pub fn run(paths: &Paths) -> Result<()> {
    process::detach()?;
    group(paths).join()?;
    let state = State::require(paths)?;
    let registry_address = SocketAddr::from((SWITCH, REGISTRY_PORT));
    let mut forwards = vec![
        Forward::bind(state.ports.api, (FIRST_MACHINE, API_PORT).into())?,
        Forward::bind(state.ports.gateway, (FIRST_MACHINE, GATEWAY_PORT).into())?,
        // The registry has no passwords, and what is pushed to it runs as root.
        Forward::bind(state.ports.registry, registry_address)?.only_for_owner_of(paths)?,
    ];
    for (outside, inside) in state.ports.ingress.into_iter().flatten().zip(INGRESS_PORTS) {
        forwards.push(Forward::bind(outside, (FIRST_MACHINE, inside).into())?);
    }
    let outside = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let (stopped, mut first_stop) = mpsc::channel(1);
    if state.uplink {
        outside.spawn(supervise("slirp4netns", uplink(paths), stopped.clone()));
    }

    network::enter(&network::switch(paths))?;
    process::runtime()?.block_on(async {
        tokio::spawn(supervise("httpd", releases::server(paths), stopped.clone()));
        tokio::spawn(supervise("docker-registry", registry(paths)?, stopped));
        tokio::spawn(volumes::provide(paths.clone()));
        tokio::spawn(balancers::provide(paths.clone()));
        dns::serve(paths.clone(), state.uplink.then(|| outside.handle().clone())).await?;
        for forward in forwards {
            forward.serve()?;
        }
        tokio::select! {
            () = children_serve(registry_address, state.uplink) => {}
            Some(name) = first_stop.recv() => bail!("{name} does not start"),
        }
        let _alive = files::hold(&paths.daemon_alive())?;
        std::future::pending().await
    })
}

/// The deadline is that of whoever started the daemon.
async fn children_serve(registry: SocketAddr, uplink: bool) {
    let routed = || files::read("/proc/thread-self/net/route").is_ok_and(|it| it.contains(network::UPLINK_INTERFACE));
    while TcpStream::connect(registry).await.is_err() || (uplink && !routed()) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

fn registry(paths: &Paths) -> Result<Command> {
    let settings = json!({
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": true}},
        "storage": {"filesystem": {"rootdirectory": paths.registry()}},
        "http": {"addr": format!(":{REGISTRY_PORT}"), "relativeurls": true},
    });
    let path = paths.private().join("registry.json");
    files::write(&path, settings.to_string())?;
    let mut command = system::command("/usr/bin/docker-registry");
    command.arg("serve").arg(path);
    Ok(command)
}

/// A network stack in user space: what machines send leaves as ordinary connections of this computer.
fn uplink(paths: &Paths) -> Command {
    let mut command = system::command("/usr/bin/slirp4netns");
    command.args(["--configure", "--mtu=1500", "--cidr=10.77.1.0/24", "--disable-host-loopback", "--disable-dns"]);
    command.args(["--enable-seccomp", "--netns-type=path"]).arg(network::switch(paths)).arg(network::UPLINK_INTERFACE);
    command
}

/// Keeps a program running, on the side of the thread that polls this.
async fn supervise(name: &'static str, command: Command, stopped: mpsc::Sender<&'static str>) {
    let mut command = tokio::process::Command::from(command);
    loop {
        match command.status().await.with_context(|| format!("cannot start {name}")) {
            Ok(status) => progress::say(&format!("{name} stopped ({status})")),
            Err(error) => progress::say(&format!("{error:#}")),
        }
        let _ = stopped.try_send(name);
        tokio::time::sleep(PAUSE).await;
    }
}

/// After any failure it starts over, which lists everything and so makes up for what was missed.
async fn keep_watching<F: Future<Output = Result<()>>>(what: &str, paths: &Paths, watch: impl Fn(Client) -> F) {
    let mut reported = String::new();
    loop {
        let attempt = async {
            let kubeconfig = cluster::admin_kubeconfig(paths)?;
            watch(Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?.try_into()?).await
        };
        if let Err(error) = attempt.await {
            let message = format!("{what}: {error:#}");
            if message != reported {
                progress::say(&message);
                reported = message;
            }
        }
        tokio::time::sleep(PAUSE).await;
    }
}
