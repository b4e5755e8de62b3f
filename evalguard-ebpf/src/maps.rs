//! The maps. User space sets their sizes when it loads them.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::bindings::bpf_map_type::{
    BPF_MAP_TYPE_ARRAY as ARRAY, BPF_MAP_TYPE_CGROUP_STORAGE as CGROUP_STORAGE, BPF_MAP_TYPE_HASH as HASH,
    BPF_MAP_TYPE_LPM_TRIE as LPM_TRIE, BPF_MAP_TYPE_LRU_HASH as LRU_HASH,
    BPF_MAP_TYPE_SK_STORAGE as SK_STORAGE,
};
use aya_ebpf::bindings::{BPF_F_CLONE, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::RingBuf;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::btf_map;
use evalguard_common::event::Event;
use evalguard_common::flow::Flow;
use evalguard_common::maps::*;

const LAZY: usize = BPF_F_NO_PREALLOC as usize;
const SHARED: usize = BPF_F_MMAPABLE as usize;

/// Keyed by the cgroup's id alone, so that all hooks share one value.
#[btf_map]
static SEATS: Map<u64, Seat, { CGROUP_STORAGE as usize }, 0, 0> = Map::new();
/// An accepted socket starts with a copy of its listener's value.
#[btf_map]
static FLOWS: Map<i32, Flow, { SK_STORAGE as usize }, { LAZY | BPF_F_CLONE as usize }, 0> = Map::new();
#[btf_map]
pub static JOBS: Map<u32, JobState, { ARRAY as usize }, SHARED> = Map::new();
#[btf_map]
pub static RUNS: Map<u32, RunState, { ARRAY as usize }, SHARED> = Map::new();
#[btf_map]
static GRANTS: Map<GrantKey, Grant, { HASH as usize }, LAZY> = Map::new();
#[btf_map]
static NAMES: Map<NameKey, u64, { HASH as usize }, LAZY> = Map::new();
#[btf_map]
static RANGES: Map<RangeKey, u64, { LPM_TRIE as usize }, LAZY> = Map::new();
#[btf_map]
pub static METERS: Map<JobKey, Meter, { HASH as usize }, LAZY> = Map::new();
#[btf_map]
pub static ORIGINS: Map<OriginKey, Origin, { LRU_HASH as usize }, 0> = Map::new();
/// What each fold counts. It is kept here so that it survives its reader.
#[btf_map]
pub static FOLDED: Map<JobKey, Event, { HASH as usize }, LAZY> = Map::new();
#[btf_map]
pub static EVENTS: RingBuf<(), 4096> = RingBuf::new();

/// A map's definition in BTF. aya's own types cannot state the key of `SEATS` or the flags of `FLOWS`.
#[repr(C)]
pub struct Map<K, V, const KIND: usize, const FLAGS: usize, const ENTRIES: usize = 1> {
    r#type: *const [i32; KIND],
    key: *const K,
    value: *const V,
    max_entries: *const [i32; ENTRIES],
    map_flags: *const [i32; FLAGS],
}

// SAFETY: the fields only carry types to the loader, and are never read.
unsafe impl<K, V, const KIND: usize, const FLAGS: usize, const ENTRIES: usize> Sync
    for Map<K, V, KIND, FLAGS, ENTRIES>
{
}

impl<K, V, const KIND: usize, const FLAGS: usize, const ENTRIES: usize> Map<K, V, KIND, FLAGS, ENTRIES> {
    const fn new() -> Self {
        let (key, value) = (ptr::null(), ptr::null());
        Self { r#type: ptr::null(), key, value, max_entries: ptr::null(), map_flags: ptr::null() }
    }

    #[inline(always)]
    fn raw(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&V> {
        // SAFETY: the kernel returns null or a value that stays allocated while the program runs.
        unsafe { helpers::bpf_map_lookup_elem(self.raw(), ptr::from_ref(key).cast()).cast::<V>().as_ref() }
    }

    #[inline(always)]
    pub fn put(&self, key: &K, value: &V) {
        // SAFETY: both pointers are to values of the map's types.
        unsafe {
            helpers::bpf_map_update_elem(
                self.raw(),
                ptr::from_ref(key).cast(),
                ptr::from_ref(value).cast(),
                0,
            )
        };
    }
}

/// The seat of the cgroup that the running program is attached to.
#[inline(always)]
pub fn seat() -> &'static Seat {
    // SAFETY: the kernel allocates the storage before it attaches the program.
    unsafe { &*helpers::bpf_get_local_storage(SEATS.raw(), 0).cast() }
}

/// A socket's flow. With `create`, a missing one is made, all zeros.
#[inline(always)]
pub fn flow<T>(socket: *mut T, create: bool) -> Option<&'static mut Flow> {
    // SAFETY: the verifier proves that `socket` is one. The value lives as long as the socket, and
    // any bit pattern is a `Flow`. Hooks that change a TCP flow's stage hold the socket's lock, or
    // only move it forward.
    unsafe {
        helpers::bpf_sk_storage_get(FLOWS.raw(), socket.cast(), ptr::null_mut(), create.into())
            .cast::<Flow>()
            .as_mut()
    }
}

pub struct Maps;

impl Lookup for Maps {
    #[inline(always)]
    fn grant(&self, key: &GrantKey) -> Option<Grant> {
        GRANTS.get(key).copied()
    }

    #[inline(always)]
    fn range(&self, key: &RangeKey) -> Option<u64> {
        RANGES.get(key).copied()
    }

    #[inline(always)]
    fn name(&self, key: &NameKey) -> Option<u64> {
        NAMES.get(key).copied().filter(|&meter| meter != 0)
    }
}
