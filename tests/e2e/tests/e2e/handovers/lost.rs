//! A tenant whose management cluster no longer answers is taken over from a backup, and that cluster then returns.

use anyhow::Result;
use berth_e2e::{Kubeadm, Run, Space, eventually, refusal};
use berth_plan::render::admission::enforced;
use serde_json::json;

use super::faults::without;
use super::page;

pub fn a_lost_tenant_is_taken_over(space: &Space, second: &Kubeadm, gateway: &str) -> Result<()> {
    let tenant = space.create("lost", &json!({}), 0)?;
    space.create("stranger", &json!({}), 0)?;
    tenant.kubectl.run("create configmap saved")?;
    for name in ["lost", "stranger"] {
        second.berth(&format!("backup {name} --to /root/{name} --key /root/key")).run()?;
    }
    tenant.kubectl.run("create configmap later")?;
    let force = |flags: &str| second.berth(&format!("move lost --to-context second --force {gateway} {flags}")).run();
    let with_backup = "--from /root/lost --key /root/key";
    refusal(force(with_backup), "is not lost");

    without(&second.control_plane, &space.lab.access.gateway_for_machines.ip().to_string(), || {
        refusal(second.berth("move lost --to-context second").run(), "cannot");
        refusal(force(""), "this needs a backup");
        refusal(force("--from /root/stranger --key /root/key"), "the backup is of another tenant");
        let of_bucket = [("s3://backups", "/root/lost"), ("--secret", ""), ("s3", ""), ("backup.key", "/root/key")];
        let words = page::command("--force", &[&[("demo", "lost"), ("other", "second")], &of_bucket[..]].concat())?;
        second.berth(&format!("{words} {gateway}")).run()?;
        second.berth("--context second connect lost -- kubectl create configmap newest").run()?;
        // Again, it must not go back to the backup.
        force(with_backup)
    })?;
    refusal(second.berth("move lost --to-context second").run(), "add --force to stop this copy");
    force("")?;
    tenant.wait_for_fault("Ready", "HandedOver")?;
    // Its first kubeconfig now leads to the new copy.
    let names = eventually(|| tenant.kubectl.run("get configmaps --output=jsonpath={.items[*].metadata.name}"))?;
    assert_eq!(names, "kube-root-ca.crt newest saved");
    space.berth("delete lost").run()?;
    second.berth("--context second delete lost").run().map(drop)
}

/// The old cluster is lost in the pause of a move, and its gateway cannot forward when it returns.
pub fn a_whole_copy_needs_no_backup(space: &Space, second: &Kubeadm, gateway: &str) -> Result<()> {
    let (tenant, there) = (space.tenant("stranger")?, second.kubectl.within(space.name()));
    tenant.kubectl.run("create configmap later")?;
    // The command then gets as far as the handover, and can neither go on nor turn back.
    let condition = "!object.metadata.?annotations[?'berth.dev/departure'].orValue('').contains('HandedOver')";
    let rule = json!({ "apiGroups": ["berth.dev"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["tenantclusters"] });
    let selector = json!({ "matchLabels": { "kubernetes.io/metadata.name": space.name() } });
    let constraints = json!({ "namespaceSelector": selector, "resourceRules": [rule] });
    let stuck = "has(object.metadata.annotations) && 'berth.dev/departure' in object.metadata.annotations";
    let validations = json!([{ "expression": condition }, { "expression": format!("({stuck}) || !has(oldObject.status.record.departure)") }]);
    for object in enforced("no-handover", &json!({ "matchConstraints": constraints, "validations": validations })) {
        space.kubectl.apply(&object.body)?;
    }
    let outcome = second.berth(&format!("move stranger --to-context second {gateway}")).run();
    space.kubectl.run("delete validatingadmissionpolicy,validatingadmissionpolicybinding no-handover")?;
    refusal(outcome, "Run the command again");
    assert_eq!(there.get("tc stranger")?["status"]["record"]["transfer"]["stage"], "Sealed");

    let force = |flags: &str| second.berth(&format!("move stranger --to-context second --force {flags}")).run();
    without(&second.control_plane, &space.lab.access.gateway_for_machines.ip().to_string(), || {
        refusal(force("--from /root/stranger --key /root/key"), "as it was at 20");
        force("")
    })?;
    second.berth("--context second connect stranger -- kubectl get configmap later").run()?;
    force(&format!("--gateway {}:1", second.control_plane.address()?))?;
    tenant.wait_for_fault("Ready", "HandedOver").map(drop)
}
