//! Runs the commands that pods ask for around a backup.

use anyhow::{Context, Result, bail};
use berth_volume::protocol::Hook;
use tokio::runtime::Handle;

use crate::cri::Runtime;

/// Those whose first command was tried. Their second runs whatever happens to the backup.
#[derive(Default)]
pub struct Hooks(Vec<Hook>);

impl Hooks {
    pub fn run_first(&mut self, hooks: Vec<Hook>) -> Result<()> {
        if let Some((pod, fault)) = hooks.iter().find_map(|hook| Some((&hook.pod, hook.fault.as_ref()?))) {
            bail!("pod {pod}: {fault}");
        }
        hooks.into_iter().try_for_each(|hook| {
            self.0.push(hook.clone());
            run(&hook, &hook.before).with_context(|| format!("the hook of pod {} before the backup", hook.pod))
        })
    }

    /// Returns the failures.
    pub fn run_last(&mut self) -> Vec<String> {
        let failure = |hook: Hook| {
            let error = run(&hook, &hook.after).err()?;
            Some(format!("the hook of pod {} after the backup: {error:#}", hook.pod))
        };
        self.0.drain(..).rev().filter_map(failure).collect()
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        for failure in self.run_last() {
            tracing::warn!("{failure}");
        }
    }
}

/// A container that does not run has nothing to prepare.
fn run(hook: &Hook, command: &[String]) -> Result<()> {
    if command.is_empty() {
        return Ok(());
    }
    Handle::current().block_on(async {
        let runtime = Runtime::connect().await?;
        let containers = runtime.containers().await?;
        match containers.iter().find(|it| it.pod("uid") == hook.uid && it.is_running_as(&hook.container)) {
            Some(container) => runtime.execute(container, command, hook.seconds).await,
            None => Ok(()),
        }
    })
}
