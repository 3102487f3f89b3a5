//! The operator's own metrics.

use std::time::Duration;

use berth_api::Reason;
use berth_api::condition::{self, BACKUP_RESTORABLE};
use berth_api::tenant::TenantClusterStatus;
use berth_plan::objects::{Key, Kind};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type OfController = [(&'static str, String); 2];
type OfResource = [(&'static str, String); 3];

const TIMES: [(&str, &str); 6] = [
    ("leaves_renewal_seconds", "When a tenant's next certificate is due for renewal"),
    ("leaves_expiry_seconds", "When a tenant's first certificate expires"),
    ("ca_expiry_seconds", "When a tenant's first CA expires"),
    ("last_backup_seconds", "When a tenant's newest good scheduled backup was begun"),
    ("backup_due_seconds", "When the one after that is due"),
    ("last_drill_seconds", "When a drill last restored a tenant's backup"),
];

pub struct Metrics {
    pub leader: Gauge,
    ready: Family<OfResource, Gauge>,
    times: [Family<OfResource, Gauge>; TIMES.len()],
    drill_failed: Family<OfResource, Gauge>,
    reconciles: Family<OfController, Histogram>,
    errors: Family<OfController, Counter>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self {
            leader: Gauge::default(),
            ready: Family::default(),
            times: Default::default(),
            drill_failed: Family::default(),
            reconciles: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 4.0, 7))),
            errors: Family::default(),
        };
        let registry = registry.sub_registry_with_prefix("berth");
        registry.register("operator_leader", "Whether this replica leads", metrics.leader.clone());
        registry.register("ready", "Whether a resource's Ready condition is true", metrics.ready.clone());
        for ((name, help), gauge) in TIMES.into_iter().zip(&metrics.times) {
            registry.register(name, help, gauge.clone());
        }
        registry.register(
            "backup_drill_failed",
            "Whether a tenant's last drill has failed",
            metrics.drill_failed.clone(),
        );
        registry.register("reconcile_seconds", "How long a reconcile took", metrics.reconciles.clone());
        registry.register("reconcile_errors", "Reconciles that failed", metrics.errors.clone());
        metrics
    }

    pub fn count_reconcile(&self, kind: &Kind, controller: &str, took: Duration, succeeded: bool) {
        let labels = [("kind", kind.name.to_string()), ("controller", controller.to_owned())];
        self.reconciles.get_or_create(&labels).observe(took.as_secs_f64());
        self.errors.get_or_create(&labels).inc_by(u64::from(!succeeded));
    }

    pub fn set_ready(&self, resource: &Key, ready: bool) {
        self.ready.get_or_create(&labels(resource)).set(ready.into());
    }

    pub fn set_from_status(&self, tenant: &Key, status: &TenantClusterStatus) {
        match condition::find(&status.conditions, BACKUP_RESTORABLE) {
            Some(drill) => {
                _ = self.drill_failed.get_or_create(&labels(tenant)).set((drill.reason == Reason::DrillFailed).into());
            }
            None => _ = self.drill_failed.remove(&labels(tenant)),
        }
        let keys = status.credentials.clone().unwrap_or_default();
        let times = [
            keys.leaves_renew_at,
            keys.leaves_expire_at,
            keys.ca_expires_at,
            status.last_backup_at,
            status.backup_due_at,
            status.last_drill_at,
        ];
        for (gauge, time) in self.times.iter().zip(times) {
            match time {
                Some(time) => _ = gauge.get_or_create(&labels(tenant)).set(time.as_second()),
                None => _ = gauge.remove(&labels(tenant)),
            }
        }
    }

    pub fn forget(&self, resource: &Key) {
        for gauge in self.times.iter().chain([&self.ready, &self.drill_failed]) {
            gauge.remove(&labels(resource));
        }
    }
}

/// Not `namespace`, which Prometheus uses for the operator's own.
fn labels(resource: &Key) -> OfResource {
    let namespace = resource.namespace.clone().unwrap_or_default();
    [("kind", resource.kind.name.to_string()), ("resource_namespace", namespace), ("name", resource.name.clone())]
}
