use std::fmt;

use rcgen::PublicKeyData;

use crate::Error;

/// A certificate, or a bare public key, with its private key. Both are PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct KeyPair {
    pub public: String,
    pub private: String,
}

impl fmt::Debug for KeyPair {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("KeyPair").field("public", &self.public).finish_non_exhaustive()
    }
}

/// With the label of its PEM block. rcgen keeps the form that it was given, but would label it PKCS#8.
pub struct SigningKey(pub(crate) rcgen::KeyPair, String);

impl SigningKey {
    /// P-256, which Go signs and verifies with many times faster than with any other curve.
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?, "PRIVATE KEY".into()))
    }

    /// Takes PKCS#1, SEC1 and PKCS#8, and passes over other blocks, such as OpenSSL's curve parameters.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let blocks = pem::parse_many(text).map_err(|_| Error::ParseKey)?;
        let block = blocks.iter().find(|block| block.tag().ends_with("PRIVATE KEY")).ok_or(Error::ParseKey)?;
        rcgen::KeyPair::try_from(block.contents()).map(|key| Self(key, block.tag().into())).map_err(|_| Error::ParseKey)
    }

    pub fn parse_for_tokens(text: &str) -> Result<Self, Error> {
        Some(Self::parse(text)?).filter(|key| !key.0.is_compatible(&rcgen::PKCS_ED25519)).ok_or(Error::TokenKey)
    }

    /// With the bare public key.
    pub fn to_pair(&self) -> KeyPair {
        KeyPair { public: self.public_pem(), private: self.private_pem() }
    }

    pub fn public_pem(&self) -> String {
        self.0.public_key_pem()
    }

    pub fn private_pem(&self) -> String {
        crate::certificate::encode(&self.1, self.0.serialized_der())
    }

    pub(crate) fn public_key_info(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }
}
