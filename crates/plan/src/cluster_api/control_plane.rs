//! The TenantCluster of a BerthControlPlane, and what Cluster API is told of it.

use std::collections::BTreeMap;

use berth_api::address::HostPort;
use berth_api::cluster_api::{
    ApiEndpoint, BerthControlPlane, BerthControlPlaneStatus, VOLUMES_FOLLOW_ANNOTATION, VersionCount,
};
use berth_api::condition::{Conditioned, UP_TO_DATE};
use berth_api::names::Name;
use berth_api::settings::{ServiceType, Settings};
use berth_api::tenant::{Exposure, Network};
use berth_api::version::Version;
use berth_api::{Reason, TenantCluster, TenantPolicy};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::core::Cluster;
use crate::objects::{Key, Kind, Object, PodExt, Set, Typed, kind, merged};
use crate::verdict::{Cause, Conditions, Verdict};

const KINDS: &[Kind] = &[kind::TENANT_CLUSTER];
/// A tenant's keys have no owner that could take them along, so `clusterctl move` must be told of them.
pub const MOVE_LABEL: &str = "clusterctl.cluster.x-k8s.io/move";

pub fn set(resource: &BerthControlPlane) -> Set {
    Set::new("control-plane", &Name::new(resource.name_any()), KINDS).owned_by(resource)
}

/// `spec` is the resource's as the API has it, without the empty parts that Berth's own types would add.
/// A tenant that was `found` keeps the network that it got, whatever the Cluster says now.
pub fn tenant(
    resource: &BerthControlPlane,
    mut spec: Value,
    cluster: &Cluster,
    found: Option<&Value>,
    may_move: bool,
) -> Object {
    let (own, given) = (&resource.spec.tenant.network, &cluster.spec.cluster_network);
    let name = cluster.metadata.name.as_deref().unwrap_or_default();
    let inherited = [
        ("podCIDRs", own.pod_cidrs.is_empty(), &json!(given.pods.cidr_blocks)),
        ("serviceCIDRs", own.service_cidrs.is_empty(), &json!(given.services.cidr_blocks)),
        ("domain", own.domain == Network::default().domain, &json!(given.service_domain)),
    ];
    for (field, _, given) in inherited.into_iter().filter(|(_, is_open, _)| *is_open) {
        let value = found.map_or(given, |found| &found["spec"]["network"][field]);
        if !value.is_null() {
            spec["network"][field] = value.clone();
        }
    }
    spec.as_object_mut().map(|fields| fields.remove("controlPlaneEndpoint"));
    let is_paused = super::is_paused(resource, Some(cluster));
    let paused = resource.spec.tenant.paused || is_paused;
    let spec = merged(spec, json!({ "paused": paused, "commonMetadata": { "labels": { MOVE_LABEL: "" } } }));
    let metadata = berth_api::without_empty_fields(super::metadata(name, is_paused && may_move));
    let key = Key::new(kind::TENANT_CLUSTER, &resource.namespace().unwrap_or_default(), name);
    Object::verbatim(key, json!({ "metadata": metadata, "spec": spec }))
}

/// kubeadm and Cluster API dial the Cluster's endpoint as it is. Without a domain the gateway's names are in no DNS, so
/// the tenant gets a Service like the gateway's, if machines reach that and the policy allows.
pub fn default_exposure(settings: &Settings, policy: Option<&TenantPolicy>) -> Exposure {
    let own = match settings.gateway.service_type {
        ServiceType::LoadBalancer => Exposure::LoadBalancer,
        ServiceType::NodePort => Exposure::NodePort,
        ServiceType::ClusterIP => Exposure::Gateway,
    };
    let is_allowed = policy.and_then(|it| it.spec.allowed.exposures.as_ref()).is_none_or(|all| all.contains(&own));
    if settings.gateway.domain.is_none() && settings.gateway.node_address.is_none() && is_allowed {
        own
    } else {
        Exposure::Gateway
    }
}

