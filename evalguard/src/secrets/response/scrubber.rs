//! A response's body on its way to the job: inflated if need be, masked, and cut to its range.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use bytes::{Buf, Bytes};
use http::header::{HeaderMap, HeaderValue};

use super::echoes::Masker;
use crate::secrets::frames::{Frames, Framing, Piece};
use crate::secrets::inflate::{self, Inflater};
use crate::secrets::{Filter, Refusal, Vault};

/// How much framing, or how much of an archive, may wait for the end of one word.
const MOST_HELD: usize = 4 << 20;

pub struct Scrubber {
    vault: Vault,
    input: Bytes,
    ending: bool,
    inflater: Option<Box<Inflater>>,
    content: Content,
    masker: Masker,
    /// The bytes to pass on, counted from the next one.
    window: Range<u64>,
}

enum Content {
    /// Nothing has been read yet.
    Unknown,
    Plain,
    Framed(Box<Framed>),
    Archive(Box<Archive>),
}

impl Scrubber {
    pub(super) fn new(vault: &Vault) -> Result<Self, Refusal> {
        Ok(Self {
            masker: Masker::new(vault.echoes()?.clone()),
            vault: vault.clone(),
            input: Bytes::new(),
            ending: false,
            inflater: None,
            content: Content::Unknown,
            window: 0..u64::MAX,
        })
    }

    pub(super) fn inflate(&mut self, inflater: Box<Inflater>) {
        self.inflater = Some(inflater);
    }

    pub(super) fn unframe(&mut self, framing: Framing) {
        let wire = Masker::new(self.masker.echoes().clone());
        let framed = Framed {
            framing,
            frames: Frames::new(framing),
            wire,
            waiting: VecDeque::new(),
            taken: 0,
            given: 0,
        };
        self.content = Content::Framed(Box::new(framed));
    }

    pub(super) fn keep_only(&mut self, window: Range<u64>) {
        self.window = window;
    }

    /// Scrubs headers or trailers. A credential that stands as it is becomes the job's token, so
    /// that a redirect which repeats it can still be followed.
    pub fn trailers(&self, headers: &mut HeaderMap) {
        let echoes = self.masker.echoes();
        let mut named = Vec::new();
        for (name, value) in headers.iter_mut() {
            if echoes.occur_in(name.as_ref()) {
                named.push(name.clone());
            } else if echoes.occur_in(value.as_bytes()) {
                let mut text = String::from_utf8_lossy(value.as_bytes()).into_owned();
                for entry in &self.vault.0.entries {
                    text = text.replace(entry.real(), &entry.token);
                }
                let masked = echoes.masked(text.as_bytes()).unwrap_or_else(|| text.into_bytes());
                *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static(""));
            }
        }
        for name in named {
            headers.remove(name);
        }
    }

    fn scrub(&mut self, chunk: Bytes, is_last: bool) -> Result<Bytes, Refusal> {
        if let (Content::Unknown, Some(&first)) = (&self.content, chunk.first()) {
            self.content = Inflater::for_first_byte(first).map_or(Content::Plain, |inflater| {
                let inside = Masker::new(self.masker.echoes().clone());
                Content::Archive(Box::new(Archive { inflater: Some(inflater), inside, held: Vec::new() }))
            });
        }
        match &mut self.content {
            Content::Unknown | Content::Plain => Ok(self.masker.push(chunk, is_last)),
            Content::Framed(framed) => framed.push(&chunk, is_last, &mut self.masker),
            Content::Archive(archive) => Ok(self.masker.push(archive.push(&chunk, is_last)?, is_last)),
        }
    }

    fn cut_to_window(&mut self, mut bytes: Bytes) -> Bytes {
        let length = bytes.len() as u64;
        bytes.truncate(self.window.end.min(length) as usize);
        bytes.advance(self.window.start.min(length) as usize);
        self.window = self.window.start.saturating_sub(length)..self.window.end.saturating_sub(length);
        bytes
    }
}

impl Filter for Scrubber {
    fn feed(&mut self, chunk: Bytes) {
        self.input = if self.input.is_empty() { chunk } else { [&self.input[..], &chunk].concat().into() };
    }

    fn end(&mut self) {
        self.ending = true;
    }

