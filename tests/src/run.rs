//! Running evalguard on the lab's node.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{CommandExt, Lab, Log, Outcome, Value};

/// The binary under test: `EVALGUARD_BIN`, or the one that cargo built beside this program.
pub fn binary() -> PathBuf {
    let beside = || {
        let this = std::env::current_exe().ok()?;
        this.ancestors().skip(1).take(2).map(|folder| folder.join("evalguard")).find(|path| path.is_file())
    };
    let path =
        std::env::var_os("EVALGUARD_BIN").and_then(|path| std::path::absolute(path).ok()).or_else(beside);
    path.expect("evalguard is not built: use `cargo xtask test`")
}

impl Lab {
    /// `evalguard ARGUMENTS` on the node.
    pub fn evalguard(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = self.node().command(binary());
        command.args(arguments);
        command
    }

    /// Prepares `evalguard run` with a job id, a log and this policy, in which the lab's public
    /// ranges are declared.
    pub fn run(&self, policy: &str) -> Run<'_> {
        static JOBS: AtomicU32 = AtomicU32::new(1);
        let job = format!("job-{}", JOBS.fetch_add(1, Ordering::Relaxed));
        let policy_path = self.policy(&format!("{job}.toml"), policy);
        let log_path = self.dir().join(format!("{job}.jsonl"));
        Run { lab: self, job, policy_path, log_path, options: Vec::new() }
    }
}

/// One `evalguard run`.
pub struct Run<'a> {
    lab: &'a Lab,
    pub job: String,
    pub policy_path: PathBuf,
    pub log_path: PathBuf,
    options: Vec<OsString>,
}

impl Run<'_> {
    /// Adds options of `run`, such as `--observe`.
    #[must_use]
    pub fn options(mut self, options: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.options.extend(options.into_iter().map(Into::into));
        self
    }

    /// The command that runs `job` under guard.
    pub fn command(&self, job: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = self.lab.evalguard(["run", "--job", &self.job]);
        command.arg("--policy").arg(&self.policy_path).arg("--log").arg(&self.log_path);
        command.args(&self.options).arg("--").args(job);
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.command(["sh", "-c", script]).outcome()
    }

    #[track_caller]
    pub fn python(&self, script: &str) -> Outcome {
        self.command(["python3", "-uc", script]).outcome()
    }

    /// The log so far.
    #[track_caller]
    pub fn log(&self) -> Log {
        Log::read(&self.log_path)
    }

    /// The live job's object from `status --json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.lab.evalguard(["status", &self.job, "--json"]).outcome().success().json()[0].take()
    }
}
