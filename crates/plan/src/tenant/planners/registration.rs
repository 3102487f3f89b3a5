//! Keeps the objects by which other tools find a tenant.

use berth_api::condition::{self, CONTROL_PLANE_READY, Conditioned, REGISTERED};
use berth_api::settings::Settings;
use berth_api::{Reason, TenantCluster, TenantPolicy};
use berth_pki::KeyPair;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{Plan, is_managed};
use crate::objects::{HasFiles, Inventory, drift};
use crate::reconcile::{Api, Members, Next, Pass, Verb};
use crate::tenant::Home;
use crate::tenant::address::Address;
use crate::tenant::credentials::UserAccess;
use crate::verdict::Cause;
use crate::{Result, registration, unless_overtaken};

pub struct Observed<'a> {
    pub resource: &'a TenantCluster,
    pub settings: &'a Settings,
    pub pass: &'a Pass,
    pub policy: Option<TenantPolicy>,
    /// Of [`registration::argo_cd_set`].
    pub secrets: Inventory,
    /// Of [`registration::profile_set`], if the management cluster has that kind.
    pub profiles: Option<Inventory>,
    /// With the Secret of the admin's kubeconfig, if either is wanted and they exist.
    pub address: Option<(Address, Secret)>,
}

pub fn inputs(resource: &TenantCluster) -> Value {
    let version = resource.status.as_ref().map(|status| &status.version);
    json!([version, condition::find(resource.conditions(), CONTROL_PLANE_READY)])
}

impl Observed<'_> {
    fn admin(&self) -> Option<UserAccess> {
        let (address, secret) = self.address.as_ref()?;
        Some(UserAccess {
            home: Home::of(self.resource),
            user: "admin".into(),
            server: address.users.https_url(),
            server_name: address.server_name.clone(),
            bundle: secret.file("ca.crt")?,
            pair: KeyPair { public: secret.file("tls.crt")?, private: secret.file("tls.key")? },
        })
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let resource = observed.resource;
    Plan::for_concern(resource, observed.pass, now, |plan| {
        if !is_managed(resource) {
            return Ok(Next::DORMANT);
        }
        let outcome = keep_argo_cd_secret(observed, plan).and(keep_profile(observed, plan));
        let is_relevant = resource.spec.argo_cd || observed.profiles.is_some() || outcome.is_err();
        plan.conditions.set_if_relevant(REGISTERED, is_relevant.then(|| outcome.clone().map_err(|it| it.cause())));
        Ok(if matches!(outcome, Ok(()) | Err(crate::Error::Plan(_))) { Next::DORMANT } else { Next::WATCHING })
    })
}

fn keep_argo_cd_secret(observed: &Observed, plan: &mut Plan) -> Result<()> {
    let set = registration::argo_cd_set(&Home::of(observed.resource));
    let mut members = Members::new(Api::Management, set, &observed.secrets);
    let mut verdict = Ok(());
    if observed.resource.spec.argo_cd {
        if let Some(argo_cd) = observed.policy.as_ref().and_then(|policy| policy.spec.argo_cd.as_ref()) {
            let starting = || Cause::new(Reason::Starting, "it has no address yet");
            let (admin, (address, _)) = observed.admin().zip(observed.address.as_ref()).ok_or_else(starting)?;
            members.apply(
                &mut plan.actions,
                [registration::argo_cd_object(&admin, address, argo_cd, observed.settings)],
            )?;
        } else {
            let why = "spec.argoCD needs a TenantPolicy for this namespace that names an Argo CD";
            verdict = Err(Cause::new(Reason::Forbidden, why).into());
        }
    }
    members.prune_all(&mut plan.actions).and(verdict)
}

fn keep_profile(observed: &Observed, plan: &mut Plan) -> Result<()> {
    let Some(inventory) = &observed.profiles else { return Ok(()) };
    let (resource, profile) = (observed.resource, registration::profile(observed.resource));
    let status = registration::profile_status(resource, observed.admin().as_ref());
    let is_current = inventory.0.get(&profile.key).is_some_and(|found| drift::is_current(&status, &found["status"]));
    let report = Api::Management.action(profile.key.clone(), Verb::PatchStatus(json!({ "status": status })));
    let mut members = Members::new(Api::Management, registration::profile_set(resource), inventory);
    // The kind may have been removed again.
    unless_overtaken(
        members
            .apply(&mut plan.actions, [profile])
            .and_then(|()| plan.actions.run_all((!is_current).then_some(report))),
    )
}
