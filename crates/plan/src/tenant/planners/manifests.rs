//! Keeps `addons.manifests` applied in the tenant.
//!
//! An object is listed before it is made and struck out after it is deleted, so none is ever forgotten.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::condition::{MANIFESTS_APPLIED, MANIFESTS_PRUNED};
use berth_api::{Reason, TenantCluster};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::Status;

use super::Plan;
use crate::inside::manifests::{self, Document, Manifests};
use crate::inside::pruning::{self, Dropped};
use crate::objects::{Inventory, Key, Kind, Object, Typed, kind};
use crate::reconcile::{Api, Members};
use crate::verdict::Cause;
use crate::{Error, Result};

#[derive(Default)]
pub struct Observed {
    pub has_sources: bool,
    /// From the [`sources`].
    pub manifests: Manifests,
    pub applied_list: Option<ConfigMap>,
    /// Those that the tenant serves, for each `apiVersion` of the documents.
    pub kinds: BTreeMap<String, Result<Vec<Kind>>>,
    /// Those of [`Self::keys`] that are members of [`manifests::set`].
    pub inventory: Inventory,
    /// Those that could not be read.
    pub unread: BTreeMap<Key, Error>,
}

pub fn sources(resource: &TenantCluster) -> Vec<Key> {
    let keys = resource.spec.addons.manifests.iter().flat_map(|source| {
        [(kind::CONFIG_MAP, &source.config_map), (kind::SECRET, &source.secret)]
            .into_iter()
            .filter_map(|(kind, name)| Some(resource.key_beside(kind, name.as_deref()?)))
    });
    keys.collect()
}

impl Observed {
    /// Of all objects that are wanted, or were.
    pub fn keys(&self) -> BTreeSet<Key> {
        let wanted = self.manifests.documents.iter().filter_map(|document| Some(self.object(document).ok()?.key));
        wanted.chain(self.applied_list.iter().flat_map(manifests::read_applied_list)).collect()
    }

    fn object(&self, document: &Document) -> Result<Object, String> {
        let (api_version, name) = (document.api_version(), document.kind_name());
        let kinds = self.kinds.get(api_version).map(Result::as_ref).transpose().map_err(ToString::to_string)?;
        let kind = kinds.into_iter().flatten().find(|kind| kind.name == name);
        Ok(document.to_object(kind.ok_or_else(|| format!("the tenant has no kind {name} in {api_version}"))?.clone()))
    }
}

/// The conditions are removed once there are no manifests and nothing is left of earlier ones.
pub(super) fn plan(observed: Result<&Observed, &Error>, plan: &mut Plan) {
    let applied = observed.map_err(Clone::clone).and_then(|observed| apply_and_prune(observed, plan));
    plan.conditions.set_if_relevant(MANIFESTS_APPLIED, applied.map_err(|error| error.cause()).transpose());
}

fn apply_and_prune(observed: &Observed, plan: &mut Plan) -> Result<Option<()>> {
    if !observed.has_sources && observed.applied_list.is_none() {
        plan.conditions.remove(MANIFESTS_PRUNED);
        return Ok(None);
    }
    let mut work = Work {
        observed,
        members: Members::new(Api::Tenant, manifests::set(), &observed.inventory),
        applied_list: observed.applied_list.as_ref().map(manifests::read_applied_list).unwrap_or_default(),
        wanted: Vec::new(),
        faults: observed.manifests.faults.clone(),
        is_complete: observed.manifests.faults.is_empty(),
    };
    let (foundations, others): (Vec<_>, Vec<_>) =
        observed.manifests.documents.iter().partition(|it| it.is_foundation());
    work.apply(&foundations, plan)?;
    // They may bring the kinds of the others.
    work.members.plan_again_if_changed(&mut plan.actions);
    work.apply(&others, plan)?;
    if work.is_complete {
        let held = work.prune(plan)?;
        plan.conditions.set(MANIFESTS_PRUNED, pruning::verdict(&held));
        if let Some(stored) = observed.applied_list.as_ref().filter(|_| !observed.has_sources && held.is_empty()) {
            plan.run(Api::Tenant.delete(stored))?;
            plan.conditions.remove(MANIFESTS_PRUNED);
            return Ok(None);
        }
    }
    if work.faults.is_empty() {
        return Ok(Some(()));
    }
    Err(Cause::new(Reason::BadDocument, manifests::first_few(work.faults, "; ")).into())
}

