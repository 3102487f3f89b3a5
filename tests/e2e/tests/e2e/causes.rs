//! A tenant that is not ready says what really stands in its way.

use anyhow::{Result, ensure};
use berth_e2e::{Run, Space, eventually, refusal};
use serde_json::json;

use crate::flags::{hardened, liveness_probes_pass};

fn assert_cause(space: &Space, name: &str, reason: &str, words: &str) -> Result<()> {
    eventually(|| {
        let message = space.kubectl.wait_for_fault(&format!("tc {name}"), "Ready", reason)?;
        ensure!(message.contains(words), "{message}");
        let described = space.berth("describe").arg(name).run()?;
        ensure!(described.lines().any(|line| line.starts_with("Status:") && line.contains(words)), "{described}");
        Ok(())
    })
}

#[test]
fn images_and_flags_that_do_not_work_are_named_and_can_be_mended() -> Result<()> {
    Space::test("causes", |space| {
        let edit = |spec| space.kubectl.patch("tc sick", &json!({ "spec": spec }));
        space.apply(
            "TenantCluster",
            "sick",
            &json!({ "storage": { "etcd": { "image": "sandbox.local/etcd:nonesuch" } } }),
        )?;
        assert_cause(space, "sick", "ImageNotPulled", "sandbox.local/etcd:nonesuch")?;
        refusal(space.lab.bare_berth("--sandbox --timeout=1s -n causes create sick").run(), "cannot be pulled");

        let flags = |api: &[&str], scheduler: &[&str]| json!({ "controlPlane": { "apiServer": { "extraArgs": api }, "scheduler": { "extraArgs": scheduler } } });
        edit(flags(&["--no-such-flag=1"], &[]))?;
        edit(json!({ "storage": null }))?;
        assert_cause(space, "sick", "ContainerFailed", "kube-apiserver failed: unknown flag: --no-such-flag")?;

        edit(flags(&[], &["--nor-this"]))?;
        assert_cause(space, "sick", "ContainerFailed", "kube-scheduler failed: unknown flag: --nor-this")?;
        edit(hardened(space)?)?;
        space.kubectl.wait_until("tc sick", &["Ready", "UpToDate", "Stable"])?;
        liveness_probes_pass(&space.tenant("sick")?)?;

        let serving = staying_pods(space)?;
        edit(json!({ "controlPlane": { "scheduler": { "extraArgs": ["--nor-that"] } } }))?;
        assert!(space.kubectl.wait_for_fault("tc sick", "UpToDate", "ContainerFailed")?.contains("--nor-that"));
        assert!(staying_pods(space)?.contains(&serving), "the pod that served was stopped");

        let warnings = space.kubectl.run("events --for=tc/sick --types=Warning")?;
        assert!(warnings.contains("ImageNotPulled") && warnings.contains("ContainerFailed"), "{warnings}");
        Ok(())
    })
}

/// Those of the control plane that are not being deleted.
fn staying_pods(space: &Space) -> Result<String> {
    let pods = space.tenant("sick")?.pods("control-plane")?;
    Ok(pods
        .iter()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        .map(berth_plan::objects::name)
        .collect())
}
