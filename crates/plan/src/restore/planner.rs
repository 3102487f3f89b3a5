//! The planner of Restores. One that is interrupted begins again, with a new pod.

use std::sync::Arc;

use berth_api::TenantPolicy;
use berth_api::backup::BackupTarget;
use berth_api::backup_job::Summary;
use berth_api::condition::{self, CHECKED, Conditioned, LOADED, READY, UP_TO_DATE};
use berth_api::restore::DRILL_ANNOTATION;
use berth_api::restore::RestoreStatus;
use berth_api::settings::Settings;
use berth_api::tenant::{FORK_MARK, RESTORE_ANNOTATION, TransferPurpose};
use berth_api::volume::VolumeChoice;
use berth_api::{Backup, Reason, Restore, TenantCluster, WorkerPool};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Pod};
use serde_json::json;

use super::{NewTenant, Request, Surroundings, Way, has_asked_for, pod};
use crate::backup::planner::Original;
use crate::backup::snapshots;
use crate::backup_job::{self, BACKUP_JOB};
use crate::objects::{Inventory, PodExt, Typed, kind};
use crate::objects::{merged, name};
use crate::reconcile::{Api, Members, Next, Pass, Verb};
use crate::secret_access::{self, HOST_PATH};
use crate::tenant::transfer::Progress;
use crate::tenant::{Management, isolation};
use crate::verdict::{self, Cause, Verdict};
use crate::{Error, Result, spec_path, tenant};

type Plan = crate::reconcile::Plan<RestoreStatus>;

/// Of the volumes that a backup does not hold.
const MOST_NOTES: usize = 200;
const LONGEST_DRILL: SignedDuration = SignedDuration::from_hours(6);
const MOST_RETRIES: i32 = 3;
/// For its pod to run, counted from the pod's creation.
const TIME_TO_START: SignedDuration = SignedDuration::from_mins(30);

pub struct Observed<'a> {
    pub resource: &'a Restore,
    pub settings: &'a Settings,
    pub pass: &'a Pass,
    pub ids: crate::render::ids::PodIds,
    pub policy: Option<TenantPolicy>,
    pub management: Arc<Management>,
    pub inventory: Inventory,
    /// Warnings about its pod.
    pub events: Vec<Event>,
    /// The tenant that is restored, and its pools.
    pub tenant: Option<TenantCluster>,
    pub pools: Vec<WorkerPool>,
    /// What `from` names, until there is a pod, or as long as it [`Observed::drills_a_backup`].
    pub backup: Option<Backup>,
    pub original: Option<Original>,
    /// If there is a [`Observed::pod_to_ask`], and it has answered.
    pub checked: Option<(Summary, Surroundings)>,
    /// For a fork.
    pub snapshots: snapshots::Observed,
}

impl<'a> Observed<'a> {
    pub fn pod(&self) -> Option<Pod> {
        self.inventory.get(&pod::pod_key(self.resource))
    }

