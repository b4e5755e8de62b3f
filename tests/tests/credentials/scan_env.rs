//! `evalguard scan-env`

use evalguard_tests::{CommandExt, Lab, json};

use crate::*;

#[test]
fn its_own_environment() {
    let lab = Lab::new();
    lab.evalguard(["scan-env"]).outcome().success().stdout_has("no findings");
    let scan =
        |options: &[&str]| lab.evalguard(["scan-env"]).args(options).env("TOKEN", github_key()).outcome();
    for format in ["text", "json", "sarif"] {
        scan(&["--format", format]).exits(1).stdout_has("TOKEN").never_says(&github_key()[4..]);
    }
    lab.write("work/eval.toml", "[env]\naccept = ['TOKEN']");
    scan(&["--policy", "eval.toml"]).success();
}

#[test]
fn files_are_reported_with_their_lines_in_each_format() {
    let lab = Lab::new();
    lab.write("work/my app.env", format!("MODE=fast\nAPI_KEY={}\n", found()));
    let compose = format!(
        "services:\n  a:\n    env_file: [./my app.env, gone.env]\n    environment:\n      T: {}\n",
        github_key()
    );
    lab.write("work/compose.yaml", compose);
    let scan = |format| {
        let outcome = lab.evalguard(["scan-env", "compose.yaml", "my app.env", "--format", format]).outcome();
        outcome.exits(1).stderr_has("gone.env").never_says(&found()).never_says(&github_key())
    };
    scan("text")
        .stdout_has("compose.yaml:5: T holds")
        .stdout_has("my app.env:2: API_KEY")
        .stdout_has("2 findings");
    let finding = &scan("json").json()["findings"][0];
    let fields = ["variable", "rule", "provider", "file", "line"].map(|field| &finding[field]);
    assert_eq!(json!(fields), json!(["T", "key-format", "GitHub", "compose.yaml", 5]));
    let sarif = scan("sarif").json();
    let (run, place) =
        (&sarif["runs"][0], json!({"artifactLocation": {"uri": "my%20app.env"}, "region": {"startLine": 2}}));
    assert_eq!(run["results"][1]["locations"][0]["physicalLocation"], place);
    let rules = run["tool"]["driver"]["rules"].as_array().unwrap();
    assert!(rules.iter().any(|rule| rule["id"] == run["results"][1]["ruleId"]));
}

#[test]
fn a_bad_file_is_an_error_that_hides_no_finding_and_quotes_no_value() {
    let lab = Lab::new();
    lab.write("work/good.env", format!("A={}", github_key()));
    lab.write("work/broken.yaml", format!("env: [\"{}", github_key()));
    lab.write("work/wide.env", b"\xff\xfeA\0=\0b\0");
    for (file, cause) in [
        ("broken.yaml", "not YAML"),
        ("wide.env", "not UTF-8"),
        ("gone", "No such file"),
        ("/dev/zero", "64 MiB"),
    ] {
        let outcome = lab.evalguard(["scan-env", file, "good.env"]).outcome().exits(2);
        outcome.stderr_has(cause).stdout_has("good.env:1").never_says(&github_key());
    }
}

#[test]
fn a_hostile_name_stays_text() {
    let lab = Lab::new();
    let outcome =
        lab.evalguard(["scan-env"]).env("PROD_\x1b[2J\nX", "1").env(github_key(), github_key()).outcome();
    outcome.exits(1).never_says("\x1b").never_says(&github_key()).stdout_has("PROD_\\u{1b}");
}
