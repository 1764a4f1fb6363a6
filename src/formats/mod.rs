//! What the reader and the writer of a stored format have to agree on. Every later release must open
//! what an earlier one stored, and `tests/formats` has a file of each format and version.

pub(crate) mod export;
mod versioned;

pub(crate) use versioned::from_json;
