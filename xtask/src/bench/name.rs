//! The kernel's name check, beside no guard and beside proxies that read the same name.

use std::net::TcpListener;
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use evalguard_tests::{CommandExt, Lab, json};

use super::peers::{self, CLIENT_UID};
use super::{Bench, Contender, Row, work};

const HOST: &str = "maps.example.net";
const GIB: u64 = 1 << 30;

pub const ROWS: &[Row] = &[
    Row {
        name: "name-connections",
        work: "10,000 connections in turn, each a 1.8 KB hello and one byte back",
        unit: "connections/s",
    },
    Row { name: "name-download", work: "three streams of 1 GiB in turn, from the server", unit: "MB/s" },
    Row { name: "name-upload", work: "three streams of 1 GiB in turn, to the server", unit: "MB/s" },
];

/// For each row: connections, and the bytes up and down on each.
const LOADS: [[u64; 3]; 3] = [[10_000, 0, 0], [3, 0, GIB], [3, GIB, 0]];

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let [address, _] = lab.fresh_addresses();
    lab.dns().set(HOST, &[address]);
    let listener = lab.outside().enter(|| TcpListener::bind((address, 443)))?;
    thread::spawn(|| work::serve(listener));
    // Other users may not be able to reach the checkout.
    fs::copy(env::current_exe()?, lab.work_dir().join("xtask"))?;
    let peers = peers::checking_names(&lab, HOST, address);
    for peer in &peers {
        let mut stranger = peer.machine.command_as(CLIENT_UID, "curl");
        let route = format!("other.example.org:443:{address}");
        // 35 is a handshake that was cut. The server would leave this short hello waiting.
        stranger.args(["-m10", "--resolve", &route, "https://other.example.org"]).outcome().exits(35);
    }

    for (row, [connections, up, down]) in ROWS.iter().zip(LOADS) {
        let line = format!("./xtask bench connect {HOST} 443 {connections} {up} {down}");
        let amount =
            if up + down == 0 { connections as f64 } else { (connections * (up + down)) as f64 / 1e6 };
        let rate =
            |command: &mut Command| Ok(amount / command.outcome().success().stdout.trim().parse::<f64>()?);
        let guarded = || {
            let run = lab.run(&format!("version = 1\ncheck = 'name'\nallow = ['{HOST}']"));
            let figure = rate(&mut run.command(line.split(' ')));
            let logged = run.log().count(json!({"event": "allow", "check": "name", "protocol": "tcp"}));
            ensure!(logged == connections, "{logged} of {connections} connections are in the log");
            figure
        };
        let mut contenders = vec![
            Contender::new("evalguard", guarded),
            Contender::new("unguarded", || rate(lab.node().command("env").args(line.split(' ')))),
        ];
        contenders.extend(peers.iter().map(|peer| {
            Contender::new(peer.name, || {
                rate(peer.machine.command_as(CLIENT_UID, "env").args(line.split(' ')))
            })
        }));
        bench.compare(row, contenders)?;
    }
    Ok(())
}
