use super::*;

const JSON: &[(&str, &str)] = &[("content-type", "application/json")];
const FORM: &[(&str, &str)] = &[("content-type", "application/x-www-form-urlencoded")];
const MULTIPART: &[(&str, &str)] = &[("content-type", "multipart/form-data; boundary=\"edge\"")];
const GZIP: &[(&str, &str)] = &[("content-encoding", "gzip")];
const SIZES: [usize; 5] = [1, 2, 7, 64, 1 << 20];

fn post(
    target: &Target<'_>,
    pairs: &[(&str, &str)],
    body: &[u8],
    size: usize,
) -> (Vec<u8>, Result<(), Refusal>) {
    let mut passed = send(&vault(), target, "/", pairs).unwrap();
    match passed.exchange.request_body(&passed.headers) {
        Ok(mut screen) => filter(&mut screen, body, size),
        Err(refusal) => (Vec::new(), Err(refusal)),
    }
}

#[track_caller]
fn assert_passes(target: &Target<'_>, pairs: &[(&str, &str)], body: impl AsRef<[u8]>) {
    for size in SIZES {
        let (output, outcome) = post(target, pairs, body.as_ref(), size);
        assert_eq!(outcome, Ok(()), "{}", String::from_utf8_lossy(body.as_ref()));
        assert!(output == body.as_ref());
    }
}

/// However it is split, it is refused, and the server gets neither all of it nor the key's start.
#[track_caller]
fn assert_refused(target: &Target<'_>, pairs: &[(&str, &str)], body: impl AsRef<[u8]>) {
    for size in SIZES {
        let (output, outcome) = post(target, pairs, body.as_ref(), size);
        assert!(outcome.is_err(), "{} passed in chunks of {size}", String::from_utf8_lossy(body.as_ref()));
        assert!(output.len() < body.as_ref().len() && !holds(&output, &opaque_key()[..3]));
    }
}

