//! Keeps writing to a tenant while a test disturbs it, and then checks that no acknowledged write was lost.

mod client;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use berth_plan::objects::{name, text};
use serde_json::json;

use self::client::{CUT, Client};
use crate::{Kubectl, eventually};

const LABEL: &str = "e2e.berth.dev/writer";
const PAUSE: Duration = Duration::from_millis(200);
const REQUEST_DEADLINE: Duration = Duration::from_secs(20);
const MOST_WRITES: usize = 10_000;

/// Creates one ConfigMap after another in the namespace `default`. Stops when it is dropped.
pub struct Writer {
    kubectl: Kubectl,
    id: String,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Result<()>>>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    tally: Mutex<Tally>,
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// The name of each acknowledged write, and the uid that the API gave it.
    pub acknowledged: BTreeMap<String, String>,
    /// When each failed request was sent, counted from the start, and why it failed.
    pub failures: Vec<String>,
    /// The longest time between two acknowledgements.
    pub longest_gap: Duration,
}

impl Tally {
    /// A gateway cannot see requests inside TLS, so one that stops may cut off the write that is under way.
    /// Any other failure is an error, such as that of a new connection.
    pub fn check_after_stopping_gateways(&self, stopped: usize) -> Result<()> {
        let only_cut = self.failures.iter().all(|failure| failure.contains(CUT));
        ensure!(only_cut && self.failures.len() <= stopped, "{:#?}", self.failures);
        Ok(())
    }
}

impl Writer {
    /// Returns once a write has been acknowledged. The kubeconfig's file is read again whenever it changes.
    pub fn start(kubectl: &Kubectl) -> Result<Self> {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let id = format!("w{}-{}", std::process::id(), STARTED.fetch_add(1, Ordering::Relaxed));
        let shared = Arc::<Shared>::default();
        let work = write(kubectl.kubeconfig.clone(), id.clone(), shared.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = Some(std::thread::spawn(move || runtime.block_on(work)));
        let writer = Self { kubectl: kubectl.within("default"), id, shared, thread };
        writer.wait_for_writes()?;
        Ok(writer)
    }

    pub fn tally(&self) -> Tally {
        self.shared.tally().clone()
    }

    /// Waits for a few more acknowledgements, which shows that the tenant takes writes now.
    pub fn wait_for_writes(&self) -> Result<()> {
        let wanted = self.shared.tally().acknowledged.len() + 3;
        eventually(|| {
            let tally = self.shared.tally();
            ensure!(tally.acknowledged.len() >= wanted, "no write is acknowledged: {:?}", tally.failures.last());
            Ok(())
        })
    }

    /// Checks that the tenant takes writes and holds all that it has acknowledged, and goes on writing.
    pub fn check(&self, step: &str) -> Result<Tally> {
        self.wait_for_writes()?;
        let tally = self.tally();
        let stored = eventually(|| self.kubectl.list(&format!("configmaps -l {LABEL}={}", self.id)))?;
        let whole = stored.iter().filter(|it| it["data"]["name"] == name(it));
        let stored: BTreeMap<_, _> = whole.map(|it| (name(it), text(&it["metadata"]["uid"]))).collect();
        let is_lost = |(name, uid): &(&String, &String)| stored.get(name.as_str()) != Some(&uid.as_str());
        let lost: Vec<_> = tally.acknowledged.iter().filter(is_lost).map(|(name, _)| name).collect();
        ensure!(lost.is_empty(), "{step}: {} acknowledged writes are lost: {lost:?}", lost.len());
        let (acknowledged, failed, gap) = (tally.acknowledged.len(), tally.failures.len(), tally.longest_gap);
        eprintln!(
            "{step}: so far {acknowledged} writes acknowledged, none lost, {failed} failed, longest gap {gap:.1?}"
        );
        Ok(tally)
    }

    /// The same check, and then it stops.
    pub fn finish(mut self, step: &str) -> Result<Tally> {
        let tally = self.check(step);
        self.stop().and(tally)
    }

    fn stop(&mut self) -> Result<()> {
        self.shared.stop.store(true, Ordering::Relaxed);
        self.thread.take().map_or(Ok(()), |thread| thread.join().map_err(|_| anyhow!("the writer panicked"))?)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

impl Shared {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn write(kubeconfig: PathBuf, id: String, shared: Arc<Shared>) -> Result<()> {
    let (began, mut last, mut client) = (Instant::now(), None::<Instant>, Client::new(kubeconfig));
    for number in (0..MOST_WRITES).take_while(|_| !shared.stop.load(Ordering::Relaxed)) {
        let (name, sent) = (format!("{id}-{number}"), began.elapsed());
        let object = json!({ "metadata": { "name": name, "labels": { LABEL: id } }, "data": { "name": name } });
        match tokio::time::timeout(REQUEST_DEADLINE, client.create(&object)).await {
            Ok(Ok(uid)) => {
                let mut tally = shared.tally();
                tally.acknowledged.insert(name, uid);
                let gap = last.replace(Instant::now()).map(|last| last.elapsed());
                tally.longest_gap = tally.longest_gap.max(gap.unwrap_or_default());
            }
            Ok(Err(error)) => shared.tally().failures.push(format!("at {sent:.1?}: {error:#}")),
            Err(_) => shared.tally().failures.push(format!("at {sent:.1?}: no answer in {REQUEST_DEADLINE:?}")),
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}
