//! Judging a request's head, and rewriting heads so that the next hop reads them in one way only.

use std::rc::Rc;

use evalguard_common::Reason;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, Version};

use super::route::{Route, Router, Site, refusal};
use crate::policy::{Check, Host};
use crate::record::Attempt;
use crate::secrets::{Refusal, Vault};

/// What a request asks for, as the job wrote it.
pub struct Asked {
    method: Method,
    uri: Uri,
    /// Methods that some frameworks would act on instead.
    other_methods: Vec<String>,
    /// It has a field that some frameworks take for the path.
    other_path: bool,
}

/// What a header field means to the gateway.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ordinary,
    /// It is about one connection, and goes no further.
    Hop,
    OtherHost,
    OtherMethod,
    OtherPath,
}

fn role(name: &HeaderName) -> Role {
    match name.as_str() {
        "connection" | "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade"
        | "expect" | "http2-settings" => Role::Hop,
        "forwarded" => Role::OtherHost,
        name if name.starts_with('x') => {
            // CGI and its heirs read `_` and `.` as `-`.
            let is = |known: &&str| {
                known.len() == name.len()
                    && known
                        .bytes()
                        .zip(name.bytes())
                        .all(|(a, b)| a == b || (a == b'-' && !b.is_ascii_alphanumeric()))
            };
            OVERRIDES.iter().find(|(_, names)| names.iter().any(is)).map_or(Role::Ordinary, |&(role, _)| role)
        }
        _ => Role::Ordinary,
    }
}

const OVERRIDES: [(Role, &[&str]); 3] = [
    (
        Role::OtherHost,
        &["x-forwarded-host", "x-forwarded-server", "x-host", "x-http-host-override", "x-original-host"],
    ),
    (
        Role::OtherMethod,
        &["x-http-method", "x-http-method-override", "x-method-override", "x-forwarded-method"],
    ),
    (
        Role::OtherPath,
        &["x-original-url", "x-original-uri", "x-rewrite-url", "x-forwarded-uri", "x-forwarded-prefix"],
    ),
];

impl Asked {
    pub fn new(head: &Parts) -> Self {
        Self {
            method: head.method.clone(),
            uri: head.uri.clone(),
            other_methods: Vec::new(),
            other_path: false,
        }
    }

    pub fn describe(&self, attempt: Attempt, vault: &Vault) -> Attempt {
        let [method, path] =
            [self.method.as_str(), self.uri.path()].map(|text| vault.redact(text).into_owned());
        Attempt { method: Some(method), path: Some(path), ..attempt }
    }

    /// The entry that admits the request under every reading of it. A bare address has none.
    pub fn judge<'a>(&self, route: &'a Route) -> Result<Option<&'a Host>, Refusal> {
        let Some(name) = route.site.name() else { return Ok(None) };
        let judge = |method| route.terms.policy.judge_request(name, route.port(), method, self.uri.path());
        let entry = judge(self.method.as_str()).map_err(|reason| {
            refusal(reason, format!("the policy does not allow this {} here", reason.as_str()))
        })?;
        if self.other_methods.iter().any(|method| judge(method).is_err()) {
            return Err(refusal(
                Reason::Method,
                "a method override names a method that the policy does not allow",
            ));
        }
        if self.other_path && !entry.paths.is_empty() {
            return Err(refusal(Reason::Path, "a header such as X-Original-URL names another path"));
        }
        Ok(Some(entry))
    }
}

/// A refusal, and the host that the request named, if it is one.
pub type Misdirected = (Option<Site>, Refusal);

