//! The images of each build of Berth that uses the sandbox: pushed once, and removed when they are old and unused.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_image::{Executable, Files};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use serde_json::Value;

use super::{cluster, process};
use crate::addresses::DOMAIN;
use crate::paths::{self, Paths};
use crate::state::{Build, State, fingerprint};
use crate::system::System;
use crate::{files, images};

/// How many of the newest builds stay, whether or not a pod uses them.
const KEPT: usize = 3;

/// Pushes what the registry lacks, of the stock images and of this executable's.
pub fn push(state: &State, spinner: &ProgressBar) -> Result<Build> {
    let berth = Executable::current()?;
    let build = Build {
        fingerprint: fingerprint(Path::new(process::SELF))?,
        tag: berth.tag(),
        versions: paths::cached_versions(),
    };
    let mut all = images::stock()?;
    all.push((images::berth_name(&build.tag), berth.image()));
    let (path, content) = images::registry_settings();
    let own = Files::new().text(path, content).clone();
    let base = images::node_base(&System::cached(), &paths::containerd().join("usr/bin"), own)?;
    for version in build.versions.iter().copied() {
        if !state.builds.iter().any(|earlier| earlier.versions.contains(&version)) {
            all.extend(images::kubernetes(version)?);
        }
        let programs = paths::kubernetes(version).join("usr/bin");
        all.push((images::node_name(version, &build.tag), images::node(&base, &berth, &programs)?));
    }
    process::runtime()?.block_on(async {
        let mut registry = images::sandbox_registry(state.ports.registry)?;
        for (name, image) in &all {
            spinner.set_message(name.clone());
            registry.push(name, image).await?;
        }
        Ok(build)
    })
}

/// Removes old builds from the registry and from the first machine, whose kubelet collects no images.
pub fn prune(paths: &Paths, state: &mut State) -> Result<()> {
    if state.builds.len() > KEPT {
        let expired = expired(&state.builds, &images_in_use(paths)?);
        // Forgotten first: a build that is on record must be whole.
        state.builds.retain(|build| !expired.contains(&build.tag));
        state.save(paths)?;
    }
    let store = Store(paths.registry().join("docker/registry/v2"));
    for tag in files::list(&store.tags("berth"))? {
        if state.builds.iter().all(|build| build.tag != tag) {
            // Berth's own image last, since that is how a later run finds what this one left.
            let nodes: Vec<_> = paths::cached_versions().into_iter().map(|it| images::node_name(it, &tag)).collect();
            for name in nodes.iter().chain([&images::berth_name(&tag)]) {
                remove(paths, &store, name)?;
            }
        }
    }
    Ok(())
}

fn expired(builds: &[Build], images_in_use: &[String]) -> Vec<String> {
    let (old, new) = builds.split_at(builds.len().saturating_sub(KEPT));
    let wanted = |tag: &String| new.iter().any(|it| it.tag == *tag) || images_in_use.iter().any(|it| it.ends_with(tag));
    old.iter().map(|build| build.tag.clone()).filter(|tag| !wanted(tag)).collect()
}

fn images_in_use(paths: &Paths) -> Result<Vec<String>> {
    let list = async {
        let kubeconfig = Kubeconfig::read_from(paths.kubeconfig())?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        let pods = Api::<Pod>::all(Client::try_from(config)?);
        anyhow::Ok(tokio::time::timeout(process::SHORT, pods.list(&ListParams::default())).await??)
    };
    let pods = process::runtime()?.block_on(list).context("cannot list the management cluster's pods")?;
    let specs = pods.into_iter().filter_map(|pod| pod.spec);
    let containers = specs.flat_map(|spec| spec.containers.into_iter().chain(spec.init_containers.unwrap_or_default()));
    Ok(containers.filter_map(|container| container.image).collect())
}

/// Takes only the blobs that no other build shares: the manifest, the configuration and the top layer.
///
/// The registry's own collector would also take the layers of an image that is being pushed at this moment.
fn remove(paths: &Paths, store: &Store, name: &str) -> Result<()> {
    let (repository, tag) = name.split_once(':').context("an image without a tag")?;
    let entry = store.tags(repository).join(tag);
    if let Ok(digest) = files::read(entry.join("current/link"))
        && let Ok(manifest) = files::read(store.blob(&digest).join("data"))
    {
        let manifest: Value = serde_json::from_str(&manifest)?;
        let top = manifest["layers"].as_array().and_then(|layers| layers.last()?["digest"].as_str());
        let (configuration, top) = manifest["config"]["digest"].as_str().zip(top).context("a damaged manifest")?;
        let (by_tag, by_digest) = (format!("{DOMAIN}/{name}"), format!("{DOMAIN}/{repository}@{digest}"));
        let words = ["ctr", "--namespace=k8s.io", "images", "remove", &by_tag, &by_digest, configuration];
        cluster::run(paths, &words, "", process::SHORT)?;
        for blob in [top, configuration, &digest] {
            files::remove(&store.blob(blob))?;
        }
    }
    files::remove(&entry)
}

/// The registry's files.
struct Store(PathBuf);

impl Store {
    fn tags(&self, repository: &str) -> PathBuf {
        self.0.join("repositories").join(repository).join("_manifests/tags")
    }

    fn blob(&self, digest: &str) -> PathBuf {
        let hash = digest.trim_start_matches("sha256:");
        self.0.join("blobs/sha256").join(hash.get(..2).unwrap_or("none")).join(hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_expires_once_it_is_old_and_unused() {
        let builds = ["unused", "running", "rebuilt", "newer", "rebuilt", "newest"].map(|tag| Build {
            fingerprint: String::new(),
            tag: tag.into(),
            versions: Vec::new(),
        });
        assert_eq!(expired(&builds, &["sandbox.local/berth-node:v1.34.3-running".into()]), ["unused"]);
        assert!(expired(&builds[..KEPT], &[]).is_empty());
    }
}
