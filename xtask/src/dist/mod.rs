//! `cargo xtask dist`: what a release ships.

mod image;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use evalguard_tests::containers::{kubernetes, output};

use crate::cargo;

pub fn main() -> Result<ExitCode> {
    let directory = cargo::workspace().join("target/dist");
    fs::create_dir_all(&directory)?;
    let binary = static_binary(&directory)?;
    let image = image::write(&binary, &directory)?;
    for made in [binary, image] {
        println!("{}", made.display());
    }
    Ok(ExitCode::SUCCESS)
}

/// `cargo xtask manifest`
pub fn manifest() -> Result<ExitCode> {
    fs::write(cargo::workspace().join("deploy/evalguard.yaml"), kubernetes::plain_manifest()?)?;
    Ok(ExitCode::SUCCESS)
}

fn static_binary(directory: &Path) -> Result<PathBuf> {
    // Only the last link needs the flag, and procedural macros cannot be built with it.
    let arguments = ["rustc", "--locked", "--release", "-p", "evalguard", "--bin", "evalguard"];
    let built = cargo::build(&[&arguments[..], &["--", "-Ctarget-feature=+crt-static"]].concat())?.pop();
    let binary = directory.join("evalguard");
    fs::copy(built.context("cargo built no evalguard")?.1, &binary)?;
    let libraries = output(Command::new("ldd").arg(&binary))?;
    ensure!(libraries.contains("statically linked"), "the binary is not static:\n{libraries}");
    Ok(binary)
}
