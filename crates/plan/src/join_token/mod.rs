//! What a JoinToken becomes: a Secret that says how to join.

pub mod planner;

use berth_api::JoinToken;
use berth_api::join_token::{discovery_file, key};
use berth_api::names::Name;
use berth_api::tenant::{NodeAccess, TenantClusterSpec};
use berth_pki::BootstrapToken;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::json;

use crate::objects::{HasFiles, Key, Kind, Object, Set, kind};
use crate::render::{flags, secret};
use crate::tenant::authorities::Signer;

pub const ROLE: &str = "token";
const KINDS: &[Kind] = &[kind::SECRET];
/// The API server's flags that can have this effect.
const MAY_REFUSE_ANONYMOUS: [&str; 4] =
    ["anonymous-auth", "authentication-config", "authorization-config", "authorization-mode"];

pub fn set(resource: &JoinToken) -> Set {
    Set::new(ROLE, &Name::new(resource.name_any()), KINDS).owned_by(resource)
}

/// Its token in the tenant.
pub fn registered_set(resource: &JoinToken) -> Set {
    crate::bootstrap_token::set(ROLE, &Name::new(resource.name_any()))
}

pub fn secret_key(resource: &JoinToken) -> Key {
    Key::new(kind::SECRET, &resource.namespace().unwrap_or_default(), Name::new(resource.name_any()).data("join"))
}

pub fn expiry(resource: &JoinToken) -> Timestamp {
    let created = resource.creation_timestamp().map(|time| time.0).unwrap_or_default();
    created.saturating_add(resource.spec.ttl.duration()).unwrap_or(Timestamp::MAX)
}

pub fn secret(
    resource: &JoinToken,
    tenant: &TenantClusterSpec,
    token: &BootstrapToken,
    nodes: &NodeAccess,
    signer: &Signer,
) -> Object {
    let (token, hash, address) = (token.reveal(), signer.authority.certificate().public_key_hash(), &nodes.address);
    let mut flags = tenant.control_plane.api_server.extra_args.iter();
    // The usual command asks for the CA anonymously.
    let command = if flags.any(|flag| MAY_REFUSE_ANONYMOUS.contains(&&*flags::name(flag))) {
        let file = discovery_file(&format!("https://{address}"), &secret::encode(&signer.bundle), &token);
        // None of the three holds a quote.
        format!("echo '{file}' | kubeadm join --discovery-file /dev/stdin --tls-bootstrap-token {token}")
    } else {
        // Of all the characters that these three can hold, a shell gives meaning only to an IPv6 address's brackets.
        let word = if address.starts_with('[') { format!("'{address}'") } else { address.clone() };
        format!("kubeadm join {word} --token {token} --discovery-token-ca-cert-hash {hash}")
    };
    let overlooked = tenant.kubelet.allows_cgroup_v1().then_some(" --ignore-preflight-errors=SystemVerification");
    let command = command + overlooked.unwrap_or_default();
    let files = [(key::TOKEN, &token), (key::CA_HASH, &hash), (key::ADDRESS, address), (key::COMMAND, &command)];
    let files = files.into_iter().chain(nodes.hosts_line.iter().map(|line| (key::HOSTS_LINE, line)));
    Object::verbatim(secret_key(resource), json!({ "type": "Opaque", "data": secret::data(files) }))
}

/// Whether `kubeadm join` can check `cluster-info` with this token.
pub fn is_signed(cluster_info: &ConfigMap, token: &BootstrapToken) -> bool {
    cluster_info.file(&format!("jws-kubeconfig-{}", token.id)).is_some()
}

/// Replaces an earlier line for the same names, which would win. It writes in place, since the file may be a mount.
pub fn hosts_command(line: &str) -> Result<String, &'static str> {
    let name = line.split(' ').nth(1).filter(|name| berth_api::address::is_dns_name(name));
    let (name, line) = name.zip(shlex::try_quote(line).ok()).ok_or("the hosts line names no host")?;
    Ok(format!(r#"rest=$(sed '/ {name} /d' /etc/hosts) && printf '%s\n' "$rest" {line} >/etc/hosts"#))
}
