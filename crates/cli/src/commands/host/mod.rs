//! `berth host`.

mod enrol;

use anyhow::{Result, bail};
use berth_api::Host;
use berth_api::condition::{self, Conditioned, READY};
use berth_api::host::BindingState;
use berth_client::host::{approve, find};
use berth_client::wait::{Check, REQUESTED};
use berth_kube::Query;
use berth_plan::host as plan;
use berth_plan::objects::kind;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::output::{self, Listing, age, row};
use crate::target::{Global, Target};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the line that enrols a machine
    #[command(name = "enroll-command")]
    Enrol(enrol::Options),
    /// List the inventory
    List {
        /// List only the hosts with these labels
        #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
        selector: String,
        /// Print data, or more columns
        #[arg(short, long)]
        output: Option<Listing>,
    },
    /// Let pools take these hosts, even a pool in another namespace than the one that last used them
    Approve {
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Drain and clean a host, and wait until it is back in the inventory. Its pool then takes a host again
    Release {
        name: String,
        /// Also take back its approval, so that no pool takes it until it is approved again
        #[arg(long)]
        withdraw: bool,
        /// Return once the release has begun
        #[arg(long)]
        no_wait: bool,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        target.require_berth().await?;
        match self {
            Self::Enrol(options) => options.run(&target).await,
            Self::List { selector, output } => list(&target, &selector, output).await,
            Self::Approve { names } => {
                for name in names {
                    approve(&target, &name).await?;
                }
                Ok(())
            }
            Self::Release { name, withdraw, no_wait } => release(&target, &name, withdraw, no_wait).await,
        }
    }
}

async fn release(target: &Target, name: &str, withdraw: bool, no_wait: bool) -> Result<()> {
    let Some(binding) = find(target, name).await?.spec.binding else { bail!("Host {name} is in no pool") };
    if withdraw {
        target.cluster.patch(&plan::key(name), &json!({ "spec": { "approved": false } })).await?;
    }
    let check = async || {
        let host = find(target, name).await?;
        let Some(state) = host.spec.binding.as_ref().filter(|it| it.id == binding.id).map(|it| it.state) else {
            return Ok(Check::Done(()));
        };
        if state == BindingState::Bound {
            match target
                .cluster
                .patch(&plan::key(name), &plan::advance(&host, BindingState::Draining, Timestamp::now()))
                .await
            {
                Err(error) if !error.has_code(409) => return Err(error.into()),
                _ => return Ok(Check::NotYet(REQUESTED.into())),
            }
        }
        let why = condition::find(host.conditions(), READY).map(|it| it.message.clone()).unwrap_or_default();
        Ok(if no_wait { Check::Done(()) } else { Check::NotYet(why) })
    };
    target.wait_for(&format!("the release of {name}"), check).await
}

async fn list(target: &Target, selector: &str, format: Option<Listing>) -> Result<()> {
    let query = Query::default().labels(selector);
    if let Some(data) = format.and_then(Listing::data) {
        return data.print_list(target.cluster.list(&kind::HOST, query).await?);
    }
    let hosts: Vec<Host> = target.cluster.list_as(&kind::HOST, query).await?;
    if hosts.is_empty() {
        eprintln!("No hosts. Enrol one with `{} host enroll-command`.", output::program_name());
        return Ok(());
    }
    let header = row(&["NAME", "PHASE", "STATUS", "POOL", "CPUS", "MEMORY", "AGE", "GRANTED TO", "USED BY", "MESSAGE"]);
    let shown = if format == Some(Listing::Wide) { 10 } else { 7 };
    output::print(&output::table([header].into_iter().chain(hosts.iter().map(cells)).map(|row| row[..shown].to_vec())))
}

fn cells(host: &Host) -> Vec<String> {
    let (status, ready) = (host.status.clone().unwrap_or_default(), condition::find(host.conditions(), READY));
    let inventory = status.inventory.unwrap_or_default();
    vec![
        host.name_any(),
        status.phase.map_or("-".into(), |phase| format!("{phase:?}")),
        ready.map_or("New", |it| &it.reason).to_owned(),
        host.spec.binding.as_ref().map_or("-".into(), |it| format!("{}/{}", it.namespace, it.pool)),
        inventory.cpus.to_string(),
        format!("{}Gi", inventory.memory.div_ceil(1024)),
        age(host.creation_timestamp().map(|time| time.0)),
        host.spec.granted_to.iter().map(|it| &**it).collect::<Vec<_>>().join(","),
        host.spec.used_by.as_deref().unwrap_or("-").to_owned(),
        ready.map(|it| it.message.clone()).unwrap_or_default(),
    ]
}
