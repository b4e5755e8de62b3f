//! The way from the gateway to a server.

use std::io::{self, Write};
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use evalguard_tests::address::{NODE_V4, PRIVATE_V4, ROUTER_V4, ip};
use evalguard_tests::server::{Certificate, Response, Version};
use evalguard_tests::{Lab, json, wait_until};
use parking_lot::Mutex;

use crate::{ALLOW_MAPS, MAPS, listen, python, raw_server, read_head, start};

#[test]
fn a_server_with_a_bad_certificate_gets_no_request() {
    let lab = Lab::new();
    for (certificate, cause) in [
        (Certificate::Untrusted, "UnknownIssuer"),
        (Certificate::WrongName, "not valid for name"),
        (Certificate::Expired, "xpired"),
    ] {
        let maps = lab.server(&[MAPS]).certificate(certificate).start();
        let run = lab.run(ALLOW_MAPS);
        run.sh("curl -sSik https://maps.example.net").stdout_has("HTTP/2 502").stdout_has(cause);
        assert!(maps.requests().is_empty() && maps.hellos().len() == 1);
        let log = run.log();
        assert!(
            log.assert_has(json!({"event": "notice", "host": MAPS}))["message"].to_string().contains(cause)
        );
        log.assert_lacks(json!({"event": "deny"}));
    }
}

#[test]
fn ssl_cert_file_chooses_the_roots() {
    use evalguard_tests::{Authority, CommandExt};
    let lab = Lab::new();
    lab.host(MAPS);
    for (roots, answer) in
        [(Authority::new("other").pem(), "UnknownIssuer"), (lab.authority().pem(), "hello")]
    {
        let mut run = lab.run(ALLOW_MAPS).command(["curl", "-sS", "https://maps.example.net"]);
        run.env("SSL_CERT_FILE", lab.write("roots.pem", roots)).outcome().stdout_has(answer);
    }
}

#[test]
fn a_closed_port_is_a_502_that_says_so() {
    let lab = Lab::new();
    lab.server(&[MAPS]).ports(&[], &[]).start();
    let outcome = lab.run(ALLOW_MAPS).sh("curl -sSi https://maps.example.net");
    outcome.stdout_has("HTTP/2 502").stdout_has("maps.example.net:443").stdout_has("Connection refused");
}

#[test]
fn a_dead_address_gives_way_to_one_of_the_other_family() {
    let lab = Lab::new();
    let ([refusing, live], [silent, _]) = (lab.fresh_addresses(), lab.fresh_addresses());
    let maps = lab.server(&[MAPS]).at(&[live]).start();
    let drop_all =
        format!("table ip t {{ chain c {{ type filter hook input priority 0; ip daddr {silent} drop; }}; }}");
    lab.outside().sh(&format!("nft '{drop_all}'")).success();
    for dead in [refusing, silent] {
        lab.dns().set(MAPS, &[dead, live]);
        let run = lab.run(ALLOW_MAPS);
        run.sh("getent ahosts maps.example.net; curl -4fsS https://maps.example.net").success();
        run.log().assert_has(json!({"event": "allow", "method": "GET", "address": live}));
    }
    assert_eq!(maps.requests().len(), 2);
}

#[test]
fn an_allowed_name_is_dialled_only_at_addresses_that_it_may_have() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let inner = lab.server(&["inner.example.net"]).at(&[PRIVATE_V4]).start();
    // The job connects to an address that it was granted, and then names the other host.
    let script = "curl -sS --connect-to inner.example.net:443:maps.example.net:443 https://inner.example.net";
    let run = lab.run("version = 1\nallow = ['maps.example.net', 'inner.example.net']");
    run.sh(script).stdout_has("\"private\"");
    inner.assert_untouched();
    run.log().assert_has(json!({"event": "deny", "reason": "private", "method": "GET"}));

    let policy = format!("{ALLOW_MAPS}\n[[host]]\nname = 'inner.example.net'\nprivate = ['10.0.5.0/24']");
    lab.run(&policy).sh(script).stdout_has("hello from inner.example.net");
    maps.assert_untouched();
}

