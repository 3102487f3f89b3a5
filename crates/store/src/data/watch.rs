//! What is written to a store after a revision.
//!
//! To know that it has all changes so far, a watch writes a mark and reads up to that. Asking etcd for its progress
//! would not do: before 3.5.13, that answer can overtake events.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::timeout;

use super::ttls::Ttls;
use super::{Data, Entry, HEALTH_KEY};
use crate::etcd::grpc::Answers;
use crate::etcd::messages::{EVENT_DELETE, NewWatch, WatchAnswer};
use crate::{Error, Result};

const MARK: &[u8] = b"~filler/mark";
const LONGEST_SILENCE: Duration = Duration::from_secs(15);
/// Changes are gathered up to about this many bytes.
const BATCH: usize = 4 << 20;

/// By key: the last that was written, or `None` for a deletion.
pub type Changes = HashMap<Vec<u8>, Option<Entry>>;

pub struct Watch<'a> {
    data: &'a Data,
    answers: Answers,
    ttls: Ttls,
    /// The revision at which the mark that has not come yet was written.
    awaited: Option<i64>,
}

impl<'a> Watch<'a> {
    pub(super) async fn open(data: &'a Data, revision: i64) -> Result<Self> {
        let (key, end) = (data.whole(b""), format!("{}0", data.prefix()).into());
        let answers = data.client.watch(NewWatch { key, end, first_revision: revision + 1, fragment: true }).await?;
        Ok(Self { data, answers, ttls: Ttls::default(), awaited: None })
    }

    /// Makes [`Self::next`] go on to what the store has now.
    pub async fn mark(&mut self) -> Result<()> {
        self.data.put(Entry { key: MARK.into(), value: vec![0], ttl: 0 }).await?;
        let (_, revision) = self.data.get(MARK).await?.ok_or(Error::DataGone)?;
        self.awaited = Some(revision);
        self.data.delete(MARK).await
    }

    /// `None` once all changes before the mark have been returned.
    pub async fn next(&mut self) -> Result<Option<Changes>> {
        let Some(mark) = self.awaited else { return Ok(None) };
        let (mut changes, mut bytes, start) = (Changes::new(), 0, self.data.whole(b""));
        while self.awaited.is_some() && bytes < BATCH {
            for event in self.answer().await?.events {
                let found = event.entry.unwrap_or_default();
                let Some(key) = found.key.strip_prefix(&*start).filter(|_| found.key != HEALTH_KEY) else { continue };
                self.awaited.take_if(|_| key == MARK && found.mod_revision >= mark);
                if key >= b"~".as_slice() {
                    continue;
                }
                bytes += key.len() + found.value.len();
                let entry = match event.kind {
                    EVENT_DELETE => None,
                    _ => Some((self.ttls.left(self.data, found.lease).await?, found.value)),
                };
                changes.insert(key.into(), entry.map(|(ttl, value)| Entry { key: key.into(), value, ttl }));
            }
        }
        Ok(Some(changes))
    }

    async fn answer(&mut self) -> Result<WatchAnswer> {
        let silent = |_| Error::Unreachable(format!("its watch has been silent for {LONGEST_SILENCE:?}"));
        let answer: WatchAnswer = timeout(LONGEST_SILENCE, self.answers.next()).await.map_err(silent)??;
        if answer.compacted_to > 0 {
            return Err(Error::Refused("the changes have been compacted".into()));
        } else if answer.is_canceled {
            return Err(Error::Refused(format!("it has ended the watch: {}", answer.why_canceled)));
        }
        Ok(answer)
    }
}
