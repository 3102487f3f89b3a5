//! What charts expect of their pods.

use std::process::Command;

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Run, Tenant, eventually};
use berth_plan::objects::text;
use serde_json::json;

use super::{container, object, outside, prints};

pub const DB: &str = "db-0";
const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// A StatefulSet with a volume, a Deployment behind a Service, and a Job.
pub fn start(tenant: &Tenant) -> Result<()> {
    let (kubectl, labels) = (&tenant.kubectl, json!({ "app": "db" }));
    tenant.serve_web("web", 1)?;
    kubectl.run("create configmap settings --from-literal=MODE=fast --from-literal=WEB_PORT=own")?;
    kubectl.run("create secret generic login --from-literal=password=sesame")?;
    kubectl.run("create secret generic unused --from-literal=password=never-copied")?;
    let main = container(json!({
        "envFrom": [{ "configMapRef": { "name": "settings" } }],
        "env": [{ "name": "OWN", "valueFrom": { "fieldRef": { "fieldPath": "metadata.name" } } }],
        "resources": { "requests": { "cpu": "10m" } },
        "volumeMounts": [{ "name": "data", "mountPath": "/data" }, { "name": "files", "mountPath": "/files" }],
    }));
    let first = json!({ "name": "first", "image": BUSYBOX, "command": ["touch", "/data/prepared"], "volumeMounts": [main["volumeMounts"][0]] });
    let own_labels = json!({ "items": [{ "path": "labels", "fieldRef": { "fieldPath": "metadata.labels" } }] });
    let files = json!({ "name": "files", "projected": { "sources": [{ "secret": { "name": "login" } }, { "downwardAPI": own_labels }] } });
    let pod = json!({ "securityContext": { "runAsUser": 1000, "fsGroup": 1000 }, "initContainers": [first], "containers": [main], "volumes": [files] });
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } });
    let spec = json!({
        "serviceName": "db",
        "selector": { "matchLabels": labels },
        "template": { "metadata": { "labels": labels }, "spec": pod },
        "volumeClaimTemplates": [{ "metadata": { "name": "data" }, "spec": claim }],
    });
    kubectl.apply(&object("v1", "Service", "db", json!({ "spec": { "clusterIP": "None", "selector": labels } })))?;
    kubectl.apply(&object("apps/v1", "StatefulSet", "db", json!({ "spec": spec })))?;
    kubectl.run(&format!("create job once --image={BUSYBOX} -- echo done"))?;
    kubectl.run("rollout status statefulset/db --timeout=5m")?;
    kubectl.run("wait job/once --for=condition=Complete --timeout=5m")?;
    assert_eq!(kubectl.run("logs job/once")?, "done");
    Ok(())
}

pub fn read_their_own(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.kubectl;
    let address = kubectl.run("get service web --output=jsonpath={.spec.clusterIP}")?;
    let script = "echo $MODE $WEB_PORT $OWN $WEB_SERVICE_HOST $(hostname -f) $(cat /files/password) $(ls /data)";
    prints(kubectl, DB, script, &format!("fast own db-0 {address} db-0.db.default.svc.cluster.local sesame prepared"))?;
    reach_each_other(tenant)?;

    let review = json!({ "spec": { "token": kubectl.shell(DB, &format!("cat {TOKEN}"))? } });
    let review = object("authentication.k8s.io/v1", "TokenReview", "", review).to_string();
    let user = kubectl.command("create --filename=- --output=jsonpath={.status.user}").run_with(&review)?;
    ensure!(user.contains("system:serviceaccount:default:default") && user.contains(DB), "{user}");

    kubectl.run(&format!("label pod {DB} role=leader"))?;
    prints(kubectl, DB, "grep role /files/labels", "role=\"leader\"")?;
    ensure!(
        !outside(tenant)?.run("get secrets --output=name")?.contains("unused"),
        "a Secret that no pod uses was copied"
    );
    Ok(())
}

pub fn reach_each_other(tenant: &Tenant) -> Result<()> {
    let (kubectl, web) = (&tenant.kubectl, "deploy/web");
    prints(kubectl, DB, "wget -qO- -T 2 web.default.svc.cluster.local | cut -d- -f1", "web")?;
    prints(kubectl, web, "wget -qO- -T 2 db-0.db.default.svc.cluster.local:8080", DB)?;
    prints(
        kubectl,
        web,
        "for host in $KUBERNETES_SERVICE_HOST kubernetes.default.svc.cluster.local; do nc -w 2 $host 443 -e true; done && echo open",
        "open",
    )
}

pub fn stream(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.kubectl;
    assert_eq!(kubectl.run(&format!("logs {DB} --container=main --tail=1"))?, "started");
    assert_eq!(kubectl.command(&format!("exec -i {DB} --container=main -- tr a-z A-Z")).run_with("typed")?, "TYPED");
    let attached = format!("run typist -i --rm --quiet --restart=Never --image={BUSYBOX} -- tr a-z A-Z");
    assert!(kubectl.command(&attached).run_with("heard")?.contains("HEARD"));
    let (_forward, address) = kubectl.forward(DB, 8080)?;
    assert_eq!(Command::new("curl").args(["-fsS", "--noproxy", "*", &format!("http://{address}/")]).run()?, DB);
    assert_eq!(kubectl.run(&format!("get --raw /api/v1/namespaces/default/pods/{DB}:8080/proxy/"))?, DB);

    assert!(tenant.space.berth("doctor demo").run()?.contains("the API server reaches the kubelet of demo-worker-0"));

    kubectl.run("expose deployment web --name=balanced --type=LoadBalancer --port=80 --target-port=8080")?;
    let url = format!("http://{}/", tenant.load_balancer("balanced")?);
    assert!(eventually(|| tenant.space.lab.fetch(&url))?.starts_with("web-"));
    kubectl.run("delete service balanced").map(drop)
}

pub fn request_cpu(tenant: &Tenant, cpu: &str) -> Result<()> {
    let resized =
        json!({ "spec": { "containers": [{ "name": "main", "resources": { "requests": { "cpu": cpu } } }] } });
    tenant
        .kubectl
        .command(&format!("patch pod {DB} --subresource=resize --patch"))
        .arg(resized.to_string())
        .run()
        .map(drop)
}

pub fn change(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.kubectl;
    request_cpu(tenant, "20m")?;
    kubectl.run(&format!("debug {DB} --profile=baseline --container=looker --image={BUSYBOX} -- echo looked"))?;
    eventually(|| {
        let pod = kubectl.get(&format!("pod {DB}"))?;
        let (status, main) = (&pod["status"], &pod["status"]["containerStatuses"][0]);
        ensure!(main["resources"] == json!({ "requests": { "cpu": "20m" } }) && main["restartCount"] == 0, "{main}");
        ensure!(status["observedGeneration"] == pod["metadata"]["generation"], "{status}");
        ensure!(kubectl.run(&format!("logs {DB} --container=looker"))? == "looked");
        Ok(())
    })?;
    eventually(|| {
        let events = kubectl.list(&format!("events --field-selector=involvedObject.name={DB}"))?;
        ensure!(events.iter().any(|it| text(&it["reason"]) == "Started"), "the kubelet's Events have not come");
        Ok(())
    })
}
