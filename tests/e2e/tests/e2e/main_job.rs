//! The README's first commands, and what two tenants may know of each other.

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Kubectl, Run, Space, Tenant, eventually, refusal};
use berth_plan::objects::{items, name, text};
use serde_json::{Value, json};

#[test]
fn two_tenants_run_apart_and_keep_their_data() -> Result<()> {
    Space::test("main-job", |space| {
        space.berth("create other --version 1.33.4 --no-wait").run()?;
        space.berth("create demo --workers 1").run()?;
        let hello =
            format!("connect demo -- kubectl run hello --restart=Never --image={BUSYBOX} -- echo hello from a tenant");
        space.berth(&hello).run()?;
        let (demo, other) = (space.tenant("demo")?, space.tenant("other")?);
        demo.kubectl.run("wait pod/hello --for=jsonpath={.status.phase}=Succeeded --timeout=5m")?;
        assert_eq!(space.berth("connect demo -- kubectl logs hello").run()?, "hello from a tenant");
        assert_eq!(space.berth("connect demo --port-forward -- kubectl logs hello").run()?, "hello from a tenant");
        assert!(other.kubectl.run("version")?.contains("Server Version: v1.33.4"));

        demo.serve_web("web", 1)?;
        let answer =
            eventually(|| demo.kubectl.shell("deploy/web", "wget -qO- -T5 http://web.default.svc.cluster.local"))?;
        assert!(answer.starts_with("web-"), "{answer}");

        nothing_restarted(&demo)?;
        the_worker_has_brought_the_agent_along(&demo)?;
        clients_that_drop_the_server_name_get_through(space)?;
        credentials_open_only_their_own_tenant(&demo, &other)?;
        commands_report_on_them(space)?;
        the_doctor_finds_nothing_but_what_is_broken(&demo)?;
        argo_cd_can_tell_them_apart(&demo, &other)?;
        data_outlives_every_pod(&demo)?;

        space.berth("delete demo").run()?;
        space.berth("delete other").run()?;
        // The kinds with no namespace would show what other tests have made.
        let kinds = space.kubectl.run("api-resources --api-group=berth.dev --namespaced --output=name")?;
        let kinds = kinds.replace('\n', ",");
        let left =
            space.kubectl.run(&format!("get {kinds},all,secrets,pvc,configmaps,pdb,networkpolicies --output=name"))?;
        assert_eq!(left, "configmap/kube-root-ca.crt");
        Ok(())
    })
}

fn nothing_restarted(tenant: &Tenant) -> Result<()> {
    let pod = &tenant.pods("control-plane")?[0];
    let statuses =
        [items(&pod["status"]["initContainerStatuses"]), items(&pod["status"]["containerStatuses"])].concat();
    assert_eq!(statuses.iter().map(|status| &status["restartCount"]).collect::<Vec<_>>(), [0; 5]);
    Ok(())
}

fn the_worker_has_brought_the_agent_along(tenant: &Tenant) -> Result<()> {
    let pulls = tenant.kubectl.within("kube-system").list("events --field-selector=reason=Pulled")?;
    let pull = pulls.iter().find(|it| text(&it["involvedObject"]["name"]).starts_with("berth-agent"));
    ensure!(pull.is_some_and(|it| text(&it["message"]).contains("already present")), "{pull:?}");
    Ok(())
}

fn clients_that_drop_the_server_name_get_through(space: &Space) -> Result<()> {
    let client = r#"kubectl --server="$(kubectl config view --minify -o jsonpath={..server})" get pod hello -o name"#;
    assert_eq!(space.berth("connect demo -- sh -ec").arg(client).run()?, "pod/hello");

    let printed = space.berth("kubeconfig demo").output()?;
    let (kubeconfig, advice) = (String::from_utf8(printed.stdout)?, String::from_utf8(printed.stderr)?);
    let with_own_hosts = |script: &str| {
        let mut shell = std::process::Command::new("unshare");
        shell.envs(space.berth("").get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned()))));
        shell.env("KUBECONFIG", space.file("printed", &kubeconfig)?).args(["--mount", "sh", "-ec"]);
        shell
            .arg(format!(r#"mount --bind "$0" /etc/hosts; sudo() {{ "$@"; }}; {script}"#))
            .arg(space.file("hosts", "")?)
            .run()
    };
    refusal(with_own_hosts(client), "unrecognized name");
    assert!(
        with_own_hosts(&format!("{}; {client}", advice.lines().last().unwrap_or_default()))?.ends_with("pod/hello")
    );
    Ok(())
}

