//! The records of a pass over a volume. They are stored in backups, so a number never changes its meaning.

use std::io::{self, Read, Write};

use bytes::Bytes;
use prost::Message;

/// Far more than a block of data, for a file with many extended attributes.
const LONGEST: usize = 16 << 20;
const TYPE_BITS: u32 = 0o170_000;

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Record {
    /// A pass over the PersistentVolume of this name begins. Its root follows, with an empty name.
    #[prost(string, tag = "1")]
    Begin(String),
    /// An entry of the current directory. If it is a directory, it becomes the current one.
    #[prost(message, tag = "2")]
    Node(Node),
    /// Of the file before it.
    #[prost(message, tag = "3")]
    Data(Data),
    /// Of the file before it, where an earlier pass had data.
    #[prost(message, tag = "4")]
    Hole(Hole),
    /// An entry of the current directory that an earlier pass had.
    #[prost(bytes, tag = "5")]
    Remove(Vec<u8>),
    /// Back to the parent of the current directory.
    #[prost(message, tag = "6")]
    Leave(()),
    #[prost(message, tag = "7")]
    End(End),
}

#[derive(Clone, PartialEq, Message)]
pub struct Node {
    #[prost(bytes, tag = "1")]
    pub name: Vec<u8>,
    /// As `stat` gives it, with the type.
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    #[prost(uint32, tag = "3")]
    pub uid: u32,
    #[prost(uint32, tag = "4")]
    pub gid: u32,
    #[prost(message, required, tag = "5")]
    pub modified: Time,
    #[prost(message, required, tag = "6")]
    pub accessed: Time,
    #[prost(message, repeated, tag = "7")]
    pub attributes: Vec<Attribute>,
    /// Of a file. What no data covers is a hole.
    #[prost(uint64, tag = "8")]
    pub size: u64,
    /// Of a symbolic link.
    #[prost(bytes, tag = "9")]
    pub target: Vec<u8>,
    #[prost(uint64, tag = "10")]
    pub device: u64,
    /// For a hard link: the names from the root to an earlier entry, which has all else.
    #[prost(bytes, repeated, tag = "11")]
    pub link: Vec<Vec<u8>>,
    /// Whether the file keeps the data that earlier passes gave it.
    #[prost(bool, tag = "12")]
    pub is_patch: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(uint32, tag = "2")]
    pub nanoseconds: u32,
}

/// An extended attribute.
#[derive(Clone, PartialEq, Message)]
pub struct Attribute {
    #[prost(bytes, tag = "1")]
    pub name: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Data {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub bytes: Bytes,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Hole {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint64, tag = "2")]
    pub length: u64,
}

/// The whole volume, as it is after this pass.
#[derive(Clone, PartialEq, Message)]
pub struct End {
    /// Of names, types, owners, modes, links and contents.
    #[prost(bytes, tag = "1")]
    pub digest: Vec<u8>,
    /// Of the digest. It is random, so that nobody can prepare two blocks with one digest.
    #[prost(uint64, tag = "2")]
    pub seed: u64,
    /// About what it takes of a disk.
    #[prost(uint64, tag = "3")]
    pub bytes: u64,
    #[prost(uint64, tag = "4")]
    pub entries: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Directory,
    File,
    Symlink,
    HardLink,
    /// A pipe, a socket or a device.
    Special,
}

impl Kind {
    pub fn of(mode: u32) -> Option<Self> {
        match mode & TYPE_BITS {
            0o040_000 => Some(Self::Directory),
            0o100_000 => Some(Self::File),
            0o120_000 => Some(Self::Symlink),
            0o010_000 | 0o020_000 | 0o060_000 | 0o140_000 => Some(Self::Special),
            _ => None,
        }
    }
}

impl Node {
    pub fn kind(&self) -> Option<Kind> {
        if self.link.is_empty() { Kind::of(self.mode) } else { Some(Kind::HardLink) }
    }
}

/// A message whose only field is the record.
#[derive(Message)]
struct Wrapped {
    #[prost(oneof = "Record", tags = "1, 2, 3, 4, 5, 6, 7")]
    record: Option<Record>,
}

impl Record {
    /// Its length, and then its bytes.
    pub fn write(&self, sink: &mut (impl Write + ?Sized)) -> io::Result<()> {
        let length = self.encoded_len();
        let mut bytes = Vec::with_capacity(length + 4);
        bytes.extend(length_prefix(length)?);
        self.encode(&mut bytes);
        sink.write_all(&bytes)
    }

    /// `None` for a length of zero, which ends a series.
    pub fn read(source: &mut (impl Read + ?Sized)) -> io::Result<Option<Self>> {
        let bytes = read_field(source)?;
        if bytes.is_empty() {
            return Ok(None);
        }
        let record = Wrapped::decode(Bytes::from(bytes)).ok().and_then(|it| it.record);
        record.map(Some).ok_or_else(|| invalid("a record of a volume cannot be read".into()))
    }
}

pub fn write_field(sink: &mut (impl Write + ?Sized), bytes: &[u8]) -> io::Result<()> {
    sink.write_all(&length_prefix(bytes.len())?)?;
    sink.write_all(bytes)
}

pub fn read_field(source: &mut (impl Read + ?Sized)) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    source.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    length_prefix(length)?;
    let mut bytes = vec![0; length];
    source.read_exact(&mut bytes).map(|()| bytes)
}

fn length_prefix(length: usize) -> io::Result<[u8; 4]> {
    let fitting = u32::try_from(length).ok().filter(|_| length <= LONGEST);
    fitting.map(u32::to_be_bytes).ok_or_else(|| invalid(format!("a record has over {} MiB", LONGEST >> 20)))
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

/// A sound pass with each kind of record, for tests and the fuzzer to start from.
#[doc(hidden)]
pub fn sample() -> Vec<Record> {
    let node = |name: &str, mode| Node { name: name.into(), mode, size: 9, ..Node::default() };
    vec![
        Record::Begin(format!("pvc-{:036}", 0)),
        Record::Node(node("", 0o040_755)),
        Record::Node(node("file", 0o100_644)),
        Record::Data(Data { offset: 0, bytes: "text".into() }),
        Record::Hole(Hole { offset: 4, length: 5 }),
        Record::Remove("gone".into()),
        Record::Node(Node { link: vec!["file".into()], ..node("link", 0) }),
        Record::Node(Node { target: "file".into(), ..node("symlink", 0o120_777) }),
        Record::Leave(()),
        Record::End(End::default()),
    ]
}
