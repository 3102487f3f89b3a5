//! All that a plan can have the operator do.

use std::mem::{Discriminant, discriminant};

use berth_api::account::{Identity, Password};
use berth_api::connection::Connection;
use berth_api::host::protocol::Task;
use serde_json::Value;

use crate::objects::{Key, Object, Set, Typed};
use crate::restore::NewTenant;
use crate::tenant::start::Urgency;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Management,
    /// That of the tenant which the resource is, or names.
    Tenant,
}

/// It has no `Debug`, since it may hold keys.
pub struct Action {
    pub api: Api,
    pub key: Key,
    pub verb: Verb,
}

#[derive(strum::IntoStaticStr)]
pub enum Verb {
    Apply(Box<Member>),
    /// A server-side apply that does not ask whose object it is.
    Overwrite(Value),
    Create(Value),
    /// A JSON merge patch. With a `resourceVersion` in it, it fails with 409 if the object has changed.
    Patch(Value),
    PatchStatus(Value),
    Delete(Deletion),
    Evict,
    /// Creates an Event, unless it is there.
    Record(Value),
    /// Takes the CertificateSigningRequest with its answer.
    Approve(Value),
    /// Stores every Secret of the tenant again, under its newest encryption key.
    RewriteSecrets,
    /// Has a tenant that sleeps start, as a user's connection does.
    Wake,
    /// Fails with [`Error::Queued`] while too many others are being rolled out.
    TakeRolloutPermit {
        was_ready: bool,
    },
    /// Fails with [`Error::Queued`] while too many others are starting. The tenant is reconciled when its turn comes.
    TakeStartPermit(Urgency),
    /// Fails unless a TCP connection can be made.
    Dial(berth_api::address::HostPort),
    /// To the member with this number.
    Etcd(u8, EtcdRequest),
    GrantAccount(Box<Account>),
    EraseAccount(Box<(Connection, Identity)>),
    /// What a host's agent is to do.
    Order(Option<Task>),
    CreateRestored(Box<NewTenant>),
}

/// An object of a set, which differs from what was `found`.
pub struct Member {
    pub set: Set,
    pub object: Object,
    pub found: Option<Value>,
}

#[derive(Clone, Debug, Default)]
pub struct Deletion {
    /// With it, an object that is gone or was made anew is no failure.
    pub uid: Option<String>,
    /// With it, the deletion fails with 409 if the object has changed.
    pub resource_version: Option<String>,
    pub grace_seconds: Option<u32>,
    pub orphans_pods: bool,
}

#[derive(Clone, Debug)]
pub enum EtcdRequest {
    AddLearner(String),
    Promote(u64),
    Remove(u64),
    HandLeadTo(u64),
    Defragment,
    ClearAlarm,
    Compact(i64),
    /// Writes these keys and values at once, unless it has any key.
    Fill(Vec<(String, String)>),
}

/// A tenant's account in a DataStore.
pub struct Account {
    pub admin: Connection,
    pub identity: Identity,
    pub password: Password,
    /// The tenant's own connection, if it may work already. It is then tried first.
    pub existing: Option<Connection>,
    pub had_data: bool,
}

impl Api {
    pub fn action(self, key: Key, verb: Verb) -> Action {
        Action { api: self, key, verb }
    }

    pub fn create(self, object: Object) -> Action {
        self.action(object.key, Verb::Create(object.body))
    }

    pub fn overwrite(self, object: Object) -> Action {
        self.action(object.key, Verb::Overwrite(object.body))
    }

    pub fn patch(self, key: Key, patch: Value) -> Action {
        self.action(key, Verb::Patch(patch))
    }

    /// Deletes this very object.
    pub fn delete(self, found: &impl Typed) -> Action {
        self.action(found.key(), Verb::Delete(Deletion { uid: found.meta().uid.clone(), ..Deletion::default() }))
    }

    /// The same for an object of any kind.
    pub fn delete_at(self, key: &Key, found: &Value) -> Action {
        self.action(key.clone(), Verb::Delete(Deletion::of(found)))
    }

    /// Fails with 409 if it has changed since it was `found`.
    pub fn delete_unchanged(self, found: &impl Typed) -> Action {
        let resource_version = found.meta().resource_version.clone();
        self.action(found.key(), Verb::Delete(Deletion { resource_version, ..Deletion::default() }))
    }
}

impl Deletion {
    pub fn of(found: &Value) -> Self {
        Self { uid: found["metadata"]["uid"].as_str().map(Into::into), ..Self::default() }
    }
}

impl Action {
    pub fn wake(tenant: Key) -> Self {
        Api::Management.action(tenant, Verb::Wake)
    }

