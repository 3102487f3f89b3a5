//! Keys for the API server's `secretbox` provider. A key's public part is its name, which is stored with each value.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::{Error, KeyPair, random};

const LENGTH: usize = 32;

pub fn generate() -> Result<KeyPair, Error> {
    Ok(KeyPair { public: hex::encode(random::<4>()?), private: STANDARD.encode(random::<LENGTH>()?) })
}

pub fn check(pair: KeyPair) -> Result<KeyPair, Error> {
    let is_sound = !pair.public.is_empty() && STANDARD.decode(&pair.private).is_ok_and(|key| key.len() == LENGTH);
    if is_sound { Ok(pair) } else { Err(Error::SecretboxKey) }
}
