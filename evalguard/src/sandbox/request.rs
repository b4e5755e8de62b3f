//! What a caller asks `run` for, and what it hears back.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::process::Resource;
use serde::{Deserialize, Serialize};

use crate::policy::Check;
use crate::state::Id;

#[derive(clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// A policy file or a preset; without sudo, a name in the agent's policy directory
    #[arg(long, value_name = "FILE|PRESET")]
    pub policy: Option<PathBuf>,
    /// Also allow this exact host, as HOST or HOST:PORT
    #[arg(long, value_name = "HOST")]
    pub allow: Vec<String>,
    /// Replace the policy's top-level check
    #[arg(long, value_name = "LEVEL", ignore_case = true)]
    pub check: Option<Check>,
    /// The job's id [default: made from the time]
    #[arg(long, value_name = "ID")]
    pub job: Option<Id>,
    /// The run whose [run_budget] the job shares
    #[arg(long, value_name = "ID")]
    pub run: Option<Id>,
    /// Write the log to this new file [default: in the state directory]
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// Run the job as this name, UID or UID:GID [default: who called sudo, or else nobody]
    #[arg(long)]
    pub user: Option<String>,
    /// Hand this variable on to the job, or set it
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<OsString>,
    /// Hand on the whole environment
    #[arg(long)]
    pub keep_env: bool,
    /// Let any public host through and record it, to draft a policy from
    #[arg(long)]
    pub observe: bool,
    /// Exit with 121 if anything was denied
    #[arg(long)]
    pub fail_on_denial: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// The options, with what a child would have inherited from the caller.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub options: Options,
    pub(super) variables: Vec<(OsString, OsString)>,
    pub(super) directory: PathBuf,
    pub(super) umask: u32,
    pub(super) open_files: Option<u64>,
}

impl Request {
    pub fn from_here(options: Options) -> Result<Self> {
        // The caller's umask is the job's. evalguard's own files must not depend on it.
        let umask = rustix::process::umask(Mode::from_bits_truncate(0o022)).bits();
        Ok(Self {
            options,
            variables: std::env::vars_os().collect(),
            directory: std::env::current_dir().context("cannot tell the working directory")?,
            umask,
            open_files: rustix::process::getrlimit(Resource::Nofile).current,
        })
    }

    /// The caller's variables that are text.
    pub(super) fn text_variables(&self) -> BTreeMap<String, String> {
        let text =
            |(name, value): &(OsString, OsString)| Some((name.to_str()?.into(), value.to_str()?.into()));
        self.variables.iter().filter_map(text).collect()
    }
}

/// What the console is told.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Lines for standard error, ready to print.
    Say(String),
    /// The command has started, or goes on after a stop.
    Running,
    /// The command was stopped, as by Ctrl-Z.
    Stopped,
    /// A budget froze the job.
    Frozen,
    /// The last event. `summary` follows all of the job's output.
    Ended { status: u8, summary: String },
}

pub type Events = tokio::sync::mpsc::UnboundedSender<Event>;

/// Tells the caller one line.
pub fn note(events: &Events, text: &str) {
    let _ = events.send(Event::Say(format!("evalguard: {text}\n")));
}

impl Event {
    pub fn failure(error: &anyhow::Error) -> Self {
        Self::Ended { status: 125, summary: format!("evalguard: {error:#}\n") }
    }
}
