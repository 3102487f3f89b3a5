//! Passwords for registries, from where `docker login` has put them.

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};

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

impl Credentials {
    /// From Docker's `config.json`, or from the credential helper that it names.
    pub fn from_docker_config(registry: &str) -> Result<Option<Self>, Error> {
        let host = registry.split_once('/').map_or(registry, |(host, _)| host);
        let failure = |reason| Err(Error::Credentials { host: host.to_owned(), reason });
        match docker_credential::get_credential(if host == "docker.io" { "https://index.docker.io/v1/" } else { host })
        {
            Ok(DockerCredential::UsernamePassword(username, password)) => Ok(Some(Self { username, password })),
            Ok(DockerCredential::IdentityToken(password)) => Ok(Some(Self { username: TOKEN_USER.into(), password })),
            Err(Failure::ConfigNotFound | Failure::NoCredentialConfigured) => Ok(None),
            Err(Failure::ConfigReadError) if !has_config() => Ok(None),
            // Docker's own helpers say so in these words.
            Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => Ok(None),
            Err(Failure::HelperFailure { helper, stdout, stderr }) => {
                failure(format!("{helper}: {stdout}{stderr}").trim().into())
            }
            Err(Failure::HelperCommunicationError) => failure("its credential helper cannot be run".into()),
            Err(error) => failure(error.to_string()),
        }
    }
}

/// Azure's registries give identity tokens, and take them as this user's password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

fn has_config() -> bool {
    let directory =
        std::env::var_os("DOCKER_CONFIG").map(Into::into).or(std::env::home_dir().map(|it| it.join(".docker")));
    directory.is_some_and(|directory: std::path::PathBuf| directory.join("config.json").exists())
}
