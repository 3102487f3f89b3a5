//! The real reason why a workload's pods are not running.

use berth_api::Reason;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Event, PersistentVolumeClaim, Pod};
use serde_json::Value;

use crate::objects::{PodExt, Typed, Workload, text};
use crate::verdict::Cause;

/// Fewer are usual while a datastore is away or a node is busy.
const MANY_RESTARTS: i32 = 3;
/// A busy kubelet gives up on a mount once or twice, while it waits for its own cache.
const MANY_CACHE_TIMEOUTS: i32 = 3;
/// The kubelet, too, forgets the restarts of a container that has run this long.
const LONG_RUN: SignedDuration = SignedDuration::from_mins(10);
const MARGIN: SignedDuration = SignedDuration::from_secs(10);

/// What is known of one workload.
pub struct Evidence<'a> {
    /// Its name for people, such as "the control plane".
    pub what: &'a str,
    pub workload: Option<Workload>,
    pub pods: Vec<&'a Pod>,
    pub claims: Vec<PersistentVolumeClaim>,
    /// Warnings, about these and other objects.
    pub events: &'a [Event],
}

impl<'a> Evidence<'a> {
    pub fn of_pod(what: &'a str, pod: Option<&'a Pod>, events: &'a [Event]) -> Self {
        Self { what, workload: None, pods: pod.into_iter().collect(), claims: Vec::new(), events }
    }

    /// What stands in the way, if more than time does.
    pub fn fault(&self) -> Option<Cause> {
        let mut waiting: Vec<_> = self.pods.iter().filter(|pod| !pod.is_ready() && !pod.is_deleted()).collect();
        waiting.sort_by_key(|pod| (pod.created_at(), pod.name()));
        let of_pods = waiting.iter().rev().find_map(|pod| self.pod_fault(pod));
        of_pods.or_else(|| self.refusal())
    }

    pub fn cause(&self) -> Cause {
        self.fault().unwrap_or_else(|| Cause::new(Reason::Starting, format!("{} is starting", self.what)))
    }

    fn pod_fault(&self, pod: &Pod) -> Option<Cause> {
        if let Some(cause) = pod.container_statuses().filter(|status| !status.ready).find_map(container_fault) {
            return Some(cause);
        }
        if let Some(scheduled) = pod.condition("PodScheduled").filter(|it| it.status == "False") {
            let no_node = || format!("no node can take a pod of {}: {}", self.what, said(scheduled.message.as_ref()));
            return Some(self.pending_claim().unwrap_or_else(|| Cause::new(Reason::Unschedulable, no_node())));
        }
        if pod.phase() == "Failed" {
            let why = said(pod.status.as_ref()?.message.as_ref());
            return Some(Cause::new(Reason::PodFailed, format!("pod {}: {why}", pod.name())));
        }
        let never_ran = pod.container_statuses().all(|status| status.container_id.is_none());
        let warning = self.warning(pod.metadata.uid.as_ref()).filter(|_| never_ran)?;
        let (reason, why) = (said(warning.reason.as_ref()), said(warning.message.as_ref()));
        let blocks = ["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"].contains(&reason);
        blocks.then(|| Cause::new(Reason::PodBlocked, format!("pod {} cannot start: {why}", pod.name())))
    }

    fn pending_claim(&self) -> Option<Cause> {
        let claim = self.claims.iter().find(|it| it.status.iter().any(|it| it.phase.as_deref() == Some("Pending")))?;
        let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_ref());
        let why = match (self.warning(claim.metadata.uid.as_ref()), class) {
            (Some(warning), _) => said(warning.message.as_ref()).to_owned(),
            (None, Some(class)) => format!("storage class {class:?} has not made a volume for it"),
            (None, None) => "the cluster has no default storage class; add one, or set storageClassName".to_owned(),
        };
        Some(Cause::new(Reason::ClaimPending, format!("PVC {} is pending: {why}", claim.name())))
    }

    fn refusal(&self) -> Option<Cause> {
        let workload = self.workload.as_ref()?;
        let is_short = usize::try_from(workload.wanted).is_ok_and(|wanted| wanted > self.pods.len());
        // A StatefulSet has no condition for this, and its event outlasts the fault.
        let event =
            self.warning(workload.uid.as_ref()).filter(|it| is_short && said(it.reason.as_ref()) == "FailedCreate");
        let message = workload.failure.as_deref().or_else(|| event?.message.as_deref())?;
        let why = message.split_once(" is forbidden: ").map_or(message, |(_, why)| why);
        let reason = if why.contains("quota") { Reason::QuotaExceeded } else { Reason::PodRefused };
        Some(Cause::new(reason, format!("the namespace refuses a pod of {}: {why}", self.what)))
    }

    fn warning(&self, uid: Option<&String>) -> Option<&Event> {
        let about = self.events.iter().filter(|event| event.involved_object.uid.as_ref() == uid);
        about.filter(|event| !is_passing(event)).max_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0))
    }
}

/// Whether the next try usually succeeds, with nobody's help.
fn is_passing(warning: &Event) -> bool {
    let says = |words| said(warning.message.as_ref()).contains(words);
    let is_slow_cache = says("failed to sync secret cache") || says("failed to sync configmap cache");
    says("the object has been modified") || (is_slow_cache && warning.count < Some(MANY_CACHE_TIMEOUTS))
}

fn said(words: Option<&String>) -> &str {
    words.map_or("", String::as_str)
}

