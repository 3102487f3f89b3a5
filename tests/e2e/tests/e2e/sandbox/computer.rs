//! A computer that a test may crash, and the sandbox on it.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use berth_e2e::{PATIENCE, Run, berth_executable, eventually};
use berth_sandbox::{NAME_VARIABLE, Sandbox, cached_coredns, cached_system};

/// From a range that is kept for documentation. It exists only on the test's own [`Computer`].
pub const WORLD: &str = "192.0.2.1";

/// A sandbox, through the command line.
pub struct Lab {
    name: String,
    berth: PathBuf,
    /// The process whose namespaces commands run in, if not this one.
    within: Option<String>,
}

impl Lab {
    pub fn shared() -> Result<Self> {
        let sandbox = Sandbox::locate()?.with_executable(berth_executable()?);
        sandbox.ensure_up()?;
        Ok(Self { name: sandbox.name().into(), berth: berth_executable()?, within: None })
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

    pub fn sandbox(&self, words: &str) -> Result<String> {
        self.command().arg(&self.berth).arg("sandbox").args(words.split_whitespace()).run()
    }

    pub fn machine(&self, name: &str) -> Command {
        let mut command = self.command();
        command.arg(&self.berth).args(["sandbox", "exec", name, "--"]);
        command
    }

    pub fn exec(&self, machine: &str, words: &str) -> Result<String> {
        self.machine(machine).args(words.split_whitespace()).run()
    }
}

/// This computer's disk, with processes, mounts and a network of its own. All of those end when the test does.
///
/// Its network is only a loopback interface, where a DNS and web server stands for the world.
pub struct Computer {
    pub lab: Lab,
    power: Child,
    _files: tempfile::TempDir,
}

impl Computer {
    pub fn boot(sandbox: &str) -> Result<Self> {
        let mut power = as_root("sh");
        power.args(["-c", "echo $$ && exec \"$@\"", "sh", "unshare", "--net", "--mount-proc", "--pid", "--kill-child"]);
        power.arg(cached_system().join("usr/bin/catatonit")).args(["--", "sh", "-c", "echo on && read -r off"]);
        let mut power = power.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(power.stdout.take().context("no stdout")?).lines().take(2);
        let lines: Vec<_> = lines.collect::<Result<_, _>>()?;
        ensure!(lines.len() == 2, "cannot make namespaces");
        let lab = Lab { name: sandbox.into(), berth: berth_executable()?, within: Some(lines[0].clone()) };

        let files = tempfile::tempdir()?;
        let (resolver, corefile) = (files.path().join("resolv.conf"), files.path().join("Corefile"));
        std::fs::write(&resolver, "nameserver 127.0.0.1\n")?;
        std::fs::write(&corefile, format!(". {{\nhealth :8080\nhosts /dev/null {{\n{WORLD} world.test\n}}\n}}\n"))?;
        lab.command().args(["mount", "--types=tmpfs", "tmpfs", "/run"]).run()?;
        match std::fs::canonicalize("/etc/resolv.conf")? {
            real if real.starts_with("/run") => lab.command().args(["install", "-D"]).args([resolver, real]).run(),
            real => lab.command().args(["mount", "--bind"]).args([resolver, real]).run(),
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
        self.lab.command().arg("chroot").arg(cached_system()).args(words.split_whitespace()).run()
    }

    /// Interfaces, routes, firewall rules, and the sysctls that Kubernetes likes to change.
    pub fn settings(&self) -> Result<[String; 4]> {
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
            self.lab.command().arg("cat").args(sysctls.map(|name| format!("/proc/sys/{name}"))).run()?,
        ])
    }

    /// What follows must hold wherever that cuts it short.
    pub fn kill_up_after(&self, seconds: &str) -> Result<()> {
        let mut up = self.lab.command();
        up.args(["timeout", "--signal=KILL", seconds]).arg(&self.lab.berth).args(["sandbox", "up"]);
        Ok(up.output().map(drop)?)
    }

    pub fn assert_no_sandbox(&self) -> Result<()> {
        let name = &self.lab.name;
        let read = |words: &[&str]| self.lab.command().args(words).run();
        assert!(!Path::new("/var/lib/berth-sandbox").join(name).exists());
        assert_eq!(read(&["ls", "/run"])?.lines().find(|it| it.starts_with("berth")), None);
        assert_eq!(read(&["find", "/sys/fs/cgroup", "-maxdepth", "2", "-name", &format!("berth-sandbox-{name}")])?, "");
        assert!(!read(&["cat", "/proc/self/mounts"])?.contains(&format!("berth-sandbox/{name}/")));
        assert_eq!(self.debian("ss --no-header --tcp --listening src 127.0.0.1")?, "");
        Ok(())
    }

    pub fn cut_power(&mut self) -> Result<()> {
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

fn as_root(program: &str) -> Command {
    use std::os::unix::fs::MetadataExt;
    if Path::new("/proc/self").metadata().is_ok_and(|it| it.uid() == 0) {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg(format!("--preserve-env={NAME_VARIABLE}")).arg(program);
    command
}
