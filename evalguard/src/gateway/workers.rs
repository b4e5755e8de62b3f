//! The gateway's threads. A connection stays on one, with everything that it leads to, so a
//! request crosses no thread and takes no lock of the gateway's.

use std::io;
use std::num::NonZero;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::desk::Desk;
use super::limits;
use super::ticket::Ticket;

#[derive(Default)]
pub struct Workers {
    started: Mutex<Vec<Worker>>,
    most: std::sync::OnceLock<usize>,
}

struct Worker {
    inbox: UnboundedSender<Arrival>,
    load: Load,
}

/// Each of a thread's connections holds a clone, so the count of clones is its load.
pub type Load = Arc<()>;

pub struct Arrival {
    pub socket: std::net::TcpStream,
    pub ticket: Ticket,
    pub load: Load,
}

impl Workers {
    /// Gives a connection to the least busy thread, or to a new one if all have work.
    pub fn hand_over(&self, socket: std::net::TcpStream, ticket: Ticket) {
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get).min(limits::THREADS);
        let load = |worker: &&Worker| Arc::strong_count(&worker.load) - 1;
        let mut started = self.started.lock();
        if started.len() < *self.most.get_or_init(cores) && started.iter().all(|worker| load(&worker) > 0) {
            match Worker::start() {
                Ok(worker) => started.push(worker),
                Err(error) => {
                    ticket.job.client.notice(None, format!("the gateway cannot start a thread: {error}"))
                }
            }
        }
        // A ticket that finds no thread records that when it is dropped.
        if let Some(worker) = started.iter().min_by_key(load) {
            let _ = worker.inbox.send(Arrival { socket, ticket, load: worker.load.clone() });
        }
    }
}

impl Worker {
    fn start() -> io::Result<Self> {
        let (inbox, arrivals) = mpsc::unbounded_channel();
        let (report, started) = std::sync::mpsc::sync_channel(1);
        std::thread::Builder::new().name("gateway".into()).spawn(
            move || match Builder::new_current_thread().enable_all().build_local(LocalOptions::default()) {
                Ok(runtime) => {
                    let _ = report.send(Ok(()));
                    let _ = runtime.block_on(runtime.spawn_local(receive(arrivals)));
                }
                Err(error) => drop(report.send(Err(error))),
            },
        )?;
        started.recv().map_err(io::Error::other)??;
        Ok(Self { inbox, load: Load::default() })
    }
}

async fn receive(mut arrivals: UnboundedReceiver<Arrival>) {
    // By the job's address, which cannot be reused while a desk holds the job.
    let mut desks: HashMap<usize, Weak<Desk>> = HashMap::default();
    while let Some(arrival) = arrivals.recv().await {
        let job = &arrival.ticket.job;
        let key = Arc::as_ptr(job).addr();
        let desk =
            desks.get(&key).and_then(Weak::upgrade).filter(|desk| desk.is_open()).unwrap_or_else(|| {
                desks.retain(|_, desk| desk.strong_count() > 0);
                let desk = Desk::open(job.clone());
                desks.insert(key, Rc::downgrade(&desk));
                desk
            });
        desk.accept(arrival);
    }
}
