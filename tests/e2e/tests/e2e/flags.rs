//! Flags of Kubernetes' three programs: each that is accepted works beside Berth's own.

use std::time::Duration;

use anyhow::{Result, ensure};
use berth_e2e::{Machine, Run, Space, Tenant, eventually, eventually_within, refusal, step};
use berth_plan::objects::{items, name, text};
use berth_plan::render::secret::Files;
use serde_json::{Value, json};

/// A spec with what the CIS benchmark asks for, and other flags that meet one of Berth's own. Its files are made.
pub fn hardened(space: &Space) -> Result<Value> {
    let authorizers = [("Node", "node"), ("RBAC", "rbac")].map(|(kind, name)| json!({ "type": kind, "name": name }));
    let files = [
        ("AuthenticationConfiguration", "apiserver.config.k8s.io/v1beta1", "anonymous", json!({ "enabled": false })),
        ("AuthorizationConfiguration", "apiserver.config.k8s.io/v1", "authorizers", json!(authorizers)),
        (
            "KubeSchedulerConfiguration",
            "kubescheduler.config.k8s.io/v1",
            "clientConnection",
            json!({ "kubeconfig": "/etc/berth/scheduler.conf" }),
        ),
    ];
    let files = files.map(|(kind, version, field, value)| {
        (kind.to_owned(), json!({ "apiVersion": version, "kind": kind, field: value }).to_string())
    });
    space.kubectl.put_secret("own", &Files::from(files))?;
    let api_server = [
        "--authentication-config=/etc/own/AuthenticationConfiguration",
        "--authorization-config=/etc/own/AuthorizationConfiguration",
        "--enable-admission-plugins=AlwaysPullImages,DenyServiceExternalIPs",
        "--service-account-issuer=https://issuer.test",
        "--api-audiences=own",
        "--service-account-extend-token-expiration=false",
        "--tls-cipher-suites=TLS_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
        "--kubelet-preferred-address-types=InternalIP",
        "--audit-log-maxage=30",
    ];
    let controller_manager = [
        "--bind-address=127.0.0.1",
        "--terminated-pod-gc-threshold=100",
        "--controllers=*,-ttl",
        "--authorization-always-allow-paths=/none",
    ];
    let scheduler =
        ["--bind-address=127.0.0.1", "--config=/etc/own/KubeSchedulerConfiguration", "--tls-min-version=VersionTLS13"];
    Ok(json!({ "controlPlane": {
        "apiServer": { "extraArgs": api_server },
        "controllerManager": { "extraArgs": controller_manager },
        "scheduler": { "extraArgs": scheduler },
        "pod": { "secretMounts": [{ "secret": "own", "mountPath": "/etc/own" }] },
    } }))
}

/// Asks as the kubelet does, which would take two minutes to act on a failure.
pub fn liveness_probes_pass(tenant: &Tenant) -> Result<()> {
    let pod = only_pod(tenant)?;
    // The first only writes the launcher.
    for container in ["initContainers", "containers"].into_iter().flat_map(|list| items(&pod["spec"][list])).skip(1) {
        let get = &container["livenessProbe"]["httpGet"];
        let (scheme, ip) = (text(&get["scheme"]).to_lowercase(), text(&pod["status"]["podIP"]));
        let mut curl = tenant.space.lab.bare_berth("sandbox exec management -- curl -fsSk --max-time 10");
        curl.arg(format!("{scheme}://{ip}:{}{}", get["port"], text(&get["path"])));
        eventually_within(Duration::from_mins(1), || curl.run())?;
    }
    Ok(())
}

fn only_pod(tenant: &Tenant) -> Result<Value> {
    eventually(|| {
        let mut pods = tenant.pods("control-plane")?;
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        ensure!(pods.len() == 1, "there are {} pods", pods.len());
        Ok(pods.remove(0))
    })
}

/// By container.
fn restarts(tenant: &Tenant) -> Result<Value> {
    let status = only_pod(tenant)?["status"].take();
    let all = ["initContainerStatuses", "containerStatuses"].into_iter().flat_map(|list| items(&status[list]));
    Ok(all.map(|it| (text(&it["name"]), it["restartCount"].clone())).collect())
}

#[test]
fn soak_a_hardened_tenant_takes_workers_and_only_a_program_that_hangs_is_restarted() -> Result<()> {
    Space::test("hardened", |space| {
        let (lab, tenant) = (space.lab, space.create("demo", &hardened(space)?, 1)?);
        let pod = only_pod(&tenant)?;
        let anonymous = format!("https://{}:6443/livez", text(&pod["status"]["podIP"]));
        refusal(lab.bare_berth("sandbox exec management -- curl -fsSk --max-time 10").arg(anonymous).run(), "401");

        step("the addons and the tunnel work", || {
            tenant.serve_web("web", 1)?;
            let fetch = "wget -qO- -T5 http://web.default.svc.cluster.local";
            eventually(|| tenant.kubectl.shell("deploy/web", fetch)).map(drop)
        })?;
        step("a machine joins", || {
            let (machine, lines) = (Machine::add(lab, "hardened", "")?, space.berth("join-command demo").run()?);
            lab.bare_berth("sandbox exec").args([&machine.name, "--", "sh", "-e"]).run_with(&lines)?;
            tenant.kubectl.wait_until("node hardened", &["Ready"]).map(drop)
        })?;
        step("a scheduler that hangs is restarted, and nothing else", || {
            let before = restarts(&tenant)?;
            lab.signal(space.name(), name(&pod), "kube-scheduler", "STOP")?;
            eventually(|| {
                ensure!(restarts(&tenant)? != before, "nothing has restarted");
                Ok(())
            })?;
            let expected = json!({ "launcher": 0, "sidecar": 0, "kube-apiserver": 0, "kube-controller-manager": 0, "kube-scheduler": 1 });
            assert_eq!(restarts(&tenant)?, expected);
            Ok(())
        })?;
        step("an API server that keeps restarting is named", || {
            for count in 1..=3 {
                // Long enough that Berth sees it ready between two restarts.
                std::thread::sleep(Duration::from_secs(40));
                lab.kill(space.name(), name(&pod), "kube-apiserver")?;
                eventually(|| {
                    ensure!(restarts(&tenant)?["kube-apiserver"] == count, "it has not restarted");
                    Ok(())
                })?;
            }
            for condition in ["Stable", "Ready"] {
                let message = tenant.wait_for_fault(condition, "Restarting")?;
                assert!(message.starts_with("kube-apiserver of pod demo-api-"), "{message}");
            }
            tenant.wait_until(&["Ready"]).map(drop)
        })
    })
}
