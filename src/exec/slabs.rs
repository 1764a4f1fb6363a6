//! Pools that cut their buffers from *slabs*, which are large mappings of memory or of temporary files.

use std::io;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use colfeed_tensor::{OutputPool, Region};
use memmap2::{MmapOptions, MmapRaw};

const HUGE_PAGE_BYTES: usize = 2 << 20;
const SLAB_BYTES: usize = 8 << 20;
/// Each file is a mapping, of which a process may have some 65,000.
const FILE_SLAB_BYTES: usize = 32 << 20;
/// Each buffer starts on a cache line.
const ALIGNMENT: usize = 64;

/// Memory that is handed out from its start on, and unmapped when the last of its buffers is dropped.
struct Slab {
    map: Arc<MmapRaw>,
    /// The offset of the first byte that has not been handed out.
    next: usize,
}

impl Slab {
    fn of_huge_pages(bytes: usize) -> Result<Self, String> {
        let map =
            MmapOptions::new().len(bytes.next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES).map_anon();
        let map = MmapRaw::from(map.map_err(|cause| format!("cannot allocate {bytes} bytes: {cause}"))?);
        // The advice fails only where there are no huge pages.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { next: map.as_ptr().align_offset(HUGE_PAGE_BYTES), map: Arc::new(map) })
    }

    fn of_file(bytes: usize, folder: &Path) -> io::Result<Self> {
        let file = tempfile::tempfile_in(folder)?;
        // The disk space is taken now, because a write to a mapping that finds none kills the process.
        fs4::fs_std::FileExt::allocate(&file, bytes.max(FILE_SLAB_BYTES).next_multiple_of(ALIGNMENT) as u64)?;
        Ok(Self { next: 0, map: Arc::new(MmapRaw::map_raw(&file)?) })
    }

    /// Sets `bytes` aside, if there is room.
    fn reserve(&mut self, bytes: usize) -> Option<Region> {
        let start = NonNull::new(self.map.as_mut_ptr().wrapping_add(self.next))?;
        self.next =
            Some(self.next + bytes.next_multiple_of(ALIGNMENT)).filter(|end| *end <= self.map.len())?;
        // SAFETY: the bytes lie within the mapping, which the region's owner keeps. They are aligned, no
        // other region gets them, and a new mapping starts as zeros. No other program can reach a file that
        // has no name.
        Some(unsafe { Region::initialised(start, bytes, self.map.clone()) })
    }
}

/// A pool for many buffers of moderate size that together far outgrow the CPU's cache, such as a shuffle's
/// rows. It keeps about `idle_bytes` for reuse.
///
/// On pages of 4 KiB, the first touch of each page is a fault, and most later ones miss the CPU's table of
/// addresses. In a virtual machine that can cost more than the work on the data. So Linux is asked to back
/// the slabs with pages of 2 MiB. If it does not, they are ordinary memory.
pub(crate) fn huge_page_pool(idle_bytes: usize) -> OutputPool {
    pool_of(|bytes| Slab::of_huge_pages(bytes.max(SLAB_BYTES))).keeping(idle_bytes)
}

/// The pool for batches in main memory. A large buffer gets huge pages of its own, as one of numpy's does.
pub(crate) fn batch_pool() -> OutputPool {
    OutputPool::reusing(Arc::new(|bytes| match bytes < 2 * HUGE_PAGE_BYTES {
        true => Ok(Region::on_heap(bytes)),
        false => Ok(Slab::of_huge_pages(bytes)?.reserve(bytes).expect("a new slab has room")),
    }))
}

/// A pool whose buffers are in unnamed files in `folder`, so that together they may be larger than the
/// memory.
pub(crate) fn file_backed_pool(folder: PathBuf) -> OutputPool {
    pool_of(move |bytes| {
        Slab::of_file(bytes, &folder)
            .map_err(|cause| format!("cannot write to {}: {cause}", folder.display()))
    })
}

fn pool_of(new_slab: impl Fn(usize) -> Result<Slab, String> + Send + Sync + 'static) -> OutputPool {
    let slab: Mutex<Option<Slab>> = Mutex::default();
    let allocate = move |bytes: usize| {
        let mut slab = slab.lock().unwrap_or_else(PoisonError::into_inner);
        match slab.as_mut().and_then(|slab| slab.reserve(bytes)) {
            Some(region) => Ok(region),
            None => Ok(slab.insert(new_slab(bytes)?).reserve(bytes).expect("a new slab has room")),
        }
    };
    OutputPool::reusing(Arc::new(allocate))
}
