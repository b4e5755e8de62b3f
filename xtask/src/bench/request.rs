//! The gateway, with every check and the log on, beside no guard and beside proxies that also end
//! the client's TLS and open their own.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use evalguard_tests::{CommandExt, json};

use super::peers::CLIENT_UID;
use super::terminating::{self, FILES, SINK, STREAMS};
use super::{Bench, Contender, Row};

pub const PACKAGES: &[&str] =
    &["haproxy", "libnginx-mod-stream", "nftables", "nghttp2-client", "nginx", "squid-openssl", "wrk"];

pub const ROWS: &[Row] = &[
    Row { name: "request-http1", work: "wrk, 32 keep-alive connections, small GETs", unit: "requests/s" },
    Row { name: "request-http2", work: "h2load, 4 connections of 8 streams, small GETs", unit: "requests/s" },
    Row {
        name: "request-json",
        work: "h2load, 32 HTTP/1.1 connections, 2 KB JSON POSTs",
        unit: "requests/s",
    },
    Row {
        name: "request-connections",
        work: "a full TLS handshake for each request, 8 at a time",
        unit: "requests/s",
    },
    Row { name: "request-download", work: "curl, 512 MiB over HTTP/1.1", unit: "MB/s" },
    Row { name: "request-download-http2", work: "curl, 512 MiB over HTTP/2", unit: "MB/s" },
    Row {
        name: "request-upload",
        work: "a client that sends from memory, 512 MiB over HTTP/1.1",
        unit: "MB/s",
    },
    Row { name: "request-upload-curl", work: "curl, 512 MiB over HTTP/1.1", unit: "MB/s" },
    Row {
        name: "request-token",
        work: "2,000 server-sent events, 99th percentile from server to client",
        unit: "µs, less is better",
    },
];

const BULK: u64 = 512 << 20;

/// A row's client, and how to read its figure.
struct Load {
    script: String,
    figure: fn(&str) -> Result<f64>,
    http2: bool,
}

fn loads() -> [Load; 9] {
    let http1 = |script, figure| Load { script, figure, http2: false };
    let http2 = |script, figure| Load { script, figure, http2: true };
    let curl = |options: &str, way: &str| format!("curl -4ksSf -o /dev/null -w '%{{speed_{way}}}' {options}");
    // The peers stay up between rounds, with their connections to the server. Each `run` starts cold.
    let warm = |script: String| format!("{script} >/dev/null && {script}");
    let json = "-d chat.json -H content-type:application/json";
    [
        http1(warm(format!("wrk -t1 -c32 -d1s https://{FILES}/v1/small")), wrk),
        http2(warm(format!("h2load -c4 -m8 -D1 https://{FILES}/v1/small")), h2load),
        http1(warm(format!("h2load --h1 -c32 -D1 {json} https://{FILES}/v1/small")), h2load),
        http1(warm(format!("./xtask bench handshakes {FILES} /v1/small 8 250")), number),
        http1(curl(&format!("--http1.1 https://{FILES}/v1/large"), "download"), megabytes),
        http2(curl(&format!("--http2 https://{FILES}/v1/large"), "download"), megabytes),
        http1(format!("./xtask bench upload {SINK} /v1/large {BULK}"), megabytes),
        http1(curl(&format!("--http1.1 -H Expect: -T large https://{SINK}/v1/large"), "upload"), megabytes),
        http1(format!("python3 streams.py listen {STREAMS}"), number),
    ]
}

pub fn run(bench: &Bench) -> Result<()> {
    let lab = bench.lab();
    // Other users may not be able to reach the checkout.
    fs::copy(env::current_exe()?, lab.work_dir().join("xtask"))?;
    fs::File::create(lab.work_dir().join("large"))?.set_len(BULK)?;
    let message =
        json!({"role": "user", "content": "Which of these two roads is shorter, and why? ".repeat(10)});
    lab.write("work/chat.json", json!({"model": "small", "messages": vec![message; 4]}).to_string());
    let origins = terminating::origins(&lab);
    let peers = terminating::peers(&lab, &origins);
    let policy = format!(
        "version = 1
         budget = {{ requests = 1_000_000_000 }}
         host = [
           {{ name = '{FILES}', methods = ['GET', 'POST'], paths = ['/v1/'] }},
           {{ name = '{STREAMS}', methods = ['GET'], paths = ['/v1/'] }},
           {{ name = '{SINK}', methods = ['PUT'], paths = ['/v1/'] }},
         ]"
    );

    for (row, load) in ROWS.iter().zip(loads()) {
        let line = ["sh", "-c", &load.script];
        let figure = |command: &mut Command| {
            let outcome = command.outcome();
            ensure!(outcome.code == 0, "{outcome:?}");
            (load.figure)(&outcome.stdout).with_context(|| outcome.stdout.clone())
        };
        let guarded = || {
            let run = lab.run(&policy);
            let figure = figure(&mut run.command(line))?;
            let log = run.log();
            let logged =
                ["GET", "POST", "PUT"].map(|method| log.count(json!({"event": "allow", "method": method})));
            let (logged, charged) = (logged.iter().sum::<u64>(), &log.end()["requests"]);
            ensure!(logged > 0 && *charged == logged, "{logged} of {charged} requests are in the log");
            Ok(figure)
        };
        let mut contenders = vec![
            Contender::new("evalguard", guarded),
            Contender::new("unguarded", || figure(lab.node().command("env").args(line))),
        ];
        contenders.extend(peers.iter().filter(|peer| !(load.http2 && peer.name == "Squid")).map(|peer| {
            Contender::new(peer.name, || figure(peer.machine.command_as(CLIENT_UID, "env").args(line)))
        }));
        bench.compare(row, contenders)?;
    }
    Ok(())
}

fn number(output: &str) -> Result<f64> {
    Ok(output.trim().parse()?)
}

fn megabytes(output: &str) -> Result<f64> {
    Ok(number(output)? / 1e6)
}

fn wrk(output: &str) -> Result<f64> {
    ensure!(!output.contains("Non-2xx") && !output.contains("Socket errors"), "some requests failed");
    number(output.split("Requests/sec:").nth(1).and_then(|rest| rest.lines().next()).context("no rate")?)
}

fn h2load(output: &str) -> Result<f64> {
    ensure!(output.contains(" 0 failed") && output.contains(" 0 4xx, 0 5xx"), "some requests failed");
    number(output.split(" req/s,").next().and_then(|start| start.rsplit(' ').next()).context("no rate")?)
}
