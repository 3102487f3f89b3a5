//! Operations from their start to their end, on nodes that fail, under a user who pauses, and an operator that dies.

use std::collections::BTreeMap;

use berth_api::Operation;
use berth_api::operation::{Phase, Request, TaskPhase};
use berth_api::settings::Settings;
use berth_api::version::Version;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::agent::Agent;
use super::progress::{Controls, Progress, Seen, State};
use super::runbook::{CONTROL_PLANE_LABEL, Candidate, Runbook, Site};
use super::status;
use crate::render::images::ImageSource;
use crate::tests::api::typed;
use crate::tests::snapshots::manifests;
use crate::verdict::Cause;

/// Nodes whose names begin with `c` are of the control plane, and those with `v` are virtual.
fn site(api: u32, nodes: &[(&str, u32)]) -> Site {
    let node = |(name, minor): &(&str, u32)| {
        let role = name.starts_with('c').then(|| (CONTROL_PLANE_LABEL.to_owned(), String::new()));
        let pool = name.starts_with('v').then(|| ("berth.dev/pool".to_owned(), "pods".to_owned()));
        let labels = role.into_iter().chain(pool).chain([("name".to_owned(), (*name).to_owned())]).collect();
        Candidate { name: (*name).to_owned(), labels, kubelet: Some(Version { minor: *minor, patch: 0 }) }
    };
    let api = Version { minor: api, patch: 0 };
    Site { nodes: nodes.iter().map(node).collect(), api, virtual_pools: vec!["pods".into()] }
}

fn fix(spec: Value, site: &Site) -> Result<Runbook, Cause> {
    Runbook::fix(&serde_json::from_value(spec).unwrap(), site, "registry.test/berth:1", Timestamp::UNIX_EPOCH)
}

struct World {
    runbook: Runbook,
    progress: Progress,
    controls: Controls,
    now: Timestamp,
    /// What came of each order that was carried out, by group, node and id. An agent keeps this, and answers from it.
    outcomes: BTreeMap<(usize, String, String), Seen>,
    /// By group and node, the steps that have succeeded, in their order.
    passed: BTreeMap<(usize, String), Vec<usize>>,
}

#[derive(Clone, Debug)]
enum Event {
    /// Steps end well, fail or go on, by the digits of this number.
    Reconcile {
        luck: u32,
        is_stored: bool,
    },
    Pause(bool),
    Ask(Request),
    Cancel,
}

impl World {
    fn new(runbook: Runbook, is_controlled: bool) -> Self {
        let (progress, controls) = (Progress::default(), Controls { is_controlled, ..Controls::default() });
        Self { runbook, progress, controls, now: Timestamp::UNIX_EPOCH, outcomes: [].into(), passed: [].into() }
    }

    fn apply(&mut self, event: &Event) {
        self.now += SignedDuration::from_secs(30);
        match *event {
            Event::Reconcile { luck, is_stored } => self.reconcile(luck, is_stored),
            Event::Pause(paused) => self.controls.paused = paused,
            Event::Ask(request) => drop(self.controls.requests.insert(request, self.now.to_string())),
            Event::Cancel => self.controls.cancelled = true,
        }
    }

    fn reconcile(&mut self, mut luck: u32, is_stored: bool) {
        let (before, mut seen) = (&self.progress, BTreeMap::new());
        for task in &before.tasks {
            let order = (before.node_group, task.node.clone(), task.order_id());
            let outcome = match (task.state, self.outcomes.get(&order), luck % 8) {
                (_, None, 5 | 6) | (State::Failed, None, 1..) => Seen::Pending("busy".into()),
                (State::Running | State::Failed, Some(known), _) => known.clone(),
                (State::Running, None, 7) => {
                    self.outcomes.entry(order).or_insert(Seen::Failed("broken".into())).clone()
                }
                // A step that was given up on may still end well.
                (State::Running | State::Failed, None, _) => {
                    let passed = self.passed.entry((before.node_group, task.node.clone())).or_default();
                    assert!(passed.last() < Some(&task.step), "{task:?} repeats a step of {passed:?}");
                    passed.push(task.step);
                    self.outcomes.entry(order).or_insert(Seen::Done(None)).clone()
                }
                _ => Seen::Done(None),
            };
            seen.insert(task.node.clone(), outcome);
            luck /= 8;
        }
        let mut after = before.clone();
        after.advance(&self.runbook, &self.controls, &seen, self.now);
        self.check(&after);
        if is_stored {
            self.progress = serde_json::from_value(json!(after)).unwrap();
        }
    }

