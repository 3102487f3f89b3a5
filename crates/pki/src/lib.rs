//! Issues and inspects certificates, and decides when to renew them.
//!
//! There is one way to get a certificate: describe it as a [`Leaf`] and call [`Authority::ensure`] with what exists.
//! New keys are ECDSA P-256.

mod authority;
mod certificate;
mod groups;
mod key;
mod leaf;
mod request;
pub mod secretbox;
mod token;

pub use authority::Authority;
pub use certificate::{Certificate, der_blocks, to_pem};
pub use key::{KeyPair, SigningKey};
pub use leaf::{Leaf, Usage};
pub use request::Request;
pub use token::BootstrapToken;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it holds no certificate in PEM form")]
    NoCertificate,
    #[error("its certificate cannot be read: {0}")]
    ParseCertificate(String),
    #[error("its private key cannot be read: it must be an unencrypted RSA or ECDSA key in PEM form")]
    ParseKey,
    #[error("its private key does not belong to its certificate")]
    KeyMismatch,
    #[error("its certificate is not that of a CA")]
    NotAuthority,
    #[error("its certificate expired at {0}")]
    Expired(jiff::Timestamp),
    #[error("its private key is neither RSA nor ECDSA, which tokens need")]
    TokenKey,
    #[error("its key is not 32 bytes in base64, or has no name")]
    SecretboxKey,
    #[error("certificates from it would not verify: its subject must not repeat an attribute, such as OU or DC")]
    Unusable,
    #[error("the request cannot be read: {0}")]
    ParseRequest(String),
    #[error("Berth makes no keys of type {0}")]
    KeyType(String),
    #[error("a certificate can name at most {} groups", groups::MOST_GROUPS)]
    TooManyGroups,
    #[error("signing failed: {0}")]
    Sign(#[from] rcgen::Error),
    #[error("the system gave no random numbers")]
    Random,
}

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Error::Random)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests;
