//! Plans the work of a departure's stage.

use berth_api::condition::{CONTROL_PLANE_READY, READY, STORAGE_READY, TUNNEL_READY, UP_TO_DATE};
use berth_api::names::COMPONENT_LABEL;
use berth_api::tenant::{DepartureRequest, DepartureStage, PEER_GATEWAYS_ANNOTATION};
use jiff::SignedDuration;

use super::super::Plan;
use super::Observed;
use super::teardown::delete_all;
use crate::backup_job::{self, BACKUP_JOB};
use crate::objects::{Inventory, Key, Typed, kind};
use crate::pool::volume_servers::Need;
use crate::reconcile::{Api, Next, Verb};
use crate::tenant::Tenant;
use crate::tenant::departure::{self as stages, Seen};
use crate::tenant::transfer::Progress;
use crate::{Result, drain};

/// A worker on a node that is lost must not keep the machines from their API.
const TIME_FOR_WORKERS: SignedDuration = SignedDuration::from_secs(30);

/// Returns whether the record has changed, which must be stored before anything is done for it.
pub fn steer(observed: &Observed, plan: &mut Plan) -> bool {
    let (basics, request) = (&observed.basics, stages::request(observed.basics.resource));
    let Some(before) = plan.status.record.clone() else { return false };
    let mut seen = Seen::default();
    if let Some(departure) = before.departure.as_ref().filter(|it| request.iter().any(|asked| asked.id == it.id)) {
        let key = backup_job::departure_key(&basics.home(), departure);
        let job = basics.pods.iter().find(|pod| pod.key() == key);
        if let Some(Progress::Failed(why)) = job.map(|job| backup_job::progress(job, &basics.events)) {
            seen.failure = Some(why);
        }
        let has_stopped = departure.stage == DepartureStage::Stopping && basics.workloads().control_plane_has_stopped();
        seen.has_stopped = has_stopped && plan.actions.require_fresh_reads();
    } else if let Some(request) = request.as_ref().filter(|_| !basics.resource.is_handed_over()) {
        seen.failure = check_gateway(observed, request, plan).err();
    }
    plan.status.record.iter_mut().for_each(|record| stages::steer(record, request.as_ref(), seen.clone(), plan.now));
    plan.status.record != Some(before)
}

fn check_gateway(observed: &Observed, request: &DepartureRequest, plan: &mut Plan) -> Result<(), String> {
    let Some(gateway) = &request.gateway else { return Ok(()) };
    if !stages::is_granted(gateway, &observed.around.namespace) {
        return Err(format!("the namespace's annotation {PEER_GATEWAYS_ANNOTATION} does not list {gateway}"));
    }
    let dial = Api::Management.action(observed.basics.resource.key(), Verb::Dial(gateway.clone()));
    plan.run(dial).map_err(|error| format!("this cluster cannot reach the other's gateway at {gateway}: {error}"))
}

pub fn job_key(tenant: &Tenant) -> Option<Key> {
    let departure = tenant.record.departure.as_ref().filter(|_| tenant.record.is_departing())?;
    Some(backup_job::departure_key(&tenant.home, departure))
}

/// Starts the job through which the command reads the data.
pub fn share(Observed { basics, around }: &Observed, tenant: &Tenant, plan: &mut Plan) -> Result<()> {
    let is_missing = |key: Key| basics.pods.iter().all(|pod| pod.key() != key);
    let Some(departure) = tenant.record.departure.as_ref().filter(|_| job_key(tenant).is_some_and(is_missing)) else {
        return Ok(());
    };
    let Ok(workers) = around.volume_servers.addresses(Need::Reading, departure.since, plan.now) else { return Ok(()) };
    let job = backup_job::for_departure(tenant, departure, workers);
    plan.run(Api::Management.create(backup_job::owned_by(basics.resource, job)))
}

/// All that is left to do for a tenant that is handed over. Its record must be in its ConfigMap by now, since the
/// command takes `ControlPlaneReady` for the word that the other may start.
pub fn stand_in(Observed { basics, around }: &Observed, tenant: &Tenant, plan: &mut Plan) -> Result<Next> {
    let Some(departure) = &tenant.record.departure else { return Ok(Next::SETTLED) };
    for kind in [READY, UP_TO_DATE, CONTROL_PLANE_READY, STORAGE_READY] {
        plan.conditions.set(kind, stages::verdict(&tenant.record));
    }
    plan.conditions.remove(TUNNEL_READY);
    (plan.status.replicas, plan.status.ready_replicas, plan.status.tunnel) = (Some(0), Some(0), None);
    plan.status.urls.clear();
    // Through the gateway, they would join the other cluster as the Nodes of its own workers.
    let have_workers_gone =
        around.volume_servers.have_stopped() || plan.now.duration_since(departure.since) > TIME_FOR_WORKERS;
    if let Some(route) = plan.status.gateway.as_mut().filter(|_| have_workers_gone) {
        route.presence = None;
        route.forward_to = departure.gateway.clone().filter(|it| stages::is_granted(it, &around.namespace));
    }
    let jobs = basics.pods.iter().filter(|pod| pod.label(COMPONENT_LABEL) == Some(BACKUP_JOB));
    drain::hurry(&mut plan.actions, jobs)?;
    // Argo CD goes on reaching it through the gateway.
    let routes = around.published.0.clone().into_iter().filter(|(key, _)| key.kind != kind::SECRET);
    delete_all(&Inventory(routes.collect()), plan)?;
    Ok(if have_workers_gone { Next::DORMANT } else { Next::POLLING })
}
