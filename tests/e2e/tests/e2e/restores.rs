//! A restore harms neither the live store nor retained data, and takes no client back in time.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_api::backup_job::Summary;
use berth_api::roles::port;
use berth_backup::keys::Keys;
use berth_backup::{file_stream, source};
use berth_e2e::databases::{NEW_ETCD, push_etcd};
use berth_e2e::{Contents, Run, Space, Tenant, eventually, refusal, step};
use berth_plan::objects::{is_ready, name};
use serde_json::json;

fn back_up(space: &Space, file: &str) -> Result<()> {
    space.berth("backup demo --no-encrypt --to").arg(space.path(file)).run().map(drop)
}

/// Returns what the command says.
fn restore(space: &Space, words: &str, file: &str) -> Result<String> {
    space.berth(&format!("restore {words} --from")).arg(space.path(file)).start()?.finish_for_messages()
}

#[test]
fn a_restore_loses_nothing_that_was_there() -> Result<()> {
    Space::test("restores", |space| {
        let etcd = json!({ "extraArgs": ["--quota-backend-bytes=67108864"] });
        let tenant = space.create("demo", &json!({ "version": "v1.33.4", "storage": { "etcd": etcd } }), 0)?;
        let kubectl = &tenant.kubectl;
        step("removing the version upgrades nothing", || {
            assert_eq!(tenant.change(&json!({ "version": null }))?["status"]["version"], "v1.33.4");
            Ok(())
        })?;
        kubectl.run("create configmap heirloom")?;
        back_up(space, "small")?;
        step("a target that cannot work", || bad_targets_are_reported(&tenant))?;
        step("a store that is over half full", || a_copy_never_fills_the_store(&tenant))?;

        kubectl.run("delete configmap heirloom")?;
        step("over retained data", || {
            tenant.edit(&json!({ "deletion": { "data": "Retain" } }))?;
            space.berth("delete demo").run()?;
            refusal(restore(space, "demo", "small"), "this replaces all retained data of tenant demo");
            restore(space, "demo --yes", "small")?;
            eventually(|| kubectl.get("configmap heirloom")).map(drop)
        })?;
        step("onto a new etcd", || {
            // As if the tenant had been very busy since its backup.
            let seen = kubectl.revision()? + 1_000_000_000;
            tenant.edit(&json!({ "deletion": { "data": "Delete" } }))?;
            space.berth("delete demo").run()?;
            restore(space, "demo", "small")?;
            assert!(kubectl.revision()? > seen, "clients that watch would miss changes");
            kubectl.get("configmap heirloom").map(drop)
        })
    })
}

fn bad_targets_are_reported(tenant: &Tenant) -> Result<()> {
    let (space, target) = (tenant.space, json!({ "url": "s3://backups", "secret": "s3" }));
    tenant.edit(
        &json!({ "backup": { "schedule": "0 3 * * *", "target": target, "encryption": { "disabled": true } } }),
    )?;
    assert!(tenant.wait_for_fault("BackedUp", "TargetUnfit")?.ends_with("its Secret s3 does not exist"));

    space.kubectl.run("create secret generic s3 --from-literal=AWS_ACCESS_KEY=a --from-literal=AWS_SECRET_KEY=b")?;
    refusal(space.berth("backup demo").run(), "must have AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    tenant.edit(&json!({ "backup": null }))
}

fn a_copy_never_fills_the_store(tenant: &Tenant) -> Result<()> {
    let space = tenant.space;
    tenant.kubectl.add_ballast(72)?;
    back_up(space, "large")?;
    refusal(restore(space, "demo --yes", "large"), "changed nothing: etcd has no room for the copy");
    tenant.wait_until(&["Ready", "UpToDate"])?;

    // An upload that does not say how large it is.
    space.kubectl.run("annotate tc demo --overwrite berth.dev/restore=unsized")?;
    upload(tenant, &space.path("large"))?;
    tenant.wait_for_status("/record/lastRestore/id", "unsized")?;
    tenant.wait_for_status("/record/lastRestore/failure", "etcd has no room for the copy")?;
    tenant.kubectl.run("create configmap still-writable")?;
    tenant.wait_until(&["Ready", "UpToDate"])?;
    tenant.kubectl.drop_ballast()
}

fn upload(tenant: &Tenant, file: &Path) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (_forward, mut stream) = eventually(|| {
        let pod = tenant.pods("courier")?.into_iter().find(is_ready).context("no backup job runs")?;
        let (forward, address) = tenant.space.kubectl.forward(name(&pod), port::BACKUP_JOB)?;
        let mut stream = runtime.block_on(tokio::net::TcpStream::connect(address))?;
        ensure!(runtime.block_on(file_stream::is_answered(&mut stream)), "the backup job is starting");
        Ok((forward, stream))
    })?;
    let (summary, file) = (serde_json::to_vec(&Summary::default())?, std::fs::File::open(file)?);
    // The backup job may hang up before the end.
    let _ = runtime.block_on(async {
        file_stream::send(&mut stream, source::upload(summary.into(), || Ok(file), Keys::default())).await
    });
    Ok(())
}

#[test]
fn soak_a_copy_beside_its_original_has_an_identity_of_its_own() -> Result<()> {
    Space::test("twins", |space| {
        push_etcd(space.lab)?;
        let original = space.create("demo", &json!({ "storage": { "etcd": { "version": NEW_ETCD } } }), 0)?;
        original.kubectl.furnish(3)?;
        let contents = |it: &Tenant| {
            anyhow::Ok(
                Contents::of(&it.kubectl)?.only(|key| key.contains("/default/") && !key.ends_with("root-ca.crt")),
            )
        };
        let (before, authority) = (contents(&original)?, |name| {
            anyhow::Ok(space.kubectl.get(&format!("secret {name}-ca"))?["data"]["tls.crt"].take())
        });
        back_up(space, "backup")?;
        assert!(restore(space, "copy", "backup")?.contains("is a fork of twins/demo"));
        let copy = space.tenant("copy")?;
        assert_ne!(authority("copy")?, authority("demo")?);

        step("another tenant's backup, on request", || {
            copy.kubectl.run("delete secret hidden")?;
            refusal(restore(space, "copy --yes", "backup"), "the backup is of another tenant, twins/demo");
            restore(space, "copy --yes --replace-with-another-tenant", "backup")?;
            contents(&copy)?.must_equal(&before)
        })?;
        step("under another name, once the original is gone", || {
            let old = authority("demo")?;
            ["delete demo", "delete copy"].iter().try_for_each(|words| space.berth(words).run().map(drop))?;
            restore(space, "heir", "backup")?;
            assert_eq!(authority("heir")?, old);
            Ok(())
        })?;
        step("members that join begin at the same revision", || {
            let heir = space.tenant("heir")?;
            let seen = heir.kubectl.revision()?;
            heir.change(&json!({ "storage": { "etcd": { "members": 3 } } }))?;
            // Each compares its data with the others' when it starts.
            heir.change(&json!({ "storage": { "etcd": { "env": [{ "name": "ROUND", "value": "2" }] } } }))?;
            for pod in heir.pods("etcd")? {
                let page = space
                    .lab
                    .fetch(&format!("http://{}:2381/metrics", berth_plan::objects::text(&pod["status"]["podIP"])))?;
                let revision = page.lines().find_map(|line| line.strip_prefix("etcd_debugging_mvcc_current_revision "));
                assert!(
                    revision.context("no revision")?.parse::<f64>()? >= seen.to_string().parse()?,
                    "{}",
                    name(&pod)
                );
            }
            contents(&heir)?.must_equal(&before)
        })
    })
}
