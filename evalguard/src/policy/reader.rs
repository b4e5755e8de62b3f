//! Where a policy's bytes come from. The caller chooses, and so decides which files to trust.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The most that a policy may hold, with all the files that it uses.
pub(super) const MAX_BYTES: usize = 32 << 20;

pub trait Reader {
    fn read(&self, path: &Path) -> io::Result<Contents>;
}

pub struct Contents {
    /// With every link resolved. A pipe has none.
    pub path: Option<PathBuf>,
    pub bytes: Vec<u8>,
}

impl Contents {
    /// Stops just past the size limit, which the loader then reports.
    pub fn read(file: File, path: Option<PathBuf>) -> io::Result<Self> {
        let mut bytes = Vec::new();
        file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(Self { path, bytes })
    }
}

/// Reads any file that the process can. The only I/O in this module.
pub struct Disk;

impl Reader for Disk {
    fn read(&self, path: &Path) -> io::Result<Contents> {
        let file = File::open(path)?;
        let regular = file.metadata()?.is_file();
        Contents::read(file, path.canonicalize().ok().filter(|_| regular))
    }
}
