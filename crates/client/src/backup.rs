//! Asks for a Backup, and waits for it or takes its file.

use std::io::Write;

use anyhow::{Context, Result, bail};
use berth_api::backup::BackupStatus;
use berth_api::condition::{self, Conditioned, READY};
use berth_api::names::Name;
use berth_api::{Backup, Reason, without_empty_fields};
use berth_plan::objects::{Key, Object, kind};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use serde_json::{Value, json};

use crate::wait::{Check, UNSEEN};
use crate::{Target, file_stream, harmless, port_forward, unique};

/// Creates a Backup. `spec` need not name the tenant.
pub async fn start(target: &Target, tenant: &str, mut spec: Value) -> Result<Key> {
    spec["cluster"] = tenant.into();
    spec["allowedSecrets"] = json!(target.tenant(tenant).await?.spec.certificates.brought().collect::<Vec<_>>());
    let key = target.key(kind::BACKUP, &Name::new(tenant).workload(&unique()?));
    target.cluster.create(&Object::verbatim(key.clone(), without_empty_fields(json!({ "spec": spec })))).await?;
    Ok(key)
}

/// Fails if the Backup has.
async fn look(target: &Target, key: &Key) -> Result<(Backup, String)> {
    let backup: Backup = target.cluster.get_as(key).await?.with_context(|| format!("{key} was deleted"))?;
    match condition::find(backup.conditions(), READY)
        .map(|it| (it.reason == Reason::BackupFailed, harmless(&it.message)))
    {
        Some((true, why)) => bail!("the backup failed: {why}"),
        ready => Ok((backup, ready.map_or(UNSEEN.into(), |it| it.1))),
    }
}

pub async fn finish(target: &Target, key: &Key) -> Result<Backup> {
    let check = async || {
        look(target, key).await.map(|(it, why)| if it.is(READY) { Check::Done(it) } else { Check::NotYet(why) })
    };
    target.wait_for("the backup", check).await
}

/// What a backup that has succeeded lacks, and what went wrong on the way.
pub fn caveats(status: &BackupStatus) -> Vec<String> {
    let left_out = status.left_out.iter().map(|it| format!("  not in the backup: {}", harmless(it)));
    let failures = [&status.snapshot_failure, &status.hook_failure].into_iter().flatten();
    left_out.chain(failures.map(|why| format!("warning: {}", harmless(why)))).collect()
}

/// Hands the file to `take`, part by part. `spec` is as for [`start`].
pub async fn download(
    target: &Target,
    tenant: &str,
    mut spec: Value,
    // With `AsyncFnOnce`, the compiler cannot tell that a download is `Send`, which the console needs.
    take: impl FnOnce(BoxStream<'_, Result<Bytes>>) -> BoxFuture<'_, Result<()>>,
) -> Result<Backup> {
    port_forward::require_right(&target.cluster, &target.namespace).await?;
    spec["download"] = true.into();
    let key = start(target, tenant, spec).await?;
    let call = async || match look(target, &key).await? {
        (Backup { status: Some(BackupStatus { pod: Some(pod), .. }), .. }, _) => file_stream::call(target, &pod).await,
        (_, why) => Ok(Check::NotYet(why)),
    };
    let outcome = async {
        let mut line = target.wait_for("the backup to begin", call).await?;
        let taken = take(berth_backup::file_stream::receive(&mut line.stream).boxed()).await;
        drop(line);
        // If the backup job broke off, it knows better why.
        match taken {
            Err(error) if error.to_string().starts_with("the connection") => finish(target, &key).await.and(Err(error)),
            Err(error) => Err(error),
            Ok(()) => finish(target, &key).await,
        }
    };
    let outcome = outcome.await;
    if let Some(found) = target.cluster.get(&key).await? {
        target.cluster.delete(&key, &found).await?;
    }
    outcome
}

pub async fn write(parts: impl Stream<Item = Result<Bytes>>, file: &mut impl Write) -> Result<()> {
    parts.try_for_each(|part| std::future::ready(file.write_all(&part).map_err(Into::into))).await
}
