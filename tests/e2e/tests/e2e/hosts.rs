//! Three machines, one behind NAT, through their whole life as Hosts.

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, Machine, Run, Space, Tenant, eventually, refusal, step};
use berth_plan::objects::{name, text};
use serde_json::{Value, json};

const MACHINES: [(&str, &str); 3] = [("metal-1", "--nat"), ("metal-2", ""), ("metal-3", "")];
/// Where a tenant's keys, containers and volumes could be.
const PLACES: &str = "/etc /var/lib /var/log /opt /run/containerd";

#[test]
fn hosts_are_enrolled_claimed_replaced_and_cleaned() -> Result<()> {
    Space::test("hosts", |space| {
        forget(space)?;
        for tenant in ["a", "b"] {
            space.apply("TenantCluster", tenant, &json!({}))?;
        }
        let machines = MACHINES.map(|(name, flags)| Machine::add(space.lab, name, flags));
        let machines = machines.into_iter().collect::<Result<Vec<_>>>()?;
        let (a, b) = (space.tenant("a")?, space.tenant("b")?);
        step("bad tokens", || bad_tokens_are_refused(space, &machines))?;
        step("an unapproved host", || an_unapproved_host_learns_nothing(&a, &machines[0]))?;
        step("an update", || an_older_agent_replaces_itself(space, &machines[0]))?;
        step("a join that is cut short", || a_join_outlasts_the_agent_and_the_operator(&a, &machines[0]))?;
        step("a move to another tenant", || a_host_moves_and_takes_nothing_along(&a, &b, &machines[0]))?;
        step("a race", || two_pools_race_for_the_last_host(space, &machines[1]))?;
        step("a repair", || a_halted_host_is_replaced_and_cleaned_later(&b, &machines))?;
        step("a deletion", || deleting_a_host_revokes_it(space, &machines[0]))?;
        space.berth("delete a").run()?;
        space.berth("delete b").run()?;
        forget(space).map(drop)
    })
}

fn forget(space: &Space) -> Result<String> {
    space.kubectl.command("delete hosts --ignore-not-found --timeout=5m").args(MACHINES.map(|(name, _)| name)).run()
}

fn line(space: &Space, flags: &str) -> Result<String> {
    space.berth(&format!("host enroll-command {flags}")).run()
}

fn pool(space: &Space, tenant: &str, replicas: u32) -> Result<()> {
    let node = json!({ "labels": { "node-role.kubernetes.io/metal": "" }, "taints": [{ "key": "metal", "effect": "PreferNoSchedule" }] });
    let hosts =
        json!({ "selector": { "matchLabels": { "host.berth.dev/arch": "amd64" } }, "repair": { "after": "10s" } });
    space.apply("WorkerPool", tenant, &json!({ "cluster": tenant, "replicas": replicas, "node": node, "hosts": hosts }))
}

fn wait_for_phase(space: &Space, host: &str, phase: &str) -> Result<Value> {
    eventually(|| {
        let host = space.kubectl.get(&format!("host {host}"))?;
        ensure!(
            host["status"]["phase"] == phase && host["status"]["inventory"].is_object(),
            "{}",
            host["status"]["conditions"]
        );
        Ok(host)
    })
}

