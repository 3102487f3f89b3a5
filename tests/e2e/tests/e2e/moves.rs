//! A live tenant's data goes from store to store.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use berth_api::data_store::Driver;
use berth_api::roles::port;
use berth_e2e::databases::{Database, PASSWORD_IN_URL};
use berth_e2e::{Contents, Run, Space, Tenant, Writer, eventually, refusal, step};
use berth_plan::objects::name;
use serde_json::{Value, json};

/// Stops the first process with the variable `$1`, once its TCP sockets match `$2`, and prints its id. A backup job is
/// too short-lived to be found through the API.
const STOP: &str = r#"until job=$(grep -ls "$1" /proc/[0-9]*/environ | cut -d/ -f3 | head -1) && [ "$job" ] &&
    grep -qs "$2" /proc/$job/net/tcp /proc/$job/net/tcp6; do sleep 0.02; done; kill -STOP $job; echo $job"#;

struct Journey<'a> {
    tenant: Tenant<'a>,
    writer: Writer,
    contents: Contents,
}

fn contents(tenant: &Tenant) -> Result<Contents> {
    // The writer checks its own.
    Ok(Contents::of(&tenant.kubectl)?.only(|key| !key.starts_with("ConfigMap/default/w")))
}

impl<'a> Journey<'a> {
    fn start(space: &'a Space, spec: &Value, workers: u32) -> Result<Self> {
        let tenant = space.create(space.name(), spec, workers)?;
        tenant.kubectl.furnish(120)?;
        if workers > 0 {
            tenant.serve_web("web", 1)?;
        }
        Ok(Self { contents: contents(&tenant)?, writer: Writer::start(&tenant.kubectl)?, tenant })
    }

    /// Starts a server, and returns it with the `storage` that leads there.
    fn store(&self, driver: Driver) -> Result<(Database<'a>, Value)> {
        let (space, database) = (self.tenant.space, Database::start(self.tenant.space, driver)?);
        if driver == Driver::Etcd {
            database.enable_access_control()?;
        }
        let name = format!("{}-{}", space.name(), database.name);
        space.kubectl.within("berth-system").put_secret(&name, &database.admin_files())?;
        space.apply(
            "DataStore",
            &name,
            &json!({ "driver": driver, "connectionSecret": name, "namespaceSelector": {} }),
        )?;
        space.kubectl.wait_until(&format!("datastore {name}"), &["Ready"])?;
        Ok((database, json!({ "storage": { "dataStore": name } })))
    }

    fn arrive(&self, place: &str, storage: &Value) -> Result<()> {
        step(place, || {
            let before = self.tenant.kubectl.revision()?;
            self.tenant.change(storage)?;
            assert!(self.tenant.kubectl.revision()? > before, "clients that watch would miss changes");
            self.is_whole(place)
        })
    }

    fn is_whole(&self, place: &str) -> Result<()> {
        self.writer.check(place)?;
        contents(&self.tenant)?.must_equal(&self.contents)
    }

    fn end(self, databases: &[&Database]) -> Result<()> {
        let space = self.tenant.space;
        for database in databases {
            assert!(!database.contents()?.contains("berth_"), "{} keeps data", database.name);
            let name = format!("{}-{}", space.name(), database.name);
            space.kubectl.run(&format!("delete datastore {name} --timeout=2m"))?;
            space.kubectl.within("berth-system").run(&format!("delete secret {name}"))?;
        }
        Ok(())
    }
}

