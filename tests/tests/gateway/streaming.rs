//! Bodies that stream, in both directions and in every mix of protocols.

use std::io::{Read, Write};

use evalguard_tests::server::{self, Body, Bytes, Frame, HeaderMap, Request, Response, Version};
use evalguard_tests::{CommandExt, Lab, json, require, wait_until};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use crate::{ALLOW_MAPS, MAPS, python, raw_server, read_head, start, status_of};

/// The client's option, and the one protocol that the server speaks.
const MIXES: [(&str, &str); 4] =
    [("--http1.1", "http/1.1"), ("--http1.1", "h2"), ("--http2", "http/1.1"), ("--http2", "h2")];

async fn echo(request: Request<Body>) -> Response<Body> {
    Response::builder().header("trailer", "x-sum").body(request.into_body()).unwrap()
}

#[test]
fn bodies_arrive_whole_in_every_mix() {
    let lab = Lab::new();
    let bytes: Vec<u8> = (0..3_000_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    lab.write("work/sent", &bytes);
    for (option, protocol) in MIXES {
        let maps = lab.server(&[MAPS]).alpn(&[protocol]).respond(|r| Response::new(r.body().clone())).start();
        let curl = format!("curl -fsS {option} https://{MAPS}/");
        let script = format!(
            "set -e; {curl} -T sent | cmp - sent; {curl} -T - <sent | cmp - sent
             {curl} -I -H 'Cookie: a=1' -H 'Cookie: b=2'; {curl} -d ''; {curl} -d small=1"
        );
        lab.run(ALLOW_MAPS).sh(&script).success().stdout_has("small=1");
        let seen = maps.requests();
        assert!(seen.iter().all(|request| (request.version == Version::HTTP_2) == (protocol == "h2")));
        assert_eq!(seen.iter().map(|r| r.body_length).collect::<Vec<_>>(), [3_000_000, 3_000_000, 0, 0, 7]);
        if (option, protocol) == ("--http2", "http/1.1") {
            assert_eq!(seen[2].header("cookie"), Some("a=1; b=2"));
        }
    }
}

#[test]
fn each_event_arrives_before_the_next_is_sent() {
    let lab = Lab::new();
    for (option, protocol) in MIXES {
        let (opened, mut streams) = mpsc::unbounded_channel();
        let handler = move |_| {
            let (events, body) = server::streamed();
            opened.send(events).unwrap();
            async { Response::builder().header("content-type", "text/event-stream").body(body).unwrap() }
        };
        lab.server(&[MAPS]).alpn(&[protocol]).handler(handler).start();
        let run = lab.run(ALLOW_MAPS);
        let client = run.command(["curl", "-fsSN", option, "https://maps.example.net"]).background();
        wait_until("the request arrives", || !streams.is_empty());
        let events = streams.try_recv().unwrap();
        for event in ["data: one\n\n", "data: two\n\n", "data: three\n\n"] {
            events.blocking_send(Frame::data(event.into())).unwrap();
            client.wait_for(event);
        }
        drop(events);
        client.wait().success();
    }
}

#[test]
fn a_client_that_leaves_ends_its_request_upstream() {
    let lab = Lab::new();
    let (opened, mut streams) = mpsc::unbounded_channel();
    let handler = move |_| {
        let (events, body) = server::streamed();
        events.try_send(Frame::data("first\n".into())).unwrap();
        opened.send(events).unwrap();
        async { Response::new(body) }
    };
    lab.server(&[MAPS]).handler(handler).start();
    let script = r#"
        stream, h = connect(), Http2()
        stream.sendall(get().encode())
        h.stream.sendall(h.request())
        read_until(stream, b"first"), read_until(h.stream, b"first")
        stream.close()
        h.stream.sendall(h.frame(RST_STREAM, 0, 1, bytes([0, 0, 0, 8])))
        print("left")
        sys.stdin.read()
    "#;
    let job = start(&lab, &lab.run(ALLOW_MAPS), script);
    job.wait_for("left");
    for events in [streams.try_recv().unwrap(), streams.try_recv().unwrap()] {
        wait_until("the server's stream is closed", || events.is_closed());
    }
    job.wait().success();
}

#[test]
fn grpc_trailers_pass_with_and_without_tls() {
    require("nghttp", "nghttp2-client");
    let lab = Lab::new();
    let handler = |request: Request<Body>| async {
        let received = request.into_body().collect().await.unwrap();
        let (frames, body) = server::streamed();
        let mut trailers = received.trailers().cloned().unwrap_or_else(HeaderMap::new);
        trailers.insert("grpc-status", 5.into());
        tokio::spawn(async move {
            frames.send(Frame::data(received.to_bytes())).await.unwrap();
            frames.send(Frame::trailers(trailers)).await.unwrap();
        });
        Response::new(body)
    };
    let maps = lab.server(&[MAPS]).handler(handler).start();
    lab.write("work/message", "\0\0\0\0\x04ping");
    for scheme in ["https", "http"] {
        let fields = "-H 'te: trailers' -H 'content-type: application/grpc' --trailer 'x-sum: 7'";
        let outcome =
            lab.run(ALLOW_MAPS).sh(&format!("nghttp -v -d message {fields} {scheme}://{MAPS}/a.B/C"));
        outcome.success().stdout_has("ping").stdout_has(") grpc-status: 5").stdout_has(") x-sum: 7");
    }
    assert!(maps.requests().iter().all(|request| request.header("te") == Some("trailers")));
}

#[test]
fn http1_streams_both_ways_at_once_and_carries_trailers() {
    let lab = Lab::new();
    lab.server(&[MAPS]).handler(echo).start();
    let script = r#"
        stream = connect()
        fields = "TE: trailers\r\nTrailer: x-sum\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n"
        stream.sendall(get(method="POST", fields=fields).encode())
        read_until(stream, b"HTTP/1.1 100 Continue\r\n\r\n")
        for word in (b"<one>", b"<two>"):
            stream.sendall(b"5\r\n" + word + b"\r\n")
            read_until(stream, word)
        stream.sendall(b"0\r\nX-Sum: 7\r\n\r\n")
        read_until(stream, b"0\r\nX-Sum: 7\r\n\r\n")
    "#;
    python(&lab, &lab.run(ALLOW_MAPS), script);
}

#[test]
fn a_websocket_carries_frames_both_ways() {
    let lab = Lab::new();
    let handler = |request: Request<Body>| async {
        tokio::spawn(async {
            let (mut from, mut to) =
                tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await.unwrap()));
            to.write_all(b"\x81\x05hello").await.unwrap();
            tokio::io::copy(&mut from, &mut to).await.unwrap();
            to.write_all(b"\x88\x00").await.unwrap();
            to.shutdown().await.unwrap();
        });
        let response = Response::builder().status(101).header("connection", "upgrade");
        response.header("upgrade", "websocket").body(server::body("")).unwrap()
    };
    let maps = lab.server(&[MAPS]).handler(handler).start();
    let run = lab.run(ALLOW_MAPS);
    let script = r#"
        fields = "Connection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Version: 13\r\n"
        for port in (443, 80):
            stream = connect(port=port)
            stream.sendall(get("/live", fields=fields + "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n").encode())
            assert read_until(stream, b"\x81\x05hello").startswith(b"HTTP/1.1 101")
            for frame in (b"\x81\x84\0\0\0\0ping", b"\x82\xfe\xff\xff\0\0\0\0" + bytes(65534) + b"!"):
                stream.sendall(frame)
                assert read_until(stream, frame) == frame
        stream.shutdown(socket.SHUT_WR)
        assert read_all(stream) == b"\x88\x00"
    "#;
    python(&lab, &run, script);
    assert_eq!(maps.requests()[0].header("sec-websocket-key"), Some("dGhlIHNhbXBsZSBub25jZQ=="));
    run.log().assert_count(json!({"event": "allow", "path": "/live"}), 2);
}

