//! Why a condition is false. Users' programs match these names, so they stay.
//!
//! The groups and the doc comments of the variants make up `docs/reference/reasons.md`.

use strum::{Display, EnumString, IntoStaticStr};

use crate::condition::Condition;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, IntoStaticStr)]
pub enum Reason {
    // Work in progress
    /// The tenant sleeps. A connection or `berth wake` wakes it.
    Asleep,
    /// The tenant starts once a restore, a fork or a move has brought its data. If none is under way, run `berth
    /// restore`.
    AwaitingData,
    /// The Operation was cancelled.
    Cancelled,
    /// The host has left its pool, and its agent is cleaning it.
    Cleaning,
    /// The pod of a Backup or a Restore is starting, or is copying data.
    Copying,
    /// It is being deleted. For a tenant or a pool, the message names what has yet to go.
    Deleting,
    /// Workers or hosts that are to go wait for their pods to move or stop.
    Draining,
    /// Workers or hosts are not ready yet. If this lasts, the message says what they lack.
    Joining,
    /// A tenant's data is moving to other storage or another cluster, or volumes are leaving a worker.
    Moving,
    /// The controller manager or the scheduler has not taken the lead yet. If this lasts, read its log.
    NoLeader,
    /// The Operation is paused, or holds a node before a step. `berth operation resume` lets it go on.
    OnHold,
    /// A restore is replacing the tenant's data. Its workers may be stopped meanwhile.
    Restoring,
    /// Pods, etcd members, workers or addons are being brought up to date.
    RollingOut,
    /// A key is being replaced. The message gives the stage, and what it waits for.
    Rotating,
    /// A step of the Operation runs, or Helm is at work on a chart.
    Running,
    /// The join token exists, but the tenant has not signed `cluster-info` for it yet.
    Signing,
    /// It is starting, or Berth has not checked it yet.
    Starting,
    /// It waits for what the message names, such as a pod, a Backup, a spare tenant or a maintenance window.
    Waiting,
    /// The Machine of this BerthMachine has no `bootstrap.dataSecretName` yet.
    WaitingForBootstrap,
    /// No Cluster names this BerthControlPlane in `controlPlaneRef`.
    WaitingForCluster,
    /// No Machine names this BerthMachine in `infrastructureRef`.
    WaitingForMachine,
    /// Its tenant is not ready, is not made yet, is being deleted, or has not reached the version that the hosts ask
    /// for. If this lasts, look at the tenant.
    WaitingForTenant,
    /// Berth limits how many tenants start or roll out at once, and others are ahead.
    WaitingForTurn,

    // Requests to an API
    /// The control plane's pods are ready, but its API does not answer the operator. Read the API server's log, and
    /// check that the operator can reach those pods.
    ApiNotAnswering,
    /// An object or a Helm release that Berth did not create has a name that Berth needs. Delete or rename it.
    NameInUse,
    /// A request or a connection got no answer. Berth tries again. If this lasts, check the server and the network to
    /// it.
    NoAnswer,
    /// The operator could not set up a connection to the tenant's API. Berth tries again. If this lasts, look at the
    /// tenant's other conditions.
    NoClient,
    /// The tenant has more or larger objects than Berth reads, or publishes more than it may, or the gateway has no
    /// port left. Remove some of what the message names.
    OverLimit,
    /// A ResourceQuota refuses a pod or another object. Raise it, or delete something that counts against it.
    QuotaExceeded,
    /// The management cluster or the tenant refused a request of Berth's. The message has the answer: lift that rule,
    /// or keep to it.
    RequestRefused,
    /// Reserved: this version of Berth never reports it.
    Unreadable,

    // Specs and policies
    /// The tenant's annotation `berth.dev/expires-at` is no time. Write one such as `2030-01-31T12:00:00Z`.
    BadExpiry,
    /// A cron schedule cannot be followed. Correct the one that the message quotes.
    BadSchedule,
    /// A label selector of a pool, an Operation or a policy is not valid. Correct it.
    BadSelector,
    /// The installation's `--releases`, from which machines fetch Kubernetes' programs, is no http or https URL.
    /// Install Berth again with one.
    BadSource,
    /// There is no such time zone. Use a name such as `Europe/Berlin`.
    BadTimeZone,
    /// The version in an Operation, or the one that its cluster reports, cannot be read. If it is the Operation's,
    /// create one with a valid version.
    BadVersion,
    /// The management cluster ignores a field of the pool. Turn on the feature gate that the message names, or remove
    /// the field.
    FeatureOff,
    /// A TenantPolicy, the namespace's Pod Security level or a rule of Berth's does not allow it. Keep to what the
    /// message says, or ask the platform's admin to allow more.
    Forbidden,
    /// The TenantPool that the claim names is not in its namespace. Create the pool, or claim from another.
    PoolMissing,
    /// The tenant was asked to go, but is protected. It is deleted as soon as `spec.deletion.protected` is false.
    Protected,
    /// A Secret that it needs does not exist. Create the one that the message names.
    SecretMissing,
    /// A Secret lacks a key, or holds something that cannot be used. Correct it as the message says.
    SecretUnfit,
    /// The tenant of this TenantClaim or BerthControlPlane has expired or was deleted, and Berth makes no other. Create
    /// a new claim, or delete the Cluster.
    TenantDeleted,
    /// The tenant that it names is not in its namespace. Create the tenant, or name another.
    TenantMissing,

