//! One line of a log, to bytes and back.

use std::borrow::Cow;
use std::io::Write;
use std::net::IpAddr;

use aws_lc_rs::digest::{SHA256, digest};
use evalguard_common::Reason;
use jiff::Timestamp;
use serde::Deserialize;

use super::keys::SigningKey;
use crate::policy::Check;
use crate::record::{Attempt, Counted, Event, Record, make_ascii};
use crate::state::Id;

pub const FORMAT: u64 = 1;

/// A signed line ends with this, 128 hex digits and `"}`.
const SIGNATURE: &[u8] = b",\"signature\":\"";

pub type Hash = [u8; 32];

pub fn sha256(bytes: &[u8]) -> Hash {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn to_hex(hash: &Hash) -> [u8; 64] {
    let mut text = [0; 64];
    hex::encode_to_slice(hash, &mut text).expect("two digits for each byte");
    text
}

/// Whether `text` spells `hash` as a log does.
pub fn spells(text: &str, hash: &Hash) -> bool {
    text.as_bytes() == to_hex(hash)
}

/// What the next line must carry.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    pub seq: u64,
    pub prev: Hash,
}

pub fn is_signed(event: &Event) -> bool {
    matches!(event, Event::Start(_) | Event::Checkpoint | Event::Torn(_) | Event::End(_))
}

/// Appends a line to `out`, and moves `link` past it.
pub fn encode(
    out: &mut Vec<u8>,
    link: &mut Link,
    key: &SigningKey,
    job: &Id,
    time: Timestamp,
    event: &Event,
) {
    const INFALLIBLE: &str = "a record holds only text and numbers, and goes to memory";
    let start = out.len();
    write!(out, r#"{{"seq":{},"time":"{time:.6}","job":"{job}""#, link.seq).expect(INFALLIBLE);
    // The event's members join those above: its braces give way to commas.
    let brace = out.len();
    serde_json::to_writer(&mut *out, event).expect(INFALLIBLE);
    make_ascii(out, brace);
    out[brace] = b',';
    out.pop();
    if link.seq == 0 {
        write!(out, r#","format":{FORMAT}"#).expect(INFALLIBLE);
    }
    out.extend(b",\"prev\":\"");
    out.extend(to_hex(&link.prev));
    out.push(b'"');
    if is_signed(event) {
        write!(out, r#","key":"{}""#, key.id).expect(INFALLIBLE);
        let signature = key.sign(&sha256(&out[start..]));
        out.extend(SIGNATURE);
        out.extend(signature.as_bytes());
        out.push(b'"');
    }
    out.push(b'}');
    *link = Link { seq: link.seq + 1, prev: sha256(&out[start..]) };
    out.push(b'\n');
}

/// The hash of the signed part of a line, and its signature.
pub fn signature(line: &[u8]) -> Option<(Hash, [u8; 64])> {
    let (rest, digits) = line.strip_suffix(b"\"}")?.split_last_chunk::<128>()?;
    let mut signature = [0; 64];
    hex::decode_to_slice(digits, &mut signature).ok()?;
    // Nothing covers the last signature's own spelling, so it has only one.
    let lower = !digits.iter().any(u8::is_ascii_uppercase);
    rest.strip_suffix(SIGNATURE).filter(|_| lower).map(|signed| (sha256(signed), signature))
}

/// The members that chain a line.
pub struct Frame<'a> {
    pub seq: u64,
    pub prev: Cow<'a, str>,
    pub key: Option<String>,
    pub format: Option<u64>,
}

/// The members of the common records, side by side. Reading them through `Event` would buffer each
/// line twice, for its tag and for its flattened attempt.
#[derive(Deserialize)]
struct Members<'a> {
    seq: u64,
    time: Timestamp,
    job: Id,
    #[serde(borrow)]
    event: Cow<'a, str>,
    #[serde(borrow)]
    prev: Cow<'a, str>,
    key: Option<String>,
    format: Option<u64>,
    count: Option<u64>,
    last: Option<Timestamp>,
    reason: Option<Reason>,
    host: Option<String>,
    address: Option<IpAddr>,
    port: Option<u16>,
    protocol: Option<String>,
    pid: Option<u32>,
    command: Option<String>,
    method: Option<String>,
    path: Option<String>,
    check: Option<Check>,
    detail: Option<String>,
    #[serde(default)]
    inbound: bool,
    #[serde(default)]
    unlisted: bool,
    #[serde(default)]
    reduced: bool,
}

pub fn decode(line: &[u8]) -> Option<(Frame<'_>, Record)> {
    let line = str::from_utf8(line).ok()?;
    let members: Members = serde_json::from_str(line).ok()?;
    let Members { seq, time, job, prev, key, format, count, last, reduced, .. } = members;
    let Members { reason, host, address, port, protocol, pid, command, method, path, .. } = members;
    let Members { check, detail, inbound, unlisted, .. } = members;
    let attempt = Attempt {
        reason,
        host,
        address,
        port,
        protocol,
        pid,
        command,
        method,
        path,
        check,
        detail,
        inbound,
        unlisted,
    };
    let event = match &*members.event {
        "allow" => Event::Allow(Counted { count: count?, attempt, last, reduced }),
        "deny" => Event::Deny(Counted { count: count?, attempt, last, reduced }),
        "checkpoint" => Event::Checkpoint,
        _ => serde_json::from_str(line).ok()?,
    };
    Some((Frame { seq, prev, key, format }, Record { time, job, event }))
}

/// Whether these bytes could be the beginning of a line. After a power cut, zeros may follow it.
pub fn is_fragment(bytes: &[u8]) -> bool {
    let written = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let parsed = serde_json::from_slice::<serde::de::IgnoredAny>(written);
    written.first().is_none_or(|&first| first == b'{') && parsed.err().is_none_or(|error| error.is_eof())
}
