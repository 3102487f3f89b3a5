//! Project quotas on real XFS and ext4. Not every kernel has them, so the test starts itself again in User-mode Linux.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_e2e::Run;
use berth_volume::{Filler, Pass, Scanner, quota};

const IS_INSIDE: &str = "BERTH_IN_USER_MODE_LINUX";
/// Root may pass a quota of ext4 with the capability that is dropped here, as it is in a container.
const INIT: &str = r"#!/bin/sh
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc; mount -t tmpfs tmpfs /run; cd /run; mkdir xfs ext4 plain
for module in quota_tree quota_v2; do insmod /usr/lib/uml/modules/*/kernel/fs/quota/$module.ko; done
mount -o prjquota /dev/ubda xfs && mount -o prjquota /dev/ubdb ext4 && mount /dev/ubdc plain &&
  setpriv --bounding-set=-sys_resource TEST
echo o >/proc/sysrq-trigger; sleep 30";

#[test]
fn soak_a_write_beyond_a_volumes_size_fails_where_there_are_project_quotas() -> Result<()> {
    if std::env::var_os(IS_INSIDE).is_some() {
        return ["/run/xfs", "/run/ext4"]
            .into_iter()
            .try_for_each(|claim| check(claim.as_ref()))
            .and_then(|()| check_plain());
    }
    let home = tempfile::tempdir()?;
    let (thread, program) = (std::thread::current(), std::env::current_exe()?);
    let words = [program.to_str(), Some("--exact"), thread.name()];
    let test = shlex::try_join(words.into_iter().collect::<Option<Vec<_>>>().context("the test has no name")?)?;
    let init = home.path().join("init");
    fs::write(&init, INIT.replace("TEST", &test))?;
    fs::set_permissions(&init, fs::Permissions::from_mode(0o755))?;

    let mut kernel = Command::new("setsid");
    kernel.args([
        "--wait",
        "timeout",
        "5m",
        "linux.uml",
        "mem=512M",
        "rootfstype=hostfs",
        "ro",
        "quiet",
        "con=null",
        "con0=null,fd:1",
    ]);
    kernel.args([
        format!("init={}", init.display()),
        format!("uml_dir={}", home.path().display()),
        format!("{IS_INSIDE}=1"),
    ]);
    for (number, format) in ["mkfs.xfs -q", "mkfs.ext4 -q -O quota,project", "mkfs.ext4 -q"].iter().enumerate() {
        let (disk, mut words) = (home.path().join(number.to_string()), format.split(' '));
        File::create(&disk)?.set_len(320 << 20)?;
        Command::new(words.next().unwrap_or_default()).args(words).arg(&disk).run()?;
        kernel.arg(format!("ubd{number}={}", disk.display()));
    }
    let console = kernel.run()?;
    ensure!(console.contains("1 passed"), "{console}");
    Ok(())
}

/// How many more MiB fit, up to 32.
fn room(directory: &Path) -> Result<usize> {
    let (mut file, mebibyte) = (tempfile::tempfile_in(directory)?, vec![1; 1 << 20]);
    Ok((0..32).take_while(|_| file.write_all(&mebibyte).and_then(|()| file.sync_all()).is_ok()).count())
}

fn volume(directory: &Path, mebibytes: u64) -> Result<()> {
    let draft = directory.with_extension("draft");
    fs::create_dir(&draft)?;
    quota::enclose(&draft)?;
    quota::limit(&draft, mebibytes)?;
    Ok(fs::rename(draft, directory)?)
}

fn check(claim: &Path) -> Result<()> {
    let [small, large, old, restored] = ["small", "large", "old", "restored"].map(|name| claim.join(name));
    let has_room = |directory: &Path, mebibytes: usize| {
        // Directories and the file system's own records count too.
        let found = room(directory)?;
        ensure!((mebibytes - 1..=mebibytes).contains(&found), "{} has room for {found} MiB", directory.display());
        Ok(())
    };
    volume(&small, 4)?;
    volume(&large, 16)?;
    fs::create_dir(large.join("inner"))?;
    fs::write(large.join("inner/file"), vec![1; 6 << 20])?;
    has_room(&large.join("inner"), 10)?;
    has_room(&small, 4)?;
    volume(&claim.join("grown"), 4)?;
    quota::limit(&claim.join("grown"), 8)?;
    has_room(&claim.join("grown"), 8)?;

    // What a restore writes counts, once the volume has its size.
    let mut filler = Filler::new(&restored)?;
    Scanner::new(&format!("pvc-{:036}", 1), &large, claim)?.pass(Pass::Frozen, &mut |record| filler.add(record))?;
    quota::limit(&restored, 12)?;
    has_room(&restored, 6)?;

    // One that had files before there were quotas is only measured.
    fs::create_dir(&old)?;
    quota::limit(&old, 4)?;
    ensure!(room(&old)? == 32, "a directory that is no project has a limit");

    // A claim that is itself a project keeps its limit.
    let outer = claim.join("outer");
    volume(&outer, 4)?;
    volume(&outer.join("volume"), 16)?;
    has_room(&outer.join("volume"), 4)
}

fn check_plain() -> Result<()> {
    for directory in ["/run/plain/volume", "/run/volume"].map(Path::new) {
        volume(directory, 4)?;
        ensure!(room(directory)? == 32, "{} has a limit", directory.display());
    }
    Ok(())
}
