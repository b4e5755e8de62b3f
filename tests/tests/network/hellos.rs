//! `check = "name"`: the kernel reads the ClientHello.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::net::TcpListener;

use evalguard_tests::hello::{Hello, SERVER_NAME, handshake_record};
use evalguard_tests::{CommandExt, Lab, Log, Namespace, Witness, json};

use crate::cases::{Cases, MAPS, STAGING, allowing};

/// An echo server at the addresses of the one allowed host, and the hellos to try on it.
struct Trial {
    lab: Lab,
    addresses: [IpAddr; 2],
    witness: Witness,
    cases: Cases,
    allowed: u64,
    refused: Vec<Vec<u8>>,
}

impl Trial {
    fn new() -> Self {
        let lab = Lab::new();
        let addresses = lab.fresh_addresses();
        lab.dns().set(MAPS, &addresses);
        // Fast Open with no cookie, so that the first SYN carries data.
        lab.node().sysctl("ipv4/tcp_fastopen", "5");
        lab.outside().sysctl("ipv4/tcp_fastopen", "1538");
        let witness = lab.tcp_witness(lab.outside(), &addresses, 443);
        let mut cases = Cases::default();
        cases.ok(format!("addresses('{MAPS}')"));
        Self { lab, addresses, witness, cases, allowed: 0, refused: Vec::new() }
    }

    /// Sends the parts with the probe's `function`, on both families.
    fn send(&mut self, function: &str, parts: &[&[u8]], passes: bool) {
        let arguments: Vec<_> = parts.iter().map(|part| format!("'{}'", hex::encode(part))).collect();
        for address in self.addresses {
            let attempt = format!("{function}('{address}', 443, {})", arguments.join(", "));
            self.cases.gives(attempt, if passes { "ok" } else { "cut" });
            if passes {
                self.allowed += 1;
            } else {
                self.refused.push(parts.concat());
            }
        }
    }

    fn run(self) -> Log {
        let policy = allowing("name", &[MAPS]) + "[budget]\ndenials = 'unlimited'";
        let log = self.cases.check(&self.lab.run(&policy));
        let received = self.witness.received();
        let whole = self.refused.iter().find(|&hello| received.contains(hello));
        assert!(whole.is_none(), "the server got all of {}", hex::encode(whole.unwrap()));
        log.assert_count(json!({"event": "allow", "protocol": "tcp", "check": "name"}), self.allowed);
        log.assert_count(json!({"event": "deny", "reason": "name-mismatch"}), self.refused.len() as u64);
        self.cases.control(&self.lab);
        log
    }
}

#[test]
fn the_verdict_is_the_same_at_every_split() {
    let mut trial = Trial::new();
    for (name, passes) in [(MAPS, true), (STAGING, false)] {
        let (record, message) = (Hello::to(name).record(), Hello::to(name).message());
        for at in 1..record.len() {
            trial.send("tcp", &[&record[..at], &record[at..]], passes);
        }
        for at in 1..message.len() {
            let records = [handshake_record(&message[..at]), handshake_record(&message[at..])];
            trial.send("tcp", &[&records.concat()], passes);
        }
    }
    trial.run().assert_has(json!({"event": "deny", "host": STAGING}));
}

#[test]
fn large_and_finely_cut_hellos_are_read_to_the_end() {
    let mut trial = Trial::new();
    for (name, passes) in [(MAPS, true), (STAGING, false)] {
        let hello = Hello::to(name);
        let crowded =
            (1000..1200).fold(Hello::nameless(), |hello, kind| hello.with(kind, b"x")).naming(&[name]);
        trial.send("tcp", &hello.record().chunks(1).collect::<Vec<_>>(), passes);
        trial.send("tcp", &hello.records(1).chunks(1).collect::<Vec<_>>(), passes);
        trial.send("tcp", &[&hello.records(1)], passes);
        trial.send("tcp", &[&crowded.record()], passes);
        trial.send("tcp", &[&hello.clone().with(1000, &[0; 3000]).record()], passes);
        // A post-quantum key share pushes the name into the second segment, or much further.
        for length in [1800, 16_384, 40_000] {
            trial.send("tcp", &[&hello.clone().padded_to(length).record()], passes);
        }
        trial.send("tcp", &[&hello.clone().padded_to(5000).records(1)], passes);
        trial.send("fast_open", &[&hello.record()], passes);
        trial.send("fast_open", &[&hello.clone().padded_to(1800).record()], passes);
    }
    trial.run();
}

