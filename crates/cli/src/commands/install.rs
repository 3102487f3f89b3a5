//! `berth install`.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use berth_api::address::{HostPort, is_dns_name};
use berth_api::pod::PullPolicy;
use berth_api::settings::{GATEWAY, OPERATOR, SETTINGS_CONFIG_MAP, SETTINGS_KEY, ServiceType, Settings};
use berth_api::version::BERTH_VERSION;
use berth_operator::client::{Keeper, Query};
use berth_plan::diagnosis::Evidence;
use berth_plan::install;
use berth_plan::objects::{Key, annotation, count, kind, text};
use berth_plan::tenant::health;
use berth_plan::verdict::Verdict;
use semver::Version;
use serde::de::DeserializeOwned;

use crate::output::Data;
use crate::target::{Global, Target};
use crate::wait::Check;

const USUAL_NODE_PORT: u16 = 30443;

#[derive(clap::Args, Default)]
pub struct Options {
    /// Berth's own image, as `berth image push` prints it
    #[arg(long, value_name = "REFERENCE")]
    image: Option<String>,
    /// A mirror to use in place of registry.k8s.io
    #[arg(long)]
    registry: Option<String>,
    /// When to pull images: Always, IfNotPresent or Never
    #[arg(long, value_name = "POLICY", value_parser = by_name::<PullPolicy>)]
    pull_policy: Option<PullPolicy>,
    /// A Secret to pull images with, which each pod's namespace must have; can be repeated
    #[arg(long, value_name = "NAME")]
    pull_secret: Option<Vec<String>>,
    /// The tag of etcd's image for new tenants
    #[arg(long, value_name = "TAG")]
    etcd_version: Option<String>,
    /// The tag of CoreDNS's image
    #[arg(long, value_name = "TAG")]
    coredns_version: Option<String>,
    /// Where hosts get kubeadm and the kubelet, laid out as the default is [default: https://dl.k8s.io/release]
    #[arg(long, value_name = "URL")]
    releases: Option<String>,
    /// How many pods the operator and the gateway each have [default: 2]
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..=100))]
    replicas: Option<i32>,
    /// How many tenants and pools may restart at once for a new Berth or new settings [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    rollouts_at_once: Option<u16>,
    /// The type of the gateway's Service: LoadBalancer, NodePort or ClusterIP [default: LoadBalancer]
    #[arg(long, value_name = "TYPE", value_parser = by_name::<ServiceType>)]
    gateway_type: Option<ServiceType>,
    /// The gateway's port, which is also its node port for NodePort [default: 443, or 30443 for NodePort]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    gateway_port: Option<u16>,
    /// A domain whose wildcard DNS record leads to the gateway
    #[arg(long, value_name = "DOMAIN")]
    gateway_domain: Option<String>,
    /// Where users reach the gateway, if not at its domain or its Service's address
    #[arg(long, value_name = "HOST:PORT")]
    gateway_address: Option<String>,
    /// The IP address that machines put in /etc/hosts where there is no domain, if not that of the Service
    #[arg(long, value_name = "IP")]
    gateway_node_address: Option<String>,
    /// An annotation of the gateway's Service; can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    gateway_annotation: Option<Vec<String>>,
    /// Serve the operator's and the gateway's metrics only for a token that may get /metrics [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    metrics_need_token: Option<bool>,
    /// Print the manifests, and contact no cluster
    #[arg(long)]
    dry_run: bool,
    /// The format of --dry-run
    #[arg(short, long, requires = "dry_run")]
    output: Option<Data>,
}

