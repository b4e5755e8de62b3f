//! The one thread that writes and syncs a supervisor's logs. It sleeps while none has work.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::appender::Appender;
use super::pending::{FOLD, Pending};
use crate::sys::heap;

/// How long written records wait for others to share their sync. With `FOLD`, well under a second.
const SYNC: Duration = Duration::from_millis(400);

pub struct OpenLog {
    pub path: PathBuf,
    pub pending: Mutex<Pending>,
    pub failed: AtomicBool,
    /// Locked before `pending`, so that batches reach the file in the order they were taken.
    appender: Mutex<Appender>,
    /// Held during a sync. True once the file's name is on disk too.
    named: Mutex<bool>,
    sync_queued: AtomicBool,
    retry_queued: AtomicBool,
}

impl OpenLog {
    pub fn new(path: PathBuf, appender: Appender, pending: Pending) -> Self {
        Self {
            path,
            pending: Mutex::new(pending),
            failed: AtomicBool::new(false),
            appender: Mutex::new(appender),
            named: Mutex::new(false),
            sync_queued: AtomicBool::new(false),
            retry_queued: AtomicBool::new(false),
        }
    }

    /// Writes what waits and a checkpoint in one call, so only a torn write leaves a record unsigned.
    pub fn flush(&self) -> io::Result<()> {
        let mut appender = self.appender.lock();
        // While the disk refuses, records stay in `pending`, where they fold and are bounded.
        self.note(appender.write())?;
        let (batch, now) = {
            let mut pending = self.pending.lock();
            (pending.take(), Timestamp::now())
        };
        let records = batch.into_records();
        let mut lengths: Vec<_> = records.iter().map(|(time, event)| appender.push(*time, event)).collect();
        if let Some(first) = lengths.first_mut() {
            *first += appender.sign(now);
        }
        let mut pending = self.pending.lock();
        records.iter().zip(lengths).for_each(|((_, event), length)| pending.charge(event, length));
        drop(pending);
        self.note(appender.write())
    }

    pub fn sync(&self) -> io::Result<()> {
        let mut named = self.named.lock();
        let mut appender = self.appender.lock();
        if !std::mem::take(&mut appender.unsynced) {
            return Ok(());
        }
        let file = appender.file.clone();
        drop(appender);
        self.note(file.sync_data()).inspect_err(|_| self.appender.lock().unsynced = true)?;
        if !std::mem::replace(&mut *named, true) {
            // Some file systems cannot sync a directory, and the records are safe without it.
            let _ = self.path.parent().map(|parent| File::open(parent)?.sync_all());
        }
        Ok(())
    }

    /// Lets another writer take the file, and checks that its name still leads to it.
    pub fn release(&self) -> io::Result<()> {
        let file = self.appender.lock().file.clone();
        file.unlock()?;
        let ours = file.metadata()?;
        match fs::symlink_metadata(&self.path) {
            Ok(found) if (found.dev(), found.ino()) == (ours.dev(), ours.ino()) => Ok(()),
            _ => Err(io::Error::other("it was moved, removed or replaced while the job ran")),
        }
    }

    fn note(&self, outcome: io::Result<()>) -> io::Result<()> {
        outcome.inspect_err(|error| {
            if !self.failed.swap(true, Relaxed) {
                tracing::error!("cannot write the log {}: {error}", self.path.display());
            }
        })
    }
}

#[derive(Clone, Copy)]
enum Task {
    Flush,
    Retry,
    Sync,
}

#[derive(Default)]
struct Agenda {
    /// By when they are due, and then by arrival.
    writes: BTreeMap<(Instant, u64), (Task, Arc<OpenLog>)>,
    syncs: BTreeMap<(Instant, u64), (Task, Arc<OpenLog>)>,
    arrivals: u64,
    stopping: bool,
}

#[derive(Default)]
struct Shared {
    agenda: Mutex<Agenda>,
    changed: Condvar,
}

/// Once dropped, its thread writes what is left and ends.
pub struct Flusher(Arc<Shared>);

impl Flusher {
    pub fn start() -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        std::thread::Builder::new().name("log writer".into()).spawn(move || theirs.work())?;
        Ok(Self(shared))
    }

    pub fn flush_after(&self, log: &Arc<OpenLog>, wait: Duration) {
        self.0.plan(Task::Flush, log, wait);
    }

    pub fn flush_soon(&self, log: &Arc<OpenLog>) {
        self.flush_after(log, FOLD);
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        self.0.agenda.lock().stopping = true;
        self.0.changed.notify_one();
    }
}

impl Shared {
    fn plan(&self, task: Task, log: &Arc<OpenLog>, wait: Duration) {
        let mut agenda = self.agenda.lock();
        agenda.arrivals += 1;
        let due = (Instant::now() + wait, agenda.arrivals);
        let list = if matches!(task, Task::Sync) { &mut agenda.syncs } else { &mut agenda.writes };
        list.insert(due, (task, log.clone()));
        if list.first_key_value().is_some_and(|(first, _)| *first == due) {
            self.changed.notify_one();
        }
    }

    fn work(&self) {
        let mut synced = Instant::now();
        while let Some((task, log)) = self.next(synced) {
            let outcome = match task {
                Task::Flush => log.flush(),
                Task::Sync => {
                    log.sync_queued.store(false, Relaxed);
                    let outcome = log.sync();
                    synced = Instant::now();
                    outcome
                }
                Task::Retry => {
                    log.retry_queued.store(false, Relaxed);
                    log.flush().and_then(|()| log.sync()).inspect(|()| log.failed.store(false, Relaxed))
                }
            };
            if outcome.is_err() || log.failed.load(Relaxed) {
                if !self.agenda.lock().stopping && !log.retry_queued.swap(true, Relaxed) {
                    self.plan(Task::Retry, &log, FOLD);
                }
            } else if log.appender.lock().unsynced && !log.sync_queued.swap(true, Relaxed) {
                self.plan(Task::Sync, &log, SYNC);
            }
        }
    }

    /// Writes go before syncs, so a checkpoint waits for one slow sync at most, and never for a
    /// queue of them. Writes that never pause still make way for a sync now and then.
    fn next(&self, synced: Instant) -> Option<(Task, Arc<OpenLog>)> {
        let mut agenda = self.agenda.lock();
        loop {
            let now = Instant::now();
            let write = agenda.writes.first_key_value().map(|((due, _), _)| *due);
            let sync = agenda.syncs.first_key_value().map(|((due, _), _)| *due);
            let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now || agenda.stopping);
            if is_due(sync) && (!is_due(write) || now > synced + FOLD / 4) {
                return agenda.syncs.pop_first().map(|(_, work)| work);
            } else if is_due(write) {
                return agenda.writes.pop_first().map(|(_, work)| work);
            }
            match write.into_iter().chain(sync).min() {
                Some(due) => drop(self.changed.wait_until(&mut agenda, due)),
                None if agenda.stopping => return None,
                None => {
                    self.changed.wait_for(&mut agenda, heap::TIDY);
                    MutexGuard::unlocked(&mut agenda, heap::empty_cache);
                }
            }
        }
    }
}
