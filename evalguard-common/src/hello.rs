//! A streaming reader for what a TLS client sends (RFC 8446, sections 4.1.2 and 5.1).
//!
//! It holds no bytes but the server name, so its findings are the same however the stream is split
//! over writes, segments and records. It goes on after the first ClientHello, because a server that
//! asks for a retry reads a second one, and some take the name from that.

use bytemuck::{Pod, Zeroable};

/// A server name in lower case, without a trailing dot, padded with zeros.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Name(pub [u8; 256]);

impl Default for Name {
    fn default() -> Self {
        Self([0; 256])
    }
}

impl Name {
    /// Up to its padding.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

const MAX_HELLO: u32 = 1 << 16;
const RECORD_HEADER: u32 = 5;
const CHANGE_CIPHER_SPEC: u8 = 20;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;

/// The start of SHA-256("HelloRetryRequest"), which stands in a retry request's `random`.
const RETRY_RANDOM: [u8; 4] = [0xcf, 0x21, 0xad, 0x74];

/// How many of a server's first bytes [`is_final_server_hello`] needs.
pub const SERVER_PREFIX: usize = 15;

/// Whether a server's first bytes are a ServerHello after which no ClientHello can follow.
#[inline(always)]
pub fn is_final_server_hello(first: &[u8; SERVER_PREFIX]) -> bool {
    let [kind, _, _, high, low, message, _, _, _, _, _, a, b, c, d] = *first;
    let within_one_record = u16::from_be_bytes([high, low]) >= 10;
    let retry = u32::from_ne_bytes([a, b, c, d]) == u32::from_ne_bytes(RETRY_RANDOM);
    kind == HANDSHAKE && message == 2 && within_one_record && !retry
}

#[must_use]
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Nothing,
    /// The name is complete, and the hello goes on. These bytes may pass only if it is allowed.
    Name,
    /// A hello is complete, and so is its name. These bytes may pass only if that is allowed.
    Hello,
    /// After a whole hello, the stream is no longer TLS: no server reads another hello from it.
    End,
    /// Not TLS, a malformed hello, or one without exactly one name.
    Refuse,
}

// The fields of a ClientHello that are read. What lies between them is skipped.
const MESSAGE_TYPE: u32 = 0;
const MESSAGE_LENGTH: u32 = 1;
const SESSION_LENGTH: u32 = 2;
const SUITES_LENGTH: u32 = 3;
const COMPRESSION_LENGTH: u32 = 4;
const EXTENSIONS_LENGTH: u32 = 5;
/// An extension's type and length.
const EXTENSION: u32 = 6;
const LIST_LENGTH: u32 = 7;
/// A server name's type and length.
const NAME_HEADER: u32 = 8;
const NAME: u32 = 9;

/// All zeros is the start of a stream.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Reader {
    /// Bytes of the record's header read so far.
    header: u32,
    record_kind: u32,
    record_left: u32,
    message_left: u32,
    /// Handshake bytes to pass over before `field`.
    gap: u32,
    field: u32,
    /// Bytes of `field` read so far, and their value.
    filled: u32,
    value: u32,
    /// The length that the next field of the name extension must state.
    expected: u32,
    named: u32,
    hellos: u32,
}

impl Reader {
    /// Whether a whole hello has been read.
    #[inline(always)]
    pub fn has_hello(&self) -> bool {
        self.hellos != 0
    }

    /// Consumes the next bytes, at least one of the `available` and at most all, and returns how
    /// many. `peek` gives the four at an offset, first byte highest; those past the end are ignored.
    #[inline(always)]
    pub fn step(&mut self, available: u32, peek: impl FnOnce(u32) -> u32, name: &mut Name) -> (u32, Finding) {
        if self.header < RECORD_HEADER {
            return (1, self.read_header((peek(0) >> 24) as u8));
        }
        let mut taken = available.min(self.record_left);
        let mut finding = Finding::Nothing;
        if self.record_kind == u32::from(HANDSHAKE) {
            let in_body = self.field > MESSAGE_LENGTH;
            let room = if in_body { taken.min(self.message_left) } else { taken };
            let skipped = room.min(self.gap);
            let count = (room - skipped).min(self.width().wrapping_sub(self.filled)).min(4);
            self.gap -= skipped;
            taken = skipped + count;
            if in_body {
                self.message_left -= taken;
            }
            if count != 0 {
                finding = self.read_field(peek(skipped), count, name);
            }
            if in_body && self.message_left == 0 && finding != Finding::Refuse {
                finding = self.finish();
            }
        }
        self.record_left -= taken;
        if self.record_left == 0 {
            self.header = 0;
        }
        (taken, finding)
    }

