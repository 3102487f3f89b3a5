//! A tenant that leaves for another management cluster, or for a machine. Two copies never both take writes, since the
//! other starts only once this record says `HandedOver`, and no record leaves that stage.
//!
//! ```text
//! Copying ──► Stopping ──► Stopped ──► HandedOver
//!    └───────────┴───────────┴─ a failure, a deadline or another request ─► it serves as before
//! ```

use berth_api::address::HostPort;
use berth_api::tenant::DepartureStage::{CalledOff, Copying, HandedOver, Stopped, Stopping};
use berth_api::tenant::{DEPARTURE_ANNOTATION, Departure, DepartureRequest, PEER_GATEWAYS_ANNOTATION, Record};
use berth_api::{Reason, TenantCluster};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;

use super::transfer::LONGEST_PAUSE;
use crate::objects::Typed;
use crate::verdict::{Cause, Verdict};

/// In place of the UID of a tenant that takes over.
pub const EXPORT: &str = "export";
const LONGEST_REQUEST: usize = 1024;

/// What a reconcile has seen.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub has_stopped: bool,
    /// Why the data cannot be shared, or the names not be forwarded.
    pub failure: Option<String>,
}

pub fn request(resource: &TenantCluster) -> Option<DepartureRequest> {
    serde_json::from_str(resource.annotation(DEPARTURE_ANNOTATION).filter(|it| it.len() <= LONGEST_REQUEST)?).ok()
}

/// The gateway dials it with its own rights, so only the platform's admin can allow that.
pub fn is_granted(gateway: &HostPort, namespace: &Namespace) -> bool {
    let grants = namespace.annotation(PEER_GATEWAYS_ANNOTATION).unwrap_or_default().split(',');
    grants.filter_map(|grant| grant.trim().parse::<HostPort>().ok()).any(|grant| grant == *gateway)
}

/// Takes one step towards what is asked for.
pub fn steer(record: &mut Record, request: Option<&DepartureRequest>, seen: Seen, now: Timestamp) {
    let stage = record.departure_stage();
    let Some(request) = request.filter(|_| stage != HandedOver) else {
        record.departure.take_if(|_| stage != HandedOver);
        return;
    };
    let Some(departure) = record.departure.as_mut().filter(|it| it.id == request.id) else {
        let DepartureRequest { id, receiver, gateway, .. } = request.clone();
        // It may have served since such a try copied its data.
        let is_displaced = (request.stage != Copying).then_some("another request has come in between");
        let failure = is_displaced.or(obstacle(record)).map(Into::into).or(seen.failure);
        let stage = if failure.is_some() { CalledOff } else { Copying };
        record.departure = Some(Departure { id, stage, since: now, receiver, gateway, failure });
        return;
    };
    let is_overdue = stage > Copying && now.duration_since(departure.since) > LONGEST_PAUSE;
    match (stage, seen.failure.or(is_overdue.then(|| "the tenant was stopped for too long".into()))) {
        (CalledOff, _) => {}
        (_, failure @ Some(_)) => (departure.stage, departure.since, departure.failure) = (CalledOff, now, failure),
        (Copying, _) if request.stage > Copying => (departure.stage, departure.since) = (Stopping, now),
        // The pause is one stretch, with one deadline.
        (Stopping, _) if seen.has_stopped => departure.stage = Stopped,
        (Stopped, _) if request.stage == HandedOver => (departure.stage, departure.since) = (HandedOver, now),
        _ => {}
    }
}

fn obstacle(record: &Record) -> Option<&'static str> {
    if record.version.is_none() || record.awaits_data {
        Some("it has no data yet")
    } else {
        record.active_transfer().map(|_| "its data is being moved or restored")
    }
}

pub fn verdict(record: &Record) -> Verdict {
    let Some(departure) = &record.departure else { return Ok(()) };
    match departure.stage {
        CalledOff => Ok(()),
        Copying => Err(Cause::new(Reason::Moving, "its data is being copied out of this cluster")),
        Stopping | Stopped => Err(Cause::new(Reason::Moving, "the control plane is stopped for the handover")),
        HandedOver if departure.receiver == EXPORT => {
            Err(Cause::new(Reason::HandedOver, "it was exported, and never starts here again"))
        }
        HandedOver => Err(Cause::new(Reason::HandedOver, "it has moved to another management cluster")),
    }
}

#[cfg(test)]
mod tests {
    use berth_api::settings::Settings;
    use jiff::SignedDuration;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::tenant::transfer::holds_the_api;
    use crate::tenant::{Management, record};
    use crate::tests::fixture::resource;

    fn asked() -> impl Strategy<Value = Option<DepartureRequest>> {
        let request =
            |(id, stage): (&str, _)| DepartureRequest { id: id.into(), stage, receiver: id.into(), gateway: None };
        let ids = prop_oneof![9 => Just("a"), 1 => Just("b")];
        prop::option::weighted(
            0.95,
            (ids, prop::sample::select(&[Copying, Copying, Stopped, HandedOver])).prop_map(request),
        )
    }

    fn seen() -> impl Strategy<Value = Seen> {
        (any::<bool>(), prop::option::weighted(0.03, Just(String::new())))
            .prop_map(|(has_stopped, failure)| Seen { has_stopped, failure })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_handover_ends_one_unbroken_stop_and_is_never_undone(
            steps in prop::collection::vec((asked(), seen(), 0..100_i64), 0..60),
        ) {
            let chosen = record::choose(&resource("team", "demo", &json!({})), &Settings::default(), &Management::default());
            let (mut record, mut now) = (Record { version: Some("v1.34.3".into()), ..chosen.unwrap() }, Timestamp::UNIX_EPOCH);
            // The try for which the API was seen to have stopped, if it has not been let run since.
            let (mut stopped_for, mut served_at) = (None, now);
            for (request, seen, seconds) in steps {
                now += SignedDuration::from_secs(seconds);
                let before = record.clone();
                steer(&mut record, request.as_ref(), seen.clone(), now);
                let id = |record: &Record| record.departure.clone().map(|it| it.id);
                prop_assert!(id(&record) == id(&before) || !record.is_departing() || request.iter().all(|it| it.stage == Copying));
                if before.departure_stage() == HandedOver {
                    prop_assert_eq!(&record, &before);
                } else if record.departure_stage() == HandedOver {
                    prop_assert_eq!(request.map(|it| (it.id, it.stage)), stopped_for.clone().map(|id| (id, HandedOver)));
                } else if holds_the_api(&record) && holds_the_api(&before) {
                    prop_assert!(now.duration_since(served_at) <= LONGEST_PAUSE);
                    stopped_for = stopped_for.or(before.departure.filter(|_| seen.has_stopped).map(|it| it.id));
                } else {
                    (stopped_for, served_at) = (None, now);
                }
            }
        }
    }
}
