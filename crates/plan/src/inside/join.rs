//! What a stock `kubeadm join`, and a kubelet after it, needs of the tenant.

use berth_api::volume::KUBELET_CLIENT_USER;
use serde_json::{Value, json};

use super::{Inside, SYSTEM};
use crate::bootstrap_token::JOINING_GROUP;
use crate::objects::{Key, Object, kind, merged};
use crate::render::flags::comma_separated;
use crate::render::kubeconfig::yaml;
use crate::render::rbac::{self, bind, group, rule, user};
use crate::render::secret::encode;

const CERTIFICATES: &str = "system:certificates.k8s.io:certificatesigningrequests";

/// The controller manager adds a signature to it for each bootstrap token.
pub fn cluster_info_key() -> Key {
    Key::new(kind::CONFIG_MAP, "kube-public", "cluster-info")
}

pub fn objects(inside: &Inside) -> Vec<Object> {
    let file = |key, name: &str, content: &Value| Object::verbatim(key, json!({ "data": { name: yaml(content) } }));
    let system = |name| Key::new(kind::CONFIG_MAP, SYSTEM, name);
    let reading = |names: &[&str]| {
        let mut rule = rule("", &["configmaps"], &["get"]);
        rule["resourceNames"] = json!(names);
        [rule]
    };
    let (joining, nodes) = ([group(JOINING_GROUP)], [group("system:nodes")]);
    let both = [&joining[..], &nodes].concat();

    let mut objects = vec![
        file(cluster_info_key(), "kubeconfig", &cluster_info(inside)),
        file(system("kubeadm-config"), "ClusterConfiguration", &cluster_configuration(inside)),
        file(system("kubelet-config"), "kubelet", &kubelet_configuration(inside)),
        bind("berth:bootstrap", "system:node-bootstrapper", &joining),
        bind("berth:approve-bootstrap", &format!("{CERTIFICATES}:nodeclient"), &joining),
        bind("berth:approve-rotation", &format!("{CERTIFICATES}:selfnodeclient"), &nodes),
        bind("berth:kubelet-api", "system:kubelet-api-admin", &[user(KUBELET_CLIENT_USER)]),
    ];
    objects.extend(rbac::grant("berth:get-nodes", &[rule("", &["nodes"], &["get"])], &joining));
    objects.extend(rbac::grant_in(
        SYSTEM,
        "berth:join",
        &reading(&["kubeadm-config", "kubelet-config", "kube-proxy"]),
        &both,
    ));
    objects.extend(rbac::grant_in(
        "kube-public",
        "berth:join",
        &reading(&["cluster-info"]),
        &[user("system:anonymous"), group(JOINING_GROUP)],
    ));
    objects
}

fn cluster_info(inside: &Inside) -> Value {
    let cluster = json!({ "server": inside.address.nodes.https_url(), "certificate-authority-data": encode(&inside.authorities.cluster.bundle) });
    json!({ "apiVersion": "v1", "kind": "Config", "clusters": [{ "name": "", "cluster": cluster }] })
}

fn cluster_configuration(inside: &Inside) -> Value {
    let Inside { tenant, address, version, .. } = inside;
    json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "clusterName": tenant.home.name.short(),
        "kubernetesVersion": version.to_string(),
        "controlPlaneEndpoint": address.nodes.to_string(),
        "imageRepository": tenant.images.registry(),
        "networking": {
            "dnsDomain": tenant.record.domain,
            "podSubnet": comma_separated(&tenant.record.pod_cidrs),
            "serviceSubnet": comma_separated(&tenant.record.service_cidrs),
        },
    })
}

/// As little as will do, since kubelets of several versions and on any distribution read it. kubeadm adds the rest.
fn kubelet_configuration(inside: &Inside) -> Value {
    let defaults = json!({
        "authentication": {
            "anonymous": { "enabled": false },
            "webhook": { "enabled": true },
            "x509": { "clientCAFile": "/etc/kubernetes/pki/ca.crt" },
        },
        "authorization": { "mode": "Webhook" },
        "cgroupDriver": "systemd",
        "clusterDNS": [inside.tenant.dns_service_ip()],
        "clusterDomain": inside.tenant.record.domain,
        "rotateCertificates": true,
        "serverTLSBootstrap": true,
        "staticPodPath": "/etc/kubernetes/manifests",
    });
    let patched = merged(defaults, inside.tenant.spec.kubelet.config.clone().unwrap_or_default().into());
    merged(patched, json!({ "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration" }))
}
