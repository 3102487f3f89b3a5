//! `cargo xtask conformance`: every test of upstream's that is marked `[Conformance]`, against the default minor.

use anyhow::{Result, ensure};
use berth_e2e::{Lab, Machine, Run, Space, Tenant, upstream};
use berth_sandbox::NAME_VARIABLE;
use serde_json::json;

use crate::programs::{self, run as execute, step};

const SANDBOX: &str = "conformance";
/// Parts of the names of the tests that ask for what shared workers refuse. docs/compatibility.md sums them up.
const REFUSED: &[&str] = &[
    // hostPort
    "Should recreate evicted statefulset",
    "HostPort validates that there is no conflict",
    "there exists conflict between pods with same hostPort",
    // hostNetwork
    "should function for node-pod communication",
    "KubeletManagedEtcHosts",
    // A privileged container
    "pod failure policy to ignore failure matching on DisruptionTarget",
    "pod failure policy on exit code to fail the job early",
    // Endpoints outside the tenant
    "should support creating EndpointSlice API operations",
    "should mirror a custom Endpoints resource",
    "should test the lifecycle of an Endpoint ",
    // A runtime or a CSI driver of the management node
    "should schedule a Pod requesting a RuntimeClass",
    "should support CSIVolumeSource in Pod API",
];

#[derive(clap::Args)]
pub struct Options {
    /// The tenants to test [default: default, restored]
    tenants: Vec<Shape>,
    /// Run only the tests whose names match this
    #[arg(long, default_value = r"\[Conformance\]")]
    focus: String,
    /// How many tests run at once
    #[arg(long, default_value_t = 10)]
    processes: u8,
    /// Use the `berth` beside this program as it is, and leave the sandbox running
    #[arg(long)]
    keep: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Shape {
    /// An empty spec, with two virtual workers
    Default,
    /// Three replicas, a virtual worker and a joined machine, after a restore from a backup
    Restored,
    /// Two shared workers. Leaves out the tests that ask for what those refuse
    Shared,
}

pub fn run(options: &Options) -> Result<()> {
    let Ok(sandbox) = std::env::var(NAME_VARIABLE) else {
        let mut again = std::process::Command::new(std::env::current_exe()?);
        return execute(again.args(std::env::args_os().skip(1)).env(NAME_VARIABLE, SANDBOX));
    };
    if !options.keep {
        programs::install(&[("mmdebstrap", "mmdebstrap")])?;
        step("Build", || execute(&mut programs::cargo(["build", "--workspace", "--bin=berth"])))?;
        Lab::remove_realistic(&sandbox)?;
    }
    let shapes =
        if options.tenants.is_empty() { vec![Shape::Default, Shape::Restored] } else { options.tenants.clone() };
    let outcomes = shapes.into_iter().map(|shape| {
        let name = format!("{shape:?}").to_lowercase();
        Space::test_in(Lab::realistic()?, &format!("conformance-{name}"), |space| {
            let (tenant, _machine) = match shape {
                Shape::Default => (space.create("demo", &json!({}), 2)?, None),
                Shape::Shared => (shared(space)?, None),
                Shape::Restored => restored(space).map(|(tenant, machine)| (tenant, Some(machine)))?,
            };
            let skip = matches!(shape, Shape::Shared).then(|| REFUSED.join("|"));
            let passed = upstream::run(&tenant, &options.focus, skip.as_deref(), options.processes)?;
            ensure!(passed > 0, "no test has such a name");
            println!("All {passed} tests have passed on the {name} tenant.");
            Ok(())
        })
    });
    let outcome = outcomes.fold(Ok(()), Result::and);
    if options.keep { outcome } else { outcome.and(Lab::remove_realistic(&sandbox)) }
}

fn shared(space: &Space) -> Result<Tenant<'_>> {
    // The suite fills a Node's CPU, and the management cluster must have room for that. One test makes 200 Services.
    let workers = json!({ "capacity": { "cpu": "1500m", "services": 200 } });
    space.apply("WorkerPool", "demo", &json!({ "cluster": "demo", "replicas": 2, "shared": workers }))?;
    let tenant = space.create("demo", &json!({}), 0)?;
    space.kubectl.wait_until("workerpool demo", &["Ready"]).map(|_| tenant)
}

fn restored(space: &Space) -> Result<(Tenant<'_>, Machine)> {
    let machine = Machine::add(space.lab, "conforming", &format!("--version {}", berth_api::version::DEFAULT_VERSION))?;
    space.let_workers_meet(&machine)?;
    let spec = json!({ "replicas": 3, "storage": { "etcd": { "members": 3 } }, "kubelet": { "config": { "failCgroupV1": false } } });
    let tenant = space.create("demo", &spec, 1)?;
    tenant.join(&machine)?;
    tenant.wait_until(&["UpToDate"])?;
    space.berth("backup demo --no-encrypt --to").arg(space.path("backup")).run()?;
    tenant.kubectl.run("create configmap after-the-backup")?;
    space.berth("restore demo --yes --from").arg(space.path("backup")).run()?;
    tenant.wait_until(&["Ready", "UpToDate"])?;
    space.kubectl.wait_until("workerpool demo", &["Ready"])?;
    ensure!(
        tenant.kubectl.run("get configmap after-the-backup --ignore-not-found")?.is_empty(),
        "nothing was restored"
    );
    Ok((tenant, machine))
}
