//! Watches ConfigMaps as an informer does: it resumes where it was, and lists again only when the API tells it to.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Config, ResourceExt};
use tokio::runtime::Runtime;

use crate::{Kubectl, Tally, eventually};

/// Stops when it is dropped.
pub struct Watcher {
    seen: Arc<Mutex<BTreeSet<String>>>,
    _runtime: Runtime,
}

impl Watcher {
    pub fn start(kubectl: &Kubectl) -> Result<Self> {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (file, options) = (Kubeconfig::read_from(&kubectl.kubeconfig)?, KubeConfigOptions::default());
        let mut config = runtime.block_on(Config::from_custom_kubeconfig(file, &options))?;
        config.proxy_url = None;
        let api = Api::<ConfigMap>::namespaced(runtime.block_on(async { config.try_into() })?, "default");
        let seen = Arc::<Mutex<BTreeSet<String>>>::default();
        let noted = seen.clone();
        runtime.spawn(async move {
            let mut events = watcher::watcher(api, watcher::Config::default()).boxed();
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Apply(found) | Event::InitApply(found)) => {
                        noted.lock().unwrap_or_else(PoisonError::into_inner).insert(found.name_any());
                    }
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                }
            }
        });
        Ok(Self { seen, _runtime: runtime })
    }

    /// Fails unless it has seen all that a writer was acknowledged.
    pub fn check(&self, tally: &Tally) -> Result<()> {
        eventually(|| {
            let seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
            let missed: Vec<_> = tally.acknowledged.keys().filter(|name| !seen.contains(*name)).collect();
            ensure!(missed.is_empty(), "the watcher has missed {missed:?}");
            Ok(())
        })
    }
}
