//! How a worker's containerd is told of mirrors, CAs, logins and a proxy. What is secret reaches it only as files.

use std::path::{Path, PathBuf};

use berth_api::pod::ObjectName;
use berth_api::roles::{ProxyConfig, RegistryConfig};
use berth_api::workers::Containerd;
use serde_json::{Value, json};

use crate::render::pod;

const DIRECTORY: &str = "/etc/berth-registries";
const VOLUME: &str = "registries";

pub struct Pulling {
    pub registries: Vec<RegistryConfig>,
    pub logins: Vec<PathBuf>,
    pub proxy: Option<ProxyConfig>,
    sources: Vec<Value>,
}

impl Pulling {
    pub fn of(settings: &Containerd) -> Self {
        let mut sources = Vec::new();
        // Only these keys, since a CA's Secret may also hold its private key. Returns their directory.
        let mut mount = |secret: &ObjectName, keys: &[&str]| {
            let directory = sources.len().to_string();
            let items: Vec<_> =
                keys.iter().map(|key| json!({ "key": key, "path": format!("{directory}/{key}") })).collect();
            sources.push(json!({ "secret": { "name": secret, "items": items } }));
            Path::new(DIRECTORY).join(directory)
        };
        let registries = settings.registries.iter().map(|registry| RegistryConfig {
            host: registry.host.0.clone(),
            mirrors: registry.mirrors.iter().map(|url| url.0.clone()).collect(),
            ca: registry.ca_secret.as_ref().map(|secret| mount(secret, &["ca.crt"]).join("ca.crt")),
        });
        let registries = registries.collect();
        let login = |secret| mount(secret, &[".dockerconfigjson"]).join(".dockerconfigjson");
        let logins = settings.credential_secrets.iter().map(login).collect();
        let proxy = settings.proxy.as_ref().map(|proxy| ProxyConfig {
            url: proxy.url.0.clone(),
            no_proxy: proxy.no_proxy.clone(),
            login: proxy.credential_secret.as_ref().map(|secret| mount(secret, &["username", "password"])),
        });
        Self { registries, logins, proxy, sources }
    }

    /// The volume and its mount, if there are files.
    pub fn volume(&self) -> Option<(Value, Value)> {
        let volume = json!({ "name": VOLUME, "projected": { "sources": self.sources, "defaultMode": 0o400 } });
        (!self.sources.is_empty()).then(|| (volume, pod::read_only_mount(VOLUME, DIRECTORY)))
    }
}
