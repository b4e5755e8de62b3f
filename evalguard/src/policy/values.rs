//! Checks on single values. Spaces around a value never matter, nor do capitals where they have no
//! meaning.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use evalguard_common::verdict::DNS_PORT;
use evalguard_common::{Address, Class, Protocol};
use ipnet::{IpNet, Ipv4Net};
use toml::Value;

use super::diagnostic::Problem;
use super::{Check, CredentialMode, OnTrip, request};

type Checked<T> = Result<T, Problem>;

pub(super) fn version(number: &i64) -> Checked<()> {
    if *number == 1 {
        return Ok(());
    }
    Err(Problem::new(format!("this evalguard reads policies of version 1, not {number}"))
        .help("upgrade evalguard, or write the policy as version = 1"))
}

fn keyword<T: Copy>(typed: &str, what: &str, choices: &[(&str, T)]) -> Checked<T> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(typed.trim()));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        Problem::new(format!("`{typed}` is not {what}")).choose_from(typed, &words)
    })
}

pub(super) fn check(typed: &str) -> Checked<Check> {
    keyword(typed, "a check", &[Check::Request, Check::Name, Check::Address].map(|it| (it.as_str(), it)))
}

pub(super) fn range_check(typed: &str) -> Checked<()> {
    match check(typed)? {
        Check::Address => Ok(()),
        other => Err(Problem::new(format!("a range has no name, so the `{other}` check cannot apply to it"))
            .help("remove this line, or write a [[host]] with a name and `private`")),
    }
}

pub(super) fn protocol(typed: &str) -> Checked<Protocol> {
    keyword(typed, "a protocol that a policy can open", &[("tcp", Protocol::Tcp), ("udp", Protocol::Udp)])
}

pub(super) fn on_trip(typed: &str) -> Checked<OnTrip> {
    let actions = [("block", OnTrip::Block), ("freeze", OnTrip::Freeze), ("kill", OnTrip::Kill)];
    keyword(typed, "an action", &actions)
}

pub(super) fn credential_mode(typed: &str) -> Checked<CredentialMode> {
    keyword(
        typed,
        "a rule for credentials",
        &[("minted", CredentialMode::Minted), ("any", CredentialMode::Any)],
    )
}

pub(super) fn port(number: &i64) -> Checked<u16> {
    let port = u16::try_from(*number).ok().filter(|port| *port != 0);
    port.ok_or_else(|| Problem::new(format!("{number} is not a port")).help("ports go from 1 to 65535"))
}

pub(super) fn outbound_port(number: &i64) -> Checked<u16> {
    match port(number)? {
        DNS_PORT => {
            Err(Problem::new("port 53 cannot be opened: evalguard answers all of a job's DNS itself")
                .help("remove it; the hosts that the policy lists resolve without it"))
        }
        port => Ok(port),
    }
}

/// Whether a policy's `methods` can hold this one, spelled as it is.
pub fn is_method(text: &str) -> bool {
    method(text).is_ok_and(|listed| listed == text)
}

pub(super) fn method(typed: &str) -> Checked<String> {
    let method = typed.trim().to_ascii_uppercase();
    if method == "CONNECT" {
        return Err(Problem::new("CONNECT is always refused: a tunnel cannot be checked").help("remove it"));
    }
    let word =
        !method.is_empty() && method.bytes().all(|b| b.is_ascii_alphabetic() || b == b'-' || b == b'_');
    if !word || method == "ANY" || method == "ALL" {
        return Err(Problem::new(format!("`{typed}` is not an HTTP method"))
            .help("list each one, as in [\"GET\", \"POST\"], or leave `methods` out to allow any"));
    }
    Ok(method)
}

