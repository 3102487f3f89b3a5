//! What a JoinToken becomes: a Secret that says how to join.

use berth_api::JoinToken;
use berth_api::join_token::key;
use berth_api::names::Name;
use berth_api::tenant::NodeAccess;
use berth_pki::{BootstrapToken, Certificate};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::objects::{Key, Kind, Object, Set, kind};
use crate::render::secret;

pub const ROLE: &str = "token";
const KINDS: &[Kind] = &[kind::SECRET];

pub fn set(resource: &JoinToken) -> Set {
    Set::new(ROLE, &Name::new(resource.name_any()), KINDS).owned_by(resource)
}

pub fn secret_key(resource: &JoinToken) -> Key {
    Key::new(kind::SECRET, &resource.namespace().unwrap_or_default(), Name::new(resource.name_any()).data("join"))
}

pub fn expiry(resource: &JoinToken) -> Timestamp {
    let created = resource.creation_timestamp().map(|time| time.0).unwrap_or_default();
    created.saturating_add(resource.spec.ttl.duration()).unwrap_or(Timestamp::MAX)
}

pub fn secret(resource: &JoinToken, token: &BootstrapToken, nodes: &NodeAccess, authority: &Certificate) -> Object {
    let (token, hash, address) = (token.reveal(), authority.public_key_hash(), &nodes.address);
    // Of all the characters that these three can hold, a shell gives meaning only to an IPv6 address's brackets.
    let word = if address.starts_with('[') { format!("'{address}'") } else { address.clone() };
    let command = format!("kubeadm join {word} --token {token} --discovery-token-ca-cert-hash {hash}");
    let files = [(key::TOKEN, &token), (key::CA_HASH, &hash), (key::ADDRESS, address), (key::COMMAND, &command)];
    let files = files.into_iter().chain(nodes.hosts_line.iter().map(|line| (key::HOSTS_LINE, line)));
    Object::verbatim(secret_key(resource), json!({ "type": "Opaque", "data": secret::data(files) }))
}

/// Whether `kubeadm join` can check `cluster-info` with this token.
pub fn is_signed(cluster_info: &Value, token: &BootstrapToken) -> bool {
    cluster_info["data"][format!("jws-kubeconfig-{}", token.id)].is_string()
}
