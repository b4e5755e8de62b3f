//! What the commands that read logs share: finding logs and keys, progress, and output.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use parking_lot::Mutex;
use walkdir::WalkDir;

use crate::audit::{Joined, TrustedKeys, latest_log, segment};
use crate::state::{Id, StateDir};
use crate::text::Inert;

#[derive(clap::Args)]
pub struct Keys {
    /// Trust the public keys in this file, or in this folder's *.pub [default: this node's log.pub]
    #[arg(long, value_name = "FILE")]
    key: Vec<PathBuf>,
}

impl Keys {
    /// `None` if none was given and this machine has none.
    pub fn load(&self) -> Result<Option<TrustedKeys>> {
        let own = TrustedKeys::path(&StateDir::from_env()?);
        let mut files = Vec::new();
        for given in &self.key {
            files.extend(files_in(given, |path| path.extension().is_some_and(|end| end == "pub"))?);
        }
        match &self.key[..] {
            [] => own.exists().then(|| TrustedKeys::read(&[own])).transpose(),
            _ => TrustedKeys::read(&files).map(Some),
        }
    }

    pub fn require(&self) -> Result<TrustedKeys> {
        self.load()?
            .context("there is no key to trust: give --key with the log.pub of the node that wrote the log")
    }
}

#[derive(Debug, thiserror::Error)]
#[error("there is no log (*.jsonl) in {0}")]
pub struct NoLogs(String);

/// The logs that arguments name, each once. One names a file, a folder of logs or a job. In a
/// downloaded copy, a folder of segments is one log.
pub fn find(arguments: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (mut logs, mut seen) = (Vec::new(), BTreeSet::new());
    for argument in arguments {
        let found = files_in(&locate(argument)?, is_log)?.into_iter().map(whole);
        logs.extend(found.filter(|path| seen.insert(path.canonicalize().unwrap_or(path.clone()))));
    }
    ensure!(!logs.is_empty(), NoLogs(shown(&arguments[0])));
    Ok(logs)
}

/// A segment's folder, or else the path itself.
fn whole(path: PathBuf) -> PathBuf {
    let folder = |path: &Path| segment(path).and(path.parent()).map(Path::to_owned);
    // Seen from inside the folder, the path does not name it.
    folder(&path).or_else(|| folder(&path.canonicalize().ok()?)).unwrap_or(path)
}

/// The path itself if it exists, or else the latest log of the job with that id.
pub fn locate(argument: &Path) -> Result<PathBuf> {
    let Err(error) = argument.metadata() else { return Ok(argument.to_owned()) };
    let (state, job) = (StateDir::from_env()?, argument.to_str().and_then(|job| job.parse::<Id>().ok()));
    let of_job = job.map(|job| latest_log(&state, &job)).filter(|path| path.exists());
    of_job.ok_or(error).with_context(|| format!("cannot open {}", shown(argument)))
}

pub fn files_in(path: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in WalkDir::new(path).sort_by_file_name() {
        let entry = entry.map_err(|error| unlisted(path, error))?.into_path();
        files.extend((entry.is_file() && wanted(&entry)).then_some(entry));
    }
    Ok(files)
}

fn unlisted(top: &Path, error: walkdir::Error) -> anyhow::Error {
    let folder = error.path().unwrap_or(top).to_owned();
    let is_ours = StateDir::from_env().is_ok_and(|state| folder == state.logs());
    match error.io_error() {
        Some(cause) if is_ours && cause.kind() == ErrorKind::PermissionDenied => {
            anyhow!("{}: only root can list it: use sudo, or give a job's id", shown(&folder))
        }
        Some(cause) => anyhow!("cannot list {}: {cause}", shown(&folder)),
        None => anyhow!("{}", Inert(&error.to_string())),
    }
}

/// By its name, so that a mangled log is not passed over, or by its start, since `--log` takes any name.
pub fn is_log(path: &Path) -> bool {
    const START: &[u8] = br#"{"seq":0,"time":"#;
    let mut start = [0; START.len()];
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("jsonl"))
        || (File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == START)
}

pub type Input = Box<dyn Read>;

pub fn open(path: &Path) -> Result<Input> {
    let input = if path.is_dir() {
        Joined::open(path).map(|joined| Box::new(joined) as Input)
    } else {
        File::open(path).map(|file| Box::new(file) as Input)
    };
    input.with_context(|| format!("cannot open {}", shown(path)))
}

/// A job may have named the file.
pub fn shown(path: &Path) -> String {
    Inert(&path.to_string_lossy()).to_string()
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is not a failure.
pub fn output(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    match write(&mut out).and_then(|()| Ok(out.flush()?)) {
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

/// A line on a terminal's standard error, for reads that take long enough to wonder about.
pub struct Progress {
    total: u64,
    done: AtomicU64,
    /// When it is next drawn, and whether it has been. `None` off a terminal.
    next: Option<Mutex<(Instant, bool)>>,
}

impl Progress {
    const PERIOD: Duration = Duration::from_millis(200);

    pub fn over(logs: &[PathBuf]) -> Self {
        let total =
            logs.iter().flat_map(WalkDir::new).filter_map(|it| Some(it.ok()?.metadata().ok()?.len())).sum();
        let next = io::stderr().is_terminal().then(|| Mutex::new((Instant::now() + Self::PERIOD, false)));
        Self { total, done: AtomicU64::new(0), next }
    }

    pub fn watch(&self, input: impl Read) -> impl Read {
        Watched { input, progress: self }
    }

    fn advance(&self, bytes: u64) {
        let done = self.done.fetch_add(bytes, Relaxed) + bytes;
        let next = self.next.as_ref().map(Mutex::lock);
        if let Some(mut next) = next.filter(|next| next.0 <= Instant::now()) {
            *next = (Instant::now() + Self::PERIOD, true);
            let total = self.total.max(done).max(1);
            eprint!("\rreading: {}% of {}\x1b[K", done * 100 / total, ByteSize(total).display().si());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.next.as_ref().is_some_and(|next| next.lock().1) {
            eprint!("\r\x1b[K");
        }
    }
}

struct Watched<'a, R> {
    input: R,
    progress: &'a Progress,
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|&read| self.progress.advance(read as u64))
    }
}
