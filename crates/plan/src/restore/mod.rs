//! How a backup gets into a tenant.
//!
//! ```text
//! a Restore's pod reads and checks it ─┐                ┌─ a new tenant, with the backup's resources ─┐
//!                                      ├─► decide ─► or ┤                                             ├─► the tenant loads it
//! or the command does, on its computer ┘                └─ an annotation on the one that exists ──────┘
//! ```

mod decision;
pub mod planner;
mod pod;
mod resources;

use berth_api::Restore;
use berth_api::names::{Name, digest};
use berth_api::tenant::FORK_MARK;
use serde_json::{Value, json};

pub use self::decision::{Decision, NewTenant, Request, Surroundings, Way, key_secrets, original_key, shares_keys};
pub use self::pod::{pod_key, secret_key, set};
use crate::objects::Key;

/// On a Restore's pod: the short name of the tenant that may fetch the file.
const TARGET_LABEL: &str = "berth.dev/restore-into";

pub(crate) fn pod_labels(tenant: &Name) -> Value {
    json!({ TARGET_LABEL: tenant.short() })
}

/// Tells this try of this Restore from all other transfers.
fn transfer_id(restore: &Restore) -> String {
    let retries = restore.status.as_ref().and_then(|status| status.retries);
    digest(&json!([restore.metadata.uid, retries]).to_string(), 12)
}

fn has_asked_for(restore: &Restore, transfer: &str) -> bool {
    transfer.trim_start_matches(FORK_MARK) == transfer_id(restore)
}

/// The address of the pod that has the file for a tenant's transfer, and the Secret that opens it.
pub(crate) fn source_for(restore: &Restore, transfer: &str) -> Option<(String, Key)> {
    let ip = restore.status.as_ref()?.pod_ip.clone().filter(|_| has_asked_for(restore, transfer))?;
    Some((ip, secret_key(restore)))
}
