//! A job's queries, and the answers to them, as bytes.

use std::net::IpAddr;

use hickory_proto::op::{Edns, Message, MessageType, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};

use crate::policy::HostName;

/// The largest UDP answer. It is safe from fragmentation on any path.
const UDP_LIMIT: u16 = 1232;
/// The most addresses in an answer: what fits a TCP message, with room to spare.
const MAX_ADDRESSES: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn holds(self, address: &IpAddr) -> bool {
        address.is_ipv4() == (self == Self::V4)
    }

    pub fn other(self) -> Self {
        if self == Self::V4 { Self::V6 } else { Self::V4 }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    /// None at all says that the name exists, but has no record of the type asked for.
    Addresses {
        addresses: Vec<IpAddr>,
        ttl: u32,
    },
    NoSuchName,
    Failure,
}

impl Answer {
    pub const EMPTY: Self = Self::Addresses { addresses: Vec::new(), ttl: 0 };
}

/// A standard query with one question.
pub struct Question {
    query: Message,
    /// The name asked for, in lower case and with no trailing dot. Odd bytes are escaped.
    pub text: String,
    /// `None` if it is no host name.
    pub host: Option<HostName>,
}

impl Question {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let query = Message::from_vec(bytes).ok()?;
        let [question] = query.queries.as_slice() else { return None };
        if (query.metadata.message_type, query.metadata.op_code) != (MessageType::Query, OpCode::Query) {
            return None;
        }
        // A dot inside a label must not pass for the end of one.
        let labels = question.name.iter().map(|label| label.escape_ascii().to_string().replace('.', "\\x2e"));
        let text = labels.collect::<Vec<_>>().join(".").to_ascii_lowercase();
        let host = text.parse().ok();
        Some(Self { query, text, host })
    }

    /// The answer to bytes that are no question, if they have an id to answer to.
    pub fn refusal(bytes: &[u8]) -> Option<Vec<u8>> {
        let Ok(query) = Message::from_vec(bytes) else {
            let id = u16::from_be_bytes(*bytes.first_chunk()?);
            return Message::error_msg(id, OpCode::Query, ResponseCode::FormErr).to_vec().ok();
        };
        let mut reply = empty_reply(&query);
        // RFC 1035, section 4.1.1, and RFC 9619, section 4.
        reply.metadata.response_code = match (query.metadata.op_code, query.queries.len()) {
            (OpCode::Query, 0) => ResponseCode::Refused,
            (OpCode::Query, _) => ResponseCode::FormErr,
            _ => ResponseCode::NotImp,
        };
        reply.to_vec().ok()
    }

    /// The record type asked for, as a number.
    pub fn kind(&self) -> u16 {
        self.query.queries[0].query_type.into()
    }

    /// `None` if it asks for anything but addresses.
    pub fn family(&self) -> Option<Family> {
        let question = &self.query.queries[0];
        match (question.query_class, question.query_type) {
            (DNSClass::IN, RecordType::A) => Some(Family::V4),
            (DNSClass::IN, RecordType::AAAA) => Some(Family::V6),
            _ => None,
        }
    }

    /// The address whose name a reverse look-up asks for.
    pub fn reversed(&self) -> Option<IpAddr> {
        let range = self.query.queries[0].name.parse_arpa_name().ok()?;
        (range.prefix_len() == range.max_prefix_len()).then(|| range.addr())
    }

    /// The answer is flat: every address stands under the name asked for, in its own capitals.
    pub fn reply(&self, answer: &Answer, transport: Transport) -> Option<Vec<u8>> {
        let mut reply = empty_reply(&self.query);
        reply.queries.clone_from(&self.query.queries);
        match answer {
            // RFC 6891, section 6.1.3.
            _ if self.query.version() > 0 => reply.metadata.response_code = ResponseCode::BADVERS,
            Answer::NoSuchName => reply.metadata.response_code = ResponseCode::NXDomain,
            Answer::Failure => reply.metadata.response_code = ResponseCode::ServFail,
            Answer::Addresses { addresses, ttl } => {
                let record = |&address| {
                    Record::from_rdata(self.query.queries[0].name.clone(), *ttl, RData::from(address))
                };
                reply.answers = addresses.iter().take(MAX_ADDRESSES).map(record).collect();
            }
        }
        let room = match transport {
            Transport::Udp => self.query.max_payload().min(UDP_LIMIT),
            Transport::Tcp => u16::MAX,
        };
        loop {
            let bytes = reply.to_vec().ok()?;
            if bytes.len() <= room.into() || reply.answers.is_empty() {
                return Some(bytes);
            }
            // Some addresses stay, for resolvers that never turn to TCP, such as musl before 1.2.4.
            reply.metadata.truncation = true;
            reply.answers.truncate(reply.answers.len() / 2);
        }
    }
}

