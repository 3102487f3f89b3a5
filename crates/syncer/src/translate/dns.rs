//! A pod's name and its resolver, as a kubelet of the tenant would set them.

use berth_api::shared::SyncerConfig;
use berth_plan::objects::{items, name, text};
use serde_json::{Value, json};

use crate::item::namespace;
use crate::{Item, What};

/// A name, since the API server's certificate does not have its address in the management cluster.
pub const API_HOST: &str = "kubernetes.default.svc";
const MOST_SERVERS: usize = 3;

/// It always has an address in the management cluster, so that pods can start before the tenant's DNS.
pub fn service() -> Item {
    What::Service.at("kube-system", "kube-dns")
}

pub fn hostname(pod: &Value) -> String {
    let chosen = pod["spec"]["hostname"].as_str().filter(|it| !it.is_empty()).unwrap_or(name(pod));
    format!("{chosen:.63}").replace('.', "-").trim_end_matches('-').into()
}

/// `None` for a pod that has no subdomain.
pub fn whole_name(pod: &Value, domain: &str) -> Option<String> {
    let subdomain = pod["spec"]["subdomain"].as_str().filter(|it| !it.is_empty())?;
    Some(format!("{}.{subdomain}.{}.svc.{domain}", hostname(pod), namespace(pod)))
}

/// The fields of the spec. `server` is the address of [`service`].
pub fn resolver(pod: &Value, server: &str, domain: &str) -> Value {
    let (policy, own) = (text(&pod["spec"]["dnsPolicy"]), &pod["spec"]["dnsConfig"]);
    let is_clusters = !["Default", "None"].contains(&policy);
    let after = |usual: &[Value], field: &str, is_same: fn(&Value, &Value) -> bool| -> Vec<Value> {
        let usual = if is_clusters { usual } else { &[] };
        let own = items(&own[field]);
        usual.iter().filter(|it| !own.iter().any(|other| is_same(it, other))).chain(own).cloned().collect()
    };
    let searches =
        [format!("{}.svc.{domain}", namespace(pod)), format!("svc.{domain}"), domain.into()].map(Value::from);
    let mut servers = after(&[server.into()], "nameservers", Value::eq);
    servers.truncate(MOST_SERVERS);
    let options =
        after(&[json!({ "name": "ndots", "value": "5" })], "options", |one, other| one["name"] == other["name"]);
    json!({
        "dnsPolicy": if policy == "Default" { policy } else { "None" },
        "dnsConfig": { "nameservers": servers, "searches": after(&searches, "searches", Value::eq), "options": options },
    })
}

/// So that the API is found before the tenant's DNS runs, also by that.
pub fn api_alias(config: &SyncerConfig) -> Value {
    json!({ "ip": config.api, "hostnames": [API_HOST] })
}

/// `found` with `whole_name` first on the lines that have only its first part.
pub fn hosts_file(found: &str, whole_name: &str) -> String {
    let short = whole_name.split('.').next().unwrap_or_default();
    let line = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [address, name] if name == short => format!("{address}\t{whole_name}\t{short}\n"),
        _ => format!("{line}\n"),
    };
    found.lines().map(line).collect()
}
