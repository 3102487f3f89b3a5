//! `cargo xtask bench`: each figure beside a baseline from the same run, with a release build in a sandbox of its own.

mod backup;
mod bare_pod;
mod create;
mod figure;
mod fleet;
mod gateway;
mod host;
mod idle;
pub mod load;
mod processes;
mod tunnel;
mod wait;

use std::process::Command;

use anyhow::Result;
use berth_e2e::Lab;
use berth_sandbox::Sandbox;

use self::figure::Figure;
use crate::programs::{self, run as execute, step};

type Benchmark = fn(&Options) -> Result<Vec<Figure>>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("create", create::run),
    ("crowd", create::crowd),
    ("idle", idle::run),
    ("wake", wait::wake),
    ("claim", wait::claim),
    ("backup", backup::run),
    ("tunnel", tunnel::run),
    ("gateway", gateway::run),
    ("host", host::run),
    ("fleet", fleet::run),
];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the benchmarks of these names
    #[arg(value_parser = BENCHMARKS.iter().map(|(name, _)| *name).collect::<Vec<_>>())]
    names: Vec<String>,
    /// How many samples each figure and each baseline gets
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    samples: u8,
    /// Print JSON, and not a table
    #[arg(long)]
    json: bool,
    /// Leave the sandbox running at the end
    #[arg(long)]
    keep: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if std::env::var_os(berth_sandbox::NAME_VARIABLE).is_none() {
        let mut again = Command::new(std::env::current_exe()?);
        return execute(again.args(std::env::args_os().skip(1)).env(berth_sandbox::NAME_VARIABLE, "bench"));
    }
    let berth = programs::release()?;
    let measure = || {
        step("Sandbox", || Lab::get_with(|| Ok(berth.clone())))?;
        let chosen =
            BENCHMARKS.iter().filter(|(name, _)| options.names.is_empty() || options.names.iter().any(|it| it == name));
        // Each is shown at once too, so that a later failure loses nothing.
        let shown = |figures: &Vec<Figure>| eprintln!("{}", figure::table(figures));
        chosen.map(|(name, benchmark)| step(name, || benchmark(options).inspect(shown))).collect::<Result<Vec<_>>>()
    };
    let figures = measure().map(|figures| figures.concat());
    if let Ok(figures) = &figures {
        println!("{}", if options.json { figure::json(figures) } else { figure::table(figures) });
    }
    if !options.keep {
        Sandbox::locate()?.with_executable(berth).down(false)?;
    }
    figures.map(drop)
}
