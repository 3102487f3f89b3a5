//! Berth's commands and their output. Data goes to stdout, and everything else to stderr.

mod commands;
mod installation;
mod kubeconfigs;
mod kubernetes_source;
mod output;
mod progress;
mod sandbox;
mod serve;
mod target;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::runtime::Builder;

use crate::commands::{
    backup, claim, cluster_api, connect, console, create, credential, delete, describe, doctor, handover, host, image,
    install, join_command, kubeconfig, list, operation, rotate, scale, sleep, uninstall, upgrade,
};
use crate::target::Global;

/// Turns one Kubernetes cluster into many
#[derive(Parser)]
#[command(name = "berth", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Cluster(ClusterCommand),
    /// Run a management cluster on this computer
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Write Berth's providers as repositories for clusterctl, and print the configuration that names them
    ClusterApi(cluster_api::Options),
    /// Print a script that completes Berth's commands in a shell
    Completion { shell: clap_complete::Shell },
    /// Run one of Berth's servers, as its pods do
    Serve { role: serve::Role },
    /// Stands between containerd and runc in a confined worker
    #[command(hide = true)]
    Runc {
        /// The script that was called, and runc's arguments
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<std::ffi::OsString>,
    },
}

#[derive(Subcommand)]
enum ClusterCommand {
    /// Create a tenant, and wait until it is ready
    Create(create::Options),
    /// List tenants
    List(list::Options),
    /// Show a tenant's state, and the cause if it is not ready
    Describe(describe::Options),
    /// Show and manage tenants in a browser, with the rights of your kubeconfig
    Console(console::Options),
    /// Delete a tenant with its workers, and wait until it is gone
    Delete(delete::Options),
    /// Change how many workers or control-plane pods a tenant has
    Scale(scale::Options),
    /// Take a tenant and all its workers to another Kubernetes version, one minor at a time
    Upgrade(upgrade::Options),
    /// Replace a tenant's certificates, CA or keys, while it serves
    Rotate(rotate::Options),
    /// Copy a tenant, with its spec, pools and keys, to a file or a bucket
    Backup(backup::Backup),
    /// Bring a backup back, in place of a tenant's data or as a new tenant
    Restore(backup::Restore),
    /// Make a new tenant with another's objects, and an identity of its own
    Fork(backup::Fork),
    /// Turn a running kubeadm cluster or Kamaji control plane into a tenant, with no workload restarted
    Import(handover::Import),
    /// Take a tenant to another management cluster, while it serves
    Move(handover::Move),
    /// Stop a tenant for good, and write what kubeadm needs to run it on a machine
    Export(handover::Export),
    /// Stop a tenant and its virtual or shared workers until somebody connects
    Sleep(sleep::Options),
    /// Start a tenant that sleeps
    Wake(sleep::Options),
    /// Take a ready tenant from a TenantPool, and print its name
    Claim(claim::Options),
    /// Print a tenant's kubeconfig
    Kubeconfig(kubeconfig::Options),
    /// Run a command, or a shell, with KUBECONFIG set to a tenant
    Connect(connect::Options),
    /// Print a credential for kubectl, as the kubeconfigs of `connect` and `kubeconfig --merge` have it do
    Credential(credential::Options),
    /// Print the commands that make a machine a worker of a tenant
    JoinCommand(join_command::Options),
    /// Enrol, approve and release the machines of the inventory
    #[command(subcommand)]
    Host(host::Command),
    /// Upgrade, renew and reboot the nodes of a tenant or of the management cluster
    #[command(subcommand)]
    Operation(operation::Command),
    /// Check the management cluster, and a tenant, and say how to fix what is wrong
    Doctor(doctor::Options),
    /// Install or upgrade Berth in the management cluster
    ///
    /// What is not given stays as it was at the last install. An empty value clears an optional setting.
    Install(Box<install::Options>),
    /// Remove Berth from a management cluster that has no tenants
    Uninstall,
    /// List the images that Berth uses, or push its own
    #[command(subcommand)]
    Image(image::Command),
}

/// The whole command line, for its reference.
pub fn definition() -> clap::Command {
    Arguments::command()
}

pub fn main() -> ExitCode {
    let matches = definition().bin_name(output::program_name()).get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    run(arguments).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// The sandbox and a worker change namespaces, which only a process with one thread can, so no runtime starts first.
fn run(Arguments { command, global }: Arguments) -> Result<ExitCode> {
    // It fails only if there is one already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match command {
        Command::Sandbox(command) => return sandbox::run(command),
        Command::ClusterApi(options) => options.run()?,
        Command::Serve { role } => serve::run(role)?,
        Command::Runc { words } => berth_agent::run_runc(&words[1..])?,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition(), "berth", &mut script);
            output::print(&String::from_utf8_lossy(&script))?;
        }
        Command::Cluster(command) => {
            // The console must answer while it parses long lists.
            let is_server = matches!(command, ClusterCommand::Console(_));
            let mut runtime = if is_server { Builder::new_multi_thread() } else { Builder::new_current_thread() };
            let runtime = runtime.enable_all().build()?;
            let outcome = runtime.block_on(Box::pin(command.run(&global)));
            runtime.shutdown_background();
            return outcome;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl ClusterCommand {
    async fn run(self, global: &Global) -> Result<ExitCode> {
        match self {
            Self::Connect(options) => return Box::pin(options.run(global)).await,
            Self::Claim(options) => return Box::pin(options.run(global)).await,
            Self::Create(options) => options.run(global).await?,
            Self::List(options) => options.run(global).await?,
            Self::Describe(options) => options.run(global).await?,
            Self::Console(options) => Box::pin(options.run(global)).await?,
            Self::Delete(options) => options.run(global).await?,
            Self::Scale(options) => Box::pin(options.run(global)).await?,
            Self::Upgrade(options) => Box::pin(options.run(global)).await?,
            Self::Rotate(options) => Box::pin(options.run(global)).await?,
            Self::Backup(options) => Box::pin(options.run(global)).await?,
            Self::Restore(options) => Box::pin(options.run(global)).await?,
            Self::Fork(options) => Box::pin(options.run(global)).await?,
            Self::Import(options) => Box::pin(options.run(global)).await?,
            Self::Move(options) => Box::pin(options.run(global)).await?,
            Self::Export(options) => Box::pin(options.run(global)).await?,
            Self::Sleep(options) => options.sleep(global).await?,
            Self::Wake(options) => options.wake(global).await?,
            Self::Kubeconfig(options) => Box::pin(options.run(global)).await?,
            Self::Credential(options) => Box::pin(options.run(global)).await?,
            Self::JoinCommand(options) => options.run(global).await?,
            Self::Host(command) => command.run(global).await?,
            Self::Operation(command) => command.run(global).await?,
            Self::Doctor(options) => Box::pin(options.run(global)).await?,
            Self::Install(options) => Box::pin(options.run(global)).await?,
            Self::Uninstall => uninstall::run(global).await?,
            Self::Image(command) => command.run(global).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
