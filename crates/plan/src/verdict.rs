//! Why something is not so, and the conditions that say it.

use berth_api::Reason;
use berth_api::condition::{self, Condition};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// Messages quote logs and tenants' answers, which have no limit of their own.
const LONGEST_MESSAGE: usize = 2048;

/// A message must not change while its cause does not, or every look at it would write the status.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: shorten(message.into(), LONGEST_MESSAGE) }
    }
}

/// Leaves out the middle of a long message, since Kubernetes names the field, then quotes the value, then says why.
pub fn shorten(mut message: String, longest: usize) -> String {
    if message.len() > longest {
        let (head, tail) = (longest * 2 / 3, message.len() - longest / 3);
        message.replace_range(message.floor_char_boundary(head)..message.ceil_char_boundary(tail), "…");
    }
    message
}

pub type Verdict = Result<(), Cause>;

/// What another controller has reported.
pub fn of(condition: &Condition) -> Verdict {
    let cause = || Cause::new(Reason::of(condition).unwrap_or(Reason::Waiting), &condition.message);
    if condition.status == "True" { Ok(()) } else { Err(cause()) }
}

/// `Ready` first.
pub(crate) fn sorted(mut list: Vec<Condition>) -> Vec<Condition> {
    list.sort_by_key(|condition| (condition.type_ != condition::READY, condition.type_.clone()));
    list
}

/// A resource's conditions. Those that are not set again keep what they last said.
pub struct Conditions {
    list: Vec<Condition>,
    previous: Vec<Condition>,
    generation: Option<i64>,
    now: Timestamp,
}

impl Conditions {
    pub fn new(previous: &[Condition], generation: Option<i64>, now: Timestamp) -> Self {
        Self { list: previous.to_vec(), previous: previous.to_vec(), generation, now }
    }

    pub fn set(&mut self, kind: &str, verdict: Verdict) {
        match verdict {
            Ok(()) => self.put(kind, true, kind, ""),
            Err(cause) => self.put(kind, false, cause.reason.as_str(), &cause.message),
        }
    }

    /// `None` removes the condition.
    pub fn set_if_relevant(&mut self, kind: &str, verdict: Option<Verdict>) {
        match verdict {
            Some(verdict) => self.set(kind, verdict),
            None => self.remove(kind),
        }
    }

    /// Repeats what another resource says, once it has said anything.
    pub fn mirror(&mut self, kind: &str, other: Option<&Condition>) {
        match other {
            Some(other) if other.status == "True" => self.set(kind, Ok(())),
            Some(other) => self.put(kind, false, &other.reason, &other.message),
            None => self.put(kind, false, Reason::Starting.as_str(), "Berth has only just begun"),
        }
    }

    /// For a condition that says what is going on, and needs no cause when it is false.
    pub fn flag(&mut self, kind: &str, holds: bool) {
        self.put(kind, holds, &format!("{}{kind}", if holds { "" } else { "Not" }), "");
    }

    /// Sets `kind` to the first of `parts` that is false, or to true if all are.
    pub fn sum_up(&mut self, kind: &str, parts: &[&str]) {
        let first_fault = parts.iter().find_map(|part| match condition::find(&self.list, part) {
            Some(found) if found.status == "True" => None,
            Some(found) => Some((found.reason.clone(), found.message.clone())),
            None => Some((Reason::Starting.to_string(), "the operator is making its first checks".into())),
        });
        match first_fault {
            Some((reason, message)) => self.put(kind, false, &reason, &message),
            None => self.set(kind, Ok(())),
        }
    }

    pub fn remove(&mut self, kind: &str) {
        self.list.retain(|condition| condition.type_ != kind);
    }

    pub fn is_true(&self, kind: &str) -> bool {
        condition::is_true(&self.list, kind)
    }

    pub fn to_list(&self) -> Vec<Condition> {
        sorted(self.list.clone())
    }

    fn put(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        let status = if holds { "True" } else { "False" };
        let unchanged = condition::find(&self.previous, kind).filter(|previous| previous.status == status);
        let whole_second = Timestamp::from_second(self.now.as_second()).unwrap_or(self.now);
        let last_transition_time = unchanged.map_or(Time(whole_second), |it| it.last_transition_time.clone());
        self.remove(kind);
        self.list.push(Condition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: self.generation,
            last_transition_time,
        });
    }
}