/// Gives a spec with no endpoint the type that its tenant was `found` with, or else `default`.
pub fn exposed(mut spec: Value, default: Exposure, found: Option<&Value>) -> Value {
    let exposure = found.map_or(json!(default), |found| found["spec"]["endpoint"]["type"].clone());
    if spec["endpoint"].is_null() && !exposure.is_null() && exposure != json!(Exposure::Gateway) {
        spec["endpoint"] = json!({ "type": exposure });
    }
    spec
}

/// `clusterctl move` copies objects, and no volume.
pub fn movable(resource: &BerthControlPlane, tenant: Option<&TenantCluster>) -> Verdict {
    let record = tenant.and_then(|tenant| tenant.status.as_ref()?.record.as_ref());
    if record.is_some_and(berth_api::tenant::Record::is_in_transit) {
        return Err(Cause::new(Reason::Moving, "its data is being moved or restored"));
    }
    let backend = record.map_or(resource.spec.tenant.storage.backend(), |record| record.storage.backend);
    if backend.is_managed_etcd() && !resource.annotations().contains_key(VOLUMES_FOLLOW_ANNOTATION) {
        let advice = format!("set storage.dataStore, or bring the volumes and annotate it {VOLUMES_FOLLOW_ANNOTATION}");
        return Err(Cause::new(
            Reason::DataOnVolumes,
            format!("`clusterctl move` would leave its data behind: {advice}"),
        ));
    }
    Ok(())
}

/// That of nodes, since kubeadm sends no other server name than the host that it dials.
pub fn endpoint(tenant: &TenantCluster) -> Option<ApiEndpoint> {
    let address: HostPort = tenant.status.as_ref()?.nodes.as_ref()?.address.parse().ok()?;
    Some(ApiEndpoint { host: address.host(), port: address.port() })
}

/// Cluster API takes a missing counter for a change that is under way, so each is set even when it is zero.
pub fn count(tenant: &TenantCluster, pods: &[Pod], status: &mut BerthControlPlaneStatus) {
    let pods: Vec<_> = pods.iter().filter(|pod| !pod.is_deleted()).collect();
    let reached = tenant.status.as_ref().and_then(|status| status.version.as_deref()).and_then(Version::reported);
    // The version reached stays listed until the tenant says that its rollout is over.
    let mut versions: BTreeMap<_, i32> = reached.map(|version| (version, 0)).into_iter().collect();
    for version in pods.iter().filter_map(|pod| reached.map(|reached| version_of(pod).unwrap_or(reached))) {
        *versions.entry(version).or_default() += 1;
    }
    let (all, ready) = (pods.len().try_into().ok(), pods.iter().filter(|pod| pod.is_ready()).count().try_into().ok());
    let coming = tenant.version().and_then(|it| Version::reported(&it)).filter(|wanted| Some(*wanted) != reached);
    let upgraded = coming.and_then(|version| versions.get(&version).copied());

    (status.replicas, status.ready_replicas, status.available_replicas) = (all, ready, ready);
    status.up_to_date_replicas = if tenant.is(UP_TO_DATE) { all } else { upgraded.or(Some(0)) };
    status.version = reached.map(|version| version.to_string());
    let count = |(version, pods): (Version, i32)| VersionCount {
        version: version.to_string(),
        replicas: (pods > 0).then_some(pods),
    };
    status.versions = versions.into_iter().map(count).collect();
}

/// By the tag of its API server's image, which a user may have replaced with any other.
fn version_of(pod: &Pod) -> Option<Version> {
    let spec = pod.spec.as_ref()?;
    let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let api_server = containers.find(|it| it.name == "kube-apiserver")?;
    Version::reported(api_server.image.as_ref()?.rsplit(':').next()?)
}

/// The conditions that Cluster API sums up over all of a Cluster's parts.
pub fn describe_change(resource: &BerthControlPlane, status: &BerthControlPlaneStatus, conditions: &mut Conditions) {
    let (wanted, present) = (resource.spec.tenant.replicas, status.replicas.unwrap_or_default());
    let is_rolling_out = status.version.is_some() && status.up_to_date_replicas < status.replicas;
    conditions.flag("RollingOut", is_rolling_out);
    conditions.flag("ScalingUp", present < wanted);
    conditions.flag("ScalingDown", present > wanted);
}
