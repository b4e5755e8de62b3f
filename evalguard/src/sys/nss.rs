//! Users, groups and host names in a static binary.
//!
//! A static C library still loads the modules that `nsswitch.conf` names, and crashes in some, such as
//! the `systemd` that Debian lists by default. So it is held to those that it has built in, and the
//! system's own `getent` is asked for the rest.

use std::ffi::{c_char, c_int};
use std::process::{Command, Stdio};

unsafe extern "C" {
    /// From glibc's `nss.h`.
    fn __nss_configure_lookup(database: *const c_char, modules: *const c_char) -> c_int;
}

/// Must come before the first look-up.
pub fn load_no_modules() {
    if !is_static() {
        return;
    }
    let files = [c"passwd", c"group", c"initgroups"].map(|database| (database, c"files"));
    for (database, modules) in files.into_iter().chain([(c"hosts", c"files dns")]) {
        // SAFETY: both are C strings that live for good.
        unsafe { __nss_configure_lookup(database.as_ptr(), modules.as_ptr()) };
    }
}

/// The line that the system's modules have for `key`, if this binary could not ask them itself.
pub(super) fn getent(database: &str, key: &str) -> Option<String> {
    let mut getent = is_static().then(|| Command::new("/usr/bin/getent"))?;
    let found = getent.args(["--", database, key]).env_clear().stdin(Stdio::null()).output().ok()?;
    String::from_utf8(found.stdout).ok().filter(|_| found.status.success())
}

fn is_static() -> bool {
    // SAFETY: it takes any number. This one is where the dynamic loader lies.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}
