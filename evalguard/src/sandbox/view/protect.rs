//! Keeps keys, logs, policies and credential files from the job, by whichever path it comes.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Layer, Layers};
use crate::sys::account::Account;
use crate::sys::mounts::{self, Entry};

/// What only root can read on most systems, and so a job with uid 0 could.
const ROOTS_SECRETS: &[&str] = &[
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/krb5.keytab",
    "/etc/kubernetes",
    "/etc/letsencrypt",
    "/etc/pki/tls/private",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/ssh/ssh_host_ecdsa_key",
    "/etc/ssh/ssh_host_ed25519_key",
    "/etc/ssh/ssh_host_rsa_key",
    "/etc/ssl/private",
    "/var/backups",
    "/var/lib/cloud",
    "/var/lib/containerd",
    "/var/lib/docker",
    "/var/lib/evalguard",
    "/var/lib/kubelet",
];
/// File systems that lead to the host's processes and kernel objects, wherever they are mounted.
const KERNELS: &[&str] =
    &["bpf", "cgroup", "cgroup2", "debugfs", "devpts", "mqueue", "nsfs", "proc", "securityfs", "tracefs"];
/// As many symlinks as the kernel follows.
const MOST_LINKS: usize = 40;

/// The way that the kernel takes along a path.
pub struct Trail {
    /// Each directory entry passed, with its target if it is a symlink.
    steps: Vec<(PathBuf, Option<PathBuf>)>,
    /// Where it leads, if anywhere.
    pub end: Option<PathBuf>,
}

impl Trail {
    pub fn of(path: &Path) -> Self {
        let mut trail = Self { steps: Vec::new(), end: None };
        trail.end = trail.walk("/".into(), path);
        trail
    }

    pub fn links(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.steps.iter().filter_map(|(step, target)| Some((step.as_path(), target.as_deref()?)))
    }

