//! The caller's side of a job: its standard descriptors, its terminal and its signals.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, Stat};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, SpecialCodeIndex, Termios};
use tokio::signal::unix::{Signal, SignalKind};
use tokio::sync::mpsc::UnboundedReceiver;

use super::relay;
use super::request::Event;
use crate::sys::spawn;

/// The signals that are passed on to the job.
pub const FORWARDED: [i32; 9] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTSTP,
    libc::SIGCONT,
];
/// How often a `run` in the background looks whether it is back in front. A shell's `fg` sends no signal.
const GLANCE: Duration = Duration::from_millis(100);

pub struct Console {
    terminal: Option<Terminal>,
    /// Input that is relayed, once the job has started.
    input: Option<(OwnedFd, OwnedFd)>,
    /// The output of the job's terminal, relayed once the caller's has ceased to alter it.
    screen: Option<(OwnedFd, OwnedFd)>,
    outputs: Vec<JoinHandle<()>>,
    signals: Vec<(i32, Signal)>,
}

/// The caller's terminal, and the master side of the job's.
struct Terminal {
    outer: OwnedFd,
    master: OwnedFd,
    /// It is the job's standard input.
    typed_at: bool,
    /// It is the job's standard output. If not, a pipeline may be writing to it too.
    drawn_on: bool,
    /// The caller's settings, while keys go to the job untouched.
    saved: Option<Termios>,
}

pub fn is_null(found: &Stat) -> bool {
    FileType::from_raw_mode(found.st_mode).is_char_device() && found.st_rdev == rustix::fs::makedev(1, 3)
}

/// Whether a job can be given this as it is. A socket or a device could lead anywhere.
pub fn is_plain(found: &Stat) -> bool {
    matches!(FileType::from_raw_mode(found.st_mode), FileType::RegularFile | FileType::Fifo) || is_null(found)
}

impl Console {
    /// Takes over standard input and output, and returns the job's three descriptors.
    pub fn open() -> Result<(Self, [OwnedFd; 3])> {
        let mut console =
            Self { terminal: None, input: None, screen: None, outputs: Vec::new(), signals: Vec::new() };
        // What the caller ignores, the job inherits ignoring.
        for number in FORWARDED.into_iter().chain([libc::SIGWINCH]).filter(|&number| !spawn::ignores(number))
        {
            console.signals.push((number, tokio::signal::unix::signal(SignalKind::from_raw(number))?));
        }
        let callers = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
        let slave = console.open_terminal(callers).context("cannot make a terminal for the job")?;
        let mut jobs: Vec<OwnedFd> = Vec::new();
        let identity = |fd| rustix::fs::fstat(fd).map(|found| (found.st_dev, found.st_ino));
        for (number, fd) in callers.into_iter().enumerate() {
            let found = rustix::fs::fstat(fd)?;
            let own = fd.try_clone_to_owned()?;
            jobs.push(match &slave {
                Some(slave) if fd.is_terminal() => slave.try_clone()?,
                _ if is_plain(&found) => own,
                _ if FileType::from_raw_mode(found.st_mode).is_dir() => {
                    bail!("descriptor {number} is a directory, which would lead the job out of its jail")
                }
                // One pipe for both keeps their order.
                _ if number == 2 && identity(callers[1]) == identity(fd) => jobs[1].try_clone()?,
                _ => console.relay(own, number == 0)?,
            });
        }
        // Whoever is at the other end of a pipe should see it close when the job closes it.
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        Ok((console, jobs.try_into().expect("one for each of three")))
    }

    fn open_terminal(&mut self, callers: [BorrowedFd<'_>; 3]) -> Result<Option<OwnedFd>> {
        let Some(outer) = callers.into_iter().find(IsTerminal::is_terminal) else { return Ok(None) };
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        let (typed_at, drawn_on) = (callers[0].is_terminal(), callers[1].is_terminal());
        let mut settings = termios::tcgetattr(outer)?;
        if !(typed_at && drawn_on) {
            // The caller's terminal goes on turning newlines, which must not happen twice.
            settings.output_modes.remove(OutputModes::OPOST);
        }
        termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;

        let screen = callers[1..].iter().find(|fd| fd.is_terminal()).unwrap_or(&outer);
        self.screen = Some((master.try_clone()?, screen.try_clone_to_owned()?));
        if typed_at {
            self.input = Some((outer.try_clone_to_owned()?, master.try_clone()?));
        }
        let terminal =
            Terminal { outer: outer.try_clone_to_owned()?, master, typed_at, drawn_on, saved: None };
        terminal.resize();
        self.terminal = Some(terminal);
        Ok(Some(slave))
    }

    /// Returns the job's end of a pipe that stands in for the caller's descriptor.
    fn relay(&mut self, callers: OwnedFd, input: bool) -> Result<OwnedFd> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        if input {
            self.input = Some((callers, writer));
            return Ok(reader);
        }
        self.outputs.push(relay::start(reader, callers)?);
        Ok(writer)
    }

