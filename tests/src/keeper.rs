//! A process that outlives the test just long enough to remove its lab.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// It waits on a pipe, which closes on drop and also when this process is killed.
pub struct Keeper(Child);

impl Keeper {
    pub fn start(cgroup: &Path, directory: &Path) -> Self {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", include_str!("keeper.sh"), "lab-keeper"]).args([cgroup, directory]);
        command.env("PATH", crate::PATH).current_dir("/").process_group(0);
        Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().expect("sh starts"))
    }

    pub fn also(&self, script: &str) {
        let mut pipe = self.0.stdin.as_ref().expect("the pipe is open until drop");
        writeln!(pipe, "{script}").expect("the keeper is alive");
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}
