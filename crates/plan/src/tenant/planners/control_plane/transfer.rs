//! Plans the work of a move's or a restore's stage, and notes in the record what has come of it.

use berth_api::Reason;
use berth_api::backup_job::JobResult;
use berth_api::condition::{CLEANED_UP, Conditioned, ETCD_UP_TO_DATE, STORAGE_READY};
use berth_api::names::COMPONENT_LABEL;
use berth_api::tenant::{
    Backend, HANDED_OVER_ANNOTATION, RESTORE_SAME_STORE_ANNOTATION, Record, SOURCE_STOPPED_ANNOTATION, Transfer,
    TransferPurpose, TransferStage,
};
use berth_api::volume::VolumeChoice;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::super::{Admission, Plan};
use super::build::Built;
use super::erase::erase;
use super::{Observed, link};
use crate::backup_job::{self, BACKUP_JOB, Orders};
use crate::objects::{Key, Typed, is_terminating, kind};
use crate::pool::volume_servers::{Need, is_drill};
use crate::reconcile::{Api, Members};
use crate::tenant::etcd::member_config::{self, MemberConfig};
use crate::tenant::health::Workloads;
use crate::tenant::storage::Link;
use crate::tenant::transfer::{self as stages, Progress};
use crate::tenant::{Tenant, control_plane, etcd};
use crate::verdict::{self, Cause, Verdict};
use crate::{Error, Result, restore};

/// Returns whether the record has changed, which must be stored before anything is done for it.
pub fn steer(Observed { basics, .. }: &Observed, admission: &Admission, plan: &mut Plan) -> bool {
    let Some(record) = &mut plan.status.record else { return false };
    let (before, wanted) = (record.clone(), admission.next.as_ref().map(|next| &next.spec.storage));
    // It may have begun to serve while no operator looked, and then has data to carry.
    if wanted.is_some() && basics.inventory.workload(&control_plane::key(&basics.home())).is_some_and(|it| it.ready > 0)
    {
        record.version = record.version.take().or(admission.resource.version().map(|it| it.0));
    }
    let link = Link::stored(&basics.home(), &record.storage, &basics.inventory);
    stages::steer(record, &admission.resource, wanted, link.as_ref(), plan.now);
    if let Some(wanted) = wanted.filter(|it| *record != before && it.backend().is_managed_etcd()) {
        record.etcd_version = crate::tenant::record::first_etcd(&admission.resource, wanted, basics.settings);
    }
    if record.storage != before.storage {
        plan.status.storage = None;
    }
    *record != before
}

/// The tenant as it would be on the transfer's other place, where that is needed.
pub fn prepare<'a>(
    observed: &Observed,
    admission: &'a Admission,
    tenant: &Tenant<'a>,
    members: &mut Members,
    plan: &mut Plan,
) -> Option<Result<Tenant<'a>, Cause>> {
    let transfer = tenant.record.transfer.as_ref()?;
    if transfer.purpose == TransferPurpose::Restore {
        let mut other = tenant.clone();
        other.record.storage = transfer.other.clone();
        return Some(Ok(other));
    }
    let mut other = admission.after_move(tenant)?;
    let prepared = link::prepare(observed, &mut other, false, members, plan);
    Some(prepared.map_err(|error| error.cause()).flatten().map(|()| other))
}

