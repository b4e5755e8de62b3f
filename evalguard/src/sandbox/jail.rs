//! A job's init, seen from its supervisor.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use evalguard_common::Reason;
use rustix::process::{WaitId, WaitIdOptions};
use tokio::sync::{broadcast, mpsc};
use tokio::task::spawn_blocking;

use super::channel::Channel;
use super::console::FORWARDED;
use super::init::{Order, Plan, Report};
use super::request::{Event, Events, note};
use crate::job::{Job, News};
use crate::policy::OnTrip;
use crate::record::{Attempt, Trip};
use crate::sys::cgroup::Cgroup;
use crate::sys::spawn;

const KILLED: u8 = 128 + libc::SIGKILL as u8;

/// A job that freezes this soon after it was told to end never got to act on it, and is killed.
const OVERTAKEN: Duration = Duration::from_secs(1);

pub struct Jail<'a> {
    job: &'a Job,
    cgroup: Arc<Cgroup>,
    channel: Arc<Channel>,
    init: OwnedFd,
}

impl<'a> Jail<'a> {
    pub fn start(job: &'a Job, cgroup: Arc<Cgroup>, plan: &Plan, stdio: [OwnedFd; 3]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let null = File::open("/dev/null")?;
        let init = spawn::init(
            [c"evalguard", c"run-init"],
            cgroup.as_fd(),
            [theirs.as_fd(), null.as_fd(), null.as_fd()],
        );
        let init = init.context("cannot make the job's namespaces, for which `run` needs CAP_SYS_ADMIN")?;
        drop(theirs);
        let channel = Channel::new(ours);
        channel.send(plan, &stdio.each_ref().map(AsFd::as_fd)).context("the job's init did not start")?;
        Ok(Self { job, cgroup, channel, init })
    }

    /// Returns the command's exit status, once all of the job's processes are gone.
    pub async fn watch(
        self,
        mut signals: mpsc::Receiver<i32>,
        mut news: broadcast::Receiver<News>,
        events: &Events,
    ) -> Result<u8> {
        let mut reports = self.channel.incoming()?;
        let (mut started, mut tripped, mut attended) = (false, false, true);
        let mut told_to_end = None;
        let status = loop {
            tokio::select! {
                report = reports.recv() => match report {
                    Some(Report::Note(text)) => note(events, &text),
                    Some(Report::Running) => {
                        started = true;
                        let _ = events.send(Event::Running);
                    }
                    Some(Report::Stopped) => drop(events.send(Event::Stopped)),
                    Some(Report::Refused { thread, protocol }) => self.record(thread, protocol),
                    Some(Report::Failed(cause)) => bail!(cause),
                    Some(Report::Exited(status)) => break status,
                    None if started || self.job.status().trip.is_some() => break KILLED,
                    None => bail!("the job's init died before the command started"),
                },
                signal = signals.recv(), if attended => match signal {
                    Some(signal) => {
                        let ends = matches!(signal, libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT);
                        told_to_end = ends.then(Instant::now).or(told_to_end);
                        self.pass_on(signal, ends)?;
                    }
                    None => {
                        attended = false;
                        self.cgroup.kill()?;
                    }
                },
                heard = news.recv() => if let Ok(News::Tripped(_, trip)) = heard {
                    note(events, &describe(&trip));
                    tripped = true;
                    if trip.action == OnTrip::Freeze {
                        let _ = events.send(Event::Frozen);
                        if told_to_end.is_some_and(|told| told.elapsed() < OVERTAKEN) {
                            self.cgroup.kill()?;
                        }
                    }
                }
            }
        };
        if let Some(trip) = self.job.status().trip.filter(|_| !tripped) {
            note(events, &describe(&trip));
        }
        // A freeze may catch init between its last report and its exit.
        let _ = self.cgroup.kill();
        spawn_blocking(move || {
            rustix::process::waitid(WaitId::PidFd(self.init.as_fd()), WaitIdOptions::EXITED)
        })
        .await?
        .ok();
        Ok(status)
    }

    /// A frozen job can act on no signal, so one that `ends` kills it.
    fn pass_on(&self, signal: i32, ends: bool) -> Result<()> {
        let frozen = self.job.status().trip.is_some_and(|trip| trip.action == OnTrip::Freeze);
        if frozen && ends {
            self.cgroup.kill()?;
        } else if !frozen && FORWARDED.contains(&signal) {
            // If init has just exited, its last report is on the way.
            let _ = self.channel.send(&Order::Signal(signal), &[]);
        }
        Ok(())
    }

    fn record(&self, thread: u32, protocol: String) {
        let (pid, command) = identify(&self.cgroup, thread).unzip();
        let attempt = Attempt {
            reason: Some(Reason::Protocol),
            protocol: Some(protocol),
            pid,
            command,
            ..Attempt::default()
        };
        self.job.record(attempt, 1);
        let _ = self.channel.send(&Order::Recorded, &[]);
    }
}

/// The process id, as the host sees it, and the name of the job's thread with this id in the jail.
fn identify(cgroup: &Cgroup, thread: u32) -> Option<(u32, String)> {
    // A job with very many threads gets a record without them, rather than a slow supervisor.
    const MOST_THREADS: usize = 256;
    let threads = fs::read_to_string(cgroup.path().join("cgroup.threads")).ok()?;
    threads.lines().rev().take(MOST_THREADS).find_map(|id| {
        let status = fs::read(Path::new("/proc").join(id).join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        field("NSpid:\t")?.split('\t').nth(1).filter(|inner| inner.parse() == Ok(thread))?;
        Some((field("Tgid:\t")?.parse().ok()?, field("Name:\t")?.to_owned()))
    })
}

fn describe(trip: &Trip) -> String {
    let cause = match (trip.budget.as_str(), trip.run) {
        ("log", _) => "its log cannot be written".to_owned(),
        (budget, true) => format!("its run's `{budget}` budget is spent"),
        (budget, false) => format!("its `{budget}` budget is spent"),
    };
    let effect = match trip.action {
        OnTrip::Block => "it has no network",
        OnTrip::Freeze => "it is frozen until you end it, with Ctrl-C or SIGTERM",
        OnTrip::Kill => "it is killed",
    };
    format!("the job has tripped: {cause}, and {effect}")
}