/// Finds the route that every name in the request agrees on. Leaves the request with a path for
/// its target, and one `Host`, spelled as it was judged.
pub fn route(call: &impl Router, head: &mut Parts) -> Result<Rc<Route>, Misdirected> {
    let mismatch = |site, detail| (site, refusal(Reason::NameMismatch, detail));
    let mut fields = head.headers.get_all(HOST).iter().map(|field| field.to_str().unwrap_or_default());
    let (field, in_target) = (fields.next(), head.uri.authority().map(|authority| authority.as_str()));
    if fields.next().is_some() {
        return Err(mismatch(None, "the request has more than one Host"));
    }
    let named = in_target.or(field).map(split_port);

    let route = match (named, call.last_route()) {
        (Some((host, _)), Some(route)) if host == route.host => route,
        _ => {
            let site = match named {
                Some((host, _)) => {
                    Site::parse(host).ok_or_else(|| mismatch(None, "the Host is not a host name"))?
                }
                None => call.tls_site().cloned().unwrap_or(Site::Address(call.address())),
            };
            if call.tls_site().is_some_and(|tls| *tls != site) {
                return Err(mismatch(Some(site), "the request's host is not the one that TLS named"));
            }
            call.route_to(site.clone()).map_err(|refusal| (site.name().map(|_| site.clone()), refusal))?
        }
    };
    if let Some(other) = [in_target, field].into_iter().flatten().find(|name| !agrees(name, &route)) {
        return Err(mismatch(Site::parse(split_port(other).0), "the request names another host or port"));
    }

    // A signature may cover the field, so it keeps a port that it did not need.
    let (host, port) = named.unwrap_or(("", (!matches!(route.port(), 80 | 443)).then_some("")));
    if host != route.host
        || field.is_none()
        || in_target.is_some()
        || port.is_some_and(|port| port.starts_with('0'))
    {
        let spelled = match port {
            Some(_) => HeaderValue::try_from(format!("{}:{}", route.host, route.port())),
            None => HeaderValue::from_str(&route.host),
        };
        head.headers.insert(HOST, spelled.map_err(|_| mismatch(None, "the Host is not a host name"))?);
    }
    if head.uri.authority().is_some() {
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    }
    Ok(route)
}

fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => (host, Some(port)),
        _ => (authority, None),
    }
}

fn agrees(authority: &str, route: &Route) -> bool {
    let (host, port) = split_port(authority);
    (host == route.host || Site::parse(host).is_some_and(|site| site == route.site))
        && port.is_none_or(|port| port.parse() == Ok(route.port()))
}

/// Refuses what would turn the connection into something unjudged, notes other spellings of the
/// method and path in `asked`, and removes the fields that belong to this hop. Returns whether the
/// request asks for a WebSocket.
pub fn examine(head: &mut Parts, asked: &mut Asked, route: &Route) -> Result<bool, Refusal> {
    let path = head.uri.path();
    if !(path.starts_with('/') || (path == "*" && head.method == Method::OPTIONS)) {
        return Err(refusal(Reason::Path, "the request's target is not a path"));
    }

    let mut has_hop_fields = false;
    for (name, value) in &head.headers {
        match role(name) {
            Role::Ordinary => {}
            Role::Hop => has_hop_fields = true,
            Role::OtherHost if route.check == Check::Address || other_hosts_agree(name, value, route) => {}
            Role::OtherHost => {
                return Err(refusal(Reason::NameMismatch, format!("{name} names another host")));
            }
            Role::OtherMethod => {
                asked.other_methods.push(value.to_str().unwrap_or_default().to_ascii_uppercase())
            }
            Role::OtherPath => asked.other_path = true,
        }
    }
    for part in head.uri.query().into_iter().flat_map(|query| query.split(';')) {
        let overrides = form_urlencoded::parse(part.as_bytes())
            .filter(|(name, _)| matches!(&**name, "_method" | ".method" | " method" | "$httpMethod"));
        asked.other_methods.extend(overrides.map(|(_, method)| method.to_ascii_uppercase()));
    }
    if has_hop_fields { end_hop(head) } else { Ok(false) }
}