fn bad_tokens_are_refused(space: &Space, machines: &[Machine]) -> Result<()> {
    let (brief, single) = (line(space, "--ttl 1s")?, line(space, "--label rack=one")?);
    let token =
        |line: &str| Some(line.split_once(r#""token":""#)?.1.get(..23)?.to_owned()).filter(|it| it.contains('.'));
    let own = token(&single.replace('\\', "")).context("the line has no token")?;
    let foreign = format!("{}.{}", &own[..6], "a".repeat(16));
    refusal(machines[0].shell(&single.replace(&own, &foreign)), "the token is not one of this Berth's");
    refusal(machines[0].shell(&brief), "the token expired");
    refusal(machines[0].shell(&single.replace("echo \"", "echo \"0")), "sha256sum");
    refusal(line(space, "--label no!=way"), "metadata.labels");
    assert_eq!(space.kubectl.run("get host metal-1 --ignore-not-found")?, "");

    machines[0].shell(&single)?;
    refusal(machines[1].shell(&single), "the token is used up");
    let clone = format!("busybox hostname metal-1; trap 'busybox hostname metal-2' EXIT; {}", line(space, "")?);
    refusal(machines[1].shell(&clone), "another machine has enrolled as metal-1");
    Ok(())
}

fn an_unapproved_host_learns_nothing(tenant: &Tenant, machine: &Machine) -> Result<()> {
    let space = tenant.space;
    let host = wait_for_phase(space, "metal-1", "Pending")?;
    assert_eq!([&host["metadata"]["labels"]["rack"], &host["spec"]["grantedTo"][0]], ["one", "hosts"]);
    assert!(text(&host["status"]["inventory"]["runtime"]).starts_with("containerd 2."));
    pool(space, "a", 1)?;
    let message = space.kubectl.wait_for_fault("workerpool a", "Ready", "TooFewHosts")?;
    assert!(message.starts_with("0 of 1 hosts") && message.ends_with("1 not approved"), "{message}");
    let own = "--cert /var/lib/berth-host/host.crt --key /var/lib/berth-host/host.key";
    let server = "--connect-to ::10.77.0.10:30443 https://hosts.berth.internal/sync";
    refusal(machine.shell(&format!("curl -fsSk -d '{{}}' {server}")), "403");
    let orders = machine.shell(&format!(
        "systemctl stop berth-host; curl -fsSk {own} -d '{{}}' {server}; systemctl start berth-host"
    ))?;
    assert_eq!(serde_json::from_str::<Value>(&orders)?["task"], Value::Null);
    Ok(())
}

fn an_older_agent_replaces_itself(space: &Space, machine: &Machine) -> Result<()> {
    let (current, older) = (machine.shell("ls /opt/berth/agents")?, "0".repeat(64));
    let unit = "/etc/systemd/system/berth-host.service";
    // An agent that starts between the move and the edit would remove the build.
    machine.shell(&format!(
        "systemctl stop berth-host; cd /opt/berth/agents; mv {current} {older}; sed -i s/{current}/{older}/g {unit}
         systemctl daemon-reload; systemctl start berth-host"
    ))?;
    eventually(|| {
        let (left, host) = (machine.shell("ls /opt/berth/agents")?, space.kubectl.get("host metal-1")?);
        ensure!(left == current && host["status"]["inventory"]["agent"] == current, "it has {left}");
        Ok(())
    })
}

fn a_join_outlasts_the_agent_and_the_operator(tenant: &Tenant, machine: &Machine) -> Result<()> {
    let space = tenant.space;
    space.kubectl.wait_until("host metal-1", &["Healthy"])?;
    space.berth("host approve metal-1").run()?;
    machine.shell("timeout 280 sh -c 'until pgrep -f \"kubeadm [j]oin\"; do sleep 0.05; done'; systemctl kill --signal=KILL berth-host")?;
    space.lab.kill_operator()?;
    space.kubectl.wait_until("workerpool a", &["Ready"])?;
    let node = tenant.kubectl.get("node metal-1")?;
    assert_eq!(
        [&node["metadata"]["labels"]["node-role.kubernetes.io/metal"], &node["spec"]["taints"][0]["key"]],
        ["", "metal"]
    );
    wait_for_phase(space, "metal-1", "Joined")?;
    tenant.kubectl.within("kube-system").wait_until_gone("secrets --field-selector=type=bootstrap.kubernetes.io/token")
}

fn a_host_moves_and_takes_nothing_along(a: &Tenant, b: &Tenant, machine: &Machine) -> Result<()> {
    let (space, word) = (a.space, "heirloom-of-tenant-a");
    let mounts = json!([{ "name": "scratch", "mountPath": "/scratch" }]);
    let script = format!("echo {word} | tee /scratch/file /layer; sleep 1d");
    let container =
        json!({ "name": "main", "image": BUSYBOX, "command": ["sh", "-c", script], "volumeMounts": mounts });
    let spec = json!({ "containers": [container], "volumes": [{ "name": "scratch", "emptyDir": {} }], "tolerations": [{ "operator": "Exists" }] });
    // A drain leaves a DaemonSet's pods alone, so only the cleaning can remove this one.
    let labels = json!({ "app": "stayer" });
    let spec = json!({ "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": spec } });
    a.kubectl.apply(
        &json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "name": "stayer" }, "spec": spec }),
    )?;
    assert_eq!(eventually(|| a.kubectl.shell("daemonset/stayer", "cat /scratch/file"))?, word);
    let version = || anyhow::Ok(space.kubectl.get("host metal-1")?["metadata"]["resourceVersion"].take());
    let (at_rest, since) = (version()?, std::time::Instant::now());

    // Of the signature: two CAs that were made in the same second share other lines.
    let ca_line = machine.shell("tail -n 3 /etc/kubernetes/pki/ca.crt | head -n 1")?;
    let key_line = machine.shell("tail -n 3 /var/lib/kubelet/pki/kubelet-client-current.pem | head -n 1")?;
    let traces =
        || machine.shell(&format!("grep -rlsF -D skip -e {word} -e '{ca_line}' -e '{key_line}' {PLACES} || true"));
    assert!(traces()?.lines().count() >= 4, "{}", traces()?);
    // Two heartbeats, in which a pool that is paused gives nothing back.
    a.edit(&json!({ "paused": true }))?;
    space.kubectl.wait_until("workerpool a", &["Paused"])?;
    pool(space, "a", 0)?;
    std::thread::sleep(std::time::Duration::from_secs(45).saturating_sub(since.elapsed()));
    assert_eq!(version()?, at_rest);

    pool(space, "b", 1)?;
    assert!(space.kubectl.wait_for_fault("workerpool b", "Ready", "TooFewHosts")?.ends_with("1 in another pool"));
    a.edit(&json!({ "paused": false }))?;
    space.kubectl.wait_until("workerpool b", &["Ready"])?;
    b.serve_web("web", 1)?;
    assert_eq!(a.kubectl.run("get nodes --output=name")?, "");
    assert_eq!(traces()?, "");
    assert_eq!(machine.shell("pgrep -fc 'tee /scratch/[f]ile' || true; grep -c berth.internal /etc/hosts")?, "0\n1");
    Ok(())
}

