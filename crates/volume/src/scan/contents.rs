//! Sends the blocks of a file that differ from those of the pass before.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use bytes::Bytes;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use super::Sink;
use super::index::{EarlierSums, Sums};
use crate::record::{Data, Hole, Record};

pub const BLOCK: u64 = 64 << 10;

pub struct Contents<'a> {
    pub file: File,
    /// As the file's record has it. What is written beyond is for the next pass, and what is missing reads as zeros.
    pub size: u64,
    pub earlier: EarlierSums,
    pub sums: &'a mut Sums,
    pub seed: u64,
    pub buffer: &'a mut Vec<u8>,
}

impl Contents<'_> {
    /// Returns a digest in which zeros and holes are the same, and how many bytes are not in holes.
    pub fn send(mut self, sink: Sink) -> Result<(u128, u64)> {
        let (mut digest, mut bytes, mut extent) = (0_u128, 0, self.extent_from(0)?);
        while !extent.is_empty() {
            let number = extent.start / BLOCK;
            let (block, mut parts) = (self.span(number), Vec::new());
            while !extent.is_empty() && extent.start < block.end {
                parts.push(extent.start..extent.end.min(block.end));
                extent = if extent.end > block.end { block.end..extent.end } else { self.extent_from(extent.end)? };
            }
            bytes += parts.iter().map(|part| part.end - part.start).sum::<u64>();
            self.read(&block, &parts)?;
            let sum = XxHash3_128::oneshot_with_seed(self.seed.wrapping_add(number), self.buffer);
            if self.buffer.iter().any(|byte| *byte != 0) {
                digest = digest.wrapping_add(sum);
            }
            if self.size > BLOCK {
                self.sums.add(number, sum)?;
            }
            let earlier = self.catch_up(number, sink)?;
            if earlier == Some(sum) {
                continue;
            }
            if earlier.is_some() && parts.first() != Some(&block) {
                sink(hole(&block))?;
            }
            for part in parts {
                sink(Record::Data(Data {
                    offset: part.start,
                    bytes: Bytes::copy_from_slice(&self.buffer[within(&block, &part)?]),
                }))?;
            }
        }
        self.catch_up(u64::MAX, sink)?;
        Ok((digest, bytes))
    }

    /// Returns the earlier digest of this block. Those before it that are left have become holes.
    fn catch_up(&mut self, block: u64, sink: Sink) -> Result<Option<u128>> {
        while let Some((earlier, sum)) = self.earlier.next_up_to(block, self.sums)? {
            if earlier == block {
                return Ok(Some(sum));
            } else if !self.span(earlier).is_empty() {
                sink(hole(&self.span(earlier)))?;
            }
        }
        Ok(None)
    }

    fn span(&self, block: u64) -> Range<u64> {
        block * BLOCK..self.size.min((block + 1) * BLOCK)
    }

    /// The next stretch of data, or an empty one.
    fn extent_from(&self, offset: u64) -> Result<Range<u64>> {
        // A file system's own block is the smallest hole.
        if offset >= self.size || self.size <= 4096 {
            return Ok(offset..self.size);
        }
        let find = || {
            let start = seek(&self.file, SeekFrom::Data(offset))?;
            // It may have become a hole between the two calls.
            Ok(start..seek(&self.file, SeekFrom::Hole(start))?.max(start + 1).min(self.size))
        };
        match find() {
            Err(Errno::NXIO) => Ok(0..0),
            found => Ok(found?),
        }
    }

    /// Only `parts` are sent, so only they may count, also if a hole between them has been filled by now.
    fn read(&mut self, block: &Range<u64>, parts: &[Range<u64>]) -> Result<()> {
        self.buffer.clear();
        self.buffer.resize(usize::try_from(block.end - block.start)?, 0);
        for part in parts {
            let mut offset = part.start;
            while offset < part.end {
                match self.file.read_at(&mut self.buffer[within(block, &(offset..part.end))?], offset)? {
                    0 => break,
                    length => offset += length as u64,
                }
            }
        }
        Ok(())
    }
}

fn within(block: &Range<u64>, part: &Range<u64>) -> Result<Range<usize>> {
    Ok(usize::try_from(part.start - block.start)?..usize::try_from(part.end - block.start)?)
}

fn hole(span: &Range<u64>) -> Record {
    Record::Hole(Hole { offset: span.start, length: span.end - span.start })
}
