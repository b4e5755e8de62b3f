//! The log: a hash chain with signed checkpoints, one file for each job. docs/log.md has the format.

mod appender;
mod chain;
mod flusher;
mod keys;
mod line;
mod pending;
mod reader;
mod ship;
#[cfg(test)]
mod tests;

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use rustix::fs::{XattrFlags, fsetxattr};

pub use keys::TrustedKeys;
pub use reader::{Reader, summarize};
pub use ship::{Comparison, Joined, compare, default_profile, segment, ship};

use self::appender::Appender;
use self::flusher::{Flusher, OpenLog};
use self::keys::SigningKey;
use self::line::Link;
use self::pending::Pending;
use self::ship::{Shipment, Shipper};
use crate::record::{Attempt, End, Event, Start};
use crate::report::Integrity;
use crate::state::{Id, StateDir};

/// Writes every log of one supervisor, off the path of any verdict.
pub struct Writer {
    state: StateDir,
    key: Arc<SigningKey>,
    flusher: Arc<Flusher>,
    shipper: Option<Arc<Shipper>>,
}

/// One job's log. No method but `flush`, `close` and `suspend` waits for the disk.
pub struct Log {
    open: Arc<OpenLog>,
    flusher: Arc<Flusher>,
    shipment: Option<Shipment>,
}

/// What a log held when it was taken up again.
#[derive(Debug, Default)]
pub struct Resumed {
    /// The sum of the counts of its `allow`, `deny` and `lost` records.
    pub attempts: u64,
    /// The sum of the counts of its `lost` records.
    pub lost: u64,
    pub has_trip: bool,
    /// It ends with its `end` record already, and takes no more.
    pub closed: bool,
}

impl Writer {
    /// Loads the signing key, making it on first use, and starts shipping if that is set up.
    pub fn open(state: &StateDir) -> Result<Self> {
        let key = Arc::new(SigningKey::of(state)?);
        Ok(Self {
            state: state.clone(),
            key,
            flusher: Arc::new(Flusher::start()?),
            shipper: Shipper::start(state)?,
        })
    }

    /// Creates a log, exclusively and following no symlink, and writes its `start` record.
    /// With no `path`, it goes under the state directory. `owner` may read it.
    pub fn create(&self, job: &Id, path: Option<&Path>, owner: u32, start: Start) -> Result<Log> {
        let now = Timestamp::now();
        let create = |path: &Path| append_only().create_new(true).mode(0o600).open(path);
        let chosen = path.map(std::path::absolute).transpose()?;
        let mut path = chosen.clone().unwrap_or_else(|| self.state.logs().join(format!("{job}.jsonl")));
        let mut file = create(&path);
        let exists = |file: &io::Result<File>| matches!(file, Err(e) if e.kind() == ErrorKind::AlreadyExists);
        if chosen.is_none() && exists(&file) {
            path.set_file_name(format!("{job}@{}.jsonl", now.strftime("%Y%m%dT%H%M%S%.6fZ")));
            file = create(&path);
        }
        let shown = path.display();
        ensure!(!exists(&file), "{shown} exists, and a log is never overwritten: choose another path");
        let file = file.with_context(|| format!("cannot make the log {shown}"))?;
        file.lock()?;
        if let Err(error) = let_read(&file, owner) {
            tracing::warn!("only root can read {shown}: its file system takes no access list ({error})");
        }

        let mut appender = Appender::new(file, job.clone(), self.key.clone(), Link::default());
        appender.push(now, &Event::Start(start));
        if let Err(error) = appender.write() {
            let _ = std::fs::remove_file(&path);
            return Err(error).with_context(|| format!("cannot write the log {shown}"));
        }
        if chosen.is_none() {
            self.mark_latest(job, &path).with_context(|| format!("cannot link to the log {shown}"))?;
        }
        self.keep(job, path, appender, Pending::default())
    }

    /// Only root can list the logs, so once a job id has had two, a link tells which is the latest.
    fn mark_latest(&self, job: &Id, path: &Path) -> io::Result<()> {
        if latest_log(&self.state, job) == path {
            return Ok(());
        }
        let name = path.file_name().unwrap_or_default();
        let link = tempfile::Builder::new().make_in(self.state.logs(), |link| symlink(name, link))?;
        Ok(link.into_temp_path().persist(latest_link(&self.state, job))?)
    }

    /// Goes on with a log whose writer stopped or died. One that was altered meanwhile is an
    /// error, and is left as it was found.
    pub fn resume(&self, job: &Id, path: &Path) -> Result<(Log, Resumed)> {
        let shown = path.display();
        let file = append_only().open(path);
        let file = file.with_context(|| format!("cannot open the log {shown}"))?;
        let found = file.metadata()?;
        let ours = found.is_file() && found.uid() == rustix::process::geteuid().as_raw();
        ensure!(ours, "{shown} is no longer the file that evalguard made");
        file.try_lock().map_err(|_| anyhow!("another process is writing {shown}"))?;

        let keys = TrustedKeys::of(&self.state)?;
        let mut reader = Reader::new(&file, &keys);
        let (mut pending, mut resumed) = (Pending::default(), Resumed::default());
        let mut take = |record: crate::record::Record, length: usize| {
            ensure!(record.job == *job, "{shown} is the log of {}, not of {job}", record.job);
            pending.charge(&record.event, length);
            match record.event {
                Event::Allow(counted) | Event::Deny(counted) => {
                    resumed.attempts = resumed.attempts.saturating_add(counted.count)
                }
                Event::Lost { count } => resumed.lost = resumed.lost.saturating_add(count),
                Event::Trip(_) => resumed.has_trip = true,
                Event::End(_) => resumed.closed = true,
                _ => {}
            }
            Ok(())
        };
        while let Some((record, line)) = reader.next_record()? {
            take(record, line.len())?;
        }
        let mut tail = reader.into_tail();
        if let Some(record) = tail.completed.take() {
            take(record, 0)?;
        }
        if let Integrity::Altered { line, cause } = tail.integrity {
            bail!("{shown} was altered while evalguard was away, at line {line}: {cause}");
        }
        ensure!(tail.link.seq > 0, "{shown} has lost its first record");
        resumed.attempts = resumed.attempts.saturating_add(resumed.lost);

        let mut appender = Appender::new(file, job.clone(), self.key.clone(), tail.link);
        if tail.unterminated {
            appender.end_line();
        }
        if let Some(torn) = tail.torn {
            appender.push(Timestamp::now(), &Event::Torn(torn));
        }
        pending.lost = resumed.lost;
        pending.shut = resumed.closed;
        let log = self.keep(job, path.to_owned(), appender, pending)?;
        if let Some(shipment) = log.shipment.as_ref().filter(|_| resumed.closed) {
            log.flush()?;
            shipment.finish();
        }
        Ok((log, resumed))
    }

