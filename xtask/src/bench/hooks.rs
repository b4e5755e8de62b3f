//! What the packet hooks cost, to within a percent, and how much of that any program there would.
//!
//! Each contender's client lives for the whole row, and they take turns of a few milliseconds, which
//! is too short for the machine's speed to drift.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};

use super::name::{self, HOST, Load};
use super::{Bench, Contender, Row};

const TURN: u64 = 16 << 20;
const TURNS_PER_ROUND: usize = 300;

pub const ROWS: &[Row] = &[
    Row { name: "hooks-connections", work: "turns of 50 connections", unit: "connections/s" },
    Row { name: "hooks-download", work: "turns of one 16 MiB stream, from the server", unit: "MB/s" },
    Row { name: "hooks-upload", work: "turns of one 16 MiB stream, to the server", unit: "MB/s" },
];

const LOADS: [Load; 3] = [Load::new(50, 0, 0), Load::new(1, 0, TURN), Load::new(1, TURN, 0)];

pub fn run(bench: &Bench) -> Result<()> {
    let lab = bench.lab();
    name::serve(&lab)?;
    let cgroup = lab.add_cgroup("empty-hooks");
    let _hooks = attach_empty_hooks(&cgroup)?;
    let enter = format!("echo 0 > {}/cgroup.procs && exec \"$@\"", cgroup.display());
    let policy =
        format!("check = 'name'\nallow = ['{HOST}']\n[budget]\nconnects = 'unlimited'\nsent = 'unlimited'");

    for (row, load) in ROWS.iter().zip(LOADS).filter(|(row, _)| bench.wants(row)) {
        let line = format!("{} --turns", load.client());
        let contender = |name, command: &mut Command| {
            let mut client = Client::start(command.args(line.split(' ')))?;
            anyhow::Ok(Contender::new(name, move || Ok(load.amount() / client.take_turn()?)))
        };
        let contenders = vec![
            contender("evalguard", &mut lab.run(&policy).command(["env"]))?,
            contender("empty-hooks", lab.node().command("sh").args(["-c", &enter, "sh"]))?,
            contender("unguarded", &mut lab.node().command("env"))?,
        ];
        bench.compare_in(usize::from(bench.rounds) * TURNS_PER_ROUND, row, contenders)?;
    }
    Ok(())
}

struct Client {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Client {
    fn start(command: &mut Command) -> Result<Self> {
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().context("no output")?);
        Ok(Self { process, answers })
    }

    /// Returns the seconds that it took.
    fn take_turn(&mut self) -> Result<f64> {
        writeln!(self.process.stdin.as_ref().context("no input")?)?;
        match (&mut self.answers).lines().next() {
            Some(answer) => Ok(answer?.parse()?),
            None => {
                bail!("it ended: {}", io::read_to_string(self.process.stderr.take().context("it ended")?)?)
            }
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.process.wait();
    }
}

/// Puts a program that passes every packet unread on the ingress and egress hooks, while the links live.
fn attach_empty_hooks(cgroup: &Path) -> Result<Vec<OwnedFd>> {
    const PROG_LOAD: u32 = 5;
    const LINK_CREATE: u32 = 28;
    const CGROUP_SKB: u32 = 8;
    // `r0 = 1`, `exit`.
    let code: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, 1, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    let pair = |first: u32, second: u32| u64::from(first) | u64::from(second) << 32;
    let pointers = [code.as_ptr().expose_provenance(), c"Apache-2.0".as_ptr().expose_provenance()];
    let program = bpf(PROG_LOAD, &[pair(CGROUP_SKB, 2), pointers[0] as u64, pointers[1] as u64])?;
    let cgroup = File::open(cgroup)?;
    let both = pair(program.as_raw_fd() as u32, cgroup.as_raw_fd() as u32);
    Ok([0, 1].into_iter().map(|hook| bpf(LINK_CREATE, &[both, hook])).collect::<io::Result<_>>()?)
}

/// A command that only reads its attributes and what they point to, and returns a descriptor.
#[allow(unsafe_code, reason = "no library here makes this call")]
fn bpf(command: u32, attributes: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: the kernel checks each pointer that it reads through, and the descriptor is new.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}
