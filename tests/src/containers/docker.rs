//! A real dockerd, with Compose and the agent, sealed on the lab's node.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::image::Image;
use super::seal::{Daemon, Driver, Seal};
use super::{output, tools};
use crate::address::{ROUTER_V4, with_public};
use crate::{Authority, CA_FILE, CommandExt, Lab, Log, Outcome, Value, json};

/// busybox, with bash, curl, and `probe` from probe.c. It sets `DECLARED_KEY` to nothing.
pub const IMAGE: &str = "lab:1";

/// Like the lab, it panics on any failure of its own.
pub struct Docker {
    pub seal: Seal,
    pub lab: Lab,
    agent: Option<Daemon>,
}

impl Docker {
    /// evalguard installed, the agent and dockerd running, and [`IMAGE`] loaded.
    pub fn start() -> Self {
        let mut docker = Self::prepare(json!({}));
        docker.boot();
        docker
    }

    /// The same, set up as on a recent system: the systemd driver, cgroup2 alone, and containerd's image store.
    pub fn start_recent() -> Self {
        let settings = json!({"features": {"containerd-snapshotter": true}});
        let mut docker =
            Self::try_prepare(Driver::SystemdUnified, settings).unwrap_or_else(|error| panic!("{error:#}"));
        docker.boot();
        docker
    }

    /// A seal in which nothing runs yet, with `settings` in its daemon.json.
    pub fn prepare(settings: Value) -> Self {
        Self::try_prepare(Driver::Cgroupfs, settings).unwrap_or_else(|error| panic!("{error:#}"))
    }

    fn try_prepare(driver: Driver, mut settings: Value) -> Result<Self> {
        crate::require("iptables", "iptables");
        let docker = programs()?;
        // trixie's runc would need trixie's C library.
        let base = tools::debian("bookworm", &["runc", "tini"])?;
        // Directories with another Docker's programs, to test with those.
        let other = std::env::var_os("EVALGUARD_LAB_DOCKER");
        let mut programs: Vec<PathBuf> = other.iter().flat_map(std::env::split_paths).collect();
        programs.extend([
            "/opt/bin".into(),
            base.join("usr/sbin"),
            docker.join("usr/sbin"),
            docker.join("usr/bin"),
        ]);

        let lab = Lab::new();
        let seal = Seal::new(lab.node().network_path().as_ref(), driver, &programs)?;
        if driver == Driver::Cgroupfs {
            settings["cgroup-parent"] = seal.cgroup().into();
        }
        settings["exec-opts"] = json!([format!("native.cgroupdriver={}", driver.name())]);
        settings["init-path"] = json!(base.join("usr/bin/tini-static"));
        seal.write("/etc/docker/daemon.json", settings.to_string())?;
        seal.write("/etc/resolv.conf", format!("nameserver {ROUTER_V4}\n"))?;
        seal.write(CA_FILE, lab.authority().pem())?;
        seal.sh(&format!(
            "mkdir -p /etc/evalguard/policies .docker/cli-plugins
             ln -s '{}/usr/libexec/docker/cli-plugins/docker-compose' .docker/cli-plugins/
             install -D '{}' /opt/bin/evalguard",
            docker.display(),
            crate::binary().display()
        ))?;
        Ok(Self { seal, lab, agent: None })
    }

    /// Installs evalguard, and starts the agent and dockerd.
    pub fn boot(&mut self) {
        self.sh("evalguard docker install").success();
        self.start_agent();
        self.start_dockerd();
    }

    pub fn start_dockerd(&self) {
        let dockerd = self.seal.daemon("dockerd", "dockerd").expect("dockerd starts");
        write_image(&self.seal.directory().join("image.tar")).expect("the image can be made");
        let ready = self.seal.until(&format!("docker info || ! kill -0 {}", dockerd.pid));
        let loaded = ready.and_then(|_| self.seal.sh("docker load --input image.tar"));
        loaded.unwrap_or_else(|error| panic!("{error:#}\n{}", dockerd.log()));
    }

