//! The picture of a tenant's parts, each in the colour of its condition.

use berth_api::condition::{self, CONTROL_PLANE_READY, Conditioned, ENDPOINT_READY, STORAGE_READY, TUNNEL_READY};
use berth_api::tenant::Backend;
use berth_api::{TenantCluster, WorkerPool};
use berth_plan::objects::Typed;
use berth_plan::tenant::{CONTROL_PLANE, ETCD};
use maud::{Markup, html};

use super::Own;
use crate::html::widgets;
use crate::summary::{self, PodSummary, State, Tone};

const MOST_PODS: usize = 24;

pub fn picture(tenant: &TenantCluster, own: &Own) -> Markup {
    let (spec, status) = (&tenant.spec, tenant.status.clone().unwrap_or_default());
    let state = |kind| match condition::find(tenant.conditions(), kind) {
        _ if tenant.is_asleep() && kind != ENDPOINT_READY => State::plain(Tone::Idle, "Asleep"),
        None => State::plain(Tone::Idle, "Not reported"),
        found => State::of_condition(found),
    };
    let pods_of = |component: &str| pods(own.pods.iter().copied().filter(|pod| pod.component == component));
    let endpoint = html! {
        p { (format!("{:?}", spec.endpoint.exposure)) } @if let Some(url) = &status.endpoint { code { (url) } }
    };
    let control_plane = html! {
        p { (status.ready_replicas.unwrap_or_default()) " of " (spec.replicas) " pods ready" } (pods_of(CONTROL_PLANE))
    };
    let agents = status.tunnel.map(|it| format!(", {} of {} agents ready", it.ready_agents, it.agents));
    let tunnel = html! { p { (format!("{:?}", spec.tunnel.provider)) (agents.unwrap_or_default()) } };
    html! {
        div.parts {
            (part("endpoint", "Endpoint", state(ENDPOINT_READY), &endpoint))
            (part("control-plane", "Control plane", state(CONTROL_PLANE_READY), &control_plane))
            (part("storage", "Storage", state(STORAGE_READY), &html! { p { (storage(tenant)) } (pods_of(ETCD)) }))
            (part("tunnel", "Tunnel", state(TUNNEL_READY), &tunnel))
            div.pools {
                @for pool in &own.pools { (workers(pool, own)) }
                @if own.pools.is_empty() { p.part.absent { "No worker pool" } }
            }
        }
    }
}

fn part(place: &str, title: &str, state: State, content: &Markup) -> Markup {
    html! { div.part.(place).(state.tone.name()) { header { h3 { (title) } (widgets::badge(state)) } (content) } }
}

fn workers(pool: &WorkerPool, own: &Own) -> Markup {
    let ((ready, wanted), kind) = (summary::workers([pool]), format!("{:?}", pool.spec.kind()));
    let own_pods = own.pods.iter().copied().filter(|pod| pod.is_worker_of(pool));
    let content = html! { p { (kind) ", " (ready) " of " (wanted) " workers ready" } (pods(own_pods)) };
    part("pool", &format!("Pool {}", pool.name()), State::of(pool), &content)
}

/// Where the data is, which during a move is not yet where the spec says.
fn storage(tenant: &TenantCluster) -> String {
    let record = tenant.record().map(|record| &record.storage);
    let place = record.and_then(|it| it.place.as_deref()).or(tenant.spec.storage.data_store.as_deref());
    match record.map_or(tenant.spec.storage.backend(), |it| it.backend) {
        Backend::DataStore => format!("DataStore {}", place.unwrap_or_default()),
        Backend::ConnectionSecret => "A database of its own".into(),
        Backend::Claim => "Its own etcd, on a PVC".into(),
        Backend::HostPath => "Its own etcd, on a node's directory".into(),
        Backend::EmptyDir => "Its own etcd, on an emptyDir".into(),
    }
}

fn pods<'a>(pods: impl Iterator<Item = &'a PodSummary>) -> Markup {
    let pods: Vec<_> = pods.collect();
    html! {
        div.chips {
            @for pod in pods.iter().take(MOST_PODS) {
                span.chip.pod.(if pod.is_ready { Tone::Ready } else { Tone::Working }.name()) {
                    (pod.name) span.hidden { @if pod.is_ready { " is ready" } @else { " is not ready" } }
                }
            }
            @if pods.len() > MOST_PODS { span.chip { "and " (pods.len() - MOST_PODS) " more" } }
        }
    }
}
