//! As much of a TenantCluster as the gateway reads, so that no change to the rest can stop it.

use std::borrow::Cow;

use berth_api::gateway::GatewayRoute;
use kube::Resource;
use kube::core::{NamespaceResourceScope, ObjectMeta};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Tenant {
    pub metadata: ObjectMeta,
    pub status: Option<Status>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub gateway: Option<GatewayRoute>,
}

impl Resource for Tenant {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "TenantCluster".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "berth.dev".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1alpha1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "tenantclusters".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
