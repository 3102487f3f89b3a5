//! What users do, and the check that it has all come about.

use anyhow::{Context, Result};
use berth_api::tenant::SLEEP_ANNOTATION;
use berth_e2e::{Space, Tenant, Writer};
use serde_json::json;

use super::faults::{CRAMPED, small_volume};

const VERSIONS: [&str; 2] = ["v1.33.4", "v1.34.3"];

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Create,
    Edit,
    Sleep,
    Upgrade,
    Delete,
}

impl Change {
    pub const ALL: [Self; 5] = [Self::Create, Self::Edit, Self::Sleep, Self::Upgrade, Self::Delete];
}

struct Member<'a> {
    tenant: Tenant<'a>,
    version: &'static str,
    /// The value of its last request to sleep.
    slept: Option<String>,
    writer: Writer,
}

/// The first member has the small volume, and is never deleted.
pub struct Fleet<'a> {
    space: &'a Space,
    members: Vec<Member<'a>>,
    coming: Vec<String>,
    going: Vec<String>,
}

impl<'a> Fleet<'a> {
    pub fn found(space: &'a Space) -> Result<Self> {
        let storage = json!({ "etcd": { "volume": { "claim": small_volume(space)? } } });
        space.apply("TenantCluster", CRAMPED, &json!({ "version": VERSIONS[0], "storage": storage }))?;
        let mut fleet = Self { space, members: Vec::new(), coming: vec![CRAMPED.into()], going: Vec::new() };
        fleet.create("first")?;
        fleet.converge().map(|()| fleet)
    }

    fn create(&mut self, name: &str) -> Result<String> {
        self.space.apply("TenantCluster", name, &json!({ "version": VERSIONS[0] }))?;
        self.coming.push(name.to_owned());
        Ok(name.to_owned())
    }

    pub fn add(&mut self, count: u64) -> Result<()> {
        (0..count).try_for_each(|number| self.create(&format!("crowd{number}")).map(drop))?;
        self.converge()
    }

    /// Does not wait. Returns a tenant that has pods, for the fault to strike.
    pub fn begin(&mut self, change: Change, number: usize) -> Result<String> {
        let (fresh, count) = (format!("t{number}"), self.members.len());
        let old = self.members.iter().rposition(|member| member.version == VERSIONS[0]);
        let index = old.filter(|_| matches!(change, Change::Upgrade)).unwrap_or(number % count);
        let member = self.members.get_mut(index).context("there is no tenant")?;
        match change {
            Change::Edit => {
                let flag = format!("--event-ttl={}m", 60 + number);
                member.tenant.edit(&json!({ "controlPlane": { "apiServer": { "extraArgs": [flag] } } }))?;
            }
            // Its writer wakes it again.
            Change::Sleep => {
                let request =
                    json!({ "metadata": { "annotations": { SLEEP_ANNOTATION: member.slept.insert(fresh) } } });
                self.space.kubectl.patch(&member.tenant.resource(), &request)?;
            }
            Change::Upgrade if old.is_some() => {
                member.version = VERSIONS[1];
                member.tenant.edit(&json!({ "version": member.version }))?;
            }
            Change::Delete | Change::Create if count > if matches!(change, Change::Delete) { 1 } else { 2 } => {
                let Member { tenant, writer, .. } = self.members.remove(1);
                writer.finish(&tenant.name)?;
                self.space.kubectl.run(&format!("delete {} --wait=false", tenant.resource()))?;
                self.going.push(tenant.name);
                return Ok(CRAMPED.into());
            }
            Change::Create | Change::Upgrade | Change::Delete => return self.create(&fresh),
        }
        Ok(member.tenant.name.clone())
    }

    pub fn converge(&mut self) -> Result<()> {
        for name in self.coming.drain(..) {
            let tenant = self.space.tenant(&name)?;
            self.members.push(Member {
                writer: Writer::start(&tenant.kubectl)?,
                tenant,
                version: VERSIONS[0],
                slept: None,
            });
        }
        for name in self.going.drain(..) {
            self.space.kubectl.wait_until_gone(&format!("tc {name}"))?;
        }
        for Member { tenant, version, slept, writer } in &self.members {
            slept.iter().try_for_each(|request| tenant.wait_for_status("/sleep/heardSleep", request))?;
            tenant.wait_for_status("/version", version)?;
            tenant.wait_until(&["Ready", "UpToDate"])?;
            writer.check(&tenant.name)?;
        }
        Ok(())
    }

    pub fn dissolve(self) -> Result<()> {
        self.members.into_iter().try_for_each(|member| member.writer.finish(&member.tenant.name).map(drop))?;
        self.space.kubectl.run("delete tc --all --timeout=5m")?;
        self.space.kubectl.run(&format!("delete pv {CRAMPED} --timeout=5m")).map(drop)
    }
}
