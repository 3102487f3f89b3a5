//! Creates, awaits, reaches, claims and restores tenants, with the rights of its user. It prints nothing: what a person
//! should see meanwhile goes to the [`Reporter`] of the [`Target`].

pub mod access;
pub mod backup;
pub mod choices;
pub mod claim;
pub mod create;
pub mod delete;
pub mod diagnosis;
pub mod enrolment;
mod file_stream;
pub mod handover;
pub mod host;
pub mod local_files;
pub mod operation;
pub mod port_forward;
mod report;
pub mod restore;
pub mod scale;
pub mod sleep;
mod target;
pub mod time;
pub mod upgrade;
pub mod wait;

pub use self::report::{Progress, Reporter, harmless};
pub use self::target::{Target, require_unmanaged};

/// Text that no other request has.
pub fn unique() -> anyhow::Result<String> {
    Ok(berth_pki::BootstrapToken::generate()?.id)
}
