//! Mounts, made and moved by descriptor so that no path is read twice.

use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

/// One line of `/proc/PID/mountinfo`.
pub struct Entry {
    /// The file system's `major:minor`.
    pub device: String,
    /// The directory of that file system which is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub writable: bool,
}

/// The mounts that a process sees: `self`, or its id.
pub fn table(process: impl Display) -> io::Result<Vec<Entry>> {
    Ok(parse(&std::fs::read(format!("/proc/{process}/mountinfo"))?))
}

/// The cgroup2 mounts among them.
pub fn cgroup2(process: impl Display) -> impl Iterator<Item = Entry> {
    table(process).into_iter().flatten().filter(|mount| mount.kind == "cgroup2")
}

pub fn parse(table: &[u8]) -> Vec<Entry> {
    let entry = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ').skip(2);
        let (device, root, point) = (fields.next()?, unescape(fields.next()?), unescape(fields.next()?));
        let writable = fields.next()?.starts_with(b"rw");
        let kind = fields.skip_while(|field| *field != b"-").nth(1)?;
        let text = |field| String::from_utf8_lossy(field).into_owned();
        Some(Entry { device: text(device), root, point, kind: text(kind), writable })
    };
    table.split(|&byte| byte == b'\n').filter_map(entry).collect()
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// A handle on what lies at `path`, itself if it is a symlink. No symlink on the way is followed.
pub fn locate(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// A new file system, not yet attached anywhere.
pub fn create(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(key, value) in options {
        mount::fsconfig_set_string(&context, key, value)?;
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NOSUID)?)
}

/// A copy of the tree of mounts at `source`, not yet attached anywhere.
pub fn copy(source: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(mount::open_tree(source, "", flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?)
}

/// Attaches a tree over what lies at `point`.
pub fn attach(tree: impl AsFd, point: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", locate(point)?, "", flags)?)
}

/// Adds restrictions to a mount and, if `recursive`, to all below it.
pub fn restrict(tree: impl AsFd, restrictions: MountAttrFlags, recursive: bool) -> io::Result<()> {
    let attributes =
        libc::mount_attr { attr_set: restrictions.bits().into(), attr_clr: 0, propagation: 0, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (tree, size) = (tree.as_fd().as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the kernel reads an empty string, and `size` bytes of `attributes`.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), flags, &raw const attributes, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
