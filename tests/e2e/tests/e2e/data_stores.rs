//! Tenants that share an etcd, a PostgreSQL or a MariaDB, and one with a database of its own.

use anyhow::{Context, Result, ensure};
use berth_api::connection::Connection;
use berth_api::data_store::Driver;
use berth_e2e::databases::{Database, ETCD_QUOTA, PASSWORD, PASSWORD_IN_URL};
use berth_e2e::{Contents, Run, Space, Tenant, Writer, eventually, refusal, step};
use berth_plan::objects::{name, text};
use berth_plan::render::secret::{self, Files};
use serde_json::{Value, json};

/// Holds up the first insert of one object, after PostgreSQL has given it a revision, and counts the tries.
const STALL_ONE_INSERT: &str = "
CREATE SEQUENCE tries;
CREATE FUNCTION stall() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS $$
  BEGIN IF nextval('tries') = 1 THEN PERFORM pg_sleep(5); END IF; RETURN NEW; END $$;
CREATE TRIGGER stall BEFORE INSERT ON kine FOR EACH ROW WHEN (NEW.name LIKE '%/default/overtaken') EXECUTE FUNCTION stall()";

/// A DataStore named after its test, which alone may use it.
struct Store<'a> {
    space: &'a Space,
    database: Database<'a>,
    resource: String,
}

impl<'a> Store<'a> {
    fn start(space: &'a Space, driver: Driver) -> Result<Self> {
        let store =
            Self { space, database: Database::start(space, driver)?, resource: format!("datastore {}", space.name()) };
        space.kubectl.run(&format!("delete {} --ignore-not-found", store.resource))?;
        store.set_secret(&store.database.admin_files())?;
        space
            .apply("DataStore", space.name(), &json!({ "driver": driver, "connectionSecret": space.name() }))
            .map(|()| store)
    }

    fn select(&self, selector: &Value) -> Result<()> {
        self.space.kubectl.patch(&self.resource, &json!({ "spec": { "namespaceSelector": selector } }))
    }

    fn set_secret(&self, files: &Files) -> Result<()> {
        self.space.kubectl.within("berth-system").put_secret(self.space.name(), files)
    }

    /// The account's name, and its credentials.
    fn account(&self, tenant: &Tenant) -> Result<(String, Connection)> {
        let link = self.space.kubectl.get(&format!("secret {}-dblink", tenant.name))?;
        let account = text(&tenant.wait_until(&[])?["status"]["storage"]["account"]).to_owned();
        Ok((account, Connection::parse(|key| secret::read(&link, key))?))
    }

    /// Runs two tenants, deletes one, and returns the other with its writer.
    fn keeps_two_tenants_apart(&self, denial: &str) -> Result<(Tenant<'a>, Writer)> {
        let (space, kubectl) = (self.space, &self.space.kubectl);
        kubectl.wait_until(&self.resource, &["Ready"])?;
        let create = || space.berth("create a --datastore").arg(space.name()).run();
        refusal(create(), "is not set, so it takes no new tenant");
        self.select(&json!({ "matchLabels": { "store": space.name() } }))?;
        refusal(create(), "does not select this namespace");
        kubectl.run(&format!(
            "label namespace {0} store={0} pod-security.kubernetes.io/enforce=restricted",
            space.name()
        ))?;
        space.berth("create a-1 --no-wait --datastore").arg(space.name()).run()?;
        let (leaver, stayer) = (space.tenant("a")?, space.tenant("a-1")?);
        let writer = Writer::start(&stayer.kubectl)?;
        assert_eq!(kubectl.run("get statefulsets,pvc --output=name")?, "");
        assert_eq!(leaver.kubectl.run("get configmaps -l e2e.berth.dev/writer --output=name")?, "");
        self.wait_for_tenants(&["a", "a-1"])?;

        let accounts = [self.account(&leaver)?, self.account(&stayer)?];
        let visible = kubectl.run("get tc,datastores,pods,deployments,configmaps,events --output=json")?;
        for ((own, connection), (other, _)) in accounts.iter().zip(accounts.iter().rev()) {
            assert_eq!(self.database.read(connection, own)?, format!("/{own}/namespaces/default"));
            refusal(self.database.read(connection, other), denial);
            assert!(connection.password.is_empty() || !visible.contains(&connection.password));
        }

        space.berth("delete a").run()?;
        let contents = self.database.contents()?;
        assert!(!contents.contains(&accounts[0].0) && contents.contains(&accounts[1].0), "{contents}");
        writer.check("deleting a neighbour")?;
        self.wait_for_tenants(&["a-1"])?;
        // Those who are in it keep it.
        self.select(&Value::Null)?;
        Ok((stayer, writer))
    }

