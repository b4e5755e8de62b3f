//! A job's cgroups: guarding one, finding it again, and noticing that it has gone.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evalguard_common::maps::{self, Ports};
use parking_lot::Mutex;

use super::lookup::Place;
use super::services::Services;
use super::store::StoredSeat;
use super::{Job, SeatSpec, adopt, blocking, canary};
use crate::kernel::{Programs, userns};
use crate::record::{Ending, Source};
use crate::sys::cgroup::Cgroup;
use crate::sys::netns::Netns;

/// How long a job that may have addresses cached waits for its hosts to be resolved.
const FORESIGHT: Duration = Duration::from_secs(1);

const USER_NAMESPACES_LEAD_OUT: &str = "on this kernel a user namespace could lead the job around the guard, \
    and it cannot be kept from making one. Add `bpf` to the kernel's `lsm=` list, or set the sysctl \
    `user.max_user_namespaces=0`. To guard it all the same, put `tolerate = [\"USER_NAMESPACES\"]` under \
    `[job]` in its policy. The cause";

pub struct Seat {
    pub spec: Arc<SeatSpec>,
    pub cgroup: Arc<Cgroup>,
    pub own: bool,
    /// Unset while a resumed seat's namespace cannot be found.
    pub netns: OnceLock<Netns>,
    services: Mutex<Option<Services>>,
}

impl Seat {
    fn new(spec: SeatSpec, cgroup: Arc<Cgroup>, own: bool) -> Self {
        Self { spec: spec.into(), cgroup, own, netns: OnceLock::new(), services: Mutex::new(None) }
    }

    /// A stored seat, if its cgroup is still there.
    pub fn find(stored: &StoredSeat) -> Option<Self> {
        let cgroup = Cgroup::open(&stored.spec.cgroup).ok();
        let cgroup =
            cgroup.filter(|cgroup| cgroup.id() == stored.cgroup || (stored.own && stored.cgroup == 0))?;
        let seat = Self::new(stored.spec.clone(), Arc::new(cgroup), stored.own);
        seat.find_netns(stored.netns);
        Some(seat)
    }

    fn find_netns(&self, inode: u64) -> Option<&Netns> {
        let stated = self.spec.netns.clone().unwrap_or_else(|| "/proc/thread-self/ns/net".into());
        let of_processes = std::iter::once_with(|| self.cgroup.processes()).flatten();
        let paths =
            [stated].into_iter().chain(of_processes.map(|pid| PathBuf::from(format!("/proc/{pid}/ns/net"))));
        let found = paths.flat_map(|path| Netns::open(&path)).find(|netns| netns.inode == inode)?;
        Some(self.netns.get_or_init(|| found))
    }

    pub fn place(&self) -> Option<Arc<Place>> {
        self.services.lock().as_ref().map(|services| services.place.clone())
    }

    /// Closes evalguard's sockets in the seat, once all that they had taken in is logged.
    pub async fn close(&self) {
        let services = self.services.lock().take();
        if let Some(services) = services {
            services.close().await;
        }
    }
}

impl Job {
    /// Guards a cgroup as part of this job, and returns once a canary has shown that enforcement
    /// holds. Sockets that it already holds are judged, and cut if forbidden. When the cgroup goes
    /// away its seat is freed, and the last seat ends the job unless it `outlives_cgroups`.
    /// Covering a cgroup again replaces its seat, with no moment unguarded.
    pub async fn cover(self: &Arc<Self>, spec: SeatSpec) -> Result<()> {
        let cgroup = Arc::new(Cgroup::open(&spec.cgroup)?);
        let this = self.clone();
        // A task of its own, since a caller that goes away must not leave a cgroup frozen.
        tokio::spawn(async move {
            let _turn = this.take_turn().await?;
            this.take_seat(Seat::new(SeatSpec { cgroup: cgroup.name().to_owned(), ..spec }, cgroup, false))
                .await
        })
        .await?
    }

