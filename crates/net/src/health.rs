//! `/livez`, `/startupz`, `/readyz` and `/metrics`, for the kubelet and Prometheus.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use http::{Response, StatusCode};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::socket;
use crate::web::{self, Get, Place, plain};

/// How long `/startupz` holds a request, so that the kubelet hears of the start at once and not a period later.
const STARTUP_POLL: Duration = Duration::from_secs(8);
pub const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const LONGEST_REVIEW: usize = 1024;

/// What a role says of itself. It begins neither started nor ready.
#[derive(Clone)]
pub struct Health(Arc<State>);

struct State {
    registry: Registry,
    started: watch::Sender<bool>,
    ready: watch::Sender<bool>,
    also_needed: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    reviewer: OnceLock<Place>,
    neighbour: OnceLock<Box<Neighbour>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It may start.
    DatastoreReached,
    Started,
    /// And this role is ready too.
    Ready,
    /// Of the one that listens on this port.
    Alive(u16),
    /// No longer stopped by a signal. Asking for it brings it about.
    Resumed,
}

/// Ends when another container of the pod has reached the stage.
type Neighbour = dyn Fn(Stage) -> BoxFuture<'static, ()> + Send + Sync;

impl Health {
    pub fn new(registry: Registry) -> Self {
        let [started, ready] = [false; 2].map(watch::Sender::new);
        Self(Arc::new(State {
            registry,
            started,
            ready,
            also_needed: OnceLock::new(),
            reviewer: OnceLock::new(),
            neighbour: OnceLock::new(),
        }))
    }

    /// From now on, a scrape needs credentials with which this page answers 200.
    pub fn guard_metrics(&self, host: String, port: u16, path: String) {
        self.0.reviewer.get_or_init(|| Place { host, port, path });
    }

    /// Makes `/startupz` pass.
    pub fn set_started(&self) {
        self.0.started.send_replace(true);
    }

    pub fn set_ready(&self, ready: bool) {
        self.0.ready.send_replace(ready);
    }

    /// From now on, `/readyz` fails while `holds` does not.
    pub fn ready_only_while(&self, holds: impl Fn() -> bool + Send + Sync + 'static) {
        self.0.also_needed.get_or_init(|| Box::new(holds));
    }

    /// From now on, the pages below `/neighbour` answer for other containers, each for a [`Stage`].
    pub fn watch_over(&self, neighbour: impl Fn(Stage) -> BoxFuture<'static, ()> + Send + Sync + 'static) {
        self.0.neighbour.get_or_init(|| Box::new(neighbour));
    }

    async fn neighbour_reaches(&self, stage: Stage) -> bool {
        let Some(neighbour) = self.0.neighbour.get() else { return false };
        let reached = async {
            if stage == Stage::Ready {
                // The sender is `self`'s own, so this cannot fail.
                let _ = self.0.ready.subscribe().wait_for(|ready| *ready).await;
            }
            neighbour(stage).await;
        };
        timeout(STARTUP_POLL, reached).await.is_ok()
    }

    /// Returns only if it cannot listen.
    pub async fn serve(self, address: SocketAddr) -> io::Result<()> {
        match self.serve_on(socket::listen(address)?).await {}
    }

    pub async fn serve_on(self, listener: TcpListener) -> Infallible {
        web::serve(listener, move |request| self.clone().answer(request)).await
    }

    /// The answer for a scrape that may not have the metrics.
    pub async fn refusal(&self, request: &Get) -> Option<Response<String>> {
        let reviewer = self.0.reviewer.get()?;
        let Some(credentials) = request.authorization.clone() else { return Some(plain(StatusCode::UNAUTHORIZED)) };
        match reviewer.get(None, Some(credentials), LONGEST_REVIEW).await {
            Ok(review) => (review.status() != StatusCode::OK).then(|| plain(review.status())),
            Err(error) => {
                tracing::warn!("cannot have a scrape's token checked by {}: {error}", reviewer.host);
                Some(plain(StatusCode::SERVICE_UNAVAILABLE))
            }
        }
    }

    /// In the OpenMetrics format.
    pub fn metrics(&self) -> String {
        let mut text = String::new();
        // Writing to a string does not fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.0.registry);
        text
    }

    async fn answer(self, request: Get) -> Response<String> {
        let passes = match &*request.path {
            "/livez" => true,
            "/readyz" => *self.0.ready.borrow() && self.0.also_needed.get().is_none_or(|holds| holds()),
            "/startupz" => timeout(STARTUP_POLL, self.0.started.subscribe().wait_for(|started| *started)).await.is_ok(),
            "/neighbour/datastore" => self.neighbour_reaches(Stage::DatastoreReached).await,
            "/neighbour/startupz" => self.neighbour_reaches(Stage::Started).await,
            "/neighbour/readyz" => self.neighbour_reaches(Stage::Ready).await,
            "/neighbour/resume" => self.neighbour_reaches(Stage::Resumed).await,
            "/metrics" => {
                return self.refusal(&request).await.unwrap_or_else(|| web::page(OPEN_METRICS, self.metrics()));
            }
            other => match other.strip_prefix("/neighbour/livez/").and_then(|port| port.parse().ok()) {
                Some(port) => self.neighbour_reaches(Stage::Alive(port)).await,
                None => return plain(StatusCode::NOT_FOUND),
            },
        };
        plain(if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
    }
}
