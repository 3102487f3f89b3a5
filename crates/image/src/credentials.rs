//! Passwords for registries, as `docker login` saves them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use crate::Error;

#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
struct DockerConfig {
    #[serde(default)]
    auths: BTreeMap<String, Login>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
}

impl Credentials {
    /// The entry for `registry` under `auths` in Docker's `config.json`. Credential helpers are not run.
    pub fn from_docker_config(registry: &str) -> Result<Option<Self>, Error> {
        let directory = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from);
        let Some(directory) = directory.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
            return Ok(None);
        };
        let (path, mut json) = (directory.join("config.json"), Vec::new());
        match File::open(&path).and_then(|file| file.take(1 << 22).read_to_end(&mut json)) {
            Ok(_) => find(&json, registry).map_err(|reason| Error::Credentials { path, reason }),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(source) => Err(Error::Read { path, source }),
        }
    }
}

fn find(json: &[u8], registry: &str) -> Result<Option<Credentials>, String> {
    // serde's own message may quote a value, which may be a password.
    let config: DockerConfig = serde_json::from_slice(json)
        .map_err(|error| format!("unexpected content at line {}, column {}", error.line(), error.column()))?;
    let Some((name, login)) = config.auths.into_iter().find(|(name, _)| host(name) == host(registry)) else {
        return Ok(None);
    };
    if login.auth.is_empty() {
        let Login { username, password, .. } = login;
        return Ok((!username.is_empty()).then_some(Credentials { username, password }));
    }
    let pair = STANDARD.decode(&login.auth).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    match pair.as_deref().and_then(|pair| pair.split_once(':')) {
        Some((username, password)) => Ok(Some(Credentials { username: username.into(), password: password.into() })),
        None => Err(format!("`auth` for {name} is not USER:PASSWORD in base64")),
    }
}

/// Keys may be URLs, and Docker files its own registry under a name that starts with `index.`.
fn host(name: &str) -> &str {
    let name = name.split_once("://").map_or(name, |(_, rest)| rest);
    let host = name.split_once('/').map_or(name, |(host, _)| host);
    host.strip_prefix("index.").filter(|rest| *rest == "docker.io").unwrap_or(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_by_host_and_port() {
        let json = br#"{"auths": {"https://a.test/v1/": {"auth": "bWU6cDpx"}, "b.test": {}}}"#;
        let expected = Credentials { username: "me".into(), password: "p:q".into() };
        assert_eq!(find(json, "a.test/team").unwrap(), Some(expected));
        assert_eq!(find(json, "a.test:5000").unwrap(), None);
        assert_eq!(find(json, "b.test").unwrap(), None);
    }

    #[test]
    fn errors_quote_no_secret() {
        for json in [r#"{"auths": {"a.test": "hunter2"}}"#, r#"{"auths": {"a.test": {"auth": "hunter2"}}}"#] {
            assert!(!find(json.as_bytes(), "a.test").unwrap_err().contains("hunter2"));
        }
    }
}
