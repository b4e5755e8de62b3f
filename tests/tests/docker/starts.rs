//! Which containers are guarded, from when, and until when.

use evalguard_tests::address::PRIVATE_V4;
use evalguard_tests::containers::docker::{Docker, IMAGE};
use evalguard_tests::{Log, json, wait_until};

use crate::{GUARDED, MAPS};

const FETCH: &str = "curl -sS https://maps.example.net/";

#[test]
fn none_of_a_hundred_first_connects_arrives() {
    let docker = Docker::start();
    docker.policy("maps", MAPS);
    let witness = docker.lab.tcp_witness(docker.lab.outside(), &[PRIVATE_V4], 7000);
    let tap = docker.lab.tap();
    let start = format!("docker run --rm {GUARDED} {IMAGE} nc {PRIVATE_V4} 7000");
    for _ in 0..5 {
        let said = docker.sh(&format!("seq 20 | xargs -P4 -I@ {start} 2>&1")).stdout;
        assert_eq!(said.matches("Operation not permitted").count(), 20, "{said}");
    }
    witness.assert_untouched();
    tap.assert_nothing_to(&[PRIVATE_V4]);

    wait_until("all the jobs have ended", || docker.jobs().is_empty());
    let logs = docker.sh("find /var/lib/evalguard/logs -type f").success().stdout;
    assert_eq!(logs.lines().count(), 100);
    for log in logs.lines().map(|path| Log::wait_for(docker.seal.outside(path), json!({"event": "end"}))) {
        log.assert_count(json!({"event": "deny", "reason": "private", "port": 7000}), 1);
    }

    docker.run("", &format!("echo control | nc -w1 {PRIVATE_V4} 7000"));
    wait_until("the control arrives", || witness.saw("control"));
}

#[test]
fn a_job_keeps_its_budget_until_its_container_is_removed() {
    let mut docker = Docker::start_recent();
    docker.policy("maps", &format!("{MAPS}\n[budget]\nrequests = 3"));
    let maps = docker.lab.host("maps.example.net");
    let options = format!("--init {GUARDED} --label evalguard.run=nightly");
    docker.sh(&format!("for n in one two; do docker run -d --name $n {options} {IMAGE}; done")).success();
    let (one, two) = (docker.job("one"), docker.job("two"));
    assert_eq!((&one["state"], &one["run"]), (&json!("enforcing"), &json!("nightly")));
    assert!(one["cgroup"].as_str().unwrap().contains("/system.slice/docker-"), "{one}");
    docker
        .sh("docker info --format 'v{{.CgroupVersion}}'; systemctl daemon-reload")
        .success()
        .stdout_has("v2");

    docker.exec("one", FETCH).success().stdout_has("hello");
    docker.sh("docker restart one").success();
    docker.exec("one", FETCH).success().stdout_has("hello");
    docker.sh("docker stop one").success();
    docker.kill_agent();
    docker.exec("two", "true").failure().stdout_has("agent is not running");
    docker.sh("docker rm --force two").success();
    docker.start_agent();
    docker.log(&two, json!({"event": "end", "ending": "finished"}));

    docker.sh("docker start one").success();
    docker.exec("one", FETCH).success().stdout_has("hello");
    docker.exec("one", FETCH).never_says("hello");
    docker.sh("docker restart one").success();
    docker.exec("one", FETCH).failure();
    assert_eq!(maps.requests().len(), 3);
    let tripped = docker.job("one");
    assert_eq!((&tripped["job"], &tripped["state"]), (&one["job"], &json!("tripped")));

    docker.sh("docker rm --force one").success();
    docker.log(&one, json!({"event": "end", "requests": 3}));
    docker.sh(&format!("evalguard log verify {}", one["log"])).success();
    docker.seal.until("test $(ls /var/lib/evalguard/docker) = rules.json").unwrap();
}

