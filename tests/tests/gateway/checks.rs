//! Hosts under other checks than `request`, unlisted hosts, and a policy that changes.

use std::io::{Read, Write};

use evalguard_tests::hello::Hello;
use evalguard_tests::server::{self, Frame, Response};
use evalguard_tests::{CommandExt, Lab, json, wait_until};
use tokio::sync::mpsc;

use crate::{ALLOW_MAPS, MAPS, STAGING, python, raw_server, start};

const OTHER: &str = "other.example.net";

/// `maps` under `request`, and `other` under `check`, both on these ports.
fn mixed(check: &str, ports: &str) -> String {
    format!(
        "version = 1
         [[host]]\nname = '{MAPS}'\nports = {ports}\npaths = ['/v1/']
         [[host]]\nname = '{OTHER}'\nports = {ports}\ncheck = '{check}'"
    )
}

#[test]
fn hosts_that_share_an_address_each_keep_their_own_check() {
    let lab = Lab::new();
    let shared = lab.server(&[MAPS, OTHER, STAGING]).start();
    for check in ["name", "address"] {
        let run = lab.run(&mixed(check, "[80, 443]"));
        let script = r#"
            OTHER = "other.example.net"
            socket.gethostbyname(MAPS)
            passed, ended = connect(OTHER), connect(OTHER, name=MAPS)
            assert "evalguard CA" not in str(passed.getpeercert()["issuer"])
            assert ask(passed, get("/any", OTHER)) == "200"
            assert ask(ended, get("/any")) == "403 path"
            plain = connect(OTHER, 80)
            assert ask(plain, get("/any", OTHER, fields="Authorization: Bearer mine\r\n")) == "200"
            assert ask(plain, get("/any")) == "403 path"
            assert ask(plain, get("/any", "staging.example.net")) == "403 name-mismatch"
            try:
                connect(OTHER, name="staging.example.net")
                sys.exit("an unlisted name passed")
            except ssl.SSLError as error:
                assert "ACCESS_DENIED" in str(error), error
        "#;
        python(&lab, &run, script);
        let log = run.log();
        log.assert_count(
            json!({"event": "allow", "host": OTHER, "check": check, "port": 443, "method": null}),
            1,
        );
        log.assert_count(
            json!({"event": "allow", "host": OTHER, "check": check, "port": 80, "path": "/any"}),
            1,
        );
        log.assert_count(json!({"event": "deny", "host": STAGING, "reason": "name-mismatch"}), 2);
        assert_eq!(log.end()["requests"], 0);
    }
    assert!(shared.requests().iter().all(|request| request.host == OTHER));
    assert_eq!(shared.hellos(), vec![Some(OTHER.to_owned()); 2]);
}

#[test]
fn a_second_client_hello_must_name_the_same_host() {
    let lab = Lab::new();
    let addresses = lab.fresh_addresses();
    let witness = lab.tcp_witness(lab.outside(), &addresses, 8443);
    [MAPS, OTHER].into_iter().for_each(|name| lab.dns().set(name, &addresses));
    for (file, name) in [("work/other", OTHER), ("work/maps", MAPS), ("work/staging", STAGING)] {
        lab.write(file, Hello::to(name).padded_to(2000).records(700));
    }
    lab.write("work/nameless", Hello::nameless().record());
    let run = lab.run(&mixed("name", "[8443]"));
    let script = r#"
        other, maps, staging, nameless = (open(f, "rb").read() for f in ("other", "maps", "staging", "nameless"))
        def greeted(hello):
            stream = connect(port=8443)
            for at in range(0, len(hello), 500):
                stream.sendall(hello[at:at + 500])
            return stream
        for second in (other, staging, maps):
            stream = greeted(other)
            read_until(stream, other)
            stream.sendall(b"\x14\3\3\0\1\1" + second)
            read_until(stream, other) if second == other else read_all(stream)
        stream = connect(port=8443)
        stream.sendall(other + staging)
        assert b"staging" not in read_all(stream)
        assert read_all(greeted(nameless))[0] == 21

        # The gateway itself asks for this retry.
        stream = greeted(maps)
        assert stream.recv(1000)[0] == 22
        stream.sendall(staging)
        read_all(stream)
    "#;
    python(&lab, &run, script);
    assert!(witness.saw(OTHER) && !witness.saw(STAGING) && !witness.saw(MAPS));
    run.log().assert_count(json!({"event": "deny", "reason": "name-mismatch"}), 5);
}

