//! How many members have a pod, and which of them may start without data.
//!
//! etcd reads its `--initial-cluster` only when it has no data, and gives up unless its own name is in it. So the list
//! names the founder until the cluster exists, then an invited learner, and otherwise nobody. A member that has lost its
//! disk can thus neither found an empty cluster nor vote under its old identity.

use berth_api::tenant::MOST_ETCD_MEMBERS;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{peer_url, pod_name, volume};
use crate::objects::{HasFiles, Inventory, Key, Object, kind};
use crate::tenant::{Home, Tenant};

pub(super) const STATE: &str = "state";
pub(super) const PEERS: &str = "peers";
pub(super) const ELECTION_TIMEOUT: &str = "election-timeout";
/// How etcd's last words begin when it has no data and is not in the list.
pub(super) const NOT_INVITED: &str = "couldn't find local name";
const FILE: &str = "roster.json";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberConfig {
    /// Whether the cluster has ever run.
    pub founded: bool,
    /// The StatefulSet's replicas.
    pub size: u8,
    pub invitation: Option<Invitation>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    pub learner: u8,
    /// A learner must be told exactly who the others are.
    pub voters: Vec<u8>,
}

pub fn key(home: &Home) -> Key {
    home.key(kind::CONFIG_MAP, home.name.data("roster"))
}

impl MemberConfig {
    pub const NEW: Self = Self { founded: false, size: 1, invitation: None };

    /// A lost member config is made again from what it led to. The next steps put its size right.
    pub fn read(tenant: &Tenant, inventory: &Inventory) -> Self {
        let home = &tenant.home;
        let stored =
            inventory.get::<ConfigMap>(&key(home)).and_then(|it| serde_json::from_str::<Self>(&it.file(FILE)?).ok());
        if let Some(member_config) =
            stored.filter(|member_config| (1..=MOST_ETCD_MEMBERS).contains(&member_config.size))
        {
            return member_config;
        }
        let pods = inventory.workload(&super::key(home)).map(|found| found.wanted);
        if pods.is_none() && !tenant.has_run {
            return Self::NEW;
        }
        let is_seen = |size: &u8| pods >= Some(i32::from(*size)) || inventory.has(&volume::claim_key(home, size - 1));
        let size = (1..=MOST_ETCD_MEMBERS).rfind(is_seen).unwrap_or(1);
        Self { founded: true, size, invitation: None }
    }

    pub fn object(&self, tenant: &Tenant) -> Object {
        let home = &tenant.home;
        let own = |member| format!("{}={}", pod_name(home, member), peer_url(home, member));
        let other = |member: &u8| format!("peer{member}={}", peer_url(home, *member));
        let (state, peers) = match &self.invitation {
            _ if !self.founded => ("new", vec![own(0)]),
            None => ("existing", vec![other(&0)]),
            Some(Invitation { learner, voters }) => {
                ("existing", voters.iter().map(other).chain([own(*learner)]).collect())
            }
        };
        // In milliseconds. A member waits up to twice that before it elects itself. The least allowed is five heartbeats.
        let timeout = if self.size == 1 && tenant.spec.storage.etcd.members == 1 { "500" } else { "1000" };
        let data =
            json!({ STATE: state, PEERS: peers.join(","), ELECTION_TIMEOUT: timeout, FILE: json!(self).to_string() });
        Object::verbatim(key(home), json!({ "data": data })).durable()
    }
}
