//! One supervisor's maps, and how another process finds them again.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use evalguard_common::event::{Event, FOLDS};
use evalguard_common::flow::Flow;
use evalguard_common::maps::*;
use serde::{Deserialize, Serialize};

use crate::sys::bpf::{self, Map, SharedArray};

/// The budgets of an installation's runs. All of its supervisors share this map.
pub type Runs = SharedArray<RunState>;

/// How much a supervisor's maps hold.
#[derive(Clone, Copy)]
pub struct Size {
    pub jobs: u32,
}

impl Size {
    pub const RUNS: u32 = 2048;
    /// The most grants, each a host, an address and a port, that one job may have.
    pub const JOB_GRANTS: u32 = 65_536;
    /// The grants that a job gets whatever the other jobs have.
    pub const SURE_GRANTS: u32 = 128;

    const RING_BYTES: u32 = 2 << 20;
    /// More events than the ring holds.
    pub const RING_EVENTS: usize = Self::RING_BYTES as usize / size_of::<Event>();

    /// The grants that jobs share, above their sure ones.
    pub fn shared_grants(self) -> u32 {
        Self::JOB_GRANTS * self.jobs.min(3)
    }

    /// The entries of each map that the loader sizes. For a ring, bytes.
    pub(super) fn of_maps(self) -> [(&'static str, u32); 9] {
        // One job at a time has two tables, while its policy is swapped.
        let grants = self.shared_grants() + Self::JOB_GRANTS + (self.jobs - 1) * Self::SURE_GRANTS;
        [
            ("JOBS", self.jobs),
            ("RUNS", Self::RUNS),
            ("NAMES", grants),
            // Each address has one entry more than its ports.
            ("GRANTS", grants * 2),
            ("METERS", grants),
            ("RANGES", 1 << 22),
            ("ORIGINS", (self.jobs * 8192).min(32_768)),
            ("FOLDED", self.jobs * FOLDS as u32),
            ("EVENTS", Self::RING_BYTES),
        ]
    }
}

/// What a supervisor stores so that its maps can be opened after it has died.
#[derive(Debug, Serialize, Deserialize)]
pub struct MapIds {
    abi: u32,
    /// Ids start again at each boot. Within one, they are not reused.
    boot: String,
    ids: BTreeMap<String, u32>,
}

impl MapIds {
    pub fn of<'a>(maps: impl IntoIterator<Item = (&'a str, u32)>) -> Result<Self> {
        let ids = maps.into_iter().map(|(name, id)| (name.to_owned(), id)).collect();
        Ok(Self { abi: ABI, boot: crate::sys::boot_id()?, ids })
    }

    /// `None` if the maps are gone.
    pub fn open(&self) -> Result<Option<BTreeMap<String, OwnedFd>>> {
        if self.boot != crate::sys::boot_id()? {
            return Ok(None);
        }
        let mut maps = BTreeMap::new();
        for (name, &id) in &self.ids {
            match bpf::map_by_id(id) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
                map => {
                    maps.insert(name.clone(), map.context("cannot open the kernel's maps; this needs root")?)
                }
            };
        }
        ensure!(
            self.abi == ABI,
            "jobs are guarded by an evalguard whose maps have version {}, and this one's have {ABI}: \
             let them end under that evalguard first",
            self.abi
        );
        Ok(Some(maps))
    }
}

pub struct Maps {
    pub jobs: SharedArray<JobState>,
    pub runs: Runs,
    /// By cgroup id.
    pub seats: Map<u64, Seat>,
    /// By the number of a descriptor of this process.
    pub flows: Map<i32, Flow>,
    pub origins: Map<OriginKey, Origin>,
    pub meters: Map<JobKey, Meter>,
    pub(super) grants: Map<GrantKey, Grant>,
    pub(super) names: Map<NameKey, u64>,
    pub(super) ranges: Map<RangeKey, u64>,
    pub(super) folded: Map<JobKey, Event>,
    pub(super) events: OwnedFd,
}

impl Maps {
    pub fn open(ids: &MapIds) -> Result<Option<Self>> {
        let Some(mut maps) = ids.open()? else { return Ok(None) };
        Self::assemble(|name| maps.remove(name).with_context(|| format!("there is no map {name}"))).map(Some)
    }

    pub(super) fn assemble(mut map: impl FnMut(&str) -> Result<OwnedFd>) -> Result<Self> {
        Ok(Self {
            jobs: SharedArray::new(map("JOBS")?)?,
            runs: SharedArray::new(map("RUNS")?)?,
            seats: Map::new(map("SEATS")?)?,
            flows: Map::new(map("FLOWS")?)?,
            origins: Map::new(map("ORIGINS")?)?,
            meters: Map::new(map("METERS")?)?,
            grants: Map::new(map("GRANTS")?)?,
            names: Map::new(map("NAMES")?)?,
            ranges: Map::new(map("RANGES")?)?,
            folded: Map::new(map("FOLDED")?)?,
            events: map("EVENTS")?,
        })
    }

    pub(super) fn all(&self) -> [(&'static str, BorrowedFd<'_>); 11] {
        [
            ("JOBS", self.jobs.map.as_fd()),
            ("RUNS", self.runs.map.as_fd()),
            ("SEATS", self.seats.as_fd()),
            ("FLOWS", self.flows.as_fd()),
            ("ORIGINS", self.origins.as_fd()),
            ("METERS", self.meters.as_fd()),
            ("GRANTS", self.grants.as_fd()),
            ("NAMES", self.names.as_fd()),
            ("RANGES", self.ranges.as_fd()),
            ("FOLDED", self.folded.as_fd()),
            ("EVENTS", self.events.as_fd()),
        ]
    }

    pub fn ids(&self) -> Result<MapIds> {
        let ids = self.all().map(|(name, map)| Ok((name, bpf::id_of(map)?)));
        MapIds::of(ids.into_iter().collect::<Result<Vec<_>>>()?)
    }

    /// Readable when the ring has events.
    pub fn ring_fd(&self) -> std::io::Result<OwnedFd> {
        self.events.try_clone()
    }

    pub fn size(&self) -> Size {
        Size { jobs: self.jobs.map.capacity }
    }

    pub fn budgets<'a>(&'a self, job: &'a JobState) -> evalguard_common::budget::Budgets<'a> {
        let run = job.run.get().checked_sub(1).and_then(|slot| self.runs.get(slot as usize));
        evalguard_common::budget::Budgets { job: &job.ledger, run: run.map(|run| &run.ledger) }
    }
}

impl Lookup for &Maps {
    fn grant(&self, key: &GrantKey) -> Option<Grant> {
        self.grants.get(key)
    }

    fn range(&self, key: &RangeKey) -> Option<u64> {
        self.ranges.get(key)
    }

    fn name(&self, key: &NameKey) -> Option<u64> {
        self.names.get(key).filter(|&meter| meter != 0)
    }
}