fn empty_reply(query: &Message) -> Message {
    let mut reply = Message::response(0, OpCode::Query);
    reply.metadata = Metadata::response_from_request(&query.metadata);
    reply.metadata.recursion_available = true;
    if query.edns.is_some() {
        let mut edns = Edns::new();
        edns.set_max_payload(UDP_LIMIT);
        reply.set_edns(edns);
    }
    reply
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::Query;
    use hickory_proto::rr::Name;

    use super::*;

    fn question(labels: &[&[u8]]) -> Question {
        let mut query = Message::query();
        query.add_query(Query::query(Name::from_labels(labels.iter().copied()).unwrap(), RecordType::A));
        Question::parse(&query.to_vec().unwrap()).unwrap()
    }

    #[test]
    fn only_a_plain_name_is_a_host() {
        assert_eq!(question(&[b"Maps", b"EXAMPLE"]).host, "maps.example".parse().ok());
        let odd = question(&[b"maps.example", b"\x1b"]);
        assert_eq!((odd.text.as_str(), odd.host), ("maps\\x2eexample.\\x1b", None));
        assert_eq!(question(&[b"maps.example"]).host, None);
    }

    #[test]
    fn what_is_not_supported_gets_its_own_code() {
        let code = |bytes: Option<Vec<u8>>| {
            let reply = Message::from_vec(&bytes.unwrap()).unwrap();
            (reply.metadata.op_code, u16::from(reply.metadata.response_code), reply.edns.is_some())
        };
        let mut query = Message::query();
        query.set_edns(Edns::new());
        assert_eq!(code(Question::refusal(&query.to_vec().unwrap())), (OpCode::Query, 5, true));
        query.metadata.op_code = OpCode::Status;
        assert_eq!(code(Question::refusal(&query.to_vec().unwrap())), (OpCode::Status, 4, true));
        assert_eq!(code(Question::refusal(b"odd")), (OpCode::Query, 1, false));

        let mut later = question(&[b"a"]);
        later.query.edns.insert(Edns::new()).set_version(1);
        assert_eq!(code(later.reply(&Answer::EMPTY, Transport::Udp)), (OpCode::Query, 16, true));
    }

    #[test]
    fn a_large_answer_is_cut_on_udp_and_whole_on_tcp() {
        let addresses = (0..200).map(|n| IpAddr::from([192, 0, 2, n])).collect();
        let answer = Answer::Addresses { addresses, ttl: 5 };
        let reply = |transport| question(&[b"a"]).reply(&answer, transport).unwrap();
        let (udp, tcp) = (
            Message::from_vec(&reply(Transport::Udp)).unwrap(),
            Message::from_vec(&reply(Transport::Tcp)).unwrap(),
        );
        assert!(reply(Transport::Udp).len() <= 512 && udp.metadata.truncation && !udp.answers.is_empty());
        assert_eq!((tcp.metadata.truncation, tcp.answers.len()), (false, 200));
    }
}
