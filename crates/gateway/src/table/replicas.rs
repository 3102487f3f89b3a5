//! The choice among one tenant's replicas.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use berth_api::gateway::replica_id;
use berth_api::roles::port;
use k8s_openapi::api::discovery::v1::EndpointSlice;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose<'a> {
    Api,
    Relay,
    Tunnel,
    /// The operator's endpoint for hosts. Only the replica that leads accepts.
    Hosts,
    /// The tunnel of the replica with this id.
    Replica(&'a str),
    /// This node port, where the endpoints are workers.
    App(u16),
}

/// Best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Ready,
    Starting,
    /// Terminating, and still serving.
    Leaving,
    Gone,
}

/// One address of a replica. A dual-stack replica has two, in different slices.
pub struct Endpoint {
    pod: String,
    pub address: IpAddr,
    id: String,
    state: State,
}

pub fn endpoints(slice: &EndpointSlice) -> Vec<Endpoint> {
    let endpoints = slice.endpoints.iter().filter_map(|endpoint| {
        let address: IpAddr = endpoint.addresses.first()?.parse().ok()?;
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        // `ready` is always true for a Service that publishes addresses that are not ready.
        let serving = conditions.serving.or(conditions.ready).unwrap_or(true);
        let state = match (serving, conditions.terminating.unwrap_or(false)) {
            (true, false) => State::Ready,
            (false, false) => State::Starting,
            (true, true) => State::Leaving,
            (false, true) => State::Gone,
        };
        let pod = endpoint.target_ref.as_ref().and_then(|pod| pod.name.clone()).unwrap_or_else(|| address.to_string());
        Some(Endpoint { pod, address, id: replica_id(address), state })
    });
    endpoints.collect()
}

/// The addresses to try, starting with a different replica at each `turn`.
pub fn choose<'a>(endpoints: impl Iterator<Item = &'a Endpoint>, purpose: Purpose<'_>, turn: usize) -> Vec<SocketAddr> {
    let usable: Vec<_> = endpoints
        .filter(|endpoint| match purpose {
            Purpose::Api | Purpose::Relay | Purpose::Hosts => matches!(endpoint.state, State::Ready | State::Leaving),
            Purpose::App(_) => endpoint.state == State::Ready,
            Purpose::Tunnel => endpoint.state != State::Gone,
            Purpose::Replica(id) => endpoint.id == id,
        })
        .collect();
    let best = usable.iter().map(|endpoint| endpoint.state).min();
    let mut pods = BTreeMap::<&str, Vec<IpAddr>>::new();
    for endpoint in usable.into_iter().filter(|endpoint| Some(endpoint.state) == best) {
        pods.entry(&endpoint.pod).or_default().push(endpoint.address);
    }
    let mut pods: Vec<_> = pods.into_values().collect();
    let first = turn.checked_rem(pods.len()).unwrap_or(0);
    pods.rotate_left(first);
    let port = match purpose {
        Purpose::Api => port::API,
        Purpose::Relay => port::RELAY,
        Purpose::Hosts => port::HOSTS,
        Purpose::App(port) => port,
        Purpose::Tunnel | Purpose::Replica(_) => port::TUNNEL,
    };
    let mut addresses: Vec<_> = pods.into_iter().flatten().map(|address| SocketAddr::new(address, port)).collect();
    // Every replica is tried once before any is tried by its other address.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    addresses
}
