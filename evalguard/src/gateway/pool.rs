//! One job's links to servers on one thread, kept for its next requests. No job uses another's.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use rustls::ClientConfig;
use tokio::sync::Mutex;

use super::dial::{self, Failure};
use super::flow::Flow;
use super::limits;
use super::link::{Link, Wanted};
use super::route::Site;

#[derive(Default)]
pub struct Pool {
    lanes: RefCell<HashMap<(Site, u16, Wanted), Rc<Lane>>>,
    /// A clone for each idle HTTP/1 link and each HTTP/2 link.
    places: Rc<()>,
    tls: OnceCell<ClientConfig>,
}

/// The links that can carry the same requests.
#[derive(Default)]
struct Lane {
    kept: RefCell<Vec<Kept>>,
    /// Held while dialling for HTTP/2, so that a burst of requests shares one link.
    dialling: Mutex<()>,
    /// A dial gave no HTTP/2 link, so waiting for another's dial is of no use.
    unshared: Cell<bool>,
    places: Rc<()>,
}

struct Kept {
    link: Rc<Link>,
    idle: Duration,
    _place: Rc<()>,
}

/// A link in use by one request.
pub struct Lease {
    link: Rc<Link>,
    lane: Weak<Lane>,
    pub reused: bool,
}

impl Pool {
    /// A link for `flow`: one that is kept if `reuse` allows, or else a new one.
    pub async fn lease(&self, flow: &Flow, wanted: Wanted, reuse: bool) -> Result<Lease, Failure> {
        let key = (flow.route.site.clone(), flow.route.port(), wanted);
        let new_lane = || Rc::new(Lane { places: self.places.clone(), ..Lane::default() });
        let lane = self.lanes.borrow_mut().entry(key).or_insert_with(new_lane).clone();
        match reuse.then(|| lane.take()).flatten() {
            Some(lease) => Ok(lease),
            None => Box::pin(dial::within_time(self.dial(lane, flow, wanted))).await,
        }
    }

    async fn dial(&self, lane: Rc<Lane>, flow: &Flow, wanted: Wanted) -> Result<Lease, Failure> {
        let mut turn = None;
        if wanted.http2 && !lane.unshared.get() {
            turn = Some(lane.dialling.lock().await);
            if lane.unshared.get() {
                turn = None;
            } else if let Some(lease) = lane.take() {
                return Ok(lease);
            }
        }
        let tls = match self.tls.get() {
            _ if !wanted.tls => None,
            Some(tls) => Some(tls),
            None => {
                let tls = flow.call.ticket.job.shared.tls.as_client()?;
                Some(self.tls.get_or_init(|| tls))
            }
        };
        let link = Link::open(flow, wanted, tls).await.map(Rc::new);
        lane.unshared.set(!link.as_ref().is_ok_and(|link| link.is_shared()));
        let link = link?;
        if link.is_shared() {
            lane.keep(link.clone());
        }
        drop(turn);
        Ok(Lease { link, lane: Rc::downgrade(&lane), reused: false })
    }

    /// Drops links that are closed or have long been idle. Returns whether any is left.
    pub fn sweep(&self) -> bool {
        let mut lanes = self.lanes.borrow_mut();
        lanes.retain(|_, lane| {
            let mut kept = lane.kept.borrow_mut();
            kept.retain_mut(|kept| {
                kept.idle =
                    if Rc::strong_count(&kept.link) > 1 { Duration::ZERO } else { kept.idle + limits::SWEEP };
                kept.idle < limits::IDLE_LINK_TIME && !kept.link.is_closed()
            });
            !kept.is_empty() || Rc::strong_count(lane) > 1 || Rc::weak_count(lane) > 0
        });
        !lanes.is_empty()
    }

    /// Links in use finish their requests, and are then closed.
    pub fn clear(&self) {
        self.lanes.take();
    }
}

impl Lane {
    fn take(self: &Rc<Self>) -> Option<Lease> {
        let mut kept = self.kept.borrow_mut();
        // The last used is the least likely to have been closed by its server.
        let found = kept.iter().rposition(|kept| kept.link.has_room(Rc::strong_count(&kept.link) - 1))?;
        let link = if kept[found].link.is_shared() {
            kept[found].idle = Duration::ZERO;
            kept[found].link.clone()
        } else {
            kept.remove(found).link
        };
        Some(Lease { link, lane: Rc::downgrade(self), reused: true })
    }

    fn keep(&self, link: Rc<Link>) {
        let mut kept = self.kept.borrow_mut();
        let is_full = || Rc::strong_count(&self.places) > limits::IDLE_LINKS;
        if is_full() {
            kept.retain(|kept| !kept.link.is_closed());
        }
        if !is_full() {
            kept.push(Kept { link, idle: Duration::ZERO, _place: self.places.clone() });
        }
    }
}

impl Lease {
    /// The response was read to its end, so the link can carry another request. A lease that is
    /// only dropped closes an HTTP/1 link.
    pub fn give_back(self) {
        if let Some(lane) = self.lane.upgrade().filter(|_| !self.link.is_shared()) {
            lane.keep(self.link);
        }
    }

    /// The link, unless other requests share it.
    pub fn into_link(self) -> Option<Link> {
        Rc::into_inner(self.link)
    }
}

impl Deref for Lease {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}
