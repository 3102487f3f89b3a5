//! Light sleep: stops the pod's other processes, and lets them go on.
//!
//! An elected program exits if ten seconds pass during one renewal of its Lease, but not if they pass between two. So
//! each is stopped just after a renewal, and one that stands by goes on only once the leader has renewed again.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_api::roles::{ELECTED, POD_NAME_VARIABLE, port};
use futures::future::join_all;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{Api, Client};
use nix::sys::signal::Signal::{self, SIGCONT, SIGSTOP};
use nix::unistd::Pid;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::api_server::ApiServer;
use crate::liveness::Programs;

/// A user waits for the end of a suspension, and nobody for its beginning.
const POLL_FOR_END: Duration = Duration::from_millis(20);
const POLL_FOR_BEGINNING: Duration = Duration::from_millis(500);
const POLL_FOR_RESTARTS: Duration = Duration::from_secs(2);
const LEASE_POLL: Duration = Duration::from_millis(100);
/// Renewals come every two seconds, if there is an election at all.
const RENEWAL_DEADLINE: Duration = Duration::from_secs(5);
/// For the program to hear that its renewal was taken.
const TIME_TO_HEAR: Duration = Duration::from_millis(400);
/// Longer than a pod's grace period.
const TIME_TO_END: Duration = Duration::from_mins(1);
const PROGRAMS: [(&str, u16); 3] =
    [("kube-apiserver", port::API), (ELECTED[0], port::CONTROLLER_MANAGER), (ELECTED[1], port::SCHEDULER)];
/// kine may hold locks in a database that others share, and the kubelet probes Konnectivity's server itself.
const LEFT_RUNNING: [&str; 2] = ["kine", "proxy-server"];
/// Of a process's name, the kernel keeps this much.
const NAME_LENGTH: usize = 15;

#[derive(Clone, Default)]
pub struct Suspension {
    is_on: watch::Sender<bool>,
    put_off_until: watch::Sender<Option<Instant>>,
}

impl Suspension {
    pub fn is_on(&self) -> bool {
        *self.is_on.borrow()
    }

    pub async fn until(&self, is_on: bool) {
        // The sender is `self`'s own, so this cannot fail.
        let _ = self.is_on.subscribe().wait_for(|now| *now == is_on).await;
    }

    /// For a pod that is about to end.
    pub async fn put_off(&self) {
        self.put_off_until.send_replace(Some(Instant::now() + TIME_TO_END));
        self.until(false).await;
    }

    pub async fn follow(self, file: PathBuf, client: Client, api_server: ApiServer, programs: Programs) -> Infallible {
        let leases = Api::namespaced(client, "kube-system");
        loop {
            // It goes by what is stopped, since an earlier container of this pod may have done that.
            tokio::select! {
                biased;
                () = self.until_asked(&file, false, POLL_FOR_END) => {}
                never = self.keep_stopped(&leases, &api_server, &programs) => match never {},
            }
            resume_unelected();
            join_all(ELECTED.map(|program| resume_in_turn(&leases, program))).await;
            self.is_on.send_replace(false);
            self.until_asked(&file, true, POLL_FOR_BEGINNING).await;
        }
    }

    async fn keep_stopped(&self, leases: &Api<Lease>, api_server: &ApiServer, programs: &Programs) -> Infallible {
        loop {
            // A program that is starting needs the API server, and would give up on it.
            resume_unelected();
            let running: Vec<_> = PROGRAMS.into_iter().filter(|(name, _)| !is_stopped(name)).collect();
            join_all(running.iter().map(|(_, port)| programs.clone().answers(*port))).await;
            // It is alive before it has started, and exits if that takes it over a minute.
            api_server.until_wholly_ready().await;
            self.is_on.send_replace(true);
            let elected = running.iter().filter(|(name, _)| ELECTED.contains(name));
            join_all(elected.map(|(name, _)| stop_after_renewal(leases, name))).await;
            signal(SIGSTOP, |name| !LEFT_RUNNING.contains(&name));
            tracing::info!("the control plane is suspended");
            let has_restarted =
                |it: Process| !it.is_stopped && PROGRAMS.iter().any(|(name, _)| is_named(name, &it.name));
            sleep(POLL_FOR_RESTARTS).await;
            while !processes().any(has_restarted) {
                sleep(POLL_FOR_RESTARTS).await;
            }
        }
    }

    async fn until_asked(&self, file: &Path, for_suspension: bool, poll: Duration) {
        let is_put_off = || self.put_off_until.borrow().is_some_and(|until| Instant::now() < until);
        while (std::fs::read(file).is_ok_and(|text| text == b"true") && !is_put_off()) != for_suspension {
            sleep(poll).await;
        }
    }
}

async fn stop_after_renewal(leases: &Api<Lease>, program: &str) {
    let renewed = async { renewal(leases, program, &read(leases, program).await).await };
    let _ = timeout(RENEWAL_DEADLINE, renewed).await;
    sleep(TIME_TO_HEAR).await;
    signal(SIGSTOP, |name| is_named(program, name));
}

fn resume_unelected() {
    signal(SIGCONT, |name| !ELECTED.iter().any(|program| is_named(program, name)));
}

async fn resume_in_turn(leases: &Api<Lease>, program: &str) {
    let turn = async {
        let lease = read(leases, program).await;
        // A host name, which may be cut short, then an underscore and a random id.
        let leader = lease.holder_identity.as_ref().and_then(|holder| holder.split_once('_'));
        if leader.is_some_and(|(host, _)| !std::env::var(POD_NAME_VARIABLE).unwrap_or_default().starts_with(host)) {
            renewal(leases, program, &lease).await;
        }
    };
    if is_stopped(program) {
        let _ = timeout(RENEWAL_DEADLINE, turn).await;
    }
    signal(SIGCONT, |name| is_named(program, name));
}

/// Empty where there is no election.
async fn read(leases: &Api<Lease>, program: &str) -> LeaseSpec {
    loop {
        if let Ok(found) = leases.get_opt(program).await {
            return found.and_then(|lease| lease.spec).unwrap_or_default();
        }
        sleep(LEASE_POLL).await;
    }
}

async fn renewal(leases: &Api<Lease>, program: &str, last: &LeaseSpec) {
    while read(leases, program).await.renew_time == last.renew_time {
        sleep(LEASE_POLL).await;
    }
}

fn is_stopped(program: &str) -> bool {
    processes().any(|it| it.is_stopped && is_named(program, &it.name))
}

fn is_named(program: &str, name: &str) -> bool {
    program.get(..NAME_LENGTH).unwrap_or(program) == name
}

struct Process {
    id: Pid,
    name: String,
    is_stopped: bool,
}

/// The others of the pod.
fn processes() -> impl Iterator<Item = Process> {
    let read = |entry: std::fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok().map(Pid::from_raw).filter(|id| *id != Pid::this())?;
        let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        Some(Process { id, name: field("Name:\t")?.into(), is_stopped: field("State:\t")?.starts_with('T') })
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read)
}

/// The kernel shields the pod's first process, which is the runtime's.
fn signal(signal: Signal, is_chosen: impl Fn(&str) -> bool) {
    for process in processes().filter(|it| is_chosen(&it.name)) {
        // It may have ended, or be another user's, as the proxy of a service mesh is.
        let _ = nix::sys::signal::kill(process.id, signal);
    }
}
