use std::fmt;

use crate::{Error, random};

const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";

/// A Kubernetes bootstrap token, written `ID.SECRET`. Only the id may be shown.
#[derive(Clone, PartialEq, Eq)]
pub struct BootstrapToken {
    pub id: String,
    pub secret: String,
}

impl BootstrapToken {
    pub fn generate() -> Result<Self, Error> {
        let text = |bytes: &[u8]| bytes.iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect();
        Ok(Self { id: text(&random::<6>()?), secret: text(&random::<16>()?) })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_part = |part: &str, length| {
            part.len() == length && part.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
        };
        let (id, secret) = text.split_once('.')?;
        (is_part(id, 6) && is_part(secret, 16)).then(|| Self { id: id.to_owned(), secret: secret.to_owned() })
    }

    pub fn reveal(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }
}

impl fmt::Debug for BootstrapToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("BootstrapToken").field("id", &self.id).finish_non_exhaustive()
    }
}
