//! One connection from the job: its records, its bytes and its time limits.

use std::cell::{Cell, OnceCell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::{AbortHandle, spawn_local};

use super::desk::Desk;
use super::route::{Route, Router, Site};
use super::ticket::Ticket;
use super::wire::{Socket, Wire};
use super::workers::{Arrival, Load};
use super::{Client, greeting, limits};
use crate::record::Attempt;
use crate::secrets::Refusal;

#[derive(Clone, Copy, Default)]
pub enum Stage {
    /// The job has yet to show its protocol, or to finish its handshake.
    #[default]
    Greeting,
    Http,
    /// Bytes pass both ways, so the server learns by itself that the job has gone.
    Relayed,
}

pub struct Call {
    pub desk: Rc<Desk>,
    pub tls_site: OnceCell<Site>,
    /// The last route taken. Its host is charged with the bytes.
    route: RefCell<Option<Rc<Route>>>,
    socket: Rc<Socket>,
    task: OnceCell<AbortHandle>,
    key: usize,
    /// Whether any request has been charged.
    charged: Cell<bool>,
    pub stage: Cell<Stage>,
    /// The job has asked for the connection to end after this answer.
    pub is_closing: Cell<bool>,
    flows: Cell<usize>,
    /// How many answers in a row have been small.
    small_answers: Cell<u8>,
    /// For how long nothing has been written to the job.
    silence: Cell<Duration>,
    _load: Load,
    pub ticket: Ticket,
}

impl Call {
    pub fn start(desk: Rc<Desk>, Arrival { socket, ticket, load }: Arrival) {
        let Ok(socket) = TcpStream::from_std(socket).map(Socket::new) else { return };
        let wire = Wire::new(socket.clone());
        let call = Rc::new_cyclic(|call| {
            let key = desk.calls.borrow_mut().insert(call.clone());
            let (tls_site, route, task, charged, stage, is_closing, flows, small_answers, silence) =
                Default::default();
            Self {
                desk,
                tls_site,
                route,
                socket,
                task,
                key,
                charged,
                stage,
                is_closing,
                flows,
                small_answers,
                silence,
                _load: load,
                ticket,
            }
        });
        let _ = call.task.set(spawn_local(greeting::serve(call.clone(), wire)).abort_handle());
    }

    pub fn client(&self) -> &dyn Client {
        &*self.ticket.job.client
    }

    pub fn take(&self, route: Route) -> Rc<Route> {
        if self.route.borrow().is_some() {
            self.report_bytes();
        }
        self.route.borrow_mut().insert(Rc::new(route)).clone()
    }

    /// Charges one request to the job's budget.
    pub fn admit_request(&self) -> bool {
        self.desk.is_open() && self.client().admit_request(!self.charged.replace(true))
    }

    /// What the log says of anything on `route`.
    pub fn attempt(&self, route: &Route) -> Attempt {
        Attempt { host: route.logged.clone(), unlisted: route.unlisted, ..self.ticket.attempt() }
    }

    /// What the log says of a host that the job named, and that has no route.
    pub fn attempt_at(&self, host: &str) -> Attempt {
        Attempt { host: Some(self.desk.terms().vault.redact(host).into_owned()), ..self.ticket.attempt() }
    }

    pub fn deny(&self, attempt: Attempt, Refusal { reason, detail }: Refusal) {
        self.ticket.record(Attempt { reason: Some(reason), detail: Some(detail), ..attempt });
    }

    /// Notes the stated length of an answer.
    pub fn note_answer(&self, length: Option<u64>) {
        let small = length.is_some_and(|length| length <= limits::SMALL_BODY);
        if small && self.is_closing.get() {
            self.socket.prepare_to_close();
        }
        self.small_answers.update(|count| if small { count.saturating_add(1) } else { 0 });
    }

    /// Whether it is one of several that fetch small things. Their requests cost less on one HTTP/2
    /// link, which carries many in each packet. Large and streamed answers are better on their own.
    pub fn is_chatty(&self) -> bool {
        self.small_answers.get() >= limits::CHATTY_ANSWERS
            && self.desk.calls.borrow().len() >= limits::CHATTY_CALLS
    }

    /// Whether the job has no other connection on this thread.
    pub fn is_alone(&self) -> bool {
        self.desk.calls.borrow().len() == 1
    }

    pub fn flow_started(&self) {
        self.flows.update(|flows| flows + 1);
    }

    pub fn flow_ended(&self) {
        self.flows.update(|flows| flows - 1);
    }

    /// Reports the bytes so far, and hangs up on a job that has stopped or gone.
    pub fn sweep(&self) {
        let wrote = self.report_bytes();
        self.silence.set(if wrote { Duration::ZERO } else { self.silence.get() + limits::SWEEP });
        let limit = match (self.stage.get(), self.flows.get()) {
            (Stage::Greeting, _) => limits::GREETING_TIME,
            (Stage::Http, 0) => limits::IDLE_TIME,
            // TCP does not tell a client that has given up from one that has only finished sending.
            (Stage::Http, _) if self.socket.peer_has_closed() => limits::HALF_CLOSED_TIME,
            _ => return self.silence.set(Duration::ZERO),
        };
        if self.silence.get() >= limit {
            if self.flows.get() == 0 {
                self.socket.end_gently();
            }
            self.hang_up();
        }
    }

    pub fn hang_up(&self) {
        self.task.get().inspect(|task| task.abort());
    }

    /// Returns whether any went to the job.
    fn report_bytes(&self) -> bool {
        let (sent, received) = self.socket.take_counts();
        if let Some(route) = self.route.borrow().as_ref().filter(|_| sent + received > 0) {
            let address = || route.destination.ip().to_string();
            self.client().transferred(&route.logged.clone().unwrap_or_else(address), sent, received);
        }
        received > 0
    }
}

impl Router for Call {
    fn address(&self) -> IpAddr {
        self.ticket.origin.destination.ip()
    }

    fn tls_site(&self) -> Option<&Site> {
        self.tls_site.get()
    }

    fn last_route(&self) -> Option<Rc<Route>> {
        let terms = self.desk.terms();
        self.route.borrow().clone().filter(|route| Arc::ptr_eq(&route.terms, &terms))
    }

    fn route_to(&self, site: Site) -> Result<Rc<Route>, Refusal> {
        let route = Route::find(&self.desk.terms(), self.client(), site, self.ticket.origin.destination)?;
        Ok(self.take(route))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.desk.calls.borrow_mut().remove(self.key);
        self.report_bytes();
        if let Some(route) = self.route.take() {
            self.ticket.record_unused(|| Attempt { check: Some(route.check), ..self.attempt(&route) });
        }
    }
}
