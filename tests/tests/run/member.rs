//! `run` without sudo, for members of the agent's group.

use std::fs;
use std::path::PathBuf;

use evalguard_tests::{Background, CommandExt, Lab, wait_until};

use crate::{ALICE, MAPS, add_users, job_cgroups, shell_of};

/// Starts an agent whose policy `maps` ends with `more`.
fn agent(lab: &Lab, more: &str) -> Background {
    let policies: PathBuf = lab.policy("policies/maps.toml", &format!("{MAPS}\n{more}")).with_file_name("");
    let config = lab.write("agent.toml", format!("group = 'evals'\npolicy_dir = {policies:?}"));
    let agent = lab.evalguard(["agent", "--config"]).arg(config).background();
    agent.wait_for("listening");
    agent
}

#[test]
fn a_member_runs_a_job_confined_in_the_same_way() {
    let lab = Lab::new();
    let (_maps, other) = (lab.host("maps.example.net"), lab.host("other.example.net"));
    let home = add_users(&lab);
    let _agent = agent(&lab, "");
    let job = "cat; id -un; grep CapEff /proc/self/status; curl -sS https://maps.example.net; touch made
        cat ../.ssh/id; curl -s https://other.example.net; ls $0; exit 5";
    let script = format!("evalguard run --policy maps -- sh -c '{job}' $EVALGUARD_STATE_DIR/agent.sock");
    let outcome =
        shell_of(&lab, "alice", &script).outcome_with_input("in\n").exits(5).stderr_has("other.example.net");
    assert_eq!(outcome.stdout, "in\nalice\nCapEff:\t0000000000000000\nhello from maps.example.net\n");
    assert!(home.join("project/made").exists());
    other.assert_untouched();
}

#[test]
fn a_member_chooses_nothing_that_is_roots() {
    let lab = Lab::new();
    let home = add_users(&lab);
    let refused =
        |script: &str, cause| shell_of(&lab, "alice", script).outcome().exits(125).stderr_has(cause);
    refused("evalguard run -- touch ran", "needs sudo");
    let _agent = agent(&lab, "");
    for option in ["--user root", "--log x", "--allow other.example.net", "--check address", "--observe"] {
        refused(&format!("evalguard run --policy maps {option} -- touch ran"), "only root");
    }
    lab.policy("users/alice/project/own.toml", MAPS);
    for policy in ["./own.toml", "../users/alice/project/own", "open-web"] {
        refused(&format!("evalguard run --policy {policy} -- touch ran"), "polic");
    }
    let member = r#"{"uid":1,"gid":1,"groups":[],"cgroup":"/","policy_dir":"/"}"#;
    refused(&format!("evalguard run-for '{member}'"), "evalguard agent");
    assert!(!home.join("project/ran").exists());
    shell_of(&lab, "alice", "SUDO_UID=0 evalguard run -- id -u")
        .outcome()
        .success()
        .stdout_has(&ALICE.to_string());

    let mut outsider = lab.node().command_as(4999, lab.dir().join("evalguard"));
    outsider.args(["run", "--", "touch", "ran"]).outcome().exits(125);
    assert!(!lab.work_dir().join("ran").exists());
}

#[test]
fn no_path_shows_a_member_what_they_could_not_reach() {
    let lab = Lab::new();
    add_users(&lab);
    let bobs = lab.dir().join("users/bob/project");
    lab.write("users/bob/project/bin/tool", "bob's tool");
    let _agent = agent(&lab, &format!("[files]\nread = ['~/notes', {bobs:?}]"));
    let script = format!(
        "HOME={bobs:?} PATH=$PATH:{0}/bin evalguard run --policy maps -- sh -c 'cat {0}/notes {0}/bin/tool; echo ran'",
        bobs.display()
    );
    shell_of(&lab, "alice", &script).outcome().success().stdout_has("ran").never_says("bob's");
    shell_of(&lab, "bob", &script).outcome().success().stdout_has("bob's notes");

    // A process may stand in a directory that its user could not walk to.
    let mut command = shell_of(&lab, "alice", "evalguard run -- cat notes");
    command.current_dir(&bobs).outcome().exits(125).never_says("bob's notes");
}

#[test]
fn a_members_job_takes_signals_outlives_the_agent_and_ends_with_its_caller() {
    let lab = Lab::new();
    add_users(&lab);
    let agent = agent(&lab, "");
    let start = |id| {
        let job = shell_of(
            &lab,
            "alice",
            &format!("exec evalguard run --job {id} -- sh -c '(echo ready; exec sleep 1000); :'"),
        )
        .background();
        job.wait_for("ready");
        job
    };
    let (interrupted, abandoned) = (start("one"), start("two"));
    let listed = |name| shell_of(&lab, name, "evalguard status --json").outcome().success().json();
    assert_eq!((listed("alice").as_array().unwrap().len(), listed("bob").as_array().unwrap().len()), (2, 0));
    agent.signal(libc::SIGKILL);
    interrupted.signal(libc::SIGINT);
    interrupted.wait().exits(128 + libc::SIGINT);
    abandoned.signal(libc::SIGKILL);
    wait_until("the job is gone", || job_cgroups(&lab).is_empty());
    assert!(fs::read_dir(lab.state_dir().join("logs")).unwrap().count() >= 2);
}
