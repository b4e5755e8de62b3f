//! The Debian package.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use evalguard_tests::containers::output;

use crate::cargo;

/// Returns the package's path in `directory`. `notices` are the licences of what the binary holds.
pub fn write(binary: &Path, notices: Option<&Path>, directory: &Path) -> Result<PathBuf> {
    let root = tempfile::tempdir()?;
    let mut script = Command::new("bash");
    script.args(["-c", include_str!("deb.sh"), "deb.sh"]).current_dir(cargo::workspace());
    script.args([root.path(), binary, directory]).args(notices);
    let package = PathBuf::from(output(&mut script)?);

    // The manual installs `evalguard_*.deb`, which must match only one.
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("evalguard_") && name.ends_with(".deb") && path != package {
            fs::remove_file(path)?;
        }
    }
    Ok(package)
}
