//! The checks that run inside the virtual machine, in order. Each may use what the earlier ones left.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, ways_out};
use serde_json::{Value, json};

use super::disk::BERTH;
use crate::programs::{self, step};

/// The last line of a good run.
pub const PASSED: &str = "All checks passed in the virtual machine.";
const PATIENCE: Duration = Duration::from_mins(15);

type Check = (&'static str, fn() -> Result<()>);

const CHECKS: &[Check] = &[
    ("The computer has cgroup v2", has_cgroup_v2),
    ("The first command makes a tenant", first_command),
    ("Its worker is confined, and has no way out", is_confined),
    ("Its root can lift no limit on cgroups or processes", is_bounded),
    ("The log of a tenant's pod can be read", pod_runs),
    ("A pod finds a Service among many, and writes to a volume", services_and_volumes_work),
    ("A memory hog is killed inside its worker", || memory_hog_dies_alone("hog", "1Gi", false)),
    ("So it is inside a privileged worker", || memory_hog_dies_alone("other-hog", "1100Mi", true)),
    ("From there, each of the ways out is open", is_privileged),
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

fn is_confined() -> Result<()> {
    let confinement = management("get workerpool/demo -o=jsonpath={.status.confinement}")?;
    let probed = management("get configmap/berth-confinement-probe --namespace=berth-system -o=jsonpath={.data}")?;
    ensure!(confinement == "UserNamespace", "it is {confinement}, and the probe says {probed}");
    let open = open_ways()?;
    ensure!(open.is_empty(), "these are open: {open}");
    Ok(())
}

/// By default its pods may have 4,096 processes.
fn is_bounded() -> Result<()> {
    let limits = "cd $(find /sys/fs/cgroup -name limited); cat pids.max cgroup.max.descendants";
    let outside = berth(&["sandbox", "exec", "management", "--", "sh", "-ec", limits])?;
    ensure!(outside == "8192\n8192\n", "the management node shows the limits {outside:?}");
    let script = "cd /proc/1/root/sys/fs/cgroup; for limit in $(find . -name cgroup.max.descendants); do echo max >$limit || true; done
        mkdir many; mkdir $(seq 9000 | sed s,^,many/,) 2>/dev/null; ls -d many/*/ | wc -l; rmdir many/*/ many";
    create(&[ways_out::pod("demo-worker-0")])?;
    let count: u32 = eventually(|| kubectl(&["exec", "admin", "--", "sh", "-c", script]))?.trim().parse()?;
    ensure!((8000..8192).contains(&count), "it has made {count} cgroups");
    kubectl(&["delete", "pod/admin"]).map(drop)
}

fn is_privileged() -> Result<()> {
    let open = open_ways()?;
    ensure!(open.lines().count() == ways_out::WAYS.len(), "only these are open: {open}");
    Ok(())
}

fn open_ways() -> Result<String> {
    create(&[ways_out::pod("demo-worker-0")])?;
    let open = eventually(|| kubectl(&["exec", "admin", "--", "sh", "-c", &ways_out::script()]))?;
    kubectl(&["delete", "pod/admin"]).map(|_| open)
}

/// More Services than fit the send buffer that a kernel has by default.
fn services_and_volumes_work() -> Result<()> {
    let object = |kind, name: &str, spec| json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name, "labels": { "app": "web" } }, "spec": spec });
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } });
    let container = json!({
        "name": "main",
        "image": BUSYBOX,
        "command": ["sh", "-c", "echo from a volume >/data/index.html && httpd -f -p 8080 -h /data"],
        "volumeMounts": [{ "name": "data", "mountPath": "/data" }],
    });
    let volume = json!({ "name": "data", "persistentVolumeClaim": { "claimName": "data" } });
    let pod = json!({ "terminationGracePeriodSeconds": 0, "containers": [container], "volumes": [volume] });
    let service = json!({ "selector": { "app": "web" }, "ports": [{ "port": 80, "targetPort": 8080 }] });
    let mut objects = vec![object("PersistentVolumeClaim", "data", claim)];
    objects.extend((0..80).map(|number| object("Service", &format!("web-{number}"), service.clone())));
    objects.push(object("Pod", "web", pod));
    create(&objects)?;
    // A kube-proxy that starts sends all its rules at once.
    kubectl(&["delete", "pods", "--namespace=kube-system", "--selector=k8s-app=kube-proxy"])?;
    create(&[object("Service", "last", service)])?;
    let page =
        eventually(|| kubectl(&["exec", "web", "--", "wget", "-qO-", "-T", "20", "last.default.svc.cluster.local"]))?;
    ensure!(page == "from a volume\n", "the page is {page:?}");
    kubectl(&["delete", "services,pods", "--selector=app=web"]).map(drop)
}

fn memory_hog_dies_alone(hog: &str, limit: &str, host_users: bool) -> Result<()> {
    let resources =
        json!({ "requests": { "cpu": "50m", "memory": "64Mi" }, "limits": { "cpu": "1500m", "memory": limit } });
    let change = json!({ "spec": { "virtual": { "resources": resources, "hostUsers": host_users } } });
    management(&format!("patch workerpool demo --type=merge --patch={change}"))?;
    eventually(|| {
        // Not its CPUs, of which an emulated machine has fewer than the limit.
        let size = kubectl(&["get", "node", "demo-worker-0", "-o=jsonpath={.status.capacity.memory}"])?;
        ensure!(size == limit, "the node reports {size} of memory, and not its limit");
        Ok(())
    })?;
    management("wait workerpool/demo --for=condition=UpToDate --timeout=20m")?;

    // It has no limit of its own, and would end well if the worker's did not hold it.
    let run = format!("run {hog} --image={BUSYBOX} --restart=Never -- dd if=/dev/zero of=/dev/null bs=1500M count=1");
    kubectl(&run.split(' ').collect::<Vec<_>>())?;
    let code = eventually(|| {
        let code =
            kubectl(&["get", "pod", hog, "-o=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}"])?;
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
    show("kubectl get configmap berth-confinement-probe --namespace=berth-system --output=jsonpath={.data}");
    show("journalctl --no-pager --lines=40");
    let _ = berth(&["--sandbox", "describe", "demo"]).map(|description| eprint!("{description}"));
}

fn show(command: &str) {
    let _ = programs::run(Command::new(BERTH).args(["sandbox", "exec", "management", "--"]).args(command.split(' ')));
}

fn berth(words: &[&str]) -> Result<String> {
    programs::read(Command::new(BERTH).args(words).env("HOME", "/root"))
}

fn management(words: &str) -> Result<String> {
    berth(&"sandbox exec management -- kubectl".split(' ').chain(words.split(' ')).collect::<Vec<_>>())
}

/// In the tenant, like the next.
fn create(objects: &[Value]) -> Result<()> {
    const FILE: &str = "/tmp/objects.json";
    std::fs::write(FILE, json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string())?;
    kubectl(&["create", "--validate=false", "--filename", FILE]).map(drop)
}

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