    // Pods
    /// A pod's PVC has no volume. Name a storage class that exists, or make one the default.
    ClaimPending,
    /// A program exited. The message has its last complaint, such as an unknown flag: correct that.
    ContainerFailed,
    /// The kubelet cannot create a container, for example since a Secret for its variables is missing. Fix what the
    /// message names.
    ContainerRefused,
    /// An image cannot be pulled. The message has the registry's answer. Push the image, or correct its name, the
    /// version or the pull secrets.
    ImageNotPulled,
    /// A pod cannot mount or attach a volume, or its node cannot set up its sandbox. Fix the Secret, the volume or the
    /// node.
    PodBlocked,
    /// A pod has failed, for example since its node evicted it. See why with `kubectl describe pod`, and delete the
    /// pod.
    PodFailed,
    /// The management cluster refuses to create a pod, for example by Pod Security or a webhook. Lift that rule, or
    /// keep to it.
    PodRefused,
    /// A container of the control plane keeps restarting, and is ready only in between. Read `kubectl logs --previous`,
    /// and fix its flags or limits.
    Restarting,
    /// No management node can take a pod. Add a node, lower the requests, or loosen the placement.
    Unschedulable,

    // Keys and tokens
    /// The join token has expired. Create another.
    Expired,
    /// A Secret with one of the tenant's keys cannot be read, and Berth cannot make it again. Restore the one that the
    /// message names.
    KeyDamaged,
    /// One of the tenant's CAs has expired, or cannot sign for another cause. Replace it with `berth rotate`, or bring
    /// a new one.
    KeyExpired,
    /// A Secret with one of the tenant's keys is gone, and Berth cannot make it again. Restore the one that the message
    /// names.
    KeyMissing,
    /// Berth could not generate a key, and tries again. The message has the error.
    KeyNotMade,
    /// A Secret that `spec.certificates` names is missing, mismatched or expired, so Berth does not take it. Correct
    /// the Secret.
    KeyRefused,
    /// A rotation was asked for a key that this tenant does not use. Remove the annotation that the message names.
    KeyUnused,
    /// Berth could not issue a certificate or the credentials for a DataStore. The message says which, and why.
    NotIssued,
    /// Berth could not generate a bootstrap token, and tries again. The message has the error.
    TokenNotMade,

    // Addresses and networks
    /// A Service has no address yet. If this lasts, check that the management cluster has a load balancer
    /// implementation, or choose another type of Service.
    AddressPending,
    /// The address of a tenant or of the gateway is no valid host and port. Correct it where it is set.
    AddressRefused,
    /// Some of the tunnel's agents in the tenant are not ready. Read their logs, which say if they cannot reach the
    /// gateway or set up the pod network.
    AgentsNotReady,
    /// The gateway's Service is gone. Run `berth install` again.
    GatewayMissing,
    /// The tenants of the namespace have all the load balancers that they may. Delete a LoadBalancer Service, or ask
    /// for a higher `limits.loadBalancers` in the policy.
    LoadBalancerLimit,
    /// A LoadBalancer Service in the tenant asks for something that Berth does not provide, such as too many ports.
    /// Change it as the message says.
    LoadBalancerRefused,
    /// The platform's admin has not granted the hostname. For a tenant's API, it must be in the namespace's
    /// `berth.dev/gateway-names`. For an app, it must be below a domain in a policy's `spec.ingress`.
    NameNotGranted,
    /// The hostname has the form of those that Berth generates. Choose another.
    NameReserved,
    /// Another tenant had the hostname first. Choose another, or for an app set `addons.ingress.uniqueHosts`.
    NameTaken,
    /// A range of the tenant overlaps one of the management cluster, so virtual workers cannot run. Create the tenant
    /// again without ranges, or use hosts.
    NetworkOverlap,
    /// Every default network range is in use. Create the tenant with ranges of its own in `spec.network`.
    NoFreeRange,
    /// The tenant has no node through which to reach webhooks, or no virtual or shared workers to publish apps from, or
    /// an Operation selects no Node. Add workers, or correct the selector.
    NoNodes,
    /// The management cluster does not enforce NetworkPolicies, so tenants' pods can reach its network and each other.
    /// Use a network plugin that enforces them.
    PoliciesNotEnforced,
    /// An Ingress or an HTTPRoute asks for something that cannot be published, or the management cluster rejects it.
    /// Change it as the message says.
    RouteRefused,
    /// The Service behind an Ingress or an HTTPRoute is missing, or cannot be published. Correct it in the tenant.
    ServiceUnfit,

