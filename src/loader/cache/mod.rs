//! The folder of parsed tables: who builds an entry, and which ones make room for it.
//!
//! An entry is `KEY.arrows`, and those who use it hold a shared lock on it. `KEY.lock` is locked
//! by the one who builds it, and its modification time is the entry's last use. The system
//! releases the locks of a process that is killed.

mod file;
mod mapping;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use indicatif::HumanBytes;

pub(super) use file::{CacheContents, CacheFile, CacheWriter, FORMAT_VERSION};

use crate::error::{BoxedError, Error, Result};
use crate::exec::cancel;

const DEFAULT_MAX_BYTES: u64 = 50_000_000_000;
/// A build stops short of filling the disk for everyone else.
const RESERVED_BYTES: u64 = 32 << 20;
const KEY_DIGITS: usize = 32;

/// The folder where loaders keep parsed tables.
#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: PathBuf,
    max_bytes: u64,
}

/// One parsed table in a [`DiskCache`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheEntry {
    /// Its file.
    pub path: PathBuf,
    /// The size of that file.
    pub bytes: u64,
    /// When a loader last opened it.
    pub last_used: SystemTime,
    /// Whether a loader has it open now.
    pub in_use: bool,
    /// Its rows and the query's text, or `None` if it is damaged or of another format version.
    pub contents: Option<(u64, String)>,
}

