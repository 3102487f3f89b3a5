//! What the tenant's API server asks of the syncer. It comes through the tunnel, so the port is on loopback.

pub mod admission;
mod kubelet;
pub mod node_ports;
pub mod tunnel;
pub mod usage;

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use berth_api::roles::port;
use berth_api::volume::KUBELET_CLIENT_USER;
use berth_net::{socket, tls};
use berth_pki::Certificate;
use berth_plan::inside::SYSTEM;
use berth_plan::objects::{Key, kind, text};
use berth_plan::tenant::credentials::FRONT_PROXY_USER;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use kube::client::Body;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::Syncer;

const TIME_TO_GREET: Duration = Duration::from_secs(10);
/// Longer than the API server keeps a connection that it does not use, so that it is the one to close it.
const LONGEST_IDLE: Duration = Duration::from_mins(5);

type Response = http::Response<Body>;

/// Returns only if it cannot listen.
pub async fn listen(syncer: Arc<Syncer>) -> Result<()> {
    let listener = socket::listen((Ipv4Addr::LOCALHOST, port::KUBELET).into())?;
    loop {
        let ((stream, _), syncer) = (socket::accept(&listener).await, syncer.clone());
        tokio::spawn(async move { converse(syncer, stream).await.inspect_err(|error| tracing::debug!("{error:#}")) });
    }
}

async fn converse(syncer: Arc<Syncer>, stream: TcpStream) -> Result<()> {
    // For the metrics API, the API server shows a certificate of its front proxy's CA.
    let published =
        syncer.tenant.get(&Key::new(kind::CONFIG_MAP, SYSTEM, "extension-apiserver-authentication")).await?;
    let trusted =
        format!("{}\n{}", syncer.ca, text(&published.unwrap_or_default()["data"]["requestheader-client-ca-file"]));
    let acceptor = tls::mutual_acceptor(&trusted, &syncer.identity.public, &syncer.identity.private)?;
    let stream = timeout(TIME_TO_GREET, acceptor.accept(stream)).await??;
    let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let caller = shown.map(|it| Certificate::parse(&berth_pki::to_pem(it))).transpose()?.map(|it| it.common_name);
    let service = service_fn(|request| {
        let (syncer, caller) = (syncer.clone(), caller.clone());
        async move {
            let answer = Box::pin(route(&syncer, caller.as_deref(), request)).await;
            Ok::<_, Infallible>(answer.unwrap_or_else(|error| plain(StatusCode::BAD_GATEWAY, format!("{error:#}"))))
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(LONGEST_IDLE);
    Ok(http.serve_connection(TokioIo::new(stream), service).with_upgrades().await?)
}

/// The API server has checked the user's rights. Its proxy for Services could lead anybody here, but shows no certificate.
async fn route(syncer: &Syncer, caller: Option<&str>, request: Request<Incoming>) -> Result<Response> {
    match (request.uri().path(), caller) {
        (admission::ADDRESS_PATH | admission::CHECK_PATH, _) => admission::review(syncer, request).await,
        ("/healthz", _) => Ok(plain(StatusCode::OK, "ok".into())),
        (_, Some(KUBELET_CLIENT_USER)) => kubelet::relay(syncer, request).await,
        (_, Some(FRONT_PROXY_USER)) => usage::answer(syncer, request.uri()).await,
        _ => Ok(plain(StatusCode::UNAUTHORIZED, "only the API server may ask this".into())),
    }
}

fn plain(status: StatusCode, text: String) -> Response {
    let mut response = Response::new(text.into_bytes().into());
    *response.status_mut() = status;
    response
}

fn json(value: &Value) -> Response {
    let mut response = plain(StatusCode::OK, value.to_string());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
