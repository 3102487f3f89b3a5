//! The operator and the command against a real control plane with no node. All that needs no running pod is tested here.

mod access;
mod causes;
mod claims;
mod commands;
mod console;
mod deletion;
mod examples;
mod flags;
mod gitops;
mod policies;
mod pools;
mod restores;
mod rights;
mod sleep;
mod steady;
mod storage;
mod validation;

use std::process::Command;
use std::sync::LazyLock;

use anyhow::Result;
use berth_testkit::{Kubectl, Management, Namespace};

static MANAGEMENT: LazyLock<Management> =
    LazyLock::new(|| Management::start(env!("CARGO_BIN_EXE_berth").into()).expect("no control plane"));

fn test(name: &str, test: impl FnOnce(&Namespace) -> Result<()>) -> Result<()> {
    MANAGEMENT.test(name, test)
}

fn berth(kubectl: &Kubectl, words: &str) -> Command {
    MANAGEMENT.berth(kubectl, words)
}
