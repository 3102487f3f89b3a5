//! Upstream's tunnel, under the names by which tenants look for it.

use anyhow::Result;
use berth_plan::render::images::KONNECTIVITY_VERSION;

use crate::tools::{KONNECTIVITY_AGENT, KONNECTIVITY_SERVER};
use crate::{Lab, Run};

impl Lab {
    pub fn push_konnectivity(&self) -> Result<()> {
        for (tool, program) in [(KONNECTIVITY_SERVER, "proxy-server"), (KONNECTIVITY_AGENT, "proxy-agent")] {
            let mut push = self.bare_berth(&format!("sandbox push kas-network-proxy/{program}:{KONNECTIVITY_VERSION}"));
            push.arg(format!("{}=/{program}", tool.path()?.display())).run()?;
        }
        Ok(())
    }
}