    fn pull(&mut self) -> Result<Option<Bytes>, Refusal> {
        while !self.input.is_empty() || self.ending {
            let chunk = match &mut self.inflater {
                None => mem::take(&mut self.input),
                Some(inflater) if self.input.is_empty() => inflater.finish().map(|()| Bytes::new())?,
                Some(inflater) => {
                    let mut rest = &self.input[..];
                    let plain = inflater.step(&mut rest)?;
                    self.input.advance(self.input.len() - rest.len());
                    plain.into()
                }
            };
            let is_last =
                self.ending && self.input.is_empty() && (self.inflater.is_none() || chunk.is_empty());
            if is_last {
                self.ending = false;
                self.inflater.as_mut().map(|inflater| inflater.finish()).transpose()?;
            }
            let safe = self.scrub(chunk, is_last)?;
            let wanted = self.cut_to_window(safe);
            if !wanted.is_empty() {
                return Ok(Some(wanted));
            }
        }
        Ok(None)
    }
}

/// Messages. An echo may span the frames of one, and the end of one is never held back.
struct Framed {
    framing: Framing,
    frames: Frames,
    /// Watches the bytes as they go out, since an echo could also begin in a frame's header.
    wire: Masker,
    /// Framing that is still to go out, each after so many bytes of payload.
    waiting: VecDeque<(u64, Vec<u8>)>,
    /// How much payload has gone into the masker, and how much has come out.
    taken: u64,
    given: u64,
}

impl Framed {
    fn push(&mut self, mut chunk: &[u8], is_last: bool, masker: &mut Masker) -> Result<Bytes, Refusal> {
        let mut out = Vec::with_capacity(chunk.len());
        while let Some(piece) = self.frames.next(&mut chunk)? {
            let safe = match piece {
                Piece::Framing(bytes) if self.framing == Framing::WebSocket && bytes[1] & 0x80 != 0 => {
                    return Err(Refusal::credential("a server's WebSocket frames may not be masked"));
                }
                Piece::Framing(bytes) => {
                    self.waiting.push_back((self.taken, masker.echoes().masked(&bytes).unwrap_or(bytes)));
                    Bytes::new()
                }
                Piece::Payload { bytes, ends_message } => {
                    self.taken += bytes.len() as u64;
                    masker.push(bytes.into_owned().into(), ends_message)
                }
            };
            self.interleave(&safe, &mut out);
            if self.waiting.len() * 128 > MOST_HELD {
                return Err(Refusal::credential("a message has too many frames to be checked"));
            }
        }
        if is_last {
            self.interleave(&masker.push(Bytes::new(), true), &mut out);
            let rest = self.frames.unfinished();
            out.extend(masker.echoes().masked(&rest).unwrap_or(rest));
        }
        let out = self.wire.push(out.into(), is_last || (self.frames.is_between() && masker.held() == 0));
        if self.wire.has_masked() {
            return Err(Refusal::credential("the host sent a real credential across a message's framing"));
        }
        Ok(out)
    }

    fn interleave(&mut self, mut payload: &[u8], out: &mut Vec<u8>) {
        let end = self.given + payload.len() as u64;
        while let Some((after, framing)) = self.waiting.pop_front_if(|(after, _)| *after <= end) {
            let (before, rest) = payload.split_at((after - self.given) as usize);
            out.extend_from_slice(before);
            out.extend(framing);
            (self.given, payload) = (after, rest);
        }
        out.extend_from_slice(payload);
        self.given = end;
    }
}

/// A gzip file, which the job wants as it is. It cannot be masked, so an echo in it ends the response.
struct Archive {
    /// `None` once the body has turned out not to be gzip, or to go on past it.
    inflater: Option<Box<Inflater>>,
    inside: Masker,
    held: Vec<u8>,
}

impl Archive {
    fn push(&mut self, chunk: &[u8], is_last: bool) -> Result<Bytes, Refusal> {
        let mut safe = 0;
        let mut rest = chunk;
        while let Some(inflater) = self.inflater.as_mut().filter(|_| !rest.is_empty()) {
            let before = self.held.len() + chunk.len() - rest.len();
            match inflater.step(&mut rest) {
                Ok(plain) => {
                    let fresh = plain.len();
                    self.inside.push(plain.into(), false);
                    // Unless the unfinished word lies wholly in this step, earlier steps hold some of it.
                    if self.inside.held() <= fresh {
                        safe = before;
                    }
                }
                Err(inflate::Error::Corrupt) => self.inflater = None,
                Err(error) => return Err(error.into()),
            }
            if self.inside.has_masked() {
                return Err(Refusal::credential("the host sent a real credential inside a gzip file"));
            }
        }
        self.held.extend_from_slice(chunk);
        if is_last || self.inflater.is_none() {
            safe = self.held.len();
        } else if self.held.len() - safe > MOST_HELD {
            return Err(Refusal::credential("a gzip file is padded too much to be checked"));
        }
        let rest = self.held.split_off(safe);
        Ok(mem::replace(&mut self.held, rest).into())
    }
}
