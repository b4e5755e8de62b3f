//! Taking secrets out of text that goes in the log.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::{Vault, shape};

const REDACTED: &str = "[redacted]";
/// A shorter value of the job's own is too likely to be an ordinary word.
const SHORTEST_KNOWN: usize = 6;

/// A path, a host name or a command, without the parts that hold a key of a known format, a URL's
/// password, or a token-like value under a credential's name.
pub fn redact(text: &str) -> Cow<'_, str> {
    if text.len() < 12 {
        return text.into();
    }
    let mut text = Cow::Borrowed(text);
    if memchr::memchr2(b'=', b'@', text.as_bytes()).is_some() {
        text = without_pieces(text, char::is_whitespace, |piece| shape::url_logins(piece).next().is_some());
        text = without_pieces(text, is_separator, |piece| shape::assigned_secrets(piece).next().is_some());
    }
    without_all(text, holds_key)
}

impl Vault {
    /// As [`redact`], and also without this job's real, minted and accepted values.
    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let text = redact(text);
        let entries = self.0.entries.iter().flat_map(|entry| [entry.real(), &entry.token]);
        let accepted = self.0.accepted.iter().map(String::as_str).filter(|value| !is_address(value));
        let known = entries.chain(accepted);
        known.filter(|value| value.len() >= SHORTEST_KNOWN).fold(text, |text, value| {
            without_all(text, |piece| {
                piece.len() >= value.len() && {
                    let piece: Cow<'_, [u8]> = percent_decode_str(piece).into();
                    piece.windows(value.len()).any(|part| part.eq_ignore_ascii_case(value.as_bytes()))
                }
            })
        })
    }
}

/// A variable may be accepted for its name alone, and hold a host that the log must still show.
fn is_address(value: &str) -> bool {
    value.contains('.')
        && value.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-'))
        && !value.split(['.', '-']).any(|word| shape::values::is_random(word.as_bytes()))
}

fn holds_key(text: &str) -> bool {
    // Host names arrive in lower case, which loses nothing of a key that is all capitals.
    shape::first_key(text.as_bytes()).is_some()
        || (text.contains("akia") && shape::first_key(text.to_ascii_uppercase().as_bytes()).is_some())
}

fn is_separator(c: char) -> bool {
    c == '/' || c.is_whitespace()
}

/// Removes as little as will do: a label, else a segment, else everything.
fn without_all(mut text: Cow<'_, str>, is_secret: impl Fn(&str) -> bool) -> Cow<'_, str> {
    if !is_secret(&text) {
        return text;
    }
    // A dotted key would leave its later parts behind, so labels are tried only in a host's name.
    if !text.bytes().any(|byte| byte == b'/' || byte.is_ascii_uppercase()) {
        text = without_pieces(text, |c| c == '.' || c.is_whitespace(), &is_secret);
    }
    text = without_pieces(text, is_separator, &is_secret);
    if is_secret(&text) { REDACTED.into() } else { text }
}

fn without_pieces(
    text: Cow<'_, str>,
    splits: fn(char) -> bool,
    is_secret: impl Fn(&str) -> bool,
) -> Cow<'_, str> {
    if !text.split(splits).any(&is_secret) {
        return text;
    }
    let mut clean = String::new();
    for piece in text.split_inclusive(splits) {
        let bare = piece.trim_end_matches(splits);
        clean.push_str(if is_secret(bare) { REDACTED } else { bare });
        clean.push_str(&piece[bare.len()..]);
    }
    clean.into()
}
