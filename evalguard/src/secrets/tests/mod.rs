//! Keys are assembled at run time, so that no scanner takes this source for a leak.

mod bodies;
mod files;
mod gate;
mod heads;
mod provenance;
mod responses;

use std::io::Write;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Uri};

use super::{Exchange, Filter, Refusal, Sources, Target, Vault};
use crate::policy::{self, CredentialMode, CredentialSource};

const PLAIN: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
const HEX: &str = "0123456789abcdef";
const CAPITALS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";

const POLICY: &str = r#"
    allow = ["maps.example.net", "docs.example.net", "cdn.example.net"]
    [[credential]]
    env = "MAPS_KEY"
    from_env = "MAPS"
    hosts = ["maps.example.net"]
    [[credential]]
    env = "TILES_KEY"
    from_env = "TILES"
    hosts = ["maps.example.net"]
    parameter = "k"
"#;

const MAPS: Target<'static> = Target {
    host: "maps.example.net",
    tls: true,
    credentials: CredentialMode::Minted,
    refuse_hosted_tools: false,
};
const DOCS: Target<'static> = Target { host: "docs.example.net", ..MAPS };
const CDN: Target<'static> = Target { host: "cdn.example.net", ..MAPS };
const MODEL: Target<'static> = Target { refuse_hosted_tools: true, ..MAPS };

/// The same text for the same seed.
fn random(seed: u64, alphabet: &str, length: usize) -> String {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        char::from(alphabet.as_bytes()[(state >> 33) as usize % alphabet.len()])
    };
    (0..length).map(|_| next()).collect()
}

fn github_key() -> String {
    format!("ghp_{}", random(1, PLAIN, 36))
}

/// A key of no known format.
fn opaque_key() -> String {
    random(2, PLAIN, 28)
}

fn real() -> String {
    format!("{}/{}+{}=", random(3, PLAIN, 12), random(4, PLAIN, 12), random(5, PLAIN, 12))
}

fn real_tiles() -> String {
    format!("{}&{}", random(6, PLAIN, 10), random(7, PLAIN, 10))
}

fn vault() -> Vault {
    vault_accepting(&[])
}

fn vault_accepting(accepted: &[String]) -> Vault {
    let read = |source: &CredentialSource| {
        let is_maps = *source == CredentialSource::Env("MAPS".into());
        Ok(Some(if is_maps { format!("\u{feff}{}\r\n", real()) } else { real_tiles() }))
    };
    Vault::new(&policy::parse(POLICY).unwrap(), &Sources { seed: &[7; 32], read: &read, accepted }).unwrap()
}

fn token(variable: &str) -> String {
    vault().environment().into_iter().find(|(name, _)| name == variable).unwrap().1
}

fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect()
}

/// A request that passed, as the server would get it.
struct Passed {
    exchange: Exchange,
    uri: Uri,
    headers: HeaderMap,
}

fn send(vault: &Vault, target: &Target<'_>, uri: &str, pairs: &[(&str, &str)]) -> Result<Passed, Refusal> {
    let (mut uri, mut headers) = (uri.parse().unwrap(), headers(pairs));
    let exchange = vault.screen(target, &mut uri, &mut headers)?;
    Ok(Passed { exchange, uri, headers })
}

/// What comes out of a filter that is fed `size` bytes at a time, and how it ended.
fn filter(filter: &mut impl Filter, input: &[u8], size: usize) -> (Vec<u8>, Result<(), Refusal>) {
    let mut output = Vec::new();
    for chunk in input.chunks(size).map(Some).chain([None]) {
        match chunk {
            Some(chunk) => filter.feed(Bytes::copy_from_slice(chunk)),
            None => filter.end(),
        }
        loop {
            match filter.pull() {
                Ok(Some(bytes)) => output.extend_from_slice(&bytes),
                Ok(None) => break,
                Err(refusal) => return (output, Err(refusal)),
            }
        }
    }
    (output, Ok(()))
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn base64(plain: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::engine::general_purpose::STANDARD, plain)
}

/// Every byte escaped, needed or not.
fn percent(plain: &str) -> String {
    plain.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

fn holds(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}
