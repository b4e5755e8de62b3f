use super::*;
use crate::secrets::redact;
use crate::secrets::shape::first_key;
use crate::secrets::shape::rules::{RULES, Tail};

#[track_caller]
fn refused(target: &Target<'_>, uri: &str, pairs: &[(&str, &str)]) -> String {
    send(&vault(), target, uri, pairs).err().unwrap_or_else(|| panic!("{uri} {pairs:?} passed")).detail
}

#[test]
fn a_token_is_swapped_in_its_header_under_any_scheme() {
    let token = token("MAPS_KEY");
    let forms: [fn(&str) -> String; 7] = [
        |key| format!("Basic {}", base64(format!("{key}:{key}"))),
        |key| key.to_owned(),
        |key| format!("Bearer {key}"),
        |key| format!("token {key}"),
        |key| format!("Token token={key}"),
        |key| format!("Basic {}", base64(format!("x-access-token:{key}"))),
        |key| format!("Basic {}", base64(format!("{key}:"))),
    ];
    for form in forms {
        let passed = send(&vault(), &MAPS, "/", &[("authorization", &form(&token))]).unwrap();
        assert_eq!(passed.headers["authorization"], form(&real()));
        assert!(passed.headers["authorization"].is_sensitive());
    }
}

#[test]
fn a_token_is_swapped_in_its_parameter_and_nowhere_else() {
    let token = token("TILES_KEY");
    let uri = format!("https://maps.example.net/{token}?a=1&k={token}&note={token}");
    let passed = send(&vault(), &MAPS, &uri, &[("x-note", &token)]).unwrap();
    let real = real_tiles().replace('&', "%26");
    assert_eq!(passed.uri.to_string(), format!("https://maps.example.net/{token}?a=1&k={real}&note={token}"));
    assert_eq!(passed.headers["x-note"], token);
}

#[test]
fn a_token_out_of_place_is_refused_with_the_rule_that_it_broke() {
    let bearer = format!("Bearer {}", token("MAPS_KEY"));
    let basic = format!("Basic {}", base64(format!("me:{}", token("MAPS_KEY"))));
    for value in [&bearer, &basic] {
        assert!(refused(&DOCS, "/", &[("authorization", value)]).contains("not for this host"));
        assert!(
            refused(&Target { tls: false, ..MAPS }, "/", &[("authorization", value)]).contains("over TLS")
        );
    }
    assert!(refused(&MAPS, "/", &[("x-api-key", &token("MAPS_KEY"))]).contains("authorization header"));
    assert!(
        refused(&Target { tls: false, ..MAPS }, &format!("/?k={}", token("TILES_KEY")), &[]).contains("TLS")
    );
    let others = crate::secrets::mint::token(&[8; 32], "MAPS_KEY");
    assert!(refused(&MAPS, "/", &[("authorization", &others)]).contains("another job"));
}

#[test]
fn any_other_value_in_a_credentials_place_is_refused_and_not_quoted() {
    let (key, bearer) = (opaque_key(), format!("Bearer {}", token("MAPS_KEY")));
    let names =
        ["authorization", "proxy-authorization", "x-api-key", "api-key", "x-goog-api-key", "private-token"];
    for name in names {
        for value in ["hunter2", "Bearer hunter2", "Basic YWRtaW46YWRtaW4=", &key, &real()] {
            assert!(!refused(&MAPS, "/", &[(name, value)]).contains(value));
        }
    }
    for name in ["key", "api_key", "apiKey", "access_token", "%6Bey", "user%5Bapi_key%5D", "X-Amz-Signature"]
    {
        assert!(!refused(&DOCS, &format!("/?a=1&{name}={key}"), &[]).contains(&key));
    }
    refused(&DOCS, &format!("/?a=1;key={}", percent(&key)), &[]);
    refused(&DOCS, "/?key=0b9f2c1e-77aa-4c1d-9e0f-3a5b6c7d8e9f", &[]);
    refused(&MAPS, "/?k=short", &[]);
    refused(&DOCS, "/", &[("x-functions-key", &key)]);
    refused(&DOCS, "/", &[("cookie", &format!("theme=dark; user_session={key}"))]);
    refused(&DOCS, "https://me:pw@docs.example.net/", &[]);
    refused(&MAPS, "/", &[("authorization", &bearer), ("authorization", "Bearer hunter2")]);
    refused(&MAPS, "/", &[("authorization", &format!("Bearer {key}, {bearer}"))]);
    refused(&MAPS, "/", &[("authorization", &format!("{key} EMPTY"))]);
    let login = base64(format!("{}:{}", github_key(), token("MAPS_KEY")));
    refused(&MAPS, "/", &[("authorization", &format!("Basic {login}"))]);
    let passed = send(&vault(), &DOCS, "/", &[]).unwrap();
    assert!(passed.exchange.request_trailers(&headers(&[("x-api-key", "hunter2")])).is_err());
}

