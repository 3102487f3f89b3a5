//! Gives the container what a kubelet expects of a machine, without changing the computer that it runs on.

use std::fs;
use std::path::Path;

use anyhow::Context;
use berth_api::roles::{WORKER_IMAGE_DIRECTORY, WORKER_STATE_DIRECTORY};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::capacity::Capacity;
use super::cgroups;
use crate::files;

const STAND_INS: &str = "/run/berth/stand-ins";
/// The kernel takes no higher limit.
const MOST_PROCESSES: u32 = 1 << 22;
const NONE: Option<&str> = None;

/// The kubelet writes these unless it reads these values, and no namespace confines them.
const COMPUTER_WIDE: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

pub fn prepare(max_processes: u32, is_confined: bool) -> anyhow::Result<Capacity> {
    // Private first, so that the shared mounts that pods need have no peer outside the container.
    propagate(MsFlags::MS_PRIVATE)?;
    cgroups::enter(is_confined)?;
    // It is read-only in a container that is not privileged, and no mount of its own in one that is.
    let _ = mount(NONE, "/proc/sys", NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND, NONE);
    let capacity = Capacity::read()?;
    if is_confined {
        // As many again as the pods may have, for the kubelet, containerd and its shims.
        cgroups::limit_processes_and_cgroups(max_processes.saturating_mul(2).min(MOST_PROCESSES))?;
    }
    for (path, contents) in capacity.stand_ins()? {
        cover(Path::new(path), &contents)?;
    }
    for (setting, value) in COMPUTER_WIDE {
        mask(setting, value)?;
    }
    // The kubelet takes this for the machine's capacity, and makes it the limit of the cgroup that holds all pods.
    mask("kernel/pid_max", &max_processes.to_string())?;
    // Each start of the container is a boot, and each pod a machine.
    mask("kernel/random/boot_id", &random_uuid()?)?;
    let state = Path::new(WORKER_STATE_DIRECTORY);
    let kept_id = state.join("berth/machine-id");
    if !kept_id.exists() {
        files::replace(&kept_id, &(random_uuid()?.replace('-', "") + "\n"))?;
    }
    files::replace("/etc/machine-id", &fs::read_to_string(kept_id)?)?;

    // Logs of pods then outlast a restart of the container, as the pods' records do.
    let logs = state.join("berth/log");
    fs::create_dir_all(&logs).and_then(|()| fs::create_dir_all("/var/log")).context("cannot make the log directory")?;
    bind(&logs, Path::new("/var/log"))?;

    if !Path::new("/dev/kmsg").exists() {
        mknod("/dev/kmsg", SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, makedev(1, 11))
            .or_else(|_| std::os::unix::fs::symlink("/dev/null", "/dev/kmsg"))
            .context("cannot make /dev/kmsg")?;
    }
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot turn on IP forwarding")?;
    // Absent where IPv6 is off.
    let _ = fs::write("/proc/sys/net/ipv6/conf/all/forwarding", "1");
    propagate(MsFlags::MS_SHARED)?;
    Ok(capacity)
}

/// In a user namespace, overlays mark deleted files in another way, so what was unpacked for one kind of worker would
/// be wrong for the other.
pub fn drop_images_of_another_kind(is_confined: bool) -> anyhow::Result<()> {
    let (images, mark) = (Path::new(WORKER_IMAGE_DIRECTORY), Path::new(WORKER_IMAGE_DIRECTORY).join("berth-confined"));
    if mark.exists() == is_confined {
        return Ok(());
    }
    for path in fs::read_dir(images).into_iter().flatten().flatten().map(|it| it.path()).filter(|it| it.is_dir()) {
        fs::remove_dir_all(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    if is_confined { files::replace(mark, "") } else { files::remove(mark) }
}

/// Whether an overlay can be mounted on containerd's disk. It cannot on another overlay, nor on what Kata shares.
pub fn has_overlays() -> anyhow::Result<bool> {
    let trial = Path::new(WORKER_IMAGE_DIRECTORY).join("berth-trial");
    let [lower, upper, work, merged] = ["lower", "upper", "work", "merged"].map(|name| trial.join(name));
    for directory in [&lower, &upper, &work, &merged] {
        fs::create_dir_all(directory).with_context(|| format!("cannot make {}", directory.display()))?;
    }
    let options = format!("lowerdir={},upperdir={},workdir={}", lower.display(), upper.display(), work.display());
    let works = mount(Some("overlay"), &merged, Some("overlay"), MsFlags::empty(), Some(&*options)).is_ok();
    if works {
        umount(&merged).context("cannot unmount an overlay")?;
    }
    fs::remove_dir_all(&trial).with_context(|| format!("cannot remove {}", trial.display()))?;
    Ok(works)
}

fn propagate(kind: MsFlags) -> anyhow::Result<()> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | kind, NONE).context("cannot change the propagation of mounts")
}

fn mask(setting: &str, value: &str) -> anyhow::Result<()> {
    cover(&Path::new("/proc/sys").join(setting), &format!("{value}\n"))
}

fn cover(real: &Path, contents: &str) -> anyhow::Result<()> {
    if !real.exists() {
        return Ok(());
    }
    let stand_in = Path::new(STAND_INS).join(real.strip_prefix("/")?);
    files::replace(&stand_in, contents)?;
    bind(&stand_in, real)
}

fn bind(source: &Path, target: &Path) -> anyhow::Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)
        .with_context(|| format!("cannot cover {}", target.display()))
}

fn random_uuid() -> anyhow::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/uuid").context("cannot get a random id")?.trim().to_owned())
}
