//! The encryption around a backup. It is age's own, so `age --decrypt` takes it off too.

#![expect(deprecated, reason = "X25519 keys are what `age-keygen` makes, and what every version of age opens")]

use std::io::{BufRead, Read, Write};
use std::sync::Arc;

use age::secrecy::{ExposeSecret, SecretString};
use age::{DecryptError, Decryptor, Encryptor, Identity, Recipient, pq, x25519};
use anyhow::{Context, Result, anyhow, bail, ensure};

const MAGIC: &[u8] = b"age-encryption.org/";

/// Private keys.
#[derive(Clone, Default)]
pub struct Keys(Vec<Key>);

#[derive(Clone)]
struct Key {
    identity: Arc<dyn Identity + Send + Sync>,
    private: SecretString,
    public: String,
}

impl Key {
    fn classic(key: x25519::Identity) -> Self {
        Self { private: key.to_string(), public: key.to_public().to_string(), identity: Arc::new(key) }
    }

    fn post_quantum(key: pq::Identity) -> Self {
        Self { private: key.to_string(), public: key.to_public().to_string(), identity: Arc::new(key) }
    }

    fn parse(line: &str) -> Option<Self> {
        line.parse().map(Self::classic).or_else(|_| line.parse().map(Self::post_quantum)).ok()
    }
}

fn recipient(text: &str) -> Result<Box<dyn Recipient>> {
    let classic = text.parse::<x25519::Recipient>().map(|it| Box::new(it) as _);
    let any = classic.or_else(|_| text.parse::<pq::Recipient>().map(|it| Box::new(it) as _));
    any.map_err(|why| anyhow!("{text} is no public key of age: {why}"))
}

impl Keys {
    pub fn generate() -> Self {
        Self(vec![Key::classic(x25519::Identity::generate())])
    }

    /// From a file as `age-keygen` writes it.
    pub fn parse(text: &str) -> Result<Self> {
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(str::trim)
            .filter(|it| !it.is_empty() && !it.starts_with('#'));
        let keys = lines.map(Key::parse).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty());
        keys.map(Self).context("it must hold private keys of age, each a line that begins with AGE-SECRET-KEY-")
    }

    pub fn to_file(&self) -> String {
        self.0.iter().flat_map(|key| ["# public key: ", &key.public, "\n", key.private.expose_secret(), "\n"]).collect()
    }

    pub fn recipients(&self) -> Vec<String> {
        self.0.iter().map(|key| key.public.clone()).collect()
    }

    /// A file that is not encrypted passes as it is, unless a key was given: anybody could have written it.
    pub fn open<'a>(&self, mut file: impl BufRead + Send + 'a) -> Result<Box<dyn Read + Send + 'a>> {
        if !file.fill_buf()?.starts_with(MAGIC) {
            ensure!(
                self.0.is_empty(),
                "the file is not encrypted with age: if you expect that, try again without a key"
            );
            return Ok(Box::new(file));
        }
        ensure!(
            !self.0.is_empty(),
            "the backup is encrypted, and no key was given. A command takes the key file with --key, and a Restore \
             resource takes a Secret in spec.from.keySecret"
        );
        match Decryptor::new_buffered(file).and_then(|it| it.decrypt(self.0.iter().map(|key| &*key.identity as _))) {
            Ok(reader) => Ok(Box::new(reader)),
            Err(DecryptError::NoMatchingKeys) => bail!("this is the wrong key for the backup"),
            Err(error) => bail!("the backup is damaged or cut short: {error}"),
        }
    }
}

/// With no recipients, what `fill` writes goes to `sink` as it is.
pub fn seal(
    recipients: &[String],
    mut sink: impl Write,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    if recipients.is_empty() {
        return fill(&mut sink).and_then(|()| Ok(sink.flush()?));
    }
    let recipients = recipients.iter().map(|text| recipient(text)).collect::<Result<Vec<_>>>()?;
    let mut sealed = Encryptor::with_recipients(recipients.iter().map(|it| &**it))?.wrap_output(sink)?;
    fill(&mut sealed)?;
    Ok(sealed.finish()?.flush()?)
}