impl DiskCache {
    /// A cache in `folder`, of at most 50 GB.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), max_bytes: DEFAULT_MAX_BYTES }
    }

    /// The default: `COLFEED_CACHE_DIR` or the user's cache folder, capped at `COLFEED_CACHE_SIZE`.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if there is no home folder, or `COLFEED_CACHE_SIZE` is not a size.
    pub fn from_env() -> Result<Self> {
        let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let folder =
            set("COLFEED_CACHE_DIR").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("colfeed")));
        let cache = Self::new(
            folder.ok_or_else(|| Error::setting("there is no home folder. Set COLFEED_CACHE_DIR"))?,
        );
        let Some(size) = set("COLFEED_CACHE_SIZE") else {
            return Ok(cache);
        };
        let bytes = parse_size::parse_size(size.as_encoded_bytes());
        let wrong = |_| {
            Error::setting(format!("COLFEED_CACHE_SIZE must be a size such as 20GB, not {}", size.display()))
        };
        Ok(cache.max_bytes(bytes.map_err(wrong)?))
    }

    /// Past this size, the entries that were used longest ago go. One that is in use never does.
    #[must_use]
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// Where the entries are.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The entries, from the one that was used longest ago.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the folder cannot be read.
    pub fn list(&self) -> Result<Vec<CacheEntry>> {
        let describe = |path: PathBuf| {
            let file = File::open(&path).ok()?;
            let metadata = file.metadata().ok()?;
            let used = fs::metadata(path.with_extension("lock")).unwrap_or_else(|_| metadata.clone());
            Some(CacheEntry {
                bytes: metadata.len(),
                last_used: used.modified().ok()?,
                in_use: file
                    .try_lock()
                    .and_then(|()| file.unlock().map_err(fs::TryLockError::Error))
                    .is_err(),
                contents: file::read_contents(&file).map(|contents| (contents.rows, contents.query)),
                path,
            })
        };
        let mut entries: Vec<CacheEntry> = self.files("arrows")?.into_iter().filter_map(describe).collect();
        entries.sort_by_key(|entry| entry.last_used);
        Ok(entries)
    }

    /// Removes every entry that is not in use, and returns those.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the folder cannot be read, or an entry cannot be removed.
    pub fn clear(&self) -> Result<Vec<CacheEntry>> {
        let mut removed = Vec::new();
        for entry in self.list()? {
            if remove_if_unused(&entry.path).map_err(|cause| self.failed(cause))? {
                removed.push(entry);
            }
        }
        self.remove_leftovers(None).map(|()| removed)
    }

    fn failed(&self, cause: impl Into<BoxedError>) -> Error {
        let cause = cause.into();
        let fix = "Move the cache with COLFEED_CACHE_DIR, or use the cache mode memory";
        Error::io_message(format!("the cache in {}", self.folder.display()), format!("{cause}. {fix}"))
            .caused_by(cause)
    }

    /// Only files named as ours, since the folder may hold others.
    fn files(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(|cause| self.failed(cause))?,
        };
        let is_key = |name: &std::ffi::OsStr| {
            name.len() == KEY_DIGITS && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
        };
        let ours = |path: &PathBuf| {
            path.extension().is_some_and(|own| own == extension) && path.file_prefix().is_some_and(is_key)
        };
        Ok(entries.flatten().map(|entry| entry.path()).filter(ours).collect())
    }

    /// Removes what killed builds left, and the locks of entries that are gone. The caller holds `held`.
    fn remove_leftovers(&self, held: Option<&Path>) -> Result<()> {
        let is_orphan = |lock: &PathBuf| Some(&**lock) != held && !lock.with_extension("arrows").exists();
        for path in
            self.files("partial")?.into_iter().chain(self.files("lock")?.into_iter().filter(is_orphan))
        {
            let lock_path =
                path.with_file_name(path.file_prefix().unwrap_or_default()).with_extension("lock");
            let lock = File::open(&lock_path);
            if Some(&*lock_path) == held || lock.as_ref().map_or(true, |lock| lock.try_lock().is_ok()) {
                // Someone else may have been quicker, or may own it.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    /// Removes unused entries, oldest first, while `too_full` says so of the bytes that they all take.
    fn evict(&self, too_full: impl Fn(u64) -> bool) -> Result<()> {
        let entries = self.list()?;
        let mut bytes = entries.iter().map(|entry| entry.bytes).sum();
        for entry in entries {
            if too_full(bytes) && remove_if_unused(&entry.path).unwrap_or(false) {
                bytes -= entry.bytes;
            }
        }
        Ok(())
    }

    /// Makes sure that the disk has room for `bytes` more.
    pub(super) fn make_room(&self, bytes: u64) -> Result<()> {
        let free = || fs4::available_space(&self.folder).unwrap_or(u64::MAX);
        let needed = bytes.saturating_add(RESERVED_BYTES);
        if free() >= needed {
            return Ok(());
        }
        let unused: u64 = self.list()?.iter().filter(|entry| !entry.in_use).map(|entry| entry.bytes).sum();
        if free().saturating_add(unused) >= needed {
            self.evict(|_| free() < needed)?;
        }
        match free() {
            free if free >= needed => Ok(()),
            free => Err(self.failed(format!(
                "it needs {} more, and the disk has {} free",
                HumanBytes(needed),
                HumanBytes(free)
            ))),
        }
    }

    /// The entry for `key`, which `build` writes if nobody has. With no key, it is private.
    pub(super) fn entry(
        &self,
        key: Option<u128>,
        build: impl Fn(CacheWriter) -> Result<()>,
    ) -> Result<CacheFile> {
        let failed = |cause: io::Error| self.failed(cause);
        fs::create_dir_all(&self.folder).map_err(failed)?;
        let Some(key) = key else {
            let file = tempfile::tempfile_in(&self.folder).map_err(failed)?;
            build(CacheWriter::new(&file, self))?;
            return CacheFile::open(file, None, true)
                .ok_or_else(|| self.failed("a new file cannot be read back"));
        };
        let path = self.folder.join(format!("{key:0KEY_DIGITS$x}.arrows"));
        let lock =
            File::options().create(true).append(true).open(path.with_extension("lock")).map_err(failed)?;
        // Only its owner may do this, and for anyone else the entry merely looks older.
        let _ = lock.set_modified(SystemTime::now());
        while let Err(error) = lock.try_lock() {
            match error {
                fs::TryLockError::WouldBlock => cancel::check()?,
                fs::TryLockError::Error(cause) => return Err(failed(cause)),
            }
            std::thread::sleep(cancel::INTERVAL / 4);
        }
        let existing = File::open(&path).and_then(|file| file.lock_shared().map(|()| file));
        if let Some(entry) = existing.ok().and_then(|file| CacheFile::open(file, Some(path.clone()), false)) {
            return Ok(entry);
        }

        self.remove_leftovers(Some(&path.with_extension("lock")))?;
        let prefix = format!("{key:0KEY_DIGITS$x}.");
        let partial = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(".partial")
            .tempfile_in(&self.folder)
            .map_err(failed)?;
        partial.as_file().lock_shared().map_err(failed)?;
        build(CacheWriter::new(partial.as_file(), self))?;
        // There is no sync: after a power cut, the checksums send a torn entry to be rebuilt.
        let file = partial.persist(&path).map_err(|error| failed(error.error))?;
        self.evict(|bytes| bytes > self.max_bytes)?;
        CacheFile::open(file, Some(path), true).ok_or_else(|| self.failed("a new file cannot be read back"))
    }
}

fn remove_if_unused(path: &Path) -> io::Result<bool> {
    let removed = File::open(path).and_then(|file| match file.try_lock() {
        Ok(()) => fs::remove_file(path).map(|()| true),
        Err(_) => Ok(false),
    });
    removed.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(false) } else { Err(error) })
}
