//! A lab with an agent, and jobs for it to guard.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use evalguard_tests::{
    Background, CommandExt, Lab, Log, Namespace, Outcome, Value, Witness, binary, json, wait_until,
};

/// The agent's group, and two of its members.
pub const GROUP: u32 = 4100;
pub const ALICE: u32 = 4101;
pub const BOB: u32 = 4102;

/// How a job of an ordinary user is started.
pub const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
/// The port of the echo servers.
pub const ECHO: u16 = 7000;
pub const METRICS: &str = "127.0.0.1:9464";

pub struct Node {
    agent: Option<Background>,
    pub lab: Lab,
}

/// An echo server outside.
pub struct Echo {
    pub address: IpAddr,
    pub witness: Witness,
}

/// A process in a cgroup of its own, which runs worker.py.
pub struct Job {
    pub id: String,
    pub cgroup: PathBuf,
    pub log: PathBuf,
    pub pid: u32,
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Node {
    pub fn new() -> Self {
        let mut node = Self::without_agent();
        node.start_agent(&binary());
        node
    }

    pub fn without_agent() -> Self {
        let lab = Lab::new();
        lab.write("worker.py", include_str!("worker.py"));
        let config = format!(
            "policy_dir = 'policies'\ngroup = '{GROUP}'\nmetrics = '{METRICS}'\nmax_jobs_per_member = 2\n"
        );
        lab.write("agent.toml", config);
        lab.policy("policies/nothing.toml", "");
        Self { agent: None, lab }
    }

    /// Starts an agent, and does not wait for it.
    pub fn spawn_agent(&mut self, binary: &Path) {
        let mut command = self.lab.node().command(binary);
        self.agent =
            Some(command.args(["agent", "--config"]).arg(self.lab.dir().join("agent.toml")).background());
    }

    pub fn start_agent(&mut self, binary: &Path) {
        self.spawn_agent(binary);
        self.agent().wait_for("listening on");
    }

    pub fn stop_agent(&mut self, signal: i32) -> Outcome {
        self.agent().signal(signal);
        self.agent.take().expect("an agent").wait()
    }

    pub fn agent(&self) -> &Background {
        self.agent.as_ref().expect("an agent")
    }

    pub fn socket(&self) -> String {
        self.lab.state_dir().join("agent.sock").display().to_string()
    }

    pub fn echo(&self) -> Echo {
        let [address, _] = self.lab.fresh_addresses();
        Echo { address, witness: self.lab.tcp_witness(self.lab.outside(), &[address], ECHO) }
    }

    pub fn job(&self, id: &str) -> Job {
        self.job_with(id, NOBODY)
    }

    /// `launcher` is a command line that ends by running its arguments.
    pub fn job_with(&self, id: &str, launcher: &str) -> Job {
        self.job_on(self.lab.node(), id, launcher)
    }

    /// An id with slashes makes nested cgroups.
    pub fn job_on(&self, machine: &Namespace, id: &str, launcher: &str) -> Job {
        let (cgroup, worker) = (self.lab.add_cgroup(id), self.lab.dir().join("worker.py"));
        let script = format!("echo $$ > {cgroup:?}/cgroup.procs && exec {launcher} python3 {worker:?}");
        let mut command = machine.command("sh");
        let mut child =
            command.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let id = id.replace('/', "-");
        let mut job = Job {
            log: self.lab.dir().join(format!("{id}.jsonl")),
            id,
            cgroup,
            pid: child.id(),
            child,
            answers,
        };
        job.answer();
        job
    }

    /// `evalguard` as root, with the words of `line`.
    #[track_caller]
    pub fn evalguard(&self, line: &str) -> Outcome {
        self.lab.evalguard(line.split_whitespace()).outcome()
    }

    /// A command that runs as a member of the agent's group.
    pub fn as_member(&self, uid: u32) -> Command {
        let mut command = self.lab.node().command("setpriv");
        command.args([format!("--reuid={uid}"), format!("--regid={uid}"), format!("--groups={GROUP}")]);
        command
    }

    #[track_caller]
    pub fn evalguard_as(&self, uid: u32, line: &str) -> Outcome {
        self.as_member(uid).arg(self.public_binary()).args(line.split_whitespace()).outcome()
    }

    /// The binary, where any user can run it.
    pub fn public_binary(&self) -> PathBuf {
        let path = self.lab.dir().join("evalguard");
        if !path.exists() && fs::hard_link(binary(), &path).is_err() {
            self.lab.node().command("cp").args([&binary(), &path]).outcome().success();
        }
        path
    }

    #[track_caller]
    pub fn attach(&self, job: &Job, policy: &str) -> Outcome {
        self.attach_with(job, policy, "")
    }

    #[track_caller]
    pub fn attach_with(&self, Job { id, cgroup, log, .. }: &Job, policy: &str, options: &str) -> Outcome {
        let policy = self.lab.policy(&format!("{id}.toml"), policy);
        let (cgroup, policy, log) = (cgroup.display(), policy.display(), log.display());
        self.evalguard(&format!(
            "attach --cgroup {cgroup} --policy {policy} --job {id} --log {log} {options}"
        ))
    }

    #[track_caller]
    pub fn apply(&self, id: &str, policy: &str) -> Outcome {
        self.evalguard(&format!("policy apply {id} {}", self.lab.policy("applied.toml", policy).display()))
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> Value {
        self.evalguard(&format!("status {id} --json")).success().json()[0].take()
    }

    #[track_caller]
    pub fn jobs(&self) -> Vec<String> {
        ids(&self.evalguard("status --json").success().json())
    }

    /// Calls the API with curl, and returns the status and the body.
    #[track_caller]
    pub fn api(&self, uid: u32, method: &str, path: &str, body: &str) -> (u16, Value) {
        let mut curl = self.as_member(uid);
        curl.args(["curl", "-sS", "-w", "\n%{http_code}", "--unix-socket", &self.socket(), "-X", method]);
        let text = curl
            .args(["--data-binary", "@-", &format!("http://agent{path}")])
            .outcome_with_input(body)
            .stdout;
        let (body, status) = text.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| panic!("not JSON: {text}")))
    }

