//! Puts the layers in place.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags;

use super::{HOME, Layer, Layers, View};
use crate::sys::account::Account;
use crate::sys::mounts::{attach, copy, create, locate, restrict};
use crate::trust;

const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const INERT: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
/// Where the files of evalguard's making lie, to be mounted from.
const STAGE: &str = "/run/evalguard/files";
/// Entries of /proc that tell of the host's memory and keys.
const PRIVATE_IN_PROC: &[&str] =
    &["kcore", "keys", "kmsg", "kpagecgroup", "kpagecount", "kpageflags", "timer_list", "vmallocinfo"];

struct Builder {
    view: View,
    /// Each mounted layer, with a handle if it is a directory of evalguard's making.
    placed: BTreeMap<PathBuf, Option<OwnedFd>>,
    staged: usize,
}

pub fn build(layers: Layers, user: &Account, home_links: &[(PathBuf, PathBuf)], ca: &str) -> Result<View> {
    // The host's trees are copied while they are still as the host has them.
    let mut trees = BTreeMap::new();
    for (path, layer) in &layers.0 {
        trees.insert(path, tree(layer).with_context(|| format!("cannot prepare {path:?} for the job"))?);
    }
    restrict(locate(Path::new("/"))?, READ_ONLY | INERT, true)
        .context("cannot make the host's files read-only")?;

    // Files come last: they are made in the new /run, and nothing lies below them.
    let mut builder = Builder { view: View::default(), placed: BTreeMap::new(), staged: 0 };
    let is_file = |layer: &Layer| matches!(layer, Layer::File(_) | Layer::Sealed { directory: false });
    let (files, others): (Vec<_>, Vec<_>) = layers.0.iter().partition(|(_, layer)| is_file(layer));
    for (path, layer) in others.into_iter().chain(files) {
        let tree = trees.remove(path).flatten();
        builder.place(path, layer, tree).with_context(|| format!("cannot mount {path:?} for the job"))?;
    }
    builder.guard_proc(user.uid == 0).context("cannot protect the job's /proc")?;
    furnish_home(user, home_links, ca).context("cannot make the job's home")?;

    for (path, layer) in &layers.0 {
        if let (Layer::Empty | Layer::Sealed { .. }, Some(Some(tree))) = (layer, builder.placed.get(path)) {
            restrict(tree, READ_ONLY, false)?;
        }
    }
    Ok(builder.view)
}

fn tree(layer: &Layer) -> Result<Option<OwnedFd>> {
    let memory = |mode| create("tmpfs", &[("mode", mode)]);
    let (tree, restrictions) = match layer {
        Layer::Share { source, write: true } => (copy(source)?, INERT),
        Layer::Share { source, write: false } => (copy(source)?, INERT | READ_ONLY),
        // A device on a read-only mount can be written, but its owner and mode cannot.
        Layer::Device(source) => (copy(source)?, READ_ONLY),
        Layer::Empty => (memory("755")?, INERT),
        Layer::Sealed { directory: true } => (memory("0")?, INERT),
        Layer::Scratch => (memory("1777")?, INERT),
        Layer::Proc => (create("proc", &[])?, INERT),
        Layer::Terminals => {
            (create("devpts", &[("ptmxmode", "666"), ("mode", "620"), ("max", "512")])?, READ_ONLY)
        }
        Layer::Cgroup => (create("cgroup2", &[])?, INERT | READ_ONLY),
        Layer::File(_) | Layer::Sealed { directory: false } | Layer::Link(_) => return Ok(None),
    };
    restrict(&tree, restrictions, true)?;
    Ok(Some(tree))
}

impl Builder {
    fn place(&mut self, path: &Path, layer: &Layer, tree: Option<OwnedFd>) -> Result<()> {
        let tree = match (layer, tree) {
            (_, Some(tree)) => tree,
            (Layer::Link(target), _) => {
                if let Some((holder, rest)) = self.clear_way(path)? {
                    rustix::fs::symlinkat(target, holder, rest)?;
                }
                return Ok(());
            }
            (Layer::File(contents), _) => self.stage(contents, 0o444)?,
            _ => self.stage(&[], 0)?,
        };
        let kind = FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode);
        if let Some((holder, rest)) = self.clear_way(path)? {
            let point = if kind.is_dir() { make_directory(holder, rest) } else { make_file(holder, rest) };
            point.context("cannot make its mount point")?;
        }
        attach(&tree, path)?;

