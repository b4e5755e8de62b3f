//! A scriptable name server, on UDP and TCP, that records every query.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

pub use hickory_proto::op::ResponseCode;
use hickory_proto::op::{Edns, Message, OpCode};
pub use hickory_proto::rr::RecordType;
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{Name, RData, Record};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::runtime::Runtime;

use crate::witness::{bind_tcp, bind_udp};
use crate::{Lab, Namespace};

/// A name that it has not been told of does not exist.
#[derive(Clone, Default)]
pub struct Dns(Arc<Mutex<Zone>>);

type Script = Box<dyn FnMut(&Query) -> Answer + Send>;

#[derive(Default)]
struct Zone {
    scripts: HashMap<String, Script>,
    queries: Vec<Query>,
}

#[derive(Clone, Debug)]
pub struct Query {
    /// In lower case, without the last dot.
    pub name: String,
    pub kind: RecordType,
    pub over_tcp: bool,
    /// The whole message.
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug)]
pub enum Answer {
    /// Those of the family that was asked for, with a time to live in seconds.
    Addresses(Vec<IpAddr>, u32),
    /// A CNAME, followed by the target's own answer.
    Alias(String),
    /// A CNAME that the client must follow itself.
    BareAlias(String),
    Error(ResponseCode),
    Silence,
}

impl Lab {
    /// One more name server, in any namespace.
    pub fn add_dns(&self, namespace: &Namespace, addresses: &[IpAddr]) -> Dns {
        Dns::start(namespace, self.runtime(), addresses)
    }
}

impl Dns {
    pub(crate) fn start(namespace: &Namespace, runtime: &Runtime, addresses: &[IpAddr]) -> Self {
        let dns = Self::default();
        for &address in addresses {
            runtime.spawn(dns.clone().serve_udp(bind_udp(namespace, runtime, (address, 53).into())));
            let (listener, dns) = (bind_tcp(namespace, runtime, (address, 53).into()), dns.clone());
            runtime.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(dns.clone().serve_tcp(stream));
                }
            });
        }
        dns
    }

    /// Gives `name` these addresses, for a minute at a time.
    pub fn set(&self, name: &str, addresses: &[IpAddr]) {
        self.answer(name, Answer::Addresses(addresses.to_vec(), 60));
    }

    pub fn answer(&self, name: &str, answer: Answer) {
        self.script(name, move |_| answer.clone());
    }

    /// Calls `script` for each query about `name`.
    pub fn script(&self, name: &str, script: impl FnMut(&Query) -> Answer + Send + 'static) {
        self.0.lock().scripts.insert(name.to_owned(), Box::new(script));
    }

    pub fn queries(&self) -> Vec<Query> {
        self.0.lock().queries.clone()
    }

    /// The names that were asked about, sorted, each once.
    pub fn names_asked(&self) -> Vec<String> {
        let mut names: Vec<_> = self.queries().into_iter().map(|query| query.name).collect();
        names.sort();
        names.dedup();
        names
    }

    async fn serve_udp(self, socket: UdpSocket) {
        let mut buffer = vec![0; 65536];
        while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
            if let Some(reply) = self.reply(&buffer[..length], false) {
                let _ = socket.send_to(&reply, peer).await;
            }
        }
    }

    async fn serve_tcp(self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await?;
            if let Some(reply) = self.reply(&query, true) {
                stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await?;
            }
        }
    }

    fn reply(&self, bytes: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
        let request = Message::from_vec(bytes).ok()?;
        let question = request.queries.first()?;
        let name = question.name().to_ascii().trim_end_matches('.').to_lowercase();
        let query = Query { name, kind: question.query_type(), over_tcp, bytes: bytes.to_vec() };
        let mut zone = self.0.lock();
        zone.queries.push(query.clone());

        let mut reply = Message::response(request.metadata.id, OpCode::Query);
        reply.metadata.recursion_desired = request.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.add_query(question.clone());
        if request.edns.is_some() {
            reply.set_edns(Edns::new());
        }
        zone.fill(&mut reply, question.name().clone(), query)?;
        let whole = reply.to_vec().ok()?;
        let fits = over_tcp || whole.len() <= request.max_payload().into();
        if fits { Some(whole) } else { reply.truncate().to_vec().ok() }
    }
}

impl Zone {
    /// `None` means that no reply is sent.
    fn fill(&mut self, reply: &mut Message, owner: Name, query: Query) -> Option<()> {
        let missing = Answer::Error(ResponseCode::NXDomain);
        let answer = self.scripts.get_mut(&query.name).map_or(missing, |script| script(&query));
        match &answer {
            Answer::Addresses(addresses, ttl) => {
                let data = addresses.iter().map(|&address| RData::from(address));
                let data = data.filter(|data| data.record_type() == query.kind);
                reply.add_answers(data.map(|data| Record::from_rdata(owner.clone(), *ttl, data)));
            }
            Answer::Alias(name) | Answer::BareAlias(name) => {
                let target = Name::from_ascii(format!("{name}.")).ok()?;
                reply.add_answer(Record::from_rdata(owner, 60, RData::CNAME(CNAME(target.clone()))));
                if matches!(answer, Answer::Alias(_)) && reply.answers.len() < 32 {
                    return self.fill(reply, target, Query { name: name.clone(), ..query });
                }
            }
            Answer::Error(code) => reply.metadata.response_code = *code,
            Answer::Silence => return None,
        }
        Some(())
    }
}