#[test]
fn an_address_host_may_speak_first_and_a_pause_is_no_way_around_a_check() {
    let lab = Lab::new();
    let address = raw_server(&lab, OTHER, 2222, |mut stream| {
        let mut said = Vec::new();
        let _ = stream.write_all(b"banner\n").and_then(|()| stream.read_to_end(&mut said));
        let _ = stream.write_all(&said);
    });
    lab.dns().set(MAPS, &[address]);
    let quiet = lab.tcp_witness(lab.outside(), &[address], 8080);
    let run = lab.run(&mixed("address", "[2222, 8080]"));
    let script = r#"
        stream = connect(port=2222)
        read_until(stream, b"banner\n")
        stream.sendall(b"after the close")
        stream.shutdown(socket.SHUT_WR)
        assert read_all(stream) == b"after the close"

        stream = connect(port=8080)
        stream.sendall(b"\0binary")
        read_until(stream, b"\0binary")
        stream = connect(port=8080)
        time.sleep(1)
        assert ask(stream, get("/admin")) == "403 path"
    "#;
    python(&lab, &run, script);
    assert!(quiet.saw("binary") && !quiet.saw("admin"));
    run.log()
        .assert_count(json!({"event": "allow", "host": OTHER, "check": "address", "protocol": "tcp"}), 2);
}

#[test]
fn the_open_web_still_has_credentials_and_budgets_enforced() {
    let lab = Lab::new();
    let other = lab.host(OTHER);
    let run = lab.run("version = 1\n[budget]\nconnects = 50\nrequests = 3\n[network]\nopen_web = true");
    let script = r#"
        OTHER = "other.example.net"
        address = socket.gethostbyname(OTHER)
        expect("200", get(host=OTHER), host=OTHER)
        expect("200", get(host=address), host=address)
        expect("200", get(host=address), host=address, port=80)
        found = "Authorization: Bearer ghp_" + "aB3dE5gH7jK9" * 3 + "\r\n"
        expect("403 credential", get(host=OTHER, fields=found), host=OTHER)
        expect("403 name-mismatch", get(host="10.0.5.1"), host=OTHER, port=80)
        expect("403 protocol", " " + get(host=OTHER, fields=found), host=address, port=80)
        expect("403 budget", get(host=OTHER), host=OTHER)
    "#;
    start(&lab, &run, script).wait().exits(124).never_says("Traceback");
    assert_eq!(other.requests().len(), 3);
    run.log().assert_count(json!({"event": "allow", "method": "GET", "unlisted": true}), 3);
}

#[test]
fn observing_passes_any_protocol_and_marks_what_is_unlisted() {
    let lab = Lab::new();
    lab.host(MAPS);
    let other = lab.host(OTHER);
    lab.tcp_witness(lab.outside(), &other.addresses, 5432);
    let run = lab.run(ALLOW_MAPS).options(["--observe"]);
    let script = r#"
        expect("200", get())
        expect("200", get(host="other.example.net"), host="other.example.net")
        stream = connect("other.example.net", 5432)
        stream.sendall(b"\0\0\0\x08")
        read_until(stream, b"\x08")
    "#;
    python(&lab, &run, script);
    let log = run.log();
    log.assert_has(json!({"event": "allow", "host": MAPS, "method": "GET", "unlisted": null}));
    log.assert_has(json!({"event": "allow", "host": OTHER, "method": "GET", "unlisted": true}));
    log.assert_has(json!({"event": "allow", "port": 5432, "unlisted": true}));
}

#[test]
fn a_new_policy_cuts_the_streams_and_tunnels_that_it_forbids_and_no_others() {
    let lab = Lab::new();
    let (opened, mut streams) = mpsc::unbounded_channel();
    let handler = move |request: server::Request<_>| {
        let (events, body) = server::streamed();
        opened.send((request.uri().path().to_owned(), events)).unwrap();
        async { Response::new(body) }
    };
    lab.server(&[MAPS, OTHER]).handler(handler).start();
    let run = lab.run(&mixed("name", "[443]"));
    let script = r#"
        gone, tunnel, h = connect(), connect("other.example.net"), Http2()
        gone.sendall(get("/v1/gone").encode())
        tunnel.sendall(get("/tunnel", "other.example.net").encode())
        assert h.answers(h.request("/v1/gone"), h.request("/v1/kept")) == ["reset", "still here"]
        assert not read_all(gone).endswith(b"0\r\n\r\n")
        read_all(tunnel)
        assert '"path"' in h.answers(h.request("/v1/gone"))[0]
    "#;
    let job = start(&lab, &run, script);
    wait_until("all four requests arrive", || streams.len() == 4);
    let narrow =
        lab.policy("narrow.toml", "version = 1\n[[host]]\nname = 'maps.example.net'\npaths = ['/v1/kept']");
    lab.evalguard(["policy", "apply", &run.job]).arg(narrow).outcome().success();

    let all = std::iter::from_fn(|| streams.try_recv().ok());
    let (kept, cut): (Vec<_>, Vec<_>) = all.partition(|(path, _)| path == "/v1/kept");
    wait_until("the server sees three streams end", || cut.iter().all(|(_, events)| events.is_closed()));
    kept[0].1.blocking_send(Frame::data("still here".into())).unwrap();
    drop(kept);
    job.wait().success();
}
