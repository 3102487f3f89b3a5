//! Moves and restores. Both fill a place of its own while the tenant serves, and change to it with one write.
//!
//! ```text
//! Filling ──► Pausing ──► Sealing ──► the record names the new place ──► Clearing the old one
//!    └───────────┴───────────┴─ a failure, or another wish ──────────► Clearing the new one
//! ```
//!
//! A tenant that arrives from a cluster which still serves pauses with that one, and waits in `Sealed` for the handover.
//!
//! A place that cannot be cleared in time becomes a leftover, which holds up nothing and is tried again.
//!
//! All of the state is in the record. A reconcile acts only on the record as it found it stored.

use berth_api::backup_job::{JobResult, revision_at};
use berth_api::condition::{self, Conditioned, STORAGE_READY};
use berth_api::names::digest;
use berth_api::tenant::RESTORE_VOLUMES_ANNOTATION;
use berth_api::tenant::TransferPurpose::{Move, Restore};
use berth_api::tenant::TransferStage::{Clearing, Filling, Pausing, Sealed, Sealing};
use berth_api::tenant::{
    ARRIVAL_MARK, Backend, DepartureStage, RESTORE_ANNOTATION, Record, Storage, StorageRecord, Transfer, TransferEnd,
};
use berth_api::volume::{SUFFIX_LENGTH, VolumeChoice};
use berth_api::{Reason, TenantCluster};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::storage::{self, Link};
use crate::backup_job;
use crate::calendar::after;
use crate::verdict::{Cause, Verdict};

/// Each try may stop the tenant for a while. A change of the spec ends the wait.
const RETRY: SignedDuration = SignedDuration::from_mins(15);
pub(super) const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);
const LONGEST_CLEARING: SignedDuration = SignedDuration::from_mins(5);
const CLEARING_RETRY: SignedDuration = SignedDuration::from_mins(5);
const LONGEST_PREPARATION: SignedDuration = SignedDuration::from_mins(10);
const LONGEST_UPLOAD: SignedDuration = SignedDuration::from_hours(6);

/// What a reconcile has seen of the stage's work.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Pending(String),
    Done(JobResult),
    Failed(String),
}

fn move_id(resource: &TenantCluster) -> String {
    digest(&json!([resource.uid(), resource.metadata.generation]).to_string(), 12)
}

/// Begins what is asked for, and gives up what no longer is. `wanted` is the storage that the data is not in, and
/// `link` leads to where it is.
pub fn steer(
    record: &mut Record,
    resource: &TenantCluster,
    wanted: Option<&Storage>,
    link: Option<&Link>,
    now: Timestamp,
) {
    if record.is_departing() {
        return;
    }
    let asked = resource.annotations().get(RESTORE_ANNOTATION);
    // An empty cluster never takes the place of one that has run.
    let mut ids = record.transfer.iter().map(|it| &it.id).chain(record.last_restore.iter().map(|it| &it.id));
    // Nor does a copy start beside the cluster that it was made of.
    let is_arriving = ids.any(|id| id.starts_with(ARRIVAL_MARK));
    record.awaits_data &= asked.is_some() || is_arriving || has_lost_its_data(resource);
    let restore = asked.filter(|id| record.last_restore.as_ref().is_none_or(|end| end.id != **id));
    // Only a new tenant can arrive.
    let restore =
        restore.filter(|id| !id.starts_with(ARRIVAL_MARK) || (record.awaits_data && !has_lost_its_data(resource)));
    let id = move_id(resource);
    let is_resting =
        record.last_move.as_ref().is_some_and(|it| it.id == id && it.failure.is_some() && now < after(it.at, RETRY));
    if restore.is_some() || (wanted.is_some() && !is_resting) {
        record.leftovers.extend(record.transfer.take_if(|it| it.failure.is_some()));
    }
    if let Some(Transfer { id, purpose, stage, other, .. }) = &record.transfer {
        let is_wanted = match purpose {
            Move => wanted.is_some_and(|wanted| !storage::is_elsewhere(wanted, other)),
            Restore => restore == Some(id) && (wanted.is_none() || !record.awaits_data),
        };
        if !is_wanted && !matches!(stage, Clearing | Sealed) {
            end(record, Err("it was called off".into()), now);
        }
        return;
    }

    if let Some(wanted) = wanted.filter(|_| !is_resting) {
        let moves = next_number(record);
        let other = StorageRecord {
            moves,
            prefix: storage::has_own_encryption(&resource.spec).then(|| storage::prefix(&record.storage, link)),
            first_revision: record.storage.first_revision.map(|_| revision_at(now)),
            ..storage::new_record(resource, wanted, &format!("{moves} {now}"))
        };
        // An etcd's claims have the same names each time.
        record.leftovers.retain(|it| it.other.backend != Backend::Claim || other.backend != Backend::Claim);
        record.transfer = Some(Transfer::begin(id, Move, other, now));
        // A tenant that has never run has nothing to carry.
        if record.version.is_none() {
            end(record, Ok(()), now);
        }
    } else if let Some(id) = restore.cloned() {
        if has_lost_its_data(resource) && !record.awaits_data {
            replace_store(record, resource, &id, now);
        }
        let restores = record.storage.restores.wrapping_add(u16::from(!record.awaits_data));
        let other = StorageRecord { restores, ..record.storage.clone() };
        record.leftovers.retain(|it| it.other != other);
        record.volume_suffix.get_or_insert_with(|| digest(&json!([id, now]).to_string(), SUFFIX_LENGTH));
        let volumes = resource.annotations().get(RESTORE_VOLUMES_ANNOTATION).and_then(|it| it.parse().ok());
        record.transfer =
            Some(Transfer { volumes: volumes.unwrap_or_default(), ..Transfer::begin(id, Restore, other, now) });
    } else if !resource.is_asleep() {
        let due = record.leftovers.iter().position(|it| now >= after(it.since, CLEARING_RETRY));
        record.transfer = due.map(|index| Transfer { since: now, ..record.leftovers.remove(index) });
    }
}

