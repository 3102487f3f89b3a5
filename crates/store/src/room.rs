//! Keeps a copy from filling an etcd that tenants are being served from, which would then refuse all their writes.

use std::time::Duration;

use berth_api::backup_job::StoreAccess;
use tokio::sync::{Mutex, RwLock};
use tokio::time::sleep;

use crate::etcd::Client;
use crate::{Error, Result};

/// The rest of the quota is for the tenants' own writes meanwhile.
const USABLE_PERCENT: i64 = 85;
/// What etcd stores beside each key and value.
const ENTRY_OVERHEAD: i64 = 64;
/// etcd recounts its size when it commits, which it does twice in this time.
const TIME_TO_COMMIT: Duration = Duration::from_millis(200);

pub struct Room {
    /// Counts where etcd does not report its own.
    quota: Option<i64>,
    is_shared: bool,
    /// How many bytes may be written before etcd is asked again.
    allowance: Mutex<i64>,
    /// Shared by the writes that are under way, which etcd has not counted yet.
    writing: RwLock<()>,
}

impl Room {
    /// `None` where a copy can harm nobody.
    pub fn of(access: &StoreAccess) -> Option<Self> {
        let quota = match access {
            StoreAccess::OwnEtcd { quota: None, .. } | StoreAccess::Kine { .. } => return None,
            StoreAccess::OwnEtcd { quota, .. } | StoreAccess::SharedEtcd { quota } => *quota,
        };
        Some(Self {
            quota,
            is_shared: matches!(access, StoreAccess::SharedEtcd { .. }),
            allowance: Mutex::new(0),
            writing: RwLock::new(()),
        })
    }

    /// Fails unless so many bytes fit. Returns how much its file may still grow.
    pub async fn check(&self, client: &Client, bytes: i64) -> Result<i64> {
        let status = client.status().await.map_err(|error| match error {
            Error::Refused(why) if why.contains("permission denied") => {
                Error::Unfit("this etcd does not tell its users how full it is: upgrade it to its newest patch".into())
            }
            error => error,
        })?;
        let quota = status.quota_or(self.quota);
        let ceiling = quota / 100 * USABLE_PERCENT;
        // The alarm goes by the size of the file, which also grows when no gap in it is large enough.
        if status.size_in_use + bytes <= ceiling && status.size < ceiling && !status.is_full() {
            return Ok(ceiling - status.size);
        }
        let mend = if self.is_shared {
            "Choose other storage, defragment it, or raise its quota. Before etcd 3.6, the DataStore's quotaBytes must name that"
        } else {
            "Give etcd a larger volume, or delete the tenant with its data and its volumes, and restore it anew"
        };
        let [used, quota, needed] = [status.size, quota, bytes].map(|it| it.unsigned_abs().div_ceil(1 << 20));
        Err(Error::NoRoom(format!(
            "etcd has no room for the copy: it uses {used} of {quota} MiB, {needed} more are needed, \
             and a copy may fill it to {USABLE_PERCENT}%. {mend}"
        )))
    }

    /// Makes a `write` of so many bytes, if they fit.
    pub async fn write(&self, client: &Client, bytes: usize, write: impl Future<Output = Result<()>>) -> Result<()> {
        let bytes = i64::try_from(bytes).unwrap_or(i64::MAX).saturating_add(ENTRY_OVERHEAD);
        let mut allowance = self.allowance.lock().await;
        if *allowance < bytes {
            drop(self.writing.write().await);
            sleep(TIME_TO_COMMIT).await;
            // A part only: the tenants write too, and an entry takes more room than it has bytes.
            *allowance = self.check(client, bytes).await? / 4;
        }
        *allowance -= bytes;
        let _under_way = self.writing.read().await;
        drop(allowance);
        write.await
    }
}
