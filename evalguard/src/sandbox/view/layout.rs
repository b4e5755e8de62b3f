//! Decides what the job sees, and what it may write.

use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::protect::{self, Targets, Trail};
use super::{HOME, Layer, Layers, Wishes, etc, toolchains};
use crate::sys::account::Account;
use crate::sys::mounts::locate;

/// Where others keep their files, sockets and secrets.
const HIDDEN: &[&str] = &["/home", "/root", "/run", "/dev", "/sys/firmware", "/var/spool", "/var/mail"];
const SCRATCH: &[&str] = &["/tmp", "/var/tmp", "/dev/shm", "/run/lock"];
const DEVICES: &[&str] = &["null", "zero", "full", "random", "urandom", "tty"];
/// How the names of GPUs and other accelerators start, in /dev.
const ACCELERATORS: &[&str] = &["nvidia", "dri", "kfd", "dxg", "accel", "neuron"];
/// The system runs what lies in these, so a working directory there is not made writable.
const SYSTEM: &[&str] = &[
    "/bin",
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
    "/var/spool",
    "/run/systemd",
];
const NOT_SYSTEM: &[&str] = &["/usr/src", "/usr/local/src", "/dev/shm"];
/// The most entries of a home that are shown when it is the working directory.
const MOST_ENTRIES: usize = 2000;

pub struct Layout {
    pub layers: Layers,
    pub directory: PathBuf,
    pub sockets: Vec<PathBuf>,
    /// Places in the fresh home, and what each leads to in the caller's.
    pub home_links: Vec<(PathBuf, PathBuf)>,
}

pub fn plan(
    wishes: &Wishes,
    user: &Account,
    terminal: Option<BorrowedFd<'_>>,
    targets: &Targets,
    note: &dyn Fn(String),
) -> Result<Layout> {
    let mut layers = Layers::default();
    let login_homes = targets.with_aliases(&personal(&wishes.login_homes));
    let homes = [targets.with_aliases(&personal(wishes.home.as_slice())), login_homes.clone()].concat();
    for path in existing(HIDDEN).chain(homes.iter().cloned()) {
        layers.put(path, Layer::Empty);
    }
    for path in existing(SCRATCH).chain(["/dev/shm".into(), HOME.into()]) {
        layers.put(path, Layer::Scratch);
    }
    kernel(&mut layers, terminal)?;

    let directory = &wishes.directory;
    let directory = directory.canonicalize().with_context(|| format!("cannot reach {directory:?}"))?;
    let listed =
        wishes.write.iter().any(|path| path.canonicalize().is_ok_and(|path| directory.starts_with(path)));
    let at_home = homes.contains(&directory) && !listed;
    if at_home {
        work_at_home(&mut layers, &directory, login_homes.contains(&directory), note)?;
    } else if !is_system(&directory) {
        share(&mut layers, &directory, true)?;
    } else if !listed {
        note(format!(
            "{directory:?} belongs to the system, so the job may not write there; $HOME and /tmp are its own"
        ));
        if !layers.0.contains_key(&directory) && !layers.shows(&directory) && !directory.starts_with("/proc")
        {
            share(&mut layers, &directory, false)?;
        }
    }

    let mut trails = Vec::new();
    let mut sockets = Vec::new();
    for (key, paths) in
        [("[files] read", &wishes.read), ("[network] unix", &wishes.unix), ("[files] write", &wishes.write)]
    {
        for path in paths {
            let trail = Trail::of(path);
            let Some(end) = trail.end.clone() else {
                note(format!("{path:?}, in `{key}`, does not exist or is out of your reach"));
                continue;
            };
            ensure!(
                !is_kernels(&end),
                "{path:?}, in `{key}`, cannot be shared whole: list what the job needs in it"
            );
            let write = key == "[files] write";
            if end.starts_with("/dev") && !end.starts_with("/dev/shm") {
                layers.put(&end, Layer::Device(locate(&end)?));
            } else if end != directory || write || at_home {
                share(&mut layers, &end, write)?;
            }
            if key == "[network] unix" {
                sockets.push(end);
            }
            trails.push((path, trail));
        }
    }
    for (path, trail) in &trails {
        follow(&mut layers, path, trail, &directory)?;
    }

    let tools = toolchains::reveal(&mut layers, wishes, &homes);
    etc::replace(&mut layers, wishes, user, &tools);
    for file in &wishes.credentials {
        protect::hold_directories(&mut layers, file, user);
    }
    protect::apply(&mut layers, targets);
    ensure!(
        !matches!(layers.at(&directory), Some((_, Layer::Sealed { .. }))),
        "the working directory {directory:?} is one that jobs may not see: start the job from another"
    );
    sockets.retain(|path| layers.shows(path));
    let home_links = home_links(wishes, &layers);
    Ok(Layout { layers, directory, sockets, home_links })
}

fn existing(paths: &'static [&str]) -> impl Iterator<Item = PathBuf> {
    paths.iter().flat_map(fs::canonicalize)
}

/// System accounts have homes such as / and /usr/sbin, which cannot be hidden.
fn personal(homes: &[PathBuf]) -> Vec<PathBuf> {
    let is_personal = |home: &PathBuf| {
        home.is_dir() && !is_system(home) && !SCRATCH.iter().any(|path| home == Path::new(path))
    };
    homes.iter().flat_map(fs::canonicalize).filter(is_personal).collect()
}