    /// The address of its pod, while what that has read is still to be decided on.
    pub fn pod_to_ask(&self) -> Option<&'a str> {
        let is_open = !self.resource.has_ended() && !self.has_asked();
        self.resource.status.as_ref()?.pod_ip.as_deref().filter(|_| is_open)
    }

    /// `id` is [`Self::transfer_id`].
    pub fn request<'b>(&self, summary: &'b Summary, id: &'b str) -> Request<'b>
    where
        'a: 'b,
    {
        let spec = &self.resource.spec;
        Request {
            summary,
            namespace: self.resource.namespace_name(),
            name: &spec.cluster,
            id,
            storage: spec.storage.as_ref().map(|storage| json!(storage)),
            is_same_store: spec.same_store,
            replaces_another_tenant: spec.replace_with_another_tenant,
            volumes: spec.volumes,
            is_fork: spec.from.cluster.is_some() || spec.drill,
        }
    }

    /// The drill of a Backup has the spec and the pools that its tenant has now. A schedule asks for it with the
    /// operator's rights, so whoever can write the file must not choose Secrets or images with it.
    pub fn adopt(&self, mut summary: Summary) -> Option<Summary> {
        if self.drills_a_backup() {
            let (original, manifest) = (self.original.as_ref()?, &mut summary.manifest);
            let of_data = json!({ "version": manifest.spec["version"], "network": manifest.spec["network"] });
            manifest.spec = merged(original.stored["spec"].clone(), of_data);
            manifest.pools = original.pools.iter().map(|pool| (name(pool).to_owned(), pool["spec"].clone())).collect();
        }
        Some(summary)
    }

    pub fn drills_a_backup(&self) -> bool {
        self.resource.spec.drill && self.resource.spec.from.backup.is_some()
    }

    pub fn transfer_id(&self) -> String {
        super::transfer_id(self.resource)
    }

    /// The annotation by which the tenant was asked to load this try's file.
    fn asked(&self) -> Option<&str> {
        self.tenant.as_ref()?.annotation(RESTORE_ANNOTATION).filter(|id| has_asked_for(self.resource, id))
    }

    fn has_asked(&self) -> bool {
        self.asked().is_some() || condition::is_true(self.resource.conditions(), CHECKED)
    }
}

/// How a try ends badly.
enum Failure {
    Final(String),
    Interrupted(String),
    /// Tried again with no limit, and reported.
    Error(Error),
}

