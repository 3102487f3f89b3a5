//! The sandbox itself: its machines, its network, and what it does to the computer.

mod computer;

use anyhow::{Result, ensure};
use berth_e2e::{Run, berth_executable, eventually, refusal};
use berth_sandbox::Sandbox;
use serde_json::json;

use self::computer::{Computer, Lab, WORLD};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[test]
fn machines_are_added_rebooted_halted_and_removed() -> Result<()> {
    let lab = Lab::shared()?;
    lab.sandbox("machine add cycled --version 1.33")?;
    assert_eq!(lab.exec("cycled", "kubeadm version --output=short")?, "v1.33.4");
    refusal(lab.sandbox("machine add cycled"), "exists already");
    assert_eq!(lab.machine("cycled").arg("cat").run_with("through stdin")?, "through stdin");
    assert_eq!(lab.machine("cycled").args(["sh", "-c", "exit 7"]).output()?.status.code(), Some(7));
    refusal(lab.exec("cycled", "nonesuch"), "exit status: 127");
    lab.exec("cycled", "touch /root/kept")?;

    let boot_id = || lab.exec("cycled", &format!("cat {BOOT_ID}"));
    let first = boot_id()?;
    assert_ne!(first, std::fs::read_to_string(BOOT_ID)?.trim());
    // The command may be cut off by the reboot that it asks for.
    let _ = lab.exec("cycled", "systemctl reboot");
    eventually(|| {
        ensure!(boot_id()? != first, "the machine has not rebooted");
        Ok(())
    })?;

    lab.sandbox("machine halt cycled")?;
    refusal(boot_id(), "berth sandbox machine boot cycled");
    lab.sandbox("machine boot cycled")?;
    lab.exec("cycled", "test -e /root/kept")?;
    lab.exec("management", "busybox ping -c1 -W30 cycled.sandbox.local")?;
    assert_eq!(lab.exec("cycled", "systemctl is-system-running --wait")?, "running");

    lab.sandbox("machine remove cycled")?;
    refusal(boot_id(), "no machine cycled");
    refusal(lab.sandbox("machine remove management"), "berth sandbox down");
    Ok(())
}

#[test]
fn a_machine_behind_nat_reaches_only_what_it_needs() -> Result<()> {
    let lab = Lab::shared()?;
    lab.sandbox("machine add hidden --nat")?;
    assert_eq!(lab.exec("hidden", "curl -sS http://sandbox.local/v2/")?, "{}");
    assert!(lab.exec("hidden", "getent hosts a.b.gateway.sandbox.local")?.starts_with("10.77.0.10 "));

    let api = "curl -sSk --max-time 30 https://management.sandbox.local:6443/livez";
    assert_eq!(lab.exec("management", api)?, "ok");
    refusal(lab.exec("hidden", api), "Failed to connect");
    lab.exec("hidden", "busybox ping -c1 -W30 hidden.sandbox.local")?;
    refusal(lab.exec("management", "busybox ping -c1 -W1 hidden.sandbox.local"), "100% packet loss");
    lab.sandbox("machine remove hidden").map(drop)
}

/// One test, because each of its parts needs a sandbox that it may break, and a sandbox takes a while to make.
#[test]
fn soak_a_sandbox_outlasts_crashes_and_reboots_and_leaves_nothing() -> Result<()> {
    let name = format!("{}-own", Sandbox::locate()?.name());
    Sandbox::named(&name)?.with_executable(berth_executable()?).prepare(None)?;
    let mut computer = Computer::boot(&name)?;
    computer.lab.sandbox("down")?;
    let settings = computer.settings()?;

    computer.kill_up_after("2")?;
    computer.lab.sandbox("down")?;
    computer.assert_no_sandbox()?;
    computer.kill_up_after("15")?;
    computer.lab.sandbox("up")?;

    computer.lab.machine("management").args(["kubectl", "apply", "--filename=-"]).run_with(&boot_counter())?;
    let boots = |computer: &Computer, expected: &str| {
        let found = computer.lab.exec("management", "kubectl exec statefulset/counter -- cat /data/boots")?;
        ensure!(found == expected, "the volume holds {found:?}");
        Ok(())
    };
    eventually(|| boots(&computer, "boot"))?;
    join_an_older_machine(&computer.lab)?;
    open_and_close_the_uplink(&computer)?;
    assert_eq!(computer.settings()?, settings);

    computer.cut_power()?;
    let computer = Computer::boot(&name)?;
    assert!(computer.lab.sandbox("status")?.contains("stopped"));
    computer.lab.sandbox("up")?;
    eventually(|| boots(&computer, "boot\nboot"))?;
    eventually(|| computer.lab.exec("management", "kubectl get --raw=/api/v1/nodes/older/proxy/healthz"))?;

    computer.lab.exec("management", "kubectl delete statefulset/counter pvc/data-counter-0 --wait=false")?;
    eventually(|| {
        let left = computer.lab.exec("management", "ls /var/lib/sandbox-volumes")?;
        ensure!(left.is_empty(), "volume {left} outlives its claim");
        Ok(())
    })?;

    computer.lab.sandbox("down")?;
    computer.assert_no_sandbox()?;
    assert_eq!(computer.settings()?, settings);
    Ok(())
}

/// A pod that is not root, and adds a line to its volume whenever it starts.
fn boot_counter() -> String {
    let labels = json!({"app": "counter"});
    let container = json!({
        "name": "counter",
        "image": "sandbox.local/busybox",
        "command": ["sh", "-c", "echo boot >>/data/boots && sync /data/boots && exec sleep 86400"],
        // More than a small computer has.
        "resources": {"requests": {"cpu": "8"}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let user = json!({"runAsUser": 1000, "fsGroup": 1000});
    let pod = json!({"terminationGracePeriodSeconds": 1, "securityContext": user, "containers": [container]});
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let set = json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": "counter"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        },
    });
    set.to_string()
}

fn join_an_older_machine(lab: &Lab) -> Result<()> {
    lab.sandbox("machine add older --version 1.33")?;
    lab.exec("older", &lab.exec("management", "kubeadm token create --print-join-command")?)?;
    let version = "kubectl get node older --output=jsonpath={.status.nodeInfo.kubeletVersion}";
    assert_eq!(eventually(|| lab.exec("management", version))?, "v1.33.4");
    Ok(())
}

fn open_and_close_the_uplink(computer: &Computer) -> Result<()> {
    let fetch = |host: &str| {
        let words = format!("kubectl exec statefulset/counter -- timeout 20 wget -q -O- http://{host}:8080/health");
        computer.lab.exec("management", &words)
    };
    refusal(fetch(WORLD), "unreachable");
    refusal(fetch("world.test"), "bad address");

    computer.lab.sandbox("up --uplink")?;
    assert_eq!(eventually(|| fetch("world.test"))?, "OK");
    // Where slirp4netns would otherwise offer the computer's loopback address.
    refusal(fetch("10.77.1.2"), "can't connect");

    computer.lab.sandbox("up --no-uplink")?;
    refusal(fetch(WORLD), "unreachable");
    Ok(())
}
