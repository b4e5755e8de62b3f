//! Loading the programs, and putting them on cgroups.
//!
//! They are attached to the cgroup itself, with no link and no pin: they stay for exactly as long as
//! it does, whatever happens to evalguard or to any mount.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::Program;
use aya::{Ebpf, EbpfLoader};
use evalguard_common::maps::Seat;
use parking_lot::Mutex;

use super::maps::{Maps, Runs, Size};
use crate::sys::bpf::{self, Attached};
use crate::sys::cgroup::Cgroup;

/// Built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.bpf.o");

/// Each program, and its hook's number in `enum bpf_attach_type`, in the order of attachment. Those
/// that refuse nothing come first, and sockets get their flows before anything asks for one.
const HOOKS: [(&str, u32); 12] = [
    ("eg_release", 34),
    ("eg_peername4", 29),
    ("eg_peername6", 30),
    ("eg_recvmsg4", 19),
    ("eg_recvmsg6", 20),
    ("eg_create", 2),
    ("eg_connect4", 10),
    ("eg_connect6", 11),
    ("eg_sendmsg4", 14),
    ("eg_sendmsg6", 15),
    ("eg_ingress", 0),
    EGRESS,
];
/// Attached last and detached first, so a cgroup that has it has them all.
const EGRESS: (&str, u32) = ("eg_egress", 1);

const GETSOCKOPT: u32 = 21;

pub struct Programs {
    hooks: Vec<OwnedFd>,
    responder: OwnedFd,
    probe: OwnedFd,
}

/// While it lives, the cgroup's sockets answer [`crate::sys::sockets::answers_probe`].
pub struct Probe<'a>(&'a Cgroup, &'a OwnedFd);

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        let _ = bpf::detach(self.0, GETSOCKOPT, self.1);
    }
}

impl Programs {
    /// Loads the programs, on the maps of an earlier supervisor or on new ones.
    pub fn load(size: Size, runs: &Runs, earlier: Option<&Maps>) -> Result<(Self, Maps)> {
        let reused = earlier.map_or_else(|| vec![("RUNS", runs.map.as_fd())], |maps| maps.all().to_vec());
        // aya takes over a map only from a pin. The empty root also keeps it from parsing the
        // kernel's BTF, which takes longer than all the rest and which these programs do not need.
        let loaded = bpf::in_scratch_bpffs(|| {
            let mut loader = EbpfLoader::new();
            loader.btf(None);
            for (name, entries) in size.of_maps() {
                loader.map_max_entries(name, entries);
            }
            for (name, map) in reused {
                bpf::pin(map, Path::new(name))?;
                loader.map_pin_path(name, Path::new(name));
            }
            let mut object = loader.load(OBJECT)?;
            let mut programs = load_all(&mut object)?;
            let mut take =
                |name: &str| programs.remove(name).with_context(|| format!("there is no program {name}"));
            let hooks = HOOKS.iter().map(|(name, _)| take(name)).collect::<Result<_>>()?;
            let (responder, probe) = (take("eg_responder")?, take("eg_probe")?);
            let maps = Maps::assemble(|name| {
                let map = object.map(name).with_context(|| format!("there is no map {name}"))?;
                Ok(map_data(map)?.fd().as_fd().try_clone_to_owned()?)
            })?;
            anyhow::Ok((Self { hooks, responder, probe }, maps))
        });
        loaded.map_err(anyhow::Error::from).flatten().context(
            "cannot load the kernel programs; they need root, and Linux 6.1 or later with CONFIG_CGROUP_BPF",
        )
    }

    /// Guards a cgroup. A program of an earlier supervisor on the same maps is replaced in one step,
    /// so each packet meets exactly one of the two.
    pub fn attach(&self, maps: &Maps, cgroup: &Cgroup, seat: &Seat) -> Result<()> {
        for (index, (program, (name, hook))) in self.hooks.iter().zip(HOOKS).enumerate() {
            let old = find(maps, cgroup, hook)?;
            bpf::attach(cgroup, hook, program, old.as_ref().map(|old| old.fd.as_fd()))
                .with_context(|| format!("cannot attach {name} to the cgroup {:?}", cgroup.name()))?;
            if index == 0 {
                // The first attachment made the storage.
                maps.seats.put(&cgroup.id(), seat).context("cannot tell the kernel whose cgroup it is")?;
            }
        }
        Ok(())
    }

    /// Lifts enforcement from a cgroup.
    pub fn detach(maps: &Maps, cgroup: &Cgroup) -> Result<()> {
        for (name, hook) in HOOKS.into_iter().rev() {
            if let Some(program) = find(maps, cgroup, hook)? {
                bpf::detach(cgroup, hook, program.fd).with_context(|| format!("cannot detach {name}"))?;
            }
        }
        super::userns::lift(cgroup)
    }

