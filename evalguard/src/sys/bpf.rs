//! The `bpf` commands that aya lacks: maps shared between threads and with the kernel, and
//! attachments that belong to their cgroup. Field order is that of `union bpf_attr`.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable};
use rustix::mm::{MapFlags, ProtFlags};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP: u32 = 1;
const MAP_UPDATE: u32 = 2;
const MAP_DELETE: u32 = 3;
const MAP_NEXT_KEY: u32 = 4;
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_DETACH: u32 = 9;
const PROG_FD_BY_ID: u32 = 13;
const OBJ_INFO: u32 = 15;
const PROG_QUERY: u32 = 16;
const MAP_LOOKUP_AND_DELETE: u32 = 21;
const PROG_BIND_MAP: u32 = 35;

/// The hook of every security program on a cgroup.
pub const LSM_CGROUP: u32 = 43;

const ALLOW_MULTI: u32 = 1 << 1;
const REPLACE: u32 = 1 << 2;
const MMAPABLE: u32 = 1 << 10;
/// A cgroup holds at most this many programs on one hook.
const MAX_PROGRAMS: usize = 64;

/// # Safety
/// Each pointer in `attributes` must be valid for what `command` does with it.
unsafe fn bpf<T>(command: u32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the size is that of the argument, and the caller answers for its contents.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// A command whose attributes are all numbers.
fn plain<const N: usize>(command: u32, mut attributes: [u32; N]) -> io::Result<i32> {
    // SAFETY: the commands that this module passes here take no pointer in their first N words.
    unsafe { bpf(command, &mut attributes) }
}

fn opened(result: io::Result<i32>) -> io::Result<OwnedFd> {
    // SAFETY: callers pass the result of a command that returns a new descriptor.
    result.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn number(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

fn pointer<T>(value: *const T) -> u64 {
    value.expose_provenance() as u64
}

/// The first 20 words of a program's or a map's description. `arrange` may point it at buffers.
///
/// # Safety
/// Each pointer that `arrange` stores must be valid for the length that it states.
unsafe fn info(object: BorrowedFd<'_>, arrange: impl FnOnce(&mut [u32; 20])) -> io::Result<[u32; 20]> {
    #[repr(C)]
    struct Attributes(u32, u32, u64);
    let mut info = [0; 20];
    arrange(&mut info);
    // SAFETY: `info` has the stated size.
    unsafe { bpf(OBJ_INFO, &mut Attributes(number(&object), 80, pointer(&raw mut info))) }?;
    Ok(info)
}

/// A map whose key and value sizes have been checked against its types.
pub struct Map<K, V> {
    fd: OwnedFd,
    pub id: u32,
    pub capacity: u32,
    types: PhantomData<fn(K) -> V>,
}

impl<K: Pod, V> Map<K, V> {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        // SAFETY: no pointer is stored.
        let [_, id, key, value, capacity, ..] = unsafe { info(fd.as_fd(), |_| {}) }?;
        if (key as usize, value as usize) != (size_of::<K>(), size_of::<V>()) {
            return Err(io::Error::other("a map has another layout than this build expects"));
        }
        Ok(Self { fd, id, capacity, types: PhantomData })
    }

    /// # Safety
    /// `key` is null or a `K`, and `other` is whatever else the command reads or writes.
    unsafe fn call<T>(&self, command: u32, key: *const K, other: *const T) -> io::Result<i32> {
        // SAFETY: the caller answers for the pointers.
        unsafe { bpf(command, &mut [number(&self.fd).into(), pointer(key), pointer(other), 0]) }
    }

    pub fn put(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the kernel reads one `K` and one `V`.
        unsafe { self.call(MAP_UPDATE, key, value) }.map(drop)
    }

    /// Fails if the key is there already.
    pub fn put_new(&self, key: &K, value: &V) -> io::Result<()> {
        const NO_EXIST: u64 = 1;
        // SAFETY: the kernel reads one `K` and one `V`.
        unsafe { bpf(MAP_UPDATE, &mut [number(&self.fd).into(), pointer(key), pointer(value), NO_EXIST]) }
            .map(drop)
    }

    pub fn remove(&self, key: &K) {
        // SAFETY: the kernel reads one `K`. The only failure is a key that is not there.
        let _ = unsafe { self.call(MAP_DELETE, key, std::ptr::null::<V>()) };
    }

    /// Every key. Nothing may be removed during the walk.
    pub fn keys(&self) -> impl Iterator<Item = K> {
        let after = |key: Option<&K>| {
            let mut next = K::zeroed();
            let key = key.map_or(std::ptr::null(), std::ptr::from_ref);
            // SAFETY: the kernel reads one `K` unless it is null, and writes one.
            unsafe { self.call(MAP_NEXT_KEY, key, &raw mut next) }.ok().map(|_| next)
        };
        std::iter::successors(after(None), move |key| after(Some(key)))
    }
}

/// `V` must be made of integers alone: the kernel may have stored any bits.
impl<K: Pod, V: Zeroable> Map<K, V> {
    pub fn get(&self, key: &K) -> Option<V> {
        self.fetch(MAP_LOOKUP, key)
    }

    pub fn take(&self, key: &K) -> Option<V> {
        self.fetch(MAP_LOOKUP_AND_DELETE, key)
    }

    fn fetch(&self, command: u32, key: &K) -> Option<V> {
        let mut value = V::zeroed();
        // SAFETY: the kernel reads one `K` and writes one `V`.
        unsafe { self.call(command, key, &raw mut value) }.ok().map(|_| value)
    }
}

impl<K, V> AsFd for Map<K, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// An array map, mapped into memory. `V` must be made of atomics alone.
pub struct SharedArray<V> {
    pub map: Map<u32, V>,
    start: NonNull<V>,
}

// SAFETY: it gives out only shared references to `V`.
unsafe impl<V: Sync> Send for SharedArray<V> {}
// SAFETY: as above.
unsafe impl<V: Sync> Sync for SharedArray<V> {}

impl<V: Zeroable + Sync> SharedArray<V> {
    pub fn create(capacity: u32) -> io::Result<Self> {
        const ARRAY: u32 = 2;
        Self::new(opened(plain(MAP_CREATE, [ARRAY, 4, size_of::<V>() as u32, capacity, MMAPABLE]))?)
    }

    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        const { assert!(size_of::<V>().is_multiple_of(8), "the kernel pads values to 8 bytes") };
        let map = Map::new(fd)?;
        let (size, access) = (map.capacity as usize * size_of::<V>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), size, access, MapFlags::SHARED, &map, 0) }?;
        // A forked child, such as a job before it execs, must not get a way into the budgets.
        // SAFETY: the range is the mapping above.
        unsafe { rustix::mm::madvise(start, size, rustix::mm::Advice::LinuxDontFork) }?;
        Ok(Self { map, start: NonNull::new(start.cast()).expect("mmap never gives address zero") })
    }
}

