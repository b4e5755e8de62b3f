//! `cargo xtask lab`: a lab for trying things by hand.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result};
use evalguard_tests::address::{LINK_LOCAL, PRIVATE_V4, PRIVATE_V6};
use evalguard_tests::{Lab, PATH, binary};

use crate::cargo;

#[derive(clap::Args)]
#[command(after_help = "\
The lab serves maps.example.net (with staging.example.net on the same addresses), docs.example.net, \
other.example.org, and inner.example.net on private and link-local addresses. evalguard is on PATH, \
and lab.toml is a policy that allows nothing and declares the lab's public ranges.")]
pub struct Args {
    /// One more web server
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    #[arg(last = true, default_value = "bash")]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    cargo::install(&["iproute2"])?;
    cargo::enter_root("dev")?;
    let lab = Lab::new();
    lab.server(&["maps.example.net", "staging.example.net"]).start();
    lab.server(&["inner.example.net"]).at(&[PRIVATE_V4, PRIVATE_V6, LINK_LOCAL]).start();
    for name in args.host.iter().map(String::as_str).chain(["docs.example.net", "other.example.org"]) {
        lab.host(name);
    }
    lab.policy("work/lab.toml", "version = 1\n");
    let programs = lab.dir().join("bin");
    fs::create_dir(&programs)?;
    symlink(binary(), programs.join("evalguard"))?;

    let (program, arguments) = args.command.split_first().context("no command")?;
    let mut command = lab.node().command(program);
    command.args(arguments).stdin(Stdio::inherit()).env("PATH", format!("{}:{PATH}", programs.display()));
    command.envs(std::env::var_os("TERM").map(|term| ("TERM", term)));
    let status = command.status().with_context(|| format!("cannot start {program:?}"))?;
    Ok(ExitCode::from(status.code().map_or(1, |code| code as u8)))
}
