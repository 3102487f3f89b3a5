//! All entries as they were at one revision, a page at a time.

use super::ttls::Ttls;
use super::{Data, Entry, HEALTH_KEY};
use crate::etcd::messages::{Page, RangeAnswer};
use crate::{Error, Result};

const LARGEST_PAGE: i64 = 1024;

pub struct Scan<'a> {
    data: &'a Data,
    pub revision: i64,
    limit: i64,
    /// The last key that was read, until the end.
    resume: Option<Vec<u8>>,
    end: Vec<u8>,
    ttls: Ttls,
}

impl<'a> Scan<'a> {
    pub(super) fn between(data: &'a Data, start: &[u8], end: &[u8], revision: i64) -> Self {
        Self { data, revision, limit: 64, resume: Some(data.whole(start)), end: data.whole(end), ttls: Ttls::default() }
    }

    /// `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<Entry>>> {
        let Some(from) = self.resume.take() else { return Ok(None) };
        let answer: RangeAnswer = loop {
            // From the last key itself, since the databases do not agree on which key follows it.
            let page = Page { key: from.clone(), end: self.end.clone(), limit: self.limit, revision: self.revision };
            match self.data.client.call_slowly("KV/Range", &page).await {
                Err(Error::TooLong) if self.limit > 2 => self.limit = (self.limit / 4).max(2),
                answer => break answer?,
            }
        };
        if answer.entries.iter().map(|entry| entry.value.len()).sum::<usize>() < 256 << 10 {
            self.limit = (self.limit * 2).min(LARGEST_PAGE);
        }
        self.resume = answer.entries.last().filter(|last| answer.more && last.key != from).map(|last| last.key.clone());
        let (mut entries, start) = (Vec::new(), self.data.whole(b""));
        for found in answer.entries.into_iter().filter(|found| found.key != from && found.key != HEALTH_KEY) {
            let Some(key) = found.key.strip_prefix(&*start) else { continue };
            entries.push(Entry {
                key: key.to_vec(),
                ttl: self.ttls.left(self.data, found.lease).await?,
                value: found.value,
            });
        }
        Ok(Some(entries))
    }
}
