//! `cargo xtask fuzz`: libFuzzer on each of Berth's parsers in turn.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use berth_fuzz::{TARGET_VARIABLE, TARGETS};

use crate::programs::{self, cargo, run as execute, step};

/// Set while Cargo runs this program in place of rustc.
pub const WRAPPER_VARIABLE: &str = "BERTH_FUZZ_WRAPPER";
const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

#[derive(clap::Args)]
pub struct Options {
    /// Fuzz only the parsers of these names
    #[arg(value_parser = TARGETS.iter().map(|target| target.name).collect::<Vec<_>>())]
    names: Vec<String>,
    /// How long each gets
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    programs::install(&[("c++", "g++")])?;
    // Only Berth's own crates are instrumented, so no dependency is built again.
    let mut build = cargo(["build", "--workspace", "--bin=fuzzer", "--features=berth-fuzz/libfuzzer"]);
    build.env("RUSTC_WORKSPACE_WRAPPER", std::env::current_exe()?).env(WRAPPER_VARIABLE, "1");
    step("Build", || execute(build.env("CARGO_INCREMENTAL", "0")))?;
    let fuzzer = programs::berth()?.with_file_name("fuzzer");
    for target in
        TARGETS.iter().filter(|it| options.names.is_empty() || options.names.iter().any(|name| name == it.name))
    {
        let corpus = fuzzer.with_file_name("corpus").join(target.name);
        std::fs::create_dir_all(&corpus)?;
        for (number, seed) in (target.seeds)()?.into_iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{number}")), seed)?;
        }
        let mut fuzz = Command::new(&fuzzer);
        fuzz.env(TARGET_VARIABLE, target.name).current_dir(corpus.with_file_name("")).arg(&corpus);
        fuzz.args([
            "-seed=1",
            "-timeout=10",
            "-max_len=20000",
            "-rss_limit_mb=512",
            "-verbosity=0",
            "-print_final_stats=1",
        ]);
        step(target.name, || execute(fuzz.arg(format!("-max_total_time={}", options.seconds))))?;
    }
    Ok(())
}

/// Becomes the rustc that Cargo names, with coverage. Returns only if it cannot.
pub fn compile() -> anyhow::Error {
    let mut words = std::env::args_os().skip(1);
    Command::new(words.next().unwrap_or_default()).args(words).args(COVERAGE).exec().into()
}
