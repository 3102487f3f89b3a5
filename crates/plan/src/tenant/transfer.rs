//! Moves and restores. Both fill a place of its own while the tenant serves, and change to it with one write.
//!
//! ```text
//! Filling ──► Pausing ──► Sealing ──► the record names the new place ──► Clearing the old one
//!    └───────────┴───────────┴─ a failure, or another wish ──────────► Clearing the new one
//! ```
//!
//! All of the state is in the record. A round acts only on the record as it found it stored.

use berth_api::TenantCluster;
use berth_api::courier::Receipt;
use berth_api::names::digest;
use berth_api::tenant::TransferPurpose::{Move, Restore};
use berth_api::tenant::TransferStage::{Clearing, Filling, Pausing, Sealing};
use berth_api::tenant::{RESTORE_ANNOTATION, Record, Storage, StorageRecord, Transfer, TransferEnd};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::storage;
use crate::calendar::after;
use crate::verdict::{Cause, Verdict};

/// Each try may stop the tenant for a while. A change of the spec ends the wait.
const RETRY: SignedDuration = SignedDuration::from_mins(15);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);
/// After this the other place is left as it is, so that it holds up no further transfer.
const LONGEST_CLEARING: SignedDuration = SignedDuration::from_mins(15);
const LONGEST_PREPARATION: SignedDuration = SignedDuration::from_mins(10);
const LONGEST_UPLOAD: SignedDuration = SignedDuration::from_hours(6);

/// What a round has seen of the stage's work.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Pending(String),
    Done(Receipt),
    Failed(String),
}

fn move_id(resource: &TenantCluster) -> String {
    digest(&json!([resource.uid(), resource.metadata.generation]).to_string(), 12)
}

/// Begins what is asked for, and gives up what no longer is. `wanted` is the storage that the data is not in.
pub fn steer(record: &mut Record, resource: &TenantCluster, wanted: Option<&Storage>, now: Timestamp) {
    let asked = resource.annotations().get(RESTORE_ANNOTATION);
    record.awaits_data &= asked.is_some();
    let restore = asked.filter(|id| record.last_restore.as_ref().is_none_or(|end| end.id != **id));
    if let Some(Transfer { id, purpose, stage, other, .. }) = &record.transfer {
        let is_wanted = match purpose {
            Move => wanted.is_some_and(|wanted| !storage::is_elsewhere(wanted, other)),
            Restore => restore == Some(id) && (wanted.is_none() || !record.awaits_data),
        };
        if !is_wanted && *stage != Clearing {
            end(record, Err("it was called off".into()), now);
        }
        return;
    }

    let id = move_id(resource);
    let is_resting =
        record.last_move.as_ref().is_some_and(|it| it.id == id && it.failure.is_some() && now < after(it.at, RETRY));
    if let Some(wanted) = wanted.filter(|_| !is_resting) {
        let moves = record.storage.moves.wrapping_add(1);
        let other = StorageRecord { moves, ..storage::new_record(resource, wanted, &format!("{moves} {now}")) };
        record.transfer = Some(Transfer { id, purpose: Move, stage: Filling, since: now, other });
        // A tenant that has never run has nothing to carry.
        if record.version.is_none() {
            end(record, Ok(Receipt::default()), now);
        }
    } else if let Some(id) = restore.cloned() {
        let restores = record.storage.restores.wrapping_add(u16::from(!record.awaits_data));
        let other = StorageRecord { restores, ..record.storage.clone() };
        record.transfer = Some(Transfer { id, purpose: Restore, stage: Filling, since: now, other });
    }
}

/// For a stage that has no courier yet. A move whose new place never comes must not hold up all else.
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
        (Clearing, _) => record.transfer = None,
        (_, Progress::Failed(why)) => end(record, Err(why), now),
        (Pausing | Sealing, Progress::Pending(why)) if lasted > LONGEST_PAUSE => {
            end(record, Err(format!("the tenant was stopped for too long: {why}")), now);
        }
        (_, Progress::Pending(why)) if transfer.purpose == Restore && lasted > LONGEST_UPLOAD => {
            end(record, Err(why), now);
        }
        (_, Progress::Pending(_)) => {}
        (Filling, Progress::Done(_)) if !record.awaits_data => (transfer.stage, transfer.since) = (Pausing, now),
        // The pause is one stretch, with one deadline.
        (Pausing, Progress::Done(_)) => transfer.stage = Sealing,
        (Filling | Sealing, Progress::Done(receipt)) => end(record, Ok(receipt), now),
    }
}

