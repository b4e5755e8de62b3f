//! `evalguard run`: its flags and exit statuses, and the jail that it puts a job in.

mod command;
mod environment;
mod files;
mod member;
mod privileges;
mod sockets;
mod terminal;
mod trust;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use evalguard_tests::{Lab, binary};

const EMPTY: &str = "version = 1";
const MAPS: &str = "version = 1\nallow = ['maps.example.net']";
const ALICE: u32 = 4101;
const BOB: u32 = 4102;
const EVALS: u32 = 4100;

/// Python that defines `attempt(name, action)`, which prints `name: ok` or `name: ERRNO`.
const ATTEMPT: &str = r"
import ctypes, errno, os, socket, sys
libc = ctypes.CDLL(None, use_errno=True)
def check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), '')
def attempt(name, action):
    try:
        action()
        print(f'{name}: ok')
    except OSError as error:
        print(f'{name}: {errno.errorcode[error.errno]}')
";

/// Gives the lab's node two users. Returns the home of alice, who may use sudo and the agent.
fn add_users(lab: &Lab) -> PathBuf {
    let homes = lab.dir().join("users");
    let mut passwd = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n".to_owned();
    for (name, uid) in [("alice", ALICE), ("bob", BOB)] {
        passwd += &format!("{name}:x:{uid}:{uid}::{}/{name}:/bin/sh\n", homes.display());
        lab.write(&format!("users/{name}/.ssh/id"), format!("{name}'s private key"));
        lab.write(&format!("users/{name}/project/notes"), format!("{name}'s notes"));
        lab.node().sh(&format!("cd ../users && chown -R {uid}:{uid} {name} && chmod 700 {name}")).success();
    }
    lab.node().write("/etc/passwd", passwd);
    lab.node().write("/etc/shadow", "root:*:1::::::\nalice:*:20000::::::\n");
    lab.node().write("/etc/group", format!("root:x:0:\nalice:x:{ALICE}:\nevals:x:{EVALS}:alice,bob\n"));
    lab.node().write("/etc/sudoers", "Defaults !fqdn\nalice ALL=(ALL) NOPASSWD:SETENV: ALL\n");
    // The build directory may be out of an ordinary user's reach.
    let copy = lab.dir().join("evalguard");
    fs::hard_link(binary(), &copy).or_else(|_| fs::copy(binary(), &copy).map(drop)).unwrap();
    homes.join("alice")
}

/// A shell script run by a user of [`add_users`] in their project, with `evalguard` on its PATH.
fn shell_of(lab: &Lab, name: &str, script: &str) -> Command {
    let home = lab.dir().join("users").join(name);
    let uid = if name == "alice" { ALICE } else { BOB };
    let mut command = lab.node().command("setpriv");
    command.args([format!("--reuid={uid}"), format!("--regid={uid}")]).args([
        "--init-groups",
        "sh",
        "-c",
        script,
    ]);
    command.env("PATH", format!("{}:{}", evalguard_tests::PATH, lab.dir().display()));
    command.env("HOME", &home).current_dir(home.join("project"));
    command
}

/// The cgroups below the lab's own.
fn job_cgroups(lab: &Lab) -> Vec<PathBuf> {
    let paths = fs::read_dir(lab.cgroup()).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir()).collect()
}
