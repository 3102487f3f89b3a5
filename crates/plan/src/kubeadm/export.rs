//! What kubeadm needs to run a tenant's control plane, and the scripts that take its machines off Berth.

use std::collections::BTreeMap;
use std::net::IpAddr;

use berth_api::address::HostPort;
use berth_api::backup_job::OWN_PREFIX;
use berth_api::roles::port;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{PROGRAMS, is_wiring, split};
use crate::objects::{HasFiles, Inventory};
use crate::render::flags::comma_separated;
use crate::render::kubeconfig::yaml;
use crate::tenant::address::Address;
use crate::tenant::authorities::{Authorities, Purpose};
use crate::tenant::credentials::{self, DIRECTORY, Holder};
use crate::tenant::{Tenant, components};
use crate::verdict::Cause;

/// Where `control-plane.sh` puts the directory's `files` and `etcd`.
const FILES_ON_THE_MACHINE: &str = "/etc/kubernetes/exported";
const ETCD_ON_THE_MACHINE: &str = "/var/lib/etcd-exported";
/// They suit only a pod behind Berth's gateway.
const ONLY_IN_BERTH: [&str; 8] = [
    "authentication-skip-lookup",
    "egress-selector-config-file",
    "enable-aggregator-routing",
    "etcd-compaction-interval",
    "service-account-jwks-uri",
    "shutdown-delay-duration",
    "shutdown-send-retry-after",
    "shutdown-watch-termination-grace-period",
];

/// By their paths in the directory.
pub type Files = BTreeMap<String, Vec<u8>>;

pub struct Export<'a> {
    pub tenant: &'a Tenant<'a>,
    pub inventory: &'a Inventory,
    /// Of the machine that is to run the control plane.
    pub address: IpAddr,
    /// Below which the keys are written.
    pub prefix: &'a str,
    /// The files of its `secretMounts` and `extraVolumes`, by their directories in the pod.
    pub mounts: BTreeMap<String, Files>,
}

impl Export<'_> {
    pub fn files(mut self, now: Timestamp) -> Result<Files, Cause> {
        let (tenant, endpoint) = (self.tenant, HostPort::from_ip(self.address, port::API));
        let authorities = Authorities::stored(&tenant.home, self.inventory, now)?;
        let mut files = Files::new();
        let pairs = [
            (Purpose::Cluster, ["ca.crt", "ca.key"]),
            (Purpose::FrontProxy, ["front-proxy-ca.crt", "front-proxy-ca.key"]),
            (Purpose::ServiceAccounts, ["sa.pub", "sa.key"]),
        ];
        for (purpose, [public, private]) in pairs {
            let pair = authorities.ring(purpose).current.clone();
            files.extend([
                (format!("pki/{public}"), pair.public.into()),
                (format!("pki/{private}"), pair.private.into()),
            ]);
        }

        let mut flags =
            [components::api_server(tenant), components::controller_manager(tenant), components::scheduler(tenant)];
        for of_one in &mut flags {
            of_one.retain(|flag| !is_wiring(flag) && !ONLY_IN_BERTH.contains(&&*split(flag).0));
        }
        // On a machine that has joined, Berth's agent has the port too, on an address of its own.
        flags[0].push("--permit-port-sharing=true".into());
        flags[0].extend((self.prefix != OWN_PREFIX).then(|| format!("--etcd-prefix={}", self.prefix)));
        let issued: Secret =
            self.inventory.get(&credentials::secret_key(&tenant.home, Holder::ApiServer)).unwrap_or_default();
        let named = flags[0].iter().filter_map(|flag| split(flag).1.strip_prefix(DIRECTORY)?.strip_prefix('/'));
        let own = named.filter_map(|file| Some((file.to_owned(), issued.file(file)?.into())));
        self.mounts.insert(DIRECTORY.into(), own.collect());
        for (number, of_mount) in self.mounts.values().enumerate() {
            files.extend(of_mount.iter().map(|(name, content)| (format!("files/{number}/{name}"), content.clone())));
        }

        let addons = &tenant.spec.addons;
        let script = |text: &str| {
            let filled = text.replace("@SERVER@", &endpoint.https_url()).replace("@FILES@", FILES_ON_THE_MACHINE);
            let filled = filled.replace("@HAS_KUBE_PROXY@", &addons.kube_proxy.enabled.0.to_string());
            filled.replace("@ETCD@", ETCD_ON_THE_MACHINE).into_bytes()
        };
        files.insert("kubeadm.yaml".into(), self.configuration(&endpoint, &flags).into());
        files.insert("control-plane.sh".into(), script(include_str!("control-plane.sh")));
        files.insert("node.sh".into(), script(include_str!("node.sh")));
        files.insert("remove-agent.sh".into(), script(include_str!("remove-agent.sh")));
        Ok(files)
    }

    fn configuration(&self, endpoint: &HostPort, flags: &[Vec<String>; 3]) -> String {
        let (tenant, api_version) = (self.tenant, "kubeadm.k8s.io/v1beta4");
        let volume = |(number, path): (usize, &String)| {
            let host_path = format!("{FILES_ON_THE_MACHINE}/{number}");
            json!({ "name": format!("exported-{number}"), "hostPath": host_path, "mountPath": path, "readOnly": true, "pathType": "DirectoryOrCreate" })
        };
        let mut cluster = json!({
            "apiVersion": api_version,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": tenant.version.to_string(),
            "controlPlaneEndpoint": endpoint,
            "imageRepository": tenant.images.registry(),
            "etcd": { "local": { "dataDir": ETCD_ON_THE_MACHINE, "imageTag": tenant.record.etcd_version } },
            "networking": {
                "dnsDomain": tenant.record.domain,
                "podSubnet": comma_separated(&tenant.record.pod_cidrs),
                "serviceSubnet": comma_separated(&tenant.record.service_cidrs),
            },
        });
        for ((_, field), flags) in PROGRAMS.into_iter().zip(flags) {
            let arguments: Value =
                flags.iter().map(|it| json!({ "name": split(it).0, "value": split(it).1 })).collect();
            let volumes: Value = self.mounts.keys().enumerate().map(volume).collect();
            cluster[field] = json!({ "extraArgs": arguments, "extraVolumes": volumes });
        }
        let found = Address::last_found(&tenant.home, self.inventory).map(|address| address.api_names());
        let asked = tenant.spec.endpoint.extra_names.iter().map(|name| name.0.clone());
        cluster["apiServer"]["certSANs"] = found.into_iter().flatten().chain(asked).collect();
        let init = json!({
            "apiVersion": api_version,
            "kind": "InitConfiguration",
            "localAPIEndpoint": { "advertiseAddress": self.address, "bindPort": port::API },
        });
        let mut kubelets = json!({ "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration" });
        crate::objects::merge(&mut kubelets, tenant.spec.kubelet.config.clone().unwrap_or_default().into());
        [init, cluster, kubelets].each_ref().map(yaml).join("---\n")
    }
}
