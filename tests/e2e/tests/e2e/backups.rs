//! Backups to files and to S3, restores in place and elsewhere, and forks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use berth_backup::archive::Reader;
use berth_backup::keys::Keys;
use berth_e2e::{BUSYBOX, Contents, Kubectl, Lab, Run, Space, Tenant, eventually, refusal, step};
use berth_sandbox::Version;
use serde_json::json;

use crate::admission::{admit_all, refusing_all};

fn restore(space: &Space, name: &str, file: &Path, key: Option<&Path>) -> Result<String> {
    let mut command = space.berth(&format!("restore {name} --yes --from"));
    command.arg(file).args(key.into_iter().flat_map(|key| [Path::new("--key"), key])).run()
}

/// Runs `command` on a terminal, and types a line there. The result has both stdout and stderr.
fn answering(command: &Command, answer: &str) -> Result<String> {
    let words = [command.get_program()].into_iter().chain(command.get_args()).filter_map(std::ffi::OsStr::to_str);
    let mut script = Command::new("script");
    script.arg("-qec").arg(shlex::try_join(words)?).arg("/dev/null").env("SHELL", "/bin/sh");
    script.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))).run_with(&format!("{answer}\n"))
}

#[test]
fn a_tenant_is_restored_in_place_and_forked() -> Result<()> {
    Space::test("backups", |space| {
        let spec = json!({ "controlPlane": { "apiServer": { "extraArgs": ["--event-ttl=1m"] } } });
        let (tenant, key, file) = (space.create("demo", &spec, 1)?, space.path("key"), space.path("demo.age"));
        let kubectl = &tenant.kubectl;
        kubectl.furnish(120)?;
        tenant.serve_web("web", 1)?;
        let (before, workers) = (Contents::of(kubectl)?, tenant.pods("worker")?);
        refusal(space.berth("backup demo").run(), "--no-encrypt");
        let event = json!({ "apiVersion": "v1", "kind": "Event", "metadata": { "name": "fleeting" } });
        kubectl.apply(&event)?;

        // The restore brings these rules back.
        refusing_all(&tenant, || space.berth("backup demo --to").arg(&file).arg("--key").arg(&key).run().map(drop))?;
        space.kubectl.wait_until_gone("backups")?;
        kubectl.run("delete boat/dinghy secret/hidden configmap/small-7")?;
        kubectl.run("label configmap small-8 changed=yes")?;
        tenant.serve_web("late", 1)?;

        step("bad files are refused", || bad_files_are_refused(&tenant, &file, &key))?;
        step("a restore in place", || {
            let mut asking = space.berth("restore demo --from");
            refusal(asking.arg(&file).arg("--key").arg(&key).run(), "add --yes");
            let (foreign, its_key) = (fixture("format-1.berth.age"), fixture("format-1.key"));
            refusal(restore(space, "demo", &foreign, Some(&its_key)), "with --replace-with-another-tenant");
            refusal(answering(&asking, "n"), "nothing was changed");
            assert!(space.kubectl.get("tc demo")?["metadata"]["annotations"]["berth.dev/restore"].is_null());
            kubectl.get("deployment late")?;
            let said = answering(&asking, "y")?;
            assert!(said.contains("Replace all data of tenant demo"), "{said}");
            Contents::of(kubectl)?.only(|key| !key.ends_with("/refuse-all")).must_equal(&before)
        })?;
        step("the worker follows, though the tenant refuses every write", || {
            let heartbeat = || kubectl.within("kube-node-lease").run("get leases --output=jsonpath={..renewTime}");
            let first = heartbeat()?;
            eventually(|| {
                let running = kubectl.run(&format!("get --raw /api/v1/nodes/{}/proxy/pods", nodes(kubectl)?))?;
                ensure!(running.contains("\"web-") && !running.contains("\"late-"), "{running:.300}");
                ensure!(heartbeat()? != first, "the kubelet does not renew its lease");
                Ok(())
            })?;
            admit_all(&tenant)?;
            tenant.serve_web("next", 1)?;
            eventually(|| kubectl.shell("deploy/web", "wget -qO- -T5 http://next.default.svc.cluster.local"))?;
            let containers =
                |pods: &[serde_json::Value]| pods[0]["status"]["containerStatuses"][0]["containerID"].clone();
            assert_eq!(containers(&tenant.pods("worker")?), containers(&workers));
            Ok(())
        })?;
        step("a fork", || fork(&tenant))?;
        // It was in the file, as `bad_files_are_refused` has seen.
        kubectl.wait_until_gone("event fleeting")
    })
}

