//! The lab itself: what the other tests take for granted.

use std::path::Path;
use std::process::Command;

use evalguard_tests::address::{LINK_LOCAL, PRIVATE_V4, PRIVATE_V6};
use evalguard_tests::{CommandExt, Lab, wait_until};

#[test]
fn an_unguarded_client_reaches_every_kind_of_host() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    let inner = lab.server(&[]).at(&[PRIVATE_V4, PRIVATE_V6, LINK_LOCAL]).start();
    let tap = lab.tap();
    for options in ["-4 --http1.1", "-6 --http2"] {
        let outcome = lab.node().sh(&format!("curl -sS {options} -d text https://maps.example.net/a?b"));
        outcome.success().stdout_has("hello from maps.example.net");
    }
    lab.node().sh(&format!("curl -sS {PRIVATE_V4} [{PRIVATE_V6}] {LINK_LOCAL}")).success();
    lab.add_machine().0.sh("curl -sS http://maps.example.net").success();

    let seen = &maps.requests()[1];
    assert_eq!((seen.target.as_str(), seen.body.as_slice()), ("/a?b", &b"text"[..]));
    assert_eq!((seen.version, seen.connection.local.ip()), (http::Version::HTTP_2, maps.v6()));
    assert_eq!(inner.requests().len(), 3);
    assert_eq!(lab.dns().names_asked(), ["maps.example.net"]);
    assert!(!tap.to(&[maps.v4()]).is_empty() && !tap.to(&[maps.v6()]).is_empty());
}

#[test]
fn the_outside_has_no_route_out() {
    let lab = Lab::new();
    let routes = lab.outside().sh("ip -4 route show table all; ip -6 route show table all");
    routes.success().stdout_has("203.0.113.0/24").never_says("default").never_says("via");
}

#[test]
fn a_lab_is_removed_when_its_test_is_killed() {
    if std::env::var_os("LAB_VICTIM").is_some() {
        let lab = Lab::new();
        let _sleeper = lab.node().command("sleep").arg("1000").background();
        println!("\nmade {} {}", lab.dir().display(), lab.cgroup().display());
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    }
    let mut victim = Command::new(std::env::current_exe().unwrap());
    victim.env("LAB_VICTIM", "1").args(["--nocapture", "a_lab_is_removed_when_its_test_is_killed"]);
    let output = victim.outcome().exits(128 + libc::SIGKILL).stdout;
    let made = output.lines().find_map(|line| line.strip_prefix("made ")).unwrap();
    wait_until("the lab is gone", || made.split(' ').all(|path| !Path::new(path).exists()));
}

#[test]
fn a_lab_leaves_nothing_behind() {
    let lab = Lab::new();
    lab.add_cgroup("a/b");
    lab.node().sh("touch log && chattr +a log").success();
    let sleeper = lab.node().command("sleep").arg("1000").background();
    let (directory, cgroup) = (lab.dir().to_owned(), lab.cgroup().to_owned());
    drop(lab);
    sleeper.wait().exits(128 + libc::SIGKILL);
    assert!(!directory.exists() && !cgroup.exists());
}
