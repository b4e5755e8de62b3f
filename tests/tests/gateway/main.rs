//! The gateway, through `evalguard run`.

mod bounds;
mod certificates;
mod checks;
mod judging;
mod repeats;
mod smuggling;
mod streaming;
mod upstream;

use std::io::Read;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;

use evalguard_tests::{Background, CommandExt, Lab, Outcome, Run};

const MAPS: &str = "maps.example.net";
const STAGING: &str = "staging.example.net";
const ALLOW_MAPS: &str = "version = 1\nallow = ['maps.example.net']";

/// A Python script that has all of `client.py`. The script may be indented as a whole.
fn command(lab: &Lab, run: &Run<'_>, script: &str) -> Command {
    lab.write("work/client.py", include_str!("client.py"));
    let script = format!("from client import *\nimport sys, time\nif True:\n{script}");
    run.command(["python3", "-Buc", &script])
}

fn start(lab: &Lab, run: &Run<'_>, script: &str) -> Background {
    command(lab, run, script).background()
}

#[track_caller]
fn python(lab: &Lab, run: &Run<'_>, script: &str) -> Outcome {
    start(lab, run, script).wait().success()
}

/// A TCP server, known as `name`, that gives each connection to `serve` on a thread outside.
fn raw_server(lab: &Lab, name: &str, port: u16, serve: impl Fn(TcpStream) + Send + Sync + 'static) -> IpAddr {
    let [address, _] = lab.fresh_addresses();
    lab.dns().set(name, &[address]);
    listen(lab, address, port, serve);
    address
}

fn listen(lab: &Lab, address: IpAddr, port: u16, serve: impl Fn(TcpStream) + Send + Sync + 'static) {
    let serve = Arc::new(serve);
    lab.outside().enter(|| {
        let listener = TcpListener::bind((address, port)).unwrap();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream));
            }
        });
    });
}

/// The next HTTP/1 head, and not a byte more.
fn read_head(stream: &mut TcpStream) -> Option<String> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte).ok()?;
        head.extend(byte);
    }
    String::from_utf8(head).ok()
}

/// A number from `/proc/PID/status`, such as `VmHWM`, in its own unit.
fn status_of(pid: u32, key: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