fn nodes(kubectl: &Kubectl) -> Result<String> {
    kubectl.run("get nodes --output=jsonpath={.items[*].metadata.name}")
}

fn bad_files_are_refused(tenant: &Tenant, file: &Path, key: &Path) -> Result<()> {
    let (space, sealed, mut plain) = (tenant.space, fs::read(file)?, Vec::new());
    Keys::parse(&fs::read_to_string(key)?)?.open(&sealed[..])?.read_to_end(&mut plain)?;
    let (mut reader, _) = Reader::open(&plain[..], |_| Ok(()))?;
    let entries = std::iter::from_fn(|| reader.next_entry().transpose()).collect::<Result<Vec<_>>>()?;
    assert!(entries.iter().any(|it| it.key == b"events/default/fleeting" && it.ttl > 0));

    let changed = |bytes: &[u8], place: usize, to: u8| [&bytes[..place], &[to], &bytes[place + 1..]].concat();
    let (wrong, middle) = (space.file("wrong", &Keys::generate().to_file())?, sealed.len() / 2);
    let resource = space.kubectl.get(&tenant.resource())?;
    for (bytes, key, cause) in [
        (sealed[..sealed.len() - 1].to_vec(), Some(key), "cut short"),
        (changed(&sealed, middle, !sealed[middle]), Some(key), "damaged"),
        (sealed.clone(), Some(&wrong), "the wrong key"),
        (sealed.clone(), None, "is encrypted"),
        (plain[..plain.len() - 1].to_vec(), None, "cut short"),
        (changed(&plain, plain.len() - 5, !plain[plain.len() - 5]), None, "damaged"),
        (changed(&plain, 16, 3), None, "has format 3"),
        (Vec::new(), None, "cut short"),
    ] {
        fs::write(space.path("bad"), bytes)?;
        for name in ["demo", "new"] {
            refusal(restore(space, name, &space.path("bad"), key), cause);
        }
    }
    assert_eq!(
        space.kubectl.list("tc")?.iter().map(|it| &it["metadata"]["annotations"]).collect::<Vec<_>>(),
        [&resource["metadata"]["annotations"]]
    );
    Ok(())
}

