//! The two ends of the `name` and `hooks` rows: a real ClientHello, then plain bytes, so that no TLS work hides
//! the cost of the check.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use evalguard_tests::hello::Hello;

const CHUNK: usize = 256 << 10;

#[derive(clap::Subcommand)]
pub enum Client {
    /// Connects one time after another, and prints the seconds that it took
    #[command(hide = true)]
    Connect {
        host: String,
        port: u16,
        connections: u32,
        up: u64,
        down: u64,
        /// Do so for each line of input
        #[arg(long)]
        turns: bool,
    },
    /// Makes a TLS connection for each request, and prints the requests per second
    #[command(hide = true)]
    Handshakes { host: String, path: String, threads: u32, each: u32 },
    /// Sends one large request, and prints the bytes per second
    #[command(hide = true)]
    Upload { host: String, path: String, bytes: usize },
    /// Makes connections that must be refused, and prints the attempts per second
    #[command(hide = true)]
    Refused { address: IpAddr, attempts: u32, ports: u16 },
}

impl Client {
    pub fn run(self) -> Result<ExitCode> {
        let figure = match self {
            Self::Connect { host, port, connections, up, down, turns } => {
                let address =
                    (&*host, port).to_socket_addrs()?.find(SocketAddr::is_ipv4).context("no address")?;
                let once = || connect(&host, address, connections, up, down);
                if turns {
                    for _ in io::stdin().lines() {
                        println!("{}", once()?);
                    }
                    return Ok(ExitCode::SUCCESS);
                }
                once()
            }
            Self::Handshakes { host, path, threads, each } => {
                super::light::handshakes(&host, &path, threads, each)
            }
            Self::Upload { host, path, bytes } => super::light::upload(&host, &path, bytes),
            Self::Refused { address, attempts, ports } => super::flood::client(address, attempts, ports),
        };
        println!("{}", figure?);
        Ok(ExitCode::SUCCESS)
    }
}

fn connect(host: &str, address: SocketAddr, connections: u32, up: u64, down: u64) -> Result<f64> {
    // The session id tells the server how much to read and to write.
    let mut hello = Hello::to(host).padded_to(1800);
    hello.session = [up.to_be_bytes(), down.to_be_bytes(), [0; 8], [0; 8]].concat();
    let (hello, mut buffer) = (hello.record(), vec![0; CHUNK]);
    let start = Instant::now();
    for _ in 0..connections {
        let mut stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.write_all(&hello)?;
        stream.read_exact(&mut buffer[..1]).context("the hello got no answer")?;
        send(&mut stream, up, &buffer)?;
        receive(&mut stream, down, &mut buffer)?;
        ensure!(stream.read(&mut buffer)? == 0, "the server sent too much");
    }
    Ok(start.elapsed().as_secs_f64())
}

/// Serves one client at a time, for ever.
pub fn serve(listener: TcpListener) {
    let mut buffer = vec![0; CHUNK];
    for stream in listener.incoming().flatten() {
        // The client reports a failure.
        let _ = answer(stream, &mut buffer);
    }
}

fn answer(mut stream: TcpStream, buffer: &mut [u8]) -> io::Result<()> {
    stream.read_exact(&mut buffer[..5 + 1800])?;
    let number = |at: usize| u64::from_be_bytes(*buffer[at..].first_chunk().expect("within the hello"));
    let (up, down) = (number(44), number(52));
    stream.write_all(&[0])?;
    receive(&mut stream, up, buffer)?;
    send(&mut stream, down, buffer)
}

fn send(stream: &mut TcpStream, mut left: u64, buffer: &[u8]) -> io::Result<()> {
    while left > 0 {
        left -= stream.write(&buffer[..left.min(CHUNK as u64) as usize])? as u64;
    }
    Ok(())
}

fn receive(stream: &mut TcpStream, mut left: u64, buffer: &mut [u8]) -> io::Result<()> {
    while left > 0 {
        match stream.read(&mut buffer[..left.min(CHUNK as u64) as usize])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => left -= length as u64,
        }
    }
    Ok(())
}
