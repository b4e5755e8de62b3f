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
    until: Option<Instant>,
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
        let has_answer = std::mem::replace(&mut self.expected, unanswered) > unanswered;
        self.until = match self.until {
            _ if unanswered == 0 => None,
            Some(until) => (now() < until).then_some(until),
            None => has_answer.then(|| now() + LINGER),
        };
        // The task is woken after the thread has looked at its sockets again.
        if self.until.is_some() { pin!(yield_now()).poll(cx) } else { Poll::Ready(()) }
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
