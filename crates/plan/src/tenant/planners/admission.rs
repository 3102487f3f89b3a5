//! Which spec Berth acts on: the user's, as far as the policy allows it and Kubernetes can bear its version.

use berth_api::policy::PolicyEffect;
use berth_api::settings::Settings;
use berth_api::tenant::{Record, TransferPurpose, TransferStage};
use berth_api::version::{DEFAULT_VERSION, Version, VersionText};
use berth_api::{Reason, TenantCluster, TenantPolicy};

use crate::Result;
use crate::objects::Inventory;
use crate::policy::effective::{self, Admitted};
use crate::render::ids::PodIds;
use crate::tenant::storage::{is_elsewhere, spec_of};
use crate::tenant::upgrade::{self, Kubelet};
use crate::tenant::{Home, Tenant, record};
use crate::verdict::{Cause, Verdict};

pub struct Admission {
    /// With the effective spec.
    pub resource: TenantCluster,
    /// The same with the storage that the user wants, where the data is not yet in that.
    pub next: Option<TenantCluster>,
    pub effect: Option<PolicyEffect>,
    /// `None` where no policy holds.
    pub allowed: Option<Verdict>,
    /// Whether it has been started before, so that a policy no longer stops it.
    pub was_admitted: bool,
    /// Why a part of the user's spec is held back.
    pub whole: Verdict,
}

impl Admission {
    /// `kubelets` are the tenant's, if they were asked for. They matter only for another minor.
    pub fn decide(
        asked: &TenantCluster,
        default_version: Version,
        policy: Option<&TenantPolicy>,
        inventory: &Inventory,
        neighbours: &[TenantCluster],
        kubelets: Option<&Result<Vec<Kubelet>>>,
    ) -> Self {
        let admitted = Admitted::find(&Home::of(asked), inventory);
        let record = record::existing(asked, inventory).ok().flatten();
        let mut resolved = asked.clone();
        if asked.spec.version.is_none() && admitted.is_none() {
            let of_its_data = record.as_ref().and_then(|record| record.version.clone());
            resolved.spec.version = Some(VersionText(of_its_data.unwrap_or_else(|| default_version.to_string())));
        }
        let effective = effective::tenant(&resolved, policy, admitted.as_ref(), neighbours);
        let (mut resource, mut whole, was_admitted) = (effective.resource, Ok(()), admitted.is_some());

        let is_under_way =
            admitted.as_ref().is_some_and(|admitted| Some(&admitted.version) == resource.spec.version.as_ref());
        let reached = record.as_ref().and_then(|record| record.version.as_ref()?.parse().ok());
        let wanted = resource.spec.version.as_ref().and_then(|version| version.parse().ok());
        if let (Some(reached), Some(wanted), false) = (reached, wanted, is_under_way) {
            whole = check_upgrade(reached, wanted, kubelets);
            if whole.is_err() {
                resource.spec.version = Some(VersionText(reached.to_string()));
            }
        }
        let mut next = None;
        if let Some(record) = record
            .filter(|it| is_elsewhere(&resource.spec.storage, &it.storage) && record::is_own(asked, it, inventory))
        {
            if record.storage.backend.is_managed_etcd() && resource.spec.storage.backend().is_managed_etcd() {
                whole = whole.and(Err(Cause::new(Reason::MoveRefused, "the kind of etcd's volume cannot be changed")));
            } else if effective.allowed.iter().all(Result::is_ok) {
                next = Some(resource.clone());
            }
            let kept = admitted.into_iter().flat_map(|it| it.storage).find(|it| !is_elsewhere(it, &record.storage));
            resource.spec.storage = kept.unwrap_or_else(|| spec_of(&record.storage));
        }
        Self { resource, next, effect: effective.effect, allowed: effective.allowed, was_admitted, whole }
    }

    /// With the version that the control plane was last rendered for. `None` until it has been.
    pub fn as_running(asked: &TenantCluster, policy: Option<&TenantPolicy>, inventory: &Inventory) -> Option<Self> {
        let mut resource = asked.clone();
        resource.spec.version = Some(Admitted::find(&Home::of(asked), inventory)?.version);
        Some(Self::decide(&resource, DEFAULT_VERSION, policy, inventory, &[], None))
    }

    /// On the stored record.
    pub fn tenant<'a>(&'a self, settings: &'a Settings, ids: PodIds) -> Option<Tenant<'a>> {
        Tenant::new(&self.resource, settings, self.resource.record()?.clone(), ids).ok()
    }

    /// `tenant` as it will be after the move that is under way, but for its link.
    pub fn after_move<'a>(&'a self, tenant: &Tenant<'a>) -> Option<Tenant<'a>> {
        let transfer = tenant.record.transfer.as_ref()?;
        let is_filled = transfer.purpose == TransferPurpose::Move && transfer.stage != TransferStage::Clearing;
        let mut moved = tenant.clone();
        moved.spec = &self.next.as_ref().filter(|_| is_filled)?.spec;
        moved.record = Record { storage: transfer.other.clone(), ..moved.record };
        (moved.link, moved.has_run) = (None, false);
        Some(moved)
    }
}

fn check_upgrade(reached: Version, wanted: Version, kubelets: Option<&Result<Vec<Kubelet>>>) -> Verdict {
    upgrade::check(reached, wanted, &[])?;
    let why = match kubelets {
        _ if wanted.minor == reached.minor => return Ok(()),
        Some(Ok(kubelets)) => return upgrade::check(reached, wanted, kubelets),
        Some(Err(error)) => error.to_string(),
        None => "it is starting".into(),
    };
    let message = format!("the tenant stays at {reached} until its kubelets can be checked: {why}");
    Err(Cause::new(Reason::UpgradeWaiting, message))
}
