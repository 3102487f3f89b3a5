//! Workers that are to go while they hold volumes. A backup job moves those of one worker at a time, from the last.

use std::collections::BTreeMap;

use berth_api::backup_job::{JobSpec, VolumeMove, Worker};
use berth_api::names::digest;
use berth_api::pool::WorkerPoolStatus;
use berth_api::volume::SUFFIX_LENGTH;
use berth_api::{Reason, WorkerPool};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Observed, Plan, Virtual};
use crate::Result;
use crate::backup::planner::Original;
use crate::backup_job::{self, BACKUP_JOB, BackupJob};
use crate::objects::{Key, Object, PodExt, Typed, kind};
use crate::pool::volumes::Volumes;
use crate::pool::{Pool, volume_servers};
use crate::reconcile::{Api, Members};
use crate::tenant::transfer::Progress;
use crate::verdict::Cause;

const TIME_TO_START: SignedDuration = SignedDuration::from_mins(10);
/// After the drain's deadline, for the kubelet to stop the pods.
const TIME_TO_STOP: SignedDuration = SignedDuration::from_mins(5);
const SHORTEST_RETRY: SignedDuration = SignedDuration::from_secs(20);
const MOST_DOUBLINGS: u8 = 8;

/// The last worker that must stay.
pub struct Hold {
    pub ordinal: i32,
    pub cause: Cause,
    /// Its volumes are copied, and their pods must stop.
    pub needs_draining: bool,
}

/// Whether the planner needs to be told of the tenant's store and of its other workers.
pub fn may_move_volumes(pool: &Pool, found: &Virtual) -> bool {
    let existing = found.inventory.workload(&pool.workers_key()).map_or(0, |it| it.wanted);
    let volumes = found.inside.iter().flatten().map(|inside| &inside.volumes).next();
    volumes.and_then(|volumes| source(pool, volumes, existing)).is_some()
}

fn source(pool: &Pool, volumes: &Volumes, existing: i32) -> Option<i32> {
    volumes.last_holder(pool, pool.asked_replicas(), existing).or_else(|| volumes.half_moved(existing))
}

/// After it, no move begins in a pool that was `deleted`.
pub fn deadline(pool: &WorkerPool, deleted: Timestamp, status: &WorkerPoolStatus) -> Timestamp {
    status.volumes_moved_at.as_ref().map_or(deleted, |moved| moved.0.max(deleted)) + pool.spec.drain_timeout.duration()
}

/// Also for a while after a job has succeeded, since the next may follow.
pub fn is_under_way(found: &Virtual, now: Timestamp) -> bool {
    found
        .move_jobs
        .all()
        .iter()
        .any(|pod: &Pod| progress(pod, now).is_ok() && (!pod.has_ended() || now < retry_at(pod, 0)))
}

pub fn cancel(pool: &Pool, found: &Virtual, plan: &mut Plan) -> Result<()> {
    Members::new(Api::Management, pool.move_set(), &found.move_jobs).prune_all(&mut plan.actions)
}

