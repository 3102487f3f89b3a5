//! A tenant's objects over its life: settings, repair, rest, and deletion.

use anyhow::{Result, ensure};
use berth_e2e::{Run, Space, Tenant, eventually, refusal};
use berth_plan::objects::{items, name, text};
use serde_json::{Value, json};

const MADE: &str = "deployments,statefulsets,services,secrets,configmaps,pvc,networkpolicies -l berth.dev/tenant";

fn customised() -> Value {
    json!({
        "commonMetadata": { "labels": { "team": "blue" } },
        "deletion": { "protected": true, "data": "Retain" },
        "controlPlane": {
            "apiServer": {
                "extraArgs": ["--profiling-", "--token-auth-file=/etc/tokens/$(FILE)"],
                "env": [{ "name": "FILE", "value": "list.csv" }],
                "resources": { "requests": { "cpu": "0.05", "memory": "300Mi" } },
            },
            "pod": { "labels": { "tier": "gold" }, "secretMounts": [{ "secret": "tokens", "mountPath": "/etc/tokens" }] },
        },
    })
}

#[test]
fn a_tenant_is_customised_repaired_left_at_rest_and_retained() -> Result<()> {
    Space::test("lifecycle", |space| {
        // Dots, a leading digit and this length are each illegal in a Service's name.
        let name = format!("7.{}.example", "long-".repeat(20).trim_end_matches('-'));
        space.kubectl.run("label namespace lifecycle pod-security.kubernetes.io/enforce=restricted")?;
        space.kubectl.run("create secret generic tokens --from-literal=list.csv=sesame,ali,1")?;
        let tenant = space.create(&name, &customised(), 0)?;

        settings_took_effect(&tenant)?;
        edits_and_deletions_are_repaired(&tenant)?;
        rest_causes_no_writes(&tenant)?;
        rest_causes_no_polling(&tenant)?;
        too_much_to_read_is_refused(&tenant)?;
        a_lost_ca_is_reported_and_not_replaced(&tenant)?;

        tenant.kubectl.run("create configmap heirloom")?;
        refusal(space.kubectl.run(&format!("delete {}", tenant.resource())), "this tenant is protected");
        tenant.edit(&json!({ "deletion": { "protected": false } }))?;
        space.berth("delete").arg(&name).run()?;
        let kept: Vec<_> = space.kubectl.list(MADE)?.iter().map(|it| text(&it["kind"]).to_owned()).collect();
        assert_eq!(kept, [&["Secret"; 5][..], &["ConfigMap"; 2], &["PersistentVolumeClaim"]].concat());
        for other in [json!({ "network": { "domain": "other.local" } }), json!({ "storage": { "dataStore": "other" } })]
        {
            space.apply("TenantCluster", &name, &other)?;
            tenant.wait_for_fault("Ready", "DataMismatch")?;
            space.berth("delete").arg(&name).run()?;
        }

        data_without_a_record_is_kept(&tenant)?;

        space.create(&name, &json!({}), 0)?;
        // With the first tenant's kubeconfig.
        eventually(|| tenant.kubectl.get("configmap heirloom"))?;
        space.berth("delete").arg(&name).run()?;
        assert_eq!(space.kubectl.list(MADE)?.len(), kept.len(), "adopted data is erased only on request");
        space.apply(
            "TenantCluster",
            &name,
            &json!({ "deletion": { "data": "Delete" }, "sleep": { "asleep": true } }),
        )?;
        tenant.wait_for_fault("Ready", "Asleep")?;
        space.berth("delete").arg(&name).run()?;
        assert_eq!(space.kubectl.list(MADE)?, [Value::Null; 0]);
        Ok(())
    })
}

fn data_without_a_record_is_kept(tenant: &Tenant) -> Result<()> {
    let (space, record) = (tenant.space, format!("configmap {}-record", tenant.name));
    let mut saved = space.kubectl.get(&record)?;
    space.kubectl.run(&format!("delete {record}"))?;
    let before = space.kubectl.list(MADE)?;
    refusal(space.berth("create").arg(&tenant.name).run(), "-record is gone");
    tenant.edit(&json!({ "deletion": { "data": "Delete" } }))?;
    let said = space.berth("delete").arg(&tenant.name).start()?.finish_for_messages()?;
    assert!(said.contains("are kept") && said.contains("PersistentVolumeClaim lifecycle/data-"), "{said}");
    assert_eq!(space.kubectl.list(MADE)?, before);

    saved["metadata"]["resourceVersion"].take();
    space.kubectl.command("create --filename=-").run_with(&saved.to_string()).map(drop)
}

fn settings_took_effect(tenant: &Tenant) -> Result<()> {
    let mut config: Value = serde_json::from_str(&tenant.kubectl.run("config view --raw -o json")?)?;
    config["users"][0]["user"] = json!({ "token": "sesame" });
    let as_ali = tenant.kubectl.with_kubeconfig(tenant.space.file("ali", &config.to_string())?);
    assert_eq!(as_ali.run("auth whoami --output=jsonpath={.status.userInfo.username}")?, "ali");
    // Served only because Berth's --profiling=false was removed.
    tenant.kubectl.run("get --raw /debug/pprof/")?;

    let pod = &tenant.pods("control-plane")?[0];
    assert_eq!(
        (&pod["metadata"]["labels"]["tier"], &pod["metadata"]["labels"]["team"]),
        (&json!("gold"), &json!("blue"))
    );
    assert_eq!(pod["spec"]["containers"][1]["resources"]["requests"]["cpu"], "50m");
    for object in tenant.space.kubectl.list(MADE)? {
        assert_eq!(object["metadata"]["labels"]["team"], "blue", "{}", name(&object));
        assert!(!object["spec"]["selector"].to_string().contains("blue"));
    }
    Ok(())
}

