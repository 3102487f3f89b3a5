//! Enforces NetworkPolicies on this node's pods.
//!
//! ```text
//! policies, pods, namespaces ─┐
//!                             ├─► compile ─► Rules ─► table: one nftables table, replaced in one step
//! local: who has which address┘
//! ```
//!
//! With no policy in the tenant there is no table. With any, an address of this node that is not yet known to be a pod's
//! is closed, so a new pod is never open before its rules.

mod compile;
mod local;
mod table;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_api::roles::{CNI_RESULT_DIRECTORY, POD_ADDRESS_DIRECTORY};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::Client;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::compile::{Cluster, PodFacts};
use self::local::Records;
pub use self::table::remove;
use super::watch::{follow, unlisted};
use super::{REPAIR_INTERVAL, RETRY_PAUSE};
use crate::repeated_errors::RepeatedErrors;

/// How often the node's records are looked at, which is also the least time between two changes of the table.
const POLL: Duration = Duration::from_millis(100);

/// Does not return. `ranges` are those of this node's pods.
pub async fn keep(client: Client, mut ranges: watch::Receiver<Vec<IpNet>>, is_enforced: &watch::Sender<bool>) {
    let ((policies, mut new_policies), (pods, mut new_pods), (namespaces, mut new_namespaces)) =
        (unlisted(), unlisted(), unlisted());
    let records = Records { addresses: Path::new(POD_ADDRESS_DIRECTORY), results: Path::new(CNI_RESULT_DIRECTORY) };
    let enforce = async {
        let mut repeated_errors = RepeatedErrors::default();
        loop {
            let (stamp, own) = (records.stamp(), ranges.borrow_and_update().clone());
            let known = new_policies.borrow_and_update().clone().filter(|_| !own.is_empty());
            let has_policies = known.as_ref().is_some_and(|known| !known.is_empty());
            let outcome =
                match (known, new_pods.borrow_and_update().clone(), new_namespaces.borrow_and_update().clone()) {
                    (Some(_), ..) if !has_policies => Some(Work::Remove),
                    (Some(policies), Some(pods), Some(namespaces)) => {
                        Some(Work::Enforce(Cluster { policies, pods, namespaces }, own))
                    }
                    _ => None,
                };
            let mut pause = REPAIR_INTERVAL;
            if let Some(work) = outcome {
                // Not on the thread that carries the tunnel.
                let done = tokio::task::spawn_blocking(move || work.run(records)).await.map_err(Into::into).flatten();
                is_enforced.send_if_modified(|known| std::mem::replace(known, done.is_ok()) != done.is_ok());
                if let Err(error) = done {
                    repeated_errors.note("enforce NetworkPolicies", &error);
                    pause = RETRY_PAUSE;
                }
            }
            let due = Instant::now() + pause;
            sleep(POLL).await;
            let local_change = async {
                while records.stamp() == stamp {
                    sleep(POLL).await;
                }
            };
            tokio::select! {
                _ = new_policies.changed() => {}
                _ = ranges.changed() => {}
                _ = new_pods.changed(), if has_policies => {}
                _ = new_namespaces.changed(), if has_policies => {}
                () = local_change, if has_policies => {}
                () = tokio::time::sleep_until(due), if has_policies || pause == RETRY_PAUSE => {}
            }
        }
    };
    // Most tenants have no policy, and their nodes need not hear of every pod.
    let follow_what_they_select = async {
        policies.subscribe().wait_for(|known| known.as_ref().is_some_and(|all| !all.is_empty())).await.map(drop).ok();
        let labels = |namespace: Namespace| Some(Arc::new(namespace.metadata.labels.unwrap_or_default()));
        tokio::join!(
            follow(client.clone(), &pods, |pod| PodFacts::of(pod).map(Arc::new)),
            follow(client.clone(), &namespaces, labels),
        );
    };
    tokio::join!(
        follow(client.clone(), &policies, |policy: NetworkPolicy| policy.spec.map(Arc::new)),
        follow_what_they_select,
        enforce,
    );
}

enum Work {
    Remove,
    Enforce(Cluster, Vec<IpNet>),
}

impl Work {
    fn run(self, records: Records) -> anyhow::Result<()> {
        match self {
            Self::Remove => table::remove(),
            Self::Enforce(cluster, ranges) => table::write(&cluster.compile(&ranges, &records.read()?)),
        }
    }
}
