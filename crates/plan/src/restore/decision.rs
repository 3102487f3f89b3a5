//! Whether a backup may go into a tenant, and how. A Restore and the command decide alike.

use std::collections::BTreeSet;

use berth_api::backup_job::{Manifest, Summary};
use berth_api::condition::{self, Conditioned, STORAGE_READY};
use berth_api::names::Name;
use berth_api::tenant::{
    ARRIVAL_MARK, Backend, FORK_MARK, RESTORE_ANNOTATION, RESTORE_PREFIX_ANNOTATION, RESTORE_SAME_STORE_ANNOTATION,
    RESTORE_VOLUMES_ANNOTATION, Record,
};
use berth_api::version::Version;
use berth_api::volume::{VolumeChoice, title};
use berth_api::{Reason, TenantCluster, WorkerPool, without_empty_fields};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use serde_json::{Value, json};

use super::resources::Resources;
use crate::objects::{HasFiles, Inventory, Key, Object, Typed, kind, merge, text};
use crate::render::secret::encode;
use crate::tenant::etcd::volume::claim_key;
use crate::tenant::transfer::has_lost_its_data;
use crate::tenant::{Home, record, storage};

const ANEW: &str = "delete it with spec.deletion.data: Delete, which erases its volumes too, and restore it anew, \
    or restore under another name";
/// In a spec, the Secrets in which users bring their own keys.
const BROUGHT: [&str; 3] = ["/certificates/ca", "/certificates/frontProxyCA", "/certificates/serviceAccountKey"];
/// The Secrets and files of the two keys that no user brings, of which one outlasts a rotation of the other.
const IDENTITY: [(&str, &str); 2] = [("encryption", "key"), ("etcd", "tls.key")];

pub struct Request<'a> {
    pub summary: &'a Summary,
    pub namespace: &'a str,
    pub name: &'a str,
    /// Tells it from all other transfers.
    pub id: &'a str,
    /// For a new tenant, in place of the backup's.
    pub storage: Option<Value>,
    pub is_same_store: bool,
    pub replaces_another_tenant: bool,
    /// If the user has chosen.
    pub volumes: Option<VolumeChoice>,
    /// Whether it must make a new tenant, with an identity of its own.
    pub is_fork: bool,
}

/// What is there already.
#[derive(Default)]
pub struct Surroundings {
    pub tenant: Option<TenantCluster>,
    /// The set of the tenant with this name, whether that exists or not.
    pub inventory: Inventory,
    /// Whether that has the backup's keys.
    pub has_its_keys: bool,
    /// The original, or another tenant of the namespace that has its identity. A new tenant must not share that.
    pub twin: Option<Key>,
    /// Those of [`Request::secrets`] that exist.
    pub secrets: Vec<Secret>,
    /// The namespace's.
    pub pools: Vec<WorkerPool>,
}

impl Surroundings {
    fn is_lost(&self) -> bool {
        self.tenant.as_ref().is_some_and(has_lost_its_data)
    }
}

pub struct Decision {
    /// Whether the tenant has keys and nodes of its own, and not those of the backup.
    pub is_fork: bool,
    /// The value of the tenant's annotation, which its record repeats.
    pub transfer: String,
    /// What to ask the user, if data is replaced.
    pub question: Option<String>,
    pub way: Way,
    pub volumes: VolumeChoice,
    /// What the tenant will lack.
    pub notes: Vec<String>,
}

pub enum Way {
    /// The patch for the tenant that exists.
    InPlace(Value),
    Anew(Box<NewTenant>),
}

/// The resources of a tenant that does not exist, or that an interrupted restore has left waiting.
#[derive(Clone)]
pub struct NewTenant {
    pub tenant: Object,
    pub exists: bool,
    /// Both only those that are missing.
    pub keys: Vec<Object>,
    pub pools: Vec<Object>,
}

pub fn original_key(manifest: &Manifest) -> Key {
    Key::new(kind::TENANT_CLUSTER, &manifest.namespace, &manifest.name)
}

/// The Secrets that tell whether this tenant has a backup's identity. A name does not: another cluster may have it too.
pub fn key_secrets(namespace: &str, tenant: &str) -> [Key; 2] {
    IDENTITY.map(|(suffix, _)| Key::new(kind::SECRET, namespace, Name::new(tenant).data(suffix)))
}