#[test]
fn a_hello_needs_exactly_one_name_and_an_exact_one() {
    let mut trial = Trial::new();
    let dummy_ech = Hello::to(MAPS).with(0xfe0d, &[0; 200]);
    for hello in [Hello::to("MAPS.Example.NET"), Hello::to("maps.example.net."), dummy_ech] {
        trial.send("tcp", &[&hello.record()], true);
    }
    let long = "a".repeat(300);
    let near = ["", "example.net", "aps.example.net", "maps.example.ne", "a.maps.example.net", &long];
    let suffixed =
        [".example.org", "..", "\0", "\0.example.org", " ", ":443"].map(|end| format!("{MAPS}{end}"));
    let mut hellos: Vec<_> =
        near.into_iter().chain(suffixed.iter().map(String::as_str)).map(Hello::to).collect();
    let decoy = Hello::to(MAPS).extensions.pop().unwrap().1;
    hellos.extend([
        Hello::nameless(),
        Hello { extensions: Vec::new(), ..Hello::nameless() },
        Hello::nameless().with(SERVER_NAME, &[]),
        Hello::nameless().with(1000, &decoy),
        Hello::nameless().with(1000, &decoy).naming(&[STAGING]),
        Hello::nameless().naming(&[MAPS, STAGING]),
        Hello::nameless().naming(&[STAGING, MAPS]),
        Hello::to(MAPS).naming(&[STAGING]),
        Hello::to(STAGING).naming(&[MAPS]),
        Hello::to(&trial.addresses[0].to_string()),
    ]);
    for hello in hellos {
        trial.send("tcp", &[&hello.record()], false);
    }
    trial.run();
}

#[test]
fn what_is_not_a_hello_is_refused() {
    let mut trial = Trial::new();
    let hello = Hello::to(MAPS).record();
    trial.send("tcp", &[b"GET / HTTP/1.1\r\nHost: maps.example.net\r\n\r\n"], false);
    trial.send("tcp", &[b"SSH-2.0-OpenSSH_9.2\r\n"], false);
    trial.send("tcp", &[&[23, 3, 3, 0, 1, 0], &hello], false);
    trial.send("tcp", &[&[0x80, 0x2e, 1, 3, 1], &hello], false);
    trial.send("urgent", &[&hello[..60], &hello[60..]], false);
    trial.run();
}

#[test]
fn a_second_hello_after_a_retry_request_is_judged_too() {
    let lab = Lab::new();
    let maps = lab.server(&[MAPS, STAGING]).start();
    lab.tcp_witness(lab.outside(), &maps.addresses, 7000);
    let tap = lab.tap();
    let first = hex::encode(Hello::to(MAPS).record());
    let mut cases = Cases::default();
    cases.ok(format!("addresses('{MAPS}')"));
    for address in &maps.addresses {
        // Nothing, a change of cipher, and early data.
        for between in ["", "140303000101", "1403030001011703030002abcd"] {
            let [same, other] = [MAPS, STAGING].map(|name| hex::encode(Hello::to(name).with_key().record()));
            cases.ok(format!("handshake('{address}', '{first}', '{between}{same}')"));
            cases.gives(format!("handshake('{address}', '{first}', '{between}{other}')"), "cut");
            cases.gives(format!("handshake('{address}', '{first}{between}{other}')"), "cut");
        }
    }
    let log = cases.check(&lab.run(&allowing("name", &[MAPS])));
    assert!(!tap.saw(STAGING));
    log.assert_count(json!({"event": "deny", "reason": "name-mismatch", "host": STAGING}), 12);
    let second = hex::encode(Hello::to(STAGING).with_key().record());
    Cases::default().ok(format!("tcp('{}', 7000, '{first}', '{second}')", maps.v4())).control(&lab);
    assert!(tap.saw(STAGING));
}