pub(super) fn path_prefix(typed: &str) -> Checked<String> {
    let path = typed.trim();
    if let Some((_, rest)) = path.split_once("://").filter(|_| !path.starts_with('/')) {
        let path = rest.find('/').map_or("/", |slash| &rest[slash..]);
        Err(Problem::new("this is a URL, not a path").replace("give only its path", format!("{path:?}")))
    } else if !path.starts_with('/') {
        Err(Problem::new("a path starts with `/`").replace("add it", format!("{:?}", format!("/{path}"))))
    } else if let Some(end) = path.find(['?', '#']) {
        Err(Problem::new("only the path is matched, never a query or fragment")
            .replace("leave it out", format!("{:?}", &path[..end])))
    } else if path.split('/').any(|segment| !is_pattern(segment)) {
        Err(Problem::new("`*` stands for one whole segment")
            .help("write it alone, as in \"/repos/*/issues\"; a prefix already covers all that is below it"))
    } else if path.contains(['{', '}']) {
        Err(Problem::new("a path has no named placeholders").help("write `*` for one segment"))
    } else if request::is_ambiguous(path.strip_suffix('$').unwrap_or(path)) {
        Err(Problem::new("no request can match this path: servers disagree on what it means")
            .help("write it with no empty, `.` or `..` segment, no backslash and no stray `%`"))
    } else {
        Ok(path.to_owned())
    }
}

/// A literal, `*`, or `*:verb`.
fn is_pattern(segment: &str) -> bool {
    let literal = segment.strip_prefix("*:").unwrap_or(segment);
    matches!(segment, "*" | "*$") || !literal.contains('*')
}

pub(super) fn metadata(what: &dyn Display) -> Problem {
    Problem::new(format!("`{what}` is a cloud metadata service, which no policy can open"))
        .help("remove it; hand the job what it needs through [env] or a [[credential]]")
}

/// An address or a range. IPv4 written as IPv6 comes out as IPv4.
pub(super) fn network(typed: &str) -> Checked<IpNet> {
    let text = typed.trim();
    let parsed = text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    // Some programs read 010.0.0.1 as octal, so it is held to the standard library's stricter form.
    let plain = text.split('/').next().is_some_and(|address| address.parse::<IpAddr>().is_ok());
    let Some(mut range) = parsed.filter(|_| plain) else {
        return Err(Problem::new(format!("`{typed}` is not an address or a range")).help(
            "write it as \"10.0.7.4/32\", \"10.0.5.0/24\" or \"fd12:3456::/48\"; names go in `allow`",
        ));
    };
    if let (IpNet::V6(_), IpAddr::V4(v4)) = (range, range.addr().to_canonical())
        && let Some(Ok(mapped)) = range.prefix_len().checked_sub(96).map(|bits| Ipv4Net::new(v4, bits))
    {
        range = mapped.into();
    }
    if range != range.trunc() {
        let (one, all) = (IpNet::from(range.addr()), range.trunc());
        return Err(Problem::new(format!("`{text}` could mean one address or its whole network"))
            .help(format!("write \"{one}\" for the address, or \"{all}\" for the network")));
    }
    if range.prefix_len() == range.max_prefix_len() && Address::from(range.addr()).class() == Class::Metadata
    {
        return Err(metadata(&range.addr()));
    }
    Ok(range)
}

pub(super) fn public_network(typed: &str) -> Checked<IpNet> {
    let range = network(typed)?;
    let never = |address| matches!(Address::from(address).class(), Class::Loopback | Class::LinkLocal);
    if never(range.network()) && never(range.broadcast()) {
        return Err(Problem::new("loopback and link-local addresses are never public")
            .help("open one port of such an address with a [[range]]"));
    }
    Ok(range)
}

pub(super) fn proxy(typed: &str) -> Checked<String> {
    let text = typed.trim();
    let refuse = |cause: &str| Problem::new(cause).help("write it as \"http://proxy.corp.example:3128\"");
    let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let url =
        url::Url::parse(&text).map_err(|error| refuse(&format!("this is not a proxy's URL: {error}")))?;
    let (Some(host), Some(port), "http") = (url.host(), url.port_or_known_default(), url.scheme()) else {
        return Err(refuse("only an http:// proxy can be used"));
    };
    if !url.username().is_empty() || url.password().is_some() {
        return Err(refuse("a proxy's URL cannot hold a password: the policy is copied into every log"));
    }
    if url.path() != "/" || url.query().is_some() {
        return Err(refuse("a proxy's URL has no path"));
    }
    let host = host.to_string();
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) if Address::from(address).class() == Class::Metadata => Err(metadata(&address)),
        Err(_) if host.parse::<super::HostName>().is_err() => Err(refuse("this is not a host name")),
        _ => Ok(format!("http://{host}:{port}")),
    }
}

