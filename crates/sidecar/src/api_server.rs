//! Tells the kubelet the moment at which the API server is so far. Its own probes would be up to a period late.

use std::time::{Duration, Instant};

use berth_net::health::Stage;
use kube::Client;
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(100);
/// An API server makes its roles a second after it first answers, and is done before a controller manager has loaded.
/// One that comes too early after all asks for its Lease again.
const HEAD_START: Duration = Duration::from_millis(1200);
/// One that takes longer to answer at all gives no head start: a controller manager exits if it must wait ten seconds.
const QUICK_START: Duration = Duration::from_secs(4);

/// `began` is the time of the kubelet's first probe.
pub async fn reaches(client: Client, stage: Stage, began: Instant) {
    let mut answering = None;
    loop {
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = http::Uri::from_static("/readyz");
        match client.request_text(request).await {
            Ok(_) => return,
            Err(kube::Error::Api(_)) if stage == Stage::Started && began.elapsed() < QUICK_START => {
                answering.get_or_insert_with(Instant::now);
            }
            Err(_) => {}
        }
        if answering.is_some_and(|since| since.elapsed() >= HEAD_START) {
            return;
        }
        sleep(POLL).await;
    }
}
