//! Chooses the files and the row groups that a scan has to read, given the filters that stand above it.
//!
//! The filters are still applied to every row that is read, so this only has to be sure of what it leaves out.
//!
//! # NaN
//!
//! A footer's bounds leave NaN out, and do not say whether there is one. In SQL, NaN is above every number, or
//! below if its sign bit is set. So `x BETWEEN 1 AND 2` keeps no NaN, and the bounds decide. But `x > 1` keeps
//! one, and before a group of smaller numbers is skipped, that one column of it is read to look for NaN.

mod bounds;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchOptions, StringArray, UInt64Array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::take;
use colfeed_tensor::ScanProjection;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use futures::executor::block_on_stream;

pub(crate) use bounds::Bounds;
use bounds::GroupFacts;

use super::convert::has_nan;
use super::{RowGroup, ScanOutput, ScanTable};
use crate::error::Result;
use crate::exec::{RunContext, Segment, cancel, in_order, map_jobs};

/// Each float column may hold a number or either NaN, and every combination is tried. So the bounds of only this
/// many are used.
const MAX_FLOAT_COLUMNS: usize = 4;

/// A float column of a filter: its name there, and its position in the table.
type FloatColumn = (String, usize);

impl ScanTable {
    fn output_named(&self, name: &str) -> Option<&ScanOutput> {
        Some(&self.outputs[self.schema().index_of(name).ok()?])
    }

    /// The value that an output has in each file, if it has only one.
    fn values_by_file(&self, name: &str) -> Option<ArrayRef> {
        match self.output_named(name)? {
            ScanOutput::Cells(ScanProjection::Column(column)) => self.table.file_values(*column),
            ScanOutput::File => {
                let files = self.table.origin();
                Some(Arc::new(StringArray::from_iter_values((0..files.count()).map(|file| files.name(file)))))
            }
            _ => None,
        }
    }

    fn is_about_files(&self, filter: &Expr) -> bool {
        filter.column_refs().iter().all(|column| self.values_by_file(&column.name).is_some())
    }

    /// Whether [`Self::segments_for`] could make use of `filter`.
    pub(super) fn can_prune_by(&self, filter: &Expr) -> bool {
        !self.table.origin().files().is_empty()
            && (self.table.has_row_groups() || self.is_about_files(filter))
    }

    /// The segments that hold all the rows which pass `filters` or, with no filter, the first `limit` rows. `None`
    /// if nothing can be left out.
    pub(super) fn segments_for(
        &self,
        filters: &[Expr],
        limit: Option<usize>,
        session: &dyn Session,
    ) -> Result<Option<Vec<Segment>>> {
        let run = RunContext::of(session.config_options())?;
        if filters.is_empty() {
            return limit.map_or(Ok(None), |rows| self.first_groups(rows as u64, run));
        }
        let (about_files, about_rows): (Vec<&Expr>, Vec<&Expr>) =
            filters.iter().partition(|filter| self.is_about_files(filter));
        let file_count = self.table.origin().count();
        let mut files: Vec<usize> = (0..file_count).collect();
        for kept in about_files.into_iter().filter_map(|filter| self.files_that_pass(filter, session)) {
            files.retain(|file| kept.value(*file));
        }
        if about_rows.is_empty() || files.is_empty() {
            return Ok((files.len() < file_count).then(|| files.into_iter().map(Segment::whole).collect()));
        }
        let groups = self.table.row_groups(&files, &[], run)?;
        let kept = self.groups_that_may_pass(&about_rows, &files, &groups, run)?;
        let is_pruned = files.len() < file_count || kept.count_set_bits() < groups.len();
        Ok(is_pruned.then(|| kept.set_indices().map(|group| groups[group].segment()).collect()))
    }

    /// The row groups that hold the first `rows` rows, if those are all in the first file.
    fn first_groups(&self, rows: u64, run: &RunContext) -> Result<Option<Vec<Segment>>> {
        let groups = self.table.row_groups(&[0], &[], run)?;
        let whole = groups.iter().take_while(|group| !group.has_deleted_rows);
        let is_enough = whole.last().is_some_and(|last| last.rows.end >= rows);
        Ok(is_enough.then(|| {
            groups.iter().take_while(|group| group.rows.start < rows).map(RowGroup::segment).collect()
        }))
    }

