//! A cluster that is like OpenShift in what has stopped Berth there: pods' ids, and the port of its resolvers.

use anyhow::{Result, ensure};
use berth_api::data_store::Driver;
use berth_e2e::databases::Database;
use berth_e2e::{BUSYBOX, Kubectl, Run, Space, eventually, refusal, step};
use serde_json::json;

use super::in_a_realistic_cluster;

const POLICY: &str = "ids-of-the-namespace";

/// A pod may also name no id, which OpenShift would then fill in.
fn demand_ids(space: &Space) -> Result<()> {
    let namespaces = [space.name(), "berth-system"];
    space.kubectl.run(&format!(
        "annotate --overwrite namespace {} openshift.io/sa.scc.uid-range=1000620000/10000",
        namespaces.join(" ")
    ))?;
    let expression = "object.spec.?securityContext.?runAsUser.orValue(1000620000) / 10000 == 100062 \
        && object.spec.?securityContext.?fsGroup.orValue(1000620000) == 1000620000 \
        && object.spec.containers.all(c, !c.?securityContext.?runAsUser.hasValue())";
    let pods = json!({ "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"] });
    let within = json!({ "matchExpressions": [{ "key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces }] });
    let policy = json!({
        "matchConstraints": { "resourceRules": [pods], "namespaceSelector": within },
        "validations": [{ "expression": expression, "message": "its ids are not the namespace's" }],
    });
    let binding = json!({ "policyName": POLICY, "validationActions": ["Deny"] });
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)] {
        space.kubectl.apply(&json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": { "name": POLICY }, "spec": spec }))?;
    }
    let other_ids = json!({ "spec": { "securityContext": { "runAsUser": 65532 } } });
    let trial = || space.kubectl.run(&format!("run trial --dry-run=server --image={BUSYBOX} --overrides={other_ids}"));
    eventually(|| trial().err().ok_or_else(|| anyhow::anyhow!("the policy is not in force yet")))?;
    refusal(trial(), "its ids are not the namespace's");
    Ok(())
}

fn move_dns(system: &Kubectl, from: u16, to: u16) -> Result<()> {
    let corefile = system.run("get configmap coredns --output=jsonpath={.data.Corefile}")?;
    system.patch(
        "configmap coredns",
        &json!({ "data": { "Corefile": corefile.replace(&format!(".:{from} "), &format!(".:{to} ")) } }),
    )?;
    let ports = [("dns", "UDP"), ("dns-tcp", "TCP")]
        .map(|(name, protocol)| json!({ "name": name, "protocol": protocol, "port": 53, "targetPort": to }));
    system.patch("service kube-dns", &json!({ "spec": { "ports": ports } }))?;
    system.run("rollout restart deploy/coredns")?;
    system.run("rollout status deploy/coredns --timeout=3m").map(drop)
}

#[test]
fn soak_tenants_work_with_the_namespaces_ids_and_resolvers_on_another_port() -> Result<()> {
    in_a_realistic_cluster("openshift", |space| {
        let (database, system) = (Database::start(space, Driver::PostgreSQL)?, space.kubectl.within("kube-system"));
        move_dns(&system, 53, 5353)?;
        let outcome = demand_ids(space).and_then(|()| live_a_life(space, &database));
        space.kubectl.run(&format!("delete validatingadmissionpolicies,validatingadmissionpolicybindings {POLICY}"))?;
        outcome.and(move_dns(&system, 5353, 53))
    })
}

/// Each step takes other pods and other connections.
fn live_a_life(space: &Space, database: &Database) -> Result<()> {
    let own = space.kubectl.within("berth-system");
    own.run("rollout restart deploy/berth-operator deploy/berth-gateway")?;
    own.run("rollout status deploy/berth-operator deploy/berth-gateway --timeout=3m")?;
    let tenant = space.create("demo", &json!({}), 0)?;
    tenant.kubectl.run("create configmap heirloom")?;
    let has_heirloom = |name| space.tenant(name)?.kubectl.get("configmap heirloom").map(drop);
    step("a backup and a restore", || {
        space.berth("backup demo --no-encrypt --to").arg(space.path("backup")).run()?;
        tenant.kubectl.run("delete configmap heirloom")?;
        space.berth("restore demo --yes --from").arg(space.path("backup")).run()?;
        has_heirloom("demo")
    })?;
    step("a fork", || space.berth("fork demo copy").run().and_then(|_| has_heirloom("copy")))?;
    space.berth("delete copy").run()?;
    step("a wake", || {
        // Under `connect`, whose connections only the gateway could wake it for.
        let script = r#""$0" --sandbox --namespace openshift sleep demo; kubectl get configmap heirloom"#;
        space.berth("connect demo -- sh -ec").arg(script).arg(berth_e2e::berth_executable()?).run().map(drop)
    })?;
    step("a move to a DataStore", || {
        own.put_secret(space.name(), &database.admin_files())?;
        let store = json!({ "driver": Driver::PostgreSQL, "connectionSecret": space.name(), "namespaceSelector": {} });
        space.apply("DataStore", space.name(), &store)?;
        let status = tenant.change(&json!({ "storage": { "dataStore": space.name() } }))?["status"].take();
        ensure!(status["record"]["storage"]["backend"] == "DataStore", "{status}");
        has_heirloom("demo")?;
        space.berth("delete demo").run()?;
        space.kubectl.run(&format!("delete datastore {} --timeout=2m", space.name())).map(drop)
    })
}
