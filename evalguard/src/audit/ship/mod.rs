//! Shipping logs to S3-compatible storage under Object Lock, and comparing a log with its copy.

mod compare;
mod config;
mod outbox;
mod segments;
mod store;

use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;

pub use compare::{Comparison, compare};
pub use config::default_profile;
pub use segments::{Joined, segment};

use self::config::Config;
use self::outbox::{Cutter, Outbox};
use self::store::Store;
use crate::state::{Id, StateDir};

/// How long the end of a job waits for its last segment to be stored.
const LAST_TRY: Duration = Duration::from_secs(3);

/// Ships what waits in the installation's outbox, and returns how many segments that was.
pub fn ship(state: &StateDir) -> Result<usize> {
    let missing = || format!("shipping is not set up: there is no {}/ship.toml", state.path().display());
    let store = Store::new(Config::of(state)?.with_context(missing)?)?;
    Outbox::of(state)?.send(&store, "", None)
}

/// A supervisor's shipping. Its thread also ships what earlier supervisors left, and ends with it.
pub(super) struct Shipper {
    store: Store,
    outbox: Outbox,
    logs: Mutex<Vec<Weak<Mutex<Cutter>>>>,
    down: AtomicBool,
}

/// One log's part in it.
pub(super) struct Shipment {
    shipper: Arc<Shipper>,
    cutter: Arc<Mutex<Cutter>>,
}

impl Shipper {
    /// `None` if the installation does not ship.
    pub fn start(state: &StateDir) -> Result<Option<Arc<Self>>> {
        let Some(config) = Config::of(state)? else { return Ok(None) };
        config.credentials()?;
        let interval = config.interval;
        let (store, outbox) = (Store::new(config)?, Outbox::of(state)?);
        let shipper = Arc::new(Self { store, outbox, logs: Mutex::default(), down: AtomicBool::new(false) });
        let weak = Arc::downgrade(&shipper);
        std::thread::Builder::new().name("log shipper".into()).spawn(move || {
            while weak.upgrade().map(|shipper| shipper.round()).is_some() {
                std::thread::sleep(interval);
            }
        })?;
        Ok(Some(shipper))
    }

    pub fn add(self: &Arc<Self>, job: &Id, file: Arc<File>) -> Result<Shipment> {
        let cutter = Arc::new(Mutex::new(Cutter::new(&self.outbox, job, file)?));
        self.logs.lock().push(Arc::downgrade(&cutter));
        Ok(Shipment { shipper: self.clone(), cutter })
    }

    fn round(&self) {
        self.logs.lock().retain(|cutter| cutter.strong_count() > 0);
        let logs = self.logs.lock().clone();
        let cuts: Vec<_> = logs.iter().filter_map(Weak::upgrade).map(|cutter| cutter.lock().cut()).collect();
        // On a full disk it is sending that makes room, so a failed cut does not stop it.
        let sent = self.outbox.send(&self.store, "", None);
        let outcome = sent.and_then(|_| Ok(cuts.into_iter().collect::<std::io::Result<()>>()?));
        match (self.down.swap(outcome.is_err(), Relaxed), outcome) {
            (false, Err(error)) => tracing::warn!("logs wait to be shipped: {error:#}"),
            (true, Ok(())) => tracing::info!("logs are being shipped again"),
            _ => {}
        }
    }
}

impl Shipment {
    /// Puts the rest of a closed log in the outbox, and tries briefly to ship it.
    pub fn finish(&self) {
        let Shipper { store, outbox, down, .. } = &*self.shipper;
        let mut cutter = self.cutter.lock();
        let (cut, stem) = (cutter.finish(), cutter.stem.clone());
        drop(cutter);
        // In a known outage, a thousand jobs that end must not each wait for it.
        let patience = if down.load(Relaxed) { LAST_TRY / 10 } else { LAST_TRY };
        if let Err(error) = cut {
            tracing::error!("the end of a log cannot be queued for shipping: {error}");
        } else if let Err(error) = outbox.send(store, &stem, Some(Instant::now() + patience)) {
            tracing::warn!(
                "the log is not shipped yet ({error:#}); the agent, the next run or `evalguard log ship` will"
            );
        }
    }
}
