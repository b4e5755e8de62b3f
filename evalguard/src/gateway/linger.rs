//! Lets answers that come a moment apart leave for the job in one write.
//!
//! A near server answers a burst of HTTP/2 requests one packet at a time. Passed on like that, each
//! answer would cost the gateway a write and the job a read, and its next requests would come singly too.

use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::task::yield_now;

/// Far below a timer's resolution, so the thread goes on with other work and does not sleep.
const LINGER: Duration = Duration::from_micros(100);

/// One connection's part in this.
#[derive(Default)]
pub struct Linger {
    /// Each request holds a clone until it has its answer.
    unanswered: Rc<()>,
    /// How many those would be if none had been answered since the last look.
    expected: usize,
    /// How many answers wait, and until when.
    held: usize,
    until: Option<Instant>,
    /// It is the job's only connection. If all of its answers left together, the job, the gateway and
    /// the server would only ever work one at a time. So they leave in halves.
    pub is_alone: bool,
}

impl Linger {
    /// Notes a request, which counts as answered once the result is dropped.
    pub fn note_request(&mut self) -> Rc<()> {
        self.expected += 1;
        self.unanswered.clone()
    }

    /// Whether to send now. Only an answer starts a wait, so a streamed token by itself never does.
    pub fn poll(&mut self, cx: &mut Context<'_>, now: impl Fn() -> Instant) -> Poll<()> {
        let unanswered = Rc::strong_count(&self.unanswered) - 1;
        self.held += std::mem::replace(&mut self.expected, unanswered) - unanswered;
        self.until = match self.until {
            _ if unanswered == 0 || (self.is_alone && self.held >= unanswered) => None,
            Some(until) => (now() < until).then_some(until),
            None => (self.held > 0).then(|| now() + LINGER),
        };
        if self.until.is_none() {
            self.held = 0;
            return Poll::Ready(());
        }
        // The task is woken after the thread has looked at its sockets again.
        pin!(yield_now()).poll(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn sends(linger: &mut Linger, now: Instant) -> bool {
        linger.poll(&mut Context::from_waker(Waker::noop()), || now).is_ready()
    }

    #[test]
    fn an_answer_waits_until_the_last_has_come() {
        let (mut linger, now) = (Linger::default(), Instant::now());
        let [first, second, third] = [(); 3].map(|()| linger.note_request());
        assert!(sends(&mut linger, now));
        drop(first);
        assert!(!sends(&mut linger, now));
        drop(second);
        assert!(!sends(&mut linger, now));
        drop(third);
        assert!(sends(&mut linger, now));
    }

    #[test]
    fn an_only_connection_sends_once_half_have_come() {
        let (mut linger, now) = (Linger { is_alone: true, ..Linger::default() }, Instant::now());
        let sent = [(); 8].map(|()| linger.note_request()).map(|request| {
            drop(request);
            sends(&mut linger, now)
        });
        assert_eq!(sent, [false, false, false, true, false, true, true, true]);
    }

    #[test]
    fn a_slow_request_delays_an_answer_once_and_later_writes_not_at_all() {
        let (mut linger, start) = (Linger::default(), Instant::now());
        let [first, second, _slow] = [(); 3].map(|()| linger.note_request());
        drop(first);
        assert!(!sends(&mut linger, start));
        drop(second);
        assert!(!sends(&mut linger, start + LINGER / 2));
        assert!(sends(&mut linger, start + LINGER));
        assert!(sends(&mut linger, start + LINGER));
    }
}