/// `secrets` are those at [`key_secrets`].
pub fn shares_keys(manifest: &Manifest, secrets: &[Option<Secret>; 2]) -> bool {
    IDENTITY.iter().zip(secrets).any(|((suffix, file), secret)| {
        let own = secret.as_ref().and_then(|secret| secret.file(file)).map(|key| encode(&key));
        own.is_some() && manifest.keys.get(*suffix).and_then(|data| data.get(*file)) == own.as_ref()
    })
}

impl Request<'_> {
    /// The Secrets that a new tenant would make or name.
    pub fn secrets(&self) -> BTreeSet<Key> {
        let brought = BROUGHT.iter().filter_map(|pointer| self.summary.manifest.spec.pointer(pointer)?.as_str());
        let brought = brought.map(|name| Key::new(kind::SECRET, self.namespace, name));
        brought.chain(self.resources(false).keys().into_iter().map(|key| key.key)).collect()
    }

    /// A failure is a message for the user. Nothing was changed then.
    pub fn decide(&self, around: &Surroundings) -> Result<Decision, String> {
        let name = self.name;
        let Some(tenant) = &around.tenant else {
            return match self.retained(&around.inventory)? {
                Some(_) if self.is_fork => {
                    Err(format!("a deleted tenant has retained data under the name {name}: choose another"))
                }
                Some(record) => self.over_retained(&record, around),
                None => self.anew(self.is_fork || around.twin.is_some(), around),
            };
        };
        if tenant.is_deleted() {
            return Err(format!("{} is still being deleted: wait until it has gone", tenant.key()));
        }
        let earlier = tenant.annotation(RESTORE_ANNOTATION);
        let awaits_data = tenant.record().map_or(earlier.is_some(), |record| record.awaits_data);
        if awaits_data && earlier.is_some_and(|id| id.starts_with(ARRIVAL_MARK)) {
            return Err(format!("tenant {name} is arriving from another cluster: finish that, or cancel it"));
        }
        let was_fork = earlier.is_some_and(|id| id.starts_with(FORK_MARK));
        match (awaits_data, self.is_fork && !(awaits_data && was_fork)) {
            (_, true) => Err(format!("tenant {name} exists: choose another name")),
            // It has the keys that an interrupted restore gave it.
            (true, false) if !has_lost_its_data(tenant) => self.anew(was_fork, around),
            (_, false) => self.in_place(tenant, around),
        }
    }

    fn in_place(&self, tenant: &TenantCluster, around: &Surroundings) -> Result<Decision, String> {
        if tenant.spec.paused {
            return Err("the tenant is paused: set spec.paused to false first".into());
        } else if tenant.record().is_some_and(Record::is_departing) {
            return Err("the tenant is leaving this cluster, or has left it: restore it where it runs".into());
        }
        // That of a lost store has no version.
        let version = tenant.status.as_ref().and_then(|status| status.version.clone());
        let record = tenant.record().map(|it| Record { version: it.version.clone().or(version), ..it.clone() });
        let record = &record.filter(|it| it.version.is_some()).ok_or(format!("it has never run: {ANEW}"))?;
        let storage = condition::find(tenant.conditions(), STORAGE_READY).and_then(Reason::of);
        if let Some(unfit @ (Reason::DataCorrupt | Reason::NoSpace)) = storage {
            return Err(format!("its storage cannot take it ({unfit}): fix that, {ANEW}"));
        }
        let (is_fork, question) = self.check_replacement(record, around)?;
        let patch =
            json!({ "metadata": { "annotations": self.annotations(is_fork, around), "uid": tenant.metadata.uid } });
        Ok(self.decision(is_fork, around, Some(question), Way::InPlace(patch)))
    }

    fn anew(&self, is_fork: bool, around: &Surroundings) -> Result<Decision, String> {
        let resources = self.resources(is_fork);
        let tenant =
            resources.tenant(&self.annotations(is_fork, around), self.storage.clone(), &self.absent_secrets(around));
        let store = tenant.body["spec"]["storage"]["dataStore"].as_str();
        if around.tenant.as_ref().is_some_and(|found| found.spec.storage.data_store.as_deref() != store) {
            return Err(format!(
                "{} waits for its data in other storage: choose that again, or delete the tenant first",
                tenant.key
            ));
        }
        let mut keys = Vec::new();
        for key in resources.keys() {
            let Some(found) = around.secrets.iter().find(|it| it.name() == key.key.name) else {
                keys.push(key);
                continue;
            };
            if ["tls.key", "key"]
                .iter()
                .any(|file| found.file(file).map(|it| encode(&it)).as_deref() != key.body["data"][file].as_str())
            {
                let mend = "delete it and its tenant, or choose another name";
                return Err(format!("{} exists, and has another key than the backup: {mend}", key.key));
            }
        }
        let new =
            NewTenant { tenant, exists: around.tenant.is_some(), keys, pools: self.missing_pools(&resources, around)? };
        Ok(self.decision(is_fork, around, None, Way::Anew(Box::new(new))))
    }

    /// The new tenant adopts the data and its keys, and is then restored in place. So a failure loses nothing.
    fn over_retained(&self, record: &Record, around: &Surroundings) -> Result<Decision, String> {
        let (is_fork, question) = self.check_replacement(record, around)?;
        let (resources, recorded) = (self.resources(is_fork), &record.storage);
        let named = serde_json::from_value(self.summary.manifest.spec["storage"].clone()).unwrap_or_default();
        let storage = storage::is_elsewhere(&named, recorded).then(|| json!(storage::spec_of(recorded)));
        let mut tenant = resources.tenant(&self.annotations(is_fork, around), storage, &self.absent_secrets(around));
        let mut kept = json!({ "version": record.version, "deletion": { "data": "Retain" } });
        let claim =
            around.inventory.get::<PersistentVolumeClaim>(&claim_key(&Home::named(self.namespace, self.name), 0));
        if let Some(claim) = claim.and_then(|claim| claim.spec).filter(|_| recorded.backend == Backend::Claim) {
            let size = claim.resources.and_then(|resources| resources.requests?.remove("storage"));
            kept["storage"]["etcd"]["volume"]["claim"] =
                json!({ "size": size, "storageClassName": claim.storage_class_name });
        }
        merge(&mut tenant.body["spec"], without_empty_fields(kept));
        let new = NewTenant { tenant, exists: false, keys: Vec::new(), pools: self.missing_pools(&resources, around)? };
        Ok(self.decision(is_fork, around, Some(question), Way::Anew(Box::new(new))))
    }

    /// The record of the data that a deleted tenant has left. Fails for data that no tenant could adopt.
    fn retained(&self, inventory: &Inventory) -> Result<Option<Record>, String> {
        let key = record::key(&Home::named(self.namespace, self.name));
        match inventory.get(&key) {
            Some(found) => Ok(Some(record::read(&key, &found).map_err(|it| it.message)?).filter(|it| !it.awaits_data)),
            None if record::is_vacant(inventory) => Ok(None),
            None => Err(format!(
                "a deleted tenant has left data under this name, and {key} is gone: put that back, or delete the data"
            )),
        }
    }

    /// Fails unless the data of `record` may be replaced. Returns whether that makes a fork, and the question to ask.
    fn check_replacement(&self, record: &Record, around: &Surroundings) -> Result<(bool, String), String> {
        let (name, manifest) = (self.name, &self.summary.manifest);
        let data = format!("all {}data of tenant {name}", if around.tenant.is_some() { "" } else { "retained " });
        if self.storage.is_some() {
            return Err(format!("a restore leaves {data} in its storage: to move it, change spec.storage"));
        }
        let uid = around.tenant.as_ref().and_then(|tenant| tenant.metadata.uid.as_ref());
        let is_shared = around.has_its_keys || (uid.is_some() && uid == manifest.tenant_uid.as_ref());
        // A copy under another name can have the same keys.
        let is_own = is_shared && (&*manifest.namespace, &*manifest.name) == (self.namespace, name);
        let whose = format!("{}/{}, created at {}", manifest.namespace, manifest.name, manifest.tenant_created_at);
        if !is_own && !self.replaces_another_tenant {
            let consent = "run `berth restore` with --replace-with-another-tenant, or set a Restore's spec.replaceWithAnotherTenant";
            return Err(format!("the backup is of another tenant, {whose}. To replace {data} with it, {consent}"));
        }
        self.check_fit(record, around)?;
        let source = if is_own { String::new() } else { format!(" of tenant {whose},") };
        let data = match self.volume_choice(around) {
            VolumeChoice::Replace => format!("{data}, and what its volumes hold,"),
            VolumeChoice::KeepIntact => format!("{data}, except the volumes that are intact,"),
            VolumeChoice::Skip if !is_shared => format!("{data}, and start with empty volumes,"),
            VolumeChoice::Skip => format!("{data}, except what its volumes hold,"),
        };
        Ok((!is_shared, format!("Replace {data} with the backup{source} made at {:.0}?", manifest.created_at)))
    }

    fn check_fit(&self, record: &Record, around: &Surroundings) -> Result<(), String> {
        let spec = &self.summary.manifest.spec;
        let network =
            json!({ "podCIDRs": record.pod_cidrs, "serviceCIDRs": record.service_cidrs, "domain": record.domain });
        let (theirs, minor) = (text(&spec["version"]), |version: &str| Version::reported(version).map(|it| it.minor));
        if spec["network"] != network {
            Err(format!("the backup has other network settings than the tenant: {ANEW}"))
        } else if let Some(own) = record.version.as_deref().filter(|own| minor(theirs) > minor(own)) {
            Err(format!("the backup is of {theirs}, and the tenant of {own}: upgrade it first"))
        } else if self.summary.is_bound_to_prefix && !around.is_lost() {
            let why = "the backup has values that a KMS or aesgcm has bound to their keys";
            Err(format!("{why}, so it cannot be written beside the tenant's data: {ANEW}"))
        } else {
            Ok(())
        }
    }

    fn missing_pools(&self, resources: &Resources, around: &Surroundings) -> Result<Vec<Object>, String> {
        let mut missing = Vec::new();
        for pool in resources.pools() {
            match around.pools.iter().find(|found| found.name() == pool.key.name) {
                None => missing.push(pool),
                Some(found) if *found.spec.cluster == *self.name => {}
                Some(_) => return Err(format!("{} is another tenant's: restore into another namespace", pool.key)),
            }
        }
        Ok(missing)
    }

    /// The keys themselves are in the backup, and are Berth's to keep from then on.
    fn absent_secrets(&self, around: &Surroundings) -> Vec<&'static str> {
        let named = |pointer: &str| self.summary.manifest.spec.pointer(pointer).and_then(Value::as_str);
        BROUGHT
            .into_iter()
            .filter(|pointer| !around.secrets.iter().any(|it| Some(it.name()) == named(pointer)))
            .collect()
    }

    /// They make a tenant take the backup.
    fn annotations(&self, is_fork: bool, around: &Surroundings) -> Value {
        json!({
            RESTORE_ANNOTATION: self.transfer(is_fork),
            RESTORE_VOLUMES_ANNOTATION: self.volume_choice(around).to_string(),
            RESTORE_SAME_STORE_ANNOTATION: self.is_same_store.to_string(),
            RESTORE_PREFIX_ANNOTATION: self.summary.manifest.prefix().filter(|_| self.summary.is_bound_to_prefix),
        })
    }

    fn transfer(&self, is_fork: bool) -> String {
        format!("{}{}", if is_fork { FORK_MARK } else { "" }, self.id)
    }

    fn decision(&self, is_fork: bool, around: &Surroundings, question: Option<String>, way: Way) -> Decision {
        let (volumes, manifest) = (self.volume_choice(around), &self.summary.manifest);
        let mut notes: Vec<_> = manifest.left_out.iter().map(|it| format!("not in the backup: {it}")).collect();
        if manifest.volumes.is_none() && notes.is_empty() && self.summary.persistent_volumes > 0 {
            notes.push(format!("not in the backup: the data of its {} volumes", self.summary.persistent_volumes));
        }
        let skipped = manifest.volumes.iter().flatten().filter(|_| self.volumes == Some(VolumeChoice::Skip));
        notes.extend(skipped.map(|it| format!("not restored, as asked: {}", title(&it.name, &it.claim))));
        Decision { is_fork, transfer: self.transfer(is_fork), question, way, volumes, notes }
    }

    fn has_store(&self, around: &Surroundings) -> bool {
        let retained = || self.retained(&around.inventory).is_ok_and(|record| record.is_some());
        around.tenant.as_ref().map_or_else(retained, |it| it.record().is_some_and(|record| !record.awaits_data))
    }

    fn volume_choice(&self, around: &Surroundings) -> VolumeChoice {
        let is_new = around.tenant.is_none() && record::is_vacant(&around.inventory);
        match (&self.summary.manifest.volumes, self.volumes) {
            (None, _) => VolumeChoice::Skip,
            // It need not wait for its workers.
            (Some(saved), _) if saved.is_empty() && is_new => VolumeChoice::Skip,
            (_, Some(chosen)) => chosen,
            // Where there is no store, only a loss or a retention can have left volumes. They are newer than the backup.
            (_, None) if around.is_lost() || !self.has_store(around) => VolumeChoice::KeepIntact,
            (_, None) => VolumeChoice::Replace,
        }
    }

    fn resources(&self, is_fork: bool) -> Resources<'_> {
        Resources { manifest: &self.summary.manifest, namespace: self.namespace, name: self.name, is_fork }
    }
}
