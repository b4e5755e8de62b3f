//! `cargo xtask dist`: what a release ships.

mod deb;
mod image;
mod notices;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use evalguard_tests::containers::kubernetes;

use crate::cargo;

#[derive(clap::Args)]
#[command(after_help = "With EVALGUARD_BIN, that binary is packed and none is built.")]
pub struct Args {
    /// Where to write [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let directory = std::path::absolute(args.out.unwrap_or(cargo::workspace().join("target/dist")))?;
    fs::create_dir_all(&directory)?;
    let (built, notices) = match env::var_os("EVALGUARD_BIN") {
        Some(given) => (given.into(), None),
        None => build_static(&directory).map(|(built, notices)| (built, Some(notices)))?,
    };
    let binary = directory.join("evalguard");
    // By way of another name, since the two may be one file.
    let copy = binary.with_extension("new");
    fs::copy(&built, &copy).with_context(|| format!("cannot copy {}", built.display()))?;
    fs::rename(copy, &binary)?;

    let image = if is_static(&binary)? {
        Some(image::write(&binary, &directory)?)
    } else {
        eprintln!("xtask: EVALGUARD_BIN is not static, so no image is made");
        None
    };
    let package = deb::write(&binary, notices.as_deref(), &directory).context("cannot make the .deb")?;
    for made in [Some(binary), notices, image, Some(package)].into_iter().flatten() {
        println!("{}", made.display());
    }
    Ok(ExitCode::SUCCESS)
}

/// `cargo xtask manifest`
pub fn manifest() -> Result<ExitCode> {
    fs::write(cargo::workspace().join("deploy/evalguard.yaml"), kubernetes::plain_manifest()?)?;
    Ok(ExitCode::SUCCESS)
}

/// Returns the binary, and the file of notices that it wrote in `directory`.
fn build_static(directory: &Path) -> Result<(PathBuf, PathBuf)> {
    // Only the last link needs the flag, and procedural macros cannot be built with it.
    let arguments = ["rustc", "--locked", "--release", "-p", "evalguard", "--bin", "evalguard"];
    let messages = cargo::messages(&[&arguments[..], &["--", "-Ctarget-feature=+crt-static"]].concat())?;
    let (_, binary) = cargo::executables(&messages).pop().context("cargo built no evalguard")?;
    ensure!(is_static(&binary)?, "{} is not static", binary.display());
    let notices = directory.join("third-party-licences.txt");
    fs::write(&notices, notices::gather(&messages)?)?;
    Ok((binary, notices))
}

fn is_static(binary: &Path) -> Result<bool> {
    // Its status and its words for a static binary differ by architecture. Only a library has an arrow.
    let libraries = Command::new("ldd").arg(binary).output().context("cannot run ldd")?.stdout;
    Ok(!String::from_utf8_lossy(&libraries).contains("=>"))
}
