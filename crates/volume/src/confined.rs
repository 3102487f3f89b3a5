//! Opens entries without leaving their directory, and without waking a device or waiting for a pipe.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use crate::record::Attribute;

/// The kernel's limit on a list of extended attributes, and on each value.
const LONGEST_ATTRIBUTE: usize = 64 << 10;
/// It belongs to the computer, whose runtime sets it again.
const SELINUX_LABEL: &[u8] = b"security.selinux";

pub fn root(path: &Path) -> Result<OwnedFd> {
    fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Fails with `XDEV` at a mount.
pub fn open(directory: impl AsFd, name: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    fs::openat2(directory, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode, resolve)
}

/// Whatever has this name, as a handle that can only be looked at.
pub fn find(directory: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    open(directory, name, OFlags::PATH)
}

/// The very file that was found, whatever has its name by now.
pub fn reopen(found: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    fs::open(path_of(found), flags | OFlags::CLOEXEC, Mode::empty())
}

/// For the calls that take no handle. If the handle is of a link, so is the path.
pub fn path_of(handle: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd()).into()
}

/// With all that it holds. Succeeds if there is none.
pub fn remove(directory: impl AsFd, name: &[u8]) -> std::io::Result<()> {
    match fs::unlinkat(&directory, name, fs::AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => std::fs::remove_dir_all(path_of(directory).join(OsStr::from_bytes(name))),
        Err(other) => Err(other.into()),
    }
}

/// Of the names from the root to an entry, for a message.
pub fn shown(path: &[Vec<u8>]) -> String {
    format!("/{:.300}", path.join(&b'/').escape_ascii().to_string())
}

/// What has extended attributes.
#[derive(Clone, Copy)]
pub enum Handle<'a> {
    Open(BorrowedFd<'a>),
    /// From [`find`].
    Found(BorrowedFd<'a>),
}

impl Handle<'_> {
    pub fn attribute_names(self) -> Result<Vec<Vec<u8>>> {
        let mut list = Vec::with_capacity(LONGEST_ATTRIBUTE);
        let listed = match self {
            Self::Open(file) => fs::flistxattr(file, spare_capacity(&mut list)),
            Self::Found(file) => fs::listxattr(path_of(file), spare_capacity(&mut list)),
        };
        if listed != Err(Errno::NOTSUP) {
            listed?;
        }
        Ok(list.split(|byte| *byte == 0).filter(|it| !it.is_empty() && *it != SELINUX_LABEL).map(Into::into).collect())
    }

    pub fn attributes(self) -> Result<Vec<Attribute>> {
        let mut attributes = Vec::new();
        for name in self.attribute_names()? {
            let mut value = Vec::with_capacity(LONGEST_ATTRIBUTE);
            match fs::getxattr(self.path(), &*name, spare_capacity(&mut value)) {
                Err(Errno::NODATA) => {}
                read => read.map(|_| attributes.push(Attribute { name, value: value.clone() }))?,
            }
        }
        Ok(attributes)
    }

    pub fn path(self) -> PathBuf {
        let (Self::Open(file) | Self::Found(file)) = self;
        path_of(file)
    }
}
