//! Keeping a cgroup from making user namespaces, with a BPF security program. Not every kernel runs those.

use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use aya_obj::btf::{Btf, BtfKind};

use crate::sys::bpf::{self, LSM_CGROUP};
use crate::sys::cgroup::Cgroup;

const NAME: &str = "eg_userns";

static PROGRAM: LazyLock<Result<OwnedFd>> = LazyLock::new(|| {
    let hook = Btf::from_sys_fs()?.id_by_type_name_kind("bpf_lsm_userns_create", BtfKind::Func)?;
    Ok(bpf::load_refusal(NAME, hook)?)
});

/// Like the other programs, it stays for as long as the cgroup does.
pub fn forbid(cgroup: &Cgroup) -> Result<()> {
    let program = PROGRAM.as_ref().map_err(|error| anyhow!("cannot load {NAME}: {error}"))?;
    lift(cgroup)?;
    bpf::attach(cgroup, LSM_CGROUP, program, None).with_context(|| format!("cannot attach {NAME}"))
}

pub(super) fn lift(cgroup: &Cgroup) -> Result<()> {
    // A kernel that cannot list security programs has none. No guarded cgroup inherits this one.
    let programs = bpf::attached(cgroup, LSM_CGROUP, true).unwrap_or_default();
    let mut ours = programs.iter().filter(|program| program.name == NAME);
    ours.try_for_each(|program| bpf::detach(cgroup, LSM_CGROUP, &program.fd))
        .with_context(|| format!("cannot detach {NAME}"))
}