/// Moves to an etcd of the tenant's own, while Berth has a wrong password for the old store.
fn leaves_nothing_behind(journey: &Journey, old: &Database) -> Result<()> {
    let (tenant, long_ago) = (&journey.tenant, "2020-01-01T00:00:00Z");
    let (space, mut wrong) = (tenant.space, old.admin_files());
    let set_secret =
        |files| space.kubectl.within("berth-system").put_secret(&format!("{}-{}", space.name(), old.name), &files);
    wrong.insert("url".into(), wrong["url"].replace(PASSWORD_IN_URL, "wrong"));
    set_secret(wrong)?;
    tenant.edit(&own_etcd())?;
    tenant.wait_for_status("/record/transfer/stage", "Clearing")?;
    tenant.wait_until(&["Ready"])?;
    space.kubectl.patch_status(&tenant.resource(), &json!({ "record": { "transfer": { "since": long_ago } } }))?;
    assert!(tenant.wait_for_fault("CleanedUp", "DataLeftBehind")?.contains("Access denied"));
    tenant.wait_until(&["UpToDate"])?;

    set_secret(old.admin_files())?;
    let mut leftovers = tenant.wait_until(&[])?["status"]["record"]["leftovers"].take();
    leftovers[0]["since"] = long_ago.into();
    space.kubectl.patch_status(&tenant.resource(), &json!({ "record": { "leftovers": leftovers } }))?;
    eventually(|| {
        let status = tenant.wait_until(&["Ready", "UpToDate"])?["status"].to_string();
        anyhow::ensure!(!status.contains("CleanedUp"), "{status}");
        Ok(())
    })?;
    journey.is_whole("its own etcd")
}

/// Replaces one ConfigMap by the next all through `work`, so that a move has deletions to follow.
fn while_deleting(tenant: &Tenant, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (kubectl, is_done) = (&tenant.kubectl, AtomicBool::new(false));
    let churn = || {
        for number in (0..1000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            // Both fail while the tenant pauses.
            let _ = kubectl.run(&format!("create configmap went-{} --request-timeout=5s", number + 1));
            let _ = kubectl.run(&format!("delete configmap went-{number} --wait=false --request-timeout=5s"));
            std::thread::sleep(Duration::from_millis(500));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(churn);
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        outcome
    })
}

