//! The node's kubelet, and the files that its flags and its configuration name.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::processes::Process;

pub struct Kubelet {
    process: Process,
    config: Value,
    pub kubeconfig: PathBuf,
}

impl Kubelet {
    /// Finds it, and makes its root this process's own.
    pub fn enter() -> Result<Self> {
        let process = Process::find("kubelet")?;
        std::os::unix::fs::chroot(process.directory.join("root")).context("cannot enter the kubelet's file system")?;
        std::env::set_current_dir("/")?;
        let config = process.flag("--config").map(|path| read_yaml(path.as_ref())).transpose()?.unwrap_or_default();
        let kubeconfig = process.flag("--kubeconfig").context("the kubelet has no --kubeconfig")?.into();
        Ok(Self { process, config, kubeconfig })
    }

    /// Makes `bundle` what it checks the API server against, as a server and as a client.
    pub fn trust(&self, bundle: &str) -> Result<()> {
        let mut kubeconfig = read_yaml(&self.kubeconfig)?;
        let cluster = kubeconfig.pointer_mut("/clusters/0/cluster").context("the kubeconfig names no cluster")?;
        if let Some(file) = cluster["certificate-authority"].as_str() {
            overwrite(file.as_ref(), bundle)?;
        } else if cluster["certificate-authority-data"] != STANDARD.encode(bundle) {
            cluster["certificate-authority-data"] = STANDARD.encode(bundle).into();
            overwrite(&self.kubeconfig, &serde_saphyr::to_string(&kubeconfig)?)?;
        }
        let in_config = || self.config["authentication"]["x509"]["clientCAFile"].as_str();
        self.process.flag("--client-ca-file").or_else(in_config).map_or(Ok(()), |file| overwrite(file.as_ref(), bundle))
    }

    /// The file that holds both the certificate and its key.
    pub fn client_certificate(&self) -> Result<PathBuf> {
        let user = read_yaml(&self.kubeconfig)?["users"][0]["user"].take();
        let file = user["client-certificate"].as_str().filter(|file| user["client-key"] == *file);
        Ok(file.context("the kubelet does not keep its client certificate as one that rotates it does")?.into())
    }

    /// `None` if it does not get one from the cluster.
    pub fn serving_certificate(&self) -> Result<Option<PathBuf>> {
        let file = self.client_certificate()?.with_file_name("kubelet-server-current.pem");
        Ok((self.config["serverTLSBootstrap"] == true).then_some(file))
    }

    /// systemd, or a virtual worker's init, starts it again. Its pods run on meanwhile.
    pub async fn restart(&self) -> Result<()> {
        self.process.stop(Signal::SIGTERM).await
    }
}

fn read_yaml(path: &Path) -> Result<Value> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_saphyr::from_str(&text).ok().with_context(|| format!("{} is not YAML", path.display()))
}

/// A virtual worker's bundle is a mounted Secret, for which this fails until the mount has caught up.
fn overwrite(path: &Path, content: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|found| found == content) {
        return Ok(());
    }
    let mode = fs::metadata(path).map_or(0o600, |found| found.permissions().mode());
    write_whole(path, content, mode)
        .with_context(|| format!("{} is not up to date, and cannot be written", path.display()))
}

pub fn write_whole(path: &Path, content: &str, mode: u32) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    std::io::Write::write_all(&mut file, content.as_bytes())?;
    file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
