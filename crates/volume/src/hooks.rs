//! The commands that pods ask for around a backup.

use anyhow::{Context, Result, bail};

use crate::protocol::Hook;

pub trait Executor {
    /// A container that does not run has nothing to prepare.
    fn execute(&self, hook: &Hook, command: &[String]) -> Result<()>;
}

#[derive(Default)]
pub struct Hooks<E: Executor> {
    executor: E,
    /// Those whose first command was tried. Their second runs whatever happens to the backup.
    begun: Vec<Hook>,
}

impl<E: Executor> Hooks<E> {
    pub fn new(executor: E) -> Self {
        Self { executor, begun: Vec::new() }
    }

    pub fn run_first(&mut self, hooks: Vec<Hook>) -> Result<()> {
        if let Some((pod, fault)) = hooks.iter().find_map(|hook| Some((&hook.pod, hook.fault.as_ref()?))) {
            bail!("pod {pod}: {fault}");
        }
        hooks.into_iter().try_for_each(|hook| {
            self.begun.push(hook.clone());
            self.run(&hook, &hook.before).with_context(|| format!("the before-backup hook of pod {} failed", hook.pod))
        })
    }

    /// Returns the failures.
    pub fn run_last(&mut self) -> Vec<String> {
        let begun = std::mem::take(&mut self.begun);
        let failure = |hook: Hook| {
            let error = self.run(&hook, &hook.after).err()?;
            Some(format!("the after-backup hook of pod {} failed: {error:#}", hook.pod))
        };
        begun.into_iter().rev().filter_map(failure).collect()
    }

    fn run(&self, hook: &Hook, command: &[String]) -> Result<()> {
        if command.is_empty() { Ok(()) } else { self.executor.execute(hook, command) }
    }
}

impl<E: Executor> Drop for Hooks<E> {
    fn drop(&mut self) {
        for failure in self.run_last() {
            tracing::warn!("{failure}");
        }
    }
}
