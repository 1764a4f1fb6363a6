//! A training query as a function of new rows, for a server or a test file.
//!
//! The query is planned with *stand-ins*, which are tables with the columns of training and no files. The scans of
//! one of them read the *given* rows, which each call brings. A *field* is one of that table's columns that the
//! features need. Any other table that they need is loaded once.
//!
//! | File | What it does |
//! |---|---|
//! | `builder.rs` | collects what a transform needs from its training query |
//! | `saved.rs` | the stored form, which every transform is planned from |
//! | `fields.rs` | converts the caller's values |
//! | `file.rs` | reads the given rows from a file |
//! | `program.rs` | loads the joined tables, and runs the plan |
//!
//! `analysis/serving.rs` takes out of the plan what only training needs.

mod builder;
mod fields;
mod file;
mod program;
mod saved;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, make_array};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use colfeed_common::{counted, find_name, listed, suggestion};

pub use builder::TransformBuilder;
use fields::{GivenTable, InputField, fields_read};
use program::Program;
use saved::{ArrowText, FORMAT_NAME, SavedTransform};

use crate::analysis::recomputed_statistic_warnings;
use crate::error::{Error, Result, type_name};
use crate::exec::{GivenRows, RunContext, WarningCounts, WarningSink};
use crate::features::fit::{Fit, ScanInput};
use crate::features::inverse::Inverse;
use crate::query::Session;
use crate::source::{TableData, anchored, is_name_of};
use crate::sql::Plan;

/// What a message has in place of a file's name, if it is about a given row.
const GIVEN_ROWS: &str = "the given rows";

/// Gives new rows the features of a training query, with the same bits as a loader. It is planned once. Clones
/// share that plan, and any number of threads may use it at a time.
///
/// ```
/// use colfeed::arrow::array::{AsArray, Float64Array, RecordBatch};
/// use colfeed::arrow::datatypes::{Float32Type, Float64Type};
/// use colfeed::{Session, Transform};
///
/// # let folder = tempfile::tempdir()?;
/// # let (training_file, saved) = (folder.path().join("train.csv"), folder.path().join("features.json"));
/// std::fs::write(&training_file, "area,price\n50,100\n150,300\n")?;
/// let sql = "SELECT minmax(tensor(area)) AS features, minmax(price) AS label FROM houses";
/// Session::new().table("houses", &training_file).sql(sql)?.transform().build()?.save(&saved)?;
///
/// let transform = Transform::load(&saved)?;
/// let area = std::sync::Arc::new(Float64Array::from(vec![75.0]));
/// let row = transform.apply(&RecordBatch::try_from_iter([("area", area as _)])?)?;
/// assert_eq!(row["features"].as_fixed_size_list().values().as_primitive::<Float32Type>().value(0), 0.25);
///
/// let price = transform.inverse("label", &Float64Array::from(vec![0.5]))?;
/// assert_eq!(price.as_primitive::<Float64Type>().value(0), 200.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Transform(Arc<Planned>);

struct Planned {
    saved: SavedTransform,
    table: GivenTable,
    fields: Vec<InputField>,
    program: Program,
    /// See [`crate::analysis::Serving::needs_table`].
    needs_table: bool,
    /// For each output of the training query, its name and its inverse.
    inverses: Vec<(String, Result<Inverse>)>,
    warning_sink: WarningSink,
}

impl Session {
    /// Like [`Transform::load`], with this session's threads and warning handler. A table that the session binds
    /// takes the place of the one that the transform joins under that name.
    ///
    /// # Errors
    ///
    /// As for [`Transform::load`], and [`Setting`](crate::ErrorKind::Setting) if the transform loads no such table.
    pub fn load_transform(&self, path: impl AsRef<Path>) -> Result<Transform> {
        self.planned_transform(crate::formats::load(path.as_ref(), SavedTransform::from_json)?)
    }

    /// Like [`Self::load_transform`], for the text of [`Transform::to_json`].
    ///
    /// # Errors
    ///
    /// As for [`Self::load_transform`].
    pub fn transform_from_json(&self, json: &str) -> Result<Transform> {
        self.planned_transform(SavedTransform::from_json(json)?)
    }

    fn planned_transform(&self, mut saved: SavedTransform) -> Result<Transform> {
        for (name, data) in &self.spec.tables {
            let loaded = saved.tables.iter_mut().filter(|table| table.path.is_some() || table.rows.is_some());
            let mut loaded: Vec<_> = loaded.collect();
            let Some(at) = loaded.iter().position(|table| is_name_of(name, &table.name)) else {
                let hint = suggestion(name, loaded.iter().map(|table| table.name.as_str()));
                return Err(Error::setting(format!("the transform loads no table {name}{hint}")));
            };
            loaded[at].content = None;
            (loaded[at].path, loaded[at].rows) = match data {
                TableData::Path(path) => {
                    (Some(anchored(path).map_err(|cause| Error::io(path.display(), cause))?), None)
                }
                TableData::Batches(schema, batches) => (None, Some(ArrowText::of(schema, batches)?)),
            };
        }
        Transform::of(saved, self)
    }
}

