use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn sized(width: usize, body: &[u8]) -> Vec<u8> {
    [&body.len().to_be_bytes()[size_of::<usize>() - width..], body].concat()
}

fn server_name(name: &[u8]) -> (u16, Vec<u8>) {
    (0, sized(2, &[&[0], &*sized(2, name)].concat()))
}

/// A ClientHello that rustls accepts, with these extensions after the one that it insists on.
fn message(extensions: &[(u16, Vec<u8>)]) -> Vec<u8> {
    let signatures = (13, sized(2, &[4, 3]));
    let each = |(kind, body): &(u16, Vec<u8>)| [&kind.to_be_bytes(), &*sized(2, body)].concat();
    let extensions: Vec<u8> = [signatures].iter().chain(extensions).flat_map(each).collect();
    let body =
        [&[3, 3][..], &[7; 32], &sized(1, &[9; 32]), &sized(2, &[0x13, 1]), &[1, 0], &sized(2, &extensions)];
    [&[1], &*sized(3, &body.concat())].concat()
}

fn records(message: &[u8], size: usize) -> Vec<u8> {
    message.chunks(size).flat_map(|chunk| [&[22, 3, 1], &*sized(2, chunk)].concat()).collect()
}

/// The name of each whole hello, then `!` if the stream was refused.
fn findings(stream: &[u8], segment: usize) -> Vec<String> {
    let (mut reader, mut name, mut found) = (Reader::default(), Name::default(), Vec::new());
    for mut bytes in stream.chunks(segment) {
        while !bytes.is_empty() {
            let (taken, finding) = reader.read(bytes, &mut name);
            bytes = &bytes[taken..];
            match finding {
                Finding::Hello => found.push(String::from_utf8_lossy(name.as_bytes()).into_owned()),
                Finding::Refuse => return [found, vec!["!".to_owned()]].concat(),
                Finding::End => return found,
                Finding::Nothing | Finding::Name => {}
            }
        }
    }
    found
}

/// The name that rustls reads, if it takes the stream for a hello with one.
fn name_by_rustls(mut stream: &[u8]) -> Option<String> {
    let mut acceptor = rustls::server::Acceptor::default();
    while acceptor.read_tls(&mut stream).ok()? != 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(accepted.client_hello().server_name()?.trim_end_matches('.').to_owned());
        }
    }
    None
}

#[test]
fn a_real_client_is_read() {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(rustls::RootCertStore::empty());
    let mut client = rustls::ClientConnection::new(
        Arc::new(config.with_no_client_auth()),
        "maps.example.net".try_into().unwrap(),
    )
    .unwrap();
    let mut stream = Vec::new();
    client.write_tls(&mut stream).unwrap();
    assert_eq!(findings(&stream, 1), ["maps.example.net"]);
}

#[test]
fn a_hello_without_exactly_one_plain_name_is_refused() {
    let entry = |name: &[u8]| [&[0], &*sized(2, name)].concat();
    for extensions in [
        vec![],
        vec![server_name(b"")],
        vec![server_name(&[b'a'; 255])],
        vec![server_name(b"a.example"), server_name(b"b.example")],
        vec![(0, sized(2, &[entry(b"a.example"), entry(b"b.example")].concat()))],
        vec![(0, sized(2, &[&[1], &*sized(2, b"a.example")].concat()))],
    ] {
        assert_eq!(findings(&records(&message(&extensions), 99), 7), ["!"], "{extensions:?}");
    }
    assert_eq!(findings(b"GET / HTTP/1.1\r\n", 9), ["!"]);
    assert_eq!(findings(&records(&message(&[server_name(b"a.example\0")]), 999), 999), ["a.example?"]);
}

#[test]
fn a_second_hello_is_read_past_whatever_a_server_would_skip() {
    let hello = |name: &[u8]| records(&message(&[server_name(name)]), 999);
    let skipped = [20, 3, 3, 0, 1, 1, 23, 3, 3, 0, 2, 22, 22, 21, 3, 3, 0, 2, 1, 90];
    let stream = [&*hello(b"a-long-name.example"), &skipped, &hello(b"b.example")].concat();
    assert_eq!(findings(&stream, 3), ["a-long-name.example", "b.example"]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) })]

    #[test]
    fn splitting_changes_nothing(
        name in "[a-zA-Z]{1,60}(\\.[a-z]{1,60}){0,3}\\.?",
        mut others in vec((100_u16..200, vec(any::<u8>(), 0..40)), 0..8),
        place: prop::sample::Index,
        record in 1_usize..600,
        segment in 1_usize..600,
    ) {
        others.insert(place.index(others.len() + 1), server_name(name.as_bytes()));
        let expected = name.trim_end_matches('.').to_ascii_lowercase();
        prop_assert_eq!(findings(&records(&message(&others), record), segment), [expected]);
    }

    /// Whatever is done to a hello, a name that rustls reads is the name read here, or the stream is
    /// refused. It never passes unread.
    #[test]
    fn rustls_never_reads_another_name(
        changes in vec(any::<(prop::sample::Index, u8)>(), 1..4),
        record in 20_usize..200,
        segment in 1_usize..200,
    ) {
        let decoy = server_name(b"b.example");
        let extensions = [(101, [&[0, 0], &*sized(2, &decoy.1)].concat()), server_name(b"a.example"), (102, vec![0; 9])];
        let mut stream = records(&message(&extensions), record);
        for (place, byte) in changes {
            // Small numbers make the likeliest lengths.
            *place.get_mut(&mut stream) = if byte < 192 { byte % 24 } else { byte };
        }
        let found = findings(&stream, segment);
        prop_assert_eq!(&found, &findings(&stream, stream.len()));
        if let Some(theirs) = name_by_rustls(&stream) {
            prop_assert!(found.first().is_some_and(|ours| *ours == theirs || ours == "!"), "{found:?} {theirs}");
        }
    }
}