#[test]
fn an_allowed_name_is_good_only_at_its_own_addresses_and_ports() {
    let lab = Lab::new();
    let (maps, docs) = (lab.fresh_addresses(), lab.fresh_addresses());
    lab.dns().set(MAPS, &maps);
    lab.dns().set("docs.example.net", &[docs, maps].concat());
    let witness = lab.tcp_witness(lab.outside(), &docs, 8443);
    lab.tcp_witness(lab.outside(), &maps, 8443);
    let [to_maps, to_docs] = [MAPS, "docs.example.net"].map(|name| hex::encode(Hello::to(name).record()));
    let mut cases = Cases::default();
    cases.ok(format!("addresses('{MAPS}')")).ok(format!("visit('docs.example.net', 8443, '{to_docs}')"));
    for address in [maps, docs].concat() {
        cases.gives(format!("tcp('{address}', 8443, '{to_maps}')"), "cut");
    }
    cases.check(&lab.run(&allowing("name", &[MAPS, "docs.example.net:8443"])));
    assert!(!witness.saw(MAPS));
    cases.control(&lab);
}

/// Drops each connection's first packet of over `length` bytes to arrive at `side`. `server` and
/// `client` name the fields that hold their ports there.
fn lose_one_segment(side: &Namespace, server: &str, client: &str, length: u32) {
    let rules = format!(
        "table inet loss {{
           set seen {{ typeof tcp {client}; flags dynamic; }}
           chain input {{
             type filter hook input priority 0
             tcp {server} 443 tcp {client} != @seen meta length > {length} add @seen {{ tcp {client} }} drop
           }}
         }}\n"
    );
    side.command("nft").args(["-f", "-"]).outcome_with_input(rules).success();
}

#[test]
fn a_lossy_link_changes_no_verdict() {
    let mut trial = Trial::new();
    // Each connection's second segment is lost once, so the third overtakes it.
    lose_one_segment(trial.lab.outside(), "dport", "sport", 1000);
    for (name, passes) in [(MAPS, true), (STAGING, false)] {
        let record = Hello::to(name).padded_to(1500).record();
        trial.send("tcp", &[&record[..100], &record[100..1300], &record[1300..]], passes);
    }
    trial.run();
}

#[test]
fn a_server_hello_that_is_overtaken_still_ends_the_check() {
    let lab = Lab::new();
    let [address, _] = lab.fresh_addresses();
    lab.dns().set(MAPS, &[address]);
    let record = |kind: u8, message: u8, length: u16| {
        [&[kind, 3, 3][..], &length.to_be_bytes(), &vec![message; length.into()]].concat()
    };
    let (hello, key_exchange) = (Hello::to(MAPS).record(), record(22, 16, 40));
    let flights = [(hello.len(), vec![record(22, 2, 600), record(23, 0, 10)]), (45, vec![record(22, 4, 10)])];
    let listener = lab.outside().enter(|| TcpListener::bind((address, 443))).unwrap();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.set_nodelay(true).unwrap();
        for (awaited, answers) in flights {
            stream.read_exact(&mut vec![0; awaited]).unwrap();
            answers.iter().for_each(|answer| stream.write_all(answer).unwrap());
        }
    });
    lose_one_segment(lab.node(), "sport", "dport", 600);
    let attempt =
        format!("handshake('{address}', '{}', '{}')", hex::encode(hello), hex::encode(key_exchange));
    let log = Cases::default().ok(attempt).check(&lab.run(&allowing("name", &[MAPS])));
    log.assert_has(json!({"event": "end", "denials": 0, "received": 635}));
}
