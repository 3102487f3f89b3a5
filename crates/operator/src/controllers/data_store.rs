//! Observes a DataStore's server, and the tenants that use it.

use berth_api::{DataStore, Reason, TenantCluster};
use berth_kube::Result;
use berth_plan::data_store::planner::{self, HISTORY, Observed, Server};
use berth_plan::data_store::{self, Access};
use berth_plan::objects::{Filter, Key, Typed, kind};
use berth_plan::verdict::Cause;
use berth_store::accounts::Admin;
use jiff::Timestamp;
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct DataStores;

impl Controller for DataStores {
    type Resource = DataStore;
    const NAME: &'static str = "data-store";
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &DataStore, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let mut users = Vec::new();
        for tenant in context.read.all::<TenantCluster>(None, Filter::DataStore(resource.name().into())).await? {
            let key = (!data_store::has_account(&tenant, resource.name()))
                .then(|| Key::new(kind::NAMESPACE, "", tenant.namespace_name()));
            if planner::is_used_by(resource, &tenant, &context.read.find_any(key).await?.unwrap_or_default()) {
                users.push(format!("{}/{}", tenant.namespace_name(), tenant.name()));
            }
        }
        let key = data_store::secret_key(resource, context.settings);
        let secret = context.read.find(&key).await?;
        let server = match Access::read(resource, &key, secret.as_ref(), Timestamp::now()) {
            Ok(_) if resource.is_deleted() && users.is_empty() => {
                Err(Cause::new(Reason::Deleting, "it is being deleted"))
            }
            Ok(access) => ask(resource, &access).await.map_err(|error| cause(resource.name(), &error)),
            Err(cause) => Err(cause),
        };
        Ok(planner::plan(&Observed { resource, pass: context.pass, secret, users, server }, Timestamp::now()))
    }
}

async fn ask(resource: &DataStore, access: &Access) -> berth_store::Result<Server> {
    let mut admin = Admin::connect(&access.admin).await?;
    let version = admin.check().await?;
    // A full etcd refuses this, and must still be ready for the tenant that filled it to be erased.
    if let Err(error) = admin.compact(Timestamp::now().as_duration().unsigned_abs(), HISTORY).await {
        tracing::warn!("cannot compact {}: {error}", access.admin.servers[0]);
    }
    let status = admin.status().await?;
    let room =
        status.map(|it| if it.is_full() { 0 } else { (it.quota_or(resource.spec.quota_bytes) - it.size).max(1) });
    Ok(Server { version, room })
}

pub fn cause(store: &str, error: &berth_store::Error) -> Cause {
    use berth_store::Error::{DataGone, NoRoom, Refused, TooLong, Unfit, Unreachable};
    match error {
        Unreachable(_) | TooLong => {
            Cause::new(Reason::DataStoreUnreachable, format!("cannot reach DataStore {store}: {error}"))
        }
        Refused(why) => Cause::new(Reason::DataStoreRefused, format!("DataStore {store} refuses its admin: {why}")),
        Unfit(why) | NoRoom(why) => {
            Cause::new(Reason::DataStoreUnfit, format!("DataStore {store} cannot be used: {why}"))
        }
        DataGone => {
            let mend =
                "Berth starts no empty cluster in its place: restore the database, or a backup with `berth restore`";
            Cause::new(Reason::DataLost, format!("the tenant's data is gone from DataStore {store}. {mend}"))
        }
    }
}
