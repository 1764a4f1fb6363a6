//! What the reader and the writer of a stored format have to agree on. Every later release must open
//! what an earlier one stored, and `tests/formats` has a file of each format and version. The
//! disk cache is the exception, because each release builds its own.

pub(crate) mod export;
mod versioned;

pub(crate) use versioned::{from_json, load, save};