    /// Makes a new cgroup under `parent` and covers it. It is the job's own: when the job ends, or
    /// is found orphaned, its processes are killed and it is removed. `spec.cgroup` is ignored.
    pub async fn enclose(self: &Arc<Self>, parent: &Path, spec: SeatSpec) -> Result<Arc<Cgroup>> {
        let _turn = self.take_turn().await?;
        let spec = SeatSpec { cgroup: parent.join(format!("evalguard-{:016x}", self.serial)), ..spec };
        let intent = StoredSeat {
            spec: spec.clone(),
            cgroup: 0,
            netns: 0,
            ports: Ports::default(),
            own: true,
            proven: false,
        };
        self.store(|stored| stored.seats.push(intent))?;
        let cgroup = Arc::new(Cgroup::create(&spec.cgroup)?);
        let taken = self.take_seat(Seat::new(spec, cgroup.clone(), true)).await;
        taken.inspect_err(|_| _ = cgroup.destroy()).map(|()| cgroup)
    }

    async fn take_seat(self: &Arc<Self>, seat: Seat) -> Result<()> {
        let netns = match &seat.spec.netns {
            Some(path) => {
                Netns::open(path).with_context(|| format!("cannot open the network namespace {path:?}"))?
            }
            None => Netns::own()?.clone(),
        };
        let _ = seat.netns.set(netns);
        let seat = Arc::new(seat);
        let known = self.stored_seat(&seat).filter(|known| known.proven);
        // An earlier seat of this name is this cgroup's, or that of one that has gone.
        let earlier: Vec<_> =
            self.seats.write().extract_if(.., |other| other.spec.cgroup == seat.spec.cgroup).collect();
        for earlier in earlier {
            earlier.close().await;
        }
        self.seats.write().push(seat.clone());

        let served = self.serve(&seat, known.as_ref()).await;
        if served.is_err() && known.is_none() {
            self.free_seat(&seat).await;
            // Whoever asked is told that the cgroup is not guarded, so it is left as it was.
            if self.spec().source == Source::Attach {
                let _ = Programs::detach(&self.supervisor.maps, &seat.cgroup);
            }
        }
        served
    }

    /// Serves the seats of a resumed job. Their programs are replaced by this build's.
    pub(super) async fn reseat(self: &Arc<Self>) -> Result<()> {
        let _turn = self.take_turn().await?;
        let seats = self.seats.read().clone();
        let live = |stored: &StoredSeat| seats.iter().any(|seat| seat.cgroup.id() == stored.cgroup);
        self.stored.lock().seats.retain(live);
        self.note_seats()?;
        for seat in seats.iter().filter(|seat| seat.place().is_none()) {
            let Some(stored) = self.stored_seat(seat) else { continue };
            if !stored.proven {
                seat.cgroup.freeze(false)?;
            }
            if seat.netns.get().or_else(|| seat.find_netns(stored.netns)).is_some() {
                self.serve(seat, Some(&stored).filter(|stored| stored.proven)).await?;
            }
        }
        self.kernel().doomed.add(1);
        Ok(())
    }

