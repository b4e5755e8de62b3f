//! Building as the caller, and going on as root.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use evalguard_tests::Value;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(workspace());
    // `cargo run` sets these for xtask, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

/// Runs cargo, and returns the target name and path of each executable that it built.
pub fn build(arguments: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    Ok(executables(&messages(arguments)?))
}

/// Runs cargo, and returns its JSON messages.
pub fn messages(arguments: &[&str]) -> Result<Vec<Value>> {
    let mut command = cargo();
    let (task, options) = arguments.split_at(1);
    command.args(task).arg("--message-format=json-render-diagnostics").args(options).stderr(Stdio::inherit());
    let output = command.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "`cargo {}` failed", arguments.join(" "));
    Ok(serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().collect())
}

pub fn executables(messages: &[Value]) -> Vec<(String, PathBuf)> {
    let executable = |message: &Value| {
        Some((message["target"]["name"].as_str()?.to_owned(), message["executable"].as_str()?.into()))
    };
    messages.iter().filter_map(executable).collect()
}

/// `EVALGUARD_BIN`, or else evalguard freshly built in this profile.
pub fn evalguard(profile: &str) -> Result<PathBuf> {
    if let Some(path) = env::var_os("EVALGUARD_BIN") {
        return Ok(std::path::absolute(path)?);
    }
    let built = build(&["build", "--bin", "evalguard", "--profile", profile])?.pop();
    Ok(built.context("cargo built no evalguard")?.1)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A command that runs as root, through sudo if need be, and finds `evalguard` as the lab does.
pub fn as_root(program: &Path, evalguard: &Path) -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    command.args((!is_root()).then_some("env"));
    // A script's background commands ignore SIGINT, and the tests' jobs would inherit that.
    command.arg("--default-signal=INT,QUIT");
    // sudo resets the environment.
    let kept = ["PATH", "EVALGUARD_DEB", "EVALGUARD_LAB_DOCKER", "EVALGUARD_LAB_TOOLS", "RUST_BACKTRACE"]
        .into_iter();
    command.args(kept.filter_map(|name| Some(format!("{name}={}", env::var(name).ok()?))));
    command.arg(format!("EVALGUARD_BIN={}", evalguard.display())).arg(program);
    command
}

/// Builds evalguard, then returns only in a process that is root and has it in `EVALGUARD_BIN`.
pub fn enter_root(profile: &str) -> Result<()> {
    if is_root() && env::var_os("EVALGUARD_BIN").is_some() {
        return Ok(());
    }
    let error = as_root(&env::current_exe()?, &evalguard(profile)?).args(env::args_os().skip(1)).exec();
    Err(error).context("the lab needs root, and sudo did not start")
}

/// Returns only in a release build of xtask, which is the client or the server of some benchmarks.
pub fn enter_optimised() -> Result<()> {
    if !cfg!(debug_assertions) {
        return Ok(());
    }
    let (_, xtask) =
        build(&["build", "--bin", "xtask", "--release"])?.pop().context("cargo built no xtask")?;
    Err(Command::new(xtask).args(env::args_os().skip(1)).exec()).context("cannot start xtask")
}

/// Installs the Debian packages that are missing: these, or with none, all that the tests need.
pub fn install(packages: &[&str]) -> Result<()> {
    let status = Command::new(workspace().join(".ci/install")).args(packages).status()?;
    ensure!(status.success(), ".ci/install failed");
    Ok(())
}
