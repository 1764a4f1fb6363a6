//! What a tensor library must be able to do, so that a loader can deliver its batches through it.

use arrow::array::RecordBatch;
use colfeed_tensor::Region;

use crate::error::Result;
use crate::loader::{ColumnData, HostTensor};

/// The operations of one tensor library: libtorch in Rust, or torch in Python. A backend only carries them
/// out. It decides nothing, and keeps no batch's memory alive for a GPU.
///
/// GPUs are given by their CUDA numbers. No method may open a CUDA context on any GPU but the one that it is
/// given, whichever is current on the calling thread. [`Self::pin`] is called on the query's workers, and the
/// methods for events on any thread. All others are called on the consumer's thread.
#[expect(clippy::missing_errors_doc, reason = "each method fails only with its library's own error")]
pub trait Backend: Send + Sync + 'static {
    /// A tensor in main memory or on a GPU.
    type Tensor: Send;
    /// A CUDA stream, which is a queue of work that a GPU does in order.
    type Stream: Send + Sync;
    /// A CUDA event, which marks a point in a stream.
    type Event: Send + Sync;
    /// What the loader yields.
    type Batch: 'static;

    /// Allocates pinned (page-locked) memory through `gpu`. Every GPU can read it.
    fn pin(&self, gpu: usize, bytes: usize) -> Result<Region>;

    /// A CPU tensor over `host`, with no copy. Nothing else reads those bytes, so it may be written to.
    fn wrap(&self, host: HostTensor) -> Result<Self::Tensor>;

    /// Like [`Self::wrap`], for a tensor on `gpu` that is a view of pinned memory. `host` is not empty.
    fn map(&self, gpu: usize, host: HostTensor) -> Result<Self::Tensor>;

    /// Queues a copy of each of `hosts` to `gpu`, on a stream that is used for nothing else. The event marks
    /// the end of them all.
    fn start_copies(&self, gpu: usize, hosts: Vec<HostTensor>) -> Result<(Vec<Self::Tensor>, Self::Event)>;

    /// Makes this thread's stream on `gpu` wait for `copied`, and tells the GPU's allocator that this stream
    /// uses `tensors`. The thread itself does not wait.
    fn receive(&self, gpu: usize, tensors: &[Self::Tensor], copied: &Self::Event) -> Result<()>;

    /// This thread's stream on `gpu`.
    fn current_stream(&self, gpu: usize) -> Result<Self::Stream>;

    /// An event that marks the end of the work that is queued on `stream` now.
    fn record(&self, stream: &Self::Stream) -> Result<Self::Event>;

    /// Whether the GPU has reached `event`. With `wait`, the call blocks until it has.
    fn has_reached(&self, event: &Self::Event, wait: bool) -> Result<bool>;

    /// Copies `parts`, one after another, into a single tensor on `gpu` or in main memory, and waits until
    /// that is done. There is at least one part, and none may be written to.
    fn concatenate(&self, gpu: Option<usize>, parts: Vec<HostTensor>) -> Result<Self::Tensor>;

    /// `source[rows]`, for row numbers of any shape on the same device.
    fn select(&self, source: &Self::Tensor, rows: Self::Tensor) -> Result<Self::Tensor>;

    /// Puts a batch together. `arrow` has its names, its length, and the columns that are not tensors.
    fn batch(&self, arrow: RecordBatch, columns: Vec<ColumnData<Self::Tensor>>) -> Self::Batch;
}
