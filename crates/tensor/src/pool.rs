//! A pool of buffers for the elements of tensors.
//!
//! Buffers are reused, because faulting in fresh pages costs as much as parsing. Their memory comes from
//! the heap, or from an [`Allocator`], such as one of pinned memory for a GPU.
//!
//! [`OutputPool::buffer`] lends a [`Region`] of memory as an [`OutputBuffer`], which is written and then
//! frozen into an Arrow buffer with no copy. The loan is a `Lease`, which ends when the last slice of
//! that buffer is dropped.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_buffer::{ArrowNativeType, Buffer, MutableBuffer, ScalarBuffer};
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// The most memory that a pool keeps for reuse. It is enough for every chunk that a scan has in flight, and
/// small beside a shuffle window.
const MAX_IDLE_BYTES: usize = 32 << 20;
/// It may keep this many buffers whatever their size, since that many batches are in flight at a time.
const MIN_IDLE_BUFFERS: usize = 4;

/// A stretch of memory, and the value whose drop frees it.
pub struct Region {
    start: NonNull<u8>,
    bytes: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: a region is plain memory with a `Send + Sync` owner. It is written only through the one
// `OutputBuffer` that holds it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Sets the bytes to zero, because a slice over uninitialised memory is undefined behaviour.
    ///
    /// # Safety
    /// `start` must be aligned to 8, and valid for reads and writes of `bytes` bytes by the
    /// holder alone until `owner` is dropped.
    pub unsafe fn new(start: NonNull<u8>, bytes: usize, owner: impl Any + Send + Sync) -> Self {
        // SAFETY: the caller promises that these bytes can be written.
        unsafe { start.write_bytes(0, bytes) };
        // SAFETY: they are initialised now, and the caller promises the rest.
        unsafe { Self::initialised(start, bytes, owner) }
    }

    /// Leaves the bytes as they are.
    ///
    /// # Safety
    /// As for [`Self::new`], and the bytes must be initialised.
    pub unsafe fn initialised(start: NonNull<u8>, bytes: usize, owner: impl Any + Send + Sync) -> Self {
        Self { start, bytes, _owner: Box::new(owner) }
    }

    pub fn on_heap(bytes: usize) -> Self {
        let mut buffer = MutableBuffer::from_len_zeroed(bytes);
        let start = NonNull::from(buffer.as_slice_mut()).cast();
        // Arrow aligns its buffers to at least 32, and moving one does not move its bytes.
        Self { start, bytes, _owner: Box::new(buffer) }
    }
}

/// Returns a region of at least the given number of bytes, or a message that says why it cannot.
pub type Allocator = Arc<dyn Fn(usize) -> Result<Region, String> + Send + Sync>;

/// Hands out buffers, and can tell which Arrow buffers are its own. Clones share one pool. The default pool
/// allocates on the heap.
#[derive(Clone, Default)]
pub struct OutputPool {
    allocator: Option<Allocator>,
    /// Whether it leaves `state` alone. See [`Self::lock_free`].
    is_lock_free: bool,
    /// How many bytes it keeps for reuse beyond `MAX_IDLE_BYTES`.
    extra_idle_bytes: usize,
    state: Arc<Mutex<PoolState>>,
}

#[derive(Default)]
struct PoolState {
    /// The regions that are ready for reuse, by size.
    idle: HashMap<usize, Vec<Region>>,
    idle_bytes: usize,
    /// The size of each region on loan, by its start address.
    lent: BTreeMap<usize, usize>,
}

/// A region on loan. The Arrow buffers over the region share its lease, and dropping the last of them
/// returns the region to the pool.
struct Lease {
    region: Option<Region>,
    pool: OutputPool,
}

// A panic cannot leave a lease half-changed: only its drop changes it.
impl RefUnwindSafe for Lease {}

impl Lease {
    fn region(&self) -> &Region {
        self.region.as_ref().expect("taken only on drop")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(region) = self.region.take().filter(|_| !self.pool.is_lock_free) else {
            return;
        };
        let mut state = self.pool.state.lock();
        state.lent.remove(&region.start.addr().get());
        let max_idle_bytes =
            MAX_IDLE_BYTES.max(MIN_IDLE_BUFFERS * region.bytes).saturating_add(self.pool.extra_idle_bytes);
        if state.idle_bytes + region.bytes <= max_idle_bytes {
            state.idle_bytes += region.bytes;
            state.idle.entry(region.bytes).or_default().push(region);
        }
    }
}

impl OutputPool {
    /// A pool that keeps the allocator's regions for reuse.
    pub fn reusing(allocator: Allocator) -> Self {
        Self { allocator: Some(allocator), ..Self::default() }
    }

    /// A pool that allocates on the heap and remembers nothing. It takes no lock, so a forked child can use it
    /// whatever the parent's threads were doing.
    pub fn lock_free() -> Self {
        Self { is_lock_free: true, ..Self::default() }
    }

