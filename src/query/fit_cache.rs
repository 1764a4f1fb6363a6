//! Keeps what a query has learned beside its rows in the disk cache, so that a process which finds those rows
//! there does not scan the input to fit the query first.
//!
//! A file `KEY.fit` has a checksum in hexadecimal, a line feed, and the learned values as JSON. Its key is a hash
//! of all that decides those values. A file that is missing or damaged only means that the query is fitted.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::Query;
use super::script::Script;
use crate::error::Result;
use crate::sql::Plan;

pub(crate) const FIT_EXTENSION: &str = "fit";

/// The folder of the disk cache, unless the user names another: `COLFEED_CACHE_DIR`, or one in the user's own.
pub(crate) fn default_cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("COLFEED_CACHE_DIR").filter(|folder| !folder.is_empty());
    named.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("colfeed")))
}

/// Where a query's learned values came from, if another process could use them in place of its own fit.
#[derive(PartialEq)]
pub(super) enum FitOrigin {
    Data,
    Cache,
}

fn checksum(json: &str) -> String {
    format!("{:016x}", xxh3_64(json.as_bytes()))
}

impl Script {
    /// The name of the fit's file, or `None` if the input could change unseen.
    fn fit_file_name(&self, plan: &Plan) -> Result<Option<String>> {
        if self.history.varies || !plan.is_repeatable() || plan.has_images() {
            return Ok(None);
        }
        let tables = self.history.tables.iter().chain(&plan.tables);
        let files: Option<Vec<String>> = tables.map(|table| table.stamps()).collect::<Result<_>>()?;
        Ok(files.map(|files| {
            let key = json!([
                env!("CARGO_PKG_VERSION"),
                self.history.normal_text,
                files,
                self.catalog.memory_limit
            ]);
            format!("{:032x}.{FIT_EXTENSION}", xxh3_128(key.to_string().as_bytes()))
        }))
    }

    /// Takes the learned values from `folder`, and returns whether they were there.
    pub(super) fn adopt_cached_fit(&self, plan: &Plan, folder: &Path) -> Result<bool> {
        if !folder.is_dir() {
            return Ok(false);
        }
        let text = self.fit_file_name(plan)?.and_then(|name| std::fs::read_to_string(folder.join(name)).ok());
        let whole = text
            .as_deref()
            .and_then(|text| text.split_once('\n'))
            .filter(|(sum, json)| *sum == checksum(json));
        Ok(whole.is_some_and(|(_, json)| self.fitting.lock().adopt(json)))
    }
}

impl Query {
    /// The name of the file in which [`Self::cache_fit`] keeps the fit, or `None` if there is none to keep.
    pub(crate) fn fit_file_name(&self) -> Result<Option<String>> {
        let script = &self.0.script;
        let plan = self.0.plan.lock().clone();
        if script.fit_origin.get().is_some() { script.fit_file_name(&plan) } else { Ok(None) }
    }

    /// Writes the fit to `path`. If that fails, the next process only has to fit the query itself.
    pub(crate) fn cache_fit(&self, path: &Path) {
        let script = &self.0.script;
        if !(script.fit_origin.get() == Some(&FitOrigin::Cache) && path.exists())
            && let Some(json) = script.fitting.lock().learned_values()
        {
            let _ = crate::atomic::write_whole(path, true, |mut file| {
                file.write_all(format!("{}\n{json}", checksum(&json)).as_bytes())
            });
        }
    }
}
