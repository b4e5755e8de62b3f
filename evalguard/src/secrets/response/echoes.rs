//! Finding a real credential in what a host sends back, however the host has spelled it.

use std::fmt::Write;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use regex::bytes::{Regex, RegexBuilder};

use crate::secrets::Refusal;

/// Takes the place of each byte of an echo. Lengths stay true, and so does base64.
const MASK: u8 = b'x';
/// A shorter value is sought only as it stands: its encodings would turn up in any text.
const SHORTEST_ENCODED: usize = 6;

pub struct Echoes {
    pattern: Regex,
    /// The bytes that an echo can be made of.
    alphabet: [bool; 256],
    shortest: usize,
    reach: usize,
}

impl Echoes {
    pub fn new<'a>(values: impl Iterator<Item = &'a str>) -> Result<Self, Refusal> {
        let mut alphabet: [bool; 256] = std::array::from_fn(|byte| {
            (byte as u8).is_ascii_alphanumeric() || b"-_.~+/=%\\&#;".contains(&(byte as u8))
        });
        let mut spellings = Vec::new();
        let (mut shortest, mut longest) = (usize::MAX, 0);
        for value in values {
            (shortest, longest) = (shortest.min(value.len()), longest.max(value.len()));
            value.bytes().for_each(|byte| alphabet[usize::from(byte)] = true);
            spellings.push(value.bytes().map(any_escape).collect());
            if value.len() >= SHORTEST_ENCODED {
                let recased = [value.to_ascii_lowercase(), value.to_ascii_uppercase()];
                spellings.extend(recased.iter().map(|text| regex::escape(text)));
                spellings.extend([hex::encode(value), hex::encode_upper(value)]);
                spellings.extend((0..3).map(|offset| in_base64(value, offset)));
            }
        }
        // The error would quote the pattern, so it is dropped.
        let pattern = RegexBuilder::new(&spellings.join("|")).unicode(false).size_limit(1 << 28).build();
        let pattern =
            pattern.map_err(|_| Refusal::credential("the credentials are too long to be sought"))?;
        // No escape is longer than six bytes. Rounded, so as not to tell a credential's length.
        Ok(Self { pattern, alphabet, shortest, reach: (8 * longest).next_multiple_of(2048) })
    }

    /// No echo is longer.
    pub fn reach(&self) -> usize {
        self.reach
    }

    pub fn occur_in(&self, text: &[u8]) -> bool {
        text.len() >= self.shortest && self.pattern.is_match(text)
    }

    /// `text` with its echoes masked, if it has any.
    pub fn masked(&self, text: &[u8]) -> Option<Vec<u8>> {
        self.occur_in(text).then(|| {
            let mut masked = text.to_vec();
            self.pattern.find_iter(text).for_each(|echo| masked[echo.range()].fill(MASK));
            masked
        })
    }
}

/// A pattern for one character: as it is, or escaped for a URL, for JSON or for HTML.
fn any_escape(byte: u8) -> String {
    let mut pattern = format!(r"(?:\x{byte:02x}|%(?i:{byte:02x})|\\u00(?i:{byte:02x})");
    if !byte.is_ascii_alphanumeric() {
        let _ =
            write!(pattern, r"|\\{{1,3}}\x{byte:02x}|%25(?i:{byte:02x})|&\#0?{byte};|&\#(?i:x{byte:02x});");
    }
    pattern.push_str(match byte {
        b' ' => r"|\+)",
        b'&' => "|&amp;)",
        b'<' => "|&lt;)",
        b'>' => "|&gt;)",
        b'"' => "|&quot;)",
        _ => ")",
    });
    pattern
}

/// A pattern for the base64 characters that `value` alone decides, when it starts `offset` bytes
/// into a group of three.
fn in_base64(value: &str, offset: usize) -> String {
    let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], value.as_bytes()].concat());
    let decided = &encoded[(offset * 8).div_ceil(6)..(offset + value.len()) * 8 / 6];
    let spell = |c: char| match c {
        '+' => format!("(?:-|{})", any_escape(b'+')),
        '/' => format!("(?:_|{})", any_escape(b'/')),
        _ => c.to_string(),
    };
    decided.chars().map(spell).collect()
}

/// Masks the echoes in a stream.
///
/// It holds back the last word of a chunk, which the next could complete. An event or a line ends
/// in a byte that no echo holds, so it is never delayed. Holding back only what matches the start
/// of a credential would let a job time its guesses, and so spell the credential out.
pub struct Masker {
    echoes: Arc<Echoes>,
    held: Bytes,
    has_masked: bool,
}

impl Masker {
    pub fn new(echoes: Arc<Echoes>) -> Self {
        Self { echoes, held: Bytes::new(), has_masked: false }
    }

    pub fn echoes(&self) -> &Arc<Echoes> {
        &self.echoes
    }

    pub fn has_masked(&self) -> bool {
        self.has_masked
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// The bytes that are now safe. With `is_last`, all of them.
    pub fn push(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        let mut text = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        if let Some(masked) = self.echoes.masked(&text) {
            self.has_masked = true;
            text = masked.into();
        }
        let reach = if is_last { 0 } else { self.echoes.reach };
        let word = text.iter().rev().take(reach).take_while(|&&byte| self.echoes.alphabet[usize::from(byte)]);
        let safe = text.len() - word.count();
        self.held = Bytes::copy_from_slice(&text[safe..]);
        text.truncate(safe);
        text
    }
}