fn by_name<T: DeserializeOwned>(name: &str) -> Result<T> {
    Ok(serde_json::from_value(name.into())?)
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let fresh = Settings {
            namespace: global.namespace.clone().unwrap_or(Settings::default().namespace),
            ..Settings::default()
        };
        if self.dry_run {
            return self.output.unwrap_or_default().print_documents(install::manifests(&self.laid_over(fresh)?));
        }
        let target = global.bare_target().await?;
        refuse_under_helm(&target, "upgrade").await?;
        let settings = self.laid_over(starting_point(&target, fresh).await?)?;
        if let Some(asked) = global.namespace.as_ref().filter(|asked| **asked != settings.namespace) {
            bail!("Berth is installed in namespace {}, and cannot also be in {asked}", settings.namespace);
        }
        apply(&target, &settings).await?;
        eprintln!("Berth is running in namespace {}. Create a tenant with `berth create NAME`.", settings.namespace);
        Ok(())
    }

    fn laid_over(&self, mut settings: Settings) -> Result<Settings> {
        fn set<T: Clone>(setting: &mut T, given: Option<&T>) {
            if let Some(given) = given {
                setting.clone_from(given);
            }
        }
        fn set_optional<T>(
            setting: &mut Option<T>,
            given: Option<&String>,
            parse: impl Fn(&str) -> Result<T>,
        ) -> Result<()> {
            if let Some(given) = given {
                *setting = (!given.is_empty()).then(|| parse(given)).transpose()?;
            }
            Ok(())
        }
        let filled = |values: &Vec<String>| values.iter().filter(|it| !it.is_empty()).cloned().collect::<Vec<_>>();
        set(&mut settings.image, self.image.as_ref());
        set(&mut settings.registry, self.registry.as_ref().map(|it| it.trim_end_matches('/').to_owned()).as_ref());
        set(&mut settings.pull_policy, self.pull_policy.as_ref());
        set(&mut settings.pull_secrets, self.pull_secret.as_ref().map(filled).as_ref());
        set(&mut settings.etcd_version, self.etcd_version.as_ref());
        set(&mut settings.core_dns_version, self.coredns_version.as_ref());
        set(&mut settings.releases, self.releases.as_ref());
        set(&mut settings.replicas, self.replicas.as_ref());
        set(&mut settings.rollouts_at_once, self.rollouts_at_once.as_ref());
        set(&mut settings.metrics_need_token, self.metrics_need_token.as_ref());

        let gateway = &mut settings.gateway;
        let usual_port = Settings::default().gateway.port;
        // A new type takes its own default, unless a port was chosen.
        if (gateway.service_type, gateway.port) == (ServiceType::NodePort, USUAL_NODE_PORT) {
            gateway.port = usual_port;
        }
        set(&mut gateway.service_type, self.gateway_type.as_ref());
        set(&mut gateway.port, self.gateway_port.as_ref());
        if (gateway.service_type, gateway.port) == (ServiceType::NodePort, usual_port) {
            gateway.port = USUAL_NODE_PORT;
        }
        set_optional(&mut gateway.address, self.gateway_address.as_ref(), |it| {
            it.parse::<HostPort>().context("--gateway-address")
        })?;
        set_optional(&mut gateway.node_address, self.gateway_node_address.as_ref(), |it| {
            it.parse::<IpAddr>().context("--gateway-node-address")
        })?;
        set_optional(&mut gateway.domain, self.gateway_domain.as_ref(), |domain| {
            let domain = domain.trim_start_matches("*.").trim_end_matches('.').to_ascii_lowercase();
            ensure!(
                is_dns_name(&domain) && domain.len() < 190,
                "--gateway-domain must be a DNS name, such as k8s.example.com"
            );
            Ok(domain)
        })?;
        if let Some(annotations) = self.gateway_annotation.as_ref().map(filled) {
            let pairs = annotations.iter().map(|it| it.split_once('=').map(|(key, value)| (key.into(), value.into())));
            gateway.annotations = pairs.collect::<Option<_>>().context("--gateway-annotation must be KEY=VALUE")?;
        }

        ensure!(!settings.image.is_empty(), "name Berth's image with --image; `berth image push REGISTRY` builds one");
        berth_plan::host::door::programs(&settings, "", "")?;
        let parts = [
            ("--image", &settings.image),
            ("--registry", &settings.registry),
            ("--etcd-version", &settings.etcd_version),
            ("--coredns-version", &settings.core_dns_version),
        ];
        for (flag, part) in parts {
            let is_sound = !part.is_empty() && !part.contains("://") && !part.contains(char::is_whitespace);
            ensure!(is_sound, "{flag} must be written as in an image's name, with no scheme or space");
        }
        let etcd = berth_plan::tenant::etcd::version::parse(&settings.etcd_version);
        ensure!(etcd.is_some_and(|it| it >= (5, 11)), "--etcd-version must be the tag of an etcd from 3.5.11 on");
        Ok(settings)
    }
}

/// The settings of the Berth that is installed, in whichever namespace.
pub async fn installed(target: &Target) -> Result<Option<Settings>> {
    let binding = target.cluster.get(&Key::new(kind::CLUSTER_ROLE_BINDING, "", OPERATOR)).await?;
    let Some(binding) = binding else { return Ok(None) };
    let key = Key::new(kind::CONFIG_MAP, text(&binding["subjects"][0]["namespace"]), SETTINGS_CONFIG_MAP);
    let Some(found) = target.cluster.get(&key).await? else { return Ok(None) };
    serde_json::from_str(text(&found["data"][SETTINGS_KEY])).with_context(|| format!("{key} is damaged: delete it"))
}

