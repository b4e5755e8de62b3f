//! The fields of a `multipart/form-data` body, read as they stream by.

use memchr::memmem::{self, Finder};

use super::{LONGEST_FIELD, unpadded};
use crate::secrets::Refusal;
use crate::secrets::exchange::{Exchange, Place};
use crate::secrets::shape::names::{self, Strength};
use crate::secrets::shape::split_pair;

pub struct Multipart {
    delimiter: Finder<'static>,
    state: State,
    /// What has been read and not yet understood.
    window: Vec<u8>,
}

enum State {
    Skip,
    Headers,
    Value(Vec<u8>, Strength),
}

impl Multipart {
    pub fn new(content_type: &[u8]) -> Option<Self> {
        let boundary = parameter(content_type, b"boundary")?;
        let delimiter = Finder::new(&[b"--", boundary].concat()).into_owned();
        Some(Self { delimiter, state: State::Skip, window: Vec::new() })
    }

    /// Whether it stopped in a value that has yet to be judged.
    pub fn is_undecided(&self) -> bool {
        matches!(self.state, State::Value(..))
    }

    pub fn read(&mut self, bytes: &[u8], exchange: &Exchange) -> Result<(), Refusal> {
        self.window.extend_from_slice(bytes);
        let length = self.delimiter.needle().len();
        let mut rest = &self.window[..];
        loop {
            let near = &rest[..rest.len().min(LONGEST_FIELD)];
            self.state = match &self.state {
                State::Skip => {
                    let Some(at) = self.delimiter.find(rest) else {
                        rest = &rest[rest.len().saturating_sub(length)..];
                        break;
                    };
                    rest = &rest[at + length..];
                    State::Headers
                }
                State::Headers => {
                    let is_last = |&at: &usize| matches!(near[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]);
                    let Some(end) = memchr::memchr_iter(b'\n', near).find(is_last) else {
                        if near.len() < LONGEST_FIELD {
                            break;
                        }
                        return Err(Refusal::credential("a form part's headers are too long to be checked"));
                    };
                    rest = &rest[end..];
                    let name = parameter(&near[..end], b"name").unwrap_or_default();
                    names::field(name).map_or(State::Skip, |strength| State::Value(name.to_vec(), strength))
                }
                State::Value(name, strength) => {
                    let Some(end) =
                        self.delimiter.find(near).or((near.len() == LONGEST_FIELD).then_some(near.len()))
                    else {
                        break;
                    };
                    exchange.judge_named(Place::Field(name), unpadded(&near[..end]), *strength)?;
                    State::Skip
                }
            };
        }
        let used = self.window.len() - rest.len();
        self.window.drain(..used);
        Ok(())
    }

    /// Judges a last value that no delimiter closed.
    pub fn end(&mut self, exchange: &Exchange) -> Result<(), Refusal> {
        if let State::Value(name, strength) = std::mem::replace(&mut self.state, State::Skip) {
            let end = memmem::find(&self.window, b"\n--").unwrap_or(self.window.len());
            exchange.judge_named(Place::Field(&name), unpadded(&self.window[..end]), strength)?;
        }
        Ok(())
    }
}

/// The value of `; name="value"` in header lines.
fn parameter<'a>(headers: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    headers.split(|byte| matches!(byte, b';' | b'\n')).find_map(|pair| {
        let (name, value) = split_pair(pair, b'=');
        let value = value.trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        name.trim_ascii().eq_ignore_ascii_case(wanted).then_some(unquoted.unwrap_or(value))
    })
}