/// The pool has `existing` workers.
pub fn hold(
    observed: &Observed,
    pool: &Pool,
    (found, volumes): (&Virtual, &Volumes),
    existing: i32,
    plan: &mut Plan,
) -> Result<Option<Hold>> {
    let is_done = |ordinal: i32| found.move_jobs.has(&job_key(pool, ordinal)) && !volumes.are_kept_on(pool, ordinal);
    if (0..existing).any(is_done) {
        plan.status.volumes_moved_at = Some(Time(plan.this_second()));
    }
    let servers = found.tenant_data.iter().map(|it| &it.volume_servers);
    let mut others: BTreeMap<_, _> = servers.flat_map(|it| it.destinations(pool.resource)).collect();
    let is_late = |deleted| plan.now > deadline(pool.resource, deleted, &plan.status) && !is_under_way(found, plan.now);
    // The volumes of a deleted pool then stay on their claims.
    let is_given_up = pool.resource.deleted_at().is_some_and(|deleted| others.is_empty() || is_late(deleted));
    let Some(ordinal) = source(pool, volumes, existing).filter(|_| !is_given_up) else {
        plan.status.failed_volume_moves = None;
        return cancel(pool, found, plan).map(|()| None);
    };
    others.remove(&pool.worker_name(ordinal));

    let (mut jobs, key) = (Members::new(Api::Management, pool.move_set(), &found.move_jobs), job_key(pool, ordinal));
    let (pod, now) = (found.move_jobs.get::<Pod>(&key), plan.now);
    let progress = match (&pod, &found.tenant_data) {
        (Some(pod), _) => {
            let progress = progress(pod, now);
            let failures = plan.status.failed_volume_moves.unwrap_or_default();
            let stays = if progress.is_ok() { !pod.has_ended() } else { now < retry_at(pod, failures) };
            if !stays && !pod.is_deleted() {
                plan.status.failed_volume_moves = progress.is_err().then(|| failures.saturating_add(1));
            }
            jobs.leave(stays.then_some(key));
            progress
        }
        // The first may not have stopped yet.
        _ if !found.move_jobs.0.is_empty() => Ok("the last job is ending".into()),
        (None, Some(tenant)) if !others.is_empty() => job(observed, pool, ordinal, (tenant, others), now)
            .and_then(|job| jobs.apply(&mut plan.actions, [job]).map_err(|error| error.to_string()))
            .map(|()| backup_job::STARTING.into()),
        _ => Err("no other worker can take them".into()),
    };
    jobs.prune_all(&mut plan.actions)?;

    let (worker, claims) = (pool.worker_name(ordinal), volumes.claims_on(ordinal));
    let cause = match progress {
        Ok(how) => Cause::new(Reason::Moving, format!("the volumes of {claims} are leaving {worker}: {how}")),
        Err(why) => {
            Cause::new(Reason::VolumesBound, format!("{worker} stays, since it holds the volumes of {claims}: {why}"))
        }
    };
    Ok(Some(Hold { ordinal, cause, needs_draining: pod.is_some_and(|pod| pod.is_ready() && !pod.is_deleted()) }))
}

fn job_key(pool: &Pool, ordinal: i32) -> Key {
    Key::new(kind::POD, &pool.namespace, pool.name.workload(&format!("move{ordinal}")))
}

/// How it goes, or why it has failed.
fn progress(pod: &Pod, now: Timestamp) -> Result<String, String> {
    match backup_job::progress(pod, &[]) {
        Progress::Pending(_) if pod.is_ready() => Ok("their pods are being stopped for the last pass".into()),
        Progress::Pending(why) if pod.phase() == "Pending" && now > pod.created_at() + TIME_TO_START => Err(why),
        Progress::Pending(how) => Ok(how),
        Progress::Done(_) => Ok("they have been copied".into()),
        Progress::Failed(why) => Err(why),
    }
}

/// A try may stop pods, so the rest grows with its length and with the `earlier` failures.
fn retry_at(pod: &Pod, earlier: u8) -> Timestamp {
    let end =
        pod.container_status(BACKUP_JOB).and_then(|it| it.state.as_ref()?.terminated.as_ref()?.finished_at.clone());
    let end = end.map_or(pod.created_at(), |time| time.0);
    end + end.duration_since(pod.created_at()).max(SHORTEST_RETRY * (1 << earlier.min(MOST_DOUBLINGS)))
}

fn job(
    observed: &Observed,
    pool: &Pool,
    ordinal: i32,
    (original, mut workers): (&Original, BTreeMap<String, Worker>),
    now: Timestamp,
) -> Result<Object, String> {
    if original.resource.record().is_some_and(volume_servers::is_store_changing) {
        return Err("they wait until the tenant's data is restored or moved".into());
    }
    if workers.values().all(|worker| worker.ip.is_err()) {
        return Err("no other worker is ready to take them".into());
    }
    let own = original.volume_servers.0.iter().find(|it| it.pool.name() == pool.resource.name());
    let own = own.map(|own| own.worker(ordinal, volume_servers::runs)).filter(|(_, worker)| worker.ip.is_ok());
    let (from, source) = own.ok_or("it does not run")?;
    workers.insert(from.clone(), source);
    let made = original.with_tenant(observed.settings, |tenant, _| {
        let mut job = BackupJob::default();
        let orders = VolumeMove {
            store: job.reach(tenant),
            workers: job.reach_workers(tenant, workers),
            suffix: digest(&format!("{from} {now}"), SUFFIX_LENGTH),
            seconds_to_stop: (pool.resource.spec.drain_timeout.duration() + TIME_TO_STOP).as_secs().unsigned_abs(),
            from,
        };
        job.says_ready = true;
        Ok(job.pod_for(tenant, &job_key(pool, ordinal).name, &JobSpec::MoveVolumes(orders)))
    });
    made.map_err(|cause| cause.message)
}
