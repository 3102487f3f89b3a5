//! `berth move`: from one management cluster to another.

use anyhow::{Context, Result, bail};
use berth_api::TenantCluster;
use berth_api::address::HostPort;
use berth_api::condition::READY;
use berth_api::names::GATEWAY_NAMES_ANNOTATION;
use berth_api::settings::Settings;
use berth_api::tenant::{DepartureRequest, DepartureStage, Exposure, HANDED_OVER_ANNOTATION, PEER_GATEWAYS_ANNOTATION};
use berth_api::tenant_pool::EXPIRY_ANNOTATION;
use berth_plan::install::gateway_service_key;
use berth_plan::objects::{Key, Object, Typed, kind, merge};
use berth_plan::pool::volume_servers::have_volumes;
use berth_plan::secret_access;
use berth_plan::spec_path::config_maps_named_by;
use berth_plan::tenant::{Management, address, departure, gateway_names};
use k8s_openapi::api::core::v1::{Namespace, Service};
use serde_json::{Value, json};

use super::arrival::{Arrival, Blueprint};
use super::departure::{Departure, withdraw};
use super::original::Original;
use crate::wait::Check;
use crate::{Target, sleep};

pub struct Relocation<'a> {
    pub from: &'a Target,
    /// With the same namespace.
    pub to: &'a Target,
    pub name: &'a str,
    /// In place of the tenant's.
    pub storage: Option<Value>,
    /// Where the old gateway reaches the new one, if that is not to be found out.
    pub gateway: Option<HostPort>,
}

