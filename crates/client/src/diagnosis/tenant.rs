//! The checks of a tenant's own status.

use berth_api::condition::{
    self, CREDENTIALS_READY, Condition, Conditioned, ISOLATED, READY, TUNNEL_READY, UP_TO_DATE,
};
use berth_api::version::Version;
use berth_api::{Reason, TenantCluster};
use berth_plan::objects::Typed;
use berth_plan::tenant::health::READY_PARTS;
use jiff::{SignedDuration, Timestamp};

use super::Finding;
use super::advice::next_step;

const CA_NOTICE: SignedDuration = SignedDuration::from_hours(180 * 24);
/// Renewal is due at once, and takes seconds.
const RENEWAL_GRACE: SignedDuration = SignedDuration::from_mins(10);
/// `berth doctor` has checks of its own for these, inside the tenant and in the management cluster.
const CHECKED_ELSEWHERE: [&str; 2] = [TUNNEL_READY, ISOLATED];

pub fn check(tenant: &TenantCluster) -> Vec<Finding> {
    [state(tenant), certificates(tenant, Timestamp::now())].into_iter().chain(other_faults(tenant)).collect()
}

/// What a start or a rollout can explain, for a caller that reads nothing but the status. Having no nodes is a choice.
pub fn of_serving(tenant: &TenantCluster) -> Vec<Finding> {
    let tunnel = warnings(tenant, |it| it.type_ == TUNNEL_READY && it.reason != Reason::NoNodes);
    [state(tenant), certificates(tenant, Timestamp::now())].into_iter().chain(tunnel).collect()
}

/// The faults in the status that [`of_serving`] leaves out.
pub fn beside_serving(tenant: &TenantCluster) -> Vec<Finding> {
    other_faults(tenant).into_iter().chain(warnings(tenant, |it| it.type_ == ISOLATED)).collect()
}

fn state(tenant: &TenantCluster) -> Finding {
    let fault = |kind| condition::find(tenant.conditions(), kind).filter(|it| it.status != "True");
    match (fault(READY), fault(UP_TO_DATE)) {
        _ if tenant.spec.paused => {
            Finding::warning("tenant", "it is paused, and nothing is renewed", "set spec.paused to false")
        }
        _ if tenant.is_handed_over() => Finding::ok("tenant", "it was handed over, and no longer runs here"),
        _ if tenant.is_asleep() => Finding::ok("tenant", "it sleeps, so its nodes are not checked"),
        _ if tenant.current(READY).is_none() => {
            Finding::failure("tenant", "the operator has not looked at its spec", "fix the operator first")
        }
        (Some(fault), _) => Finding::failure("tenant", &fault.message, mend(tenant, fault)),
        (None, Some(fault)) => behind(tenant, fault),
        (None, None) => {
            Finding::ok("tenant", format!("it is ready, at {}", tenant.version().map(|it| it.0).unwrap_or_default()))
        }
    }
}

/// The tenant serves, but not yet as its spec says.
fn behind(tenant: &TenantCluster, fault: &Condition) -> Finding {
    let running = tenant.status.as_ref().and_then(|status| status.version.as_ref()?.parse::<Version>().ok());
    let wanted = tenant.spec.version.as_ref().and_then(|version| version.0.parse::<Version>().ok());
    let Some((running, wanted)) = running.zip(wanted).filter(|(running, wanted)| running != wanted) else {
        return Finding::warning("tenant", &fault.message, mend(tenant, fault));
    };
    let message = format!("{}. The upgrade to {wanted} has not finished, and {running} still serves", fault.message);
    let mut mend = mend(tenant, fault);
    if !Reason::of(fault).is_some_and(Reason::is_normal) {
        mend = format!("{mend}. To cancel the upgrade, set `spec.version` back to {running}");
    }
    Finding::warning("tenant", message, mend)
}

/// What is wrong although the tenant serves, such as its backups or its manifests.
fn other_faults(tenant: &TenantCluster) -> Vec<Finding> {
    let covered = [&[READY, UP_TO_DATE][..], &CHECKED_ELSEWHERE, &READY_PARTS].concat();
    warnings(tenant, |it| !covered.contains(&&*it.type_))
}

fn warnings(tenant: &TenantCluster, is_chosen: impl Fn(&Condition) -> bool) -> Vec<Finding> {
    let faults = tenant.conditions().iter().filter(|it| it.status == "False" && is_chosen(it));
    faults
        .map(|it| {
            Finding::warning(
                "tenant",
                format!("{} is {}: {}", it.type_, it.status.to_lowercase(), it.message),
                mend(tenant, it),
            )
        })
        .collect()
}

