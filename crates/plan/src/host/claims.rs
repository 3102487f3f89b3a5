//! Which hosts a pool takes, and which it gives back.

use std::collections::BTreeMap;

use berth_api::condition::{self, CONNECTED, Conditioned, HEALTHY, READY};
use berth_api::host::{BindingState, Inventory};
use berth_api::pool::{HostWorkers, Repair};
use berth_api::{Host, Reason, WorkerPool};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use crate::objects::NodeExt;
use crate::verdict::{Cause, Verdict};

/// A host that has no Node after this long counts as broken.
const TIME_TO_JOIN: SignedDuration = SignedDuration::from_mins(15);
/// Added to `repair.after` while an Operation has the Node.
const TIME_TO_REBOOT: SignedDuration = SignedDuration::from_mins(30);

/// A host that the pool has and still counts.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub place: String,
    /// Whether it is still approved, granted and not deleted.
    pub may_stay: bool,
    pub node: NodeHealth,
    /// `Some(true)` once its pods are gone, or the deadline has passed.
    pub drained: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeHealth {
    /// For long enough to be replaced.
    Broken,
    Unwell,
    Joining,
    Ready,
}

#[derive(Clone, Debug)]
pub struct Spare {
    pub name: String,
    pub place: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Claim(String),
    BeginDrain(String),
    Evict(String),
    /// Deletes the Node, and hands the host over for cleaning.
    Release(String),
}

impl Step {
    pub fn host(&self) -> &str {
        let (Self::Claim(name) | Self::BeginDrain(name) | Self::Evict(name) | Self::Release(name)) = self;
        name
    }
}

/// `spares` are in the order of preference.
pub fn next(wanted: usize, members: &[Member], spares: &[Spare], repair: Option<&Repair>) -> Vec<Step> {
    let (mut steps, mut staying, mut spares) = (Vec::new(), Vec::new(), Vec::from_iter(spares));
    let mut replacements = if repair.is_some_and(|it| may_repair(it, members).is_ok()) { spares.len() } else { 0 };
    for member in members {
        let is_replaced = member.node == NodeHealth::Broken && replacements > 0;
        match member.drained {
            // The pods of a Node that is not ready could not be stopped in good order anyway.
            Some(false) if member.node == NodeHealth::Ready => steps.push(Step::Evict(member.name.clone())),
            Some(_) => steps.push(Step::Release(member.name.clone())),
            None if member.may_stay && !is_replaced => staying.push(member),
            None => {
                replacements -= usize::from(is_replaced);
                steps.push(Step::BeginDrain(member.name.clone()));
            }
        }
    }
    let mut places = BTreeMap::<&str, usize>::new();
    for member in &staying {
        *places.entry(&member.place).or_default() += 1;
    }
    for _ in wanted..staying.len() {
        let rank = |it: &Member| (it.node, std::cmp::Reverse(places[&*it.place]));
        let Some(index) = (0..staying.len()).rev().min_by_key(|index| rank(staying[*index])) else { break };
        let leaver = staying.remove(index);
        places.entry(&leaver.place).and_modify(|count| *count -= 1);
        steps.push(Step::BeginDrain(leaver.name.clone()));
    }
    for _ in staying.len()..wanted {
        let Some(index) = (0..spares.len()).min_by_key(|index| places.get(&*spares[*index].place).unwrap_or(&0)) else {
            break;
        };
        let spare = spares.remove(index);
        *places.entry(&spare.place).or_default() += 1;
        steps.push(Step::Claim(spare.name.clone()));
    }
    steps
}

/// Many failures at once have a common cause, which other hosts would meet too.
pub fn may_repair(repair: &Repair, members: &[Member]) -> Verdict {
    let (failed, all) = (members.iter().filter(|it| it.node <= NodeHealth::Unwell).count(), members.len());
    if failed > 1 && failed * 100 > all * usize::from(repair.max_unhealthy_percent) {
        return Err(Cause::new(
            Reason::RepairStoodDown,
            format!("{failed} of {all} hosts are not ready, so none is replaced"),
        ));
    }
    Ok(())
}

pub fn is_member(host: &Host, pool: &WorkerPool) -> bool {
    host.spec.binding.as_ref().is_some_and(|binding| {
        let is_own = (Some(&binding.namespace), &binding.pool) == (pool.namespace().as_ref(), &pool.name_any());
        is_own && binding.cluster == *pool.spec.cluster && binding.state != BindingState::Cleaning
    })
}

pub fn is_granted(host: &Host, pool: &WorkerPool) -> bool {
    host.spec.granted_to.iter().any(|namespace| pool.namespace().as_deref() == Some(&**namespace))
}

fn place(host: &Host, settings: &HostWorkers) -> String {
    settings.spread_over.as_ref().and_then(|label| host.labels().get(&**label)).cloned().unwrap_or_default()
}