fn end(record: &mut Record, outcome: Result<Receipt, String>, now: Timestamp) {
    let Some(mut transfer) = record.transfer.take() else { return };
    if outcome.is_ok() {
        std::mem::swap(&mut record.storage, &mut transfer.other);
        record.awaits_data &= transfer.purpose == Move;
    }
    let (warning, failure) = (outcome.as_ref().ok().and_then(|it| it.warning.clone()), outcome.err());
    let last = if transfer.purpose == Move { &mut record.last_move } else { &mut record.last_restore };
    *last = Some(TransferEnd { id: transfer.id.clone(), at: now, failure, warning });
    record.transfer =
        (transfer.other != record.storage).then_some(Transfer { stage: Clearing, since: now, ..transfer });
}

/// Whether no API server may run.
pub fn holds_the_api(record: &Record) -> bool {
    record.awaits_data || record.transfer.as_ref().is_some_and(|it| matches!(it.stage, Pausing | Sealing))
}

/// For `UpToDate`. `note` is what the stage waits for.
pub fn verdict(record: &Record, is_elsewhere: bool, note: &str) -> Verdict {
    let failure = |end: &Option<TransferEnd>| end.as_ref().and_then(|end| end.failure.clone());
    match &record.transfer {
        Some(Transfer { purpose, stage, .. }) => {
            let doing = match stage {
                Filling => "the data is being copied",
                Pausing | Sealing => "the control plane is stopped for the change to the new data",
                Clearing => "the data that is not in use is being erased",
            };
            Err(Cause::new(if *purpose == Move { "Moving" } else { "Restoring" }, format!("{doing}: {note}")))
        }
        None if record.awaits_data => {
            let why =
                failure(&record.last_restore).map(|why| format!(" The last try failed: {why}")).unwrap_or_default();
            Err(Cause::new("AwaitingData", format!("it starts once `berth restore` has brought its data.{why}")))
        }
        None => failure(&record.last_move).filter(|_| is_elsewhere).map_or(Ok(()), |why| {
            Err(Cause::new(
                "MoveFailed",
                format!("the tenant stays on its old storage, and Berth tries again later: {why}"),
            ))
        }),
    }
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
        Round(Progress, bool),
    }

    fn event() -> impl Strategy<Value = Event> {
        let (done, failed) = (Progress::Done(Receipt::default()), Progress::Failed(String::new()));
        let progress = prop_oneof![6 => Just(done), 2 => Just(Progress::Pending(String::new())), 1 => Just(failed)];
        prop_oneof![
            1 => (0..3_usize).prop_map(Event::Edit),
            1 => Just(Event::Restore),
            12 => (progress, prop::bool::weighted(0.8)).prop_map(|(progress, lives)| Event::Round(progress, lives)),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_place_in_use_changes_only_when_sealed_and_is_never_erased(events in prop::collection::vec(event(), 0..80)) {
            let (mut tenant, mut now) = (resource("team", "demo", &json!({})), Timestamp::UNIX_EPOCH);
            let chosen = record::choose(&tenant, &berth_api::settings::Settings::default(), &Management::default()).unwrap();
            let mut stored = Record { version: Some("v1.34.3".into()), ..chosen };
            let calm = std::iter::repeat_n(Event::Round(Progress::Done(Receipt::default()), true), 40);
            for event in events.into_iter().chain(calm) {
                now += SignedDuration::from_mins(1);
                let (progress, lives) = match event {
                    Event::Round(progress, lives) => (progress, lives),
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
                steer(&mut next, &tenant, storage::is_elsewhere(spec, &stored.storage).then_some(spec), now);
                let is_sealed = next == stored && matches!(progress, Progress::Done(_));
                if next == stored {
                    advance(&mut next, progress, now);
                }
                if next.storage != stored.storage {
                    let transfer = stored.transfer.as_ref().unwrap();
                    prop_assert!(is_sealed && holds_the_api(&stored) && (transfer.stage, &transfer.other) == (Sealing, &next.storage));
                }
                prop_assert!(next.transfer.iter().all(|it| it.other != next.storage));
                if lives {
                    stored = next;
                }
            }
            prop_assert!(stored.transfer.is_none() && !storage::is_elsewhere(&tenant.spec.storage, &stored.storage), "{stored:?}");
            prop_assert_eq!(stored.last_restore.as_ref().map(|it| &it.id), tenant.annotations().get(RESTORE_ANNOTATION));
        }
    }
}
