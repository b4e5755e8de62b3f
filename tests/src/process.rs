//! Running commands, and asserting on what they did.

use std::fmt;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

/// How long anything may take before its test fails. Generous, for busy and emulated machines.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(poll(PATIENCE, condition), "gave up waiting until {what}");
}

fn poll(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > patience {
            return false;
        }
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
    true
}

/// Fails, naming the Debian package, unless `program` is on the lab's `PATH`.
#[track_caller]
pub fn require(program: &str, package: &str) {
    let found = crate::PATH.split(':').any(|directory| Path::new(directory).join(program).exists());
    assert!(found, "{program} is missing: install the package {package}, or run .ci/install");
}

/// Ways to run a [`Command`] with its output captured.
pub trait CommandExt {
    /// Starts it with a pipe for input.
    fn background(&mut self) -> Background;

    /// Runs it to its end, with empty input.
    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        self.background().wait()
    }

    #[track_caller]
    fn outcome_with_input(&mut self, input: impl AsRef<[u8]>) -> Outcome {
        let mut running = self.background();
        running.send(input);
        running.wait()
    }
}

impl CommandExt for Command {
    #[track_caller]
    fn background(&mut self) -> Background {
        let program = self.get_program().to_owned();
        let child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            child.unwrap_or_else(|error| panic!("cannot start {program:?} (see .ci/install): {error}"));
        let stdout = Capture::start(child.stdout.take().expect("piped"));
        let stderr = Capture::start(child.stderr.take().expect("piped"));
        Background { child, stdout, stderr, patience: PATIENCE }
    }
}

/// A running command. It is killed on drop.
pub struct Background {
    child: Child,
    stdout: Capture,
    stderr: Capture,
    patience: Duration,
}

impl Background {
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Writes to its input. A command that has closed its input does not get it.
    pub fn send(&mut self, input: impl AsRef<[u8]>) {
        let _ = self.child.stdin.as_ref().expect("piped").write_all(input.as_ref());
    }

    /// Waits until either of its outputs holds `text`.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        let said = || self.stdout().contains(text) || self.stderr().contains(text);
        poll(self.patience, || said() || self.outputs_closed());
        assert!(said(), "the command never said {text:?}\n{}\n{}", self.stdout(), self.stderr());
    }

    /// Sends a signal, such as `libc::SIGKILL`.
    #[track_caller]
    pub fn signal(&self, signal: i32) {
        let signal = Signal::from_named_raw(signal).expect("a signal");
        kill_process(Pid::from_child(&self.child), signal).expect("the command has not been waited for");
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Closes its input and waits for its end.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let ended = poll(self.patience, || !self.is_running());
        assert!(ended, "the command did not end\n{}\n{}", self.stdout(), self.stderr());
        // A process that it left behind may hold the pipes open.
        poll(Duration::from_secs(3), || self.outputs_closed());
        let status = self.child.wait().expect("it has ended");
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1);
        Outcome { code, stdout: self.stdout(), stderr: self.stderr() }
    }

    fn outputs_closed(&self) -> bool {
        self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = bytes.clone();
        let reader = thread::spawn(move || {
            let mut chunk = [0; 16384];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                sink.lock().extend_from_slice(&chunk[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }
}

/// What a command did. The assertions chain, and show all of its output when they fail.
#[derive(Clone)]
pub struct Outcome {
    /// The exit status, or 128 plus the signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn failure(self) -> Self {
        assert_ne!(self.code, 0, "{self:?}");
        self
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:?}");
        self
    }

    #[track_caller]
    pub fn stdout_has(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in standard output: {self:?}");
        self
    }

    #[track_caller]
    pub fn stderr_has(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in standard error: {self:?}");
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.stdout.contains(text) && !self.stderr.contains(text), "it said {text:?}: {self:?}");
        self
    }

    /// Standard output, parsed.
    #[track_caller]
    pub fn json(&self) -> crate::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}\n--- stdout\n{}--- stderr\n{}", self.code, self.stdout, self.stderr)
    }
}
