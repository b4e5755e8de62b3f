//! A WebSocket's frames, after the server has agreed to the upgrade.

use std::io;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::body::Transit;
use super::call::Stage;
use super::link::Link;
use super::wire::Stream;
use crate::secrets::{Exchange, Filter, Refusal, Scrubber};

const READ_SIZE: usize = 32 << 10;

/// A stream that HTTP is done with, and what was read from it beyond the last head.
pub type Switched = (Stream, Bytes);

/// An upgrade that waits for its 101 to reach the job.
pub struct WebSocket {
    pub transit: Rc<Transit>,
    pub scrubber: Option<Scrubber>,
    pub link: Link,
}

impl WebSocket {
    pub async fn relay(self, job: Switched) {
        let flow = &self.transit.flow;
        let screen = self.transit.screening.borrow().as_ref().and_then(Exchange::websocket_frames);
        flow.call.stage.set(Stage::Relayed);
        flow.unless_cut(async {
            let ((from_job, to_job), (from_server, to_server)) =
                (halves(job), halves(self.link.into_stream().await?));
            let withheld = |refusal: Refusal| drop(flow.report_failure(&refusal.into()));
            let up = pump(from_job, to_server, screen, |refusal| flow.deny(refusal));
            tokio::try_join!(up, pump(from_server, to_job, self.scrubber, withheld)).ok()
        })
        .await;
    }
}

fn halves((stream, early): Switched) -> (impl AsyncRead + Unpin, impl AsyncWrite + Unpin) {
    let (reader, writer) = split(stream);
    (io::Cursor::new(early).chain(reader), writer)
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut filter: Option<impl Filter>,
    refused: impl Fn(Refusal),
) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(READ_SIZE);
        let ended = from.read_buf(&mut buffer).await? == 0;
        let data = buffer.split().freeze();
        if let Some(filter) = &mut filter {
            if ended {
                filter.end()
            } else {
                filter.feed(data)
            }
            while let Some(data) =
                filter.pull().map_err(&refused).map_err(|()| io::ErrorKind::PermissionDenied)?
            {
                to.write_all(&data).await?;
            }
        } else {
            to.write_all(&data).await?;
        }
        if ended {
            return to.shutdown().await;
        }
        to.flush().await?;
    }
}
