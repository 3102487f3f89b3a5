//! Long work. It runs in the console, apart from any request, so it goes on when its page is closed.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use berth_client::{Progress, Reporter, Target};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;

use crate::html::{Problem, Result};
use crate::visit::Visit;

/// Both for each user.
const MOST_RUNNING: usize = 32;
const MOST_KEPT: usize = 100;
const MOST_STEPS: usize = 500;
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone)]
pub struct Task {
    pub id: String,
    owner: String,
    pub title: String,
    /// The page of what it works on.
    pub subject: String,
    pub began: Timestamp,
    pub steps: Vec<Step>,
    pub end: Option<(Timestamp, Result<Outcome, String>)>,
}

#[derive(Clone)]
pub struct Step {
    pub text: String,
    /// Why a wait is not over yet.
    pub reason: Option<String>,
}

#[derive(Clone, Default)]
pub struct Outcome {
    /// The page of what it has made.
    pub subject: Option<String>,
    /// A tenant's name and a kubeconfig, until that is fetched.
    pub kubeconfig: Option<(String, String)>,
}

/// The oldest first.
#[derive(Clone, Default)]
pub struct Activity(watch::Sender<Vec<Task>>);

impl Activity {
    pub fn drop_old(&self) {
        let is_old = |(ended, _): &(Timestamp, _)| Timestamp::now().duration_since(*ended) > KEPT_FOR;
        self.0.send_if_modified(|tasks| tasks.extract_if(.., |task| task.end.as_ref().is_some_and(is_old)).count() > 0);
    }

    fn add(&self, task: Task) -> Result<()> {
        let has_room = self.0.send_if_modified(|tasks| {
            let own = || tasks.iter().enumerate().filter(|(_, other)| other.owner == task.owner);
            if own().filter(|(_, other)| other.end.is_none()).count() >= MOST_RUNNING {
                return false;
            }
            let ended = own().find(|(_, other)| other.end.is_some()).map(|(index, _)| index);
            if let Some(index) = ended.filter(|_| own().count() >= MOST_KEPT) {
                tasks.remove(index);
            }
            tasks.push(task);
            true
        });
        let full = || Problem::new(StatusCode::TOO_MANY_REQUESTS, format!("{MOST_RUNNING} of your tasks still run"));
        has_room.then_some(()).ok_or_else(full)
    }

    /// `change` returns whether it has changed anything.
    fn update(&self, id: &str, change: impl FnOnce(&mut Task) -> bool) {
        self.0.send_if_modified(|tasks| tasks.iter_mut().find(|task| task.id == id).is_some_and(change));
    }
}

impl Visit {
    /// Begins `work`, and leads to its page.
    pub fn start<F>(
        &self,
        title: String,
        (namespace, subject): (&str, String),
        work: impl FnOnce(Target) -> F,
    ) -> Result<Response>
    where
        F: Future<Output = anyhow::Result<Outcome>> + Send + 'static,
    {
        let (id, activity) = (berth_client::unique()? + &berth_client::unique()?, self.console.activity.clone());
        let (owner, began) = (self.session.user.clone(), Timestamp::now());
        activity.add(Task { id: id.clone(), owner, title, subject, began, steps: Vec::new(), end: None })?;
        let page = Redirect::to(&format!("/activity/{id}")).into_response();
        let reporter = Arc::new(Log { activity: activity.clone(), id: id.clone() });
        let (cluster, timeout) = (self.session.for_tasks.clone(), self.console.timeout);
        let work = Box::pin(work(Target { cluster, namespace: namespace.into(), timeout, reporter }));
        tokio::spawn(async move {
            let outcome = work.await.map_err(|error| format!("{error:#}"));
            activity.update(&id, |task| task.end.replace((Timestamp::now(), outcome)).is_none());
        });
        Ok(page)
    }

    /// Its user's, the newest first.
    pub fn tasks(&self) -> Vec<Task> {
        let mut all = self.console.activity.0.subscribe();
        let own = all.borrow_and_update().iter().rev().filter(|it| it.owner == self.session.user).cloned().collect();
        self.follow(all);
        own
    }

    pub fn take_kubeconfig(&self, id: &str) -> Option<(String, String)> {
        let mut taken = None;
        self.console.activity.update(id, |task| {
            if let Some((_, Ok(outcome))) = task.end.as_mut().filter(|_| task.owner == self.session.user) {
                taken = outcome.kubeconfig.take();
            }
            taken.is_some()
        });
        taken
    }
}

#[derive(Clone)]
struct Log {
    activity: Activity,
    id: String,
}

impl Log {
    /// Returns its place.
    fn add(&self, text: String, reason: Option<String>) -> usize {
        let mut place = 0;
        self.activity.update(&self.id, |task| {
            task.steps.pop_if(|last| last.text == text && last.reason.is_none());
            place = task.steps.len();
            task.steps.extend((place < MOST_STEPS).then_some(Step { text, reason }));
            true
        });
        place
    }
}

impl Reporter for Log {
    fn note(&self, line: &str) {
        self.add(line.to_owned(), None);
    }

    fn begin_wait(&self, goal: &str) -> Box<dyn Progress> {
        let goal = goal.trim_end_matches(berth_client::wait::GOES_ON);
        Box::new(Wait { place: self.add(format!("Wait for {goal}"), Some(String::new())), log: self.clone() })
    }
}

struct Wait {
    log: Log,
    place: usize,
}

impl Wait {
    fn set(&self, reason: Option<String>) {
        self.log.activity.update(&self.log.id, |task| {
            let step = task.steps.get_mut(self.place).filter(|step| step.reason != reason);
            step.map(|step| step.reason = reason).is_some()
        });
    }
}

impl Progress for Wait {
    fn show(&mut self, reason: String) {
        self.set(Some(reason));
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.set(None);
    }
}

/// For work that ends within its request.
pub struct Unheard;

impl Reporter for Unheard {
    fn note(&self, _: &str) {}

    fn begin_wait(&self, _: &str) -> Box<dyn Progress> {
        Box::new(Self)
    }
}

impl Progress for Unheard {
    fn show(&mut self, _: String) {}
}