    fn check(&self, after: &Progress) {
        let (before, controls) = (&self.progress, &self.controls);
        let is_asked = |request| controls.requests.get(&request) != before.heard.get(&request);
        let has_failed = after.tasks.iter().any(|task| task.state == State::Failed);
        let is_stopped = controls.paused || controls.cancelled || has_failed;
        for task in &after.tasks {
            assert!(after.tasks.len() <= usize::from(self.runbook.node_groups[after.node_group].pace.concurrency));
            let old = before.tasks.iter().find(|old| old.node == task.node && before.node_group == after.node_group);
            assert!(old.is_some() || !is_stopped, "{task:?} began");
            let went_on = old.is_some_and(|old| old.state == State::Running && old.order_id() == task.order_id());
            if task.state == State::Running && !went_on {
                assert!(!is_stopped && (!controls.is_controlled || is_asked(Request::Resume)), "{task:?} went ahead");
            }
            if old.is_some_and(|old| old.state == State::Failed) && task.state != State::Failed {
                let order = (
                    before.node_group,
                    task.node.clone(),
                    old.map(super::progress::Task::order_id).unwrap_or_default(),
                );
                let has_ended = self.outcomes.get(&order) == Some(&Seen::Done(None));
                assert!(
                    has_ended || controls.cancelled || Request::ALL[1..].iter().copied().any(is_asked),
                    "{task:?} recovered"
                );
            }
        }
    }

    fn status(&self) -> berth_api::operation::OperationStatus {
        status::draw(&self.runbook, &self.progress, &self.controls, self.now).0
    }
}

const GOOD_RECONCILE: Event = Event::Reconcile { luck: 0, is_stored: true };

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        300 => (any::<u32>(), prop::bool::weighted(0.8)).prop_map(|(luck, is_stored)| Event::Reconcile { luck, is_stored }),
        20 => prop::bool::weighted(0.3).prop_map(Event::Pause),
        120 => prop::sample::select(&Request::ALL).prop_map(Event::Ask),
        1 => Just(Event::Cancel),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn no_step_is_repeated_or_goes_unbidden_and_all_comes_to_an_end(
        events in prop::collection::vec(event(), 0..200),
        concurrency in 1..4_u16,
        is_controlled in any::<bool>(),
    ) {
        let site = site(34, &["c1", "c2", "w1", "w2", "w3", "w4"].map(|name| (name, 34)));
        let spec = json!({ "reboot": { "concurrency": concurrency, "pause": "1m", "timeout": "2m" } });
        let mut world = World::new(fix(spec, &site).unwrap(), is_controlled);
        let calm = [Event::Pause(false), Event::Ask(Request::Retry), Event::Ask(Request::Resume), GOOD_RECONCILE];
        for event in events.iter().chain(calm.iter().cycle().take(600)) {
            if world.progress.finished_at.is_none() {
                world.apply(event);
            }
        }
        let status = world.status();
        prop_assert!(world.progress.tasks.is_empty() && status.phase.is_some_and(Phase::is_final), "{status:?}");
        prop_assert!(world.controls.cancelled || status.progress.as_deref() == Some("6/6"));
        for task in status.tasks.iter().filter(|task| task.phase == TaskPhase::Succeeded) {
            let passed = world.passed.get(&(usize::from(task.group == "workers"), task.node.clone()));
            prop_assert_eq!(passed.map_or(0, Vec::len) + task.skipped_steps.len(), 5);
        }
    }
}

