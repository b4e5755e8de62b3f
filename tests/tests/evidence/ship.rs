//! Shipping to SeaweedFS under Object Lock, and `log verify --against`.

use std::fs;

use evalguard_tests::address::ROUTER_V4;
use evalguard_tests::containers::tools::conda;
use evalguard_tests::{Background, CommandExt, Lab, Log, Outcome, json, wait_until};

use crate::scribe::Key;
use crate::{MAPS, as_nobody, sh};

const SECRET: &str = "only-for-the-lab";

/// Signs requests as an administrator with the node's own key would.
const S3: &str = r#"
import datetime, hashlib, hmac, http.client, sys, urllib.parse
host, secret, method, target, body, *extra = sys.argv[1:]
path, _, query = target.partition("?")
query = urllib.parse.urlencode(sorted(urllib.parse.parse_qsl(query, True)), quote_via=urllib.parse.quote)
now, payload = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%SZ"), hashlib.sha256(body.encode()).hexdigest()
headers = dict(sorted([("host", host), ("x-amz-date", now), ("x-amz-content-sha256", payload), *(tuple(h.split("=")) for h in extra)]))
request = "\n".join([method, path, query, *(f"{k}:{v}" for k, v in headers.items()), "", ";".join(headers), payload])
scope, key = f"{now[:8]}/us-east-1/s3/aws4_request", f"AWS4{secret}".encode()
for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"]:
    key = hmac.digest(key, part.encode(), "sha256")
headers["authorization"] = f"AWS4-HMAC-SHA256 Credential=node/{scope}, SignedHeaders={';'.join(headers)}, Signature={key.hex()}"
connection = http.client.HTTPConnection(host)
connection.request(method, f"{path}?{query}", body, headers)
response = connection.getresponse()
print(response.status, response.headers, response.read().decode())
"#;

fn s3(lab: &Lab, arguments: &[&str]) -> String {
    lab.node()
        .command("python3")
        .args(["-c", S3, &format!("{ROUTER_V4}:8333"), SECRET])
        .args(arguments)
        .outcome()
        .stdout
}

