//! Moves one node to a new CA: what its kubelet trusts, and then the kubelet's own two certificates.
//!
//! It works in the kubelet's file system, wherever kubeadm or a virtual worker keeps the files. Every step first looks
//! whether it is needed, so a mover that is killed is simply run again.

mod kubelet;
mod renewal;

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_api::names::digest;
use berth_api::roles::{MoverConfig, port};
use berth_net::health::Health;
use berth_pki::Certificate;
use prometheus_client::registry::Registry;
use tokio::time::sleep;

use self::kubelet::Kubelet;
use crate::files;
use crate::repeated_errors::RepeatedErrors;

/// Holds a digest of what the kubelet was last restarted for.
const MARK: &str = "/var/lib/kubelet/berth-trust";
const PAUSE: Duration = Duration::from_secs(1);

pub async fn serve(config: MoverConfig) -> Result<()> {
    let health = Health::new(Registry::default());
    let work = async {
        let mut repeated_errors = RepeatedErrors::default();
        while let Err(error) = step(&config).await {
            repeated_errors.note("finish moving this node", &error);
            sleep(PAUSE).await;
        }
        tracing::info!("this node has moved");
        health.set_ready(true);
        std::future::pending().await
    };
    tokio::select! {
        result = work => result,
        result = health.clone().serve((Ipv4Addr::LOCALHOST, port::MOVER_HEALTH).into()) => Ok(result?),
        () = berth_net::terminated() => Ok(()),
    }
}

/// Succeeds only when nothing is left to do.
async fn step(config: &MoverConfig) -> Result<()> {
    let kubelet = Kubelet::enter()?;
    kubelet.trust(&config.bundle)?;
    let signer = config.signer.as_deref().map(Certificate::parse).transpose()?;
    let is_of_signer = |file: &Path| {
        let found = std::fs::read_to_string(file).ok().and_then(|pem| Certificate::parse(&pem).ok());
        signer.as_ref().is_none_or(|signer| found.is_some_and(|found| found.is_signed_by(signer)))
    };
    let (client, serving) = (kubelet.client_certificate()?, kubelet.serving_certificate()?);
    let wanted = digest(&serde_json::to_string(config)?, 16);
    if std::fs::read_to_string(MARK).ok().as_ref() != Some(&wanted) {
        if !is_of_signer(&client) {
            renewal::renew(&kubelet.kubeconfig, &client).await?;
        }
        // A kubelet that starts without one asks for a new one.
        if let Some(serving) = serving.filter(|file| !is_of_signer(file)) {
            files::remove(serving)?;
        }
        kubelet.restart().await?;
        files::replace(MARK, &wanted)?;
        anyhow::bail!("the kubelet is restarting");
    }
    ensure!(is_of_signer(&client), "the kubelet's client certificate is not from the new CA");
    ensure!(serving.is_none_or(|file| is_of_signer(&file)), "the kubelet has no new serving certificate yet");
    Ok(())
}
