//! The chart's text, with no cluster.

use std::fs;

use evalguard_tests::containers::kubernetes::{AGENT_IMAGE, deploy, helm, plain_manifest};
use evalguard_tests::{CommandExt, Outcome};

fn render(values: &str) -> Outcome {
    helm()
        .unwrap()
        .args(["template", "--namespace=evalguard", "--set", values])
        .arg(deploy().join("chart"))
        .outcome()
}

#[test]
fn the_plain_manifest_is_current() {
    let stored = fs::read_to_string(deploy().join("evalguard.yaml")).unwrap();
    assert!(stored == plain_manifest().unwrap(), "run `cargo xtask manifest`");
    assert!(stored.contains(AGENT_IMAGE), "the chart's appVersion is not the workspace's version");
}

#[test]
fn values_that_would_guard_less_than_was_meant_are_refused() {
    render("rule[0].namespace=evals").failure().stderr_has("rule");
    render("rules[0].namespace=evals-*,rules[0].policy=offline").failure().stderr_has("namespace");
    render("rules[0].namespace=evalguard,rules[0].policy=offline").failure().stderr_has("must start");
}

#[test]
fn the_operators_objects_are_made_on_request() {
    render("metrics.alerts=true,metrics.serviceMonitor=true")
        .success()
        .stdout_has("kind: ServiceMonitor")
        .stdout_has("alert: EvalguardAgentDown");
}

#[test]
fn the_manuals_rules_become_the_agents() {
    let mut helm = helm().unwrap();
    helm.args(["template", "--namespace=evalguard", "--values=-"]).arg(deploy().join("chart"));
    let objects = helm.outcome_with_input(crate::site::example("rules:")).success();
    objects.stdout_has(r#"labels."app" = "sandbox""#).stdout_has(r#"values: ["evals","untrusted"]"#);
}
