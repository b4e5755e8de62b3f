//! PID 1 of the job: builds the jail, starts the command in it, and stays until the command ends.
//!
//! It needs nothing of the supervisor once the command has started, so the jail outlives a `kill -9`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Result, anyhow};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::broker::Broker;
use super::channel::Channel;
use super::{access, filter, view};
use crate::sys::account::Account;
use crate::sys::seccomp::{self, Answer, Call, Listener};
use crate::sys::spawn;
use crate::text::Inert;

/// Whether the command is stopped.
static STOPPED: AtomicBool = AtomicBool::new(false);

/// All that init needs to know. It arrives with the job's three standard descriptors.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub user: Account,
    pub umask: u32,
    pub open_files: Option<u64>,
    pub user_namespaces: bool,
    /// Broker Unix sockets even on a kernel whose Landlock could confine them.
    pub broker: bool,
    pub view: view::Wishes,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Signal(i32),
    /// The last refusal is in the log.
    Recorded,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Note(String),
    /// The jail could not be built.
    Failed(String),
    /// The command has started, or goes on after a stop.
    Running,
    /// A thread, by its id in the job's namespace, asked for a forbidden kind of socket.
    Refused {
        thread: u32,
        protocol: String,
    },
    Stopped,
    Exited(u8),
}

pub fn main() -> Result<()> {
    let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    anyhow::ensure!(process::getpid().is_init(), "this command is a part of `evalguard run`");
    let last = serve(&channel).map_or_else(|error| Report::Failed(format!("{error:#}")), Report::Exited);
    channel.send(&last, &[])
}

fn serve(channel: &Arc<Channel>) -> Result<u8> {
    let (plan, stdio) = channel.receive::<Plan>()?;
    let stdio: [OwnedFd; 3] =
        stdio.try_into().map_err(|_| anyhow!("a job has three standard descriptors"))?;
    let note = |text| drop(channel.send(&Report::Note(text), &[]));

    // Leave the caller's session, and take the job's own terminal if it has one.
    process::setsid()?;
    let terminal = stdio.iter().position(IsTerminal::is_terminal);
    if let Some(index) = terminal {
        process::ioctl_tiocsctty(&stdio[index]).context("cannot give the job its terminal")?;
    }
    // The cgroup namespace comes before the mounts, which show the job its own cgroup alone.
    spawn::new_cgroup_namespace().context("cannot make a cgroup namespace")?;
    let view = view::enter(&plan.view, &plan.user, terminal.map(|index| stdio[index].as_fd()), &note)?;
    let [input, output, errors] = stdio.map(detach_null);
    let stdio = [input?, output?, errors?];
    let access = access::Rules::new(&view, &stdio, plan.broker)?;
    let sockets = view.into_socket_paths();
    let brokered = !access.confines_sockets();
    let rules = filter::Rules { user_namespaces: plan.user_namespaces, brokered, root: plan.user.uid == 0 };
    let mut command = command(&plan, stdio, terminal)?;

    // Credentials, Landlock and seccomp all bind a single thread. One takes them on, starts the
    // command and ends, so that no thread of init is left within the job's Landlock domain.
    let confine = move || -> Result<_> {
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        access.enforce()?;
        let listener =
            seccomp::install(&filter::program(&rules)).context("cannot install the seccomp filter")?;
        Ok((listener, command.spawn()))
    };
    let (listener, child) = plan.user.act(confine).context("cannot drop privileges")??;
    let child = match child {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            let (status, cause) = plan.user.act(|| unstartable(&plan, &error))?;
            note(cause);
            return Ok(status);
        }
    };

    // Init gives up root too. The broker reads the job's memory, and makes its sockets out of
    // sight of the host's abstract names. Calls that need it wait until then.
    let mut keep = CapabilitySet::empty();
    if brokered {
        spawn::new_network_namespace().context("cannot make a network namespace")?;
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        keep = CapabilitySet::SYS_PTRACE | CapabilitySet::NET_ADMIN;
    }
    plan.user.assume(keep)?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    channel.send(&Report::Running, &[])?;

    let listener = Arc::new(listener);
    let broker = brokered.then(|| Broker::new(Arc::clone(&listener), sockets));
    let (recorded, receipts) = mpsc::channel();
    let (orders, reports) = (Arc::clone(channel), Arc::clone(channel));
    thread::Builder::new().spawn(move || obey(&orders, child, &recorded))?;
    thread::Builder::new().spawn(move || judge(&listener, broker.as_ref(), &reports, &receipts))?;
    reap(channel, child)
}

/// The caller's `/dev/null` lies on a writable mount, where a job with uid 0 could change its mode.
fn detach_null(fd: OwnedFd) -> Result<OwnedFd> {
    if !super::console::is_null(&rustix::fs::fstat(&fd)?) {
        return Ok(fd);
    }
    Ok(File::options().read(true).write(true).open("/dev/null")?.into())
}

