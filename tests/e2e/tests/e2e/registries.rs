//! Where a worker's own image and its pods' images come from.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Run, Space, Tenant, eventually};
use berth_pki::{Authority, Leaf};
use berth_plan::objects::{is_ready, text};
use serde_json::{Value, json};

const HOST: &str = "management.sandbox.local";
const PRIVATE: &str = "management.sandbox.local:5443";
/// The user `me` with the password `open sesame`.
pub const PASSWORDS: &str = "me:$2b$04$Ghkm3gI14KXCaLmpEyYniur8mdJ/qw1yyLyw0D38Fny3cEXq1A3GW\n";
const DIRECTORY: &str = "/var/tmp/private-registry";

#[test]
fn soak_a_pushed_worker_pulls_with_a_password_a_mirror_and_a_proxy() -> Result<()> {
    Space::test("registries", |space| {
        let registry = PrivateRegistry::start(space)?;
        let push = format!("image push {}/pushed --version 1.34.3", space.lab.access.registry_address);
        let programs = space.path("programs");
        std::fs::create_dir(&programs)?;
        for layer in
            [berth_sandbox::cached_containerd(), berth_sandbox::cached_kubernetes(berth_sandbox::Version::V1_34)]
        {
            std::process::Command::new("cp").arg("-r").arg(layer.join("usr/bin/.")).arg(&programs).run()?;
        }
        let pushed = space.lab.bare_berth(&push).arg("--from").arg(programs).run()?;
        let pushed = pushed.replace(&space.lab.access.registry_address.to_string(), "sandbox.local");
        let (berth, node) = pushed.split_once('\n').context("it did not print two references")?;

        let secret = |name: &str, key: &str, value: &str| {
            let secret = json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": name }, "stringData": { key: value } });
            space.kubectl.apply(&secret)
        };
        let login = |password: &str| {
            let logins = json!({ "auths": { PRIVATE: { "username": "me", "password": password } } });
            secret("login", ".dockerconfigjson", &logins.to_string())
        };
        secret("trust", "ca.crt", &registry.ca)?;
        login("wrong")?;
        let containerd = json!({
            "registries": [
                { "host": PRIVATE, "caSecret": "trust" },
                { "host": "sandbox.local", "mirrors": ["http://sandbox.local"] },
                { "host": "proxied.invalid", "mirrors": ["http://unresolved.invalid"] },
            ],
            "credentialSecrets": ["login"],
            // A registry answers a request that is meant for a proxy as it does any other.
            "proxy": { "url": "http://sandbox.local", "noProxy": ["sandbox.local"] },
        });
        let workers = json!({ "image": node, "containerd": containerd, "imageClaim": { "size": "5Gi" } });
        space.apply("TenantCluster", "demo", &json!({ "tunnel": { "agent": { "image": berth } } }))?;
        space.apply("WorkerPool", "demo", &json!({ "cluster": "demo", "virtual": workers }))?;
        space.kubectl.wait_until("workerpool demo", &["Ready"])?;
        let tenant = space.tenant("demo")?;

        let private = format!("{PRIVATE}/busybox:latest");
        run(&tenant, "refused", &private, "Always")?;
        eventually(|| {
            let state = state(&tenant, "refused")?;
            ensure!(text(&state["waiting"]["message"]).contains("401 Unauthorized"), "{state}");
            Ok(())
        })?;
        login("open sesame")?;
        // The kubelet brings a Secret's files up to date when it next looks at the pod.
        space.kubectl.run("annotate pod demo-worker-0 example.com/nudge=1")?;
        tenant.kubectl.run("delete pod refused")?;
        for (pod, image) in [("private", &*private), ("proxied", "proxied.invalid/busybox:latest")] {
            run(&tenant, pod, image, "Always")?;
            succeeds(&tenant, pod)?;
        }
        let shown = space.kubectl.run("get workerpools,statefulsets,pods,events --output=json")?;
        assert!(!shown.contains("sesame") && !space.kubectl.run("logs demo-worker-0")?.contains("sesame"));
        assert_eq!(tenant.pods("worker")?[0]["status"]["containerStatuses"][0]["restartCount"], 0);

        drop(registry);
        images_outlast_the_pod(&tenant, &private)?;
        a_deleted_node_registers_again(&tenant)
    })
}

fn run(tenant: &Tenant, pod: &str, image: &str, policy: &str) -> Result<()> {
    tenant
        .kubectl
        .run(&format!("run {pod} --restart=Never --image={image} --image-pull-policy={policy} -- true"))
        .map(drop)
}

fn state(tenant: &Tenant, pod: &str) -> Result<Value> {
    Ok(tenant.kubectl.get(&format!("pod {pod}"))?["status"]["containerStatuses"][0]["state"].clone())
}

fn succeeds(tenant: &Tenant, pod: &str) -> Result<()> {
    eventually(|| {
        let state = state(tenant, pod)?;
        ensure!(state["terminated"]["exitCode"] == 0, "{pod} is {state}");
        Ok(())
    })
}

fn images_outlast_the_pod(tenant: &Tenant, image: &str) -> Result<()> {
    tenant.space.kubectl.run("delete pod demo-worker-0 --grace-period=1")?;
    run(tenant, "kept", image, "Never")?;
    succeeds(tenant, "kept")
}

fn a_deleted_node_registers_again(tenant: &Tenant) -> Result<()> {
    tenant.space.kubectl.wait_until("workerpool demo", &["Ready"])?;
    tenant.kubectl.run("delete node demo-worker-0")?;
    eventually(|| {
        let node = tenant.kubectl.get("node demo-worker-0")?;
        ensure!(is_ready(&node) && node["spec"]["taints"].is_null(), "{}", node["spec"]);
        Ok(())
    })
}

/// Serves the images of the sandbox's registry with TLS and a password, from the management cluster's machine.
struct PrivateRegistry<'a> {
    space: &'a Space,
    ca: String,
}

impl<'a> PrivateRegistry<'a> {
    fn start(space: &'a Space) -> Result<Self> {
        let now = SystemTime::now().try_into()?;
        let authority = Authority::generate("private registry", now)?;
        let pair = authority.issue(&Leaf::server(HOST, [HOST.to_owned()]), "24h".parse()?, now)?;
        let path = |name: &str| format!("{DIRECTORY}/{name}");
        let settings = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": path("data") } },
            "proxy": { "remoteurl": "http://sandbox.local" },
            "auth": { "htpasswd": { "realm": "private", "path": path("passwords") } },
            "http": { "addr": ":5443", "tls": { "certificate": path("tls.crt"), "key": path("tls.key") } },
        });
        let registry = Self { space, ca: authority.pair().public.clone() };
        registry.stop()?;
        space.lab.shell("management", &format!("mkdir {DIRECTORY}"))?;
        let settings = settings.to_string();
        let files =
            [("settings", &*settings), ("passwords", PASSWORDS), ("tls.crt", &pair.public), ("tls.key", &pair.private)];
        for (name, content) in files {
            space
                .lab
                .bare_berth("sandbox exec management -- dd status=none")
                .arg(format!("of={}", path(name)))
                .run_with(content)?;
        }
        let unit = "--unit=private-registry --collect --property=RuntimeMaxSec=30min";
        space.lab.shell("management", &format!("systemd-run {unit} docker-registry serve {}", path("settings")))?;
        Ok(registry)
    }

    fn stop(&self) -> Result<String> {
        self.space.lab.shell("management", &format!("systemctl stop private-registry || true; rm -rf {DIRECTORY}"))
    }
}

impl Drop for PrivateRegistry<'_> {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
