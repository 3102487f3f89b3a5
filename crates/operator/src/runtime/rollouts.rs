//! Turns for the restarts that an upgrade of Berth imposes, so that it never restarts all tenants at once.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use berth_api::condition::{Conditioned, READY};
use berth_api::settings::Settings;
use berth_plan::objects::{Inventory, Key, Object};
use berth_plan::rollout;

use super::controller::Controlled;
use crate::{Error, Result};

/// A rollout that is stuck holds the others up for no longer than this.
const LONGEST_TURN: Duration = Duration::from_mins(10);

/// Only in memory: a new leader lets as many more begin.
pub struct Rollouts {
    settings: Settings,
    turns: Mutex<HashMap<Key, Instant>>,
}

impl Rollouts {
    pub fn new(settings: Settings) -> Self {
        Self { settings, turns: Mutex::default() }
    }

    /// Returns `objects` ready to apply, or [`Error::Queued`]. A resource that was just edited, or is not ready anyway,
    /// need not wait.
    pub fn admit(
        &self,
        resource: &impl Controlled,
        objects: Vec<Object>,
        inventory: &Inventory,
    ) -> Result<Vec<Object>> {
        let objects: Vec<_> = objects.into_iter().map(|object| rollout::marked(&self.settings, object)).collect();
        if Conditioned::is(resource, READY) && objects.iter().any(|object| rollout::is_imposed(object, inventory)) {
            let (mut turns, key) = (self.lock(), resource.key());
            turns.retain(|other, began| *other != key && began.elapsed() < LONGEST_TURN);
            if turns.len() >= usize::from(self.settings.rollouts_at_once) {
                return Err(Error::Queued);
            }
            turns.insert(key, Instant::now());
        }
        Ok(objects)
    }

    pub fn end(&self, resource: &Key) {
        self.lock().remove(resource);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Instant>> {
        self.turns.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
