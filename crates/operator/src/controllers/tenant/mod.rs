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

use std::time::Duration;

use berth_api::TenantCluster;
use berth_api::roles::port;
use berth_kube::Result;
use berth_net::socket;
use berth_plan::objects::{Filter, Kind, PodExt, Typed, kind, text};
use berth_plan::render::ids::PodIds;
use berth_plan::tenant::Home;
use berth_plan::tenant::planners::Basics;
use jiff::Timestamp;
use tokio::time::sleep;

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

/// kube-proxy hears of a first ready pod when the operator does. A packet that comes before its rule may be dropped, and
/// TCP sends it again only after a second.
async fn until_routed(basics: &Basics<'_>, context: &Context<'_>) -> Result<()> {
    const PATIENCE: Duration = Duration::from_millis(50);
    const TRIES: usize = 20;
    if !basics.has_just_got_its_api(Timestamp::now()) {
        return Ok(());
    }
    let host = context.access(basics.resource).await?.and_then(|(_, service)| service.spec?.cluster_ip);
    for host in host.iter().cycle().take(TRIES) {
        let pause = sleep(PATIENCE);
        if socket::connect(host, port::API, PATIENCE).await.is_ok() {
            break;
        }
        pause.await;
    }
    Ok(())
}