impl Relocation<'_> {
    /// Changes nothing, and fails with all that stands in the way.
    pub async fn check(&self) -> Result<()> {
        let original = Original::read(self.from, self.name).await?;
        if original.resource.is_handed_over() {
            bail!("{} is handed over already: run the command without --check to finish that", self.name);
        }
        self.prepare(&original).await.map(drop)
    }

    /// Returns the tenant in its new place, once it is ready and the old gateway leads there.
    pub async fn run(&self) -> Result<TenantCluster> {
        let before = Box::pin(self.turn_back()).await?;
        if !before.is_handed_over() {
            let original = Original::read(self.from, self.name).await?;
            let (blueprint, gateway) = self.prepare(&original).await?;
            if let Err(error) = Box::pin(self.hand_over(&original, &blueprint, gateway)).await {
                let unknown = || format!("{error:#}. Run the command again, to finish or to turn back");
                if !Box::pin(self.turn_back()).await.with_context(unknown)?.is_handed_over() {
                    return Err(error.context(format!("the move failed, and {} stays where it was", self.name)));
                }
            }
        }
        let moved = Box::pin(self.start()).await?;
        if before.is_asleep() {
            sleep::ask_to_sleep(self.to, self.name).await?;
        }
        Ok(moved)
    }

    /// Undoes a try, unless that was handed over. Returns the tenant in its old place.
    pub async fn turn_back(&self) -> Result<TenantCluster> {
        let tenant = withdraw(self.from, self.name).await?;
        if !tenant.is_handed_over() {
            Box::pin(Arrival::discard_earlier(self.to, self.name, &identity(&tenant))).await?;
        }
        Ok(tenant)
    }

    async fn hand_over(&self, original: &Original, blueprint: &Blueprint, gateway: HostPort) -> Result<()> {
        if let Some(patch) = self.grant(&gateway).await? {
            self.from.cluster.patch(&self.namespace_key(), &patch).await?;
        }
        let arrival = blueprint.create(self.to).await?;
        let (id, receiver, stage) = (arrival.id.clone(), arrival.uid.clone(), DepartureStage::Copying);
        let request = DepartureRequest { id, stage, receiver, gateway: Some(gateway) };
        let departure = Departure { target: self.from, name: self.name, request };
        departure.go_to(stage).await?;
        super::copy(&departure, &arrival).await?;
        original.require_unchanged(self.from).await?;
        departure.go_to(DepartureStage::HandedOver).await
    }

    async fn start(&self) -> Result<TenantCluster> {
        let left = self.from.tenant(self.name).await?;
        let receiver = left.record().and_then(|it| it.departure.as_ref()).map_or("", |it| &it.receiver);
        let Some(arrival) = Arrival::with_uid(self.to, self.name, receiver).await? else {
            bail!("{} was handed over, and not to a tenant that this cluster has", self.name);
        };
        arrival.tell(HANDED_OVER_ANNOTATION).await?;
        let is_forwarded = async || {
            let route = self.from.tenant(self.name).await?.status.and_then(|status| status.gateway);
            let why = format!("its workers are stopping, or its namespace's {PEER_GATEWAYS_ANNOTATION} has changed");
            Ok(route.and_then(|route| route.forward_to).map_or(Check::NotYet(why), Check::Done))
        };
        self.from.wait_for("the old gateway", is_forwarded).await?;
        let moved = arrival.read().await?;
        if moved.is_asleep() || moved.is_handed_over() {
            return Ok(moved);
        }
        for pool in self.to.pools_of(self.name).await? {
            self.to.wait_until::<berth_api::WorkerPool>(&pool.key(), &[READY]).await?;
        }
        self.to.wait_until(&moved.key(), &[READY]).await
    }

    async fn prepare(&self, original: &Original) -> Result<(Blueprint, HostPort)> {
        let (resource, mut obstacles) = (&original.resource, original.obstacles(self.from).await?);
        let mut blueprint = self.blueprint(original).await?;
        if resource.spec.endpoint.exposure != Exposure::Gateway {
            obstacles.push("only a gateway can forward its address: set spec.endpoint.type to Gateway first".into());
        }
        let mut gateway = None;
        if let Some(settings) = self.to.settings().await? {
            let domain = original.tenant()?.gateway_names.domain().to_owned();
            let kept = (domain != settings.gateway.domain()).then_some(domain);
            merge(&mut blueprint.manifest.spec, json!({ "endpoint": { "gatewayDomain": kept } }));
            gateway = self.find_gateway(original, &settings).await?;
            obstacles.extend(self.check_gateway(original, &settings, gateway.as_ref()).await?);
        }
        obstacles.extend(self.check_files(&blueprint).await?);
        obstacles.extend(blueprint.obstacles(self.to).await?);
        super::refuse(&format!("{} cannot be moved", self.name), &obstacles)?;
        Ok((blueprint, gateway.context("the other cluster has no gateway")?))
    }

    async fn blueprint(&self, original: &Original) -> Result<Blueprint> {
        let (resource, manifest, mut named) = (&original.resource, original.manifest()?, Vec::new());
        let specs = || [&manifest.spec].into_iter().chain(manifest.pools.values());
        let secrets = secret_access::named_by(&manifest.spec, manifest.pools.values()).into_iter();
        let config_maps = specs().flat_map(config_maps_named_by).map(|name| self.from.key(kind::CONFIG_MAP, name));
        for key in secrets.map(|name| self.from.key(kind::SECRET, name)).chain(config_maps).collect::<Vec<_>>() {
            let Some(found) = self.from.cluster.get(&key).await? else { continue };
            let fields = ["type", "data", "binaryData"].into_iter().filter(|field| !found[field].is_null());
            named.push(Object::verbatim(key, fields.map(|field| (field, found[field].clone())).collect()));
        }
        let is_carried = |name: &&String| {
            *name == EXPIRY_ANNOTATION
                || !["berth.dev/", "kubectl.kubernetes.io/"].iter().any(|it| name.starts_with(it))
        };
        let annotations = resource.metadata.annotations.iter().flatten().filter(|(name, _)| is_carried(name));
        let annotations: Value = annotations.map(|(name, value)| (name.clone(), value.clone())).collect();
        Ok(Blueprint {
            source: identity(resource),
            storage: self.storage.clone(),
            keeps_its_prefix: original.has_own_encryption(),
            has_volumes: original.pools.iter().any(have_volumes),
            metadata: json!({ "labels": resource.metadata.labels.clone().unwrap_or_default(), "annotations": annotations }),
            manifest,
            named,
        })
    }

    /// Others may differ on purpose, as a registry's password does. With another of these, it would not start as it was.
    async fn check_files(&self, blueprint: &Blueprint) -> Result<Vec<String>> {
        let (spec, mut obstacles) = (&blueprint.manifest.spec, Vec::new());
        let vital = json!({ "controlPlane": spec["controlPlane"], "certificates": spec["certificates"] });
        let names = [secret_access::named_by(&vital, [].into_iter()), config_maps_named_by(&vital)].concat();
        for Object { key, body, .. } in blueprint.named.iter().filter(|it| names.contains(&&*it.key.name)) {
            let differs = |theirs: Value| ["data", "binaryData"].iter().any(|field| theirs[field] != body[field]);
            if self.to.cluster.get(key).await?.is_some_and(differs) {
                obstacles.push(format!("{key} has other contents in the other cluster: delete it there"));
            }
        }
        Ok(obstacles)
    }

    async fn find_gateway(&self, original: &Original, settings: &Settings) -> Result<Option<HostPort>> {
        let own = &settings.gateway;
        // One that both have leads to the old gateway until DNS is changed.
        let domain = own.domain.as_ref().filter(|_| own.domain != original.settings.gateway.domain);
        let mut host = own.node_address.map(|ip| ip.to_string()).or(domain.map(|domain| format!("hosts.{domain}")));
        if self.gateway.is_none() && host.is_none() {
            let service = self.to.cluster.find::<Service>(&gateway_service_key(settings)).await?;
            let mut management = Management::default();
            self.to.cluster.each_as(berth_kube::Query::default(), |node| management.add_node(&node)).await?;
            let is_outside = own.service_type != berth_api::settings::ServiceType::ClusterIP;
            host = service.filter(|_| is_outside).and_then(|it| address::host_of(&it, &management, None).ok());
        }
        Ok(self.gateway.clone().or(host.and_then(|host| HostPort::new(&host, own.port).ok())))
    }

    async fn check_gateway(
        &self,
        original: &Original,
        settings: &Settings,
        gateway: Option<&HostPort>,
    ) -> Result<Vec<String>> {
        let (mut obstacles, resource) = (Vec::new(), &original.resource);
        let (old, new) = (original.settings.gateway.port, settings.gateway.port);
        if old != new {
            obstacles.push(format!(
                "its nodes dial port {old}, and the other gateway has {new}: give both one --gateway-port"
            ));
        }
        match gateway {
            None => obstacles.push("the other cluster's gateway has no address yet: add --gateway".into()),
            Some(gateway) if self.grant(gateway).await?.is_some() => {
                let right = json!({ "verb": "patch", "resource": "namespaces", "name": self.from.namespace });
                let mend = format!("the platform's admin adds it to the namespace's {PEER_GATEWAYS_ANNOTATION}");
                let is_refused = !self.from.cluster.may(&right).await?;
                obstacles.extend(is_refused.then(|| format!("its names may not be forwarded to {gateway}: {mend}")));
            }
            Some(_) => {}
        }
        let namespace = self.to.cluster.find(&self.namespace_key()).await?.unwrap_or_default();
        let others: Vec<TenantCluster> = self.to.cluster.all(berth_kube::Query::default()).await?;
        let others: Vec<_> = others.into_iter().filter(|other| other.key() != resource.key()).collect();
        let newcomer = TenantCluster { status: None, ..resource.clone() };
        let (granted, _) = gateway_names::owned(&newcomer, &namespace, &others, settings);
        let held = resource.status.iter().flat_map(|it| &it.gateway).flat_map(|route| &route.custom_names);
        obstacles.extend(held.filter(|name| !granted.contains(name)).map(|name| {
            format!(
                "the other gateway would not route {name}: grant it in the namespace's {GATEWAY_NAMES_ANNOTATION} there"
            )
        }));
        Ok(obstacles)
    }

    /// The patch that lets the namespace's tenants be forwarded there, unless they may be.
    async fn grant(&self, gateway: &HostPort) -> Result<Option<Value>> {
        let namespace: Namespace = self.from.cluster.find(&self.namespace_key()).await?.unwrap_or_default();
        let earlier = namespace.annotation(PEER_GATEWAYS_ANNOTATION).map(|it| format!("{it},")).unwrap_or_default();
        let patch =
            json!({ "metadata": { "annotations": { PEER_GATEWAYS_ANNOTATION: format!("{earlier}{gateway}") } } });
        Ok((!departure::is_granted(gateway, &namespace)).then_some(patch))
    }

    fn namespace_key(&self) -> Key {
        Key::new(kind::NAMESPACE, "", &self.from.namespace)
    }
}

fn identity(tenant: &TenantCluster) -> String {
    tenant.metadata.uid.clone().unwrap_or_default()
}
