//! What a management cluster with several nodes and enforced NetworkPolicies does to tenants, and what machines that
//! are not Berth's alone do.

mod isolation;
mod machines;
mod nodes;
mod openshift;

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use berth_e2e::{Lab, Space};

/// One at a time, since they take nodes and DNS away.
pub fn in_a_realistic_cluster(name: &str, test: impl FnOnce(&Space) -> Result<()>) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Space::test_in(Lab::realistic()?, name, test)
}
