//! What a host answers. The job must never get the real credential from it.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalguard::secrets::{Exchange, Scrubber, Vault};
use http::{HeaderMap, StatusCode, Uri};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use serde_json::Value;

use crate::job::*;
use crate::{Seeds, holds, piece_sizes, seeds};

/// Shared, since its search is slow to build.
static VAULT: LazyLock<Vault> = LazyLock::new(vault);

fn ask(request: &mut HeaderMap) -> Option<Exchange> {
    VAULT.screen(&MAPS, &mut Uri::default(), request).ok()
}

fn scrubber(status: u16, labels: &str) -> Scrubber {
    let (mut status, mut fields) =
        (StatusCode::from_u16(status).unwrap(), headers(labels.as_bytes()).unwrap());
    ask(&mut HeaderMap::new()).unwrap().response(&mut status, &mut fields).unwrap().unwrap()
}

/// What the job gets, unless the response is cut. It is the same however the body is split.
fn scrub(status: u16, labels: &str, body: &[u8], assert_clean: fn(&[u8])) -> Option<Vec<u8>> {
    let (whole, ended) = pass(scrubber(status, labels), body, usize::MAX);
    assert_clean(&whole);
    for size in piece_sizes(body) {
        let split = pass(scrubber(status, labels), body, size);
        assert_clean(&split.0);
        assert!(split.1 == ended && (!ended || split.0 == whole), "in pieces of {size}");
    }
    ended.then_some(whole)
}

fn assert_no_echo(output: &[u8]) {
    let readings = [
        Some(percent_decode(output).collect()),
        BASE64_STANDARD.decode(output).ok(),
        serde_json::from_slice::<Value>(output).ok().map(|value| value.to_string().into_bytes()),
    ];
    assert!(!holds(output, REAL) && !readings.iter().flatten().any(|reading| holds(reading, REAL)));
}

