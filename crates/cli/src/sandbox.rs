//! `berth sandbox`: a management cluster on this computer.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use berth_sandbox::addresses::APPS_DOMAIN;
use berth_sandbox::{MachineName, Sandbox, Source, Status, Task, UpOptions, Version};

use crate::kubernetes_source::KubernetesSource;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Start the sandbox, or bring it back with its tenants after a reboot
    Up {
        /// Let machines and pods reach the world, to pull public images
        #[arg(long)]
        uplink: bool,
        /// Close the way out again
        #[arg(long, conflicts_with = "uplink")]
        no_uplink: bool,
        /// Also run an ingress controller, which this computer's browser can reach
        #[arg(long)]
        ingress: bool,
        /// Kubernetes version of a new management cluster
        #[arg(long)]
        version: Option<Version>,
        /// Make a new management cluster like a real one: with this many nodes in zones, volumes that wait for their
        /// pods, and NetworkPolicies enforced
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
        nodes: Option<u8>,
    },
    /// Remove the sandbox, with all its machines and tenants
    Down {
        /// Remove the download cache too
        #[arg(long)]
        purge: bool,
    },
    /// Show the sandbox's ports and machines
    Status {
        /// Print data instead of a table
        #[arg(short, long)]
        output: Option<Format>,
    },
    /// Print the management cluster's kubeconfig
    Kubeconfig {
        /// Print its path instead
        #[arg(long)]
        path: bool,
    },
    /// Run a command as root in a machine
    Exec {
        /// The management cluster's machine is "management"
        machine: MachineName,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Add, halt, boot and remove machines
    #[command(subcommand)]
    Machine(MachineCommand),
    /// Download all that the sandbox needs, so that it can start without a network
    Prepare {
        /// A further version of Kubernetes for tenants and machines, such as 1.37
        #[arg(long, value_name = "VERSION")]
        kubernetes: Option<Version>,
        #[command(flatten)]
        source: KubernetesSource,
    },
    /// Push an image of busybox and the given files to the sandbox's registry
    Push {
        #[arg(value_name = "NAME:TAG")]
        name: String,
        #[arg(value_name = "SOURCE=DESTINATION", value_parser = parse_file)]
        files: Vec<(PathBuf, PathBuf)>,
        #[arg(last = true)]
        entrypoint: Vec<String>,
    },
    /// How the sandbox runs itself as root
    #[command(hide = true)]
    Task { task: Task },
}

#[derive(Debug, clap::Subcommand)]
pub enum MachineCommand {
    /// Add a machine that is ready for `kubeadm join`
    Add {
        name: MachineName,
        /// Version of its kubeadm, kubelet and kubectl
        #[arg(long, default_value_t)]
        version: Version,
        /// Put it behind NAT, from where it reaches only the gateway, the registry and DNS
        #[arg(long)]
        nat: bool,
    },
    /// Cut a machine's power, keeping its disk
    Halt { name: MachineName },
    /// Start a halted machine
    Boot { name: MachineName },
    /// Remove a machine and its disk
    Remove { name: MachineName },
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// Call it before any thread is started: only a process with one thread can enter a machine.
pub fn run(command: Command) -> Result<ExitCode> {
    let sandbox = Sandbox::locate()?;
    match command {
        Command::Up { uplink, no_uplink, ingress, version, nodes } => {
            let access =
                sandbox.up(UpOptions { uplink: (uplink || no_uplink).then_some(uplink), ingress, version, nodes })?;
            eprintln!("The sandbox is up. Its kubeconfig is {}", access.kubeconfig.display());
            if !access.uplink {
                eprintln!("It cannot reach the internet: to pull public images, run `berth sandbox up --uplink`.");
            }
            if let Some([http, https]) = access.ingress_ports.filter(|_| ingress) {
                eprintln!("To let tenants publish their Ingresses below {APPS_DOMAIN}, give a TenantPolicy:\n");
                eprintln!("  ingress: {{domains: [{APPS_DOMAIN}], httpPort: {http}, httpsPort: {https}}}");
            }
        }
        Command::Down { purge } => sandbox.down(purge)?,
        Command::Status { output } => print(&match output {
            None => describe(&sandbox.status()?),
            Some(Format::Json) => serde_json::to_string_pretty(&sandbox.status()?)?,
            Some(Format::Yaml) => serde_saphyr::to_string(&sandbox.status()?)?,
        })?,
        Command::Kubeconfig { path: true } => print(&sandbox.kubeconfig()?.to_string_lossy())?,
        Command::Kubeconfig { path: false } => {
            let content = std::fs::read_to_string(sandbox.kubeconfig()?);
            print(&content.context("cannot read the sandbox's kubeconfig; `berth sandbox up` makes it yours")?)?;
        }
        Command::Exec { machine, command } => return sandbox.exec(&machine, &command),
        Command::Machine(MachineCommand::Add { name, version, nat }) => sandbox.add_machine(&name, version, nat)?,
        Command::Machine(MachineCommand::Halt { name }) => sandbox.halt_machine(&name)?,
        Command::Machine(MachineCommand::Boot { name }) => sandbox.boot_machine(&name)?,
        Command::Machine(MachineCommand::Remove { name }) => sandbox.remove_machine(&name)?,
        Command::Prepare { kubernetes, source } => {
            let source = source.resolve()?;
            anyhow::ensure!(kubernetes.is_some() || matches!(source, Source::Usual), "--releases needs --kubernetes");
            sandbox.prepare(kubernetes.zip(Some(source)))?;
        }
        Command::Push { name, files, entrypoint } => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            print(&runtime.block_on(sandbox.push_files(&name, &files, &entrypoint))?)?;
        }
        Command::Task { task } => sandbox.perform(task)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
    }
}

fn parse_file(text: &str) -> Result<(PathBuf, PathBuf)> {
    let (source, destination) = text.rsplit_once('=').context("expected SOURCE=DESTINATION")?;
    Ok((source.into(), destination.into()))
}

fn describe(status: &Status) -> String {
    let name = &status.name;
    if !status.exists {
        return format!("Sandbox {name} does not exist. Start it with `berth sandbox up`.");
    }
    let state = if status.running { "running" } else { "stopped; `berth sandbox up` brings it back" };
    let mut lines = vec![format!("Sandbox:   {name} ({state})")];
    for (label, address) in [("API:", status.api), ("Gateway:", status.gateway), ("Registry:", status.registry)] {
        lines.extend(address.map(|address| format!("{label:11}{address}")));
    }
    lines.push(format!("Uplink:    {}\n", if status.uplink { "on" } else { "off" }));

    let width = status.machines.iter().map(|machine| machine.name.as_str().len()).max().unwrap_or_default();
    let row = |[name, state, version, network, addresses]: [&str; 5]| {
        format!("{name:width$}   {state:7}   {version:7}   {network:7}   {addresses}")
    };
    lines.push(row(["MACHINE", "STATE", "VERSION", "NETWORK", "ADDRESSES"]));
    for machine in &status.machines {
        let addresses: Vec<_> = machine.addresses.iter().map(ToString::to_string).collect();
        let state = if machine.running { "Running" } else { "Off" };
        let network = if machine.nat { "NAT" } else { "Lab" };
        lines.push(row([machine.name.as_str(), state, &machine.version.to_string(), network, &addresses.join(",")]));
    }
    lines.join("\n")
}