#[test]
fn rules_and_labels_select_and_the_selected_never_start_unguarded() {
    let mut docker = Docker::prepare(json!({}));
    docker.write(
        "/etc/evalguard/agent.toml",
        "[[docker.rule]]\nname = 'eval-*'\npolicy = 'nothing'\n\
         [[docker.rule]]\nlabels = { team = 'evals' }\npolicy = 'nothing'\n\
         [[docker.rule]]\nproject = 'inspect-*'\npolicy = 'nothing'\n",
    );
    docker
        .write("compose.yaml", format!("services: {{default: {{image: '{IMAGE}', network_mode: bridge}}}}"));
    docker.policy("maps", MAPS);
    docker.policy("nothing", "");
    docker.boot();
    let _maps = docker.lab.host("maps.example.net");
    let fetch = "curl -sS http://maps.example.net/";

    docker.run(GUARDED, fetch).success().stdout_has("hello");
    for selected in ["--name eval-1", "--label team=evals", &format!("--name eval-2 {GUARDED}")] {
        docker.run(selected, fetch).failure().stderr_has("Could not resolve host");
    }
    let service = |project| docker.sh(&format!("docker compose -p {project} run --rm -T default {fetch}"));
    service("inspect-a").failure().stderr_has("Could not resolve host");
    service("shop").success().stdout_has("hello");
    docker.run("--label evalguard.policy=mpas", "echo ran").failure().stderr_has("mpas").never_says("ran\n");
    docker.run("--label evalguard.policy=", "true").failure().stderr_has("evalguard:");

    docker
        .sh(&format!("docker run -d --runtime runc --name eval-3 {IMAGE}; docker run -d {IMAGE}"))
        .success();
    wait_until("it shows", || docker.jobs().iter().map(|job| &job["state"]).eq(["unguarded"]));
    assert_eq!(docker.job("eval-3")["state"], "unguarded");
    docker.sh("docker rm --force eval-3").success();
    wait_until("it goes", || docker.jobs().is_empty());

    docker.kill_agent();
    docker.write("/etc/evalguard/agent.toml", "an edit in progress");
    for selected in [GUARDED, "--name eval-4"] {
        docker.run(selected, "true").failure().stderr_has("agent is not running");
    }
    let untouched = docker.run("", &format!("probe 17 3 && env && {fetch}")).success();
    untouched.stdout_has("hello").never_says("SSL_CERT_FILE");
}

#[test]
fn a_detached_container_is_free_until_it_restarts() {
    let docker = Docker::start();
    docker.policy("maps", MAPS);
    let _other = docker.lab.host("other.example.org");
    let fetch = "curl -sS http://other.example.org/";
    docker.sh(&format!("docker run -d --init --name one {GUARDED} {IMAGE}")).success();
    docker.exec("one", fetch).failure();
    docker.sh(&format!("evalguard detach {}", docker.job("one")["job"])).success();
    docker.exec("one", fetch).success().stdout_has("hello");
    docker.sh("docker restart one").success();
    docker.exec("one", fetch).failure();
    assert_eq!(docker.job("one")["state"], "enforcing");
}

#[test]
fn containers_of_one_run_share_its_breaker_and_a_frozen_one_can_be_removed() {
    let docker = Docker::start_recent();
    docker.policy("maps", &format!("{MAPS}\n[run_budget]\nrequests = 2\non_trip = 'freeze'"));
    let maps = docker.lab.host("maps.example.net");
    let of_run = |run| format!("{GUARDED} --label evalguard.run={run}");
    docker.sh(&format!("docker run -d --name idle {} {IMAGE}", of_run("nightly"))).success();
    docker.run(&of_run("nightly"), &format!("{FETCH} && {FETCH}")).success();
    docker
        .sh(&format!("docker run -d --name greedy {} {IMAGE} sh -c '{FETCH}; sleep 999'", of_run("nightly")))
        .success();
    let idle = docker.job("idle");
    docker.log(&idle, json!({"event": "trip", "budget": "requests", "run": true}));
    docker.exec("idle", "true").failure().stdout_has("frozen");
    assert_eq!(maps.requests().len(), 2);
    docker.run(&of_run("weekly"), FETCH).success().stdout_has("hello");

    docker.sh("docker rm --force idle greedy").success();
    docker.log(&idle, json!({"event": "end"}));
}
