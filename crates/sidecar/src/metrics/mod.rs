//! One page with the metrics of every part of the control plane, fetched anew for each scrape.

mod page;

use std::io;
use std::sync::Arc;

use berth_api::roles::{MetricsSource, MonitoringConfig, Review, SOURCE_LABEL, port};
use berth_net::health::Health;
use berth_net::socket::{any_address, listen};
use berth_net::tls::Identity;
use berth_net::web::{self, Get, Place};
use futures::future::join_all;
use http::{Response, StatusCode};
use tokio::sync::Mutex;

use self::page::Page;
use crate::suspension::Suspension;

const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
/// An API server's page has a few MiB, and grows with its kinds.
const LONGEST_PAGE: usize = 32 << 20;

struct Scraper {
    config: MonitoringConfig,
    identity: Identity,
    health: Health,
    suspension: Suspension,
    /// Scrapes take turns, so that their memory does not add up.
    turn: Mutex<()>,
}

pub fn start(config: MonitoringConfig, health: Health, suspension: Suspension) -> io::Result<()> {
    if let Some(Review { address, path }) = config.review.clone() {
        health.guard_metrics(address.host(), address.port(), path);
    }
    let [ca, certificate, key] = &config.identity;
    let gatherer = Arc::new(Scraper {
        identity: Identity::load(ca, certificate, key)?,
        config,
        health,
        suspension,
        turn: Mutex::new(()),
    });
    tokio::spawn(web::serve(listen(any_address(port::METRICS))?, move |request| gatherer.clone().answer(request)));
    Ok(())
}

impl Scraper {
    async fn answer(self: Arc<Self>, request: Get) -> Response<String> {
        if request.path != "/metrics" {
            return web::plain(StatusCode::NOT_FOUND);
        }
        if let Some(refusal) = self.health.refusal(&request).await {
            return refusal;
        }
        let _turn = self.turn.lock().await;
        let (common, mut page) = (&self.config.labels, Page::default());
        // A program that sleeps is not down.
        let sources = if self.suspension.is_on() { &[] } else { &self.config.sources[..] };
        let texts = join_all(sources.iter().map(|source| self.fetch(source))).await;
        for (source, text) in sources.iter().zip(texts) {
            let text = text.inspect_err(|error| tracing::debug!("cannot scrape {}: {error}", source.address));
            page.add(common.iter().chain(&source.labels), text.ok().as_deref());
        }
        page.add(common.iter().chain([(&SOURCE_LABEL.into(), &"tunnel".into())]), Some(&self.health.metrics()));
        web::page(TEXT_FORMAT, page.into_text())
    }

    async fn fetch(&self, source: &MetricsSource) -> io::Result<String> {
        let place = Place { host: source.address.host(), port: source.address.port(), path: "/metrics".into() };
        let answer = place.get(source.tls.then_some(&self.identity), None, LONGEST_PAGE).await?;
        if answer.status() != StatusCode::OK {
            return Err(io::Error::other(answer.status().to_string()));
        }
        String::from_utf8(answer.into_body().into()).map_err(io::Error::other)
    }
}
