//! Configuration, status, metrics, the systemd unit and `doctor`.

use std::fs;
use std::os::unix::net::UnixDatagram;

use evalguard_tests::{CommandExt, PATIENCE, Value, binary, json, wait_until};

use crate::node::{METRICS, Node};

#[test]
fn files_that_an_ordinary_user_can_write_are_not_trusted() {
    let mut node = Node::without_agent();
    let directory = node.lab.dir().to_owned();
    let sh = |node: &Node, script: &str| {
        drop(node.lab.node().sh(&format!("cd {directory:?} && {script}")).success())
    };
    let agent = format!("agent --config {}/agent.toml", directory.display());
    for (spoil, mend) in [
        ("chmod o+w agent.toml", "chmod go-w"),
        ("chown 4000 agent.toml", "chown -h root"),
        ("chmod g+w policies", "chmod go-w"),
        ("chmod 1777 policies", "chmod go-w"),
        ("chown 4000 .", "chown -h root"),
    ] {
        sh(&node, spoil);
        node.evalguard(&agent).failure().stderr_has("not trusted").stderr_has(mend);
        sh(&node, &format!("{mend} {}", spoil.rsplit(' ').next().unwrap()));
    }

    node.start_agent(&binary());
    let job = node.job("one");
    node.lab.policy("work/loose.toml", "");
    node.lab.policy("policies/writable.toml", "");
    node.lab.policy("policies/uses.toml", "use = ['../work/loose.toml']");
    sh(&node, "chmod 666 policies/writable.toml && ln -s ../work/loose.toml policies/linked.toml");
    let file = directory.join("policies/writable.toml");
    for policy in ["writable", "uses", "linked", file.to_str().unwrap()] {
        node.evalguard(&format!("attach --pid {} --policy {policy}", job.pid))
            .failure()
            .stderr_has("not trusted");
    }
    sh(&node, "chmod 755 work");
    node.evalguard(&format!("attach --pid {} --policy linked", job.pid)).success();
}

#[test]
fn faults_at_start_name_their_cause() {
    let node = Node::new();
    node.evalguard("agent").failure().stderr_has("another agent is running");
    assert_eq!(node.api(0, "GET", "/v1/agent", "").1["ready"], true);
    node.lab
        .node()
        .command_as(4000, node.public_binary())
        .arg("agent")
        .outcome()
        .failure()
        .stderr_has("needs root");

    for (text, cause) in [
        ("\u{feff}# saved on Windows\r\n\r\npolicy-dir = 'x'\r\n", "line 3"),
        ("group = 'no-such-group'", "groupadd"),
        ("metrics = 'everywhere'", "line 1"),
        ("version = 2", "version = 1"),
        (&format!("metrics = '{METRICS}'"), "cannot listen on"),
    ] {
        let mut agent = node.lab.evalguard(["agent", "--config"]);
        agent
            .arg(node.lab.write("other.toml", text))
            .env("EVALGUARD_STATE_DIR", node.lab.dir().join("other"));
        agent.outcome().failure().stderr_has(cause);
    }
}

#[test]
fn two_state_directories_are_two_installations() {
    let node = Node::new();
    let job = node.job("one");
    node.attach(&job, "").success();
    // Longer than a socket's address may be.
    let state = node.lab.dir().join("long".repeat(30));
    let other = |line: &str| {
        let mut command = node.lab.evalguard(line.split_whitespace());
        command.env("EVALGUARD_STATE_DIR", &state).background()
    };
    let agent = other(&format!("agent --policy-dir {}/policies", node.lab.dir().display()));
    agent.wait_for("listening on");
    assert_eq!(other("status --json").wait().json(), json!([]));
    other(&format!("attach --pid {} --policy nothing", job.pid))
        .wait()
        .failure()
        .stderr_has("another installation");
    assert_eq!(node.status("one")["state"], "enforcing");
}