#[test]
fn placeholders_pass_unchanged() {
    for value in
        ["", "Bearer", "Bearer EMPTY", "bearer none", "Bearer sk-no-key-required", "not-needed", "xxx"]
    {
        let passed = send(&vault(), &MAPS, "/?api_key=EMPTY&k=", &[("authorization", value)]).unwrap();
        assert_eq!(passed.headers["authorization"], value);
    }
}

#[test]
fn accepted_values_pass_in_every_form_that_clients_give_them() {
    let (key, id) = (github_key(), format!("AKIA{}", random(9, CAPITALS, 16)));
    let vault =
        vault_accepting(&[key.clone(), id.clone(), "https://ci:p%40ss@docs.example.net/simple".into()]);
    let signed =
        |id: &str| format!("AWS4-HMAC-SHA256 Credential={id}/20270102/eu/s3/aws4_request, Signature=ab12");
    for value in [
        format!("Bearer {key}"),
        format!("Basic {}", base64(format!("me:{key}"))),
        format!("Basic {}", base64("ci:p@ss")),
        signed(&id),
    ] {
        send(&vault, &DOCS, &format!("/{key}?token={key}"), &[("authorization", &value)]).unwrap();
    }
    let other = signed(&format!("AKIA{}", random(10, CAPITALS, 16)));
    assert!(send(&vault, &DOCS, "/", &[("authorization", &other)]).is_err());
}

#[test]
fn any_opens_a_credentials_places_and_nothing_else() {
    let any = Target { credentials: CredentialMode::Any, ..MAPS };
    let bearer = format!("Bearer {}", github_key());
    send(&vault(), &any, &format!("/?token={}", opaque_key()), &[("authorization", &bearer)]).unwrap();
    refused(&any, "/", &[("x-note", &github_key())]);
    let passed = send(&vault(), &any, "/", &[("authorization", &token("MAPS_KEY"))]).unwrap();
    assert_eq!(passed.headers["authorization"], real());
}

#[test]
fn a_known_format_is_refused_anywhere_however_it_is_encoded() {
    let key = github_key();
    let spellings = [
        key.clone(),
        format!("see%20{key}"),
        percent(&key),
        percent(&percent(&key)),
        base64(&key),
        base64(format!("a:{key}")),
        base64(format!("{{\"k\":\"{key}\"}}")).replace('+', "-").replace('/', "_"),
        percent(&base64(&key)),
        base64(base64(&key)),
    ];
    for text in spellings {
        for uri in [format!("/a/{text}/b"), format!("/ab/{text}"), format!("/?q={text}"), format!("/?{text}")]
        {
            let detail = refused(&DOCS, &uri, &[]);
            assert!(detail.contains("GitHub") && !detail.contains(&text), "{detail}");
            let path = uri.split('?').next().unwrap();
            assert!(!redact(path).contains(&text[text.len() - 20..]), "{path}");
        }
        refused(&DOCS, "/", &[("user-agent", &format!("curl/8 ({text})"))]);
        refused(&DOCS, "/", &[("cookie", &format!("a={text}"))]);
    }
    assert!(!refused(&DOCS, "/", &[(&key, "1")]).contains(&key.to_lowercase()));
}

