//! Credentials through the real binary: the environment gate, tokens, echoes, and real clients.
//!
//! Keys are assembled at run time, so that no scanner takes this source for a leak.

mod clients;
mod echoes;
mod gate;
mod mirrors;
mod refusals;
mod scan_env;
mod tokens;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use evalguard_tests::server::{Bytes, Request, Response};
use evalguard_tests::{Lab, Server};

/// `curl`, printing only the status and a space.
const STATUS: &str = "status() { curl -sS -o /dev/null -w '%{http_code} ' \"$@\"; }\n";

/// Letters and digits, the same for the same seed.
fn random(seed: u64, length: usize) -> String {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        char::from(ALPHABET[(state >> 33) as usize % ALPHABET.len()])
    };
    (0..length).map(|_| next()).collect()
}

/// The credential that jobs must never see.
fn real() -> String {
    random(1, 40)
}

/// A key that a job came across, of no known format.
fn found() -> String {
    random(2, 32)
}

fn github_key() -> String {
    format!("ghp_{}", random(3, 36))
}

fn base64(plain: impl AsRef<[u8]>) -> String {
    base64::engine::general_purpose::STANDARD.encode(plain)
}

fn key_file(lab: &Lab) -> PathBuf {
    let path = lab.write("maps.key", real() + "\n");
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    path
}

/// Two hosts, and a credential for the first in `MAPS_KEY`. `more` continues the credential.
fn minting_policy(key_file: &Path, more: &str) -> String {
    format!(
        "allow = ['maps.example.net', 'docs.example.net']
        [[credential]]
        env = 'MAPS_KEY'
        from_file = {key_file:?}
        hosts = ['maps.example.net']
        {more}"
    )
}

fn header<'a, B>(request: &'a Request<B>, name: &str) -> &'a str {
    request.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Response<Bytes> {
    let head = headers
        .iter()
        .fold(Response::builder().status(status), |head, (name, value)| head.header(*name, *value));
    head.body(body.into()).unwrap()
}

/// Asserts that no request to the server held `value`, in its head or its body.
#[track_caller]
fn assert_never_got(server: &Server, value: &str) {
    for seen in server.requests() {
        let values = seen.headers.values().map(|value| String::from_utf8_lossy(value.as_bytes()));
        let whole = format!(
            "{} {:?} {}",
            seen.target,
            values.collect::<Vec<_>>(),
            String::from_utf8_lossy(&seen.body)
        );
        assert!(!whole.contains(value), "the server got it in {}", seen.target);
    }
}

fn targets(server: &Server) -> Vec<String> {
    server.requests().into_iter().map(|seen| seen.target).collect()
}
