//! `Backup`: one copy of a tenant, and the schedule that makes them.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bucket_login::BucketLogin;
use crate::condition::{self, Condition, Conditioned, READY};
use crate::pod::ObjectName;
use crate::span::Span;
use crate::time::{Cron, ZoneName};

/// Which tenant is copied, and where to.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "Backup",
    doc = "Copies a tenant of this namespace, once, with its volumes, spec, pools and keys. Deleting it leaves the file.",
    category = "berth",
    namespaced,
    status = "BackupStatus",
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Objects", type_ = "integer", json_path = ".status.objects"),
    printcolumn(name = "Volumes", type_ = "integer", json_path = ".status.volumes"),
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "self == oldSelf" => "cannot be changed: create another Backup";
    "!has(self.download) || !self.download || !has(self.target)" => "has no target", at ".download";
]))]
pub struct BackupSpec {
    /// The TenantCluster.
    pub cluster: ObjectName,
    /// Where the file goes, if not to the tenant's backup.target.
    pub target: Option<BackupTarget>,
    /// Who can read it, if not as in the tenant's backup.encryption.
    pub encryption: Option<Encryption>,
    /// True leaves out what workloads keep in volumes. Unset, the tenant's backup.withoutVolumes decides.
    pub without_volumes: Option<bool>,
    /// Hands the file to `berth backup`, which sets this.
    #[serde(default)]
    pub download: bool,
    /// The Secrets of the tenant's spec.certificates, whose keys the file holds. A download, or a Backup with another
    /// target or encryption than the tenant's, must list them, and you must be allowed to get them.
    #[serde(default)]
    #[schemars(length(max = 3))]
    pub allowed_secrets: Vec<ObjectName>,
}

impl Backup {
    pub fn has_ended(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || self.status.as_ref().is_some_and(|it| it.finished_at.is_some())
    }

    pub fn has_succeeded(&self) -> bool {
        condition::is_true(self.conditions(), READY)
    }
}

checked_string! {
    /// A place in an object store.
    BucketUrl, 1024,
    "self.matches('^(s3|gs|az)://[a-z0-9][-a-z0-9_.]*(/[^?#]*)?$')"
        => "must be s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH"
}

checked_string! {
    /// A public key of age.
    Recipient, 2048,
    "self.matches('^age1([a-z0-9]{58}|pq1[a-z0-9]+)$')" => "must be a public key of age, which begins with age1"
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "has(self.secret) || has(self.serviceAccount)" => "set secret, or serviceAccount for a workload identity";
]))]
pub struct BackupTarget {
    /// The file goes below it, in NAMESPACE/TENANT/.
    pub url: BucketUrl,
    /// A Secret of this namespace whose keys are the store's usual variables, such as AWS_ACCESS_KEY_ID.
    pub secret: Option<ObjectName>,
    /// A ServiceAccount of this namespace whose workload identity opens the bucket, in place of keys.
    pub service_account: Option<ObjectName>,
}

impl BackupTarget {
    pub fn login(&self) -> BucketLogin {
        if self.service_account.is_some() { BucketLogin::WorkloadIdentity } else { BucketLogin::Keys }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules![
    "has(self.recipients) != (has(self.disabled) && self.disabled)" => "set either recipients or disabled: true";
]))]
pub struct Encryption {
    /// Any of their private keys opens the file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 16))]
    pub recipients: Vec<Recipient>,
    /// Leaves the file open to whoever gets it, with the tenant's CA and all its Secrets.
    #[serde(default)]
    pub disabled: bool,
}

/// What came of the Backup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BackupStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready is true once the whole file is stored. With the reason BackupFailed, it never will be.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The pod that makes it, while there is one.
    pub pod: Option<String>,
    /// The file, for `berth restore --from`.
    pub url: Option<String>,
    /// How many objects it holds.
    pub objects: Option<i64>,
    /// How many volumes it holds.
    pub volumes: Option<i64>,
    /// About what those take of a disk.
    pub volume_bytes: Option<i64>,
    /// For how long the pods that use them were frozen, on the slowest worker.
    pub pause_milliseconds: Option<i64>,
    /// From how many CSI snapshots the volumes were read: one for each worker that holds any.
    pub snapshots: Option<i64>,
    /// Why the volumes were copied, although their storage has snapshots. The file is good all the same.
    pub snapshot_failure: Option<String>,
    /// Why a hook failed that ran after the volumes were captured. The file is good all the same.
    pub hook_failure: Option<String>,
    /// The volumes that it does not hold, and why. `berth backup verify` has the whole of a long list.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// When it succeeded or failed.
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "!has(self.schedule) || has(self.target)" => "must be set for a schedule", at ".target";
    "!has(self.schedule) || has(self.encryption)"
        => "must be set for a schedule: give recipients, or disabled: true", at ".encryption";
    "!has(self.timeZone) || has(self.schedule)" => "has no effect without a schedule", at ".timeZone";
    "!has(self.drill) || has(self.schedule)" => "has no effect without a schedule", at ".drill";
    "!has(self.drill) || !has(self.encryption) || has(self.drill.keySecret) == has(self.encryption.recipients)"
        => "must have keySecret if, and only if, the backups are encrypted", at ".drill";
]))]
pub struct BackupPolicy {
    /// When to make a Backup, such as "0 3 * * *". The first is made at once, and one that fails is tried again.
    pub schedule: Option<Cron>,
    /// The schedule's time zone, if not UTC.
    pub time_zone: Option<ZoneName>,
    /// How many scheduled backups stay, if not 7. Older files are deleted after a new one is stored.
    #[serde(default = "a_week")]
    #[schemars(range(min = 1, max = 1000), extend("default" = null))]
    pub keep: u16,
    /// Where the files go.
    pub target: Option<BackupTarget>,
    /// Who can read them.
    pub encryption: Option<Encryption>,
    /// True leaves out what workloads keep in volumes.
    pub without_volumes: Option<bool>,
    /// True copies the volumes for a backup or a fork, also where their storage has CSI snapshots.
    pub without_snapshots: Option<bool>,
    /// For how long a backup or a fork may freeze the pods that use volumes, if not 15s. One that needs longer fails.
    pub max_pause: Option<Span>,
    /// Proves that the schedule's files work, by restoring the newest as a throwaway tenant that runs no workloads.
    pub drill: Option<Drill>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Drill {
    /// A Secret whose key `key` holds a private key of age for the files. Whoever can read it can open them.
    pub key_secret: Option<ObjectName>,
    /// How long after a drill that has passed the next is due, if not 168h. One that has failed is repeated with the
    /// next backup.
    pub interval: Option<Span>,
}

fn a_week() -> u16 {
    7
}

impl Default for BackupPolicy {
    fn default() -> Self {
        let (schedule, time_zone, target, encryption, without_volumes, without_snapshots, max_pause, drill) =
            Default::default();
        Self {
            schedule,
            time_zone,
            keep: a_week(),
            target,
            encryption,
            without_volumes,
            without_snapshots,
            max_pause,
            drill,
        }
    }
}
