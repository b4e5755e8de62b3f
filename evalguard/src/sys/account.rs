//! Users, and a thread's credentials.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use super::nss::getent;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// `None` for a number that the user database does not hold.
    pub home: Option<PathBuf>,
}

impl Account {
    pub fn named(name: &str) -> Option<Self> {
        let key = CString::new(name).ok()?;
        // SAFETY: `look_up` passes pointers that are valid for the sizes given.
        Self::look_up(|entry, text, size, found| unsafe {
            libc::getpwnam_r(key.as_ptr(), entry, text, size, found)
        })
        .or_else(|| Self::from_getent(name))
    }

    /// The user database's entry or, if it has none, a bare account in group `gid`.
    pub fn numbered(uid: u32, gid: u32) -> Self {
        // SAFETY: `look_up` passes pointers that are valid for the sizes given.
        Self::look_up(|entry, text, size, found| unsafe { libc::getpwuid_r(uid, entry, text, size, found) })
            .or_else(|| Self::from_getent(&uid.to_string()))
            .unwrap_or_else(|| Self { name: format!("user{uid}"), uid, gid, groups: vec![gid], home: None })
    }

    fn from_getent(key: &str) -> Option<Self> {
        Self::parse(&getent("passwd", key)?, |name| getent("initgroups", name))
    }

    /// From a line of passwd(5), and the line of `getent initgroups` for its name.
    pub fn parse(line: &str, groups: impl FnOnce(&str) -> Option<String>) -> Option<Self> {
        let [name, _, uid, gid, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        let (uid, gid) = (uid.parse().ok()?, gid.parse().ok()?);
        let others = groups(name)?;
        let others = others.strip_prefix(name)?.split_whitespace().flat_map(str::parse);
        let groups = std::iter::once(gid).chain(others.filter(|other| *other != gid)).collect();
        Some(Self { name: name.into(), uid, gid, groups, home: Some(home.into()) })
    }

    fn look_up(
        ask: impl Fn(*mut libc::passwd, *mut libc::c_char, usize, *mut *mut libc::passwd) -> i32,
    ) -> Option<Self> {
        let mut text = vec![0; 16 << 10];
        let mut entry = std::mem::MaybeUninit::uninit();
        let mut found = std::ptr::null_mut();
        ask(entry.as_mut_ptr(), text.as_mut_ptr(), text.len(), &raw mut found);
        // SAFETY: `found` is null or points to the filled entry, whose strings lie in `text`.
        let (entry, name, home) = unsafe {
            let entry = found.as_ref()?;
            (entry, CStr::from_ptr(entry.pw_name), CStr::from_ptr(entry.pw_dir))
        };
        let mut groups = vec![0; 65_536];
        let mut count = groups.len() as i32;
        // SAFETY: `groups` has room for `count` ids, the most that the kernel admits.
        unsafe { libc::getgrouplist(name.as_ptr(), entry.pw_gid, groups.as_mut_ptr(), &raw mut count) };
        groups.truncate(count as usize);
        Some(Self {
            name: name.to_string_lossy().into_owned(),
            uid: entry.pw_uid,
            gid: entry.pw_gid,
            groups,
            home: Some(OsStr::from_bytes(home.to_bytes()).into()),
        })
    }

    /// Makes this thread, and no other, the account's for good. It holds only the capabilities in
    /// `keep`, and no program that it runs gets any, whether set-user-ID or run by uid 0.
    pub fn assume(&self, keep: CapabilitySet) -> io::Result<()> {
        thread::set_no_new_privs(true)?;
        for bit in 0..u64::BITS {
            match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
                // Past the last capability that this kernel knows.
                Err(rustix::io::Errno::INVAL) => break,
                outcome => outcome?,
            }
        }
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        thread::set_thread_groups(&self.groups.iter().map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>())?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_keep_capabilities(true)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
        let sets = CapabilitySets { effective: keep, permitted: keep, inheritable: CapabilitySet::empty() };
        Ok(thread::set_capabilities(None, sets)?)
    }

    /// Does `work` with the account's rights and no more.
    pub fn act<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let assumed = || self.assume(CapabilitySet::empty()).map(|()| work());
        std::thread::scope(|scope| scope.spawn(assumed).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
