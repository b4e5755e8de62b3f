//! `run` does not start a job whose environment holds a secret.

use evalguard_tests::{CommandExt, Lab};

use crate::*;

#[test]
fn run_refuses_and_names_variable_cause_and_fix() {
    let lab = Lab::new();
    let live = format!("sk-live-{}", random(4, 24));
    let variables =
        [("TASK_ID", "7"), ("MODEL", "small"), ("PROD_API_KEY", &live), ("GITHUB_TOKEN", &github_key())];
    let by_name = variables.iter().flat_map(|(name, _)| ["--env", name]).collect();
    for options in [by_name, vec!["--keep-env"]] {
        let outcome = lab.run("").options(options).command(["touch", "started"]).envs(variables).outcome();
        let outcome = outcome.exits(122).never_says(&live[8..]).never_says(&github_key()[4..]);
        let outcome = outcome.stderr_has("3 findings on 2 variables").stderr_has("[env] accept");
        outcome.stderr_has("PROD_API_KEY is named for production").stderr_has("GITHUB_TOKEN holds");
        assert!(!lab.work_dir().join("started").exists());
    }
}

#[test]
fn only_what_is_handed_on_counts() {
    let lab = Lab::new();
    let env = |policy| lab.run(policy).command(["env"]).env("GITHUB_TOKEN", github_key()).outcome();
    env("").success().never_says(&github_key());
    env("env = {pass = ['GITHUB_TOKEN']}").exits(122).never_says(&github_key());
    env("env = {accept = ['GITHUB_TOKEN']}").success().stdout_has(&github_key());
}

#[test]
fn a_jobs_own_environment_is_clean() {
    let lab = Lab::new();
    let mut command = lab.run("use = ['openai', 'anthropic', 'gemini']").command(["env"]);
    let keys = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"].map(|name| (name, real()));
    let handed_on = command.envs(keys).outcome().success().stdout_has("OPENAI_API_KEY=sk-").stdout;
    lab.write("work/job.env", handed_on);
    lab.evalguard(["scan-env", "job.env"]).outcome().success();
}