impl<V> std::ops::Deref for SharedArray<V> {
    type Target = [V];

    fn deref(&self) -> &[V] {
        // SAFETY: the mapping holds `capacity` values until it is dropped.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.map.capacity as usize) }
    }
}

impl<V> Drop for SharedArray<V> {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), size_of_val(&**self)) };
    }
}

/// Loads a program for [`LSM_CGROUP`] that refuses whatever the security hook with this BTF id asks.
pub fn load_refusal(name: &str, hook: u32) -> io::Result<OwnedFd> {
    const LSM: u32 = 29;
    /// `r0 = 0; exit`
    static CODE: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        kind: u32,
        length: u32,
        code: u64,
        licence: u64,
        log_version_and_flags: [u32; 6],
        name: [u8; 16],
        device: u32,
        attach_type: u32,
        debug_information: [u32; 9],
        attach_btf_id: u32,
    }
    let mut attributes = Attributes {
        kind: LSM,
        length: CODE.len() as u32,
        code: pointer(&raw const CODE),
        // The kernel takes a security program under no licence that the GPL excludes.
        licence: pointer(c"Dual MIT/GPL".as_ptr()),
        attach_type: LSM_CGROUP,
        attach_btf_id: hook,
        ..Attributes::default()
    };
    attributes.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: both pointers are to statics, of the stated length and ended by a zero.
    opened(unsafe { bpf(PROG_LOAD, &mut attributes) })
}

