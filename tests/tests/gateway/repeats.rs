//! Requests that an HTTP/2 server turns away unprocessed (RFC 9113, section 8.7).

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use evalguard_tests::Lab;

use crate::{ALLOW_MAPS, MAPS, python, raw_server, read_head};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;

/// The server's side of a connection.
struct Peer(TcpStream);

impl Peer {
    fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let length = (payload.len() as u32).to_be_bytes();
        self.0.write_all(&[&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()).unwrap();
    }

    /// Waits for a request, and gives its stream.
    fn request(&mut self) -> io::Result<u32> {
        loop {
            let mut head = [0; 9];
            self.0.read_exact(&mut head)?;
            let [a, b, c, kind, _, stream @ ..] = head;
            self.0.read_exact(&mut vec![0; u32::from_be_bytes([0, a, b, c]) as usize])?;
            if kind == HEADERS {
                return Ok(u32::from_be_bytes(stream));
            }
        }
    }

    fn answer(&mut self, stream: u32, body: &str) {
        // `:status: 200`, from HPACK's static table.
        self.send(HEADERS, 4, stream, &[0x88]);
        self.send(DATA, 1, stream, body.as_bytes());
    }
}

/// POSTs to a server that does `first` with the first request, and answers any later connection with
/// the name of its protocol. Gives the answer, and the number of connections.
fn post(first: fn(&mut Peer, u32)) -> (String, usize) {
    let (lab, connections) = (Lab::new(), Arc::new(AtomicUsize::new(0)));
    let count = connections.clone();
    raw_server(&lab, MAPS, 80, move |mut stream| {
        let earlier = count.fetch_add(1, Ordering::Relaxed);
        if read_head(&mut stream).unwrap().starts_with("POST") {
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nHTTP/1.1").unwrap();
        } else {
            stream.read_exact(&mut [0; "SM\r\n\r\n".len()]).unwrap();
            let mut peer = Peer(stream.try_clone().unwrap());
            peer.send(SETTINGS, 0, 0, &[]);
            let request = peer.request().unwrap();
            if earlier == 0 { first(&mut peer, request) } else { peer.answer(request, "HTTP/2") }
        }
        let _ = io::copy(&mut stream, &mut io::sink());
    });
    let run = lab.run(ALLOW_MAPS);
    let script = r#"
        h = Http2(port=80)
        print(*h.answers(h.request(method="POST", fields=[("content-length", "2")], body=b"{}")))
    "#;
    let answer = python(&lab, &run, script).stdout;
    assert_eq!(run.log().end()["requests"], 1);
    (answer.trim().to_owned(), connections.load(Ordering::Relaxed))
}

fn go_away(peer: &mut Peer, last: u32) {
    peer.send(GOAWAY, 0, 0, &[last.to_be_bytes(), [0; 4]].concat());
}

#[test]
fn a_request_above_a_goaway_is_sent_again() {
    assert_eq!(post(|peer, _| go_away(peer, 0)), ("HTTP/2".into(), 2));
}

#[test]
fn a_request_below_a_goaway_is_finished_and_not_sent_again() {
    let finish = |peer: &mut Peer, request| {
        go_away(peer, request);
        peer.answer(request, "finished");
    };
    assert_eq!(post(finish), ("finished".into(), 1));
}

#[test]
fn a_server_that_asks_for_http_1_1_gets_it() {
    assert_eq!(
        post(|peer, request| peer.send(RST_STREAM, 0, request, &[0, 0, 0, 13])),
        ("HTTP/1.1".into(), 2)
    );
}

#[test]
fn a_request_that_may_have_been_acted_on_is_not_sent_again() {
    let (answer, connections) = post(|peer, request| peer.send(RST_STREAM, 0, request, &[0, 0, 0, 2]));
    assert!(answer.contains("no answer from") && connections == 1, "{answer} after {connections}");
}
