//! Why a condition is false. Users' programs match these names, so they stay.

use strum::{Display, EnumString, IntoStaticStr};

use crate::condition::Condition;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, IntoStaticStr)]
pub enum Reason {
    // Work in progress
    Asleep,
    AwaitingData,
    Cancelled,
    Cleaning,
    Copying,
    Deleting,
    Draining,
    Joining,
    Moving,
    NoLeader,
    OnHold,
    Restoring,
    RollingOut,
    Rotating,
    Running,
    Signing,
    Starting,
    Waiting,
    WaitingForBootstrap,
    WaitingForCluster,
    WaitingForMachine,
    WaitingForTenant,
    WaitingForTurn,

    // Requests to an API
    ApiNotAnswering,
    NameInUse,
    NoAnswer,
    NoClient,
    OverLimit,
    QuotaExceeded,
    RequestRefused,
    Unreadable,

    // Specs and policies
    BadExpiry,
    BadSchedule,
    BadSelector,
    BadSource,
    BadTimeZone,
    BadVersion,
    FeatureOff,
    Forbidden,
    PoolMissing,
    Protected,
    SecretMissing,
    SecretUnfit,
    TenantDeleted,
    TenantMissing,

    // Pods
    ClaimPending,
    ContainerFailed,
    ContainerRefused,
    ImageNotPulled,
    PodBlocked,
    PodFailed,
    PodRefused,
    Restarting,
    Unschedulable,

    // Keys and tokens
    Expired,
    KeyDamaged,
    KeyExpired,
    KeyMissing,
    KeyNotMade,
    KeyRefused,
    KeyUnused,
    NotIssued,
    TokenNotMade,

    // Addresses and networks
    AddressPending,
    AddressRefused,
    AgentsNotReady,
    GatewayMissing,
    LoadBalancerLimit,
    LoadBalancerRefused,
    NameNotGranted,
    NameReserved,
    NameTaken,
    NetworkOverlap,
    NoFreeRange,
    NoNodes,
    PoliciesNotEnforced,
    RouteRefused,
    ServiceUnfit,

    // A tenant's data
    DataCorrupt,
    DataLeftBehind,
    DataLeftOnNode,
    DataLost,
    DataMismatch,
    DataOnVolumes,
    HandedOver,
    MoveFailed,
    MoveRefused,
    NoSpace,
    RecordDamaged,
    RecordMissing,

    // etcd and DataStores
    DataStoreMissing,
    DataStoreNotGranted,
    DataStoreNotReady,
    DataStoreRefused,
    DataStoreUnfit,
    DataStoreUnreachable,
    EtcdMemberUnknown,
    EtcdStepFailed,
    EtcdTooOld,
    EtcdUnreachable,
    EtcdVersionRefused,
    InUse,

    // Backups
    BackupFailed,
    BadTarget,
    DrillFailed,
    NoBackupYet,
    NoDrillYet,
    RestoreFailed,
    TargetUnfit,

    // Manifests
    BadDocument,
    ChartFailed,
    HoldsData,
    KindMissing,

    // Workers and hosts
    BootstrapUnsupported,
    CheckFailed,
    CleaningFailed,
    DrainBlocked,
    HostNotReady,
    JoinFailed,
    LowLimit,
    NotApproved,
    NotConnected,
    ProvisioningFailed,
    RepairStoodDown,
    TooFewHosts,
    VolumesBound,

    // Upgrades and Operations
    OutOfSupport,
    Refused,
    StepFailed,
    UpgradeFailed,
    UpgradeRefused,
    UpgradeWaiting,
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
