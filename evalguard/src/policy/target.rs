//! A host as people type it: with a port, in capitals, in another script, or as a pasted URL.

use std::net::{IpAddr, SocketAddr};

use evalguard_common::{Address, Class};
use ipnet::IpNet;

use super::HostName;
use super::diagnostic::Problem;
use super::values;

/// Names that only ever lead to a metadata address.
pub const METADATA_NAMES: [&str; 3] =
    ["metadata.google.internal", "metadata.goog", "metadata.tencentyun.com"];

/// A host to allow, and the one port that its spelling names.
pub(super) fn host_and_port(typed: &str) -> Result<(HostName, Option<u16>), Problem> {
    let typed = typed.trim();
    if typed.contains([',', ' ', '\t', '\n']) {
        let names: Vec<_> = typed.split([',', ' ', '\t', '\n']).filter(|name| !name.is_empty()).collect();
        let list: Vec<_> = names.iter().map(|name| format!("{name:?}")).collect();
        let problem = Problem::new("a host name has no spaces or commas");
        return Err(problem.replace("give each host by itself", list.join(", ")));
    }
    if let Ok(range) = typed.parse::<IpNet>() {
        return Err(not_a_name(range, None));
    }
    let (scheme, authority, tail) = split_url(typed);
    if authority.contains('@') {
        let fix = "give only the host; a password or token goes in a [[credential]]";
        return Err(Problem::new("a host has no user name or password").help(fix));
    }
    let (host, port) = split_port(authority)?;
    let port = match (port, scheme.to_ascii_lowercase().as_str()) {
        (Some(_), _) | (None, "") => port,
        (None, "https" | "wss") => Some(443),
        (None, "http" | "ws") => Some(80),
        (None, _) => {
            let fix = format!("write `{host}:PORT`, with check = \"address\" if it is not HTTP or TLS");
            return Err(Problem::new(format!("the port of `{scheme}://` is not known")).help(fix));
        }
    };
    if let Ok(address) = host.parse::<IpAddr>() {
        return Err(not_a_name(address.to_canonical().into(), port));
    }
    let name = host_name(host)?;
    if METADATA_NAMES.contains(&name.as_str()) {
        return Err(values::metadata(&name));
    }
    if !matches!(tail, "" | "/") {
        let path = tail.split(['?', '#']).next().filter(|path| !path.is_empty()).unwrap_or("/");
        let fix = format!("allow the whole host, or write a [[host]] with paths = [{path:?}]");
        return Err(
            Problem::new("this is a URL with a path, not a host").replace(fix, format!("{authority:?}"))
        );
    }
    Ok((name, port.map(|port| values::outbound_port(&port.into())).transpose()?))
}

/// The scheme, which is empty if there is none, the authority, and the rest as it was typed.
pub(super) fn split_url(typed: &str) -> (&str, &str, &str) {
    let is_scheme =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    let (scheme, rest) =
        typed.split_once("://").filter(|(scheme, _)| is_scheme(scheme)).unwrap_or(("", typed));
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    (scheme, authority, tail)
}

pub(super) fn split_port(authority: &str) -> Result<(&str, Option<u16>), Problem> {
    let bare = authority.trim_matches(['[', ']']);
    match authority.rsplit_once(':') {
        Some((host, port)) if bare.parse::<IpAddr>().is_err() => match port.parse() {
            Ok(port) => Ok((host.trim_matches(['[', ']']), Some(port))),
            Err(_) => Err(Problem::new(format!("`{port}` is not a port"))
                .help("give one port from 1 to 65535; a [[host]] takes a list, as ports = [8000, 8001]")),
        },
        _ => Ok((bare, None)),
    }
}

fn host_name(typed: &str) -> Result<HostName, Problem> {
    if typed.contains('*') || typed.starts_with('.') {
        let domain = typed.rsplit('*').next().unwrap_or_default().trim_start_matches(['.', '-']);
        let domain = if domain.is_empty() { "example.net" } else { domain };
        let cause =
            format!("wildcards are refused: `{typed}` would also admit hosts such as staging.{domain}");
        let fix = "list each exact host; `evalguard run --observe` and `evalguard policy draft` find them";
        return Err(Problem::new(cause).help(fix));
    }
    let international = || idna::domain_to_ascii(typed).ok()?.parse().ok();
    typed.parse().ok().or_else(international).ok_or_else(|| {
        Problem::new(format!("`{typed}` is not a host name"))
            .help("a name is labels of up to 63 letters, digits and hyphens, as in maps.example.net")
    })
}

fn not_a_name(range: IpNet, port: Option<u16>) -> Problem {
    let single = range.prefix_len() == range.max_prefix_len();
    let shown = if single { range.addr().to_string() } else { range.to_string() };
    let ports = port.map_or("80, 443".to_owned(), |port| port.to_string());
    let table = format!("[[range]]\ncidr = \"{}\"\nports = [{ports}]", range.trunc());
    let fix = match (Address::from(range.addr()).class(), port) {
        (Class::Metadata, _) if single => return values::metadata(&shown),
        (Class::Loopback, Some(port)) => {
            format!("write \"localhost:{port}\", or open it by address:\n{table}")
        }
        _ => format!("open it by address, in a policy file:\n{table}"),
    };
    let shown = port.map_or(shown, |port| SocketAddr::new(range.addr(), port).to_string());
    Problem::new(format!("`{shown}` is an address, not a host name")).help(fix)
}
