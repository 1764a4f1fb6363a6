//! Applies a transform to the rows of a file.

use std::collections::HashMap;
use std::path::Path;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::util::display::array_value_to_string;
use colfeed_common::as_sql;
use futures::TryStreamExt;

use super::{GIVEN_ROWS, Transform};
use crate::error::{Error, Location, Result};
use crate::exec::RunContext;
use crate::features::fit::{ScanInput, ScanOverride};
use crate::query::{Overrides, QuerySpec, Session};
use crate::source::TableData;
use crate::sql::{Plan, scan_name};

impl Transform {
    /// Like [`Self::apply`], for a file, folder or pattern. It is read with the options that training had, and as a
    /// whole.
    ///
    /// # Errors
    ///
    /// As for [`Self::apply`], and [`Io`](crate::ErrorKind::Io) if it cannot be read.
    pub fn apply_to_file(&self, path: impl AsRef<Path>) -> Result<RecordBatch> {
        let rows = self.read(path.as_ref())?;
        self.apply(&rows).map_err(|error| located_in_file(error, &rows))
    }

    /// The first two columns are each row's file and line, and the fields follow.
    fn read(&self, path: &Path) -> Result<RecordBatch> {
        let ScanInput { name, trained, .. } = &self.0.table.input;
        let (mut columns, mut conditions) =
            (r##"_file AS "#file", _line AS "#line""##.to_owned(), "true".to_owned());
        for own in &self.0.fields {
            let name = as_sql(own.field.name());
            columns += &format!(", {name}");
            // A time's zone is compared with training's only if something computes from it. This condition does,
            // and holds for every row.
            if own.field.data_type().is_temporal() {
                conditions += &format!(" AND (CAST({name} AS VARCHAR) IS DISTINCT FROM '')");
            }
        }
        let spec = QuerySpec {
            sql: format!("SELECT {columns} FROM given WHERE {conditions}"),
            tables: vec![("given".to_owned(), TableData::Path(path.to_owned()))],
            fit: Some(self.0.saved.fit.for_reading(trained.as_deref())),
            ..QuerySpec::default()
        };
        let scans = HashMap::from([(scan_name(0), ScanOverride::Reader(name.reader.clone()))]);
        let read = async |plan: &Plan, _: &[ScanInput], run: &RunContext| {
            let run = RunContext::new(&run.workers);
            let batches: Vec<RecordBatch> = plan.execute(&run).await?.try_collect().await?;
            plan.warnings.iter().for_each(|warning| self.0.warning_sink.remark(warning));
            self.0.warning_sink.give(run.report.warnings(true));
            Ok(concat_batches(&plan.schema, &batches)?)
        };
        spec.with_whole_plan(&Session::new(), Overrides { scans, ..Overrides::default() }, read)
    }
}

/// If `error` is about one of `rows`, gives it that row's own file and line.
fn located_in_file(error: Error, rows: &RecordBatch) -> Error {
    let in_file = error.location().filter(|own| own.file == GIVEN_ROWS).and_then(|own| {
        let cell = |column: usize| array_value_to_string(rows.column(column), own.line as usize - 1).ok();
        Some(Location::new(&cell(0)?, cell(1)?.parse().ok()?, own.column.as_deref()))
    });
    match in_file {
        Some(location) => error.at(location),
        None => error,
    }
}