    /// When later writes overtake an insert, kine takes its revision for a gap and fills it. The tenant needs a writer.
    fn keeps_an_overtaken_write(&self, tenant: &Tenant) -> Result<()> {
        let account = self.account(tenant)?.0;
        self.database.psql(&account, STALL_ONE_INSERT)?;
        tenant.kubectl.run("create configmap overtaken")?;
        tenant.kubectl.get("configmap overtaken").context("an acknowledged write is lost")?;
        assert_ne!(self.database.psql(&account, "SELECT last_value FROM tries")?, "1", "no write overtook it");
        Ok(())
    }

    fn is_filled_by_a_tenant_but_not_by_a_copy(&self, tenant: &Tenant) -> Result<()> {
        tenant.kubectl.add_ballast(ETCD_QUOTA / 1_000_000)?;
        refusal(self.space.berth("fork demo copy").run(), "etcd has no room for the copy");
        self.space.berth("delete copy").run()?;
        tenant.kubectl.run("create configmap after")?;
        self.has_no_room_for_a_move(tenant)?;
        refusal(tenant.kubectl.add_ballast(ETCD_QUOTA / 500_000), "database space exceeded");
        assert!(tenant.wait_for_fault("Ready", "NoSpace")?.starts_with("DataStore"));
        Ok(())
    }

    /// `resident` takes half of it.
    fn has_no_room_for_a_move(&self, resident: &Tenant) -> Result<()> {
        let mover = self.space.create("mover", &json!({}), 0)?;
        mover.kubectl.add_ballast(ETCD_QUOTA / 1_000_000)?;
        mover.edit(&json!({ "storage": { "dataStore": self.space.name() } }))?;
        let message = mover.wait_for_fault("UpToDate", "MoveFailed")?;
        assert!(message.contains("etcd has no room for the copy"), "{message}");
        for tenant in [resident, &mover] {
            tenant.kubectl.run("create configmap still-writable")?;
        }
        mover.change(&json!({ "storage": { "dataStore": null } }))?;
        self.space.berth("delete mover").run().map(drop)
    }

    fn wait_for_tenants(&self, names: &[&str]) -> Result<()> {
        let expected: Vec<_> = names.iter().map(|name| format!("{}/{name}", self.space.name())).collect();
        eventually(|| {
            let status = self.space.kubectl.get(&self.resource)?["status"].take();
            ensure!(status["tenants"] == json!(expected), "{status}");
            Ok(())
        })
    }

    fn goes_only_after(&self, last: &Tenant) -> Result<()> {
        let kubectl = &self.space.kubectl;
        kubectl.run(&format!("delete {} --wait=false", self.resource))?;
        assert!(kubectl.wait_for_fault(&self.resource, "Removable", "InUse")?.ends_with(&last.name));
        self.space.berth("delete").arg(&last.name).run()?;
        kubectl.wait_until_gone(&self.resource)?;
        assert!(!self.database.contents()?.contains("berth"));
        kubectl.within("berth-system").run(&format!("delete secret {}", self.space.name())).map(drop)
    }
}

#[test]
fn soak_tenants_share_an_etcd() -> Result<()> {
    Space::test("shared-etcd", |space| {
        let store = Store::start(space, Driver::Etcd)?;
        assert!(
            space.kubectl.wait_for_fault(&store.resource, "Ready", "DataStoreUnfit")?.contains("access control is off")
        );
        store.database.enable_access_control()?;
        let (tenant, writer) = store.keeps_two_tenants_apart("permission denied")?;

        // Berth compacts up to its mark once that is old, and looks again when its Secret changes.
        store.database.as_root("put berth/compaction 0")?;
        space.kubectl.within("berth-system").run("annotate secret shared-etcd touched=yes")?;
        eventually(|| {
            ensure!(!store.database.as_root("get compact_rev_key")?.is_empty(), "nothing is compacted");
            Ok(())
        })?;
        refusal(store.database.as_root("get any --rev=2"), "has been compacted");
        writer.finish("compaction")?;
        store.goes_only_after(&tenant)
    })
}