/// Says what is left to do.
pub fn advance(
    observed: &Observed,
    admission: &Admission,
    built: &Built,
    workloads: &Workloads,
    plan: &mut Plan,
) -> Result<Verdict> {
    let tenant = &built.tenant;
    let current = tenant.record.transfer.as_ref().map(|transfer| backup_job::key(&tenant.home, transfer));
    let jobs = observed.basics.pods.iter().filter(|pod| pod.label(COMPONENT_LABEL) == Some(BACKUP_JOB));
    let shares = super::departure::job_key(tenant);
    let jobs = jobs.filter(|pod| Some(pod.key()) != shares);
    let (own, earlier): (Vec<_>, Vec<_>) = jobs.partition(|pod| Some(pod.key()) == current);
    plan.actions.run_all(earlier.iter().filter(|pod| !pod.is_deleted()).map(|pod| Api::Management.delete(*pod)))?;
    let is_alone = !earlier.iter().any(|pod| matches!(backup_job::progress(pod, &[]), Progress::Pending(_)));
    let progress = match &tenant.record.transfer {
        None => Progress::Pending(String::new()),
        Some(_) if !is_alone || observed.around.volume_servers.are_moving_volumes() => {
            Progress::Pending("the pod of an earlier copy is stopping".into())
        }
        // The deadlines count whatever fails.
        Some(transfer) => Stage { observed, built, workloads, transfer }
            .work(own.first().copied(), plan)
            .unwrap_or_else(|error| Progress::Pending(error.to_string())),
    };
    let progress = if own.is_empty() { stages::unless_overdue(&tenant.record, progress, plan.now) } else { progress };
    let note = if let Progress::Pending(note) = &progress { note.clone() } else { String::new() };
    let Some(record) = &mut plan.status.record else { return Ok(Ok(())) };
    if let (Some(transfer), Progress::Done(result)) = (&mut record.transfer, &progress)
        && transfer.stage == TransferStage::Filling
    {
        // The workers of a new tenant have run no pod yet.
        transfer.stops_workers =
            (result.volumes > 0 && plan.status.version.is_some()) || is_drill(observed.basics.resource);
        transfer.notes.clone_from(&result.notes);
    }
    stages::advance(record, progress, plan.now);
    if tenant.record.awaits_data && !record.awaits_data {
        record.version = Some(tenant.version.to_string());
    }
    if record.storage.moves != tenant.record.storage.moves {
        plan.status.storage = None;
    }
    plan.conditions.set_if_relevant(CLEANED_UP, stages::left_behind(record).map(Err));
    Ok(stages::verdict(record, admission.next.is_some(), &note))
}

struct Stage<'a> {
    observed: &'a Observed<'a>,
    built: &'a Built<'a>,
    workloads: &'a Workloads<'a>,
    transfer: &'a Transfer,
}

