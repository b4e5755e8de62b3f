//! The members of a JSON body that matter, read as they stream by.
//!
//! It builds no tree and keeps no string but the one being judged, so a body of any size costs the
//! same memory. It does not validate: what it lets by and a server rejects does no harm.

use smallvec::SmallVec;

use super::tools::{self, Part};
use super::{LONGEST_FIELD, gather};
use crate::secrets::Refusal;
use crate::secrets::exchange::Exchange;
use crate::secrets::shape::names::{self, Strength};

/// Of containers that matter. Those that do not may nest without limit.
const DEEPEST: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Name,
    Credential(Strength),
    Part(Part),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Before the first bracket, after so many zero bytes.
    Start(u8),
    Between,
    String,
    Escape,
    Done,
}

#[derive(Clone, Copy)]
struct Container {
    role: Role,
    is_object: bool,
}

#[derive(Clone)]
pub struct Json {
    /// The request says that it is JSON.
    labelled: bool,
    state: State,
    open: SmallVec<[Container; 8]>,
    /// How many containers that do not matter are open inside the last of `open`.
    ignored: u64,
    /// What the next value, or the string being read, is.
    role: Option<Role>,
    text: Vec<u8>,
    /// The name of the credential field being read.
    name: Vec<u8>,
}

impl Json {
    pub fn new(labelled: bool) -> Self {
        Self {
            labelled,
            state: State::Start(0),
            open: SmallVec::new(),
            ignored: 0,
            role: Some(Role::Part(Part::Request)),
            text: Vec::new(),
            name: Vec::new(),
        }
    }

    /// A reader that reads nothing.
    pub fn done() -> Self {
        Self { state: State::Done, ..Self::new(false) }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Whether it stopped in a value that has yet to be judged.
    pub fn is_undecided(&self) -> bool {
        matches!(self.state, State::String | State::Escape)
            && self.role.is_some_and(|role| role != Role::Name)
    }

    pub fn read(&mut self, mut bytes: &[u8], exchange: &Exchange) -> Result<(), Refusal> {
        while let Some((&byte, rest)) = bytes.split_first() {
            match self.state {
                State::Done => break,
                State::Start(zeros) => self.start(byte, zeros, exchange)?,
                State::Between if self.ignored > 0 && is_filler(byte) => {
                    bytes = &bytes[bytes.iter().take_while(|&&byte| is_filler(byte)).count()..];
                    continue;
                }
                State::Between => self.between(byte, exchange)?,
                State::Escape => {
                    self.keep(&[b'\\', byte], exchange)?;
                    self.state = State::String;
                }
                State::String => {
                    let stop = memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len());
                    self.keep(&bytes[..stop], exchange)?;
                    match bytes.get(stop) {
                        None => break,
                        Some(b'\\') => self.state = State::Escape,
                        Some(_) => {
                            self.state = State::Between;
                            self.settle(exchange)?;
                        }
                    }
                    bytes = &bytes[stop + 1..];
                    continue;
                }
            }
            bytes = rest;
        }
        Ok(())
    }

    /// Judges a last string that no quote closed.
    pub fn end(&mut self, exchange: &Exchange) -> Result<(), Refusal> {
        if self.is_undecided() {
            self.settle(exchange)?;
        }
        self.state = State::Done;
        Ok(())
    }

    fn start(&mut self, byte: u8, zeros: u8, exchange: &Exchange) -> Result<(), Refusal> {
        match byte {
            // White space, and byte order marks.
            b' ' | b'\t'..=b'\r' | 0xef | 0xbb | 0xbf | 0xfe | 0xff => {}
            0 if zeros < 3 || self.is_strict(exchange) => self.state = State::Start(zeros.saturating_add(1)),
            b'{' | b'[' if zeros > 0 => self.between(0, exchange)?,
            b'/' | b'#' if exchange.refuses_tools => return Err(tools::unreadable("it is not plain JSON")),
            b'{' | b'[' if byte == b'{' || exchange.refuses_tools => {
                self.state = State::Between;
                self.between(byte, exchange)?;
            }
            _ => self.state = State::Done,
        }
        Ok(())
    }

    fn is_strict(&self, exchange: &Exchange) -> bool {
        self.labelled || exchange.refuses_tools
    }

