//! A backup holds what workloads keep in volumes, as of one moment, and a restore or a fork brings it back.

mod database;
mod moves;
mod quotas;
mod snapshots;

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, Run, Space, Tenant, eventually, refusal, step};
use berth_plan::objects::{name, text};
use serde_json::json;

use crate::backups::fixture;

const FURNISH: &str = r"cd /first; mkdir -m 2750 kept; chown 1001:2002 kept; cd kept
echo text >file; chown 7:8 file; chmod 4711 file; ln file hard; ln -s /etc/passwd soft; chown -h 9:9 soft
mkfifo pipe; mknod device c 1 3; echo end | dd of=sparse bs=1M seek=200 2>/dev/null; touch -d '2001-02-03 04:05:06' file .
echo warm >/cache/note";
const LOOK: &str =
    "cd /first/kept; stat -c '%N %A %u:%g %h %Y %t:%T' . *; stat -c '%s %b' sparse; cat file; tail -c4 sparse";
const CLAIM: &str = "/var/lib/berth/volumes";

fn back_up(space: &Space) -> Result<String> {
    let mut command = space.berth("backup demo --key");
    command.arg(space.path("key")).arg("--to").arg(space.path("backup")).start()?.finish_for_messages()
}

fn restore(space: &Space, flags: &str) -> Result<String> {
    let mut command = space.berth(&format!("restore demo --yes {flags} --key"));
    command.arg(space.path("key")).arg("--from").arg(space.path("backup")).start()?.finish_for_messages()
}

fn in_app(tenant: &Tenant, script: &str) -> Result<String> {
    eventually(|| tenant.kubectl.shell("app-0", script))
}

fn count(tenant: &Tenant) -> Result<u64> {
    Ok(in_app(tenant, "wc -l </second/count")?.parse()?)
}

/// Fails unless the pod has started on volumes of one moment, after its hook. Returns their count.
fn count_at_start(tenant: &Tenant) -> Result<u64> {
    let found = in_app(tenant, "cat /tmp/found")?;
    let [first, second, "/first/prepared"] = found.split(' ').collect::<Vec<_>>()[..] else { anyhow::bail!("{found}") };
    let (first, second): (u64, u64) = (first.parse()?, second.parse()?);
    ensure!(first == second || first == second + 1, "the volumes are of two moments: {found}");
    Ok(second)
}

/// On its first worker's claim.
fn directories(tenant: &Tenant) -> Result<usize> {
    let find = format!("exec {}-worker-0 -- find {CLAIM} -mindepth 1 -maxdepth 1", tenant.name);
    Ok(tenant.space.kubectl.run(&find)?.lines().count())
}

fn furnished(space: &Space, workers: u32) -> Result<Tenant<'_>> {
    furnish(space.create("demo", &json!({}), workers)?)
}

fn furnish(tenant: Tenant) -> Result<Tenant> {
    tenant.kubectl.apply_yaml(include_str!("app.yaml"))?;
    tenant.kubectl.run("rollout status statefulset/app --timeout=5m")?;
    tenant.kubectl.shell("app-0", FURNISH).map(|_| tenant)
}

