//! Waiting until something is true, and telling why it is not yet.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use berth_api::Reason;
use berth_api::condition::{self, Conditioned, READY, UP_TO_DATE};
use berth_plan::objects::Key;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::{Target, harmless};

/// Ends the goal of a wait for work that the operator does.
pub const GOES_ON: &str = ", which goes on without this command";
/// A wait adds a question to this reason, once that is odd.
pub(crate) const UNSEEN: &str = "the operator has not looked at it yet";
/// The reason of a wait while the status tells nothing more.
pub const REQUESTED: &str = "the operator has been asked";
const ODD_AFTER: Duration = Duration::from_secs(10);
const QUICKEST_POLL: Duration = Duration::from_millis(100);
const SLOWEST_POLL: Duration = Duration::from_secs(2);

/// Reasons that last until somebody changes something.
const FINAL: [Reason; 12] = [
    Reason::DataCorrupt,
    Reason::DataLost,
    Reason::DataMismatch,
    Reason::DataStoreMissing,
    Reason::DataStoreNotGranted,
    Reason::Forbidden,
    Reason::KeyDamaged,
    Reason::KeyMissing,
    Reason::NameInUse,
    Reason::NoFreeRange,
    Reason::RecordDamaged,
    Reason::RecordMissing,
];
/// The change may just have been made, to another object.
pub(crate) const TIME_TO_NOTICE: Duration = Duration::from_secs(3);

/// Ends a wait for a resource that has a fault which no waiting mends.
#[derive(Default)]
pub struct FinalFault(Mutex<Option<Instant>>);

impl FinalFault {
    pub fn check(&self, resource: &impl Conditioned) -> Result<()> {
        let fault = resource.current(READY).filter(|it| Reason::of(it).is_some_and(|it| FINAL.contains(&it)));
        let mut first_seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *first_seen = fault.map(|_| first_seen.unwrap_or_else(Instant::now));
        match fault.zip(*first_seen) {
            Some((fault, since)) if since.elapsed() > TIME_TO_NOTICE => bail!("{}", harmless(&fault.message)),
            _ => Ok(()),
        }
    }
}

/// The message of a condition that is not true.
pub(crate) fn why_not(resource: &impl Conditioned, kind: &str) -> String {
    resource.current(kind).map_or(UNSEEN, |it| &it.message).to_owned()
}

/// For a tenant that was asked to take data.
pub(crate) fn what_it_waits_for(tenant: &impl Conditioned) -> String {
    first_unmet(tenant, &[UP_TO_DATE, READY])
}

/// The message of the first of these conditions that is not true.
pub fn first_unmet(resource: &impl Conditioned, kinds: &[&str]) -> String {
    let mut conditions = kinds.iter().filter_map(|kind| condition::find(resource.conditions(), kind));
    conditions.find(|it| it.status != "True").map_or(REQUESTED, |it| &it.message).to_owned()
}

pub enum Check<T> {
    Done(T),
    /// With the reason.
    NotYet(String),
}

impl Target {
    /// `goal` completes "waiting for". A management cluster that is away for a while is one more reason to wait.
    pub async fn wait_for<T, F>(&self, goal: &str, check: impl Fn() -> F) -> Result<T>
    where
        // With `AsyncFn`, the compiler cannot tell that a wait is `Send`, which a server needs.
        F: Future<Output = Result<Check<T>>>,
    {
        let (began, mut progress) = (Instant::now(), self.reporter.begin_wait(goal));
        loop {
            let reason = match check().await {
                Ok(Check::Done(result)) => return Ok(result),
                Ok(Check::NotYet(reason)) if reason == UNSEEN && began.elapsed() >= ODD_AFTER.min(self.timeout) => {
                    format!("{UNSEEN}; is it running?")
                }
                Ok(Check::NotYet(reason)) => harmless(&reason),
                Err(error) if matches!(error.downcast_ref(), Some(berth_kube::Error::Unanswered { .. })) => {
                    error.to_string()
                }
                Err(error) => return Err(error),
            };
            if began.elapsed() >= self.timeout {
                bail!("gave up waiting for {goal} after {} s: {reason}", self.timeout.as_secs());
            }
            progress.show(reason);
            sleep((began.elapsed() / 50).clamp(QUICKEST_POLL, SLOWEST_POLL)).await;
        }
    }

    /// Waits until all `conditions` are true of the resource's present spec.
    pub async fn wait_until<K: Conditioned + DeserializeOwned>(&self, key: &Key, conditions: &[&str]) -> Result<K> {
        self.wait_for_conditions(&format!("{} {}", key.kind.name, key.name), key, conditions).await
    }

    /// As [`Self::wait_until`], under the name of another goal.
    pub(crate) async fn wait_for_conditions<K: Conditioned + DeserializeOwned>(
        &self,
        goal: &str,
        key: &Key,
        conditions: &[&str],
    ) -> Result<K> {
        let fault = FinalFault::default();
        let check = async || {
            let Some(resource) = self.cluster.get_as::<K>(key).await? else { bail!("{key} was deleted") };
            fault.check(&resource)?;
            Ok(match conditions.iter().find(|kind| !resource.is(kind)) {
                Some(kind) => Check::NotYet(why_not(&resource, kind)),
                None => Check::Done(resource),
            })
        };
        self.wait_for(goal, check).await
    }
}
