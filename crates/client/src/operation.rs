//! Follows and steers an Operation.

use anyhow::{Context, Result, bail, ensure};
use berth_api::Operation;
use berth_api::condition::{self, Conditioned, READY};
use berth_api::operation::{Phase, Request};
use berth_plan::objects::Key;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::wait::{Check, GOES_ON};
use crate::{Target, harmless};

pub struct Handle {
    pub target: Target,
    pub key: Key,
}

pub fn phase(operation: &Operation) -> Phase {
    operation.status.as_ref().and_then(|status| status.phase).unwrap_or(Phase::Pending)
}

pub fn message(operation: &Operation) -> String {
    let unseen = crate::wait::UNSEEN;
    condition::find(operation.conditions(), READY).map_or(unseen, |ready| &ready.message).to_owned()
}

pub fn purpose(operation: &Operation) -> String {
    let spec = &operation.spec;
    match (&spec.upgrade, &spec.reboot, &spec.custom) {
        (Some(upgrade), ..) => format!("upgrade to {}", &*upgrade.version),
        (_, Some(_), _) => "reboot".into(),
        (.., Some(_)) => "custom".into(),
        _ => "renewCertificates".into(),
    }
}

impl Handle {
    pub async fn read(&self) -> Result<Operation> {
        self.target.cluster.get_as(&self.key).await?.with_context(|| format!("{} was deleted", self.key))
    }

    async fn wait(&self, test: impl Fn(&Operation) -> bool) -> Result<Operation> {
        let check = async || {
            let operation = self.read().await?;
            let is_done = operation.current(READY).is_some() && test(&operation);
            Ok(if is_done { Check::Done(operation) } else { Check::NotYet(message(&operation)) })
        };
        self.target.wait_for(&format!("Operation {}{GOES_ON}", self.key.name), check).await
    }

    /// Waits until it ends or needs its user, and fails unless all has gone well so far.
    pub async fn follow(&self) -> Result<Operation> {
        let operation = self.wait(|it| !matches!(phase(it), Phase::Pending | Phase::Running | Phase::Waiting)).await?;
        let (name, why) = (&self.key.name, harmless(&message(&operation)));
        match phase(&operation) {
            Phase::Failed => bail!(
                "{why}\nGo on with `berth operation retry {name} -n {}` or `skip`, or `cancel` it.",
                self.key.namespace.as_deref().unwrap_or_default()
            ),
            Phase::Refused | Phase::Cancelled => bail!("Operation {name} is {:?}: {why}", phase(&operation)),
            _ => Ok(operation),
        }
    }

    /// Waits for the steps that run.
    pub async fn pause(&self) -> Result<()> {
        self.set(json!({ "paused": true }), |it| it != Phase::Running).await
    }

    /// Ends a pause, or lets a Controlled Operation take its next step.
    pub async fn resume(&self) -> Result<()> {
        if self.read().await?.spec.paused {
            return self.set(json!({ "paused": false }), |_| true).await;
        }
        self.ask(Request::Resume, Phase::Held).await
    }

    pub async fn cancel(&self) -> Result<()> {
        self.set(json!({ "cancelled": true }), Phase::is_final).await
    }

    fn report(&self, operation: &Operation) {
        self.target.reporter.note(&format!("Operation {} is {:?}.", self.key.name, phase(operation)));
    }

    async fn set(&self, spec: Value, has_effect: impl Fn(Phase) -> bool) -> Result<()> {
        let before = phase(&self.read().await?);
        ensure!(!before.is_final(), "Operation {} has ended: it is {before:?}", self.key.name);
        self.target.cluster.patch(&self.key, &json!({ "spec": spec })).await?;
        self.report(&self.wait(|it| has_effect(phase(it))).await?);
        Ok(())
    }

    pub async fn ask(&self, request: Request, needed: Phase) -> Result<()> {
        let found = phase(&self.read().await?);
        ensure!(found == needed, "Operation {} is {found:?}, and this is for one that is {needed:?}", self.key.name);
        let (name, value) = (request.annotation(), Timestamp::now().to_string());
        self.target.cluster.patch(&self.key, &json!({ "metadata": { "annotations": { name: value } } })).await?;
        let after = self.wait(|it| it.status.iter().any(|status| status.heard.get(name) == Some(&value))).await?;
        self.report(&after);
        Ok(())
    }
}
