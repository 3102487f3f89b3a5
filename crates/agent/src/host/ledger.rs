//! The host's standing: on its disk first, and then in its next report.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_api::host::protocol::Standing;
use tokio::sync::watch;

use crate::files;

pub struct Ledger(watch::Sender<Standing>);

fn file() -> PathBuf {
    Path::new(super::STATE_DIRECTORY).join("standing.json")
}

impl Ledger {
    pub fn open() -> Result<Self> {
        let standing = match std::fs::read(file()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Standing::default(),
            read => serde_json::from_slice(&read?).with_context(|| format!("{} is damaged", file().display()))?,
        };
        Ok(Self(watch::Sender::new(standing)))
    }

    pub fn subscribe(&self) -> watch::Receiver<Standing> {
        self.0.subscribe()
    }

    pub fn read(&self) -> Standing {
        self.0.borrow().clone()
    }

    pub fn write(&self, standing: Standing) -> Result<()> {
        files::replace(file(), &serde_json::to_string(&standing)?)?;
        self.0.send_replace(standing);
        Ok(())
    }

    /// Shows `title` on the Host while `work` runs, and in its error.
    pub async fn step<T>(&self, title: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.0.send_modify(|standing| standing.step = Some(title.to_owned()));
        Box::pin(work).await.with_context(|| format!("{title} failed"))
    }

    pub fn fail(&self, error: &anyhow::Error) {
        self.0.send_modify(|standing| standing.failure = Some(format!("{error:#}")));
    }
}
