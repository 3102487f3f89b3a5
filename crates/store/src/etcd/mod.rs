//! A client for one member of an etcd cluster.

pub mod grpc;
pub mod messages;

use std::time::Duration;

use berth_api::address::HostPort;
use berth_api::connection::Tls;
use prost::Message;

use self::grpc::{Answers, Channel};
use self::messages::{
    ALARM_DEACTIVATE, ALARM_NO_SPACE, AlarmAnswer, AlarmRequest, Compact, Comparison, Member, MemberAdd, MemberId,
    MemberList, MemberListAnswer, NewWatch, Put, Range, RangeAnswer, Status, Transaction, TransactionPart,
    WatchRequest,
};
use crate::data::Duplex;
use crate::{Error, Result, tls, within};

const QUICK: Duration = Duration::from_secs(5);
/// For what goes through the whole database.
const SLOW: Duration = Duration::from_mins(2);

/// etcd allows 128, less the number of those that it is nested beside.
const PUTS_IN_A_TRANSACTION: usize = 100;

pub struct Client(Channel);

async fn dial(server: &HostPort, name: &str, tls: &Tls) -> Result<Box<dyn Duplex>> {
    let secure = async { tls::secure(tls::dial(server).await?, name, tls, b"h2").await };
    Ok(Box::new(within(QUICK, Box::pin(secure)).await?))
}

/// With the first member that answers.
pub async fn dial_any(servers: &[HostPort], tls: &Tls) -> Result<Box<dyn Duplex>> {
    let mut outcome = Err(Error::Unfit("no server is named".into()));
    for server in servers {
        outcome = dial(server, &server.host(), tls).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

impl Client {
    /// `name` is what the member's certificate must be for.
    pub async fn connect(server: &HostPort, name: &str, tls: &Tls) -> Result<Self> {
        Self::over(dial(server, name, tls).await?).await
    }

    /// For kine, which checks no credentials.
    pub async fn connect_locally(socket: &std::path::Path) -> Result<Self> {
        let open = async { tokio::net::UnixStream::connect(socket).await.map_err(Error::unreachable) };
        Self::over(within(QUICK, open).await?).await
    }

    pub(crate) async fn over(stream: impl Duplex + 'static) -> Result<Self> {
        within(QUICK, Box::pin(Channel::open(stream))).await.map(Self)
    }

    pub async fn status(&self) -> Result<Status> {
        self.call("Maintenance/Status", &()).await
    }

    /// Answers only while the cluster has a quorum, so the list is never stale.
    pub async fn members(&self) -> Result<Vec<Member>> {
        let answer: MemberListAnswer = self.call("Cluster/MemberList", &MemberList { linearizable: true }).await?;
        Ok(answer.members)
    }

    pub async fn add_learner(&self, peer_url: String) -> Result<()> {
        self.call("Cluster/MemberAdd", &MemberAdd { peer_urls: vec![peer_url], is_learner: true }).await
    }

    /// Refused until the learner has caught up.
    pub async fn promote(&self, id: u64) -> Result<()> {
        self.call("Cluster/MemberPromote", &MemberId { id }).await
    }

    pub async fn remove(&self, id: u64) -> Result<()> {
        self.call("Cluster/MemberRemove", &MemberId { id }).await
    }

    /// Only the leader can be asked.
    pub async fn hand_lead_to(&self, id: u64) -> Result<()> {
        self.call("Maintenance/MoveLeader", &MemberId { id }).await
    }

    /// This member serves nothing meanwhile.
    pub async fn defragment(&self) -> Result<()> {
        within(SLOW, self.0.call("Maintenance/Defragment", &())).await
    }

    /// Drops the history before `revision`.
    pub async fn compact(&self, revision: i64) -> Result<()> {
        let outcome = within(SLOW, self.0.call("KV/Compact", &Compact { revision, physical: true })).await;
        done_already(outcome, "has been compacted")
    }

    pub async fn clear_space_alarms(&self) -> Result<()> {
        let raised: AlarmAnswer = self.call("Maintenance/Alarm", &AlarmRequest::default()).await?;
        for alarm in raised.alarms.iter().filter(|alarm| alarm.kind == ALARM_NO_SPACE) {
            let request = AlarmRequest { action: ALARM_DEACTIVATE, member_id: alarm.member_id, kind: alarm.kind };
            self.call::<()>("Maintenance/Alarm", &request).await?;
        }
        Ok(())
    }

    pub async fn get(&self, key: &str) -> Result<RangeAnswer> {
        self.call("KV/Range", &Range { key: key.into(), end: Vec::new() }).await
    }

    pub async fn put(&self, key: &str, value: &str) -> Result<()> {
        self.call("KV/Put", &Put { key: key.into(), value: value.into(), lease: 0 }).await
    }

    /// Writes all or nothing.
    pub async fn fill_if_empty(&self, entries: &[(String, String)]) -> Result<()> {
        let put = |(key, value): &(String, String)| TransactionPart {
            put: Some(Put { key: key.clone().into(), value: value.clone().into(), lease: 0 }),
            ..TransactionPart::default()
        };
        let part = |some: &[_]| TransactionPart {
            nested: Some(Transaction { requests: some.iter().map(put).collect(), ..Transaction::default() }),
            ..TransactionPart::default()
        };
        let is_empty = Comparison { end: vec![0], ..Comparison::written_at(vec![0], 0) };
        let requests = entries.chunks(PUTS_IN_A_TRANSACTION).map(part).collect();
        self.call("KV/Txn", &Transaction { conditions: vec![is_empty], requests, otherwise: Vec::new() }).await
    }

    /// From `start` up to, but not including, `end`.
    pub async fn delete_range(&self, start: &str, end: &str) -> Result<()> {
        within(SLOW, self.0.call("KV/DeleteRange", &Range { key: start.into(), end: end.into() })).await
    }

    pub(crate) async fn watch(&self, watch: NewWatch) -> Result<Answers> {
        within(SLOW, self.0.subscribe("Watch/Watch", &WatchRequest { create: Some(watch) })).await
    }

    /// For a store that is busy with the caller's own work.
    pub(crate) async fn call_slowly<A: Message + Default>(&self, method: &str, request: &impl Message) -> Result<A> {
        within(SLOW, self.0.call(method, request)).await
    }

    pub(crate) async fn call<Answer: Message + Default>(&self, method: &str, request: &impl Message) -> Result<Answer> {
        within(QUICK, self.0.call(method, request)).await
    }
}

/// Takes a refusal with these words for a success.
pub(crate) fn done_already(outcome: Result<()>, words: &str) -> Result<()> {
    match outcome {
        Err(Error::Refused(why)) if why.contains(words) => Ok(()),
        outcome => outcome,
    }
}
