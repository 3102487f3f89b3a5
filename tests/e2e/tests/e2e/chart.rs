//! The Helm chart, under the real Helm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use berth_api::roles::ConsoleConfig;
use berth_api::settings::{CONSOLE, SETTINGS_KEY, Settings};
use berth_api::without_empty_fields;
use berth_e2e::{Lab, Run, Space, Tenant, Writer, berth_executable, eventually, refusal, step, tools};
use berth_plan::objects::{condition, is_ready, merged, name, text};
use berth_sandbox::Version;
use serde_json::{Value, json};

/// The chart follows `words`.
fn helm(words: &str, values: &Value) -> Result<String> {
    helm_with(Command::new(tools::HELM.path()?), words, values)
}

fn helm_with(mut helm: Command, words: &str, values: &Value) -> Result<String> {
    helm.args(words.split(' ')).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../charts/berth"));
    helm.arg("--values=-").run_with(&values.to_string())
}

/// Without what only one way of installing needs, and with the settings in them in one spelling.
fn comparable(manifests: &str) -> Result<BTreeMap<String, Value>> {
    let mut objects = BTreeMap::new();
    for mut object in
        serde_saphyr::from_multiple::<Value>(manifests)?.into_iter().filter(|it| it["kind"] != "Namespace")
    {
        object["metadata"]["annotations"]["berth.dev/hash"].take();
        if object["kind"] == "CustomResourceDefinition" {
            object["metadata"]["annotations"].take();
            object["metadata"]["labels"]["berth.dev/set"].take();
        }
        let is_console = name(&object) == CONSOLE;
        for place in [&format!("/data/{SETTINGS_KEY}"), "/spec/template/spec/containers/0/env/0/value"] {
            if let Some(settings) = object.pointer_mut(place) {
                *settings = if is_console {
                    json!(serde_json::from_str::<ConsoleConfig>(text(settings))?)
                } else {
                    json!(serde_json::from_str::<Settings>(text(settings))?)
                };
            }
        }
        objects.insert(format!("{} {}", object["kind"], name(&object)), without_empty_fields(object));
    }
    Ok(objects)
}

#[test]
fn the_chart_makes_what_berth_install_does() -> Result<()> {
    let awkward = "a: $(b) {{ c }} \"d\"";
    let gateway = json!({
        "serviceType": "NodePort", "port": 31000, "domain": "k8s.example.com", "address": "[fd00::1]:8443",
        "nodeAddress": "192.0.2.1", "annotations": { "example.com/note": awkward },
    });
    let all = json!({
        "image": "r.test/b:2", "registry": "m.test", "pullPolicy": "Always", "pullSecrets": ["a", "b"], "replicas": 3,
        "kubernetesVersion": "v1.36.1", "etcdVersion": "3.6.9", "coreDnsVersion": "1.2", "releases": "https://m.test/r", "rolloutsAtOnce": 4,
        "privilegedWorkers": true, "metricsNeedToken": true, "metricsServerVersion": "v0.9", "helmImage": "r.test/helm:4", "gateway": gateway,
        "consoleUrl": "https://console.test",
    });
    let flags = "--image r.test/b:2 --registry m.test --pull-policy Always --pull-secret a --pull-secret b --replicas 3 \
        --etcd-version 3.6.9 --coredns-version 1.2 --releases https://m.test/r --rollouts-at-once 4 --metrics-need-token \
        --privileged-workers --metrics-server-version v0.9 --helm-image r.test/helm:4 --kubernetes-version 1.36.1 \
        --console-url https://console.test \
        --gateway-type NodePort --gateway-port 31000 --gateway-domain k8s.example.com --gateway-address [fd00::1]:8443 \
        --gateway-node-address 192.0.2.1 --gateway-annotation";
    // A new setting must be given here too.
    let settings = json!(Settings::default());
    let unset: Vec<_> =
        settings.as_object().into_iter().flatten().map(|it| it.0).filter(|it| all[it].is_null()).collect();
    assert_eq!(unset, ["namespace"]);

    let (note, plain) = (format!("example.com/note={awkward}"), json!({ "image": "b:1" }));
    let node_port = json!({ "image": "b:1", "gateway": { "serviceType": "NodePort" } });
    let cases = [
        (&plain, vec!["--image=b:1"]),
        (&node_port, vec!["--image=b:1", "--gateway-type=NodePort"]),
        (&all, flags.split_whitespace().chain([&*note]).collect()),
    ];
    for (values, flags) in cases {
        let own =
            Command::new(berth_executable()?).args(["install", "--dry-run", "--namespace=123"]).args(flags).run()?;
        let (own, made) = (comparable(&own)?, comparable(&helm("template --namespace=123 berth", values)?)?);
        assert!(own.keys().eq(made.keys()), "{:?} and {:?}", own.keys(), made.keys());
        for (key, object) in own {
            assert_eq!(object, made[&key], "{key}");
        }
    }
    helm("lint --strict", &plain)?;
    refusal(helm("template", &json!({})), "image");
    refusal(helm("template", &json!({ "image": "b:1", "gateway": { "type": "NodePort" } })), "'type' not allowed");
    for (field, values) in [
        ("registry", json!({ "registry": "https://m.test" })),
        ("registry", json!({ "registry": "m.test/" })),
        ("kubernetesVersion", json!({ "kubernetesVersion": "v1.32.0" })),
        ("etcdVersion", json!({ "etcdVersion": "3.5.10-0" })),
        ("releases", json!({ "releases": "m.test/r" })),
        ("address", json!({ "gateway": { "address": "g.test:99999" } })),
        ("nodeAddress", json!({ "gateway": { "nodeAddress": "192.0.2.1:443" } })),
    ] {
        refusal(helm("template", &merged(plain.clone(), values)), field);
    }
    Ok(())
}

