//! One admitted request or tunnel, for as long as it is open.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::Terms;
use super::call::Call;
use super::head::Asked;
use super::route::Route;
use crate::policy::Check;
use crate::record::Attempt;
use crate::secrets::Refusal;

pub enum Kind {
    Request(Asked),
    /// TLS that passes through.
    Tls,
    /// Neither TLS nor HTTP.
    Opaque,
}

/// The two tasks that can wait on a flow.
#[derive(Clone, Copy)]
pub enum Side {
    Upload,
    Download,
}

pub struct Flow {
    pub call: Rc<Call>,
    pub route: Rc<Route>,
    kind: Kind,
    key: usize,
    /// The server's address, once it is reached directly.
    address: Cell<Option<IpAddr>>,
    /// It was admitted, and the log does not say so yet.
    owed: Cell<bool>,
    is_cut: Cell<bool>,
    waiting: [RefCell<Option<Waker>>; 2],
}

impl Flow {
    pub fn start(call: Rc<Call>, route: Rc<Route>, kind: Kind) -> Rc<Self> {
        call.flow_started();
        Rc::new_cyclic(|flow| {
            let key = call.desk.flows.borrow_mut().insert(flow.clone());
            let (address, owed, waiting) = Default::default();
            let is_cut = Cell::new(!call.desk.is_open());
            Self { call, route, kind, key, address, owed, is_cut, waiting }
        })
    }

    /// From here on the flow leaves a record, even if it is dropped before it reaches a server.
    pub fn admit(&self) {
        self.owed.set(true);
    }

    /// Records the flow as allowed. It may be cut instead, if the terms changed during the dial.
    pub fn reached(&self, address: Option<IpAddr>) {
        self.address.set(address);
        self.review(&self.call.desk.terms());
        self.record_allowed();
    }

    fn record_allowed(&self) {
        if self.owed.take() {
            self.call.ticket.record(Attempt { check: Some(self.route.check), ..self.attempt() });
        }
    }

    pub fn deny(&self, refusal: Refusal) {
        self.owed.set(false);
        self.call.deny(self.attempt(), refusal);
    }

    /// Tells the log's reader why the server gave no answer. Returns the words.
    pub fn report_failure(&self, error: &anyhow::Error) -> String {
        let message = format!("no answer from {}:{}: {error:#}", self.route.host, self.route.port());
        let message = self.route.terms.vault.redact(&message).into_owned();
        // An unlisted name is the job's own text, and may hold what the message has lost.
        let host = self.route.site.name().filter(|_| !self.route.unlisted);
        self.call.client().notice(host, message.clone());
        message
    }

    fn attempt(&self) -> Attempt {
        let mut attempt = self.call.attempt(&self.route);
        attempt.address = self.address.get().or(attempt.address);
        match &self.kind {
            Kind::Request(asked) => asked.describe(attempt, &self.route.terms.vault),
            Kind::Tls | Kind::Opaque => attempt,
        }
    }

    /// Cuts the flow if `terms` forbid it.
    pub fn review(&self, terms: &Arc<Terms>) {
        if !Arc::ptr_eq(terms, &self.route.terms) && !self.stands_under(terms) {
            self.cut();
        }
    }

    fn stands_under(&self, terms: &Arc<Terms>) -> bool {
        let (client, old) = (self.call.client(), &*self.route);
        let found = match self.kind {
            Kind::Opaque => Route::opaque(terms, client, old.destination),
            _ => Route::find(terms, client, old.site.clone(), old.destination),
        };
        let Ok(new) = found else { return false };
        let checked_enough = match &self.kind {
            Kind::Request(asked) => {
                asked.judge(&new).is_ok() && (old.judges_requests() || !new.judges_requests())
            }
            Kind::Tls | Kind::Opaque => new.check != Check::Request,
        };
        let Some(name) = old.site.name() else { return checked_enough };
        let (before, now) = (&old.terms.policy, &terms.policy);
        // Whether the address is the node's own is not known here, so it must stand either way.
        let address_stands = self.address.get().is_none_or(|address| {
            [false, true].into_iter().all(|local| {
                now.admits_address(name, address, local).is_ok()
                    || before.admits_address(name, address, local).is_err()
            })
        });
        let credentials_stand =
            before.credentials.iter().filter(|held| held.hosts.contains(name)).all(|held| {
                now.credentials.iter().any(|kept| kept.env == held.env && kept.hosts.contains(name))
            });
        checked_enough && address_stands && credentials_stand
    }

    pub fn cut(&self) {
        self.is_cut.set(true);
        self.waiting.iter().filter_map(RefCell::take).for_each(Waker::wake);
    }

    /// Polls one side's work, or gives `None` once the flow is cut.
    pub fn poll<T>(
        &self,
        side: Side,
        cx: &mut Context<'_>,
        work: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        if self.is_cut.get() {
            return Poll::Ready(None);
        }
        let polled = work(cx);
        if polled.is_pending() {
            // The work itself may have been the first to see new terms.
            if self.is_cut.get() {
                return Poll::Ready(None);
            }
            match &mut *self.waiting[side as usize].borrow_mut() {
                Some(waker) => waker.clone_from(cx.waker()),
                none => *none = Some(cx.waker().clone()),
            }
        }
        polled.map(Some)
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut.get()
    }

    /// Runs `work` to its end, or gives `None` once the flow is cut.
    pub async fn unless_cut<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| self.poll(Side::Download, cx, |cx| work.as_mut().poll(cx))).await
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.record_allowed();
        self.call.desk.flows.borrow_mut().remove(self.key);
        self.call.flow_ended();
    }
}
