//! The controllers of a TenantCluster. `berth_plan::tenant::planners` says what each is for.

mod addons;
mod certificates;
mod charts;
mod control_plane;
mod etcd;
mod health;
mod ingress;
mod load_balancers;
mod machines;
mod registration;
mod schedule;
mod sleep;

use berth_api::TenantCluster;
use berth_kube::Result;
use berth_plan::objects::{Filter, Kind, PodExt, Typed, kind, text};
use berth_plan::render::ids::PodIds;
use berth_plan::tenant::Home;
use berth_plan::tenant::planners::Basics;

pub use self::addons::Addons;
pub use self::certificates::Certificates;
pub use self::charts::Charts;
pub use self::control_plane::ControlPlane;
pub use self::etcd::Etcd;
pub use self::health::Health;
pub use self::ingress::Ingress;
pub use self::load_balancers::LoadBalancers;
pub use self::machines::Machines;
pub use self::registration::Registration;
pub use self::schedule::Schedule;
pub use self::sleep::Sleep;
use crate::runtime::context::Context;

/// With these kinds of the tenant's set, and no warnings.
async fn basics<'a>(resource: &'a TenantCluster, kinds: &[Kind], context: &'a Context<'_>) -> Result<Basics<'a>> {
    let (home, read) = (Home::of(resource), context.read);
    let ((namespace, policy), inventory, pods) = tokio::try_join!(
        context.policy(&home.namespace),
        read.inventory_of(&home.set, kinds),
        read.all(Some(&home.namespace), Filter::Set(home.set.id().into())),
    )?;
    let ids = PodIds::of(&namespace);
    Ok(Basics {
        resource,
        settings: context.settings,
        pass: context.pass,
        policy,
        ids,
        inventory,
        pods,
        events: Vec::new(),
    })
}

async fn with_warnings<'a>(basics: Basics<'a>, context: &Context<'_>) -> Result<Basics<'a>> {
    let unready = basics.pods.iter().filter(|pod| !pod.is_ready()).filter_map(|pod| pod.metadata.uid.clone());
    let is_rolled_out = basics.workloads().up_to_date().is_ok();
    let kinds = [kind::CLAIM, kind::DEPLOYMENT, kind::STATEFUL_SET];
    let others = basics.inventory.0.iter().filter(|(key, _)| !is_rolled_out && kinds.contains(&key.kind));
    let uids = unready.chain(others.map(|(_, found)| text(&found["metadata"]["uid"]).to_owned())).collect();
    Ok(Basics { events: context.warnings(basics.resource.namespace_name(), uids).await?, ..basics })
}
