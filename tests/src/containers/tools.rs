//! Programs that the container tests need, unpacked once into a cache and never installed: an
//! installed runtime would start a daemon on the machine itself.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::output;

/// The directory `name` in the cache, which `fill` makes on first use. The cache is
/// `EVALGUARD_LAB_TOOLS`, or `target/lab-tools`.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = std::env::var_os("EVALGUARD_LAB_TOOLS");
    let cache = cache.map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/lab-tools"), Into::into);
    fs::create_dir_all(&cache)?;
    let cache = cache.canonicalize()?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let (directory, done) = (cache.join(name), cache.join(format!("{name}.done")));
    if !done.exists() {
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fill(&directory).with_context(|| format!("cannot prepare {name} for the lab"))?;
        File::create(done)?;
    }
    Ok(directory)
}

/// The files of Debian packages from one suite, without their dependencies, as a root directory.
/// They come from the machine's own Debian mirror.
pub fn debian(suite: &str, packages: &[&str]) -> Result<PathBuf> {
    const UNPACK: &str = r#"
        root=$1 suite=$2; shift 2
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') ||
            { echo 'apt knows no Debian mirror' >&2; exit 1; }
        mkdir -p lists/partial cache/archives/partial empty
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >sources
        apt=(apt-get -qq -o Dir::Etc::sourcelist="$PWD/sources" -o Dir::Etc::sourceparts="$PWD/empty"
            -o Dir::State::lists="$PWD/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$PWD/cache")
        "${apt[@]}" update
        "${apt[@]}" download "$@"
        for package in *.deb; do dpkg --extract "$package" "$root"; done
    "#;
    cached(&format!("{suite}-{}", packages.join("-")), |root| {
        let scratch = tempfile::tempdir()?;
        let mut command = Command::new("bash");
        command.args(["-euc", UNPACK, "unpack"]).arg(root).arg(suite).args(packages);
        output(command.current_dir(&scratch)).map(drop)
    })
}

/// A conda-forge environment with these packages, such as `kubernetes-client=1.34`.
pub fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(name, |prefix| {
        let mut command = Command::new("micromamba");
        command.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
        output(command.arg("--prefix").arg(prefix).args(packages)).map(drop)
    })
}
