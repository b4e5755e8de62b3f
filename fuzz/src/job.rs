//! A job with one credential, for the targets that need one.

use std::io::{BufReader, Read, Write};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use evalguard::policy::{self, CredentialMode, Policy};
use evalguard::secrets::{Filter, Sources, Target, Vault};
use http::{HeaderMap, HeaderName, HeaderValue};

pub const REAL: &str = "r3al/Value+0f=theKey9";
/// A found key of no known format.
pub const OPAQUE: &str = "q7Zp2Lm9Xc4Vb8Nw1Rt6";
/// A found key of a known one.
pub const FOUND: &str = concat!("ghp", "_", "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8");

pub const MAPS: Target<'static> = Target {
    host: "maps.example.net",
    tls: true,
    credentials: CredentialMode::Minted,
    refuse_hosted_tools: false,
};
pub const DOCS: Target<'static> = Target { host: "docs.example.net", ..MAPS };
pub const MODEL: Target<'static> = Target { refuse_hosted_tools: true, ..MAPS };

pub static POLICY: LazyLock<Arc<Policy>> = LazyLock::new(|| {
    let text = "host = [{name = 'maps.example.net', ports = [443], methods = ['GET'], paths = ['/v1/']}]
        credential = [{env = 'KEY', from_env = 'KEY', hosts = ['maps.example.net']},
                      {env = 'KEY', from_env = 'KEY', hosts = ['maps.example.net'], parameter = 'k'}]";
    Arc::new(policy::parse(text).unwrap())
});

pub fn vault() -> Vault {
    Vault::new(&POLICY, &Sources { seed: &[7; 32], read: &|_| Ok(Some(REAL.into())), accepted: &[] }).unwrap()
}

/// Puts `key` in the place of each `¤`, so that a mutation moves a key and does not spoil it.
pub fn with(key: &str, input: &[u8]) -> Vec<u8> {
    let (mut text, mut from) = (Vec::new(), 0);
    for at in memchr::memmem::find_iter(input, "¤") {
        text.extend([&input[from..at], key.as_bytes()].concat());
        from = at + "¤".len();
    }
    [&text, &input[from..]].concat()
}

/// Whether `text` holds `key` as a word that no decoding would join to its neighbours.
pub fn has_word(text: &[u8], key: &str) -> bool {
    let mut words = text.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_');
    !text.contains(&b'%') && words.any(|word| word == key.as_bytes())
}

/// Lines of `name:value`.
pub fn headers(lines: &[u8]) -> Option<HeaderMap> {
    let field = |line: &[u8]| {
        let (name, value) = line.split_at(memchr::memchr(b':', line)?);
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?))
    };
    lines.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).map(field).collect()
}

/// What comes out of a filter that is fed `size` bytes at a time, and whether it went to the end.
pub fn pass(mut filter: impl Filter, input: &[u8], size: usize) -> (Vec<u8>, bool) {
    let mut output = Vec::new();
    for chunk in input.chunks(size).map(Some).chain([None]) {
        match chunk {
            Some(chunk) => filter.feed(Bytes::copy_from_slice(chunk)),
            None => filter.end(),
        }
        while let Some(pulled) = filter.pull().transpose() {
            let Ok(bytes) = pulled.map_err(|refusal| assert_discreet(&refusal.detail)) else {
                return (output, false);
            };
            output.extend(bytes);
        }
    }
    (output, true)
}

#[track_caller]
pub fn assert_discreet(message: &str) {
    crate::assert_inert(message);
    assert!(!message.contains(REAL) && !has_word(message.as_bytes(), FOUND), "{message}");
}

/// Stored and not compressed, so that mutations reach the text.
pub fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// All that a lenient reader gets out of gzip data before it meets a fault.
pub fn salvage(compressed: &[u8]) -> Vec<u8> {
    let mut decoder = flate2::bufread::MultiGzDecoder::new(BufReader::with_capacity(1, compressed));
    let (mut plain, mut buffer) = (Vec::new(), [0; 512]);
    while let Ok(length @ 1..) = decoder.read(&mut buffer) {
        plain.extend(&buffer[..length]);
    }
    plain
}

/// One WebSocket message in frames of `size` bytes, with a ping after each.
pub fn fragments(message: &[u8], size: usize, mask: Option<[u8; 4]>) -> Vec<u8> {
    let frame = |first: u8, payload: &[u8]| {
        let masked = u8::from(mask.is_some()) << 7;
        let mut frame = match u8::try_from(payload.len()) {
            Ok(short @ ..126) => vec![first, masked | short],
            _ => [&[first, masked | 127][..], &(payload.len() as u64).to_be_bytes()].concat(),
        };
        frame.extend(mask.iter().flatten());
        frame.extend(
            payload.iter().zip(mask.unwrap_or_default().iter().cycle()).map(|(byte, mask)| byte ^ mask),
        );
        frame
    };
    let pieces = message.chunks(size).enumerate();
    let frames = pieces.flat_map(|(index, piece)| [frame(u8::from(index == 0), piece), frame(0x89, b"")]);
    frames.chain([frame(0x80, b"")]).flatten().collect()
}
