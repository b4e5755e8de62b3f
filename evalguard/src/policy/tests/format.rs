use evalguard_common::{Protocol, Reason};

use super::*;

const EVERYTHING: &str = r#"
version = 1
allow = ["maps.example.net", "docs.example.net:8443"]
check = "request"

[[host]]
name = "models.corp.example"
ports = [443]
methods = ["GET", "POST"]
paths = ["/v1/"]
private = ["10.0.5.0/24"]
credentials = "any"
hosted_tools = false

[[range]]
cidr = "10.0.7.4/32"
ports = [5432]
protocol = "udp"

[[credential]]
env = "MAPS_KEY"
from_file = "keys/maps.key"
hosts = ["maps.example.net"]
header = "X-Api-Key"

[budget]
connects = 200
requests = "unlimited"
sent = "50MB"
received = "2GiB"
denials = 0
duration = "1d 2h"
on_trip = "freeze"

[run_budget]
requests = 1_000

[env]
pass = ["TASK_ID"]
accept = ["HF_TOKEN"]

[files]
read = ["~/.cache/huggingface"]
write = ["/data/results/"]

[job]
tolerate = ["cap_sys_admin", "runtime-socket"]

[network]
public = ["198.18.0.0/15"]
open_web = false
unix = ["/run/postgresql/.s.PGSQL.5432"]
listen = [8080]
proxy = "Proxy.corp.example:3128/"
"#;

#[test]
fn every_key_reaches_the_policy() {
    let host = |ports: &[u16]| Host { ports: ports.into(), ..Host::default() };
    let models = Host {
        methods: vec!["GET".into(), "POST".into()],
        paths: vec!["/v1/".into()],
        private: vec!["10.0.5.0/24".parse().unwrap()],
        credentials: CredentialMode::Any,
        refuse_hosted_tools: true,
        ..host(&[443])
    };
    let expected = Policy {
        check: Some(Check::Request),
        hosts: [
            (name("maps.example.net"), vec![host(&[80, 443])]),
            (name("docs.example.net"), vec![host(&[8443])]),
            (name("models.corp.example"), vec![models]),
        ]
        .into(),
        ranges: vec![Range {
            cidr: "10.0.7.4/32".parse().unwrap(),
            ports: vec![5432],
            protocol: Protocol::Udp,
        }],
        credentials: vec![Credential {
            env: "MAPS_KEY".into(),
            source: CredentialSource::File("/p/keys/maps.key".into()),
            hosts: vec![name("maps.example.net")],
            place: CredentialPlace::Header("x-api-key".into()),
        }],
        budget: Budget {
            connects: Some(200),
            requests: None,
            sent: Some(50_000_000),
            received: Some(2 << 30),
            denials: Some(0),
            duration_ms: Some(26 * 3_600_000),
            on_trip: OnTrip::Freeze,
        },
        run_budget: Budget { requests: Some(1000), ..Budget::default() },
        env: Env { pass: vec!["TASK_ID".into()], accept: vec!["HF_TOKEN".into()] },
        files: Files { read: vec!["~/.cache/huggingface".into()], write: vec!["/data/results".into()] },
        tolerate: vec!["SYS_ADMIN".into(), "RUNTIME_SOCKET".into()],
        network: Network {
            public: vec!["198.18.0.0/15".parse().unwrap()],
            open_web: false,
            unix: vec!["/run/postgresql/.s.PGSQL.5432".into()],
            listen: vec![8080],
            proxy: Some("http://proxy.corp.example:3128".into()),
        },
        observe: false,
    };
    assert_eq!(valid(EVERYTHING), expected);
    assert!(expected.tolerates("runtime-socket") && !expected.tolerates("NET_RAW"));
    let stored = serde_json::to_string(&expected).unwrap();
    assert_eq!(serde_json::from_str::<Policy>(&stored).unwrap(), expected);
}

#[test]
fn an_empty_policy_allows_nothing_on_the_default_budget() {
    for text in ["", "version = 1", "allow = []"] {
        assert_eq!(valid(text), Policy { budget: Budget::JOB, ..Policy::default() });
        assert_eq!(valid(text).check_for(&name("example.net"), 443), Err(Reason::Host));
    }
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    let saved = format!("\u{feff}{}", EVERYTHING.replace('\n', " \t\r\n\r\n  "));
    assert_eq!(valid(&saved), valid(EVERYTHING));
}

#[test]
fn spellings_of_one_thing_give_one_policy() {
    for (clean, typed) in [
        ("allow = ['maps.example.net']", "allow = [' Maps.Example.NET. ', 'maps.example.net']"),
        ("allow = ['maps.example.net:443']", "allow = ['HTTPS://maps.example.net/']"),
        ("allow = ['maps.example.net:8000']", "allow = ['http://maps.example.net:8000']"),
        ("allow = ['maps.example.net:8000']", "[[host]]\nname = 'maps.example.net:8000'"),
        ("allow = ['xn--bcher-kva.example']", "allow = ['Bücher.example.']"),
        ("check = 'name'", "check = ' Name'"),
        ("use = ['openai']", "use = ['OpenAI', 'openai ']"),
        ("[[host]]\nname = 'a'\nmethods = ['GET']", "[[host]]\nname = 'a'\nmethods = ['get ']"),
        (
            "range = [{cidr = '10.0.0.1/32', ports = [1, 2]}]",
            "range = [{cidr = '::ffff:10.0.0.1', ports = [2, 1, 2]}]",
        ),
        ("budget = {sent = 1500000, duration = '90m'}", "budget = {sent = '1.5 mb', duration = '1H 30M'}"),
        ("budget = {connects = 5, sent = 'unlimited'}", "budget = {connects = '5', sent = 'Unlimited'}"),
    ] {
        assert_eq!(valid(typed), valid(clean), "{typed}");
    }
}

#[test]
fn ten_thousand_hosts_load() {
    let entries = (0..10_000).map(|n| format!("[[host]]\nname = 'h{n}.example.net'\npaths = ['/{n}']\n"));
    let policy = valid(&entries.collect::<String>());
    assert_eq!(policy.hosts.len(), 10_000);
    assert!(policy.judge_request(&name("h9999.example.net"), 443, "GET", "/9999").is_ok());
}
