//! One job is no use and no harm to another.

use std::fs;

use evalguard_tests::{json, wait_until};

use crate::node::{ECHO, Node};

#[test]
fn grants_budgets_and_the_responder_are_one_jobs_own() {
    let node = Node::new();
    let [address, _] = node.lab.fresh_addresses();
    let database = node.lab.tcp_witness(node.lab.outside(), &[address], ECHO);
    node.lab.dns().set("db.example.net", &[address]);
    let echo = node.echo();
    let (mut first, mut second, mut unguarded) =
        (node.job("first"), node.job("second"), node.job("unguarded"));
    node.attach(
        &first,
        &format!("check = 'address'\nallow = ['db.example.net:{ECHO}']\n[budget]\nconnects = 1"),
    )
    .success();
    node.attach(&second, &echo.rule()).success();

    assert_eq!(first.ask(&format!("tcp('db.example.net', {ECHO})")), "ok");
    assert_eq!(
        [second.ask(&format!("tcp('{address}', {ECHO})")), second.ask("lookup('db.example.net')")],
        ["EPERM", "NXDOMAIN"]
    );
    assert_eq!(database.count(), 1);

    // A query for the first job's name, sent straight to each UDP socket of the agent.
    let sockets = node.lab.node().sh("ss -Hlunp").success().stdout;
    let sockets: Vec<_> = sockets
        .lines()
        .filter(|line| line.contains("evalguard"))
        .flat_map(|line| line.split_whitespace().nth(3))
        .collect();
    assert!(!sockets.is_empty());
    let query = r"b'\0\1\1\0\0\1\0\0\0\0\0\0\2db\7example\3net\0\0\1\0\1'";
    for job in [&mut second, &mut unguarded] {
        for socket in &sockets {
            let (host, port) = socket.rsplit_once(':').unwrap();
            let host = host.trim_matches(['[', ']']).replace('*', "::1");
            let family = if host.contains(':') { "AF_INET6" } else { "AF_INET" };
            job.ask(&format!(
                "held.update(s=socket.socket(socket.{family}, socket.SOCK_DGRAM)), held['s'].settimeout(0.3)"
            ));
            job.ask(&format!("held.update(answer=b''), outcome(lambda: (held['s'].sendto({query}, ('{host}', {port})), held.update(answer=held['s'].recv(512))))"));
            assert_eq!(
                job.ask(&format!("socket.inet_aton('{address}') in held['answer']")),
                false,
                "{} at {socket}",
                job.id
            );
        }
    }

    assert_eq!([first.ask(&format!("tcp('{address}', {ECHO})")), second.tcp(&echo)], ["EPERM", "ok"]);
    assert_eq!([&node.status("first")["state"], &node.status("second")["state"]], ["tripped", "enforcing"]);
}

#[test]
fn floods_cost_a_quiet_job_nothing_and_stay_within_bounds() {
    let node = Node::new();
    let (_maps, _flooded, other) =
        (node.lab.host("maps.example.net"), node.lab.host("flooded.example.net"), node.echo());
    let (mut quiet, mut denials, mut lookups) = (node.job("quiet"), node.job("denials"), node.job("lookups"));
    let mut connections =
        node.job_with("connections", &format!("prlimit --nofile=4096 {}", crate::node::NOBODY));
    let ca = node.lab.write("work/ca.pem", node.evalguard("ca").success().stdout);
    node.attach(&quiet, "check = 'request'\nallow = ['maps.example.net']").success();
    for job in [&denials, &lookups, &connections] {
        node.attach(
            job,
            "check = 'request'\nallow = ['flooded.example.net']\n[budget]\ndenials = 'unlimited'",
        )
        .success();
    }
    let get = format!("https('maps.example.net', {ca:?})");
    assert_eq!(quiet.ask(&get), "200");
    let before = node.agent_memory("RssAnon");

    // No two attempts are alike, so none can be folded into another.
    denials.ask("held.update(s=socket.socket(type=socket.SOCK_DGRAM), n=iter(range(1 << 40)))");
    denials.ask("repeat(lambda: len([outcome(lambda: held['s'].sendto(b'', (f'198.18.{n >> 8 & 255}.{n & 255}', 1000 + n // 65536))) for _, n in zip(range(1000), held['n'])]))");
    lookups.ask("held.update(s=socket.socket(type=socket.SOCK_DGRAM))");
    lookups.ask(r"repeat(lambda: outcome(lambda: held['s'].sendto(b'\0\1\1\0\0\1\0\0\0\0\0\0\x20' + os.urandom(16).hex().encode() + b'\7example\3net\0\0\1\0\1', ('10.77.0.1', 53))))");
    connections.ask("held.update(address=socket.gethostbyname('flooded.example.net'))");
    connections
        .ask("len([outcome(lambda: held.update({n: dial(held['address'], 443)})) for n in range(3000)])");

    let mut rounds = 0;
    while rounds < 20 || denials.ask("tallies[0][1].get(1000, 0)").as_u64() < Some(300) {
        assert_eq!([quiet.ask(&get), quiet.tcp(&other)], ["200", "EPERM"]);
        rounds += 1;
    }
    let attempts = denials.ask("finish()[0][1000]").as_u64().unwrap() * 1000;
    lookups.ask("finish()");
    let grown = node.agent_memory("RssAnon").saturating_sub(before);
    assert!(grown < 100_000, "the agent grew by {grown} kB");

    let log = node.end(quiet);
    log.assert_count(json!({"event": "deny", "address": other.address}), rounds);
    log.assert_count(json!({"event": "allow", "method": "GET"}), rounds + 1);
    log.assert_lacks(json!({"event": "lost"}));
    for path in [denials.log.clone(), lookups.log.clone()] {
        let size = fs::metadata(&path).unwrap().len();
        // One reason's share of a log, and the quarter more for destinations.
        assert!(size < 84 << 20, "{path:?} has {size} bytes");
    }
    let log = node.end(denials);
    assert_eq!(log.count(json!({"event": "deny"})) + log.count(json!({"event": "lost"})), attempts);
    node.end(connections);
    wait_until("the flood's connections are closed", || node.agent_descriptors() < 500);
}
