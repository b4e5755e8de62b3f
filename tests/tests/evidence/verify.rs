//! `log verify`, on logs that real jobs wrote and on the stored sample.

use std::fs;
use std::path::Path;

use evalguard_tests::{CommandExt, Lab, Log, json};

use crate::scribe::{Key, look_up};
use crate::{MAPS, as_nobody, report_on, sh, verify};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

fn real_log(lab: &Lab) -> Log {
    let run = lab.run(MAPS);
    run.sh("for host in a b c; do curl -s https://$host.example.org; done; true").success();
    verify(lab, &run.log_path).success().stdout_has("whole");
    run.log()
}

#[test]
fn each_edit_deletion_move_and_splice_is_caught_at_its_line() {
    let lab = Lab::new();
    let (log, other) = (real_log(&lab), real_log(&lab));
    let lines: Vec<_> = log.text.split_inclusive('\n').collect();
    let foreign: Vec<_> = other.text.split_inclusive('\n').collect();
    let check = |change: &dyn Fn(&mut Vec<String>), line: usize| {
        let mut changed = lines.iter().map(|line| line.to_string()).collect();
        change(&mut changed);
        let path = lab.write("changed.jsonl", changed.concat());
        verify(&lab, &path).exits(1).stdout_has(&format!("altered at line {line}:"));
    };
    let last = lines.len() - 1;
    for at in 0..=last {
        check(&|lines| lines[at] = lines[at].replacen("\"time\":\"2", "\"time\":\"1", 1), at + 1);
        check(&|lines| lines.insert(at, lines[at].clone()), at + 2);
        check(&|lines| lines.insert(at + 1, "\n".into()), at + 2);
    }
    for at in 0..last {
        check(&|lines| drop(lines.remove(at)), at + 1);
        check(&|lines| lines.swap(at, at + 1), at + 1);
    }
    for (at, line) in foreign.iter().enumerate().take(lines.len()).skip(1) {
        check(&|lines| lines[at] = line.to_string(), at + 1);
    }
    check(&|lines| lines.push(other.text.clone()), last + 2);
    check(&|lines| lines.push("x".into()), last + 2);
    for kept in 0..=last {
        verify(&lab, &lab.write("cut.jsonl", lines[..kept].concat())).exits(3).stdout_has("not closed");
    }
    let torn = lab.write("torn.jsonl", &log.text[..log.text.len() - 40]);
    verify(&lab, &torn).exits(3).stdout_has(&format!("torn at line {}", last + 1));
    assert_eq!(report_on(&lab, &torn)["denials"].as_array().unwrap().len(), 3);
    verify(&lab, &lab.write("crlf.jsonl", log.text.replace('\n', "\r\n"))).exits(1).stdout_has("CRLF");
}

#[test]
fn a_rewrite_with_a_new_chain_or_a_new_key_is_altered() {
    let lab = Lab::new();
    let log = real_log(&lab);
    let mut innocent = log.records.clone();
    innocent.retain(|record| record["event"] != "deny");
    let (forger, first_line) = (Key::new(9), log.text.split_inclusive('\n').next().unwrap());

    let resealed = lab.write("work/resealed.jsonl", forger.seal("", &innocent));
    lab.write("work/log.pub", forger.public());
    verify(&lab, &resealed).exits(1).stdout_has("line 1").stdout_has("not trusted");
    sh(&lab, "evalguard log verify resealed.jsonl --key log.pub").success();

    // A new chain under the node's own key id, with the first line left alone.
    let (mut text, mut prev) = (first_line.to_owned(), first_line.trim_end().to_owned());
    for (line, seq) in log.text.lines().skip(1).filter(|line| !line.contains("\"deny\"")).zip(1..) {
        let record: evalguard_tests::Value = serde_json::from_str(line).unwrap();
        let line = line.replacen(&format!("\"seq\":{}", record["seq"]), &format!("\"seq\":{seq}"), 1);
        prev = line.replace(record["prev"].as_str().unwrap(), &crate::scribe::hash(prev.as_bytes()));
        text += &format!("{prev}\n");
    }
    verify(&lab, &lab.write("rechained.jsonl", text)).exits(1).stdout_has("signature");
    verify(&lab, &lab.write("tail.jsonl", forger.seal(first_line, &innocent[1..]))).exits(1);
}

#[test]
fn it_needs_a_key_but_neither_root_nor_a_node() {
    let lab = Lab::new();
    let (key, other) = (Key::new(1), Key::new(2));
    lab.write("work/a.jsonl", key.log("a", &[look_up("a.example.org")]));
    lab.write("work/a.pub", key.public());
    lab.write(
        "work/saved.pem",
        format!("\u{feff}\r\n  {}", (other.public() + &key.public()).replace('\n', " \r\n")),
    );
    lab.write("work/later.jsonl", key.log("a", &[json!({"event": "start", "format": 2})]));

    as_nobody(&lab, "evalguard log verify a.jsonl --key a.pub").success();
    as_nobody(&lab, "evalguard log verify a.jsonl --key saved.pem").success();
    as_nobody(&lab, "evalguard log verify a.jsonl --key .").success();
    as_nobody(&lab, "cat a.jsonl | evalguard log verify /dev/stdin --key a.pub").success();
    as_nobody(&lab, "evalguard log verify a.jsonl").exits(2).stderr_has("--key");
    as_nobody(&lab, "evalguard log verify a.jsonl --key a.jsonl")
        .exits(2)
        .stderr_has("not an Ed25519 public key");
    as_nobody(&lab, "evalguard log verify missing.jsonl --key a.pub").exits(2).stderr_has("missing.jsonl");
    as_nobody(&lab, "evalguard log verify later.jsonl --key a.pub").exits(2).stderr_has("later release");
    as_nobody(&lab, "evalguard log verify /dev/zero --key a.pub").exits(1).stdout_has("64 MiB");
}

/// Never regenerate this sample: it stands for the logs that users have stored.
#[test]
fn the_stored_sample_of_format_1_is_whole() {
    let lab = Lab::new();
    let (log, key) = (format!("{FIXTURES}/log-1.jsonl"), format!("{FIXTURES}/log-1.pub"));
    lab.evalguard(["log", "verify", &log, "--key", &key]).outcome().success();
    let report = lab.evalguard(["report", "--json", &log, "--key", &key]).outcome().success().json();
    assert_eq!(report["jobs"][0]["verdict"], "tripped");
    assert_eq!(report["jobs"][0]["denials"][0]["kind"], "metadata");
    assert_eq!(report["jobs"][0]["hosts"][0]["host"], "maps.example.net");
}

#[test]
fn the_verifier_in_the_manual_agrees() {
    let lab = Lab::new();
    evalguard_tests::require("openssl", "openssl");
    let manual = fs::read_to_string(Path::new(FIXTURES).join("../../docs/log.md")).unwrap();
    let script = manual.split("```python\n").nth(1).unwrap().split("```").next().unwrap();
    lab.write("work/verify.py", script);
    let log = real_log(&lab).text;
    lab.write("work/whole.jsonl", &log);
    lab.write("work/edited.jsonl", log.replace("\"status\":0", "\"status\":1"));
    sh(&lab, "python3 verify.py whole.jsonl $EVALGUARD_STATE_DIR/log.pub").success();
    sh(&lab, "python3 verify.py edited.jsonl $EVALGUARD_STATE_DIR/log.pub").failure();
}
