//! What must hold of each hand-written parser, for any input.
//!
//! `fuzz/run` gives each target to libFuzzer. `cargo test` runs it on its seeds and on a few fixed
//! mutations of them. An input that once failed belongs among the seeds.

mod dns;
mod files;
mod gateway;
mod hello;
mod job;
mod log;
mod node;
mod policy;
mod requests;
mod responses;

pub struct Target {
    pub name: &'static str,
    /// Panics if an invariant is broken. `None` if the input was turned away before the last of them.
    pub check: fn(&[u8]) -> Option<()>,
    pub seeds: fn() -> Seeds,
}

pub type Seeds = Vec<Vec<u8>>;

macro_rules! targets {
    ($($module:ident::{$($name:ident: $seeds:ident),*})*) => {
        pub static TARGETS: &[Target] =
            &[$($(Target { name: stringify!($name), check: $module::$name, seeds: $module::$seeds },)*)*];

        #[cfg(test)]
        mod holds {
            $($(#[test]
            fn $name() {
                crate::smoke::run(crate::$module::$name, &crate::$module::$seeds());
            })*)*
        }
    };
}

targets! {
    hello::{client_hello: hellos}
    gateway::{greeting: heads, http_head: heads, request_host: hosts, site: sites}
    dns::{dns_query: queries, hosts_file: hosts_files}
    requests::{
        request_head: heads, json_body: json_bodies, form_body: form_bodies, multipart_body: parts,
        gzip_body: gzip_bodies, websocket_message: json_bodies, redaction: paths
    }
    responses::{
        plain_echo: texts, framed_echo: streams, gzip_echo: archives, byte_range: ranges, issued_value: issuers
    }
    files::{dotenv: dotenvs, yaml: manifests, aws_profile: profiles, certificate: certificates}
    policy::{policy_text: policies, policy_target: urls}
    log::{log_chain: logs, report: events, draft: events}
    node::{
        nri_frames: frames, runc_arguments: arguments, mountinfo: mount_points, netlink: messages,
        sudoers: rules, doas: rules, accounts: entries, process_status: process_names, label_pattern: patterns
    }
}

fn seeds(texts: &[&str]) -> Seeds {
    texts.iter().map(|&text| text.into()).collect()
}

/// The sizes of pieces to cut an input into: bytes, and one that changes with the input.
fn piece_sizes(input: &[u8]) -> [usize; 2] {
    [1, 2 + input.len() % 23]
}

fn holds(bytes: impl AsRef<[u8]>, text: &str) -> bool {
    memchr::memmem::find(bytes.as_ref(), text.as_bytes()).is_some()
}

/// Nothing in it moves a terminal's cursor, but for newlines, or reorders its text.
#[track_caller]
fn assert_inert(text: &str) {
    let is_active = |c: char| {
        (c.is_control() && c != '\n')
            || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    assert!(!text.contains(is_active), "{text:?}");
}

/// The same text as Windows saves it, unless it has a mark or a carriage return of its own.
fn as_on_windows(text: &str) -> Option<String> {
    (!text.contains(['\r', '\u{feff}'])).then(|| format!("\u{feff}{}", text.replace('\n', "\r\n")))
}

#[cfg(test)]
mod smoke {
    const MUTATIONS: usize = 100;

    pub fn run(check: fn(&[u8]) -> Option<()>, seeds: &[Vec<u8>]) {
        let checked = |input: &[u8]| {
            let outcome = std::panic::catch_unwind(|| check(input));
            outcome.unwrap_or_else(|_| panic!("on b\"{}\"", input.escape_ascii()))
        };
        assert!(seeds.iter().filter_map(|seed| checked(seed)).count() > 0, "no seed reaches the invariants");
        let mut random = fastrand::Rng::with_seed(1);
        for (seed, other) in seeds.iter().cycle().zip(seeds.iter().rev().cycle()).take(MUTATIONS) {
            let (mut input, at, from) =
                (seed.clone(), random.usize(..seed.len()), random.usize(..other.len()));
            match random.u8(..4) {
                0 => input[at] = random.u8(..),
                1 => input.truncate(at),
                2 => drop(input.remove(at)),
                _ => drop(input.splice(at..at, other[from..].iter().take(random.usize(1..16)).copied())),
            }
            checked(&input);
        }
    }
}
