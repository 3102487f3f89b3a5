//! The tenant that takes over. It gets its resources as for a restore, and does not start until it is told to.

use anyhow::{Context, Result, anyhow, bail};
use berth_api::backup_job::{Manifest, Summary};
use berth_api::condition::{Conditioned, READY};
use berth_api::names::{Name, digest};
use berth_api::tenant::{
    ARRIVAL_MARK, HANDED_OVER_ANNOTATION, RESTORE_ANNOTATION, RESTORE_VOLUMES_ANNOTATION, TAKEN_FROM_ANNOTATION,
    TransferStage,
};
use berth_api::volume::VolumeChoice;
use berth_api::{Reason, TenantCluster};
use berth_kube::Query;
use berth_plan::diagnosis::Evidence;
use berth_plan::objects::{Key, Object, Typed, annotation, kind, merge, merged, name};
use berth_plan::pool::claims::volume_set;
use berth_plan::restore::{NewTenant, Request, Way};
use berth_plan::spec_path::config_maps_named_by;
use berth_plan::tenant::{CONTROL_PLANE, Home, record, standby};
use berth_plan::{backup_job, secret_access};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::file_stream::{self, Line};
use crate::wait::{Check, FinalFault, what_it_waits_for};
use crate::{Target, harmless, port_forward, restore, unique};

/// On what an import or a move makes beside the new tenant: which cluster it is for. A try that is undone removes these.
const SOURCE_ANNOTATION: &str = "berth.dev/arrives-from";

/// All that it takes to make it.
pub struct Blueprint {
    pub manifest: Manifest,
    /// Tells the source from all others, in every try.
    pub source: String,
    /// In place of the manifest's.
    pub storage: Option<Value>,
    /// Whether its values can be decrypted only under the prefix that they have.
    pub keeps_its_prefix: bool,
    pub has_volumes: bool,
    /// Its labels and annotations.
    pub metadata: Value,
    /// The Secrets and ConfigMaps that its specs name.
    pub named: Vec<Object>,
}

pub struct Arrival<'a> {
    target: &'a Target,
    key: Key,
    /// Of the try.
    pub id: String,
    pub uid: String,
}

fn lead_of(source: &str) -> String {
    format!("{ARRIVAL_MARK}{}-", digest(source, 16))
}

pub fn mark_of(source: &str) -> Value {
    json!({ "metadata": { "annotations": { SOURCE_ANNOTATION: lead_of(source) } } })
}

pub fn is_from(source: &str, found: &Value) -> bool {
    annotation(found, SOURCE_ANNOTATION) == Some(&lead_of(source))
}

