//! The planner of Backups.

use berth_api::backup::BackupStatus;
use berth_api::backup_job::JobResult;
use berth_api::backup_job::Manifest;
use berth_api::condition::{self, Conditioned, READY, STORAGE_READY, UP_TO_DATE};
use berth_api::settings::Settings;
use berth_api::tenant::{Transfer, TransferStage};
use berth_api::{Backup, Reason, TenantCluster, TenantPolicy};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, Secret};
use serde_json::Value;

use super::schedule::has_lost_its_file;
use super::snapshots;
use crate::backup_job::VolumeSources;
use crate::objects::{Inventory, Key, PodExt, Typed, kind};
use crate::policy::lifecycle;
use crate::pool::health::waiting_for;
use crate::pool::volume_servers::{Need, VolumeServers, backup_wants_them};
use crate::reconcile::{Api, Event, Members, Next, Pass, Plan};
use crate::tenant::Tenant;
use crate::tenant::planners::Admission;
use crate::tenant::storage::Link;
use crate::tenant::transfer::Progress;
use crate::verdict::Cause;
use crate::{Error, Result, backup_job};

const TIME_TO_START: SignedDuration = SignedDuration::from_mins(30);

pub struct Observed<'a> {
    pub resource: &'a Backup,
    pub settings: &'a Settings,
    pub pass: &'a Pass,
    pub inventory: Inventory,
    /// Until it has a pod.
    pub original: Option<Original>,
    /// The one that its target names.
    pub secret: Option<Secret>,
    /// The tenant's other Backups, while it has a pod.
    pub others: Vec<Backup>,
    pub snapshots: snapshots::Observed,
}

/// A tenant that is to be copied.
pub struct Original {
    pub resource: TenantCluster,
    /// The same, and its pools, as the API has them: without the empty parts that Berth's own types would add.
    pub stored: Value,
    pub pools: Vec<Value>,
    pub policy: Option<TenantPolicy>,
    pub ids: crate::render::ids::PodIds,
    pub inventory: Inventory,
    pub volume_servers: VolumeServers,
}

impl Original {
    /// Fails while it is worth waiting for a worker, for a job that was asked for `since`.
    pub(crate) fn volume_sources(
        &self,
        snapshots: &snapshots::Observed,
        since: Timestamp,
        now: Timestamp,
    ) -> Result<VolumeSources, Cause> {
        let workers = self.volume_servers.addresses(Need::Reading, since, now)?;
        Ok(VolumeSources { workers, snapshot_classes: snapshots.choose(&self.resource, &self.volume_servers) })
    }

    /// Fails while its data cannot be read.
    pub(crate) fn with_tenant<T>(
        &self,
        settings: &Settings,
        then: impl FnOnce(&Tenant, Manifest) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let (resource, inventory) = (&self.resource, &self.inventory);
        let is_steady = |it: &Transfer| matches!(it.stage, TransferStage::Filling | TransferStage::Clearing);
        // A full store can still be read, and a backup is a way out of it.
        let storage = condition::find(resource.conditions(), STORAGE_READY);
        let is_readable = resource.is_asleep()
            || resource.is_handed_over()
            || storage.is_some_and(|it| it.status == "True" || it.reason == Reason::NoSpace);
        let has_data = resource.record().is_some_and(|it| it.version.is_some() && it.transfer.iter().all(is_steady));
        let admission =
            Admission::as_running(resource, self.policy.as_ref(), inventory).filter(|_| is_readable && has_data);
        let mut tenant =
            admission.as_ref().and_then(|it| it.tenant(settings, self.ids)).ok_or_else(|| waiting_for(resource))?;
        if !tenant.record.storage.backend.is_managed_etcd() {
            let link = Link::stored(&tenant.home, &tenant.record.storage, inventory);
            tenant.link = Some(link.ok_or_else(|| waiting_for(resource))?);
        }
        then(&tenant, super::manifest(&tenant, &self.stored, &self.pools, inventory)?)
    }
}