pub(super) fn variable(typed: &str) -> Checked<String> {
    let name = typed.trim();
    let word = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    if word && name.starts_with(|c: char| !c.is_ascii_digit()) {
        return Ok(name.to_owned());
    }
    Err(Problem::new("this is not a variable's name")
        .help("give one exact name, as in \"TASK_ID\", with no `$`, value or wildcard"))
}

pub(super) fn header(typed: &str) -> Checked<String> {
    match http::HeaderName::try_from(typed.trim()).map(|name| name.to_string()) {
        Ok(name)
            if ["host", "content-length", "transfer-encoding", "connection", "upgrade"].contains(&&*name) =>
        {
            Err(Problem::new(format!("`{name}` cannot carry a credential")).help("name the API's own header"))
        }
        Ok(name) => Ok(name),
        Err(_) => Err(Problem::new("this is not a header's name")
            .help("give only the name, as in \"Authorization\"; the job writes `Bearer` itself")),
    }
}

pub(super) fn parameter(typed: &str) -> Checked<String> {
    let name = typed.trim();
    if name.is_empty() || !name.bytes().all(|b| b.is_ascii_graphic() && !b"?&=#%".contains(&b)) {
        return Err(Problem::new("this is not a parameter's name").help("give only the name, as in \"key\""));
    }
    Ok(name.to_owned())
}

pub(super) fn escape(typed: &str) -> Checked<String> {
    let name = super::model::escape_name(typed);
    if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_') {
        return Err(Problem::new(format!("`{typed}` is not a way of escape"))
            .help("give the word from evalguard's refusal, such as \"SYS_ADMIN\""));
    }
    Ok(name)
}

/// An absolute path, or one under `~`.
pub(super) fn job_path(typed: &str) -> Checked<PathBuf> {
    let path = Path::new(typed.trim());
    if path.starts_with("~") { plain_path(path) } else { absolute_path(typed) }
}

pub(super) fn absolute_path(typed: &str) -> Checked<PathBuf> {
    let path = Path::new(typed.trim());
    if !path.is_absolute() {
        return Err(Problem::new(format!("`{typed}` is not an absolute path"))
            .help("start it with `/`; in [files], `~/` is the caller's home"));
    }
    plain_path(path)
}

fn plain_path(path: &Path) -> Checked<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir)
        || path.to_string_lossy().contains(['*', '\0'])
    {
        return Err(
            Problem::new("a path here has no `..` and no wildcard").help("name the file or directory")
        );
    }
    Ok(path.components().collect())
}

/// `None` is unlimited.
fn limit(value: &Value, what: &str, example: &str, read: fn(&str) -> Option<u64>) -> Checked<Option<u64>> {
    let text = match value {
        Value::String(text) if text.trim().eq_ignore_ascii_case("unlimited") => return Ok(None),
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    };
    let amount = read(&text).filter(|amount| i64::try_from(*amount).is_ok()).map(Some);
    amount.ok_or_else(|| {
        Problem::new(format!("`{text}` is not {what}"))
            .help(format!("write it as {example}, or \"unlimited\""))
    })
}

pub(super) fn count(value: &Value) -> Checked<Option<u64>> {
    limit(value, "a count", "a whole number, such as 200 or 100_000", |text| text.parse().ok())
}

pub(super) fn size(value: &Value) -> Checked<Option<u64>> {
    limit(value, "a size", "\"50MB\" or \"1.5GiB\"", |text| {
        let has_unit = text.ends_with(char::is_alphabetic);
        if has_unit { text.parse().ok().map(|size: ByteSize| size.0) } else { text.parse().ok() }
    })
}

pub(super) fn milliseconds(value: &Value) -> Checked<Option<u64>> {
    limit(value, "a duration", "a time with its unit, such as \"90s\", \"2h 30m\" or \"3d\"", |text| {
        u64::try_from(duration(text)?.as_millis()).ok().filter(|milliseconds| *milliseconds > 0)
    })
}

/// A length of time in days or less, such as `90d` or `1h 30m`.
pub fn duration(text: &str) -> Option<Duration> {
    // 1:30 could be hours or minutes.
    let span = text.trim().to_ascii_lowercase().parse::<jiff::Span>().ok().filter(|_| !text.contains(':'))?;
    span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}
