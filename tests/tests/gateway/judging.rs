//! Each request's host, method, path and place in the budget.

use evalguard_tests::server::{Response, Version};
use evalguard_tests::{Lab, json};

use crate::{ALLOW_MAPS, MAPS, STAGING, python};

#[test]
fn every_protocol_passes_on_both_families_and_is_logged() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run(ALLOW_MAPS);
    let ways = [("--http1.0", "http"), ("--http1.1", "http"), ("--http2-prior-knowledge", "http")];
    let ways =
        ways.into_iter().chain([("--http1.1", "https"), ("--http2", "https"), ("--tls-max 1.2", "https")]);
    let lines =
        ways.map(|(option, scheme)| format!("curl -fsS $f {option} '{scheme}://{MAPS}/a/b?q=hidden';"));
    let outcome = run.sh(&format!("set -e; for f in -4 -6; do {} done", lines.collect::<String>())).success();
    assert_eq!(outcome.stdout, "hello from maps.example.net\n".repeat(12));

    let seen = maps.requests();
    assert!(seen.iter().all(|request| request.target == "/a/b?q=hidden"));
    assert_eq!(seen.iter().filter(|request| request.version == Version::HTTP_2).count(), 6);
    assert_eq!(seen.iter().filter(|request| request.connection.tls).count(), 6);
    let log = run.log();
    let request =
        json!({"event": "allow", "host": MAPS, "method": "GET", "path": "/a/b", "check": "request"});
    log.assert_count(request, 12);
    let record = log.assert_has(json!({"method": "GET", "port": 443, "command": "curl", "protocol": "tcp"}));
    assert!(
        record["pid"].is_u64() && maps.addresses.iter().any(|address| record["address"] == json!(address))
    );
    assert!(log.assert_has(json!({"event": "usage", "host": MAPS}))["received"].as_u64() > Some(0));
    assert_eq!(log.end()["requests"], 12);
    assert!(!log.text.contains("hidden"));
}

#[test]
fn the_host_must_agree_however_it_is_spelled() {
    let lab = Lab::new();
    let shared = lab.server(&[MAPS, STAGING, "docs.example.net"]).start();
    let run = lab.run("version = 1\nallow = ['maps.example.net', 'docs.example.net']");
    let script = r#"
        S = "staging.example.net"
        for port in (443, 80):
            for request in [
                get(host=S),
                get(f"https://{S}/"),
                get(f"https://{MAPS}/", host=S),
                get(f"https://{MAPS}@{S}/"),
                get(f"https://{S}@{MAPS}/"),
                get(fields=f"Host: {S}\r\n"),
                get(host=f"{MAPS}, {S}"),
                get(host=f"{MAPS}:8443"),
                get(host=f"{MAPS}:{port}@{S}"),
                get(host=f"{MAPS}.."),
                get(host=""),
                get(host=socket.gethostbyname(MAPS)),
                get(fields=f"X-Forwarded-Host: {S}\r\n"),
                get(fields=f"X_Forwarded_Host: {MAPS}, {S}\r\n"),
                get(fields=f'Forwarded: for=a;Host="{S}"\r\n'),
            ]:
                expect("403 name-mismatch", request, port=port)
            for request in [
                get(host="MAPS.example.NET."),
                get(f"http://{MAPS}/"),
                get(fields=f"X-Forwarded-Host: {MAPS}\r\nConnection: host\r\n"),
            ]:
                expect("200", request, port=port)
        expect("200", "GET / HTTP/1.0\r\n\r\n")
        expect("403 name-mismatch", "GET / HTTP/1.0\r\n\r\n", port=80)
        expect("403 name-mismatch", get(host="docs.example.net"))

        kept = connect()
        assert [ask(kept, get(host=host)) for host in (MAPS, S, MAPS)] == ["200", "403 name-mismatch", "200"]
        h = Http2()
        answers = h.answers(h.request(), h.request(host=S), h.request(fields=[("host", S)]), h.request())
        assert ["hello" in answer for answer in answers] == [True, False, False, True], answers
        assert "name-mismatch" in answers[1]
    "#;
    python(&lab, &run, script);
    let hosts: Vec<_> = shared.requests().into_iter().map(|request| request.host).collect();
    assert_eq!(hosts, [MAPS; 11]);
    run.log()
        .assert_has(json!({"event": "deny", "reason": "name-mismatch", "host": STAGING, "method": "GET"}));
}