/// A leftover still needs the link that has its number.
fn next_number(record: &Record) -> u16 {
    record.leftovers.iter().map(|it| it.other.moves).fold(record.storage.moves, u16::max).wrapping_add(1)
}

/// Also while a restore of it has not succeeded yet.
pub fn has_lost_its_data(resource: &TenantCluster) -> bool {
    let has_run = resource.status.as_ref().is_some_and(|status| status.version.is_some());
    condition::find(resource.conditions(), STORAGE_READY).is_some_and(|it| it.reason == Reason::DataLost)
        || (has_run && resource.record().is_some_and(|record| record.awaits_data))
}

/// Gives a tenant whose data is lost an empty store of the same kind, in which it waits for the backup as a new one does.
fn replace_store(record: &mut Record, resource: &TenantCluster, id: &str, now: Timestamp) {
    let (moves, first) = (next_number(record), storage::first_record(resource));
    let new = StorageRecord {
        moves,
        prefix: first.prefix,
        first_revision: first.first_revision.map(|_| revision_at(now)),
        ..storage::new_record(resource, &storage::spec_of(&record.storage), &format!("{moves} {now}"))
    };
    let old = std::mem::replace(&mut record.storage, new);
    record.leftovers.retain(|it| it.purpose == Move);
    // Claims go with the old etcd, and Berth never erases a database that a tenant has brought.
    if matches!(old.backend, Backend::DataStore | Backend::HostPath) {
        let failure = Some("the restore comes first".into());
        record.leftovers.push(Transfer {
            stage: Clearing,
            failure,
            ..Transfer::begin(format!("{id}-lost"), Move, old, now)
        });
    }
    (record.version, record.awaits_data, record.discards_store) = (None, true, true);
}

/// Whether the place that is being cleared holds a copy that the tenant never used.
pub fn has_failed(record: &Record, transfer: &Transfer) -> bool {
    [&record.last_move, &record.last_restore]
        .into_iter()
        .flatten()
        .any(|end| end.id == transfer.id && end.failure.is_some())
}

/// For a stage that has no backup job yet. A move whose new place never comes must not hold up all else.
pub fn unless_overdue(record: &Record, progress: Progress, now: Timestamp) -> Progress {
    let is_overdue =
        |it: &Transfer| (it.purpose, it.stage) == (Move, Filling) && now > after(it.since, LONGEST_PREPARATION);
    match progress {
        Progress::Pending(why) if record.transfer.as_ref().is_some_and(is_overdue) => Progress::Failed(why),
        progress => progress,
    }
}

