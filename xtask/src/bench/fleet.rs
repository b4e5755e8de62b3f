//! A lab with an agent that guards many jobs, and what that agent holds.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evalguard_tests::{Background, CommandExt, Lab, json, wait_until};

use super::name::{self, HOST};

const METRICS: &str = "127.0.0.1:9464";

pub struct Fleet {
    agent: Background,
    pub lab: Lab,
}

/// What an agent holds at one moment.
pub struct Holdings {
    pub resident_kib: u64,
    /// The part of that which is not the program's own file, or a map's.
    pub heap_kib: u64,
    /// What is allocated of that.
    pub in_use_kib: u64,
    pub maps_kib: u64,
    pub pins: u64,
    pub maps: u64,
    pub descriptors: u64,
    pub threads: u64,
    pub state_files: u64,
}

impl Fleet {
    pub fn start() -> Result<Self> {
        let lab = Lab::new();
        name::serve(&lab)?;
        lab.write("policies/maps.toml", evalguard_tests::address::with_public(&format!(
            "check = 'name'\nallow = ['{HOST}']\n[budget]\nconnects = 'unlimited'\ndenials = 'unlimited'\nsent = 'unlimited'"
        )));
        let agent = lab
            .evalguard(["agent", "--metrics", METRICS, "--policy-dir"])
            .arg(lab.dir().join("policies"))
            .background();
        agent.wait_for("listening on");
        Ok(Self { agent, lab })
    }

    /// Guards a cgroup of the job's name, making it if need be.
    pub fn attach(&self, job: &str, policy: &str) -> Result<PathBuf> {
        let cgroup = self.lab.add_cgroup(job);
        self.call("POST", "/v1/jobs", &json!({"cgroup": cgroup, "policy": policy, "job": job}).to_string())?;
        Ok(cgroup)
    }

    pub fn call(&self, method: &str, path: &str, body: &str) -> Result<String> {
        let mut socket = UnixStream::connect(self.lab.state_dir().join("agent.sock"))?;
        let head = format!("{method} {path} HTTP/1.1\r\nhost: agent\r\nconnection: close");
        socket.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer)?;
        ensure!(answer.starts_with("HTTP/1.1 200"), "{method} {path}: {answer}");
        Ok(answer.split_once("\r\n\r\n").context("no body")?.1.to_owned())
    }

    /// A command line that runs in a job's cgroup, as an ordinary user.
    pub fn command(&self, job: &str, line: &str) -> Command {
        let procs = self.lab.cgroup().join(job).join("cgroup.procs");
        let mut command = self.lab.node().command("sh");
        command.args([
            "-c",
            &format!("echo 0 > {procs:?} && exec setpriv --reuid=65534 --regid=65534 --clear-groups {line}"),
        ]);
        command
    }

    pub fn wait_for_no_jobs(&self) {
        wait_until("all jobs have ended", || self.state_files() == 0);
    }

    pub fn holdings(&self) -> Result<Holdings> {
        let process = PathBuf::from(format!("/proc/{}", self.agent.pid()));
        let status = fs::read_to_string(process.join("status"))?;
        let descriptors = fs::read_dir(process.join("fdinfo"))?.flatten();
        let descriptors: Vec<_> = descriptors.flat_map(|entry| fs::read_to_string(entry.path())).collect();
        let maps: std::collections::BTreeMap<_, _> = descriptors
            .iter()
            .filter_map(|info| number(info, "map_id:").zip(number(info, "memlock:")))
            .collect();
        let is_ours = |pin: &fs::DirEntry| pin.file_name().to_string_lossy().starts_with("evalguard-");
        let field = |name| number(&status, name).context("the agent is gone");
        let metrics = self.lab.node().sh(&format!("curl -fsS {METRICS}/metrics")).success().stdout;
        Ok(Holdings {
            in_use_kib: number(&metrics, "evalguard_heap_bytes").context("no metric of the heap")? / 1024,
            pins: fs::read_dir(process.join("root/sys/fs/bpf"))?.flatten().filter(is_ours).count() as u64,
            resident_kib: field("VmRSS:")?,
            heap_kib: field("RssAnon:")?,
            maps_kib: maps.values().sum::<u64>() / 1024,
            maps: maps.len() as u64,
            descriptors: descriptors.len() as u64,
            threads: field("Threads:")?,
            state_files: self.state_files(),
        })
    }

    /// The time that the agent's threads, live and dead, have spent on a processor.
    pub fn processor_time(&self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.agent.pid()))?;
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
        Ok(Duration::from_millis(ticks * 10))
    }

    fn state_files(&self) -> u64 {
        fs::read_dir(self.lab.state_dir().join("jobs")).map_or(0, |files| files.count() as u64)
    }
}

/// The memory that the whole machine's kernel has allocated and cannot reclaim.
pub fn kernel_kib() -> Result<u64> {
    let table = fs::read_to_string("/proc/meminfo")?;
    Ok(["SUnreclaim:", "Percpu:", "VmallocUsed:"].iter().flat_map(|name| number(&table, name)).sum())
}

pub fn number(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}