    /// Consumes `bytes` up to the first finding. Returns how many were consumed.
    pub fn read(&mut self, bytes: &[u8], name: &mut Name) -> (usize, Finding) {
        let mut at = 0;
        while at < bytes.len() {
            let byte = |offset: u32| bytes.get(at + offset as usize).copied().unwrap_or_default();
            let peek = |offset| u32::from_be_bytes([0, 1, 2, 3].map(|next| byte(offset + next)));
            let available = u32::try_from(bytes.len() - at).unwrap_or(u32::MAX);
            let (taken, finding) = self.step(available, peek, name);
            at += taken as usize;
            if finding != Finding::Nothing {
                return (at, finding);
            }
        }
        (at, Finding::Nothing)
    }

    #[inline(always)]
    fn read_header(&mut self, byte: u8) -> Finding {
        self.header += 1;
        match self.header {
            1 => {
                self.record_kind = byte.into();
                let between_hellos = self.has_hello() && self.field == MESSAGE_TYPE;
                match byte {
                    HANDSHAKE => {}
                    _ if !between_hellos => return Finding::Refuse,
                    CHANGE_CIPHER_SPEC..=APPLICATION_DATA => {}
                    _ => return Finding::End,
                }
            }
            2 if byte != 3 && !self.has_hello() => return Finding::Refuse,
            4 => self.record_left = u32::from(byte) << 8,
            5 => {
                self.record_left |= u32::from(byte);
                if self.record_left == 0 {
                    self.header = 0;
                }
            }
            _ => {}
        }
        Finding::Nothing
    }

    #[inline(always)]
    fn width(&self) -> u32 {
        // One hex digit a field, from the right.
        const WIDTHS: u64 = 0x3_2421_2131;
        if self.field == NAME { self.expected } else { (WIDTHS >> ((self.field & 15) * 4) & 15) as u32 }
    }

    /// Takes the first `count` bytes of `word`.
    #[inline(always)]
    fn read_field(&mut self, word: u32, count: u32, name: &mut Name) -> Finding {
        if self.field == NAME {
            return self.read_name(word, count, name);
        }
        self.value = ((u64::from(self.value) << 32 | u64::from(word)) << (8 * count) >> 32) as u32;
        self.filled += count;
        if self.filled < self.width() {
            return Finding::Nothing;
        }
        let value = core::mem::take(&mut self.value);
        self.filled = 0;
        let field = self.field;
        self.field += 1;
        let valid = match field {
            MESSAGE_TYPE => value == 1,
            MESSAGE_LENGTH => {
                // The version and the random come first.
                (self.message_left, self.gap, self.named) = (value, 34, 0);
                (1..=MAX_HELLO).contains(&value)
            }
            SESSION_LENGTH | SUITES_LENGTH | COMPRESSION_LENGTH => {
                self.gap = value;
                true
            }
            EXTENSIONS_LENGTH => value == self.message_left,
            EXTENSION if value >> 16 != 0 => {
                (self.field, self.gap) = (EXTENSION, value & 0xffff);
                true
            }
            EXTENSION => {
                self.expected = value.wrapping_sub(2);
                self.named == 0
            }
            LIST_LENGTH => value == core::mem::replace(&mut self.expected, value.wrapping_sub(3)),
            _ => {
                debug_assert_eq!(field, NAME_HEADER);
                *name = Name::default();
                // One entry, of type 0, fills the list.
                value == self.expected && (1..=254).contains(&value)
            }
        };
        if valid { Finding::Nothing } else { Finding::Refuse }
    }

    #[inline(always)]
    fn read_name(&mut self, word: u32, count: u32, name: &mut Name) -> Finding {
        for (offset, byte) in (0..count).zip(word.to_be_bytes()) {
            // A zero would pass for padding.
            name.0[usize::from((self.filled + offset) as u8)] =
                if byte == 0 { b'?' } else { byte.to_ascii_lowercase() };
        }
        self.filled += count;
        if self.filled != self.expected {
            return Finding::Nothing;
        }
        let last = &mut name.0[usize::from(self.filled.wrapping_sub(1) as u8)];
        if *last == b'.' {
            *last = 0;
        }
        (self.field, self.filled, self.named) = (EXTENSION, 0, 1);
        Finding::Name
    }

    /// The hello's last byte has been read.
    #[inline(always)]
    fn finish(&mut self) -> Finding {
        if self.field != EXTENSION || self.filled | self.gap != 0 || self.named == 0 {
            return Finding::Refuse;
        }
        (self.field, self.hellos) = (MESSAGE_TYPE, 1);
        Finding::Hello
    }
}

#[cfg(test)]
mod tests;
