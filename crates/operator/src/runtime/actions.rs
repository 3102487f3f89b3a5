//! Carries out a plan's actions.

use berth_api::Reason;
use berth_kube::{Error, Result};
use berth_plan::objects::{Key, Object};
use berth_plan::reconcile::{Account, Action, Actions, Api, EtcdRequest, Verb};
use berth_plan::verdict::Cause;
use berth_store::accounts::{self, Admin};
use berth_store::etcd::Client;
use futures::{StreamExt, stream};
use http::Method;
use serde_json::Value;

use super::context::Context;
use crate::controllers::data_store::cause;

const AT_ONCE: usize = 8;
const TIME_TO_DIAL: std::time::Duration = std::time::Duration::from_secs(5);

/// Stops after the first batch in which any fails, and returns those.
pub async fn run<'a>(
    actions: &'a Actions,
    context: &Context<'_>,
    controller: &'static str,
) -> Vec<(&'a Action, Error)> {
    let mut failures: Vec<(&Action, Error)> = Vec::new();
    for batch in actions.batches() {
        if batch.iter().any(|action| action.api == Api::Tenant) {
            context.release();
        }
        let work: Vec<_> = batch.iter().map(|action| run_one(action, context, controller)).collect();
        let mut outcomes = stream::iter(work).buffered(AT_ONCE);
        for action in batch {
            // Each further try would wait out its deadline too.
            let outcome = match failures.iter().find(|(_, error)| error.is_unanswered()) {
                Some((_, error)) => Some(Err(error.clone())),
                None => outcomes.next().await,
            };
            failures.extend(outcome.and_then(Result::err).map(|error| (action, error)));
        }
        if !failures.is_empty() {
            break;
        }
    }
    failures
}

async fn run_one(action: &Action, context: &Context<'_>, controller: &'static str) -> Result<()> {
    let (Action { api, key, verb }, operator) = (action, context.operator);
    let cluster = match api {
        Api::Management => &operator.management,
        Api::Tenant => {
            &context.tenant.get().ok_or_else(|| Cause::new(Reason::NoClient, "the tenant was not reached"))?.cluster
        }
    };
    if matches!(
        verb,
        Verb::Create(_) | Verb::Delete(_) | Verb::Etcd(..) | Verb::EraseAccount(_) | Verb::CreateRestored(_)
    ) {
        tracing::info!("{controller}: {action}");
    }
    let object = |body: &Value| Object { key: key.clone(), body: body.clone(), durable: false };
    match verb {
        Verb::Apply(member) => {
            Box::pin(cluster.apply_member(&member.set, &member.object, member.found.as_ref())).await.map(drop)
        }
        Verb::Overwrite(body) => cluster.apply(&object(body)).await.map(drop),
        Verb::Patch(patch) => cluster.patch(key, patch).await.map(drop),
        Verb::PatchStatus(patch) => cluster.patch_status(key, patch).await.map(drop),
        Verb::Delete(how) => cluster.delete_as(key, how).await,
        Verb::Evict => cluster.evict(key).await,
        Verb::Record(_) if cluster.get(key).await?.is_some() => Ok(()),
        Verb::Create(body) | Verb::Record(body) => cluster.create(&object(body)).await.map(drop),
        Verb::Approve(answered) => cluster.send_to(key, Method::PUT, "approval", answered).await.map(drop),
        Verb::RewriteSecrets => cluster.rewrite_secrets().await,
        Verb::Wake => {
            operator.wake(key);
            Ok(())
        }
        Verb::TakeRolloutPermit { was_ready } => {
            operator.rollouts.take(key, controller, *was_ready).then_some(()).ok_or(Error::Queued)
        }
        Verb::TakeStartPermit(urgency) => operator.take_start_permit(key, *urgency).then_some(()).ok_or(Error::Queued),
        Verb::Etcd(member, request) => {
            let failed = |why: String| Cause::new(Reason::EtcdStepFailed, why).into();
            let Some(client) = context.etcd.get().and_then(|clients| clients.get(member)) else {
                return Err(failed(format!("member {member} does not answer")));
            };
            Box::pin(ask_etcd(client, request)).await.map_err(|error| failed(error.to_string()))
        }
        Verb::Dial(address) => {
            let dialled = berth_net::socket::connect(&address.host(), address.port(), TIME_TO_DIAL).await;
            dialled.map(drop).map_err(|error| Cause::new(Reason::NoAnswer, error.to_string()).into())
        }
        Verb::GrantAccount(account) => {
            Box::pin(grant(account, key)).await.map_err(|error| cause(&key.name, &error).into())
        }
        Verb::EraseAccount(account) => {
            let erase = async { Admin::connect(&account.0).await?.erase(&account.1).await };
            Box::pin(erase).await.map_err(|error| cause(&key.name, &error).into())
        }
        Verb::Order(task) => {
            operator.heartbeats.order(&key.name, task.clone());
            Ok(())
        }
        Verb::CreateRestored(new) => Box::pin(berth_client::restore::create(cluster, new)).await.map(drop),
    }
}

async fn ask_etcd(member: &Client, request: &EtcdRequest) -> berth_store::Result<()> {
    match request {
        EtcdRequest::AddLearner(url) => member.add_learner(url.clone()).await,
        EtcdRequest::Promote(id) => member.promote(*id).await,
        EtcdRequest::Remove(id) => member.remove(*id).await,
        EtcdRequest::HandLeadTo(id) => member.hand_lead_to(*id).await,
        EtcdRequest::Defragment => member.defragment().await,
        EtcdRequest::ClearAlarm => member.clear_space_alarms().await,
        EtcdRequest::Compact(revision) => member.compact(*revision).await,
        EtcdRequest::Fill(entries) => member.fill_if_empty(entries).await,
    }
}

async fn grant(
    Account { admin, identity, password, existing, had_data }: &Account,
    store: &Key,
) -> berth_store::Result<()> {
    if let Some(own) = existing
        && accounts::works(own, identity).await
    {
        return Ok(());
    }
    tracing::info!("granting {identity} its account in {store}");
    Admin::connect(admin).await?.grant(identity, password, *had_data).await
}
