//! The job's view of the file system: the host's, read-only, with layers mounted over it.
//!
//! `layout` decides which layers there are, and `mount` puts them in place.

mod etc;
mod layout;
mod mount;
mod protect;
mod toolchains;

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::MountPropagationFlags;
use serde::{Deserialize, Serialize};

use crate::sys::account::Account;

/// The job's fresh home.
pub const HOME: &str = "/run/evalguard/home";
/// evalguard's CA with the caller's own roots, and with the system's too.
pub const CA: &str = "/run/evalguard/ca.pem";
pub const BUNDLE: &str = "/run/evalguard/ca-bundle.pem";

/// What the caller and the policy ask for. Every path is absolute.
#[derive(Serialize, Deserialize)]
pub struct Wishes {
    pub directory: PathBuf,
    /// What `~` means.
    pub home: Option<PathBuf>,
    /// The homes that the user database gives the caller and the job's user.
    pub login_homes: Vec<PathBuf>,
    /// A caller who is not root: the job is shown nothing that this account could not reach.
    pub reach: Option<Account>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub unix: Vec<PathBuf>,
    /// What the job may neither read, change nor replace.
    pub protected: Vec<PathBuf>,
    /// Those of `protected` that hold credentials, and so may be replaced while the job runs.
    pub credentials: Vec<PathBuf>,
    /// The command, if it is given as a path.
    pub program: Option<PathBuf>,
    /// The directories in which the job looks for programs.
    pub programs: Vec<PathBuf>,
    pub ca: String,
    /// Files with more roots that the caller trusts.
    pub roots: Vec<PathBuf>,
    pub user_namespaces: bool,
}

/// The view, once it stands.
#[derive(Default)]
pub struct View {
    /// The files and directories that the job may write.
    pub writable: Vec<OwnedFd>,
    pub sockets: Vec<Socket>,
}

/// Another process's socket, or a directory of them, that the policy lists.
pub struct Socket {
    pub path: PathBuf,
    pub handle: OwnedFd,
}

impl View {
    pub fn into_socket_paths(self) -> Vec<PathBuf> {
        self.sockets.into_iter().map(|socket| socket.path).collect()
    }
}

/// What is mounted at one path.
enum Layer {
    /// The host's own file or directory.
    Share {
        source: OwnedFd,
        write: bool,
    },
    Device(OwnedFd),
    /// An empty read-only directory, apart from the layers below it.
    Empty,
    /// A file or directory that nobody without capabilities can open.
    Sealed {
        directory: bool,
    },
    /// An empty directory for the job to write, in memory.
    Scratch,
    /// A read-only file of evalguard's making.
    File(Vec<u8>),
    Link(PathBuf),
    Proc,
    Terminals,
    Cgroup,
}

/// The layers by path, so parents come first.
#[derive(Default)]
struct Layers(BTreeMap<PathBuf, Layer>);

impl Layers {
    fn put(&mut self, path: impl Into<PathBuf>, layer: Layer) {
        self.0.insert(path.into(), layer);
    }

    /// The uppermost layer at `path`, or `None` for the host's read-only files.
    fn at<'a>(&self, path: &'a Path) -> Option<(&'a Path, &Layer)> {
        path.ancestors().find_map(|place| Some((place, self.0.get(place)?)))
    }

    /// Whether the job sees the host's `path`.
    fn shows(&self, path: &Path) -> bool {
        matches!(self.at(path), None | Some((_, Layer::Share { .. } | Layer::Device(_))))
    }

    /// Whether the job can change the host's `path`.
    fn writes(&self, path: &Path) -> bool {
        matches!(self.at(path), Some((_, Layer::Share { write: true, .. })))
    }
}

/// Builds the view in this process's mount namespace, and moves to the job's working directory.
pub fn enter(
    wishes: &Wishes,
    user: &Account,
    terminal: Option<BorrowedFd<'_>>,
    note: &(dyn Fn(String) + Sync),
) -> Result<View> {
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("cannot make the job's mounts private")?;
    rustix::process::umask(rustix::fs::Mode::from_bits_truncate(0o022));

    // Root looks at what must be hidden. The caller looks at what is to be shown.
    let targets = protect::survey(&wishes.protected, user)?;
    let layout = within_reach(wishes, || layout::plan(wishes, user, terminal, &targets, note))?;
    let mut view = mount::build(layout.layers, user, &layout.home_links, &wishes.ca)?;
    for path in layout.sockets {
        view.sockets.push(Socket { handle: crate::sys::mounts::locate(&path)?, path });
    }
    let directory = layout.directory;
    within_reach(wishes, || {
        std::env::set_current_dir(&directory).with_context(|| format!("the job cannot work in {directory:?}"))
    })?;
    Ok(view)
}

fn within_reach<T: Send>(wishes: &Wishes, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    match &wishes.reach {
        Some(caller) => caller.act(work)?,
        None => work(),
    }
}