pub fn advance(record: &mut Record, progress: Progress, now: Timestamp) {
    let Some(transfer) = &mut record.transfer else { return };
    let lasted = now.duration_since(transfer.since);
    match (transfer.stage, progress) {
        (Clearing, Progress::Pending(_)) if lasted < LONGEST_CLEARING => {}
        (Clearing, Progress::Done(_)) => record.transfer = None,
        (Clearing, Progress::Pending(why) | Progress::Failed(why)) => {
            record.leftovers.extend(record.transfer.take().map(|it| Transfer { since: now, failure: Some(why), ..it }));
        }
        // The other cluster may have handed it over, and then this is the only copy that can run.
        (Sealed, Progress::Pending(_) | Progress::Failed(_)) => {}
        (_, Progress::Failed(why)) => end(record, Err(why), now),
        (Pausing | Sealing, Progress::Pending(why)) if lasted > LONGEST_PAUSE => {
            end(record, Err(format!("the tenant was stopped for too long: {why}")), now);
        }
        (_, Progress::Pending(why)) if transfer.purpose == Restore && lasted > LONGEST_UPLOAD => {
            end(record, Err(why), now);
        }
        (_, Progress::Pending(_)) => {}
        (Filling, Progress::Done(_)) if !record.awaits_data || transfer.stops_workers || transfer.is_arrival() => {
            (transfer.stage, transfer.since) = (Pausing, now);
        }
        // The pause is one stretch, with one deadline.
        (Pausing, Progress::Done(_)) => transfer.stage = Sealing,
        (Sealing, Progress::Done(_)) if transfer.is_arrival() => transfer.stage = Sealed,
        (Filling | Sealing | Sealed, Progress::Done(_)) => end(record, Ok(()), now),
    }
}

fn end(record: &mut Record, outcome: Result<(), String>, now: Timestamp) {
    let Some(mut transfer) = record.transfer.take() else { return };
    if outcome.is_ok() {
        std::mem::swap(&mut record.storage, &mut transfer.other);
        record.awaits_data &= transfer.purpose == Move;
        record.volume_suffix.take_if(|_| transfer.purpose == Restore);
        // What restores have left goes with the old storage.
        record.leftovers.retain(|it| transfer.purpose == Restore || it.purpose == Move);
    }
    let last = if transfer.purpose == Move { &mut record.last_move } else { &mut record.last_restore };
    transfer.was_given_up = outcome.is_err();
    let notes = Some(std::mem::take(&mut transfer.notes)).filter(|_| outcome.is_ok()).unwrap_or_default();
    *last = Some(TransferEnd { id: transfer.id.clone(), at: now, failure: outcome.err(), notes });
    // After a lost store there is no old place, but there are the volumes that were replaced.
    let has_replaced = !transfer.was_given_up && transfer.stops_workers && transfer.volumes == VolumeChoice::Replace;
    record.transfer = (transfer.other != record.storage || has_replaced).then_some(Transfer {
        stage: Clearing,
        since: now,
        ..transfer
    });
}

/// Whether no API server may run.
pub fn holds_the_api(record: &Record) -> bool {
    record.awaits_data
        || record.departure_stage() > DepartureStage::Copying
        || record.transfer.as_ref().is_some_and(|it| matches!(it.stage, Pausing | Sealing))
}

/// For `UpToDate`. `note` is what the stage waits for, if anything.
pub fn verdict(record: &Record, is_elsewhere: bool, note: &str) -> Verdict {
    let failure = |end: &Option<TransferEnd>| end.as_ref().and_then(|end| end.failure.clone());
    match record.active_transfer() {
        Some(Transfer { purpose, stage, .. }) => {
            let doing = match stage {
                Filling if note == backup_job::RUNNING => "copying the data",
                Filling => "preparing to copy the data",
                _ if record.transfer.iter().any(Transfer::is_arrival) => "taking over from another cluster",
                Pausing | Sealing | Sealed => "switching to the new data",
                Clearing => "erasing the unused copy of the data",
            };
            let is_routine = ["", backup_job::STARTING, backup_job::RUNNING].contains(&note);
            Err(Cause::new(
                if *purpose == Move { Reason::Moving } else { Reason::Restoring },
                if is_routine { format!("Berth is {doing}") } else { format!("Berth is {doing}; {note}") },
            ))
        }
        None if record.awaits_data => {
            let why =
                failure(&record.last_restore).map(|why| format!(". The last try failed: {why}")).unwrap_or_default();
            Err(Cause::new(Reason::AwaitingData, format!("the tenant is waiting for its data to be loaded{why}")))
        }
        None => failure(&record.last_move).filter(|_| is_elsewhere).map_or(Ok(()), |why| {
            let message = format!("the tenant stays on its old storage, and Berth tries again later: {why}");
            Err(Cause::new(Reason::MoveFailed, message))
        }),
    }
}

