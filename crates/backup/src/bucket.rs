//! Backups in S3, GCS and Azure.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use berth_api::backup_file;
use berth_api::backup_job::{StoredFile, WantedBackup};
use berth_api::bucket_login::BucketLogin;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutPayloadMut};

use crate::bucket_client;

const MOST_LISTED: usize = 100_000;

/// A file, or a directory of files.
pub struct Place {
    store: Box<dyn ObjectStore>,
    url: url::Url,
    path: Path,
}

impl Place {
    pub fn open(text: &str, login: BucketLogin) -> Result<Self> {
        let url = url::Url::parse(text).with_context(|| format!("{text} is no URL"))?;
        Ok(Self { store: bucket_client::connect(&url, login)?, path: Path::from_url_path(url.path())?, url })
    }

    /// Nothing is there unless all of it is.
    pub async fn write(&self, file: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let (mut upload, mut file) = (self.store.put_multipart(&self.path).await?, std::pin::pin!(file));
        let outcome = async {
            let (mut part, mut sent) = (PutPayloadMut::new(), 0);
            while let Some(mut bytes) = file.try_next().await? {
                while part.content_length() + bytes.len() > part_size(sent) {
                    part.push(bytes.split_to(part_size(sent) - part.content_length()));
                    upload.put_part(std::mem::take(&mut part).freeze()).await?;
                    sent += 1;
                }
                part.push(bytes);
            }
            upload.put_part(part.freeze()).await?;
            anyhow::Ok(upload.complete().await.map(drop)?)
        };
        let outcome = outcome.await;
        if outcome.is_err()
            && let Err(error) = upload.abort().await
        {
            tracing::warn!("parts of the upload are left: {error}");
        }
        outcome
    }

    /// This file, or else the tenant's newest below `NAMESPACE/TENANT/`, with its URL.
    pub async fn read(self, wanted: &WantedBackup) -> Result<(String, impl Stream<Item = Result<Bytes>> + use<>)> {
        let (mut path, mut url) = (self.path.clone(), self.url.to_string());
        if !path.filename().is_some_and(backup_file::is_backup) {
            let directory = path.join(&*wanted.namespace).join(&*wanted.tenant);
            let files: Vec<_> = self.list(&directory).await?.into_keys().collect();
            let newest = newest(&files, wanted.uid.as_deref()).with_context(|| format!("in {directory}/"))?;
            (path, url) = (directory.join(newest), self.url_of(wanted, newest));
        }
        Ok((url, self.store.get(&path).await?.into_stream().err_into()))
    }

    /// Those below `NAMESPACE/TENANT/`, from the oldest.
    pub async fn files_of(&self, wanted: &WantedBackup) -> Result<Vec<StoredFile>> {
        let files = self.list(&self.path.clone().join(&*wanted.namespace).join(&*wanted.tenant)).await?;
        Ok(files.into_iter().map(|(name, bytes)| StoredFile { url: self.url_of(wanted, &name), bytes }).collect())
    }

    fn url_of(&self, wanted: &WantedBackup, file: &str) -> String {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend([&wanted.namespace, &wanted.tenant, file]);
        }
        url.into()
    }

    /// Deletes the files of this one's schedule, except the newest. If any go, returns the oldest that stays.
    pub async fn prune(&self, keep: usize) -> Result<Option<String>> {
        let (directory, own) = (self.path.parent().unwrap_or_default(), self.path.filename().unwrap_or_default());
        let mut files: Vec<_> = self.list(&directory).await?.into_keys().collect();
        // A file from the future must not push out this one.
        files.retain(|file| backup_file::is_same_schedule(file, own) && **file <= *own);
        let (old, kept) = files.split_at(files.len().saturating_sub(keep));
        for file in old {
            self.store.delete(&directory.clone().join(&**file)).await?;
        }
        Ok(kept.first().filter(|_| !old.is_empty()).cloned())
    }

    /// The sizes of the backups in it, by their names, which sort from the oldest.
    async fn list(&self, directory: &Path) -> Result<BTreeMap<String, u64>> {
        let files = self.store.list(Some(directory)).take(MOST_LISTED + 1);
        let files: Vec<_> = files.map_ok(|file| (file.location, file.size)).try_collect().await?;
        ensure!(
            files.len() <= MOST_LISTED,
            "{directory}/ has over {MOST_LISTED} files, which is more than Berth reads"
        );
        let beside = files.iter().filter(|(file, _)| file.parent().as_ref() == Some(directory));
        let named = beside.filter_map(|(file, bytes)| Some((file.filename()?.to_owned(), *bytes)));
        Ok(named.filter(|(name, _)| backup_file::is_backup(name)).collect())
    }
}

/// One part is held at a time, so they begin with the least that S3 takes. It takes 10,000, so they grow at last. That is
/// put off, since some stores want all but the last to be of one size.
fn part_size(sent: usize) -> usize {
    (5 << 20) << (sent.saturating_sub(4500) / 600).min(9)
}

/// `files` are sorted from the oldest.
fn newest<'a>(files: &'a [String], uid: Option<&str>) -> Result<&'a str> {
    let by_tenant: BTreeMap<_, _> = files.iter().map(|file| (backup_file::tag_of(file), &**file)).collect();
    if let Some(own) = uid.and_then(|uid| by_tenant.get(&Some(&*backup_file::tag(uid))).copied()) {
        return Ok(own);
    }
    let mut newest: Vec<_> = by_tenant.into_values().collect();
    newest.sort_unstable_by(|one, other| other.cmp(one));
    match newest[..] {
        [] => bail!("the bucket has no backup"),
        [only] => Ok(only),
        _ => bail!(
            "the backups may be of several tenants of this name, so give the URL of one file. The newest of each are {}",
            newest[..newest.len().min(10)].join(", ")
        ),
    }
}

#[cfg(test)]
mod tests {
    use berth_api::backup_file::Maker;
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn the_parts_that_s3_takes_hold_terabytes_and_the_first_are_alike() {
        assert_eq!((part_size(0), part_size(5000)), (5 << 20, 5 << 20));
        assert!((0..10_000).map(part_size).sum::<usize>() > 1 << 40);
    }

    #[test]
    fn a_namesakes_newer_file_is_never_taken_unasked() {
        let file = |second, uid| backup_file::name(Timestamp::from_second(second).unwrap(), uid, Maker::Schedule, true);
        let files = [file(1, "own"), file(2, "own"), file(3, "namesake")];
        assert_eq!(newest(&files, Some("own")).unwrap(), files[1]);
        assert_eq!(newest(&files[..2], None).unwrap(), files[1]);
        for uid in [None, Some("third")] {
            let refusal = newest(&files, uid).unwrap_err().to_string();
            assert!(refusal.ends_with(&format!("{}, {}", files[2], files[1])), "{refusal}");
        }
    }
}