fn two_pools_race_for_the_last_host(space: &Space, machine: &Machine) -> Result<()> {
    pool(space, "a", 1)?;
    pool(space, "b", 2)?;
    machine.shell(&line(space, "--approve")?)?;
    let winner = text(&wait_for_phase(space, "metal-2", "Joined")?["spec"]["binding"]["pool"]).to_owned();
    let loser = if winner == "a" { "b" } else { "a" };
    space.kubectl.wait_until(&format!("workerpool {winner}"), &["Ready"])?;
    assert!(
        space
            .kubectl
            .wait_for_fault(&format!("workerpool {loser}"), "Ready", "TooFewHosts")?
            .contains("in another pool")
    );
    assert!(!space.tenant(loser)?.kubectl.list("nodes")?.iter().any(|node| name(node) == "metal-2"));
    space.kubectl.run("delete workerpool a --timeout=5m")?;
    space.kubectl.wait_until("workerpool b", &["Ready"]).map(drop)
}

fn a_halted_host_is_replaced_and_cleaned_later(tenant: &Tenant, machines: &[Machine]) -> Result<()> {
    let space = tenant.space;
    let user_data: Value = serde_saphyr::from_str(&line(space, "--approve --cloud-init")?)?;
    machines[2].shell(text(&user_data["runcmd"][0]))?;
    space.kubectl.wait_until("host metal-3", &["Ready"])?;
    space.lab.bare_berth("sandbox machine halt metal-2").run()?;
    wait_for_phase(space, "metal-3", "Joined")?;
    space.kubectl.wait_until("workerpool b", &["Ready"])?;
    assert_eq!(wait_for_phase(space, "metal-2", "Cleaning")?["spec"]["binding"]["pool"], "b");

    space.lab.bare_berth("sandbox machine boot metal-2").run()?;
    assert_eq!(wait_for_phase(space, "metal-2", "Free")?["spec"]["usedBy"], "hosts");
    space.berth("host approve metal-2").run()?;
    assert_eq!(space.kubectl.get("host metal-2")?["spec"]["usedBy"], Value::Null);
    assert_eq!(
        machines[1].shell("find /etc/kubernetes /var/lib/kubelet -type f; iptables-save | grep KUBE || true")?,
        ""
    );
    assert_eq!(tenant.kubectl.run("get nodes --output=name")?, "node/metal-1\nnode/metal-3");
    Ok(())
}

fn deleting_a_host_revokes_it(space: &Space, machine: &Machine) -> Result<()> {
    pool(space, "b", 1)?;
    space.kubectl.run("delete host metal-1 --timeout=5m")?;
    assert_eq!(machine.shell("find /etc/kubernetes -type f")?, "");
    eventually(|| machine.shell("journalctl -u berth-host | grep 'there is no Host metal-1'")).map(drop)
}
