//! Putting the shim into Docker's daemon.json, and taking it out.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Map, Value, json};

use super::invocation::{PREVIOUS, RUNTIME, RUNTIME_ARG, STATE_DIR};

const NAME: &str = "evalguard";
const DEFAULT: &str = "default-runtime";

type Settings = Map<String, Value>;

/// Docker's configuration file.
pub struct DaemonFile {
    path: PathBuf,
    /// `None` if there is no file.
    bytes: Option<Vec<u8>>,
    settings: Settings,
}

impl DaemonFile {
    pub fn read(path: &Path) -> Result<Self> {
        // A symbolic link stays one.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => Some(read.with_context(|| format!("cannot read {}", path.display()))?),
        };
        let settings = parse(bytes.as_deref().unwrap_or_default());
        let settings =
            settings.with_context(|| format!("{} is not a JSON object in UTF-8", path.display()))?;
        Ok(Self { path, bytes, settings })
    }

    /// Makes `binary` the default runtime, and gives the name of the one that it stands in front of.
    pub fn install(&self, binary: &Path, state_dir: Option<&Path>) -> Result<String> {
        let mut settings = self.settings.clone();
        let was_installed = remove(&mut settings);
        let behind = add(&mut settings, binary, state_dir)?;
        if let Some(bytes) = self.bytes.as_ref().filter(|_| !was_installed) {
            self.write(&self.backup(), bytes)?;
        }
        self.write(&self.path, &pretty(&settings))?;
        Ok(behind)
    }

    /// False if it was not installed. With no other change since, the file gets its very bytes back.
    pub fn uninstall(&self) -> Result<bool> {
        let mut settings = self.settings.clone();
        if !remove(&mut settings) {
            return Ok(false);
        }
        let backup = fs::read(self.backup()).ok();
        let unchanged = |bytes: &[u8]| {
            parse(bytes).is_ok_and(|mut before| {
                remove(&mut before);
                before == settings
            })
        };
        match &backup {
            Some(bytes) if unchanged(bytes) => self.write(&self.path, bytes)?,
            None if settings.is_empty() => fs::remove_file(&self.path)?,
            _ => self.write(&self.path, &pretty(&settings))?,
        }
        if backup.is_some() {
            fs::remove_file(self.backup())?;
        }
        Ok(true)
    }

    /// Has the running dockerd read its configuration again, which disturbs no container. False if
    /// none is found.
    pub fn reload(&self) -> bool {
        let pid_file = self.settings.get("pidfile").and_then(Value::as_str).unwrap_or("/run/docker.pid");
        let pid = fs::read_to_string(pid_file).ok().and_then(|text| text.trim().parse().ok());
        let is_dockerd =
            |pid: &i32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"dockerd\n");
        pid.filter(is_dockerd)
            .and_then(Pid::from_raw)
            .is_some_and(|pid| kill_process(pid, Signal::HUP).is_ok())
    }

    fn backup(&self) -> PathBuf {
        self.path.with_added_extension("before-evalguard")
    }

    /// Writes a file whole or not at all, with the owner and mode of daemon.json.
    fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let write = || {
            let directory = path.parent().context("it has no directory")?;
            fs::create_dir_all(directory)?;
            let mut draft = tempfile::NamedTempFile::new_in(directory)?;
            let like = fs::metadata(&self.path).ok();
            fchown(&draft, like.as_ref().map(|like| like.uid()), like.as_ref().map(|like| like.gid()))?;
            draft
                .as_file()
                .set_permissions(like.map_or(Permissions::from_mode(0o644), |like| like.permissions()))?;
            draft.write_all(bytes)?;
            draft.as_file().sync_all()?;
            anyhow::Ok(draft.into_temp_path().persist(path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Like dockerd, takes a byte order mark, and an empty file.
fn parse(bytes: &[u8]) -> serde_json::Result<Settings> {
    match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes) {
        blank if blank.trim_ascii().is_empty() => Ok(Settings::new()),
        json => serde_json::from_slice(json),
    }
}

fn pretty(settings: &Settings) -> Vec<u8> {
    format!("{:#}\n", json!(settings)).into_bytes()
}

/// All that the shim and `uninstall` need goes into the runtime's arguments, so nothing else is kept.
fn add(settings: &mut Settings, binary: &Path, state_dir: Option<&Path>) -> Result<String> {
    let previous = settings.insert(DEFAULT.into(), NAME.into());
    let previous = previous.as_ref().and_then(Value::as_str).filter(|name| !name.is_empty());
    let runtimes = settings.entry("runtimes").or_insert(Value::Null);
    ensure!(runtimes.is_object() || runtimes.is_null(), "`runtimes` in daemon.json is not an object");

    let mut arguments = Vec::from_iter(state_dir.map(|path| format!("{STATE_DIR}{}", path.display())));
    arguments.extend(previous.map(|name| format!("{PREVIOUS}{name}")));
    if let Some(name) = previous.filter(|name| !["runc", "io.containerd.runc.v2"].contains(name)) {
        let Some(path) = runtimes[name]["path"].as_str() else {
            bail!(
                "Docker's default runtime, {name}, has no `path` in daemon.json, so evalguard cannot stand in \
                 front of it: make runc the default first"
            );
        };
        arguments.push(format!("{RUNTIME}{path}"));
        let words = arguments_of(&runtimes[name]).flat_map(str::split_whitespace);
        arguments.extend(words.map(|word| format!("{RUNTIME_ARG}{word}")));
    }

    let binary = binary.to_str().context("evalguard's path is not UTF-8")?;
    runtimes[NAME] = json!({"path": binary});
    if !arguments.is_empty() {
        // dockerd pastes these into a shell script, unquoted.
        let is_plain = |word: &&str| word.chars().all(|c| c.is_alphanumeric() || "/._-=:,+@%".contains(c));
        if let Some(word) = arguments.iter().map(String::as_str).chain([binary]).find(|word| !is_plain(word))
        {
            bail!("Docker cannot pass {word:?} to a runtime: use paths with no spaces or special characters");
        }
        runtimes[NAME]["runtimeArgs"] = arguments.into();
    }
    Ok(previous.unwrap_or("runc").to_owned())
}

/// Whether there was anything to remove.
fn remove(settings: &mut Settings) -> bool {
    let entry = settings.get_mut("runtimes").and_then(|runtimes| runtimes.as_object_mut()?.remove(NAME));
    if settings.get("runtimes").is_some_and(|runtimes| runtimes.is_null() || *runtimes == json!({})) {
        settings.remove("runtimes");
    }
    let is_default = settings.get(DEFAULT).is_some_and(|name| name == NAME);
    if is_default {
        match entry.iter().flat_map(arguments_of).find_map(|argument| argument.strip_prefix(PREVIOUS)) {
            Some(previous) => settings.insert(DEFAULT.into(), previous.into()),
            None => settings.remove(DEFAULT),
        };
    }
    is_default || entry.is_some()
}

fn arguments_of(runtime: &Value) -> impl Iterator<Item = &str> {
    runtime["runtimeArgs"].as_array().into_iter().flatten().filter_map(Value::as_str)
}
