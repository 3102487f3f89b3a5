//! The changes that a user asks for. Each holds the sandbox's lock, and picks up wherever an earlier one was killed.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};

use super::cgroup::Group;
use super::lock::Lock;
use super::progress::step;
use super::{builds, cluster, daemon, host, ingress, machine, network, nodes, parts, process};
use crate::addresses::FIRST_NUMBER;
use crate::paths::{self, Paths};
use crate::state::{Machine, Ports, State};
use crate::{MachineName, NAME_VARIABLE, UpOptions, Version, files};

pub fn up(paths: &Paths, options: UpOptions) -> Result<()> {
    let _lock = Lock::sandbox(paths)?;
    parts::prepare()?;
    let mut state = settle(paths, options)?;

    if !network::exists(paths) {
        host::warn_of_low_limits();
        // Whatever still runs is wired to a switch that nothing else can reach.
        Group::sandbox(paths).destroy()?;
        network::create(paths, state.ipv6)?;
    }
    daemon::releases::publish(paths)?;
    daemon::start(paths)?;

    let pushed = state.tag_of(Path::new(process::SELF))?.is_some();
    let build = (!pushed).then(|| step("Building images", |spinner| builds::push(&state, spinner))).transpose()?;

    if !state.founded {
        state.management_nodes().try_for_each(|node| machine::erase(paths, &node))?;
    }
    for (name, machine) in &state.machines {
        if !machine.halted {
            machine::power_on(paths, &state, name)?;
        }
    }
    if !state.founded {
        step("Creating the management cluster", |_| cluster::found(paths, &state))?;
        nodes::join(paths, &state)?;
        state.founded = true;
        state.save(paths)?;
    }
    cluster::share_access(paths, &state)?;
    step("Waiting for the management cluster", |_| cluster::wait_until_ready(paths))?;
    if let Some(build) = build {
        step("Loading images into the management cluster", |_| {
            cluster::preload(paths, &state, &build.tag)?;
            nodes::enforce_policies(paths, &state, &build.tag)?;
            state.builds.retain(|earlier| earlier.fingerprint != build.fingerprint);
            state.builds.push(build);
            state.save(paths)?;
            builds::prune(paths, &mut state)
        })?;
    }
    if state.ports.ingress.is_some() {
        ingress::install(paths, &state)?;
    }
    files::write(paths.ready(), "")
}

/// Records what the sandbox is to be, before anything is done about it.
fn settle(paths: &Paths, options: UpOptions) -> Result<State> {
    options.version.map_or(Ok(()), parts::require)?;
    files::directory(&paths.state)?;
    files::directory(&paths.run)?;
    files::directory_with_mode(&paths.private(), 0o700)?;
    let mut state = match State::load(paths)? {
        Some(state) => state,
        None => State {
            ports: host::choose_ports(paths).map(|[api, gateway, registry]| Ports {
                api,
                gateway,
                registry,
                ingress: None,
            })?,
            owner: 0,
            ipv6: host::has_ipv6(),
            uplink: false,
            founded: false,
            nodes: options.nodes,
            machines: BTreeMap::new(),
            builds: Vec::new(),
        },
    };
    let first = state.machines.entry(MachineName::first());
    let first = first.or_insert_with(|| new_machine(FIRST_NUMBER, options.version.unwrap_or_default(), false));
    ensure!(
        options.version.is_none_or(|version| version == first.version),
        "this sandbox was made with Kubernetes {}; run `berth sandbox down` first, or name another with {NAME_VARIABLE}",
        first.version
    );
    first.halted = false;
    let version = first.version;
    ensure!(
        options.nodes.is_none() || options.nodes == state.nodes,
        "this sandbox was made with other nodes; run `berth sandbox down` first, or name another with {NAME_VARIABLE}"
    );
    for (name, number) in state.management_nodes().zip(FIRST_NUMBER..) {
        state.machines.entry(name).or_insert_with(|| new_machine(number, version, false));
    }
    state.owner = host::invoking_user().unwrap_or(state.owner);
    if let Some(uplink) = options.uplink.filter(|uplink| *uplink != state.uplink) {
        // The daemon reads this setting when it starts.
        daemon::stop(paths)?;
        state.uplink = uplink;
    }
    if options.ingress && state.ports.ingress.is_none() {
        daemon::stop(paths)?;
        // First, so that its other ports are not chosen again.
        state.save(paths)?;
        state.ports.ingress = Some(host::choose_ports(paths)?);
    }
    state.save(paths)?;
    Ok(state)
}

