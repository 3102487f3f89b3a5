//! `/livez`, `/startupz`, `/readyz` and `/metrics`, for the kubelet and Prometheus.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::socket;

/// How long `/startupz` holds a request, so that the kubelet hears of the start at once and not a period later.
const STARTUP_POLL: Duration = Duration::from_secs(8);
const CONNECTION_DEADLINE: Duration = Duration::from_secs(15);
const MOST_CONNECTIONS: usize = 64;
const LONGEST_REQUEST: usize = 8192;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What a role says of itself. It begins neither started nor ready.
#[derive(Clone)]
pub struct Health(Arc<State>);

struct State {
    registry: Registry,
    started: watch::Sender<bool>,
    ready: watch::Sender<bool>,
}

impl Health {
    pub fn new(registry: Registry) -> Self {
        Self(Arc::new(State { registry, started: watch::Sender::new(false), ready: watch::Sender::new(false) }))
    }

    /// Makes `/startupz` pass.
    pub fn set_started(&self) {
        self.0.started.send_replace(true);
    }

    pub fn set_ready(&self, ready: bool) {
        self.0.ready.send_replace(ready);
    }

    /// Returns only if it cannot listen.
    pub async fn serve(self, address: SocketAddr) -> io::Result<()> {
        match self.serve_on(socket::listen(address)?).await {}
    }

    pub async fn serve_on(self, listener: TcpListener) -> Infallible {
        let mut tasks = JoinSet::new();
        let mut open = std::collections::VecDeque::<tokio::task::AbortHandle>::new();
        loop {
            let (stream, _) = socket::accept(&listener).await;
            while tasks.try_join_next().is_some() {}
            open.retain(|task| !task.is_finished());
            // The oldest gives way, so that silent clients cannot fail a probe.
            if open.len() >= MOST_CONNECTIONS
                && let Some(oldest) = open.pop_front()
            {
                oldest.abort();
            }
            let health = self.clone();
            let service = service_fn(move |request| {
                let health = health.clone();
                async move { Ok::<_, Infallible>(health.answer(request.uri().path()).await) }
            });
            let mut http = http1::Builder::new();
            http.keep_alive(false).max_buf_size(LONGEST_REQUEST);
            open.push_back(
                tasks.spawn(timeout(CONNECTION_DEADLINE, http.serve_connection(TokioIo::new(stream), service))),
            );
        }
    }

    async fn answer(&self, path: &str) -> Response<String> {
        let passes = match path {
            "/livez" => true,
            "/readyz" => *self.0.ready.borrow(),
            "/startupz" => timeout(STARTUP_POLL, self.0.started.subscribe().wait_for(|started| *started)).await.is_ok(),
            "/metrics" => return self.metrics(),
            _ => return plain(StatusCode::NOT_FOUND),
        };
        plain(if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
    }

    fn metrics(&self) -> Response<String> {
        let mut text = String::new();
        if prometheus_client::encoding::text::encode(&mut text, &self.0.registry).is_err() {
            return plain(StatusCode::INTERNAL_SERVER_ERROR);
        }
        let mut response = Response::new(text);
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
        response
    }
}

fn plain(status: StatusCode) -> Response<String> {
    let mut response = Response::new(format!("{status}\n"));
    *response.status_mut() = status;
    response
}