pub fn texts() -> Seeds {
    seeds(&[
        "data: ¤¤\n\nr3al/ ¤",
        &utf8_percent_encode(REAL, NON_ALPHANUMERIC).to_string(),
        &BASE64_STANDARD.encode(format!("u:{REAL}.")),
        &format!(r#"{{"key":"{}"}}"#, REAL.replace('/', "\\/").replace('K', "\\u004b")),
    ])
}

/// No decoding of a header or a body gives the credential, and only echoes are changed.
pub fn plain_echo(input: &[u8]) -> Option<()> {
    let body = with(REAL, input);
    if let Some(mut fields) = headers(&[b"x-echo:", &body[..]].concat()) {
        scrubber(200, "").trailers(&mut fields);
        fields.values().for_each(|value| assert_no_echo(value.as_bytes()));
    }
    let output = scrub(200, "", &body, assert_no_echo)?;
    assert!(
        output.len() == body.len() && output.iter().zip(&body).all(|(got, sent)| got == sent || *got == b'x')
    );
    Some(())
}

pub fn streams() -> Seeds {
    let text = seeds(&[
        "\0\0\0\0\x15¤\0\0\0\0\x01a",
        "\0\0\0\x19¤",
        "¤",
        "\0\0\0\0¤",
        "\x01¤",
        "\t\x07¤",
        "one ¤ two",
    ]);
    [text, vec![fragments(REAL.as_bytes(), 9, None), fragments(REAL.as_bytes(), 99, Some([0; 4]))]].concat()
}

/// The credential is neither on the wire, whatever framing the label claims, nor in a message.
pub fn framed_echo(input: &[u8]) -> Option<()> {
    let body = with(REAL, input);
    let assert_clean = |output: &[u8]| assert!(!holds(output, REAL));
    for (status, kind) in [(101, ""), (200, "application/grpc"), (200, "application/vnd.amazon.eventstream")]
    {
        let output = scrub(status, &format!("content-type:{kind}"), &body, assert_clean);
        assert!(output.is_none_or(|output| output.len() == body.len()));
    }
    let (masked, _) = pass(scrubber(200, ""), &[b" ", &body[..]].concat(), usize::MAX);
    let size = piece_sizes(input)[1];
    assert_eq!(
        scrub(101, "", &fragments(&body, size, None), assert_clean)?,
        fragments(&masked[1..], size, None)
    );
    Some(())
}

pub fn archives() -> Seeds {
    let keyed = gzip(format!("the key is {REAL}.").as_bytes());
    let (start, end) = REAL.as_bytes().split_at(5);
    // The last block is followed by a reserved kind of block.
    let mut broken = [&keyed[..keyed.len() - 8], &[7; 9]].concat();
    broken[10] = 0;
    vec![gzip(b"harmless"), [gzip(start), gzip(end)].concat(), [&keyed[..], &[0; 16]].concat(), broken, keyed]
}

/// Not even a lenient reader inflates the credential from a response, labelled or not.
pub fn gzip_echo(body: &[u8]) -> Option<()> {
    scrub(200, "", body, |output| assert!(!holds(output, REAL) && !holds(salvage(output), REAL)));
    let output = scrub(200, "content-encoding:gzip", body, |output| assert!(!holds(output, REAL)))?;
    assert_eq!(output.len(), salvage(body).len());
    Some(())
}

/// The job's range and, perhaps, what a host that ignores it claims to send.
pub fn ranges() -> Seeds {
    seeds(&[
        "bytes=2490-2505",
        "bytes=2510-2510",
        "bytes=-9",
        "bytes=4990-",
        "bytes=0-1,5-6",
        "bytes=9-99\nbytes 0-4000/5000",
    ])
}

/// A range is that part of the masked whole, and its head says which.
pub fn byte_range(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let (wanted, claimed) =
        text.split_once('\n').map_or((text, None), |(wanted, claimed)| (wanted, Some(claimed)));
    let file = |key: &str| format!("{key:>2515}{key:>2485}").into_bytes();
    let span = |text: &str| {
        let (first, last) = text.get(6..)?.split('/').next()?.split_once('-')?;
        Some(match (first.parse::<usize>(), last.parse::<usize>()) {
            (Ok(first), last) => first..last.unwrap_or(4999).min(4999) + 1,
            (_, length) => 5000_usize.saturating_sub(length.ok()?)..5000,
        })
    };
    let mut request = headers(format!("range:{wanted}").as_bytes())?;
    let exchange = ask(&mut request)?;
    let widened = request.get("range")?.to_str().unwrap();
    let sent = span(claimed.unwrap_or(widened)).filter(|sent| !sent.is_empty())?;
    let mut response =
        headers(format!("content-range:bytes {}-{}/5000", sent.start, sent.end - 1).as_bytes())?;
    let scrubber = exchange.response(&mut { StatusCode::PARTIAL_CONTENT }, &mut response).ok()??;
    let (output, _) = pass(scrubber, &file(REAL)[sent], 1000);
    assert_eq!(response["content-length"], output.len().to_string());
    let given = span(response["content-range"].to_str().unwrap())?;
    assert_eq!(given.start, span(wanted.trim())?.start);
    assert_eq!(output, file(&"x".repeat(REAL.len()))[given]);
    Some(())
}

pub fn issuers() -> Seeds {
    seeds(&[
        "location:/next?sig=¤&a=b#c=¤",
        "set-cookie:id=\"¤\"; Domain=.example.net",
        "location://u:¤@a.example/¤",
    ])
}

/// A value that the job sent first does not become its own by coming back.
pub fn issued_value(input: &[u8]) -> Option<()> {
    let passes_after = |first: &str| {
        let vault = vault();
        let get = |query: &str| {
            vault.screen(&DOCS, &mut format!("/?{query}").parse().unwrap(), &mut HeaderMap::new())
        };
        get(first)
            .unwrap()
            .response(&mut { StatusCode::FOUND }, &mut headers(&with(OPAQUE, input))?)
            .unwrap();
        get(&format!("api_key={OPAQUE}")).ok().map(drop)
    };
    assert_eq!(passes_after(&format!("q={OPAQUE}")), None);
    passes_after("q=1")
}
