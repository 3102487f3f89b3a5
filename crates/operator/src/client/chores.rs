//! Requests that several controllers make in the management cluster.

use berth_plan::objects::{Key, Kind, kind, name};
use berth_plan::verdict::Cause;
use serde_json::Value;

use super::{Cluster, Query};
use crate::Result;

const MOST_WARNINGS: usize = 1000;

impl Cluster {
    /// The namespace's warning Events. They only improve a message, so failing to get them is no error.
    pub(crate) async fn warnings(&self, namespace: &str) -> Vec<Value> {
        let mut warnings = Vec::new();
        let keep = |event| warnings.extend((warnings.len() < MOST_WARNINGS).then_some(event));
        if let Err(error) = self.each(&kind::EVENT, Query::within(namespace).fields("type=Warning"), keep).await {
            tracing::debug!("{error}");
        }
        warnings
    }

    /// Tells a tenant's users why Berth does not serve `subject`, once for as long as the Event lasts.
    pub(crate) async fn warn(&self, kind: &Kind, subject: &Value, cause: &Cause) -> Result<()> {
        let event = berth_plan::render::event::warning(kind, subject, cause, jiff::Timestamp::now());
        if self.get(&event.key).await?.is_none() {
            // Its namespace may be on its way out, and an Event only adds to what the object itself shows.
            drop(self.create(&event).await.inspect_err(|error| tracing::debug!("{error}")));
        }
        Ok(())
    }

    /// Ends the pods of a deleted resource, which have nobody to hand over to, and returns those that were there.
    pub(crate) async fn hurry_pods(&self, namespace: &str, selector: &str) -> Result<Vec<Key>> {
        let mut left = Vec::new();
        for pod in self.list(&kind::POD, Query::within(namespace).labels(selector)).await? {
            let key = Key::new(kind::POD, namespace, name(&pod));
            if pod["metadata"]["deletionGracePeriodSeconds"].as_u64().is_none_or(|seconds| seconds > 1) {
                self.delete_within(&key, &pod, Some(1)).await?;
            }
            left.push(key);
        }
        Ok(left)
    }
}
