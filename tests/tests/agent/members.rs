//! What members of the agent's group may do without root, and what they may not.

use evalguard_tests::{CommandExt, json, wait_until};

use crate::node::{ALICE, BOB, ECHO, Job, Node, ids};

fn job_of(node: &Node, uid: u32, id: &str) -> Job {
    node.job_with(id, &format!("setpriv --reuid={uid} --regid={uid} --clear-groups"))
}

#[test]
fn others_cannot_open_the_socket() {
    let node = Node::new();
    let mut status = node.lab.node().command_as(ALICE, node.public_binary());
    status.arg("status").outcome().failure().stderr_has("members of the agent's group");
    node.evalguard_as(ALICE, "status").success().stdout_has("no jobs");
}

#[test]
fn a_member_sees_and_changes_only_their_own_jobs() {
    let node = Node::new();
    let echo = node.echo();
    node.lab.policy("policies/echo.toml", &echo.rule());
    let (mut alices, mut roots) = (job_of(&node, ALICE, "alices"), node.job("roots"));
    node.attach(&roots, "").success();
    node.evalguard_as(BOB, &format!("attach --pid {} --policy nothing", alices.pid))
        .failure()
        .stderr_has("not yours");
    let empty = node.lab.add_cgroup("empty");
    node.evalguard_as(BOB, &format!("attach --cgroup {} --policy nothing", empty.display()))
        .failure()
        .stderr_has("not yours");
    node.evalguard_as(ALICE, &format!("attach --pid {} --policy nothing --job alices", alices.pid)).success();

    assert_eq!(ids(&node.evalguard_as(ALICE, "status --json").json()), ["alices"]);
    assert_eq!(node.evalguard_as(BOB, "status --json").json(), json!([]));
    assert_eq!(node.jobs(), ["alices", "roots"]);
    for id in ["alices", "roots"] {
        for line in [format!("status {id}"), format!("detach {id}"), format!("policy apply {id} echo")] {
            node.evalguard_as(BOB, &line).failure().stderr_has("there is no job");
        }
        for route in ["report", "environment"] {
            assert_eq!(node.api(BOB, "GET", &format!("/v1/jobs/{id}/{route}"), "").0, 404);
        }
    }
    assert_eq!([alices.tcp(&echo), roots.tcp(&echo)], ["EPERM", "EPERM"]);

    node.evalguard_as(ALICE, "policy apply alices echo").success();
    assert_eq!(alices.tcp(&echo), "ok");
    let log = node.status("alices")["log"].as_str().unwrap().to_owned();
    node.evalguard_as(ALICE, "detach alices").success();
    node.evalguard_as(ALICE, &format!("log verify {log}")).success();
    node.as_member(BOB).args(["cat", &log]).outcome().failure();
    assert_eq!([ALICE, BOB].map(|uid| node.api(uid, "GET", "/v1/jobs/alices/report", "").0), [200, 404]);
    // Taking the id would put Bob's verdict where Alice looks for hers.
    let bobs = job_of(&node, BOB, "bobs");
    node.evalguard_as(BOB, &format!("attach --pid {} --policy nothing --job alices", bobs.pid))
        .failure()
        .stderr_has("taken");
    node.evalguard_as(BOB, "run --policy nothing --job alices -- true").exits(125).stderr_has("taken");
}

#[test]
fn a_member_chooses_no_policy_file_no_log_path_and_no_weaker_check() {
    let node = Node::new();
    let job = job_of(&node, ALICE, "one");
    let (file, log) = (node.lab.policy("outside.toml", ""), node.lab.dir().join("chosen.jsonl"));
    for more in [
        json!({"policy": file}),
        json!({"policy": "../outside"}),
        json!({"policy": {"resolved": {}, "files": [], "warnings": []}}),
        json!({"policy": "nothing", "log": log}),
        json!({"policy": "nothing", "check": "address"}),
        json!({"policy": "nothing", "netns": node.lab.outside().network_path()}),
        json!({"policy": "nothing", "resolv_conf": "nameserver 203.0.113.53"}),
    ] {
        let mut request = more.clone();
        request["pid"] = job.pid.into();
        assert_eq!(node.api(ALICE, "POST", "/v1/jobs", &request.to_string()).0, 403, "{more}");
    }
    node.evalguard_as(ALICE, &format!("attach --pid {} --policy openai", job.pid)).failure();
    assert!(node.jobs().is_empty() && !log.exists());

    node.evalguard_as(ALICE, &format!("attach --pid {} --policy nothing --job one", job.pid)).success();
    assert_eq!(node.api(ALICE, "PUT", "/v1/jobs/one/policy", &json!({"policy": file}).to_string()).0, 403);
}

#[test]
fn a_run_id_is_its_first_users() {
    let node = Node::new();
    let (alices, bobs, roots) =
        (job_of(&node, ALICE, "alices"), job_of(&node, BOB, "bobs"), node.job("roots"));
    let attach = |uid, job: &Job, run| {
        node.evalguard_as(uid, &format!("attach --pid {} --policy nothing --run {run}", job.pid))
    };
    attach(ALICE, &alices, "hers").success();
    node.attach_with(&roots, "", "--run hers").failure().stderr_has("another user's");
    node.attach_with(&roots, "", "--run roots").success();
    node.lab.run("").options(["--run", "by-sudo"]).sh("true").success();
    for run in ["hers", "roots", "by-sudo"] {
        attach(BOB, &bobs, run).failure().stderr_has("another user's");
        node.evalguard_as(BOB, &format!("run --policy nothing --run {run} -- true"))
            .exits(125)
            .stderr_has("another user's");
    }
    attach(BOB, &bobs, "his").success();
}

#[test]
fn a_member_has_a_limited_number_of_jobs() {
    let node = Node::new();
    let jobs = ["a", "b", "c"].map(|id| job_of(&node, ALICE, id));
    let attach = |job: &Job| {
        node.evalguard_as(ALICE, &format!("attach --pid {} --policy nothing --job {}", job.pid, job.id))
    };
    attach(&jobs[0]).success();
    attach(&jobs[1]).success();
    attach(&jobs[2]).failure().stderr_has("the most that a member may");
    node.evalguard_as(ALICE, "detach a").success();
    attach(&jobs[2]).success();
}

#[test]
fn a_members_run_is_theirs_to_see_and_change_and_outlives_the_agent() {
    let mut node = Node::new();
    let echo = node.echo();
    node.lab.policy("policies/echo.toml", &echo.rule());
    let attempt = format!(
        "import socket\nwhile True: print(input(), socket.socket().connect_ex(('{}', {ECHO})))",
        echo.address
    );
    let mut run = node.as_member(ALICE);
    run.arg(node.public_binary())
        .args(["run", "--policy", "nothing", "--job", "hers", "--", "python3", "-uc", &attempt]);
    let mut run = run.background();
    run.send("before\n");
    run.wait_for(&format!("before {}", libc::EPERM));

    assert_eq!(ids(&node.evalguard_as(ALICE, "status --json").json()), ["hers"]);
    node.evalguard_as(BOB, "policy apply hers echo").failure().stderr_has("there is no job");
    node.evalguard_as(ALICE, "policy apply hers echo").success();
    node.stop_agent(libc::SIGTERM).success();
    node.start_agent(&evalguard_tests::binary());
    run.send("after\n");
    run.wait_for("after 0");
    run.wait();
    wait_until("the job has ended", || node.api(ALICE, "GET", "/v1/jobs/hers", "").1["ended"] == true);
    assert_eq!(node.api(ALICE, "GET", "/v1/jobs/hers/report", "").1["counters"]["denials"], 1);
}
