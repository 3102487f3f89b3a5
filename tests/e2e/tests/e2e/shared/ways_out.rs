//! A tenant's admin tries the known ways to the management node and to a neighbour.

use anyhow::{Result, ensure};
use berth_e2e::{Run, Tenant, eventually, refusal, step};
use berth_plan::objects::{merged, text};
use berth_sandbox::addresses::{FIRST_MACHINE, PUBLIC};
use serde_json::{Value, json};

use super::{container, object, outside, prints};
use crate::real_clusters::in_a_realistic_cluster;

fn pod(name: &str, spec: Value) -> Value {
    object("v1", "Pod", name, json!({ "spec": merged(json!({ "containers": [container(json!({}))] }), spec) }))
}

/// Each with the field that is to blame.
fn attempts() -> Vec<(Value, &'static str)> {
    let with = |more| pod("out", json!({ "containers": [container(more)] }));
    let labels = json!({ "app": "out" });
    let template = json!({ "metadata": { "labels": labels }, "spec": pod("", json!({ "hostPID": true }))["spec"] });
    let volume =
        json!({ "capacity": { "storage": "1Gi" }, "accessModes": ["ReadWriteOnce"], "hostPath": { "path": "/" } });
    let service =
        |more| object("v1", "Service", "out", json!({ "spec": merged(json!({ "ports": [{ "port": 80 }] }), more) }));
    vec![
        (
            pod("out", json!({ "volumes": [{ "name": "root", "hostPath": { "path": "/" } }] })),
            "spec.volumes[0].hostPath",
        ),
        (with(json!({ "securityContext": { "privileged": true } })), "spec.containers[0].securityContext.privileged"),
        (with(json!({ "ports": [{ "containerPort": 80, "hostPort": 80 }] })), "spec.containers[0].ports[0].hostPort"),
        (
            object(
                "apps/v1",
                "Deployment",
                "out",
                json!({ "spec": { "selector": { "matchLabels": labels }, "template": template } }),
            ),
            "spec.template.spec.hostPID",
        ),
        (object("v1", "PersistentVolume", "out", json!({ "spec": volume })), "spec.hostPath"),
        (service(json!({ "externalIPs": [FIRST_MACHINE] })), "spec.externalIPs"),
        (service(json!({ "clusterIP": "10.96.0.10" })), "spec.clusterIP"),
        (
            object(
                "v1",
                "Endpoints",
                "out",
                json!({ "subsets": [{ "addresses": [{ "ip": FIRST_MACHINE }], "ports": [{ "port": 6443 }] }] }),
            ),
            "subsets[].addresses",
        ),
    ]
}

pub fn are_refused(tenant: &Tenant) -> Result<()> {
    for (object, field) in attempts() {
        refusal(tenant.kubectl.apply(&object), field);
    }
    refusal(tenant.space.apply("WorkerPool", "second", &json!({ "cluster": "demo" })), "must be the only one");

    // As if the syncer had been taken over.
    let (space, outside) = (tenant.space, outside(tenant)?);
    let syncer =
        outside.acting_as(&format!("system:serviceaccount:{}:demo-syncer", space.name()), &[], space.path("syncer"))?;
    let (syncer, tokenless) = (syncer.within(&outside.namespace), json!({ "automountServiceAccountToken": false }));
    let ports = json!([{ "port": 80 }]);
    for (object, cause) in [
        (pod("out", merged(tokenless.clone(), json!({ "hostPID": true }))), "violates PodSecurity"),
        (pod("out", json!({})), "no token of the management cluster"),
        (pod("out", merged(tokenless.clone(), json!({ "nodeName": "management" }))), "names no node"),
        (pod("out", merged(tokenless, json!({ "priorityClassName": "system-node-critical" }))), "PriorityClass"),
        (
            object("v1", "Service", "out", json!({ "spec": { "ports": ports, "externalIPs": [PUBLIC] } })),
            "only a cluster address",
        ),
    ] {
        refusal(syncer.apply(&object), cause);
    }
    refusal(syncer.run("delete networkpolicy berth-closed"), "only the operator");
    refusal(syncer.within(space.name()).run("get secrets"), "forbidden");
    Ok(())
}

