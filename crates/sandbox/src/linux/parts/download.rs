//! Files from the network, in memory until they have been checked.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, ProgressBar};

use crate::linux::process;

const ATTEMPTS: u32 = 3;

/// Refuses more than `limit` bytes.
pub fn get(url: &str, limit: usize, spinner: &ProgressBar) -> Result<Vec<u8>> {
    let runtime = process::runtime()?;
    let mut outcome = runtime.block_on(attempt(url, limit, spinner));
    for pause in 1..ATTEMPTS {
        let may_pass = |error: &reqwest::Error| !error.is_builder() && error.status().is_none_or(|it| it != 404);
        if outcome.as_ref().is_err_and(|error| error.downcast_ref().is_some_and(may_pass)) {
            std::thread::sleep(Duration::from_secs(pause.into()));
            outcome = runtime.block_on(attempt(url, limit, spinner));
        }
    }
    outcome.with_context(|| format!("cannot download {url}"))
}

async fn attempt(url: &str, limit: usize, spinner: &ProgressBar) -> Result<Vec<u8>> {
    let client = reqwest::Client::builder()
        .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(30))
        .read_timeout(Duration::from_mins(2))
        .timeout(process::LONG)
        .build()?;
    let (mut response, mut bytes) = (client.get(url).send().await?.error_for_status()?, Vec::new());
    while let Some(chunk) = response.chunk().await? {
        ensure!(bytes.len() + chunk.len() <= limit, "it is longer than {limit} bytes");
        bytes.extend_from_slice(&chunk);
        let name = url.rsplit('/').next().unwrap_or_default();
        spinner.set_message(format!("{name}: {}", HumanBytes(bytes.len() as u64)));
    }
    Ok(bytes)
}
