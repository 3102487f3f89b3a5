//! Takes a tenant from a TenantPool, through a TenantClaim.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::access::Role;
use berth_api::condition::{Conditioned, READY};
use berth_api::names::Name;
use berth_api::span::Span;
use berth_api::tenant_claim::TenantClaimStatus;
use berth_api::{Reason, TenantClaim};
use berth_plan::objects::{Key, Object, kind, name};
use berth_plan::tenant::Home;
use berth_plan::tenant::credentials::UserAccess;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::Target;
use crate::access::Applicant;
use crate::wait::{Check, why_not};

/// A TenantClaim that was made. Unless it is withdrawn, it takes a tenant also when nobody waits for that any more.
pub struct Claim {
    key: Key,
    created: Value,
    pool: Key,
    holder: Applicant,
}

pub struct Claimed {
    pub tenant: String,
    pub until: Timestamp,
    /// As its admin.
    pub access: UserAccess,
}

impl Claim {
    /// It goes when its tenant does, which is after `ttl`.
    pub async fn create(target: &Target, pool: &str, own_name: Option<&str>, ttl: Duration) -> Result<Self> {
        let pool = target.key(kind::TENANT_POOL, pool);
        // A claim would wait for the pool to be made.
        ensure!(target.cluster.get(&pool).await?.is_some(), "there is no {pool}");
        let (holder, ttl) = (Applicant::new(&target.cluster).await?, Span::from(SignedDuration::try_from(ttl)?));
        let prefix = own_name.is_none().then(|| Name::new(&pool.name).workload(""));
        let body = json!({
            "metadata": { "name": own_name, "generateName": prefix },
            "spec": { "pool": pool.name, "ttl": ttl, "deleteWithTenant": true, "holder": { "user": holder.user, "request": holder.request } },
        });
        let created = target
            .cluster
            .create(&Object::verbatim(target.key(kind::TENANT_CLAIM, own_name.unwrap_or_default()), body))
            .await?;
        Ok(Self { key: target.key(kind::TENANT_CLAIM, name(&created)), created, pool, holder })
    }

    pub async fn wait(&self, target: &Target) -> Result<Claimed> {
        let Self { key, pool, holder, .. } = self;
        let check = async || {
            let claim = target.cluster.find::<TenantClaim>(key).await?.with_context(|| format!("{key} was deleted"))?;
            // The operator may only not have seen a new pool yet.
            if claim.current(READY).is_some_and(|ready| ready.reason == Reason::PoolMissing) {
                ensure!(target.cluster.get(pool).await?.is_some(), "there is no {pool}");
            }
            Ok(match &claim.status {
                Some(TenantClaimStatus {
                    cluster: Some(tenant),
                    expires_at: Some(until),
                    access: Some(access),
                    ..
                }) if claim.is(READY) => {
                    let access =
                        holder.granted(Home::named(&target.namespace, tenant), Role::Admin.to_string(), access.clone());
                    Check::Done(Claimed { tenant: tenant.clone(), until: *until, access })
                }
                _ => Check::NotYet(why_not(&claim, READY)),
            })
        };
        target.wait_for(&format!("a tenant of {}", pool.name), check).await
    }

    /// This deletes its tenant too, if it has one.
    pub async fn withdraw(&self, target: &Target) -> Result<()> {
        Ok(target.cluster.delete(&self.key, &self.created).await?)
    }
}
