//! What makes a query the same as an earlier one, for caches and saved states.

use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::Query;
use crate::error::Result;
use crate::scan::Table;

impl Query {
    pub(crate) fn text(&self) -> &str {
        self.0.script.history.text.trim_end()
    }

    pub(super) fn tables(&self) -> Vec<Arc<dyn Table>> {
        [&self.0.script.history.tables[..], &self.0.plan.lock().tables].concat()
    }

    /// `None` if a path is not UTF-8.
    pub(crate) fn files(&self) -> Option<String> {
        serde_json::to_string(&self.0.script.catalog.tables.lock().snapshot(true).ok()?).ok()
    }

    pub(crate) fn is_repeatable(&self) -> bool {
        !self.0.script.history.varies && self.0.plan.lock().is_repeatable()
    }

    /// Text that changes whenever the result may have, or `None` if nothing can tell.
    pub(crate) fn cache_key(&self) -> Result<Option<String>> {
        let history = &self.0.script.history;
        if !self.is_repeatable() {
            return Ok(None);
        }
        let stamps =
            self.tables().iter().map(|table| table.origin().stamps()).collect::<Result<Option<Vec<_>>>>()?;
        Ok(stamps.map(|stamps| format!("{} {stamps:?} {}", history.normal_text, self.fit().to_json())))
    }

    /// Hashes of the query and of its data, which stay the same when the data is copied elsewhere.
    pub(crate) fn fingerprints(&self) -> Result<(u128, u128)> {
        if self.0.data_fingerprint.get().is_none() {
            let mut hash = Xxh3Default::new();
            self.tables().iter().try_for_each(|table| table.origin().hash_content(&mut hash))?;
            self.0.data_fingerprint.get_or_init(|| hash.digest128());
        }
        Ok((xxh3_128(self.0.script.history.normal_text.as_bytes()), *self.0.data_fingerprint.wait()))
    }
}
