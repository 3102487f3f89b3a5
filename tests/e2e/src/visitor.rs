//! Keeps asking for a page of [`crate::Tenant::serve_web`] while a test disturbs its workers.

use anyhow::{Result, ensure};

use crate::{Lab, Run};

/// Five times a second, for twenty minutes at most, until a file appears.
const SCRIPT: &str = r#"rm -f "$2"; for turn in $(seq 6000); do
    [ -e "$2" ] && break; curl -fsS -m 20 "http://$1" 2>&1 || echo "failed at $(date +%T)"; sleep 0.2; done"#;

impl Lab {
    /// Fails if any request from `machine` to `address` does, while `work` runs.
    pub fn visit_during(&self, machine: &str, address: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (mut visitor, stop) = (self.bare_berth("sandbox exec"), format!("/run/stop-visiting-{address}"));
        let visitor = visitor.args([machine, "--", "sh", "-c", SCRIPT, "visitor", address, &stop]).start()?;
        let outcome = work();
        self.shell(machine, &format!("touch {stop}"))?;
        outcome?;
        let answers = visitor.finish()?;
        let (failures, all): (Vec<_>, _) =
            (answers.lines().filter(|it| !it.starts_with("web-")).collect(), answers.lines().count());
        ensure!(failures.is_empty() && all > 50, "of {all} requests, these failed: {failures:?}");
        Ok(())
    }
}