#[test]
fn connections_to_a_server_are_kept_for_later_requests() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let script = r#"
        for _ in range(40):
            expect("200", get())
        h = Http2()
        assert all("hello" in answer for answer in h.answers(*[h.request() for _ in range(50)]))
    "#;
    python(&lab, &lab.run(ALLOW_MAPS), script);
    assert_eq!(maps.requests().len(), 90);
    assert!(maps.connections().len() <= 8, "{:?}", maps.connections());
}

#[test]
fn many_small_fetches_share_http2_where_the_server_has_it() {
    for (protocols, shared) in [(&["h2", "http/1.1"][..], 5), (&["http/1.1"], 0)] {
        let lab = Lab::new();
        let size = |target: &str| if target == "/large" { 100_000 } else { 10 };
        let maps = lab.server(&[MAPS]).alpn(protocols);
        let maps = maps.respond(move |seen| Response::new(vec![b'a'; size(seen.uri().path())])).start();
        // Enough connections for each of the gateway's threads to have several.
        let script = r#"
        stream, *others = [connect() for _ in range(80)]
        requests = [get()] * 20 + [get(method="POST"), get(host="other.example.org"), get("/large"), get()]
        assert [ask(stream, request) for request in requests] == ["200"] * 21 + ["403 name-mismatch", "200", "200"]
        "#;
        python(&lab, &lab.run(ALLOW_MAPS), script);
        let requests = maps.requests();
        let on_http2: Vec<_> = (0..23).filter(|&n| requests[n].version == Version::HTTP_2).collect();
        assert_eq!(on_http2, [16, 17, 18, 19, 21][..shared]);
    }
}

#[test]
fn bbr_is_left_on_for_a_far_server_or_a_locked_route_and_no_other_choice_is_changed() {
    let lab = Lab::new();
    let address = raw_server(&lab, MAPS, 80, |mut stream| drop(io::copy(&mut stream, &mut io::sink())));
    // Whether any link has reno. There are several, since a busy machine can make one look far.
    let any_has_reno = |choice: &str| {
        lab.node().ip(&format!("route replace {address} via {ROUTER_V4} congctl {choice}\n"));
        let script = r#"
        streams = [socket.create_connection(("maps.example.net", 80)) for _ in range(20)]
        for stream in streams:
            stream.sendall(get().encode())
            time.sleep(0.01)
        sys.stdin.read()
        "#;
        let job = start(&lab, &lab.run(ALLOW_MAPS), script);
        let mut links = String::new();
        wait_until("each request has left", || {
            links = lab.node().sh(&format!("ss -Htin state established dst {address}")).success().stdout;
            links.matches("bytes_sent").count() == 20
        });
        job.wait().success();
        links.contains("reno")
    };
    assert!(any_has_reno("bbr"));
    assert!(!any_has_reno("lock bbr") && !any_has_reno("cubic"));

    // A sender that keeps a slow queue from emptying delays each answer to a SYN.
    lab.outside().sh("tc qdisc add dev lab0 root tbf rate 1mbit burst 1600 limit 1000000").success();
    let filler = lab.outside().enter(|| UdpSocket::bind((ROUTER_V4, 0))).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&filler, 32 << 10).unwrap();
    std::thread::scope(|scope| {
        let job = scope.spawn(|| any_has_reno("bbr"));
        while !job.is_finished() {
            filler.send_to(&[0; 1400], (NODE_V4, 9)).unwrap();
        }
        assert!(!job.join().unwrap());
    });
}