/// Starts the store, with a bucket `evidence` that has Object Lock.
fn seaweedfs(lab: &Lab) -> Background {
    let weed = conda("seaweedfs", &["seaweedfs"]).unwrap().join("bin/weed");
    let identity = json!({"name": "node", "credentials": [{"accessKey": "node", "secretKey": SECRET}], "actions": ["Admin"]});
    let config = lab.write("s3.json", json!({"identities": [identity]}).to_string());
    // It makes sockets in /tmp whatever it is told, and may itself lie there.
    let mut command = lab.outside().command("sh");
    command.args(["-ec", r#"exec 3<"$0"; mount -t tmpfs tmp /tmp; exec /proc/self/fd/3 "$@""#]).arg(weed);
    command.args([
        "server",
        "-s3",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=8",
        "-volume.minFreeSpace=0",
    ]);
    command
        .args(["-master.raftHashicorp", "-volume.max=50", "-dir=/tmp", &format!("-ip={ROUTER_V4}")])
        .arg("-s3.config")
        .arg(config);
    let server = command.background();
    let lock = "x-amz-bucket-object-lock-enabled=true";
    wait_until("SeaweedFS makes a bucket", || s3(lab, &["PUT", "/evidence", "", lock]).starts_with("200"));
    wait_until("SeaweedFS stores", || s3(lab, &["PUT", "/evidence/probe", "x"]).starts_with("200"));
    server
}

fn configure(lab: &Lab) {
    fs::create_dir_all(lab.state_dir()).unwrap();
    let config = format!(
        "\u{feff}endpoint = 'http://{ROUTER_V4}:8333'\r\nbucket = 'evidence'\r\nprefix = '/evals/'\r\n\
         retain = '1d'\r\ninterval = '200ms'\r\ncredentials_file = 's3.key'\r\n"
    );
    fs::write(lab.state_dir().join("ship.toml"), config).unwrap();
    let key = format!(
        "[other]\naws_access_key_id=x\n[default]\naws_access_key_id = node\naws_secret_access_key = {SECRET}\n"
    );
    fs::write(lab.state_dir().join("s3.key"), key).unwrap();
}

fn against(lab: &Lab, log: impl AsRef<std::ffi::OsStr>) -> Outcome {
    lab.evalguard(["log", "verify", "--against", "s3://evidence/evals"]).arg(log).outcome()
}

fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    xml.split(&format!("<{name}>")).skip(1).map(|rest| rest.split('<').next().unwrap()).collect()
}

#[test]
fn the_copy_outlives_an_outage_and_shows_what_root_rewrote() {
    let lab = Lab::new();
    configure(&lab);

    // The store is not up yet. The run ends, and its log is even deleted.
    let early = lab.run(MAPS);
    early
        .sh("curl -s https://early.example.org; true")
        .success()
        .stderr_has("not shipped yet")
        .never_says(SECRET);
    let kept = lab.write("kept.jsonl", early.log().text);
    fs::remove_file(&early.log_path).unwrap();
    sh(&lab, "evalguard log ship").exits(2).stderr_has("cannot reach");
    let _store = seaweedfs(&lab);
    against(&lab, &kept).exits(2).stderr_has("holds no log");
    sh(&lab, "evalguard log ship").success().stdout_has("none waits");
    against(&lab, &kept).success().stdout_has("the same as the copy");

    // A live job's log is shipped as it grows, and what an outage held back follows.
    let run = lab.run(MAPS);
    let script = "read go; curl -s https://one.example.org; read go; true";
    let mut job = run.command(["sh", "-c", script]).background();
    wait_until("the start is shipped", || {
        against(&lab, &run.log_path).stdout.contains("the same as the copy")
    });
    let key_file = lab.state_dir().join("s3.key");
    let good_key = fs::read_to_string(&key_file).unwrap();
    fs::write(&key_file, good_key.replace(SECRET, "revoked")).unwrap();
    job.send("\n");
    job.wait_for("logs wait to be shipped");
    let auditor = format!(
        "export AWS_ACCESS_KEY_ID=node AWS_SECRET_ACCESS_KEY={SECRET} AWS_ENDPOINT_URL=http://{ROUTER_V4}:8333
         evalguard log verify copy.jsonl --key {}/log.pub --against s3://evidence/evals/",
        lab.state_dir().display()
    );
    lab.write("work/copy.jsonl", Log::wait_for(&run.log_path, json!({"event": "checkpoint"})).text);
    as_nobody(&lab, &auditor).exits(3).stdout_has("stops before line");
    fs::write(&key_file, good_key).unwrap();
    job.send("\n");
    job.wait().success();
    sh(&lab, "evalguard log ship").success();
    let log = run.log();
    lab.write("work/copy.jsonl", &log.text);
    as_nobody(&lab, &auditor).success();

    // Root takes the key and signs a log without the denial. Only the copy tells.
    let mut innocent = log.records.clone();
    innocent.retain(|record| record["event"] != "deny");
    let first_line = log.text.split_inclusive('\n').next().unwrap();
    let forged = lab.write("forged.jsonl", Key::stolen(&lab).seal(first_line, &innocent[1..]));
    let from_scratch = lab.write("scratch.jsonl", Key::stolen(&lab).seal("", &innocent));
    let cut = lab.write("cut.jsonl", first_line);
    crate::verify(&lab, &forged).success();
    against(&lab, &forged).exits(1).stdout_has("altered at line 2: it differs from the copy");
    against(&lab, &from_scratch).exits(1).stdout_has("altered at line 1");
    against(&lab, &cut).exits(1).stdout_has("the copy goes on");

    // Root turns on the store, with the node's key.
    let listing = s3(&lab, &["GET", &format!("/evidence?versions&prefix=evals/{}/", run.job), ""]);
    let (keys, versions) = (elements(&listing, "Key"), elements(&listing, "VersionId"));
    assert!(keys.len() >= 3, "{listing}");
    for key in &keys {
        let (answer, path) =
            (s3(&lab, &["GET", &format!("/evidence/{key}"), ""]), lab.dir().join("work").join(key));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, answer.split_once("\n\n ").unwrap().1.strip_suffix('\n').unwrap()).unwrap();
    }
    against(&lab, "evals").success().stdout_has("the same as the copy");
    assert_eq!(crate::report_on(&lab, "evals".as_ref())["verdict"], "attempted");
    for (key, version) in keys.iter().zip(versions) {
        // A segment may have been shipped twice, so its key may be hidden already.
        let head = s3(&lab, &["HEAD", &format!("/evidence/{key}?versionId={version}"), ""]);
        assert!(head.contains("COMPLIANCE"), "{head}");
        let refusal = s3(&lab, &["DELETE", &format!("/evidence/{key}?versionId={version}"), ""]);
        assert!(refusal.starts_with("403"), "the store does not enforce its locks: {refusal}");
        s3(&lab, &["DELETE", &format!("/evidence/{key}"), ""]);
    }
    against(&lab, &run.log_path).success();
    let planted =
        s3(&lab, &["PUT", &format!("/evidence/{}", keys[0]), &fs::read_to_string(&forged).unwrap()]);
    assert!(planted.starts_with("200"), "{planted}");
    against(&lab, &forged).exits(1);

    // The agent ships what a run left behind.
    fs::rename(&key_file, lab.dir().join("away")).unwrap();
    fs::write(&key_file, "aws_access_key_id=node\naws_secret_access_key=revoked").unwrap();
    let left = lab.run(MAPS);
    left.sh("true").success().stderr_has("not shipped yet");
    fs::rename(lab.dir().join("away"), &key_file).unwrap();
    let _agent = lab.evalguard(["agent"]).background();
    wait_until("the agent ships it", || {
        against(&lab, &left.log_path).stdout.contains("closed; the same as the copy")
    });
}

