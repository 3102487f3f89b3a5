//! Renews the certificates of a kubeadm control plane, and sees that they are in use.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_net::tls::Identity;
use berth_pki::{Certificate, to_pem};
use nix::sys::signal::Signal;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{Instant, timeout};

use super::steps::until;
use crate::processes::Process;
use crate::programs::run_until;

/// In the order in which they need each other.
const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(2);

fn components() -> impl Iterator<Item = &'static str> {
    COMPONENTS.into_iter().filter(|name| Path::new(&format!("/etc/kubernetes/manifests/{name}.yaml")).exists())
}

fn file(process: &Process, flag: &str) -> Result<String> {
    let path = process.flag(flag).with_context(|| format!("it has no {flag}"))?;
    fs::read_to_string(path).with_context(|| format!("cannot read {path}"))
}

pub async fn renew(mut kubeadm: Command, deadline: Instant) -> Result<()> {
    let api_server = Process::find("kube-apiserver")?;
    let before = file(&api_server, "--tls-cert-file")?;
    run_until(kubeadm.args(["certs", "renew", "all"]), deadline).await?;
    ensure!(file(&api_server, "--tls-cert-file")? != before, "kubeadm renewed nothing: is the CA's key on this node?");
    Ok(())
}

/// The kubelet starts each again. Moving its manifest aside would leave it stopped if this agent were killed.
pub async fn restart_components(deadline: Instant) -> Result<()> {
    ensure!(components().next().is_some(), "this node has no static pod of a control plane");
    for name in components() {
        let old = until(deadline, async || Process::find(name)).await?;
        if old.stop(Signal::SIGTERM).await.is_err() {
            old.stop(Signal::SIGKILL).await?;
        }
        until(deadline, async || check(name).await).await.with_context(|| format!("{name} did not come back"))?;
    }
    Ok(())
}

pub async fn check_served(deadline: Instant) -> Result<()> {
    ensure!(components().next().is_some(), "this node has no static pod of a control plane");
    for name in components() {
        until(deadline, async || check(name).await).await.context(name)?;
    }
    Ok(())
}

/// Whether it runs, and serves the certificate that is on the disk. The last two components serve none of kubeadm's.
async fn check(name: &str) -> Result<()> {
    let process = Process::find(name)?;
    let (host, address, flags) = match name {
        "etcd" => {
            let urls = process.flag("--listen-client-urls").unwrap_or_default();
            let url = url::Url::parse(urls.split(',').next().unwrap_or_default())?;
            let address = url.socket_addrs(|| None)?.pop().context("it listens nowhere")?;
            ("localhost", address, ["--cert-file", "--trusted-ca-file", "--cert-file", "--key-file"])
        }
        "kube-apiserver" => {
            let ip: std::net::IpAddr = process.flag("--advertise-address").unwrap_or("127.0.0.1").parse()?;
            let address = (ip, process.flag("--secure-port").unwrap_or("6443").parse()?).into();
            let flags = ["--tls-cert-file", "--client-ca-file", "--kubelet-client-certificate", "--kubelet-client-key"];
            ("kubernetes", address, flags)
        }
        _ => return Ok(()),
    };
    let [own, ca, certificate, key] = flags.map(|flag| file(&process, flag));
    let identity = Identity::new(&ca?, Some((&certificate?, &key?)))?;
    let served = timeout(HANDSHAKE_DEADLINE, async { identity.served(host, TcpStream::connect(address).await?).await });
    let served = Certificate::parse(&to_pem(&served.await??))?;
    ensure!(served == Certificate::parse(&own?)?, "it still serves a certificate that ends at {}", served.not_after);
    Ok(())
}