    pub fn probe<'a>(&'a self, cgroup: &'a Cgroup) -> Result<Probe<'a>> {
        bpf::attach(cgroup, GETSOCKOPT, &self.probe, None).context("cannot attach eg_probe")?;
        Ok(Probe(cgroup, &self.probe))
    }

    /// Makes a UDP socket hear only the look-ups that the egress hook sends it.
    pub fn admit_only_lookups(&self, socket: impl AsFd) -> Result<()> {
        bpf::filter_socket(socket, &self.responder).context("cannot filter the responder's socket")
    }

    /// Keeps the maps, with their counts and queued events, when no process and no cgroup does.
    /// What is pinned is a program that is on no cgroup, so the pin gives no way into a map.
    pub fn keep(&self, maps: &Maps, name: &str) -> Result<()> {
        const BPF_FS_MAGIC: u32 = 0xcafe_4a11;
        for (_, map) in maps.all() {
            bpf::bind(&self.responder, map)?;
        }
        if rustix::fs::statfs(BPFFS)?.f_type as u32 != BPF_FS_MAGIC {
            rustix::mount::mount("bpf", BPFFS, "bpf", rustix::mount::MountFlags::empty(), c"mode=0700")?;
        }
        let fresh = pin_path(&format!("{name}-new"));
        let _ = std::fs::remove_file(&fresh);
        bpf::pin(&self.responder, &fresh)?;
        Ok(std::fs::rename(fresh, pin_path(name))?)
    }

    /// Undoes [`Self::keep`].
    pub fn let_go(name: &str) {
        let _ = std::fs::remove_file(pin_path(name));
    }
}

const BPFFS: &str = "/sys/fs/bpf";

fn pin_path(name: &str) -> PathBuf {
    Path::new(BPFFS).join(format!("evalguard-{name}"))
}

/// Whether a cgroup carries the programs that use these maps.
pub fn carries(maps: &Maps, cgroup: &Cgroup) -> Result<bool> {
    Ok(find(maps, cgroup, EGRESS.1)?.is_some())
}

/// Whether any installation's programs are on a cgroup or above it.
pub fn is_guarded(cgroup: &Cgroup) -> Result<bool> {
    Ok(bpf::attached(cgroup, EGRESS.1, true)?.iter().any(|program| program.name == EGRESS.0))
}

fn find(maps: &Maps, cgroup: &Cgroup, hook: u32) -> Result<Option<Attached>> {
    let programs = bpf::attached(cgroup, hook, false).context("cannot list a cgroup's programs")?;
    Ok(programs.into_iter().find(|program| program.maps.contains(&maps.seats.id)))
}

/// Verifying them is most of a start, and the kernel can verify several at once. The last of [`HOOKS`]
/// take longest, so they go first, each with a core to itself.
fn load_all(object: &mut Ebpf) -> Result<HashMap<String, OwnedFd>> {
    let mut waiting: Vec<_> = object.programs_mut().collect();
    waiting.sort_by_key(|(name, _)| HOOKS.iter().position(|(hook, _)| hook == name));
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(waiting.len());
    let waiting = Mutex::new(waiting);
    let work = || -> Vec<Result<_>> {
        let each = |(name, program)| Ok((String::from(name), load(program, name)?));
        std::iter::from_fn(|| waiting.lock().pop()).map(each).collect()
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        let mut loaded = work();
        for thread in others {
            loaded.extend(thread.join().map_err(|_| anyhow!("the loader panicked"))?);
        }
        loaded.into_iter().collect()
    })
}

fn load(program: &mut Program, name: &str) -> Result<OwnedFd> {
    match program {
        Program::CgroupSock(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        Program::CgroupSkb(program) => program.load(),
        Program::CgroupSockopt(program) => program.load(),
        Program::SocketFilter(program) => program.load(),
        _ => bail!("{name} is of an unexpected type"),
    }
    .map_err(|error| {
        // The verifier's log runs to thousands of lines, and ends with the cause.
        let text = format!("{:#}", anyhow::Error::from(error));
        let lines: Vec<_> = text.lines().collect();
        anyhow!("the kernel refused {name}: {}", lines[lines.len().saturating_sub(12)..].join("\n"))
    })?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

fn map_data(map: &aya::maps::Map) -> Result<&aya::maps::MapData> {
    use aya::maps::Map::*;
    match map {
        Array(data) | HashMap(data) | LruHashMap(data) | LpmTrie(data) | RingBuf(data) => Ok(data),
        SkStorage(data) | CgroupStorage(data) => Ok(data),
        _ => bail!("a map is of an unexpected type"),
    }
}
