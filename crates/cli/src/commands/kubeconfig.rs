//! `berth kubeconfig`.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::access::{Identity, Role};
use berth_api::address::HostPort;
use berth_api::names::digest;
use berth_client::access::{self, Wish};
use berth_pki::Certificate;
use berth_plan::objects::{items, text};
use berth_plan::registration::argo_cd_secret;
use berth_plan::render::kubeconfig::yaml;
use berth_plan::tenant::credentials::UserAccess;
use clap::builder::NonEmptyStringValueParser;
use serde_json::{Value, json};

use super::credential;
use crate::target::{Global, parse_duration};
use crate::{kubeconfigs, output};

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// Add it to your kubeconfig file as a context, and print nothing. Without --user or --ttl it renews itself
    #[arg(long)]
    merge: bool,
    /// Print a Secret that adds the tenant to Argo CD, to apply in Argo CD's namespace
    #[arg(long, conflicts_with = "merge")]
    argocd: bool,
    /// viewer, editor or admin [default: the most that you may have]
    #[arg(long, conflicts_with = "user")]
    role: Option<Role>,
    /// As the tenant's admin, get it for this user, who has only the rights that the tenant's RBAC gives
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// A group of that user; can be repeated
    #[arg(long, requires = "user", value_parser = NonEmptyStringValueParser::new())]
    group: Vec<String>,
    /// How long its certificate works. It cannot be revoked [default: 24h; 1h with --user; else 8760h with --argocd]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    ttl: Option<Duration>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        let tenant = target.tenant(&self.name).await?;
        let renews = self.merge && self.user.is_none() && self.ttl.is_none();
        let identity =
            self.user.map(|user| Identity { user, groups: self.group.iter().map(|it| it.as_str().into()).collect() });
        // Nothing would tell Argo CD's admin that a day is over.
        let hours = identity.as_ref().map(|_| 1).or(self.argocd.then_some(8760));
        let ttl = self.ttl.or(hours.map(Duration::from_hours));
        let wish = if renews { credential::wish(self.role) } else { Wish { role: self.role, ttl, identity } };
        let access = access::request(&target, &self.name, &wish).await?;
        if !renews {
            eprintln!("Its certificate works until {}.", Certificate::parse(&access.pair.public)?.not_after);
        }
        if self.argocd {
            return output::print(&yaml(&argo_cd_secret(&access, None)));
        }
        advise_on_server_name(&access)?;
        if !self.merge {
            return output::print(&access.to_kubeconfig());
        }

        let path = kubeconfigs::file_to_write(global.kubeconfig.as_deref())?;
        let kubeconfig = if renews {
            let whose = json!([tenant.metadata.uid, global.pinned()?, self.role]).to_string();
            let home =
                std::env::home_dir().context("there is no home directory to keep the credential in: set HOME")?;
            let cache = home.join(".kube/cache/berth").join(format!("{}.json", digest(&whose, 32)));
            credential::kubeconfig(global, &access, self.role, &cache)?
        } else {
            access.to_kubeconfig()
        };
        let addition = serde_saphyr::from_str(&kubeconfig)?;
        merge_into(&path, &addition)
            .with_context(|| format!("cannot merge into {}, which is unchanged", path.display()))?;
        let context = text(&addition["current-context"]);
        eprintln!("Added context {context} to {}. Switch with `kubectl config use-context {context}`.", path.display());
        Ok(())
    }
}

/// The gateway routes by the name that a client sends, and some send only that of the URL.
fn advise_on_server_name(access: &UserAccess) -> Result<()> {
    let Some(name) = &access.server_name else { return Ok(()) };
    let gateway: HostPort = access.server.trim_start_matches("https://").parse()?;
    let tenant = access.home.name.as_str();
    eprintln!("Most clients can use this kubeconfig as it is. A few ignore its tls-server-name, and cannot connect.");
    eprintln!("Run such a client with `berth connect {tenant} -n {} -- COMMAND`.", access.home.namespace);
    if let Some(ip) = gateway.ip() {
        let kubeconfig: Value = serde_saphyr::from_str(&access.to_kubeconfig())?;
        let (cluster, port) = (shlex::try_quote(text(&kubeconfig["clusters"][0]["name"]))?, gateway.port());
        eprintln!("Or run this once, with KUBECONFIG set to this kubeconfig:");
        eprintln!(
            "  echo '{ip} {name}' | sudo tee -a /etc/hosts && kubectl config set-cluster {cluster} --server=https://{name}:{port}"
        );
    }
    Ok(())
}

fn merge_into(path: &Path, addition: &Value) -> Result<()> {
    // A link stays a link.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let existing = match fs::File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Value::Null,
        // The parser would quote the file, which holds keys.
        file => serde_saphyr::from_reader(file?).ok().context("it is not valid YAML")?,
    };
    let directory = path.parent().context("it is not a file")?;
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(yaml(&merged(existing, addition)?).as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

/// The current context stays, since it is how Berth finds the management cluster. An empty file gets none either,
/// which would win over that of a later file.
fn merged(mut config: Value, addition: &Value) -> Result<Value> {
    if config.is_null() {
        config = json!({ "apiVersion": "v1", "kind": "Config" });
    }
    ensure!(config.is_object(), "it is not a kubeconfig");
    for list in ["clusters", "users", "contexts"] {
        let new = items(&addition[list]);
        let kept = items(&config[list]).iter().filter(|old| !new.iter().any(|new| new["name"] == old["name"]));
        config[list] = kept.chain(new).cloned().collect();
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_replaces_its_own_entries_and_keeps_all_else() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("config");
        let own = "current-context: work\nunknown: 1\nusers:\n- {name: work, user: {token: '0123'}}\n- {name: demo, user: old}\n";
        fs::write(&path, format!("\u{feff}{}", own.replace('\n', "\r\n"))).unwrap();
        merge_into(&path, &json!({ "current-context": "demo", "users": [{ "name": "demo", "user": "new" }] })).unwrap();

        let result: Value = serde_saphyr::from_str(&fs::read_to_string(&path).unwrap()).unwrap();
        assert_eq!((&result["current-context"], &result["unknown"]), (&json!("work"), &json!(1)));
        assert_eq!(
            result["users"],
            json!([{ "name": "work", "user": { "token": "0123" } }, { "name": "demo", "user": "new" }])
        );
    }

    #[test]
    fn merging_sets_no_current_context_in_a_file_that_has_none() {
        let wide: Vec<u8> = "\u{feff}kind: Config\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in [&b""[..], b"# Nothing.\n", &wide] {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, content).unwrap();
            merge_into(file.path(), &json!({ "current-context": "demo", "contexts": [{ "name": "demo" }] })).unwrap();
            let result = kube::config::Kubeconfig::read_from(&file).unwrap();
            assert_eq!((result.current_context, &*result.contexts[0].name), (None, "demo"));
        }
    }

    #[test]
    fn a_file_that_cannot_be_read_is_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "users: [").unwrap();
        assert!(merge_into(file.path(), &json!({})).is_err());
        assert_eq!(fs::read_to_string(&file).unwrap(), "users: [");
    }
}
