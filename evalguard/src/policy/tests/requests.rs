use evalguard_common::Reason;
use percent_encoding::percent_decode_str;
use proptest::prelude::*;

use super::*;

#[track_caller]
fn assert_paths(pattern: &str, admitted: &str, refused: &str) {
    let policy = valid(&format!("host = [{{name = 'h', paths = ['{pattern}']}}]"));
    let judge = |path| policy.judge_request(&name("h"), 443, "GET", path).map(|_| ());
    admitted.split_whitespace().for_each(|path| assert_eq!(judge(path), Ok(()), "{path}"));
    refused.split_whitespace().for_each(|path| assert_eq!(judge(path), Err(Reason::Path), "{path}"));
}

#[test]
fn prefixes_match_by_whole_segments() {
    for prefix in ["/v1", "/v1/"] {
        assert_paths(prefix, "/v1 /v1/ /v1/a/b/ /v1?x=/../", "/ /v10 /v1x/a /V1/a /a/v1 v1/a * /?/v1");
    }
    assert_paths("/", "/ /a", "* /a/../b");
    assert_paths("/r/*/issues", "/r/a/issues/1 /r/a%20b/issues", "/r/issues /r//issues /r/a/b/issues");
    assert_paths("/r/*", "/r/a /r/a/b", "/r /r/");
    assert_paths("/v1/chat$", "/v1/chat /v1/chat/ /v1/chat?a", "/v1/chat/a /v1/chat// /v1/chat$ /v1/chat;a");
    assert_paths("/m/*$", "/m/a", "/m/a/b /m/a%2fb /m");
    assert_paths(
        "/m/*:run$",
        "/m/a:run",
        "/m/:run /m/a:stop /m/a:rerun /m/a:stop:run /m/a%2fb:run /m/a:run/b",
    );
}

#[test]
fn no_spelling_leaves_a_prefix() {
    let refused = r"/v1/../x /v1/.. /v1/./a /v1/%2e%2e/x /v1/.%2E/x /v1/..%2fx /v1/a%2f..%2f..%2fx /v1%2f..%2fx
        /v1/%252e%252e/x /v1/%25%32%65%25%32%65/x /v1/%%32e%%32e/x /v1/%u002e%u002e/x /v1/%25u002e /v1/%2
        /v1/..\x /v1/..%5cx /v1/a\..\..\x /v1/..;/x /v1/..;a=b/x /v1/..%3b/x /v1/;/../x /v1;/../x /v1;a/b
        //v1/a /v1//a /v1/..%00/x /v1/..%20/x /v1/..+/x /v1/.%09./x /v1/%c0%ae%c0%ae/x /v1/%ef%bc%8e%ef%bc%8e/x
        /v1/．．/x /v1/..%3f /v1/a#/../../x /v1/a%0d%0a /%761/a /v1%2fa";
    assert_paths(
        "/v1/",
        "/v1/a..b /v1/.well-known /v1/a;b /v1/100%25 /v1/caf%C3%A9 /v1/c++ /v1/a%20b",
        refused,
    );
    assert_paths(
        "/r/*/read",
        "/r/a/read",
        "/r/a%2fwrite/read /r/a;/read /r/a%3f/read /r/a%23/read /r/../read",
    );
}

#[test]
fn scoped_npm_packages_work() {
    assert_paths(
        "/npm/",
        "/npm/@scope%2fname /npm/%40scope%2Fname /npm/@scope/name/-/name-1.0.0.tgz",
        "/npm%2fx",
    );
    assert_paths("/npm/*", "/npm/@scope%2fname", "/npm/@scope%2f..%2f..%2fx");
    assert_paths("/@scope%2fname", "/@scope%2fname /%40scope%2Fname", "/@scope%2fother /@scope");
}

#[test]
fn any_entry_may_match_and_the_reason_is_the_nearest_miss() {
    let policy = valid(
        "allow = ['open']\nhost = [
            {name = 'h', methods = ['GET'], paths = ['/a']},
            {name = 'h', methods = ['POST'], paths = ['/b']},
            {name = 'h', paths = ['/a/token'], credentials = 'any', ports = [80]},
        ]",
    );
    let judge = |host, port, method, path| {
        policy.judge_request(&name(host), port, method, path).map(|it| it.credentials)
    };
    assert_eq!(judge("h", 443, "POST", "/b"), Ok(CredentialMode::Minted));
    assert_eq!(judge("h", 80, "GET", "/a/token"), Ok(CredentialMode::Any));
    assert_eq!(judge("h", 443, "POST", "/a"), Err(Reason::Method));
    assert_eq!(judge("h", 443, "get", "/a"), Err(Reason::Method));
    assert_eq!(judge("h", 443, "PUT", "/c"), Err(Reason::Method));
    assert_eq!(judge("h", 443, "GET", "/c"), Err(Reason::Path));
    assert_eq!(judge("h", 8443, "GET", "/a"), Err(Reason::Port));
    assert_eq!(judge("staging.h", 443, "GET", "/a"), Err(Reason::Host));
    assert_eq!(judge("open", 443, "GET", "//x/../%"), Ok(CredentialMode::Minted));
}

#[test]
fn the_open_web_does_not_lift_a_listed_hosts_rules() {
    for (level, check) in [("address", Check::Address), ("name", Check::Name), ("request", Check::Request)] {
        let policy = valid(&format!(
            "check = '{level}'\nnetwork.open_web = true\nbudget = {{connects = 1, requests = 1}}\n\
            host = [{{name = 'h', check = 'request', methods = ['GET']}}]"
        ));
        assert_eq!(policy.judge_request(&name("other"), 443, "PUT", "/").map(|it| it.check), Ok(check));
        assert_eq!(policy.judge_request(&name("other"), 22, "PUT", "/"), Err(Reason::Port));
        assert_eq!(policy.judge_request(&name("h"), 443, "PUT", "/"), Err(Reason::Method));
    }
}

/// Where a server ends up that decodes so many times, and may fold backslashes and drop parameters.
fn as_a_server_reads(path: &str, decodings: usize, lax: bool) -> Vec<String> {
    let path =
        (0..decodings).fold(path.to_owned(), |path, _| percent_decode_str(&path).decode_utf8_lossy().into());
    let path = if lax { path.replace('\\', "/") } else { path };
    let mut segments = Vec::new();
    for segment in path.split('/').map(|it| if lax { it.split(';').next().unwrap() } else { it }) {
        match segment {
            "" | "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment.to_owned()),
        }
    }
    segments
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_admitted_path_is_inside_for_every_server(
        path in r"/r/(a|\.|%2e|%2f|%25|2e|;|\\|/){1,3}/x(/(a|\.\.|\.|%2e|%252e|%2f|%5c|;|%3b|\\){1,3}){0,3}",
    ) {
        static POLICY: std::sync::LazyLock<Policy> =
            std::sync::LazyLock::new(|| valid("host = [{name = 'h', paths = ['/r/*/x']}]"));
        if POLICY.judge_request(&name("h"), 443, "GET", &path).is_ok() {
            for (decodings, lax) in (0..4).flat_map(|count| [(count, false), (count, true)]) {
                let read = as_a_server_reads(&path, decodings, lax);
                prop_assert!(read.len() >= 3 && read[0] == "r" && read[2] == "x", "{:?}", read);
            }
        }
    }
}
