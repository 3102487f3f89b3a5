//! What is wrong with a tenant or a pool, and the next step. It is told from their status alone, so it wakes nothing.

mod advice;
pub mod pool;
pub mod tenant;

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Failure,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub message: String,
    /// Completes "To fix it,".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mend: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, message: message.into(), mend: None }
    }

    pub fn warning(check: &'static str, message: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { level: Level::Warning, mend: Some(mend.into()), ..Self::ok(check, message) }
    }

    pub fn failure(check: &'static str, message: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { level: Level::Failure, ..Self::warning(check, message, mend) }
    }

    /// One check that cannot be made does not hide the others.
    pub fn or_unknown(check: &'static str, finding: Result<Self>) -> Self {
        finding.unwrap_or_else(|error| {
            let message = format!("not checked: {error:#}");
            if error.downcast_ref::<berth_kube::Error>().is_some_and(|it| it.has_code(403)) {
                return Self::warning(check, message, "run this again as a user who may read that");
            }
            Self::failure(
                check,
                message,
                "fix any failure above, check this computer's way to the cluster, and run this again",
            )
        })
    }
}
