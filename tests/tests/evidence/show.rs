//! `log show` and `log prune`.

use evalguard_tests::{CommandExt, Lab, Log, json};

use crate::scribe::{Key, allow, deny, look_up};
use crate::{MAPS, sh};

#[test]
fn show_filters() {
    let lab = Lab::new();
    let key = Key::of(&lab);
    let records = [
        allow("maps.example.net", json!({})),
        look_up("a.example.org"),
        look_up("notexample.org"),
        deny("private", json!({"address": "10.0.5.1", "port": 22, "count": 3})),
    ];
    let stored = key.log("one", &records);
    lab.write("work/one.jsonl", &stored);
    lab.write("work/two.jsonl", key.log("two", &[look_up("b.example.org")]));
    let lines =
        |options: &str| sh(&lab, &format!("evalguard log show . {options}")).success().stdout.lines().count();
    for (options, count) in [
        ("", 9),
        ("--denied", 4),
        ("--event start,END", 4),
        ("--event checkpoint", 2),
        ("--reason private", 1),
        ("--host Example.ORG.", 2),
        ("--host 10.0.5.1", 1),
        ("--job two --denied", 1),
        ("--job one --since 2027-01-02T10:00:02Z --until 2027-01-02T11:00:03+01:00", 2),
    ] {
        assert_eq!(lines(options), count, "{options}");
    }
    sh(&lab, "evalguard log show one.jsonl --reason private")
        .stdout_has("one deny   10.0.5.1:22 (private) ×3 by curl[7]");
    let raw = sh(&lab, "evalguard log show one.jsonl --json --event allow").stdout;
    assert_eq!(raw.trim_end(), stored.lines().nth(1).unwrap());
    sh(&lab, "evalguard log show one.jsonl --since 10:00").exits(2).stderr_has("zone");
    sh(&lab, "sed -i s/notexample/x/ one.jsonl; evalguard log show one.jsonl")
        .stderr_has("altered at line 4");
}

#[test]
fn show_follows_a_live_job_to_its_end() {
    let lab = Lab::new();
    let run = lab.run(MAPS);
    let mut job =
        run.command(["sh", "-c", "read go; curl -s https://late.example.org; read stop"]).background();
    Log::wait_for(&run.log_path, json!({"event": "start"}));
    let follower = lab.evalguard(["log", "show", "--follow"]).arg(&run.log_path).background();
    follower.wait_for(" start ");
    job.send("\n");
    follower.wait_for("late.example.org");
    job.send("\n");
    job.wait().success();
    follower.wait().success().stdout_has("finished with status 0");
}

#[test]
fn prune_removes_only_old_logs_that_are_whole_and_closed() {
    let lab = Lab::new();
    sh(&lab, "evalguard log prune").success().stdout_has("removed 0 of 0");
    sh(&lab, "for job in old young edited; do evalguard run --job $job -- true; done").success();
    let live = lab.evalguard(["run", "--job", "live", "--", "cat"]).background();
    Log::wait_for(lab.state_dir().join("logs/live.jsonl"), json!({"event": "start"}));
    let in_logs = |script: &str| sh(&lab, &format!("cd $EVALGUARD_STATE_DIR/logs; {script}")).success();
    in_logs("sed -i s/finished/detached/ edited.jsonl; echo {} >scores.jsonl");
    in_logs("touch -d '100 days ago' old.jsonl edited.jsonl live.jsonl scores.jsonl");

    in_logs("evalguard log prune --dry-run; test -e old.jsonl").stdout_has("would remove 1 of 5");
    in_logs("evalguard log prune")
        .stdout_has("removed 1 of 5")
        .stdout_has("altered")
        .stdout_has("being written");
    assert_eq!(in_logs("ls").stdout, "edited.jsonl\nlive.jsonl\nscores.jsonl\nyoung.jsonl\n");
    in_logs("evalguard log prune --older-than 0s --force");
    assert_eq!(in_logs("ls").stdout, "live.jsonl\nscores.jsonl\n");
    sh(&lab, "evalguard log prune --older-than 3").exits(2).stderr_has("90d");
    live.wait().success();
}