/// Attaches a program beside any others, or in one step in the place of `old`.
pub fn attach(
    cgroup: impl AsFd,
    hook: u32,
    program: impl AsFd,
    old: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let flags = if old.is_some() { ALLOW_MULTI | REPLACE } else { ALLOW_MULTI };
    plain(PROG_ATTACH, [number(&cgroup), number(&program), hook, flags, old.as_ref().map_or(0, number)])
        .map(drop)
}

pub fn detach(cgroup: impl AsFd, hook: u32, program: impl AsFd) -> io::Result<()> {
    plain(PROG_DETACH, [number(&cgroup), number(&program), hook]).map(drop)
}

/// Keeps a map alive for as long as a program is.
pub fn bind(program: impl AsFd, map: impl AsFd) -> io::Result<()> {
    plain(PROG_BIND_MAP, [number(&program), number(&map)]).map(drop)
}

/// A program found on a cgroup.
pub struct Attached {
    pub fd: OwnedFd,
    pub name: String,
    pub maps: Vec<u32>,
}

/// The programs on one of a cgroup's hooks. With `inherited`, its ancestors' too.
pub fn attached(cgroup: impl AsFd, hook: u32, inherited: bool) -> io::Result<Vec<Attached>> {
    // The kernel writes to fields past the count, whatever size it is told.
    #[repr(C)]
    struct Attributes([u32; 4], u64, [u32; 10]);
    let mut ids = vec![0_u32; MAX_PROGRAMS * 8];
    let mut tail = [0; 10];
    tail[0] = ids.len() as u32;
    let mut attributes =
        Attributes([number(&cgroup), hook, inherited.into(), 0], pointer(ids.as_mut_ptr()), tail);
    // SAFETY: the buffer holds the stated number of ids.
    unsafe { bpf(PROG_QUERY, &mut attributes) }?;
    ids.truncate(attributes.2[0] as usize);
    // Somebody else's program may go between the query and the opening.
    let programs = ids.into_iter().flat_map(|id| opened(plain(PROG_FD_BY_ID, [id])));
    programs.map(describe).collect()
}

fn describe(fd: OwnedFd) -> io::Result<Attached> {
    let mut maps = vec![0_u32; 64];
    let buffer: [u32; 2] = bytemuck::cast(pointer(maps.as_mut_ptr()));
    // SAFETY: words 13 to 15 are `nr_map_ids` and `map_ids`, and the buffer holds that many.
    let info =
        unsafe { info(fd.as_fd(), |info| [info[13], info[14], info[15]] = [64, buffer[0], buffer[1]]) }?;
    maps.truncate(info[13] as usize);
    Ok(Attached { fd, name: super::c_text(bytemuck::cast_slice(&info[16..])), maps })
}

/// Makes a socket receive only what a program lets through.
pub fn filter_socket(socket: impl AsFd, program: impl AsFd) -> io::Result<()> {
    super::sockets::set_option(socket.as_fd(), libc::SO_ATTACH_BPF, number(&program))
}

/// Runs `work` on a thread whose root directory is a new, empty BPF file system, which is gone
/// when it returns.
pub fn in_scratch_bpffs<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
    let context = fsopen("bpf", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let root = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let inside = || {
        // SAFETY: only the root and working directories are unshared, not the descriptors.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }?;
        rustix::process::fchdir(&root)?;
        rustix::process::chroot(".")?;
        Ok(work())
    };
    std::thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Pins a program or a map at a path in a BPF file system.
pub fn pin(object: impl AsFd, path: &std::path::Path) -> io::Result<()> {
    const OBJ_PIN: u32 = 6;
    #[repr(C)]
    struct Attributes(u64, u32, u32);
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the path is a C string that outlives the call.
    unsafe { bpf(OBJ_PIN, &mut Attributes(pointer(path.as_ptr()), number(&object), 0)) }.map(drop)
}

pub fn map_by_id(id: u32) -> io::Result<OwnedFd> {
    const MAP_FD_BY_ID: u32 = 14;
    opened(plain(MAP_FD_BY_ID, [id]))
}

pub fn id_of(object: BorrowedFd<'_>) -> io::Result<u32> {
    // SAFETY: no pointer is stored.
    Ok(unsafe { info(object, |_| {}) }?[1])
}