fn credentials_open_only_their_own_tenant(one: &Tenant, other: &Tenant) -> Result<()> {
    let config =
        |kubectl: &Kubectl| -> Result<Value> { Ok(serde_json::from_str(&kubectl.run("config view --raw -o json")?)?) };
    let management = &one.space.kubectl;
    for (holder, server) in [(one, &other.kubectl), (other, &one.kubectl), (one, management), (other, management)] {
        server.run("get namespaces")?;
        let mut crossed = config(server)?;
        crossed["users"][0]["user"] = config(&holder.kubectl)?["users"][0]["user"].take();
        let file = one.space.file("crossed", &crossed.to_string())?;
        // A client offers no certificate that the server's CAs did not sign, unless their names are alike.
        let answer = format!(
            "{:#}",
            server.with_kubeconfig(file).run("get --raw /api/v1/namespaces").expect_err("it must be refused")
        );
        assert!(answer.contains("You must be logged in") || answer.contains("system:anonymous"), "{answer}");

        let token = holder.kubectl.run("create token default")?;
        crossed["users"][0]["user"] = json!({ "token": token });
        let file = one.space.file("crossed", &crossed.to_string())?;
        refusal(server.with_kubeconfig(file).run("get --raw /api"), "You must be logged in");
    }
    Ok(())
}

fn commands_report_on_them(space: &Space) -> Result<()> {
    let table = space.berth("list").run()?;
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().take(6).collect()).collect();
    assert_eq!(
        rows[1..],
        [
            ["demo", "Ready", "UpToDate", "v1.34.3", "1/1", "1/1"],
            ["other", "Ready", "UpToDate", "v1.33.4", "1/1", "0/0"]
        ]
    );
    let listed: Value = serde_json::from_str(&space.berth("list -o json").run()?)?;
    assert_eq!(items(&listed["items"]).iter().map(name).collect::<Vec<_>>(), ["demo", "other"]);
    refusal(space.berth("describe nonesuch").run(), "there is no tenant nonesuch in namespace main-job");
    refusal(space.berth("create demo --replicas 2").run(), "exists with other settings");
    refusal(space.berth("connect demo -- sh -c").arg("exit 7").run(), "exit status: 7");
    refusal(space.lab.berth("uninstall").run(), "tenants still exist");

    let own = space.file("own-kubeconfig", "current-context: work\n")?;
    space.berth("kubeconfig demo --merge").env("KUBECONFIG", &own).env("HOME", space.path("home")).run()?;
    let merged = space.kubectl.with_kubeconfig(own);
    assert_eq!(merged.run("config current-context")?, "work");
    assert_eq!(merged.run("--context main-job/demo get nodes --output=name")?, "node/demo-worker-0");
    several_kubeconfigs_are_read_as_by_kubectl(space)
}

fn several_kubeconfigs_are_read_as_by_kubectl(space: &Space) -> Result<()> {
    let (empty, unset) = (space.file("empty", "")?, space.file("unset", "current-context: \"\"\n")?);
    let list = std::env::join_paths([&space.path("missing"), &empty, &unset, &space.kubectl.kubeconfig])?;
    let berth = |words| {
        space
            .lab
            .bare_berth(words)
            .args(["-n", space.name()])
            .env("KUBECONFIG", &list)
            .env("HOME", space.path("home"))
            .run()
    };
    let kubectl = space.kubectl.with_kubeconfig(&list);
    let before = kubectl.run("config current-context")?;
    berth("kubeconfig demo --merge")?;
    assert!(std::fs::read_to_string(empty)?.contains("main-job/demo"));
    assert_eq!(kubectl.run("config current-context")?, before);
    assert!(berth("list")?.contains("other"));
    Ok(())
}