#[test]
fn soak_helm_installs_and_upgrades_berth_and_tenants_restart_in_turn() -> Result<()> {
    Lab::apart(Version::V1_34, |lab| {
        let stored = lab.kubectl.within("berth-system").get("configmap berth")?;
        let mut values: Value = serde_json::from_str(text(&stored["data"][SETTINGS_KEY]))?;
        values.as_object_mut().map(|values| values.remove("namespace"));
        values["replicas"] = 2.into();
        lab.berth("uninstall").run()?;
        let helm = || {
            let mut helm = Command::new(tools::HELM.path()?);
            helm.env("KUBECONFIG", &lab.kubectl.kubeconfig).env("NO_PROXY", "*").arg("--namespace=berth-system");
            anyhow::Ok(helm)
        };
        let install = |values: &Value| helm_with(helm()?, "upgrade --install --wait berth", values).map(drop);
        install(&values)?;
        refusal(lab.berth("install").run(), "use `helm upgrade`");

        Space::test_in(lab, "chart", |space| {
            let tenants = [
                space.create("a", &json!({}), 0)?,
                space.create("b", &json!({}), 1)?,
                space.create("c", &json!({}), 0)?,
            ];
            space.berth("sleep c").run()?;
            eventually(|| tenants[2].kubectl.run("get namespaces"))?;
            wait_until_settled(&tenants)?;
            space.berth("doctor").run()?;
            let (writer, before) = (Writer::start(&tenants[0].kubectl)?, pods(space)?);
            step("a new image of Berth", || {
                let image = renamed(lab, text(&values["image"]))?;
                install(&merged(values.clone(), json!({ "image": image })))?;
                wait_until_settled(&tenants)?;
                assert_eq!(pods(space)?, before);
                writer.check("the gateway's rollout")?.check_after_stopping_gateways(2)
            })?;
            step("new settings for every pod", || {
                values["pullPolicy"] = "Always".into();
                install(&values)?;
                tenants_restart_in_turn(space)
            })?;
            writer.finish("the upgrades").map(drop)
        })?;
        helm()?.args(["uninstall", "--wait", "berth"]).run()?;
        lab.kubectl.run("get crd tenantclusters.berth.dev").map(drop)
    })
}

/// The same executable under another name.
fn renamed(lab: &Lab, image: &str) -> Result<String> {
    let (repository, _) = image.rsplit_once(':').unwrap_or_default();
    lab.shell("management", &format!("ctr -n k8s.io images tag {image} {repository}:next"))?;
    Ok(format!("{repository}:next"))
}

fn pods(space: &Space) -> Result<String> {
    space.kubectl.run("get pods --output=jsonpath={.items[*].metadata.uid}")
}

fn wait_until_settled(tenants: &[Tenant]) -> Result<()> {
    let system = tenants[0].space.kubectl.within("berth-system");
    eventually(|| {
        let pods = system.list("pods")?;
        ensure!(pods.len() == 4, "{} of Berth's pods run", pods.len());
        Ok(())
    })?;
    tenants.iter().try_for_each(|tenant| tenant.wait_until(&["Ready", "UpToDate"]).map(drop))
}

fn tenants_restart_in_turn(space: &Space) -> Result<()> {
    let mut has_waited = false;
    eventually(|| {
        let (tenants, pods) = (space.kubectl.list("tc")?, space.kubectl.list("pods")?);
        let reasons: Vec<_> =
            tenants.iter().filter_map(|it| condition(it, "UpToDate")).map(|it| text(&it["reason"])).collect();
        let is_new = |pod: &&Value| pod["spec"]["containers"][0]["imagePullPolicy"] == "Always";
        let is_starting = |pod: &&Value| is_new(pod) && !is_ready(pod);
        let starting: BTreeSet<_> = pods.iter().filter(is_starting).map(|pod| name(pod).split('-').next()).collect();
        assert!(starting.len() <= 1, "{starting:?} restart at once");
        has_waited |= reasons.contains(&"WaitingForTurn");
        ensure!(pods.iter().all(|pod| is_new(&pod)) && reasons == ["UpToDate"; 3], "{reasons:?}");
        Ok(())
    })?;
    assert!(has_waited);
    Ok(())
}