#[test]
fn a_backup_holds_the_volumes_as_of_one_moment() -> Result<()> {
    Space::test("volume-backups", |space| {
        let tenant = furnished(space, 1)?;
        let (kept, before) = (in_app(&tenant, LOOK)?, count(&tenant)?);
        step("a backup", || {
            tenant.kubectl.shell("app-0", "touch /tmp/refuse /first/prepared")?;
            refusal(back_up(space), "the before-backup hook of pod default/app-0 failed: it ended with code 1");
            tenant.kubectl.shell("app-0", "rm /tmp/refuse; test ! -e /first/prepared")?;
            let said = back_up(space)?;
            assert!(said.contains("with 2 volumes") && said.contains("were frozen for"), "{said}");
            let shown = space.berth("backup verify --key").arg(space.path("key")).arg(space.path("backup")).run()?;
            for text in [said, shown] {
                names_what_is_left_out(&text);
            }
            tenant.kubectl.shell("app-0", "test ! -e /first/prepared").map(drop)
        })?;
        let after = count(&tenant)?;

        step("a restore in place", || {
            in_app(&tenant, "rm -r /first/kept; touch /first/later; echo hot >/cache/note")?;
            make_another_volume(&tenant)?;
            let said = restore(space, "")?;
            names_what_is_left_out(&said);
            assert!(said.contains("default/newer") && said.contains("its data is erased"), "{said}");
            assert!((before..=after).contains(&count_at_start(&tenant)?));
            assert_eq!(in_app(&tenant, LOOK)?, kept);
            assert_eq!(in_app(&tenant, "test ! -e /first/later; cat /cache/note")?, "hot");
            tenant.wait_until(&["Ready", "UpToDate"])?;
            assert_eq!(directories(&tenant)?, 3);
            Ok(())
        })?;
        step("a fork of a sleeper", || {
            let seen = count(&tenant)?;
            space.berth("sleep demo").run()?;
            let said = space.berth("fork demo copy").start()?.finish_for_messages()?;
            names_what_is_left_out(&said);
            let copy = space.tenant("copy")?;
            assert!(in_app(&copy, "cut -d' ' -f1 /tmp/found")?.parse::<u64>()? >= seen);
            assert_eq!((in_app(&copy, LOOK)?, in_app(&copy, "ls /cache")?), (kept.clone(), String::new()));
            assert_eq!(space.kubectl.get("tc demo")?["status"]["sleep"]["state"], "Asleep");
            space.kubectl.wait_until_gone("pod demo-worker-0")
        })
    })
}

/// The fixture is of a furnished tenant, and of a format that every release must open. Never make it anew.
#[test]
fn soak_a_backup_of_the_second_format_restores_with_its_volumes() -> Result<()> {
    Space::test("second-format", |space| {
        std::fs::copy(fixture("format-2.berth.age"), space.path("backup"))?;
        std::fs::copy(fixture("format-1.key"), space.path("key"))?;
        names_what_is_left_out(&restore(space, "")?);
        let tenant = space.tenant("demo")?;
        count_at_start(&tenant)?;
        assert_eq!(in_app(&tenant, LOOK)?, std::fs::read_to_string(fixture("format-2.txt"))?.trim_end());
        Ok(())
    })
}

fn names_what_is_left_out(said: &str) {
    let has = |volume: &str, why: &str| said.lines().any(|line| line.contains(volume) && line.contains(why));
    assert!(has("default/cache-app-0", "berth.dev/backup") && has("theirs", "disks.example.com"), "{said}");
}

fn make_another_volume(tenant: &Tenant) -> Result<()> {
    let spec = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } });
    let claim =
        json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "newer" }, "spec": spec });
    let mounts = json!([{ "name": "data", "mountPath": "/data" }]);
    let container =
        json!({ "name": "main", "image": BUSYBOX, "command": ["touch", "/data/file"], "volumeMounts": mounts });
    let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "newer" } }]);
    let spec = json!({ "containers": [container], "volumes": volumes, "restartPolicy": "Never" });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "newer" }, "spec": spec });
    [claim, pod].iter().try_for_each(|object| tenant.kubectl.apply(object))?;
    tenant.kubectl.run("wait pod/newer --for=jsonpath={.status.phase}=Succeeded --timeout=5m").map(drop)
}

