//! The fields of a URL-encoded form, read as they stream by.

use percent_encoding::percent_decode;

use super::{LONGEST_FIELD, gather};
use crate::secrets::Refusal;
use crate::secrets::exchange::Exchange;
use crate::secrets::shape::Scratch;
use crate::secrets::shape::names::{self, Strength};

/// An unlabelled body with a longer name than this is not taken for a form.
const LONGEST_NAME: usize = 256;

#[derive(Clone)]
pub struct Form {
    /// The request says that it is a form. Any other body is one only while it looks like one.
    labelled: bool,
    state: State,
    name: Vec<u8>,
    value: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Name,
    Value(Strength),
    Skip,
    Done,
}

impl Form {
    pub fn new(labelled: bool) -> Self {
        Self { labelled, state: State::Name, name: Vec::new(), value: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Whether it stopped in a value that has yet to be judged.
    pub fn is_undecided(&self) -> bool {
        matches!(self.state, State::Value(_))
    }

    pub fn read(&mut self, mut bytes: &[u8], exchange: &Exchange) -> Result<(), Refusal> {
        while !bytes.is_empty() && !self.is_done() {
            let in_name = self.state == State::Name;
            let stop = match (self.labelled, in_name) {
                (true, true) => memchr::memchr2(b'&', b'=', bytes),
                (true, false) => memchr::memchr(b'&', bytes),
                (false, _) => bytes.iter().position(|&byte| {
                    !byte.is_ascii_graphic() || b"&\"{<".contains(&byte) || (in_name && byte == b'=')
                }),
            };
            let (text, rest) = bytes.split_at(stop.unwrap_or(bytes.len()));
            match self.state {
                State::Name => gather(&mut self.name, text),
                State::Value(_) => gather(&mut self.value, text),
                State::Skip | State::Done => {}
            }
            match rest.first() {
                _ if !self.labelled && self.name.len() > LONGEST_NAME => self.state = State::Done,
                None if self.value.len() == LONGEST_FIELD => self.settle(State::Skip, exchange)?,
                None => {}
                Some(b'=') => {
                    let name: Scratch = percent_decode(&self.name).collect();
                    self.state = names::field(&name).map_or(State::Skip, State::Value);
                }
                Some(b'&') => self.settle(State::Name, exchange)?,
                Some(_) => self.end(exchange)?,
            }
            bytes = rest.get(1..).unwrap_or_default();
        }
        Ok(())
    }

    pub fn end(&mut self, exchange: &Exchange) -> Result<(), Refusal> {
        self.settle(State::Done, exchange)
    }

    fn settle(&mut self, next: State, exchange: &Exchange) -> Result<(), Refusal> {
        if let State::Value(strength) = self.state {
            let value: Scratch = percent_decode(&self.value).collect();
            exchange.judge_field(&self.name, &value, self.value.len(), strength)?;
        }
        self.name.clear();
        self.value.clear();
        self.state = next;
        Ok(())
    }
}