#[test]
fn a_thousand_nodes_keep_the_progress_and_the_status_small() {
    let names: Vec<_> = (0..1000).map(|number| format!("worker-{number:04}.rack.example.com")).collect();
    let site = site(34, &names.iter().map(|name| (&**name, 33)).collect::<Vec<_>>());
    let mut world =
        World::new(fix(json!({ "upgrade": { "version": "v1.34.3", "concurrency": 100 } }), &site).unwrap(), false);
    for _ in 0..120 {
        world.apply(&GOOD_RECONCILE);
        assert!(json!([world.progress, world.status()]).to_string().len() < 128 << 10);
    }
    assert_eq!(world.status().progress.as_deref(), Some("1000/1000"));
}

#[test]
fn nodes_begin_only_in_the_window_and_after_the_pause() {
    let pace = json!({ "window": { "start": "00:10", "end": "00:15" }, "pause": "2m" });
    let mut world = World::new(fix(json!({ "reboot": pace }), &site(34, &[("w1", 34), ("w2", 34)])).unwrap(), false);
    (0..100).for_each(|_| world.apply(&GOOD_RECONCILE));
    let (status, verdict) = status::draw(&world.runbook, &world.progress, &world.controls, world.now);
    // The second would have begun in time, but for the pause.
    assert_eq!(status.tasks.iter().map(|it| it.started_at.as_second()).collect::<Vec<_>>(), [600]);
    assert_eq!(verdict.unwrap_err().message, "the next node may begin at 1970-01-02T00:10:00Z");
}

#[test]
fn an_upgrade_takes_the_control_plane_first_and_only_machines_that_need_it() {
    let site = site(33, &[("w2", 34), ("c2", 33), ("w1", 33), ("c1", 33), ("c3", 33), ("v1", 33)]);
    let node_groups = fix(json!({ "upgrade": { "version": "v1.34.0", "concurrency": 5 } }), &site).unwrap().node_groups;
    let outline =
        node_groups.iter().map(|it| format!("{} {:?} by {}", it.nodes.join(" "), it.shown[3], it.pace.concurrency));
    assert_eq!(outline.collect::<Vec<_>>(), ["c1 UpgradeApply by 1", "c2 c3 UpgradeNode by 1", "w1 UpgradeNode by 5"]);
}

#[test]
fn bad_versions_and_skew_are_refused() {
    let only = |names: &[&str]| json!({ "matchExpressions": [{ "key": "name", "operator": "In", "values": names }] });
    for (minor, selector, oldest, words) in [
        (33, json!({}), 34, "cannot go back"),
        (36, json!({}), 34, "skips a minor"),
        (35, json!({}), 31, "w1 (v1.31.0) would be too old"),
        (35, only(&["w1"]), 34, "newer than the control plane, which runs v1.34.0"),
        (35, only(&["c1", "w1"]), 34, "newer than the control plane on c2"),
    ] {
        let spec = json!({ "upgrade": { "version": format!("v1.{minor}.1"), "selector": selector } });
        let message = fix(spec, &site(34, &[("c1", 34), ("c2", 34), ("w1", oldest)])).unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn the_agent_of_a_task() {
    let spec = json!({ "cluster": "demo", "upgrade": { "version": "v1.34.3" } });
    let metadata = json!({ "name": "spring", "namespace": "team", "labels": { "ticket": "a" } });
    let operation: Operation = serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
    let mut world = World::new(fix(spec, &site(34, &[("w1", 33)])).unwrap(), false);
    (0..2).for_each(|_| world.apply(&GOOD_RECONCILE));
    let (agent, settings) =
        (Agent::of(&operation, &world.runbook, 0, &world.progress.tasks[0]).unwrap(), Settings::default());
    let node = json!({ "status": { "nodeInfo": { "architecture": "arm64" } } });
    let pod = agent.pod(&typed(&node), &settings, &ImageSource::new(&settings)).unwrap();
    insta::assert_snapshot!("agent", manifests(agent.objects().iter().chain([&pod])));
}
