//! Which variables a job gets, and the gate.

use evalguard_tests::{CommandExt, Lab};

use crate::{EMPTY, MAPS};

fn github_token() -> String {
    ["gh", "p_", "Zq8Lm3Vx7Rt1Kd9Wn5Bc2Hy6Jf4Gs0PaXe7U"].concat()
}

#[test]
fn only_the_basics_and_what_is_named_are_handed_on() {
    let lab = Lab::new();
    let run = lab.run("version = 1\n[env]\npass = ['TASK_ID']").options(["--env", "ONE", "--env", "TWO=a=b"]);
    let variables =
        [("TASK_ID", "7"), ("ONE", "1"), ("CUDA_VISIBLE_DEVICES", "0"), ("EDITOR", "private-value")];
    let outcome =
        run.command(["sh", "-c", "env; cat /proc/*/environ; true"]).envs(variables).outcome().success();
    for line in ["TASK_ID=7", "ONE=1", "TWO=a=b", "CUDA_VISIBLE_DEVICES=0", "LANG=C.UTF-8", "USER=nobody"] {
        assert!(outcome.stdout.lines().any(|found| found == line), "{line}: {outcome:?}");
    }
    outcome.stderr_has("dropped from the job's environment: EDITOR ").never_says("private-value");

    let kept = lab.run(EMPTY).options(["--keep-env"]).command(["env"]).envs(variables).outcome();
    kept.success().stdout_has("EDITOR=private-value").never_says("dropped");
}

#[test]
fn a_secret_that_would_be_handed_on_stops_the_start() {
    let lab = Lab::new();
    let token = github_token();
    let start = |policy, options: &[&str]| {
        lab.run(policy)
            .options(options)
            .command(["sh", "-c", "echo ran ${GH_TOKEN:+with}"])
            .env("GH_TOKEN", &token)
            .outcome()
    };
    for options in [&["--keep-env"][..], &["--env", "GH_TOKEN"]] {
        let outcome = start(EMPTY, options).exits(122).stderr_has("GH_TOKEN").never_says(&token);
        assert_eq!(outcome.stdout, "");
    }
    assert_eq!(start(EMPTY, &[]).success().stdout, "ran\n");
    assert_eq!(start("version = 1\n[env]\naccept = ['GH_TOKEN']", &[]).success().stdout, "ran with\n");
}

#[test]
fn a_real_credential_stays_behind_under_any_name() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    let policy =
        format!("{MAPS}\n[[credential]]\nenv = 'MAPS_KEY'\nfrom_env = 'REAL'\nhosts = ['maps.example.net']");
    let script = r#"env; cat /proc/*/environ /proc/*/cmdline; curl -sSf -H "Authorization: Bearer $MAPS_KEY" https://maps.example.net"#;
    let mut command = lab.run(&policy).options(["--keep-env", "--env", "REAL"]).command(["sh", "-c", script]);
    let outcome = command.env("REAL", "the-real-value").env("COPY", "x the-real-value").outcome();
    outcome.success().stdout_has("MAPS_KEY=").never_says("the-real-value");
    assert_eq!(maps.requests()[0].headers["authorization"], "Bearer the-real-value");
}
