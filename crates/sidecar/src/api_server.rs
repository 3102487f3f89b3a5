//! Knows the moment at which the API server serves. The kubelet's own probes would be up to a period late.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use kube::Client;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(50);
/// The kubelet asks each second, so that it soon notices a start. The API server need not be asked as often.
const TRUSTED_FOR: Duration = Duration::from_secs(5);
const READY: &str = "/readyz";
/// These two sleep for a second, and then write what a store holds already if it has run, or the operator has filled it.
const READY_BUT_FOR_DEFAULTS: &str = "/readyz?exclude=poststarthook/rbac/bootstrap-roles&exclude=poststarthook/scheduling/bootstrap-system-priority-classes";

#[derive(Clone)]
pub struct ApiServer(Arc<State>);

struct State {
    client: Client,
    served_at: watch::Sender<Option<Instant>>,
    has_run: AtomicBool,
    /// Only one of those who wait asks.
    asking: Mutex<()>,
}

impl ApiServer {
    pub fn new(client: Client) -> Self {
        let (served_at, has_run, asking) = Default::default();
        Self(Arc::new(State { client, served_at, has_run, asking }))
    }

    /// A new process is about to start.
    pub fn forget(&self) {
        self.0.served_at.send_replace(None);
    }

    pub fn note_that_it_has_run(&self) {
        self.0.has_run.store(true, Relaxed);
    }

    /// Until it can answer users.
    pub async fn until_serving(&self) {
        let _turn = self.0.asking.lock().await;
        while self.0.served_at.borrow().is_none_or(|time| time.elapsed() > TRUSTED_FOR) {
            if self.passes(if self.0.has_run.load(Relaxed) { READY_BUT_FOR_DEFAULTS } else { READY }).await {
                self.0.served_at.send_replace(Some(Instant::now()));
            }
        }
    }

    /// A controller manager needs it so. By then, the operator has also freed the Leases of pods that are gone.
    pub async fn until_wholly_ready(&self) {
        self.until_serving().await;
        if self.0.has_run.load(Relaxed) {
            while !self.passes(READY).await {}
        }
    }

    /// Until it gives no answer at all.
    pub async fn until_gone(&self) {
        while matches!(self.ask("/livez/ping").await, Ok(_) | Err(kube::Error::Api(_))) {
            sleep(2 * POLL).await;
        }
    }

    async fn ask(&self, page: &'static str) -> kube::Result<String> {
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = http::Uri::from_static(page);
        self.0.client.request_text(request).await
    }

    /// A failure takes a moment, so that callers can loop.
    async fn passes(&self, page: &'static str) -> bool {
        let passes = self.ask(page).await.is_ok();
        if !passes {
            sleep(POLL).await;
        }
        passes
    }
}