    /// Opens evalguard's sockets in a seat and attaches the programs. `known` is what was stored of
    /// a cgroup that is guarded already.
    async fn serve(self: &Arc<Self>, seat: &Arc<Seat>, known: Option<&StoredSeat>) -> Result<()> {
        let netns = seat.netns.get().context("the seat has no network namespace")?.clone();
        let place = Place::new(self, &seat.spec, netns.clone())?;
        // A resolver may hold a socket that is connected to the port that it had before.
        let services = Services::open(place.clone(), known.map(|known| known.ports).unwrap_or_default())?;
        let value = maps::Seat { serial: self.serial, slot: self.slot.into(), ports: services.ports };
        *seat.services.lock() = Some(services);
        self.note_seats()?;
        let proven = known.is_some();
        let record = StoredSeat {
            spec: SeatSpec::clone(&seat.spec),
            cgroup: seat.cgroup.id(),
            netns: netns.inode,
            ports: value.ports,
            own: seat.own,
            proven,
        };
        self.store_seat(record.clone())?;

        let may_have_addresses = !proven && matches!(self.spec().source, Source::Run | Source::Attach);
        place.foresee(if may_have_addresses { FORESIGHT } else { Duration::ZERO }).await;
        let (this, seat) = (self.clone(), seat.clone());
        blocking(move || {
            let (supervisor, cgroup) = (&this.supervisor, &*seat.cgroup);
            let attach = || supervisor.programs()?.attach(&supervisor.maps, cgroup, &value);
            if proven {
                return attach();
            }
            ensure!(!cgroup.has("frozen 1")?, "the cgroup {:?} is frozen: thaw it first", cgroup.name());
            if seat.spec.forbid_user_namespaces {
                let forbidden =
                    userns::forbid(cgroup).and_then(|()| canary::prove_no_user_namespaces(cgroup));
                forbidden.context(USER_NAMESPACES_LEAD_OUT)?;
            }
            if cgroup.has("populated 1")? {
                // Held still, so that no socket is made or moved between the two steps.
                cgroup.freeze(true)?;
                let frozen = cgroup.wait_for("frozen 1", Duration::from_secs(10));
                let adopted =
                    frozen.and_then(|()| attach()).and_then(|()| adopt::sockets(&this, cgroup, &netns));
                cgroup.freeze(false)?;
                adopted?;
            } else {
                attach()?;
            }
            canary::prove(&this, cgroup).context("the canary did not show that enforcement holds")?;
            this.store_seat(StoredSeat { proven: true, ..record })?;
            Ok(this.extend_trip(cgroup)?)
        })
        .await
    }

    fn stored_seat(&self, seat: &Seat) -> Option<StoredSeat> {
        self.stored.lock().seats.iter().find(|stored| stored.cgroup == seat.cgroup.id()).cloned()
    }

    fn store_seat(&self, seat: StoredSeat) -> Result<()> {
        self.store(|stored| {
            stored.guarded |= seat.proven;
            match stored.seats.iter_mut().find(|other| other.spec.cgroup == seat.spec.cgroup) {
                Some(place) => *place = seat,
                None => stored.seats.push(seat),
            }
        })
    }

    async fn free_seat(&self, seat: &Arc<Seat>) {
        self.seats.write().retain(|other| !Arc::ptr_eq(other, seat));
        let noted = self.note_seats();
        seat.close().await;
        let stored = self.store(|stored| stored.seats.retain(|other| other.cgroup != seat.cgroup.id()));
        if let Err(error) = noted.and(stored) {
            tracing::warn!("job {}: {error:#}", self.id());
        }
    }

    /// Frees the seats whose cgroups have gone, and serves those whose namespaces have turned up.
    pub(super) fn check_seats(self: &Arc<Self>) {
        let in_order =
            |seat: &Arc<Seat>| seat.cgroup.exists() && seat.place().inspect(|place| place.rest()).is_some();
        if self.turn.try_lock().is_ok() && !self.seats.read().iter().all(in_order) {
            let this = self.clone();
            tokio::spawn(async move {
                if let Err(error) = this.prune().await
                    && this.notice(None, format!("{error:#}"))
                {
                    tracing::warn!("job {}: {error:#}", this.id());
                }
            });
        }
    }

    /// Frees the seats whose cgroups have gone now, which otherwise takes a second or more.
    pub async fn prune(self: &Arc<Self>) -> Result<()> {
        let Ok(turn) = self.take_turn().await else { return Ok(()) };
        let (gone, live): (Vec<_>, Vec<_>) =
            self.seats.read().iter().cloned().partition(|seat| !seat.cgroup.exists());
        if live.is_empty() && !gone.is_empty() && !self.spec().outlives_cgroups {
            drop(turn);
            return self.end(Ending::Finished, None).await.map(drop);
        }
        for seat in &gone {
            self.free_seat(seat).await;
        }
        drop(turn);
        if live.iter().any(|seat| seat.place().is_none()) { self.reseat().await } else { Ok(()) }
    }
}
