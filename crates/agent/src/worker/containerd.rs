//! containerd's configuration, with the registries' mirrors, CAs and logins, and the proxy.

use std::fs;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use berth_api::roles::{ProxyConfig, RegistryConfig, WorkerConfig};
use serde_json::{Map, Value, json};
use url::Url;

use super::daemon::Daemon;
use super::runc;
use super::settings::CNI_DIRECTORY;
use crate::cri::SOCKET;
use crate::files;

/// Holds passwords. Like all of `/run`, it is in the container's own file system and on no volume.
pub const CONFIG: &str = "/run/berth/containerd.toml";
const HOSTS: &str = "/etc/containerd/certs.d";
const CAP_SYS_RESOURCE: u32 = 24;

pub struct Setup {
    may_lower_oom_scores: bool,
    has_overlays: bool,
    is_confined: bool,
    written: String,
}

impl Setup {
    /// Writes what never changes. containerd reads a CA's file at each pull.
    pub fn new(config: &WorkerConfig, has_overlays: bool, is_confined: bool) -> anyhow::Result<Self> {
        for registry in &config.registries {
            let directory = if registry.host == "*" { "_default" } else { &registry.host };
            ensure!(!directory.contains('/') && !directory.starts_with('.'), "{directory:?} is not a registry's host");
            files::replace(Path::new(HOSTS).join(directory).join("hosts.toml"), &hosts(registry)?)?;
        }
        is_confined.then(runc::install).transpose()?;
        if !has_overlays {
            tracing::warn!("overlays do not work on this disk, so each container gets a whole copy of its image");
        }
        // That takes the capability in the computer's own user namespace.
        let may_lower_oom_scores =
            !is_confined && has_capability(&read(Path::new("/proc/self/status"))?, CAP_SYS_RESOURCE);
        Ok(Self { may_lower_oom_scores, has_overlays, is_confined, written: String::new() })
    }

    /// Reads the Secrets' files, and returns whether containerd must start again to see what they now hold.
    pub fn refresh(&mut self, config: &WorkerConfig, containerd: &mut Daemon) -> anyhow::Result<bool> {
        let mut logins = Map::new();
        // The first Secret that has a login for a registry wins.
        for file in config.logins.iter().rev() {
            logins.extend(parse_logins(&read(file)?).with_context(|| format!("{} is not Docker's", file.display()))?);
        }
        let environment = config.proxy.as_ref().map(proxy_variables).transpose()?.unwrap_or_default();
        let settings = toml(&[], &self.settings(config, &logins));
        if settings == self.written && environment == containerd.environment {
            return Ok(false);
        }
        files::replace(CONFIG, &settings)?;
        (self.written, containerd.environment) = (settings, environment);
        Ok(true)
    }

    fn settings(&self, config: &WorkerConfig, logins: &Map<String, Value>) -> Value {
        let options = json!({"SystemdCgroup": false, "BinaryName": if self.is_confined { runc::PATH } else { "" }});
        let runc = json!({"runtime_type": "io.containerd.runc.v2", "options": options});
        let images = json!({
            "pinned_images": {"sandbox": config.pause_image},
            "snapshotter": self.snapshotter(),
            // The other way of pulling knows neither these logins nor any snapshotter but the default.
            "use_local_image_pull": true,
            "registry": {"config_path": HOSTS, "configs": logins},
        });
        let runtime = json!({
            "restrict_oom_score_adj": !self.may_lower_oom_scores,
            // Profiles are loaded into the kernel that the worker shares.
            "disable_apparmor": true,
            "cni": {"bin_dirs": ["/opt/cni/bin"], "conf_dir": CNI_DIRECTORY},
            "containerd": {"default_runtime_name": "runc", "runtimes": {"runc": runc}},
        });
        let plugins = json!({"io.containerd.cri.v1.images": images, "io.containerd.cri.v1.runtime": runtime});
        json!({"version": 3, "grpc": {"address": SOCKET}, "plugins": plugins})
    }

    pub fn snapshotter(&self) -> &'static str {
        if self.has_overlays { "overlayfs" } else { "native" }
    }
}

fn hosts(registry: &RegistryConfig) -> anyhow::Result<String> {
    let trust = || registry.ca.as_ref().map_or(json!({}), |ca| json!({"ca": ca}));
    // Table by table, since mirrors are tried in the order of the file.
    let mut file = toml(&[], &trust()) + &toml(&["host".into()], &json!({}));
    for (index, mirror) in registry.mirrors.iter().enumerate() {
        let url = Url::parse(mirror).with_context(|| format!("{mirror:?} is not a URL"))?;
        let mut table = trust();
        table["capabilities"] = json!(["pull", "resolve"]);
        table["override_path"] = url.path().starts_with("/v2/").into();
        if !registry.mirrors[..index].contains(mirror) {
            file += &toml(&["host".into(), json!(mirror).to_string()], &table);
        }
    }
    Ok(file)
}

