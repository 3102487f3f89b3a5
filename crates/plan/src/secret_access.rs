//! The admission policy by which a spec can name only the Secrets that its writer could read.
//!
//! Berth mounts or reads them with its own rights, so without it a spec would be a way to every Secret of its namespace.

use berth_api::GROUP;
use serde_json::{Value, json};

use crate::objects::Object;
use crate::render::admission::{self, refusal};
use crate::spec_path::{cel, optional, part_of, values};

const NAME: &str = "berth-secret-access";
/// The API server allows a policy fewer than thirty checks.
const MOST_NAMED: usize = 24;

pub const HOST_PATH: &str = "storage.etcd.volume.hostPath";
/// Paths below a spec. `[]` marks a list.
const OF_A_TENANT: [&str; 26] = [
    "addons.charts[].repositorySecret",
    "addons.charts[].valuesSecret",
    "addons.manifests[].secret",
    "backup.drill.keySecret",
    "backup.target.secret",
    "certificates.ca",
    "certificates.frontProxyCA",
    "certificates.serviceAccountKey",
    "controlPlane.apiServer.env[].valueFrom.secretKeyRef.name",
    "controlPlane.controllerManager.env[].valueFrom.secretKeyRef.name",
    "controlPlane.extraContainers[].env[].valueFrom.secretKeyRef.name",
    "controlPlane.extraVolumes[].secret",
    "controlPlane.pod.secretMounts[].secret",
    "controlPlane.scheduler.env[].valueFrom.secretKeyRef.name",
    "controlPlane.sidecar.env[].valueFrom.secretKeyRef.name",
    "images.pullSecrets[]",
    "monitoring.podMonitor.tokenSecret",
    "storage.connectionSecret",
    "storage.etcd.env[].valueFrom.secretKeyRef.name",
    "storage.etcd.pod.secretMounts[].secret",
    "storage.kine.env[].valueFrom.secretKeyRef.name",
    "tunnel.konnectivity.server.env[].valueFrom.secretKeyRef.name",
    // Those of a Backup and a Restore, which are checked as if they were tenants.
    "target.secret",
    "allowedSecrets[]",
    "from.keySecret",
    "from.secret",
];
const OF_WORKERS: [&str; 6] = [
    "virtual.containerd.credentialSecrets[]",
    "virtual.containerd.proxy.credentialSecret",
    "virtual.containerd.registries[].caSecret",
    "virtual.env[].valueFrom.secretKeyRef.name",
    "virtual.images.pullSecrets[]",
    "virtual.pod.secretMounts[].secret",
];
const KINDS: [&str; 7] = [
    "backups",
    "berthcontrolplanes",
    "berthcontrolplanetemplates",
    "restores",
    "tenantclusters",
    "tenantpools",
    "workerpools",
];

/// The Secrets that these specs of a tenant and of its pools name.
pub fn named_by<'a>(tenant: &'a Value, pools: impl Iterator<Item = &'a Value>) -> Vec<&'a str> {
    let of_pools = pools.flat_map(|pool| OF_WORKERS.iter().flat_map(move |path| values(pool, path)));
    OF_A_TENANT.iter().flat_map(|path| values(tenant, path)).chain(of_pools).filter_map(Value::as_str).collect()
}

fn may(verb: &str, resource: &str, name: Option<&str>) -> String {
    let name = name.map(|name| format!(".name({name})")).unwrap_or_default();
    format!("authorizer.group('').resource('{resource}').namespace(request.namespace){name}.check('{verb}').allowed()")
}