    /// Ends the job's process, removes its cgroup, and returns its log once that is whole.
    #[track_caller]
    pub fn end(&self, mut job: Job) -> Log {
        job.exit();
        let log = Log::wait_for(&job.log, json!({"event": "end"}));
        self.evalguard(&format!("log verify {}", job.log.display())).success();
        log
    }

    /// A number in kB from the agent's `/proc/PID/status`.
    pub fn agent_memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.agent().pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    pub fn agent_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.agent().pid())).unwrap().count()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(agent) = self.agent.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("--- the agent said\n{}", agent.stderr());
        }
    }
}

/// The ids in an array of statuses.
pub fn ids(statuses: &Value) -> Vec<String> {
    statuses.as_array().unwrap().iter().map(|status| status["job"].as_str().unwrap().to_owned()).collect()
}

impl Echo {
    /// A policy's entry that allows it.
    pub fn rule(&self) -> String {
        format!("[[range]]\ncidr = '{}/32'\nports = [{ECHO}]\n", self.address)
    }

    /// Its address and port, as a worker's arguments.
    pub fn target(&self) -> String {
        format!("'{}', {ECHO}", self.address)
    }
}

impl Job {
    /// The value of a Python expression.
    #[track_caller]
    pub fn ask(&mut self, expression: &str) -> Value {
        writeln!(self.child.stdin.as_ref().unwrap(), "{expression}").unwrap();
        self.answer()
    }

    /// Connects and exchanges a few bytes: `ok`, or the error's name.
    #[track_caller]
    pub fn tcp(&mut self, echo: &Echo) -> Value {
        self.ask(&format!("tcp({})", echo.target()))
    }

    /// Ends the process and removes its cgroup.
    pub fn exit(&mut self) {
        fs::write(self.cgroup.join("cgroup.kill"), "1").unwrap();
        self.child.wait().unwrap();
        wait_until("the cgroup can be removed", || fs::remove_dir(&self.cgroup).is_ok());
    }

    #[track_caller]
    fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("the job {} is dead", self.id))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
