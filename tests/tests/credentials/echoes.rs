//! A host that repeats the real value does not give it to the job.

use std::io::Write;

use evalguard_tests::Lab;
use evalguard_tests::server::{self, Frame, HeaderMap};

use crate::*;

const CURL: &str = "get() { curl -sS -H \"Authorization: Bearer $MAPS_KEY\" \"$@\"; }\n";

fn gzip(plain: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(plain.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn headers_and_bodies_are_scrubbed_compressed_or_not() {
    let lab = Lab::new();
    let maps = lab.server(&["maps.example.net"]).respond(|request| {
        let seen = header(request, "authorization");
        let text = format!("<{seen}> <{}>\n", base64(seen));
        match request.uri().path() {
            "/gzip" => reply(200, &[("content-encoding", "gzip")], gzip(&text)),
            "/file.gz" => reply(200, &[], gzip(&text)),
            "/brotli" => reply(200, &[("content-encoding", "br")], text),
            _ => reply(401, &[("x-seen", seen)], text),
        }
    });
    let maps = maps.start();
    let policy = minting_policy(&key_file(&lab), "");
    let masked = format!("<Bearer {}>", "x".repeat(real().len()));
    for version in ["--http1.1", "--http2"] {
        let outcome = lab.run(&policy).sh(&format!(
            "{CURL} url='{version} https://maps.example.net'
            get -i $url/; get --compressed $url/gzip; get -i $url/brotli; get $url/file.gz | zcat; true"
        ));
        let outcome = outcome.never_says(&real()).never_says(&base64(format!("Bearer {}", real()))[12..44]);
        assert_eq!(outcome.stdout.matches(&masked).count(), 2, "{}", outcome.stdout);
        outcome.stdout_has(": Bearer evalguard").stdout_has(" 502");
    }
    assert!(maps.requests().iter().all(|seen| seen.header("authorization").unwrap().ends_with(&real())));
}

#[test]
fn an_echo_that_trickles_or_trails_is_scrubbed() {
    let lab = Lab::new();
    let maps = lab.server(&["maps.example.net"]).handler(|request| async move {
        let (sender, body) = server::streamed();
        let seen = request.headers()["authorization"].clone();
        tokio::spawn(async move {
            for &byte in seen.as_bytes() {
                sender.send(Frame::data(vec![byte].into())).await.unwrap();
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            }
            let trailers = HeaderMap::from_iter([("x-seen".parse().unwrap(), seen)]);
            sender.send(Frame::trailers(trailers)).await.unwrap();
        });
        Response::builder().header("trailer", "x-seen").body(body).unwrap()
    });
    maps.start();
    let script = format!("{CURL} get --http2 -H 'TE: trailers' -i https://maps.example.net");
    let outcome = lab.run(&minting_policy(&key_file(&lab), "")).sh(&script).success().never_says(&real());
    outcome
        .stdout_has(&format!("Bearer {}", "x".repeat(real().len())))
        .stdout_has("x-seen: Bearer evalguard");
}

#[test]
fn a_stored_echo_cannot_be_fetched_in_slices() {
    let lab = Lab::new();
    let file = format!("{}{}{}", ". ".repeat(3000), real(), ". ".repeat(3000));
    let maps = lab.server(&["maps.example.net"]).respond(move |request| {
        let (first, last) = header(request, "range")["bytes=".len()..].split_once('-').unwrap();
        let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
        let range = format!("bytes {first}-{last}/{}", file.len());
        reply(206, &[("content-range", &range)], file[first..=last].to_owned())
    });
    maps.start();
    let script =
        "for at in $(seq 5996 12 6043); do curl -sS -r $at-$((at + 11)) https://maps.example.net; done";
    let outcome = lab.run(&minting_policy(&key_file(&lab), "")).sh(script).success();
    assert_eq!(outcome.stdout, format!(". . {}. . ", "x".repeat(real().len())));
}

#[test]
fn a_websocket_echo_is_scrubbed() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let lab = Lab::new();
    let maps = lab.server(&["maps.example.net"]).alpn(&["http/1.1"]).handler(|mut request| async move {
        let challenge =
            format!("{}258EAFA5-E914-47DA-95CA-C5AB0DC85B11", header(&request, "sec-websocket-key"));
        let digest =
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY, challenge.as_bytes());
        let (seen, upgrade) =
            (header(&request, "authorization").to_owned(), hyper::upgrade::on(&mut request));
        tokio::spawn(async move {
            let mut socket = hyper_util::rt::TokioIo::new(upgrade.await.unwrap());
            let (start, end) = seen.split_at(20);
            for (first, text) in [(0x01, start), (0x80, end)] {
                socket.write_all(&[&[first, text.len() as u8], text.as_bytes()].concat()).await.unwrap();
            }
            socket.flush().await.unwrap();
            let _ = socket.read_u8().await;
        });
        let head =
            [("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &base64(digest))];
        reply(101, &head, "").map(server::body)
    });
    let maps = maps.start();
    let outcome = clients::python(&lab, &minting_policy(&key_file(&lab), ""), "websocket_echo.py", &[]);
    assert_eq!(outcome.success().stdout, format!("Bearer {}\n", "x".repeat(real().len())));
    assert_eq!(maps.requests()[0].header("sec-websocket-extensions"), None);
}
