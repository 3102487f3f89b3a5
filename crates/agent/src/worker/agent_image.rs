//! Gives containerd the agent's image, made of the worker's own Berth. The registry that has it may take only the
//! management nodes' logins, or be at an address that is closed to workers.

use std::io::BufWriter;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_image::Executable;
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_mins(3);

/// Nothing else may wait for children meanwhile.
pub async fn import(name: &str, snapshotter: &str) -> Result<()> {
    let mut ctr = Command::new("ctr");
    // Pinned, since the kubelet could not get it back after collecting it.
    ctr.args(["--namespace=k8s.io", "images", "import", "--local", "--label=io.cri-containerd.pinned=pinned"]);
    ctr.args(["--snapshotter", snapshotter, "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let name = name.to_owned();
    let work = tokio::task::spawn_blocking(move || {
        let (image, mut ctr) = (Executable::of_this_image()?.image(), ctr.spawn().context("cannot run ctr")?);
        let written = image.write_archive(&name, BufWriter::new(ctr.stdin.take().context("ctr has no input")?));
        let output = ctr.wait_with_output()?;
        ensure!(output.status.success(), "ctr: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(written?)
    });
    timeout(DEADLINE, work).await.context("it has not ended in time")??
}