    fn between(&mut self, byte: u8, exchange: &Exchange) -> Result<(), Refusal> {
        let is_switch = self.role == Some(Role::Part(Part::Switch));
        match byte {
            b' ' | b'\t'..=b'\r' | b':' => {}
            // Some servers detect UTF-16 and UTF-32, in which any byte can hide in a string.
            0 if self.is_strict(exchange) => return Err(Refusal::credential("a JSON body must be UTF-8")),
            0 => self.state = State::Done,
            b'"' | b'{' | b't' | b'1'..=b'9' if is_switch => return Err(tools::hosted_tool()),
            b'"' => {
                self.role = self.role.filter(|role| !matches!(role, Role::Part(part) if !part.reads_text()));
                self.state = State::String;
            }
            b'{' | b'[' => match self.role {
                Some(role) if role != Role::Name && (byte == b'[' || matches!(role, Role::Part(_))) => {
                    if self.open.len() == DEEPEST {
                        return Err(Refusal::credential("the JSON body is nested too deeply to be checked"));
                    }
                    self.open.push(Container { role, is_object: byte == b'{' });
                    self.next_member();
                }
                _ => {
                    self.ignored += 1;
                    self.role = None;
                }
            },
            b'}' | b']' if self.ignored > 0 => self.ignored -= 1,
            b'}' | b']' => {
                self.open.pop();
                self.role = None;
                if self.open.is_empty() {
                    // What follows is data, such as more lines of a file, or else a batch of requests.
                    self.role = Some(Role::Part(Part::Request));
                    self.state = if exchange.refuses_tools { State::Start(0) } else { State::Done };
                }
            }
            b',' if self.ignored == 0 => self.next_member(),
            b',' => {}
            // Some providers read bare names, single quotes and comments, and would see other members.
            _ if exchange.refuses_tools => {
                let is_scalar = byte.is_ascii_alphanumeric() || b"+-.".contains(&byte);
                if !is_scalar || self.role == Some(Role::Name) {
                    return Err(tools::unreadable("it is not plain JSON"));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn next_member(&mut self) {
        self.role = self.open.last().map(|open| if open.is_object { Role::Name } else { open.role });
    }

    fn keep(&mut self, bytes: &[u8], exchange: &Exchange) -> Result<(), Refusal> {
        if self.role.is_some() {
            gather(&mut self.text, bytes);
            if self.text.len() == LONGEST_FIELD && self.role != Some(Role::Name) {
                self.settle(exchange)?;
            }
        }
        Ok(())
    }

    /// Acts on the string that has been gathered.
    fn settle(&mut self, exchange: &Exchange) -> Result<(), Refusal> {
        let Some(role) = self.role.take() else { return Ok(()) };
        let length = self.text.len();
        if self.text.contains(&b'\\')
            && let Ok(text) = serde_json::from_slice::<String>(&[b"\"", &self.text[..], b"\""].concat())
        {
            self.text = text.into_bytes();
        }
        match role {
            Role::Name => self.role = self.role_of_member(exchange),
            Role::Credential(strength) => exchange.judge_field(&self.name, &self.text, length, strength)?,
            Role::Part(Part::Link) if self.text.starts_with(b"data:") => {}
            Role::Part(_) if length == LONGEST_FIELD || self.text.contains(&b'\\') => {
                return Err(tools::unreadable("a name or a URL is too long, or has a broken escape"));
            }
            Role::Part(part) => part.judge_text(&self.text)?,
        }
        self.text.clear();
        Ok(())
    }

    fn role_of_member(&mut self, exchange: &Exchange) -> Option<Role> {
        if self.open.len() == 1
            && let Some(strength) = names::field(&self.text)
        {
            self.name.clone_from(&self.text);
            return Some(Role::Credential(strength));
        }
        match self.open.last()?.role {
            Role::Part(part) if exchange.refuses_tools => part.member(&self.text).map(Role::Part),
            _ => None,
        }
    }
}

/// Digits, the colon that follows them in ASCII, and the rest of what stands between strings.
fn is_filler(byte: u8) -> bool {
    const FILLER: u64 = 0x7ff << b'0' | 1 << b' ' | 1 << b'\n' | 1 << b',' | 1 << b'-' | 1 << b'.';
    byte < 64 && FILLER >> byte & 1 != 0
}
