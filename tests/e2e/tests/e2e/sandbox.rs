//! The sandbox itself: its machines, its network, and what it does to the computer.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_sandbox::{NAME_VARIABLE, Sandbox, cached_coredns, cached_system};
use serde_json::json;

/// For one command or one wait.
const PATIENCE: Duration = Duration::from_mins(8);
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// From a range that is kept for documentation. It exists only on the test's own [`Computer`].
const WORLD: &str = "192.0.2.1";

#[test]
fn machines_are_added_rebooted_halted_and_removed() -> Result<()> {
    let lab = Lab::shared()?;
    lab.sandbox("machine add cycled --version 1.33")?;
    assert_eq!(lab.exec("cycled", "kubeadm version --output=short")?, "v1.33.4");
    assert!(refusal(lab.sandbox("machine add cycled")).contains("exists already"));
    assert_eq!(finish(lab.machine("cycled").arg("cat"), "through stdin")?, "through stdin");
    assert_eq!(lab.machine("cycled").args(["sh", "-c", "exit 7"]).output()?.status.code(), Some(7));
    assert!(refusal(lab.exec("cycled", "nonesuch")).contains("exit status: 127"));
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
    assert!(refusal(boot_id()).contains("berth sandbox machine boot cycled"));
    lab.sandbox("machine boot cycled")?;
    lab.exec("cycled", "test -e /root/kept")?;
    lab.exec("management", "busybox ping -c1 -W30 cycled.sandbox.local")?;
    assert_eq!(lab.exec("cycled", "systemctl is-system-running --wait")?, "running");

    lab.sandbox("machine remove cycled")?;
    assert!(refusal(boot_id()).contains("no machine cycled"));
    assert!(refusal(lab.sandbox("machine remove management")).contains("berth sandbox down"));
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
    assert!(refusal(lab.exec("hidden", api)).contains("Failed to connect"));
    lab.exec("hidden", "busybox ping -c1 -W30 hidden.sandbox.local")?;
    assert!(refusal(lab.exec("management", "busybox ping -c1 -W1 hidden.sandbox.local")).contains("100% packet loss"));
    lab.sandbox("machine remove hidden").map(drop)
}

/// One test, because each of its parts needs a sandbox that it may break, and a sandbox takes a while to make.
#[test]
fn a_sandbox_outlasts_crashes_and_reboots_and_leaves_nothing() -> Result<()> {
    let name = format!("{}-own", Sandbox::locate()?.name());
    Sandbox::named(&name)?.with_executable(berth()?).prepare()?;
    let mut computer = Computer::boot(&name)?;
    computer.lab.sandbox("down")?;
    let settings = computer.settings()?;

    computer.kill_up_after("2")?;
    computer.lab.sandbox("down")?;
    computer.assert_no_sandbox()?;
    computer.kill_up_after("15")?;
    computer.lab.sandbox("up")?;

    finish(computer.lab.machine("management").args(["kubectl", "apply", "--filename=-"]), &boot_counter())?;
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
    assert!(refusal(fetch(WORLD)).contains("unreachable"));
    assert!(refusal(fetch("world.test")).contains("bad address"));

    computer.lab.sandbox("up --uplink")?;
    assert_eq!(eventually(|| fetch("world.test"))?, "OK");
    // Where slirp4netns would otherwise offer the computer's loopback address.
    assert!(refusal(fetch("10.77.1.2")).contains("can't connect"));

    computer.lab.sandbox("up --no-uplink")?;
    assert!(refusal(fetch(WORLD)).contains("unreachable"));
    Ok(())
}

/// A sandbox, through the command line.
struct Lab {
    name: String,
    berth: PathBuf,
    /// The process whose namespaces commands run in, if not this one.
    within: Option<String>,
}

impl Lab {
    fn shared() -> Result<Self> {
        let sandbox = Sandbox::locate()?.with_executable(berth()?);
        sandbox.ensure_up()?;
        Ok(Self { name: sandbox.name().into(), berth: berth()?, within: None })
    }

    fn command(&self) -> Command {
        let mut command = self.within.as_ref().map_or_else(|| Command::new("timeout"), |_| as_root("timeout"));
        command.env(NAME_VARIABLE, &self.name).args(["--foreground", &PATIENCE.as_secs().to_string()]);
        if let Some(holder) = &self.within {
            let kinds = [("net", "net"), ("mount", "mnt"), ("pid", "pid_for_children")];
            command.arg("nsenter").args(kinds.map(|(flag, file)| format!("--{flag}=/proc/{holder}/ns/{file}")));
        }
        command
    }

    fn sandbox(&self, words: &str) -> Result<String> {
        finish(self.command().arg(&self.berth).arg("sandbox").args(words.split_whitespace()), "")
    }

    fn machine(&self, name: &str) -> Command {
        let mut command = self.command();
        command.arg(&self.berth).args(["sandbox", "exec", name, "--"]);
        command
    }

    fn exec(&self, machine: &str, words: &str) -> Result<String> {
        finish(self.machine(machine).args(words.split_whitespace()), "")
    }
}

/// This computer's disk, with processes, mounts and a network of its own. All of those end when the test does.
///
/// Its network is only a loopback interface, where a DNS and web server stands for the world.
struct Computer {
    lab: Lab,
    power: Child,
    _files: tempfile::TempDir,
}