#[test]
fn a_credential_field_is_refused_whatever_the_label() {
    let key = opaque_key();
    let escaped: String = key.bytes().map(|byte| format!("\\u{byte:04x}")).collect();
    let bodies = [
        format!(r#"{{"q":"a \" }}","n":[1,{{"b":[]}}],"api_key":"{key}"}}"#),
        format!("\u{feff} \r\n{{ \"\\u006bey\" : \"{escaped}\" }}"),
        format!(r#"{{"key":"a","key":["{key}"]}}"#),
        format!(r#"{{"access_token":"{key}"#),
        format!("q=a+b&access_token={key}"),
        format!("%6Bey={}&q=1", percent(&key)),
        format!("key={key}\n"),
    ];
    for body in &bodies {
        for label in [JSON, FORM, &[("content-type", "image/png")], &[]] {
            assert_refused(&DOCS, label, body);
        }
        assert_refused(&DOCS, GZIP, gzip(body.as_bytes()));
        assert_refused(&DOCS, JSON, gzip(body.as_bytes()));
    }
    let part = |name: &str, value: &str| {
        format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    assert_refused(&DOCS, MULTIPART, part("file", "text") + &part("api_key", &key) + "--edge--\r\n");
    for names in ["filename=\"a; name=b\"; name=key", "name*=utf-8''api%5Fkey"] {
        assert_refused(
            &DOCS,
            MULTIPART,
            format!("--edge\nContent-Disposition: form-data; {names}\n\n{key}\n--edge--"),
        );
    }
    assert_passes(&DOCS, MULTIPART, part("file", &key) + &part("api_key", "EMPTY") + "--edge--\r\n");
}

#[test]
fn padding_does_not_hide_a_field() {
    let (key, padding) = (opaque_key(), "a".repeat(3 << 20));
    for (label, body) in [
        (JSON, format!(r#"{{"pad":"{padding}","key":"{key}"}}"#)),
        (JSON, format!(r#"{{"pad":{}{},"key":"{key}"}}"#, "[".repeat(1 << 16), "]".repeat(1 << 16))),
        (JSON, format!(r#"{{"key":"{key}{padding}"}}"#)),
        (JSON, format!(r#"{{"key":"{}{key}"}}"#, "\\u0020".repeat(2000))),
        (FORM, format!("key={}{key}", "+".repeat(9000))),
        (MULTIPART, format!("--edge\r\n; name=key\r\n\r\n{}{key}\r\n--edge--", " ".repeat(9000))),
        (FORM, format!("pad={padding}&key={key}")),
    ] {
        let (output, outcome) = post(&DOCS, label, body.as_bytes(), 16 << 10);
        assert!(outcome.is_err() && !holds(&output, &key));
        assert!(post(&DOCS, &[label, GZIP].concat(), &gzip(body.as_bytes()), 16 << 10).1.is_err());
    }
}

#[test]
fn a_body_that_cannot_be_read_is_refused() {
    let wide: Vec<u8> = r#"{"a":1}"#.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_refused(&DOCS, JSON, &wide);
    assert_refused(&MODEL, &[], &wide);
    assert_refused(&DOCS, &[("content-encoding", "br")], "anything");
    assert_refused(&DOCS, &[("content-encoding", "gzip, gzip")], gzip(&gzip(b"{}")));
    assert_refused(&DOCS, GZIP, "this is not gzip at all");
    for boundary in ["a; boundary=b", "\"a;b\"", "\"a\\b\""] {
        assert_refused(
            &DOCS,
            &[("content-type", &format!("multipart/form-data; boundary={boundary}"))],
            "--a",
        );
    }
    assert_passes(
        &Target { credentials: CredentialMode::Any, ..DOCS },
        &[("content-encoding", "br")],
        "anything",
    );
}

#[test]
fn data_passes_unchanged() {
    let key = github_key();
    for body in [
        format!(r#"{{"messages":[{{"content":"\"api_key\": \"{key}\"","key":"{key}"}}],"api_key":"EMPTY"}}"#),
        format!(r#"{{"max_tokens":5,"key":null,"token":{{"a":"{key}"}},"prompt_cache_key":"{key}"}}"#),
        format!("0032want {}\n00000009done\n", random(1, HEX, 40)),
        format!("# notes\nkey={key}\n"),
        "\u{1f}not gzip, though it starts as gzip does".to_owned(),
    ] {
        assert_passes(&DOCS, &[], &body);
        assert_passes(&DOCS, GZIP, gzip(body.as_bytes()));
    }
    assert_passes(&DOCS, &[("content-type", "application/grpc")], b"\0\0\0\0{\n\x02hi");
}

#[test]
fn hosted_tools_are_refused_only_where_the_policy_says() {
    for body in [
        r#"{"tools":[{"type":"function","name":"f"},{"type":"web_search_preview"}]}"#,
        r#"{"tools":[{"name":"web_fetch","type":"web_\u0066etch_20250910"}]}"#,
        r#"{"tools":[{"server_label":"a","type":"mcp"}]}"#,
        r#"{"tools":[{"type":"shell","environment":{"network_policy":{"type":"allowlist"}}}]}"#,
        r#"{"tools":[{"googleSearch":{}}]}"#,
        r#"{"tools":{"url_context":{}}}"#,
        r#"{"mcp_servers":[{"url":"https://a.example"}]}"#,
        r#"{"web_search_options":{}}"#,
        r#"{"plugins":[{"id":"web"}]}"#,
        r#"{"model":"gpt-4o-search-preview"}"#,
        r#"{"models":["a","openai/gpt-4o:online"]}"#,
        r#"{"prompt":{"id":"pmpt_1"}}"#,
        r#"{"requests":[{"params":{"tools":[{"type":"web_search_20250305"}]}}]}"#,
        r#"{"input":[{"content":[{"type":"input_file","file_url":"https://a.example/x.pdf"}]}]}"#,
        r#"{"messages":[{"content":[{"image_url":{"url":"https:\/\/a.example"}}]}]}"#,
        r#"{"messages":[{"content":[{"source":{"type":"url","url":"http://a.example"}}]}]}"#,
        r#"{"messages":[{"content":[{"tool":{"definition":{"type":"web_search_20260318"}}}]}]}"#,
        r#"{"contents":[{"parts":[{"functionResponse":{"parts":[{"fileData":{"fileUri":"http://a"}}]}}]}]}"#,
        r#"{"tools":[{"type":"openrouter:subagent","parameters":{"model":"perplexity/sonar"}}]}"#,
        r#"{"model":"openrouter/fusion"}"#,
        r#"{"plugins":[{"id":"fusion"}]}"#,
        &format!(r#"{{"input":[{{"image_url":"{}https://a.example"}}]}}"#, " ".repeat(9000)),
        r#"{tools:[{google_search:{}}]}"#,
        r#"{"a":['"'],"tools":[{"google_search":{}}]}"#,
    ] {
        assert_refused(&MODEL, JSON, body);
        assert_refused(&MODEL, FORM, body);
        assert_passes(&MAPS, JSON, body);
    }
    let image = format!("data:image\\/png;base64,{}", "A\\/".repeat(4000));
    for body in [
        r#"{"tools":[{"type":"function","function":{"name":"web_search","parameters":{"type":"mcp"}}}]}"#,
        r#"{"tools":[{"name":"web_search","input_schema":{"properties":{"url_context":{}}}}]}"#,
        r#"{"tools":[{"type":"bash_20250124"},{"type":"file_search"},{"functionDeclarations":[]}]}"#,
        r#"{"tools":[{"type":"openrouter:datetime"}],"system":"see https://a.example"}"#,
        r#"{"messages":[{"content":[{"tool":{"definition":{"name":"web_search"}}}]}]}"#,
        r#"{"mcp_servers":[],"web_search_options":null,"enable_search":false,"temperature":1e-1}"#,
        r#"{"messages":[{"content":[{"type":"tool_use","input":{"url":"https://a.example"}}]}]}"#,
        r#"{"model":"gpt-5","prompt":"use \"type\":\"web_search\" on https://a.example"}"#,
        &format!(r#"{{"messages":[{{"content":[{{"image_url":{{"url":"{image}"}}}}]}}]}}"#),
    ] {
        assert_passes(&MODEL, JSON, body);
    }
}

#[test]
fn hosted_tools_are_refused_in_websocket_messages() {
    let frame = |first: u8, text: &str| {
        let masked = text.bytes().zip([1, 2, 3, 4].iter().cycle()).map(|(byte, mask)| byte ^ mask);
        [first, 0x80 | text.len() as u8, 1, 2, 3, 4].into_iter().chain(masked).collect::<Vec<u8>>()
    };
    let harmless = [frame(0x81, r#"{"session":{"tools":[]}}"#), frame(0x89, "ping")].concat();
    let hosted = [frame(0x01, r#"{"session":{"tools":[{"type":"m"#), frame(0x80, r#"cp"}]}}"#)].concat();
    let passed = send(&vault(), &MODEL, "/", &[("sec-websocket-extensions", "permessage-deflate")]).unwrap();
    assert!(passed.headers.is_empty());
    for size in SIZES {
        let run = |bytes: &[u8]| filter(&mut passed.exchange.websocket_frames().unwrap(), bytes, size);
        assert_eq!(run(&harmless), (harmless.clone(), Ok(())));
        assert!(run(&[&harmless[..], &hosted].concat()).1.is_err());
    }
}
