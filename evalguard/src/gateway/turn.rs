//! Lets a burst of HTTP/2 requests leave before the thread reads more.
//!
//! tokio runs tasks in the order in which they wake. So a thread would read every connection, then
//! judge every request, and only then write, while the job and the server both wait for it.

use std::cell::RefCell;
use std::task::{Context, Poll, Waker};

use tokio::task::{spawn_local, yield_now};

/// Requests that arrive together. Fewer do better to wait, and share a packet with others.
const BURST: usize = 4;
/// How often in a row a connection gives way. One job's bursts cannot keep another's unread.
const MOST_WAITS: u8 = 8;

thread_local! {
    /// While a burst is on its way, those who wait for that.
    static WAITING: RefCell<Option<Vec<Waker>>> = const { RefCell::new(None) };
}

/// One connection's part in this.
#[derive(Default)]
pub struct Turn {
    requests: usize,
    waits: u8,
}

impl Turn {
    /// Whether the connection may read what has arrived.
    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<()> {
        WAITING.with_borrow_mut(|waiting| match waiting {
            Some(waiting) if self.waits < MOST_WAITS => {
                self.waits += 1;
                waiting.push(cx.waker().clone());
                Poll::Pending
            }
            _ => {
                self.waits = 0;
                Poll::Ready(())
            }
        })
    }

    pub fn note_request(&mut self) {
        self.requests += 1;
    }

    /// The connection has paused. If it brought a burst, the others now give way.
    pub fn end(&mut self) {
        if std::mem::take(&mut self.requests) >= BURST && WAITING.with_borrow(Option::is_none) {
            WAITING.set(Some(Vec::new()));
            spawn_local(async {
                // This returns once the tasks that can run have run, and those that they woke.
                yield_now().await;
                WAITING.take().into_iter().flatten().for_each(Waker::wake);
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::rc::Rc;

    use super::*;

    fn run<T: 'static>(work: impl Future<Output = T> + 'static) -> T {
        // Unlike the gateway's threads, this one may have had a runtime before, which ended in a burst.
        WAITING.take();
        let runtime = tokio::runtime::LocalRuntime::new().unwrap();
        runtime.block_on(runtime.spawn_local(work)).unwrap()
    }

    fn bring(turn: &mut Turn, requests: usize) {
        (0..requests).for_each(|_| turn.note_request());
        turn.end();
    }

    /// The order of the steps of three connections that are readable at once.
    fn order(requests: usize) -> String {
        run(async move {
            let steps = Rc::new(RefCell::new(Vec::new()));
            let connections = ["a", "b", "c"].map(|name| {
                let (steps, mut turn) = (steps.clone(), Turn::default());
                spawn_local(async move {
                    poll_fn(|cx| turn.poll(cx)).await;
                    steps.borrow_mut().push(format!("read {name}"));
                    let judged = spawn_local(async {});
                    bring(&mut turn, requests);
                    judged.await.unwrap();
                    steps.borrow_mut().push(format!("send {name}"));
                })
            });
            for connection in connections {
                connection.await.unwrap();
            }
            steps.take().join(", ")
        })
    }

    #[test]
    fn a_burst_leaves_before_the_next_is_read_and_single_requests_gather() {
        assert_eq!(order(BURST), "read a, send a, read b, send b, read c, send c");
        assert_eq!(order(BURST - 1), "read a, read b, read c, send a, send b, send c");
    }

    #[test]
    fn endless_bursts_cannot_keep_a_connection_unread() {
        let waits = run(async {
            let (mut loud, mut quiet) = (Turn::default(), Turn::default());
            let gives_way = |_: &u32| {
                bring(&mut loud, BURST);
                quiet.poll(&Context::from_waker(Waker::noop())).is_pending()
            };
            (0..100).take_while(gives_way).count()
        });
        assert_eq!(waits, usize::from(MOST_WAITS));
    }
}