    /// Tenants' own APIs are never cached.
    fn destroys_or_mints(&self) -> bool {
        match &self.verb {
            Verb::Apply(member) => self.api == Api::Management && member.object.durable && member.found.is_none(),
            Verb::Create(_) | Verb::Delete(_) => self.api == Api::Management,
            Verb::EraseAccount(_) | Verb::CreateRestored(_) => true,
            _ => false,
        }
    }

    fn id(&self) -> ActionId {
        let fields = if let Verb::Patch(patch) = &self.verb { field_names(patch) } else { String::new() };
        (self.api, self.key.clone(), discriminant(&self.verb), fields)
    }
}

/// They tell two patches of one object apart. The values do not, since times and versions differ between passes.
fn field_names(patch: &Value) -> String {
    let fields = patch.as_object().into_iter().flatten();
    fields.map(|(name, field)| format!("{name}({})", field_names(field))).collect::<Vec<_>>().concat()
}

impl std::fmt::Display for Action {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} {}", <&str>::from(&self.verb), self.key)
    }
}

type ActionId = (Api, Key, Discriminant<Verb>, String);

/// What one pass of a reconcile knows beyond the objects.
#[derive(Clone, Default)]
pub struct Pass {
    /// Whether the objects were read from the API itself, and not from caches.
    pub is_fresh: bool,
    failures: Vec<(ActionId, Error)>,
}

impl Pass {
    pub fn note_failure(&mut self, action: &Action, error: Error) {
        self.failures.push((action.id(), error));
    }

    /// For an action whose object has a new name in each pass.
    pub fn first_failure(&self, test: impl Fn(&Key) -> bool) -> Result<()> {
        self.failures.iter().find(|((_, key, ..), _)| test(key)).map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

/// A plan's actions, in batches. Those of one batch may be carried out at once.
pub struct Actions {
    pass: Pass,
    batches: Vec<Vec<Action>>,
    is_cut_short: bool,
    wants_fresh_reads: bool,
}

impl Actions {
    pub fn new(pass: &Pass) -> Self {
        Self { pass: pass.clone(), batches: Vec::new(), is_cut_short: false, wants_fresh_reads: false }
    }

    pub fn run(&mut self, action: Action) -> Result<()> {
        self.run_all([action])
    }

    /// As one batch. Returns the first failure.
    pub fn run_all(&mut self, actions: impl IntoIterator<Item = Action>) -> Result<()> {
        self.run_each(actions).into_iter().collect()
    }

    /// As one batch. Returns what comes of each.
    pub fn run_each(&mut self, actions: impl IntoIterator<Item = Action>) -> Vec<Result<()>> {
        let (mut batch, mut outcomes) = (Vec::new(), Vec::new());
        for action in actions {
            let id = action.id();
            let failure = self.pass.failures.iter().find(|(failed, _)| *failed == id);
            outcomes.push(failure.map_or(Ok(()), |(_, error)| Err(error.clone())));
            batch.extend(failure.is_none().then_some(action));
        }
        if !batch.is_empty() && !self.is_cut_short {
            self.batches.push(batch);
        }
        outcomes
    }

    /// Ends the pass here, for a planner that must see what its actions have done. The rest of the plan is dropped.
    pub fn plan_again(&mut self) {
        self.is_cut_short = true;
    }

    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// For a planner that is about to make keys, which is too slow to do twice. Returns whether it may go on.
    pub fn require_fresh_reads(&mut self) -> bool {
        self.wants_fresh_reads = true;
        self.pass.is_fresh
    }

    pub(super) fn need_fresh_reads(&self) -> bool {
        self.wants_fresh_reads || self.iter().any(Action::destroys_or_mints)
    }

    pub fn batches(&self) -> &[Vec<Action>] {
        &self.batches
    }

    pub fn iter(&self) -> impl Iterator<Item = &Action> {
        self.batches.iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::kind;

    #[test]
    fn a_refused_patch_holds_up_no_other_patch_of_the_same_object() {
        let patch = |patch| Api::Tenant.patch(Key::new(kind::NODE, "", "worker"), patch);
        let label =
            |version: &str| patch(json!({ "metadata": { "labels": { "a": "b" }, "resourceVersion": version } }));
        let mut pass = Pass::default();
        pass.note_failure(&label("1"), Error::Queued);
        let mut actions = Actions::new(&pass);
        assert!(actions.run(label("2")).is_err());
        assert!(actions.run(patch(json!({ "spec": { "unschedulable": true } }))).is_ok());
        assert_eq!(actions.iter().count(), 1);
    }
}
