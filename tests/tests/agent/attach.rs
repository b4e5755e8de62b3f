//! Guarding a job that is running already.

use std::fs;

use evalguard_tests::address::{LINK_LOCAL, ROUTER_V4};
use evalguard_tests::{CommandExt, Log, json, wait_until};

use crate::node::{ECHO, NOBODY, Node};

const MAPS: &str = "check = 'name'\nallow = ['maps.example.net']\n";

#[test]
fn an_ordinary_process_is_guarded_from_attach_until_detach() {
    let node = Node::new();
    let (maps, other) = (node.lab.host("maps.example.net"), node.echo());
    let link_local = node.lab.tcp_witness(node.lab.outside(), &[LINK_LOCAL], ECHO);
    let mut job = node.job("one");

    assert_eq!(node.attach(&job, MAPS).success().never_says("warning").stdout, "one\n");
    assert_eq!(job.ask("https('maps.example.net')"), "200");
    assert_eq!(job.tcp(&other), "EPERM");
    assert_eq!(job.ask(&format!("tcp('{LINK_LOCAL}', {ECHO})")), "EPERM");
    assert_eq!(job.ask("lookup('secret.example.net')"), "NXDOMAIN");
    assert_eq!(maps.requests().len(), 1);
    other.witness.assert_untouched();
    link_local.assert_untouched();
    let status = node.status("one");
    assert_eq!((&status["state"], &status["connects"]), (&json!("enforcing"), &json!(1)));
    assert_eq!(status["cgroup"], job.cgroup.to_str().unwrap());

    node.evalguard("detach one").success();
    assert_eq!(job.tcp(&other), "ok");
    assert!(node.jobs().is_empty());
    node.evalguard("detach one").failure().stderr_has("has ended");
    let log = Log::read(&job.log);
    log.assert_has(json!({"event": "start", "source": "attach", "late": true}));
    log.assert_has(json!({"event": "deny", "reason": "link-local", "pid": job.pid}));
    log.assert_has(json!({"event": "deny", "host": "secret.example.net"}));
    assert_eq!(log.end()["ending"], "detached");
    node.evalguard(&format!("log verify {}", job.log.display())).success();
}

#[test]
fn a_pid_stands_for_its_whole_cgroup_and_nothing_is_moved() {
    let node = Node::new();
    let other = node.echo();
    let (named, mut sibling, mut child) = (node.job("task"), node.job("task"), node.job("task/tool"));
    let before = fs::read_to_string(format!("/proc/{}/cgroup", named.pid)).unwrap();

    let id = node.evalguard(&format!("attach --pid {} --policy nothing", named.pid)).success().stdout;
    assert_eq!(node.jobs(), [id.trim()]);
    assert_eq!([sibling.tcp(&other), child.tcp(&other)], ["EPERM", "EPERM"]);
    other.witness.assert_untouched();
    assert_eq!(fs::read_to_string(format!("/proc/{}/cgroup", named.pid)).unwrap(), before);
    assert_eq!(node.job("bystander").tcp(&other), "ok");
}

#[test]
fn open_connections_that_the_policy_forbids_are_cut() {
    let node = Node::new();
    let (allowed, forbidden) = (node.echo(), node.echo());
    let mut job = node.job("one");
    assert_eq!(job.ask(&format!("hold('allowed', {})", allowed.target())), "ok");
    assert_eq!(job.ask(&format!("hold('forbidden', {})", forbidden.target())), "ok");

    node.attach(&job, &allowed.rule()).success();
    assert_eq!(job.ask("use('allowed')"), "ok");
    let cut = job.ask("use('forbidden', 'afterwards')");
    assert!(cut != "ok" && cut != "TIMEOUT", "{cut}");
    assert!(!forbidden.witness.saw("afterwards"));
}

#[test]
fn a_job_is_guarded_in_its_own_network_namespace_with_its_own_resolver() {
    let node = Node::new();
    let (maps, other) = (node.lab.host("maps.example.net"), node.echo());
    let (machine, [address, _]) = node.lab.add_machine();
    // Only this machine's resolver, on its own loopback, knows the name.
    node.lab.dns().set("maps.example.net", &[]);
    node.lab.add_dns(&machine, &["127.0.0.53".parse().unwrap()]).set("maps.example.net", &[maps.v4()]);
    machine.write("/etc/resolv.conf", "nameserver 127.0.0.53\n");
    let mut job = node.job_on(&machine, "far", NOBODY);

    node.attach(&job, MAPS).success();
    assert_eq!(job.ask("https('maps.example.net')"), "200");
    assert_eq!(maps.connections()[0].peer.ip(), address);
    assert_eq!(job.tcp(&other), "EPERM");
    other.witness.assert_untouched();
}

#[test]
fn a_resolver_that_the_job_could_have_chosen_is_never_asked() {
    let node = Node::new();
    let _maps = node.lab.host("maps.example.net");
    let (machine, _) = node.lab.add_machine();
    let [address, _] = node.lab.fresh_addresses();
    let chosen = node.lab.add_dns(node.lab.outside(), &[address]);
    machine.write("/etc/resolv.conf", format!("nameserver {address}\n"));
    machine.sh("chown 65534 /etc/resolv.conf").success();
    let mut job = node.job_on(&machine, "far", NOBODY);

    node.attach(&job, MAPS).success().stderr_has("--resolv-conf");
    assert_eq!(job.ask("https('maps.example.net')"), "200", "{ROUTER_V4} answers");
    assert_eq!(chosen.names_asked(), [""; 0]);
}

