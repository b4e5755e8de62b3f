//! Crashes, restarts, upgrades and a full disk.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use evalguard_tests::{CommandExt, Log, binary, json, wait_until};

use crate::node::{ECHO, Echo, Job, Node};

/// A job that makes allowed and forbidden attempts without pause, and keeps one connection busy.
struct Load {
    job: Job,
    allowed: Echo,
    kept: Echo,
    forbidden: Echo,
}

impl Load {
    fn start(node: &Node, id: &str) -> Self {
        let (mut job, allowed, kept, forbidden) = (node.job(id), node.echo(), node.echo(), node.echo());
        let budget = "[budget]\nconnects = 1000000\ndenials = 'unlimited'\n";
        node.attach(&job, &format!("{}{}{budget}", allowed.rule(), kept.rule())).success();
        assert_eq!(job.ask(&format!("hold('kept', {})", kept.target())), "ok");
        job.ask(&format!("repeat(lambda: tcp({}), 0.01)", allowed.target()));
        job.ask("repeat(lambda: use('kept'), 0.01)");
        job.ask(&format!("repeat(lambda: tcp({}), 0.002)", forbidden.target()));
        job.ask(&format!("repeat(lambda: udp({}), 0.002)", forbidden.target()));
        Self { job, allowed, kept, forbidden }
    }

    /// Checks that the client, the servers, the counters and the log agree on every attempt.
    fn reckon(mut self, node: &Node) -> Log {
        let tallies = self.job.ask("finish()");
        let outcomes = ["ok", "ok", "EPERM", "EPERM"];
        let [made, used, tcp, udp] = [0, 1, 2, 3].map(|n| tallies[n][outcomes[n]].as_u64().unwrap());
        assert_eq!(tallies, json!([{"ok": made}, {"ok": used}, {"EPERM": tcp}, {"EPERM": udp}]));
        assert_eq!((self.allowed.witness.count() as u64, self.kept.witness.count()), (made, 1));
        self.forbidden.witness.assert_untouched();

        let counters = json!({"connects": made + 1, "denials": tcp + udp});
        let status = node.status(&self.job.id);
        assert_eq!(json!({"connects": status["connects"], "denials": status["denials"]}), counters);
        let log = node.end(self.job);
        log.assert_has(counters);
        let [allow, deny, lost] = ["allow", "deny", "lost"].map(|event| log.count(json!({"event": event})));
        assert!(allow <= made + 1 && deny <= tcp + udp, "{allow} allowed and {deny} denied: {tallies}");
        assert_eq!(allow + deny + lost, made + 1 + tcp + udp, "{allow} + {deny} + {lost}: {tallies}");
        assert_eq!(log.end()["lost"], lost);
        log
    }
}

#[test]
fn fifty_kills_at_random_moments_lose_no_count_and_let_nothing_out() {
    let mut node = Node::new();
    let _maps = node.lab.host("maps.example.net");
    let loads = [Load::start(&node, "a"), Load::start(&node, "b")];
    let mut resolving = node.job("resolving");
    node.attach(&resolving, "check = 'name'\nallow = ['maps.example.net']").success();
    let tap = node.lab.tap();

    let mut seed = 0x9e37_79b9_7f4a_7c15_u64;
    let mut moment = |most: Duration| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        most.mul_f64((seed >> 40) as f64 / f64::from(1 << 24))
    };
    let mut start_up = Duration::ZERO;
    for kill in 0..50 {
        assert_eq!(node.stop_agent(libc::SIGKILL).code, 128 + libc::SIGKILL, "the agent had died by itself");
        sleep(moment(Duration::from_millis(50)));
        // Every other agent is killed while it is still starting, or taking up the jobs.
        if kill % 2 == 1 {
            node.spawn_agent(&binary());
            sleep(moment(start_up));
        } else {
            let started = std::time::Instant::now();
            node.start_agent(&binary());
            start_up = started.elapsed();
            sleep(moment(Duration::from_millis(300)));
        }
    }
    node.agent().wait_for("listening on");

    assert_eq!(resolving.ask("https('maps.example.net')"), "200");
    for load in loads {
        tap.assert_nothing_to(&[load.forbidden.address]);
        assert!(load.reckon(&node).count(json!({"event": "gap"})) >= 1);
    }
}

#[test]
fn an_upgrade_never_unguards_and_never_charges_twice() {
    let mut node = Node::new();
    let load = Load::start(&node, "a");
    let tap = node.lab.tap();
    let newer = node.lab.dir().join("evalguard-next");
    node.lab.node().command("cp").args([&binary(), &newer]).outcome().success();

    for next in [&newer, &binary(), &newer] {
        let before = load.allowed.witness.count();
        node.stop_agent(libc::SIGTERM).success();
        wait_until("the job has gone on with no agent", || load.allowed.witness.count() > before + 5);
        node.start_agent(next);
        assert_eq!(node.status("a")["supervised"], true);
    }
    tap.assert_nothing_to(&[load.forbidden.address]);
    let log = load.reckon(&node);
    log.assert_count(json!({"event": "gap"}), 3);
    log.assert_lacks(json!({"event": "lost"}));
}

