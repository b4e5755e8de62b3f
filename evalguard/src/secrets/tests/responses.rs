use http::StatusCode;

use super::*;
use crate::secrets::Scrubber;

fn respond(status: u16, pairs: &[(&str, &str)]) -> Result<(HeaderMap, Scrubber), Refusal> {
    let mut headers = headers(pairs);
    let exchange = send(&vault(), &MAPS, "/", &[])?.exchange;
    let scrubber = exchange.response(&mut StatusCode::from_u16(status).unwrap(), &mut headers)?;
    Ok((headers, scrubber.unwrap()))
}

fn masked(text: &str) -> String {
    "x".repeat(text.len())
}

#[test]
fn a_host_with_no_credential_is_left_alone() {
    let pairs = [("accept-encoding", "br"), ("range", "bytes=5-9")];
    let passed = send(&vault(), &DOCS, "/", &pairs).unwrap();
    assert_eq!(passed.headers, headers(&pairs));
    let scrubber =
        passed.exchange.response(&mut StatusCode::OK.clone(), &mut headers(&[("content-encoding", "br")]));
    assert!(scrubber.unwrap().is_none());
    assert_eq!(send(&vault(), &MAPS, "/", &pairs).unwrap().headers["accept-encoding"], "identity");
}

#[test]
fn an_echo_is_masked_in_any_spelling_and_split() {
    let (exchange, real) = (send(&vault(), &MAPS, "/", &[]).unwrap().exchange, real());
    let whole = [
        real.clone(),
        real_tiles().replace('&', "&amp;"),
        real_tiles().replace('&', "\\u0026"),
        real.replace('/', "\\/"),
        real.replace('/', "%2f").replace('+', "%2B").replace('=', "%3D"),
        percent(&real),
        real.to_uppercase(),
        hex::encode(&real),
    ];
    let scrub = |body: &str, size| {
        let scrubber = exchange.response(&mut StatusCode::OK.clone(), &mut HeaderMap::new());
        let (output, outcome) = filter(&mut scrubber.unwrap().unwrap(), body.as_bytes(), size);
        outcome.map(|()| String::from_utf8(output).unwrap()).unwrap()
    };
    for size in [1, 2, 3, 17, 4096] {
        for echo in &whole {
            assert_eq!(scrub(&format!("<{echo} a{echo}"), size), format!("<{0} a{0}", masked(echo)));
        }
        for user in ["a:", "ab:", "abc:"] {
            let echo = base64(format!("{user}{real}"));
            assert!(scrub(&echo, size).contains(&masked(&real)), "{echo}");
        }
    }
}

#[test]
fn a_compressed_echo_is_masked_or_the_response_is_cut() {
    let text = format!("{} {} end", random(1, "ab \n", 50_000), real());
    let compressed = gzip(text.as_bytes());
    for size in [1, 100, 1 << 20] {
        let (head, mut scrubber) =
            respond(200, &[("content-encoding", "GZIP"), ("content-length", "9")]).unwrap();
        assert!(head.is_empty());
        assert!(
            filter(&mut scrubber, &compressed, size)
                == (text.replace(&real(), &masked(&real())).into(), Ok(()))
        );

        let (output, outcome) = filter(&mut respond(200, &[]).unwrap().1, &compressed, size);
        let mut leaked = flate2::write::GzDecoder::new(Vec::new());
        leaked.write_all(&output).and_then(|()| leaked.flush()).unwrap();
        assert!(outcome.is_err() && !holds(leaked.get_ref(), &real()[..4]));

        let harmless = gzip(&text.as_bytes()[..50_000]);
        assert!(filter(&mut respond(200, &[]).unwrap().1, &harmless, size) == (harmless, Ok(())));
    }
    let labelled = || respond(200, &[("content-encoding", "gzip")]).unwrap().1;
    assert!(filter(&mut labelled(), &compressed[..compressed.len() - 20], 100).1.is_err());
    assert_eq!(filter(&mut labelled(), b"", 1), (Vec::new(), Ok(())));
    assert!(respond(200, &[("content-encoding", "br")]).is_err());
    assert!(respond(200, &[("transfer-encoding", "gzip, chunked")]).is_err());
}

