//! Calling the API. It blocks and needs no runtime, so that short commands stay quick.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use http::{Method, StatusCode};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::server::by_short_name;
use super::{Failure, Refusal, STREAM};
use crate::state::StateDir;

#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    timeout: Duration,
    wait: Duration,
}

/// The agent is down, or did not answer. A change that was asked for may or may not have been made.
#[derive(Debug, thiserror::Error)]
#[error("{} ({}: {cause})", advice(cause), socket.display())]
pub struct Unreachable {
    socket: PathBuf,
    cause: io::Error,
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        ErrorKind::PermissionDenied => "only root and members of the agent's group may use the agent",
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            "the agent is not running: start it with `systemctl start evalguard` or `evalguard agent`"
        }
        _ => "the agent did not answer",
    }
}

impl Client {
    pub fn agent(state: &StateDir) -> Self {
        Self::at(state.agent_socket())
    }

    pub fn at(socket: PathBuf) -> Self {
        Self { socket, timeout: Duration::from_secs(60), wait: Duration::ZERO }
    }

    /// How long an answer may take. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Gives an agent that is starting or restarting a moment to listen.
    pub fn patient(self) -> Self {
        Self { wait: Duration::from_secs(2), ..self }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.exchange(&Method::GET, path, &[])
    }

    pub fn call<T: DeserializeOwned>(&self, method: Method, path: &str, body: &impl Serialize) -> Result<T> {
        self.exchange(&method, path, &serde_json::to_vec(body)?)
    }

    /// Calls a stream route, and returns the bare socket, blocking and with no timeouts.
    pub fn stream(&self, path: &str, body: &impl Serialize) -> Result<UnixStream> {
        let headers = format!("connection: upgrade\r\nupgrade: {STREAM}");
        let sent = self.send(&Method::POST, path, &headers, &serde_json::to_vec(body)?);
        match sent.map_err(|cause| self.unreachable(cause))? {
            (socket, StatusCode::SWITCHING_PROTOCOLS, _) => {
                socket.set_read_timeout(None)?;
                socket.set_write_timeout(None)?;
                Ok(socket)
            }
            (_, status, body) => refusal(status, &body),
        }
    }

    fn exchange<T: DeserializeOwned>(&self, method: &Method, path: &str, body: &[u8]) -> Result<T> {
        let sent = self.send(method, path, "connection: close", body);
        match sent.map_err(|cause| self.unreachable(cause))? {
            (_, StatusCode::OK, body) => {
                serde_json::from_slice(&body).context("cannot read the agent's answer")
            }
            (_, status, body) => refusal(status, &body),
        }
    }

    fn send(
        &self,
        method: &Method,
        path: &str,
        headers: &str,
        body: &[u8],
    ) -> io::Result<(UnixStream, StatusCode, Vec<u8>)> {
        let mut socket = self.connect()?;
        let length = body.len();
        let head = format!(
            "{method} {path} HTTP/1.1\r\nhost: evalguard\r\n{headers}\r\ncontent-length: {length}\r\n\r\n"
        );
        // A refusal may come, and the socket close, before all is written.
        let written = socket.write_all(&[head.as_bytes(), body].concat());
        let (status, length) = read_head(&mut socket).map_err(|error| written.err().unwrap_or(error))?;
        let mut body = vec![0; length];
        socket.read_exact(&mut body)?;
        Ok((socket, status, body))
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // Set first, since connecting to a stopped agent with a full backlog blocks too.
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(self.timeout))?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(self.timeout))?;
        let deadline = Instant::now() + self.wait;
        let down =
            |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        loop {
            match by_short_name(&self.socket, |name| {
                Ok(rustix::net::connect(&socket, &SocketAddrUnix::new(name)?)?)
            }) {
                Err(error) if down(&error) && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                outcome => return outcome.map(|()| socket.into()),
            }
        }
    }

    fn unreachable(&self, cause: io::Error) -> anyhow::Error {
        Unreachable { socket: self.socket.clone(), cause }.into()
    }
}

/// The status and the body's length. It reads a byte at a time, to leave alone what follows an upgrade.
fn read_head(socket: &mut UnixStream) -> io::Result<(StatusCode, usize)> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        socket.read_exact(&mut byte)?;
        head.extend(byte);
    }
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head).map_err(io::Error::other)?;
    let status = StatusCode::from_u16(response.code.unwrap_or_default()).map_err(io::Error::other)?;
    let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    Ok((status, length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok()).unwrap_or(0)))
}

fn refusal<T>(status: StatusCode, body: &[u8]) -> Result<T> {
    let Ok(Failure { error }) = serde_json::from_slice(body) else { bail!("the agent answered {status}") };
    Err(Refusal::with(status, error))
}
