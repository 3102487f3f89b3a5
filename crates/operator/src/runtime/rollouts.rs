//! Turns for the restarts that an upgrade of Berth imposes, so that it never restarts all tenants at once.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use berth_api::condition::{Conditioned, READY};
use berth_api::settings::Settings;
use berth_plan::objects::{Key, Object};
use berth_plan::rollout;

use super::controller::Controlled;
use crate::client::Keeper;
use crate::{Error, Result};

/// A rollout that is stuck holds the others up for no longer than this.
const LONGEST_TURN: Duration = Duration::from_mins(10);
/// For the addons in a tenant, whose rollouts its conditions do not follow.
const SHORTEST_TURN: Duration = Duration::from_secs(20);

/// Only in memory: a new leader lets as many more begin.
pub struct Rollouts {
    settings: Settings,
    turns: Mutex<HashMap<Key, Turn>>,
}

struct Turn {
    began: Instant,
    is_done: bool,
}

impl Turn {
    fn holds_others_up(&self) -> bool {
        self.began.elapsed() < if self.is_done { SHORTEST_TURN } else { LONGEST_TURN }
    }
}

impl Rollouts {
    pub fn new(settings: Settings) -> Self {
        Self { settings, turns: Mutex::default() }
    }

    /// Applies `objects`, but for the workloads that must wait, and then fails with [`Error::Queued`] if any does.
    /// A resource that was just edited, or is not ready anyway, need not wait.
    pub async fn apply(&self, resource: &impl Controlled, keeper: &mut Keeper, objects: Vec<Object>) -> Result<()> {
        let objects = objects.into_iter().map(|object| rollout::marked(&self.settings, object));
        let (imposed, free): (Vec<_>, Vec<_>) = objects.partition(|it| rollout::is_imposed(it, &keeper.inventory));
        if imposed.is_empty() || !Conditioned::is(resource, READY) || self.take_turn(resource.key()) {
            return keeper.apply(free.into_iter().chain(imposed)).await;
        }
        keeper.leave(imposed.into_iter().map(|object| object.key));
        keeper.apply(free).await.and(Err(Error::Queued))
    }

    /// One whose turn has run out goes on trying, beside the next.
    fn take_turn(&self, resource: Key) -> bool {
        let mut turns = self.lock();
        turns.retain(|_, turn| !turn.is_done || turn.holds_others_up());
        let busy = turns.values().filter(|turn| turn.holds_others_up()).count();
        let may_begin = turns.contains_key(&resource) || busy < usize::from(self.settings.rollouts_at_once);
        if may_begin {
            turns.entry(resource).or_insert(Turn { began: Instant::now(), is_done: false }).is_done = false;
        }
        may_begin
    }

    pub fn end(&self, resource: &Key) {
        self.lock().get_mut(resource).into_iter().for_each(|turn| turn.is_done = true);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Turn>> {
        self.turns.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use berth_plan::objects::kind;

    use super::*;

    #[test]
    fn a_turn_passes_on_when_it_is_done_or_has_run_out() {
        let (rollouts, key) = (Rollouts::new(Settings::default()), |name| Key::new(kind::TENANT_CLUSTER, "n", name));
        let wait = |time| rollouts.lock().values_mut().for_each(|turn| turn.began -= time);
        let turns = || ["a", "b", "c"].map(|name| rollouts.take_turn(key(name)));
        assert_eq!(turns(), [true, false, false]);
        wait(SHORTEST_TURN);
        assert_eq!(turns(), [true, false, false]);
        wait(LONGEST_TURN);
        assert_eq!(turns(), [true, true, false]);
        rollouts.end(&key("b"));
        assert!(!rollouts.take_turn(key("c")));
        wait(SHORTEST_TURN);
        assert!(rollouts.take_turn(key("c")));
    }
}
