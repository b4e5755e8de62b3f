//! Messages, with descriptors, between the processes of one `run`.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

/// Above the JSON form of the most arguments and environment that Linux lets a program have.
const LONGEST: usize = 32 << 20;
const ROOM: usize = rustix::cmsg_space!(ScmRights(3));

/// Each message is its length, which carries the descriptors, and then JSON.
pub struct Channel {
    stream: UnixStream,
    sending: Mutex<()>,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Arc<Self> {
        Arc::new(Self { stream, sending: Mutex::new(()) })
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let body = serde_json::to_vec(message)?;
        let length = u32::try_from(body.len())?.to_le_bytes();
        let mut room = [MaybeUninit::uninit(); ROOM];
        let mut control = SendAncillaryBuffer::new(&mut room);
        ensure!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)), "too many descriptors");
        let _turn = self.sending.lock();
        let head = [IoSlice::new(&length)];
        retry_on_intr(|| rustix::net::sendmsg(&self.stream, &head, &mut control, SendFlags::NOSIGNAL))?;
        Ok((&self.stream).write_all(&body)?)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; 4];
        let mut room = [MaybeUninit::uninit(); ROOM];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let mut head = [IoSliceMut::new(&mut length)];
        let got = retry_on_intr(|| {
            rustix::net::recvmsg(&self.stream, &mut head, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        (&self.stream).read_exact(&mut length[got.bytes..])?;
        let length = u32::from_le_bytes(length) as usize;
        ensure!(length <= LONGEST, "a message of {length} bytes is over the limit of {LONGEST}");
        let mut body = vec![0; length];
        (&self.stream).read_exact(&mut body)?;
        Ok((serde_json::from_slice(&body)?, fds))
    }

    /// All further messages, until the other side goes away.
    pub fn incoming<T: DeserializeOwned + Send + 'static>(self: &Arc<Self>) -> io::Result<mpsc::Receiver<T>> {
        let (sender, receiver) = mpsc::channel(16);
        let channel = Arc::clone(self);
        std::thread::Builder::new().spawn(move || {
            while channel.receive().is_ok_and(|(message, _)| sender.blocking_send(message).is_ok()) {}
        })?;
        Ok(receiver)
    }
}