impl Transform {
    /// Reads a file that [`Self::save`] wrote, in this release or an earlier one, and loads the tables that the
    /// transform joins.
    ///
    /// # Errors
    ///
    /// As for [`Session::sql`], and [`Setting`](crate::ErrorKind::Setting) if the file is not a transform, or is
    /// from a later release.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Session::new().load_transform(path)
    }

    fn of(saved: SavedTransform, session: &Session) -> Result<Self> {
        let damaged =
            || Error::setting(format!("the {FORMAT_NAME} is damaged: it does not match its own query"));
        let given: Vec<String> = saved.given().map(|scan| scan.scan.clone()).collect();
        let (spec, overrides) = saved.query()?;
        let plan_all = async |plan: &Plan, scans: &[ScanInput], run: &RunContext| {
            let first = saved.given().next().ok_or_else(damaged)?;
            let at = scans.iter().position(|input| input.scan == first.scan).ok_or_else(damaged)?;
            let table = GivenTable {
                input: scans[at].clone(),
                was_csv: first.csv,
                width: plan.tables[at].names().len(),
            };
            saved.check_training_table(&plan.tables)?;
            let serving = plan.for_serving(&given, saved.filters, run)?;
            if serving.plan.has_guessed_lengths {
                return Err(Error::data(
                    "a list that goes into a tensor was null in every row of training, so its length is not known",
                ));
            }
            let program = Program::new(&serving, run).await?;
            let warning_sink = WarningSink::new(session.on_warning.clone());
            recomputed_statistic_warnings(&program.plan.logical)
                .iter()
                .for_each(|warning| warning_sink.remark(warning));
            let whole = serving.whole.for_tensors(None)?;
            let names = whole.schema.fields().iter().map(|field| field.name().clone());
            let inverses = names.zip(whole.inverses(run)).collect();
            let (fields, needs_table) = (fields_read(&serving.optimized, &table), serving.needs_table);
            Ok(Planned { saved: saved.clone(), table, fields, program, needs_table, inverses, warning_sink })
        };
        Ok(Self(Arc::new(spec.with_whole_plan(session, overrides, plan_all)?)))
    }

    /// The same text that [`Self::save`] writes.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.0.saved).expect("plain data")
    }

    /// Writes one JSON file. An earlier transform at `path` is replaced atomically, and any other file with content
    /// is left alone.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if another kind of file is at `path`, and
    /// [`Io`](crate::ErrorKind::Io) if it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        crate::formats::save(path.as_ref(), &self.to_json(), FORMAT_NAME, SavedTransform::from_json)
    }

    /// The fields that each row must have, with their types in training.
    pub fn fields(&self) -> Fields {
        self.0.fields.iter().map(|own| own.field.clone()).collect()
    }

    /// The columns of the result: those of a loader, without labels, `split` and `weight`.
    pub fn schema(&self) -> SchemaRef {
        self.0.program.plan.schema.clone()
    }

    /// What the training query's functions have learned.
    pub fn fit(&self) -> Fit {
        self.0.saved.fit.clone()
    }

    /// Whether the query has a window or an aggregate, so that a call must be given all the rows that those need.
    pub fn needs_table(&self) -> bool {
        self.0.needs_table
    }

    /// The features of `rows`. Their columns are found by name, and converted to the types of training. Unless the
    /// transform [needs a table](Self::needs_table), the result is in their order, and a row that the query leaves
    /// out gives a warning.
    ///
    /// # Errors
    ///
    /// [`Data`](crate::ErrorKind::Data) if a field is missing, or has a value that the query cannot use.
    pub fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.0.fields.iter().map(|own| self.column_of(rows, own.field.name()));
        let result = self.apply_to_columns(&columns.collect::<Result<Vec<_>>>()?, rows.num_rows())?;
        if let Some(warning) = self.left_out(rows.num_rows(), &result) {
            self.0.warning_sink.remark(&warning.to_string());
        }
        Ok(result)
    }

    /// `columns` has `count` values for each of [`Self::fields`].
    pub(crate) fn apply_to_columns(&self, columns: &[ArrayRef], count: usize) -> Result<RecordBatch> {
        let Planned { table, fields, program, warning_sink, .. } = &*self.0;
        let report = Arc::new(WarningCounts::default());
        let mut rows = GivenRows { count, columns: vec![None; table.width] };
        for (field, values) in fields.iter().zip(columns) {
            rows.columns[field.column] = Some(field.prepared(values, table, &report)?);
        }
        let result = program.run(rows, &report)?;
        // With a row too many and one too few, even the counts would agree.
        if count > 1 && !self.0.needs_table && (result.num_rows() > count || program.may_repeat_rows()) {
            report.remark(
                "the query can give several rows for one, as a join does whose key repeats, so the result need not \
                 line up with the given rows. Select an id to tell them apart",
            );
        }
        warning_sink.give(report.warnings(true));
        Ok(result)
    }

    pub(crate) fn runs_on_caller(&self) -> bool {
        self.0.program.runs_on_caller()
    }

    /// What to tell the caller if `result` cannot be lined up with the `count` rows that were given.
    pub(crate) fn left_out(&self, count: usize, result: &RecordBatch) -> Option<Error> {
        (!self.0.needs_table && result.num_rows() < count).then(|| {
            let causes = if self.0.saved.filters { "WHERE, " } else { "" };
            let advice = if self.0.saved.filters { ", and make the transform with filters set to false" } else { "" };
            Error::data(format!(
                "the query leaves out {} of {}, through {causes}a join with no match or unnest. To keep every row, \
                 use LEFT JOIN{advice}",
                count - result.num_rows(),
                counted(count as u64, "row")
            ))
        })
    }

    fn column_of(&self, rows: &RecordBatch, field: &str) -> Result<ArrayRef> {
        let names = rows.schema_ref().fields().iter().map(|own| own.name().as_str());
        Ok(rows.column(self.find_field(field, names)?).clone())
    }

    /// The position of `field` among the `names` that a caller has given.
    pub(crate) fn find_field<'n>(
        &self,
        field: &str,
        names: impl Iterator<Item = &'n str> + Clone,
    ) -> Result<usize> {
        let is_other_field =
            |name: &str| self.0.fields.iter().any(|own| own.field.name() == name && name != field);
        let unclaimed = names.map(|name| {
            if name != field && name.eq_ignore_ascii_case(field) && is_other_field(name) { "" } else { name }
        });
        find_name(field, false, unclaimed).ok_or_else(|| {
            let table = &self.0.table.input.name.name;
            let message = |null: &str| {
                format!(
                    "the field {field} is missing. The transform takes rows of {table}, and a value that is not \
                     known must be given as {null}"
                )
            };
            Error::data(message("null")).in_python(message("None"))
        })
    }

    /// Takes values of the training query's `column`, such as predictions of the label, back to its own units, or
    /// to the names of its classes. `values` has a number or a fixed-size list for each row. So has the result,
    /// with doubles or texts. A one-hot column gives the class with the highest value.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if there is no such column, or it has a function that cannot be undone.
    /// [`Data`](crate::ErrorKind::Data) if `values` have another width than the column, or are not ids of its classes.
    pub fn inverse(&self, column: &str, values: &dyn Array) -> Result<ArrayRef> {
        self.inverse_by_group(column, values, &RecordBatch::new_empty(Schema::empty().into()))
    }

    /// Like [`Self::inverse`], for a column that is scaled with `OVER (PARTITION BY ...)`. `rows` has those keys,
    /// for each row of `values` or once for all.
    ///
    /// # Errors
    ///
    /// As for [`Self::inverse`], and [`Data`](crate::ErrorKind::Data) if `rows` lacks a key.
    pub fn inverse_by_group(&self, column: &str, values: &dyn Array, rows: &RecordBatch) -> Result<ArrayRef> {
        let inverse = self.inverse_of(column)?;
        let report = WarningCounts::default();
        let key = |field: &Arc<Field>| {
            let values = self.column_of(rows, field.name()).map_err(|_| {
                let message = |how: &str| format!("{column} is scaled for each {}, so {how}", field.name());
                Error::data(message("use inverse_by_group, with rows that have it"))
                    .in_python(message("give the rows too, as in inverse(column, values, rows)"))
            })?;
            InputField::new((**field).clone(), &self.0.table).prepared(&values, &self.0.table, &report)
        };
        let keys: Vec<ArrayRef> = inverse.group_keys().take(1).flatten().map(key).collect::<Result<_>>()?;
        self.0.warning_sink.give(report.warnings(true));
        inverse.apply(column, &make_array(values.to_data()), &keys)
    }

    pub(crate) fn inverse_of(&self, column: &str) -> Result<&Inverse> {
        let names = self.0.inverses.iter().map(|(name, _)| name.as_str());
        let at = find_name(column, false, names.clone()).ok_or_else(|| {
            Error::setting(format!("the query has no column {column}{}", suggestion(column, names)))
        })?;
        self.0.inverses[at].1.as_ref().map_err(Error::clone)
    }
}

/// Shows the fields and the columns of the result, with their types.
impl fmt::Display for Transform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let described = |fields: &Fields| {
            let all: Vec<String> = fields
                .iter()
                .map(|field| format!("{}: {}", field.name(), type_name(field.data_type())))
                .collect();
            listed(&all)
        };
        let (table, schema) = (&self.0.table.input.name.name, self.schema());
        write!(
            f,
            "Transform of the rows of {table}\n  takes {}\n  gives {}",
            described(&self.fields()),
            described(schema.fields())
        )
    }
}