        let writable = matches!(
            layer,
            Layer::Share { write: true, .. }
                | Layer::Device(_)
                | Layer::Scratch
                | Layer::Proc
                | Layer::Terminals
        );
        if writable && !kind.is_symlink() {
            self.view.writable.push(tree.try_clone()?);
        }
        let ours = matches!(layer, Layer::Empty | Layer::Scratch | Layer::Sealed { directory: true });
        self.placed.insert(path.to_owned(), ours.then_some(tree));
        Ok(())
    }

    /// If `path` falls in a directory of evalguard's making, makes its parents there and returns
    /// that directory with the rest of the path. Nothing is ever made among the host's files.
    fn clear_way<'a>(&self, path: &'a Path) -> Result<Option<(&OwnedFd, &'a Path)>> {
        let holder = path.ancestors().skip(1).find_map(|place| Some((place, self.placed.get(place)?)));
        let Some((place, Some(holder))) = holder else { return Ok(None) };
        let rest = path.strip_prefix(place)?;
        let mut parent = PathBuf::new();
        for part in rest.parent().into_iter().flatten() {
            parent.push(part);
            make_directory(holder, &parent)?;
        }
        Ok(Some((holder, rest)))
    }

    fn stage(&mut self, contents: &[u8], mode: u32) -> Result<OwnedFd> {
        self.staged += 1;
        let path = Path::new(STAGE).join(self.staged.to_string());
        let (holder, rest) = self.clear_way(&path)?.context("the host has no /run")?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(holder, rest, flags, Mode::from_bits_truncate(mode))?);
        file.write_all(contents)?;
        let tree = copy(&file)?;
        restrict(&tree, READ_ONLY, false)?;
        Ok(tree)
    }

    /// uid 0 owns the kernel's settings in /proc, and needs no capability to write them.
    fn guard_proc(&mut self, root: bool) -> Result<()> {
        for entry in fs::read_dir("/proc")? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if PRIVATE_IN_PROC.contains(&name.as_str()) && (root || name == "keys") {
                attach(self.stage(&[], 0)?, &entry.path())?;
            } else if (root || name == "sys")
                && name.parse::<u32>().is_err()
                && !entry.file_type()?.is_symlink()
            {
                let tree = copy(locate(&entry.path())?)?;
                restrict(&tree, READ_ONLY, true)?;
                attach(tree, &entry.path())?;
            }
        }
        Ok(())
    }
}

fn make_directory(holder: &OwnedFd, path: &Path) -> Result<(), Errno> {
    match rustix::fs::mkdirat(holder, path, Mode::from_bits_truncate(0o755)) {
        Err(Errno::EXIST) => Ok(()),
        made => made,
    }
}

fn make_file(holder: &OwnedFd, path: &Path) -> Result<(), Errno> {
    rustix::fs::mknodat(holder, path, FileType::RegularFile, Mode::empty(), 0)
}

fn furnish_home(user: &Account, links: &[(PathBuf, PathBuf)], ca: &str) -> Result<()> {
    let home = Path::new(HOME);
    let database = Path::new(trust::NSS_DATABASE);
    let mut places = vec![database];
    fs::create_dir_all(home.join(database).with_file_name(""))?;
    fs::write(home.join(database), trust::nss_database(ca)?)?;
    // No link lies below another, so nothing here is made through one.
    for (place, target) in links.iter().filter(|(place, _)| !database.starts_with(place)) {
        fs::create_dir_all(home.join(place).with_file_name(""))?;
        symlink(target, home.join(place))?;
        places.push(place);
    }
    for place in places.into_iter().flat_map(Path::ancestors) {
        lchown(home.join(place), Some(user.uid), Some(user.gid))?;
    }
    Ok(rustix::fs::chmod(home, Mode::RWXU)?)
}
