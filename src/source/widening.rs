//! How a scan asks for its query to be planned again, when a late value needs a wider type than was guessed.

use std::fmt;

use crate::error::Result;
use crate::exec::RunContext;

type Widen = dyn Fn(&RunContext) -> Result<bool> + Send + Sync;

/// The source of the error for a value that its column's guessed type cannot hold.
#[derive(thiserror::Error)]
#[error("the type that was guessed for column {column} is too narrow")]
pub(crate) struct TypeTooNarrow {
    column: String,
    widen: Box<Widen>,
}

impl TypeTooNarrow {
    /// `widen` does what [`Self::widen`] promises.
    pub(super) fn new(
        column: &str,
        widen: impl Fn(&RunContext) -> Result<bool> + Send + Sync + 'static,
    ) -> Self {
        Self { column: column.to_owned(), widen: Box::new(widen) }
    }

    /// Adds the value to what is known of its column. Returns whether the next plan will have another type.
    pub fn widen(&self, run: &RunContext) -> Result<bool> {
        (self.widen)(run)
    }
}

impl fmt::Debug for TypeTooNarrow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
