//! A tenant's objects in the management cluster, stage by stage. A stage that fails leaves the later ones as they are.

use berth_api::condition::{self, CONTROL_PLANE_READY, CREDENTIALS_READY, Conditioned, ENDPOINT_READY, READY};
use berth_api::gateway::GatewayRoute;
use berth_api::tenant::{Exposure, Record};
use berth_api::{Reason, TenantCluster};
use jiff::Timestamp;

use super::super::{Admission, Plan};
use super::{Observed, link, transfer};
use crate::objects::{Object, Typed, kind};
use crate::policy::effective::Admitted;
use crate::reconcile::{Api, Members};
use crate::rollout::Rollout;
use crate::tenant::address::{Address, Surroundings};
use crate::tenant::authorities::{self, Authorities};
use crate::tenant::credentials::{self, Credentials};
use crate::tenant::transfer::holds_the_api;
use crate::tenant::{
    Home, Stopped, Tenant, control_plane, etcd, gateway_names, isolation, monitoring, record, retention, services,
};
use crate::verdict::{Cause, Verdict};
use crate::{Error, Result};

pub struct Built<'a> {
    pub tenant: Tenant<'a>,
    /// The same on the other place of a transfer, or why that is not ready.
    pub other: Option<Result<Tenant<'a>, Cause>>,
    pub renew_at: Timestamp,
    /// Whether its link to a database is as it should be.
    pub link: Verdict,
    /// If the management cluster refused an object, what ran before still does.
    pub applied: Result<()>,
    /// A refusal that holds nothing else up, such as that of a claim which cannot grow.
    pub minor: Verdict,
}

pub fn build<'a>(
    observed: &'a Observed,
    admission: &'a Admission,
    asleep: Stopped,
    plan: &mut Plan,
) -> Result<Built<'a>> {
    let (resource, inventory) = (&admission.resource, &observed.basics.inventory);
    let mut members = Members::new(Api::Management, Home::of(resource).set, inventory);
    let founded = found(observed, resource, &mut members, plan);
    if !founded.as_ref().is_err_and(Error::is_unanswered) {
        plan.conditions.set(CREDENTIALS_READY, founded.as_ref().map(drop).map_err(Error::cause));
    }
    let (authorities, record) = founded?;
    plan.status.record = Some(record.clone());
    let mut tenant = Tenant::new(resource, observed.basics.settings, record, observed.basics.ids)?;
    tenant.stopped = asleep.max(if holds_the_api(&tenant.record) { Stopped::ControlPlane } else { Stopped::None });
    let link = link::prepare_current(observed, &mut tenant, &mut members, plan)?;
    let other = transfer::prepare(observed, admission, &tenant, &mut members, plan);
    let next = other.iter().flatten().find(|other| other.record.storage.moves != tenant.record.storage.moves);
    let home = &tenant.home;

    let exposed = members.apply(&mut plan.actions, services::objects(&tenant));
    if tenant.spec.endpoint.exposure != Exposure::Gateway {
        members.plan_again_if_changed(&mut plan.actions);
    }
    let (address, is_new_address) = find_address(observed, (resource, &tenant), &exposed, plan)?;
    let credentials = Credentials::ensure(&tenant, &address, &authorities, inventory, plan.now)
        .inspect_err(|cause| plan.conditions.set(CREDENTIALS_READY, Err(cause.clone())))?;
    let mut workloads = etcd::objects(&tenant, &credentials, inventory);
    workloads.extend(next.iter().flat_map(|next| etcd::objects(next, &credentials, inventory)));
    workloads.extend(control_plane::objects(&tenant, &address, &credentials, inventory));
    // Early, since a pod that comes before its volume is put back for a second.
    let (claims, workloads): (Vec<_>, Vec<_>) = workloads.into_iter().partition(|it| it.key.kind == kind::CLAIM);
    let claimed = members.apply(&mut plan.actions, claims);
    let rules = observed.basics.policy.as_ref().map(|policy| policy.spec.isolation.clone()).unwrap_or_default();
    let policies = isolation::objects((&tenant, next), &address, &observed.around.management, &rules);
    // No pod starts unconfined, but a tenant that runs is still looked after.
    let isolated = match members.apply(&mut plan.actions, policies) {
        Err(error) if !inventory.has(&control_plane::key(home)) => return Err(error),
        isolated => isolated,
    };
    let files =
        [address.object(home), Admitted::object(resource, admission.next.as_ref().map(|next| &next.spec.storage))];
    // Pods must not be rolled for files that were never stored.
    members.apply(&mut plan.actions, credentials.objects(home).into_iter().chain(files))?;
    report(home, &address, &authorities, &credentials, plan);
    // The last address is from a ConfigMap, which the tenant's owner can write, and the gateway believes a route.
    if is_new_address {
        let presence = plan.status.gateway.as_ref().and_then(|route| route.presence);
        plan.status.gateway = address.route.clone().map(|route| GatewayRoute { presence, ..route });
    }

    let minor = isolated.and(claimed).and(keep_pod_monitor(&tenant, &mut members, plan));
    let written = roll_out(observed, &address, workloads, &mut members, plan).and_then(|()| {
        // The old address stays reachable until there is a new one.
        members.prune(&mut plan.actions, |key| home.holds_data(key) || (key.kind == kind::SERVICE && !is_new_address))
    });
    members.plan_again_if_changed(&mut plan.actions);
    let (applied, minor) = (written.and(exposed), minor.map_err(|error| error.cause()));
    Ok(Built { tenant, other, renew_at: credentials.renew_at, link, applied, minor })
}

