//! The commands of the manual's page on migration. Each needs its own clusters, so the page cannot run as one script.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

const PAGE: &str = include_str!("../../../../../docs/tasks/migrate.md");

/// The arguments of the page's first `berth` command that has `marker`, with the test's `values` for the examples'.
pub fn command(marker: &str, values: &[(&str, &str)]) -> Result<String> {
    let line = PAGE.lines().filter_map(|line| line.strip_prefix("berth ")).find(|line| line.contains(marker));
    let words = line.with_context(|| format!("the page has no command with {marker}"))?.split_whitespace();
    let values: BTreeMap<_, _> = values.iter().copied().collect();
    let words = words.take_while(|word| *word != "#").map(|word| *values.get(word).unwrap_or(&word));
    Ok(words.collect::<Vec<_>>().join(" "))
}
