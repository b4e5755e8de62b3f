//! The agent's image, as an archive.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use evalguard_tests::containers::{image::Image, kubernetes::AGENT_IMAGE};

/// Mozilla's roots, from Debian's ca-certificates. The machine's own bundle may hold others too.
const ROOTS: &str = "/usr/share/ca-certificates/mozilla";

/// Also leaves the roots in `directory`, which is then the context for deploy/Containerfile.
pub fn write(binary: &Path, directory: &Path) -> Result<PathBuf> {
    let files =
        fs::read_dir(ROOTS).with_context(|| format!("cannot read {ROOTS}: install ca-certificates"))?;
    let mut files = files.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    let roots = files.iter().map(fs::read_to_string).collect::<Result<Vec<_>, _>>()?.join("\n");
    fs::write(directory.join("ca-certificates.crt"), &roots)?;
    let archive = directory.join("evalguard-image.tar");
    Image::write_agent(binary, roots.as_bytes(), AGENT_IMAGE, &archive)?;
    Ok(archive)
}
