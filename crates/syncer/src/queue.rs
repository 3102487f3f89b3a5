//! Which item is next. One is never worked on twice at once, and one that fails is tried again ever more slowly.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::Item;
use crate::cache::lock;

const AT_ONCE: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

pub enum Outcome {
    Done,
    Again(Duration),
    Failed,
}

#[derive(Default)]
pub struct Queue {
    ready: Mutex<BTreeSet<Item>>,
    added: Notify,
    has_been_empty: AtomicBool,
}

impl Queue {
    pub fn add(&self, items: impl IntoIterator<Item = Item>) {
        let items: Vec<_> = items.into_iter().collect();
        lock(&self.ready).extend(items);
        self.added.notify_one();
    }

    /// Whether all that was there at the start has been taken up.
    pub fn has_caught_up(&self) -> bool {
        self.has_been_empty.load(Ordering::Relaxed)
    }

    pub async fn run<F: Future<Output = Outcome>>(&self, work: impl Fn(Item) -> F) -> Infallible {
        let (mut tasks, mut running) = (FuturesUnordered::new(), BTreeSet::new());
        let (mut later, mut pauses) = (BTreeMap::<Item, Instant>::new(), BTreeMap::new());
        loop {
            let now = Instant::now();
            lock(&self.ready).extend(later.extract_if(.., |_, time| *time <= now).map(|(item, _)| item));
            while running.len() < AT_ONCE {
                let Some(item) = lock(&self.ready).extract_if(.., |item| !running.contains(item)).next() else {
                    self.has_been_empty.store(true, Ordering::Relaxed);
                    break;
                };
                later.remove(&item);
                running.insert(item.clone());
                let outcome = Box::pin(work(item.clone()));
                tasks.push(async move { (outcome.await, item) });
            }
            let next = later.values().min().copied();
            tokio::select! {
                Some((outcome, item)) = tasks.next() => {
                    running.remove(&item);
                    let last = pauses.remove(&item);
                    let pause = match outcome {
                        Outcome::Done => continue,
                        Outcome::Again(pause) => pause,
                        Outcome::Failed => *pauses.entry(item.clone()).or_insert(last.map_or(FIRST_PAUSE, |it: Duration| LONGEST_PAUSE.min(it * 2))),
                    };
                    later.insert(item, Instant::now() + pause);
                }
                () = self.added.notified() => {}
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
            }
        }
    }
}