#[test]
fn with_no_agent_budgets_hold_and_status_says_so() {
    let mut node = Node::new();
    let (echo, other) = (node.echo(), node.echo());
    let mut job = node.job("one");
    node.attach(&job, &format!("{}[budget]\nconnects = 3\n", echo.rule())).success();
    assert_eq!(job.tcp(&echo), "ok");
    node.stop_agent(libc::SIGKILL);

    assert_eq!([job.tcp(&other), job.tcp(&echo)], ["EPERM", "ok"]);
    let status = node.status("one");
    assert_eq!(
        [&status["connects"], &status["denials"], &status["supervised"]],
        [&json!(2), &json!(1), &json!(false)]
    );
    node.evalguard("status").success().stdout_has("2/3").stdout_has("no supervisor");
    node.evalguard("detach one").failure().stderr_has("not running");
    assert_eq!([job.tcp(&echo), job.tcp(&echo)], ["ok", "EPERM"]);
    assert_eq!((echo.witness.count(), &node.status("one")["state"]), (3, &json!("tripped")));

    node.start_agent(&binary());
    assert_eq!(job.tcp(&echo), "EPERM");
    let log = node.end(job);
    log.assert_count(json!({"event": "trip", "budget": "connects", "limit": 3}), 1);
    log.assert_has(json!({"event": "deny", "address": other.address, "port": ECHO}));
}

#[test]
fn a_changed_policy_and_another_network_are_taken_up_again() {
    let mut node = Node::new();
    let (_maps, old) = (node.lab.host("maps.example.net"), node.echo());
    let (machine, _) = node.lab.add_machine();
    let first = node.job_on(&machine, "far", crate::node::NOBODY);
    node.attach(&first, &old.rule()).success();
    node.apply("far", "check = 'name'\nallow = ['maps.example.net']").success();
    // The process through which the namespace was found does not last.
    let mut job = node.job_on(&machine, "far", crate::node::NOBODY);
    drop(first);

    node.stop_agent(libc::SIGKILL);
    node.start_agent(&binary());
    assert_eq!([job.ask("https('maps.example.net')"), job.tcp(&old)], ["200", "EPERM"]);
}

#[test]
fn a_job_that_ends_while_the_agent_is_away_gets_its_end_and_its_report() {
    let mut node = Node::new();
    let other = node.echo();
    let mut job = node.job("one");
    node.attach(&job, "").success();
    node.stop_agent(libc::SIGKILL);
    assert_eq!(job.tcp(&other), "EPERM");
    job.exit();

    node.start_agent(&binary());
    let log = Log::wait_for(&job.log, json!({"event": "end"}));
    assert_eq!(log.count(json!({"event": "deny"})) + log.count(json!({"event": "lost"})), 1);
    node.evalguard(&format!("log verify {}", job.log.display())).success();
    assert!(node.jobs().is_empty());
    assert_eq!(node.api(0, "GET", "/v1/jobs/one/report", "").1["verdict"], "evidence-incomplete");
}

#[test]
fn a_full_disk_trips_the_job_and_costs_no_record() {
    let node = Node::new();
    let echo = node.echo();
    let disk = node.lab.dir().join("disk");
    let sh = |script: String| node.lab.node().sh(&script);
    sh(format!("mkdir {disk:?} && mount -t tmpfs -o size=64k none {disk:?}")).success();
    let (mut job, mut neighbour) = (node.job("one"), node.job("neighbour"));
    job.log = disk.join("one.jsonl");
    for job in [&job, &neighbour] {
        node.attach(job, &format!("{}[budget]\ndenials = 'unlimited'\n", echo.rule())).success();
    }
    assert_eq!(job.tcp(&echo), "ok");

    sh(format!("cat /dev/zero > {disk:?}/filler")).failure();
    job.ask(&format!("[tcp('{}', port) for port in range(1000, 1100)]", echo.address));
    wait_until("the job trips", || node.status("one")["state"] == "tripped");
    assert_eq!(node.status("one")["trip"]["budget"], "log");
    assert_eq!([job.tcp(&echo), neighbour.tcp(&echo)], ["EPERM", "ok"]);

    fs::remove_file(format!("/proc/{}/root{}/filler", node.agent().pid(), disk.display())).unwrap();
    job.exit();
    let log = Log::wait_for(
        format!("/proc/{}/root{}", node.agent().pid(), job.log.display()),
        json!({"event": "end"}),
    );
    log.assert_has(json!({"event": "trip", "budget": "log"}));
    log.assert_count(json!({"event": "deny"}), 101);
    node.evalguard(&format!("log verify {}", job.log.display())).success();
}
