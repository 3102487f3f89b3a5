//! The checks that run inside the virtual machine, in order. Each may use what the earlier ones left.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::disk::BERTH;
use crate::programs::{self, step};

/// The last line of a good run.
pub const PASSED: &str = "All checks passed in the virtual machine.";
const PATIENCE: Duration = Duration::from_mins(15);

type Check = (&'static str, fn() -> Result<()>);

const CHECKS: &[Check] = &[
    ("The computer has cgroup v2", has_cgroup_v2),
    ("The first command makes a tenant", first_command),
    ("The log of a tenant's pod can be read", pod_runs),
    ("A memory hog is killed inside its worker", memory_hog_dies_alone),
    ("The sandbox leaves nothing", sandbox_leaves_nothing),
];

pub fn run() -> Result<()> {
    ensure!(std::env::current_exe()? == Path::new(super::disk::XTASK), "only `cargo xtask test --vm` runs this");
    std::thread::spawn(report_progress);
    let outcome = CHECKS.iter().try_for_each(|(title, check)| step(title, check));
    match &outcome {
        Ok(()) => eprintln!("{PASSED}"),
        Err(error) => {
            eprintln!("error: {error:#}");
            show_state();
        }
    }
    // Output goes to the console by way of the journal, and the power is cut as soon as this ends.
    let _ = Command::new("journalctl").arg("--sync").status();
    outcome
}

fn has_cgroup_v2() -> Result<()> {
    ensure!(Path::new("/sys/fs/cgroup/cgroup.controllers").exists(), "the kernel did not boot with cgroup v2");
    Ok(())
}

fn first_command() -> Result<()> {
    let advice = berth(&["create", "demo", "--sandbox", "--workers", "1", "--timeout", "45m"])?;
    eprint!("{advice}");
    Ok(())
}

fn pod_runs() -> Result<()> {
    kubectl(&["run", "hello", "--image=sandbox.local/busybox", "--restart=Never", "--", "echo", "hello from a pod"])?;
    let log = eventually(|| {
        kubectl(&["wait", "pod/hello", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=2m"])?;
        kubectl(&["logs", "hello"])
    })?;
    ensure!(log == "hello from a pod\n", "the pod's log is {log:?}");
    Ok(())
}

fn memory_hog_dies_alone() -> Result<()> {
    let management = |words: &str| {
        let words: Vec<_> = "sandbox exec management -- kubectl".split(' ').chain(words.split(' ')).collect();
        berth(&words)
    };
    let limits = r#"{"requests":{"cpu":"50m","memory":"64Mi"},"limits":{"cpu":"1500m","memory":"1Gi"}}"#;
    management(&format!(
        r#"patch workerpool demo --type=merge --patch={{"spec":{{"virtual":{{"resources":{limits}}}}}}}"#
    ))?;
    eventually(|| {
        // Not its CPUs, of which an emulated machine has fewer than the limit.
        let size = kubectl(&["get", "node", "demo-worker-0", "-o=jsonpath={.status.capacity.memory}"])?;
        ensure!(size == "1Gi", "the node reports {size} of memory, and not its limit");
        Ok(())
    })?;
    management("wait workerpool/demo --for=condition=UpToDate --timeout=20m")?;

    // It has no limit of its own, and would end well if the worker's did not hold it.
    let hog = "run hog --image=sandbox.local/busybox --restart=Never -- dd if=/dev/zero of=/dev/null bs=1500M count=1";
    kubectl(&hog.split(' ').collect::<Vec<_>>())?;
    let code = eventually(|| {
        let code =
            kubectl(&["get", "pod/hog", "-o=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}"])?;
        ensure!(!code.is_empty(), "the hog has not ended");
        Ok(code)
    })?;
    ensure!(code == "137", "the hog ended with code {code}, and was not killed");
    let restarts = management("get pod/demo-worker-0 -o=jsonpath={.status.containerStatuses[0].restartCount}")?;
    ensure!(restarts == "0", "the worker was killed with the hog");
    management("wait node/management --for=condition=MemoryPressure=false --timeout=1m")?;
    management("wait node/management --for=condition=Ready --timeout=1m").map(drop)
}

fn sandbox_leaves_nothing() -> Result<()> {
    berth(&["sandbox", "down"])?;
    for path in ["/sys/fs/cgroup/berth-sandbox-default", "/run/berth-sandbox", "/var/lib/berth-sandbox"] {
        ensure!(!Path::new(path).exists(), "{path} is still there");
    }
    Ok(())
}

/// A check can be silent for many minutes, and nobody can log in to look.
fn report_progress() {
    loop {
        std::thread::sleep(Duration::from_mins(4));
        show("kubectl get pods --all-namespaces --request-timeout=1m");
    }
}

fn show_state() {
    show("kubectl get pods --all-namespaces --request-timeout=2m");
    show("kubectl events --all-namespaces --types=Warning --request-timeout=2m");
    show("kubectl logs --selector=app.kubernetes.io/component=worker --tail=60 --request-timeout=2m");
    show("journalctl --no-pager --lines=40");
    let _ = berth(&["--sandbox", "describe", "demo"]).map(|description| eprint!("{description}"));
}

fn show(command: &str) {
    let _ = programs::run(Command::new(BERTH).args(["sandbox", "exec", "management", "--"]).args(command.split(' ')));
}

fn berth(words: &[&str]) -> Result<String> {
    programs::read(Command::new(BERTH).args(words).env("HOME", "/root"))
}

/// In the tenant.
fn kubectl(words: &[&str]) -> Result<String> {
    berth(&[&["--sandbox", "connect", "demo", "--", "kubectl"], words].concat())
}

fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(_) if started.elapsed() < PATIENCE => std::thread::sleep(Duration::from_secs(10)),
            outcome => return outcome.with_context(|| format!("tried for {} s", PATIENCE.as_secs())),
        }
    }
}