    /// Attends to the caller until the job has ended, and returns `run`'s exit status.
    pub async fn attend(mut self, mut events: UnboundedReceiver<Event>, forward: impl Fn(i32)) -> Result<u8> {
        let (mut running, mut stopped) = (false, false);
        // Only the user stops `run`. A job that could would stop its supervisor, and its harness too.
        let suspending = Arc::new(AtomicBool::new(false));
        loop {
            if stopped && suspending.swap(false, Ordering::Relaxed) {
                spawn::suspend();
                stopped = false;
                forward(libc::SIGCONT);
            }
            let waiting = running && self.terminal.as_mut().is_some_and(|terminal| !terminal.take());
            tokio::select! {
                () = tokio::time::sleep(GLANCE), if waiting => {}
                number = next(&mut self.signals) => match (number, &self.terminal) {
                    (libc::SIGWINCH, Some(terminal)) => terminal.resize(),
                    (libc::SIGWINCH, None) => {}
                    _ => {
                        suspending.store(number == libc::SIGTSTP, Ordering::Relaxed);
                        forward(number);
                    }
                },
                event = events.recv() => match event.context("the job's supervisor died; the job stays restricted")? {
                    Event::Say(text) => self.say(&text),
                    Event::Running => {
                        (running, stopped) = (true, false);
                        self.terminal.as_mut().map(Terminal::take);
                        if let Some((from, to)) = self.screen.take() {
                            self.outputs.push(relay::start(from, to)?);
                        }
                        self.relay_input(&suspending)?;
                    }
                    // Ctrl-C must reach evalguard again, since the job cannot act on it.
                    halt @ (Event::Stopped | Event::Frozen) => {
                        (running, stopped) = (false, matches!(halt, Event::Stopped));
                        self.terminal.iter_mut().for_each(Terminal::give_back);
                    }
                    Event::Ended { status, summary } => {
                        let outputs = std::mem::take(&mut self.outputs);
                        tokio::task::spawn_blocking(|| outputs.into_iter().for_each(|relay| drop(relay.join()))).await?;
                        self.terminal = None;
                        self.say(&summary);
                        return Ok(status);
                    }
                },
            }
        }
    }

    /// Starts to relay input, and keeps in `suspending` whether the last thing typed was Ctrl-Z.
    fn relay_input(&mut self, suspending: &Arc<AtomicBool>) -> io::Result<()> {
        let Some((from, to)) = self.input.take() else { return Ok(()) };
        let key =
            termios::tcgetattr(&from).ok().map(|settings| settings.special_codes[SpecialCodeIndex::VSUSP]);
        let suspending = Arc::clone(suspending);
        let seen = move |typed: &[u8]| {
            suspending.store(key.is_some_and(|key| typed.contains(&key)), Ordering::Relaxed)
        };
        relay::start_with(from, to, wait_for_foreground, seen).map(drop)
    }

    fn say(&self, text: &str) {
        let raw =
            self.terminal.as_ref().is_some_and(|terminal| terminal.saved.is_some() && terminal.drawn_on);
        let text = if raw && io::stderr().is_terminal() { &text.replace('\n', "\r\n") } else { text };
        // A closed standard error must not keep the job from being ended properly.
        let _ = io::stderr().write_all(text.as_bytes());
    }
}

impl Terminal {
    /// Sends every key to the job's terminal untouched. False while `run` is in the background.
    fn take(&mut self) -> bool {
        if !self.typed_at || self.saved.is_some() {
            return true;
        }
        let Some(saved) = termios::tcgetattr(&self.outer).ok().filter(|_| in_foreground(self.outer.as_fd()))
        else {
            return false;
        };
        let mut raw = saved.clone();
        raw.make_raw();
        if !self.drawn_on {
            raw.output_modes = saved.output_modes;
        }
        self.saved = termios::tcsetattr(&self.outer, OptionalActions::Now, &raw).ok().map(|()| saved);
        self.resize();
        true
    }

    fn give_back(&mut self) {
        if let Some(saved) = self.saved.take() {
            // It fails only if the terminal has hung up.
            let _ = termios::tcsetattr(&self.outer, OptionalActions::Drain, &saved);
        }
    }

    fn resize(&self) {
        let _ = termios::tcgetwinsize(&self.outer).and_then(|size| termios::tcsetwinsize(&self.master, size));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// Also true of anything but this process's controlling terminal, which has no background.
fn in_foreground(fd: BorrowedFd<'_>) -> bool {
    termios::tcgetpgrp(fd).ok().is_none_or(|group| group == rustix::process::getpgrp())
}

/// Reading from the background would stop `run`, though the job may never want input.
fn wait_for_foreground(fd: BorrowedFd<'_>) {
    while poll(&mut [PollFd::new(&fd, PollFlags::IN)], None).is_err() || !in_foreground(fd) {
        std::thread::sleep(GLANCE);
    }
}

async fn next(signals: &mut [(i32, Signal)]) -> i32 {
    std::future::poll_fn(|context| {
        let arrived = signals
            .iter_mut()
            .find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
        arrived.map_or(Poll::Pending, Poll::Ready)
    })
    .await
}
