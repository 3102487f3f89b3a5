//! Between a tenant and a control plane that kubeadm runs on a machine.

pub mod export;
pub mod import;

use crate::render::flags::name;

/// The three programs, each with its field below `spec.controlPlane` and in kubeadm's configuration.
pub const PROGRAMS: [(&str, &str); 3] = [
    ("kube-apiserver", "apiServer"),
    ("kube-controller-manager", "controllerManager"),
    ("kube-scheduler", "scheduler"),
];

/// They name addresses, keys and ranges, which Berth and kubeadm each set in their own way.
const WIRING: [&str; 31] = [
    "advertise-address",
    "authentication-kubeconfig",
    "authorization-kubeconfig",
    "bind-address",
    "client-ca-file",
    "cluster-cidr",
    "cluster-signing-cert-file",
    "cluster-signing-key-file",
    "endpoint-reconciler-type",
    "etcd-cafile",
    "etcd-certfile",
    "etcd-keyfile",
    "etcd-prefix",
    "etcd-servers",
    "kubeconfig",
    "kubelet-certificate-authority",
    "kubelet-client-certificate",
    "kubelet-client-key",
    "kubelet-preferred-address-types",
    "leader-elect",
    "proxy-client-cert-file",
    "proxy-client-key-file",
    "requestheader-client-ca-file",
    "root-ca-file",
    "secure-port",
    "service-account-private-key-file",
    "service-account-signing-key-file",
    "service-cluster-ip-range",
    "tls-cert-file",
    "tls-private-key-file",
    "use-service-account-credentials",
];

fn is_wiring(flag: &str) -> bool {
    WIRING.contains(&&*name(flag))
}

/// A flag's name and value. One without a value is a switch that is on.
fn split(flag: &str) -> (String, &str) {
    (name(flag), flag.split_once('=').map_or("true", |(_, value)| value))
}
