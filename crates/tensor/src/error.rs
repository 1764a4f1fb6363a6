//! What can go wrong while a tensor is made.

use arrow_schema::ArrowError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of Arrow or of an allocator. A bad cell is not one of these: see [`crate::RowNote`].
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Arrow(#[from] ArrowError),
    /// A pool's [`crate::Allocator`] had no memory to give. The text is the allocator's own.
    #[error("{0}")]
    Allocation(String),
}
