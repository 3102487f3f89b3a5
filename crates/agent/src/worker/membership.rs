//! Whether the tenant's API accepts this worker, which decides whether the kubelet runs.
//!
//! A kubelet whose token is refused waits ever longer between attempts, and one whose certificate is refused never
//! goes back to its token. So both are tried here, and the kubelet is started only when it will get in.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use berth_api::roles::WorkerConfig;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::config::AuthInfo;
use kube::{Api, Client, Config};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::settings::{CLIENT_CERTIFICATE, KUBECONFIG, SERVING_CERTIFICATE};
use crate::files;
use crate::repeated_errors::RepeatedErrors;

const POLL: Duration = Duration::from_millis(100);
const TOKEN_PAUSE: Duration = Duration::from_millis(250);
const CERTIFICATE_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// After this, the kubelet's own pauses are longer than a fresh start.
const JOIN_DEADLINE: Duration = Duration::from_mins(1);
/// One refusal may come from a replica that is about to be replaced.
const REFUSALS_BELIEVED: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum JoinState {
    /// It has no certificate, and its token is not accepted yet.
    Outside,
    /// The kubelet is asking for a certificate.
    Joining,
    Joined,
    /// The certificate is of no more use. Lasts until the kubelet is stopped and [`forget`] is called.
    Refused,
}

/// Does not return.
pub async fn keep(config: &WorkerConfig, join_state: &watch::Sender<JoinState>) -> anyhow::Result<()> {
    loop {
        while !has_certificate() {
            join_state.send_replace(JoinState::Outside);
            let token = accepted_token(config).await;
            join_state.send_replace(JoinState::Joining);
            let began = Instant::now();
            while !has_certificate()
                && began.elapsed() < JOIN_DEADLINE
                && read_token(config).is_ok_and(|now| now == token)
            {
                sleep(POLL).await;
            }
        }
        join_state.send_replace(JoinState::Joined);
        certificate_lost(config).await;
        tracing::warn!("the kubelet's certificate is refused, expired or gone; joining again");
        join_state.send_replace(JoinState::Refused);
        while has_certificate() {
            sleep(POLL).await;
        }
    }
}

/// The client certificate goes last, so that a start after a crash finishes the job.
pub fn forget() -> anyhow::Result<()> {
    [KUBECONFIG, SERVING_CERTIFICATE, CLIENT_CERTIFICATE].into_iter().try_for_each(files::remove)
}

pub fn has_serving_certificate() -> bool {
    Path::new(SERVING_CERTIFICATE).exists()
}

/// Does not return. A kubelet that asked with the address of an earlier pod, which the operator was not there to
/// remove from the Node, asks again only when it is restarted.
pub async fn retry_serving_request(mut join_state: watch::Receiver<JoinState>, restart_kubelet: &Notify) {
    drop(join_state.wait_for(|now| *now == JoinState::Joined).await);
    sleep(JOIN_DEADLINE).await;
    if !has_serving_certificate() {
        restart_kubelet.notify_one();
    }
    std::future::pending::<()>().await;
}

fn has_certificate() -> bool {
    Path::new(CLIENT_CERTIFICATE).exists()
}

fn read_token(config: &WorkerConfig) -> anyhow::Result<String> {
    std::fs::read_to_string(&config.token).with_context(|| format!("cannot read {}", config.token.display()))
}

async fn accepted_token(config: &WorkerConfig) -> String {
    let attempt = || async {
        let token = read_token(config)?;
        let identity = AuthInfo { token: Some(token.trim().to_owned().into()), ..AuthInfo::default() };
        ensure!(may_request_certificates(config, identity).await?, "the token may not request certificates yet");
        Ok(token)
    };
    let mut errors = RepeatedErrors::default();
    loop {
        match attempt().await {
            Ok(token) => return token,
            Err(error) => errors.note("join with the bootstrap token", &error),
        }
        sleep(TOKEN_PAUSE).await;
    }
}

/// An API that cannot be reached says nothing about the certificate.
async fn certificate_lost(config: &WorkerConfig) {
    let mut refusals = 0;
    while refusals < REFUSALS_BELIEVED && has_certificate() {
        let error = may_request_certificates(config, kubelet_identity()).await.err();
        match error.as_ref().and_then(anyhow::Error::downcast_ref) {
            Some(kube::Error::Api(status)) if status.code == 401 => refusals += 1,
            _ => refusals = 0,
        }
        sleep(if refusals == 0 { CERTIFICATE_CHECK_INTERVAL } else { Duration::from_secs(1) }).await;
    }
}

pub fn kubelet_identity() -> AuthInfo {
    let file = Some(CLIENT_CERTIFICATE.to_owned());
    AuthInfo { client_certificate: file.clone(), client_key: file, ..AuthInfo::default() }
}

pub fn client(worker: &WorkerConfig, identity: AuthInfo) -> anyhow::Result<Client> {
    let mut config = Config::new(worker.server.parse()?);
    config.root_cert = Some(Vec::new());
    config.root_cert_file = Some(worker.ca.clone());
    config.auth_info = identity;
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(2));
    Ok(Client::try_from(config)?)
}

/// By a read, since the tenant's admission webhooks are asked even about an access review.
async fn may_request_certificates(worker: &WorkerConfig, identity: AuthInfo) -> anyhow::Result<bool> {
    let requests = Api::<CertificateSigningRequest>::all(client(worker, identity)?);
    let answer = timeout(Duration::from_secs(10), requests.get_metadata_opt("berth-worker")).await;
    match answer.context("the API does not answer")? {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(false),
        answer => Ok(answer.map(|_| true)?),
    }
}