impl Computer {
    fn boot(sandbox: &str) -> Result<Self> {
        let mut power = as_root("sh");
        power.args(["-c", "echo $$ && exec \"$@\"", "sh", "unshare", "--net", "--mount-proc", "--pid", "--kill-child"]);
        power.arg(cached_system().join("usr/bin/catatonit")).args(["--", "sh", "-c", "echo on && read -r off"]);
        let mut power = power.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(power.stdout.take().context("no stdout")?).lines().take(2);
        let lines: Vec<_> = lines.collect::<Result<_, _>>()?;
        ensure!(lines.len() == 2, "cannot make namespaces");
        let lab = Lab { name: sandbox.into(), berth: berth()?, within: Some(lines[0].clone()) };

        let files = tempfile::tempdir()?;
        let (resolver, corefile) = (files.path().join("resolv.conf"), files.path().join("Corefile"));
        std::fs::write(&resolver, "nameserver 127.0.0.1\n")?;
        std::fs::write(&corefile, format!(". {{\nhealth :8080\nhosts /dev/null {{\n{WORLD} world.test\n}}\n}}\n"))?;
        finish(lab.command().args(["mount", "--types=tmpfs", "tmpfs", "/run"]), "")?;
        match std::fs::canonicalize("/etc/resolv.conf")? {
            real if real.starts_with("/run") => {
                finish(lab.command().args(["install", "-D"]).args([resolver, real]), "")
            }
            real => finish(lab.command().args(["mount", "--bind"]).args([resolver, real]), ""),
        }?;
        let computer = Self { lab, power, _files: files };
        computer.debian("ip link set lo up")?;
        computer.debian(&format!("ip address add {WORLD} dev lo"))?;
        let mut world = computer.lab.command();
        world.args(["setsid", "--fork"]).arg(cached_coredns().join("usr/bin/coredns")).arg("-conf").arg(corefile);
        ensure!(world.stdout(Stdio::null()).stderr(Stdio::null()).status()?.success(), "cannot start the server");
        eventually(|| computer.debian(&format!("curl -sS --noproxy * http://{WORLD}:8080/health")))?;
        Ok(computer)
    }

    /// Runs a program of the sandbox's Debian, which this computer may lack.
    fn debian(&self, words: &str) -> Result<String> {
        finish(self.lab.command().arg("chroot").arg(cached_system()).args(words.split_whitespace()), "")
    }

    /// Interfaces, routes, firewall rules, and the sysctls that Kubernetes likes to change.
    fn settings(&self) -> Result<[String; 4]> {
        let sysctls = [
            "kernel/keys/root_maxkeys",
            "kernel/panic",
            "kernel/panic_on_oops",
            "net/ipv4/conf/all/route_localnet",
            "net/ipv4/ip_forward",
            "vm/overcommit_memory",
        ];
        Ok([
            self.debian("ip -brief address")?,
            self.debian("ip route show table all")?,
            self.debian("nft list ruleset")?,
            finish(self.lab.command().arg("cat").args(sysctls.map(|name| format!("/proc/sys/{name}"))), "")?,
        ])
    }

    /// What follows must hold wherever that cuts it short.
    fn kill_up_after(&self, seconds: &str) -> Result<()> {
        let mut up = self.lab.command();
        up.args(["timeout", "--signal=KILL", seconds]).arg(&self.lab.berth).args(["sandbox", "up"]);
        Ok(up.output().map(drop)?)
    }

    fn assert_no_sandbox(&self) -> Result<()> {
        let name = &self.lab.name;
        let read = |words: &[&str]| finish(self.lab.command().args(words), "");
        assert!(!Path::new("/var/lib/berth-sandbox").join(name).exists());
        assert_eq!(read(&["ls", "/run"])?.lines().find(|it| it.starts_with("berth")), None);
        assert_eq!(read(&["find", "/sys/fs/cgroup", "-maxdepth", "2", "-name", &format!("berth-sandbox-{name}")])?, "");
        assert!(!read(&["cat", "/proc/self/mounts"])?.contains(&format!("berth-sandbox/{name}/")));
        assert_eq!(self.debian("ss --no-header --tcp --listening src 127.0.0.1")?, "");
        Ok(())
    }

    fn cut_power(&mut self) -> Result<()> {
        drop(self.power.stdin.take());
        eventually(|| self.power.try_wait()?.context("the computer is still on")).map(drop)
    }
}

impl Drop for Computer {
    fn drop(&mut self) {
        if self.power.stdin.is_some() {
            let _ = self.lab.sandbox("down");
            let _ = self.cut_power();
        }
    }
}

fn berth() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.parent().context("the tests are in no directory")?.with_file_name("berth"))
}

fn as_root(program: &str) -> Command {
    use std::os::unix::fs::MetadataExt;
    if Path::new("/proc/self").metadata().is_ok_and(|it| it.uid() == 0) {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg(format!("--preserve-env={NAME_VARIABLE}")).arg(program);
    command
}

/// Its stdout, trimmed. An error has all that it printed.
fn finish(command: &mut Command, input: &str) -> Result<String> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().context("no stdin")?.write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{command:?} failed ({}):\n{stdout}{stderr}", output.status);
    Ok(stdout.trim().to_owned())
}

#[track_caller]
fn refusal(outcome: Result<String>) -> String {
    let error = outcome.expect_err("it should have failed").to_string();
    eprintln!("as expected, {error}");
    error
}

fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(_) if started.elapsed() < PATIENCE / 2 => std::thread::sleep(Duration::from_millis(500)),
            outcome => return outcome,
        }
    }
}
