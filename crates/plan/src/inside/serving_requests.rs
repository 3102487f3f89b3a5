//! Which kubelets get a serving certificate.
//!
//! It is signed by the CA that everybody in the tenant trusts, and a node writes its own list of addresses. So a name
//! must be in that list, and must not be the API's, a Service's or another node's.

use std::net::IpAddr;

use berth_api::address::is_dns_name;
use berth_pki::Request;
use serde_json::Value;

use crate::objects::{items, text};
use crate::render::secret::decode;

pub const SIGNER: &str = "kubernetes.io/kubelet-serving";

/// A request that a kubelet made in its own name, and that nobody has answered.
pub struct ServingRequest {
    pub node: String,
    names: Vec<String>,
}

impl ServingRequest {
    pub fn pending(object: &Value) -> Option<Self> {
        let spec = &object["spec"];
        let (user, request) = (text(&spec["username"]), Request::parse(&decode(&spec["request"])?).ok()?);
        let usual = |usage| ["digital signature", "key encipherment", "server auth"].contains(&text(usage));
        let node = user.strip_prefix("system:node:").filter(|node| is_dns_name(node))?;
        let sound = spec["signerName"] == SIGNER
            && items(&object["status"]["conditions"]).is_empty()
            && items(&spec["groups"]).iter().any(|group| group == "system:nodes")
            && items(&spec["usages"]).iter().all(usual)
            && request.common_name == user
            && request.groups.iter().eq(["system:nodes"])
            && (1..=64).contains(&request.names.len());
        let names = request.names.iter().map(|name| name.to_ascii_lowercase()).collect();
        sound.then(|| Self { node: node.to_owned(), names })
    }

    /// The names that must not be those of Nodes.
    pub fn other_host_names(&self) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|name| **name != self.node && name.parse::<IpAddr>().is_err())
    }

    pub fn asks_only_for_own_names(&self, node: &Value, reserved: &[String]) -> bool {
        let is_harmless = |name: &String| {
            (is_dns_name(name) || name.parse::<IpAddr>().is_ok())
                && !name.split('.').skip(2).any(|label| label == "svc")
                && !reserved.iter().any(|reserved| same(reserved, name))
        };
        !self.is_outdated(node) && self.names.iter().all(is_harmless)
    }

    /// Whether it has a name that the Node lacks. A kubelet that starts with a new address may first ask for its old
    /// one, and unless that is denied it waits a quarter of an hour before it asks again.
    pub fn is_outdated(&self, node: &Value) -> bool {
        let addresses = items(&node["status"]["addresses"]);
        self.names.iter().any(|name| !addresses.iter().any(|own| same(text(&own["address"]), name)))
    }
}

fn same(one: &str, other: &str) -> bool {
    match (one.parse::<IpAddr>(), other.parse::<IpAddr>()) {
        (Ok(one), Ok(other)) => one.to_canonical() == other.to_canonical(),
        _ => one.eq_ignore_ascii_case(other),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_cannot_have_the_apis_names_by_claiming_them() {
        let claimed = ["a", "10.0.0.5", "kubernetes", "*.example.com", "fd00::1", "hook.default.svc"];
        let node = json!({ "status": { "addresses": claimed.map(|address| json!({ "address": address })) } });
        let reserved = ["kubernetes".to_owned(), "fd00:0::1".to_owned()];
        let allowed = |name: &str| {
            ServingRequest { node: "a".into(), names: vec!["a".into(), name.into()] }
                .asks_only_for_own_names(&node, &reserved)
        };
        assert!(allowed("10.0.0.5"));
        for name in ["10.0.0.6", "b", "kubernetes", "*.example.com", "fd00::1", "hook.default.svc"] {
            assert!(!allowed(name), "{name}");
        }
    }
}
