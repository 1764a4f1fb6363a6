//! Tells whether a query is the same as an earlier one, for the cache and for a loader's saved state.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::util::display::array_value_to_string;
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_128};

use super::{Query, QuerySpec};
use crate::error::Result;
use crate::source::{Table, TableOrigin};

/// What decides a query's rows and their order, apart from its text and its data. A loader's saved state is
/// refused if these differ, so each factor is left out for a query that it cannot affect.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct OrderFactors {
    /// This is a factor because prediction skips some filters.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub for_prediction: bool,
    /// The memory limit, if spilling can change the order of the rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<usize>,
    /// A hash of the batch lengths of the tables in memory, if those can change the order of the rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chunks: Option<String>,
    /// A hash of the learned values, if those can select or order rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fit: Option<String>,
    /// A hash of the values of the partition columns. They are in the names of folders, which the fingerprint
    /// of the data leaves out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<String>,
}

impl Query {
    /// The SQL as the user wrote it, after that of any query that this one was planned on.
    pub(crate) fn text(&self) -> &str {
        self.0.script.history.text.trim_end()
    }

    /// The tables that the query reads, after those that the statements before it read.
    pub(super) fn tables(&self) -> Vec<Arc<dyn Table>> {
        [&self.0.script.history.tables[..], &self.0.plan.lock().tables].concat()
    }

    /// The versions of those of its tables that have them.
    pub(crate) fn table_versions(&self) -> Vec<u64> {
        self.tables().iter().filter_map(|table| table.version()).collect()
    }

    /// The files that the query reads, as JSON for a copy of the query in another process on the same
    /// machine. Returns `None` if a path is not UTF-8.
    pub(crate) fn files(&self) -> Option<String> {
        serde_json::to_string(&self.0.script.catalog.registry.tables.lock().snapshot(true).ok()?).ok()
    }

    /// Whether the result depends on nothing but the SQL and its tables. With `random()` or `now()`, it does
    /// not.
    pub(crate) fn is_repeatable(&self) -> bool {
        !self.0.script.history.varies && self.0.plan.lock().is_repeatable()
    }

    /// A value that changes whenever the result may have. Returns `None` if a change could go unseen, as with
    /// a pipe, a table in memory or `random()`.
    pub(crate) fn cache_key(&self) -> Result<Option<Value>> {
        if !self.is_repeatable() {
            return Ok(None);
        }
        // Each field of the spec is in the key. For the first five, the key has what planning made of
        // them, so that two specs that mean the same thing share an entry.
        let QuerySpec { sql: _, tables: _, params: _, files: _, fit: _, for_prediction, memory_limit } =
            self.spec();
        let sql = &self.0.script.history.normal_text;
        let files: Option<Vec<String>> =
            self.tables().iter().map(|table| table.stamps()).collect::<Result<_>>()?;
        let fit = self.0.script.fitting.lock().identity();
        let memory_limit = memory_limit.filter(|_| self.has_fragile_order());
        Ok(files.map(|files| json!([sql, files, fit, for_prediction, memory_limit])))
    }

    pub(crate) fn has_fragile_order(&self) -> bool {
        self.0.script.history.has_fragile_order || self.0.plan.lock().has_fragile_order()
    }

    /// Whether the query calls `random()` or the like.
    pub(crate) fn is_volatile(&self) -> bool {
        self.0.plan.lock().is_volatile()
    }

    pub(crate) fn order_factors(&self) -> OrderFactors {
        let plan = self.0.plan.lock().clone();
        let is_fragile = self.has_fragile_order();
        let lengths = |table: &Arc<dyn Table>| match table.origin() {
            TableOrigin::Memory(_, batches) => batches.iter().map(RecordBatch::num_rows).collect(),
            TableOrigin::Files(_) => Vec::new(),
        };
        let lengths: Vec<usize> = self.tables().iter().flat_map(lengths).collect();
        let hash = |text: String| format!("{:016x}", xxh3_64(text.as_bytes()));
        let fitting = self.0.script.fitting.lock();
        let mut partitions = String::new();
        for table in self.tables() {
            for values in table.partitions().filter_map(|column| table.file_values(column)) {
                let texts = (0..values.len()).map(|file| array_value_to_string(&values, file).ok());
                partitions += &json!(texts.collect::<Vec<_>>()).to_string();
            }
        }
        OrderFactors {
            partitions: (!partitions.is_empty()).then(|| hash(partitions)),
            for_prediction: self.spec().for_prediction,
            memory_limit: self.spec().memory_limit.filter(|_| is_fragile),
            chunks: (is_fragile && !lengths.is_empty()).then(|| hash(json!(lengths).to_string())),
            fit: if plan.may_select_by_fit() { fitting.learned_values().map(hash) } else { None },
        }
    }

    /// A hash of the query's text and a hash of its data, in that order. Both stay the same when the data is
    /// copied elsewhere.
    pub(crate) fn fingerprints(&self) -> Result<(u128, u128)> {
        if self.0.data_fingerprint.get().is_none() {
            let mut hash = Xxh3Default::new();
            self.tables().iter().try_for_each(|table| table.origin().hash_content(&mut hash))?;
            self.0.data_fingerprint.get_or_init(|| hash.digest128());
        }
        let text = without_delta_versions(&self.0.script.history.normal_text);
        Ok((xxh3_128(text.as_bytes()), *self.0.data_fingerprint.wait()))
    }
}

/// `tokens`, each of which ends with a zero byte, with only the table in place of each call of `read_delta`.
///
/// A state records the versions apart from the text. So when a table has been written to since, the job can
/// still resume by naming the version that it had.
fn without_delta_versions(tokens: &str) -> Cow<'_, str> {
    static CALL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\x00read_delta\x00\((\x00[^\x00]+)(\x00,\x00version\x00=>\x00\d+)?\x00\)")
            .expect("it is valid")
    });
    CALL.replace_all(tokens, "$1")
}