/// The pod's containers that have often restarted, and have not yet clearly outlasted their last, short run. Such a pod
/// can look ready for most of the time.
pub fn restarting(pod: &Pod, now: Timestamp) -> impl Iterator<Item = (&str, Cause)> {
    pod.container_statuses().filter(|status| status.restart_count >= MANY_RESTARTS).filter_map(move |status| {
        let end = last_end(status)?;
        let lasted = end.finished_at.as_ref()?.0.duration_since(end.started_at.as_ref()?.0);
        let runs_since = status.state.as_ref().and_then(|state| state.running.as_ref()?.started_at.as_ref());
        let has_recovered = runs_since.is_some_and(|since| now.duration_since(since.0) > lasted + lasted / 4 + MARGIN);
        // The end of the log of a program that was told to stop is about something else.
        let why = if said(end.reason.as_ref()) != "OOMKilled" && [0, 137, 143].contains(&end.exit_code) {
            "it was stopped, as when it fails its liveness probe; see the pod's Events".to_owned()
        } else {
            why(end)
        };
        let container = status.name.as_str();
        let cause =
            Cause::new(Reason::Restarting, format!("{container} of pod {} keeps restarting: {why}", pod.name()));
        (lasted < LONG_RUN && !has_recovered).then_some((container, cause))
    })
}

pub(crate) fn last_end(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.state.iter().chain(&status.last_state).find_map(|state| state.terminated.as_ref())
}

fn why(end: &ContainerStateTerminated) -> String {
    let message = said(end.message.as_ref());
    // The second is how runc reports a container that met its limit before its program began.
    if said(end.reason.as_ref()) == "OOMKilled" || message.contains("OOM-killed") {
        "it ran out of memory; raise its limit".to_owned()
    } else {
        complaint(message).unwrap_or_else(|| format!("it exited with code {}", end.exit_code))
    }
}

fn container_fault(status: &ContainerStatus) -> Option<Cause> {
    let waiting = status.state.as_ref().and_then(|state| state.waiting.clone()).unwrap_or_default();
    let (container, message) = (&status.name, said(waiting.message.as_ref()));
    match said(waiting.reason.as_ref()) {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            let why = message.split_once("ErrImagePull: ").map_or(message, |(_, why)| why);
            Some(Cause::new(Reason::ImageNotPulled, format!("image {} cannot be pulled: {why}", status.image)))
        }
        "CreateContainerConfigError" | "CreateContainerError" => {
            Some(Cause::new(Reason::ContainerRefused, format!("{container} cannot start: {message}")))
        }
        _ => Some(Cause::new(Reason::ContainerFailed, format!("{container} failed: {}", why(last_end(status)?)))),
    }
}

/// The line of a log's tail that says why the program gave up, without its time.
fn complaint(log: &str) -> Option<String> {
    let lines = || log.lines().rev().map(str::trim).filter(|line| !line.is_empty() && !line.contains("\"auditID\""));
    let telling = |line: &&str| {
        let starts = ["Error: ", "error: ", "panic: ", "flag provided but not defined", "invalid value"];
        starts.iter().any(|start| line.starts_with(start))
            || line.contains("\"command failed\"")
            || line.contains(r#""level":"fatal""#)
    };
    let line = lines().find(telling).or_else(|| lines().next())?;
    if let Ok(entry) = serde_json::from_str::<Value>(line)
        && let Some(message) = entry["msg"].as_str()
    {
        // As etcd names it, and as Kubernetes does.
        let error = entry.get("error").unwrap_or(&entry["err"]);
        return Some(format!("{message} {}", text(error)).trim_end().to_owned());
    }
    let is_klog =
        line.starts_with(['I', 'W', 'E', 'F']) && line.get(1..5).is_some_and(|day| day.parse::<u16>().is_ok());
    let line = line.split_once("] ").filter(|_| is_klog).map_or(line, |(_, rest)| rest);
    Some(
        line.trim_start_matches("Error: ")
            .trim_start_matches("error: ")
            .trim_start_matches("\"command failed\" err=")
            .to_owned(),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_slow_cache_of_the_kubelet_is_a_fault_only_if_it_lasts() {
        let pod = Pod::from_json(&json!({ "metadata": { "name": "etcd", "uid": "1" } })).unwrap();
        let reason = |message, count| {
            let event = json!({ "metadata": {}, "involvedObject": { "uid": "1" }, "reason": "FailedMount", "message": message, "count": count });
            Evidence::of_pod("etcd", Some(&pod), &[serde_json::from_value(event).unwrap()]).cause().reason
        };
        let slow = "MountVolume.SetUp failed: failed to sync secret cache: timed out waiting for the condition";
        assert_eq!([reason(slow, 1), reason(slow, 3)], [Reason::Starting, Reason::PodBlocked]);
        assert_eq!(reason("MountVolume.SetUp failed: secret \"keys\" not found", 1), Reason::PodBlocked);
    }

    #[test]
    fn finds_the_complaint_among_other_lines() {
        for (log, expected) in [
            ("Error: unknown flag: --nope\n\nUsage:\n  --v Level\n", "unknown flag: --nope"),
            (
                "I0101 1 a.go:1] hello\nE0101 10:00:00.1 1 run.go:72] \"command failed\" err=\"bad mode\"\n",
                "\"bad mode\"",
            ),
            (
                r#"{"level":"fatal","ts":"now","msg":"discovery failed","error":"no space"}"#,
                "discovery failed no space",
            ),
            (r#"{"ts":1,"msg":"command failed","err":"bad mode"}"#, "command failed bad mode"),
            ("one\ntwo [a] b\n", "two [a] b"),
        ] {
            assert_eq!(complaint(log).as_deref(), Some(expected));
        }
        assert_eq!(complaint("\n"), None);
    }
}
