//! All that another machine needs to plan a query as this one has.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Engine, Query};
use crate::error::{Error, Result};
use crate::run::Warner;
use crate::scan::{Data, Origin, Snapshot};
use crate::sql::{Catalog, Fit, Fitting};

#[derive(Serialize, Deserialize)]
pub(crate) struct Recipe {
    sql: String,
    sources: Vec<(String, PathBuf)>,
    fit: String,
    memory_limit: Option<usize>,
    tables: Snapshot,
    schema: String,
}

impl Query {
    pub(crate) fn recipe(&self) -> Result<Recipe> {
        let script = &self.0.script;
        if script.history.scripts > 1 || script.fitting.lock().for_prediction {
            return Err(Error::setting("only a query from Session::sql can run on a cluster"));
        }
        for table in self.tables() {
            if let Origin::Memory(name, _) = table.origin() {
                return Err(Error::setting(format!(
                    "executors cannot read {name}, which is in memory. Export it first"
                )));
            }
        }
        let tables = script.catalog.tables.lock().snapshot(false)?;
        Ok(Recipe {
            sql: self.text().to_owned(),
            sources: self.sources(),
            fit: self.fit_for_copies().to_json(),
            memory_limit: script.catalog.memory_limit,
            tables,
            schema: self.schema().to_string(),
        })
    }
}

impl Recipe {
    /// The query gives no warnings: its runs report theirs, and planning's have been given.
    pub fn plan(self) -> Result<Query> {
        let bindings = self.sources.into_iter().map(|(name, path)| (name, Data::Path(path)));
        let catalog = Catalog::new(bindings.collect(), self.memory_limit)?;
        *catalog.tables.lock() = self.tables.restore()?;
        let (fitting, silent) =
            (Fitting::new(Some(Fit::from_json(&self.fit)?), false), Warner::new(std::sync::Arc::new(|_| ())));
        let query = Query::plan(Engine::new(None)?, catalog, fitting, silent, &self.sql)?;
        match query.schema().to_string() == self.schema {
            true => Ok(query),
            false => Err(Error::data("the query has other columns here than where it was started")),
        }
    }
}