fn is_system(path: &Path) -> bool {
    let within = |roots: &[&str]| roots.iter().any(|root| path.starts_with(root));
    ["/", "/var", "/var/lib", "/run"].iter().any(|root| path == Path::new(root))
        || (within(SYSTEM) && !within(NOT_SYSTEM))
}

/// Whether sharing `path` would undo the job's own /proc, /sys, /dev or /run.
fn is_kernels(path: &Path) -> bool {
    ["/", "/dev", "/run"].iter().any(|root| path == Path::new(root))
        || ["/proc", "/sys", "/dev/pts", "/run/evalguard"].iter().any(|root| path.starts_with(root))
}

fn kernel(layers: &mut Layers, terminal: Option<BorrowedFd<'_>>) -> Result<()> {
    layers.put("/proc", Layer::Proc);
    if Path::new("/sys/fs/cgroup").is_dir() {
        layers.put("/sys/fs/cgroup", Layer::Cgroup);
    }
    layers.put("/dev/pts", Layer::Terminals);
    for entry in fs::read_dir("/dev")?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let wanted =
            DEVICES.contains(&name.as_str()) || ACCELERATORS.iter().any(|start| name.starts_with(start));
        if wanted && entry.file_type().is_ok_and(|kind| kind.is_char_device() || kind.is_dir()) {
            layers.put(entry.path(), Layer::Device(locate(&entry.path())?));
        }
    }
    let links = [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "/proc/self/fd/0"),
        ("stdout", "/proc/self/fd/1"),
        ("stderr", "/proc/self/fd/2"),
    ];
    for (name, target) in links {
        layers.put(Path::new("/dev").join(name), Layer::Link(target.into()));
    }
    // The job's terminal was made outside, and needs a name inside.
    if let Some(name) = terminal.and_then(|terminal| rustix::termios::ttyname(terminal, Vec::new()).ok()) {
        let path = PathBuf::from(std::ffi::OsString::from_vec(name.into_bytes()));
        layers.put("/dev/console", Layer::Device(locate(&path)?));
    }
    Ok(())
}

fn share(layers: &mut Layers, path: &Path, write: bool) -> Result<()> {
    let source = locate(path).with_context(|| format!("cannot reach {path:?}"))?;
    layers.put(path, Layer::Share { source, write });
    Ok(())
}

/// A home's dot files hold its owner's keys, so they stay hidden. Where a `login` reads start-up
/// files, a new one would run unguarded, so nothing is writable.
fn work_at_home(layers: &mut Layers, home: &Path, login: bool, note: &dyn Fn(String)) -> Result<()> {
    let entries: Vec<_> = fs::read_dir(home)?.flatten().take(MOST_ENTRIES + 1).collect();
    ensure!(
        entries.len() <= MOST_ENTRIES,
        "{home:?} has over {MOST_ENTRIES} entries: work in a directory below it"
    );
    if login {
        note(
            "the working directory is a home, so it is read-only and its dot files are hidden; \
              start from a directory below it to let the job write"
                .into(),
        );
    } else {
        share(layers, home, true)?;
    }
    for entry in entries {
        let (path, kind) = (entry.path(), entry.file_type()?);
        match (entry.file_name().as_encoded_bytes().starts_with(b"."), login) {
            (false, true) if kind.is_symlink() => layers.put(&path, Layer::Link(fs::read_link(&path)?)),
            (false, true) => share(layers, &path, false)?,
            (true, false) if kind.is_dir() => layers.put(path, Layer::Empty),
            (true, false) => layers.put(path, Layer::Sealed { directory: false }),
            _ => {}
        }
    }
    Ok(())
}

/// Makes a listed path work as it was spelt, and refuses one that an earlier job could have bent.
fn follow(layers: &mut Layers, path: &Path, trail: &Trail, directory: &Path) -> Result<()> {
    for (link, target) in trail.links() {
        if link.parent().is_some_and(|parent| layers.writes(parent)) {
            let end = trail.end.as_deref().unwrap_or(path);
            ensure!(
                end.starts_with(directory),
                "{path:?} leads through the symlink {link:?}, which a job could have changed: \
                 if {end:?} is what you mean, list that"
            );
        } else if !layers.shows(link) && !layers.0.contains_key(link) {
            layers.put(link, Layer::Link(target.into()));
        }
    }
    Ok(())
}

/// Programs look for what the policy shares, and for some toolchains, under `$HOME`.
fn home_links(wishes: &Wishes, layers: &Layers) -> Vec<(PathBuf, PathBuf)> {
    let Some(home) = &wishes.home else { return Vec::new() };
    let tools = toolchains::FOUND_BY_HOME.iter().map(|name| home.join(name));
    let tools = tools.filter(|path| matches!(layers.0.get(path), Some(Layer::Share { .. })));
    let mut paths: Vec<_> = wishes.read.iter().chain(&wishes.write).cloned().chain(tools).collect();
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    let link = |path: PathBuf| {
        let place = path.strip_prefix(home).ok()?;
        let plain = place.components().all(|part| matches!(part, std::path::Component::Normal(_)));
        Some((place.file_name().filter(|_| plain).map(|_| place.to_owned())?, path.canonicalize().ok()?))
    };
    paths.into_iter().filter_map(link).collect()
}
