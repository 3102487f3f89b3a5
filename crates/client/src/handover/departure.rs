//! Asks a tenant to leave, a stage at a time.

use anyhow::{Result, bail};
use berth_api::Reason;
use berth_api::TenantCluster;
use berth_api::condition::{self, CONTROL_PLANE_READY, Conditioned, READY};
use berth_api::tenant::{DEPARTURE_ANNOTATION, DepartureRequest, DepartureStage};
use berth_plan::backup_job::departure_key;
use berth_plan::objects::{Typed, kind};
use berth_plan::tenant::Home;
use serde_json::{Value, json};

use super::Source;
use crate::file_stream::{self, Line};
use crate::wait::Check;
use crate::{Target, harmless};

const UNSEEN: &str = "the operator has not looked at it yet; is it running, and as new as this command?";

pub struct Departure<'a> {
    pub target: &'a Target,
    pub name: &'a str,
    pub request: DepartureRequest,
}

/// Returns once the tenant either serves on, or is handed over, as it may have been just before.
pub async fn withdraw(target: &Target, name: &str) -> Result<TenantCluster> {
    let check = async || {
        let tenant = target.tenant(name).await?;
        Ok(if tenant.is_handed_over() {
            if is_final(&tenant) { Check::Done(tenant) } else { Check::NotYet("it is being handed over".into()) }
        } else if tenant.annotation(DEPARTURE_ANNOTATION).is_some() {
            annotate(target, name, Value::Null).await?;
            Check::NotYet(UNSEEN.into())
        } else if tenant.record().is_some_and(|record| record.departure.is_some()) {
            Check::NotYet(UNSEEN.into())
        } else {
            Check::Done(tenant)
        })
    };
    target.wait_for(&format!("the end of the last try of {name}"), check).await
}

/// Whether the handover is in the record's ConfigMap too, and so outlasts a loss of the status.
fn is_final(tenant: &TenantCluster) -> bool {
    condition::find(tenant.conditions(), CONTROL_PLANE_READY).is_some_and(|it| it.reason == Reason::HandedOver)
}

async fn annotate(target: &Target, name: &str, value: Value) -> Result<()> {
    let patch = json!({ "metadata": { "annotations": { DEPARTURE_ANNOTATION: value } } });
    Ok(target.cluster.patch(&target.key(kind::TENANT_CLUSTER, name), &patch).await.map(drop)?)
}

impl Departure<'_> {
    /// Returns once the tenant is in that stage.
    pub async fn go_to(&self, stage: DepartureStage) -> Result<()> {
        let request = json!(DepartureRequest { stage, ..self.request.clone() }).to_string();
        let ask = async || annotate(self.target, self.name, json!(request)).await.map(Check::Done);
        self.target.wait_for(self.name, ask).await?;
        let check = async || {
            let tenant = self.read().await?;
            let ready = condition::find(tenant.conditions(), READY);
            Ok(match self.own(&tenant) {
                Some(own) if own.stage >= stage && (stage != DepartureStage::HandedOver || is_final(&tenant)) => {
                    Check::Done(())
                }
                Some(_) => Check::NotYet(ready.map(|it| it.message.clone()).unwrap_or_default()),
                None => Check::NotYet(UNSEEN.into()),
            })
        };
        self.target.wait_for(self.name, check).await
    }

    fn own<'t>(&self, tenant: &'t TenantCluster) -> Option<&'t berth_api::tenant::Departure> {
        tenant.record()?.departure.as_ref().filter(|departure| departure.id == self.request.id)
    }

    /// Fails once the try has.
    async fn read(&self) -> Result<TenantCluster> {
        let tenant = self.target.tenant(self.name).await?;
        if let Some(why) = self.own(&tenant).and_then(|own| own.failure.as_ref()) {
            bail!("{}", harmless(why));
        } else if berth_plan::tenant::departure::request(&tenant).is_none_or(|asked| asked.id != self.request.id) {
            bail!("another command has taken {} over", self.name);
        }
        Ok(tenant)
    }
}

impl Source for Departure<'_> {
    async fn line(&self) -> Result<Line> {
        let call = async || {
            let tenant = self.read().await?;
            let Some(own) = self.own(&tenant) else { return Ok(Check::NotYet(UNSEEN.into())) };
            file_stream::call(self.target, &departure_key(&Home::of(&tenant), own).name).await
        };
        self.target.wait_for(&format!("the storage of {}", self.name), call).await
    }

    async fn stop(&self) -> Result<()> {
        self.go_to(DepartureStage::Stopped).await
    }
}
