//! Each page's examples, with the files and jobs that the page takes for granted.

use std::process::Command;

use evalguard_tests::{CommandExt, Lab, binary, json};

use crate::machine::{ALICE, Machine, ROOT, xtask};
use crate::page::Page;
use crate::reader::{KEY, Reader};
use crate::references::is_test;

const MAPS: &str = "allow = ['maps.example.net']\n";

/// The pages that have a test of their own. `every_other_page` follows the rest.
const PREPARED: [&str; 11] = [
    "agent",
    "api",
    "credentials",
    "docker",
    "install",
    "kubernetes",
    "log",
    "policy",
    "report",
    "run",
    "testing",
];

fn reader() -> Reader {
    Reader::on(Machine::with_package(), ALICE)
}

fn assert_key_arrived(reader: &Reader) {
    let (requests, key) = (reader.web.requests(), format!("Bearer {KEY}"));
    assert!(requests.iter().any(|seen| seen.header("authorization") == Some(&key)), "{requests:?}");
}

fn readme(user: &'static str) {
    let mut reader = Reader::on(Machine::new(), user);
    let other = reader.machine.host(&["example.org"]);
    if user == ROOT {
        reader.swap("sudo --preserve-env=OPENAI_API_KEY ", "");
        reader.swap("sudo ", "");
    }
    reader.follow(&Page::read("README.md"));
    assert_eq!(reader.web.requests()[0].host, "example.com");
    assert_key_arrived(&reader);
    other.assert_untouched();
    reader.sh("evalguard report first").success().stdout_has("attempted").stdout_has("example.org");
}

#[test]
fn readme_through_sudo() {
    readme(ALICE);
}

#[test]
fn readme_as_root() {
    readme(ROOT);
}

#[test]
fn install() {
    let reader = Reader::on(Machine::new(), ALICE);
    reader.follow(&Page::read("docs/install.md"));
    reader.sh("test ! -e /usr/bin/evalguard; sudo evalguard doctor").success().stdout_has(", ready");
}

#[test]
fn run_and_policy() {
    let (reader, policy) = (reader(), Page::read("docs/policy.md"));
    reader.write("eval.toml", &policy.blocks[0].text);
    reader.follow(&policy);
    assert_key_arrived(&reader);
    reader.follow(&Page::read("docs/run.md"));
    assert!(reader.web.requests().iter().any(|seen| seen.host == "maps.example.net"));
}

#[test]
fn credentials() {
    let mut reader = reader();
    reader.write("eval.toml", "use = ['openai']\n");
    reader.write(".env", &format!("OPENAI_API_KEY={KEY}\n"));
    reader.write("compose.yaml", "services: {default: {environment: {TASK_ID: maps-17}}}\n");
    reader.swap("helm template chart", "cat deploy/evalguard.yaml");
    reader.swap("evalguard scan-env   ", "env -u OPENAI_API_KEY evalguard scan-env   ");
    reader.follow(&Page::read("docs/credentials.md"));
    assert_key_arrived(&reader);
}

/// Leaves `job.jsonl`, a copy in `logs/`, the node's key as `log.pub` and in `keys/`, and the job `JOB`.
fn with_logs() -> Reader {
    let reader = reader();
    let jobs = "sudo evalguard run --job JOB -- curl -s https://other.example.org/ || true
        sudo evalguard run --log job.jsonl --allow maps.example.net -- python3 eval.py
        mkdir logs keys; cp job.jsonl logs; cp /var/lib/evalguard/log.pub .; cp log.pub keys";
    reader.sh(jobs).success();
    reader
}

#[test]
fn report() {
    let reader = with_logs();
    reader.follow(&Page::read("docs/report.md"));
    reader
        .sh("cat eval.toml report.html")
        .success()
        .stdout_has("\"maps.example.net:443\"")
        .stdout_has("<html");
    assert_eq!(reader.web.requests().len(), 3);
}

