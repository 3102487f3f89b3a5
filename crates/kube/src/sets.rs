//! Keeps a set's objects for a command, which has no planner. It carries out what a planner's [`Members`] would.

use berth_plan::objects::{Inventory, Key, Object, Set};
use berth_plan::reconcile::{Actions, Api, Members, Pass, Verb};
use futures::future::try_join_all;

use crate::{Cluster, Result};

impl Cluster {
    /// Applies `objects`, and then deletes the other members, except those to `spare`. Returns the set as it was before.
    pub async fn sync_set(&self, set: Set, objects: Vec<Object>, spare: impl Fn(&Key) -> bool) -> Result<Inventory> {
        let (inventory, mut actions) = (self.inventory(&set).await?, Actions::new(&Pass::default()));
        let mut members = Members::new(Api::Management, set, &inventory);
        members.apply(&mut actions, objects)?;
        members.prune(&mut actions, spare)?;
        for batch in actions.batches() {
            try_join_all(batch.iter().map(async |action| match &action.verb {
                Verb::Apply(it) => self.apply_member(&it.set, &it.object, it.found.as_ref()).await.map(drop),
                _ => self.delete(&action.key, &inventory.0[&action.key]).await,
            }))
            .await?;
        }
        Ok(inventory)
    }
}
