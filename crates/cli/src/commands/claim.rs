//! `berth claim`.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::TenantPool;
use berth_api::condition::{self, Conditioned, READY};
use berth_api::tenant_pool::CLAIMABLE_LABEL;
use berth_operator::client::Query;
use berth_plan::objects::{is_terminating, kind, name};
use berth_plan::tenant_pool as plan;
use jiff::Timestamp;

use crate::target::{Global, parse_duration};
use crate::wait::Check;
use crate::{access, output};

#[derive(clap::Args)]
pub struct Options {
    pool: String,
    /// After how long the tenant is deleted
    #[arg(long, default_value = "1h", value_parser = parse_duration, value_name = "DURATION")]
    ttl: Duration,
    /// Write its admin's kubeconfig to this file
    #[arg(long, value_name = "FILE")]
    save_kubeconfig: Option<PathBuf>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (target, offered) = (global.target().await?, format!("{},{CLAIMABLE_LABEL}", plan::spares_of(&self.pool)));
        // Before a tenant is used up.
        let draft = self.save_kubeconfig.as_deref().map(output::draft_of).transpose()?;
        let claim = async || {
            let mut spares =
                target.cluster.list(&kind::TENANT_CLUSTER, Query::within(&target.namespace).labels(&offered)).await?;
            // Those who come at once then seldom want the same one.
            let luck = RandomState::new();
            spares.sort_by_key(|spare| luck.hash_one(name(spare)));
            for spare in spares.iter().filter(|spare| !is_terminating(spare)) {
                let until = Timestamp::from_second(Timestamp::now().checked_add(self.ttl)?.as_second() + 1)?;
                match target
                    .cluster
                    .patch(&target.key(kind::TENANT_CLUSTER, name(spare)), &plan::claim(spare, &self.pool, until))
                    .await
                {
                    Err(error) if error.is_overtaken() => {}
                    claimed => return Ok(Check::Done((claimed?, until))),
                }
            }
            let key = target.key(kind::TENANT_POOL, &self.pool);
            let pool: TenantPool = target.cluster.get_as(&key).await?.with_context(|| format!("there is no {key}"))?;
            let why = condition::find(pool.conditions(), READY).map(|ready| ready.message.clone());
            Ok(Check::NotYet(why.filter(|why| !why.is_empty()).unwrap_or("it has none to give".into())))
        };
        let (tenant, until) = target.wait_for(&format!("a tenant of {}", self.pool), claim).await?;
        output::print(name(&tenant))?;
        eprintln!("Tenant {} is yours until {until}.", name(&tenant));
        if let Some((mut draft, path)) = draft.zip(self.save_kubeconfig) {
            draft.write_all(
                access::of_admin(&target, &serde_json::from_value(tenant)?).await?.to_kubeconfig().as_bytes(),
            )?;
            draft.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}
