//! A stable sort that runs on all the workers, for the windows of `history` and `future` and for `ASOF JOIN`.
//!
//! DataFusion's own sort runs on one thread here, and leaves tied rows in an order that depends on where its
//! batches end.
//!
//! | File | What it does |
//! |---|---|
//! | `codes.rs` | turns keys into integers that have the same order |
//! | `order.rs` | sorts the numbers of rows by their keys |
//! | `rows.rs` | copies the rows into that order |
//! | `operator.rs` | the operator that does all this |
//! | `spilling.rs` | makes DataFusion's sort stable, for use under a memory limit |
//! | `share.rs` | gives one such sort a fixed share of that limit |

mod codes;
mod operator;
mod order;
mod rows;
mod share;
mod spilling;

pub(crate) use codes::{codes_of, has_codes};
pub(crate) use operator::{StableSortExec, Ties};
pub(crate) use order::{SortKey, sorted_order};
pub(crate) use share::sorted_within;
pub(crate) use spilling::{by_column, mapped, numbered};