    /// Makes the pool keep `bytes` more for reuse than a pool usually does.
    #[must_use]
    pub fn keeping(self, bytes: usize) -> Self {
        Self { extra_idle_bytes: bytes, ..self }
    }

    /// A buffer of this pool that holds `values`.
    pub fn filled<T: ArrowNativeType>(&self, values: impl ExactSizeIterator<Item = T>) -> Result<Buffer> {
        let len = values.len();
        let mut block = self.buffer(len)?;
        block.iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
        Ok(block.freeze(len).into_inner())
    }

    /// A buffer with room for `len` values. It is not cleared, and may hold what its last user left there.
    pub fn buffer<T: ArrowNativeType>(&self, len: usize) -> Result<OutputBuffer<T>> {
        const { assert!(align_of::<T>() <= 8) };
        let bytes = size_class(len * size_of::<T>());
        if self.is_lock_free {
            let lease = Arc::new(Lease { region: Some(Region::on_heap(bytes)), pool: self.clone() });
            return Ok(OutputBuffer { lease, len, values: PhantomData });
        }
        let region = match (self.reuse(bytes), &self.allocator) {
            (Some(region), _) => region,
            (None, Some(allocate)) => allocate(bytes).map_err(Error::Allocation)?,
            (None, None) => Region::on_heap(bytes),
        };
        assert!(region.bytes / size_of::<T>() >= len);
        let address = region.start.addr().get();
        let lease = Arc::new(Lease { region: Some(region), pool: self.clone() });
        self.state.lock().lent.insert(address, bytes);
        Ok(OutputBuffer { lease, len, values: PhantomData })
    }

    fn reuse(&self, bytes: usize) -> Option<Region> {
        let mut state = self.state.lock();
        let region = state.idle.get_mut(&bytes)?.pop()?;
        state.idle_bytes -= bytes;
        Some(region)
    }

    /// Whether `buffer`'s memory came from this pool.
    pub fn owns(&self, buffer: &Buffer) -> bool {
        let address = buffer.as_ptr().addr();
        let state = self.state.lock();
        state.lent.range(..=address).next_back().is_some_and(|(start, bytes)| address < start + bytes)
    }
}

/// Rounds a size up to one of four sizes for each power of two, so that chunks of about one size share
/// buffers.
fn size_class(bytes: usize) -> usize {
    let bytes = bytes.max(64);
    bytes.next_multiple_of(bytes.next_power_of_two() / 8)
}

/// A buffer that is still being written.
pub struct OutputBuffer<T> {
    lease: Arc<Lease>,
    len: usize,
    values: PhantomData<T>,
}

impl<T: ArrowNativeType> OutputBuffer<T> {
    /// The first `len` values, as an Arrow buffer over the same memory.
    pub fn freeze(self, len: usize) -> ScalarBuffer<T> {
        let bytes = size_of_val(&self[..len]);
        let start = self.lease.region().start;
        // SAFETY: the slice above shows that `bytes` is in bounds, the buffer keeps the lease
        // alive, and the only way to write to the region ends with `self`.
        unsafe { Buffer::from_custom_allocation(start, bytes, self.lease) }.into()
    }
}

impl<T: ArrowNativeType> Deref for OutputBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `OutputPool::buffer` checked size and alignment, and any bits are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.lease.region().start.cast().as_ptr(), self.len) }
    }
}

impl<T: ArrowNativeType> DerefMut for OutputBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let start = self.lease.region().start.cast();
        // SAFETY: as for `deref`, and no buffer over this region exists before `freeze`.
        unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_never_shows_what_its_allocator_left_there() {
        let pool = OutputPool::reusing(Arc::new(|bytes| {
            let mut used_before = vec![u64::MAX; bytes.div_ceil(8)];
            let start = NonNull::from(&mut used_before[..]).cast();
            // SAFETY: the vector is aligned to 8 and long enough, and only the region has it.
            Ok(unsafe { Region::new(start, bytes, used_before) })
        }));
        assert_eq!(pool.buffer::<u64>(100).unwrap()[..], [0; 100]);
    }

    #[test]
    fn memory_is_reused_only_after_its_last_slice_is_dropped() {
        let pool = OutputPool::default();
        let whole = pool.buffer::<f32>(1000).unwrap().freeze(1000);
        let address = whole.as_ptr();
        let tail = whole.slice(990, 10);
        drop(whole);
        assert!(pool.owns(tail.inner()));
        let other = pool.buffer::<f32>(1000).unwrap();
        assert_ne!(other.as_ptr(), address);
        drop(tail);
        assert_eq!(pool.buffer::<f32>(1000).unwrap().as_ptr(), address);
        assert!(!pool.owns(&Buffer::from_vec(vec![1u8])));
    }
}
