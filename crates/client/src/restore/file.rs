//! A backup that the client has read to its end, and its way into a tenant.

use std::fs::File;
use std::io::{BufReader, Seek};

use anyhow::{Context, Result, bail};
use berth_api::backup_job::Summary;
use berth_api::condition::READY;
use berth_api::tenant::TransferStage;
use berth_api::volume::VolumeChoice;
use berth_api::{TenantCluster, WorkerPool};
use berth_backup::keys::Keys;
use berth_backup::{source, summary};
use berth_plan::backup_job;
use berth_plan::objects::{Typed, kind};
use berth_plan::restore::{Decision, Way};
use berth_plan::tenant::Home;
use berth_plan::tenant::transfer::has_lost_its_data;

use super::new_tenant::create_with_warnings;
use crate::wait::{Check, FinalFault, GOES_ON, what_it_waits_for};
use crate::{Target, file_stream, harmless};

const FAILED: &str = "the restore failed, and changed nothing";

pub struct CheckedFile {
    file: File,
    keys: Keys,
    pub summary: Summary,
}

impl CheckedFile {
    pub fn read(mut file: File, keys: Keys) -> Result<Self> {
        file.rewind().context("the backup must be a file that can be read twice")?;
        let summary = summary::read(keys.open(BufReader::new(&file))?)?;
        Ok(Self { file, keys, summary })
    }

    /// Returns once the tenant is ready on the data, and a new one with its virtual workers. The user must have agreed
    /// to the decision's question. Returns which volumes were kept or erased.
    pub async fn restore(&self, target: &Target, name: &str, decision: &Decision) -> Result<Vec<String>> {
        let key = target.key(kind::TENANT_CLUSTER, name);
        match &decision.way {
            Way::InPlace(patch) => drop(target.cluster.patch(&key, patch).await?),
            Way::Anew(new) => {
                for warning in create_with_warnings(&target.cluster, new).await? {
                    target.reporter.note(&format!("warning: {warning}"));
                }
            }
        }
        let notes = self.upload(target, name, &decision.transfer).await?;
        target.wait_until::<TenantCluster>(&key, &[READY]).await?;
        let has_volumes =
            decision.volumes != VolumeChoice::Skip && self.summary.manifest.volumes.iter().any(|it| !it.is_empty());
        if has_volumes || matches!(decision.way, Way::Anew(_)) {
            for pool in target.pools_of(name).await? {
                if pool.spec.hosts.is_none() && !pool.is_deleted() {
                    target.wait_until::<WorkerPool>(&pool.key(), &[READY]).await?;
                }
            }
        }
        Ok(notes)
    }

    /// Returns once the tenant, which was asked for the transfer `id`, has taken the data.
    async fn upload(&self, target: &Target, name: &str, id: &str) -> Result<Vec<String>> {
        let fault = FinalFault::default();
        // The tenant, what it waits for, and the notes once it has taken the data.
        let look = async || {
            let tenant = target.tenant(name).await?;
            let end = tenant.record().and_then(|record| record.last_restore.as_ref()).filter(|end| end.id == id);
            if let Some(why) = end.and_then(|end| end.failure.as_ref()) {
                bail!("{FAILED}: {}", harmless(why));
            }
            // `DataLost` lasts until the operator has seen the request.
            if end.is_some() || !has_lost_its_data(&tenant) {
                fault.check(&tenant)?;
            }
            let why = what_it_waits_for(&tenant);
            let notes = end.map(|end| end.notes.clone());
            Ok((tenant, why, notes))
        };
        let call = async || {
            let (tenant, why, _) = look().await?;
            let transfer = tenant.record().and_then(|record| record.transfer.as_ref());
            match transfer.filter(|it| it.id == id && it.stage == TransferStage::Filling) {
                Some(transfer) => {
                    file_stream::call(target, &backup_job::key(&Home::of(&tenant), transfer).name).await.context(FAILED)
                }
                None => Ok(Check::NotYet(why)),
            }
        };
        let mut line = target.wait_for("the restore to begin", call).await?;
        let mut file = self.file.try_clone()?;
        let plain = source::upload(
            serde_json::to_vec(&self.summary)?.into(),
            move || file.rewind().map(|()| file),
            self.keys.clone(),
        );
        // If it breaks off, the backup job fails, and the tenant tells why.
        if let Err(error) = berth_backup::file_stream::send(&mut line.stream, plain).await {
            target.reporter.note(&format!("berth: {error:#}"));
        }
        drop(line);

        let taken = async || look().await.map(|(_, why, notes)| notes.map_or(Check::NotYet(why), Check::Done));
        target.wait_for(&format!("the restore{GOES_ON}"), taken).await
    }
}