impl<T: Into<Error>> From<T> for Failure {
    fn from(error: T) -> Self {
        Self::Error(error.into())
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let restore = observed.resource;
    Plan::make(restore, observed.pass, now, |plan| {
        plan.conditions.remove(UP_TO_DATE);
        let mut members = Members::new(Api::Management, pod::set(restore), &observed.inventory);
        let current = pod::pod_key(restore).name;
        members.prune(&mut plan.actions, |key| restore.needs_its_source() && key.name == current)?;
        if !restore.needs_its_source() {
            plan.status.pod_ip = None;
        }
        if restore.has_ended() {
            if let Some(throwaway) =
                observed.tenant.as_ref().filter(|it| is_throwaway_of(restore, it) && !it.is_deleted())
            {
                plan.run(Api::Management.delete(throwaway))?;
            }
            return Ok(if restore.is_deleted() { Next::Released } else { Next::DORMANT });
        }
        if let Some((job, original)) =
            observed.pod().zip(restore.spec.from.cluster.as_ref()).filter(|_| restore.needs_its_source())
        {
            observed.snapshots.follow(&job, original, observed.settings, &mut plan.actions)?;
        }
        let outcome = if observed.has_asked() { follow(observed, plan) } else { check(observed, &mut members, plan) };
        let outcome = match outcome {
            // Nobody watches a drill.
            Ok(Err(cause)) if is_overdue(restore, now) => Err(overdue(&cause)),
            Err(Failure::Error(error)) if is_overdue(restore, now) => Err(overdue(&error.cause())),
            outcome => outcome,
        };
        let verdict = match outcome {
            Ok(Ok(())) => Ok(()),
            Ok(Err(waiting)) => {
                plan.conditions.set(READY, Err(waiting));
                // No watch tells when the pod has read the file.
                return Ok(if observed.has_asked() { Next::WATCHING } else { Next::POLLING });
            }
            Err(Failure::Error(error)) => return Err(error),
            Err(Failure::Interrupted(why)) if plan.status.retries < Some(MOST_RETRIES) => {
                (plan.status.retries, plan.status.pod_ip) = (Some(plan.status.retries.unwrap_or_default() + 1), None);
                for kind in [CHECKED, LOADED] {
                    plan.conditions.remove(kind);
                }
                plan.conditions.set(READY, Err(Cause::new(Reason::Restoring, format!("it begins again: {why}"))));
                return Ok(Next::POLLING);
            }
            Err(Failure::Final(why) | Failure::Interrupted(why)) => Err(Cause::new(Reason::RestoreFailed, why)),
        };
        let open = [CHECKED, LOADED].into_iter().find(|kind| !plan.conditions.is_true(kind));
        open.inspect(|kind| plan.conditions.set(kind, verdict.clone()));
        plan.conditions.set(READY, verdict);
        plan.status.finished_at = Some(plan.this_second());
        Ok(Next::POLLING)
    })
}

fn is_overdue(restore: &Restore, now: Timestamp) -> bool {
    restore.spec.drill && now > restore.created_at() + LONGEST_DRILL
}

fn overdue(cause: &Cause) -> Failure {
    Failure::Final(format!("it has taken over {LONGEST_DRILL:#}: {}", cause.message))
}

fn is_throwaway_of(restore: &Restore, tenant: &TenantCluster) -> bool {
    restore.spec.drill
        && tenant.annotation(DRILL_ANNOTATION).is_some_and(|uid| Some(uid) == restore.metadata.uid.as_deref())
}

/// Has the file read, and then asks the tenant to load it. Returns what it waits for.
fn check(observed: &Observed, members: &mut Members, plan: &mut Plan) -> Result<Verdict, Failure> {
    let waiting = match (observed.pod(), &observed.checked) {
        (None, _) if plan.status.pod_ip.is_some() => return Err(Failure::Interrupted("its pod was deleted".into())),
        (None, _) => start(observed, members, plan)?,
        (Some(_), Some((summary, around))) => return ask(observed, summary, around, plan),
        (Some(pod), None) => match backup_job::progress(&pod, &observed.events) {
            Progress::Pending(why) if pod.phase() == "Pending" && plan.now > pod.created_at() + TIME_TO_START => {
                return Err(Failure::Final(why));
            }
            Progress::Pending(why) => {
                plan.status.pod_ip = pod.ip().map(Into::into);
                // This pod only reads. The tenant's own copies the data afterwards.
                Cause::new(Reason::Copying, if why == backup_job::RUNNING { "Berth is reading the data" } else { &why })
            }
            // A file stays as faulty as it is, but a tenant whose store or worker was restarted can be read again.
            Progress::Failed(why) if has_given_up(&pod) && observed.resource.spec.from.cluster.is_none() => {
                return Err(Failure::Final(why));
            }
            Progress::Failed(why) => return Err(Failure::Interrupted(why)),
            Progress::Done(_) => return Err(Failure::Interrupted("its pod has ended".into())),
        },
    };
    plan.conditions.set(CHECKED, Err(waiting.clone()));
    Ok(Err(waiting))
}

/// Whether it found a fault, and was not stopped from outside.
fn has_given_up(pod: &Pod) -> bool {
    pod.container_status(BACKUP_JOB).and_then(crate::diagnosis::last_end).is_some_and(|end| end.exit_code == 1)
}

fn start(observed: &Observed, members: &mut Members, plan: &mut Plan) -> Result<Cause, Failure> {
    let Observed { resource: restore, settings, .. } = *observed;
    let objects = if let Some(name) = &restore.spec.from.cluster {
        let original = observed.original.as_ref().ok_or_else(|| tenant::missing(restore, name));
        original.and_then(|it| {
            it.with_tenant(settings, |tenant, manifest| {
                let volumes = (restore.spec.volumes != Some(VolumeChoice::Skip))
                    .then(|| it.volume_sources(&observed.snapshots, restore.created_at(), plan.now));
                pod::for_fork(restore, tenant, &manifest, volumes.transpose()?, plan.now)
            })
        })
    } else {
        let uid = observed.tenant.as_ref().and_then(|tenant| tenant.metadata.uid.clone());
        let rules = observed.policy.as_ref().map(|policy| policy.spec.isolation.clone()).unwrap_or_default();
        let egress = rules.enabled.0.then(|| isolation::to_buckets(&observed.management, &rules));
        let (file, now) = (file(observed, plan)?, plan.now);
        file.and_then(|file| pod::for_bucket(restore, file, uid, (settings, observed.ids, egress), now))
    };
    match objects {
        Ok(objects) => {
            // A pod that a cache does not show yet would keep the keys that it has read.
            plan.actions.require_fresh_reads();
            members.apply(&mut plan.actions, objects)?;
        }
        Err(waiting) => return Ok(waiting),
    }
    Ok(Cause::new(Reason::Copying, "its pod is starting"))
}

/// Where the file is and what opens its bucket, or what that waits for.
fn file(observed: &Observed, plan: &Plan) -> Result<Result<BackupTarget, Cause>, Failure> {
    let from = &observed.resource.spec.from;
    let (mut url, mut login) = (from.url.as_deref(), (from.secret.clone(), from.service_account.clone()));
    if let Some(name) = &from.backup {
        let key = observed.resource.key_beside(kind::BACKUP, name);
        let Some(backup) = observed.backup.as_ref().filter(|backup| backup.has_ended()) else {
            let why =
                if observed.backup.is_some() { format!("{key} is not made yet") } else { format!("there is no {key}") };
            return Ok(Err(Cause::new(Reason::Waiting, why)));
        };
        url = backup.status.as_ref().and_then(|status| status.url.as_deref()).filter(|_| backup.has_succeeded());
        url.ok_or_else(|| Failure::Final(format!("{key} has no file in a bucket")))?;
        let default = observed
            .original
            .as_ref()
            .and_then(|it| crate::policy::lifecycle::backup(&it.resource, it.policy.as_ref())?.target);
        if let Some(target) = backup.spec.target.as_ref().or(default.as_ref()).filter(|_| login == (None, None)) {
            login = (target.secret.clone(), target.service_account.clone());
        }
    }
    // A later try takes the same file, also if there is a newer one by now.
    let url = plan.status.url.as_deref().or(url).unwrap_or_default();
    Ok(Ok(BackupTarget { url: url.into(), secret: login.0, service_account: login.1 }))
}

fn ask(observed: &Observed, summary: &Summary, around: &Surroundings, plan: &mut Plan) -> Result<Verdict, Failure> {
    let transfer = around.tenant.as_ref().and_then(|tenant| tenant.record()?.active_transfer());
    if transfer.is_some_and(|it| it.purpose == TransferPurpose::Restore) {
        return Ok(Err(Cause::new(Reason::Waiting, "another restore of the tenant is under way")));
    }
    let (restore, id) = (observed.resource, observed.transfer_id());
    if let Some(other) = around.tenant.as_ref().filter(|it| restore.spec.drill && !is_throwaway_of(restore, it)) {
        let why = format!("tenant {} exists", other.name());
        return if other.is_deleted() { Ok(Err(Cause::new(Reason::Waiting, why))) } else { Err(Failure::Final(why)) };
    }
    let decision = observed.request(summary, &id).decide(around).map_err(Failure::Final)?;
    let key = restore.key_beside(kind::TENANT_CLUSTER, &restore.spec.cluster);
    plan.actions.require_fresh_reads();
    let action = match decision.way {
        Way::InPlace(patch) => Api::Management.patch(key, patch),
        Way::Anew(mut new) => {
            if restore.spec.drill {
                super::resources::for_drill(&mut new, restore);
            }
            check_rights(restore, &new).map_err(Failure::Final)?;
            Api::Management.action(key, Verb::CreateRestored(new))
        }
    };
    (plan.status.url, plan.status.data_of) =
        (summary.url.clone(), Timestamp::from_second(summary.manifest.created_at.as_second()).ok());
    plan.status.suspended_cron_jobs = summary.cron_jobs.try_into().ok().filter(|_| decision.is_fork);
    plan.status.notes = decision.notes;
    if plan.status.notes.len() > MOST_NOTES {
        let rest = plan.status.notes.split_off(MOST_NOTES);
        plan.status.notes.push(format!("and {} more", rest.len()));
    }
    match plan.run(action) {
        // The second is how a policy refuses.
        Err(error) if error.has_code(422) || error.has_code(403) => return Err(Failure::Final(error.to_string())),
        asked => asked?,
    }
    plan.conditions.set(CHECKED, Ok(()));
    Ok(Err(Cause::new(Reason::Restoring, "the tenant is about to load the data")))
}

/// The operator writes the new specs, so the API server cannot check them against the rights of the Restore's writer.
fn check_rights(restore: &Restore, new: &NewTenant) -> Result<(), String> {
    let (spec, tenant) = (&restore.spec, &new.tenant.body["spec"]);
    let named = secret_access::named_by(tenant, new.pools.iter().map(|pool| &pool.body["spec"]));
    let is_allowed = |name: &str| {
        let mut allowed = spec.allowed_secrets.iter().flatten().chain(&spec.from.secret);
        spec.allowed_secrets.is_none() || allowed.any(|it| **it == *name)
    };
    if let Some(name) = named.iter().find(|name| !is_allowed(name)) {
        return Err(format!("the backup's spec names the Secret {name}: add it to spec.allowedSecrets"));
    }
    if spec.allowed_secrets.is_some() && spec_path::values(tenant, HOST_PATH).iter().any(|it| !it.is_null()) {
        return Err(format!("the backup's spec has {HOST_PATH}: set spec.storage, or leave out spec.allowedSecrets"));
    }
    match tenant.pointer("/backup/target/serviceAccount").and_then(serde_json::Value::as_str) {
        Some(account) if spec.from.service_account.as_deref() != Some(account) => {
            Err(format!("the backup's spec names the ServiceAccount {account}: set spec.from.serviceAccount to it"))
        }
        _ => Ok(()),
    }
}

/// Waits until the tenant has loaded the file, and works.
fn follow(observed: &Observed, plan: &mut Plan) -> Result<Verdict, Failure> {
    let Some(tenant) = observed.tenant.as_ref().filter(|tenant| !tenant.is_deleted()) else {
        return Err(Failure::Final("the tenant was deleted".into()));
    };
    plan.conditions.set(CHECKED, Ok(()));
    plan.status.fork = observed.asked().map(|id| id.starts_with(FORK_MARK)).or(plan.status.fork);
    let fault = |kinds: &[&str]| {
        kinds.iter().filter_map(|kind| condition::find(tenant.conditions(), kind)).try_for_each(verdict::of)
    };
    if !plan.conditions.is_true(LOADED) {
        let end = tenant.record().and_then(|record| record.last_restore.as_ref());
        match end.filter(|end| has_asked_for(observed.resource, &end.id)).map(|end| end.failure.clone()) {
            Some(Some(why)) => return Err(Failure::Interrupted(format!("the tenant's data is unchanged: {why}"))),
            Some(None) => {
                plan.status.notes.extend(end.iter().flat_map(|end| end.notes.clone()));
                plan.conditions.set(LOADED, Ok(()));
            }
            None if observed.asked().is_none() => {
                return Err(Failure::Final("another restore has taken its place".into()));
            }
            None => {
                let waiting = fault(&[UP_TO_DATE, READY])
                    .and(Err(Cause::new(Reason::Restoring, "the tenant is about to load the data")));
                plan.conditions.set(LOADED, waiting.clone());
                return Ok(waiting);
            }
        }
    }
    if observed.resource.spec.drill {
        return Ok(fault(&[READY]));
    }
    let pools = observed.pools.iter().filter(|pool| pool.spec.hosts.is_none() && !pool.is_deleted());
    let mut unready = pools.filter(|pool| !pool.is(READY)).map(|pool| {
        let why = condition::find(pool.conditions(), READY).map_or("it is new", |it| &it.message);
        Cause::new(Reason::Joining, format!("pool {}: {why}", pool.name()))
    });
    Ok(if tenant.is_asleep() { Ok(()) } else { fault(&[READY]).and(unready.next().map_or(Ok(()), Err)) })
}
