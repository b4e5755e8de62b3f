//! A connection's first bytes, and HTTP heads.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use evalguard::gateway::Terms;
use evalguard::gateway::greeting::{Opening, classify};
use evalguard::gateway::head::{self, Asked};
use evalguard::gateway::route::{Route, Router, Site, refusal};
use evalguard::policy::Check;
use evalguard::secrets::Refusal;
use evalguard_common::Reason;
use http::request::Parts;

use crate::job::{MAPS, POLICY, vault};
use crate::{Seeds, seeds};

pub fn heads() -> Seeds {
    seeds(&[
        "GET /v1/a?_method=get;b=1 HTTP/1.1\r\nX-Forwarded-Host: Maps.example.net.:443\r\nX-HTTP-Method-Override: get\r\n\r\n",
        "GET /v1/%41 HTTP/1.1\r\nConnection: upgrade, x-a\r\nUpgrade: websocket\r\nX-A: 1\r\nTE: trailers\r\n\r\n",
        "GET /v1/ HTTP/1.1\r\nForwarded: for=a;host=\"maps.example.net\"\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n",
        "POST /v1/../a HTTP/1.0\r\nX-Original-URL: /admin\r\nAlt-Svc: h3\r\n\r\n",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "SSH-2.0-client\r\n",
    ])
}

fn parse(bytes: &[u8]) -> Option<Parts> {
    let mut fields = [httparse::EMPTY_HEADER; 32];
    let mut request = httparse::Request::new(&mut fields);
    request.parse(bytes).ok().filter(httparse::Status::is_complete)?;
    let head = http::Request::builder().method(request.method?).uri(request.path?);
    let head = request.headers.iter().fold(head, |head, field| head.header(field.name, field.value));
    Some(head.body(()).ok()?.into_parts().0)
}

fn route_to_maps() -> Route {
    Route {
        terms: Arc::new(Terms { policy: POLICY.clone(), vault: vault() }),
        site: Site::parse(MAPS.host).unwrap(),
        destination: ([192, 0, 2, 1], 443).into(),
        check: Check::Request,
        unlisted: false,
        host: MAPS.host.into(),
        logged: None,
    }
}

/// More bytes never change the protocol, and a request is never tunnelled as something else.
pub fn greeting(bytes: &[u8]) -> Option<()> {
    let opening = classify(bytes);
    assert_eq!((0..=bytes.len()).find_map(|length| classify(&bytes[..length])), opening);
    parse(bytes)?;
    assert_eq!(opening, Some(Opening::Http1));
    Some(())
}

/// What goes on has no field of this hop, and no reading of it has another host, method or path.
pub fn http_head(bytes: &[u8]) -> Option<()> {
    let mut request = parse(bytes)?;
    let mut response = request.headers.clone();
    if head::clean_response(&mut response).is_ok() {
        assert!(
            !["connection", "transfer-encoding", "alt-svc"].iter().any(|&name| response.contains_key(name))
        );
        assert!(
            !(request.headers.contains_key("transfer-encoding") && response.contains_key("content-length"))
        );
    }

    let route = route_to_maps();
    let mut asked = Asked::new(&request);
    let is_websocket = head::examine(&mut request, &mut asked, &route).ok()?;
    asked.judge(&route).ok()?;
    let url =
        |host: &str, target: &str| url::Url::parse(&format!("https://{}{target}", host.trim())).unwrap();
    let target = url(MAPS.host, request.uri.path_and_query()?.as_str());
    crate::policy::assert_allowed(&target);
    assert_eq!(request.method, "GET");
    assert!(
        target
            .query_pairs()
            .all(|(name, value)| name != "_method" || value.to_uppercase().starts_with("GET"))
    );
    for (name, value) in &request.headers {
        let value = String::from_utf8_lossy(value.as_bytes());
        match &*name.as_str().replace('_', "-") {
            "x-forwarded-host" => {
                value.split(',').for_each(|host| crate::policy::assert_allowed(&url(host, "/v1")))
            }
            "x-http-method-override" => assert!(value.eq_ignore_ascii_case("GET")),
            "x-original-url" => panic!("another path goes on"),
            _ => assert_ne!(name, "transfer-encoding"),
        }
    }
    assert_eq!(request.headers.contains_key("upgrade"), is_websocket);
    assert_eq!(request.headers.contains_key("connection"), is_websocket);
    Some(())
}

pub fn hosts() -> Seeds {
    seeds(&[
        "GET /v1 HTTP/1.1\r\nHost: Maps.example.net.:0443\r\n\r\n",
        "GET https://maps.example.net:443/v1?a@b HTTP/1.1\r\nHost: maps.example.net\r\n\r\n",
        "GET http://maps.example.net@[::1]/ HTTP/1.0\r\nHost: a\r\nHost: b\r\n\r\n",
        "GET /v1 HTTP/1.0\r\n\r\n",
    ])
}

/// A connection on which one host is allowed.
struct ToMaps {
    route: Rc<Route>,
    has_tls: bool,
    is_used: bool,
}

impl Router for ToMaps {
    fn address(&self) -> IpAddr {
        self.route.destination.ip()
    }

    fn tls_site(&self) -> Option<&Site> {
        self.has_tls.then_some(&self.route.site)
    }

    fn last_route(&self) -> Option<Rc<Route>> {
        self.is_used.then(|| self.route.clone())
    }

    fn route_to(&self, site: Site) -> Result<Rc<Route>, Refusal> {
        (site == self.route.site).then(|| self.route.clone()).ok_or(refusal(Reason::NameMismatch, ""))
    }
}

/// What goes on names the judged host once, in one spelling, and earlier requests change nothing.
pub fn request_host(bytes: &[u8]) -> Option<()> {
    let (request, route) = (parse(bytes)?, Rc::new(route_to_maps()));
    let routed = |has_tls, is_used| {
        let mut head = request.clone();
        head::route(&ToMaps { route: route.clone(), has_tls, is_used }, &mut head).ok()?;
        let [host] = Vec::from_iter(head.headers.get_all("host"))[..] else { panic!("{:?}", head.headers) };
        assert!(host == MAPS.host || host == &format!("{}:443", MAPS.host), "{host:?}");
        assert_eq!(head.uri.authority(), None);
        Some(head.uri)
    };
    assert_eq!(routed(false, false), routed(false, true));
    assert_eq!(routed(true, false), routed(true, true));
    routed(true, false).map(drop)
}

pub fn sites() -> Seeds {
    seeds(&["Maps.Example.net.", "192.0.2.1", "[::ffff:192.0.2.1]", "0x7f.1", "a_b.xn--exmple-cua.0xg"])
}

/// A URL parser takes a host for the same name or address, or for none.
pub fn site(bytes: &[u8]) -> Option<()> {
    let text = str::from_utf8(bytes).ok()?;
    let ours = Site::parse(text)?;
    let theirs = match url::Host::parse(text).ok()? {
        url::Host::Domain(name) => name.trim_end_matches('.').to_owned(),
        url::Host::Ipv4(address) => address.to_string(),
        url::Host::Ipv6(address) => address.to_canonical().to_string(),
    };
    assert_eq!(ours.to_string(), theirs);
    Some(())
}
