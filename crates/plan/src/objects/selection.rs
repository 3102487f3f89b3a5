//! The ways in which controllers ask for objects. Caches have an index for each, and a change of a selected object
//! has whoever asked reconciled.

use berth_api::TenantCluster;
use berth_api::names::SET_LABEL;
use berth_api::tenant::Backend;
use berth_api::tenant_pool::{CLAIMED_LABEL, SPARE_LABEL};
use serde_json::Value;

use super::{Key, Kind, Typed, kind, name};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selection {
    pub kind: Kind,
    /// `None` for all.
    pub namespace: Option<String>,
    pub filter: Filter,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    All,
    Name(String),
    /// The members of the set with this id.
    Set(String),
    /// Resources whose spec names this tenant.
    Tenant(String),
    /// Its pools of shared workers.
    SharedPoolOf(String),
    /// Tenants that stand ready in the TenantPool with this short name.
    SpareOf(String),
    /// Tenants that it has handed out.
    ClaimedFrom(String),
    /// Tenants whose spec or record names this DataStore.
    DataStore(String),
    /// Tenants that hold gateway names of their own choosing.
    GatewayNames,
    /// Ingresses and HTTPRoutes for this host.
    Host(String),
    /// Events about the object with this uid.
    About(String),
    /// No object of the management cluster: those in the tenant of this name, or the one at `TENANT/NAME`.
    Inside(String),
}

impl Selection {
    pub fn all(kind: Kind) -> Self {
        Self { kind, namespace: None, filter: Filter::All }
    }

    pub fn matches(&self, found: &Value) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| found["metadata"]["namespace"] == *namespace)
            && Filter::passed_by(&self.kind, found).contains(&self.filter)
    }
}

impl From<&Key> for Selection {
    fn from(key: &Key) -> Self {
        Self { kind: key.kind.clone(), namespace: key.namespace.clone(), filter: Filter::Name(key.name.clone()) }
    }
}

impl Filter {
    pub fn passed_by(kind: &Kind, found: &Value) -> Vec<Self> {
        let text = |pointer| found.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
        let mut filters = vec![Self::All, Self::Name(name(found).to_owned())];
        filters.extend(found["metadata"]["labels"][SET_LABEL].as_str().map(|id| Self::Set(id.to_owned())));
        if *kind == kind::EVENT {
            filters.extend(text("/involvedObject/uid").map(Self::About));
        } else if [kind::INGRESS, kind::HTTP_ROUTE].contains(kind) {
            filters.extend(crate::ingress::hosts_of(found).into_iter().map(|host| Self::Host(host.into())));
        } else if *kind == kind::TENANT_CLUSTER {
            filters.extend(TenantCluster::from_json(found).iter().flat_map(of_tenant));
        } else if kind.group() == berth_api::GROUP {
            filters.extend(["/spec/cluster", "/spec/from/cluster"].into_iter().filter_map(text).map(Self::Tenant));
            filters
                .extend(text("/spec/cluster").filter(|_| found["spec"]["shared"].is_object()).map(Self::SharedPoolOf));
        }
        filters
    }

    /// A label selector that leaves out no object which passes.
    pub fn label_selector(&self) -> String {
        match self {
            Self::Set(id) => format!("{SET_LABEL}={id}"),
            Self::SpareOf(pool) => format!("{SPARE_LABEL}={pool}"),
            Self::ClaimedFrom(pool) => format!("{CLAIMED_LABEL}={pool}"),
            _ => String::new(),
        }
    }
}

fn of_tenant(tenant: &TenantCluster) -> Vec<Filter> {
    let recorded =
        tenant.record().into_iter().flat_map(|it| it.transfer.iter().map(|it| &it.other).chain([&it.storage]));
    let stores = recorded.filter(|it| it.backend == Backend::DataStore).filter_map(|it| it.place.as_deref());
    let stores = stores.chain(tenant.spec.storage.data_store.as_deref());
    let route = tenant.status.as_ref().and_then(|status| status.gateway.as_ref());
    let others = [
        tenant.label(SPARE_LABEL).map(|pool| Filter::SpareOf(pool.into())),
        tenant.label(CLAIMED_LABEL).map(|pool| Filter::ClaimedFrom(pool.into())),
        route.filter(|route| !route.custom_names.is_empty()).map(|_| Filter::GatewayNames),
    ];
    stores.map(|name| Filter::DataStore(name.into())).chain(others.into_iter().flatten()).collect()
}
