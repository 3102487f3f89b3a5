//! Upstream's metrics-server.

use berth_api::tenant::TunnelProvider;
use serde_json::{Value, json};

use super::{APP_LABEL, CA_FILE, Inside, SYSTEM, agent, movable, service_account, workload};
use crate::objects::{Key, Object, append, count, kind, merged};
use crate::render::flags::with_extra;
use crate::render::ids::PodIds;
use crate::render::pod::{self, http, probe};
use crate::render::rbac::{self, READ, rule};

/// Not upstream's, so that a user's own can be installed beside it.
pub const NAME: &str = "berth-metrics-server";
const GROUP: &str = "metrics.k8s.io";
const PORT: u16 = 10250;

pub fn api_key() -> Key {
    Key::new(kind::API_SERVICE, "", format!("v1beta1.{GROUP}"))
}

pub(super) fn objects(inside: &Inside) -> Vec<Object> {
    let (tenant, settings) = (inside.tenant, &inside.tenant.spec.addons.metrics);
    let has = |kind, name, field| inside.inventory.find(&kind, name).is_some_and(|it| count(&it["status"][field]) > 0);
    let is_wanted = settings.enabled.0
        && !inside.has_other_metrics
        && !inside.is_shared
        && tenant.spec.tunnel.provider != TunnelProvider::None
        && has(kind::DAEMON_SET, agent::NAME, "desiredNumberScheduled");
    let chosen = settings.component.container.image.as_deref().map(str::to_owned);
    let Some(image) = chosen.or(tenant.images.metrics_server(tenant.settings)).filter(|_| is_wanted) else {
        return Vec::new();
    };
    let service = json!({ "selector": { APP_LABEL: NAME }, "ports": [{ "name": "https", "port": 443, "targetPort": PORT, "protocol": "TCP" }] });
    let mut objects = vec![
        service_account(NAME),
        Object::new(kind::SERVICE, SYSTEM, NAME, json!({ "spec": service })),
        workload(kind::DEPLOYMENT, NAME, &template(inside, &image), json!({ "replicas": 1 })),
    ];
    objects.extend(rights());
    // An API that is registered and does not answer holds up the deletion of every namespace.
    if has(kind::DEPLOYMENT, NAME, "readyReplicas") {
        let mut api = api(NAME, 443);
        api.body["spec"]["insecureSkipTLSVerify"] = true.into();
        objects.push(api);
    }
    objects
}

/// `service` is in `kube-system`.
pub fn api(service: &str, port: u16) -> Object {
    let spec = json!({
        "group": GROUP,
        "version": "v1beta1",
        "service": { "namespace": SYSTEM, "name": service, "port": port },
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    });
    Object::verbatim(api_key(), json!({ "spec": spec }))
}

pub fn viewers_role() -> Object {
    let body = json!({
        "metadata": { "labels": { "rbac.authorization.k8s.io/aggregate-to-view": "true" } },
        "rules": [rule(GROUP, &["nodes", "pods"], READ)],
    });
    Object::global(kind::CLUSTER_ROLE, "berth:metrics-reader", body)
}

fn rights() -> Vec<Object> {
    let account = [rbac::service_account(SYSTEM, NAME)];
    let own = [rule("", &["nodes/metrics"], &["get"]), rule("", &["nodes", "pods"], READ)];
    let mut settings = rule("", &["configmaps"], READ);
    settings["resourceNames"] = json!(["extension-apiserver-authentication"]);
    let mut objects =
        vec![rbac::bind("berth:metrics-server:auth-delegator", "system:auth-delegator", &account), viewers_role()];
    objects.extend(rbac::grant("berth:metrics-server", &own, &account));
    objects.extend(rbac::grant_in(SYSTEM, "berth:metrics-server", &[settings], &account));
    objects
}

fn template(inside: &Inside, image: &str) -> Value {
    let (tenant, settings) = (inside.tenant, &inside.tenant.spec.addons.metrics.component);
    let flags = flags! {
        "secure-port" => PORT,
        // Its certificate then stays in memory. A pod with an emptyDir would stop `kubectl drain`.
        "cert-dir" => "",
        "kubelet-certificate-authority" => CA_FILE,
        "kubelet-preferred-address-types" => "InternalIP,ExternalIP,Hostname",
        "kubelet-use-node-status-port" => true,
        "metric-resolution" => "15s",
    };
    let check = |path| merged(http(PORT, path), json!({ "httpGet": { "scheme": "HTTPS" } }));
    let mut container = json!({
        "name": "metrics-server",
        "image": image,
        "command": ["/metrics-server"],
        "args": with_extra(flags, &settings.extra_args),
        "env": inside.local_api_variables(),
        "resources": pod::requests("10m", "32Mi"),
        "securityContext": pod::confined(&[]),
        "readinessProbe": probe(check("/readyz"), 5, 6),
        "livenessProbe": probe(check("/livez"), 20, 6),
    });
    append(&mut container["env"], [pod::thrifty_heap(), pod::one_thread()]);
    let spec = json!({
        "securityContext": PodIds::default().security_context(),
        "containers": [pod::container(container, &settings.container, &tenant.images)],
    });
    inside.template(NAME, NAME, merged(movable(NAME), spec))
}
