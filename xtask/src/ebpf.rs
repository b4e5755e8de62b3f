//! `cargo xtask ebpf`: builds the object that evalguard embeds, the same bytes on any machine.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::cargo::{cargo, workspace};

const OBJECT: &str = "evalguard/src/kernel/programs.bpf.o";
const TARGET: &str = "bpfel-unknown-none";
const LLVM: &str = "/usr/lib/llvm-22/bin";

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing, and fail if the committed object is not what the source gives
    #[arg(long)]
    check: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (root, library) = (workspace(), library_source()?);
    let crate_dir = root.join("evalguard-ebpf");
    let cargo_home =
        env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    // Without this, each `memset` and `memmove` is a call to a loop over bytes.
    let unrolled = "-Clink-arg=--disable-expand-memcpy-in-order";
    let flags = ["-Cdebuginfo=2", "-Clink-arg=--btf", "-Ctarget-cpu=v3", "-Zmutable-noalias=no", unrolled];
    let mut flags = flags.map(String::from).to_vec();
    // The object holds the names of its source files.
    let registries = cargo_home.context("there is no home directory")?.join("registry/src").read_dir()?;
    let sources = registries.flatten().map(|registry| (registry.path(), "crates"));
    for (from, to) in
        [(root.to_owned(), "evalguard"), (library.clone(), "library")].into_iter().chain(sources)
    {
        flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    }

    let path = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let path = env::join_paths([PathBuf::from(LLVM)].into_iter().chain(path))?;
    let built = cargo()
        .current_dir(&crate_dir)
        .args(["build", "--locked", "--release", "--target", TARGET, "-Zbuild-std=core"])
        .env("PATH", &path)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTC_WRAPPER", crate_dir.join("rustc-wrapper"))
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", &library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("CARGO_TARGET_DIR")
        .status()?;
    ensure!(built.success(), "the kernel programs did not build; .ci/install-ebpf installs their toolchain");

    let linked = crate_dir.join("target").join(TARGET).join("release/evalguard-ebpf");
    let stripped =
        Command::new("llvm-objcopy").env("PATH", &path).arg("--strip-debug").arg(linked).arg("-").output()?;
    ensure!(stripped.status.success(), "llvm-objcopy failed: {}", String::from_utf8_lossy(&stripped.stderr));
    if std::fs::read(root.join(OBJECT)).is_ok_and(|committed| committed == stripped.stdout) {
        println!("{OBJECT} is up to date");
    } else {
        ensure!(!args.check, "{OBJECT} is not what the source gives: run `cargo xtask ebpf` and commit it");
        std::fs::write(root.join(OBJECT), stripped.stdout)?;
        println!("wrote {OBJECT}");
    }
    Ok(ExitCode::SUCCESS)
}

/// The source of `core`: `RUST_SRC_PATH`, or the toolchain's rust-src component.
fn library_source() -> Result<PathBuf> {
    if let Some(path) = env::var_os("RUST_SRC_PATH") {
        return Ok(std::path::absolute(path)?);
    }
    let sysroot = String::from_utf8(Command::new("rustc").args(["--print", "sysroot"]).output()?.stdout)?;
    let library = Path::new(sysroot.trim()).join("lib/rustlib/src/rust/library");
    ensure!(library.exists(), "the source of `core` is missing: run .ci/install-ebpf, or set RUST_SRC_PATH");
    Ok(library)
}
