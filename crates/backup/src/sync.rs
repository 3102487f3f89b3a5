//! Makes a store hold exactly the entries of a source, writing only those that differ, and reads them back.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, SHA256};
use berth_store::data::{Changes, Data, Entry, Scan};
use futures::{Stream, TryStreamExt, future, stream};

pub fn entries(scan: Scan<'_>) -> impl Stream<Item = Result<Entry>> {
    let pages = stream::try_unfold(scan, async |mut scan| anyhow::Ok(scan.next().await?.map(|page| (page, scan))));
    pages.map_ok(|page| stream::iter(page.into_iter().map(Ok))).try_flatten()
}

fn fingerprint(entry: &Entry) -> u128 {
    let mut sum = digest::Context::new(&SHA256);
    for part in [&entry.key.len().to_be_bytes()[..], &entry.key, &entry.value] {
        sum.update(part);
    }
    sum.finish().as_ref().first_chunk().copied().map_or(0, u128::from_be_bytes)
}

/// Of a set of entries, in whatever order. Those that expire are left out, since they may do so at any moment.
#[derive(Default, PartialEq)]
struct Tally {
    count: i64,
    sum: u128,
}

impl Tally {
    fn add(&mut self, entry: &Entry) {
        if entry.ttl == 0 {
            (self.count, self.sum) = (self.count + 1, self.sum.wrapping_add(fingerprint(entry)));
        }
    }
}

pub async fn erase(store: &Data) -> Result<()> {
    if store.is_kine() { run(stream::empty(), store).await.map(drop) } else { Ok(store.delete_all().await?) }
}

/// Returns how many entries stay.
pub async fn run(source: impl Stream<Item = Result<Entry>>, store: &Data) -> Result<i64> {
    let present =
        entries(store.scan().await?).map_ok(|entry| (fingerprint(&entry), entry)).map_ok(|(sum, it)| (it.key, sum));
    let (mut present, mut wanted): (HashMap<_, _>, _) = (present.try_collect().await?, Tally::default());
    let is_new = |entry: &Entry| {
        wanted.add(entry);
        future::ready(present.remove(&entry.key) != Some(fingerprint(entry)))
    };
    source.try_filter(is_new).try_for_each_concurrent(store.lanes(), |entry| put(store, entry)).await?;
    let delete = async |key: Vec<u8>| store.delete(&key).await;
    stream::iter(present.into_keys().map(Ok)).try_for_each_concurrent(store.lanes(), delete).await?;

    let mut found = Tally::default();
    entries(store.scan().await?).map_ok(|entry| found.add(&entry)).try_collect::<()>().await?;
    ensure!(
        found == wanted,
        "the new storage reads back {} objects that are not the {} written",
        found.count,
        wanted.count
    );
    Ok(found.count)
}

/// For a store that held all else already.
pub async fn apply(changes: Changes, store: &Data) -> Result<()> {
    let make = async |(key, entry): (Vec<u8>, Option<Entry>)| {
        match entry.clone() {
            Some(entry) => put(store, entry).await?,
            None => store.delete(&key).await?,
        }
        let (may_expire, found) = (entry.as_ref().is_some_and(|it| it.ttl > 0), store.get(&key).await?);
        ensure!(
            may_expire || found.map(|(value, _)| value) == entry.map(|it| it.value),
            "the new storage does not read {} back as it was written",
            String::from_utf8_lossy(&key)
        );
        Ok(())
    };
    stream::iter(changes.into_iter().map(Ok)).try_for_each_concurrent(store.lanes(), make).await
}

async fn put(store: &Data, entry: Entry) -> Result<()> {
    let key = String::from_utf8_lossy(&entry.key).into_owned();
    store.put(entry).await.with_context(|| format!("cannot write {key} to the new storage"))
}
