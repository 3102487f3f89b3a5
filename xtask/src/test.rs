//! `cargo xtask test`

use std::process::Command;

use anyhow::Result;

use crate::programs::{self, Need, cargo, run as execute, step};

const SANDBOX_VARIABLE: &str = "BERTH_SANDBOX";
/// What checks and tests run on the computer itself.
const NEEDS: [Need; 4] =
    [("mmdebstrap", "mmdebstrap"), ("shellcheck", "shellcheck"), ("nsenter", "util-linux"), ("mount", "mount")];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain one of these, and no lints
    filters: Vec<String>,
    /// Leave the tests' sandbox running at the end
    #[arg(long)]
    keep: bool,
    /// How many end-to-end tests run at once [default: one for each core, from 2 to 4]
    #[arg(long)]
    threads: Option<std::num::NonZeroUsize>,
    /// Instead, run the README's first command in a QEMU machine with cgroup v2
    #[arg(long, conflicts_with_all = ["filters", "keep", "threads"])]
    vm: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.vm {
        return crate::vm::run();
    }
    programs::install(&NEEDS)?;
    if options.filters.is_empty() {
        lint()?;
    }
    // Cargo would not build `berth` for tests that are in another package.
    step("Build", || execute(&mut cargo(["build", "--workspace", "--all-targets"])))?;
    step("Unit tests", || {
        execute(cargo(["test", "--workspace", "--exclude=berth-e2e", "--quiet", "--"]).args(&options.filters))
    })?;
    end_to_end(options)
}

fn lint() -> Result<()> {
    step("Formatting", || execute(&mut cargo(["fmt", "--all", "--check"])))?;
    step("shellcheck", || execute(Command::new("shellcheck").arg(programs::root().join(".ci/run"))))?;
    step("clippy", || execute(&mut cargo(["clippy", "--workspace", "--all-targets", "--", "--deny=warnings"])))
}

fn end_to_end(options: &Options) -> Result<()> {
    let name = std::env::var(SANDBOX_VARIABLE).ok().filter(|name| !name.is_empty()).unwrap_or("test".into());
    let berth = programs::berth()?;
    let sandbox =
        |words: &[&str]| execute(Command::new(&berth).env(SANDBOX_VARIABLE, &name).arg("sandbox").args(words));
    let tests = || {
        let mut command = cargo(["test", "--workspace", "--test=e2e", "--"]);
        command.env(SANDBOX_VARIABLE, &name).args(&options.filters);
        command
    };
    if !options.filters.is_empty() && !programs::read(tests().arg("--list"))?.contains(": test") {
        eprintln!("No end-to-end test has such a name.");
        return Ok(());
    }
    let threads = options.threads.map_or_else(
        || std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4)),
        std::num::NonZeroUsize::get,
    );

    let started = step(&format!("Sandbox {name}"), || sandbox(&["down"]).and_then(|()| sandbox(&["up"])));
    let outcome = started.and_then(|()| {
        let outcome = step("End-to-end tests", || execute(tests().arg(format!("--test-threads={threads}"))));
        if outcome.is_err() {
            let _ = sandbox(&["exec", "management", "--", "kubectl", "get", "pods", "-A", "--request-timeout=30s"]);
        }
        outcome
    });
    if options.keep {
        eprintln!("The sandbox stays. Remove it with: {SANDBOX_VARIABLE}={name} {} sandbox down", berth.display());
        return outcome;
    }
    outcome.and(sandbox(&["down"]))
}
