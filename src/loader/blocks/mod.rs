//! The block shuffle, which mixes rows from all over the input with no cache.
//!
//! # Terms
//!
//! - A *block* is a few thousand consecutive rows of a file. The `index` says where each block is, and how many
//!   rows the query gives for it.
//! - A *unit* is some consecutive blocks that are cheapest to read together, because they share dictionaries and
//!   pages: a Parquet row group. In CSV, each block is a unit.
//! - A *lane* is one of a fixed number of equal shares of an epoch. It is read from start to end, and the epoch
//!   takes a row from each lane in turn. So every batch has rows from as many places in the input as there are lanes.
//! - A *window* is a block or a few blocks of a lane, whose rows are permuted. The buffer is a window of each lane.
//!
//! # An epoch
//!
//! `lanes` puts the units in a seeded order, and cuts that sequence into the lanes. None of this depends on the
//! number of ranks. A rank takes the rows of some neighbouring lanes from each step, and so reads only those.
//!
//! `stream` runs the query once, on the blocks of the rank's windows in the order in which they will be needed.
//! Since the index has the count of each block, a row's number in that run tells which window it belongs to.
//!
//! Saved states count in this order, so nothing that decides it may change: neither the constants here nor the way
//! in which random numbers are drawn. `tests/formats` has a state and the rows that follow it.

mod index;
mod lanes;
mod stream;

pub(super) use index::BlockIndex;
pub(super) use stream::BlockStream;
