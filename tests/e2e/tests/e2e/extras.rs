//! What a user adds to the control plane's pod, and the ClusterProfile.

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Run, Space, eventually, refusal, tools};
use berth_plan::objects::name;
use serde_json::json;

#[test]
fn soak_extra_containers_share_files_with_the_api_server_and_reach_it() -> Result<()> {
    Space::test("extras", |space| {
        let kubectl =
            space.lab.push("kubectl:test", || Ok(vec![(tools::kubernetes()?.join("kubectl"), "/kubectl".into())]))?;
        space.kubectl.run("create configmap users --from-literal=tokens=sesame,ada,1")?;
        let stay = "trap exit TERM; sleep 1d & wait";
        let ask = "until /kubectl --kubeconfig=/etc/berth/extra.conf --cache-dir=/shared auth whoami; do sleep 1; done";
        let settings = json!({
            // It does not start without the file that the first container writes.
            "apiServer": { "extraArgs": ["--token-auth-file=/shared/tokens"] },
            "extraVolumes": [{ "mountPath": "/shared", "emptyDir": {} }, { "mountPath": "/users", "configMap": "users" }],
            "extraContainers": [
                { "name": "first", "image": BUSYBOX, "command": ["sh", "-c", format!("cp /users/tokens /shared; {stay}")], "beforeAPIServer": true },
                { "name": "client", "image": kubectl, "command": ["sh", "-c"], "args": [format!("{ask}; ls /etc/berth; {stay}")] },
            ],
        });
        let tenant = space.create("demo", &json!({ "controlPlane": settings }), 0)?;
        let pod = name(&tenant.pods("control-plane")?[0]).to_owned();
        eventually(|| {
            let log = space.kubectl.run(&format!("logs {pod} --container=extra-client"))?;
            ensure!(
                log.contains("berth:extra") && log.ends_with("\nca.crt\nextra.conf\nextra.crt\nextra.key"),
                "{log}"
            );
            Ok(())
        })?;
        refusal(
            tenant
                .edit(&json!({ "controlPlane": { "extraVolumes": [{ "mountPath": "/etc/berth", "emptyDir": {} }] } })),
            "would hide",
        );
        refusal(tenant.edit(&json!({ "kubelet": { "config": { "serverTLSBootstrap": false } } })), "cannot be set");
        Ok(())
    })
}

#[test]
fn soak_a_tenant_gets_a_cluster_profile_once_that_kind_is_installed() -> Result<()> {
    Space::test_alone("profiles", |space| {
        let tenant = space.create("demo", &json!({}), 0)?;
        let definition = tools::definitions("sigs.k8s.io/cluster-inventory-api")?
            .join("config/crd/bases/multicluster.x-k8s.io_clusterprofiles.yaml");
        space.kubectl.command("apply --server-side --filename").arg(definition).run()?;
        let profile = space.kubectl.wait_until("clusterprofile demo", &["ControlPlaneHealthy"])?;
        let (status, own) = (&profile["status"], tenant.wait_until(&["Registered"])?["status"].take());
        let cluster = &status["accessProviders"][0]["cluster"];
        assert_eq!([&status["version"]["kubernetes"], &cluster["server"]], [&own["version"], &own["endpoint"]]);
        assert_eq!(
            cluster["certificate-authority-data"],
            space.kubectl.get("secret demo-kubeconfig")?["data"]["ca.crt"]
        );
        space.berth("sleep demo").run()?;
        space.kubectl.wait_for_fault("clusterprofile demo", "ControlPlaneHealthy", "Asleep")?;
        space.berth("delete demo").run()?;
        space.kubectl.wait_until_gone("clusterprofile demo")
    })
}
