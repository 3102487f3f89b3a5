//! The client's end of the line to a backup job.

use anyhow::{Result, bail};
use berth_api::roles::port;
use berth_plan::backup_job::progress;
use berth_plan::objects::{PodExt, kind};
use berth_plan::tenant::transfer::Progress;
use berth_store::data::Duplex;
use k8s_openapi::api::core::v1::Pod;
use tokio::io::DuplexStream;

use crate::port_forward::{self, Forbidden};
use crate::wait::Check;
use crate::{Target, harmless};

const BUFFER: usize = 256 << 10;

pub struct Line {
    pub stream: Box<dyn Duplex>,
    /// Of the task that carries its bytes.
    end: Box<dyn Fn() + Send>,
}

impl Line {
    /// To a task of this process.
    pub fn to<F: Future<Output: Send> + Send + 'static>(serve: impl FnOnce(DuplexStream) -> F) -> Self {
        let (near, far) = tokio::io::duplex(BUFFER);
        let task = tokio::spawn(serve(far)).abort_handle();
        Self { stream: Box::new(near), end: Box::new(move || task.abort()) }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        (self.end)();
    }
}

/// One try to reach the backup job in this pod.
pub async fn call(target: &Target, name: &str) -> Result<Check<Line>> {
    let Some(pod) = target.cluster.find::<Pod>(&target.key(kind::POD, name)).await? else {
        return Ok(Check::NotYet("its pod is not there yet".into()));
    };
    match progress(&pod, &[]) {
        Progress::Failed(why) => bail!("{}", harmless(&why)),
        Progress::Pending(why) if pod.phase() != "Running" => return Ok(Check::NotYet(why)),
        _ => {}
    }
    let mut forwarder = match port_forward::open(&target.cluster, &target.namespace, name, port::BACKUP_JOB).await {
        Err(error) if !error.is::<Forbidden>() => return Ok(Check::NotYet(format!("{error:#}"))),
        opened => opened?,
    };
    let Some(stream) = forwarder.take_stream(port::BACKUP_JOB) else { bail!("the port-forward has no stream") };
    let mut line = Line { stream: Box::new(stream), end: Box::new(move || forwarder.abort()) };
    let is_answered = berth_backup::file_stream::is_answered(&mut line.stream).await;
    Ok(if is_answered { Check::Done(line) } else { Check::NotYet(berth_plan::backup_job::STARTING.into()) })
}
