//! What a Backup becomes: a manifest and a courier. And which Backups a schedule calls for.

pub mod revival;

use std::collections::BTreeMap;

use berth_api::backup::BackupPolicy;
use berth_api::courier::{Errand, Manifest, Shelf};
use berth_api::names::{Name, TENANT_LABEL, digest};
use berth_api::{Backup, without_empty_fields};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::courier::Courier;
use crate::objects::{Key, Kind, Object, Set, kind, merged, name, text};
use crate::render::secret;
use crate::tenant::authorities::{self, Purpose};
use crate::tenant::{Home, Tenant};
use crate::verdict::Cause;

pub const ROLE: &str = "backup";
/// On a Backup that a schedule made.
const SCHEDULED_LABEL: &str = "berth.dev/scheduled";
const KINDS: &[Kind] = &[kind::POD, kind::SECRET];
const FILE: &str = "manifest.json";

pub fn set(backup: &Backup) -> Set {
    Set::new(ROLE, &Name::new(backup.name_any()), KINDS).owned_by(backup)
}

pub fn pod_key(backup: &Backup) -> Key {
    Key::new(kind::POD, &backup.namespace().unwrap_or_default(), Name::new(backup.name_any()).workload(ROLE))
}

/// `stored` is the TenantCluster as the API has it, and `found` has its key Secrets.
pub fn manifest(
    tenant: &Tenant,
    stored: &Value,
    pools: &[Value],
    found: &BTreeMap<Key, Value>,
) -> Result<Manifest, Cause> {
    let (home, record) = (&tenant.home, &tenant.record);
    let network =
        json!({ "podCIDRs": record.pod_cidrs, "serviceCIDRs": record.service_cidrs, "domain": record.domain });
    // In an upgrade, the newer servers may have written already.
    let version =
        record.version.iter().filter_map(|it| it.parse().ok()).chain([tenant.version]).max().unwrap_or(tenant.version);
    let data = |purpose: Purpose| {
        let key = authorities::key(home, purpose);
        let data = found.get(&key).and_then(|secret| Deserialize::deserialize(&secret["data"]).ok());
        Ok((purpose.row().0.to_owned(), data.ok_or_else(|| Cause::new("KeyMissing", format!("{key} is gone")))?))
    };
    let own = pools.iter().filter(|pool| pool["spec"]["cluster"] == home.name.as_str());
    Ok(Manifest {
        name: home.name.as_str().to_owned(),
        namespace: home.namespace.clone(),
        tenant_created_at: text(&stored["metadata"]["creationTimestamp"]).parse().unwrap_or_default(),
        spec: merged(stored["spec"].clone(), json!({ "network": network, "version": version.to_string() })),
        pools: own.map(|pool| (name(pool).to_owned(), pool["spec"].clone())).collect(),
        keys: Purpose::ALL.into_iter().map(data).collect::<Result<_, Cause>>()?,
        ..Manifest::default()
    })
}

/// Below the URL of a target. It begins with a time, so that the names sort by age.
pub fn file_url(target: &str, (namespace, tenant): (&str, &str), at: Timestamp, ending: &str) -> Result<String, Cause> {
    let refused = || Cause::new("BadTarget", format!("{target} is not the URL of a bucket"));
    let mut url = url::Url::parse(target).map_err(|_| refused())?;
    let file = format!("{}{ending}", at.strftime("%Y%m%dT%H%M%SZ"));
    url.path_segments_mut().map_err(|()| refused())?.pop_if_empty().extend([namespace, tenant, &file]);
    Ok(url.into())
}

/// Its Secret and its pod, and the URL of its file.
pub fn objects(backup: &Backup, tenant: &Tenant, manifest: &Manifest) -> Result<([Object; 2], Option<String>), Cause> {
    let (spec, policy, home) = (&backup.spec, tenant.spec.backup.as_ref(), &tenant.home);
    let missing =
        |field, more| Cause::new("BackupFailed", format!("set {field} here or in the tenant's spec.backup{more}"));
    let encryption = spec.encryption.as_ref().or(policy.and_then(|it| it.encryption.as_ref()));
    let recipients =
        &encryption.ok_or_else(|| missing("encryption", ": give recipients, or disabled: true"))?.recipients;
    let target = spec.target.as_ref().or(policy.and_then(|it| it.target.as_ref())).ok_or_else(|| missing("target", ""));
    let target = (!spec.download).then_some(target).transpose()?;

    let kind = if spec.keep.is_some() {
        // A copy of the tenant elsewhere has the same name and target, and must not thin out these files.
        format!("-scheduled-{}.berth", digest(&manifest.tenant_created_at.to_string(), 8))
    } else {
        format!("-{}.berth", Name::new(backup.name_any()).short())
    };
    let (ending, at) =
        (kind + if recipients.is_empty() { "" } else { ".age" }, backup.creation_timestamp().map(|it| it.0));
    let url = target
        .map(|it| file_url(&it.url, (&home.namespace, home.name.as_str()), at.unwrap_or_default(), &ending))
        .transpose()?;

    let (mut courier, key) =
        (Courier::default(), home.key(kind::SECRET, Name::new(backup.name_any()).data("manifest")));
    courier.variables = target.map(|target| target.secret.0.clone());
    let errand = Errand::Backup {
        from: courier.reach(tenant),
        manifest: courier.mount(&key).join(FILE),
        recipients: recipients.iter().map(|it| it.0.clone()).collect(),
        bucket: url.clone().map(|url| Shelf { url, keep: spec.keep }),
    };
    let secret =
        Object::verbatim(key, json!({ "type": "Opaque", "data": secret::data([(FILE, json!(manifest).to_string())]) }));
    Ok(([secret, courier.pod_for(tenant, &pod_key(backup).name, &errand)], url))
}

pub fn scheduled_selector(home: &Home) -> String {
    format!("{TENANT_LABEL}={},{SCHEDULED_LABEL}", home.name.short())
}

/// Named after its time, so that it is made once.
pub fn scheduled(home: &Home, policy: &BackupPolicy, at: Timestamp) -> Object {
    let labels = json!({ TENANT_LABEL: home.name.short(), SCHEDULED_LABEL: "true" });
    let body =
        json!({ "metadata": { "labels": labels }, "spec": { "cluster": home.name.as_str(), "keep": policy.keep } });
    let name = home.name.workload(&at.strftime("%Y%m%d-%H%M").to_string());
    Object::verbatim(home.key(kind::BACKUP, name), without_empty_fields(body))
}