fn fork(original: &Tenant) -> Result<()> {
    let (space, kubectl) = (original.space, &original.kubectl);
    kubectl.run(&format!("run lone --image={BUSYBOX} -- sleep 1d"))?;
    kubectl.run(&format!("run once --image={BUSYBOX} --restart=Never -- true"))?;
    kubectl.run(&format!("create cronjob yearly --image={BUSYBOX} --schedule=@yearly -- true"))?;
    kubectl.wait_until("pod lone", &["Ready"])?;
    kubectl.run("wait pod once --for=jsonpath={.status.phase}=Succeeded --timeout=5m")?;
    // Pods are made anew, and each tenant publishes its own CA and address.
    let is_shared = |key: &str| {
        !key.starts_with("Pod/")
            && !key.starts_with("CronJob/")
            && !key.ends_with("/kube-root-ca.crt")
            && (key.contains("/default/") || key.contains("Role/"))
    };
    let before = Contents::of(kubectl)?.only(is_shared);
    let said = space.berth("fork demo copy").start()?.finish_for_messages()?;
    assert!(said.contains("CronJobs are suspended"), "{said}");
    refusal(space.berth("fork demo copy").run(), "tenant copy exists");
    let copy = space.tenant("copy")?;
    Contents::of(&copy.kubectl)?.only(is_shared).must_equal(&before)?;
    assert!(nodes(&copy.kubectl)?.split(' ').all(|node| node.starts_with("copy-")));
    copy.kubectl.wait_until("pod lone", &["Ready"])?;
    assert_eq!(copy.kubectl.get("pod once")?["status"], kubectl.get("pod once")?["status"]);
    assert_eq!(
        [copy.kubectl.get("cronjob yearly")?, kubectl.get("cronjob yearly")?].map(|it| it["spec"]["suspend"].clone()),
        [true, false]
    );
    eventually(|| copy.kubectl.shell("deploy/web", "wget -qO- -T5 http://next.default.svc.cluster.local"))?;

    for (from, to) in [(original, &copy), (&copy, original)] {
        let read = |it: &Tenant| it.kubectl.run("config view --raw --output=json");
        let (own, mut crossed): (serde_json::Value, serde_json::Value) =
            (serde_json::from_str(&read(from)?)?, serde_json::from_str(&read(to)?)?);
        let token = json!({ "token": from.kubectl.run("create token default")? });
        for user in [&own["users"][0]["user"], &token] {
            crossed["users"][0]["user"] = user.clone();
            let stranger = to.kubectl.with_kubeconfig(space.file("crossed", &crossed.to_string())?);
            refusal(stranger.run("get --raw /api"), "must be logged in");
        }
    }
    Ok(())
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// Of a tenant that was furnished, and of a format that every release must open. Never make these files anew.
pub fn restore_fixture(space: &Space) -> Result<Tenant<'_>> {
    restore(space, "demo", &fixture("format-1.berth.age"), Some(&fixture("format-1.key")))?;
    let (tenant, expected) = (space.tenant("demo")?, fs::read(fixture("format-1.json"))?);
    let expected: Contents = serde_json::from_slice(&expected)?;
    Contents::of(&tenant.kubectl)?.only(|key| expected.0.contains_key(key)).must_equal(&expected).map(|()| tenant)
}

#[test]
fn a_backup_of_the_first_format_restores() -> Result<()> {
    Space::test("first-format", |space| restore_fixture(space).map(drop))
}

#[test]
fn soak_a_tenant_outlives_its_management_cluster() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (file, key) = (directory.path().join("demo.age"), directory.path().join("key"));
    let (mut before, mut user) = (None, serde_json::Value::Null);
    let view = |kubectl: &Kubectl| {
        anyhow::Ok(serde_json::from_str::<serde_json::Value>(&kubectl.run("config view --raw -ojson")?)?)
    };
    // The workers are new, and so are the pods on them.
    let lasts =
        |key: &str| ["/default/", "Role/", "Definition/"].iter().any(|it| key.contains(it)) && !key.starts_with("Pod/");
    Lab::apart(Version::V1_34, |lab| {
        Space::test_in(lab, "team", |space| {
            let tenant = space.create("demo", &json!({}), 1)?;
            tenant.kubectl.furnish(120)?;
            tenant.serve_web("web", 1)?;
            (before, user) = (Some(Contents::of(&tenant.kubectl)?.only(lasts)), view(&tenant.kubectl)?);
            space.berth("backup demo --to").arg(&file).arg("--key").arg(&key).run().map(drop)
        })
    })?;
    Lab::apart(Version::V1_34, |lab| {
        Space::test_in(lab, "team", |space| {
            restore(space, "demo", &file, Some(&key))?;
            // Only the port on this computer is another.
            let tenant = space.tenant("demo")?;
            user["clusters"][0]["cluster"]["server"] =
                view(&tenant.kubectl)?["clusters"][0]["cluster"]["server"].take();
            let old = tenant.kubectl.with_kubeconfig(space.file("old", &user.to_string())?);
            Contents::of(&old)?.only(lasts).must_equal(&before.take().unwrap())?;
            eventually(|| old.shell("deploy/web", "wget -qO- -T5 http://web.default.svc.cluster.local"))?;
            assert_eq!(old.list("nodes")?.len(), 1);
            Ok(())
        })
    })
}