#[test]
fn a_request_on_a_stale_connection_is_repeated_only_where_that_is_safe() {
    let lab = Lab::new();
    let posts = Arc::new(AtomicUsize::new(0));
    let seen = posts.clone();
    // It answers one request on each connection, and hangs up when a second arrives.
    raw_server(&lab, MAPS, 80, move |mut stream| {
        for answer in ["HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", ""] {
            let head = read_head(&mut stream).unwrap_or_default();
            seen.fetch_add(head.starts_with("POST").into(), Ordering::Relaxed);
            let _ = stream.write_all(answer.as_bytes());
        }
    });
    let run = lab.run(ALLOW_MAPS);
    let script = r#"
        stream = connect(port=80)
        assert [ask(stream, get()) for _ in range(5)] == ["200"] * 5
        assert ask(stream, get(method="POST")) == "502 upstream"
    "#;
    python(&lab, &run, script);
    assert_eq!(posts.load(Ordering::Relaxed), 1);
    assert_eq!(run.log().end()["requests"], 6);
}

#[test]
fn a_connection_that_its_server_has_closed_is_not_used() {
    let lab = Lab::new();
    let (closed, closes) = std::sync::mpsc::channel();
    raw_server(&lab, MAPS, 80, move |mut stream| {
        read_head(&mut stream);
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        closed.send(read_head(&mut stream)).unwrap();
    });
    let script = r#"
        stream = connect(port=80)
        for _ in sys.stdin:
            assert ask(stream, get(method="POST")) == "200"
    "#;
    let mut job = crate::start(&lab, &lab.run(ALLOW_MAPS), script);
    for _ in 0..3 {
        job.send("\n");
        assert_eq!(closes.recv_timeout(evalguard_tests::PATIENCE), Ok(None));
    }
    job.wait().success();
}

/// A proxy that, like Squid, allows CONNECT to port 443 alone. Returns the request lines that it saw.
fn site_proxy(lab: &Lab, server: IpAddr) -> Arc<Mutex<Vec<String>>> {
    let lines = Arc::new(Mutex::new(Vec::new()));
    let seen = lines.clone();
    listen(lab, ip("10.0.5.8"), 3128, move |mut client| {
        let line = read_head(&mut client).unwrap().lines().next().unwrap().to_owned();
        seen.lock().push(line.clone());
        if line.starts_with("GET http://") {
            return client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nforwarded").unwrap();
        }
        if !line.contains(":443 ") || line.contains("blocked") {
            return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n").unwrap();
        }
        let mut server = TcpStream::connect((server, 443)).unwrap();
        client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").unwrap();
        let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
        std::thread::spawn(move || io::copy(&mut from, &mut to));
        let _ = io::copy(&mut server, &mut client);
    });
    lines
}

#[test]
fn a_site_proxy_carries_the_traffic_and_is_out_of_the_jobs_reach() {
    let lab = Lab::new();
    let server = lab.server(&[]).start();
    let lines = site_proxy(&lab, server.v4());
    let run = lab.run(
        "version = 1
         allow = ['maps.example.net', 'blocked.example.net']
         [[host]]\nname = 'named.example.net'\ncheck = 'name'
         [network]\nproxy = 'http://10.0.5.8:3128'",
    );
    let script = "for url in https://maps https://named http://maps https://blocked; do curl -sS $url.example.net; done
                  curl -sS -x 10.0.5.8:3128 https://staging.example.net";
    let outcome = run.sh(script).exits(7).stdout_has("hello from maps").stdout_has("hello from named");
    outcome.stdout_has("forwarded").stdout_has("the proxy answered CONNECT with status 403");
    let expected = [
        "CONNECT maps.example.net:443 HTTP/1.1",
        "CONNECT named.example.net:443 HTTP/1.1",
        "CONNECT maps.example.net:80 HTTP/1.1",
        "GET http://maps.example.net/ HTTP/1.1",
        "CONNECT blocked.example.net:443 HTTP/1.1",
    ];
    assert_eq!(*lines.lock(), expected);
    run.log().assert_has(json!({"event": "deny", "address": "10.0.5.8", "port": 3128}));
}
