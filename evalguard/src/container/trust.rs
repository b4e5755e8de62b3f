//! Making a container trust the CA.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, mkdirat, openat2};

use crate::gateway::ca;
use crate::state::StateDir;
use crate::trust::{self, BUNDLES, NSS_DATABASE};

/// Far above any real bundle. A container chooses the size of its own.
const LARGEST_BUNDLE: u64 = 16 << 20;

/// A directory that an image has, and where under it `update-ca-certificates` or `update-ca-trust`
/// finds the roots to add when it makes the bundle anew.
const ANCHORS: [(&str, &str); 2] = [
    ("/usr/local/share", "ca-certificates/evalguard.crt"),
    ("/etc/pki/ca-trust/source", "anchors/evalguard.crt"),
];

const NSS_DIRECTORIES: [&str; 4] =
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib"];

/// The CA, in each form that clients read, in one directory that containers mount.
pub struct Trust {
    state: StateDir,
    written: OnceLock<()>,
}

impl Trust {
    /// Where a container sees [`Self::directory`].
    pub const MOUNT: &str = "/run/evalguard";

    pub fn new(state: &StateDir) -> Self {
        Self { state: state.clone(), written: OnceLock::new() }
    }

    /// The directory, which is filled on first use. It holds nothing secret.
    pub fn directory(&self) -> Result<PathBuf> {
        let path = self.path();
        if self.written.get().is_none() {
            self.fill(&path).with_context(|| format!("cannot write the CA to {}", path.display()))?;
            let _ = self.written.set(());
        }
        Ok(path)
    }

    /// The variables that point clients to the mount, for a process that has the `given` ones.
    pub fn variables(given: &[(String, String)]) -> Vec<(String, String)> {
        const JAVA: &str = "JAVA_TOOL_OPTIONS";
        let mount = Self::MOUNT;
        let mut variables = trust::variables(&format!("{mount}/bundle.pem"), &format!("{mount}/ca.pem"));
        let own = given.iter().rfind(|(name, _)| name == JAVA).map_or("", |(_, value)| value);
        let options = format!("{own} -Djavax.net.ssl.trustStore={mount}/cacerts");
        variables.push((JAVA.into(), options.trim_start().into()));
        variables
    }

    /// Adds the CA to the stores in a stopped container's root file system, for the clients that
    /// read no variable. A mount over the bundle would break the package that maintains it.
    ///
    /// The container may have left anything at these paths. A store that is not a plain file is
    /// passed over, which costs only that container its connections.
    pub fn install(&self, root: &Path) -> Result<()> {
        let ca = fs::read_to_string(self.path().join("ca.pem"))?;
        let root = Root(File::open(root).context("cannot open the container's root file system")?);
        for bundle in BUNDLES {
            let _ = root.append_once(bundle.as_ref(), &ca);
        }
        for (directory, file) in ANCHORS {
            let _ = root.create(directory.as_ref(), file.as_ref(), ca.as_bytes());
        }
        if NSS_DIRECTORIES.iter().any(|directory| root.find(&Path::new(directory).join("libnss3.so")).is_ok())
        {
            let database = fs::read(self.path().join("cert9.db"))?;
            for home in root.homes() {
                let _ = root.create(&home, NSS_DATABASE.as_ref(), &database);
            }
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        self.state.path().join("trust")
    }

    fn fill(&self, directory: &Path) -> Result<()> {
        let ca = ca::certificate(&self.state)?;
        let mut roots =
            std::env::var("SSL_CERT_FILE").into_iter().chain(BUNDLES.iter().map(|&path| path.into()));
        let bundle =
            format!("{}\n{ca}", roots.find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default());
        fs::create_dir_all(directory)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
        for (name, bytes) in [
            ("cacerts", trust::java_keystore(&bundle)),
            ("cert9.db", trust::nss_database(&ca)?),
            ("bundle.pem", bundle.into()),
            ("ca.pem", ca.into()),
        ] {
            super::replace(&directory.join(name), 0o644, &bytes)?;
        }
        Ok(())
    }
}

/// A container's root directory. No path or symbolic link leads out of it.
struct Root(File);

impl Root {
    fn open(&self, path: &Path, flags: OFlags, mode: u32) -> io::Result<File> {
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        Ok(openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::from(mode), confined)?.into())
    }

    /// Refers to a file without opening it, since it may be a FIFO or a device.
    fn find(&self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::PATH, 0)
    }

    fn append_once(&self, path: &Path, text: &str) -> io::Result<()> {
        let found = self.find(path)?;
        let kind = found.metadata()?;
        if !kind.is_file() || kind.len() > LARGEST_BUNDLE {
            return Ok(());
        }
        let mut file = File::options().read(true).append(true).open(by_descriptor(&found))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        if memchr::memmem::find(&bytes, text.as_bytes()).is_none() {
            file.write_all(format!("\n{text}").as_bytes())?;
        }
        Ok(())
    }

    /// Makes a new file under an existing directory, and the directories between, all for its owner.
    fn create(&self, base: &Path, file: &Path, bytes: &[u8]) -> io::Result<()> {
        let like = self.find(base)?.metadata()?;
        let own = |made: &File| fchown(made, Some(like.uid()), Some(like.gid()));
        let mut path = base.to_owned();
        for part in file.parent().into_iter().flatten() {
            let is_new = mkdirat(self.find(&path)?, part, Mode::from(0o755)).is_ok();
            path.push(part);
            if is_new {
                own(&self.open(&path, OFlags::DIRECTORY, 0)?)?;
            }
        }
        let mut made = self.open(&base.join(file), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, 0o644)?;
        own(&made)?;
        made.write_all(bytes)
    }

    fn homes(&self) -> Vec<PathBuf> {
        let listing = self.find("/home".as_ref()).and_then(|home| fs::read_dir(by_descriptor(&home)));
        let users = listing.into_iter().flatten().flatten().take(64);
        users.map(|user| Path::new("/home").join(user.file_name())).chain(["/root".into()]).collect()
    }
}

fn by_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