#[test]
fn whole_events_and_messages_are_not_delayed() {
    let cases: [(u16, &str, &[u8]); 5] = [
        (200, "text/event-stream", b"data: token\n\n"),
        (200, "application/x-ndjson", b"{\"a\":1}\n"),
        (200, "application/grpc", b"\0\0\0\0\x05token"),
        (200, "application/vnd.amazon.eventstream", b"\0\0\0\x09token"),
        (101, "", b"\x81\x05token"),
    ];
    for (status, kind, message) in cases {
        let mut scrubber = respond(status, &[("content-type", kind)]).unwrap().1;
        for _ in 0..2 {
            scrubber.feed(Bytes::from_static(message));
            assert_eq!(scrubber.pull(), Ok(Some(Bytes::from_static(message))));
            assert_eq!(scrubber.pull(), Ok(None));
        }
    }
}

#[test]
fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
    let released = |guess: &str| {
        let mut scrubber = respond(200, &[]).unwrap().1;
        scrubber.feed(format!("guess {guess}").into());
        scrubber.pull()
    };
    assert_eq!(released(&real()[..8]), released("Wr0ngOne"));
}

#[test]
fn an_echo_is_masked_across_websocket_frames() {
    let stream = |key: &str| {
        let frame = |first: u8, text: &str| [&[first, text.len() as u8], text.as_bytes()].concat();
        let (start, end) = key.split_at(9);
        [frame(0x01, start), frame(0x89, key), frame(0x00, ""), frame(0x80, end), frame(0x81, "bye")].concat()
    };
    for size in [1, 5, 4096] {
        let scrubbed = filter(&mut respond(101, &[]).unwrap().1, &stream(&real()), size);
        assert_eq!(scrubbed, (stream(&masked(&real())), Ok(())));
    }
    assert!(filter(&mut respond(101, &[]).unwrap().1, b"\xc1\x01a", 9).1.is_err());
}

#[test]
fn an_echo_in_a_header_becomes_the_token() {
    let name = format!("x-{}", real_tiles());
    let pairs =
        [("location", &format!("/next?k={}", real())[..]), ("x-seen", &percent(&real())), (&name, "1")];
    let expected =
        [("location", format!("/next?k={}", token("MAPS_KEY"))), ("x-seen", masked(&percent(&real())))];
    assert_eq!(
        respond(302, &pairs).unwrap().0,
        headers(&expected.each_ref().map(|(name, value)| (*name, &value[..])))
    );
}

#[test]
fn ranges_give_the_bytes_asked_for_and_no_slice_of_an_echo() {
    let file = format!("{}{}{}", random(1, "ab \n", 5000), real(), random(2, "ab \n", 5000));
    let (vault, size) = (vault(), file.len());
    let clean = file.replace(&real(), &masked(&real()));
    let fetch = |range: &str| {
        let passed = send(&vault, &MAPS, "/", &[("range", &format!("bytes={range}"))]).unwrap();
        let (first, last) = passed.headers["range"].to_str().unwrap()[6..].split_once('-').unwrap();
        let (first, last) = match (first.parse::<usize>(), last.parse::<usize>()) {
            (Ok(first), last) => (first, last.unwrap_or(size).min(size - 1)),
            (_, length) => (size.saturating_sub(length.unwrap()), size - 1),
        };
        let mut head = headers(&[("content-range", &format!("bytes {first}-{last}/{size}"))]);
        let mut status = StatusCode::PARTIAL_CONTENT;
        let mut scrubber = passed.exchange.response(&mut status, &mut head).unwrap().unwrap();
        let body = String::from_utf8(filter(&mut scrubber, &file.as_bytes()[first..=last], 333).0).unwrap();
        assert_eq!(head["content-length"], body.len().to_string());
        (status.as_u16(), head["content-range"].to_str().unwrap().to_owned(), body)
    };
    for at in (4990..5050).chain([0, size - 3]) {
        let range = format!("{at}-{}", at + 2);
        assert_eq!(fetch(&range), (206, format!("bytes {range}/{size}"), clean[at..at + 3].to_owned()));
    }
    assert_eq!(fetch("5010-").2, clean[5010..]);
    assert_eq!(fetch("-5010").2, clean[size - 5010..]);
    assert_eq!(fetch(&format!("{size}-")), (416, format!("bytes */{size}"), String::new()));
    assert!(send(&vault, &MAPS, "/", &[("range", "bytes=0-1,4-5")]).unwrap().headers.is_empty());
    assert!(respond(206, &[("content-range", "bytes 5-9/100")]).is_err());
}