#[test]
fn a_copy_may_be_a_file_or_downloaded_segments() {
    let lab = Lab::new();
    let key = Key::of(&lab);
    let log = key.log("job", &[crate::scribe::look_up("a.example.org")]);
    let (first, rest) = log.split_at(log.find('\n').unwrap() + 1);
    let folder = format!("work/copy/job/{}", &crate::scribe::hash(first.trim_end().as_bytes())[..16]);
    fs::create_dir_all(lab.dir().join(&folder)).unwrap();
    lab.write("work/job.jsonl", &log);
    lab.write("work/forged.jsonl", key.log("job", &[]));
    lab.write(&format!("{folder}/{:016}.jsonl", first.len()), rest);
    sh(&lab, "evalguard log verify job.jsonl --against copy").exits(3).stdout_has("stops before line 1");
    lab.write(&format!("{folder}/{:016}.jsonl", 0), first);
    sh(&lab, "evalguard log verify job.jsonl --against copy").success();
    sh(&lab, "evalguard log verify forged.jsonl --against copy").exits(1).stdout_has("line 2");
    sh(&lab, "cat copy/*/*/* >joined; evalguard log verify job.jsonl --against joined").success();
    sh(&lab, "evalguard log verify forged.jsonl --against joined").exits(1);
    sh(&lab, "evalguard log verify job.jsonl --against missing").exits(2);

    // The folder is also a log by itself, even with a part shipped twice.
    lab.write(&format!("{folder}/{:016}.jsonl", 0), &log[..first.len() + 30]);
    let jobs = sh(&lab, "evalguard report copy --json").success().json()["jobs"].take();
    assert_eq!((jobs.as_array().unwrap().len(), &jobs[0]["verdict"]), (1, &json!("attempted")));
    assert_eq!(
        sh(&lab, "evalguard log show copy --json --denied").stdout.trim_end(),
        log.lines().nth(1).unwrap()
    );
    sh(&lab, "evalguard log verify copy").success();
    sh(&lab, "cd copy/job/* && evalguard log verify . *.jsonl").success().stdout_has("whole");
    sh(&lab, "evalguard log verify copy --against job.jsonl").success();
    sh(&lab, "evalguard log verify copy --against forged.jsonl").exits(1).stdout_has("line 2");
    sh(&lab, "rm copy/*/*/0000000000000000.jsonl; evalguard log verify copy").exits(1);
}

#[test]
fn a_job_does_not_start_when_shipping_is_set_up_wrongly() {
    let lab = Lab::new();
    sh(&lab, "evalguard log ship").exits(2).stderr_has("not set up");
    configure(&lab);
    for (config, cause) in [
        ("bucket = 'b'\nretain = '1d'\nbukket = 'b'", "bukket"),
        ("bucket = 'b'", "retain"),
        ("bucket = 'b'\nretain = '1y'", "90d"),
        ("bucket = 'b'\nretain = '1d'", "AWS_ACCESS_KEY_ID"),
        ("bucket = 's3://b'\nretain = '1d'\ncredentials_file = 's3.key'", "`bucket`"),
        ("bucket = 'b'\nretain = '1d'\ncredentials_file = 's3.key'\nendpoint = 'store:9000'", "URL"),
    ] {
        fs::write(lab.state_dir().join("ship.toml"), config).unwrap();
        lab.run(MAPS).sh("echo started").exits(125).stderr_has(cause).never_says("started\n");
    }
}
