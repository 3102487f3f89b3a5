//! Runs the commands that pods ask for around a backup.

use anyhow::Result;
use berth_volume::hooks::Executor;
use berth_volume::protocol::Hook;
use tokio::runtime::Handle;

use crate::cri::Runtime;

pub type Hooks = berth_volume::hooks::Hooks<Containerd>;

#[derive(Default)]
pub struct Containerd;

impl Executor for Containerd {
    fn execute(&self, hook: &Hook, command: &[String]) -> Result<()> {
        Handle::current().block_on(async {
            let runtime = Runtime::connect().await?;
            let containers = runtime.containers().await?;
            match containers.iter().find(|it| it.pod("uid") == hook.uid && it.is_running_as(&hook.container)) {
                Some(container) => runtime.execute(container, command, hook.seconds).await,
                None => Ok(()),
            }
        })
    }
}
