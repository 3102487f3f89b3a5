//! How long entries have left to live.

use std::collections::HashMap;

use super::Data;
use crate::Result;
use crate::etcd::messages::{Lease, LeaseRequest};

const MOST_LEASES: usize = 10_000;

/// By lease.
#[derive(Default)]
pub struct Ttls(HashMap<i64, u32>);

impl Ttls {
    /// In seconds, or zero for an entry that stays.
    pub async fn left(&mut self, data: &Data, lease: i64) -> Result<u32> {
        let seconds = |number: i64| u32::try_from(number.max(1)).unwrap_or(u32::MAX);
        // kine's id of a lease is its whole length, and it does not tell what is left.
        if lease == 0 || data.is_kine() {
            return Ok(if lease == 0 { 0 } else { seconds(lease) });
        }
        if self.0.len() > MOST_LEASES {
            self.0.clear();
        }
        if let Some(known) = self.0.get(&lease) {
            return Ok(*known);
        }
        let left: Lease = data.client.call_slowly("Lease/LeaseTimeToLive", &LeaseRequest { number: lease }).await?;
        Ok(*self.0.entry(lease).or_insert(seconds(left.seconds)))
    }
}