impl Blueprint {
    /// Changes nothing.
    pub async fn obstacles(&self, target: &Target) -> Result<Vec<String>> {
        let (name, namespace) = (&self.manifest.name, &target.namespace);
        if !target.has_berth().await? {
            return Ok(vec!["Berth is not installed in the cluster that it goes to: run `berth install`".into()]);
        } else if target.cluster.get(&Key::new(kind::NAMESPACE, "", namespace)).await?.is_none() {
            return Ok(vec![format!("the cluster that it goes to has no namespace {namespace}: create that")]);
        }
        let found = target.cluster.find::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, name)).await?;
        let volumes = volume_set(namespace, &Name::new(name));
        if found.is_none() && !target.cluster.inventory(&volumes).await?.0.is_empty() {
            return Ok(vec![format!(
                "the cluster that it goes to has retained volumes of a tenant {name}: delete those"
            )]);
        } else if found.iter().any(|it| it.metadata.uid.as_ref() == Some(&self.source)) {
            return Ok(vec!["both contexts lead to the same cluster: name another".into()]);
        } else if found.iter().any(|it| has_taken_over(it, &self.source) || is_forced(it)) {
            return Ok(vec!["the other cluster has taken it over already: add --force to stop this copy".into()]);
        } else if let Some(found) =
            found.filter(|it| Arrival::of(target, it, &self.source).is_none() || !awaits_data(it))
        {
            let left = if found.is_handed_over() { ", which has left" } else { "" };
            return Ok(vec![format!("the cluster that it goes to has a tenant {namespace}/{name}{left}: delete that")]);
        }
        let mut obstacles = Vec::from_iter(port_forward::require_right(&target.cluster, namespace).await.err());
        match self.resources(target).await {
            Ok(new) => obstacles.extend(self.try_out(target, &new).await.err()),
            Err(error) => obstacles.push(error),
        }
        Ok(obstacles.iter().map(|error| format!("{error:#}")).chain(self.check_files(target).await?).collect())
    }

    /// Others may differ on purpose, as a registry's password does. With another of these, it would not start as it was.
    async fn check_files(&self, target: &Target) -> Result<Vec<String>> {
        let (spec, mut obstacles) = (&self.manifest.spec, Vec::new());
        let vital = json!({ "controlPlane": spec["controlPlane"], "certificates": spec["certificates"] });
        let names = [secret_access::named_by(&vital, [].into_iter()), config_maps_named_by(&vital)].concat();
        for Object { key, body, .. } in self.named.iter().filter(|it| names.contains(&&*it.key.name)) {
            let differs = |theirs: Value| ["data", "binaryData"].iter().any(|field| theirs[field] != body[field]);
            if target.cluster.get(key).await?.is_some_and(differs) {
                obstacles.push(format!("the cluster that it goes to has {key} with other contents: delete that"));
            }
        }
        Ok(obstacles)
    }

    async fn try_out(&self, target: &Target, new: &NewTenant) -> Result<()> {
        for object in [&new.tenant].into_iter().chain(&new.pools) {
            restore::try_out(&target.cluster, object).await?;
        }
        let Some(store) = new.tenant.body["spec"]["storage"]["dataStore"].as_str() else { return Ok(()) };
        let mend = "create that, or add --datastore or --own-etcd";
        let found = target.cluster.get(&berth_plan::data_store::key(store)).await?;
        found.map(drop).with_context(|| format!("the cluster that it goes to has no DataStore {store}: {mend}"))
    }

    async fn resources(&self, target: &Target) -> Result<NewTenant> {
        let (manifest, is_bound_to_prefix) = (self.manifest.clone(), self.keeps_its_prefix);
        let request = Request {
            summary: &Summary { manifest, is_bound_to_prefix, ..Summary::default() },
            namespace: &target.namespace,
            name: &self.manifest.name,
            id: &(lead_of(&self.source) + &unique()?),
            storage: self.storage.clone(),
            is_same_store: false,
            replaces_another_tenant: false,
            volumes: None,
            is_fork: false,
        };
        let mut around = Box::pin(restore::surroundings(&target.cluster, &request)).await?;
        // That of an earlier try is deleted before this one is made.
        around.tenant = None;
        let decision = request.decide(&around).map_err(|why| anyhow!(why))?;
        let (Way::Anew(mut new), None, false) = (decision.way, decision.question, decision.is_fork) else {
            bail!("the cluster that it goes to has its keys, or retained data of its name: delete those");
        };
        let volumes = if self.has_volumes { VolumeChoice::Replace } else { VolumeChoice::Skip };
        let own = json!({ "annotations": { RESTORE_VOLUMES_ANNOTATION: volumes.to_string() } });
        for metadata in [self.metadata.clone(), own] {
            merge(&mut new.tenant.body, json!({ "metadata": metadata }));
        }
        let mark = mark_of(&self.source);
        new.keys.iter_mut().chain(&mut new.pools).for_each(|object| merge(&mut object.body, mark.clone()));
        Ok(*new)
    }

    /// Returns once its job waits for the data.
    pub async fn create<'a>(&self, target: &'a Target) -> Result<Arrival<'a>> {
        for object in &self.named {
            let body = merged(object.body.clone(), mark_of(&self.source));
            super::create_if_missing(target, &Object::verbatim(object.key.clone(), body)).await?;
        }
        restore::create(&target.cluster, &self.resources(target).await?).await?;
        let arrival = Arrival::find(target, &self.manifest.name, &self.source).await?.context("it was deleted")?;
        arrival.line().await.map(|_| arrival)
    }
}

/// Whether it runs in place of the source, by a handover or by force.
pub fn has_taken_over(tenant: &TenantCluster, source: &str) -> bool {
    let has_arrived = tenant.annotation(RESTORE_ANNOTATION).is_some_and(|id| id.starts_with(&lead_of(source)));
    !awaits_data(tenant) && (has_arrived || tenant.annotation(TAKEN_FROM_ANNOTATION) == Some(source))
}