#[test]
fn soak_volumes_are_restored_only_as_asked_and_onto_the_workers_that_exist() -> Result<()> {
    Space::test("volume-choices", |space| {
        let tenant = furnished(space, 1)?;
        let kept = in_app(&tenant, LOOK)?;
        back_up(space)?;
        step("onto another pool", || {
            let workers = json!({ "volumes": { "onRemoval": "Delete" } });
            space.kubectl.patch("workerpool demo", &json!({ "spec": { "virtual": workers } }))?;
            space.kubectl.run("delete workerpool demo --timeout=5m")?;
            refusal(
                restore(space, ""),
                "changed nothing: no worker has room for the 1 MiB of volumes that demo-worker-0 had",
            );
            space.apply("WorkerPool", "other", &json!({ "cluster": "demo" }))?;
            restore(space, "")?;
            count_at_start(&tenant)?;
            assert_eq!(in_app(&tenant, LOOK)?, kept);
            assert_eq!(text(&tenant.kubectl.get("pod app-0")?["spec"]["nodeName"]), "other-worker-0");
            Ok(())
        })?;
        step("only the objects", || {
            tenant.wait_until(&["Ready", "UpToDate"])?;
            in_app(&tenant, "touch /first/later")?;
            tenant.kubectl.run("create configmap later")?;
            let larger = json!({ "spec": { "resources": { "requests": { "storage": "3Gi" } } } });
            tenant.kubectl.patch("pvc first-app-0", &larger)?;
            tenant.kubectl.run("wait pvc/first-app-0 --for=jsonpath={.status.capacity.storage}=3Gi --timeout=5m")?;
            assert!(restore(space, "--objects-only")?.contains("not restored, as asked: default/first-app-0"));
            refusal(tenant.kubectl.get("configmap later"), "not found");
            let volume = tenant.kubectl.get("pvc first-app-0")?["spec"]["volumeName"].take();
            assert_eq!(tenant.kubectl.get(&format!("pv {}", text(&volume)))?["spec"]["capacity"]["storage"], "3Gi");
            in_app(&tenant, "ls /first/later").map(drop)
        })?;
        step("a backup without volumes", || {
            tenant.wait_until(&["Ready", "UpToDate"])?;
            let mut command = space.berth("backup demo --without-volumes --no-encrypt --to");
            let said = command.arg(space.path("objects")).start()?.finish_for_messages()?;
            assert!(said.contains("is backed up.") && said.contains("default/first-app-0"), "{said}");
            let shown = space.berth("backup verify").arg(space.path("objects")).run()?;
            ensure!(shown.contains("the backup was made without volumes"), "{shown}");
            Ok(())
        })?;
        step("a fork without volumes", || {
            space.berth("fork demo empty --without-volumes").run()?;
            assert_eq!(in_app(&space.tenant("empty")?, "ls /first")?, "count");
            space.berth("delete empty").run().map(drop)
        })?;
        step("a job that is killed while the pods are frozen", || {
            // Each pass has then to read all of it.
            in_app(&tenant, "dd if=/dev/zero of=/second/count.large bs=1M count=400 2>/dev/null")?;
            let _writer = tenant
                .kubectl
                .command("exec app-0 -- sh -c")
                .arg("while sleep 1; do touch /second/count.large; done")
                .start()?;
            let backup = space.berth("backup demo --no-encrypt --to").arg(space.path("killed")).start()?;
            let job = eventually(|| {
                tenant.pods("courier")?.into_iter().find(|it| it["status"]["phase"] == "Running").context("no job")
            })?;
            let id = text(&job["status"]["containerStatuses"][0]["containerID"]).trim_start_matches("containerd://");
            let kill = format!(
                "job=$(ctr -n k8s.io tasks list | awk '$1 == \"{id}\" {{ print $2 }}')
                timeout 240 sh -c 'until grep -qs \"^State:.T\" /proc/[0-9]*/status; do :; done'; kill -KILL $job"
            );
            space.lab.shell("management", &kill).with_context(|| format!("{} froze nothing", name(&job)))?;
            ensure!(backup.finish().is_err() && !space.path("killed").exists(), "a part was taken for a backup");
            let before = count(&tenant)?;
            eventually(|| (count(&tenant)? > before).then_some(()).context("the pod is still frozen"))?;
            in_app(&tenant, "test ! -e /first/prepared").map(drop)
        })
    })
}
