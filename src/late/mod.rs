//! *Late columns*: those that a loader computes when it gathers a batch, and not in the query's plan.
//!
//! Some columns are far larger than what they are made from, such as `history` and `image`, and some change
//! with each epoch, such as `negatives`. For those, a loader's plan gives only the *inputs*. Caches and
//! shuffles hold these *stored rows*, and a [`Recipe`](recipe::Recipe) for each late column turns them into
//! the batch.
//!
//! ```text
//! the query's row    features: history(t, 64)     label
//! the stored row     features: nothing            label    #late0: 1234
//! the base rows      ... t of row 1171, ..., t of row 1234 ...
//! ```
//!
//! The input of a window is one number: that of its own row among the *base rows*, which are the values of
//! the function's argument in the order of the `OVER` clause. They are held once, beside the stored rows.
//!
//! | File | What it does |
//! |---|---|
//! | `rewrite.rs` | the rule that goes through a physical plan, and decides which operators late columns can pass |
//! | `deferred.rs` | a plan with columns still to be computed, and how a filter or a projection applies to it |
//! | `window_calls.rs`, `window_operator.rs` | plan and run the operator that collects base rows, in place of DataFusion's window |
//! | `base_rows.rs`, `unfold.rs` | the base rows, and the copying of windows out of them |
//! | `recipe.rs` | what the loader gets, to make its batches with |

mod base_rows;
mod deferred;
mod recipe;
mod rewrite;
mod unfold;
mod window_calls;
mod window_operator;

pub(crate) use base_rows::BaseRows;
pub(crate) use recipe::{Keeping, LateColumns, LateRequest};
pub(crate) use rewrite::DeferColumns;
pub(crate) use unfold::Unfold;
