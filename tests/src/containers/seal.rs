//! A machine of its own for a container runtime.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Who makes containers' cgroups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    /// The runtime itself.
    Cgroupfs,
    /// systemd, which is then the seal's first process, in a cgroup namespace.
    Systemd,
    /// The same, with cgroup2 alone. It has only the controllers that the machine's version 1 lacks.
    SystemdUnified,
}

impl Driver {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cgroupfs => "cgroupfs",
            Self::Systemd | Self::SystemdUnified => "systemd",
        }
    }
}

/// Network, mount, PID, UTS and IPC namespaces, with their own /etc, /run, /opt, /var/lib and
/// /var/log. Dropping it, or the death of the test, ends its processes and removes all that it made.
pub struct Seal {
    holder: Child,
    pid: u32,
    directory: PathBuf,
    cgroup: String,
    driver: Driver,
    path: String,
}

impl Seal {
    /// `network` is a namespace of the lab, and `programs` are directories for the front of `PATH`.
    pub fn new(network: &Path, driver: Driver, programs: &[PathBuf]) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("evlab-").tempdir_in("/tmp")?.keep();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755))?;
        let cgroup = format!("/{}", directory.file_name().unwrap_or_default().display());
        let script = directory.join(".seal.sh");
        fs::write(&script, include_str!("seal.sh"))?;
        fs::write(directory.join(".join.sh"), include_str!("join.sh"))?;
        let mut holder = Command::new("bash")
            .args([script.as_os_str(), directory.as_os_str(), cgroup.as_ref()])
            .arg(driver.name())
            .arg(if driver == Driver::SystemdUnified { "cgroup2" } else { "cgroup,cgroup2" })
            .arg(network)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // An interrupt from the terminal must not stop it before it has cleaned up.
            .process_group(0)
            .spawn()?;
        let mut line = String::new();
        BufReader::new(holder.stdout.take().context("no pipe")?).read_line(&mut line)?;
        let pid = line.trim().parse().context("the seal did not start: it needs root")?;
        let front: String = programs.iter().map(|directory| format!("{}:", directory.display())).collect();
        let path = format!("{front}/usr/sbin:/usr/bin:/sbin:/bin");
        let seal = Self { holder, pid, directory, cgroup, driver, path };
        if driver != Driver::Cgroupfs {
            crate::require("systemctl", "systemd");
            seal.until("systemctl is-system-running")?;
        }
        Ok(seal)
    }

    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// A scratch directory, at the same path inside and outside. Commands start in it, as `HOME`.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The cgroup, made in every hierarchy, under which a `Cgroupfs` runtime must put its containers.
    pub fn cgroup(&self) -> &str {
        &self.cgroup
    }

    /// Where an absolute path of the seal's is found from outside. Give one with no symbolic link.
    pub fn outside(&self, path: impl AsRef<Path>) -> PathBuf {
        format!("/proc/{}/root{}", self.pid, path.as_ref().display()).into()
    }

    /// Writes a file inside, making its directory. A relative path is in [`Self::directory`].
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.directory.join(path);
        let outside = self.outside(&path);
        fs::create_dir_all(outside.parent().context("no file name")?)?;
        fs::write(outside, contents)?;
        Ok(path)
    }

    /// A command that runs inside, with no variables but `PATH` and `HOME`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("env");
        if self.driver != Driver::Cgroupfs {
            command.arg("bash").arg(self.directory.join(".join.sh")).arg(&self.cgroup);
        }
        command.arg("nsenter").args((self.driver != Driver::Cgroupfs).then_some("--cgroup"));
        command.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--target", &self.pid.to_string()]);
        // `nsenter --wd` would open the directory in the machine's mount namespace.
        command.args(["env", "--chdir"]).arg(&self.directory).arg(program);
        command.env_clear().env("PATH", &self.path).env("HOME", &self.directory);
        command
    }

    /// Runs a shell script that must succeed, and gives its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        super::output(self.command("bash").args(["-euc", script]))
    }

    /// Starts a shell command in the background. Its output is added to `NAME.log` in the directory.
    pub fn daemon(&self, name: &str, command_line: &str) -> Result<Daemon> {
        let log = self.directory.join(format!("{name}.log"));
        File::options().create(true).append(true).open(&log)?;
        let pid = self.sh(&format!("{command_line} </dev/null >>{name}.log 2>&1 & echo $!"))?;
        Ok(Daemon { pid: pid.parse()?, log })
    }

    /// Sends a signal, and waits until the process is gone.
    pub fn stop(&self, daemon: &Daemon, signal: &str) -> Result<()> {
        self.sh(&format!("kill -{signal} {}", daemon.pid))?;
        self.until(&format!("test ! -e /proc/{}", daemon.pid)).map(drop)
    }

    /// Repeats a shell script until it succeeds, for up to two minutes.
    pub fn until(&self, script: &str) -> Result<String> {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            match self.sh(script) {
                Ok(output) => return Ok(output),
                Err(error) => ensure!(Instant::now() < deadline, "waited in vain: {error:#}"),
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Seal {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.holder.wait();
    }
}

/// A background process in a seal.
pub struct Daemon {
    /// Its id inside the seal.
    pub pid: u32,
    log: PathBuf,
}

impl Daemon {
    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}