fn the_doctor_finds_nothing_but_what_is_broken(tenant: &Tenant) -> Result<()> {
    let space = tenant.space;
    let report: Value = serde_json::from_str(&eventually(|| space.berth("doctor demo -o json").run())?)?;
    // What the probe finds depends on the computer's kernel.
    let (probed, findings): (Vec<_>, Vec<_>) =
        items(&report["findings"]).iter().partition(|it| it["check"] == "confinement");
    assert!(
        ["get a user namespace", "on management node management"].iter().any(|it| probed[0].to_string().contains(it))
    );
    let checks = |level: &str| -> Vec<_> {
        findings.iter().filter(|it| it["level"] == level).map(|it| text(&it["check"])).collect()
    };
    let management = ["storage class", "Berth", "operator", "gateway", "reachability"];
    assert_eq!(
        checks("ok"),
        [&management[..], &["tenant", "certificates", "pools", "API", "nodes", "kubelets", "tunnel"]].concat()
    );
    // The sandbox's own minor has left support, and its one node enforces no policy.
    assert_eq!(checks("warning"), ["Kubernetes", "isolation", "new tenants", "tenant"]);
    tenant.wait_for_fault("Isolated", "PoliciesNotEnforced")?;

    tenant.kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "ghost" } }))?;
    let outcome = space.berth("doctor demo").run();
    tenant.kubectl.run("delete node ghost")?;
    refusal(outcome, "not ready: ghost\n                     To fix it, see `kubectl describe node`");
    Ok(())
}

/// Argo CD makes a client-go configuration of the Secret's fields, as kubectl does of a kubeconfig's.
fn argo_cd_can_tell_them_apart(one: &Tenant, other: &Tenant) -> Result<()> {
    let server = |tenant: &Tenant| {
        let printed = tenant.space.berth("kubeconfig --argocd").arg(&tenant.name).run()?;
        tenant.space.kubectl.command("create --dry-run=server --filename=-").run_with(&printed)?;
        let fields = serde_saphyr::from_str::<Value>(&printed)?["stringData"].take();
        let tls = serde_json::from_str::<Value>(text(&fields["config"]))?["tlsClientConfig"].take();
        let cluster = json!({ "server": fields["server"], "tls-server-name": tls["serverName"], "certificate-authority-data": tls["caData"] });
        let user = json!({ "client-certificate-data": tls["certData"], "client-key-data": tls["keyData"] });
        let kubeconfig = json!({
            "clusters": [{ "name": "a", "cluster": cluster }],
            "users": [{ "name": "a", "user": user }],
            "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
            "current-context": "a",
        });
        let argo = tenant.kubectl.with_kubeconfig(tenant.space.file("argo", &kubeconfig.to_string())?);
        assert_eq!(argo.get("namespace default")?, tenant.kubectl.get("namespace default")?);
        anyhow::Ok(fields["server"].clone())
    };
    assert_ne!(server(one)?, server(other)?);
    Ok(())
}

fn data_outlives_every_pod(tenant: &Tenant) -> Result<()> {
    tenant.kubectl.run("create configmap kept --from-literal=word=harbour")?;
    let old = [tenant.pods("control-plane")?, tenant.pods("etcd")?].concat();
    tenant.space.kubectl.command("delete pods --grace-period=1").args(old.iter().map(name)).run()?;
    eventually(|| {
        ensure!(text(&tenant.kubectl.get("configmap kept")?["data"]["word"]) == "harbour");
        Ok(())
    })?;
    // The controllers and the worker carry on too.
    tenant.kubectl.run("scale deploy/web --replicas=2")?;
    tenant.kubectl.run("wait deploy/web --for=jsonpath={.status.readyReplicas}=2 --timeout=5m").map(drop)
}
