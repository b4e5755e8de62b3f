//! TCP and TLS streams that move many bytes with each system call, and hold no buffer while idle.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use rustix::net::{SendFlags, send};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::buffer::Buffer;
use super::limits::BUFFER;

/// The type of all records after the hellos on TLS 1.3, and of none in a TLS 1.2 handshake.
const TLS_ENCRYPTED: u8 = 23;

/// A TCP socket, and the bytes that have passed it.
pub struct Socket {
    stream: RefCell<TcpStream>,
    read: Cell<u64>,
    written: Cell<u64>,
    shut_down: Cell<bool>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Rc<Self> {
        // Without this a streamed token would wait for the acknowledgement of the one before.
        let _ = stream.set_nodelay(true);
        Rc::new(Self { stream: stream.into(), read: 0.into(), written: 0.into(), shut_down: false.into() })
    }

    /// The bytes read and written since the last call.
    pub fn take_counts(&self) -> (u64, u64) {
        (self.read.take(), self.written.take())
    }

    /// Lets the socket end in the ordinary way, although nothing shuts it down.
    pub fn end_gently(&self) {
        self.shut_down.set(true);
    }

    /// What is written from now on leaves with the FIN, in one packet. The kernel waits 200 ms for
    /// that at the most.
    pub fn prepare_to_close(&self) {
        let _ = rustix::net::sockopt::set_tcp_cork(&*self.stream.borrow(), true);
    }

    pub fn peer_has_closed(&self) -> bool {
        let ready = self.stream.borrow().ready(Interest::READABLE).now_or_never();
        ready.is_some_and(|ready| ready.is_ok_and(|ready| ready.is_read_closed()))
    }
}

impl Drop for Socket {
    /// A stream that was cut ends in a reset, so that its reader cannot take it for whole.
    fn drop(&mut self) {
        if !self.shut_down.get() {
            let _ = rustix::net::sockopt::set_socket_linger(self.stream.get_mut(), Some(Duration::ZERO));
        }
    }
}

/// A socket that is read ahead. rustls by itself would ask the kernel for 4 KiB at a time.
pub struct Wire {
    socket: Rc<Socket>,
    ahead: Buffer,
    /// The gateway is answering the job's TLS handshake. Its last write, on TLS 1.3, is a session ticket
    /// that nobody waits for. That leaves with the next packet, or after 200 ms.
    pub in_handshake: bool,
}

impl Wire {
    pub fn new(socket: Rc<Socket>) -> Self {
        Self { socket, ahead: Buffer::default(), in_handshake: false }
    }

    /// What has arrived and is still to be read.
    pub fn unread(&self) -> &[u8] {
        self.ahead.unread()
    }

    /// Waits for [`Self::unread`] to grow. False at the end of the stream, or of the buffer.
    pub async fn more(&mut self) -> bool {
        !self.ahead.is_full() && poll_fn(|cx| self.poll_more(cx)).await.is_ok_and(|count| count > 0)
    }

    pub fn consume(&mut self, count: usize) {
        self.ahead.consume(count);
    }

    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let read = pin!(self.socket.stream.borrow_mut().read_buf(self.ahead.bytes_mut())).poll(cx);
        self.consume(0);
        read.map_ok(|count| tally(&self.socket.read, count))
    }
}

fn tally(total: &Cell<u64>, count: usize) -> usize {
    total.set(total.get() + count as u64);
    count
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread().is_empty() {
            ready!(self.poll_more(cx))?;
        }
        let count = self.unread().len().min(out.remaining());
        out.put_slice(&self.unread()[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut stream = self.socket.stream.borrow_mut();
        let written = match data {
            [ticket]
                if self.in_handshake
                    && ticket.starts_with(&[TLS_ENCRYPTED])
                    && let Ok(count) = send(&*stream, ticket, SendFlags::MORE | SendFlags::NOSIGNAL) =>
            {
                Poll::Ready(Ok(count))
            }
            [only] => Pin::new(&mut *stream).poll_write(cx, only),
            _ => Pin::new(&mut *stream).poll_write_vectored(cx, data),
        };
        written.map_ok(|count| tally(&self.socket.written, count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.end_gently();
        Pin::new(&mut *self.socket.stream.borrow_mut()).poll_shutdown(cx)
    }
}

/// What HTTP is spoken over.
pub enum Stream {
    Plain(Wire),
    Tls(Box<TlsStream<Wire>>),
}

impl Stream {
    pub fn tls(stream: impl Into<TlsStream<Wire>>) -> Self {
        let mut stream = Box::new(stream.into());
        match &mut *stream {
            TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(Some(BUFFER)),
            TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(Some(BUFFER)),
        }
        Self::Tls(stream)
    }

    /// Whether the kernel has said that there is something to read. It makes no system call.
    pub fn has_news(&self) -> bool {
        let wire = match self {
            Self::Plain(wire) => wire,
            Self::Tls(stream) => stream.get_ref().0,
        };
        wire.socket.stream.borrow().try_io(Interest::READABLE, || Ok(())).is_ok()
    }

    pub fn negotiated_http2(&self) -> bool {
        matches!(self, Self::Tls(stream) if stream.get_ref().1.alpn_protocol() == Some(b"h2"))
    }

    fn writer(self: Pin<&mut Self>) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        match self.get_mut() {
            Self::Plain(wire) => Pin::new(wire),
            Self::Tls(stream) => Pin::new(&mut **stream),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let stream = match self.get_mut() {
            Self::Plain(wire) => return Pin::new(wire).poll_read(cx, out),
            Self::Tls(stream) => stream,
        };
        match ready!(Pin::new(&mut **stream).poll_read(cx, out)) {
            // Many peers end with no close_notify. HTTP's own framing shows what was cut short.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Poll::Ready(Ok(())),
            outcome => outcome?,
        }
        // One read gives one record, so go on through those that have arrived. rustls gives an
        // error again on the next read.
        while out.remaining() > 0 && !stream.get_ref().0.unread().is_empty() {
            let room = out.remaining();
            if Pin::new(&mut **stream).poll_read(cx, out).is_pending() || out.remaining() == room {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.writer().poll_write(cx, data)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_shutdown(cx)
    }
}
