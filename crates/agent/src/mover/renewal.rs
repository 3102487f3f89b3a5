//! Gets a kubelet a new client certificate as it would itself: by asking with the old one.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_pki::{Certificate, Request};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use tokio::time::{sleep, timeout};

use super::kubelet::write_whole;

const DEADLINE: Duration = Duration::from_mins(1);

pub async fn renew(kubeconfig: &Path, current: &Path) -> Result<()> {
    let node = Certificate::parse(&std::fs::read_to_string(current)?)?.common_name;
    let (request, key) = Request::create(&node, "system:nodes")?;
    let certificate =
        timeout(DEADLINE, ask(kubeconfig, request)).await.context("the request was not signed in time")??;
    // The kubelet refuses to rotate a file that is not a link.
    let (file, link) = (current.with_file_name("kubelet-client-moved.pem"), current.with_extension("new"));
    write_whole(&file, &(certificate + &key), 0o600)?;
    crate::files::remove(&link)?;
    std::os::unix::fs::symlink(&file, &link)?;
    Ok(std::fs::rename(link, current)?)
}

async fn ask(kubeconfig: &Path, request: String) -> Result<String> {
    let config =
        Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &KubeConfigOptions::default()).await?;
    let requests = Api::<CertificateSigningRequest>::all(Client::try_from(config)?);
    let spec = CertificateSigningRequestSpec {
        request: ByteString(request.into_bytes()),
        signer_name: "kubernetes.io/kube-apiserver-client-kubelet".into(),
        usages: Some(vec!["digital signature".into(), "client auth".into()]),
        ..CertificateSigningRequestSpec::default()
    };
    let metadata = ObjectMeta { generate_name: Some("berth-mover-".into()), ..ObjectMeta::default() };
    let name = requests
        .create(&PostParams::default(), &CertificateSigningRequest { metadata, spec, status: None })
        .await?
        .name_any();
    loop {
        if let Some(certificate) = requests.get(&name).await?.status.and_then(|status| status.certificate) {
            return Ok(String::from_utf8(certificate.0)?);
        }
        sleep(Duration::from_millis(250)).await;
    }
}
