//! Storage with CSI snapshots: upstream's snapshot controller and sidecars, and the driver in `tests/tools/csi`.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::tools::{CSI_DRIVER, CSI_PROVISIONER, CSI_SNAPSHOTTER, SNAPSHOT_CONTROLLER};
use crate::{Lab, Run};

const DRIVER: &str = "disks.berth.test";
const HOME: &str = "/opt/disks";
const START: &str = r#"
test -e /dev/loop-control || mknod /dev/loop-control c 10 237
for number in $(seq 0 63); do test -e /dev/loop$number || mknod /dev/loop$number b 7 $number; done
kubectl config view --raw --flatten >kubeconfig; touch taken
socket=/var/lib/kubelet/plugins_registry/disks.sock
start() { systemd-run --quiet --same-dir --property=Restart=always --unit="disks-$1" ./"$@"; }
start driver $socket
start snapshot-controller --kubeconfig=kubeconfig
start csi-provisioner --kubeconfig=kubeconfig --csi-address=$socket
start csi-snapshotter --kubeconfig=kubeconfig --csi-address=$socket"#;

pub struct Disks<'a>(&'a Lab);

impl<'a> Disks<'a> {
    /// The StorageClass, and the size of each disk.
    pub const CLASS: &'static str = "disks";
    pub const SIZE: &'static str = "512Mi";

    /// They stay until the sandbox ends, so it should be one of [`Lab::apart`].
    pub fn install(lab: &'a Lab) -> Result<Self> {
        let (_, source) = SNAPSHOT_CONTROLLER.source("github.com/kubernetes-csi/external-snapshotter/client/v8")?;
        lab.kubectl.command("apply --kustomize").arg(source.join("config/crd")).run()?;
        lab.kubectl.run("wait crd --all --for=condition=Established")?;

        let (files, this) = (tempfile::tempdir()?, Self(lab));
        Command::new("mke2fs").args(["-q", "-t", "ext4"]).arg(files.path().join("blank")).arg("512M").run()?;
        for tool in [CSI_DRIVER, CSI_PROVISIONER, CSI_SNAPSHOTTER, SNAPSHOT_CONTROLLER] {
            let program = tool.path()?;
            fs::copy(&program, files.path().join(program.file_name().unwrap_or_default()))?;
        }
        this.upload(files.path())?;
        this.shell(START)?;

        let storage = "storage.k8s.io/v1";
        let objects = [
            json!({ "apiVersion": storage, "kind": "CSIDriver", "metadata": { "name": DRIVER }, "spec": { "attachRequired": false } }),
            json!({
                "apiVersion": storage, "kind": "StorageClass", "metadata": { "name": Self::CLASS },
                "provisioner": DRIVER, "volumeBindingMode": "WaitForFirstConsumer",
            }),
            json!({
                "apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshotClass",
                "metadata": { "name": Self::CLASS, "annotations": { "berth.dev/crash-consistent": "true" } },
                "driver": DRIVER, "deletionPolicy": "Delete",
            }),
        ];
        objects.iter().try_for_each(|object| lab.kubectl.apply(object)).map(|()| this)
    }

    /// How many snapshots have ever been taken.
    pub fn taken(&self) -> Result<usize> {
        Ok(self.shell("wc -l <taken")?.parse()?)
    }

    /// How many disks and snapshots take room now.
    pub fn count(&self) -> Result<usize> {
        Ok(self.shell("find . -type f -name 'pvc-*' -o -name 'snapshot-*-*-*' | wc -l")?.parse()?)
    }

    pub fn refuse_snapshots(&self) -> Result<()> {
        self.shell("touch refuse").map(drop)
    }

    fn shell(&self, script: &str) -> Result<String> {
        self.0.shell("management", &format!("cd {HOME}; {script}"))
    }

    fn upload(&self, directory: &Path) -> Result<()> {
        let archive = tempfile::NamedTempFile::new()?;
        Command::new("tar").args(["--sparse", "-cf"]).arg(archive.path()).arg("-C").arg(directory).arg(".").run()?;
        let mut unpack = self.0.bare_berth("sandbox exec management -- timeout 300 sh -ec");
        unpack.arg(format!("mkdir {HOME}; tar -xC {HOME}")).stdin(File::open(archive.path())?);
        ensure!(unpack.status()?.success(), "cannot copy the driver to the management machine");
        Ok(())
    }
}
