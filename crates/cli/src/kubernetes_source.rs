//! The flags that say where the programs of a release of Kubernetes come from.

use std::path::PathBuf;

use anyhow::Result;
use berth_sandbox::Source;

#[derive(Debug, clap::Args)]
pub struct KubernetesSource {
    /// A folder that holds that version's programs, in place of a download; can be repeated for another architecture
    #[arg(long, value_name = "DIR", requires = "kubernetes", conflicts_with = "releases")]
    from: Vec<PathBuf>,
    /// Where to download the programs and their SHA-256 files, laid out as the default is [default: https://dl.k8s.io/release]
    #[arg(long, value_name = "URL")]
    releases: Option<String>,
}

impl KubernetesSource {
    pub fn resolve(self) -> Result<Source> {
        let folders = self.from.into_iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
        Ok(self
            .releases
            .map_or(if folders.is_empty() { Source::Usual } else { Source::Folders(folders) }, Source::Releases))
    }
}
