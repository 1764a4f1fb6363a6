//! What every other part of colfeed needs in order to talk to the user: finding a column by the name
//! that was typed, saying where in a file something is, and wording a message.
//!
//! This crate is a part of `colfeed`, and has no stable API of its own.

mod location;
mod names;
mod wording;

pub use location::Location;
pub use names::{as_sql, distinct_names, find_name, is_named_like_id, suggestion};
pub use wording::{counted, excerpt, listed, shorten, sql_list, sql_text, types_option};
