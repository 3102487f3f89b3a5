//! Where images come from.

use berth_api::minors::Minor;
use berth_api::pod::{Images, PullPolicy};
use berth_api::settings::{Settings, UPSTREAM_REGISTRY};
use berth_api::version::Version;
use serde_json::{Value, json};

pub const HELM_VERSION: &str = "4.2.0";
pub const KINE_VERSION: &str = "v0.17.8";
pub const KONNECTIVITY_VERSION: &str = "v0.36.0";

/// The install-wide defaults, with a resource's overrides.
#[derive(Clone, Debug)]
pub struct ImageSource {
    registry: String,
    pub pull_policy: PullPolicy,
    pull_secrets: Vec<String>,
}

impl ImageSource {
    pub fn new(settings: &Settings) -> Self {
        let (registry, pull_secrets) = (settings.registry.clone(), settings.pull_secrets.clone());
        Self { registry, pull_policy: settings.pull_policy, pull_secrets }
    }

    pub fn overridden_by(&self, images: &Images) -> Self {
        let secrets = images.pull_secrets.as_ref().map(|secrets| secrets.iter().map(|name| name.0.clone()).collect());
        Self {
            registry: images.registry.as_deref().unwrap_or(&self.registry).to_owned(),
            pull_policy: images.pull_policy.unwrap_or(self.pull_policy),
            pull_secrets: secrets.unwrap_or_else(|| self.pull_secrets.clone()),
        }
    }

    pub fn pull_secret_names(&self) -> &[String] {
        &self.pull_secrets
    }

    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn kubernetes(&self, program: &str, version: Version) -> String {
        self.upstream(program, &version.to_string())
    }

    pub fn etcd(&self, tag: &str) -> String {
        self.upstream("etcd", tag)
    }

    pub fn kine(&self) -> String {
        self.published_at("ghcr.io", &format!("k3s-io/kine:{KINE_VERSION}"))
    }

    pub fn helm(&self, settings: &Settings) -> String {
        let chosen = Some(settings.helm_image.clone()).filter(|image| !image.is_empty());
        chosen.unwrap_or_else(|| self.published_at("docker.io", &format!("alpine/helm:{HELM_VERSION}")))
    }

    pub fn metrics_server(&self, settings: &Settings) -> Option<String> {
        let tag = Some(&settings.metrics_server_version).filter(|tag| !tag.is_empty())?;
        Some(self.upstream("metrics-server/metrics-server", tag))
    }

    /// What is published elsewhere than Kubernetes is looked for in a mirror under the same path.
    fn published_at(&self, home: &str, image: &str) -> String {
        format!("{}/{image}", if self.registry == UPSTREAM_REGISTRY { home } else { &self.registry })
    }

    pub fn core_dns(&self, tag: &str) -> String {
        self.upstream("coredns/coredns", tag)
    }

    pub fn pause(&self, version: Version) -> String {
        self.upstream("pause", Minor::of(version).pause)
    }

    /// `program` is `proxy-server` or `proxy-agent`.
    pub fn konnectivity(&self, program: &str, tag: Option<&str>) -> String {
        self.upstream(&format!("kas-network-proxy/{program}"), tag.unwrap_or(KONNECTIVITY_VERSION))
    }

    pub(crate) fn pull_secrets(&self) -> Value {
        self.pull_secrets.iter().map(|name| json!({ "name": name })).collect()
    }

    fn upstream(&self, repository: &str, tag: &str) -> String {
        format!("{}/{repository}:{tag}", self.registry)
    }
}

/// The image of virtual workers that goes with Berth's image, for a tenant of `version`.
pub fn node_image(berth: &str, version: Version) -> String {
    let named = berth.split_once('@').map_or(berth, |(named, _)| named);
    let (repository, tag) = named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, "latest"));
    format!("{repository}-node:{version}-{tag}")
}

/// Every image that a tenant of `version` can use.
pub fn all(settings: &Settings, version: Version) -> Vec<String> {
    let source = ImageSource::new(settings);
    let kubernetes = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];
    let own = [settings.image.clone(), node_image(&settings.image, version)];
    let mut images = if settings.image.is_empty() { Vec::new() } else { own.into() };
    images.extend(kubernetes.map(|program| source.kubernetes(program, version)));
    images.extend([
        source.etcd(settings.etcd_tag(version)),
        source.core_dns(settings.core_dns_tag(version)),
        source.pause(version),
    ]);
    images.extend(["proxy-server", "proxy-agent"].map(|program| source.konnectivity(program, None)));
    images.extend(source.metrics_server(settings));
    images.extend([source.kine(), source.helm(settings)]);
    images
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_image_is_named_after_any_form_of_reference() {
        let node = |berth| node_image(berth, Version { minor: 34, patch: 3 });
        assert_eq!(node("r.test:5000/berth:1"), "r.test:5000/berth-node:v1.34.3-1");
        assert_eq!(node("r.test:5000/berth"), "r.test:5000/berth-node:v1.34.3-latest");
        assert_eq!(node("r.test/berth:1@sha256:00"), "r.test/berth-node:v1.34.3-1");
    }
}