#[test]
fn tenants_share_a_postgresql() -> Result<()> {
    Space::test("shared-postgresql", |space| {
        let store = Store::start(space, Driver::PostgreSQL)?;
        let (tenant, writer) = store.keeps_two_tenants_apart("permission denied for database")?;
        store.keeps_an_overtaken_write(&tenant)?;

        let mut files = store.database.admin_files();
        let mut wrong = files.clone();
        wrong.insert("url".into(), files["url"].replace(PASSWORD_IN_URL, "wrong"));
        store.set_secret(&wrong)?;
        assert!(tenant.wait_for_fault("UpToDate", "DataStoreNotReady")?.contains("password authentication failed"));
        tenant.wait_until(&["Ready"])?;

        let old_pod = name(&tenant.pods("control-plane")?[0]).to_owned();
        files.insert("ca.crt".into(), files["ca.crt"].repeat(2));
        store.set_secret(&files)?;
        space.kubectl.wait_until_gone(&format!("pod {old_pod}"))?;
        writer.finish("new credentials")?;

        tenant.kubectl.run("create configmap heirloom")?;
        tenant.edit(&json!({ "deletion": { "data": "Retain" } }))?;
        space.berth("delete a-1").run()?;
        space.create(
            "a-1",
            &json!({ "storage": { "dataStore": space.name() }, "deletion": { "data": "Delete" } }),
            0,
        )?;
        eventually(|| tenant.kubectl.get("configmap heirloom"))?;

        store.database.as_root(&format!("DROP DATABASE {} WITH (FORCE)", store.account(&tenant)?.0))?;
        tenant.wait_for_fault("Ready", "DataLost")?;
        store.goes_only_after(&tenant)
    })
}

#[test]
fn soak_tenants_share_a_mariadb_and_one_brings_its_own_database() -> Result<()> {
    Space::test("shared-mariadb", |space| {
        let store = Store::start(space, Driver::MySQL)?;
        let (tenant, writer) = store.keeps_two_tenants_apart("SELECT command denied")?;
        drop(writer);
        store.database.as_root(&format!("DROP DATABASE {}", store.account(&tenant)?.0))?;
        // A kine that starts would make it again if it could.
        space.kubectl.run("delete pods -l berth.dev/tenant=a-1 --grace-period=1")?;
        tenant.wait_for_fault("Ready", "DataLost")?;
        store.goes_only_after(&tenant)?;

        space.apply("TenantCluster", "own", &json!({ "storage": { "connectionSecret": "mine" } }))?;
        space.kubectl.wait_for_fault("tc own", "Ready", "SecretMissing")?;
        let grant = format!("CREATE DATABASE mine; GRANT ALL ON mine.* TO me@'%' IDENTIFIED BY '{PASSWORD}'");
        store.database.as_root(&grant)?;
        let mut files = store.database.admin_files();
        files.insert("url".into(), format!("mysql://me:{PASSWORD_IN_URL}@{}/mine", store.database.address));
        space.kubectl.put_secret("mine", &files)?;
        let own = space.tenant("own")?;
        own.kubectl.run("create configmap heirloom --from-literal=word=swordfish")?;
        own.kubectl.run("create secret generic hidden --from-literal=word=swordfish")?;
        refusal(space.berth("rotate own etcd-ca").run(), "the tenant has no etcd of its own");
        space.berth("backup own --no-encrypt --to").arg(space.path("backup")).run()?;
        let seen = own.kubectl.revision()?;
        space.berth("delete own").run()?;
        let plain = store.database.as_root("SELECT name FROM mine.kine WHERE value LIKE '%swordfish%'")?;
        assert!(plain.ends_with("/configmaps/default/heirloom") && plain.lines().count() == 1, "{plain}");

        // Its old keys are still there, as another tenant's could be, so the revision must not leap.
        let restore = |words| space.berth(&format!("restore own {words} --from")).arg(space.path("backup")).run();
        restore("--same-store")?;
        assert!((seen + 1..seen + 10_000).contains(&own.kubectl.revision()?));
        space.berth("delete own").run()?;
        store.database.as_root("DROP TABLE mine.kine")?;
        restore("")?;
        assert!(own.kubectl.revision()? > 1 << 40);
        own.kubectl.get("secret hidden")?;
        Ok(())
    })
}

