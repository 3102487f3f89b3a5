//! Berth itself: killed, installed again with other settings, and removed.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Run, Space, berth_executable, eventually, refusal};
use berth_plan::objects::{is_terminating, name, text};
use serde_json::json;

#[test]
fn killing_the_operator_only_delays_a_create_and_a_delete() -> Result<()> {
    Space::test_alone("killed", |space| {
        let creating = space.berth("create demo").start()?;
        space.kubectl.run("wait --for=create secret/demo-ca --timeout=5m")?;
        space.lab.kill_operator()?;
        let first_ca = space.kubectl.get("secret demo-ca")?["data"].take();
        creating.finish()?;
        assert_eq!(space.kubectl.get("secret demo-ca")?["data"], first_ca);
        space.tenant("demo")?.kubectl.run("get serviceaccount default")?;

        space.kubectl.run("delete tc demo --wait=false")?;
        space.kubectl.run("wait --for=delete deployment/demo-api --timeout=5m")?;
        space.lab.kill_operator()?;
        space.kubectl.run("get tc demo")?;
        space.kubectl.wait_until_gone("tc demo")?;
        assert_eq!(space.kubectl.run("get all,secrets,pvc,configmaps --output=name")?, "configmap/kube-root-ca.crt");
        Ok(())
    })
}

#[test]
fn a_new_build_of_the_command_still_knows_the_sandbox_by_its_kubeconfig() -> Result<()> {
    Space::test("rebuilt", |space| {
        std::fs::copy(berth_executable()?, space.path("berth"))?;
        let mut create = Command::new(space.path("berth"));
        create.env("KUBECONFIG", &space.kubectl.kubeconfig).env("NO_PROXY", "*");
        create.args(["create", "demo", "--namespace", space.name(), "--version=1.33.0", "--timeout=5s"]);
        refusal(create.run(), "the sandbox has no images of v1.33.0");
        Ok(())
    })
}

#[test]
fn soak_two_replicas_serve_a_wildcard_domain_and_berth_is_removed_whole() -> Result<()> {
    Space::test_alone("domain", |space| {
        // Its settings would fail every later test.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| with_a_domain(space)));
        space.kubectl.run("delete tc --all --timeout=4m")?;
        let removed = space.lab.berth("uninstall").run().and_then(|_| {
            let mut list = space.lab.bare_berth("list");
            refusal(list.env("KUBECONFIG", &space.kubectl.kubeconfig).run(), "Berth is not installed");
            space
                .kubectl
                .run("get -A crds,deployments,services,serviceaccounts,clusterroles,clusterrolebindings,validatingadmissionpolicies --output=name")
        });
        space.lab.berth("install").run()?;
        assert!(!removed?.contains("berth"));
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn with_a_domain(space: &Space) -> Result<()> {
    let (domain, system) = (&space.lab.access.wildcard_domain, space.kubectl.within("berth-system"));
    space.lab.berth("install --replicas=2 --gateway-address= --gateway-domain").arg(domain).run()?;
    space.berth("create demo --workers 1").run()?;
    let status = space.kubectl.get("tc demo")?["status"].take();
    assert!(text(&status["endpoint"]).ends_with(&format!(".{domain}:30443")) && status["nodes"]["hostsLine"].is_null());

    // The name resolves in the lab, and not on this computer, where `connect` must find another way.
    let kubeconfig = space.berth("kubeconfig demo").run()?;
    assert!(!kubeconfig.contains("tls-server-name"));
    let mut in_lab = space.lab.bare_berth("sandbox exec management -- sh -ec");
    in_lab.arg("cat >/run/demo.conf; kubectl --kubeconfig=/run/demo.conf get nodes --output=name");
    assert_eq!(in_lab.run_with(&kubeconfig)?, "node/demo-worker-0");
    space.kubectl.patch("tc demo", &json!({ "spec": { "endpoint": { "address": "127.0.0.1", "port": 1 } } }))?;
    space.kubectl.wait_until("tc demo", &["Ready", "UpToDate"])?;
    refusal(space.berth("doctor demo").run(), "these checks failed: reachability, API");
    refusal(space.berth("doctor misspelt").run(), "these checks failed: reachability, tenant");
    assert_eq!(space.berth("connect demo -- kubectl get nodes --output=name").run()?, "node/demo-worker-0");

    let metrics =
        |pod: &str| system.run(&format!("get --raw /api/v1/namespaces/berth-system/pods/{pod}:8080/proxy/metrics"));
    let leaders = || -> Result<Vec<String>> {
        let pods = system.list("pods -l app.kubernetes.io/component=operator")?;
        let leads = |pod: &&str| metrics(pod).is_ok_and(|metrics| metrics.contains("berth_operator_leader 1"));
        Ok(pods.iter().map(name).filter(leads).map(str::to_owned).collect())
    };
    let first = leaders()?;
    assert_eq!(first.len(), 1);
    system.run(&format!("delete pod {}", first[0]))?;
    eventually(|| {
        let [next] = &leaders()?[..] else { anyhow::bail!("there is not one leader") };
        ensure!(
            metrics(next)?.contains(r#"berth_ready{kind="TenantCluster",resource_namespace="domain",name="demo"} 1"#)
        );
        Ok(())
    })?;
    an_older_command_changes_nothing(space)?;
    metrics_can_need_a_token(space)
}

fn an_older_command_changes_nothing(space: &Space) -> Result<()> {
    let system = space.kubectl.within("berth-system");
    system.run("annotate --overwrite configmap berth berth.dev/version=100.0.0")?;
    let (refused, replicas) = (space.lab.berth("install --replicas=3").run(), system.get("deployment berth-gateway"));
    system.run("annotate configmap berth berth.dev/version-")?;
    refusal(refused, "Berth 100.0.0 is installed");
    assert_eq!(replicas?["spec"]["replicas"], 2);
    Ok(())
}

fn metrics_can_need_a_token(space: &Space) -> Result<()> {
    let (lab, kubectl) = (space.lab, &space.kubectl);
    lab.berth("install --replicas=1 --metrics-need-token").run()?;
    let token = kubectl.run("create token default")?;
    let url = |role| {
        let pods = kubectl.within("berth-system").list(&format!("pods -l app.kubernetes.io/component={role}"))?;
        let pod = pods.iter().find(|pod| !is_terminating(pod)).context("it has no pod")?;
        anyhow::Ok(format!("http://{}:8080/metrics", text(&pod["status"]["podIP"])))
    };
    let urls = [url("operator")?, url("gateway")?];
    for url in &urls {
        refusal(lab.fetch(url), "401");
        // The gateway answers 503 until the operator's Service leads to its new pod.
        let answer = eventually(|| match lab.fetch_with(url, &token) {
            Err(error) if error.to_string().contains("error: 503") => Err(error),
            answer => Ok(answer),
        });
        refusal(answer?, "error: 403");
    }
    kubectl.run("create clusterrolebinding scraper --clusterrole=system:monitoring --serviceaccount=domain:default")?;
    let pages = urls.map(|url| eventually(|| lab.fetch_with(&url, &token)));
    kubectl.run("delete clusterrolebinding scraper")?;
    pages.into_iter().try_for_each(|page| page.map(|page| assert!(page.contains("berth_"), "{page}")))
}