/// From Docker's `config.json` to containerd's tables, by the host that is dialled. No error may quote the file.
fn parse_logins(file: &str) -> Option<Map<String, Value>> {
    let file: Value = serde_json::from_str(file).ok()?;
    let table = |(name, login): (&String, &Value)| {
        let name = name.split_once("://").map_or(&**name, |(_, rest)| rest);
        let host = match name.split_once('/').map_or(name, |(host, _)| host) {
            "docker.io" | "index.docker.io" => "registry-1.docker.io",
            host => host,
        };
        let field = |key: &str| Some((key.to_owned(), login[key].as_str()?.into()));
        let auth: Map<_, _> = ["username", "password", "auth", "identitytoken"].into_iter().filter_map(field).collect();
        (host.to_owned(), json!({"auth": auth}))
    };
    Some(file["auths"].as_object()?.iter().map(table).collect())
}

fn proxy_variables(proxy: &ProxyConfig) -> anyhow::Result<Vec<(&'static str, String)>> {
    let mut url = Url::parse(&proxy.url).with_context(|| format!("{:?} is not a URL", proxy.url))?;
    if let Some(login) = &proxy.login {
        // A URL takes % for the start of an escape that is already made.
        let part = |name| anyhow::Ok(read(&login.join(name))?.trim_end_matches('\n').replace('%', "%25"));
        let (user, password) = (part("username")?, part("password")?);
        url.set_username(&user)
            .and(url.set_password(Some(&password)))
            .map_err(|()| anyhow!("the proxy has no host"))?;
    }
    Ok(vec![("HTTP_PROXY", url.to_string()), ("HTTPS_PROXY", url.into()), ("NO_PROXY", proxy.no_proxy.join(","))])
}

fn read(path: &Path) -> anyhow::Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn has_capability(process_status: &str, capability: u32) -> bool {
    let effective = process_status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).is_some_and(|mask| mask >> capability & 1 == 1)
}

/// Objects become tables. TOML reads keys, strings, numbers, booleans and lists of them as JSON writes them.
fn toml(path: &[String], table: &Value) -> String {
    let mut lines = if path.is_empty() { Vec::new() } else { vec![format!("[{}]\n", path.join("."))] };
    let entries = table.as_object().into_iter().flatten().map(|(key, value)| (json!(key).to_string(), value));
    let (tables, values): (Vec<_>, Vec<_>) = entries.partition(|(_, value)| value.is_object());
    lines.extend(values.into_iter().map(|(key, value)| format!("{key} = {value}\n")));
    lines.extend(tables.into_iter().map(|(key, table)| toml(&[path, &[key]].concat(), table)));
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_toml_string() {
        let written = toml(&[], &json!({"a.b": {"image": "x\"\n[evil]"}, "version": 2}));
        assert_eq!(written, "\"version\" = 2\n[\"a.b\"]\n\"image\" = \"x\\\"\\n[evil]\"\n");
    }

    #[test]
    fn finds_a_capability_in_the_mask() {
        assert!(has_capability("CapPrm:\t0\nCapEff:\t000001ffffffffff\n", CAP_SYS_RESOURCE));
        assert!(!has_capability("CapEff:\t000001fffeffffff\n", CAP_SYS_RESOURCE));
    }

    #[test]
    fn mirrors_keep_their_order_and_come_once() {
        let mirrors = ["https://z.test/v2/hub", "http://a.test", "http://a.test"].map(String::from).into();
        let file = hosts(&RegistryConfig { host: "docker.io".into(), mirrors, ca: None }).unwrap();
        let telling: Vec<_> = file.lines().filter(|line| !line.contains("capabilities")).collect();
        let (whole, bare) = ("\"override_path\" = true", "\"override_path\" = false");
        assert_eq!(telling, ["[host]", "[host.\"https://z.test/v2/hub\"]", whole, "[host.\"http://a.test\"]", bare]);
    }

    #[test]
    fn logins_are_filed_under_the_host_that_is_dialled() {
        let file = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "eDp5", "email": "x"}, "r.test:5000": {"username": "u"}}}"#;
        let expected =
            json!({"registry-1.docker.io": {"auth": {"auth": "eDp5"}}, "r.test:5000": {"auth": {"username": "u"}}});
        assert_eq!(json!(parse_logins(file)), expected);
        assert_eq!(parse_logins("{}"), None);
    }

    #[test]
    fn a_password_stays_a_password_in_the_proxys_url() {
        let login = tempfile::tempdir().unwrap();
        fs::write(login.path().join("username"), "me").unwrap();
        fs::write(login.path().join("password"), "a@b/%41\n").unwrap();
        let proxy =
            ProxyConfig { url: "http://p.test:3128".into(), no_proxy: Vec::new(), login: Some(login.path().into()) };
        assert_eq!(proxy_variables(&proxy).unwrap()[0].1, "http://me:a%40b%2F%2541@p.test:3128/");
    }
}
