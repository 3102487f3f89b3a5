//! Brings a backup from a bucket to the client, or the list of them.

use std::fs::File;

use anyhow::{Context, Result};
use berth_api::TenantCluster;
use berth_api::backup::BackupTarget;
use berth_api::backup_job::{JobSpec, StoredFile, WantedBackup};
use berth_api::bucket_login::BucketLogin;
use berth_api::names::COMPONENT_LABEL;
use berth_api::pod::PodSettings;
use berth_backup::bucket::Place;
use berth_kube::Query;
use berth_plan::backup_job::BackupJob;
use berth_plan::objects::{Object, kind, name};
use berth_plan::render::images::ImageSource;

use crate::backup::write;
use crate::{Target, file_stream, unique};

const COMPONENT: &str = "berth-fetch";

/// The file at `url`, or the newest of `tenant` there, as encrypted as it is. With `through`, a pod reaches the bucket
/// with that login; without, this process does, with its own variables.
pub async fn fetch(target: &Target, tenant: &str, url: &str, through: Option<BackupTarget>) -> Result<File> {
    let (wanted, mut file) = (wanted(target, tenant).await?, tempfile::tempfile()?);
    match through {
        None => write(Place::open(url, BucketLogin::Any)?.read(&wanted).await?.1, &mut file).await?,
        Some(bucket) => {
            let job_spec = JobSpec::Fetch { url: url.to_owned(), login: bucket.login(), wanted };
            ask_pod(target, bucket, &job_spec, &mut file).await?;
        }
    }
    Ok(file)
}

/// The files of `tenant` at a target's `url`, from the oldest. `through` is as for [`fetch`].
pub async fn list(target: &Target, tenant: &str, url: &str, through: Option<BackupTarget>) -> Result<Vec<StoredFile>> {
    let (wanted, mut answer) = (wanted(target, tenant).await?, Vec::new());
    let Some(bucket) = through else { return Place::open(url, BucketLogin::Any)?.files_of(&wanted).await };
    let job_spec = JobSpec::List { url: url.to_owned(), login: bucket.login(), wanted };
    ask_pod(target, bucket, &job_spec, &mut answer).await?;
    Ok(serde_json::from_slice(&answer)?)
}

async fn wanted(target: &Target, tenant: &str) -> Result<WantedBackup> {
    let found = target.cluster.find::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, tenant)).await?;
    let uid = found.and_then(|found| found.metadata.uid);
    Ok(WantedBackup { namespace: target.namespace.clone(), tenant: tenant.to_owned(), uid })
}

async fn ask_pod(
    target: &Target,
    bucket: BackupTarget,
    job_spec: &JobSpec,
    answer: &mut impl std::io::Write,
) -> Result<()> {
    let (settings, mut job) = (target.settings().await?.context("Berth's settings are gone")?, BackupJob::default());
    job.bucket = Some(bucket);
    let mut body = job.body(job_spec, &settings.image, &PodSettings::default(), &ImageSource::new(&settings), None);
    body["metadata"]["labels"][COMPONENT_LABEL] = COMPONENT.into();
    let pod = Object::new(kind::POD, &target.namespace, format!("{COMPONENT}-{}", unique()?), body);
    // This needs the right to list pods, which the rest does not.
    let _ = delete_ended_pods(target).await;
    let made = target.cluster.create(&pod).await?;
    let fetch = async {
        let mut line = target.wait_for("the bucket", async || file_stream::call(target, &pod.key.name).await).await?;
        write(berth_backup::file_stream::receive(&mut line.stream), answer).await
    };
    let fetched = fetch.await;
    target.cluster.delete(&pod.key, &made).await?;
    fetched
}

/// A command that is killed leaves its pod, which ends at its deadline if not before.
async fn delete_ended_pods(target: &Target) -> Result<()> {
    let label = format!("{COMPONENT_LABEL}={COMPONENT}");
    let ended = Query::within(&target.namespace).labels(&label).fields("status.phase!=Pending,status.phase!=Running");
    for pod in target.cluster.list(&kind::POD, ended).await? {
        target.cluster.delete(&target.key(kind::POD, name(&pod)), &pod).await?;
    }
    Ok(())
}
