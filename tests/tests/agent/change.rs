//! Changing a live job's policy, and budgets that jobs share.

use evalguard_tests::{CommandExt, Log, json, wait_until};

use crate::node::{ECHO, Node};

#[test]
fn a_new_policy_cuts_what_it_forbids_and_counters_carry_on() {
    let node = Node::new();
    let (setup, both, solving) = (node.echo(), node.echo(), node.echo());
    let _mirror = node.lab.host("mirror.example.net");
    let mut job = node.job("task");
    node.attach(
        &job,
        &format!("check = 'name'\nallow = ['mirror.example.net']\n{}{}", setup.rule(), both.rule()),
    )
    .success();
    assert_eq!(
        job.ask(&format!("[hold('setup', {}), hold('both', {})]", setup.target(), both.target())),
        json!(["ok", "ok"])
    );
    assert_eq!([job.ask("https('mirror.example.net')"), job.tcp(&solving)], ["200", "EPERM"]);

    node.apply("task", &(both.rule() + &solving.rule())).success();
    let cut = job.ask("use('setup', 'afterwards')");
    assert!(cut != "ok" && cut != "TIMEOUT" && !setup.witness.saw("afterwards"), "{cut}");
    assert_eq!([job.ask("use('both')"), job.tcp(&setup), job.tcp(&solving)], ["ok", "EPERM", "ok"]);
    assert_eq!(job.ask("https('mirror.example.net')"), "NXDOMAIN");
    assert_eq!((setup.witness.count(), &node.status("task")["connects"]), (1, &json!(4)));

    let log = node.end(job);
    assert_ne!(log.assert_has(json!({"event": "policy"}))["digest"], log.records[0]["digest"]);
}

#[test]
fn no_moment_of_a_swap_has_less_or_more_than_both_policies() {
    let node = Node::new();
    let (always, never, sometimes) = (node.echo(), node.echo(), node.echo());
    let mut job = node.job("task");
    let policy = |more: &str| format!("{}{more}[budget]\ndenials = 'unlimited'\n", always.rule());
    node.attach(&job, &policy("")).success();
    for echo in [&always, &never] {
        job.ask(&format!("repeat(lambda: tcp({}), 0.001)", echo.target()));
    }
    for _ in 0..10 {
        node.apply("task", &policy(&sometimes.rule())).success();
        node.apply("task", &policy("")).success();
    }
    let tallies = job.ask("finish()");
    assert_eq!(tallies, json!([{"ok": always.witness.count()}, {"EPERM": tallies[1]["EPERM"]}]));
    never.witness.assert_untouched();
    assert_eq!(node.status("task")["connects"], always.witness.count());
}

#[test]
fn an_invalid_policy_changes_nothing() {
    let node = Node::new();
    let (old, new) = (node.echo(), node.echo());
    let mut job = node.job("task");
    node.attach(&job, &old.rule()).success();
    node.lab.policy("policies/broken.toml", &format!("alow = []\n{}", new.rule()));
    let no_key = "check = 'request'\nallow = ['maps.example.net']\n\
                  [[credential]]\nenv = 'KEY'\nfrom_file = '/nonexistent/key'\nhosts = ['maps.example.net']\n";

    node.apply("task", &format!("allow = ['*.example.net']\n{}", new.rule()))
        .failure()
        .stderr_has("wildcard");
    node.apply("task", &format!("allow = ['maps.example.net']\n{}", new.rule()))
        .failure()
        .stderr_has("--check");
    node.apply("task", &format!("{no_key}{}", new.rule())).failure().stderr_has("/nonexistent/key");
    node.evalguard("policy apply task broken").failure().stderr_has("alow");
    node.evalguard("policy apply task missing").failure().stderr_has("missing");
    node.evalguard("policy apply other nothing").failure().stderr_has("there is no job other");
    assert_eq!([job.tcp(&old), job.tcp(&new)], ["ok", "EPERM"]);
    node.end(job).assert_lacks(json!({"event": "policy"}));
}

#[test]
fn a_runs_policy_is_changed_with_or_without_the_agent() {
    let mut node = Node::new();
    let (first, second) = (node.echo(), node.echo());
    node.lab.policy("policies/first.toml", &first.rule());
    node.lab.write("work/worker.py", include_str!("worker.py"));
    let run = node.lab.run("");
    let (id, log) = (run.job.clone(), run.log_path.clone());
    let mut job = run.command(["python3", "worker.py"]).background();
    let mut attempt = |number: u32, outcomes: &str| {
        job.send(format!("'{number}: ' + tcp({}) + ' ' + tcp({})\n", first.target(), second.target()));
        job.wait_for(&format!("{number}: "));
        assert!(job.stdout().contains(&format!("{number}: {outcomes}")), "{}", job.stdout());
    };
    attempt(1, "EPERM EPERM");
    assert_eq!(node.jobs(), [id.as_str()]);
    node.evalguard(&format!("detach {id}")).failure().stderr_has("evalguard run");

    node.evalguard(&format!("policy apply {id} first")).success();
    attempt(2, "ok EPERM");
    node.stop_agent(libc::SIGKILL);
    node.apply(&id, &second.rule()).success();
    attempt(3, "EPERM ok");
    job.wait().success();
    Log::read(log).assert_count(json!({"event": "policy"}), 2);
}

#[test]
fn a_run_budget_is_one_exact_breaker_for_attached_jobs_and_runs() {
    let node = Node::new();
    let echo = node.echo();
    let policy = format!("{}[budget]\ndenials = 'unlimited'\n[run_budget]\nconnects = 150\n", echo.rule());
    let mut jobs = [node.job("a"), node.job("b")];
    for job in &jobs {
        node.attach_with(job, &policy, "--run eval-7").success();
    }
    let mut apart = node.job("apart");
    node.attach_with(&apart, &policy, "--run eval-8").success();
    let dial = format!("socket.socket().connect_ex(('{}', {ECHO})) == 0", echo.address);
    let script = format!(
        "import socket\nprint('ready', [{dial} for _ in range(10)].count(True))\ninput()\nprint('made', 10 + sum({dial} for _ in range(200)))"
    );
    let run = node.lab.run(&policy).options(["--run", "eval-7"]);
    let mut third = run.command(["python3", "-uc", &script]).background();
    third.wait_for("ready 10");

    third.send("go\n");
    for job in &mut jobs {
        job.ask(&format!("[repeat(lambda: str({dial}), 0.001) for _ in range(4)]"));
    }
    wait_until("both have tripped", || ["a", "b"].iter().all(|id| node.status(id)["state"] == "tripped"));
    let made = jobs
        .each_mut()
        .map(|job| job.ask("sum(tally.get('True', 0) for tally in finish())").as_u64().unwrap());
    let by_run: u64 = third.wait().exits(124).stdout.split_whitespace().last().unwrap().parse().unwrap();
    assert_eq!(made[0] + made[1] + by_run, 150);
    wait_until("the server has seen them", || echo.witness.count() >= 150);
    assert_eq!(echo.witness.count(), 150);
    assert_eq!(apart.tcp(&echo), "ok");

    // The breaker stays open for the run's next job, even with none of the others left.
    for job in jobs {
        node.end(job).assert_has(json!({"event": "trip", "budget": "connects", "limit": 150, "run": true}));
    }
    let mut late = node.job("late");
    node.attach_with(&late, &policy, "--run eval-7");
    assert!(!node.jobs().contains(&late.id) || late.tcp(&echo) == "EPERM");
}
