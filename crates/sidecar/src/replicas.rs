//! How replicas learn of each other: each keeps a Lease in the tenant, named after its id.
//!
//! The tenant's admin can write these Leases, so nothing is taken from them but names and times.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_api::names::BERTH;
use berth_api::roles::TUNNEL_LEASE_NAMESPACE;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, Preconditions};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, interval, sleep, timeout};

use crate::retry::Retry;

const RENEWAL: Duration = Duration::from_secs(10);
const LIFETIME: Duration = Duration::from_secs(30);
const REQUEST_DEADLINE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const MOST_TRACKED: u32 = 60;

pub struct Replicas {
    leases: Api<Lease>,
    id: String,
}

struct Peer {
    expires: Instant,
    version: Option<String>,
}

impl Replicas {
    pub fn new(client: Client, id: String) -> Self {
        Self { leases: Api::namespaced(client, TUNNEL_LEASE_NAMESPACE), id }
    }

    pub async fn others_exist(&self) -> kube::Result<bool> {
        let leases = self.leases.list(&ListParams::default().limit(MOST_TRACKED)).await?;
        Ok(leases.iter().any(|lease| lease.name_any() != self.id && !time_left(lease, Timestamp::now()).is_zero()))
    }

    /// Keeps this replica's Lease fresh.
    pub async fn announce(&self) {
        let mut retry = Retry::new(RETRY_PAUSE);
        loop {
            match self.renew().await {
                Ok(()) => {
                    retry.succeeded();
                    sleep(RENEWAL).await;
                }
                Err(error) => retry.after("renew this replica's Lease", &error).await,
            }
        }
    }

    async fn renew(&self) -> anyhow::Result<()> {
        let lease = Lease {
            metadata: ObjectMeta { name: Some(self.id.clone()), ..ObjectMeta::default() },
            spec: Some(LeaseSpec {
                holder_identity: Some(self.id.clone()),
                lease_duration_seconds: LIFETIME.as_secs().try_into().ok(),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        };
        let options = PatchParams::apply(BERTH).force();
        timeout(REQUEST_DEADLINE, self.leases.patch(&self.id, &options, &Patch::Apply(lease))).await??;
        Ok(())
    }

    /// The API server has usually stopped by now. Then the Lease expires, and another replica collects it.
    pub async fn leave(&self) {
        let _ = timeout(Duration::from_millis(500), self.leases.delete(&self.id, &DeleteParams::default())).await;
    }

    /// Hands `publish` the ids of the live replicas, and deletes the Leases of the others.
    pub async fn follow(&self, publish: impl Fn(BTreeSet<String>)) {
        let mut events = watcher(self.leases.clone(), watcher::Config::default()).boxed();
        let (mut retry, mut sweeps) = (Retry::new(RETRY_PAUSE), interval(Duration::from_secs(2)));
        let mut peers = BTreeMap::new();
        loop {
            tokio::select! {
                Some(event) = events.next() => match event {
                    Ok(Event::Init) => {}
                    Ok(event) => {
                        retry.succeeded();
                        self.note(&mut peers, event);
                    }
                    Err(error) => retry.after("watch the other replicas' Leases", &error).await,
                },
                _ = sweeps.tick() => {}
            }
            let expired: Vec<_> = peers.extract_if(.., |_, peer| peer.expires <= Instant::now()).collect();
            publish(peers.keys().chain([&self.id]).cloned().collect());
            for (id, peer) in expired {
                // The precondition spares a Lease that was renewed unseen.
                let unchanged = Preconditions { resource_version: peer.version, uid: None };
                let _ = timeout(
                    REQUEST_DEADLINE,
                    self.leases.delete(&id, &DeleteParams::default().preconditions(unchanged)),
                )
                .await;
            }
        }
    }

    fn note(&self, peers: &mut BTreeMap<String, Peer>, event: Event<Lease>) {
        let (left, lease) = match event {
            // A renewal that is seen as it happens counts in full, whatever its writer's clock says.
            Event::Apply(lease) => (LIFETIME, lease),
            Event::InitApply(lease) => (time_left(&lease, Timestamp::now()), lease),
            Event::Delete(lease) => return drop(peers.remove(&lease.name_any())),
            Event::Init | Event::InitDone => return,
        };
        let id = lease.name_any();
        if id != self.id && (peers.len() < MOST_TRACKED as usize || peers.contains_key(&id)) {
            peers.insert(id, Peer { expires: Instant::now() + left, version: lease.resource_version() });
        }
    }
}

fn time_left(lease: &Lease, now: Timestamp) -> Duration {
    let Some(renewed) = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()) else { return Duration::ZERO };
    LIFETIME.saturating_sub(now.duration_since(renewed.0).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_lease_cannot_claim_more_than_its_lifetime() {
        let left =
            |spec| time_left(&from_value(json!({"spec": spec})).unwrap(), "2030-01-01T00:01:00Z".parse().unwrap());
        assert_eq!(left(json!({"renewTime": "2030-01-01T00:00:50.000000Z"})), Duration::from_secs(20));
        assert_eq!(
            left(json!({"renewTime": "2030-01-01T00:00:00.000000Z", "leaseDurationSeconds": 999})),
            Duration::ZERO
        );
        assert_eq!(left(json!({"renewTime": "2099-01-01T00:00:00.000000Z"})), LIFETIME);
        assert_eq!(left(json!({})), Duration::ZERO);
    }
}
