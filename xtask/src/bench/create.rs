//! From `kubectl apply` until the API answers and has its default ServiceAccount, for a tenant and for the bare pod.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Run, Space, eventually};
use berth_plan::objects::{items, name, text};
use berth_plan::render::secret;
use serde_json::{Value, json};

use super::figure::{Figure, Target};
use super::{Options, bare_pod};

const POLL: &str = r#"until api --max-time 1 --output /dev/null "https://kubernetes:6443$1"; do sleep 0.1; done"#;
const CROWD: usize = 10;
pub const USABLE: &str = "/api/v1/namespaces/default/serviceaccounts/default";

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-create", |space| {
        let (berth, baseline) = super::wait::compare(options, space, USABLE, || time_tenant(space))?;
        let (name, target) = ("Create to usable", Target::AtMost(0.55));
        Ok(vec![Figure { name, unit: "s", berth, baseline_name: "bare pod", baseline, target }])
    })
}

/// The bare pods restart under this load, and are counted all the same.
pub fn crowd(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-crowd", |space| {
        let mut first = Figure::new("one alone", ("The first of those", "s", Target::AtMost(1.15)));
        let mut last = Figure::new("ten bare pods", ("Ten created at once, with no restart", "s", Target::AtMost(0.8)));
        for round in 0..options.samples {
            let names = |kind| (0..CROWD).map(move |number| format!("{kind}{round}-{number}"));
            let pods = names("bare").map(|name| bare_pod::prepare(space, &name)).collect::<Result<Vec<_>>>()?;
            let (of_bare, has_restarted) = time(space, &pods, USABLE)?;
            if has_restarted {
                last.baseline_name = "ten bare pods, with restarts";
            }
            space.kubectl.run("delete pods,services,secrets --all")?;
            let alone = time_tenant(space)?;
            let (took, has_restarted) =
                time_each(space, &names("tenant").map(|name| tenant(&name)).collect::<Vec<_>>(), USABLE)?;
            ensure!(!has_restarted, "a container of a tenant restarted");
            first.add(took[0], alone);
            last.add(took[CROWD - 1], of_bare);
            space.kubectl.run("delete tc --all --timeout=4m")?;
        }
        Ok(vec![last, first])
    })
}

pub fn tenant(name: &str) -> Value {
    json!({ "apiVersion": "berth.dev/v1alpha1", "kind": "TenantCluster", "metadata": { "name": name } })
}

fn unique(kind: &str) -> String {
    format!("{kind}{}", jiff::Timestamp::now().as_millisecond())
}

pub fn time_tenant(space: &Space) -> Result<f64> {
    let name = unique("tenant");
    let (took, has_restarted) = time(space, &[tenant(&name)], USABLE)?;
    ensure!(!has_restarted, "a container of the tenant restarted");
    space.berth("delete").arg(&name).run().map(|_| took)
}

/// `None` if a container restarted, which would flatter the tenant.
pub fn time_bare_pod(space: &Space, path: &str) -> Result<Option<f64>> {
    let name = unique("bare");
    let (took, has_restarted) = time(space, &[bare_pod::prepare(space, &name)?], path)?;
    space.kubectl.run(&format!("delete pod {name}")).map(|_| (!has_restarted).then_some(took))
}

/// Until all have answered `path`, and whether a container in the namespace has restarted.
pub fn time(space: &Space, resources: &[Value], path: &str) -> Result<(f64, bool)> {
    time_each(space, resources, path).map(|(took, has_restarted)| (took[resources.len() - 1], has_restarted))
}

/// The same for each, in the order in which they begin.
fn time_each(space: &Space, resources: &[Value], path: &str) -> Result<(Vec<f64>, bool)> {
    let (began, mut took, mut left) = (Instant::now(), Vec::new(), resources.iter().map(name).collect::<Vec<_>>());
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": resources });
    space.kubectl.command("create --validate=false --filename=-").run_with(&list.to_string())?;
    while !left.is_empty() {
        let next = if left.len() == 1 { 0 } else { eventually(|| first_to_begin(space, &left))? };
        ask(space, left.remove(next), POLL, path)?;
        took.push(began.elapsed().as_secs_f64());
    }
    let pods = space.kubectl.list("pods")?;
    let lists = pods.iter().flat_map(|pod| ["initContainerStatuses", "containerStatuses"].map(|it| &pod["status"][it]));
    Ok((took, lists.flat_map(items).any(|status| status["restartCount"] != 0)))
}

fn first_to_begin(space: &Space, names: &[&str]) -> Result<usize> {
    let services = space.kubectl.run("get services --sort-by=.metadata.creationTimestamp --output=name")?;
    let mut begun = services.lines().filter_map(|line| line.strip_prefix("service/")?.strip_suffix("-api"));
    begun.find_map(|begun| names.iter().position(|name| *name == begun)).context("none has begun")
}

/// Runs `script` on the management machine, with a function `api` that is curl aimed at a tenant or a bare pod.
pub fn ask(space: &Space, name: &str, script: &str, argument: &str) -> Result<String> {
    const API: &str = r#"cat >/run/bench.pem; address=$1; shift
        api() { curl --silent --fail --cacert /run/bench.pem --cert /run/bench.pem --resolve "kubernetes:6443:$address" "$@"; }"#;
    let found = eventually(|| space.kubectl.list(&format!("service/{name}-api secret/{name}-kubeconfig")))?;
    let credentials = ["tls.crt", "tls.key", "ca.crt"].map(|file| secret::read(&found[1], file).unwrap_or_default());
    let mut shell = space.lab.bare_berth("sandbox exec management -- sh -c");
    shell.args([&[API, script].join("\n"), "ask", text(&found[0]["spec"]["clusterIP"]), argument]);
    shell.run_with(&credentials.concat())
}