    fn keep(&self, job: &Id, path: PathBuf, appender: Appender, pending: Pending) -> Result<Log> {
        let shipment =
            self.shipper.as_ref().map(|shipper| shipper.add(job, appender.file.clone())).transpose();
        let shipment = shipment.with_context(|| format!("cannot ship the log {}", path.display()))?;
        let open = Arc::new(OpenLog::new(path, appender, pending));
        self.flusher.flush_soon(&open);
        Ok(Log { open, flusher: self.flusher.clone(), shipment })
    }
}

impl Log {
    pub fn path(&self) -> PathBuf {
        self.open.path.clone()
    }

    /// Records `count` attempts, folding repeats. Past the log's bounds on memory and disk, it
    /// keeps less detail. Counts stay exact.
    pub fn attempt(&self, attempt: Attempt, count: u64) {
        self.add(|pending| pending.attempt(attempt, count));
    }

    /// Records anything else, after the attempts recorded before it.
    pub fn event(&self, event: Event) {
        self.add(|pending| pending.event(event));
    }

    fn add(&self, add: impl FnOnce(&mut Pending)) {
        let mut pending = self.open.pending.lock();
        if pending.shut {
            return;
        }
        add(&mut pending);
        let wait = pending.hasten();
        drop(pending);
        if let Some(wait) = wait {
            self.flusher.flush_after(&self.open, wait);
        }
    }

    /// The sum of the counts of this log's `lost` records, written or waiting.
    pub fn lost(&self) -> u64 {
        self.open.pending.lock().lost
    }

    /// Whether a write has failed. What could not be written is kept, and tried again.
    pub fn failed(&self) -> bool {
        self.open.failed.load(Relaxed)
    }

    /// Writes all that waits now, so that a reader of the file sees it.
    pub fn flush(&self) -> Result<()> {
        let written = self.open.flush();
        self.flusher.flush_soon(&self.open);
        written.with_context(|| format!("cannot write the log {}", self.open.path.display()))
    }

    /// Writes all that waits and a checkpoint, and leaves the log to be resumed.
    pub fn suspend(&self) -> Result<()> {
        self.shut(None)
    }

    /// Writes all that waits and the signed `end`, and syncs. Where logs are shipped, it may also
    /// wait three seconds for the store.
    pub fn close(&self, end: End) -> Result<()> {
        let closed = self.shut(Some(end));
        self.shipment.iter().for_each(Shipment::finish);
        closed
    }

    fn shut(&self, end: Option<End>) -> Result<()> {
        let mut pending = self.open.pending.lock();
        if let Some(end) = end.filter(|_| !pending.shut) {
            pending.event(Event::End(end));
        }
        pending.shut = true;
        drop(pending);
        let done = self.open.flush().and_then(|()| self.open.sync());
        match done {
            Ok(()) => self.open.release(),
            Err(_) => {
                self.flusher.flush_soon(&self.open);
                done
            }
        }
        .with_context(|| format!("cannot write the log {}", self.open.path.display()))
    }
}

/// Where the latest log of this job id is, of those in the state directory.
pub fn latest_log(state: &StateDir, job: &Id) -> PathBuf {
    state.logs().join(latest_link(state, job).read_link().unwrap_or_else(|_| format!("{job}.jsonl").into()))
}

fn latest_link(state: &StateDir, job: &Id) -> PathBuf {
    state.logs().join(format!("{job}@latest"))
}

/// Reads a length of time such as `90d` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    crate::policy::duration(text)
        .context("a length of time is written in days or less, such as 90d, 12h or 30s")
}

fn append_only() -> OpenOptions {
    let mut options = OpenOptions::new();
    // Without O_NONBLOCK, a FIFO put in the log's place would hang the supervisor.
    options.read(true).append(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

/// Lets one user read a file that stays root's: the job may run as that user, and an owner can
/// make a file writable. The layout is that of linux/posix_acl_xattr.h.
fn let_read(file: &File, user: u32) -> io::Result<()> {
    const NO_ID: u32 = u32::MAX;
    if user == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let (owner, named, group, mask, others) = (0x01_u16, 0x02, 0x04, 0x10, 0x20);
    let mut list = 2_u32.to_le_bytes().to_vec();
    for (tag, mode, id) in
        [(owner, 6_u16, NO_ID), (named, 4, user), (group, 0, NO_ID), (mask, 4, NO_ID), (others, 0, NO_ID)]
    {
        list.extend([tag.to_le_bytes(), mode.to_le_bytes()].concat());
        list.extend(id.to_le_bytes());
    }
    Ok(fsetxattr(file, "system.posix_acl_access", &list, XattrFlags::empty())?)
}
