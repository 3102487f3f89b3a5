//! Objects as the API server stores them.

use anyhow::{Context, Result};
use prost::encoding::{self, DecodeContext, WireType};

/// Then comes a message whose second field is the object.
const MAGIC: &[u8] = b"k8s\0";

/// Numbers of fields, which Kubernetes never changes.
pub mod field {
    pub const OBJECT: u32 = 2;
    pub const METADATA: u32 = 1;
    pub const SPEC: u32 = 2;
    pub const STATUS: u32 = 3;
    pub const ANNOTATIONS: u32 = 12;
    pub const OWNERS: u32 = 13;
    pub const OWNER_KIND: u32 = 1;
    pub const MAP_KEY: u32 = 1;
    pub const SECRET_TYPE: u32 = 3;
    pub const NODE_NAME: u32 = 10;
    pub const VOLUME_NAME: u32 = 3;
    pub const PHASE: u32 = 1;
    pub const QOS_CLASS: u32 = 9;
    pub const SUSPEND: u32 = 4;
    pub const NAME: u32 = 1;
    pub const UID: u32 = 5;
    pub const MAP_VALUE: u32 = 2;
    pub const CONTAINERS: u32 = 2;
    pub const INIT_CONTAINERS: u32 = 20;
    pub const CAPACITY: u32 = 1;
    pub const VOLUME_SOURCE: u32 = 2;
    pub const ACCESS_MODES: u32 = 3;
    pub const CLASS: u32 = 6;
    pub const LOCAL: u32 = 20;
    pub const CSI: u32 = 22;
    pub const CLAIM_REFERENCE: u32 = 4;
    pub const REFERENCE_NAMESPACE: u32 = 2;
    pub const REFERENCE_NAME: u32 = 3;
    pub const RECLAIM_POLICY: u32 = 5;
    pub const NODE_AFFINITY: u32 = 9;
    /// A local volume's path, a CSI volume's driver, and each step from an affinity to its first expression.
    pub const FIRST: u32 = 1;
    pub const EXPRESSION_VALUES: u32 = 3;
}

pub fn object(stored: &[u8]) -> Result<Message> {
    envelope(stored)?.inner(field::OBJECT)
}

/// `None` if `change` says that the object is to go.
pub fn change(stored: &[u8], change: impl FnOnce(&mut Message) -> Result<bool>) -> Result<Option<Vec<u8>>> {
    let mut envelope = envelope(stored)?;
    let mut object = envelope.inner(field::OBJECT)?;
    let is_kept = change(&mut object)?;
    envelope.set(field::OBJECT, object.to_bytes());
    Ok(is_kept.then(|| [MAGIC, &envelope.to_bytes()].concat()))
}

/// False for what the user's own configuration has encrypted.
pub fn is_readable(stored: &[u8]) -> bool {
    stored.starts_with(MAGIC)
}

fn envelope(stored: &[u8]) -> Result<Message> {
    Message::parse(stored.strip_prefix(MAGIC).context("it is not protobuf")?)
}

/// A message's fields in their order, so that those which Berth does not know stay.
#[derive(Clone)]
pub struct Message(pub Vec<(u32, WireType, Vec<u8>)>);

impl Message {
    pub fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let ((number, kind), mut content) = (encoding::decode_key(&mut bytes)?, Vec::new());
            if kind == WireType::LengthDelimited {
                encoding::bytes::merge(kind, &mut content, &mut bytes, DecodeContext::default())?;
            } else {
                let start = bytes;
                encoding::skip_field(kind, number, &mut bytes, DecodeContext::default())?;
                content.extend(&start[..start.len() - bytes.len()]);
            }
            fields.push((number, kind, content));
        }
        Ok(Self(fields))
    }

    pub fn get(&self, number: u32) -> Option<&[u8]> {
        self.0.iter().find(|field| field.0 == number).map(|field| &*field.2)
    }

    /// Empty if it is not there.
    pub fn text(&self, number: u32) -> String {
        String::from_utf8_lossy(self.get(number).unwrap_or_default()).into_owned()
    }

    pub fn all(&self, number: u32) -> Result<Vec<Self>> {
        self.0.iter().filter(|field| field.0 == number).map(|field| Self::parse(&field.2)).collect()
    }

    pub fn at(&self, path: &[u32]) -> Result<Self> {
        path.iter().try_fold(self.clone(), |message, number| message.inner(*number))
    }

    pub fn set_at(&mut self, path: &[u32], content: &str) -> Result<()> {
        if let [first, rest @ ..] = path {
            let mut bytes = content.into();
            if !rest.is_empty() {
                let mut inner = self.inner(*first)?;
                inner.set_at(rest, content)?;
                bytes = inner.to_bytes();
            }
            self.set(*first, bytes);
        }
        Ok(())
    }

    pub fn inner(&self, number: u32) -> Result<Self> {
        Self::parse(self.get(number).unwrap_or_default())
    }

    pub fn edit(&mut self, number: u32, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut inner = self.inner(number)?;
        change(&mut inner);
        self.set(number, inner.to_bytes());
        Ok(())
    }

    /// For an object. `None` removes it.
    pub fn annotate(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        self.edit(field::METADATA, |metadata| {
            let is_it = |entry: &[u8]| Self::parse(entry).is_ok_and(|it| it.text(field::MAP_KEY) == name);
            metadata.0.retain(|(number, _, entry)| *number != field::ANNOTATIONS || !is_it(entry));
            if let Some(value) = value {
                let mut entry = Self(Vec::new());
                entry.set(field::MAP_KEY, name.into());
                entry.set(field::MAP_VALUE, value.into());
                metadata.0.push((field::ANNOTATIONS, WireType::LengthDelimited, entry.to_bytes()));
            }
        })
    }

    pub fn set(&mut self, number: u32, content: Vec<u8>) {
        self.0.retain(|field| field.0 != number);
        self.0.push((number, WireType::LengthDelimited, content));
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (number, kind, content) in &self.0 {
            if *kind == WireType::LengthDelimited {
                encoding::bytes::encode(*number, content, &mut bytes);
            } else {
                encoding::encode_key(*number, *kind, &mut bytes);
                bytes.extend(content);
            }
        }
        bytes
    }
}
