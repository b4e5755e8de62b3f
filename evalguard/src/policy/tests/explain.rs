use evalguard_common::{Reason, Route};

use super::*;

const POLICY: &str = "
allow = ['maps.example.net', 'localhost:8000']
host = [
    {name = 'api.example.net', methods = ['POST'], paths = ['/v1'], private = ['10.0.5.0/24']},
    {name = 'tls.example.net', check = 'name'},
    {name = 'git.example.net', check = 'address', ports = [22]},
]
range = [
    {cidr = '10.0.7.4', ports = [5432]},
    {cidr = '2001:db8::/64', ports = [123], protocol = 'udp'},
    {cidr = '169.254.0.0/16', ports = [81]},
]";

#[track_caller]
fn assert_verdicts(policy: &str, cases: &[(&str, Result<Route, Reason>)]) {
    let policy = valid(policy);
    for (question, expected) in cases {
        let (method, target) =
            question.split_once(' ').map_or((None, *question), |(m, t)| (Some(m.to_owned()), t));
        let mut target: Target = target.parse().unwrap();
        target.method = method;
        let explanation = policy.explain(&target);
        assert_eq!(explanation.verdict, *expected, "{explanation}");
    }
}

#[test]
fn hosts_and_urls() {
    assert_verdicts(
        POLICY,
        &[
            ("Maps.Example.NET.", Ok(Route::Gateway)),
            ("maps.example.net:8443", Err(Reason::Port)),
            ("maps.example.net:53", Err(Reason::Port)),
            ("udp://maps.example.net:443", Err(Reason::Protocol)),
            ("staging.maps.example.net", Err(Reason::Host)),
            ("https://maps.example.net@other.example/", Err(Reason::Host)),
            ("other.example/?to=https://maps.example.net", Err(Reason::Host)),
            ("metadata.google.internal", Err(Reason::Metadata)),
            ("https://tls.example.net/x", Ok(Route::Name)),
            ("http://tls.example.net/x", Ok(Route::Gateway)),
            ("git.example.net", Ok(Route::Address)),
            ("https://git.example.net", Err(Reason::Port)),
            ("api.example.net", Ok(Route::Gateway)),
            ("https://api.example.net/v1/x", Ok(Route::Gateway)),
            ("POST https://api.example.net/v1/x?a=b", Ok(Route::Gateway)),
            ("GET https://api.example.net/v1/x", Err(Reason::Method)),
            ("GET api.example.net", Err(Reason::Method)),
            ("https://api.example.net", Err(Reason::Path)),
            ("https://api.example.net/x/../v1", Err(Reason::Path)),
        ],
    );
    let proxied = "check = 'name'\nallow = ['a']\nnetwork.proxy = 'p:3128'\nhost = [{name = 'b', private = ['10.0.0.1']}]";
    assert_verdicts(proxied, &[("a", Ok(Route::Gateway)), ("b", Ok(Route::Name))]);
}

#[test]
fn addresses() {
    assert_verdicts(
        POLICY,
        &[
            ("10.0.7.4", Ok(Route::Address)),
            ("[::ffff:10.0.7.4]:5432", Ok(Route::Address)),
            ("postgres://me@10.0.7.4:5432/db", Ok(Route::Address)),
            ("10.0.7.4:22", Err(Reason::Port)),
            ("10.0.7.4:53", Err(Reason::Port)),
            ("udp://10.0.7.4:5432", Err(Reason::Protocol)),
            ("udp://[2001:db8::1]:123", Ok(Route::Address)),
            ("10.0.5.1", Err(Reason::Private)),
            ("fd12::1", Err(Reason::Private)),
            ("127.0.0.1:8000", Ok(Route::Gateway)),
            ("http://0x7f.1/", Err(Reason::Loopback)),
            ("::1", Ok(Route::Gateway)),
            ("169.254.77.1:81", Ok(Route::Address)),
            ("169.254.77.1:80", Err(Reason::LinkLocal)),
            ("169.254.169.254", Err(Reason::Metadata)),
            ("169.254.169.254:81", Err(Reason::Metadata)),
            ("64:ff9b::169.254.169.254", Err(Reason::Metadata)),
        ],
    );
    let site = "network.public = ['198.18.0.0/15']";
    assert_verdicts(site, &[("198.18.0.1", Err(Reason::Address))]);
    assert_verdicts(
        &format!("use = ['open-web']\n{site}"),
        &[
            ("198.18.0.1", Ok(Route::Gateway)),
            ("198.18.0.1:22", Err(Reason::Address)),
            ("any.example", Ok(Route::Gateway)),
            ("localhost", Err(Reason::Loopback)),
            ("10.0.0.1", Err(Reason::Private)),
        ],
    );
}

#[test]
fn odd_targets_are_errors() {
    for typed in
        ["", "a b", "*.example.net", "a:port", "10.0.0.0/8", "ftp://a", r"https://a\@b/", "1.2.3.4.5"]
    {
        assert!(typed.parse::<Target>().is_err(), "{typed}");
    }
}
