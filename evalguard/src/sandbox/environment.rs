//! Which of the caller's variables the job gets.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::request::Request;
use super::view;
use crate::policy::{CredentialSource, Policy};
use crate::sys::account::Account;
use crate::text::Inert;
use crate::trust;

/// Variables that say where tools are and how to show text, and hold no secret.
#[rustfmt::skip]
const BASICS: &[&str] = &[
    "PATH", "LD_LIBRARY_PATH", "SHELL", "TZ", "LANG", "LANGUAGE", "CI",
    "TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "CLICOLOR", "CLICOLOR_FORCE",
    "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYENV_ROOT", "PYENV_VERSION", "PYTHONPATH",
    "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "PYTHONIOENCODING", "PYTHONUTF8",
    "NVM_DIR", "NVM_BIN", "JAVA_HOME", "GOROOT", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN",
    "CUDA_HOME", "CUDA_PATH", "CUDA_VERSION", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER",
    "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "PYTORCH_CUDA_ALLOC_CONF",
    "ROCM_PATH", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS",
    "LC_ALL", "LC_ADDRESS", "LC_COLLATE", "LC_CTYPE", "LC_IDENTIFICATION", "LC_MEASUREMENT", "LC_MESSAGES",
    "LC_MONETARY", "LC_NAME", "LC_NUMERIC", "LC_PAPER", "LC_TELEPHONE", "LC_TIME",
];
/// Set afresh for the job, or the book-keeping of a shell or of sudo, so not worth naming as dropped.
const UNREMARKABLE: &[&str] = &[
    "_",
    "EVALGUARD_STATE_DIR",
    "HOME",
    "LOGNAME",
    "LS_COLORS",
    "MAIL",
    "OLDPWD",
    "PWD",
    "SHLVL",
    "SUDO_COMMAND",
    "SUDO_GID",
    "SUDO_HOME",
    "SUDO_TTY",
    "SUDO_UID",
    "SUDO_USER",
    "USER",
];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

type Variables = BTreeMap<OsString, OsString>;

pub struct Environment {
    /// What comes from the caller's environment without being named.
    inherited: Variables,
    /// What `--env` asks for.
    chosen: Variables,
    /// What the user should know.
    pub notes: Vec<String>,
}

impl Environment {
    pub fn choose(request: &Request, policy: &Policy) -> Result<Self> {
        let callers: Variables = request.variables.iter().cloned().collect();
        let mut notes = Vec::new();
        let mut chosen = Variables::new();
        for argument in &request.options.env {
            let mut halves = argument.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = halves.next().unwrap_or_default();
            ensure!(!name.is_empty(), "--env takes NAME or NAME=VALUE, and the name is missing");
            match halves.next().or_else(|| callers.get(name).map(OsString::as_os_str)) {
                Some(value) => drop(chosen.insert(name.into(), value.into())),
                None => notes.push(format!(
                    "--env {0}: it is not set; if sudo removed it, use `sudo --preserve-env={0}`",
                    Inert(&name.to_string_lossy())
                )),
            }
        }
        let listed = policy.env.pass.iter().chain(&policy.env.accept).map(String::as_str);
        let wanted: Vec<&str> = listed.chain(BASICS.iter().copied()).collect();
        let is_wanted =
            |name: &OsString| request.options.keep_env || wanted.iter().any(|known| name == known);
        let mut inherited = callers.clone();
        // sudo's copy of the command line repeats every `--env` value, under a name that no policy accepts.
        inherited.retain(|name, _| is_wanted(name) && name != "SUDO_COMMAND");

        // A real credential stays behind under its own name and any other, however it was asked for.
        for credential in &policy.credentials {
            let CredentialSource::Env(source) = &credential.source else { continue };
            let real = callers.get(OsStr::new(source)).map(|real| real.as_bytes().trim_ascii());
            let holds_it = |value: &OsStr| {
                real.is_some_and(|real| {
                    real.len() >= 8 && memchr::memmem::find(value.as_bytes(), real).is_some()
                })
            };
            for variables in [&mut inherited, &mut chosen] {
                variables.retain(|name, value| name != source.as_str() && !holds_it(value));
            }
        }

        let is_set_anew = |name: &OsString| {
            UNREMARKABLE.iter().any(|known| name == known)
                || names_roots(name)
                || policy.credentials.iter().any(|minted| *name == *minted.env)
        };
        let dropped = callers.keys().filter(|name| {
            !inherited.contains_key(*name) && !chosen.contains_key(*name) && !is_set_anew(name)
        });
        let dropped: Vec<_> = dropped.map(|name| name.to_string_lossy()).collect();
        if !dropped.is_empty() {
            let names = Inert(&dropped.join(", ")).to_string();
            notes.push(format!("dropped from the job's environment: {names} (`--env NAME` hands one on)"));
        }
        Ok(Self { inherited, chosen, notes })
    }

    /// The caller's variables that the job will have, for the gate to scan.
    pub fn handed_on(&self) -> Vec<(String, String)> {
        let text = |text: &OsString| text.to_string_lossy().into_owned();
        let inherited = self.inherited.iter().filter(|(name, _)| !self.chosen.contains_key(*name));
        inherited.chain(&self.chosen).map(|(name, value)| (text(name), text(value))).collect()
    }

    /// The files of roots that the caller's variables name. The job's variables name ours, which hold those too.
    pub fn root_files(&self, request: &Request) -> Vec<PathBuf> {
        let variables = request.variables.iter().map(|(name, value)| (name, value)).chain(&self.chosen);
        let files =
            variables.filter(|(name, _)| names_roots(name)).map(|(_, file)| request.directory.join(file));
        files.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The job's whole environment.
    pub fn complete(self, user: &Account, tokens: Vec<(String, String)>) -> Variables {
        let os = |(name, value): (String, String)| (name.into(), value.into());
        let mut variables = self.inherited;
        variables.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        // These name directories of the caller's that the job does not have.
        variables.retain(|name, _| name != "TMPDIR" && name != "XDG_RUNTIME_DIR");
        let own = [("HOME", view::HOME), ("USER", &user.name), ("LOGNAME", &user.name)];
        variables.extend(own.map(|(name, value)| (name.into(), value.into())));
        variables.extend(self.chosen);
        variables.extend(trust::variables(view::BUNDLE, view::CA).into_iter().map(os));
        variables.extend(tokens.into_iter().map(os));
        variables
    }
}

fn names_roots(variable: &OsStr) -> bool {
    trust::variables("", "").iter().any(|(name, _)| variable == name.as_str())
}

/// The directories in which a job with these variables looks for programs.
pub fn program_directories(variables: &Variables) -> Vec<PathBuf> {
    let path = variables.get(OsStr::new("PATH")).into_iter().flat_map(std::env::split_paths);
    let roots = ["VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME"].map(|name| variables.get(OsStr::new(name)));
    let roots = roots.into_iter().flatten().map(|root| PathBuf::from(root).join("bin"));
    path.chain(roots).filter(|directory| directory.is_absolute()).collect()
}
