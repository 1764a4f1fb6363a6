//! Makes a transform from a training query.

use std::path::Path;
use std::sync::Arc;

use colfeed_common::listed;

use super::Transform;
use super::saved::{
    ArrowText, FORMAT_VERSION, SavedScan, SavedTable, SavedTransform, SavedWidth, ScanSource, content_of,
};
use crate::analysis::scans_in;
use crate::error::{Error, Result};
use crate::features::fit::ScanInput;
use crate::loader::Loader;
use crate::query::{Query, Session, Training};
use crate::source::{ScanTable, Table, TableData, anchored, is_name_of};

/// Collects the settings of a [`Transform`]. Made by [`Query::transform`] or [`Loader::transform`].
#[must_use]
pub struct TransformBuilder {
    query: Query,
    table: Option<String>,
    filters: bool,
}

impl Query {
    /// Starts a transform that gives new rows this query's features.
    pub fn transform(&self) -> TransformBuilder {
        TransformBuilder { query: self.clone(), table: None, filters: true }
    }
}

impl<B: 'static> Loader<B> {
    /// Starts a transform that gives new rows this loader's features.
    pub fn transform(&self) -> TransformBuilder {
        self.query().transform()
    }
}

impl TransformBuilder {
    /// The table whose rows the transform is given, by its name or its path in the query. The default is the
    /// first in `FROM`, unless a larger one has the label and is needed for the features too.
    pub fn table(mut self, name: &str) -> Self {
        self.table = Some(name.to_owned());
        self
    }

    /// Whether conditions in `WHERE` apply to the given rows, as they do by default. Those on a label, a split or
    /// a weight never do.
    pub fn filters(mut self, filters: bool) -> Self {
        self.filters = filters;
        self
    }

    /// Plans the transform, and loads the tables that it joins. It may run the query once, as [`Query::fit`] does.
    ///
    /// # Errors
    ///
    /// As for [`Query::collect`], and [`Sql`](crate::ErrorKind::Sql) if the query's rows come from no table that
    /// new rows could take the place of.
    pub fn build(self) -> Result<Transform> {
        let mut session = Session::new().threads(self.query.thread_pool().current_num_threads());
        session.on_warning = self.query.warning_handler();
        Transform::of(self.saved(&session)?, &session)
    }

    fn saved(&self, session: &Session) -> Result<SavedTransform> {
        let Training { fit, plan, scans, read_before, mut list_widths } = self.query.training()?;
        let is_allowed = |scan: &ScanTable| {
            let is_meant = |typed| {
                scans.iter().any(|input| input.scan == scan.name && is_name_of(typed, &input.name.name))
            };
            self.table.as_deref().is_none_or(is_meant)
        };
        let choose = || async { Ok(plan.given_scan(is_allowed, !read_before.is_empty())) };
        let given = self.query.engine().block_on(choose)?;
        let mut names: Vec<&String> =
            scans.iter().map(|input| &input.name.name).chain(&read_before).collect();
        names.sort();
        names.dedup();
        let Some(given) = given else {
            return Err(match &self.table {
                Some(name) => Error::setting(format!(
                    "the query's rows do not come from a table {name}. It reads {}, and a table that is \
                     only looked things up in cannot be given",
                    listed(&names)
                )),
                None => Error::sql(
                    "the query's rows come from no file or bound table, so there is none for new rows to take the place of. \
                     If they come from CREATE TABLE, use CREATE VIEW",
                ),
            });
        };
        let given_table = scans.iter().find(|input| input.scan == given.name).map(|input| &input.name.name);
        if given.is_doubtful && self.table.is_none() {
            let message = |how: &str| {
                format!(
                    "it is not clear which table new rows take the place of. The query reads {}. Name one with {how}. \
                     One that CREATE TABLE has made cannot be named, so use CREATE VIEW for it",
                    listed(&names)
                )
            };
            return Err(
                Error::setting(message("transform().table(name)")).in_python(message("transform(table=...)"))
            );
        }
        let given = [given.name];
        let saved_scan = |(input, table): (&ScanInput, &Arc<dyn Table>)| {
            let reads = if given.contains(&input.scan) { ScanSource::Given } else { ScanSource::Nothing };
            SavedScan::of(&input.scan, &input.name.name, &**table, reads)
        };
        list_widths.sort();
        let spec = self.query.spec();
        let mut saved = SavedTransform {
            version: FORMAT_VERSION,
            sql: spec.sql.clone(),
            params: spec.params.clone(),
            filters: self.filters,
            tables: names
                .iter()
                .map(|name| self.saved_table(name, read_before.contains(name)))
                .collect::<Result<_>>()?,
            scans: scans.iter().zip(&plan.tables).map(saved_scan).collect::<Result<_>>()?,
            list_widths: list_widths.into_iter().map(SavedWidth::of).collect(),
            fit,
        };

        // A first plan, with a stand-in for every scan, shows which tables the features need.
        let (spec, overrides) = saved.query()?;
        let needed = spec.with_whole_plan(session, overrides, async |plan, _, run| {
            Ok(scans_in(&plan.for_serving(&given, self.filters, run)?.optimized))
        })?;
        for (scan, opened) in saved.scans.iter_mut().zip(&plan.tables) {
            if scan.reads == ScanSource::Nothing && needed.iter().any(|own| own.name == scan.scan) {
                scan.reads = ScanSource::Table;
                for table in saved.tables.iter_mut().filter(|table| table.name == scan.table) {
                    *table = self.saved_table(&scan.table, true)?;
                    if table.path.is_some() && Some(&table.name) == given_table {
                        table.content = Some(content_of(&**opened)?);
                    }
                }
            }
        }
        Ok(saved)
    }

    fn saved_table(&self, name: &str, is_loaded: bool) -> Result<SavedTable> {
        let mut saved = SavedTable { name: name.to_owned(), path: None, rows: None, content: None };
        let anchored = |path: &Path| anchored(path).map_err(|cause| Error::io(path.display(), cause));
        match self.query.spec().tables.iter().find(|(bound, _)| bound == name) {
            _ if !is_loaded => {}
            Some((_, TableData::Batches(schema, batches))) => {
                saved.rows = Some(ArrowText::of(schema, batches)?)
            }
            Some((_, TableData::Path(path))) => saved.path = Some(anchored(path)?),
            None => saved.path = Some(anchored(Path::new(name))?),
        }
        Ok(saved)
    }
}