    fn walk(&mut self, mut here: PathBuf, path: &Path) -> Option<PathBuf> {
        for part in path.components() {
            match part {
                Component::ParentDir => drop(here.pop()),
                Component::RootDir => here = "/".into(),
                Component::Normal(name) => {
                    let step = here.join(name);
                    let is_link = fs::symlink_metadata(&step).ok()?.is_symlink();
                    let target = if is_link { Some(fs::read_link(&step).ok()?) } else { None };
                    self.steps.push((step.clone(), target.clone()));
                    here = match target {
                        Some(_) if self.links().count() > MOST_LINKS => return None,
                        Some(target) => self.walk(here, &target)?,
                        None => step,
                    };
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(here)
    }
}

pub struct Targets {
    /// Each path to be sealed, and whether it is a directory.
    sealed: Vec<(PathBuf, bool)>,
    /// The entries on the way to them, which must stay where they are.
    steps: Vec<PathBuf>,
    /// evalguard itself, which root will run again.
    program: PathBuf,
    table: Vec<Entry>,
}

impl Targets {
    /// These directories, and the other paths at which bind mounts show them whole.
    pub fn with_aliases(&self, directories: &[PathBuf]) -> Vec<PathBuf> {
        let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let mut paths = Vec::new();
        for directory in directories {
            paths.extend(
                aliases(&self.table, directory)
                    .into_iter()
                    .filter(|alias| identity(alias) == identity(directory)),
            );
        }
        paths
    }
}

pub fn survey(protected: &[PathBuf], user: &Account) -> Result<Targets> {
    let table = mounts::table("self").context("cannot read the table of mounts")?;
    let program = std::env::current_exe()?;
    let steps = program.ancestors().map(Path::to_owned).collect();
    let mut targets = Targets { sealed: Vec::new(), steps, program, table: Vec::new() };
    let roots = ROOTS_SECRETS.iter().filter(|_| user.uid == 0).map(Path::new);
    for path in protected.iter().map(PathBuf::as_path).chain(roots) {
        let trail = Trail::of(path);
        let Some(end) = trail.end else { continue };
        let found = fs::metadata(&end)?;
        if !found.is_file() && !found.is_dir() {
            continue;
        }
        let open = found.uid() == user.uid || found.mode() & 0o022 != 0;
        ensure!(
            found.is_dir() || found.nlink() == 1 || !open || !protected.iter().any(|listed| listed == path),
            "{path:?} has other hard links, through which the job could reach it: make it a copy of its own"
        );
        targets.steps.extend(trail.steps.into_iter().map(|(step, _)| step));
        for alias in aliases(&table, &end) {
            // An alias may lie under a later mount.
            if let Ok(there) = fs::symlink_metadata(&alias)
                && (alias == end || there.dev() == found.dev())
            {
                targets.steps.extend(alias.ancestors().map(Path::to_owned));
                targets.sealed.push((alias, there.is_dir()));
            }
        }
    }
    for entry in table.iter().filter(|entry| KERNELS.contains(&entry.kind.as_str())) {
        // In a container, the console is a bind mount of a terminal.
        if let Some(found) =
            fs::symlink_metadata(&entry.point).ok().filter(|found| !found.file_type().is_char_device())
        {
            targets.sealed.push((entry.point.clone(), found.is_dir()));
        }
    }
    Ok(Targets { table, ..targets })
}

/// Every path at which bind mounts show `path`, or a part of it.
fn aliases(table: &[Entry], path: &Path) -> Vec<PathBuf> {
    // `join` would end a file's path with a slash.
    let below = |base: &Path, rest: &Path| base.components().chain(rest.components()).collect::<PathBuf>();
    let mut paths = vec![path.to_owned()];
    let holders = table.iter().filter_map(|entry| Some((entry, path.strip_prefix(&entry.point).ok()?)));
    if let Some((holder, rest)) = holders.max_by_key(|(entry, _)| entry.point.components().count()) {
        let inner = below(&holder.root, rest);
        for entry in table.iter().filter(|entry| entry.device == holder.device) {
            match inner.strip_prefix(&entry.root) {
                Ok(rest) => paths.push(below(&entry.point, rest)),
                Err(_) if entry.root.starts_with(&inner) => paths.push(entry.point.clone()),
                Err(_) => {}
            }
        }
    }
    paths
}

/// A seal goes when its file is replaced. So the read-only directories that hold a credential, or the
/// link to it, show the job only the entries that they had at the start.
pub fn hold_directories(layers: &mut Layers, file: &Path, user: &Account) {
    let resolved = file.canonicalize().ok();
    let parents = [Some(file), resolved.as_deref()].into_iter().flatten().filter_map(Path::parent);
    for directory in parents.flat_map(Path::canonicalize) {
        let Ok(found) = fs::metadata(&directory) else { continue };
        let class = match found.uid() == user.uid {
            true => 6,
            false if found.gid() == user.gid || user.groups.contains(&found.gid()) => 3,
            false => 0,
        };
        // The stand-in is open to all, which must give the job nothing new.
        let open = (found.mode() >> class) & 0o5 == 0o5;
        if !open || !layers.shows(&directory) || layers.writes(&directory) || directory.parent().is_none() {
            continue;
        }
        layers.put(&directory, Layer::Empty);
        for entry in super::toolchains::entries(&directory) {
            let shared = || mounts::locate(&entry).map(|source| Layer::Share { source, write: false });
            if let Ok(layer) = fs::read_link(&entry).map(Layer::Link).or_else(|_| shared()) {
                layers.0.entry(entry).or_insert(layer);
            }
        }
    }
}

/// Seals the targets, whatever else the layers say.
pub fn apply(layers: &mut Layers, targets: &Targets) {
    for (path, directory) in &targets.sealed {
        let before = layers.0.len();
        let shown = layers.shows(path);
        layers.0.retain(|place, layer| {
            !place.starts_with(path) || !matches!(layer, Layer::Share { .. } | Layer::Device(_))
        });
        if shown || layers.0.len() < before {
            layers.0.retain(|place, _| !place.starts_with(path));
            layers.put(path, Layer::Sealed { directory: *directory });
        }
    }
    // A mount point can be neither renamed nor removed, so each step becomes one.
    for step in &targets.steps {
        if layers.writes(step)
            && !layers.0.contains_key(step)
            // What the caller cannot reach, neither can the job.
            && let Ok(source) = mounts::locate(step)
        {
            layers.put(step, Layer::Share { source, write: *step != targets.program });
        }
    }
}
