//! kubectl's commands that stream through the tunnel.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Machine, Run, Tenant, eventually};
use berth_plan::objects::{items, text};

use super::probes::Probe;

/// A command whose pipes the test holds. Killed when it is dropped.
struct Piped(Child);

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn all_kinds(tenant: &Tenant, probe: &Probe) -> Result<()> {
    assert_eq!(tenant.kubectl.run(&format!("get --raw /api/v1/nodes/{}/proxy/healthz", probe.node))?, "ok");
    let (kubectl, Probe { pod, node, .. }) = (&tenant.kubectl, probe);
    assert!(kubectl.run(&format!("logs {pod}"))?.contains(&format!("started on {node}")));
    assert_eq!(kubectl.command(&format!("exec -i {pod} -- tr a-z A-Z")).run_with("typed")?, "TYPED");

    let heard = tenant.space.file("attached", "")?;
    let mut attach = kubectl.command(&format!("attach --quiet -i {pod}"));
    let mut attached = Piped(attach.stdin(Stdio::piped()).stdout(File::create(&heard)?).spawn()?);
    writeln!(attached.0.stdin.as_mut().context("no stdin")?, "hello")?;
    eventually(|| {
        ensure!(fs::read_to_string(&heard)?.contains("heard hello"), "the attached pod has not answered");
        Ok(())
    })?;

    let content = (0..200_000).map(|number| number.to_string()).collect::<Vec<_>>().join("\n");
    let (sent, fetched) = (tenant.space.file("sent", &content)?, tenant.space.file("fetched", "")?);
    kubectl.command("cp").arg(sent).arg(format!("{pod}:/www/copy")).run()?;
    // Kubernetes itself loses the end of a slow copy when one of its pings meets a socket that has just closed.
    kubectl.command(&format!("cp --retries=2 {pod}:/www/copy")).arg(&fetched).run()?;
    assert!(fs::read_to_string(fetched)? == content);

    let (_forward, address) = kubectl.forward(pod, 8080)?;
    let mut curl = Command::new("curl");
    assert!(curl.args(["-fsS", "--noproxy", "*", &format!("http://{address}/copy")]).run()? == content);
    Ok(())
}

/// Nobody reads one exec's output. With one replica, the other streams share its session.
pub fn stall(tenant: &Tenant, machine: &Machine, probe: &Probe) -> Result<()> {
    const OFFERED_MIB: u32 = 512;
    const MOST_GROWTH_KIB: u64 = 4096;
    let (kubectl, pod) = (&tenant.kubectl, &probe.pod);
    kubectl.shell(pod, "truncate -s 4000000 /www/bulk")?;
    let fetch = format!("get --raw /api/v1/namespaces/default/pods/{pod}:8080/proxy/bulk");
    let bulk = || kubectl.run(&fetch).map(|output| assert_eq!(output.len(), 4_000_000));
    bulk()?;
    let before = memory(tenant, machine)?;

    let flood = format!("for n in $(seq {OFFERED_MIB}); do echo $n >/tmp/sent; head -c 1048576 /dev/zero; done");
    let mut exec = kubectl.command(&format!("exec {pod} -- sh -c"));
    let mut stalled = Piped(exec.arg(flood).stdout(Stdio::piped()).spawn()?);
    let sent = || Ok::<u32, anyhow::Error>(kubectl.shell(pod, "cat /tmp/sent")?.parse()?);
    let held = eventually(|| {
        let earlier = sent()?;
        std::thread::sleep(Duration::from_secs(2));
        ensure!(sent()? == earlier, "the sender is still going");
        Ok(earlier)
    })?;
    // Kernel buffers and the windows of the kubelet and the API server hold a few MiB each.
    assert!(held < OFFERED_MIB / 4, "the sender got rid of {held} MiB");

    bulk()?;
    let after = memory(tenant, machine)?;
    eprintln!("the sender stopped at {held} MiB; KiB of the agent and the server went from {before:?} to {after:?}");
    assert!(before.iter().zip(after).all(|(before, after)| after < before + MOST_GROWTH_KIB));

    // It was held up, and not cut off.
    let output = stalled.0.stdout.take().context("no stdout")?;
    let wanted = u64::from(held + 8) << 20;
    let reader =
        std::thread::spawn(move || std::io::copy(&mut std::io::Read::take(output, wanted), &mut std::io::sink()));
    eventually(|| reader.is_finished().then_some(()).context("the stalled stream does not go on"))?;
    assert_eq!(reader.join().ok().transpose()?, Some(wanted));
    Ok(())
}

/// The anonymous memory of the machine's agent and of the tunnel server, in KiB.
fn memory(tenant: &Tenant, machine: &Machine) -> Result<[u64; 2]> {
    let agents = format!("pods -l k8s-app=berth-agent --field-selector=spec.nodeName={}", machine.name);
    let agent = tenant.kubectl.within("kube-system").list(&agents)?.remove(0);
    let server = tenant.pods("control-plane")?.remove(0);
    let of = |machine: &str, statuses: &serde_json::Value, container: &str| -> Result<u64> {
        let status = items(statuses).iter().find(|it| it["name"] == container).context("no such container")?;
        let id = text(&status["containerID"]).trim_start_matches("containerd://");
        let script = format!(
            "pid=$(ctr -n k8s.io tasks ls | awk '$1 == \"{id}\" {{print $2}}'); awk '/^RssAnon/ {{print $2}}' /proc/$pid/status"
        );
        Ok(tenant.space.lab.shell(machine, &script)?.parse()?)
    };
    Ok([
        of(&machine.name, &agent["status"]["containerStatuses"], "agent")?,
        of("management", &server["status"]["containerStatuses"], "sidecar")?,
    ])
}
