//! The kernel's ClientHello reader, beside rustls.

use evalguard_common::hello::{Finding, Name, Reader};

use crate::{Seeds, piece_sizes};

fn sized(width: usize, body: &[u8]) -> Vec<u8> {
    [&body.len().to_be_bytes()[size_of::<usize>() - width..], body].concat()
}

/// A hello in records of `size` bytes. An unknown extension holds another name. `size` also decides
/// whether the name comes last.
fn hello(name: &str, size: usize) -> Vec<u8> {
    let extension = |kind: u8, body: &[u8]| [&[0, kind], &*sized(2, body)].concat();
    let naming = |name: &str| extension(0, &sized(2, &[&[0], &*sized(2, name.as_bytes())].concat()));
    let mut extensions =
        [extension(13, &[0, 2, 4, 3]), extension(101, &naming("decoy.example")), naming(name)];
    extensions.rotate_left(size % 3);
    let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], &sized(2, &extensions.concat())].concat();
    let message = [&[1], &*sized(3, &body)].concat();
    message.chunks(size).flat_map(|chunk| [&[22, 3, 1], &*sized(2, chunk)].concat()).collect()
}

pub fn hellos() -> Seeds {
    let retried = [hello("a.example", 999), vec![20, 3, 3, 0, 1, 1], hello("b.example", 999)].concat();
    vec![hello("Maps.Example.net.", 999), hello("maps.example.net", 40), retried]
}

/// Each finding, with the name so far, and where in the stream it came.
fn findings(stream: &[u8], size: usize) -> Vec<(Finding, Vec<u8>, usize)> {
    let (mut reader, mut name, mut found, mut at) = (Reader::default(), Name::default(), Vec::new(), 0);
    for mut bytes in stream.chunks(size) {
        while !bytes.is_empty() {
            let (taken, finding) = reader.read(bytes, &mut name);
            assert!(taken > 0);
            (bytes, at) = (&bytes[taken..], at + taken);
            found.extend((finding != Finding::Nothing).then(|| (finding, name.as_bytes().to_vec(), at)));
            if matches!(finding, Finding::Refuse | Finding::End) {
                return found;
            }
        }
    }
    found
}

/// The name in the hello that rustls takes from the stream.
fn by_rustls(mut stream: &[u8]) -> Option<Option<String>> {
    let mut acceptor = rustls::server::Acceptor::default();
    while acceptor.read_tls(&mut stream).ok()? != 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(accepted.client_hello().server_name().map(|name| name.trim_end_matches('.').into()));
        }
    }
    None
}

/// The findings are the same however the stream is split. A hello that rustls reads, first or
/// after a retry, is refused or is read with the same name.
pub fn client_hello(stream: &[u8]) -> Option<()> {
    let found = findings(stream, usize::MAX);
    piece_sizes(stream).into_iter().for_each(|size| assert_eq!(findings(stream, size), found));
    let theirs = by_rustls(stream)?;
    let after_retry = findings(&[&hello("first.example", 999), stream].concat(), usize::MAX);
    for found in [&found[..], &after_retry[1..]] {
        match (found.iter().find(|(finding, ..)| *finding != Finding::Name), &theirs) {
            (Some((Finding::Refuse, ..)), _) => {}
            (Some((Finding::Hello, ours, _)), Some(theirs)) => assert_eq!(ours, theirs.as_bytes()),
            // rustls takes an address for no name. No policy can list one as a name.
            (Some((Finding::Hello, ours, _)), None) => {
                assert!(String::from_utf8_lossy(ours).parse::<evalguard::policy::HostName>().is_err());
            }
            other => panic!("a hello passed unread: {other:?}"),
        }
    }
    Some(())
}
