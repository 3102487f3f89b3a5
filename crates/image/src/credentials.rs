//! Passwords for registries, from where `docker login` has put them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::time::Duration;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use serde_json::Value;

use crate::Error;

const LARGEST_CONFIG: u64 = 4 << 20;
/// Long enough to type a passphrase.
const HELPER_DEADLINE: Duration = Duration::from_mins(2);
/// Azure's registries give identity tokens, and take them as this user's password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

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

impl Credentials {
    /// From Docker's `config.json`, or from the credential helper that it names.
    pub fn from_docker_config(registry: &str) -> Result<Option<Self>, Error> {
        let directory = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from);
        let Some(directory) = directory.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
            return Ok(None);
        };
        let (path, mut json) = (directory.join("config.json"), Vec::new());
        match File::open(&path).and_then(|file| file.take(LARGEST_CONFIG).read_to_end(&mut json)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome.map_err(|source| Error::Read { path, source })?,
        };
        let host = registry.split_once('/').map_or(registry, |(host, _)| host).to_owned();
        let ((sender, receiver), server) = (std::sync::mpsc::channel(), host.clone());
        std::thread::spawn(move || sender.send(find(&json, &server)));
        let found = receiver
            .recv_timeout(HELPER_DEADLINE)
            .unwrap_or_else(|_| Err("its credential helper does not answer".into()));
        found.map_err(|reason| Error::Credentials { host, reason })
    }
}

fn find(json: &[u8], host: &str) -> Result<Option<Credentials>, String> {
    // serde's own message may quote a value, which may be a password.
    let mut config: Value = serde_json::from_slice(json)
        .map_err(|error| format!("unexpected content at line {}, column {}", error.line(), error.column()))?;
    drop_empty_text(&mut config);
    let is_filed_by_host = ["docker.io", "index.docker.io"].iter().any(|name| config["auths"][name].is_object());
    let server = if host == "docker.io" && !is_filed_by_host { "https://index.docker.io/v1/" } else { host };
    // `docker login` leaves an entry there, also when the store keeps the password.
    let has_logged_in = config["auths"].to_string().contains(host) || config["credHelpers"][server].is_string();
    match docker_credential::get_credential_from_reader(config.to_string().as_bytes(), server) {
        Ok(DockerCredential::UsernamePassword(username, password)) => Ok(Some(Credentials { username, password })),
        Ok(DockerCredential::IdentityToken(password)) => {
            Ok(Some(Credentials { username: TOKEN_USER.into(), password }))
        }
        // Docker's own helpers say so in these words.
        Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => Ok(None),
        Err(Failure::HelperFailure { helper, stdout, stderr }) => {
            Err(format!("{helper}: {stdout}{stderr}").trim().into())
        }
        Err(Failure::HelperCommunicationError) if has_logged_in => Err("its credential helper cannot be run".into()),
        Err(Failure::HelperCommunicationError | Failure::NoCredentialConfigured) => Ok(None),
        Err(error) => Err(error.to_string()),
    }
}

/// Docker reads it as no value.
fn drop_empty_text(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| field != "");
        fields.values_mut().for_each(drop_empty_text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_as_docker_finds_it() {
        let json = br#"{"credsStore": "", "auths": {
            "https://a.test/v1/": {"auth": "bWU6cDpx"}, "b.test": {"auth": ""}, "docker.io": {"auth": "bWU6cDpx"}}}"#;
        let login = Some(Credentials { username: "me".into(), password: "p:q".into() });
        for (host, expected) in [("a.test", &login), ("docker.io", &login), ("a.test:5000", &None), ("b.test", &None)] {
            assert_eq!(&find(json, host).unwrap(), expected, "{host}");
        }
    }

    #[test]
    fn a_missing_helper_matters_only_where_it_has_the_login() {
        let json = br#"{"credsStore": "not-installed", "auths": {"a.test": {}}}"#;
        assert!(find(json, "a.test").unwrap_err().contains("cannot be run"));
        assert_eq!(find(json, "b.test"), Ok(None));
    }

    #[test]
    fn errors_quote_no_secret() {
        for json in [r#"{"auths": {"a.test": "hunter2"}}"#, r#"{"auths": {"a.test": {"auth": "hunter2"}}}"#, "hunter2"]
        {
            assert!(!find(json.as_bytes(), "a.test").unwrap_err().contains("hunter2"));
        }
    }
}
