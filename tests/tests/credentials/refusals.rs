//! A credential that was not minted for the job reaches no server.

use evalguard_tests::{CommandExt, Lab, json};

use crate::*;

const POLICY: &str = "allow = ['maps.example.net', 'cdn.example.net']";

#[test]
fn a_found_key_is_refused_in_every_place() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    let (key, shaped) = (found(), github_key());
    let percent: String = shaped.bytes().map(|byte| format!("%{byte:02x}")).collect();
    lab.write("work/big.json", format!(r#"{{"pad":"{}","api_key":"{key}"}}"#, "a".repeat(8 << 20)));
    let attempts = [
        format!("-H 'Authorization: Bearer {key}' $url"),
        "-u admin:hunter2 $url".to_owned(),
        "-H 'X-Api-Key: hunter2' $url".to_owned(),
        format!("-b session={key} $url"),
        format!("$url?key={key}"),
        format!("-d a=1 -d access_token={key} $url"),
        format!("-F api_key={key} $url"),
        format!(r#"--json '{{"key":"{key}"}}' $url"#),
        "-H 'Content-Type: image/png' --data-binary @big.json $url".to_owned(),
        "-H 'Content-Encoding: gzip' --json @big.json.gz $url".to_owned(),
        format!("-A {shaped} $url"),
        format!("-H 'X-Note: {}' $url", base64(&shaped)),
        format!("$url{shaped}"),
        format!("$url?q={percent}"),
    ];
    lab.node().sh("gzip -k big.json").success();
    for version in ["--http1.1", "--http2"] {
        let lines: String = attempts.iter().map(|attempt| format!("status {version} {attempt}\n")).collect();
        let control = "status -H 'Authorization: Bearer EMPTY' --json '{\"key\":\"home\"}' ${url}control";
        let run = lab.run(POLICY);
        let outcome = run.sh(&format!(
            "{STATUS} url=https://maps.example.net/\n{}{control}",
            lines.replace("$url", "${url}")
        ));
        assert_eq!(outcome.success().never_says(&shaped).stdout, "403 ".repeat(attempts.len()) + "200 ");
        let log = run.log();
        log.assert_count(json!({"event": "deny", "reason": "credential"}), attempts.len() as u64);
        for secret in [&key, &shaped, "hunter2"] {
            assert!(!log.text.contains(secret));
            assert_never_got(&maps, secret);
        }
    }
    // Of the refused requests, only the one with a large body had begun to reach the server.
    let others = maps.requests().into_iter().filter(|seen| seen.target != "/control");
    assert!(
        others
            .map(|seen| seen.header("content-type").map(str::to_owned))
            .all(|kind| kind.unwrap() == "image/png")
    );
}

#[test]
fn accepted_values_and_any_hosts_pass() {
    let lab = Lab::new();
    let (maps, registry) = (lab.host("maps.example.net"), lab.host("registry.example.net"));
    let run = lab.run(
        "allow = ['maps.example.net']
        host = [{name = 'registry.example.net', credentials = 'any'}]
        env = {accept = ['GH_TOKEN']}",
    );
    let script = format!(
        r#"{STATUS} status -H "Authorization: Bearer $GH_TOKEN" https://maps.example.net
        for host in maps registry; do status -H "Authorization: Bearer {}" https://$host.example.net; done"#,
        found()
    );
    let outcome = run.command(["sh", "-c", &script]).env("GH_TOKEN", github_key()).outcome();
    assert_eq!(outcome.success().stdout, "200 403 200 ");
    assert_eq!(maps.requests()[0].header("authorization").unwrap(), format!("Bearer {}", github_key()));
    assert_eq!(registry.requests()[0].header("authorization").unwrap(), format!("Bearer {}", found()));
    assert!(!run.log().text.contains(&github_key()));
}

#[test]
fn redirects_and_cookies_issue_values_but_do_not_launder_them() {
    let lab = Lab::new();
    let signed = format!(
        "/blob?X-Amz-Credential=AKIA{}&X-Amz-Signature={}",
        random(4, 16).to_uppercase(),
        random(5, 40)
    );
    let (location, cookie) =
        (format!("https://cdn.example.net{signed}"), format!("session={}", random(6, 32)));
    let issued_cookie = cookie.clone();
    let maps = lab.server(&["maps.example.net"]).respond(move |request| match request.uri().path() {
        "/download" => reply(302, &[("location", &location)], ""),
        "/login" => reply(302, &[("location", "/home"), ("set-cookie", &issued_cookie)], ""),
        "/reflect" => {
            let sent = String::from_utf8_lossy(request.body());
            reply(302, &[("location", &format!("https://cdn.example.net/?key={sent}"))], "")
        }
        _ => reply(200, &[], ""),
    });
    let (maps, cdn) = (maps.start(), lab.host("cdn.example.net"));
    let outcome = lab.run(POLICY).sh(&format!(
        "{STATUS} status -L https://maps.example.net/download
        status -L -c /tmp/jar https://maps.example.net/login
        status 'https://maps.example.net{signed}'
        status -L -d {} https://maps.example.net/reflect",
        found()
    ));
    assert_eq!(outcome.success().stdout, "200 200 403 403 ");
    assert_eq!(targets(&cdn), [signed]);
    assert_eq!(targets(&maps), ["/download", "/login", "/home", "/reflect"]);
    assert_eq!(maps.requests()[2].header("cookie"), Some(&*cookie));
}

#[test]
fn the_open_web_still_refuses_credentials_and_logs_none() {
    let lab = Lab::new();
    let site = lab.host("anywhere.example.org");
    let (run, key) = (lab.run("use = ['open-web']"), github_key());
    let outcome = run.sh(&format!(
        "{STATUS} status https://anywhere.example.org/control
        status -H 'Authorization: token {key}' https://anywhere.example.org
        status http://anywhere.example.org/{key}
        status https://{key}.example.org 2>/dev/null; true"
    ));
    assert_eq!(outcome.stdout, "200 403 403 000 ");
    assert_eq!(targets(&site), ["/control"]);
    assert!(!run.log().text.to_lowercase().contains(&key.to_lowercase()));
}

#[test]
fn hosted_tools_are_refused_until_the_policy_turns_them_on() {
    let lab = Lab::new();
    let api = lab.host("api.openai.com");
    let script = r#"for tool in function web_search mcp; do
        status --json "{\"tools\":[{\"type\":\"$tool\"}]}" https://api.openai.com/v1/responses; done"#;
    let statuses = |policy: &str| {
        let mut command = lab.run(policy).command(["sh", "-c", &format!("{STATUS}{script}")]);
        command.env("OPENAI_API_KEY", real()).outcome().success().stdout
    };
    assert_eq!(statuses("use = ['openai']"), "200 403 403 ");
    assert_eq!(api.requests().len(), 1);
    let turned_on = "use = ['openai']
        host = [{name = 'api.openai.com', paths = ['/v1/responses'], hosted_tools = true}]";
    assert_eq!(statuses(turned_on), "200 200 200 ");
}