    // A tenant's data
    /// etcd has raised its corruption alarm. Berth leaves etcd alone until you clear that with `etcdctl`. Or restore a
    /// backup into a new tenant.
    DataCorrupt,
    /// Data that a move or a restore has left unused is not erased yet. Berth tries again later, and the message says
    /// what is in the way.
    DataLeftBehind,
    /// etcd's directory on a management node could not be erased. Remove it there yourself.
    DataLeftOnNode,
    /// At least half of the etcd members have no data, or the tenant's data is gone from its DataStore. Berth never
    /// starts an empty cluster in its place. Bring the PVCs or the database back, or restore a backup.
    DataLost,
    /// Data that an earlier tenant of this name has left has other network settings or other storage. Create the tenant
    /// again with those, or under another name.
    DataMismatch,
    /// `clusterctl move` would leave the volumes of the tenant's etcd behind. Set `storage.dataStore`, or bring the
    /// volumes yourself and set the annotation `berth.dev/volumes-follow`.
    DataOnVolumes,
    /// The tenant was exported, or has moved to another management cluster. It never starts here again.
    HandedOver,
    /// The move to other storage failed, so the tenant stays on the old. Berth tries again later: fix what the message
    /// names.
    MoveFailed,
    /// The kind of etcd's volume cannot be changed. Undo that change of the spec.
    MoveRefused,
    /// etcd has reached its quota, and takes no writes. Delete objects in the tenant, or raise the quota. In a
    /// DataStore, its admin must make room, defragment it and clear its alarm.
    NoSpace,
    /// The ConfigMap with Berth's record of a tenant or an Operation cannot be used. Restore the tenant's, or delete
    /// the Operation.
    RecordDamaged,
    /// The ConfigMap with Berth's record of a tenant or an Operation is gone. Restore the tenant's, or delete the
    /// Operation.
    RecordMissing,

    // etcd and DataStores
    /// The tenant's DataStore does not exist, or is being deleted. Ask the platform's admin for it, or name another.
    DataStoreMissing,
    /// The DataStore's `namespaceSelector` does not admit the tenant's namespace. Ask the platform's admin to change
    /// that.
    DataStoreNotGranted,
    /// The tenant's DataStore is not ready. The platform's admin sees why with `kubectl describe datastores`.
    DataStoreNotReady,
    /// The server refuses the DataStore's admin. Correct the credentials in its Secret, or that account's rights.
    DataStoreRefused,
    /// The DataStore's server answers, but cannot be used or has no room. Fix what the message names.
    DataStoreUnfit,
    /// The operator cannot reach the DataStore's server, or that answers too late. Check the server, its address and
    /// the network to it.
    DataStoreUnreachable,
    /// etcd has a member that Berth did not add. Berth changes no members until you remove it with `etcdctl`.
    EtcdMemberUnknown,
    /// A request to the tenant's etcd failed, such as one to add or defragment a member. Berth tries again. If this
    /// lasts, read etcd's log.
    EtcdStepFailed,
    /// The DataStore's etcd has known ways around its access control. Upgrade it to the version in the message, or a
    /// later one.
    EtcdTooOld,
    /// etcd's pods are ready, but no quorum answers the operator. Check that it can reach port 2379 of those pods.
    EtcdUnreachable,
    /// etcd cannot go to the version that is asked for, and stays where it is. Ask for one that the message allows.
    EtcdVersionRefused,
    /// The DataStore was asked to go, but tenants use it. It is deleted once you have moved or deleted them.
    InUse,

    // Backups
    /// A Backup failed. Fix what the message names, often the bucket or its Secret, and back up again.
    BackupFailed,
    /// The backup target is not the URL of a bucket. Correct it.
    BadTarget,
    /// The last drill could not restore its backup, or could not begin. Fix the cause, and delete its Restore to have
    /// it repeated.
    DrillFailed,
    /// The first scheduled backup to this target has not ended, or the tenant has never run. Wait for it.
    NoBackupYet,
    /// No drill has ended yet. Wait for the first.
    NoDrillYet,
    /// The Restore has failed for good. Fix what the message names, and create another.
    RestoreFailed,
    /// The backup target cannot be opened with its settings, for example since its Secret is missing or lacks a key.
    /// Correct those.
    TargetUnfit,

