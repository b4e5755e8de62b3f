//! Values that look like credentials without having any vendor's format.

use super::names::Strength;

/// What clients send when a server wants no key. Compared without case or punctuation.
const PLACEHOLDERS: &[&str] = &[
    "",
    "anonymous",
    "bearer",
    "dummy",
    "dummyapikey",
    "dummykey",
    "dummytoken",
    "empty",
    "fake",
    "fakekey",
    "false",
    "ignored",
    "lmstudio",
    "na",
    "nil",
    "noapikey",
    "nokey",
    "nokeyrequired",
    "none",
    "notneeded",
    "notrequired",
    "notset",
    "notused",
    "null",
    "ollama",
    "placeholder",
    "redacted",
    "skdummy",
    "sknokeyrequired",
    "undefined",
    "unset",
    "unused",
];

pub fn is_placeholder(value: &[u8]) -> bool {
    let letters = || value.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase);
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" -_./*<>".contains(byte);
    value.len() <= 24
        && value.iter().all(is_plain)
        && (letters().all(|byte| byte == b'x') || PLACEHOLDERS.iter().any(|word| letters().eq(word.bytes())))
}

/// Whether a run of letters and digits looks generated, not written.
pub fn is_random(word: &[u8]) -> bool {
    if word.len() < 8 {
        return false;
    }
    let count = |is: fn(&u8) -> bool| word.iter().filter(|byte| is(byte)).count();
    let (digits, capitals) = (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase));
    let switches =
        word.windows(2).filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit()).count();
    let is_mixed = capitals > 0 && capitals + digits < word.len();
    let is_camel_case = is_mixed && capitals * 4 <= word.len() && digits == 0;
    switches >= 2
        || (word.len() >= 12 && digits >= 3)
        || (is_mixed && capitals * 3 >= word.len())
        || (word.len() >= 20 && !is_camel_case)
}

/// Whether a value under a name of this strength is taken for a credential.
pub fn is_token_like(value: &[u8], strength: Strength) -> bool {
    if value.len() < 10 || is_placeholder(value) {
        return false;
    }
    let value = value.strip_prefix(b"Bearer ").unwrap_or(value);
    if !value.iter().all(u8::is_ascii_graphic) || is_location(value) {
        return false;
    }
    let has_random_word = || value.split(|byte| !byte.is_ascii_alphanumeric()).any(is_random);
    let often = |is: fn(&u8) -> bool| value.iter().filter(|byte| is(byte)).count() >= 4;
    let is_jumble = || {
        value.len() >= 20
            && often(u8::is_ascii_digit)
            && often(u8::is_ascii_uppercase)
            && often(u8::is_ascii_lowercase)
    };
    match strength {
        Strength::Weak => value.len() >= 12 && !is_file_name(value) && (has_random_word() || is_jumble()),
        Strength::Strong => {
            value.len() >= 16
                || (value.iter().any(u8::is_ascii_digit) && value.iter().any(u8::is_ascii_alphabetic))
                || has_random_word()
        }
    }
}

/// A URL or a path. One base64 key in 64 starts with a slash too, but not with a word after it.
fn is_location(value: &[u8]) -> bool {
    let is_directory = |name: &[u8]| name.len() <= 16 && !name.iter().skip(1).any(u8::is_ascii_uppercase);
    let is_path = |rest: &[u8]| rest.split(|&byte| byte == b'/').next().is_some_and(is_directory);
    [&b"./"[..], b"../", b"~/"].iter().any(|start| value.starts_with(start))
        || value.strip_prefix(b"/").is_some_and(is_path)
        || value.windows(3).take(24).any(|three| three == b"://")
}

/// Such as the key of an object in a bucket.
fn is_file_name(value: &[u8]) -> bool {
    let Some(dot) = value.iter().rposition(|&byte| byte == b'.') else { return false };
    let extension = &value[dot + 1..];
    (2..=11).contains(&extension.len())
        && extension.iter().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
        && extension.iter().filter(|byte| byte.is_ascii_digit()).count() <= 1
}
