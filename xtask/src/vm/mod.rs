//! `cargo xtask test --vm`: Berth on a stock Debian computer with cgroup v2, whatever this one has.
//!
//! The machine has no network card. Its disk holds `berth`, the sandbox's cache and this program, which systemd starts
//! as `xtask guest` and which gives its verdict on the serial console.

mod disk;
pub mod guest;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use berth_api::roles::LEAST_SEND_BUFFER;

use crate::programs::{self, Need, as_root, step};

const NEEDS: [Need; 3] =
    [("qemu-system-x86_64", "qemu-system-x86"), ("mke2fs", "e2fsprogs"), ("mmdebstrap", "mmdebstrap")];
/// Emulation in software is slow, and gives way to all other work.
const DEADLINE: &str = "4h";

pub fn run() -> Result<()> {
    programs::install(&NEEDS)?;
    let berth = programs::release()?;
    programs::run(Command::new(&berth).args(["sandbox", "prepare"]))?;
    let outcome = step("The virtual machine's disk", || disk::build(&berth));
    let outcome = outcome.and_then(|()| step("The virtual machine", boot));
    outcome.and(disk::remove())
}

fn boot() -> Result<()> {
    let kernel_arguments = format!(
        "root=/dev/vda rw console=ttyS0 quiet panic=-1 systemd.show_status=false systemd.default_timeout_start_sec=0 \
         systemd.run=\"{} guest\" systemd.run_success_action=poweroff-immediate \
         systemd.run_failure_action=poweroff-immediate \
         sysctl.net.core.wmem_default={LEAST_SEND_BUFFER} sysctl.net.core.wmem_max={LEAST_SEND_BUFFER}",
        disk::XTASK
    );
    let mut qemu = as_root("timeout");
    qemu.args(["--foreground", DEADLINE, "nice", "qemu-system-x86_64", "-nodefaults", "-no-reboot"]);
    qemu.args(["-nic", "none", "-display", "none", "-serial", "stdio", "-m", "6G", "-device", "virtio-rng-pci"]);
    if has_kvm() {
        qemu.args(["-accel", "kvm", "-cpu", "host", "-smp", "2"]);
    } else {
        // The guest's clock counts instructions, so no timeout of Kubernetes fires because this computer is busy.
        qemu.args(["-accel", "tcg", "-icount", "shift=0,sleep=off", "-rtc", "clock=vm"]);
    }
    qemu.arg("-drive").arg(format!("file={},format=raw,if=virtio,cache=unsafe", disk::IMAGE));
    qemu.arg("-kernel").arg(disk::in_system("/vmlinuz")).arg("-initrd").arg(disk::in_system("/initrd.img"));
    qemu.arg("-append").arg(kernel_arguments);

    let mut child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let mut passed = false;
    for line in BufReader::new(child.stdout.take().context("QEMU has no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line.ends_with(guest::PASSED);
        // Escape sequences of the guest would reset this terminal.
        eprintln!("vm: {}", line.replace(char::is_control, " "));
    }
    let status = child.wait()?;
    ensure!(status.code() != Some(124), "the virtual machine did not finish within {DEADLINE}");
    ensure!(status.success(), "QEMU failed ({status})");
    ensure!(passed, "a check failed in the virtual machine; its console is above");
    Ok(())
}

/// The device alone is not enough: some computers have it without the processor's support.
fn has_kvm() -> bool {
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    std::path::Path::new("/dev/kvm").exists()
        && processors.split_whitespace().any(|flag| ["vmx", "svm"].contains(&flag))
}
