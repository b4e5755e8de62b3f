//! Requests that hide another request.

use std::io::Write;
use std::sync::Arc;

use evalguard_tests::{Lab, json};
use parking_lot::Mutex;

use crate::{MAPS, python, raw_server, read_head};

const ONLY_V1: &str = "version = 1\n[[host]]\nname = 'maps.example.net'\npaths = ['/v1/']";

#[test]
fn ambiguous_framing_never_reaches_a_server() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run(ONLY_V1);
    let script = r#"
        hidden = get("/admin")
        def post(fields, body):
            return f"POST /v1/a HTTP/1.1\r\nHost: {MAPS}\r\n{fields}\r\n{body}"
        for wanted, fields in [
            ("400", f"Content-Length: 0\r\nContent-Length: {len(hidden)}\r\n"),
            ("400", f"Content-Length: +{len(hidden)}\r\n"),
            ("400", "Transfer-Encoding : chunked\r\n"),
            ("400", "Transfer-Encoding: xchunked\r\n"),
            ("400", "Transfer-Encoding: chunked, identity\r\n"),
            ("400", "X: y\r\n Transfer-Encoding: chunked\r\n"),
            ("400", "X: y\rTransfer-Encoding: chunked\r\n"),
            ("403 protocol", "Transfer-Encoding: gzip, chunked\r\n"),
            ("403 protocol", "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n"),
        ]:
            expect(wanted, post(fields, "0\r\n\r\n" + hidden))
        for body in ["0x0\r\n\r\n", "1;a\nb\r\nc\r\n0\r\n\r\n", "10000000000000000\r\n\r\n"]:
            stream = connect()
            stream.sendall(post("Transfer-Encoding: chunked\r\n", body + hidden).encode())
            assert b"200" not in read_all(stream), body

        for request in [
            dict(fields=[("content-length", "0")], body=hidden.encode()),
            dict(fields=[("content-length", "99")], body=b"a"),
            dict(fields=[("transfer-encoding", "chunked")], body=b"0\r\n\r\n" + hidden.encode()),
            dict(fields=[("x", "y\r\n\r\nGET /admin HTTP/1.1")]),
            dict(path="/v1/a HTTP/1.1\r\n\r\nGET /admin"),
        ]:
            h = Http2()
            try:
                answers = h.answers(h.request(**{"path": "/v1/a", "method": "POST", **request}))
            except AssertionError as going_away:
                answers = [str(going_away)]
            assert "hello" not in answers[0], request
        expect("200", get("/v1/control"))
    "#;
    python(&lab, &run, script);
    let targets: Vec<_> = maps.requests().into_iter().map(|request| request.target).collect();
    assert_eq!(targets, ["/v1/control"]);
    assert!(run.log().count(json!({"event": "deny", "reason": "protocol"})) >= 12, "{:?}", run.log());
}

#[test]
fn a_body_goes_out_with_one_framing_and_what_follows_is_judged() {
    let lab = Lab::new();
    let maps = lab.server(&[MAPS]).alpn(&["http/1.1"]).start();
    let script = r#"
        stream = connect()
        both = "Content-Length: 70\r\nTransfer-Encoding: chunked\r\n"
        stream.sendall((get("/v1/both", method="POST", fields=both) + "1\r\na\r\n0\r\n\r\n" + get("/admin")).encode())
        assert read_all(stream).count(b"HTTP/1.1 ") == 1

        stream = connect()
        named = get("/v1/named", fields="Connection: content-length\r\n", body="abc")
        stream.sendall((named + get("/admin") + get("/v1/last", fields="Connection: close\r\n")).encode())
        assert [part[:3] for part in read_all(stream).split(b"HTTP/1.1 ")[1:]] == [b"200", b"403", b"200"]

        h = Http2()
        assert "hello" in h.answers(h.request("/v1/h2", body=get("/admin").encode()))[0]
    "#;
    python(&lab, &lab.run(ONLY_V1), script);
    let seen = maps.requests();
    let framing =
        seen.iter().map(|r| (&*r.target, r.header("content-length"), r.header("transfer-encoding")));
    let expected = [
        ("/v1/both", None, Some("chunked")),
        ("/v1/named", Some("3"), None),
        ("/v1/last", None, None),
        ("/v1/h2", None, Some("chunked")),
    ];
    assert_eq!(framing.collect::<Vec<_>>(), expected);
}

#[test]
fn a_server_that_ignores_bodies_is_not_fed_one_as_a_request() {
    let lab = Lab::new();
    let heads = Arc::new(Mutex::new(Vec::new()));
    let seen = heads.clone();
    raw_server(&lab, MAPS, 80, move |mut stream| {
        while let Some(head) = read_head(&mut stream) {
            seen.lock().push(head.lines().next().unwrap().to_owned());
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
            if head.contains("Connection: close") {
                break;
            }
        }
    });
    let script = r#"
        for method in ("GET", "POST"):
            expect("200", get("/v1/a", method=method, body="\r\n" + get("/admin")), port=80)
        expect("200", get("/v1/a", fields="Connection: upgrade\r\nUpgrade: websocket\r\n"), port=80)
        stream = connect(port=80)
        assert ask(stream, get("/v1/a", fields="Connection: upgrade\r\nUpgrade: websocket\r\n")) == "200"
        assert ask(stream, get("/admin")) == "403 path"
    "#;
    python(&lab, &lab.run(ONLY_V1), script);
    assert_eq!(heads.lock().len(), 4);
    assert!(heads.lock().iter().all(|line| line.contains(" /v1/a ")), "{heads:?}");
}

#[test]
fn a_switch_that_was_not_asked_for_opens_no_tunnel() {
    let lab = Lab::new();
    raw_server(&lab, MAPS, 80, |mut stream| {
        read_head(&mut stream);
        stream.write_all(b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n").unwrap();
        read_head(&mut stream);
    });
    let script = r#"
        expect("502 upstream", get("/v1/a"), port=80)
        expect("502 upstream", get("/v1/a", fields="Connection: upgrade\r\nUpgrade: websocket\r\n"), port=80)
    "#;
    python(&lab, &lab.run(ONLY_V1), script);
}
