//! The fields of a `multipart/form-data` body, read as they stream by.
//!
//! Servers disagree on quoting, repeats and line ends. So anything that could be a delimiter starts
//! a part, and anything that could be its name counts.

use memchr::memmem::Finder;
use percent_encoding::percent_decode;

use super::{LONGEST_FIELD, unpadded};
use crate::secrets::shape::names::{self, Strength};
use crate::secrets::shape::{Scratch, split_pair};
use crate::secrets::{Exchange, Refusal};

#[derive(Clone)]
pub struct Multipart {
    delimiter: Finder<'static>,
    state: State,
    /// What has been read and not yet understood.
    window: Vec<u8>,
}

#[derive(Clone)]
enum State {
    Skip,
    Headers,
    Value(Vec<u8>, Strength),
}

impl Multipart {
    /// `None` if the content type gives no boundary, so that no server can read parts.
    pub fn new(content_type: &[u8]) -> Result<Option<Self>, Refusal> {
        let mut boundaries = parameters(content_type, b"boundary");
        let Some((name, boundary)) = boundaries.next() else { return Ok(None) };
        // Some servers end it at a comma or a space, so only what comes before is sought.
        let start = boundary.split(|byte| b", ".contains(byte)).next().unwrap_or_default();
        let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
        if boundaries.next().is_some()
            || name.contains(&b'*')
            || start.is_empty()
            || !start.iter().all(is_plain)
        {
            return Err(Refusal::credential(
                "a form whose boundary can be read in two ways cannot be checked",
            ));
        }
        let delimiter = Finder::new(&[b"--", start].concat()).into_owned();
        Ok(Some(Self { delimiter, state: State::Skip, window: Vec::new() }))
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
                    let names = parameters(&near[..end], b"name").filter_map(|(_, name)| {
                        // The form `name*=utf-8''key` has a character set before it.
                        let name: Scratch =
                            percent_decode(name.rsplit(|&byte| byte == b'\'').find(|part| !part.is_empty())?)
                                .collect();
                        Some((names::field(&name)?, name))
                    });
                    names
                        .max()
                        .map_or(State::Skip, |(strength, name)| State::Value(name.into_vec(), strength))
                }
                State::Value(name, strength) => {
                    let starts_line = |&at: &usize| matches!(near[..at], [.., b'\r' | b'\n']);
                    let end = self.delimiter.find_iter(near).find(starts_line);
                    let Some(end) = end.or((near.len() == LONGEST_FIELD).then_some(near.len())) else {
                        break;
                    };
                    judge(name, &near[..end], *strength, exchange)?;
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
        match std::mem::replace(&mut self.state, State::Skip) {
            State::Value(name, strength) => judge(&name, &self.window, strength, exchange),
            State::Skip | State::Headers => Ok(()),
        }
    }
}

/// A key is one line, whatever a server takes for the end of the value.
fn judge(name: &[u8], value: &[u8], strength: Strength, exchange: &Exchange) -> Result<(), Refusal> {
    let line = unpadded(value).split(|byte| matches!(byte, b'\r' | b'\n')).next().unwrap_or_default();
    exchange.judge_field(name, line, value.len(), strength)
}

/// Each `; name="value"` or `; name*=value` in header lines, even inside another's quotes.
fn parameters<'a>(headers: &'a [u8], wanted: &'a [u8]) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
    headers.split(|byte| matches!(byte, b';' | b'\n')).filter_map(move |pair| {
        let (name, value) = split_pair(pair, b'=');
        let value = value.trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        let is_wanted = split_pair(name, b'*').0.trim_ascii().eq_ignore_ascii_case(wanted);
        is_wanted.then_some((name, unquoted.unwrap_or(value)))
    })
}
