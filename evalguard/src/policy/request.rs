//! Judges one HTTP request by a host's `methods` and `paths`.
//!
//! The request goes upstream as it was written, and servers differ in how they decode and normalize
//! a path. So nothing is normalized here: a path matches only if every such reading stays inside
//! the prefix.

use std::borrow::Cow;

use evalguard_common::Reason;
use percent_encoding::percent_decode_str;

use super::{Check, CredentialMode, Host, HostName, Policy};

/// What an unlisted host gets under `open_web` and `observe`, for each check.
static UNLISTED: [Host; 3] = [unlisted(Check::Address), unlisted(Check::Name), unlisted(Check::Request)];

const fn unlisted(check: Check) -> Host {
    Host {
        ports: Vec::new(),
        check,
        methods: Vec::new(),
        paths: Vec::new(),
        private: Vec::new(),
        credentials: CredentialMode::Minted,
        refuse_hosted_tools: false,
    }
}

impl Policy {
    /// The entry that admits this request. `raw_path` is as on the wire; a query is ignored.
    pub fn judge_request(
        &self,
        host: &HostName,
        port: u16,
        method: &str,
        raw_path: &str,
    ) -> Result<&Host, Reason> {
        let path = raw_path.split_once('?').map_or(raw_path, |(path, _)| path);
        let (mut method_known, mut path_known, mut listed) = (false, false, false);
        for entry in self.entries(host).iter().filter(|entry| entry.ports.contains(&port)) {
            let (method_fits, path_fits) = (entry.admits_method(method), entry.admits_path(path));
            if method_fits && path_fits {
                return Ok(entry);
            }
            (method_known, path_known, listed) = (method_known || method_fits, path_known || path_fits, true);
        }
        if listed {
            return Err(if method_known && !path_known { Reason::Path } else { Reason::Method });
        }
        self.check_for(host, port).map(|check| &UNLISTED[check as usize])
    }
}

impl Host {
    pub(super) fn admits_method(&self, method: &str) -> bool {
        self.methods.is_empty() || self.methods.iter().any(|listed| listed == method)
    }

    pub(super) fn admits_path(&self, path: &str) -> bool {
        self.paths.is_empty()
            || (self.paths.iter().any(|prefix| is_under(prefix, path)) && !is_ambiguous(path))
    }
}

fn is_under(prefix: &str, path: &str) -> bool {
    let (prefix, exact) = prefix.strip_suffix('$').map_or((prefix, false), |prefix| (prefix, true));
    let mut wanted = prefix.split_terminator('/').peekable();
    let mut given = path.split_terminator('/');
    while let Some(pattern) = wanted.next() {
        let Some(segment) = given.next() else { return false };
        let fits = match pattern.strip_prefix('*') {
            // Anything may follow a prefix, so it does not matter where a server ends its last segment.
            Some("") if !exact && wanted.peek().is_none() => !segment.is_empty(),
            Some("") => is_one_segment(segment),
            Some(verb) => segment.strip_suffix(verb).is_some_and(|resource| {
                is_one_segment(resource) && !percent_decode_str(resource).any(|byte| byte == b':')
            }),
            None => pattern == segment || is_respelling(pattern, segment),
        };
        if !fits {
            return false;
        }
    }
    !exact || given.next().is_none()
}

fn is_one_segment(segment: &str) -> bool {
    !segment.is_empty() && !percent_decode_str(segment).any(|byte| matches!(byte, b'/' | b';' | b'?' | b'#'))
}

/// Clients differ in which punctuation they encode. None encodes a letter or a digit.
fn is_respelling(pattern: &str, segment: &str) -> bool {
    percent_decode_str(pattern).eq(percent_decode_str(segment))
        && segment
            .split('%')
            .skip(1)
            .all(|rest| escaped_byte(rest).is_some_and(|b| !b.is_ascii_alphanumeric()))
}

/// The byte that the text after a `%` stands for.
fn escaped_byte(rest: &str) -> Option<u8> {
    let mut byte = [0];
    hex::decode_to_slice(rest.get(..2)?, &mut byte).ok().map(|()| byte[0])
}

/// Whether some server could read the path as leading somewhere other than where it seems to.
pub(super) fn is_ambiguous(path: &str) -> bool {
    let Some(path) = path.strip_prefix('/').filter(|path| !path.contains('#')) else { return true };
    let decoded = if path.contains('%') {
        // Bytes that are not UTF-8 include the overlong spellings of `.` and `/`.
        let Ok(decoded) = percent_decode_str(path).decode_utf8() else { return true };
        let malformed = path.split('%').skip(1).any(|rest| escaped_byte(rest).is_none());
        let decodes_again = |rest: &str| escaped_byte(rest).is_some() || rest.starts_with(['u', 'U']);
        if malformed || decoded.split('%').skip(1).any(decodes_again) {
            return true;
        }
        decoded
    } else {
        Cow::Borrowed(path)
    };
    decoded.contains(|c: char| c.is_control() || c == '\\' || folds_to_syntax(c))
        || decoded.split_terminator('/').any(is_hollow)
}

/// Characters that Unicode normalization, or a Windows code page, turns into `.`, `/`, `\`, `%` or `;`.
fn folds_to_syntax(c: char) -> bool {
    !c.is_ascii() && "\u{37e}․‥…⁄∕∖︙︰﹒﹔﹨﹪％．／；＼".contains(c)
}

/// An empty or dot segment, also once a server has dropped its parameters or padding.
fn is_hollow(segment: &str) -> bool {
    let mut name = segment.chars().take_while(|c| !matches!(c, ';' | '?' | '#'));
    name.all(|c| c == '.' || c.is_whitespace() || (c == '+' && segment.starts_with('.')))
}
