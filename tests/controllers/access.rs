//! The shipped roles, and the certificates that the operator signs for those who have them.

use anyhow::{Context, Result, ensure};
use berth_pki::{Certificate, Request};
use berth_plan::objects::text;
use berth_plan::render::secret;
use berth_testkit::{Kubectl, Namespace, Run, eventually, refusal};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::claims::make_spare_ready;
use crate::{berth, test};

/// A user of that name, with that ClusterRole in the namespace.
pub fn with_role(space: &Namespace, user: &str, role: &str) -> Result<Kubectl> {
    space.kubectl.run(&format!("create rolebinding {user} --clusterrole={role} --user={user}"))?;
    let kubectl = space.kubectl.acting_as(user, &[], space.path(user))?;
    eventually(|| kubectl.run("auth can-i get tenantclaims")).map(|_| kubectl)
}

/// The user, the groups and the minutes left of a kubeconfig's certificate.
pub fn identity(kubeconfig: &str) -> Result<String> {
    let config: Value = serde_saphyr::from_str(kubeconfig)?;
    let pem =
        secret::decode(&config["users"][0]["user"]["client-certificate-data"]).context("it has no certificate")?;
    let Certificate { common_name, groups, not_after, .. } = Certificate::parse(&String::from_utf8(pem)?)?;
    let hours = (not_after.duration_since(Timestamp::now()).as_mins() + 30) / 60;
    Ok(format!("{common_name} {} {hours}h", Vec::from_iter(groups).join(",")))
}

#[test]
fn a_certificate_has_its_askers_name_and_no_more_than_their_role() -> Result<()> {
    test("access", |space| {
        space.apply("TenantCluster", "demo", &json!({}))?;
        let (editor, viewer) = (with_role(space, "ada", "berth-edit")?, with_role(space, "bo", "berth-view")?);
        let issued = |user: &Kubectl, flags: &str| identity(&berth(user, &format!("kubeconfig demo {flags}")).run()?);
        assert_eq!(issued(&editor, "")?, "management:ada berth:admins 24h");
        assert_eq!(issued(&editor, "--role editor --ttl 3h")?, "management:ada berth:editors 3h");
        assert_eq!(issued(&editor, "--user cy --group a")?, "cy a 1h");
        assert_eq!(issued(&viewer, "")?, "management:bo berth:viewers 24h");
        refusal(issued(&editor, "--user cy --group system:masters"), "cannot be empty or system:masters");
        refusal(issued(&editor, "--user management:bo"), "cannot begin with management:");
        for mark in ["label tc demo berth.dev/spare-of=ci", "annotate tc demo berth.dev/drill=1"] {
            refusal(editor.run(mark), "only Berth sets");
        }
        let on_a_node = json!({ "storage": { "etcd": { "volume": { "hostPath": { "path": "/etc", "node": "a" } } } } });
        let pool = json!({ "apiVersion": "berth.dev/v1alpha1", "kind": "TenantPool", "metadata": { "name": "a" }, "spec": { "template": { "spec": on_a_node } } });
        refusal(editor.apply(&pool), "takes the right to create pods");
        for flags in ["--role editor", "--role admin", "--user cy"] {
            refusal(issued(&viewer, flags), "you lack the verb connect on tenantclusters/");
        }
        refusal(issued(&with_role(space, "watcher", "view")?, ""), "you may not connect to tenant demo");
        assert_eq!(issued(&with_role(space, "owner", "admin")?, "")?, "management:owner berth:admins 24h");
        let stored = secret::read(&space.kubectl.get("secret demo-kubeconfig")?, "value").context("it has no value")?;
        assert_eq!(identity(&stored)?, "kubernetes-admin berth:admins 8760h");

        let spec = json!({ "cluster": "demo", "user": "ada", "role": "viewer", "request": Request::create("x", "system:masters")?.0 });
        let request = json!({ "apiVersion": "berth.dev/v1alpha1", "kind": "AccessRequest", "metadata": { "name": "own" }, "spec": spec });
        refusal(viewer.apply(&request), "names the user ada, and you are bo");
        editor.apply(&request)?;
        let signed = editor.wait_until("accessrequest own", &["Ready"])?;
        assert_eq!(
            Certificate::parse(text(&signed["status"]["access"]["certificate"]))?.groups,
            ["berth:viewers".to_owned()].into()
        );

        let selector = json!({ "matchLabels": { "kubernetes.io/metadata.name": space.name() } });
        space.apply(
            "TenantPolicy",
            "access",
            &json!({ "namespaceSelector": selector, "limits": { "accessTTL": "2h" } }),
        )?;
        space.kubectl.wait_until("tenantpolicy access", &["Ready"])?;
        assert_eq!(issued(&editor, "--ttl 100h")?, "management:ada berth:admins 2h");
        for user in ["ada", "owner"] {
            refusal(
                space.kubectl.run(&format!("auth can-i create operations.berth.dev --as={user}")),
                "exit status: 1",
            );
        }
        space.kubectl.run("delete tc demo --timeout=4m")?;
        space.kubectl.wait_until_gone("accessrequests")
    })
}

