//! The host's standing: on its disk first, and then in its next report.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_api::host::protocol::HostState;
use tokio::sync::watch;

use crate::files;

pub struct StateFile(watch::Sender<HostState>);

fn file() -> PathBuf {
    Path::new(super::STATE_DIRECTORY).join("standing.json")
}

impl StateFile {
    pub fn open() -> Result<Self> {
        let host_state = match std::fs::read(file()) {
            Err(error) if error.kind() == ErrorKind::NotFound => HostState::default(),
            read => serde_json::from_slice(&read?).with_context(|| format!("{} is damaged", file().display()))?,
        };
        Ok(Self(watch::Sender::new(host_state)))
    }

    pub fn subscribe(&self) -> watch::Receiver<HostState> {
        self.0.subscribe()
    }

    pub fn read(&self) -> HostState {
        self.0.borrow().clone()
    }

    pub fn write(&self, host_state: HostState) -> Result<()> {
        files::replace(file(), &serde_json::to_string(&host_state)?)?;
        self.0.send_replace(host_state);
        Ok(())
    }

    /// Shows `title` on the Host while `work` runs, and in its error.
    pub async fn step<T>(&self, title: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.0.send_modify(|host_state| host_state.step = Some(title.to_owned()));
        Box::pin(work).await.with_context(|| format!("{title} failed"))
    }

    pub fn fail(&self, error: &anyhow::Error) {
        self.0.send_modify(|host_state| host_state.failure = Some(format!("{error:#}")));
    }
}
