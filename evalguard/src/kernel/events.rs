//! Reading what the kernel queued and folded.

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use evalguard_common::event::{Event, FOLD_COUNT};
use evalguard_common::maps::{JobKey, JobState};

use super::Maps;

/// An event, and how often it happened.
pub struct Heard {
    pub event: Event,
    pub count: u64,
    /// The server name of a refused hello, as far as it was read.
    pub name: String,
}

pub struct Ring(RingBuf<MapData>);

impl Ring {
    pub fn open(maps: &Maps) -> Result<Self> {
        Ok(Self(Map::RingBuf(MapData::from_fd(maps.events.try_clone()?)?).try_into()?))
    }
}

impl Iterator for Ring {
    type Item = Heard;

    fn next(&mut self) -> Option<Heard> {
        let item = self.0.next()?;
        let (event, name) = item.split_at(size_of::<Event>());
        Some(Heard { event: bytemuck::pod_read_unaligned(event), count: 1, name: crate::sys::c_text(name) })
    }
}

/// Takes the counts out of a job's folds, and frees the folds that had none. Says whether any are
/// still held.
pub fn harvest(maps: &Maps, job: &JobState, serial: u64, mut each: impl FnMut(Heard)) -> bool {
    let mut held = false;
    for (item, fold) in (0..).zip(&job.folds) {
        let word = fold.get();
        if word == 0 {
            continue;
        }
        let key = JobKey { serial, item };
        // The kernel claims a fold before it says what for.
        let Some(event) = maps.folded.get(&key).filter(|event| u64::from(event.fingerprint) == word >> 32)
        else {
            held = true;
            continue;
        };
        let mut count = word & FOLD_COUNT;
        if count == 0 {
            maps.folded.remove(&key);
            count = fold.take() & FOLD_COUNT;
        } else {
            fold.subtract(count);
            held = true;
        }
        if count != 0 {
            each(Heard { event, count, name: String::new() });
        }
    }
    held
}

/// Frees the folds of a job that has ended.
pub fn release_folds(maps: &Maps, job: &JobState, serial: u64) {
    for (item, fold) in (0..).zip(&job.folds) {
        if fold.take() != 0 {
            maps.folded.remove(&JobKey { serial, item });
        }
    }
}
