//! A request's body, passed on unchanged, but never ahead of its judgement.
//!
//! Servers often parse a body as what it looks like, whatever its label, so every reader gets every
//! body and drops out when it sees that the body is not its kind.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http::header::{self, HeaderMap};

use super::form::Form;
use super::json::Json;
use super::multipart::Multipart;
use super::tools;
use crate::secrets::frames::{Frames, Framing, Piece};
use crate::secrets::inflate::{self, Inflater};
use crate::secrets::shape::names::Folded;
use crate::secrets::{Exchange, Filter, Refusal};

/// How much may wait for the end of one value.
const MOST_HELD: usize = 1 << 20;
/// How much of a body is remembered as sent by the job.
pub const MOST_NOTED: usize = 256 << 10;
/// The longest word that is remembered whole when it spans chunks.
const LONGEST_CARRY: usize = 1024;

pub struct BodyScreen {
    wrapping: Wrapping,
    readers: Readers,
    /// Chunks in order: first those that may go, then those held back, then those not yet read.
    chunks: VecDeque<Bytes>,
    cleared: usize,
    read: usize,
    held_bytes: usize,
    ending: bool,
}

enum Wrapping {
    /// Not labelled as compressed, and nothing read yet.
    Unknown,
    None,
    Compressed(Box<Inflater>),
    /// It starts as gzip does, with no label. A server may take it either way, so both are read.
    Either(Box<Inflater>, Box<Readers>),
    WebSocket(Frames),
}

#[derive(Clone)]
struct Readers {
    exchange: Exchange,
    json: Json,
    form: Option<Form>,
    multipart: Option<Box<Multipart>>,
    /// How many more bytes are noted, until there are too many.
    to_note: Option<usize>,
    /// The word that the last chunk ended in.
    carry: Vec<u8>,
}

impl Exchange {
    /// The screen for this request's body.
    pub fn request_body(&mut self, headers: &HeaderMap) -> Result<BodyScreen, Refusal> {
        self.unread_body = Some(Arc::new(AtomicBool::new(false)));
        let mut screen = BodyScreen::new(self, Wrapping::Unknown);
        if self.vault.0.provenance.is_overrun(&self.host) {
            screen.readers.stop_noting();
        }
        let mut labels = headers.get_all(header::CONTENT_TYPE).iter();
        let label = labels.next().map_or(&[][..], |label| label.as_bytes());
        if labels.next().is_some() {
            return Err(Refusal::credential("a body with two content types cannot be checked"));
        }
        let kind = Folded::new(label.split(|&byte| byte == b';').next().unwrap_or_default());
        if self.refuses_tools && kind.contains(&["proto", "grpc", "cbor", "msgpack"]) {
            return Err(tools::unreadable("it is not JSON"));
        }
        let readers = &mut screen.readers;
        readers.json = Json::new(kind.ends_with(&["json"]));
        readers.form = Some(Form::new(kind.ends_with(&["urlencoded"])));
        if kind.as_bytes().starts_with(b"multipart") {
            readers.multipart = Multipart::new(label)?.map(Box::new);
        }
        match Inflater::for_headers(headers) {
            Ok(None) => {}
            Ok(Some(inflater)) => screen.wrapping = Wrapping::Compressed(inflater),
            Err(_) if self.admits_any && !self.refuses_tools => screen.readers.give_up(),
            Err(refusal) => return Err(refusal),
        }
        Ok(screen)
    }

    /// The screen for the frames that the job sends after an upgrade to WebSocket, if they need one.
    pub fn websocket_frames(&self) -> Option<BodyScreen> {
        self.refuses_tools
            .then(|| BodyScreen::new(self, Wrapping::WebSocket(Frames::new(Framing::WebSocket))))
    }
}

impl BodyScreen {
    fn new(exchange: &Exchange, wrapping: Wrapping) -> Self {
        let readers = Readers {
            exchange: exchange.clone(),
            json: Json::new(false),
            form: None,
            multipart: None,
            to_note: exchange.unread_body.as_ref().map(|_| MOST_NOTED),
            carry: Vec::new(),
        };
        Self { wrapping, readers, chunks: VecDeque::new(), cleared: 0, read: 0, held_bytes: 0, ending: false }
    }

