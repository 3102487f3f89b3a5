//! How long this agent's steps took, for a scraper whose token may get `/metrics`.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use berth_api::operation::Action;
use berth_api::roles::{POD_IP_VARIABLE, port};
use berth_net::health::{Health, OPEN_METRICS};
use berth_net::web::{self, Get};
use http::StatusCode;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::PostParams;
use kube::config::AuthInfo;
use kube::{Api, Client, Config};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use serde_json::json;

type Labels = [(&'static str, String); 2];

#[derive(Default)]
pub struct Metrics {
    steps: Family<Labels, Counter>,
    seconds: Family<Labels, Counter<f64, AtomicU64>>,
}

impl Metrics {
    /// A port that is taken holds up no step.
    pub fn serve(cluster: Config) -> Self {
        let (metrics, mut registry) = (Self::default(), Registry::with_prefix("berth_operation"));
        registry.register("steps", "Steps that this agent has ended", metrics.steps.clone());
        registry.register("step_seconds", "The time that they took", metrics.seconds.clone());
        let health = Health::new(registry);
        let answer = move |request| {
            let (health, cluster) = (health.clone(), cluster.clone());
            async move {
                match review(&request, cluster).await {
                    Ok(StatusCode::OK) => web::page(OPEN_METRICS, health.metrics()),
                    other => web::plain(other.unwrap_or(StatusCode::SERVICE_UNAVAILABLE)),
                }
            }
        };
        let address = || anyhow::Ok(SocketAddr::new(crate::variable(POD_IP_VARIABLE)?.parse()?, port::TASK_METRICS));
        match address().and_then(|address| Ok(berth_net::socket::listen(address)?)) {
            Ok(listener) => drop(tokio::spawn(web::serve(listener, answer))),
            Err(error) => tracing::warn!("cannot serve metrics: {error}"),
        }
        metrics
    }

    pub fn count(&self, action: Action, took: Duration, passed: bool) {
        let labels = [("action", format!("{action:?}")), ("outcome", if passed { "done" } else { "failed" }.into())];
        self.steps.get_or_create(&labels).inc();
        self.seconds.get_or_create(&labels).inc_by(took.as_secs_f64());
    }
}

/// Asks as the scraper, which any user may, so the agent needs no right to review tokens.
async fn review(request: &Get, mut cluster: Config) -> anyhow::Result<StatusCode> {
    if request.path != "/metrics" {
        return Ok(StatusCode::NOT_FOUND);
    }
    let Some(token) = request.bearer() else { return Ok(StatusCode::UNAUTHORIZED) };
    cluster.auth_info = AuthInfo { token: Some(token.into()), ..AuthInfo::default() };
    let question = json!({ "spec": { "nonResourceAttributes": { "verb": "get", "path": "/metrics" } } });
    let reviews = Api::<SelfSubjectAccessReview>::all(Client::try_from(cluster)?);
    match reviews.create(&PostParams::default(), &serde_json::from_value(question)?).await {
        Ok(review) if review.status.as_ref().is_some_and(|status| status.allowed) => Ok(StatusCode::OK),
        Ok(_) => Ok(StatusCode::FORBIDDEN),
        Err(kube::Error::Api(status)) if status.code == 401 => Ok(StatusCode::UNAUTHORIZED),
        Err(error) => Err(error.into()),
    }
}
