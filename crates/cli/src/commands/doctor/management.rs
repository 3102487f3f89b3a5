//! The checks of the management cluster.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::address::HostPort;
use berth_api::minors::Minor;
use berth_api::settings::{GATEWAY, OPERATOR, ServiceType, Settings};
use berth_api::version::{BERTH_VERSION, SUPPORTED_MINORS, Version};
use berth_kube::Query;
use berth_net::tls::Identity;
use berth_plan::host::endpoint::{EnrolmentInfo, info_key};
use berth_plan::objects::{Key, Typed, annotation, kind, name};
use berth_plan::{load_balancers, probes};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;

use super::Finding;
use crate::installation::{installed_version, rolled_out};
use crate::target::Target;

const PATIENCE: Duration = Duration::from_secs(5);

/// Fails only if the cluster does not answer.
pub async fn check(target: &Target) -> Result<Vec<Finding>> {
    let mut findings = vec![
        kubernetes(&target.cluster.version().await?),
        Finding::or_unknown("storage class", storage_class(target).await),
    ];
    let settings = match target.settings().await {
        Ok(Some(settings)) => settings,
        other => {
            let missing = Finding::failure("Berth", "it is not installed", "run `berth install`");
            findings.push(Finding::or_unknown("Berth", other.map(|_| missing)));
            return Ok(findings);
        }
    };
    findings.push(Finding::or_unknown("Berth", version(target, &settings).await));
    for (name, role) in [(OPERATOR, "operator"), (GATEWAY, "gateway")] {
        findings.push(Finding::or_unknown(role, server(target, &settings, name, role).await));
    }
    findings.push(Finding::or_unknown("reachability", reachability(target, &settings).await));
    findings.push(Finding::or_unknown("isolation", isolation(target, &settings).await));
    findings.push(Finding::or_unknown("confinement", confinement(target, &settings).await));
    findings.push(default_version(&settings));
    Ok(findings)
}

fn kubernetes(version: &str) -> Finding {
    let oldest = *SUPPORTED_MINORS.start();
    match Version::reported(version) {
        Some(found) if found.minor >= oldest => match support_ended(found) {
            Some(why) => Finding::warning(
                "Kubernetes",
                format!("in the management cluster, {why}"),
                "upgrade the management cluster, unless its vendor still supports this version",
            ),
            None => Finding::ok("Kubernetes", version),
        },
        _ => Finding::failure(
            "Kubernetes",
            format!("{version} is too old"),
            format!("upgrade the management cluster to 1.{oldest} or newer"),
        ),
    }
}

/// Nothing is known of a minor that is newer than Berth.
fn support_ended(version: Version) -> Option<String> {
    Minor::of(version).out_of_support(Timestamp::now()).filter(|_| SUPPORTED_MINORS.contains(&version.minor))
}

fn default_version(settings: &Settings) -> Finding {
    const CHECK: &str = "new tenants";
    let version = settings.default_version();
    match support_ended(version) {
        Some(why) => Finding::warning(
            CHECK,
            format!("they get {version}: {why}"),
            "install Berth with a newer `--kubernetes-version`",
        ),
        None => Finding::ok(CHECK, format!("they get {version}")),
    }
}

async fn isolation(target: &Target, settings: &Settings) -> Result<Finding> {
    const CHECK: &str = "isolation";
    let result = target.cluster.find(&probes::network::result_key(settings)).await?;
    Ok(match result.as_ref().map(probes::network::verdict) {
        Some(Ok(())) => Finding::ok(CHECK, "the management cluster enforces NetworkPolicies"),
        Some(Err(cause)) if target.sandbox.is_some() => {
            Finding::warning(CHECK, cause.message, "make the sandbox anew with `berth sandbox up --nodes 1`")
        }
        Some(Err(cause)) => Finding::warning(CHECK, cause.message, "turn enforcement on in its pod network"),
        None => Finding::warning(
            CHECK,
            "the operator has not yet found out whether NetworkPolicies are enforced",
            "run this again in a minute; if it stays so, the operator's log says why",
        ),
    })
}

async fn confinement(target: &Target, settings: &Settings) -> Result<Finding> {
    const CHECK: &str = "confinement";
    let result = target.cluster.find(&probes::confinement::result_key(settings)).await?;
    Ok(match result.as_ref().map(probes::confinement::verdict) {
        Some(Ok(())) => Finding::ok(CHECK, "new virtual workers get a user namespace"),
        Some(Err(cause)) => Finding::warning(
            CHECK,
            format!("virtual workers cannot be confined, so they need a grant of privilege: {cause}"),
            "prepare nodes as docs/tasks/confine-workers.md says, or use shared workers",
        ),
        None => Finding::warning(
            CHECK,
            "the operator has not yet found out whether virtual workers can be confined",
            "run this again in two minutes; if it stays so, the operator's log says why",
        ),
    })
}

/// Where load balancers are the nodes themselves, as in k3s, each port serves one Service.
fn port_holder(balancers: &[Service], settings: &Settings) -> Option<String> {
    let has_port = |service: &Service| {
        let mut ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
        ports.any(|port| port.port == i32::from(settings.gateway.port))
    };
    let holder = balancers.iter().find(|it| has_port(it) && !load_balancers::ingress(it).is_empty())?;
    Some(holder.key().to_string()).filter(|_| settings.gateway.service_type == ServiceType::LoadBalancer)
}

