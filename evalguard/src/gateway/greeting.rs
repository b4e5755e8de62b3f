//! A connection's first bytes: which protocol it speaks, and for TLS, to which host.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use evalguard_common::Reason;
use rustls::server::{Accepted, Acceptor};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::StartHandshake;

use super::call::Call;
use super::route::{Route, Router, Site, refusal};
use super::wire::{Stream, Wire};
use super::{answer, exchange, limits, tunnel};
use crate::policy::Check;
use crate::record::Attempt;
use crate::secrets::Refusal;

/// A job that has said nothing for this long may be waiting for the server to speak.
const SILENT_START: Duration = Duration::from_millis(200);
/// A job that has stopped for this long in what could be a request line may speak something else.
const UNFINISHED_LINE: Duration = Duration::from_secs(2);

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const TLS_HANDSHAKE: u8 = 22;
/// A fatal `access_denied` alert.
const TLS_DENIAL: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

#[derive(Debug, PartialEq)]
pub enum Opening {
    Tls,
    Http1,
    Http2,
    Other,
}

pub async fn serve(call: Rc<Call>, mut wire: Wire) {
    let opaque = || Route::opaque(&call.desk.terms(), call.client(), call.ticket.origin.destination);
    let opening = loop {
        if let Some(opening) = classify(wire.unread()) {
            break opening;
        }
        let silent = wire.unread().is_empty();
        let more = match timeout(if silent { SILENT_START } else { UNFINISHED_LINE }, wire.more()).await {
            Ok(more) => more,
            Err(_) => match opaque() {
                Err(_) => wire.more().await,
                Ok(_) if !silent => false,
                Ok(route) => match Box::pin(tunnel::if_server_speaks(&call, route, wire)).await {
                    Some(spoken) => {
                        wire = spoken;
                        true
                    }
                    None => return,
                },
            },
        };
        match more {
            true => {}
            false if silent => return,
            false => break Opening::Other,
        }
    };
    match opening {
        Opening::Tls => serve_tls(call, wire).await,
        Opening::Http1 => exchange::serve_http1(call, Stream::Plain(wire)).await,
        Opening::Http2 => exchange::serve_http2(call, Stream::Plain(wire)).await,
        Opening::Other => match opaque() {
            Ok(route) => Box::pin(tunnel::opaque(&call, route, wire)).await,
            Err(refusal) => {
                let answer = answer::refused_on_the_wire(&refusal);
                call.deny(call.ticket.attempt(), refusal);
                part(wire, answer.as_bytes()).await;
            }
        },
    }
}

/// `None` until there is enough to tell.
pub fn classify(bytes: &[u8]) -> Option<Opening> {
    if *bytes.first()? == TLS_HANDSHAKE {
        return Some(Opening::Tls);
    }
    if HTTP2_PREFACE.iter().zip(bytes).all(|(a, b)| a == b) {
        return (bytes.len() >= HTTP2_PREFACE.len()).then_some(Opening::Http2);
    }
    let mut request = httparse::Request::new(&mut []);
    let parsed = request.parse(bytes);
    match (request.version, parsed) {
        (None, Err(_)) => Some(Opening::Other),
        (None, Ok(_)) if bytes.len() < limits::HEAD_BYTES => None,
        _ => Some(Opening::Http1),
    }
}

