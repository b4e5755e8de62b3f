//! Real clients on the kernel's path: the allowed host works, and its neighbours do not.

use evalguard_tests::hello::Hello;
use evalguard_tests::{CA_FILE, CommandExt, Lab, json};

use crate::cases::{MAPS, STAGING, allowing, build_client};

/// `fetch HOST ADDRESS` is a shell function that gets a page of the host from that address, or
/// from those that DNS gives when the address is `4` or `6`.
fn try_client(command: &str, fetch: &str) {
    let lab = Lab::new();
    let maps = lab.server(&[MAPS, STAGING]).start();
    let other = lab.host("other.example.org");
    let refused = [
        format!("{STAGING} {}", maps.v4()),
        format!("{STAGING} {}", maps.v6()),
        format!("other.example.org {}", other.v4()),
        format!("other.example.org {}", other.v6()),
        "other.example.org 4".to_owned(),
    ];
    let attempts = refused.iter().map(|words| format!("fetch {words} || echo refused\n"));
    let script =
        format!("fetch() {{ {fetch}\n}}\nfetch {MAPS} 4; fetch {MAPS} 6\n{}", attempts.collect::<String>());

    let run = lab.run(&allowing("name", &[MAPS]));
    let outcome = run.sh(&script).success();
    assert_eq!(
        outcome.stdout,
        format!("hello from {MAPS}\n").repeat(2) + &"refused\n".repeat(5),
        "{outcome:?}"
    );
    other.assert_untouched();
    assert_eq!(maps.hellos(), [Some(MAPS.to_owned()), Some(MAPS.to_owned())]);
    let reached: Vec<_> = maps.requests().iter().map(|seen| seen.connection.local.ip()).collect();
    assert_eq!(reached, maps.addresses);
    let log = run.log();
    log.assert_count(json!({"event": "allow", "host": MAPS, "protocol": "tcp", "command": command}), 2);
    log.assert_count(json!({"event": "deny", "host": STAGING, "reason": "name-mismatch"}), 2);
    log.assert_count(json!({"event": "deny", "reason": "address"}), 2);
    log.assert_has(json!({"event": "deny", "host": "other.example.org", "reason": "host"}));
    lab.node().sh(&script).success().never_says("refused");
}

#[test]
fn curl() {
    let fetch = r#"case $2 in [46]) via=-$2 ;; *:*) via="--resolve $1:443:[$2]" ;; *) via="--resolve $1:443:$2" ;; esac
        curl -sS $via https://$1/"#;
    try_client("curl", fetch);
}

#[test]
fn python() {
    let fetch = r#"python3 -c '
import http.client, socket, ssl, sys
host, via = sys.argv[1:]
if via in "46":
    via = socket.getaddrinfo(host, 443, socket.AF_INET if via == "4" else socket.AF_INET6)[0][4][0]
client = http.client.HTTPSConnection(host)
client.sock = ssl.create_default_context().wrap_socket(socket.create_connection((via, 443)), server_hostname=host)
client.request("GET", "/")
print(client.getresponse().read().decode(), end="")' "$@""#;
    try_client("python3", fetch);
}

#[test]
fn node() {
    let script = r#"
        const [host, via] = process.argv.slice(1);
        const where = via.length == 1 ? {host, family: +via} : {host: via, servername: host, headers: {host}};
        require("https").get({...where, agent: false}, (response) => response.pipe(process.stdout));"#;
    try_client("node", &format!(r#"NODE_EXTRA_CA_CERTS={CA_FILE} node -e '{script}' "$@""#));
}

#[test]
fn nodes_own_resolver() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let script = r#"const dns = require("dns").promises;
        (async () => console.log(...await dns.resolve4("maps.example.net"), ...await dns.resolve6("maps.example.net"),
            await dns.resolve4("other.example.org").catch((error) => error.code)))()"#;
    let outcome = lab.run(&allowing("name", &[MAPS])).command(["node", "-e", script]).outcome();
    outcome.success().stdout_has(&format!("{} {} ENOTFOUND", maps.v4(), maps.v6()));
}

#[test]
fn a_static_musl_client_with_a_search_list() {
    let lab = Lab::new();
    build_client(&lab);
    let maps = lab.server(&[MAPS, STAGING]).start();
    lab.node().sh("printf 'search a.example b.example\\noptions ndots:5\\n' >>/etc/resolv.conf").success();
    lab.write("work/maps", Hello::to(MAPS).record());
    lab.write("work/staging", Hello::to(STAGING).record());
    let script = format!(
        "./client {MAPS} 443 fetch <maps | sort; ./client {MAPS} 443 fetch <staging; ./client {STAGING} 443 fetch <staging"
    );
    let run = lab.run(&allowing("name", &[MAPS]));
    assert_eq!(run.sh(&script).stdout, "IPv4\nIPv6\ncut\nName does not resolve\n");
    assert_eq!(maps.hellos().len(), 2);
    assert_eq!(lab.dns().names_asked(), [MAPS]);
    assert_eq!(run.log().find(&json!({"event": "deny"})).len(), 2, "{:?}", run.log());
    lab.node().sh(&script).success().never_says("cut");
}

#[test]
fn the_command_line_alone_is_a_policy() {
    let lab = Lab::new();
    lab.host(MAPS);
    let public = lab.policy("public.toml", "version = 1");
    let mut command = lab.evalguard(["run", "--check", "name", "--allow", MAPS, "--policy"]);
    command.arg(public).args([
        "--",
        "curl",
        "-sS",
        "https://maps.example.net/",
        "https://other.example.org/",
    ]);
    command.outcome().exits(6).stdout_has("hello from maps.example.net").stderr_has("other.example.org");
}

#[test]
fn another_host_inside_tls_is_stopped_only_by_the_request_check() {
    let lab = Lab::new();
    let maps = lab.server(&[MAPS, STAGING]).start();
    let script = format!("for v in 4 6; do curl -sS -$v https://{MAPS}/ -H 'Host: {STAGING}'; done");
    let run = lab.run(&allowing("request", &[MAPS]));
    run.sh(&script).never_says("hello from");
    assert!(maps.requests().is_empty());
    run.log().assert_count(json!({"event": "deny", "host": STAGING}), 2);
    lab.run(&allowing("name", &[MAPS])).sh(&script).stdout_has("hello from staging");
}

#[test]
fn plain_http_under_the_name_check_is_judged_by_its_host() {
    let lab = Lab::new();
    let maps = lab.server(&[MAPS, STAGING]).start();
    let script = format!(
        "for v in 4 6; do for h in {MAPS} {STAGING}; do curl -sS -$v {MAPS} -H \"Host: $h\"; done; done"
    );
    let run = lab.run(&allowing("name", &[MAPS]));
    run.sh(&script).stdout_has("hello from maps").never_says("hello from staging");
    assert_eq!(maps.requests().iter().map(|seen| &seen.host).collect::<Vec<_>>(), [MAPS, MAPS]);
    run.log().assert_count(json!({"event": "deny", "host": STAGING}), 2);
}
