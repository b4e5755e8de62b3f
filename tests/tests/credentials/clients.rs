//! Real clients trust the gateway, and use their tokens, with no step by the user.

use std::path::Path;
use std::sync::Arc;

use evalguard_tests::server::{self, Frame};
use evalguard_tests::{CommandExt, Lab, Outcome, Server, json, require};
use http_body_util::BodyExt;
use tokio::sync::Semaphore;

use crate::*;

const PYTHON_PACKAGES: &str = "/opt/evalguard-tests/python";

/// Puts one of the suite's scripts where the job starts.
fn install(lab: &Lab, script: &str) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/credentials/scripts").join(script);
    lab.write(&format!("work/{script}"), std::fs::read(source).unwrap());
}

/// Runs a script as a job, with the real value in each of `sources`. No credential may be refused.
pub fn python(lab: &Lab, policy: &str, script: &str, sources: &[&str]) -> Outcome {
    assert!(Path::new(PYTHON_PACKAGES).exists(), "the Python clients are missing: run .ci/install");
    install(lab, script);
    let run = lab.run(policy).options(["--env", &format!("PYTHONPATH={PYTHON_PACKAGES}")]);
    let outcome = run.command(["python3", script]).envs(sources.iter().map(|name| (name, real()))).outcome();
    run.log().assert_lacks(json!({"event": "deny", "reason": "credential"}));
    outcome.never_says(&real())
}

#[track_caller]
fn assert_got_the_real_value(server: &Server, times: usize) {
    let seen: Vec<_> =
        server.requests().iter().map(|seen| seen.header("authorization").map(str::to_owned)).collect();
    assert_eq!(seen, vec![Some(format!("Bearer {}", real())); times]);
}

#[test]
fn python_urllib_requests_and_httpx() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    let outcome = python(&lab, &minting_policy(&key_file(&lab), ""), "http_clients.py", &[]).success();
    assert_eq!(outcome.stdout, "hello from maps.example.net\n".repeat(4) + "HTTP/2\n");
    assert_got_the_real_value(&maps, 4);
}

#[test]
fn node_fetch_and_https() {
    require("node", "nodejs");
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    install(&lab, "clients.mjs");
    let outcome = lab.run(&minting_policy(&key_file(&lab), "")).sh("node clients.mjs").success();
    assert_eq!(outcome.stdout, "hello from maps.example.net\n".repeat(2));
    assert_got_the_real_value(&maps, 2);
}

#[test]
fn java_http_client_and_url_connection() {
    require("javac", "default-jdk-headless");
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    install(&lab, "Clients.java");
    let outcome = lab.run(&minting_policy(&key_file(&lab), "")).sh("java Clients.java").success();
    assert_eq!(outcome.stdout, "hello from maps.example.net\n".repeat(2));
    assert_got_the_real_value(&maps, 2);
}

#[test]
fn chromium_logs_in_and_loads_a_page_from_two_hosts() {
    require("chromium", "chromium");
    let lab = Lab::new();
    let cookie = format!("session={}", random(4, 32));
    let set_cookie = format!("{cookie}; Secure; HttpOnly");
    let maps = lab.server(&["maps.example.net"]).respond(move |request| match request.uri().path() {
        "/" => reply(302, &[("location", "/home"), ("set-cookie", &set_cookie)], ""),
        _ => reply(
            200,
            &[("content-type", "text/html")],
            "<body><script src=//docs.example.net/a.js></script>",
        ),
    });
    let maps = maps.start();
    let script = "document.body.append(6 * 7 + ' tiles')";
    lab.server(&["docs.example.net"])
        .respond(move |_| reply(200, &[("content-type", "text/javascript")], script))
        .start();
    let run = lab.run("allow = ['maps.example.net', 'docs.example.net']");
    // A job may make no user namespace, which Chromium's own sandbox needs.
    let flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking";
    run.sh(&format!("chromium {flags} --dump-dom https://maps.example.net/"))
        .success()
        .stdout_has("42 tiles");
    assert!(
        maps.requests().iter().any(|seen| seen.target == "/home" && seen.header("cookie") == Some(&cookie))
    );
    run.log().assert_lacks(json!({"event": "deny", "reason": "credential"}));
}

/// A model API that sends each event only after the client has shown, by listing the models, that it
/// has the one before. So the test ends only if the gateway holds back no event.
fn model_api(lab: &Lab, host: &str, opening: String, events: Vec<String>) -> Server {
    let received = Arc::new(Semaphore::new(0));
    let server = lab.server(&[host]).handler(move |request| {
        let (received, opening, events) = (received.clone(), opening.clone(), events.clone());
        async move {
            if request.uri().path() == "/v1/models" {
                received.add_permits(1);
                return reply(200, &[("content-type", "application/json")], r#"{"data":[]}"#)
                    .map(server::body);
            }
            request.into_body().collect().await.unwrap();
            let (sender, body) = server::streamed();
            tokio::spawn(async move {
                sender.send(Frame::data(opening.into())).await.unwrap();
                for event in events {
                    sender.send(Frame::data(event.into())).await.unwrap();
                    received.acquire().await.unwrap().forget();
                }
            });
            Response::builder().header("content-type", "text/event-stream").body(body).unwrap()
        }
    });
    server.start()
}

fn words() -> [String; 3] {
    ["one".to_owned(), real(), "three".to_owned()]
}

#[test]
fn the_openai_sdk_streams_under_its_preset() {
    let lab = Lab::new();
    let event =
        |word| format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"content": word}}]}));
    let api = model_api(&lab, "api.openai.com", ": open\n\n".into(), words().map(event).into());
    let outcome = python(&lab, "use = ['openai']", "openai_sdk.py", &["OPENAI_API_KEY"]).success();
    assert_eq!(outcome.stdout, format!("one\n{}\nthree\n403\n403\n", "x".repeat(real().len())));
    assert_got_the_real_value(&api, 4);
}

#[test]
fn the_anthropic_sdk_streams_under_its_preset() {
    let lab = Lab::new();
    let event =
        |data: serde_json::Value| format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap());
    let delta = |word| {
        event(
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}),
        )
    };
    let api = model_api(&lab, "api.anthropic.com", event(json!({"type": "ping"})), words().map(delta).into());
    let outcome = python(&lab, "use = ['anthropic']", "anthropic_sdk.py", &["ANTHROPIC_API_KEY"]).success();
    assert_eq!(outcome.stdout, format!("one\n{}\nthree\n403\n403\n", "x".repeat(real().len())));
    let keys = api.requests().into_iter().map(|seen| {
        seen.header("x-api-key").or(seen.header("authorization")).unwrap().replace("Bearer ", "")
    });
    assert_eq!(keys.collect::<Vec<_>>(), vec![real(); 4]);
}