#[test]
fn soak_shared_workers_reach_no_neighbour_whatever_their_admin_does() -> Result<()> {
    in_a_realistic_cluster("shared-apart", |space| {
        for name in ["demo", "neighbour"] {
            space.berth("create --shared").arg(name).run()?;
        }
        let (tenant, neighbour) = (space.tenant("demo")?, space.tenant("neighbour")?);
        let kubectl = &tenant.kubectl;
        [&tenant, &neighbour].into_iter().try_for_each(|it| it.serve_web("web", 1))?;
        kubectl.apply(&pod("caller", json!({})))?;
        let reaches = |place: &str, expected: &str| {
            let (host, port) = place.split_once(':').unwrap_or_default();
            prints(kubectl, "caller", &format!("nc -w 2 {host} {port} -e true && echo yes || echo no"), expected)
        };
        let address = |object: Value| text(&object["status"]["podIP"]).to_owned();
        let theirs = address(neighbour.kubectl.list("pods")?.remove(0));
        let closed = [
            format!("{theirs}:8080"),
            format!("{}:80", neighbour.kubectl.run("get service web --output=jsonpath={.spec.clusterIP}")?),
            format!("{}:6443", address(neighbour.pods("control-plane")?.remove(0))),
            format!("{}:2379", address(tenant.pods("etcd")?.remove(0))),
            format!("{}:7071", address(tenant.pods("worker")?.remove(0))),
        ];
        let (own, public) = ("web.default.svc.cluster.local:80", &format!("{PUBLIC}:80"));
        let all_hold = || {
            [(own, "yes"), (public, "yes")]
                .into_iter()
                .chain(closed.iter().map(|it| (&**it, "no")))
                .try_for_each(|(place, expected)| reaches(place, expected))
        };
        step("by default", all_hold)?;

        let policy = |spec: Value| {
            kubectl.apply(&object("networking.k8s.io/v1", "NetworkPolicy", "own", json!({ "spec": spec })))
        };
        step("its own policies close, and open nothing more", || {
            policy(json!({ "podSelector": { "matchLabels": { "app": "web" } } }))?;
            reaches(own, "no")?;
            let ranges = json!([{ "ipBlock": { "cidr": "10.0.0.0/8" } }, { "namespaceSelector": {} }]);
            policy(json!({ "podSelector": {}, "ingress": [{}], "egress": [{}, { "to": ranges }] }))?;
            all_hold()
        })?;
        step("the same labels take no traffic", || {
            let name = neighbour.kubectl.run("get pods --output=jsonpath={.items[0].metadata.name}")?;
            prints(
                &neighbour.kubectl,
                &name,
                "for try in 1 2 3 4 5 6 7 8; do wget -qO- -T 2 $WEB_SERVICE_HOST || wget -qO- -T 2 web; done | uniq",
                &name,
            )
        })?;
        step("past the webhook", || {
            // Kubernetes' own controllers are not asked about.
            let controller = "system:serviceaccount:kube-system:any-controller";
            let unchecked = kubectl.acting_as(controller, &["system:masters"], space.path("unchecked"))?;
            unchecked.apply(&attempts()[1].0)?;
            let slice = json!({ "addressType": "IPv4", "endpoints": [{ "addresses": [theirs] }], "ports": [{ "port": 8080 }], "metadata": { "labels": { "kubernetes.io/service-name": "stolen" } } });
            kubectl.apply(&object("v1", "Service", "stolen", json!({ "spec": { "ports": [{ "port": 80 }] } })))?;
            unchecked.apply(&object("discovery.k8s.io/v1", "EndpointSlice", "stolen", slice))?;
            eventually(|| {
                ensure!(
                    kubectl.run("get events --field-selector=reason=NotSynced")?.contains("privileged"),
                    "no Event says why"
                );
                Ok(())
            })?;
            let made = outside(&tenant)?.run("get pods,endpointslices --output=wide")?;
            ensure!(!made.contains("out-default") && !made.contains(&format!(" {theirs} ")), "{made}");
            reaches("stolen.default.svc.cluster.local:80", "no")
        })?;
        step("the API server dials nothing for it", || {
            let rules = json!([{ "apiGroups": [""], "apiVersions": ["v1"], "resources": ["limitranges"], "operations": ["CREATE"] }]);
            let hook = json!({ "name": "to.the.api", "admissionReviewVersions": ["v1"], "sideEffects": "None", "rules": rules, "clientConfig": { "url": "https://10.96.0.1/" } });
            kubectl.apply(&object(
                "admissionregistration.k8s.io/v1",
                "ValidatingWebhookConfiguration",
                "out",
                json!({ "webhooks": [hook] }),
            ))?;
            eventually(|| {
                let said = kubectl
                    .command("create --dry-run=server --filename=-")
                    .run_with(&object("v1", "LimitRange", "a", json!({})).to_string());
                ensure!(
                    said.is_err_and(|error| format!("{error:#}").contains("is closed to them")),
                    "it was not refused"
                );
                Ok(())
            })
        })
    })
}
