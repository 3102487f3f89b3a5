//! `cargo xtask`: the project's checks, tests, benchmarks and generated files.

mod bench;
mod generate;
mod programs;
mod test;
mod vm;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check formatting and lints, then run the unit and end-to-end tests
    Test(test::Options),
    /// Run the end-to-end tests that are too slow for `test`
    Soak(test::Selection),
    /// Measure Berth against its baselines
    Bench(bench::Options),
    /// Write the CRDs and the references of the API and the command line
    Generate,
    /// What `test --vm` runs inside its virtual machine
    #[command(hide = true)]
    Guest,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Soak(selection) => test::soak(&selection),
        Task::Bench(options) => bench::run(&options),
        Task::Generate => generate::run(),
        Task::Guest => vm::guest::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
