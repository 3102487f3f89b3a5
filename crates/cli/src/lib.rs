//! Berth's commands and their output.

mod sandbox;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// A management cluster on this computer
    #[command(subcommand)]
    Sandbox(sandbox::Command),
}

pub fn main() -> ExitCode {
    let Command::Sandbox(command) = Command::parse();
    sandbox::run(command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
