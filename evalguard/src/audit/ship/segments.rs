//! A downloaded copy of one log: a folder `LOG` of files `OFFSET.jsonl`.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// The log id and the offset in `…/LOG/OFFSET.jsonl`.
pub fn segment(path: &Path) -> Option<(&str, u64)> {
    let log = path.parent()?.file_name()?.to_str()?;
    let offset = path.file_name()?.to_str()?.strip_suffix(".jsonl")?;
    let fits = log.len() == 16 && offset.len() == 16 && log.bytes().all(|byte| byte.is_ascii_hexdigit());
    Some((log, offset.parse().ok().filter(|_| fits)?))
}

/// Reads such a folder as the log. A missing segment shows as a break in the chain.
pub struct Joined {
    /// The last first.
    waiting: Vec<(u64, PathBuf)>,
    current: Option<File>,
    position: u64,
}

impl Joined {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut waiting = Vec::new();
        for entry in folder.read_dir()? {
            let path = entry?.path();
            waiting.extend(segment(&path).map(|(_, offset)| (offset, path.clone())));
        }
        waiting.sort_unstable_by(|a, b| b.cmp(a));
        Ok(Self { waiting, current: None, position: 0 })
    }

    /// The log in one nameless file, as comparing needs it.
    pub fn into_file(mut self) -> io::Result<File> {
        let mut file = tempfile::tempfile()?;
        io::copy(&mut self, &mut file)?;
        Ok(file)
    }
}

impl Read for Joined {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.current.as_mut().map_or(Ok(0), |file| file.read(buffer))?;
            if read > 0 || buffer.is_empty() {
                self.position += read as u64;
                return Ok(read);
            }
            let Some((offset, path)) = self.waiting.pop() else { return Ok(0) };
            // After a crash, part of a log may have been shipped twice.
            self.position = self.position.max(offset);
            self.current.insert(File::open(path)?).seek(SeekFrom::Start(self.position - offset))?;
        }
    }
}