pub fn mend(tenant: &TenantCluster, fault: &Condition) -> String {
    next_step(fault, (tenant.namespace_name(), tenant.name()), &format!("tenantcluster {}", tenant.name()))
}

fn certificates(tenant: &TenantCluster, now: Timestamp) -> Finding {
    const CHECK: &str = "certificates";
    let (name, times) =
        (tenant.name(), tenant.status.as_ref().and_then(|it| it.credentials.clone()).unwrap_or_default());
    if let Some(fault) = condition::find(tenant.conditions(), CREDENTIALS_READY).filter(|it| it.status != "True") {
        return Finding::failure(CHECK, &fault.message, "restore the Secret from a backup, or rotate the key");
    }
    let day = |time: Timestamp| time.strftime("%F").to_string();
    match (times.ca_expires_at, times.leaves_renew_at, times.leaves_expire_at) {
        (_, Some(due), Some(end)) if now.duration_since(due) > RENEWAL_GRACE => {
            let finding = if end < now { Finding::failure } else { Finding::warning };
            finding(
                CHECK,
                format!("their renewal is overdue, and they end on {}", day(end)),
                "let the operator work on the tenant",
            )
        }
        (Some(end), ..) if end.duration_since(now) < CA_NOTICE => Finding::warning(
            CHECK,
            format!("a CA ends on {}", day(end)),
            format!("run `berth rotate {name} ca -n {}`, and `etcd-ca` too", tenant.namespace_name()),
        ),
        (Some(ca), _, Some(end)) => {
            Finding::ok(CHECK, format!("they last until {}, and the CAs until {}", day(end), day(ca)))
        }
        _ => Finding::warning(CHECK, "none is issued yet", "wait until the tenant has started"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::Level;
    use super::*;

    fn tenant(status: &Value) -> TenantCluster {
        serde_json::from_value(json!({ "metadata": {}, "spec": {}, "status": status })).unwrap()
    }

    #[test]
    fn certificates_get_worse_as_time_passes_without_a_renewal() {
        let day = |number: i64| Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * number);
        let level = |ca, now| {
            let times = json!({ "caExpiresAt": day(ca), "leavesRenewAt": day(20), "leavesExpireAt": day(30) });
            certificates(&tenant(&json!({ "credentials": times })), day(now)).level
        };
        let levels = [level(999, 1), level(99, 1), level(999, 21), level(999, 31)];
        assert!(levels == [Level::Ok, Level::Warning, Level::Warning, Level::Failure]);
    }

    fn fault(kind: &str, reason: &str) -> Value {
        json!({ "type": kind, "status": "False", "reason": reason, "message": "why", "lastTransitionTime": Timestamp::UNIX_EPOCH })
    }

    #[test]
    fn the_status_alone_shows_a_broken_tunnel_and_missing_isolation() {
        let found = |tunnel| {
            let conditions = [fault("TunnelReady", tunnel), fault("Isolated", "PoliciesNotEnforced")];
            let tenant = tenant(&json!({ "conditions": conditions }));
            [of_serving(&tenant), beside_serving(&tenant)].map(|found| {
                found.into_iter().map(|it| it.message).filter(|it| it.ends_with("why")).collect::<String>()
            })
        };
        assert_eq!(found("AgentsNotReady"), ["TunnelReady is false: why", "Isolated is false: why"]);
        assert_eq!(found("NoNodes"), ["", "Isolated is false: why"]);
    }

    #[test]
    fn a_stuck_upgrade_is_called_one_and_can_be_cancelled() {
        let found = |version: &str, reason| {
            let tenant = json!({ "metadata": {}, "spec": { "version": version }, "status": { "version": "v1.34.3" } });
            let found = behind(
                &TenantCluster::from_json(&tenant).unwrap(),
                &serde_json::from_value(fault("UpToDate", reason)).unwrap(),
            );
            (found.message.contains("The upgrade to v1.35.0"), found.mend.unwrap().ends_with("back to v1.34.3"))
        };
        assert_eq!(found("1.35.0", "ImageNotPulled"), (true, true));
        assert_eq!(found("1.35.0", "RollingOut"), (true, false));
        assert_eq!(found("1.34.3", "ImageNotPulled"), (false, false));
    }

    #[test]
    fn each_fault_is_found_once_and_has_its_own_next_step() {
        let conditions = [
            fault("StorageReady", "NoSpace"),
            fault("BackedUp", "BadSchedule"),
            fault("ManifestsApplied", "BadDocument"),
        ];
        let found = other_faults(&tenant(&json!({ "conditions": conditions })));
        let messages: Vec<_> = found.iter().map(|it| &it.message).collect();
        assert_eq!(messages, ["BackedUp is false: why", "ManifestsApplied is false: why"]);
        assert_ne!(found[0].mend, found[1].mend);
    }
}
