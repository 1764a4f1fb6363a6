//! The description that a query is planned from, which holds everything that decides its result.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::script::Script;
use super::{Query, Session};
use crate::error::Result;
use crate::exec::{Engine, RunContext, WarningSink};
use crate::features::fit::{Fit, FitState};
use crate::source::{FileSnapshot, TableData, TableRegistry};
use crate::sql::{Catalog, Parameters};

/// All that a process needs to plan a query. Two processes with the same spec and the same files get the
/// same rows, unless the SQL calls `random()` or the like.
///
/// Every query is planned from a spec: a [`crate::Session`] collects one, Python builds one from its
/// arguments, a cluster sends one to the executors, and a checkpoint rebuilds one for prediction. The code
/// that makes the cache key or copies a spec names each field, so a new field does not compile until all of
/// that code has dealt with it.
///
/// Settings that cannot change a result, such as the number of threads, are not in the spec.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QuerySpec {
    /// One query, or several statements with the query last.
    pub sql: String,
    /// What each table name is bound to. A name may also be a path that is quoted in the SQL.
    pub tables: Vec<(String, TableData)>,
    /// The value of each `$name`.
    pub params: Parameters,
    /// The files that another process found behind the same paths. If this is `None`, the paths are listed
    /// afresh.
    pub files: Option<FileSnapshot>,
    /// The learned values for the fitted functions to use. If this is `None`, they are fitted on the data.
    #[serde(with = "fit_as_json")]
    pub fit: Option<Fit>,
    /// Whether the SQL is a training query that is to give new rows to score.
    pub for_prediction: bool,
    /// The bytes that sorts, joins and aggregates may take. Spilling changes the order of their rows.
    pub memory_limit: Option<usize>,
}

impl QuerySpec {
    /// Binds `name` to `data`, in place of anything that it was bound to before.
    pub(crate) fn bind(&mut self, name: &str, data: TableData) {
        self.tables.retain(|(known, _)| known != name);
        self.tables.push((name.to_owned(), data));
    }

    /// Plans the query, and fits its functions unless it has a fit.
    pub(super) fn plan(self, session: &Session) -> Result<Query> {
        let (spec, engine) = (Arc::new(self), Engine::new(session.threads)?);
        let warning_sink = Arc::new(WarningSink::new(session.on_warning.clone()));
        let run = RunContext::new(&engine.workers);
        let script = || spec.script(session, &run);
        Query::of_script(spec.clone(), &engine, warning_sink, session.fit_cache.as_deref(), &run, script)
    }

    /// Parses the SQL, and runs every statement but the last.
    pub(super) async fn script(&self, session: &Session, run: &RunContext) -> Result<Script> {
        let Self { sql, tables, params, files, fit, for_prediction, memory_limit } = self;
        let listed = files.clone().map(FileSnapshot::restore).transpose()?.unwrap_or_default();
        let catalog = Catalog::new(
            TableRegistry::new(tables.clone(), listed, run.workers.clone()),
            params.clone(),
            *memory_limit,
            session.max_batch_rows,
            session.progress.clone(),
        )?;
        Script::start(Arc::new(catalog), FitState::new(fit.clone(), *for_prediction), sql, run).await
    }
}

#[cfg(feature = "cluster")]
impl Query {
    /// The spec with which another machine plans this query as this one has. It holds all that planning
    /// has found out: the files, their columns' types and the fit.
    pub(crate) fn spec_for_executors(&self) -> Result<QuerySpec> {
        use crate::error::Error;
        use crate::source::TableOrigin;

        let (spec, script) = (self.spec(), &self.0.script);
        if script.history.scripts > 1 || spec.for_prediction {
            return Err(Error::setting("only a query from Session::sql can run on a cluster"));
        }
        for table in self.tables() {
            if let TableOrigin::Memory(name, _) = table.origin() {
                return Err(Error::setting(format!(
                    "executors cannot read {name}, which is in memory, as a list from read_files is too. \
                     Export it without the cluster first, and name that export in the query"
                )));
            }
        }
        let files = script.catalog.registry.tables.lock().snapshot(false)?;
        Ok(QuerySpec {
            sql: spec.sql.clone(),
            tables: self.sources().into_iter().map(|(name, path)| (name, TableData::Path(path))).collect(),
            params: spec.params.clone(),
            files: Some(files),
            fit: Some(self.fit_for_copies()),
            for_prediction: spec.for_prediction,
            memory_limit: spec.memory_limit,
        })
    }
}

/// A fit travels as the text of [`Fit::to_json`], so that it has only one stored form.
mod fit_as_json {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Fit;

    pub fn serialize<S: Serializer>(fit: &Option<Fit>, serializer: S) -> Result<S::Ok, S::Error> {
        fit.as_ref().map(Fit::to_json).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Fit>, D::Error> {
        let json = Option::<String>::deserialize(deserializer)?;
        json.map(|json| Fit::from_json(&json).map_err(D::Error::custom)).transpose()
    }
}
