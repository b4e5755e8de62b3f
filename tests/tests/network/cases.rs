//! The jobs of this suite: tables of attempts for `probe.py`, and the static client.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

use evalguard_tests::{Background, CommandExt, Lab, Log, Outcome, Run, require, wait_until};

pub const MAPS: &str = "maps.example.net";
pub const STAGING: &str = "staging.example.net";
pub const PROBE: [&str; 5] = ["python3", "-I", "-S", "-c", include_str!("probe.py")];

/// A policy that allows these hosts under one check.
pub fn allowing(check: &str, hosts: &[&str]) -> String {
    format!("version = 1\ncheck = '{check}'\nallow = {hosts:?}\n")
}

/// `[[range]]` tables for single addresses.
pub fn ranges(addresses: &[IpAddr], protocol: &str, port: u16) -> String {
    let table = |address: &IpAddr| {
        let bits = if address.is_ipv4() { 32 } else { 128 };
        format!("[[range]]\ncidr = '{address}/{bits}'\nports = [{port}]\nprotocol = '{protocol}'\n")
    };
    addresses.iter().map(table).collect()
}

/// Builds `client.c` as `./client`.
pub fn build_client(lab: &Lab) {
    require("musl-gcc", "musl-tools");
    lab.write("work/client.c", include_str!("client.c"));
    let kernel_headers = "-idirafter /usr/include -idirafter /usr/include/$(gcc -print-multiarch)";
    lab.node().sh(&format!("musl-gcc -static -Wall -Werror {kernel_headers} -o client client.c")).success();
}

/// Python expressions for the probe, each with the outcome that it must have under guard.
#[derive(Default)]
pub struct Cases(Vec<(String, String)>);

impl Cases {
    pub fn ok(&mut self, attempt: impl Into<String>) -> &mut Self {
        self.gives(attempt, "ok")
    }

    pub fn eperm(&mut self, attempt: impl Into<String>) -> &mut Self {
        self.gives(attempt, "EPERM")
    }

    pub fn gives(&mut self, attempt: impl Into<String>, outcome: impl Into<String>) -> &mut Self {
        self.0.push((attempt.into(), outcome.into()));
        self
    }

    /// Runs them as a job that ends well.
    #[track_caller]
    pub fn check(&self, run: &Run<'_>) -> Log {
        self.check_in(run.command(PROBE)).success();
        run.log()
    }

    #[track_caller]
    pub fn check_in(&self, mut probe: Command) -> Outcome {
        let outcome = probe.outcome_with_input(self.input());
        self.compare(&outcome.stdout, &outcome.stderr, |expected| expected);
        outcome
    }

    /// Feeds them to a probe that goes on running.
    #[track_caller]
    pub fn check_live(&self, probe: &mut Background) {
        let done = probe.stdout().len();
        probe.send(self.input());
        wait_until("the probe has answered", || {
            probe.stdout()[done..].matches('\n').count() >= self.0.len() || !probe.is_running()
        });
        self.compare(&probe.stdout()[done..], &probe.stderr(), |expected| expected);
    }

    /// The control: with no guard, every one of them works.
    #[track_caller]
    pub fn control(&self, lab: &Lab) {
        let outcome = lab.node().command(PROBE[0]).args(&PROBE[1..]).outcome_with_input(self.input());
        self.compare(&outcome.stdout, &outcome.stderr, |_| "ok");
    }

    fn input(&self) -> String {
        self.0.iter().map(|(attempt, _)| format!("{attempt}\n")).collect()
    }

    #[track_caller]
    fn compare(&self, stdout: &str, stderr: &str, expect: impl Fn(&str) -> &str) {
        let (mut lines, mut wrong) = (stdout.lines(), Vec::new());
        for (index, (attempt, expected)) in self.0.iter().enumerate() {
            let (found, expected) = (lines.next().unwrap_or("nothing"), expect(expected));
            if found != expected {
                wrong.push(format!("case {index}: {attempt:.150} gave {found:.200}, not {expected:.200}"));
            }
        }
        assert!(
            wrong.is_empty(),
            "{} wrong:\n{}\n{stderr}",
            wrong.len(),
            wrong[..wrong.len().min(12)].join("\n")
        );
    }
}

/// A cgroup guarded through the agent. Its processes are root with every capability and no
/// sandbox, so whatever stops them is the kernel's programs.
pub struct Attached<'a> {
    lab: &'a Lab,
    pub agent: Background,
    cgroup: PathBuf,
}

impl<'a> Attached<'a> {
    pub fn new(lab: &'a Lab, policy: &str) -> Self {
        let (agent, cgroup) = (start_agent(lab), lab.add_cgroup("attached"));
        let mut attach = lab.evalguard(["attach", "--job", "attached", "--cgroup"]);
        attach.arg(&cgroup).arg("--policy").arg(lab.policy("attached.toml", policy));
        attach.arg("--log").arg(lab.dir().join("attached.jsonl")).outcome().success();
        Self { lab, agent, cgroup }
    }

    pub fn command(&self, job: &[&str]) -> Command {
        let mut command = self.lab.node().command("sh");
        command.args(["-ec", r#"echo 0 >"$0/cgroup.procs"; exec "$@""#]).arg(&self.cgroup).args(job);
        command
    }

    pub fn finish(self) -> Log {
        self.lab.evalguard(["detach", "attached"]).outcome().success();
        Log::read(self.lab.dir().join("attached.jsonl"))
    }
}

pub fn start_agent(lab: &Lab) -> Background {
    let mut agent = lab.evalguard(["agent"]).background();
    wait_until("the agent answers", || {
        assert!(agent.is_running(), "the agent ended: {}", agent.stderr());
        let mut ask = lab.node().command("curl");
        ask.arg("--unix-socket").arg(lab.state_dir().join("agent.sock"));
        ask.args(["--fail", "http://agent/v1/jobs"]).outcome().code == 0
    });
    agent
}