#[test]
fn a_merged_kubeconfig_renews_itself_until_the_right_is_lost() -> Result<()> {
    test("renewal", |space| {
        space.apply("TenantCluster", "demo", &json!({}))?;
        let user = with_role(space, "ada", "berth-edit")?;
        berth(&user, "kubeconfig demo --merge").env("HOME", space.path("home")).run()?;
        user.run("config use-context renewal/demo")?;
        let exec = serde_json::from_str::<Value>(&user.run("config view --minify --output=json")?)?["users"][0]["user"]
            ["exec"]
            .take();
        let arguments: Vec<String> = serde_json::from_value(exec["args"].clone())?;
        let credential = || {
            let mut command = std::process::Command::new(text(&exec["command"]));
            command
                .args(&arguments)
                .env("NO_PROXY", "*")
                .env(text(&exec["env"][0]["name"]), text(&exec["env"][0]["value"]));
            anyhow::Ok(serde_json::from_str::<Value>(&command.run()?)?)
        };
        let cache = arguments.iter().find_map(|it| it.strip_prefix("--cache=")).context("it has no cache")?;
        let let_it_end = |mut credential: Value| {
            credential["status"]["expirationTimestamp"] = json!(Timestamp::now());
            std::fs::write(cache, credential.to_string())
        };
        let first = credential()?;
        assert!(
            Certificate::parse(text(&first["status"]["clientCertificateData"]))?
                .not_after
                .duration_since(Timestamp::now())
                .as_mins()
                <= 60
        );
        assert_eq!((credential()?, space.kubectl.list("accessrequests")?.len()), (first.clone(), 1));
        let_it_end(first.clone())?;
        let second = credential()?;
        assert_ne!(second["status"]["clientKeyData"], first["status"]["clientKeyData"]);
        space.kubectl.run("delete rolebinding ada")?;
        eventually(|| {
            let_it_end(second.clone())?;
            ensure!(credential().is_err_and(|it| it.to_string().contains("you may not connect")));
            Ok(())
        })
    })
}

#[test]
fn a_job_opens_the_tenant_that_it_claims_and_no_other() -> Result<()> {
    test("jobs", |space| {
        space.apply("TenantPool", "ci", &json!({ "template": {} }))?;
        let (job, other) = (with_role(space, "job", "berth-claim")?, with_role(space, "other", "berth-claim")?);
        let tenant = make_spare_ready(&space.kubectl)?;
        berth(&job, "claim ci --name run-1 --ttl 2h --save-kubeconfig").arg(space.path("config")).run()?;
        // Neither run may withdraw the claim that has the name.
        let taken = berth(&job, "claim ci --name run-1").run().map_err(|error| format!("{error:#}"));
        assert!(taken.as_ref().is_err_and(|why| why.trim_end().ends_with("already exists")), "{taken:?}");
        refusal(berth(&job, "claim ci --name Run_2").run(), "Run_2");
        assert_eq!(identity(&std::fs::read_to_string(space.path("config"))?)?, "management:job berth:admins 2h");
        let claim = "tenantclaim run-1";
        assert!(!other.get(claim)?.to_string().contains("PRIVATE"));
        // Also another run of the same job, which has the same name.
        for user in [&job, &other] {
            refusal(berth(user, "kubeconfig").arg(&tenant).run(), "forbidden");
            refusal(user.get(&format!("secret {tenant}-kubeconfig")), "forbidden");
            refusal(user.patch(claim, &json!({ "spec": { "holder": null } })), "forbidden");
        }
        refusal(other.run(&format!("delete {claim} --wait=false")), "this claim is held by job");
        job.run(&format!("delete {claim} --wait=false")).map(drop)
    })
}
