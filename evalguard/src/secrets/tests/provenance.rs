use http::StatusCode;

use super::*;
use crate::secrets::provenance::{RECENT, WORDS_PER_HOST};
use crate::secrets::shape::{self, Sighting};

fn answer(passed: &Passed, pairs: &[(&str, &str)]) {
    passed.exchange.response(&mut StatusCode::FOUND.clone(), &mut headers(pairs)).unwrap();
}

fn issue(vault: &Vault, pairs: &[(&str, &str)]) {
    answer(&send(vault, &DOCS, "/file", &[]).unwrap(), pairs);
}

fn signed_url(seed: u64) -> String {
    format!(
        "/blob?X-Amz-Credential=ASIA{}%2F2027010{seed}%2Fus-east-1%2Fs3%2Faws4_request&X-Amz-Signature={}\
         &X-Amz-Security-Token={}",
        random(1, CAPITALS, 16),
        random(seed, HEX, 64),
        percent(&format!("+{}==", random(2, &format!("{PLAIN}+/"), 300))),
    )
}

#[test]
fn a_signed_url_passes_toward_the_target_of_its_redirect_alone() {
    assert!(send(&vault(), &CDN, &signed_url(1), &[]).is_err());
    let first = vault();
    for seed in 1..4 {
        issue(&first, &[("location", &format!("https://CDN.example.net{}", signed_url(seed)))]);
        let swapped = vault().succeeding(&first);
        send(&swapped, &CDN, &signed_url(seed), &[]).unwrap();
        assert!(send(&swapped, &DOCS, &signed_url(seed), &[]).is_err());
    }
    issue(&first, &[("location", &signed_url(5))]);
    send(&first, &DOCS, &signed_url(5), &[]).unwrap();
}

#[test]
fn a_cookie_passes_within_its_domain() {
    let cookie = |seed| format!("session={}", random(seed, PLAIN, 32));
    let vault = vault();
    issue(
        &vault,
        &[
            ("set-cookie", &format!("{}; Path=/", cookie(1))),
            ("set-cookie", &format!("{}; Domain=.Example.net", cookie(2))),
            ("set-cookie", &format!("{}; Domain=cdn.example.net", cookie(3))),
            ("set-cookie", &format!("{}; Domain=net", cookie(4))),
        ],
    );
    let passes = |target, seed| send(&vault, target, "/", &[("cookie", &cookie(seed))]).is_ok();
    assert_eq!([1, 2, 5].map(|seed| passes(&DOCS, seed)), [true, true, false]);
    assert_eq!([1, 2, 3, 4].map(|seed| passes(&CDN, seed)), [false, true, false, false]);
}

#[test]
fn a_value_that_the_job_sent_first_is_not_issued() {
    let key = opaque_key();
    let escaped: String = key.bytes().map(|byte| format!("\\u{byte:04x}")).collect();
    let ways = [
        (format!("/cookies/set/session/{key}"), String::new(), String::new()),
        (format!("/go?to={}", percent(&format!("/?key={key}"))), String::new(), String::new()),
        (format!("/go/{}", base64(&key)), String::new(), String::new()),
        ("/".to_owned(), key.to_lowercase(), String::new()),
        ("/".to_owned(), String::new(), format!("to={}", percent(&key))),
        ("/".to_owned(), String::new(), format!(r#"{{"to":"a\n{escaped}"}}"#)),
    ];
    let reflection = [("location", &format!("/?key={key}")[..]), ("set-cookie", &format!("session={key}"))];
    for (uri, header, body) in ways {
        let vault = vault();
        let mut passed = send(&vault, &CDN, &uri, &[("x-note", &header)]).unwrap();
        filter(&mut passed.exchange.request_body(&passed.headers).unwrap(), body.as_bytes(), 5).1.unwrap();
        issue(&vault, &reflection);
        assert!(send(&vault, &DOCS, &format!("/?key={key}"), &[]).is_err(), "{uri} {header} {body}");
        assert!(send(&vault, &DOCS, "/", &[("authorization", &key)]).is_err());
    }
    let vault = vault();
    let mut passed = send(&vault, &DOCS, "/", &[]).unwrap();
    let padded = format!("{} {key}", "a ".repeat(200_000));
    filter(&mut passed.exchange.request_body(&passed.headers).unwrap(), padded.as_bytes(), 1 << 16)
        .1
        .unwrap();
    answer(&passed, &reflection);
    assert!(send(&vault, &DOCS, &format!("/?key={key}"), &[]).is_err());
}

#[test]
fn a_flood_neither_launders_a_key_nor_spoils_other_hosts() {
    let vault = vault();
    let provenance = &vault.0.provenance;
    (0..WORDS_PER_HOST + 100)
        .for_each(|n| provenance.sent(b"docs.example.net", format!("w{n:09}").as_bytes()));
    let uri = format!("/?key={}", opaque_key());
    answer(&send(&vault, &DOCS, &format!("/{}", opaque_key()), &[]).unwrap(), &[("location", &uri)]);
    assert!(send(&vault, &DOCS, &uri, &[]).err().unwrap().detail.contains("too much"));
    answer(&send(&vault, &CDN, "/", &[]).unwrap(), &[("location", &signed_url(1))]);
    send(&vault, &CDN, &signed_url(1), &[]).unwrap();
}

#[test]
fn a_value_in_use_outlives_newer_ones() {
    let vault = vault();
    let cookie = |n: usize| format!("session=a1b2c3{n:012}");
    let passed = send(&vault, &DOCS, "/", &[]).unwrap();
    for n in 0..2 * RECENT + 100 {
        answer(&passed, &[("set-cookie", &cookie(n))]);
        if n % 1000 == 0 {
            send(&vault, &DOCS, "/", &[("cookie", &cookie(0))]).unwrap();
        }
    }
    assert!(send(&vault, &DOCS, "/", &[("cookie", &cookie(1))]).is_err());
}

#[test]
fn skipping_short_words_loses_none_that_a_full_scan_finds() {
    let mut found = 0;
    for seed in 0..3000 {
        let gaps = " .\n/:@[`{".chars().take(1 + seed % 9).collect::<String>();
        let text = random(seed as u64, &format!("azAZ09bcdefg{gaps}"), seed % 400).replace('.', "é");
        let (mut quick, mut full) = (Vec::new(), Vec::new());
        shape::words(text.as_bytes(), |word| quick.push(word.to_vec()));
        shape::scan(text.as_bytes(), &mut |sighting| {
            if let Sighting::Word(word) = sighting {
                full.push(word.to_vec());
            }
        });
        assert_eq!(quick, full, "{text:?}");
        found += full.len();
    }
    assert!(found > 3000, "{found}");
}
