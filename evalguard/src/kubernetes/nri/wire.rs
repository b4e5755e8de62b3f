//! NRI's framing: two ttrpc connections, interleaved on one socket.

use anyhow::{Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};

const FRAME_HEADER: usize = 8;
const MESSAGE_HEADER: usize = 10;
/// Four times ttrpc's own limit.
const LARGEST: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// The runtime's requests, and our responses.
    Plugin = 1,
    /// Our requests, and the runtime's responses.
    Runtime = 2,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Envelope {
    pub channel: Channel,
    pub stream: u32,
    pub body: Bytes,
}

impl Envelope {
    pub fn encode(&self) -> Vec<u8> {
        const REQUEST: u8 = 1;
        const RESPONSE: u8 = 2;
        let mut bytes = Vec::new();
        bytes.put_u32(self.channel as u32);
        bytes.put_u32((MESSAGE_HEADER + self.body.len()) as u32);
        bytes.put_u32(self.body.len() as u32);
        bytes.put_u32(self.stream);
        bytes.put_slice(&[if self.channel == Channel::Runtime { REQUEST } else { RESPONSE }, 0]);
        bytes.put_slice(&self.body);
        bytes
    }
}

/// A frame may hold part of a message, or several.
#[derive(Default)]
pub struct Decoder {
    /// What has been read from the socket.
    pub input: BytesMut,
    plugin: BytesMut,
    runtime: BytesMut,
}

impl Decoder {
    pub fn take(&mut self) -> Result<Option<Envelope>> {
        while let Some(mut frame) = split(&mut self.input, FRAME_HEADER, 4)? {
            let channel = match frame.get_u32() {
                1 => &mut self.plugin,
                2 => &mut self.runtime,
                other => bail!("the runtime wrote on the unknown connection {other}"),
            };
            channel.put_slice(&frame[4..]);
        }
        for (channel, bytes) in [(Channel::Runtime, &mut self.runtime), (Channel::Plugin, &mut self.plugin)] {
            if let Some(message) = split(bytes, MESSAGE_HEADER, 0)? {
                let (stream, body) = ((&message[4..]).get_u32(), message.slice(MESSAGE_HEADER..));
                return Ok(Some(Envelope { channel, stream, body }));
            }
        }
        Ok(None)
    }
}

/// Takes a header, which gives its body's length at `length_at`, and that body, once both are there.
fn split(bytes: &mut BytesMut, header: usize, length_at: usize) -> Result<Option<Bytes>> {
    let Some(mut length) = bytes.get(length_at..header) else { return Ok(None) };
    let length = length.get_u32() as usize;
    ensure!(length <= LARGEST, "the runtime sent a message of {length} bytes");
    Ok((bytes.len() >= header + length).then(|| bytes.split_to(header + length).freeze()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_whole_however_frames_and_reads_split_it() {
        let sent = Envelope { channel: Channel::Plugin, stream: 7, body: "a request".into() };
        let between = Envelope { channel: Channel::Runtime, stream: 1, body: Bytes::new() };
        let message = &sent.encode()[FRAME_HEADER..];
        let frame = |part: &[u8]| [&[0, 0, 0, 1, 0, 0, 0, part.len() as u8], part].concat();
        for cut in 0..message.len() {
            let (mut decoder, mut found) = (Decoder::default(), Vec::new());
            for byte in [frame(&message[..cut]), between.encode(), frame(&message[cut..])].concat() {
                decoder.input.put_u8(byte);
                found.extend(decoder.take().unwrap());
            }
            assert_eq!(found.iter().collect::<Vec<_>>(), [&between, &sent]);
        }
    }

    #[test]
    fn a_huge_length_is_refused_before_its_bytes_come() {
        let mut decoder = Decoder::default();
        decoder.input.put_slice(&[0, 0, 0, 1, 0xff, 0, 0, 0]);
        assert!(decoder.take().is_err());
    }
}
