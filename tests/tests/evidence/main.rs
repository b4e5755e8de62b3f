//! The log, its shipped copy, the report, and the draft policy.

mod draft;
mod html;
mod report;
mod scribe;
mod ship;
mod show;
mod verify;
mod writing;

use std::path::Path;

use evalguard_tests::{CommandExt, Lab, Outcome, Value, binary};

const MAPS: &str = "version = 1\nallow = ['maps.example.net']\n";
const NOBODY: u32 = 65534;

/// Runs a script on the node, in the working directory, with `evalguard` as a command.
#[track_caller]
fn sh(lab: &Lab, script: &str) -> Outcome {
    lab.node().sh(&format!("evalguard() {{ '{}' \"$@\"; }}; {script}", binary().display()))
}

/// The same as a user with no privileges and no state directory.
#[track_caller]
fn as_nobody(lab: &Lab, script: &str) -> Outcome {
    let copy = lab.dir().join("evalguard-for-nobody");
    if !copy.exists() {
        lab.node().command("cp").arg(binary()).arg(&copy).outcome().success();
    }
    let script = format!("evalguard() {{ {} \"$@\"; }}; {script}", copy.display());
    lab.node()
        .command_as(NOBODY, "sh")
        .env("EVALGUARD_STATE_DIR", "/nonexistent")
        .args(["-c", &script])
        .outcome()
}

#[track_caller]
fn verify(lab: &Lab, log: &Path) -> Outcome {
    lab.evalguard(["log", "verify"]).arg(log).outcome()
}

/// The report on one log.
#[track_caller]
fn report_on(lab: &Lab, log: &Path) -> Value {
    lab.evalguard(["report", "--json"]).arg(log).outcome().success().json()["jobs"][0].take()
}