    fn unwrap_and_read(&mut self, mut chunk: &[u8]) -> Result<(), Refusal> {
        let readers = &mut self.readers;
        if let Wrapping::Unknown = self.wrapping {
            self.wrapping = match Inflater::for_first_byte(chunk[0]) {
                Some(inflater) => Wrapping::Either(inflater, Box::new(readers.clone())),
                None => Wrapping::None,
            };
        }
        match &mut self.wrapping {
            Wrapping::Unknown | Wrapping::None => readers.read(chunk)?,
            Wrapping::Compressed(inflater) => {
                while !chunk.is_empty() && !readers.are_done() {
                    readers.read(&inflater.step(&mut chunk)?)?;
                }
            }
            Wrapping::Either(inflater, inside) => {
                readers.read(chunk)?;
                while !chunk.is_empty() && !inside.are_done() {
                    match inflater.step(&mut chunk) {
                        Err(inflate::Error::Corrupt) => {
                            inside.end()?;
                            self.wrapping = Wrapping::None;
                            break;
                        }
                        plain => inside.read(&plain?)?,
                    }
                }
            }
            Wrapping::WebSocket(frames) => {
                while let Some(piece) = frames.next(&mut chunk)? {
                    if let Piece::Payload { bytes, ends_message } = piece {
                        readers.read(&bytes)?;
                        if ends_message {
                            readers.end()?;
                            readers.json = Json::new(false);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn all_readers(&mut self) -> impl Iterator<Item = &mut Readers> {
        let inside = match &mut self.wrapping {
            Wrapping::Either(_, inside) => Some(&mut **inside),
            _ => None,
        };
        inside.into_iter().chain([&mut self.readers])
    }
}

impl Filter for BodyScreen {
    fn feed(&mut self, chunk: Bytes) {
        if !chunk.is_empty() {
            self.chunks.push_back(chunk);
        }
    }

    fn end(&mut self) {
        self.ending = true;
    }

    fn pull(&mut self) -> Result<Option<Bytes>, Refusal> {
        while let Some(chunk) = self.chunks.get(self.read).cloned() {
            if self.held_bytes > MOST_HELD {
                return Err(Refusal::credential("a field of the body is too long to be checked"));
            }
            self.unwrap_and_read(&chunk)?;
            self.read += 1;
            if self.all_readers().any(|readers| readers.are_undecided()) {
                // A small chunk may keep a large buffer alive.
                self.held_bytes += chunk.len() + 64;
                self.chunks[self.read - 1] = Bytes::copy_from_slice(&chunk);
            } else {
                (self.cleared, self.held_bytes) = (self.read, 0);
            }
        }
        if std::mem::take(&mut self.ending) {
            self.all_readers().try_for_each(Readers::end)?;
            self.cleared = self.read;
        }
        if self.cleared == 0 {
            return Ok(None);
        }
        self.cleared -= 1;
        self.read -= 1;
        Ok(self.chunks.pop_front())
    }
}

impl Readers {
    fn read(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        self.note(bytes);
        self.json.read(bytes, &self.exchange)?;
        if let Some(form) = &mut self.form {
            form.read(bytes, &self.exchange)?;
        }
        self.multipart.as_mut().map_or(Ok(()), |parts| parts.read(bytes, &self.exchange))
    }

    fn end(&mut self) -> Result<(), Refusal> {
        self.json.end(&self.exchange)?;
        if let Some(form) = &mut self.form {
            form.end(&self.exchange)?;
        }
        self.multipart.as_mut().map_or(Ok(()), |parts| parts.end(&self.exchange))
    }

    fn are_undecided(&self) -> bool {
        self.json.is_undecided()
            || self.form.as_ref().is_some_and(Form::is_undecided)
            || self.multipart.as_ref().is_some_and(|parts| parts.is_undecided())
    }

    fn are_done(&self) -> bool {
        self.to_note.is_none()
            && self.json.is_done()
            && self.form.as_ref().is_none_or(Form::is_done)
            && self.multipart.is_none()
    }

    /// For a body that cannot be read, and need not be.
    fn give_up(&mut self) {
        (self.form, self.multipart) = (None, None);
        self.json = Json::done();
        self.stop_noting();
    }

    fn stop_noting(&mut self) {
        self.to_note = None;
        if let Some(unread) = &self.exchange.unread_body {
            unread.store(true, Ordering::Release);
        }
    }

    fn note(&mut self, bytes: &[u8]) {
        let Some(room) = self.to_note else { return };
        match room.checked_sub(bytes.len()) {
            Some(left) => self.to_note = Some(left),
            None => self.stop_noting(),
        }
        let mut text = &bytes[..bytes.len().min(room)];
        let joined;
        if !self.carry.is_empty() {
            joined = [&self.carry, text].concat();
            text = &joined;
        }
        if memchr::memchr(b'\\', text).is_some() {
            self.exchange.note(&unescaped(text));
        } else {
            self.exchange.note(text);
        }
        let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'%' | b'\\');
        let carried = text.iter().rev().take(LONGEST_CARRY).take_while(in_word).count();
        self.carry = text[text.len() - carried..].to_vec();
    }
}

/// JSON's escapes as percent escapes or spaces, so that the same words come out as a server reads.
fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len());
    while let Some(at) = memchr::memchr(b'\\', text) {
        plain.extend_from_slice(&text[..at]);
        let (replacement, length) = if text[at..].starts_with(b"\\u00") { (b'%', 4) } else { (b' ', 2) };
        plain.push(replacement);
        text = text.get(at + length..).unwrap_or_default();
    }
    plain.extend_from_slice(text);
    plain
}