fn command(plan: &Plan, stdio: [OwnedFd; 3], terminal: Option<usize>) -> Result<Command> {
    let (program, arguments) = plan.command.split_first().context("there is no command to run")?;
    let [input, output, errors] = stdio;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(plan.environment.iter().cloned());
    command.stdin(input).stdout(output).stderr(errors);
    spawn::in_foreground(&mut command, terminal.map(|index| index as i32));

    process::umask(Mode::from_bits_truncate(plan.umask));
    // The supervisor raised its own limit.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let current = plan.open_files.into_iter().chain(maximum).min();
    process::setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    Ok(command)
}

/// The exit status that a shell gives for a command that did not start, and the cause.
fn unstartable(plan: &Plan, error: &io::Error) -> (u8, String) {
    let program = plan.command[0].to_string_lossy();
    let shown = Inert(&program);
    // A directory on PATH that the job may not search gives "permission denied" too.
    let on_path = plan.view.programs.iter().any(|directory| directory.join(&plan.command[0]).exists());
    if !program.contains('/') && !on_path {
        (
            127,
            format!(
                "{shown}: command not found. sudo resets PATH; `sudo env PATH=\"$PATH\" evalguard` keeps it"
            ),
        )
    } else if error.kind() == io::ErrorKind::NotFound {
        (
            127,
            format!(
                "{shown}: not found. If its interpreter is hidden from the job, list that in `[files] read`"
            ),
        )
    } else {
        (126, format!("{shown}: cannot run it: {error}"))
    }
}

fn obey(channel: &Channel, child: Pid, recorded: &mpsc::Sender<()>) {
    while let Ok((order, _)) = channel.receive() {
        match order {
            Order::Recorded => drop(recorded.send(())),
            Order::Signal(number) => {
                Signal::from_named_raw(number).into_iter().for_each(|signal| pass_on(child, signal))
            }
        }
    }
}

fn pass_on(child: Pid, signal: Signal) {
    // What a terminal sends goes to the whole group, as it would without evalguard.
    let to_group = matches!(signal, Signal::INT | Signal::QUIT | Signal::HUP | Signal::TSTP | Signal::CONT);
    if !to_group || process::kill_process_group(child, signal).is_err() {
        let _ = process::kill_process(child, signal);
    }
    // A command that stopped itself can still be ended.
    if STOPPED.load(Ordering::Relaxed)
        && matches!(signal, Signal::INT | Signal::QUIT | Signal::HUP | Signal::TERM)
    {
        pass_on(child, Signal::CONT);
    }
}

/// Answers the calls that the filter holds.
fn judge(
    listener: &Listener,
    broker: Option<&Arc<Broker>>,
    channel: &Channel,
    receipts: &mpsc::Receiver<()>,
) {
    while let Some(call) = listener.next() {
        let forbidden = call.number == libc::SYS_socket && call.arguments[0] as i32 != libc::AF_UNIX;
        if let Some(broker) = broker.filter(|_| !forbidden) {
            broker.serve(call);
            continue;
        }
        // The caller waits for the record, so that none is lost. With no supervisor it is just refused.
        let refusal = Report::Refused { thread: call.thread, protocol: protocol(&call) };
        if channel.send(&refusal, &[]).is_ok() {
            let _ = receipts.recv();
        }
        listener.answer(&call, Answer::Fail(Errno::PERM));
    }
}

fn protocol(call: &Call) -> String {
    let [family, kind, protocol, ..] = call.arguments.map(|argument| argument as i32);
    let internet = matches!(family, libc::AF_INET | libc::AF_INET6);
    match (family, protocol) {
        (libc::AF_PACKET, _) => "packet".into(),
        (libc::AF_VSOCK, _) => "vsock".into(),
        _ if !internet => format!("family-{family}"),
        (_, libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6) => "icmp".into(),
        _ if kind & 0xf == libc::SOCK_RAW => "raw".into(),
        (_, libc::IPPROTO_SCTP) => "sctp".into(),
        _ => format!("ip-{protocol}"),
    }
}

/// Reaps orphans until the command ends. When init then exits, the kernel kills what is left.
fn reap(channel: &Channel, child: Pid) -> Result<u8> {
    loop {
        let changed =
            rustix::io::retry_on_intr(|| process::wait(WaitOptions::UNTRACED | WaitOptions::CONTINUED))?;
        let Some((_, status)) = changed.filter(|(pid, _)| *pid == child) else { continue };
        match status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)) {
            Some(status) => return Ok(status as u8),
            None => {
                STOPPED.store(status.stopped(), Ordering::Relaxed);
                let _ = channel.send(if status.stopped() { &Report::Stopped } else { &Report::Running }, &[]);
            }
        }
    }
}