fn other_hosts_agree(name: &HeaderName, value: &HeaderValue, route: &Route) -> bool {
    let Ok(text) = value.to_str() else { return false };
    if name != "forwarded" {
        return text.split(',').all(|host| agrees(host.trim(), route));
    }
    let pairs = text.split([',', ';']).filter_map(|pair| pair.split_once('='));
    let mut hosts = pairs.filter(|(key, _)| key.trim().eq_ignore_ascii_case("host"));
    hosts.all(|(_, host)| agrees(host.trim().trim_matches('"'), route))
}

fn end_hop(head: &mut Parts) -> Result<bool, Refusal> {
    let headers = &mut head.headers;
    if !is_chunked_at_most(headers) {
        return Err(refusal(Reason::Protocol, "a transfer coding other than chunked"));
    }
    let mut websocket = false;
    for protocol in tokens(headers, UPGRADE) {
        match &*protocol.to_ascii_lowercase() {
            b"websocket" if head.method == Method::GET && head.version == Version::HTTP_11 => {
                websocket = true
            }
            // Java's and Apache's clients offer these unasked, and go on in HTTP/1.1 if ignored.
            b"h2c" | b"tls/1.2" => {}
            _ => return Err(refusal(Reason::Protocol, "only WebSocket may upgrade a connection")),
        }
    }
    let takes_trailers = lists(headers, TE, "trailers");
    remove_hop_fields(headers);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if websocket {
        announce_websocket(headers);
    }
    Ok(websocket)
}

/// Makes the head state the length that the body really has, or none.
pub fn state_length(headers: &mut HeaderMap, length: Option<u64>) {
    match length {
        Some(0) if !headers.contains_key(CONTENT_LENGTH) => None,
        Some(length) => headers.insert(CONTENT_LENGTH, length.into()),
        None => headers.remove(CONTENT_LENGTH),
    };
}

/// Removes what a response says of its own hop, and its advice to go around the gateway.
pub fn clean_response(headers: &mut HeaderMap) -> anyhow::Result<()> {
    if headers.keys().any(|name| role(name) == Role::Hop || name == http::header::ALT_SVC) {
        if headers.contains_key(TRANSFER_ENCODING) {
            anyhow::ensure!(is_chunked_at_most(headers), "it used a transfer coding other than chunked");
            headers.remove(CONTENT_LENGTH);
        }
        headers.remove(http::header::ALT_SVC);
        remove_hop_fields(headers);
    }
    Ok(())
}

pub fn asks_to_close(headers: &HeaderMap) -> bool {
    lists(headers, CONNECTION, "close") && !is_websocket(headers)
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    lists(headers, UPGRADE, "websocket")
}

pub fn announce_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

fn remove_hop_fields(headers: &mut HeaderMap) {
    let is_named =
        |name: &HeaderName, token: &[u8]| token.eq_ignore_ascii_case(name.as_ref()) && name != HOST;
    // Nearly always `Connection` is "keep-alive" or "close", and names nothing further.
    let named: Vec<&[u8]> = tokens(headers, CONNECTION)
        .filter(|token| !token.eq_ignore_ascii_case(b"keep-alive") && !token.eq_ignore_ascii_case(b"close"))
        .collect();
    let goes =
        |name: &&HeaderName| role(name) == Role::Hop || named.iter().any(|token| is_named(name, token));
    for name in headers.keys().filter(goes).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

fn is_chunked_at_most(headers: &HeaderMap) -> bool {
    let mut codings = tokens(headers, TRANSFER_ENCODING);
    codings.next().is_none_or(|coding| coding.eq_ignore_ascii_case(b"chunked")) && codings.next().is_none()
}

fn lists(headers: &HeaderMap, name: impl http::header::AsHeaderName, token: &str) -> bool {
    tokens(headers, name).any(|listed| listed.eq_ignore_ascii_case(token.as_bytes()))
}

fn tokens(headers: &HeaderMap, name: impl http::header::AsHeaderName) -> impl Iterator<Item = &[u8]> {
    let parts =
        headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    parts.map(<[u8]>::trim_ascii).filter(|token| !token.is_empty())
}
