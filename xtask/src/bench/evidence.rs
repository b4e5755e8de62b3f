//! `log verify` and `report` on long logs, beside a plain parse of the same file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalguard_tests::{Lab, binary};

use super::{Bench, Contender, Row};

pub const ROWS: &[Row] = &[
    Row { name: "log-verify", work: "a million records, one in ten a checkpoint", unit: "records/s" },
    Row { name: "log-report", work: "the same, with 200 hosts and 1,000 findings", unit: "records/s" },
    Row {
        name: "log-report-distinct",
        work: "the same, where each denial is a new finding",
        unit: "records/s",
    },
];

const RECORDS: u64 = 1_000_000;

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let key = Ed25519KeyPair::generate()?;
    let public = BASE64_STANDARD.encode(key.public_key().as_der()?.as_ref());
    let public =
        lab.write("log.pub", format!("-----BEGIN PUBLIC KEY-----\n{public}\n-----END PUBLIC KEY-----\n"));
    let work = [(&["log", "verify"][..], 1000), (&["report"], 1000), (&["report"], RECORDS)];
    for (row, (arguments, findings)) in ROWS.iter().zip(work).filter(|(row, _)| bench.wants(row)) {
        let [long, short] = ["long", "short"].map(|name| lab.dir().join(format!("{name}-{findings}.jsonl")));
        if !long.exists() {
            write_log(&long, &key, RECORDS, findings)?;
            write_log(&short, &key, RECORDS / 10, findings)?;
        }
        let read = |log, records| {
            rate(Command::new(binary()).args(arguments).arg(log).arg("--key").arg(&public), records)
        };
        let contenders = vec![
            Contender::new("evalguard", || read(&long, RECORDS)),
            Contender::new("a tenth of the log", || read(&short, RECORDS / 10)),
            Contender::new("jq empty", || rate(Command::new("jq").arg("empty").arg(&long), RECORDS)),
        ];
        bench.compare(row, contenders)?;
    }
    Ok(())
}

fn rate(command: &mut Command, records: u64) -> Result<f64> {
    let start = Instant::now();
    ensure!(command.stdout(Stdio::null()).status()?.success(), "{command:?} failed");
    Ok(records as f64 / start.elapsed().as_secs_f64())
}

/// Of every ten records, six are requests, three are denials and one is a checkpoint.
fn write_log(path: &Path, key: &Ed25519KeyPair, records: u64, findings: u64) -> Result<()> {
    let hash = |bytes: &[u8]| hex::encode(digest(&SHA256, bytes));
    let (mut file, mut prev) = (BufWriter::new(File::create(path)?), "0".repeat(64));
    let (id, mut denials) = (hash(key.public_key().as_ref()), 0);
    for seq in 0..records {
        let fields = match seq {
            0 => r#""start","format":1,"policy":{"hosts":{"maps.example.net":[{"ports":[443]}]}},"digest":"0","source":"run","node":"bench","version":"0""#.into(),
            _ if seq == records - 1 => r#""end","connects":0,"requests":0,"denials":0,"sent":0,"received":0,"lost":0,"ending":"finished""#.into(),
            _ if seq % 10 == 0 => r#""checkpoint""#.into(),
            _ if seq % 10 < 4 => {
                denials += 1;
                let host = format!("www.site-{}.example", denials % findings);
                format!(r#""deny","count":1,"reason":"host","host":"{host}","protocol":"dns","pid":{seq},"command":"curl""#)
            }
            _ => format!(
                r#""allow","count":2,"host":"h{}.example.net","address":"203.0.113.7","port":443,"protocol":"tcp","pid":4242,"command":"python3","method":"GET","path":"/v1/tiles/{seq}","check":"request""#,
                seq / 10 % 200
            ),
        };
        let time = format!("2027-01-02T10:00:00.{:06}Z", seq % 1_000_000);
        let mut line =
            format!(r#"{{"seq":{seq},"time":"{time}","job":"bench","event":{fields},"prev":"{prev}""#);
        if seq % 10 == 0 || seq == records - 1 {
            line += &format!(r#","key":"{}""#, &id[..16]);
            let signature =
                key.sign(&[b"evalguard log 1\n", digest(&SHA256, line.as_bytes()).as_ref()].concat());
            line += &format!(r#","signature":"{}""#, hex::encode(signature));
        }
        line.push('}');
        prev = hash(line.as_bytes());
        writeln!(file, "{line}")?;
    }
    Ok(file.flush()?)
}