    /// Evaluates a filter on one row for each file. If that fails, the error is left for the rows that cause it.
    fn files_that_pass(&self, filter: &Expr, session: &dyn Session) -> Option<BooleanBuffer> {
        let schema = self.schema();
        let used = filter.column_refs().into_iter().map(|column| schema.index_of(&column.name).ok());
        let schema = Arc::new(schema.project(&used.collect::<Option<Vec<_>>>()?).ok()?);
        let columns =
            schema.fields().iter().map(|field| self.values_by_file(field.name())).collect::<Option<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(self.table.origin().count()));
        let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &options).ok()?;
        let filter = session.create_physical_expr(filter.clone(), &DFSchema::try_from(schema).ok()?).ok()?;
        let truth = filter.evaluate(&batch).ok()?.into_array(batch.num_rows()).ok()?;
        Some(truth.as_boolean_opt()?.iter().map(|truth| truth == Some(true)).collect())
    }

    fn bounds_of(
        &self,
        name: &str,
        files: &[usize],
        groups: &[RowGroup],
        run: &RunContext,
    ) -> Result<Option<Bounds>> {
        let rows_of = |group: &RowGroup| group.rows.end - group.rows.start;
        if let Some(by_file) = self.values_by_file(name) {
            let values = take(
                &by_file,
                &UInt64Array::from_iter_values(groups.iter().map(|own| own.file as u64)),
                None,
            )?;
            let is_valid = values.logical_nulls();
            let nulls = groups.iter().enumerate().map(|(at, group)| {
                Some(if is_valid.as_ref().is_none_or(|valid| valid.is_valid(at)) {
                    0
                } else {
                    rows_of(group)
                })
            });
            return Ok(Some(Bounds { nulls: nulls.collect(), min: values.clone(), max: values }));
        }
        let lines = |line: fn(&RowGroup) -> u64| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values(groups.iter().map(|group| line(group) as i64)))
        };
        match self.output_named(name) {
            Some(ScanOutput::Cells(ScanProjection::Column(column))) => {
                Ok(self.table.bounds(files, *column, run)?.and_then(Bounds::without_nan))
            }
            Some(ScanOutput::Line) => {
                let (min, max) = (lines(|group| group.rows.start + 1), lines(|group| group.rows.end));
                Ok(Some(Bounds { min, max, nulls: vec![Some(0); groups.len()] }))
            }
            _ => Ok(None),
        }
    }

    fn groups_that_may_pass(
        &self,
        filters: &[&Expr],
        files: &[usize],
        groups: &[RowGroup],
        run: &RunContext,
    ) -> Result<BooleanBuffer> {
        let rows = groups.iter().map(|group| group.rows.end - group.rows.start).collect();
        let mut facts = GroupFacts { rows, columns: HashMap::new() };
        let mut floats: Vec<FloatColumn> = Vec::new();
        let mut names: Vec<&String> =
            filters.iter().flat_map(|own| own.column_refs()).map(|own| &own.name).collect();
        names.sort_unstable();
        names.dedup();
        for name in names {
            let Some(bounds) = self.bounds_of(name, files, groups, run)? else {
                continue;
            };
            if let Some(ScanOutput::Cells(ScanProjection::Column(column))) = self.output_named(name)
                && bounds.min.data_type().is_floating()
                && self.table.file_values(*column).is_none()
            {
                if floats.len() == MAX_FLOAT_COLUMNS {
                    continue;
                }
                floats.push((name.clone(), *column));
            }
            facts.columns.insert(name.clone(), bounds);
        }
        let without_nan = may_pass(filters, &facts, &[]);
        let doubtful = &may_pass(filters, &facts, &floats) & &!&without_nan;
        let doubtful: Vec<&RowGroup> = doubtful.set_indices().map(|group| &groups[group]).collect();
        let mut with_nan = HashSet::new();
        for (_, column) in floats {
            with_nan.extend(self.groups_with_nan(column, &doubtful, run)?);
        }
        let is_kept = |at: usize| without_nan.value(at) || with_nan.contains(&groups[at].start());
        Ok(BooleanBuffer::collect_bool(groups.len(), is_kept))
    }

    /// The starts of those of `groups` that have a NaN in `column`. Each group is read for this only once.
    fn groups_with_nan(
        &self,
        column: usize,
        groups: &[&RowGroup],
        run: &RunContext,
    ) -> Result<Vec<(usize, u64)>> {
        let is_unknown = |group: &&RowGroup| self.observations.group_has_nan(column, group.start()).is_none();
        let unknown: Vec<&RowGroup> = groups.iter().copied().filter(is_unknown).collect();
        let segments = unknown.iter().map(|group| group.segment()).collect();
        let run = RunContext::new(&run.workers);
        let jobs = map_jobs(
            self.table.clone().read(vec![ScanProjection::Column(column)], segments, &run),
            |morsel| {
                let with_nan = morsel.into_iter().filter(|scanned| has_nan(&scanned.arrays[0]));
                Ok(with_nan.map(|scanned| (scanned.file, scanned.lines[0] - 1)).collect::<Vec<_>>())
            },
        );
        let mut found = vec![false; unknown.len()];
        for rows in block_on_stream(in_order(jobs, &run, |_| 0)) {
            cancel::check()?;
            rows?
                .into_iter()
                .for_each(|row| found[unknown.partition_point(|group| group.start() <= row) - 1] = true);
        }
        for (group, has_nan) in unknown.iter().zip(found) {
            self.observations.record_group_nan(column, group.start(), has_nan);
        }
        let starts = groups.iter().map(|group| group.start());
        Ok(starts.filter(|start| self.observations.group_has_nan(column, *start) == Some(true)).collect())
    }
}

/// The groups in which some row could pass all of `filters`, if each of `floats` may also be NaN.
fn may_pass(filters: &[&Expr], facts: &GroupFacts, floats: &[FloatColumn]) -> BooleanBuffer {
    let Some(((name, _), others)) = floats.split_first() else {
        let all = BooleanBuffer::new_set(facts.rows.len());
        return filters.iter().fold(all, |kept, filter| &kept & &facts.may_match(filter));
    };
    [f64::NAN.copysign(1.0), f64::NAN.copysign(-1.0)].into_iter().fold(
        may_pass(filters, facts, others),
        |kept, nan| {
            let mut with_nan = facts.clone();
            let bounds = with_nan.columns.remove(name).and_then(|bounds| bounds.only(nan));
            with_nan.columns.extend(bounds.map(|bounds| (name.clone(), bounds)));
            &kept | &may_pass(filters, &with_nan, others)
        },
    )
}
