//! Knowing a credential by sight: by its format, its name, or how random it looks.

pub mod names;
pub mod rules;
pub mod values;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::mint;
use rules::Rule;

/// Room for decoded text, on the stack unless it is long.
pub type Scratch = SmallVec<[u8; 256]>;

/// How many encodings, one inside another, are undone.
const LAYERS: u8 = 3;
/// No key is shorter than this in base64.
const SHORTEST_BASE64: usize = 22;
/// More base64 than this is an image or a file, and is not decoded for its words alone.
const LONGEST_BASE64: usize = 8192;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

const LOWER: u8 = 1;
const UPPER: u8 = 2;
const DIGIT: u8 = 4;

/// The kind of each letter and digit. Zero for all other bytes.
static KIND: [u8; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] = match byte as u8 {
            b'a'..=b'z' => LOWER,
            b'A'..=b'Z' => UPPER,
            b'0'..=b'9' => DIGIT,
            _ => 0,
        };
        byte += 1;
    }
    table
};

pub enum Sighting<'a> {
    /// A run of letters and digits that is no ordinary word, and so could be part of a credential.
    Word(&'a [u8]),
    Key(&'static Rule, &'a [u8]),
}

/// Reports what `text` holds, as it stands and under percent and base64 encoding.
pub fn scan(text: &[u8], seen: &mut impl FnMut(Sighting<'_>)) {
    scan_layer::<true>(text, LAYERS, false, seen);
}

/// As [`scan`], for the words alone.
pub fn words(text: &[u8], mut seen: impl FnMut(&[u8])) {
    scan_layer::<false>(text, LAYERS, false, &mut |sighting| {
        if let Sighting::Word(word) = sighting {
            seen(word);
        }
    });
}

/// The first key in `text` that has a known format.
pub fn first_key(text: &[u8]) -> Option<&'static Rule> {
    let mut first = None;
    scan(text, &mut |sighting| {
        if let Sighting::Key(rule, _) = sighting {
            first.get_or_insert(rule);
        }
    });
    first
}

/// `unaligned` text was decoded from a guessed offset, so a key in it may follow any rubbish.
fn scan_layer<const KEYS: bool>(
    text: &[u8],
    layers: u8,
    unaligned: bool,
    seen: &mut impl FnMut(Sighting<'_>),
) {
    if text.len() < 8 {
        return;
    }
    if layers > 0 && memchr::memchr(b'%', text).is_some() {
        let decoded: Scratch = percent_decode(text).collect();
        if decoded.len() < text.len() {
            return scan_layer::<KEYS>(&decoded, layers - 1, unaligned, seen);
        }
    }
    let (mut at, mut matched_to, mut decoded_to) = (0, 0, 0);
    while at < text.len() {
        if !KEYS {
            at += short_words(&text[at..]);
        }
        let start = at;
        let mut kinds = 0;
        while let Some(kind @ 1..) = text.get(at).map(|&byte| KIND[usize::from(byte)]) {
            kinds |= kind;
            at += 1;
        }
        if KEYS && kinds != 0 {
            for from in start..if unaligned { at } else { start + 1 } {
                if from >= matched_to
                    && let Some((rule, key)) = rules::at_start(&text[from..])
                {
                    matched_to = from + key.len();
                    if !mint::is_token(key) {
                        seen(Sighting::Key(rule, key));
                    }
                }
            }
        }
        let word = &text[start..at];
        if word.len() >= 16 || (word.len() >= 8 && !word[1..].iter().all(u8::is_ascii_lowercase)) {
            seen(Sighting::Word(word));
            if layers > 0 && kinds & UPPER != 0 && start >= decoded_to {
                let from = text[..start].iter().rposition(|&byte| !is_base64(byte)).map_or(0, |i| i + 1);
                decoded_to = at + text[at..].iter().take_while(|&&byte| is_base64(byte)).count();
                scan_base64::<KEYS>(&text[from..decoded_to], layers - 1, seen);
            }
        }
        at += 1;
    }
}

/// How much of the start of `text` is sure to hold no eight letters and digits in a row. It ends
/// between words. A bit stands for each byte, since a branch for each word of prose is slow.
fn short_words(text: &[u8]) -> usize {
    /// Multiplying by it moves the lowest bit of each byte into the highest byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut at = 0;
    while let Some(block) = text[at..].first_chunk::<64>() {
        let flags = block.map(|byte| u8::from(byte.is_ascii_alphanumeric()));
        let bits =
            flags.as_chunks().0.iter().rfold(0, |bits: u64, &eight| {
                bits << 8 | u64::from_le_bytes(eight).wrapping_mul(GATHER) >> 56
            });
        match [1, 2, 4].iter().fold(bits, |starts, shift| starts & starts >> shift) {
            0 => at += 64 - bits.leading_ones() as usize,
            starts => return at + starts.trailing_zeros() as usize,
        }
    }
    at
}

fn scan_base64<const KEYS: bool>(run: &[u8], layers: u8, seen: &mut impl FnMut(Sighting<'_>)) {
    if run.len() < SHORTEST_BASE64 || (!KEYS && run.len() > LONGEST_BASE64) {
        return;
    }
    for offset in 0..4 {
        let run = &run[offset..];
        let whole = if run.len() % 4 == 1 { &run[..run.len() - 1] } else { run };
        if let Some(decoded) = decode_base64(whole) {
            // Most of what looks like base64 is not, and decodes to bytes with no text in them.
            for text in decoded.split(|byte| !matches!(byte, b' '..=b'~')).filter(|text| text.len() >= 12) {
                scan_layer::<KEYS>(text, layers, true, seen);
            }
        }
    }
}

fn is_base64(byte: u8) -> bool {
    KIND[usize::from(byte)] != 0 || matches!(byte, b'+' | b'/' | b'-' | b'_')
}

/// Reads either alphabet, padded or not.
pub fn decode_base64(text: &[u8]) -> Option<Scratch> {
    let mut standard = Scratch::from_slice(text);
    for byte in &mut standard {
        *byte = match *byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        };
    }
    let mut decoded = Scratch::from_elem(0, base64::decoded_len_estimate(text.len()));
    let length = BASE64.decode_slice(&standard, &mut decoded).ok()?;
    decoded.truncate(length);
    Some(decoded)
}

/// `name=value` cut in two. A bare name has an empty value.
pub fn split_pair(pair: &[u8], separator: u8) -> (&[u8], &[u8]) {
    match pair.iter().position(|&byte| byte == separator) {
        Some(at) => (&pair[..at], &pair[at + 1..]),
        None => (pair, &[]),
    }
}

/// Each `user:password` that stands in a URL in `text`, as written.
pub fn url_logins(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split("://").skip(1).filter_map(|rest| {
        let authority = rest.split(|c: char| c.is_whitespace() || "/\"'".contains(c)).next()?;
        let (user, password) = authority.rsplit_once('@')?.0.split_once(':')?;
        (!password.is_empty()).then_some((user, password))
    })
}

/// The values in `text` that stand as `name=value` under a credential's name and look the part, as
/// in a connection string, a URL or a command line.
pub fn assigned_secrets(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || "&;?,".contains(c)).filter_map(|pair| {
        let (name, value) = pair.split_once('=')?;
        let value = value.trim_matches(['"', '\'']);
        let strength = names::field(name.as_bytes())?;
        values::is_token_like(value.as_bytes(), strength).then_some(value)
    })
}