#[test]
fn bodies_past_four_gibibytes_pass_in_bounded_memory() {
    const LENGTH: u64 = (4 << 30) + (1 << 20);
    let lab = Lab::new();
    raw_server(&lab, MAPS, 80, |mut stream| {
        read_head(&mut stream);
        let mut buffer = vec![0; 1 << 20];
        (0..LENGTH >> 20).for_each(|_| stream.read_exact(&mut buffer).unwrap());
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {LENGTH}\r\n\r\n").unwrap();
        (0..LENGTH >> 20).for_each(|_| stream.write_all(&buffer).unwrap());
    });
    std::fs::File::create(lab.work_dir().join("large")).unwrap().set_len(LENGTH).unwrap();
    let script = "curl -fsS -T large -o /dev/null -w '%{size_download} done' http://maps.example.net/; cat";
    let job = lab.run(ALLOW_MAPS).command(["sh", "-c", script]).background();
    let job = job.with_patience(5 * evalguard_tests::PATIENCE);
    job.wait_for(&format!("{LENGTH} done"));
    assert!(status_of(job.pid(), "VmHWM") < 100_000);
}

#[test]
fn a_client_that_does_not_read_holds_the_server_back() {
    let lab = Lab::new();
    for (option, protocol) in MIXES {
        let (stalled, mut stalls) = mpsc::unbounded_channel();
        let handler = move |_| {
            let ((frames, body), stalled) = (server::streamed(), stalled.clone());
            tokio::spawn(async move {
                let (chunk, patience) =
                    (Bytes::from(vec![0; 1 << 16]), std::time::Duration::from_millis(700));
                let mut sent = 0;
                while sent < 200 << 20
                    && frames.send_timeout(Frame::data(chunk.clone()), patience).await.is_ok()
                {
                    sent += chunk.len();
                }
                stalled.send(sent).unwrap();
            });
            async { Response::new(body) }
        };
        lab.server(&[MAPS]).alpn(&[protocol]).handler(handler).start();
        let script = format!("exec 3<&0; curl -s {option} https://{MAPS} | {{ read -r line <&3; true; }}");
        let job = lab.run(ALLOW_MAPS).command(["sh", "-c", &script]).background();
        wait_until("the server stops sending", || !stalls.is_empty());
        // Most of it is in the four sockets' buffers.
        assert!(stalls.try_recv().unwrap() < 150 << 20, "{option} to {protocol}");
        assert!(status_of(job.pid(), "VmHWM") < 100_000);
        job.wait().success();
    }
}

#[test]
fn a_client_that_has_closed_its_side_still_gets_its_answer() {
    let lab = Lab::new();
    lab.host(MAPS);
    let script = r#"
        stream = connect(port=80)
        stream.sendall(get().encode())
        stream.shutdown(socket.SHUT_WR)
        assert read_all(stream).endswith(b"hello from maps.example.net\n")
    "#;
    python(&lab, &lab.run(ALLOW_MAPS), script);
}

#[test]
fn a_response_that_is_cut_short_does_not_look_whole() {
    let lab = Lab::new();
    raw_server(&lab, MAPS, 80, |mut stream| {
        let answer = match read_head(&mut stream).unwrap().split(' ').nth(1).unwrap() {
            "/sized" => "Content-Length: 9\r\n\r\npart",
            "/chunked" => "Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
            _ => "\r\nup to the close",
        };
        write!(stream, "HTTP/1.1 200 OK\r\n{answer}").unwrap();
    });
    let script = "for v in 1.0 1.1; do for p in sized chunked whole; do
                    curl -so /dev/null --http$v http://maps.example.net/$p && echo $p; done; done";
    assert_eq!(lab.run(ALLOW_MAPS).sh(script).success().stdout, "whole\nwhole\n");
}
