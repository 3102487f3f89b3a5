//! Project quotas, with which XFS and ext4 refuse a write beyond a volume's size.
//!
//! A volume's project follows from the inode of its directory. So it differs from all others on the file system, also
//! those of other workers, and lasts through a rename.

#![allow(unsafe_code, reason = "no crate sets a project's quota through a descriptor")]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};

use crate::confined;

/// Admins and kubelets count their projects up from far below.
const FIRST_PROJECT: u32 = 1 << 31;
/// `QCMD(Q_SETQUOTA, PRJQUOTA)`
const SET_PROJECT_QUOTA: libc::c_uint = 0x8000_0802;
const GET_ATTRIBUTES: libc::Ioctl = libc::_IOR::<Attributes>(b'X' as u32, 31);
const SET_ATTRIBUTES: libc::Ioctl = libc::_IOW::<Attributes>(b'X' as u32, 32);
/// `FS_XFLAG_PROJINHERIT`
const PASSES_ON_ITS_PROJECT: u32 = 0x200;

/// The kernel's `fsxattr`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    flags: u32,
    extents: [u32; 2],
    project: u32,
    rest: [u32; 3],
}

/// Makes a directory a project with no limit, if its file system has project quotas that this process may set.
///
/// It must be empty, since a file cannot be renamed into a directory of another project.
pub fn enclose(directory: &Path) -> Result<()> {
    let enclose = || {
        let (handle, project) = open(directory)?;
        // In a project already, it would escape the limit on the whole claim.
        let Some(mut attributes) = attributes(&handle).ok().filter(|it| it.project == 0) else { return Ok(()) };
        // This also ends the limit of an erased directory that had the same inode.
        if set_limit(&handle, project, 0).is_err() {
            return Ok(());
        }
        (attributes.project, attributes.flags) = (project, attributes.flags | PASSES_ON_ITS_PROJECT);
        // SAFETY: the call reads one live `fsxattr`, and keeps nothing.
        checked(unsafe { libc::ioctl(handle.as_raw_fd(), SET_ATTRIBUTES, &raw const attributes) }.into())
    };
    enclose().with_context(|| format!("cannot give {} a project quota", directory.display()))
}

/// Does nothing for a directory that [`enclose`] has not made a project.
pub fn limit(directory: &Path, mebibytes: u64) -> Result<()> {
    let limit = || {
        let (handle, project) = open(directory)?;
        let is_enclosed = attributes(&handle).is_ok_and(|it| it.project == project);
        if is_enclosed { set_limit(&handle, project, mebibytes) } else { Ok(()) }
    };
    limit().with_context(|| format!("cannot set the quota of {}", directory.display()))
}

/// With its project. That is never read from the directory, whose owner could have named any other.
fn open(directory: &Path) -> io::Result<(OwnedFd, u32)> {
    let handle = confined::root(directory)?;
    let number = rustix::fs::fstat(&handle)?.st_ino % u64::from(FIRST_PROJECT - 1);
    Ok((handle, FIRST_PROJECT + u32::try_from(number).unwrap_or_default()))
}

fn attributes(directory: &OwnedFd) -> io::Result<Attributes> {
    let mut attributes = Attributes::default();
    // SAFETY: the call writes one live `fsxattr`, and keeps nothing.
    checked(unsafe { libc::ioctl(directory.as_raw_fd(), GET_ATTRIBUTES, &raw mut attributes) }.into())?;
    Ok(attributes)
}

/// 0 is no limit.
fn set_limit(file_system: &OwnedFd, project: u32, mebibytes: u64) -> io::Result<()> {
    // SAFETY: it has only numbers.
    let unset: libc::dqblk = unsafe { std::mem::zeroed() };
    // The kernel counts in KiB, and then in bytes.
    let quota = libc::dqblk { dqb_bhardlimit: mebibytes.min(1 << 40) << 10, dqb_valid: libc::QIF_BLIMITS, ..unset };
    // SAFETY: the call reads one live `if_dqblk`, and keeps nothing.
    checked(unsafe {
        libc::syscall(libc::SYS_quotactl_fd, file_system.as_raw_fd(), SET_PROJECT_QUOTA, project, &raw const quota)
    })
}

fn checked(outcome: libc::c_long) -> io::Result<()> {
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
