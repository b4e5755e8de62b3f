//! What a job sends: heads, bodies and WebSocket messages.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalguard::secrets::{BodyScreen, Target};
use http::{HeaderMap, Uri};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use serde_json::Value;

use crate::job::*;
use crate::{Seeds, holds, piece_sizes, seeds};

const JSON: &str = "content-type:application/json";
const FORM: &str = "content-type:application/x-www-form-urlencoded";
const MULTIPART: &str = "content-type:multipart/form-data; boundary=edge";

/// A target, then header lines. `§` is the job's token.
pub fn heads() -> Seeds {
    let login = BASE64_STANDARD.encode(format!("user:{}", vault().environment()[0].1));
    seeds(&[
        "/v1/a?q=1&k=§;b\nauthorization:Bearer §\ncookie:a=b; session=EMPTY",
        &format!("https://maps.example.net/\nauthorization:Basic {login}\nx-a:§"),
        "/a/¤?key=%41\nx-api-key:none\nx-session-token:token ¤",
        "/\nauthorization:Token token=§\nreferer:a ¤",
    ])
}

/// A found key never passes, and the real one goes only in its places, to its host, over TLS.
pub fn request_head(input: &[u8]) -> Option<()> {
    let vault = vault();
    let text = str::from_utf8(input).ok()?.replace('§', &vault.environment()[0].1).replace('¤', FOUND);
    let (target, lines) = text.split_once('\n').filter(|_| !text.contains("r3al"))?;
    let written: (Uri, HeaderMap) = (target.parse().ok()?, headers(lines.as_bytes())?);
    let screen = |target: &Target<'_>| {
        let (mut uri, mut fields) = written.clone();
        vault
            .screen(target, &mut uri, &mut fields)
            .map_err(|refusal| assert_discreet(&refusal.detail))
            .ok()?;
        assert!(!has_word(uri.to_string().as_bytes(), FOUND));
        assert!(
            !fields
                .iter()
                .any(|(name, value)| has_word(name.as_ref(), FOUND) || has_word(value.as_ref(), FOUND))
        );
        Some((uri, fields))
    };
    for target in [DOCS, Target { tls: false, ..MAPS }] {
        if let Some((uri, fields)) = screen(&target) {
            assert_eq!(
                (uri, fields.get("authorization")),
                (written.0.clone(), written.1.get("authorization"))
            );
        }
    }
    let (uri, fields) = screen(&MAPS)?;
    assert!(fields.iter().all(|(name, value)| name == "authorization" || !holds(value, REAL)));
    let query = uri.query().unwrap_or_default().replace(';', "&");
    assert!(
        form_urlencoded::parse(query.as_bytes()).all(|(name, value)| name == "k" || !value.contains(REAL))
    );
    assert_eq!(uri.path(), written.0.path());
    Some(())
}

fn screen(target: &Target<'_>, labels: &str) -> Option<BodyScreen> {
    let mut fields = headers(labels.as_bytes())?;
    let mut exchange = vault().screen(target, &mut Uri::default(), &mut fields).ok()?;
    exchange.request_body(&fields).ok()
}

/// Whether it passes. However it is split, the verdict is the same and no byte is changed.
fn passes(screen: impl Fn() -> BodyScreen, body: &[u8]) -> bool {
    let verdicts = [usize::MAX].into_iter().chain(piece_sizes(body)).map(|size| {
        let (output, passed) = pass(screen(), body, size);
        assert!(body.starts_with(&output) && (!passed || output == body));
        passed
    });
    verdicts
        .reduce(|whole, split| if whole == split { whole } else { panic!("whole {whole}, split {split}") })
        .unwrap()
}

fn admits(target: &Target<'_>, labels: &str, body: &[u8]) -> bool {
    passes(|| screen(target, labels).unwrap(), body)
}

pub fn json_bodies() -> Seeds {
    seeds(&[
        r#"{"q":"a \" }","n":[1,{"key":"¤"}],"api_\u006bey":"EMPTY"}"#,
        r#" {"a":null,"api_key":"¤"}"#,
        r#"{"model":"m","tools":[{"type":"function"},{"type":"web_\u0073earch"}],"mcp_servers":[]}"#,
        r#"{"messages":[{"content":[{"image_url":{"url":"data:a\/b"}}]}],"web_search":false,"t":-1e-1}"#,
    ])
}

/// What serde_json reads from a body that passes has no found key or hosted tool, and passes too.
pub fn json_body(input: &[u8]) -> Option<()> {
    let body = with(OPAQUE, input);
    let verdicts =
        [(DOCS, ""), (MODEL, JSON)].map(|(target, label)| (target, label, admits(&target, label, &body)));
    let value: Value = serde_json::from_slice(&body).ok()?;
    for (target, label, _) in verdicts.into_iter().filter(|(.., passed)| *passed) {
        assert_ne!(value["api_key"], OPAQUE);
        let mut tools = value["tools"].as_array().into_iter().flatten();
        assert!(!target.refuse_hosted_tools || tools.all(|tool| tool["type"] != "web_search"));
        assert!(pass(screen(&target, label)?, value.to_string().as_bytes(), usize::MAX).1);
    }
    Some(())
}

