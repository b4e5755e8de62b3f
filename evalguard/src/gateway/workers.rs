//! The gateway's threads. A connection stays on one, with everything that it leads to, so a
//! request crosses no thread and takes no lock of the gateway's.

use std::io;
use std::num::NonZero;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::desk::Desk;
use super::ticket::Ticket;
use super::{buffer, limits};
use crate::sys::heap;

const THREADS: &str = "EVALGUARD_GATEWAY_THREADS";

pub struct Workers {
    started: Mutex<Vec<Worker>>,
    most: usize,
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

/// By default, half of the cores. The jobs need the rest, and more threads would only take turns with
/// them, each with fewer requests in a system call.
pub fn most_threads() -> Result<usize> {
    let Some(chosen) = std::env::var_os(THREADS) else {
        return Ok(
            (std::thread::available_parallelism().map_or(1, NonZero::get) / 2).clamp(1, limits::THREADS)
        );
    };
    let count =
        chosen.to_string_lossy().trim().parse().ok().filter(|count| (1..=limits::THREADS).contains(count));
    count.with_context(|| {
        format!("{THREADS} is {chosen:?}, and must be a number from 1 to {}", limits::THREADS)
    })
}

impl Workers {
    pub fn new() -> Result<Self> {
        Ok(Self { started: Mutex::default(), most: most_threads()? })
    }

    /// Gives a connection to the least busy thread, or to a new one if all have work.
    pub fn hand_over(&self, socket: std::net::TcpStream, ticket: Ticket) {
        let load = |worker: &&Worker| Arc::strong_count(&worker.load) - 1;
        let mut started = self.started.lock();
        if started.len() < self.most && started.iter().all(|worker| load(&worker) > 0) {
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
    tokio::task::spawn_local(tidy());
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

async fn tidy() {
    loop {
        tokio::time::sleep(heap::TIDY).await;
        buffer::free_spare();
        heap::empty_cache();
    }
}
