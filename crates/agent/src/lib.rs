//! What Berth runs on nodes: the node agent, the mover to a new CA, the init of a virtual worker, the agent of a host,
//! and that of an Operation's task.

#[cfg(target_os = "linux")]
mod cgroup_version;
#[cfg(target_os = "linux")]
mod cri;
#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
mod forwarder;
#[cfg(target_os = "linux")]
mod host;
#[cfg(target_os = "linux")]
mod mounts;
#[cfg(target_os = "linux")]
mod mover;
#[cfg(target_os = "linux")]
mod node;
#[cfg(target_os = "linux")]
mod processes;
#[cfg(target_os = "linux")]
mod programs;
#[cfg(target_os = "linux")]
mod releases;
#[cfg(target_os = "linux")]
mod repeated_errors;
#[cfg(target_os = "linux")]
mod task;
#[cfg(target_os = "linux")]
mod worker;

use berth_api::host::protocol::Invitation;
use berth_api::operation::protocol::TaskConfig;
use berth_api::roles::{AgentConfig, ForwarderConfig, MoverConfig, PoliciesConfig, WorkerConfig};
use berth_api::snapshot::VolumeServerConfig;

/// Serves the node-local API address, the tunnel and the pod network until SIGTERM.
pub fn run_agent(config: AgentConfig) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(node::serve(config));
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("the agent for {} runs only on Linux", config.names.nodes())
}

/// Enforces the cluster's NetworkPolicies on this node until SIGTERM, where another program has made its pod network.
pub fn run_policies(config: PoliciesConfig) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(node::enforce_alone(config));
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("the policies of {} are enforced only on Linux", config.api)
}

/// Leads the old address of an imported cluster's API to its tenant, until it is killed.
pub fn run_forwarder(config: ForwarderConfig) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(forwarder::serve(config));
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("only Linux machines forward to {}", config.gateway)
}

/// Moves this node to a new CA, and then waits for SIGTERM.
pub fn run_mover(config: MoverConfig) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(mover::serve(config));
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("only Linux nodes can be moved to {}", config.bundle)
}

/// Makes this machine a Host, and starts its agent as a service.
pub fn enrol_host(invitation: Invitation) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(host::enrol(invitation));
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("only Linux machines can enrol at {}", invitation.contact.address)
}

/// Follows the operator's orders until SIGTERM, or until it has installed a newer agent.
pub fn run_host() -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(host::serve());
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("the agent of a host runs only on Linux")
}

/// Takes the steps that the operator orders, on this node, until SIGTERM.
pub fn run_task(config: TaskConfig) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(task::serve(config));
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("the steps of {} run only on Linux", config.config_map)
}

/// Runs containerd and a kubelet until SIGTERM. It must be called in PID 1, before any thread is started.
pub fn run_worker(config: WorkerConfig) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(worker::prepare(config)?.supervise());
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("a worker for {} runs only on Linux", config.server)
}

/// Becomes runc, for the containerd of a confined worker.
pub fn run_runc(arguments: &[std::ffi::OsString]) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return worker::runc::run(arguments);
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("runc takes {arguments:?} only on Linux")
}

/// Fails unless a virtual worker could run confined in this container's place.
pub fn probe_confinement() -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return worker::user_namespace::probe();
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("workers run only on Linux")
}

/// Serves the volumes in a snapshot of a worker's claim until SIGTERM.
pub fn run_snapshot(config: VolumeServerConfig) -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return block_on(worker::serve_snapshot(config));
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("volumes are served only on Linux, with {}", config.certificate.display())
}

#[cfg(target_os = "linux")]
fn block_on(role: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(role);
    // A DNS lookup that hangs must not delay the exit.
    runtime.shutdown_background();
    result
}

#[cfg(target_os = "linux")]
fn variable(name: &str) -> anyhow::Result<String> {
    std::env::var(name).map_err(|_| anyhow::anyhow!("the variable {name} must be set from the downward API"))
}
