//! The next step for each reason that a condition of a tenant or a pool can give.

use berth_api::Reason;
use berth_api::condition::Condition;
use berth_api::version::DEFAULT_VERSION;

const WAIT: &str = "wait while Berth works on it";
const JOINING_POD: &str = "wait a few minutes, and if it is still not ready, read the log of its pod";
pub const JOINING_HOST: &str =
    "wait a few minutes, and if it is still not ready, see why with `berth host list -o wide`";

/// Completes "To fix it,". `resource` is how kubectl names what has the condition.
pub fn next_step(fault: &Condition, (namespace, tenant): (&str, &str), resource: &str) -> String {
    // Pasted without the namespace, a command could change another tenant of this name.
    let tenant = format!("{tenant} -n {namespace}");
    let edit = format!("`kubectl edit {resource} -n {namespace}`");
    let describe = format!("see all conditions and events with `berth describe {tenant}`");
    let Some(reason) = Reason::of(fault) else { return describe };
    match reason {
        Reason::ImageNotPulled => {
            format!("push the image, or correct its name, the version or the pull secrets with {edit}")
        }
        Reason::ContainerFailed | Reason::ContainerRefused => format!("correct that flag, variable or limit with {edit}"),
        Reason::Restarting => {
            format!("read `kubectl logs --previous` of that container, and fix its flags or limits with {edit}")
        }
        Reason::HoldsData => "annotate each of them in the tenant, or put it back in the manifests".into(),
        Reason::ClaimPending => {
            "name a storage class that `kubectl get storageclasses` lists, or make one the default".into()
        }
        Reason::Unschedulable => {
            format!("add a management node, or lower the requests or loosen the placement with {edit}")
        }
        Reason::PodBlocked => "correct the Secret or the volume that it names, or else check the pod's node".into(),
        Reason::SecretMissing | Reason::SecretUnfit | Reason::TargetUnfit => {
            "create or correct the Secret or the volume that it names, in the tenant's namespace".into()
        }
        Reason::PodFailed => {
            "see why its management node ended it with `kubectl describe pod`, and delete the pod".into()
        }
        Reason::QuotaExceeded => {
            "raise the namespace's ResourceQuota, or delete something that counts against it".into()
        }
        Reason::PodRefused | Reason::RequestRefused => {
            format!("lift the rule that refuses it, or keep to that rule with {edit}")
        }
        Reason::Forbidden => format!("keep to the policy with {edit}, or ask the platform's admin to allow more"),
        Reason::KeyMissing
        | Reason::KeyDamaged
        | Reason::RecordMissing
        | Reason::RecordDamaged
        | Reason::DataLost
        | Reason::DataCorrupt => {
            "bring back what was lost, or restore the tenant from a backup with `berth restore`".into()
        }
        Reason::BadSchedule
        | Reason::BadTimeZone
        | Reason::BadTarget
        | Reason::BadSelector
        | Reason::BadVersion
        | Reason::BadSource
        | Reason::DataMismatch => {
            format!("correct the field that it names with {edit}")
        }
        Reason::BadDocument | Reason::KindMissing => "correct that document in its ConfigMap or Secret".into(),
        Reason::BackupFailed => format!("see why with `kubectl describe backups -n {namespace}`, and check the bucket and its Secret"),
        Reason::DataLeftBehind => {
            "make the old storage reachable again, or delete its DataStore if it is gone for good".into()
        }
        Reason::LoadBalancerLimit => "delete a LoadBalancer Service in the tenant, or ask for a higher limit".into(),
        Reason::NoSpace => "delete objects from the tenant, or give its storage more room".into(),
        Reason::NameInUse => "delete or rename the object that has the name".into(),
        Reason::AddressPending => {
            "give the management cluster a load balancer, free the port that it needs, or choose another endpoint.type".into()
        }
        Reason::OutOfSupport => format!("make sure that your registry has the images of {DEFAULT_VERSION}, and run `berth upgrade {tenant} --version {DEFAULT_VERSION}`"),
        Reason::PoliciesNotEnforced => "give the management cluster a network plugin that enforces them".into(),
        Reason::LowLimit => "set that sysctl on every management node that runs workers".into(),
        Reason::GatewayMissing => "run `berth install` again".into(),
        Reason::DataStoreMissing
        | Reason::DataStoreNotGranted
        | Reason::DataStoreNotReady
        | Reason::DataStoreRefused
        | Reason::DataStoreUnfit
        | Reason::DataStoreUnreachable => "ask the platform's admin to look at `kubectl describe datastores`".into(),
        Reason::ApiNotAnswering | Reason::NoAnswer | Reason::NoLeader | Reason::EtcdUnreachable => {
            "if this lasts, read the logs of the tenant's pods, and check that the operator may dial them".into()
        }
        Reason::EtcdVersionRefused => format!("correct or remove `spec.storage.etcd.version` with {edit}"),
        Reason::UpgradeRefused | Reason::VersionRefused => {
            format!("first upgrade what the message names, or set the version back with {edit}")
        }
        Reason::NetworkOverlap => "create the tenant anew without network ranges, or give it hosts for workers".into(),
        Reason::FeatureOff => format!("turn that feature on, or remove the field with {edit}"),
        Reason::Joining => JOINING_POD.into(),
        Reason::TooFewHosts | Reason::HostNotReady | Reason::JoinFailed | Reason::RepairStoodDown => {
            "see what each host lacks with `berth host list -o wide`, and enrol or approve more".into()
        }
        Reason::DrainBlocked => "loosen that disruption budget in the tenant, or wait for drainTimeout".into(),
        Reason::VolumesBound => {
            "add a worker with room, delete those claims in the tenant, or set virtual.volumes.onRemoval to Delete".into()
        }
        Reason::WaitingForTenant => "see the tenant's own state, since its workers need it".into(),
        Reason::AwaitingData => {
            format!("bring its data with `berth restore {tenant} --from URL`, unless a restore or a fork is under way")
        }
        Reason::AgentsNotReady => {
            "read the logs of those pods in the tenant, which say if they cannot reach the gateway or set up the pod network".into()
        }
        Reason::Deleting => "wait. If this lasts, run `kubectl describe` on what is still there".into(),
        Reason::DrillFailed => "fix the cause, and delete that Restore to have the drill repeated".into(),
        _ if reason.is_normal() || matches!(reason, Reason::NoBackupYet | Reason::NoDrillYet) => WAIT.into(),
        _ => describe,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn advice(reason: Reason) -> String {
        let time = jiff::Timestamp::UNIX_EPOCH;
        let fault = json!({ "type": "Ready", "status": "False", "reason": reason.as_str(), "message": "why", "lastTransitionTime": time });
        next_step(&serde_json::from_value(fault).unwrap(), ("team", "demo"), "tenantcluster demo")
    }

    #[test]
    fn nobody_is_told_to_wait_for_what_takes_a_command() {
        assert_eq!(advice(Reason::Restoring), WAIT);
        assert!(advice(Reason::AwaitingData).contains("`berth restore demo "));
    }

    #[test]
    fn a_command_that_names_the_tenant_names_its_namespace() {
        for advice in
            [Reason::OutOfSupport, Reason::AwaitingData, Reason::ImageNotPulled, Reason::TenantMissing].map(advice)
        {
            assert!(advice.contains(" demo -n team"), "{advice}");
        }
    }

    #[test]
    fn an_agent_that_is_not_ready_may_lack_the_pod_network() {
        assert!(advice(Reason::AgentsNotReady).contains("pod network"));
    }
}