#[test]
fn log() {
    let (mut reader, mut page) = (with_logs(), Page::read("docs/log.md"));
    // These meet a real object store there, and here a folder.
    assert!(is_test("evidence::ship::the_copy_outlives_an_outage_and_shows_what_root_rewrote"));
    reader.swap("aws s3 sync s3://evidence/evals", "cp -r logs");
    reader.swap("s3://evidence/evals", "logs/job.jsonl");
    reader.swap("evalguard agent\n", "evalguard agent &>/dev/null &\nuntil [ -e /var/lib/evalguard/agent.sock ]; do test -e /proc/$!; sleep 0.05; done\n");
    assert!(is_test("evidence::verify::the_verifier_in_the_manual_agrees"));
    let verifier = page.blocks.iter().position(|block| block.language == "python");
    page.blocks.remove(verifier.unwrap());
    reader.follow(&page);
    reader.sh("grep -F -- \"$(sed -n 2p site.pub)\" /var/lib/evalguard/log.pub").success();
}

#[test]
fn agent() {
    let mut reader = reader();
    reader.write("task.toml", MAPS);
    reader.write("verifier.toml", "");
    let job = "sudo cp task.toml /etc/evalguard/policies; echo 'import signal; signal.pause()' | sudo tee /srv/task.py >&2
        sudo systemd-run --unit running --service-type exec --uid nobody -p NoNewPrivileges=yes sleep infinity
        sudo systemctl show --value --property MainPID running";
    let pid = reader.sh(job).success().stdout;
    reader.swap("4242", pid.trim());
    reader.follow(&Page::read("docs/agent.md"));
    let jobs = reader.sh("sudo evalguard status --json").success().json();
    assert_eq!((&jobs[0]["state"], &jobs[0]["labels"]["command"]), (&json!("enforcing"), &json!("python3")));
    assert_eq!(reader.web.requests().len(), 1);
}

#[test]
fn api() {
    let reader = reader();
    reader.write("setup.toml", &format!("check = 'name'\n{MAPS}"));
    reader.write("solving.toml", "check = 'name'\n");
    let prepare = "sudo cp {setup,solving}.toml /etc/evalguard/policies; sudo systemctl start evalguard
        sudo mkdir -p /sys/fs/cgroup/evals/task-7";
    reader.sh(prepare).success();
    reader.follow(&Page::read("docs/api.md"));
    reader
        .sh("sudo evalguard detach task-7; sudo evalguard log show task-7 --event policy")
        .success()
        .stdout_has("policy");
}

/// The suites of the same names run these pages' other blocks.
#[test]
fn docker_and_kubernetes_toml() {
    let reader = reader();
    let pages = ["docs/docker.md", "docs/kubernetes.md"].map(Page::read);
    let blocks = pages.iter().flat_map(|page| &page.blocks).filter(|block| block.language == "toml");
    // One is containerd's.
    let ours: Vec<_> = blocks.filter(|block| !block.text.starts_with("[plugins.")).collect();
    assert!(ours.len() >= 2);
    ours.into_iter().for_each(|block| reader.try_block(block));
}

#[test]
fn testing() {
    for block in Page::read("docs/testing.md").blocks {
        match block.language.as_str() {
            "text" => {}
            "rust" => {
                let indented =
                    block.text.lines().map(|line| format!("    {line}").trim_end().to_owned() + "\n");
                let is_below = include_str!("examples.rs").contains(&indented.collect::<String>());
                assert!(is_below, "{} differs from the test of a refusal", block.place);
            }
            _ => {
                let script = format!("cargo() {{ shift; \"$0\" \"$@\"; }}\n{}", block.text);
                let mut shell = Command::new("bash");
                shell.args(["-ec", &script]).arg(xtask()).env("EVALGUARD_BIN", binary());
                shell.outcome().success().stdout_has("hello from maps.example.net");
            }
        }
    }
}

#[test]
fn testing_a_refusal() {
    let lab = Lab::new();
    let other = lab.host("other.example.org");
    let fetch = "curl -sS https://other.example.org/";

    let run = lab.run("version = 1\nallow = ['maps.example.net']");
    run.sh(fetch).failure();
    other.assert_untouched();
    run.log().assert_has(json!({"event": "deny", "host": "other.example.org", "reason": "host"}));

    lab.node().sh(fetch).success();
}

#[test]
fn every_other_page() {
    let reader = reader();
    let is_prepared = |page: &Page| PREPARED.iter().any(|name| page.name == format!("docs/{name}.md"));
    Page::all_in("docs").iter().filter(|page| !is_prepared(page)).for_each(|page| reader.follow(page));
}