    pub fn start_agent(&mut self) {
        let agent = self.seal.daemon("agent", "evalguard agent").expect("the agent starts");
        let ask = "curl -sf --unix-socket /var/lib/evalguard/agent.sock http://agent/v1/jobs";
        let answer = self.seal.until(&format!("{ask} || ! kill -0 {}", agent.pid));
        assert!(answer.is_ok_and(|jobs| jobs.starts_with('[')), "the agent did not start:\n{}", agent.log());
        self.seal.write("agent.pid", agent.pid.to_string()).expect("the seal is writable");
        self.agent = Some(agent);
    }

    pub fn kill_agent(&mut self) {
        self.seal.stop(&self.agent.take().expect("the agent runs"), "KILL").expect("the agent dies");
    }

    /// Writes a file in the seal. A relative path is in its directory.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        self.seal.write(path, contents).expect("the seal is writable")
    }

    /// Adds a policy to the agent's directory, with the lab's public ranges declared.
    pub fn policy(&self, name: &str, policy: &str) {
        self.write(
            &format!("/etc/evalguard/policies/{name}.toml"),
            with_public(&format!("version = 1\n{policy}")),
        );
    }

    /// Runs a script in the seal. It stops at the first command that fails.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.seal.command("bash").args(["-euc", script]).outcome()
    }

    /// `docker run --rm OPTIONS IMAGE sh -c SCRIPT`
    #[track_caller]
    pub fn run(&self, options: &str, script: &str) -> Outcome {
        let line = format!("docker run --rm {options} {IMAGE} sh -c \"$0\"");
        self.seal.command("bash").args(["-c", &line, script]).outcome()
    }

    /// `docker exec OPTIONS-AND-CONTAINER sh -c SCRIPT`
    #[track_caller]
    pub fn exec(&self, options: &str, script: &str) -> Outcome {
        self.seal
            .command("bash")
            .args(["-c", &format!("docker exec {options} sh -c \"$0\""), script])
            .outcome()
    }

    /// `evalguard status --json`
    #[track_caller]
    pub fn jobs(&self) -> Vec<Value> {
        serde_json::from_value(self.sh("evalguard status --json").success().json()).expect("an array")
    }

    /// The live job of a container or Compose project.
    #[track_caller]
    pub fn job(&self, name: &str) -> Value {
        let jobs = self.jobs();
        let found =
            jobs.iter().find(|job| job["labels"]["container"] == name || job["labels"]["project"] == name);
        found.unwrap_or_else(|| panic!("no job is {name}'s: {jobs:#?}")).clone()
    }

    /// The log of a job from [`Self::job`], once it has a record like `pattern`.
    #[track_caller]
    pub fn log(&self, job: &Value, pattern: Value) -> Log {
        Log::wait_for(self.seal.outside(job["log"].as_str().expect("a job has a log")), pattern)
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        if let Some(agent) = self.agent.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("the agent said:\n{}", agent.log());
        }
    }
}

/// Docker, Compose and containerd. They are trixie's, since Inspect needs Docker 24 or later.
pub(super) fn programs() -> Result<PathBuf> {
    tools::debian("trixie", &["docker.io", "docker-cli", "docker-compose", "containerd"])
}

pub(super) fn write_image(archive: &Path) -> Result<()> {
    let image = Image::busybox()?;
    image.program("/usr/bin/curl", "/usr/bin/curl")?;
    image.program("/bin/bash", "/bin/bash")?;
    symlink("/bin/busybox", image.place("/usr/bin/timeout")?)?;
    image.file(CA_FILE, Authority::new("the image's own CA").pem())?;
    fs::create_dir_all(image.place("/usr/local/share")?)?;
    image.file("/www/index.html", "hello from the container\n")?;
    let source = archive.with_file_name("probe.c");
    fs::write(&source, include_str!("probe.c"))?;
    output(Command::new("cc").arg(source).arg("-o").arg(image.place("/bin/probe")?))?;
    image.archive(IMAGE, &["DECLARED_KEY="], &["tail", "-f", "/dev/null"], archive)
}
