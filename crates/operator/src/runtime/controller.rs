//! What a controller is, and when its reconciles run.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use berth_api::TenantCluster;
use berth_kube::Result;
use berth_plan::objects::{Key, Typed};
use berth_plan::reconcile::{Next, Plan, Reconciled};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::core::object::HasStatus;
use kube::runtime::controller::{Action, Config};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::context::Context;
use super::lanes::Lanes;
use super::reconcile::reconcile;
use super::triggers::Stub;
use crate::Operator;

/// For what has no pods. There may be thousands.
const DORMANT_RESYNC: Duration = Duration::from_mins(30);
const LONGEST_POLL: Duration = Duration::from_secs(20);
/// For each resource of a controller that is not settled, so that thousands of silent tenants cannot take all its time.
const POLL_SHARE: Duration = Duration::from_millis(100);
const DEBOUNCE: Duration = Duration::from_millis(10);
/// Between the starts of two reconciles of one resource.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// A reconcile that takes longer is waiting for somebody slow, and gives up its place in its lane.
const USUAL_RECONCILE: Duration = Duration::from_secs(3);

pub type PlanOf<C> = Plan<<<C as Controller>::Resource as HasStatus>::Status>;

pub trait Controller: 'static {
    type Resource: Reconciled;
    const NAME: &'static str;
    /// Each kind has one that holds the finalizer and reports `observedGeneration`.
    const IS_MAIN: bool = true;
    /// What its planner reads of the status of tenants.
    const INPUTS: fn(&TenantCluster) -> Value = |tenant| json!(tenant.status);
    /// Repairs what no watch covers, such as the objects in a tenant.
    const RESYNC: Duration = Duration::from_mins(1);

    /// Observes, and calls the planner. It writes nothing.
    fn plan(resource: &Self::Resource, context: &Context) -> impl Future<Output = Result<PlanOf<Self>>> + Send;
}

struct Shared {
    operator: Arc<Operator>,
    lanes: Lanes,
    /// For each resource that is not settled: its generation, and since when.
    waits: Mutex<HashMap<Key, (Option<i64>, Instant)>>,
}

/// It queues resources from now on, and reconciles them while the future is polled. That does not end.
pub fn start<C: Controller>(operator: &Arc<Operator>) -> BoxFuture<'static, ()> {
    let (stubs, queued) = operator.triggers.subscribe::<C>();
    let shared = Shared { operator: operator.clone(), lanes: Lanes::default(), waits: Mutex::default() };
    kube::runtime::Controller::for_stream(stream::pending(), stubs)
        .reconcile_on(queued)
        .with_config(Config::default().debounce(DEBOUNCE))
        .run(run::<C>, |_, never, _| match *never {}, Arc::new(shared))
        .for_each(|_| async {})
        .boxed()
}

async fn run<C: Controller>(stub: Arc<Stub>, shared: Arc<Shared>) -> Result<Action, Infallible> {
    let (operator, key) =
        (&*shared.operator, Key::new(C::Resource::KIND, &stub.namespace().unwrap_or_default(), stub.name_any()));
    let place = shared.lanes.enter(&stub, &operator.awaited).await;
    let (began, number, tags) = (Instant::now(), operator.triggers.begin(C::NAME, &key), Mutex::new(BTreeSet::new()));
    let follower = |tag| {
        tags.lock().unwrap_or_else(PoisonError::into_inner).insert(tag);
        operator.triggers.follow(number, tag);
    };
    let mut work = Box::pin(reconcile::<C>(operator, &key, &follower));
    let quick = timeout(USUAL_RECONCILE, &mut work).await;
    drop(place);
    let (next, error) = match quick {
        Ok(outcome) => outcome,
        Err(_) => work.await,
    };
    operator.metrics.count_reconcile(&key.kind, C::NAME, began.elapsed(), error.is_none());
    error.inspect(|error| tracing::warn!("{key}: {}: {error}", C::NAME));

    let exists = operator.cache.has(&key);
    if exists {
        operator.triggers.follow_only(number, &tags.lock().unwrap_or_else(PoisonError::into_inner));
    } else {
        operator.triggers.end(C::NAME, &key);
    }
    let action = shared.schedule(&key, stub.metadata.generation, if exists { next } else { Next::Released }, C::RESYNC);
    sleep_until(began + SHORTEST_INTERVAL).await;
    Ok(action)
}

impl Shared {
    fn schedule(&self, key: &Key, generation: Option<i64>, next: Next, resync: Duration) -> Action {
        let mut waits = self.waits.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting_since = waits.remove(key).filter(|(seen, _)| *seen == generation);
        match next {
            Next::Released => Action::await_change(),
            Next::Settled(until) | Next::Dormant(until) => {
                let resync = if matches!(next, Next::Dormant(_)) { DORMANT_RESYNC } else { resync };
                // Spread out, so that resources which were seen together are not looked at together for ever.
                let spread = resync / 5000 * u32::try_from(waits.hasher().hash_one(key) % 1000).unwrap_or_default();
                Action::requeue(
                    (resync + spread).min(until.duration_since(Timestamp::now()).try_into().unwrap_or_default()),
                )
            }
            Next::Waiting(shortest) => {
                let since = waiting_since.map_or_else(Instant::now, |(_, since)| since);
                waits.insert(key.clone(), (generation, since));
                Action::requeue(poll_interval(since.elapsed(), waits.len()).max(shortest))
            }
        }
    }
}

/// For one of `waiting` resources. One that has only begun to wait is still looked at often.
fn poll_interval(waited: Duration, waiting: usize) -> Duration {
    let share = POLL_SHARE.saturating_mul(waiting.try_into().unwrap_or(u32::MAX));
    (waited / 20).min(LONGEST_POLL).max(share.min(waited / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_that_wait_are_polled_more_slowly_unless_they_are_new() {
        let milliseconds = |seconds, waiting| poll_interval(Duration::from_secs(seconds), waiting).as_millis();
        assert_eq!([milliseconds(10, 1), milliseconds(3600, 1)], [500, 20_000]);
        assert_eq!([milliseconds(1, 2000), milliseconds(3600, 2000)], [500, 200_000]);
    }
}
