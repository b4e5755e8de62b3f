//! The kernel's name check, beside no guard and beside proxies that read the same name.

use std::net::{IpAddr, TcpListener};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use evalguard_tests::{CommandExt, Lab, json};

use super::peers::{self, CLIENT_UID};
use super::{Bench, Contender, Row, work};

pub const HOST: &str = "maps.example.net";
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

const LOADS: [Load; 3] = [Load::new(10_000, 0, 0), Load::new(3, 0, GIB), Load::new(3, GIB, 0)];

/// Connections in turn, and the bytes up and down on each.
#[derive(Clone, Copy)]
pub struct Load {
    connections: u64,
    up: u64,
    down: u64,
}

impl Load {
    pub const fn new(connections: u64, up: u64, down: u64) -> Self {
        Self { connections, up, down }
    }

    /// The command that does it, and prints the seconds that it took.
    pub fn client(self) -> String {
        format!("./xtask bench connect {HOST} 443 {} {} {}", self.connections, self.up, self.down)
    }

    /// Megabytes, or connections if they carry none.
    pub fn amount(self) -> f64 {
        let bytes = self.up + self.down;
        self.connections as f64 * if bytes == 0 { 1.0 } else { bytes as f64 / 1e6 }
    }
}

/// Starts the server for [`Load::client`], and returns its address.
pub fn serve(lab: &Lab) -> Result<IpAddr> {
    let [address, _] = lab.fresh_addresses();
    lab.dns().set(HOST, &[address]);
    let listener = lab.outside().enter(|| TcpListener::bind((address, 443)))?;
    thread::spawn(|| work::serve(listener));
    // Other users may not be able to reach the checkout.
    fs::copy(env::current_exe()?, lab.work_dir().join("xtask"))?;
    Ok(address)
}

pub fn run(bench: &Bench) -> Result<()> {
    let lab = bench.lab();
    let address = serve(&lab)?;
    let peers = peers::checking_names(&lab, HOST, address);
    for peer in &peers {
        let mut stranger = peer.machine.command_as(CLIENT_UID, "curl");
        let route = format!("other.example.org:443:{address}");
        // 35 is a handshake that was cut. The server would leave this short hello waiting.
        stranger.args(["-m10", "--resolve", &route, "https://other.example.org"]).outcome().exits(35);
    }

    for (row, load) in ROWS.iter().zip(LOADS) {
        let (line, amount, connections) = (load.client(), load.amount(), load.connections);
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