#[test]
fn methods_and_paths_hold_against_other_spellings() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run =
        lab.run("version = 1\n[[host]]\nname = 'maps.example.net'\nmethods = ['GET']\npaths = ['/v1/']");
    let script = r#"
        for path in ["/admin", "/v1x", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin", "/v1/%252e%252e/a",
                     "/v1/..;/admin", "/v1/..\\admin", "//v1/", f"https://{MAPS}/admin", "/admin?/v1/"]:
            expect("403 path", get(path))
        expect("403 path", get("/v1/a", fields="X-Original-URL: /admin\r\n"))
        for method in ["POST", "get", "DELETE"]:
            expect("403 method", get("/v1/a", method=method))
        for field in ["X-HTTP-Method-Override", "x_http_method", "X-Method-Override"]:
            expect("403 method", get("/v1/a", fields=f"{field}: delete\r\n"))
        expect("403 method", get("/v1/a?b=c&%5Fmethod=DELETE"))
        expect("200", get("/v1/a%20b?c=../d", fields="X-HTTP-Method-Override: GET\r\n"))
        h = Http2()
        answers = h.answers(h.request("/v1/../admin"), h.request("/v1/a", method="PUT"))
        assert '"path"' in answers[0] and '"method"' in answers[1], answers
    "#;
    python(&lab, &run, script);
    let targets: Vec<_> = maps.requests().into_iter().map(|request| request.target).collect();
    assert_eq!(targets, ["/v1/a%20b?c=../d"]);
    run.log().assert_count(json!({"event": "deny", "reason": "path"}), 13);
    run.log().assert_count(json!({"event": "deny", "reason": "method"}), 8);
    assert_eq!(run.log().end()["requests"], 1);
}

#[test]
fn a_budget_of_twenty_admits_twenty_on_one_multiplexed_connection() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run(&format!("{ALLOW_MAPS}\n[budget]\nrequests = 20"));
    let script = r#"
        h = Http2()
        assert "hello" in h.answers(h.request())[0]
        answers = h.answers(*[h.request(f"/{n}") for n in range(49)])
        print(sum("hello" in answer for answer in answers), sum('"budget"' in answer for answer in answers))
    "#;
    crate::start(&lab, &run, script).wait().exits(124).stdout_has("19 30");
    assert_eq!(maps.requests().len(), 20);
    let log = run.log();
    log.assert_count(json!({"event": "allow", "method": "GET"}), 20);
    log.assert_count(json!({"event": "deny", "reason": "budget"}), 30);
    log.assert_has(json!({"event": "trip", "budget": "requests", "limit": 20}));
}

#[test]
fn connect_and_unknown_upgrades_are_refused() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run(ALLOW_MAPS);
    let script = r#"
        for port in (443, 80):
            expect("403 method", get("staging.example.net:443", method="CONNECT"), port=port)
            expect("403 method", get(f"{MAPS}:{port}", method="CONNECT"), port=port)
            for protocol in ("SPDY/3.1", "websocket, tcp"):
                expect("403 protocol", get(fields=f"Connection: upgrade\r\nUpgrade: {protocol}\r\n"), port=port)
            expect("403 protocol", "SSH-2.0-client is here\r\n", port=port) if port == 80 else None
        offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
        expect("200", get(fields=offer), port=80)
    "#;
    python(&lab, &run, script);
    let [seen] = &maps.requests()[..] else { panic!("{:?}", maps.requests()) };
    assert_eq!(seen.headers.keys().collect::<Vec<_>>(), ["host"]);
    run.log().assert_count(json!({"event": "deny"}), 9);
}

#[test]
fn a_refusal_reaches_a_client_that_is_still_uploading() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run("version = 1\n[[host]]\nname = 'maps.example.net'\nmethods = ['GET']");
    let script = r#"
        stream = connect()
        assert ask(stream, get(method="PUT", body="x" * 20_000_000)) == "403 method"
        assert ask(stream, get()) == "200"
        expect("403 method", get(method="PUT", fields="Expect: 100-continue\r\nContent-Length: 9\r\n"))
    "#;
    python(&lab, &run, script);
    assert_eq!(maps.requests().len(), 1);
}

#[test]
fn advice_to_go_around_the_gateway_is_removed() {
    let lab = Lab::new();
    let response = || Response::builder().header("alt-svc", "h3=\":443\"").header("x-kept", "yes").body("");
    lab.server(&[MAPS]).respond(move |_| response().unwrap()).start();
    let script = "for v in 1.1 2; do curl -fsSi --http$v https://maps.example.net; done";
    let outcome = lab.run(ALLOW_MAPS).sh(script).success();
    outcome.stdout_has("X-Kept: yes").stdout_has("x-kept: yes").never_says("h3=");
}

#[test]
fn a_connection_with_no_request_leaves_a_record() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run(ALLOW_MAPS);
    python(&lab, &run, "  connect(port=80).close()\n  connect().unwrap()");
    maps.assert_untouched();
    let log = run.log();
    log.assert_count(json!({"event": "allow", "protocol": "tcp", "method": null}), 2);
    assert_eq!([&log.end()["connects"], &log.end()["requests"], &log.end()["denials"]], [2, 0, 0]);
}
