//! A tenant that stays through the whole drill, with its data in a DataStore, a virtual worker and a host.

use anyhow::{Result, ensure};
use berth_api::data_store::Driver;
use berth_e2e::databases::Database;
use berth_e2e::{Machine, Run, Space, Tenant, Writer, eventually};
use berth_plan::objects::{name, text};
use serde_json::json;

pub const HOST: &str = "drilled";
const NAME: &str = "resident";

pub struct Resident<'a> {
    tenant: Tenant<'a>,
    writer: Writer,
    database: Database<'a>,
    host: Machine,
}

impl<'a> Resident<'a> {
    pub fn found(space: &'a Space) -> Result<Self> {
        let (database, host) = (Database::start(space, Driver::PostgreSQL)?, Machine::add(space.lab, HOST, "")?);
        space.kubectl.within("berth-system").put_secret(NAME, &database.admin_files())?;
        space.apply(
            "DataStore",
            NAME,
            &json!({ "driver": Driver::PostgreSQL, "connectionSecret": NAME, "namespaceSelector": {} }),
        )?;
        host.shell(&space.berth("host enroll-command --approve").run()?)?;
        space.apply("WorkerPool", HOST, &json!({ "cluster": NAME, "hosts": {} }))?;
        let tenant = space.create(NAME, &json!({ "storage": { "dataStore": NAME } }), 1)?;
        space.kubectl.wait_until(&format!("workerpool {HOST}"), &["Ready"])?;
        tenant.serve_web("web", 2)?;
        Ok(Self { writer: Writer::start(&tenant.kubectl)?, tenant, database, host })
    }

    /// Exec takes the tunnel to each node, and the request takes DNS and the pod network between them.
    pub fn converge(&self) -> Result<()> {
        let Self { tenant, writer, .. } = self;
        writer.check(NAME)?;
        eventually(|| {
            let pods = tenant.kubectl.list("pods -l app=web")?;
            ensure!(
                pods.len() == 2 && pods[0]["spec"]["nodeName"] != pods[1]["spec"]["nodeName"],
                "its pods have moved"
            );
            for (pod, other) in pods.iter().zip(pods.iter().rev()) {
                let address = text(&other["status"]["podIP"]);
                tenant.kubectl.shell(
                    name(pod),
                    &format!("nslookup web.default.svc.cluster.local && wget -qO- -T 3 {address}:8080"),
                )?;
            }
            Ok(())
        })?;
        for pool in [NAME, HOST] {
            tenant.space.kubectl.wait_until(&format!("workerpool {pool}"), &["Ready"])?;
        }
        tenant.wait_until(&["Ready", "UpToDate"]).map(drop)
    }

    pub fn dissolve(self) -> Result<()> {
        let space = self.tenant.space;
        self.writer.finish(NAME)?;
        space.berth("delete").arg(NAME).run()?;
        space.kubectl.run(&format!("delete host/{HOST} datastore/{NAME} --timeout=5m"))?;
        ensure!(!self.database.contents()?.contains("berth"), "the DataStore keeps its data");
        ensure!(
            self.host.shell("find /etc/kubernetes /var/lib/kubelet -type f")?.is_empty(),
            "the host keeps its files"
        );
        space.kubectl.run("delete pods,services,secrets -l app=postgres").map(drop)
    }
}
