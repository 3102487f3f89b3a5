//! What a pass has sent, for the next one to compare with. It is on disk, so that memory does not grow with a volume.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Result, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use prost::Message;

use crate::record::{Kind, Time, read_field, write_field};

/// A block's number and its digest.
const SUM: usize = 24;
const SUMS_AT_ONCE: u64 = 2048;

/// An entry. Those of a directory follow it, sorted by name, and end with an empty field.
#[derive(Clone, Message)]
pub struct Seen {
    #[prost(bytes, tag = "1")]
    pub name: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    #[prost(uint64, tag = "3")]
    pub inode: u64,
    #[prost(message, required, tag = "4")]
    pub changed: Time,
    #[prost(uint64, tag = "5")]
    pub size: u64,
    #[prost(bytes, repeated, tag = "6")]
    pub link: Vec<Vec<u8>>,
    /// Its part of the volume's digest, and of its bytes.
    #[prost(bytes, tag = "7")]
    pub digest: Vec<u8>,
    #[prost(uint64, tag = "8")]
    pub bytes: u64,
    /// Its range in the [`Sums`].
    #[prost(uint64, tag = "9")]
    pub first_sum: u64,
    #[prost(uint64, tag = "10")]
    pub sum_count: u64,
}

impl Seen {
    pub fn is_directory(&self) -> bool {
        Kind::of(self.mode) == Some(Kind::Directory)
    }
}

pub struct Writer(BufWriter<File>);

impl Writer {
    pub fn new(scratch: &Path) -> Result<Self> {
        Ok(Self(BufWriter::new(tempfile::tempfile_in(scratch)?)))
    }

    pub fn add(&mut self, seen: &Seen) -> Result<()> {
        write_field(&mut self.0, &seen.encode_to_vec())
    }

    pub fn leave(&mut self) -> Result<()> {
        write_field(&mut self.0, &[])
    }

    pub fn finish(self) -> Result<Reader> {
        let mut file = self.0.into_inner()?;
        file.rewind()?;
        Ok(Reader(Box::new(BufReader::new(file))))
    }
}

pub struct Reader(Box<dyn Read + Send>);

impl Reader {
    /// As if the root had been empty.
    pub fn empty() -> Self {
        Self(Box::new(std::io::repeat(0)))
    }

    /// `None` at the end of the current directory. After a directory, its entries come first.
    pub fn next(&mut self) -> Result<Option<Seen>> {
        let bytes = read_field(&mut self.0)?;
        Ok((!bytes.is_empty()).then(|| Seen::decode(&*bytes)).transpose()?)
    }

    /// Passes over what is in `seen`, which was just read.
    pub fn skip_contents(&mut self, seen: &Seen) -> Result<()> {
        let mut depth = usize::from(seen.is_directory());
        while depth > 0 {
            depth = self.next()?.map_or(depth - 1, |inner| depth + usize::from(inner.is_directory()));
        }
        Ok(())
    }
}

/// The digests of the blocks of large files, from all passes. A file that has not changed keeps its range.
pub struct Sums {
    file: BufWriter<File>,
    pub count: u64,
}

impl Sums {
    pub fn new(scratch: &Path) -> Result<Self> {
        Ok(Self { file: BufWriter::new(tempfile::tempfile_in(scratch)?), count: 0 })
    }

    pub fn add(&mut self, block: u64, sum: u128) -> Result<()> {
        self.count += 1;
        self.file.write_all(&block.to_be_bytes())?;
        self.file.write_all(&sum.to_be_bytes())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush()
    }
}

/// Those of one file from an earlier pass, by rising block.
#[derive(Default)]
pub struct EarlierSums {
    unread: std::ops::Range<u64>,
    /// The next one is last.
    read: Vec<(u64, u128)>,
}

impl EarlierSums {
    pub fn of(seen: &Seen) -> Self {
        Self { unread: seen.first_sum..seen.first_sum + seen.sum_count, read: Vec::new() }
    }

    /// The next one, if its block is not after `last`.
    pub fn next_up_to(&mut self, last: u64, sums: &Sums) -> Result<Option<(u64, u128)>> {
        if self.read.is_empty() && !self.unread.is_empty() {
            let count = SUMS_AT_ONCE.min(self.unread.end - self.unread.start);
            let mut entries = vec![[0; SUM]; usize::try_from(count).unwrap_or_default()];
            sums.file.get_ref().read_exact_at(entries.as_flattened_mut(), self.unread.start * SUM as u64)?;
            self.unread.start += count;
            let parse =
                |it: &[u8; SUM]| Some((u64::from_be_bytes(*it.first_chunk()?), u128::from_be_bytes(*it.last_chunk()?)));
            self.read.extend(entries.iter().rev().filter_map(parse));
        }
        Ok(self.read.pop_if(|(block, _)| *block <= last))
    }
}