impl Member {
    /// `is_empty` says that its Node is cordoned and has no pod left to evict.
    pub fn read(host: &Host, pool: &WorkerPool, node: Option<&Node>, is_empty: bool, now: Timestamp) -> Option<Self> {
        let (binding, settings) = (host.spec.binding.as_ref()?, pool.spec.hosts.as_ref()?);
        let (age, patience) =
            (now.duration_since(binding.since), settings.repair.as_ref().map(|it| it.after.duration()));
        let readiness = node.and_then(NodeExt::ready_condition);
        let changed = readiness.and_then(|it| it.last_transition_time.as_ref()).map(|time| time.0);
        // A new Node is not ready until it has its network.
        let is_new = age < TIME_TO_JOIN && readiness.is_none_or(|it| it.status == "False");
        let allowance = node.and_then(crate::operation::node::holder).map_or(SignedDuration::ZERO, |_| TIME_TO_REBOOT);
        let health = match changed.map_or(age, |changed| now.duration_since(changed)) {
            _ if node.is_some_and(|node| node.is_ready() && crate::pool::node::is_prepared(node)) => NodeHealth::Ready,
            _ if is_new || node.is_some_and(NodeExt::is_ready) => NodeHealth::Joining,
            lasted if patience.is_some_and(|patience| lasted >= patience + allowance) => NodeHealth::Broken,
            _ => NodeHealth::Unwell,
        };
        Some(Self {
            name: host.name_any(),
            place: place(host, settings),
            may_stay: !super::is_recalled(host),
            node: health,
            drained: (binding.state == BindingState::Draining)
                .then(|| is_empty || age >= pool.spec.drain_timeout.duration()),
        })
    }
}

/// The hosts that are granted to a pool's namespace and are not its own. It learns nothing of any other.
#[derive(Default)]
pub struct Offer {
    pub spares: Vec<Spare>,
    passed_over: BTreeMap<String, usize>,
}

impl Offer {
    /// `unfit` says why a host cannot serve the pool's tenant.
    pub fn read(
        hosts: &[Host],
        pool: &WorkerPool,
        settings: &HostWorkers,
        unfit: impl Fn(&Inventory) -> Option<String>,
    ) -> Result<Self, Cause> {
        let selector = Selector::try_from(settings.selector.clone());
        let selector = selector.map_err(|why| Cause::new(Reason::BadSelector, format!("hosts.selector: {why}")))?;
        let mut granted: Vec<_> = hosts.iter().filter(|it| is_granted(it, pool) && !is_member(it, pool)).collect();
        // One that was just given back may have been for a reason.
        granted.sort_by_key(|host| condition::find(host.conditions(), READY).map(|it| it.last_transition_time.clone()));
        let mut offer = Self::default();
        for host in granted {
            let holds = |kind| condition::is_true(host.conditions(), kind);
            let obstacles = [
                (!selector.matches(host.labels()), "not selected"),
                (host.metadata.deletion_timestamp.is_some(), "being deleted"),
                (!host.spec.approved, "not approved"),
                (host.spec.binding.as_ref().is_some_and(|it| it.state != BindingState::Cleaning), "in another pool"),
                (
                    host.spec.used_by.as_ref().is_some_and(|it| Some(&it.0) != pool.metadata.namespace.as_ref()),
                    "not approved since another namespace's use",
                ),
                (!holds(CONNECTED), "not connected"),
                (!holds(HEALTHY), "failing a check"),
                (host.spec.binding.is_some() || !host.is(READY), "not clean yet"),
            ];
            let obstacle = obstacles.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why.to_owned());
            match obstacle.or_else(|| unfit(host.status.as_ref()?.inventory.as_ref()?)) {
                Some(why) => *offer.passed_over.entry(why).or_default() += 1,
                None => offer.spares.push(Spare { name: host.name_any(), place: place(host, settings) }),
            }
        }
        Ok(offer)
    }

    pub fn shortage(&self, wanted: usize, matched: usize) -> Cause {
        let others: Vec<_> = self.passed_over.iter().map(|(why, count)| format!("{count} {why}")).collect();
        let others = if others.is_empty() {
            "no other is granted to the namespace".to_owned()
        } else {
            format!("of the others that are granted to the namespace: {}", others.join(", "))
        };
        Cause::new(Reason::TooFewHosts, format!("{matched} of {wanted} hosts were found; {others}"))
    }
}

pub fn readiness(wanted: usize, members: &[Member], offer: &Offer, repair: Option<&Repair>) -> Verdict {
    let staying: Vec<_> = members.iter().filter(|member| member.drained.is_none()).collect();
    if staying.len() + offer.spares.len() < wanted {
        return Err(offer.shortage(wanted, staying.len() + offer.spares.len()));
    }
    repair.map_or(Ok(()), |repair| may_repair(repair, members))?;
    let worst = staying.iter().min_by_key(|member| member.node).filter(|member| member.node != NodeHealth::Ready);
    match worst {
        Some(Member { name, node: NodeHealth::Joining, .. }) => {
            Err(Cause::new(Reason::Joining, format!("host {name} is joining")))
        }
        Some(Member { name, .. }) => {
            Err(Cause::new(Reason::HostNotReady, format!("the Node of host {name} is not ready")))
        }
        None if staying.len() < wanted => Err(Cause::new(Reason::Joining, "hosts are being taken")),
        None if members.len() > wanted => {
            Err(Cause::new(Reason::Draining, "hosts that are to go wait for their pods to move"))
        }
        None => Ok(()),
    }
}
