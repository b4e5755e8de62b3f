//! A job's DNS queries, and hosts files.

use std::net::IpAddr;

use evalguard::dns::{Answer, Hosts, Question, Transport};
use hickory_proto::op::Message;

use crate::{Seeds, as_on_windows, assert_inert, seeds};

pub fn queries() -> Seeds {
    vec![
        b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x04Maps\x07example\x03net\0\0\x01\0\x01".into(),
        b"\0\x01\x01\0\0\x01\0\0\0\0\0\x01\x0cmaps.example\x01\x1b\0\0\x1c\0\x01\0\0\x29\x10\0\0\0\0\0\0\0"
            .into(),
        b"\0\x02\0\0\0\x01\0\0\0\0\0\0\x011\x012\x010\x03192\x07in-addr\x04arpa\0\0\x0c\0\x01".into(),
    ]
}

/// The host that is judged is the labels that were asked for, and the reply answers that question.
pub fn dns_query(bytes: &[u8]) -> Option<()> {
    let Some(question) = Question::parse(bytes) else {
        assert!(Question::refusal(bytes).is_none_or(|refusal| refusal[..2] == bytes[..2]));
        return None;
    };
    let query = Message::from_vec(bytes).unwrap();
    let labels = || query.queries[0].name.iter().map(<[u8]>::to_ascii_lowercase);
    assert_inert(&question.text);
    assert!(
        question.host.as_ref().is_none_or(|host| labels().eq(host.as_str().split('.').map(str::as_bytes)))
    );
    assert!(question.reversed().is_none() || question.text.ends_with(".arpa"));

    let addresses = (0..40).map(|last| IpAddr::from([192, 0, 2, last])).collect();
    let bytes = question.reply(&Answer::Addresses { addresses, ttl: 1 }, Transport::Udp).unwrap();
    let reply = Message::from_vec(&bytes).unwrap();
    assert!(bytes.len() <= query.max_payload().min(1232).into());
    assert_eq!((reply.metadata.id, &reply.queries), (query.metadata.id, &query.queries));
    assert_eq!(reply.metadata.truncation, query.version() == 0 && reply.answers.len() < 40);
    Some(())
}

pub fn hosts_files() -> Seeds {
    seeds(&["192.0.2.1\tA.example. b # a.example\n\n::ffff:192.0.2.2 a.example\nodd a.example"])
}

/// Line ends change nothing, and nothing on one line hides the next.
pub fn hosts_file(bytes: &[u8]) -> Option<()> {
    let text = format!("{}\n192.0.2.9 a.example", str::from_utf8(bytes).ok()?);
    let addresses = |text: &str| Hosts::parse(text).get(&"a.example".parse().unwrap()).unwrap().to_vec();
    assert_eq!(addresses(&text).last(), Some(&[192, 0, 2, 9].into()));
    assert_eq!(addresses(&as_on_windows(&text)?), addresses(&text));
    Some(())
}