pub async fn installed_version(target: &Target, settings: &Settings) -> Result<Option<Version>> {
    let found = target.cluster.get(&Key::new(kind::CONFIG_MAP, &settings.namespace, SETTINGS_CONFIG_MAP)).await?;
    Ok(found.and_then(|found| annotation(&found, install::VERSION_ANNOTATION)?.parse().ok()))
}

/// Helm would not learn of the change, and would take it back. `verb` is Helm's own command for it.
pub async fn refuse_under_helm(target: &Target, verb: &str) -> Result<()> {
    let binding = target.cluster.get(&Key::new(kind::CLUSTER_ROLE_BINDING, "", OPERATOR)).await?.unwrap_or_default();
    let Some(release) = annotation(&binding, "meta.helm.sh/release-name") else { return Ok(()) };
    bail!("Berth was installed by Helm, as release {release}: use `helm {verb}`")
}

/// In the sandbox, all that differs from a real cluster is where images come from and where the gateway is.
async fn starting_point(target: &Target, fresh: Settings) -> Result<Settings> {
    let installed = installed(target).await?;
    let Some(sandbox) = &target.sandbox else { return Ok(installed.unwrap_or(fresh)) };
    let mut settings = installed.unwrap_or_else(|| {
        let mut settings = Settings {
            registry: sandbox.registry.clone(),
            etcd_version: sandbox.etcd_tag.clone(),
            core_dns_version: sandbox.coredns_tag.clone(),
            releases: sandbox.releases.clone(),
            replicas: 1,
            ..fresh
        };
        settings.gateway.service_type = ServiceType::NodePort;
        settings.gateway.port = sandbox.gateway_for_machines.port();
        settings.gateway.address = Some(HostPort::from_ip(sandbox.gateway.ip(), sandbox.gateway.port()));
        settings
    });
    settings.image.clone_from(&sandbox.berth_image);
    Ok(settings)
}

pub async fn ensure_in_sandbox(target: &Target) -> Result<()> {
    let settings = starting_point(target, Settings::default()).await?;
    for name in [OPERATOR, GATEWAY] {
        let found =
            target.cluster.get(&Key::new(kind::DEPLOYMENT, &settings.namespace, name)).await?.unwrap_or_default();
        let is_current = found["spec"]["template"]["spec"]["containers"][0]["image"] == settings.image;
        if !is_current || count(&found["status"]["readyReplicas"]) == 0 {
            return apply(target, &settings).await;
        }
    }
    Ok(())
}

async fn apply(target: &Target, settings: &Settings) -> Result<()> {
    let own: Version = BERTH_VERSION.parse()?;
    // This command would take the newer one's fields out of the kinds, and so out of the resources.
    if let Some(newer) = installed_version(target, settings).await?.filter(|it| *it > own) {
        bail!("Berth {newer} is installed, and this command is {BERTH_VERSION}: use a command that is at least as new");
    }
    let (cluster, namespace) = (&target.cluster, install::namespace(settings));
    let mut keeper = Keeper::observe(cluster, install::set()).await?;
    let is_missing = cluster.get(&namespace.key).await?.is_none();
    keeper.apply(is_missing.then_some(namespace).into_iter().chain(install::objects(settings))).await?;
    keeper.prune(install::holds_resources).await?;

    for (name, role) in [(OPERATOR, "operator"), (GATEWAY, "gateway")] {
        let check = async || {
            let verdict = rolled_out(target, settings, name, role).await?;
            Ok(verdict.map_or_else(|cause| Check::NotYet(cause.message), Check::Done))
        };
        target.wait_for("Berth", check).await?;
    }
    Ok(())
}

/// Of the operator or the gateway.
pub async fn rolled_out(target: &Target, settings: &Settings, name: &str, role: &str) -> Result<Verdict> {
    let (cluster, what, selector) = (&target.cluster, format!("the {role}"), install::selector(role));
    let workload = cluster.get(&Key::new(kind::DEPLOYMENT, &settings.namespace, name)).await?;
    let pods = cluster.list(&kind::POD, Query::within(&settings.namespace).labels(&selector)).await?;
    let (workload, pods) = (workload.as_ref(), pods.iter().collect());
    Ok(health::rolled_out(&Evidence { what: &what, workload, pods, claims: Vec::new(), events: &[] }))
}