impl Stage<'_> {
    fn work(&self, pod: Option<&Pod>, plan: &mut Plan) -> Result<Progress> {
        let Self { observed: Observed { basics, .. }, built: Built { tenant, other, .. }, workloads, transfer } = *self;
        let awaited = match transfer.stage {
            TransferStage::Pausing if transfer.is_arrival() => {
                Some((SOURCE_STOPPED_ANNOTATION, "the original has not stopped yet"))
            }
            TransferStage::Sealed => Some((HANDED_OVER_ANNOTATION, "the original has not been handed over yet")),
            _ => None,
        };
        if let Some((annotation, why)) = awaited {
            let is_told = basics.resource.annotation(annotation) == Some(&transfer.id);
            return Ok(if is_told { Progress::Done(JobResult::default()) } else { Progress::Pending(why.into()) });
        } else if transfer.stage == TransferStage::Pausing {
            let has_stopped = workloads.control_plane_has_stopped();
            let has_stopped =
                has_stopped && (!transfer.stops_workers || self.observed.around.volume_servers.have_stopped());
            // The last copy must miss no write, whatever a cache says.
            return Ok(if has_stopped && plan.actions.require_fresh_reads() {
                Progress::Done(JobResult::default())
            } else {
                Progress::Pending("the tenant's pods are stopping".into())
            });
        }
        let is_clearing = transfer.stage == TransferStage::Clearing;
        if is_clearing && tenant.record.version.is_some() && !stages::has_failed(&tenant.record, transfer) {
            // The old data stays until the new has carried an API server.
            workloads.api_server_ready()?;
        }
        let Some(other) = other else { return self.clear(plan) };
        let other = other.as_ref().map_err(Clone::clone)?;
        if let Some(pod) = pod {
            return self.of_job(pod, plan);
        }
        let not_ready = || Ok(Progress::Pending("etcd is not ready".into()));
        if transfer.purpose == TransferPurpose::Move && other.link.is_none() {
            let Some(progress) = basics.resource.current(ETCD_UP_TO_DATE) else { return not_ready() };
            verdict::of(progress)?;
            if !basics.inventory.has(&member_config::key(&tenant.home))
                || !MemberConfig::read(other, &basics.inventory).founded
            {
                return not_ready();
            }
        }
        // Erasing is what a full etcd needs.
        if tenant.link.is_none() && !is_clearing && !plan.conditions.is_true(STORAGE_READY) {
            return not_ready();
        }
        let job = backup_job::for_transfer(tenant, other, transfer, &self.orders(other, plan.now)?);
        plan.actions.run_all(job.map(|job| Api::Management.create(backup_job::owned_by(basics.resource, job))))?;
        Ok(Progress::Pending(backup_job::STARTING.into()))
    }

    fn of_job(&self, pod: &Pod, plan: &mut Plan) -> Result<Progress> {
        let (events, stage) = (&self.observed.basics.events, self.transfer.stage);
        if !self.transfer.is_copying() {
            return Ok(backup_job::progress(pod, events));
        }
        let progress = backup_job::copy_progress(pod, events, stage);
        if stage == TransferStage::Sealing && matches!(progress, Progress::Pending(_)) {
            plan.actions.run_all(backup_job::tell_stopped(pod, plan.now))?;
        }
        Ok(progress)
    }

    /// `filled` is the tenant on the place that the transfer fills.
    fn orders(&self, filled: &Tenant, now: Timestamp) -> Result<Orders> {
        let (Observed { basics, around }, recorded) = (self.observed, &filled.record.storage);
        let quota = if recorded.backend == Backend::DataStore {
            link::find_store(self.observed, recorded.place.as_deref().unwrap_or_default())
                .and_then(|it| it.spec.quota_bytes)
        } else {
            let is_in_use = self.transfer.purpose == TransferPurpose::Restore && !filled.record.awaits_data;
            is_in_use.then(|| etcd::quota(filled, &basics.inventory))
        };
        let mut restores = around.restores.iter().filter(|it| *it.spec.cluster == *basics.resource.name());
        // Without a store, only the claims tell where the volumes are.
        let has_lost_its_store = stages::has_lost_its_data(basics.resource);
        let need = match self.transfer.stage {
            TransferStage::Filling => Some(Need::Writing),
            TransferStage::Clearing => Some(Need::Erasing),
            TransferStage::Pausing | TransferStage::Sealing | TransferStage::Sealed => None,
        };
        let need = need.filter(|_| self.transfer.volumes != VolumeChoice::Skip || has_lost_its_store);
        let workers = need.map(|need| around.volume_servers.addresses(need, self.transfer.since, now)).transpose()?;
        Ok(Orders {
            has_lost_its_store,
            workers: workers.unwrap_or_default(),
            quota,
            is_same_store: basics.resource.annotation(RESTORE_SAME_STORE_ANNOTATION) == Some("true"),
            source: restores.find_map(|restore| restore::source_for(restore, &self.transfer.id)),
        })
    }

    /// The place that a move has left, or has given up on.
    fn clear(&self, plan: &mut Plan) -> Result<Progress> {
        let (tenant, transfer) = (&self.built.tenant, self.transfer);
        if transfer.stage != TransferStage::Clearing {
            return Ok(Progress::Pending("it is being called off".into()));
        }
        let place = Record { storage: transfer.other.clone(), ..tenant.record.clone() };
        let (mut left, end) = match erase(self.observed, place, transfer.since, plan) {
            // The member config must go all the same, or a later etcd would take itself for this one.
            Err(Error::Plan(cause)) if cause.reason == Reason::DataLeftOnNode => {
                (Vec::new(), Progress::Failed(cause.message))
            }
            erasing => (erasing?, Progress::Done(JobResult::default())),
        };
        let of_etcd = |key: &Key| key.kind == kind::CLAIM || *key == member_config::key(&tenant.home);
        let is_left =
            |key: &Key| *key == Link::key(&tenant.home, &transfer.other) || (tenant.link.is_some() && of_etcd(key));
        let may_delete = left.is_empty();
        for (key, found) in self.observed.basics.inventory.0.iter().filter(|(key, _)| may_delete && is_left(key)) {
            if !is_terminating(found) {
                plan.run(Api::Management.delete_at(key, found))?;
            }
            left.push(key.clone());
        }
        Ok(left.first().map_or(end, |key| Progress::Pending(format!("{key} is still there"))))
    }
}