pub fn form_bodies() -> Seeds {
    seeds(&["q=a+b&%6Bey=EMPTY&c", "a=1&api_key=+¤%20&b=2", "\x1f&api_key=¤", "token=page-2\nnot a form"])
}

fn assert_no_key_in_form(body: &[u8]) {
    assert!(
        form_urlencoded::parse(body).all(|(name, value)| name != "api_key" || value.trim_ascii() != OPAQUE)
    );
}

/// What form_urlencoded reads from a body that passes has no found key, and passes too.
pub fn form_body(input: &[u8]) -> Option<()> {
    let body = with(OPAQUE, input);
    admits(&DOCS, "", &body);
    admits(&DOCS, FORM, &body).then_some(())?;
    assert_no_key_in_form(&body);
    let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let pairs =
        form_urlencoded::parse(&body).map(|(name, value)| format!("{}={}&", encoded(&name), encoded(&value)));
    let respelled: String = pairs.collect();
    assert!(respelled.len() > 8000 || pass(screen(&DOCS, FORM)?, respelled.as_bytes(), usize::MAX).1);
    Some(())
}

pub fn parts() -> Seeds {
    seeds(&[
        "--edge\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n¤\r\n--edge\nname=key\n\nEMPTY",
        "--edge\r\nContent-Disposition: form-data; name=a\r\n\r\ntext--edge; name=b",
        "; filename=\"a; name=b\"",
        "; x=\"; boundary=other\"",
        "\x1f\u{8b}",
    ])
}

/// Nothing before a credential's field hides it: not in the body, the part's head or the label.
pub fn multipart_body(input: &[u8]) -> Option<()> {
    let before = with(OPAQUE, input);
    let part = |more: &str| {
        format!(
            "\r\n--edge\r\nContent-Disposition: form-data{more}; name=\"api_key\"\r\n\r\n{OPAQUE}\r\n--edge--\r\n"
        )
    };
    admits(&DOCS, MULTIPART, &before);
    assert!(!admits(&DOCS, MULTIPART, &[&before, part("").as_bytes()].concat()));
    let more = str::from_utf8(input).ok().filter(|text| !text.contains('\n'))?;
    assert!(!admits(&DOCS, MULTIPART, part(more).as_bytes()));
    let screen = screen(&DOCS, &format!("content-type:multipart/form-data;{more}; boundary=edge"))?;
    assert!(!pass(screen, part("").as_bytes(), usize::MAX).1);
    Some(())
}

pub fn gzip_bodies() -> Seeds {
    let keyed = gzip(format!("a=1&api_key={OPAQUE}&").as_bytes());
    let in_the_name = [b"\x1f\x8b\x08\x08\0\0\0\0\0\0&api_key=", OPAQUE.as_bytes(), b"&"].concat();
    vec![[gzip(b"a=1&"), gzip(b"b=2")].concat(), [&keyed[..], b"trailing bytes"].concat(), keyed, in_the_name]
}

/// A form that passes has no found key, as it stands or as far as it can be inflated.
pub fn gzip_body(body: &[u8]) -> Option<()> {
    let plain = salvage(body);
    if admits(&DOCS, &format!("{FORM}\ncontent-encoding:gzip"), body) {
        assert_no_key_in_form(&plain);
    }
    admits(&DOCS, FORM, body).then_some(())?;
    [body, &plain].into_iter().for_each(assert_no_key_in_form);
    Some(())
}

/// A message has one verdict however it is masked and cut into frames.
pub fn websocket_message(input: &[u8]) -> Option<()> {
    let exchange = vault().screen(&MODEL, &mut Uri::default(), &mut HeaderMap::new()).unwrap();
    let passes = |stream: &[u8]| passes(|| exchange.websocket_frames().unwrap(), stream);
    passes(input);
    let message = with(OPAQUE, input);
    let whole = passes(&fragments(&message, usize::MAX, None));
    assert_eq!(passes(&fragments(&message, piece_sizes(input)[1], Some([1, 0x80, 3, 0xff]))), whole);
    Some(())
}

pub fn paths() -> Seeds {
    seeds(&["/v1/¤/a", "¤.maps.example.net", "curl https://user:¤@a.example/?token=¤ %41", "/a/Z2hwXw==.¤"])
}

/// What goes in the log has neither a found key nor the real one.
pub fn redaction(input: &[u8]) -> Option<()> {
    let (text, vault) = (str::from_utf8(input).ok()?, vault());
    assert!(!has_word(vault.redact(&text.replace('¤', FOUND)).as_bytes(), FOUND));
    let encoded = text.replace('¤', &utf8_percent_encode(REAL, NON_ALPHANUMERIC).to_string());
    assert!(!holds(percent_decode(vault.redact(&encoded).as_bytes()).collect::<Vec<_>>(), REAL));
    Some(())
}