pub fn objects() -> [Object; 2] {
    let named = OF_A_TENANT.iter().map(|path| cel("variables.tenant", path));
    let named: Vec<_> = named.chain(OF_WORKERS.iter().map(|path| cel("variables.workers", path))).collect();
    let accounts = ["backup.target.serviceAccount", "target.serviceAccount", "from.serviceAccount"]
        .map(|it| cel("variables.tenant", it));
    let variables = [
        ("tenant", part_of("object", "spec")),
        ("workers", part_of("object", "workers")),
        ("named", format!("dyn({})", named.join(" + "))),
        (
            "secrets",
            format!("dyn(size(variables.named) == 0 || {} ? [] : variables.named)", may("get", "secrets", None)),
        ),
        ("accounts", format!("dyn({})", accounts.join(" + "))),
    ];
    // One check each, since an expression may make only two.
    let each = (0..MOST_NAMED).map(|index| {
        let name = format!("variables.secrets[{index}]");
        refusal(
            &format!("size(variables.secrets) <= {index} || {}", may("get", "secrets", Some(&name))),
            // A message has no authorizer, so it cannot use `secrets`.
            &format!("'the spec names the Secret ' + string(variables.named[{index}]) + ', which you may not get'"),
        )
    });
    let others = [
        refusal(
            // Its etcd could be any image, and writes there as root.
            &format!("!{}.hasValue() || {}", optional("variables.tenant", HOST_PATH), may("create", "pods", None)),
            &format!("'{HOST_PATH} is a directory of a node, so it takes the right to create pods'"),
        ),
        refusal(
            // The spec in a backup can name any.
            &format!(
                "request.resource.resource != 'restores' || has(variables.tenant.allowedSecrets) || {}",
                may("get", "secrets", None)
            ),
            "'you may not get all Secrets of the namespace, so list in spec.allowedSecrets those that the tenant may name'",
        ),
        refusal(
            &format!("size(variables.secrets) <= {MOST_NAMED}"),
            &format!(
                "'a spec may name Secrets in more than {MOST_NAMED} places only if you may get all of its namespace'"
            ),
        ),
        refusal(
            // Whoever may create pods, as the operator does for a schedule, can run one as any account.
            &format!(
                "size(variables.accounts) == 0 || {} || {}",
                may("impersonate", "serviceaccounts", Some("variables.accounts[0]")),
                may("create", "pods", None)
            ),
            "'the spec names the ServiceAccount ' + string(variables.accounts[0]) + ', which you may not impersonate'",
        ),
    ];
    let writes =
        json!({ "apiGroups": [GROUP], "apiVersions": ["*"], "resources": KINDS, "operations": ["CREATE", "UPDATE"] });
    let policy = json!({
        "matchConstraints": { "resourceRules": [writes] },
        // Any change counts: another image or flag could send out a Secret that is mounted already.
        "matchConditions": [{ "name": "spec-changes", "expression": "oldObject == null || object.spec != oldObject.spec" }],
        "variables": variables.map(|(name, expression)| json!({ "name": name, "expression": expression })),
        "validations": each.chain(others).collect::<Value>(),
    });
    admission::enforced(NAME, &policy)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The Secrets that these name are in the tenant. The first is of an Operation.
    const INSIDE: [&str; 6] = [
        "env[].",
        "addons.coreDNS.",
        "addons.kubeProxy.",
        "addons.metrics.",
        "tunnel.agent.",
        "tunnel.konnectivity.agent.",
    ];

    fn naming_fields(path: &str, schema: &Value, found: &mut Vec<String>) {
        let last = path.rsplit('.').next().unwrap_or_default().to_lowercase();
        let is_said = schema["description"].as_str().is_some_and(|it| it.starts_with("A Secret"));
        if let Some(items) = schema.get("items") {
            naming_fields(&format!("{path}[]"), items, found);
        } else if schema["type"] == "string"
            && (last.contains("secret") || is_said || path.ends_with("secretKeyRef.name"))
        {
            found.push(path.to_owned());
        }
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            naming_fields(&format!("{path}.{name}"), field, found);
        }
    }

    #[test]
    fn every_field_that_names_a_secret_is_checked() {
        let mut checked = 0;
        for crd in berth_api::crds().iter().filter(|crd| crd["spec"]["scope"] == "Namespaced") {
            let mut found = Vec::new();
            naming_fields(
                "",
                &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"],
                &mut found,
            );
            for path in &found {
                let path = path
                    .trim_start_matches(".template.spec")
                    .trim_start_matches(".template.workers")
                    .trim_start_matches('.');
                let plural = crd["spec"]["names"]["plural"].as_str().unwrap();
                let is_checked = KINDS.contains(&plural) && (OF_A_TENANT.contains(&path) || OF_WORKERS.contains(&path));
                assert!(is_checked || INSIDE.iter().any(|it| path.starts_with(it)), "{path} of {plural}");
                checked += usize::from(is_checked);
            }
        }
        assert!(checked > OF_A_TENANT.len() + OF_WORKERS.len());
    }
}
