//! The messages of etcd's API that Berth uses, with the fields that it uses. Declaring them here spares the build protoc.

use prost::Message;

pub const ALARM_DEACTIVATE: i32 = 2;
pub const ALARM_NO_SPACE: i32 = 1;
const COMPARE_MOD_REVISION: i32 = 2;
pub const EVENT_DELETE: i32 = 1;
pub const PERMIT_READ: i32 = 0;
pub const PERMIT_READ_WRITE: i32 = 2;

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(uint64, tag = "1")]
    pub cluster_id: u64,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeyValue {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "2")]
    pub create_revision: i64,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(int64, tag = "4")]
    pub version: i64,
    #[prost(bytes, tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

/// Also a request to delete one.
#[derive(Clone, PartialEq, Message)]
pub struct Range {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub end: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct RangeAnswer {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

/// A part of a [`Range`], as it was at a revision. With none, as it is now.
#[derive(Clone, PartialEq, Message)]
pub struct Page {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub end: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub limit: i64,
    #[prost(int64, tag = "4")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchRequest {
    #[prost(message, optional, tag = "1")]
    pub create: Option<NewWatch>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NewWatch {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub end: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub first_revision: i64,
    /// Has a long answer sent in parts.
    #[prost(bool, tag = "8")]
    pub fragment: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchAnswer {
    #[prost(bool, tag = "4")]
    pub is_canceled: bool,
    /// Not zero if the history that was asked for is gone.
    #[prost(int64, tag = "5")]
    pub compacted_to: i64,
    #[prost(string, tag = "6")]
    pub why_canceled: String,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Event {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(message, optional, tag = "2")]
    pub entry: Option<KeyValue>,
}

/// It makes the `requests` if all `conditions` hold.
#[derive(Clone, PartialEq, Message)]
pub struct Transaction {
    #[prost(message, repeated, tag = "1")]
    pub conditions: Vec<Comparison>,
    #[prost(message, repeated, tag = "2")]
    pub requests: Vec<TransactionPart>,
    #[prost(message, repeated, tag = "3")]
    pub otherwise: Vec<TransactionPart>,
}

/// Holds if the two are equal.
#[derive(Clone, PartialEq, Message)]
pub struct Comparison {
    #[prost(int32, tag = "2")]
    pub target: i32,
    #[prost(bytes, tag = "3")]
    pub key: Vec<u8>,
    /// Optional, so that a zero is sent too.
    #[prost(int64, optional, tag = "6")]
    pub mod_revision: Option<i64>,
    /// With it, the comparison must hold for all keys up to there.
    #[prost(bytes, tag = "64")]
    pub end: Vec<u8>,
}

impl Comparison {
    /// A key that does not exist has the revision zero.
    pub fn written_at(key: Vec<u8>, revision: i64) -> Self {
        Self { target: COMPARE_MOD_REVISION, key, mod_revision: Some(revision), end: Vec::new() }
    }
}

/// With one of the four.
#[derive(Clone, PartialEq, Message)]
pub struct TransactionPart {
    #[prost(message, optional, tag = "1")]
    pub read: Option<Range>,
    #[prost(message, optional, tag = "2")]
    pub put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    pub delete: Option<Range>,
    #[prost(message, optional, tag = "4")]
    pub nested: Option<Transaction>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TransactionAnswer {
    #[prost(bool, tag = "2")]
    pub has_succeeded: bool,
}

/// A request for a lease of so many seconds, or about the lease with this id.
#[derive(Clone, PartialEq, Message)]
pub struct LeaseRequest {
    #[prost(int64, tag = "1")]
    pub number: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Lease {
    #[prost(int64, tag = "2")]
    pub id: i64,
    #[prost(int64, tag = "3")]
    pub seconds: i64,
}

/// As it is in the database.
#[derive(Clone, PartialEq, Message)]
pub struct StoredLease {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(int64, tag = "2")]
    pub seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Put {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub lease: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Compact {
    #[prost(int64, tag = "1")]
    pub revision: i64,
    #[prost(bool, tag = "2")]
    pub physical: bool,
}

/// Its name is empty until it has started.
#[derive(Clone, PartialEq, Message)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub is_learner: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberAdd {
    #[prost(string, repeated, tag = "1")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "2")]
    pub is_learner: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberList {
    #[prost(bool, tag = "1")]
    pub linearizable: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberListAnswer {
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<Member>,
}

/// A request to remove or promote a member, or to make it the leader.
#[derive(Clone, PartialEq, Message)]
pub struct MemberId {
    #[prost(uint64, tag = "1")]
    pub id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct AlarmRequest {
    #[prost(int32, tag = "1")]
    pub action: i32,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(int32, tag = "3")]
    pub kind: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Alarm {
    #[prost(uint64, tag = "1")]
    pub member_id: u64,
    #[prost(int32, tag = "2")]
    pub kind: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct AlarmAnswer {
    #[prost(message, repeated, tag = "2")]
    pub alarms: Vec<Alarm>,
}

/// What one member says of itself. The cluster's alarms are among its errors.
#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(int64, tag = "3")]
    pub size: i64,
    #[prost(uint64, tag = "4")]
    pub leader: u64,
    #[prost(string, repeated, tag = "8")]
    pub errors: Vec<String>,
    #[prost(int64, tag = "9")]
    pub size_in_use: i64,
    /// Zero before etcd 3.6.
    #[prost(int64, tag = "12")]
    pub quota: i64,
}

impl Status {
    pub fn is_full(&self) -> bool {
        self.errors.iter().any(|error| error.contains("NOSPACE"))
    }

    pub fn is_corrupt(&self) -> bool {
        self.errors.iter().any(|error| error.contains("CORRUPT"))
    }

    /// Where the member does not tell: the one that it is `said` to have, or else etcd's default.
    pub fn quota_or(&self, said: Option<i64>) -> i64 {
        if self.quota > 0 { self.quota } else { said.unwrap_or(2 << 30) }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct AuthStatus {
    #[prost(bool, tag = "2")]
    pub enabled: bool,
}

/// A request about one user or role.
#[derive(Clone, PartialEq, Message)]
pub struct Named {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct UserAdd {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub options: Option<UserOptions>,
}

#[derive(Clone, PartialEq, Message)]
pub struct UserOptions {
    #[prost(bool, tag = "1")]
    pub no_password: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct GrantRole {
    #[prost(string, tag = "1")]
    pub user: String,
    #[prost(string, tag = "2")]
    pub role: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct GrantPermission {
    #[prost(string, tag = "1")]
    pub role: String,
    #[prost(message, optional, tag = "2")]
    pub permission: Option<Permission>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Permission {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(bytes, tag = "2")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "3")]
    pub end: Vec<u8>,
}
