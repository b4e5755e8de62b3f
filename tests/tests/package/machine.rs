//! A user's machine: the lab's node with systemd, dpkg and sudo, and no sight of the checkout.
//! The `manual` suite uses it too.

use std::ffi::OsString;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use evalguard_tests::{Background, CommandExt, Lab, Outcome, Server, binary, require, wait_until};

/// An ordinary user, who may use sudo.
pub const ALICE: &str = "alice";
pub const ROOT: &str = "root";

/// Examples and presets declare no `[network] public`, so the outside holds addresses that count as
/// public without it. They are in 3000::/4, which is allocated to nobody.
const INTERNET: Ipv6Addr = Ipv6Addr::new(0x3000, 0x77, 0, 0, 0, 0, 0, 0);

pub struct Machine {
    _systemd: Background,
    pid: String,
    pub lab: Lab,
}

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The program behind `cargo xtask`.
pub fn xtask() -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("xtask");
    assert!(path.exists(), "xtask is not built: use `cargo xtask test`");
    path
}

impl Machine {
    /// A machine that has what `cargo xtask dist` makes in `/mnt/dist`, and nothing installed.
    pub fn new() -> Self {
        for (program, package) in [("systemctl", "systemd"), ("sudo", "sudo"), ("dpkg-deb", "dpkg")] {
            require(program, package);
        }
        let lab = Lab::new();
        lab.outside().ip(&format!("route add local {INTERNET}/64 dev lo"));
        let share = lab.dir().join("share");
        lab.write(&format!("share/dist/{}", PACKAGE.0.display()), &PACKAGE.1);
        share_file(&binary(), &share.join("dist/evalguard"));
        lab.add_cgroup("machine/login");

        let mut command = lab.node().command("unshare");
        command.args(["--pid", "--mount", "--uts", "--ipc", "--fork", "--kill-child"]);
        command.args(["bash", "-c", include_str!("boot.sh"), "boot.sh"]);
        let systemd = command.args([&lab.cgroup().join("machine"), &share, checkout()]).background();
        systemd.wait_for("pid ");
        let pid = systemd.stdout().chars().filter(char::is_ascii_digit).collect();
        let machine = Self { _systemd: systemd, pid, lab };
        wait_until("systemd listens", || machine.path("/run/systemd/private").exists());
        machine.sh(ROOT, "systemctl start multi-user.target").success();
        machine
    }

    pub fn with_package() -> Self {
        let machine = Self::new();
        machine.sh(ROOT, "dpkg --install /mnt/dist/evalguard_*.deb").success();
        machine
    }

    /// A web server on the lab's internet.
    pub fn host(&self, names: &[&str]) -> Server {
        let IpAddr::V6(fresh) = self.lab.fresh_addresses()[1] else { unreachable!() };
        let address = Ipv6Addr::from_bits(INTERNET.to_bits() | fresh.to_bits() & 0xffff);
        self.lab.server(names).at(&[address.into()]).start()
    }

    /// Where a path of the machine is found from outside.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.pid).into()
    }

    /// A script that a user who has just logged in runs in `~/work`. It stops at its first failure.
    pub fn shell(&self, user: &str, script: &str) -> Command {
        let home = if user == ROOT { "/root".into() } else { format!("/home/{user}") };
        let mut command = self.lab.node().command("sh");
        command.args(["-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#]);
        command.arg(self.lab.cgroup().join("machine/login"));
        command.args(["nsenter", "--target", &self.pid, "--pid", "--mount", "--uts", "--ipc", "--cgroup"]);
        command.args(["setpriv", "--reuid", user, "--regid", user, "--init-groups"]);
        command.args(["env", "--chdir", &format!("{home}/work"), "bash", "-eo", "pipefail", "-c", script]);
        command.env("HOME", home).env("USER", user).env_remove("EVALGUARD_STATE_DIR");
        command
    }

    #[track_caller]
    pub fn sh(&self, user: &str, script: &str) -> Outcome {
        self.shell(user, script).outcome()
    }
}

/// The name and bytes of the binary under test as a package, or of the one in `EVALGUARD_DEB`.
static PACKAGE: LazyLock<(OsString, Vec<u8>)> = LazyLock::new(|| {
    let out = tempfile::tempdir().unwrap();
    let path = std::env::var_os("EVALGUARD_DEB").map(|given| checkout().join(given)).unwrap_or_else(|| {
        let mut dist = Command::new(xtask());
        dist.args(["dist", "--out"]).arg(out.path()).env("EVALGUARD_BIN", binary());
        let made = dist.env("DPKG_DEB_COMPRESSOR_TYPE", "none").outcome().success().stdout;
        made.lines().find(|line| line.ends_with(".deb")).unwrap().into()
    });
    (path.file_name().unwrap().into(), fs::read(path).unwrap())
});

/// Puts a file in a machine's share, without a copy if it can.
pub fn share_file(file: &Path, to: &Path) {
    fs::hard_link(file, to).or_else(|_| fs::copy(file, to).map(drop)).unwrap();
}