#[test]
fn soak_a_tenant_is_backed_up_and_restored_in_each_kind_of_store() -> Result<()> {
    for (name, driver) in
        [("redo-postgresql", Driver::PostgreSQL), ("redo-mariadb", Driver::MySQL), ("redo-etcd", Driver::Etcd)]
    {
        Space::test(name, |space| {
            let (store, file) = (Store::start(space, driver)?, space.path("backup"));
            if driver == Driver::Etcd {
                store.database.enable_access_control()?;
            }
            store.select(&json!({}))?;
            let tenant = space.create("demo", &json!({ "storage": { "dataStore": name } }), 0)?;
            tenant.kubectl.furnish(120)?;
            let before = Contents::of(&tenant.kubectl)?;
            space.berth("backup demo --no-encrypt --to").arg(&file).run()?;
            tenant.kubectl.run("delete secret/hidden configmap/small-7")?;
            tenant.kubectl.run("create configmap late")?;
            space.berth("restore demo --yes --from").arg(&file).run()?;
            tenant.wait_until(&["Ready", "UpToDate"])?;
            Contents::of(&tenant.kubectl)?.must_equal(&before)?;

            let seen = tenant.kubectl.revision()?;
            space.berth("delete demo").run()?;
            space.berth("restore demo --same-store --from").arg(&file).run()?;
            assert!(tenant.kubectl.revision()? > seen, "clients that watch would miss changes");
            Contents::of(&tenant.kubectl)?.must_equal(&before)?;
            if driver == Driver::Etcd {
                store.is_filled_by_a_tenant_but_not_by_a_copy(&tenant)?;
            }
            store.goes_only_after(&tenant)
        })?;
    }
    Ok(())
}

#[test]
fn soak_a_tenant_with_a_database_of_its_own_is_backed_up_restored_and_moved() -> Result<()> {
    Space::test("own-database", |space| {
        let database = Database::start(space, Driver::PostgreSQL)?;
        let bring = |name: &str| {
            database.as_root(&format!("CREATE DATABASE {name} OWNER admin"))?;
            let mut files = database.admin_files();
            files.insert("url".into(), format!("{}/{name}", files["url"]));
            space.kubectl.put_secret(name, &files).map(|()| json!({ "storage": { "connectionSecret": name } }))
        };
        let tenant = space.create("demo", &bring("first")?, 0)?;
        tenant.kubectl.furnish(60)?;
        let (before, file) = (Contents::of(&tenant.kubectl)?, space.path("backup"));
        let is_whole = || {
            tenant.wait_until(&["Ready", "UpToDate"]).and_then(|_| Contents::of(&tenant.kubectl)?.must_equal(&before))
        };
        space.berth("backup demo --no-encrypt --to").arg(&file).run()?;
        tenant.kubectl.run("delete secret/hidden configmap/small-7")?;
        tenant.kubectl.run("create configmap late")?;
        space.berth("restore demo --yes --from").arg(&file).run()?;
        step("a restore in place", is_whole)?;

        let own_etcd = json!({ "storage": { "connectionSecret": null } });
        for (place, storage, backend) in [
            ("another database", bring("second")?, "ConnectionSecret"),
            ("its own etcd", own_etcd, "Claim"),
            ("a third database", bring("third")?, "ConnectionSecret"),
        ] {
            step(place, || {
                let seen = tenant.kubectl.revision()?;
                assert_eq!(tenant.change(&storage)?["status"]["record"]["storage"]["backend"], backend);
                assert!(tenant.kubectl.revision()? > seen, "clients that watch would miss changes");
                is_whole()
            })?;
        }
        Ok(())
    })
}