/// Whether it runs in place of some tenant that was lost.
pub fn is_forced(tenant: &TenantCluster) -> bool {
    !awaits_data(tenant) && !tenant.is_handed_over() && tenant.annotation(TAKEN_FROM_ANNOTATION).is_some()
}

pub fn awaits_data(tenant: &TenantCluster) -> bool {
    tenant.record().is_none_or(|record| record.awaits_data) && tenant.annotation(HANDED_OVER_ANNOTATION).is_none()
}

/// The Secrets and ConfigMaps that tries from this source have made, but for those that another tenant has come to name.
async fn unused_files(target: &Target, source: &str) -> Result<Vec<Key>> {
    let (within, mut keys) = (Query::within(&target.namespace), Vec::new());
    for kind in [kind::SECRET, kind::CONFIG_MAP] {
        let all = target.cluster.list(&kind, Query { only_metadata: true, ..within }).await?;
        keys.extend(all.iter().filter(|it| is_from(source, it)).map(|it| target.key(kind.clone(), name(it))));
    }
    if !keys.is_empty() {
        let (tenants, pools) = (kind::TENANT_CLUSTER, kind::WORKER_POOL);
        let (tenants, pools) =
            tokio::try_join!(target.cluster.list(&tenants, within), target.cluster.list(&pools, within))?;
        for spec in tenants.iter().chain(&pools).map(|it| &it["spec"]) {
            let named = [secret_access::named_by(spec, [spec].into_iter()), config_maps_named_by(spec)].concat();
            keys.retain(|key| !named.contains(&&*key.name));
        }
    }
    Ok(keys)
}

