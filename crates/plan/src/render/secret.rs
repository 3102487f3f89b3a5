//! The text in Secrets.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

/// File names and their contents.
pub type Files = BTreeMap<String, String>;

pub fn encode(text: &str) -> String {
    STANDARD.encode(text)
}

pub fn decode(encoded: &Value) -> Option<Vec<u8>> {
    STANDARD.decode(encoded.as_str()?).ok()
}

/// The value of a Secret's `data`.
pub fn data<K: AsRef<str>, V: AsRef<str>>(files: impl IntoIterator<Item = (K, V)>) -> Value {
    files.into_iter().map(|(name, content)| (name.as_ref().to_owned(), encode(content.as_ref()))).collect()
}

/// One key of a Secret, if it is there and is text.
pub fn read(secret: &Value, key: &str) -> Option<String> {
    String::from_utf8(decode(&secret["data"][key])?).ok()
}
