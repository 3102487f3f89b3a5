//! From `kubectl apply` until the API answers and has its default ServiceAccount, for a tenant and for the bare pod.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Run, Space, eventually};
use berth_plan::objects::{items, text};
use berth_plan::render::secret;
use serde_json::{Value, json};

use super::figure::{Figure, Target};
use super::{Options, bare_pod};

/// Runs on the management machine, with the Service's address and a path as its arguments and the credentials on stdin.
const POLL: &str = "cat >/run/bench.pem
    until curl --silent --fail --max-time 1 --output /dev/null --cacert /run/bench.pem --cert /run/bench.pem \
        --resolve \"kubernetes:6443:$1\" \"https://kubernetes:6443$2\"
    do sleep 0.1; done";
pub const USABLE: &str = "/api/v1/namespaces/default/serviceaccounts/default";

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    let (mut berth, mut baseline) = (Vec::new(), Vec::new());
    Space::test("bench-create", |space| {
        // The first of each pulls images and is not counted. They take turns, so that both meet the same conditions.
        for round in 0..=u16::from(options.samples) * 3 {
            let (of_bare, tenant) = (time_bare_pod(space, USABLE)?, format!("tenant{round}"));
            let resource =
                json!({ "apiVersion": "berth.dev/v1alpha1", "kind": "TenantCluster", "metadata": { "name": tenant } });
            let of_tenant = time(space, &tenant, &resource, USABLE)?.context("a container of the tenant restarted")?;
            space.berth("delete").arg(&tenant).run()?;
            // A restart in the bare pod would flatter the tenant.
            if let Some(of_bare) = of_bare.filter(|_| round > 0) {
                baseline.push(of_bare);
                berth.push(of_tenant);
            }
            if berth.len() == usize::from(options.samples) {
                return Ok(());
            }
        }
        anyhow::bail!("the bare pod restarted in most rounds: is this computer busy?")
    })?;
    let (name, target) = ("Create to usable", Target::AtMost(1.25));
    Ok(vec![Figure { name, unit: "s", berth, baseline_name: "bare pod", baseline, target }])
}

pub fn time_bare_pod(space: &Space, path: &str) -> Result<Option<f64>> {
    let name = format!("bare{}", jiff::Timestamp::now().as_millisecond());
    let took = time(space, &name, &bare_pod::prepare(space, &name)?, path)?;
    space.kubectl.run(&format!("delete pod {name}")).map(|_| took)
}

/// Until `path` is answered. `None` if a container restarted.
fn time(space: &Space, name: &str, resource: &Value, path: &str) -> Result<Option<f64>> {
    let began = Instant::now();
    space.kubectl.apply(resource)?;
    let found = eventually(|| space.kubectl.list(&format!("service/{name}-api secret/{name}-kubeconfig")))?;
    let credentials = ["tls.crt", "tls.key", "ca.crt"].map(|file| secret::read(&found[1], file).unwrap_or_default());
    let mut poll = space.lab.bare_berth("sandbox exec management -- sh -c");
    poll.args([POLL, "poll", text(&found[0]["spec"]["clusterIP"]), path]).run_with(&credentials.concat())?;
    let took = began.elapsed().as_secs_f64();

    let pods = space.kubectl.list("pods")?;
    ensure!(!pods.is_empty(), "the pods of {name} are gone");
    let mut statuses = pods
        .iter()
        .flat_map(|pod| ["initContainerStatuses", "containerStatuses"].map(|it| items(&pod["status"][it])))
        .flatten();
    Ok(statuses.all(|status| status["restartCount"] == 0).then_some(took))
}