impl<'a> Arrival<'a> {
    /// The tenant of that name, if a try from this source has made it.
    async fn find(target: &'a Target, name: &str, source: &str) -> Result<Option<Self>> {
        let found = target.cluster.find::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, name)).await?;
        Ok(found.and_then(|tenant| Self::of(target, &tenant, source)))
    }

    /// Deletes what tries from this source have made, none of which may have been handed over.
    pub async fn discard_earlier(target: &'a Target, name: &str, source: &str) -> Result<()> {
        if !target.has_berth().await? {
            return Ok(());
        } else if let Some(earlier) = Self::find(target, name, source).await? {
            earlier.discard().await?;
        }
        let (home, cluster) = (Home::named(&target.namespace, name), &target.cluster);
        for owner in [home.key(kind::TENANT_CLUSTER, name), record::key(&home)] {
            if cluster.get(&owner).await?.is_some() {
                return Ok(());
            }
        }
        let pools = target.pools_of(name).await?;
        for key in pools.iter().map(Typed::key) {
            super::remove(target, &key, |found| is_from(source, found)).await?;
        }
        // Read only now, since a pool may have been all that used a file.
        for key in unused_files(target, source).await? {
            super::remove(target, &key, |found| is_from(source, found)).await?;
        }
        Ok(())
    }

    /// The one to which a source was handed over.
    pub async fn with_uid(target: &'a Target, name: &str, uid: &str) -> Result<Option<Self>> {
        let found = target.cluster.find::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, name)).await?;
        let found = found.filter(|tenant| tenant.metadata.uid.as_deref() == Some(uid));
        let id = |tenant: &TenantCluster| {
            let waiting = tenant.record().and_then(|record| Some(&*record.transfer.as_ref()?.id));
            waiting.or(tenant.annotation(HANDED_OVER_ANNOTATION)).unwrap_or_default().into()
        };
        Ok(found.map(|tenant| Self { target, key: tenant.key(), id: id(&tenant), uid: uid.into() }))
    }

    fn of(target: &'a Target, tenant: &TenantCluster, source: &str) -> Option<Self> {
        let id = tenant.annotation(RESTORE_ANNOTATION).filter(|id| id.starts_with(&lead_of(source)))?;
        Some(Self { target, key: tenant.key(), id: id.into(), uid: tenant.metadata.uid.clone()? })
    }

    pub async fn read(&self) -> Result<TenantCluster> {
        self.look().await?.with_context(|| format!("the new {} was deleted", self.key))
    }

    async fn look(&self) -> Result<Option<TenantCluster>> {
        let found = self.target.cluster.find::<TenantCluster>(&self.key).await?;
        Ok(found.filter(|tenant| tenant.metadata.uid.as_ref() == Some(&self.uid)))
    }

    /// With what it waits for. Fails once the try has.
    async fn progress(&self, fault: &FinalFault) -> Result<(TenantCluster, String)> {
        let tenant = self.read().await?;
        let end = tenant.record().and_then(|record| record.last_restore.as_ref()).filter(|end| end.id == self.id);
        if let Some(why) = end.and_then(|end| end.failure.as_ref()) {
            bail!("{}", harmless(why));
        }
        fault.check(&tenant)?;
        let why = what_it_waits_for(&tenant);
        Ok((tenant, why))
    }

    pub async fn line(&self) -> Result<Line> {
        let fault = FinalFault::default();
        let call = async || {
            let (tenant, why) = self.progress(&fault).await?;
            self.check_pools().await?;
            match tenant.record().and_then(|record| record.transfer.as_ref()) {
                Some(transfer) => {
                    file_stream::call(self.target, &backup_job::key(&Home::of(&tenant), transfer).name).await
                }
                None => Ok(Check::NotYet(why)),
            }
        };
        self.target.wait_for("the new tenant's storage", call).await
    }

    /// A grant that is missing must show before the source stops.
    async fn check_pools(&self) -> Result<()> {
        for pool in self.target.pools_of(&self.key.name).await? {
            let is_lasting = |it: &&_| matches!(Reason::of(it), Some(Reason::Forbidden | Reason::NetworkOverlap));
            if let Some(fault) = pool.current(READY).filter(is_lasting) {
                bail!("pool {} cannot run there: {}", pool.name(), harmless(&fault.message));
            }
        }
        Ok(())
    }

    pub async fn wait_for(&self, stage: TransferStage) -> Result<()> {
        let fault = FinalFault::default();
        let check = async || {
            let (tenant, why) = self.progress(&fault).await?;
            if tenant.record().and_then(|record| record.transfer.as_ref()).is_none_or(|it| it.stage != stage) {
                return Ok(Check::NotYet(why));
            }
            self.check_pools().await.map(Check::Done)
        };
        self.target.wait_for("the copy", check).await
    }

    /// They start no API server before the handover.
    pub async fn wait_for_its_pods(&self) -> Result<()> {
        let fault = FinalFault::default();
        let check = async || {
            let selector = Home::of(&self.progress(&fault).await?.0).selector(CONTROL_PLANE);
            let pods: Vec<Pod> =
                self.target.cluster.all(Query::within(&self.target.namespace).labels(&selector)).await?;
            let why = || Evidence::of_pod("the control plane", pods.first(), &[]).cause().message;
            Ok(if pods.iter().any(standby::has_begun) { Check::Done(()) } else { Check::NotYet(why()) })
        };
        self.target.wait_for("the new tenant's pods", check).await
    }

    pub async fn tell(&self, annotation: &str) -> Result<()> {
        let patch = json!({ "metadata": { "uid": self.uid, "annotations": { annotation: self.id } } });
        self.target
            .wait_for("the new tenant", async || Ok(Check::Done(self.target.cluster.patch(&self.key, &patch).await?)))
            .await?;
        Ok(())
    }

    /// One that has been told to start stays in any case.
    async fn discard(self) -> Result<()> {
        let cluster = &self.target.cluster;
        let delete = async || {
            let Some(tenant) = self.look().await?.filter(awaits_data) else { return Ok(Check::Done(())) };
            let unchanged = json!({ "resourceVersion": tenant.metadata.resource_version });
            let open = json!({ "paused": false, "deletion": { "protected": false, "data": "Delete" } });
            match cluster.patch(&self.key, &json!({ "metadata": unchanged, "spec": open })).await {
                Ok(found) if !tenant.is_deleted() => cluster.delete(&self.key, &found).await?,
                Err(error) if !error.has_code(409) && !error.has_code(404) => return Err(error.into()),
                _ => {}
            }
            Ok(Check::NotYet("it is being deleted".into()))
        };
        self.target.wait_for("the tenant of the try that did not finish", delete).await
    }
}
