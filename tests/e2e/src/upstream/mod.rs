//! Upstream's end-to-end suite, aimed at a tenant.

mod images;

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::minors::DEFAULT;

use crate::{Run, Tenant, tools};

const DEADLINE: Duration = Duration::from_hours(2);

/// Runs the tests whose names match `focus` and not `skip`, on two nodes. Fails unless each has passed, which one that
/// skips itself has not. Returns their number.
pub fn run(tenant: &Tenant, focus: &str, skip: Option<&str>, processes: u8) -> Result<usize> {
    let (space, suite) = (tenant.space, tools::UPSTREAM_TESTS.path()?);
    images::push(space.lab, &Command::new(&suite).arg("--list-images").run()?)?;
    let registries = space.file(
        "registries",
        &format!(
            "promoterE2eRegistry: sandbox.local/{}\ngcRegistry: sandbox.local\ngcEtcdRegistry: sandbox.local",
            images::PATH
        ),
    )?;
    let kubectl = tools::kubernetes_from_source(DEFAULT.version.minor)?.join("kubectl");
    let part = |is_serial: bool, processes: u8| {
        let filters = [format!("focus={focus}"), format!("label-filter={}Serial", if is_serial { "" } else { "!" })];
        let filters: Vec<_> = filters.into_iter().chain(skip.map(|it| format!("skip={it}"))).collect();
        let mut trial = Command::new(&suite);
        trial.args(filters.iter().map(|it| format!("--ginkgo.{it}"))).args(["--ginkgo.dry-run", "--ginkgo.no-color"]);
        let wanted = count(&trial.run()?, "Will run ")?;
        if wanted == 0 {
            return Ok(0);
        }
        let log = std::env::temp_dir().join(format!(
            "berth-{}-{}.log",
            space.name(),
            if is_serial { "serial" } else { "parallel" }
        ));
        eprintln!("{wanted} of upstream's tests begin, and write to {}", log.display());
        // The suite drops a kubeconfig's tls-server-name.
        let mut run = space.berth("connect");
        run.args([&tenant.name, "--", "sh", "-c", r#"exec "$@" >"$0" 2>&1"#]).arg(&log).arg(tools::GINKGO.path()?);
        run.current_dir(space.path("")).env("KUBE_TEST_REPO_LIST", &registries);
        run.args(filters.iter().map(|it| format!("--{it}"))).arg(format!("--procs={processes}"));
        run.args(["--no-color", "--silence-skips", "--timeout=2h"]).arg(&suite);
        run.args(["--", "--provider=skeleton", "--num-nodes=2", "--kubectl-path"]).arg(&kubectl);
        let outcome = run.start()?.finish_within(DEADLINE);
        let report = std::fs::read_to_string(&log)?;
        let summary = report.rfind("Summarizing ").or(report.rfind("\nRan ")).map_or("", |start| &report[start..]);
        outcome.with_context(|| summary.to_owned())?;
        ensure!(count(summary, "SUCCESS! -- ")? == wanted, "not all of {wanted} have run: {summary}");
        Ok(wanted)
    };
    let (parallel, serial) = (part(false, processes), part(true, 1));
    Ok(parallel? + serial?)
}

fn count(report: &str, lead_in: &str) -> Result<usize> {
    let number = report.split_once(lead_in).and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    number.with_context(|| format!("the suite does not say {lead_in:?}: {report:.2000}"))
}
