//! Tenants whose workers and storage are in the management cluster that they leave.

use anyhow::{Result, ensure};
use berth_api::data_store::Driver;
use berth_e2e::databases::Database;
use berth_e2e::{BUSYBOX, Kubectl, Run, Space, Tenant, Writer, eventually, refusal, step};
use berth_plan::objects::text;
use serde_json::json;

use super::second_management_cluster;

/// It says a number only once that is on its volume, and goes on from the last.
const COUNT: &str =
    "n=$(tail -1 /data/numbers); while n=$((n + 1)); do echo $n >>/data/numbers; echo $n; sleep 0.05; done";

#[test]
fn soak_a_management_cluster_is_drained_with_volumes_a_database_and_a_sleeper() -> Result<()> {
    Space::test("drain", |space| {
        let second = second_management_cluster(space, "--privileged-workers=false")?;
        second.give_command(&second, space.name())?;
        let database = Database::start(space, Driver::PostgreSQL)?;
        space.kubectl.within("berth-system").put_secret("drain", &database.admin_files())?;
        space.apply(
            "DataStore",
            "drain",
            &json!({ "driver": "PostgreSQL", "connectionSecret": "drain", "namespaceSelector": {} }),
        )?;
        space.kubectl.put_secret("mounted", &[("file".into(), "text".into())].into())?;
        let mounts = json!({ "pod": { "secretMounts": [{ "secret": "mounted", "mountPath": "/etc/mounted" }] } });
        space
            .create("sleeper", &json!({ "storage": { "dataStore": "drain" }, "controlPlane": mounts }), 0)?
            .kubectl
            .furnish(10)?;
        space.berth("sleep sleeper").run()?;

        let tenant = space.create("demo", &json!({}), 1)?;
        let sum = start_counting(&tenant)?;
        let (writer, there) = (Writer::start(&tenant.kubectl)?, second.kubectl.within(space.name()));

        step("grants are missing", || {
            refusal(second.berth("move sleeper --to-context second").run(), "has no DataStore drain");
            refusal(second.berth("move demo --to-context second").run(), "stays where it was");
            assert_eq!(there.list("tc,workerpools,secrets")?.len(), 0);
            let request = json!({ "id": "own", "stage": "Copying", "receiver": "any", "gateway": "10.96.0.1:443" });
            let annotations = json!({ "berth.dev/departure": request.to_string() });
            space.kubectl.patch("tc demo", &json!({ "metadata": { "annotations": annotations } }))?;
            tenant.wait_for_status("/record/departure/failure", "does not list 10.96.0.1:443")?;
            assert!(writer.check("refused")?.failures.is_empty());
            there.run(&format!("label namespace {} berth.dev/privileged-workers=true", space.name())).map(drop)
        })?;
        step("all move", || {
            second.berth("move --all --to-context second --own-etcd -n").arg(space.name()).run().map(drop)
        })?;
        writer.finish("moved")?;
        counts_on(&tenant, &sum, (&space.kubectl, "volumes-demo-worker-0"))?;
        there.wait_for_fault("tc sleeper", "Ready", "Asleep")?;
        assert_eq!(there.run("get secret mounted --output=jsonpath={.data.file}")?, "dGV4dA==");

        step("what was left is deleted, and the moved tenant is not touched", || {
            space.berth("backup demo --without-volumes --no-encrypt --to").arg(space.path("left")).run()?;
            space.kubectl.run("delete tc --all --timeout=3m")?;
            space.kubectl.run("delete datastore drain --timeout=1m")?;
            space.kubectl.within("berth-system").run("delete secret drain")?;
            there.wait_until("workerpool demo", &["Ready"]).map(drop)
        })
    })
}

#[test]
fn soak_shared_workers_are_moved_and_a_lost_tenant_is_taken_over() -> Result<()> {
    Space::test("leave", |space| {
        let second = second_management_cluster(space, "--gateway-domain=second.invalid")?;
        second.give_command(&second, space.name())?;
        let gateway = format!("--gateway {}:30443", second.control_plane.address()?);
        step("shared workers", || {
            space.berth("create demo --shared").run()?;
            let (tenant, pool) = (space.tenant("demo")?, space.kubectl.get("workerpool demo")?);
            let outside = space.kubectl.within(text(&pool["status"]["workloadNamespace"]));
            let (sum, writer) = (start_counting(&tenant)?, Writer::start(&tenant.kubectl)?);
            tenant.serve_web("web", 1)?;
            second.berth(&format!("move demo --to-context second {gateway}")).run()?;
            writer.finish("moved")?;
            assert_eq!(outside.run("get pods --selector=berth.dev/namespace --output=name")?, "");
            outside.wait_until_gone("pods")?;
            outside.wait_until_gone("secrets --selector=app.kubernetes.io/component=volume-server")?;
            let claim = outside.run("get pvc --output=jsonpath={.items[0].metadata.name}")?;
            counts_on(&tenant, &sum, (&outside, &claim))?;
            eventually(|| tenant.kubectl.shell("counter", "wget -q -T 3 -O - web"))?;
            space.berth("delete demo").run()?;
            second.berth("--context second delete demo").run().map(drop)
        })?;
        step("a lost cluster", || super::lost::a_lost_tenant_is_taken_over(space, &second, &gateway))?;
        step("a cluster that is lost in a move", || super::lost::a_whole_copy_needs_no_backup(space, &second, &gateway))
    })
}

/// Returns the checksum of a large file on the counter's volume.
fn start_counting(tenant: &Tenant) -> Result<String> {
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "100Mi" } } });
    let container = json!({ "name": "c", "image": BUSYBOX, "command": ["sh", "-c", COUNT], "volumeMounts": [{ "name": "data", "mountPath": "/data" }] });
    let pod = json!({ "containers": [container], "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": "counter" } }] });
    for (kind, spec) in [("PersistentVolumeClaim", claim), ("Pod", pod)] {
        tenant
            .kubectl
            .apply(&json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": "counter" }, "spec": spec }))?;
    }
    tenant.kubectl.wait_until("pod counter", &["Ready"])?;
    tenant.kubectl.shell("counter", "head -c 20000000 /dev/urandom >/data/large; md5sum /data/large")
}

/// `claim` is the one of the old cluster that had the volume.
fn counts_on(tenant: &Tenant, sum: &str, (outside, claim): (&Kubectl, &str)) -> Result<()> {
    assert_eq!(eventually(|| tenant.kubectl.shell("counter", "md5sum /data/large"))?, sum);
    let volume = outside.run(&format!("get pvc {claim} --output=jsonpath={{.spec.volumeName}}"))?;
    let left =
        outside.run(&format!("get pv {volume} --output=jsonpath={{.spec.local.path}}{{.spec.hostPath.path}}"))?;
    let last: u64 = tenant.space.lab.shell("management", &format!("tail -1 {left}/*/numbers"))?.parse()?;
    let first: u64 =
        eventually(|| Ok(tenant.kubectl.run("logs counter")?.lines().next().unwrap_or_default().parse()?))?;
    ensure!(first == last + 1, "it wrote {last} before the move, and went on from {first}");
    Ok(())
}