async fn serve_tls(call: Rc<Call>, mut wire: Wire) {
    let (hello, length) = match read_hello(&mut wire).await {
        Ok(read) => read,
        Err(refusal) => return refuse_tls(&call, wire, call.ticket.attempt(), refusal).await,
    };
    let name = hello.client_hello().server_name().map(str::to_owned);
    let site = match &name {
        Some(name) => name.parse().map(Site::Name),
        None => Ok(Site::Address(call.ticket.origin.destination.ip())),
    };
    let site = site.map_err(|_| refusal(Reason::NameMismatch, "the TLS name is not a host name"));
    let route = match site.and_then(|site| call.route_to(site)) {
        Ok(route) => route,
        Err(refusal) => {
            let attempt = name.map_or_else(|| call.ticket.attempt(), |name| call.attempt_at(&name));
            return refuse_tls(&call, wire, attempt, refusal).await;
        }
    };
    if route.check != Check::Request {
        return Box::pin(tunnel::tls(&call, route, wire)).await;
    }

    let config = match call.ticket.job.shared.tls.as_server(&route.site) {
        Ok(config) => config,
        Err(error) => {
            return call.client().notice(None, format!("the gateway has no certificate: {error:#}"));
        }
    };
    wire.consume(length);
    wire.in_handshake = true;
    let stream = match Box::pin(StartHandshake::from_parts(hello, wire).into_stream(config)).await {
        Ok(mut stream) => {
            stream.get_mut().0.in_handshake = false;
            Stream::tls(stream)
        }
        Err(error) => return report_handshake(&call, &route, &error),
    };
    let _ = call.tls_site.set(route.site.clone());
    drop(route);
    if stream.negotiated_http2() {
        exchange::serve_http2(call, stream).await;
    } else {
        exchange::serve_http1(call, stream).await;
    }
}

/// The ClientHello, and how many of the wire's unread bytes rustls has taken with it.
async fn read_hello(wire: &mut Wire) -> Result<(Accepted, usize), Refusal> {
    let malformed = || refusal(Reason::Protocol, "not a whole TLS 1.2 or 1.3 ClientHello");
    let (mut acceptor, mut length) = (Acceptor::default(), 0);
    loop {
        if length == wire.unread().len() && !wire.more().await {
            return Err(malformed());
        }
        length += acceptor.read_tls(&mut &wire.unread()[length..]).map_err(|_| malformed())?;
        if let Some(hello) = acceptor.accept().map_err(|_| malformed())? {
            return Ok((hello, length));
        }
    }
}

pub async fn refuse_tls(call: &Call, wire: Wire, attempt: Attempt, refusal: Refusal) {
    call.deny(attempt, refusal);
    part(wire, &TLS_DENIAL).await;
}

async fn part(mut wire: Wire, last_words: &[u8]) {
    let _ = wire.write_all(last_words).await;
    let _ = wire.shutdown().await;
}

fn report_handshake(call: &Call, route: &Route, error: &io::Error) {
    use rustls::Error::{NoApplicationProtocol, PeerIncompatible, PeerMisbehaved};

    let refused = match error.get_ref().and_then(|error| error.downcast_ref()) {
        Some(PeerMisbehaved(rustls::PeerMisbehaved::ServerNameDifferedOnRetry)) => {
            refusal(Reason::NameMismatch, "the second ClientHello names another host")
        }
        Some(NoApplicationProtocol) => {
            refusal(Reason::Protocol, "the client offers no HTTP; other protocols need check = \"name\"")
        }
        Some(cause @ (PeerIncompatible(_) | PeerMisbehaved(_))) => {
            refusal(Reason::Protocol, format!("TLS: {cause}"))
        }
        // Some clients send an alert, some send one that cannot be decrypted, and some just go.
        _ => {
            let command = Some(call.ticket.origin.command.as_str()).filter(|command| !command.is_empty());
            let message = format!(
                "{} broke off the TLS handshake for {}, as a client does that does not trust evalguard's CA: \
                 add the certificate from `evalguard ca` to its trust store, or give the host check = \"name\"",
                command.unwrap_or("a client"),
                route.logged.as_ref().unwrap_or(&route.host),
            );
            return call.client().notice(route.site.name().filter(|_| !route.unlisted), message);
        }
    };
    call.deny(call.attempt(route), refused);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_opening_is_the_same_however_it_is_split() {
        for (bytes, expected) in [
            (&b"\x16\x03\x01"[..], Opening::Tls),
            (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", Opening::Http2),
            (b"POST /a HTTP/1.1\r\nHost: a\r\n\r\n", Opening::Http1),
            (b"\r\nPRI / HTTP/1.0\n\n", Opening::Http1),
            (b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n", Opening::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Opening::Other),
        ] {
            let first = (0..=bytes.len()).find_map(|length| classify(&bytes[..length]));
            assert_eq!(first, classify(bytes));
            assert_eq!(first, Some(expected));
        }
    }
}
