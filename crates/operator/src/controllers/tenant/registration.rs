//! Observes a tenant's Secret for Argo CD, and its ClusterProfile.

use berth_api::TenantCluster;
use berth_kube::Result;
use berth_plan::objects::kind;
use berth_plan::registration;
use berth_plan::tenant::Home;
use berth_plan::tenant::address::{self, Address};
use berth_plan::tenant::credentials::kubeconfig_key;
use berth_plan::tenant::planners::registration::{self as planner, Observed};
use jiff::Timestamp;
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Registration;

impl Controller for Registration {
    type Resource = TenantCluster;
    const NAME: &'static str = "registration";
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (Context { read, settings, pass, .. }, home) = (context, Home::of(resource));
        let secrets = read.inventory(&registration::argo_cd_set(&home)).await?;
        let mut observed = Observed { resource, settings, pass, policy: None, secrets, profiles: None, address: None };
        if context.has_kind(&kind::CLUSTER_PROFILE) {
            observed.profiles = Some(read.inventory(&registration::profile_set(resource)).await?);
        }
        if resource.spec.argo_cd {
            observed.policy = context.policy(&home.namespace).await?.1;
        }
        if resource.spec.argo_cd || observed.profiles.is_some() {
            let found = read.find(&address::key(&home)).await?.as_ref().and_then(Address::read);
            observed.address = found.zip(read.find(&kubeconfig_key(&home)).await?);
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}
