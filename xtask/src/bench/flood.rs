//! A job that does nothing but get refused.

use std::net::{IpAddr, TcpStream};
use std::time::Instant;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, ensure};
use evalguard_tests::{CommandExt, Lab, json};

use super::{Bench, Row, fleet};

pub const ROWS: &[Row] =
    &[Row { name: "flood", work: "denied connects, from a thread on each core", unit: "" }];

pub fn run(_: &Bench) -> Result<()> {
    let lab = Lab::new();
    let [address, _] = lab.fresh_addresses();
    fs::copy(env::current_exe()?, lab.work_dir().join("xtask"))?;
    println!("\n{}: {}", ROWS[0].name, ROWS[0].work);
    println!(
        "  {:>10}{:>10}{:>14}{:>10}{:>10}{:>12}",
        "attempts", "ports", "attempts/s", "logged", "lost", "peak KiB"
    );
    for (attempts, ports) in [(1_000_000, 1), (4_000_000, 1), (1_000_000, 50_000), (4_000_000, 50_000)] {
        let run = lab.run("version = 1\nbudget = { denials = 'unlimited' }");
        let script = format!("./xtask bench refused {address} {attempts} {ports}; echo done; cat");
        let job = run.command(["sh", "-c", &script]).background();
        job.wait_for("done");
        let status = fs::read_to_string(format!("/proc/{}/status", job.pid()))?;
        let peak = fleet::number(&status, "VmHWM:").context("evalguard is gone")?;
        let rate: f64 = job.wait().success().stdout.lines().next().context("no rate")?.parse()?;
        let log = run.log();
        let [logged, lost] = ["deny", "lost"].map(|event| log.count(json!({"event": event})));
        println!("  {attempts:>10}{ports:>10}{rate:>14.0}{logged:>10}{lost:>10}{peak:>12}");
        ensure!(logged + lost == attempts, "the log does not account for every attempt");
    }
    Ok(())
}

/// The job. Returns its attempts per second.
pub fn client(address: IpAddr, attempts: u32, ports: u16) -> Result<f64> {
    let (threads, start) = (thread::available_parallelism()?.get(), Instant::now());
    let attempt = |number: u32| {
        let refusal = TcpStream::connect((address, 1000 + (number % u32::from(ports)) as u16)).err();
        assert_eq!(refusal.map(|error| error.kind()), Some(io::ErrorKind::PermissionDenied));
    };
    thread::scope(|scope| {
        for first in 0..threads as u32 {
            scope.spawn(move || (first..attempts).step_by(threads).for_each(attempt));
        }
    });
    Ok(f64::from(attempts) / start.elapsed().as_secs_f64())
}
