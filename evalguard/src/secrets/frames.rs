//! Streams of length-prefixed messages, taken apart into their framing and their payload.

use std::borrow::Cow;
use std::mem;

use super::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    WebSocket,
    /// gRPC and Connect: a flag byte and a length.
    Grpc,
    /// Amazon's event stream: a length that counts itself.
    EventStream,
}

pub enum Piece<'a> {
    /// A frame's header, or a whole WebSocket control frame.
    Framing(Vec<u8>),
    /// Unmasked.
    Payload { bytes: Cow<'a, [u8]>, ends_message: bool },
}

pub struct Frames {
    framing: Framing,
    header: Vec<u8>,
    frame: Option<Frame>,
}

struct Frame {
    left: u64,
    is_final: bool,
    /// Turned so that its first byte is for the next byte of payload.
    mask: Option<[u8; 4]>,
}

impl Frames {
    pub fn new(framing: Framing) -> Self {
        Self { framing, header: Vec::new(), frame: None }
    }

    /// Takes the next piece from the front of `input`. `None` once it needs more.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Piece<'a>>, Refusal> {
        let Some(frame) = &mut self.frame else { return self.next_header(input) };
        if input.is_empty() && frame.left > 0 {
            return Ok(None);
        }
        let (taken, rest) = input.split_at(frame.left.min(input.len() as u64) as usize);
        *input = rest;
        frame.left -= taken.len() as u64;
        let mut bytes = Cow::Borrowed(taken);
        if let Some(mask) = &mut frame.mask {
            bytes = taken.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect();
            mask.rotate_left(taken.len() % 4);
        }
        let ends_message = frame.left == 0 && frame.is_final;
        if frame.left == 0 {
            self.frame = None;
        }
        Ok(Some(Piece::Payload { bytes, ends_message }))
    }

    /// Whether no frame's payload is under way.
    pub fn is_between(&self) -> bool {
        self.frame.is_none()
    }

    /// A header that the stream ended in.
    pub fn unfinished(&mut self) -> Vec<u8> {
        mem::take(&mut self.header)
    }

    fn next_header(&mut self, input: &mut &[u8]) -> Result<Option<Piece<'static>>, Refusal> {
        while self.header.len() < self.header_length() {
            let Some((&byte, rest)) = input.split_first() else { return Ok(None) };
            if self.header.is_empty() {
                self.check_first(byte)?;
            }
            self.header.push(byte);
            *input = rest;
        }
        let header = mem::take(&mut self.header);
        let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
        let whole = |left| Some(Frame { left, is_final: true, mask: None });
        self.frame = match self.framing {
            Framing::Grpc => whole(number(&header[1..])),
            Framing::EventStream => whole(number(&header).saturating_sub(4)),
            Framing::WebSocket if header[0] & 0x08 != 0 => None,
            Framing::WebSocket => Some(Frame {
                left: match header[1] & 0x7f {
                    126 => number(&header[2..4]),
                    127 => number(&header[2..10]),
                    short => short.into(),
                },
                is_final: header[0] & 0x80 != 0,
                mask: header.last_chunk().copied().filter(|_| header[1] & 0x80 != 0),
            }),
        };
        Ok(Some(Piece::Framing(header)))
    }

    /// No header that passes starts with a byte of text, so none can continue a word.
    fn check_first(&self, byte: u8) -> Result<(), Refusal> {
        let kind = match self.framing {
            _ if (0x20..0x80).contains(&byte) && self.framing != Framing::WebSocket => "malformed",
            Framing::Grpc if byte & 1 != 0 => "compressed",
            Framing::WebSocket if byte & 0x70 != 0 => "compressed",
            _ => return Ok(()),
        };
        Err(Refusal::credential(format!("a {kind} message cannot be checked for credentials")))
    }

    /// As far as the bytes so far tell.
    fn header_length(&self) -> usize {
        match (self.framing, &self.header[..]) {
            (Framing::Grpc, _) => 5,
            (Framing::EventStream, _) => 4,
            (Framing::WebSocket, &[first, second, ..]) => {
                let mask = if second & 0x80 != 0 { 4 } else { 0 };
                let more = match second & 0x7f {
                    length if first & 0x08 != 0 => length.into(),
                    126 => 2,
                    127 => 8,
                    _ => 0,
                };
                2 + mask + more
            }
            (Framing::WebSocket, _) => 2,
        }
    }
}