impl Observed<'_> {
    pub fn secret_key(&self) -> Option<Key> {
        let Original { resource, policy, .. } = self.original.as_ref().filter(|_| !self.resource.spec.download)?;
        let target =
            self.resource.spec.target.clone().or(lifecycle::backup(resource, policy.as_ref()).and_then(|it| it.target));
        Some(self.resource.key_beside(kind::SECRET, &target?.secret?))
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan<BackupStatus> {
    let backup = observed.resource;
    Plan::make(backup, observed.pass, now, |plan| {
        plan.conditions.remove(UP_TO_DATE);
        let mut members = Members::new(Api::Management, super::set(backup), &observed.inventory);
        if backup.has_ended() {
            members.prune_all(&mut plan.actions)?;
            return Ok(if backup.is_deleted() { Next::Released } else { Next::DORMANT });
        }
        let pod = observed.inventory.get::<Pod>(&super::pod_key(backup));
        let progress = match pod
            .as_ref()
            .map_or_else(|| start(observed, &mut members, plan), |pod| Ok(backup_job::progress(pod, &[])))
        {
            Ok(progress) => progress,
            Err(Error::Plan(cause)) if matches!(cause.reason, Reason::BackupFailed | Reason::TargetUnfit) => {
                Progress::Failed(cause.message)
            }
            Err(error) => Progress::Pending(error.to_string()),
        };
        if let Some(job) = &pod {
            observed.snapshots.follow(job, &backup.spec.cluster, observed.settings, &mut plan.actions)?;
        }
        let has_started = pod.as_ref().is_some_and(|pod| pod.phase() != "Pending");
        plan.status.url = pod.as_ref().and_then(|pod| pod.annotation(super::URL_ANNOTATION)).map(Into::into);
        plan.status.pod = pod.and_then(|pod| pod.metadata.name);
        let verdict = match progress {
            Progress::Pending(why) if has_started || now <= backup.created_at() + TIME_TO_START => {
                let reason = if has_started { Reason::Copying } else { Reason::Waiting };
                plan.conditions.set(READY, Err(Cause::new(reason, why)));
                return Ok(Next::WATCHING);
            }
            Progress::Pending(why) | Progress::Failed(why) => Err(Cause::new(Reason::BackupFailed, why)),
            Progress::Done(result) => {
                report(&result, plan);
                // A Backup whose file the schedule has deleted must not stay ready.
                if let Some((url, oldest)) = plan.status.url.as_ref().zip(result.oldest_kept) {
                    let pruned = observed.others.iter().filter(|it| has_lost_its_file(it, url, &oldest));
                    plan.actions.run_all(pruned.map(|old| Api::Management.delete(old)))?;
                }
                Ok(())
            }
        };
        plan.status.url.take_if(|_| verdict.is_err());
        (plan.status.pod, plan.status.finished_at) = (None, Some(plan.this_second()));
        plan.conditions.set(READY, verdict);
        Ok(Next::POLLING)
    })
}

fn report(result: &JobResult, plan: &mut Plan<BackupStatus>) {
    let status = &mut plan.status;
    (status.objects, status.volumes) = (Some(result.objects), result.volumes.try_into().ok());
    status.volume_bytes = result.volume_bytes.try_into().ok().filter(|_| result.volumes > 0);
    status.pause_milliseconds = result.pause_milliseconds.try_into().ok().filter(|_| result.volumes > 0);
    status.left_out.clone_from(&result.notes);
    plan.events.extend(result.warning.iter().map(|warning| Event::warning("NotPruned", warning)));
    status.snapshots = result.snapshots.try_into().ok().filter(|count| *count > 0);
    status.snapshot_failure.clone_from(&result.snapshot_failure);
    plan.events.extend(result.snapshot_failure.iter().map(|why| Event::warning("SnapshotFailed", why)));
    status.hook_failure.clone_from(&result.hook_failure);
    plan.events.extend(result.hook_failure.iter().map(|why| Event::warning("HookFailed", why)));
}

fn start(observed: &Observed, members: &mut Members, plan: &mut Plan<BackupStatus>) -> Result<Progress> {
    let backup = observed.resource;
    let original = observed.original.as_ref().ok_or_else(|| crate::tenant::missing(backup, &backup.spec.cluster))?;
    let objects = original.with_tenant(observed.settings, |tenant, manifest| {
        super::check_rights(backup, tenant.spec)?;
        if let Some(target) = super::target(backup, tenant.spec)? {
            super::check_target(target, observed.secret.as_ref())?;
        }
        let volumes = backup_wants_them(backup, &original.resource)
            .then(|| original.volume_sources(&observed.snapshots, backup.created_at(), plan.now));
        super::objects(backup, tenant, &manifest, volumes.transpose()?)
    })?;
    members.apply(&mut plan.actions, objects)?;
    Ok(Progress::Pending(backup_job::STARTING.into()))
}
