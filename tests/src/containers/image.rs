//! Container images, made with no daemon and no registry.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempDir;

use super::{output, tools};

/// A root file system that is being filled.
pub struct Image(TempDir);

impl Image {
    pub fn empty() -> Result<Self> {
        let root = tempfile::tempdir()?;
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755))?;
        Ok(Self(root))
    }

    /// Debian's static busybox, with all its commands in /bin. Its `wget -T` crashes.
    pub fn busybox() -> Result<Self> {
        let busybox = tools::debian("bookworm", &["busybox-static"])?.join("bin/busybox");
        let image = Self::empty()?;
        fs::copy(&busybox, image.place("/bin/busybox")?)?;
        for name in output(Command::new(&busybox).arg("--list"))?.lines().filter(|&name| name != "busybox") {
            symlink("busybox", image.place(&format!("/bin/{name}"))?)?;
        }
        let tmp = image.place("/tmp")?;
        fs::create_dir(&tmp)?;
        fs::set_permissions(tmp, fs::Permissions::from_mode(0o1777))?;
        image.file("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/tmp:/bin/sh\n")?;
        Ok(image)
    }

    /// What deploy/Containerfile makes, and the libraries of a binary that is not static.
    pub fn write_agent(evalguard: &Path, roots: &[u8], name: &str, archive: &Path) -> Result<()> {
        let image = Self::empty()?;
        image.file(crate::CA_FILE, roots)?;
        image.program(evalguard, "/usr/bin/evalguard")?;
        image.archive(name, &[], &["evalguard", "agent"], archive)
    }

    /// Where a path of the image is while it is being filled. Makes its directory.
    pub fn place(&self, path: &str) -> Result<PathBuf> {
        let path = self.0.path().join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().context("no file name")?)?;
        Ok(path)
    }

    pub fn file(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.place(path)?, contents)?)
    }

    /// Copies a program of this machine to `path`, with the libraries that it links.
    pub fn program(&self, program: impl AsRef<Path>, path: &str) -> Result<()> {
        fs::copy(&program, self.place(path)?)?;
        let libraries = output(Command::new("ldd").arg(program.as_ref()))?;
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
            fs::copy(library, self.place(library)?)?;
        }
        Ok(())
    }

    /// Writes an archive for `docker load` or `ctr images import`. `name` includes the tag.
    pub fn archive(&self, name: &str, variables: &[&str], command: &[&str], archive: &Path) -> Result<()> {
        let variables = [&["PATH=/usr/bin:/bin"], variables].concat();
        let parts = tempfile::tempdir()?;
        let layer = parts.path().join("layer.tar");
        output(Command::new("tar").arg("-C").arg(self.0.path()).arg("-cf").arg(&layer).arg("."))?;
        let digest = output(Command::new("sha256sum").arg(&layer))?;
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": {"Env": variables, "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
        fs::write(parts.path().join("config.json"), config.to_string())?;
        fs::write(parts.path().join("manifest.json"), manifest.to_string())?;
        let mut tar = Command::new("tar");
        tar.arg("-C").arg(parts.path()).arg("-cf").arg(archive);
        output(tar.args(["manifest.json", "config.json", "layer.tar"])).map(drop)
    }
}
