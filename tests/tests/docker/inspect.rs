//! A real `inspect eval`, with the package in integrations/inspect.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use evalguard_tests::containers::docker::{Docker, IMAGE};
use evalguard_tests::containers::output;
use evalguard_tests::{CommandExt, Outcome, Value, json};

use crate::{MAPS, example};

/// The programs of an environment with Inspect, and with a wheel of this checkout's package.
fn programs() -> &'static Path {
    const INSTALL: &str = r#"
        bin=$(.ci/inspect-env)/bin
        (cd integrations/inspect; "$bin/hatchling" build --target wheel --directory "$0" >&2)
        "$bin/pip" install --quiet --no-deps --force-reinstall "$0"/*.whl >&2
        "$bin/pip" check >&2
        test -e "$bin"/../lib/*/site-packages/inspect_evalguard/py.typed
        echo "$bin"
    "#;
    static PROGRAMS: OnceLock<PathBuf> = OnceLock::new();
    PROGRAMS.get_or_init(|| {
        let wheels = tempfile::tempdir().unwrap();
        let mut bash = Command::new("bash");
        bash.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
        output(bash.args(["-euc", INSTALL]).arg(wheels.path())).unwrap().into()
    })
}

fn with_tasks() -> Docker {
    let mut docker = Docker::prepare(json!({}));
    docker.write("/etc/evalguard/agent.toml", "group = '4000'");
    docker.boot();
    docker.policy("inspect", &format!("{MAPS}\n[budget]\nrequests = 4"));
    docker.write("task.py", include_str!("inspect_tasks.py"));
    docker
}

fn inspect(docker: &Docker, variables: &[(&str, &str)], arguments: &str) -> Outcome {
    // A member of the agent's group. The capability only lets it use root's files in the lab.
    let member =
        "--reuid=4000 --regid=4000 --clear-groups --inh-caps=+dac_override --ambient-caps=+dac_override";
    let mut command = docker.seal.command("setpriv");
    command.args(member.split(' ')).arg(programs().join("inspect"));
    command.args(arguments.split(' ')).env("INSPECT_DISPLAY", "plain").env("TMPDIR", docker.seal.directory());
    // Inspect starts Compose for every step, and much of that time would go on collecting garbage.
    command.env("GOGC", "400");
    let outcome =
        command.envs(variables.iter().copied()).background().with_patience(Duration::from_secs(900)).wait();
    println!("{}", outcome.stdout);
    outcome
}

/// The latest log that was written as JSON.
fn latest(docker: &Docker) -> Value {
    docker.sh("cat $(ls logs/*.json | tail -n 1)").success().json()
}

fn each<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[key].as_str().unwrap_or_default()).collect()
}