async fn storage_class(target: &Target) -> Result<Finding> {
    const MARK: &str = "storageclass.kubernetes.io/is-default-class";
    let classes = target.cluster.list(&kind::STORAGE_CLASS, Query::default()).await?;
    Ok(match classes.iter().find(|class| annotation(class, MARK) == Some("true")) {
        Some(class) => Finding::ok("storage class", format!("the default is {}", name(class))),
        None => Finding::warning(
            "storage class",
            "there is no default, so a tenant that names none, and no DataStore, cannot start",
            format!("run `kubectl annotate storageclass NAME {MARK}=true`"),
        ),
    })
}

/// By the kinds too, since builds between releases share a version.
async fn version(target: &Target, settings: &Settings) -> Result<Finding> {
    const MEND: &str = "upgrade whichever is older, the command or the installation";
    if let Some(other) = installed_version(target, settings).await?.filter(|it| it.to_string() != BERTH_VERSION) {
        return Ok(Finding::warning(
            "Berth",
            format!("{other} is installed, and this command is {BERTH_VERSION}"),
            MEND,
        ));
    }
    for own in berth_api::crds() {
        let found = target.cluster.get(&Key::new(kind::CRD, "", name(&own))).await?.unwrap_or_default();
        if found["spec"]["versions"][0]["schema"] != own["spec"]["versions"][0]["schema"] {
            let message = format!("{} differs from that of this command, {BERTH_VERSION}", name(&own));
            return Ok(Finding::warning("Berth", message, MEND));
        }
    }
    Ok(Finding::ok("Berth", format!("{} matches this command", settings.image)))
}

async fn server(target: &Target, settings: &Settings, name: &str, role: &'static str) -> Result<Finding> {
    Ok(match rolled_out(target, settings, name, role).await? {
        Err(cause) => {
            let mend =
                format!("see `kubectl -n {} describe deployment {name}`, and its pods' logs", settings.namespace);
            Finding::failure(role, cause.message, mend)
        }
        Ok(()) if settings.replicas < 2 && target.sandbox.is_none() => {
            Finding::warning(role, "it runs, but with no standby", "install Berth with two replicas")
        }
        Ok(()) => Finding::ok(role, format!("{0} of {0} replicas are ready", settings.replicas)),
    })
}

/// A handshake with the operator, by way of the gateway, as a user of this computer would come.
async fn reachability(target: &Target, settings: &Settings) -> Result<Finding> {
    const CHECK: &str = "reachability";
    let notice = target.cluster.find(&info_key(settings)).await?;
    let notice =
        notice.as_ref().and_then(EnrolmentInfo::read).context("the operator has not published its certificate yet")?;
    // Machines may have an address of their own, which users cannot reach.
    let mut for_users = settings.clone();
    for_users.gateway.node_address = None;
    let contact = match berth_client::enrolment::contact(target, &for_users, &notice).await {
        Ok(contact) => contact,
        Err(error) => {
            let balancers = target.cluster.all(Query::default().fields("spec.type=LoadBalancer")).await;
            let mend = match port_holder(&balancers.unwrap_or_default(), settings) {
                Some(holder) => format!(
                    "install Berth with another `--gateway-port`, such as 8443, if balancers share the nodes' addresses: {holder} has port {}",
                    settings.gateway.port
                ),
                None => "give the cluster a load balancer, or install Berth with `--gateway-type NodePort`".into(),
            };
            return Ok(Finding::failure(CHECK, format!("{error:#}"), mend));
        }
    };
    let address: &HostPort = settings.gateway.address.as_ref().unwrap_or(&contact.address);
    let handshake = async {
        let stream = berth_net::socket::connect(&address.host(), address.port(), PATIENCE).await?;
        Identity::new(&contact.ca, None)?.served(&contact.server_name, stream).await
    };
    let outcome = tokio::time::timeout(2 * PATIENCE, handshake).await.unwrap_or_else(|late| Err(late.into()));
    Ok(match outcome {
        Ok(_) => Finding::ok(CHECK, format!("the gateway at {address} leads to the operator")),
        Err(error) => Finding::failure(
            CHECK,
            format!("from this computer, {address} does not lead to the operator: {error}"),
            "check DNS and firewalls, let nothing in between end TLS, or install Berth with another `--gateway-address`",
        ),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_service_that_has_the_gateways_port_is_named() {
        let balancer = |name: &str, port: u16, addresses: &[&str]| {
            let ingress: Vec<_> = addresses.iter().map(|ip| json!({ "ip": ip })).collect();
            let (spec, status) =
                (json!({ "ports": [{ "port": port }] }), json!({ "loadBalancer": { "ingress": ingress } }));
            Service::from_json(&json!({ "metadata": { "name": name }, "spec": spec, "status": status })).unwrap()
        };
        let all = [
            balancer(GATEWAY, 443, &[]),
            balancer("web", 80, &["192.0.2.1"]),
            balancer("traefik", 443, &["192.0.2.1"]),
        ];
        assert!(port_holder(&all, &Settings::default()).unwrap().ends_with("traefik"));
        assert_eq!(port_holder(&all[..2], &Settings::default()), None);
    }
}