#[test]
fn an_empty_cgroup_is_guarded_before_its_first_process() {
    let node = Node::new();
    let (_maps, other) = (node.lab.host("maps.example.net"), node.echo());
    let (machine, _) = node.lab.add_machine();
    node.lab.policy("policies/maps.toml", MAPS);
    let attach = |id: &str, options: &str| {
        let cgroup = node.lab.add_cgroup(id);
        node.evalguard(&format!("attach --cgroup {} --policy maps --job {id} {options}", cgroup.display()))
            .success();
    };
    attach("near", "");
    attach("told", &format!("--netns {}", machine.network_path()));
    attach("untold", "");

    for mut job in [node.job("near"), node.job_on(&machine, "told", NOBODY)] {
        assert_eq!([job.tcp(&other), job.ask("https('maps.example.net')")], ["EPERM", "200"]);
    }
    let mut untold = node.job_on(&machine, "untold", NOBODY);
    assert_eq!(untold.tcp(&other), "EPERM");
    wait_until("the agent has found the job's network", || untold.ask("https('maps.example.net')") == "200");
    other.witness.assert_untouched();
}

#[test]
fn a_privileged_process_that_joins_later_shows_in_status_and_report() {
    let node = Node::new();
    let job = node.job("one");
    node.attach(&job, "").success();
    let _root = node.job_with("one", "");
    wait_until("status says so", || node.evalguard("status").stdout.contains("SYS_ADMIN"));
}

#[test]
fn the_default_check_is_refused_and_request_works_for_a_job_that_trusts_the_ca() {
    let node = Node::new();
    let maps = node.lab.host("maps.example.net");
    let mut job = node.job("one");
    node.attach(&job, "allow = ['maps.example.net']").failure().stderr_has("--check");
    assert!(node.jobs().is_empty());

    node.attach_with(&job, "allow = ['maps.example.net']", "--check request").success();
    let ca = node.lab.write("work/ca.pem", node.evalguard("ca").success().stdout);
    assert_eq!(job.ask(&format!("https('maps.example.net', {ca:?})")), "200");
    assert_eq!((maps.requests().len(), &node.status("one")["requests"]), (1, &json!(1)));
}

#[test]
fn when_the_cgroup_goes_the_log_is_closed_and_all_is_freed() {
    let node = Node::new();
    let (_maps, other) = (node.lab.host("maps.example.net"), node.echo());
    let live = |id: &str| {
        let mut job = node.job(id);
        node.attach(&job, MAPS).success();
        assert_eq!([job.ask("https('maps.example.net')"), job.tcp(&other)], ["200", "EPERM"]);
        node.end(job)
    };
    live("first");
    wait_until("the job is gone", || node.jobs().is_empty());
    let before = node.agent_descriptors();
    for id in ["second", "third", "fourth"] {
        live(id).assert_has(json!({"event": "end", "ending": "finished", "connects": 1, "denials": 1}));
    }
    wait_until("the descriptors are closed", || node.agent_descriptors() <= before);
    wait_until("the state is gone", || fs::read_dir(node.lab.state_dir().join("jobs")).unwrap().count() == 0);
    node.evalguard("status fourth").failure().stderr_has("has ended");
}

#[test]
fn a_log_is_created_exclusively_and_follows_no_link() {
    let node = Node::new();
    let other = node.echo();
    let mut job = node.job("one");
    let victim = node.lab.dir().join("victim");
    std::os::unix::fs::symlink(&victim, &job.log).unwrap();
    node.attach(&job, "").failure();
    assert!(!victim.exists());

    fs::remove_file(&job.log).unwrap();
    fs::write(&job.log, "earlier evidence").unwrap();
    node.attach(&job, "").failure();
    assert_eq!(fs::read_to_string(&job.log).unwrap(), "earlier evidence");
    assert!(node.jobs().is_empty());
    assert_eq!(job.tcp(&other), "ok");
}

#[test]
fn of_many_attaches_to_one_cgroup_at_once_one_succeeds() {
    let node = Node::new();
    let job = node.job("one");
    let attach =
        || node.lab.evalguard(["attach", "--policy", "nothing", "--cgroup"]).arg(&job.cgroup).background();
    let attempts: Vec<_> = (0..8).map(|_| attach()).collect();
    assert_eq!(
        attempts.into_iter().map(|attempt| attempt.wait()).filter(|outcome| outcome.code == 0).count(),
        1
    );
    assert_eq!(node.jobs().len(), 1);
}

#[test]
fn a_job_that_forks_all_the_time_is_attached_and_left_running() {
    let node = Node::new();
    let mut job = node.job("busy");
    job.ask("[repeat(lambda: os.system('true')) for _ in range(3)]");
    for _ in 0..5 {
        node.evalguard(&format!("attach --pid {} --policy nothing --job busy", job.pid)).success();
        node.evalguard("detach busy").success();
    }
    assert_eq!(job.ask("len(finish())"), 3);
}