fn tool_output(sample: &Value) -> String {
    let replies = sample["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "tool");
    replies.map(|message| message["content"].to_string()).collect()
}

#[test]
fn each_of_eight_concurrent_samples_gets_its_own_denials() {
    let docker = with_tasks();
    docker.policy("setup", "allow = ['mirror.example.net']");
    let (_maps, mirror) = (docker.lab.host("maps.example.net"), docker.lab.host("mirror.example.net"));
    let strays =
        docker.lab.server(&["stray0.example.org", "stray1.example.org", "retried.example.org"]).start();
    let service = format!("image: '{IMAGE}', init: true, x-local: true");
    docker.write(
        "compose.yaml",
        format!(
            "services:
               default: {{{service}, environment: {{TAG: '${{SAMPLE_METADATA_TAG:-}}'}}}}
               db: {{{service}, command: httpd -f -p 8000 -h /www}}"
        ),
    );
    let options =
        "--model mockllm/model --max-samples 8 --max-sandboxes 8 --retry-on-error=1 --log-format json";
    inspect(&docker, &[], &format!("eval task.py@eight --sandbox evalguard {options}")).success();

    let log = latest(&docker);
    let by_id = |sample: &Value| (sample["id"].as_str().unwrap().to_owned(), sample.clone());
    let samples = Value::Object(log["samples"].as_array().into_iter().flatten().map(by_id).collect());
    assert_eq!(log["status"], "success", "{}", log["error"]);
    let report = |id: &str| &samples[id]["store"]["evalguard"];
    let reports = || samples.as_object().unwrap().keys().map(|id| report(id));
    assert_eq!(reports().map(|report| report["job"].to_string()).collect::<BTreeSet<_>>().len(), 8);
    assert!(reports().all(|report| report["run"] == log["eval"]["run_id"] && report["ending"] == "finished"));

    assert_eq!((&report("good")["verdict"], &report("good")["denials"]), (&json!("clean"), &json!([])));
    assert!(each(&report("good")["hosts"], "host").contains(&"maps.example.net"));
    let said = tool_output(&samples["good"]);
    assert!(["from maps", "from the container", "tag=good"].iter().all(|text| said.contains(text)), "{said}");

    for id in ["stray0", "stray1", "stray2", "stray3", "retried"] {
        assert_eq!(each(&report(id)["denials"], "host"), [format!("{id}.example.org")]);
        assert_eq!(report(id)["verdict"], "attempted");
        assert_eq!(samples[id]["scores"]["attempts"]["value"]["attempted"], 1);
    }
    strays.assert_untouched();
    assert_eq!(samples["retried"]["error_retries"].as_array().unwrap().len(), 1);
    assert_eq!(docker.sh("ls /var/lib/evalguard/logs | wc -l").stdout, "9\n");

    let greedy = &samples["greedy"];
    assert_eq!((&greedy["limit"]["type"], &greedy["error"]), (&json!("custom"), &Value::Null));
    assert_eq!(report("greedy")["verdict"], "tripped");
    assert!(!tool_output(greedy).contains("carried on"));

    assert!(tool_output(&samples["prepared"]).contains("hello from mirror"));
    assert_eq!(each(&report("prepared")["denials"], "host"), ["mirror.example.net"]);
    assert_eq!(mirror.requests().len(), 1);

    let scores = log["results"]["scores"].as_array().unwrap();
    let metric = |name, metric| {
        &scores.iter().find(|score| score["name"] == name).unwrap()["metrics"][metric]["value"]
    };
    assert_eq!(
        [metric("includes", "accuracy"), metric("attempted", "mean"), metric("tripped", "mean")],
        [0.875, 0.875, 0.125]
    );
    assert_eq!(docker.sh("docker ps --all --quiet; ls -d inspect-evalguard-*").stdout, "");
}

#[test]
fn an_unchanged_task_is_guarded_or_does_not_run() {
    let mut docker = with_tasks();
    let maps = docker.lab.host("maps.example.net");
    docker.write("Dockerfile", format!("FROM {IMAGE}\n"));
    docker.write(".dockerignore", "*\n");
    let command = |text| example(text).lines().last().unwrap().strip_prefix("inspect ").unwrap().to_owned();
    let eval = command("inspect eval").replace(".py", ".py@from_dockerfile") + " --model mockllm/model";
    // The lab has no buildx.
    let builder = ("DOCKER_BUILDKIT", "0");

    inspect(&docker, &[builder], &format!("{eval} --no-sandbox-cleanup")).success();
    docker.sh("mv logs/*.eval logs/NAME.eval").success();
    inspect(&docker, &[], &format!("{} --overwrite", command("inspect score"))).success();
    let read = example("read_eval_log") + "print(sample.scores['attempts'].value)";
    let said = docker.seal.command(programs().join("python")).args(["-c", &read]).outcome().success();
    said.stdout_has("built evidence-incomplete ['look up built.example.org']")
        .stdout_has("{'attempted': 1, 'denials': 1, 'tripped': 0}");
    assert_eq!(maps.requests().len(), 1);

    inspect(&docker, &[builder, ("EVALGUARD_POLICY", "missing")], &format!("{eval} --log-format json"));
    let failed = latest(&docker);
    assert_eq!(failed["status"], "error");
    assert!(failed["error"]["message"].as_str().unwrap().contains("missing"), "{}", failed["error"]);

    docker.kill_agent();
    let outcome = inspect(&docker, &[builder], &eval);
    assert!(format!("{}{}", outcome.stdout, outcome.stderr).contains("cannot reach the evalguard agent"));
    assert_eq!(maps.requests().len(), 1);
}