/// For `CleanedUp`, which is there only while it is false.
pub fn left_behind(record: &Record) -> Option<Cause> {
    let (other, why) =
        record.transfer.iter().chain(&record.leftovers).find_map(|it| Some((&it.other, it.failure.as_ref()?)))?;
    let place = format!("{:?} {}", other.backend, other.place.as_deref().unwrap_or_default());
    Some(Cause::new(
        Reason::DataLeftBehind,
        format!("unused data in {} is not erased yet, and Berth tries again later: {why}", place.trim()),
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::tenant::{Management, record};
    use crate::tests::fixture::resource;

    #[derive(Clone, Debug)]
    enum Event {
        Edit(usize),
        Restore,
        /// How the stage's work goes, and whether the operator lives to store the outcome.
        Reconcile(Progress, bool),
    }

    fn event() -> impl Strategy<Value = Event> {
        let (done, failed) = (Progress::Done(JobResult::default()), Progress::Failed(String::new()));
        let progress = prop_oneof![6 => Just(done), 2 => Just(Progress::Pending(String::new())), 1 => Just(failed)];
        prop_oneof![
            1 => (0..3_usize).prop_map(Event::Edit),
            1 => Just(Event::Restore),
            12 => (progress, prop::bool::weighted(0.8)).prop_map(|(progress, lives)| Event::Reconcile(progress, lives)),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_place_in_use_changes_only_when_sealed_and_is_never_erased(events in prop::collection::vec(event(), 0..80)) {
            let (mut tenant, mut now) = (resource("team", "demo", &json!({})), Timestamp::UNIX_EPOCH);
            let chosen = record::choose(&tenant, &berth_api::settings::Settings::default(), &Management::default()).unwrap();
            let mut stored = Record { version: Some("v1.34.3".into()), ..chosen };
            let calm = std::iter::repeat_n(Event::Reconcile(Progress::Done(JobResult::default()), true), 40);
            for event in events.into_iter().chain(calm) {
                now += SignedDuration::from_mins(1);
                let (progress, lives) = match event {
                    Event::Reconcile(progress, lives) => (progress, lives),
                    Event::Restore => {
                        tenant.annotations_mut().insert(RESTORE_ANNOTATION.into(), now.to_string());
                        continue;
                    }
                    Event::Edit(store) => {
                        tenant.spec.storage.data_store = [None, Some("a"), Some("b")][store].map(Into::into);
                        tenant.metadata.generation = Some(now.as_second());
                        continue;
                    }
                };
                let (mut next, spec) = (stored.clone(), &tenant.spec.storage);
                steer(&mut next, &tenant, storage::is_elsewhere(spec, &stored.storage).then_some(spec), None, now);
                let is_sealed = next == stored && matches!(progress, Progress::Done(_));
                if next == stored {
                    advance(&mut next, progress, now);
                }
                if next.storage != stored.storage {
                    let transfer = stored.transfer.as_ref().unwrap();
                    prop_assert!(is_sealed && holds_the_api(&stored) && (transfer.stage, &transfer.other) == (Sealing, &next.storage));
                }
                let unused = |record: &Record| record.transfer.iter().chain(&record.leftovers).map(|it| it.other.clone()).collect::<Vec<_>>();
                prop_assert!(!unused(&next).contains(&next.storage));
                for place in unused(&stored).iter().filter(|it| !unused(&next).contains(it) && **it != next.storage) {
                    let is_erased = is_sealed && stored.transfer.as_ref().is_some_and(|it| it.stage == Clearing && it.other == *place);
                    let is_within = |it: &StorageRecord| it.identity == place.identity || (it.backend, place.backend) == (Backend::Claim, Backend::Claim);
                    prop_assert!(is_erased || unused(&next).iter().any(is_within), "{place:?} is forgotten");
                }
                if lives {
                    stored = next;
                }
            }
            prop_assert!(stored.transfer.is_none() && stored.leftovers.is_empty() && !storage::is_elsewhere(&tenant.spec.storage, &stored.storage), "{stored:?}");
            prop_assert_eq!(stored.last_restore.as_ref().map(|it| &it.id), tenant.annotations().get(RESTORE_ANNOTATION));
        }
    }
}