fn new_machine(number: u8, version: Version, nat: bool) -> Machine {
    Machine { number, nat, version, system: paths::SYSTEM.into(), halted: false }
}

pub fn down(paths: &Paths, purge: bool) -> Result<()> {
    let _lock = Lock::sandbox(paths)?;
    let others: Vec<_> = host::sandboxes().into_iter().filter(|name| *name != paths.name).collect();
    ensure!(
        !purge || others.is_empty(),
        "other sandboxes run from the download cache: {}; take each down first, naming it with {NAME_VARIABLE}",
        others.join(", ")
    );
    step("Removing the sandbox", |_| {
        Group::sandbox(paths).destroy()?;
        network::destroy(paths)?;
        // First, so that an `up` after a crash here starts afresh and does not trust what is left.
        files::remove(&paths.record())?;
        files::remove(&paths.state)?;
        files::remove(&paths.run)
    })?;
    // Stays while it holds another sandbox.
    let _ = std::fs::remove_dir(paths::STATE_ROOT);
    if purge { parts::purge() } else { Ok(()) }
}

pub fn add(paths: &Paths, name: &MachineName, version: Version, nat: bool) -> Result<()> {
    let _lock = Lock::sandbox(paths)?;
    let mut state = running(paths)?;
    if let Some(existing) = state.machines.get(name) {
        // A machine with no disk is one whose `add` was cut short.
        ensure!(
            !machine::disk::exists(paths, name) && (existing.version, existing.nat) == (version, nat),
            "machine {name} exists already; `berth sandbox machine remove {name}` makes room for a new one"
        );
    } else {
        parts::prepare().and_then(|()| parts::require(version))?;
        machine::erase(paths, name)?;
        state.machines.insert(name.clone(), new_machine(state.free_number()?, version, nat));
        state.save(paths)?;
    }
    machine::power_on(paths, &state, name)
}

pub fn halt(paths: &Paths, name: &MachineName) -> Result<()> {
    let _lock = Lock::sandbox(paths)?;
    set_halted(paths, &mut State::require(paths)?, name, true)?;
    machine::power_off(paths, name)
}

pub fn boot(paths: &Paths, name: &MachineName) -> Result<()> {
    let _lock = Lock::sandbox(paths)?;
    let mut state = running(paths)?;
    parts::prepare()?;
    set_halted(paths, &mut state, name, false)?;
    machine::power_on(paths, &state, name)
}

pub fn remove(paths: &Paths, name: &MachineName) -> Result<()> {
    let _lock = Lock::sandbox(paths)?;
    let mut state = State::require(paths)?;
    ensure!(!state.is_management_node(name), "machine {name} is the sandbox itself; `berth sandbox down` removes it");
    set_halted(paths, &mut state, name, true)?;
    machine::erase(paths, name)?;
    state.machines.remove(name);
    state.save(paths)
}

fn set_halted(paths: &Paths, state: &mut State, name: &MachineName, halted: bool) -> Result<()> {
    let machine = Machine { halted, ..state.machine(name)?.clone() };
    state.machines.insert(name.clone(), machine);
    state.save(paths)
}

fn running(paths: &Paths) -> Result<State> {
    let state = State::require(paths)?;
    ensure!(
        network::exists(paths) && files::is_held(&paths.daemon_alive()),
        "the sandbox is not running; start it with `berth sandbox up`"
    );
    Ok(state)
}