#[test]
fn every_rule_finds_its_own_keys_and_there_are_forty_providers() {
    for (seed, rule) in (100..).zip(RULES) {
        for prefix in rule.prefixes {
            let tail = match rule.tail {
                Tail::Hex => random(seed, HEX, rule.shortest),
                Tail::Capitals => random(seed, CAPITALS, rule.shortest),
                Tail::Jwt => format!("{0}.eyJ{0}.{0}", random(seed, PLAIN, 20)),
                _ => random(seed, PLAIN, rule.shortest),
            };
            let found = first_key(format!("a={prefix}{tail};").as_bytes());
            assert_eq!(found.map(|found| found.provider), Some(rule.provider), "{prefix}");
        }
    }
    assert!(RULES.iter().map(|rule| rule.provider).collect::<foldhash::HashSet<_>>().len() >= 60);
}

#[test]
fn ordinary_traffic_passes() {
    let (sha, cursor) = (random(11, HEX, 64), base64(format!("{{\"id\":\"{}\"}}", random(12, PLAIN, 30))));
    let uuid = "0b9f2c1e-77aa-4c1d-9e0f-3a5b6c7d8e9f";
    let uris = [
        "/org/repo.git/info/refs?service=git-upload-pack".to_owned(),
        format!("/packages/ab/cd/{sha}/hf_transfer-0.1.9-cp38-abi3-manylinux_2_17_x86_64.whl.metadata"),
        "/@scope%2fnpm_config_helper/-/task-live-reload-1.0.0.tgz".to_owned(),
        "/blog/sk-learn-pipelines-for-absolute-beginners-2024/ASIA-PACIFIC-OUTLOOK".to_owned(),
        format!("/v2/library/python/blobs/sha256:{sha}?id={uuid}"),
        format!("/list?pageToken={cursor}&next_token={cursor}&continuation-token={cursor}&after={cursor}"),
        format!("/get?key=photos/2027/{sha}.jpg&sort_key={sha}&max_tokens=100&token=hello"),
        "/browse?key=PROJ-12345&key=userProfileSettingsPanel&key=user_profile_settings_v2".to_owned(),
    ];
    let pairs = [
        ("user-agent", "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 HeadlessChrome/140.0.0.0"),
        ("idempotency-key", uuid),
        ("x-csrf-token", &sha),
        ("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ=="),
        ("if-none-match", &format!("W/\"{sha}\"")),
        ("traceparent", &format!("00-{}-{}-01", &sha[..32], &sha[32..48])),
        ("npm-session", &sha[..16]),
        ("npm-auth-type", "web"),
        ("access-control-request-headers", "authorization,x-api-key"),
        ("cookie", &format!("_ga=GA1.2.1234567890.1700000000; csrftoken={sha}; ajs_anonymous_id={uuid}")),
    ];
    for uri in &uris {
        let passed = send(&vault(), &DOCS, uri, &pairs).unwrap_or_else(|refusal| panic!("{uri}: {refusal}"));
        assert_eq!((passed.uri.to_string(), passed.headers), (uri.clone(), headers(&pairs)));
        let path = uri.split('?').next().unwrap();
        assert_eq!(redact(path), path);
    }
}

#[test]
fn random_cursors_are_not_taken_for_keys() {
    let alphabet = format!("{PLAIN}-_");
    let cursors = (0..20_000).map(|seed| random(seed, &alphabet, 22 + seed as usize % 100));
    assert_eq!(cursors.filter(|cursor| first_key(cursor.as_bytes()).is_some()).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn redaction_keeps_what_is_no_secret() {
    let (key, id) = (github_key(), format!("akia{}", random(9, CAPITALS, 16).to_lowercase()));
    assert_eq!(redact(&format!("/v1/{key}/items")), "/v1/[redacted]/items");
    assert_eq!(redact(&format!("{}.example.net", key.to_lowercase())), "[redacted].example.net");
    assert_eq!(redact(&format!("{id}.example.net")), "[redacted].example.net");
    assert_eq!(redact(&format!("tool --api-key={} -v", opaque_key())), "tool [redacted] -v");
    assert_eq!(redact("psql postgres://me:pw@db/main -q"), "psql [redacted] -q");
    let vault = vault_accepting(&[opaque_key(), "db.example.net".into()]);
    assert_eq!(vault.redact("db.example.net"), "db.example.net");
    for value in [token("MAPS_KEY"), percent(&real()), opaque_key()] {
        assert_eq!(vault.redact(&format!("/a/{value}/b")), "/a/[redacted]/b");
    }
    assert_eq!(vault.redact(&format!("/a/{}/b", real())), "[redacted]");
}
