//! The disk cache: a folder of parsed query results that processes share.
//!
//! An *entry* is one result, and its key is a hash of all that decides that result. It has up to three files:
//!
//! - `KEY.arrows` holds the rows. Each loader that uses it holds a shared lock on it, which prevents
//!   eviction.
//! - `KEY.lock` is locked by the process that is opening or building the entry, so that only one builds it.
//!   Its modification time is the entry's last use.
//! - `KEY.RANDOM.partial` is the entry while it is being written. It is renamed when it is complete.
//!
//! The folder also has the fits of the entries' queries, under keys of their own: see `query/fit_cache.rs`.
//!
//! The operating system releases the locks of a process that is killed, so a lock is never left stale.

mod base_rows;
mod file;
mod mapping;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use indicatif::HumanBytes;

pub(super) use base_rows::{read_base_rows, write_base_rows};
pub(super) use file::{CacheContents, CacheFile, CacheWriter, FORMAT_VERSION};

use crate::error::{BoxedError, Error, Result};
use crate::exec::cancel;
use crate::query::{FIT_EXTENSION, default_cache_folder};

const DEFAULT_MAX_BYTES: u64 = 50_000_000_000;
/// The free space that a build leaves on the disk, for other programs.
const RESERVED_BYTES: u64 = 32 << 20;
/// A key is 128 bits, written in hexadecimal.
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
    /// The entry's file.
    pub path: PathBuf,
    /// The size of that file.
    pub bytes: u64,
    /// When a loader last opened it.
    pub last_used: SystemTime,
    /// Whether a loader has it open now.
    pub in_use: bool,
    /// The number of rows and the query's text, or `None` if the entry is damaged or of another format
    /// version.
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
    /// [`Setting`](crate::ErrorKind::Setting) if there is no home folder, or `COLFEED_CACHE_SIZE` is not a
    /// size.
    pub fn from_env() -> Result<Self> {
        let folder = default_cache_folder();
        let cache = Self::new(
            folder.ok_or_else(|| Error::setting("there is no home folder. Set COLFEED_CACHE_DIR"))?,
        );
        let Some(size) = std::env::var_os("COLFEED_CACHE_SIZE").filter(|size| !size.is_empty()) else {
            return Ok(cache);
        };
        let bytes = parse_size::parse_size(size.as_encoded_bytes());
        let wrong = |_| {
            Error::setting(format!("COLFEED_CACHE_SIZE must be a size such as 20GB, not {}", size.display()))
        };
        Ok(cache.max_bytes(bytes.map_err(wrong)?))
    }

    /// Sets the cache's size limit. When a new entry takes the cache past it, the least recently used entries
    /// are removed. An entry that is in use is never removed.
    #[must_use]
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// The folder that holds the entries.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The entries, with the least recently used first.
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
                // An exclusive lock can be taken only if no loader holds a shared one.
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

    /// Removes every entry that is not in use, and returns the entries that it removed.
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
        self.remove_leftovers(None)?;
        self.remove_unused_fits()?;
        Ok(removed)
    }

    /// Whether an entry could be added. It makes the folder if there is none.
    pub(super) fn is_writable(&self) -> bool {
        fs::create_dir_all(&self.folder).and_then(|()| tempfile::tempfile_in(&self.folder)).is_ok()
            && self.make_room(0).is_ok()
    }

    /// An I/O error that names the cache's folder, and says how to do without it.
    fn failed(&self, cause: impl Into<BoxedError>) -> Error {
        let cause = cause.into();
        let fix = "Move the cache with COLFEED_CACHE_DIR, or use the cache mode memory";
        Error::io_message(format!("the cache in {}", self.folder.display()), format!("{cause}. {fix}"))
            .caused_by(cause)
    }

    /// The cache's files with this extension. The folder may hold other files, so only names that start with
    /// a key count.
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

    /// Removes the partial files of builds that were killed, and the lock files of entries that are gone.
    /// `held_lock` is the lock file that the caller has locked, if any.
    fn remove_leftovers(&self, held_lock: Option<&Path>) -> Result<()> {
        let is_orphan =
            |lock: &PathBuf| Some(&**lock) != held_lock && !lock.with_extension("arrows").exists();
        for path in
            self.files("partial")?.into_iter().chain(self.files("lock")?.into_iter().filter(is_orphan))
        {
            let lock_path =
                path.with_file_name(path.file_prefix().unwrap_or_default()).with_extension("lock");
            let lock = File::open(&lock_path);
            // The file is left over unless another process holds its key's lock. `lock` stays open, and so
            // locked, until the file is removed.
            if Some(&*lock_path) == held_lock || lock.as_ref().map_or(true, |lock| lock.try_lock().is_ok()) {
                // A failure is harmless: another process may have removed the file first, or another user may
                // own it.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    /// Removes the fits that no entry names.
    fn remove_unused_fits(&self) -> Result<()> {
        // A fit is written after its entry, so one that is listed first cannot be ahead of the entries.
        let mut unused = self.files(FIT_EXTENSION)?;
        for entry in if unused.is_empty() { Vec::new() } else { self.files("arrows")? } {
            let named = File::open(entry).ok().and_then(|file| file::read_contents(&file)?.fit_file);
            unused.retain(|fit| named.as_ref().is_none_or(|name| !fit.ends_with(name)));
        }
        for fit in unused {
            // As for other leftovers, a failure is harmless.
            let _ = fs::remove_file(fit);
        }
        Ok(())
    }

    /// Removes unused entries, least recently used first, while `too_full` returns true. It is given the
    /// total size of the entries that remain.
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

    /// Makes sure that the disk has room for `bytes` more, or fails. Unused entries are evicted only if that
    /// would free enough.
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

    /// Opens the entry for `key`, and first calls `build` to write it if there is no valid one. If another
    /// process is building it, this waits.
    ///
    /// With no key, the entry is a temporary file that no other loader can find.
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
        // Record this use. Only the file's owner may set its time, and for other users the entry merely looks
        // older than it is.
        let _ = lock.set_modified(SystemTime::now());
        // Poll rather than block, so that the wait can be cancelled.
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
        // The file is not synced to disk. If a power cut tears it, its checksums fail and it is rebuilt.
        let file = partial.persist(&path).map_err(|error| failed(error.error))?;
        self.evict(|bytes| bytes > self.max_bytes)?;
        self.remove_unused_fits()?;
        CacheFile::open(file, Some(path), true).ok_or_else(|| self.failed("a new file cannot be read back"))
    }
}

/// Removes an entry unless a loader has it open, and returns whether this call removed it.
fn remove_if_unused(path: &Path) -> io::Result<bool> {
    let removed = File::open(path).and_then(|file| match file.try_lock() {
        Ok(()) => fs::remove_file(path).map(|()| true),
        Err(_) => Ok(false),
    });
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        other => other,
    }
}