struct Work<'a> {
    observed: &'a Observed,
    members: Members<'a>,
    applied_list: Vec<Key>,
    wanted: Vec<Key>,
    faults: Vec<String>,
    /// Whether `wanted` is known to name every object of the manifests.
    is_complete: bool,
}

impl Work<'_> {
    fn apply(&mut self, documents: &[&Document], plan: &mut Plan) -> Result<()> {
        let (mut objects, mut positions) = (Vec::new(), BTreeMap::new());
        for document in documents {
            let position = &document.position;
            match self.observed.object(document) {
                Err(why) => {
                    self.faults.push(format!("{position}: {why}"));
                    self.is_complete = false;
                }
                Ok(object) if self.wanted.iter().any(|key| key.is_same_object(&object.key)) => {
                    self.faults.push(format!("{position}: {} is also in an earlier document", object.key));
                }
                Ok(object) => {
                    self.wanted.push(object.key.clone());
                    positions.insert(object.key.clone(), position);
                    objects.push(object);
                }
            }
        }
        let mut applied_list = self.applied_list.clone();
        applied_list.extend(self.wanted.iter().filter(|key| !self.applied_list.contains(key)).cloned());
        self.write_applied_list(applied_list, plan)?;
        for (key, error) in self.members.apply_each(&mut plan.actions, objects) {
            let position = positions[&key];
            let why = error.status().and_then(|status| refusal(&key, status, position.is_secret));
            self.faults.push(format!("{position}: {}", why.unwrap_or_else(|| error.to_string())));
        }
        Ok(())
    }

    /// Returns the dropped objects that are held back for their data. They stay listed.
    fn prune(&mut self, plan: &mut Plan) -> Result<Vec<Key>> {
        let mut held = Vec::new();
        for key in
            self.applied_list.iter().rev().filter(|key| !self.wanted.iter().any(|wanted| wanted.is_same_object(key)))
        {
            if let Some(error) = self.observed.unread.get(key) {
                return Err(error.clone());
            }
            let Some(found) = self.observed.inventory.0.get(key) else { continue };
            match pruning::decide(key, found) {
                Dropped::Delete => plan.run(Api::Tenant.delete_at(key, found))?,
                Dropped::Hold => held.push(key.clone()),
                Dropped::Forget => {}
            }
        }
        held.sort();
        held.dedup_by(|one, other| one.is_same_object(other));
        self.write_applied_list([&self.wanted[..], &held].concat(), plan).map(|()| held)
    }

    fn write_applied_list(&mut self, applied_list: Vec<Key>, plan: &mut Plan) -> Result<()> {
        if applied_list != self.applied_list {
            plan.run(Api::Tenant.overwrite(manifests::applied_list(&applied_list)))?;
            self.applied_list = applied_list;
        }
        Ok(())
    }
}

/// Other words than the API's own, where those would quote a secret value, or a whole pod template.
fn refusal(key: &Key, status: &Status, is_secret: bool) -> Option<String> {
    let causes = || status.details.iter().flat_map(|details| &details.causes).filter(|cause| !cause.field.is_empty());
    let fixed: Vec<_> = causes().filter(|it| it.message.ends_with("field is immutable")).map(|it| &*it.field).collect();
    if !fixed.is_empty() {
        let fields = fixed.join(", ");
        return Some(format!("{key}: {fields}: field is immutable; rename the object, or delete it in the tenant"));
    }
    let fields: Vec<_> = causes().map(|cause| cause.field.as_str()).collect();
    let place = if fields.is_empty() { String::new() } else { format!(" at {}", fields.join(", ")) };
    is_secret
        .then(|| format!("{key} was refused with code {}{place}; `kubectl apply --server-side` shows why", status.code))
}