fn edits_and_deletions_are_repaired(tenant: &Tenant) -> Result<()> {
    let (outside, inside) = (&tenant.space.kubectl, tenant.kubectl.within("kube-system"));
    let deployment = format!("deployment/{}", name(&outside.list("deployments")?[0]));
    let state = || -> Result<_> {
        let names = outside.run(&format!("get {MADE} --output=name"))?;
        let data = inside.get("configmap coredns")?["data"].take();
        Ok((names, outside.get(&deployment)?["spec"].take(), data, inside.get("daemonset kube-proxy")?["spec"].take()))
    };
    let before = state()?;
    inside.patch("configmap coredns", &json!({ "data": { "Corefile": "broken", "extra": "x" } }))?;
    inside.run("delete daemonset kube-proxy --wait=false")?;
    outside.patch(&deployment, &json!({ "spec": { "revisionHistoryLimit": 9, "minReadySeconds": 500 } }))?;
    outside.run(&format!("label {deployment} berth.dev/set-"))?;
    outside.run(&format!("delete secret {}-kubeconfig --wait=false", tenant.name))?;
    outside.run(&format!("delete configmap {}-record --wait=false", tenant.name))?;
    // Last, because the tenant cannot be reached until it is back.
    outside.run(&format!("delete service {} --wait=false", name(&outside.list("services")?[0])))?;
    eventually(|| {
        ensure!(state()? == before, "{:#?} is not {before:#?}", state()?);
        Ok(())
    })?;
    tenant.wait_until(&["Ready", "UpToDate"]).map(drop)
}

/// Asks for reconciles, through an annotation that is not Berth's, and counts what the tenant's API server is sent.
fn rest_causes_no_writes(tenant: &Tenant) -> Result<()> {
    let outside = &tenant.space.kubectl;
    let state = || -> Result<_> {
        let versions: Vec<_> = outside.list(MADE)?.iter().map(|it| it["metadata"]["resourceVersion"].clone()).collect();
        let log = outside.within("berth-system").run("logs deploy/berth-operator")?;
        let writes = log.lines().filter(|line| line.contains(" lifecycle/")).count();
        let metrics = tenant.kubectl.run("get --raw /metrics")?;
        let requests = |verb: &str| -> u64 {
            let counters =
                metrics.lines().filter(|line| line.starts_with("apiserver_request_total") && line.contains(verb));
            let of_berth = counters.filter(|line| !line.contains("resource=\"leases\""));
            of_berth.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum()
        };
        let status = outside.get(&tenant.resource())?["status"].take();
        Ok(((versions, writes, requests("verb=\"APPLY\""), status), requests("resource=\"daemonsets\"")))
    };
    // The repairs before this may still be settling.
    eventually(|| {
        let (before, reads) = state()?;
        for round in 0..3 {
            outside.run(&format!("annotate {} --overwrite round={reads}-{round}", tenant.resource()))?;
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        let (after, later_reads) = state()?;
        ensure!(later_reads >= reads + 2, "the operator has not looked again");
        ensure!(after == before, "{after:#?} is not {before:#?}");
        Ok(())
    })
}

/// The tenant has no HTTPRoutes, and a watch that fails must not cause reconciles.
fn rest_causes_no_polling(tenant: &Tenant) -> Result<()> {
    let lists = || -> Result<Vec<String>> {
        let metrics = tenant.kubectl.run("get --raw /metrics")?;
        let counters = metrics.lines().filter(|line| line.starts_with("apiserver_request_total"));
        Ok(counters.filter(|line| line.contains("\"ingresses\"")).map(str::to_owned).collect())
    };
    // The operator also looks once a minute.
    eventually(|| {
        let before = lists()?;
        std::thread::sleep(std::time::Duration::from_secs(5));
        ensure!(!before.is_empty() && lists()? == before, "Ingresses are read again and again");
        Ok(())
    })
}

/// A tenant's admin can put Berth's label on anything.
fn too_much_to_read_is_refused(tenant: &Tenant) -> Result<()> {
    for (count, size, words) in [(501, 0, "there are over 500"), (9, 1_000_000, "the answer has over 8 MiB")] {
        let one = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": { "generateName": "clutter-", "labels": { "berth.dev/set": "addons.berth" } },
            "data": { "filler": "x".repeat(size) },
        });
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": vec![one; count] });
        tenant.kubectl.command("create --validate=false --filename=-").run_with(&list.to_string())?;
        let message = tenant.wait_for_fault("Ready", "OverLimit")?;
        assert!(
            message.contains("configmaps labelled berth.dev/set=addons.berth") && message.contains(words),
            "{message}"
        );
        // The API server deletes them one by one, and gives a request only a minute.
        eventually(|| {
            tenant.kubectl.run("delete --raw /api/v1/namespaces/default/configmaps?labelSelector=berth.dev/set")
        })?;
        tenant.wait_until(&["Ready"])?;
    }
    Ok(())
}

fn a_lost_ca_is_reported_and_not_replaced(tenant: &Tenant) -> Result<()> {
    let (outside, secret) = (&tenant.space.kubectl, format!("secret {}-ca", tenant.name));
    let mut saved = outside.get(&secret)?;
    outside.run(&format!("delete {secret}"))?;
    assert!(tenant.wait_for_fault("Ready", "KeyMissing")?.contains("-ca is gone"));
    refusal(outside.get(&secret), "NotFound");
    assert!(!items(&tenant.kubectl.get("namespaces")?["items"]).is_empty());

    saved["metadata"]["resourceVersion"].take();
    outside.command("create --filename=-").run_with(&saved.to_string())?;
    tenant.wait_until(&["Ready", "UpToDate"]).map(drop)
}