/// Begins a move, and returns the id of its job's process, which is stopped and holds the move in `stage`.
fn hold_up(tenant: &Tenant, storage: &Value, stage: &str) -> Result<String> {
    let sockets = if stage == "Filling" { ".".into() } else { format!(":{:04X} ", port::HEALTH) };
    let variable = format!(r#""copy":.*{}-etcd"#, tenant.space.name());
    let mut stopper = tenant.space.lab.bare_berth("sandbox exec management -- timeout 5m sh -c");
    let stopper = stopper.args([STOP, "stop", &variable, &sockets]).start()?;
    tenant.edit(storage)?;
    let job = stopper.finish()?;
    tenant.wait_for_status("/record/transfer/stage", stage).map(|()| job)
}

fn own_etcd() -> Value {
    json!({ "storage": { "dataStore": null } })
}

#[test]
fn a_round_trip_through_postgresql_and_mariadb_loses_nothing() -> Result<()> {
    Space::test("moves", |space| {
        let journey = Journey::start(space, &json!({}), 0)?;
        let ((postgres, to_postgres), (mariadb, to_mariadb)) =
            (journey.store(Driver::PostgreSQL)?, journey.store(Driver::MySQL)?);

        while_deleting(&journey.tenant, || {
            journey.tenant.edit(&to_postgres)?;
            journey.tenant.wait_for_fault("UpToDate", "Moving")?;
            journey.arrive("PostgreSQL", &to_postgres)
        })?;
        space.kubectl.wait_until_gone("pvc,statefulsets")?;
        step("a name that MariaDB cannot hold", || {
            let name = "long".repeat(160);
            journey.tenant.kubectl.run(&format!("create role {name} --verb=get --resource=pods"))?;
            journey.tenant.edit(&to_mariadb)?;
            assert!(
                journey.tenant.wait_for_fault("UpToDate", "MoveFailed")?.contains("cannot write roles/default/long")
            );
            journey.tenant.kubectl.run(&format!("delete role {name}"))?;
            journey.tenant.change(&to_postgres).map(drop)
        })?;
        journey.arrive("MariaDB", &to_mariadb)?;
        step("old data that cannot be erased yet", || leaves_nothing_behind(&journey, &mariadb))?;
        journey.end(&[&postgres, &mariadb])
    })
}

#[test]
fn soak_a_move_that_fails_or_is_killed_leaves_the_tenant_on_its_store() -> Result<()> {
    Space::test("broken-moves", |space| {
        let journey = Journey::start(space, &json!({}), 1)?;
        let (tenant, (etcd, to_etcd), (postgres, to_postgres)) =
            (&journey.tenant, journey.store(Driver::Etcd)?, journey.store(Driver::PostgreSQL)?);

        for stage in ["Filling", "Sealing"] {
            step(&format!("the backup job dies while {stage}"), || {
                let job = hold_up(tenant, &to_etcd, stage)?;
                space.lab.shell("management", &format!("kill -KILL {job}"))?;
                tenant.wait_for_fault("UpToDate", "MoveFailed")?;
                assert_eq!(tenant.wait_until(&["Ready"])?["status"]["record"]["storage"]["backend"], "Claim");
                journey.is_whole(stage)?;
                tenant.change(&own_etcd()).map(drop)
            })?;
        }
        let job = hold_up(tenant, &to_etcd, "Sealing")?;
        space.lab.kill(space.name(), name(&tenant.pods("etcd")?[0]), "etcd")?;
        space.lab.shell("management", &format!("kill -CONT {job}"))?;
        journey.arrive("a shared etcd, with the source restarted before the last changes were read", &to_etcd)?;
        journey.arrive("its own etcd", &own_etcd())?;
        tenant.edit(&to_etcd)?;
        tenant.wait_for_status("/record/transfer/stage", "Pausing")?;
        space.lab.kill_operator()?;
        journey.arrive("a shared etcd, with the operator killed in the pause", &to_etcd)?;
        journey.arrive("PostgreSQL", &to_postgres)?;
        journey.arrive("the shared etcd", &to_etcd)?;
        journey.arrive("its own etcd", &own_etcd())?;
        tenant.serve_web("next", 1)?;
        journey.end(&[&etcd, &postgres])
    })
}

/// Like a KMS, aesgcm signs each value together with its whole key.
#[test]
fn soak_values_that_are_bound_to_their_keys_are_never_left_unreadable() -> Result<()> {
    Space::test("bound", |space| {
        let provider = json!({ "aesgcm": { "keys": [{ "name": "own", "secret": "MDEyMzQ1Njc4OWFiY2RlZg==" }] } });
        let resources = json!([{ "resources": ["secrets"], "providers": [provider] }]);
        let config = json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources });
        space.kubectl.put_secret("own", &[("config".into(), config.to_string())].into())?;
        let control_plane = json!({
            "apiServer": { "extraArgs": ["--encryption-provider-config=/etc/own/config"] },
            "pod": { "secretMounts": [{ "secret": "own", "mountPath": "/etc/own" }] },
        });
        let journey = Journey::start(space, &json!({ "controlPlane": control_plane }), 0)?;
        let (tenant, (etcd, to_etcd), (postgres, to_postgres)) =
            (&journey.tenant, journey.store(Driver::Etcd)?, journey.store(Driver::PostgreSQL)?);
        tenant.edit(&to_etcd)?;
        assert!(tenant.wait_for_fault("UpToDate", "MoveFailed")?.contains("only under the prefix that it has"));
        journey.arrive("PostgreSQL", &to_postgres)?;

        let restore = || space.berth("restore bound --yes --from").arg(space.path("backup")).run();
        space.berth("backup bound --no-encrypt --to").arg(space.path("backup")).run()?;
        refusal(restore(), "restore it anew");
        space.berth("delete bound").run()?;
        restore()?;
        contents(tenant)?.must_equal(&journey.contents)?;

        // Its revision has leapt, and an etcd of its own must begin above that.
        let seen = tenant.kubectl.revision()?;
        tenant.change(&own_etcd())?;
        assert!(tenant.kubectl.revision()? > seen);
        contents(tenant)?.must_equal(&journey.contents)?;
        journey.end(&[&etcd, &postgres])
    })
}