/// The keys are stored before the record, so a tenant that has a record has had them all.
fn found(
    observed: &Observed,
    resource: &TenantCluster,
    members: &mut Members,
    plan: &mut Plan,
) -> Result<(Authorities, Record)> {
    let (home, inventory, around) = (Home::of(resource), members.inventory, &observed.around);
    if let Some(key) = around.foreign.first() {
        return Err(Error::Foreign(Box::new(key.clone())));
    }
    let existing = record::existing(resource, inventory)?;
    let is_new = existing.is_none() && record::is_vacant(inventory);
    if is_new && !plan.actions.require_fresh_reads() {
        return Err(Cause::new(Reason::Starting, "its keys are being made").into());
    }
    let sources = authorities::sources(resource).into_iter();
    let brought = sources.filter_map(|(purpose, key)| Some((purpose, around.secrets.get(&key)?.clone()))).collect();
    let authorities = Authorities::ensure(resource, inventory, &brought, is_new, plan.now)?;
    let mut record = match existing {
        Some(record) => record,
        // Its pools will take over the volumes that an earlier tenant has left.
        None if is_new => Record {
            retains_data: !around.volumes.0.is_empty(),
            ..record::choose(resource, observed.basics.settings, &around.management)?
        },
        None => {
            return Err(Cause::new(Reason::RecordMissing, format!("{} is gone: restore it", record::key(&home))).into());
        }
    };
    record.retains_data = retention::retains(resource, &record, inventory);
    members.apply(&mut plan.actions, authorities.objects(&home))?;
    members.apply(&mut plan.actions, [record::object(&home, &record)])?;
    Ok((authorities, record))
}

/// Also returns whether it is the one that the spec asks for, and not the last that was found.
fn find_address(
    Observed { basics, around }: &Observed,
    (resource, tenant): (&TenantCluster, &Tenant),
    exposed: &Result<()>,
    plan: &mut Plan,
) -> Result<(Address, bool)> {
    let (custom_names, granted) =
        gateway_names::owned(resource, &around.namespace, &around.name_holders, tenant.settings);
    let (inventory, management) = (&basics.inventory, &*around.management);
    let surroundings = Surroundings { inventory, gateway_service: around.gateway.as_ref(), management, custom_names };
    let found = exposed.as_ref().map_err(Error::cause).and_then(|()| Address::find(tenant, surroundings));
    plan.conditions.set(ENDPOINT_READY, found.as_ref().map_err(Clone::clone).and(granted));
    match found {
        Ok(address) => Ok((address, true)),
        Err(cause) => Ok((Address::last_found(&tenant.home, inventory).ok_or(cause)?, false)),
    }
}

fn report(home: &Home, address: &Address, authorities: &Authorities, credentials: &Credentials, plan: &mut Plan) {
    let status = &mut plan.status;
    status.endpoint = Some(address.users.https_url());
    let expiry = status.credentials.get_or_insert_default();
    let signers = [&authorities.cluster, &authorities.front_proxy, &authorities.etcd];
    expiry.ca_expires_at = signers.iter().map(|signer| signer.authority.certificate().not_after).min();
    (expiry.leaves_expire_at, expiry.leaves_renew_at) = (Some(credentials.expire_at), Some(credentials.renew_at));
    status.nodes = Some(address.node_access());
    status.kubeconfig_secret = Some(credentials::kubeconfig_key(home).name);
}

fn keep_pod_monitor(tenant: &Tenant, members: &mut Members, plan: &mut Plan) -> Result<()> {
    let missing = "the management cluster has no kind PodMonitor: install the Prometheus Operator, or remove monitoring.podMonitor";
    let written = members.apply(&mut plan.actions, monitoring::pod_monitor(tenant));
    written.map_err(|error| if error.has_code(404) { Cause::new(Reason::KindMissing, missing).into() } else { error })
}

fn roll_out(
    observed: &Observed,
    address: &Address,
    workloads: Vec<Object>,
    members: &mut Members,
    plan: &mut Plan,
) -> Result<()> {
    let resource = observed.basics.resource;
    let is_edited = plan.status.observed_generation != resource.metadata.generation;
    let rollout = Rollout {
        resource: resource.key(),
        settings: observed.basics.settings,
        surroundings: address.route.is_some().then(|| address.users.host()).into(),
        // New pods of tenants in light sleep would all start at once, too.
        is_serving: !is_edited
            && (resource.is_asleep() || condition::is_true(resource.conditions(), CONTROL_PLANE_READY)),
        is_ready: resource.is(READY),
    };
    rollout.apply(&mut plan.actions, members, workloads)
}
