//! `berth rotate`.

use anyhow::{Result, bail, ensure};
use berth_api::condition::{CREDENTIALS_CURRENT, Conditioned, READY, UP_TO_DATE};
use berth_api::tenant::Rotatable;
use berth_api::{Reason, TenantCluster};
use berth_client::wait::{Check, GOES_ON, first_unmet};
use berth_plan::objects::kind;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::target::Global;

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// What to replace
    #[arg(value_parser = PossibleValuesParser::new(Rotatable::ALL.map(Rotatable::name)).try_map(by_name))]
    what: Rotatable,
    /// Return once the rotation is asked for
    #[arg(long)]
    no_wait: bool,
}

fn by_name(name: String) -> Result<Rotatable, String> {
    Rotatable::ALL.into_iter().find(|it| it.name() == name).ok_or(name)
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (target, name, what) = (global.target().await?, &self.name, self.what);
        let tenant = target.awake_tenant(name).await?;
        let own = &tenant.spec.certificates;
        let brought = match what {
            Rotatable::Ca => own.ca.as_deref(),
            Rotatable::ServiceAccountKey => own.service_account_key.as_deref(),
            _ => None,
        };
        if let Some(secret) = brought {
            let advice = format!(
                "the {} of {name} is your own: put a new one in Secret {secret}, and Berth rotates to it",
                what.name()
            );
            ensure!(what == Rotatable::Ca && own.front_proxy_ca.is_none(), advice);
            eprintln!("note: only the front-proxy CA is rotated, since {advice}");
        }
        // A rotation that is under way is waited for, and not followed by another.
        let unfinished =
            tenant.annotations().get(&what.annotation()).filter(|asked| finished(&tenant, what) != Some(asked));
        let request = unfinished.cloned().unwrap_or_else(|| Timestamp::now().to_string());
        let asking = json!({ "metadata": { "annotations": { what.annotation(): request } } });
        target.cluster.patch(&target.key(kind::TENANT_CLUSTER, name), &asking).await?;
        if self.no_wait {
            return Ok(());
        }
        let check = async || {
            let tenant = target.tenant(name).await?;
            if finished(&tenant, what) == Some(&request) {
                return Ok(Check::Done(()));
            }
            if let Some(refusal) = tenant.current(CREDENTIALS_CURRENT).filter(|it| it.reason == Reason::KeyUnused)
                && refusal.message.ends_with(&what.annotation())
            {
                bail!("{}", refusal.message);
            }
            Ok(Check::NotYet(first_unmet(&tenant, &[READY, CREDENTIALS_CURRENT, UP_TO_DATE])))
        };
        target.wait_for(&format!("the rotation{GOES_ON}"), check).await?;
        eprintln!("Tenant {name} has its new {}.", what.name().replace('-', " "));
        if what == Rotatable::Ca && brought.is_none() {
            eprintln!(
                "Earlier kubeconfigs and join commands no longer work. Get a new kubeconfig with `{} kubeconfig {name}`.",
                global.invocation()
            );
        }
        Ok(())
    }
}

fn finished(tenant: &TenantCluster, what: Rotatable) -> Option<&String> {
    tenant.status.as_ref()?.credentials.as_ref()?.rotated.get(what.name())
}
