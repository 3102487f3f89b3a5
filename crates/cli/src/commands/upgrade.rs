//! `berth upgrade`.

use anyhow::Result;
use berth_api::version::Version;
use berth_client::upgrade::Upgrade;

use crate::target::Global;

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// The Kubernetes version to reach
    #[arg(long)]
    version: Version,
    /// The patch to use for a minor on the way; can be repeated [default: the one that `berth image push` builds]
    #[arg(long, value_name = "VERSION")]
    via: Vec<Version>,
    /// Leave alone joined machines, which are in no pool
    #[arg(long)]
    skip_machines: bool,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        let upgrade = Upgrade { version: self.version, via: self.via, skips_machines: self.skip_machines };
        Box::pin(upgrade.run(&target, &self.name, |path| target.require_images(path.iter().copied()))).await
    }
}