#[test]
fn status_shows_counters_against_budgets_and_keeps_a_jobs_text_as_text() {
    let node = Node::new();
    let (echo, other) = (node.echo(), node.echo());
    let mut job = node.job("one");
    let policy =
        node.lab.policy("one.toml", &format!("{}[budget]\nconnects = 2\nsent = '50MB'\n", echo.rule()));
    let labels = json!({"namespace": "evals", "pod": "task-7", "container": "a\u{1b}[2Jb\nc"});
    let request = json!({"pid": job.pid, "policy": policy, "job": "one", "run": "r1", "labels": labels});
    assert_eq!(node.api(0, "POST", "/v1/jobs", &request.to_string()).0, 200);
    assert_eq!([job.tcp(&echo), job.tcp(&other)], ["ok", "EPERM"]);

    let table = node.evalguard("status").success().never_says("\u{1b}");
    assert_eq!(table.stdout.lines().count(), 2, "{table:?}");
    for cell in
        ["enforcing", "evals", "task-7", r"a\u{1b}[2Jb\nc", "1/2", "1/1000", "/50MB", "/72h", "run r1"]
    {
        assert!(table.stdout.contains(cell), "{cell}: {table:?}");
    }
    let status = node.status("one");
    for field in ["connects", "requests", "denials", "sent", "received", "lost"] {
        assert!(status[field].is_u64(), "{field}: {status}");
    }
    node.evalguard("status two").failure().stderr_has("there is no job two");

    let watch = node.lab.evalguard(["status", "one", "--watch", "--json"]).background();
    watch.wait_for(r#""connects":1"#);
    assert_eq!([job.tcp(&echo), job.tcp(&echo)], ["ok", "EPERM"]);
    watch.wait_for(r#""state":"tripped""#);
    node.evalguard("status").stdout_has("tripped on connects");
    job.exit();
    for line in watch.wait().success().stdout.lines() {
        assert_eq!(serde_json::from_str::<Value>(line).unwrap()[0]["job"], "one");
    }
}

#[test]
fn metrics_count_on_after_jobs_end_and_carry_nothing_of_a_jobs() {
    let node = Node::new();
    let get = |path: &str| node.lab.node().sh(&format!("curl -fsS http://{METRICS}{path}")).success().stdout;
    let series = |text: &str| {
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        lines
            .map(|line| line.rsplit_once(' ').unwrap().0.to_owned())
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!([get("/healthz"), get("/readyz")], ["ok\n", "ok\n"]);
    let idle = get("/metrics");

    let echo = node.echo();
    let mut job = node.job("one");
    node.attach(&job, &format!("{}[budget]\nconnects = 2\n", echo.rule())).success();
    assert_eq!([job.ask("lookup('chosen.example.net')"), job.tcp(&echo)], ["NXDOMAIN", "ok"]);
    let live = get("/metrics");
    for line in ["evalguard_jobs{state=\"enforcing\",source=\"attach\"} 1\n", "evalguard_connects_total 1\n"]
    {
        assert!(live.contains(line), "{line}{live}");
    }
    assert_eq!(series(&live), series(&idle));

    assert_eq!([job.tcp(&echo), job.tcp(&echo)], ["ok", "EPERM"]);
    node.end(job);
    wait_until("the end is counted", || get("/metrics").contains("evalguard_jobs_ended_total 1\n"));
    let after = get("/metrics");
    for line in [
        "evalguard_connects_total 2\n",
        "evalguard_trips_total{budget=\"connects\"} 1\n",
        "evalguard_ready 1\n",
        "\nevalguard_heap_bytes ",
    ] {
        assert!(after.contains(line), "{line}{after}");
    }
}

#[test]
fn the_agent_keeps_the_promises_of_its_systemd_unit() {
    let unit = include_str!("../../../deploy/systemd/evalguard.service");
    let setting = |key: &str| unit.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    assert_eq!([setting("Type"), setting("KillMode")], [Some("notify"), Some("process")]);

    let node = Node::without_agent();
    let path = node.lab.dir().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = node.lab.node().command("prlimit");
    command.arg("--nofile=1024:").arg(binary()).args(setting("ExecStart").unwrap().split(' ').skip(1));
    let agent = command.env("NOTIFY_SOCKET", &path).background();
    let mut message = [0; 7];
    manager.recv(&mut message).unwrap();
    assert_eq!(&message, b"READY=1");

    let limits = fs::read_to_string(format!("/proc/{}/limits", agent.pid())).unwrap();
    let files: Vec<_> =
        limits.lines().find(|line| line.contains("open files")).unwrap().split_whitespace().collect();
    assert_eq!(files[3], files[4], "the soft limit is raised to the hard one");
    agent.signal(libc::SIGTERM);
    agent.wait().success();
    assert!(!fs::exists(node.socket()).unwrap());
}

#[test]
fn doctor_runs_real_refusals_and_leaves_nothing_behind() {
    let node = Node::new();
    let tap = node.lab.tap();
    let cgroups = || fs::read_dir(node.lab.cgroup()).unwrap().count();
    let before = cgroups();
    let outcome = node.evalguard("doctor").success().never_says("FAIL");
    for line in ["kernel", "cgroup", "link-local", "TLS name", "budget", "agent"] {
        assert!(outcome.stdout.contains(line), "{line}: {outcome:?}");
    }
    assert_eq!(cgroups(), before);
    assert!(node.jobs().is_empty() && !tap.saw("example"));
}

#[test]
fn doctor_says_how_to_mend_what_fails() {
    let node = Node::without_agent();
    let mut doctor = node.lab.node().command_as(4000, node.public_binary());
    doctor.arg("doctor").outcome().exits(1).stdout_has("sudo evalguard doctor");
    let mut doctor = node.lab.node().command("setpriv");
    doctor
        .arg("--bounding-set=-net_admin")
        .arg(binary())
        .arg("doctor")
        .outcome()
        .exits(1)
        .stdout_has("NET_ADMIN");

    node.lab.node().write("/etc/evalguard/policies/broken.toml", "alow = []");
    node.lab.node().sh("mkdir -m 777 $EVALGUARD_STATE_DIR").success();
    node.evalguard("doctor").exits(1).stdout_has("chmod go-w").stdout_has("alow");
}
