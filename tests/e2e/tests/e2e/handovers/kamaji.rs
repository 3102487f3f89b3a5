//! Control planes of Kamaji itself are imported.

use anyhow::{Result, ensure};
use berth_api::backup_job::OWN_PREFIX;
use berth_e2e::kamaji::Kamaji;
use berth_e2e::{Kubectl, Machine, Run, Space, eventually, refusal, step};
use serde_json::json;

use super::{Witness, give_hosts_line};

const POLICY: &str = r#"{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "None"}]}"#;

#[test]
fn soak_kamajis_control_planes_are_imported_from_etcd_and_from_kine() -> Result<()> {
    Space::test("kamaji", |space| {
        let kamaji = Kamaji::install(space)?;
        step("etcd, with a worker", || from_etcd(space, &kamaji))?;
        step("kine, with a file and Konnectivity", || from_kine(space, &kamaji))
    })
}

fn from_etcd(space: &Space, kamaji: &Kamaji) -> Result<()> {
    let kubectl = kamaji.create("old", 31443, json!({ "dataStore": "etcd" }))?;
    let workers = [join(space, &kubectl, &kamaji.kubeconfig("old")?)?];
    give_hosts_line(space, &workers)?;
    kubectl.run("create secret generic plain --from-literal=word=swordfish")?;
    let (witness, of_demo) = (Witness::start(&kubectl, &workers)?, super::page::command("--from-kamaji", &[])?);
    let import = &format!("{of_demo} --control-plane old");
    refusal(space.berth(&of_demo).arg("--check").run(), "there is no TenantControlPlane demo");
    refusal(space.berth("import old --from-kamaji --check").run(), "have the names that the tenant needs");
    space.berth(import).arg("--check").run()?;

    step("a try is killed while the API is stopped, and turned back", || {
        let command = space.berth(import).start()?;
        space.kubectl.run("wait deployment/old --for=jsonpath={.spec.replicas}=0 --timeout=4m")?;
        drop(command);
        space.berth(import).arg("--cancel").run()?;
        assert_eq!(space.kubectl.run("get tc,deployments --output=name")?, "deployment.apps/old");
        witness.writer.check("turned back").map(drop)
    })?;
    eprintln!("{}", space.berth(import).start()?.finish_for_messages()?);
    witness.check("imported", &workers)?;
    let stored = space.kubectl.run(&format!(
        "exec demo-etcd-0 -- etcdctl --cacert=/etc/berth/etcd-ca.crt --cert=/etc/berth/member.crt \
         --key=/etc/berth/member.key get {OWN_PREFIX}/secrets/default/plain --print-value-only"
    ))?;
    assert!(stored.starts_with("k8s:enc:secretbox:") && !stored.contains("swordfish"));
    refusal(space.berth(import).arg("--cancel").run(), "handed over already");
    space.berth(import).run()?;

    step("a second copy does not start", || {
        space.kubectl.patch(
            "tenantcontrolplane old",
            &json!({ "spec": { "controlPlane": { "deployment": { "replicas": 1 } } } }),
        )?;
        eventually(|| {
            let conditions = space.kubectl.get("deployment old")?["status"]["conditions"].to_string();
            ensure!(conditions.contains("a second copy must not run"), "{conditions}");
            Ok(())
        })?;
        witness.check("scaled up again", &workers)?;
        space.kubectl.wait_until("tc demo", &["Ready", "UpToDate"]).map(drop)
    })?;
    forget(space, "old", "demo")
}

fn from_kine(space: &Space, kamaji: &Kamaji) -> Result<()> {
    space.lab.push_konnectivity()?;
    space.kubectl.command("create configmap audit").arg(format!("--from-literal=policy={POLICY}")).run()?;
    let deployment = json!({
        "podAdditionalMetadata": { "labels": { "app.kubernetes.io/component": "own" } },
        "extraArgs": { "apiServer": ["--audit-policy-file=/audit/policy", "--audit-log-path=/tmp/audit"] },
        "additionalVolumes": [{ "name": "audit", "configMap": { "name": "audit" } }],
        "additionalVolumeMounts": { "apiServer": [{ "name": "audit", "mountPath": "/audit" }] },
    });
    let image = format!("{}/kas-network-proxy/proxy-server", space.lab.access.registry);
    let server = json!({ "port": 31446, "image": image, "version": berth_plan::render::images::KONNECTIVITY_VERSION });
    let addons = json!({ "konnectivity": { "server": server } });
    let own = json!({ "dataStore": "postgres", "controlPlane": { "deployment": deployment }, "addons": addons });
    let kubectl = kamaji.create("sql", 31445, own)?;
    let witness = Witness::start(&kubectl, &[])?;
    space.berth("import other --from-kamaji --control-plane kamaji/sql").run()?;
    witness.check("imported", &[])?;
    let carried = space.kubectl.get("secret other-imported")?;
    assert_eq!(berth_plan::render::secret::read(&carried, "audit-policy-file-1").as_deref(), Some(POLICY));

    step("the tenant outlasts its TenantControlPlane", || {
        space.kubectl.run("delete tenantcontrolplane sql --timeout=2m")?;
        space.kubectl.wait_until_gone("deployment sql-berth-forwarder")?;
        super::contents(&space.tenant("other")?.kubectl)?.must_equal(&witness.contents)
    })?;
    forget(space, "sql", "other")
}

fn join(space: &Space, kubectl: &Kubectl, admin: &str) -> Result<Machine> {
    let machine = Machine::add(space.lab, "kamaji-1", "")?;
    machine.write("/root/admin", admin)?;
    machine.shell("$(kubeadm --kubeconfig /root/admin token create --print-join-command)")?;
    // Kamaji's kube-proxy sets a sysctl that the sandbox forbids, and Kamaji deletes another of that name.
    let (access, version) = (&space.lab.access, "kubeadm.k8s.io/v1beta4");
    let endpoint = format!("{}:31443", access.gateway_for_machines.ip());
    let documents = [
        json!({
            "apiVersion": version, "kind": "ClusterConfiguration", "controlPlaneEndpoint": endpoint, "certificatesDir": "/root/none",
            "kubernetesVersion": access.default_version, "imageRepository": access.registry,
        }),
        json!({ "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "conntrack": { "maxPerCore": 0 } }),
    ];
    machine.write("/root/proxy", &documents.map(|it| format!("---\n{it}\n")).concat())?;
    machine.shell(
        "kubeadm init phase addon kube-proxy --config /root/proxy --kubeconfig /root/admin --print-manifest |
         sed 's/ame: kube-proxy$/ame: own-proxy/; s/kubeadm:node-proxier/own-proxy/' | kubectl --kubeconfig /root/admin apply -f -",
    )?;
    machine.give_pod_network(kubectl, "10.246.1.0/24").map(|()| machine)
}

fn forget(space: &Space, control_plane: &str, tenant: &str) -> Result<()> {
    space
        .kubectl
        .run(&format!("delete tenantcontrolplane/{control_plane} tc/{tenant} --ignore-not-found --timeout=3m"))?;
    let all = space.kubectl.run("get validatingadmissionpolicies,validatingadmissionpolicybindings --output=name")?;
    space.kubectl.command("delete").args(all.lines().filter(|it| it.contains("/berth-imported-"))).run().map(drop)
}
