//! The queue of tenants that wait to start. It is only in memory: a new leader lets as many more begin.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use berth_api::TenantCluster;
use berth_api::condition::{CONTROL_PLANE_READY, Conditioned};
use berth_api::roles::NODE_NAME_VARIABLE;
use berth_plan::objects::{Key, Typed};
use berth_plan::tenant::start::{self, OwnMachine, Urgency};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::Operator;
use crate::controllers::tenant::ControlPlane;

/// A start that takes longer is waiting for a volume, an image or a node, and not for CPU.
const LONGEST_HOLD: Duration = Duration::from_secs(12);
/// A start counts as one core, but as two for this long, so that those of a crowd are not busiest at the same moment.
const HEAD_START: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(200);

pub struct Starts {
    machine: OwnMachine,
    queue: Mutex<Queue>,
    has_changed: Notify,
}

#[derive(Default)]
struct Queue {
    /// The most urgent first, and among those the one that has waited longest.
    waiting: BTreeMap<(Reverse<Urgency>, u64), Key>,
    arrivals: u64,
    /// Each is kept until its tenant runs, so that one which fails need not queue for every try.
    permits: HashMap<Key, Permit>,
    /// Those that have got a permit and do not know yet.
    untold: Vec<Key>,
}

struct Permit {
    urgency: Urgency,
    began: Instant,
    has_passed_its_peak: bool,
}

impl Permit {
    fn cores(&self, now: Instant) -> usize {
        match now.saturating_duration_since(self.began) {
            age if self.has_passed_its_peak || age >= LONGEST_HOLD => 0,
            age if age < HEAD_START => 2,
            _ => 1,
        }
    }
}

impl Starts {
    pub fn new() -> Self {
        // Not `available_parallelism`, which follows the operator's own CPU limit.
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cores = processors.lines().filter(|line| line.starts_with("processor")).count();
        let machine = OwnMachine { node: std::env::var(NODE_NAME_VARIABLE).unwrap_or_default(), cores };
        Self { machine, queue: Mutex::default(), has_changed: Notify::new() }
    }

    /// For a tenant that somebody is connecting to.
    pub fn let_pass(&self, tenant: &Key) {
        self.lock().let_pass(tenant, Instant::now());
        self.has_changed.notify_one();
    }

    pub fn note(&self, before: Option<&TenantCluster>, tenant: &TenantCluster) {
        let has_fallen_asleep = tenant.is_asleep() && !before.is_some_and(TenantCluster::is_asleep);
        if has_fallen_asleep || tenant.is(CONTROL_PLANE_READY) {
            self.forget(&tenant.key());
        } else if let Some(permit) = self.lock().permits.get_mut(&tenant.key())
            && start::has_passed_its_peak(tenant)
        {
            permit.has_passed_its_peak = true;
            self.has_changed.notify_one();
        }
    }

    pub fn forget(&self, tenant: &Key) {
        let mut queue = self.lock();
        queue.waiting.retain(|_, waiting| waiting != tenant);
        if queue.permits.remove(tenant).is_some() {
            self.has_changed.notify_one();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queue {
    fn take(&mut self, tenant: &Key, urgency: Urgency, cores: usize, now: Instant) -> bool {
        if !self.permits.contains_key(tenant) && !self.waiting.values().any(|waiting| waiting == tenant) {
            self.arrivals += 1;
            self.waiting.insert((Reverse(urgency), self.arrivals), tenant.clone());
        }
        self.advance(cores, now);
        self.untold.retain(|untold| untold != tenant);
        self.permits.contains_key(tenant)
    }

    fn let_pass(&mut self, tenant: &Key, now: Instant) {
        self.untold.extend(self.waiting.extract_if(.., |_, waiting| waiting == tenant).map(|(_, tenant)| tenant));
        if !self.permits.contains_key(tenant) {
            self.grant(tenant.clone(), Urgency::Wake, now);
        }
    }

    fn advance(&mut self, cores: usize, now: Instant) {
        while let Some(first) = self.waiting.first_entry() {
            let urgency = first.key().0.0;
            let ahead = self.permits.values().filter(|it| it.urgency >= urgency);
            if ahead.map(|it| it.cores(now)).sum::<usize>() >= cores {
                return;
            }
            let tenant = first.remove();
            self.untold.push(tenant.clone());
            self.grant(tenant, urgency, now);
        }
    }

    fn grant(&mut self, tenant: Key, urgency: Urgency, now: Instant) {
        self.permits.insert(tenant, Permit { urgency, began: now, has_passed_its_peak: false });
    }
}

impl Operator {
    pub fn take_start_permit(&self, tenant: &Key, urgency: Urgency) -> bool {
        let cores = self.cores();
        let has_one = self.starts.lock().take(tenant, urgency, cores, Instant::now());
        self.starts.has_changed.notify_one();
        has_one
    }

    fn cores(&self) -> usize {
        self.network.of(&self.cache).cores.real(&self.starts.machine)
    }

    /// Has each tenant reconciled when its turn comes.
    pub async fn pass_start_permits_on(&self) -> Infallible {
        loop {
            let cores = self.cores();
            let (untold, is_empty) = {
                let mut queue = self.starts.lock();
                queue.advance(cores, Instant::now());
                (std::mem::take(&mut queue.untold), queue.waiting.is_empty())
            };
            for tenant in untold {
                self.triggers.wake::<ControlPlane>(&tenant);
            }
            let _ = timeout(if is_empty { Duration::MAX } else { POLL }, self.starts.has_changed.notified()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use berth_plan::objects::kind;

    use super::*;

    #[test]
    fn a_start_waits_for_those_before_it_that_are_as_urgent_but_not_for_ever() {
        let (mut queue, began) = (Queue::default(), Instant::now());
        let mut permits = |after: Duration| {
            let all = [
                ("s", Urgency::Spare),
                ("t", Urgency::Spare),
                ("a", Urgency::New),
                ("b", Urgency::New),
                ("c", Urgency::New),
                ("w", Urgency::Wake),
            ];
            let has_one = |(name, urgency): &(&str, Urgency)| {
                queue.take(&Key::new(kind::TENANT_CLUSTER, "n", *name), *urgency, 2, began + after)
            };
            all.into_iter().filter(has_one).map(|(name, _)| name).collect::<String>()
        };
        assert_eq!(permits(Duration::ZERO), "saw");
        assert_eq!(permits(HEAD_START / 2), "saw");
        assert_eq!(permits(HEAD_START), "saw");
        assert_eq!(permits(LONGEST_HOLD), "sabw");
        assert_eq!(permits(LONGEST_HOLD + HEAD_START), "sabcw");
        assert_eq!(permits(LONGEST_HOLD * 2), "stabcw");
    }

    #[test]
    fn a_tenant_that_somebody_connects_to_leaves_the_queue_and_is_told() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        let [first, second] = ["a", "b"].map(|name| Key::new(kind::TENANT_CLUSTER, "n", name));
        assert_eq!([&first, &second].map(|tenant| queue.take(tenant, Urgency::Wake, 1, now)), [true, false]);
        queue.let_pass(&second, now);
        assert_eq!((queue.waiting.len(), &queue.untold[..]), (0, std::slice::from_ref(&second)));
        assert!(queue.take(&second, Urgency::Wake, 1, now));
    }
}