    // Manifests
    /// A document in `addons.manifests` cannot be read or applied. Correct it in its ConfigMap or Secret.
    BadDocument,
    /// Helm could not install or upgrade a chart. The message has its error: correct the chart's source, version or
    /// values.
    ChartFailed,
    /// Objects that were dropped from the manifests stay, since they may hold data. Annotate each in the tenant with
    /// `berth.dev/prune`, or put it back.
    HoldsData,
    /// The management cluster lacks a kind that the tenant needs, such as PodMonitor or HTTPRoute. Install its CRD, or
    /// remove the setting that needs it.
    KindMissing,

    // Workers and hosts
    /// The Machine's bootstrap configuration asks for something that Berth's agent does not apply. Remove that. Set
    /// labels and taints in the BerthMachine's `spec.node`, and prepare the host before you enrol it.
    BootstrapUnsupported,
    /// The host fails some of its agent's checks. Fix what the message lists, on the machine.
    CheckFailed,
    /// The host's agent could not clean it. Fix what the message names, on the machine.
    CleaningFailed,
    /// A pod cannot be evicted from a worker or a host that is to go. Loosen its disruption budget in the tenant, or
    /// wait for `drainTimeout`.
    DrainBlocked,
    /// The Node of one of the pool's hosts is not ready. Look at that machine and its kubelet.
    HostNotReady,
    /// A host could not join the tenant. Fix what the message names, on the machine.
    JoinFailed,
    /// A sysctl of a management node is too low for virtual workers. Raise it as the message says, on every node that
    /// runs them.
    LowLimit,
    /// The Host waits for `berth host approve`.
    NotApproved,
    /// The host's agent has not been heard from. Check that it runs, and can reach the gateway.
    NotConnected,
    /// In an Event of a PVC in the tenant: it asks for a block volume, a data source or a selector, and Berth's class
    /// gives only empty directories. Create it without those, or with another class.
    ProvisioningFailed,
    /// More of the pool's hosts are not ready than `maxUnhealthyPercent` allows, so Berth replaces none. Look for a
    /// cause that they share.
    RepairStoodDown,
    /// The pool found fewer hosts than it wants. The message counts the others by obstacle, and `berth host list` names
    /// them. Enrol or grant more, or loosen the selector.
    TooFewHosts,
    /// A worker that is to go stays, since its volumes cannot move. Add a worker with room, delete those PVCs in the
    /// tenant, or set `virtual.volumes.onRemoval` to `Delete`.
    VolumesBound,

    // Upgrades and Operations
    /// The tenant's version of Kubernetes is out of support. Upgrade it with `berth upgrade`.
    OutOfSupport,
    /// The Operation was refused before it began. Fix what the message names, and create another.
    Refused,
    /// A step of the Operation failed on a node. Fix the cause and run `berth operation retry`, or go on with `berth
    /// operation skip`.
    StepFailed,
    /// The Operation that upgrades a pool's hosts or a tenant's joined machines failed, was refused, or left machines
    /// behind. Look at the Operation that the message names. If it has ended, delete it to go on.
    UpgradeFailed,
    /// The change of version is not allowed, for example since it skips a minor version or leaves kubelets too far
    /// behind. Ask for one that the message allows.
    UpgradeRefused,
    /// The tenant stays at its version until Berth can check those of its kubelets. If this lasts, fix the tenant's
    /// API.
    UpgradeWaiting,
    /// The tenant's `spec.version` is not one that Berth can run. Correct it as the message says.
    VersionRefused,
}

impl Reason {
    /// `None` if the condition is not false, or if a newer Berth has written it.
    pub fn of(condition: &Condition) -> Option<Self> {
        condition.reason.parse().ok().filter(|_| condition.status == "False")
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether it is no fault: Berth is at work, or does as it was told.
    pub fn is_normal(self) -> bool {
        matches!(
            self,
            Self::Asleep
                | Self::AwaitingData
                | Self::Cancelled
                | Self::Cleaning
                | Self::Copying
                | Self::Deleting
                | Self::Draining
                | Self::Joining
                | Self::Moving
                | Self::NoLeader
                | Self::OnHold
                | Self::Restoring
                | Self::RollingOut
                | Self::Rotating
                | Self::Running
                | Self::Signing
                | Self::Starting
                | Self::Waiting
                | Self::WaitingForBootstrap
                | Self::WaitingForCluster
                | Self::WaitingForMachine
                | Self::WaitingForTenant
                | Self::WaitingForTurn
        )
    }
}

impl PartialEq<Reason> for String {
    fn eq(&self, reason: &Reason) -> bool {
        self == reason.as_str()
    }
}
