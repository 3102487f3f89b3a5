//! What shared workers take from the management cluster: its metrics, its devices and its evictions.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_e2e::{Kubectl, Run, Space, eventually, refusal, step};
use berth_plan::inside::metrics;
use berth_plan::objects::name;
use serde_json::{Value, json};

use super::{container, object, outside};
use crate::real_clusters::in_a_realistic_cluster;

const DEVICE: &str = "example.com/gpu";
const METRICS: &str = "metrics-server";
/// The shortest that Kubernetes allows.
const TOKEN_LIFE: Duration = Duration::from_mins(10);

/// Within the `restricted` level, with a device and a short-lived token.
fn pod(name: &str) -> Value {
    let main = container(json!({
        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
        "resources": { "limits": { DEVICE: 1 } },
        "volumeMounts": [{ "name": "token", "mountPath": "/token" }],
    }));
    let token = json!({ "serviceAccountToken": { "path": "short", "expirationSeconds": TOKEN_LIFE.as_secs() } });
    let spec = json!({
        "securityContext": { "runAsUser": 1000, "runAsNonRoot": true, "seccompProfile": { "type": "RuntimeDefault" } },
        "containers": [main],
        "volumes": [{ "name": "token", "projected": { "sources": [token] } }],
    });
    object("v1", "Pod", name, json!({ "metadata": { "labels": { "app": "model" } }, "spec": spec }))
}

fn serve_metrics(space: &Space, system: &Kubectl) -> Result<()> {
    let flags = ["--secure-port=10250", "--cert-dir=", "--kubelet-insecure-tls", "--metric-resolution=15s"];
    let command = [&["/metrics-server", "--kubelet-preferred-address-types=InternalIP"], &flags[..]].concat();
    let main = json!({ "name": "main", "image": space.lab.push_metrics_server()?, "command": command });
    system.run(&format!("create serviceaccount {METRICS}"))?;
    system.run(&format!(
        "create clusterrolebinding {METRICS} --clusterrole=cluster-admin --serviceaccount=kube-system:{METRICS}"
    ))?;
    let spec = json!({ "serviceAccountName": METRICS, "containers": [main] });
    system.apply(&object(
        "v1",
        "Pod",
        METRICS,
        json!({ "metadata": { "labels": { "app": METRICS } }, "spec": spec }),
    ))?;
    system.run(&format!("expose pod {METRICS} --port=443 --target-port=10250"))?;
    let mut api = metrics::api(METRICS, 443).body;
    api["spec"]["insecureSkipTLSVerify"] = true.into();
    system.apply(&api)
}

#[test]
fn soak_restricted_shared_workers_have_devices_metrics_budgets_and_tokens_that_renew() -> Result<()> {
    in_a_realistic_cluster("shared-platform", |space| {
        let system = space.kubectl.within("kube-system");
        let outcome = serve_metrics(space, &system).and_then(|()| use_the_platform(space));
        // An API that does not answer would hold up the deletion of every namespace.
        system.run("delete apiservice v1beta1.metrics.k8s.io --ignore-not-found")?;
        system.run(&format!("delete pod,service,serviceaccount,clusterrolebinding {METRICS} --ignore-not-found"))?;
        outcome
    })
}

fn use_the_platform(space: &Space) -> Result<()> {
    space
        .kubectl
        .patch("node management --subresource=status", &json!({ "status": { "capacity": { DEVICE: "4" } } }))?;
    let workers = json!({ "podSecurity": "Restricted", "capacity": { DEVICE: 1 } });
    space.apply("WorkerPool", "demo", &json!({ "cluster": "demo", "shared": workers }))?;
    let tenant = space.create("demo", &json!({}), 0)?;
    space.kubectl.wait_until("workerpool demo", &["Ready"])?;
    let (kubectl, outside) = (&tenant.kubectl, outside(&tenant)?);
    let plain = object("v1", "Pod", "plain", json!({ "spec": { "containers": [container(json!({}))] } }));
    refusal(kubectl.apply(&plain), "allowPrivilegeEscalation");

    kubectl.apply(&pod("first"))?;
    kubectl.run("wait pod/first --for=condition=Ready --timeout=5m")?;
    let (began, token) = (Instant::now(), || kubectl.shell("first", "cat /token/short"));
    let first_token = token()?;
    let real = outside.list("pods")?.into_iter().find(|it| name(it).starts_with("first-")).unwrap_or_default();
    step("a device, and no second one", || {
        assert_eq!(real["spec"]["containers"][0]["resources"]["limits"][DEVICE], "1");
        kubectl.apply(&pod("second"))?;
        kubectl
            .run("wait pod/second --for=jsonpath={.status.conditions[0].reason}=Unschedulable --timeout=2m")
            .map(drop)
    })?;
    step("kubectl top", || {
        eventually(|| {
            let (pods, nodes) = (kubectl.run("top pods --no-headers")?, kubectl.run("top nodes --no-headers")?);
            ensure!(pods.starts_with("first ") && pods.lines().count() == 1, "{pods}");
            ensure!(nodes.starts_with("demo-worker-0 "), "{nodes}");
            Ok(())
        })
    })?;
    step("a budget holds up a drain", || {
        let evict = || {
            let path = format!("/api/v1/namespaces/{}/pods/{}/eviction?dryRun=All", outside.namespace, name(&real));
            let eviction = object("policy/v1", "Eviction", name(&real), json!({}));
            outside.command("create --filename=- --raw").arg(path).run_with(&eviction.to_string())
        };
        evict()?;
        kubectl.run("create poddisruptionbudget model --selector=app=model --min-available=1")?;
        eventually(|| {
            ensure!(
                evict().is_err_and(|error| format!("{error:#}").contains("disruption budget")),
                "it can be evicted"
            );
            Ok(())
        })
    })?;
    step("the token is renewed before it expires", || {
        std::thread::sleep(TOKEN_LIFE.saturating_sub(began.elapsed()));
        let renewed = token()?;
        ensure!(renewed != first_token, "it is the same");
        let review = object("authentication.k8s.io/v1", "TokenReview", "", json!({ "spec": { "token": renewed } }));
        let mut check = kubectl.command("create --filename=- --output=jsonpath={.status.authenticated}");
        ensure!(check.run_with(&review.to_string())? == "true", "it is not valid");
        Ok(())
    })
}
