//! Learns statistics and vocabularies from rows.
//!
//! The query thread gives each batch to a [`Learner`], which turns it into *lessons*: work that any thread
//! can do. For statistics, a lesson is a block of a fixed number of training rows, and the blocks' results
//! are merged in order. So the result is the same to the last bit whatever the number of threads, wherever
//! batches end, and whatever rows of other splits lie between.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter;
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use colfeed_tensor::{Dtype, OutputPool, TensorType, as_dictionary, take_rows};

use super::by_key::{ClassKeys, GroupMoments, TargetSums};
use super::counts::TextCounts;
use super::moments::{BlockSums, Moments};
use super::sample::RowSample;
use super::{FitMethod, Learned};
use crate::error::{Error, Result};
use crate::features::{Texts, Vocabulary, floats_of};

/// A block has about this many elements, within the bounds of `BLOCK_ROWS`. Merging a block costs about as
/// much as adding a few rows, and has to be done in order.
const BLOCK_ELEMENTS: usize = 1 << 19;
const BLOCK_ROWS: Range<usize> = 64..2048;
/// Merging a block of rows with keys costs some time for each distinct key, so those blocks are larger.
const KEYED_BLOCK_ROWS: usize = 8192;

/// A way of learning that works on blocks of training rows, each of which it sees once.
pub(super) trait Study: Send + Sync {
    /// Studies one block, on any thread. It comes in `pieces`, and `first_row` training rows come before it.
    /// The result adds what it has found to the whole, and is called in the order of the blocks.
    fn study(self: Arc<Self>, pieces: Vec<ArrayRef>, first_row: u64) -> Result<Merge>;

    /// It is called on a worker, once every block has been merged.
    fn finish(&self) -> Result<Learned>;
}

pub(super) type Merge = Box<dyn FnOnce() -> Result<()> + Send>;

/// Some of the training rows of one batch.
struct TrainingRows {
    column: ArrayRef,
    /// The batch's training rows, or `None` if they are all of its rows.
    selected: Option<BooleanBuffer>,
    /// Which of those rows these are, counted among themselves.
    ordinals: Range<usize>,
}

impl TrainingRows {
    fn positions(&self) -> Vec<usize> {
        match &self.selected {
            Some(selected) => {
                selected.set_indices().skip(self.ordinals.start).take(self.ordinals.len()).collect()
            }
            None => self.ordinals.clone().collect(),
        }
    }

    fn values(&self) -> Result<ArrayRef> {
        if self.selected.is_none() {
            return Ok(self.column.slice(self.ordinals.start, self.ordinals.len()));
        }
        let positions = UInt32Array::from_iter_values(self.positions().into_iter().map(|at| at as u32));
        Ok(take_rows(&self.column, &positions, &OutputPool::default())?)
    }
}

/// Work for any thread. Its result goes to [`Learner::absorb`], in the order in which the lessons were made.
pub(crate) struct Lesson {
    rows: Vec<TrainingRows>,
    /// How many training rows come before them.
    first_row: u64,
    subject: Subject,
}

/// What lessons are about.
#[derive(Clone)]
enum Subject {
    Texts(Arc<TextCounts>),
    Numbers { track_extremes: bool },
    Other(Arc<dyn Study>),
}

/// What one lesson has shown.
pub(crate) struct LessonResult(Finding);

enum Finding {
    /// Texts are counted in place.
    Nothing,
    Moments(Moments),
    Other(Merge),
}

impl Lesson {
    pub fn study(self) -> Result<LessonResult> {
        match &self.subject {
            Subject::Texts(counts) => {
                self.rows.iter().try_for_each(|rows| count_texts(rows, counts))?;
                Ok(LessonResult(Finding::Nothing))
            }
            Subject::Numbers { track_extremes } => {
                self.sum_block(*track_extremes).map(Finding::Moments).map(LessonResult)
            }
            Subject::Other(subject) => {
                let pieces = self.rows.iter().map(TrainingRows::values).collect::<Result<_>>()?;
                subject.clone().study(pieces, self.first_row).map(Finding::Other).map(LessonResult)
            }
        }
    }

    fn sum_block(&self, track_extremes: bool) -> Result<Moments> {
        let mut block = None;
        for rows in &self.rows {
            let mut positions = rows.positions();
            // Only the stretch of the batch that holds these rows is converted.
            let (first, last) = (positions[0], positions[positions.len() - 1]);
            let column = rows.column.slice(first, last + 1 - first);
            positions.iter_mut().for_each(|position| *position -= first);
            // A null tensor stays null. A null number is a missing value, which `impute` fills.
            if let Some(nulls) = column.as_fixed_size_list_opt().and_then(Array::nulls) {
                positions.retain(|position| nulls.is_valid(*position));
            }
            let (values, width) = floats_of(&column)?;
            let block = block.get_or_insert_with(|| BlockSums::new(width));
            match values.as_primitive_opt::<Float32Type>() {
                Some(values) => block.add(values.values(), &positions, track_extremes),
                None => block.add(values.as_primitive::<Float64Type>().values(), &positions, track_extremes),
            }
        }
        Ok(block.map(BlockSums::finish).unwrap_or_default())
    }
}

/// `rows` must be all the training rows of their batch.
fn count_texts(rows: &TrainingRows, counts: &TextCounts) -> Result<()> {
    if let Some(dictionary) = as_dictionary(&rows.column)?.filter(TextCounts::is_worth_counting_by_key) {
        let keys = dictionary.keys().values();
        return match both(rows.selected.as_ref(), dictionary.nulls().map(|nulls| nulls.inner())) {
            Some(counted) => counts.add_keys(dictionary.values(), counted.set_indices().map(|row| keys[row])),
            None => counts.add_keys(dictionary.values(), keys.iter().copied()),
        };
    }
    let texts = Texts::of(&rows.column)?;
    let (all, offsets) = (texts.all(), texts.all().value_offsets());
    let bytes_at = |at: usize| offsets[at] as usize..offsets[at + 1] as usize;
    if !texts.is_plain() {
        let items = rows.positions().into_iter().flat_map(|row| texts.positions(row));
        return counts.add(all.value_data(), items.filter(|at| all.is_valid(*at)).map(bytes_at));
    }
    match both(rows.selected.as_ref(), all.nulls().map(|nulls| nulls.inner())) {
        Some(counted) => counts.add(all.value_data(), counted.set_indices().map(bytes_at)),
        None => counts.add(all.value_data(), (0..all.len()).map(bytes_at)),
    }
}

/// The rows that are in both sets, where `None` stands for all rows.
fn both(one: Option<&BooleanBuffer>, other: Option<&BooleanBuffer>) -> Option<BooleanBuffer> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one & other),
        _ => one.or(other).cloned(),
    }
}

/// Accumulates the input of one call during a fit pass.
pub(crate) struct Learner {
    method: FitMethod,
    /// How many rows it has been given.
    pub rows: u64,
    subject: Subject,
    /// The rows of the block that is not full yet.
    open_block: Vec<TrainingRows>,
    /// How many rows are in the blocks before it.
    closed_rows: u64,
    moments: Moments,
    /// Whether the input is a tensor of which `impute` makes float32.
    fills_float32: bool,
}

impl Learner {
    /// `followers` are the methods that [`Self::finish_after_impute`] will be asked for. `memory` bounds the
    /// counts of a vocabulary.
    pub fn new(method: FitMethod, followers: &[FitMethod], workers: usize, memory: Option<usize>) -> Self {
        let subject = match &method {
            FitMethod::Vocabulary { .. } => Subject::Texts(Arc::new(TextCounts::new(workers, memory))),
            FitMethod::Standardize
            | FitMethod::StandardizeByRange
            | FitMethod::MinMax
            | FitMethod::Impute => Subject::Numbers {
                track_extremes: followers.iter().chain([&method]).any(FitMethod::needs_extremes),
            },
            FitMethod::StandardizeByQuartiles
            | FitMethod::ImputeMedian
            | FitMethod::Quantiles { .. }
            | FitMethod::Bins(_) => Subject::Other(Arc::new(RowSample::new(method.clone()))),
            FitMethod::ByGroup(own) => Subject::Other(Arc::new(GroupMoments::new((**own).clone()))),
            FitMethod::TargetMeans { folds, .. } => Subject::Other(Arc::new(TargetSums::new(*folds))),
            FitMethod::Strata(split) => Subject::Other(Arc::new(ClassKeys::new(split.clone()))),
        };
        Self::about(subject, method)
    }

    fn about(subject: Subject, method: FitMethod) -> Self {
        Self {
            method,
            rows: 0,
            subject,
            open_block: Vec::new(),
            closed_rows: 0,
            moments: Moments::default(),
            fills_float32: false,
        }
    }

    /// A learner for another call of the same shared vocabulary. The two count into the same tables.
    pub fn sharing(&self) -> Self {
        Self::about(self.subject.clone(), self.method.clone())
    }

    /// Takes one batch, and returns the lessons that are complete with it. `is_training` marks the rows to
    /// learn from, if those are not all.
    pub fn add(&mut self, column: &ArrayRef, is_training: Option<&BooleanArray>) -> Result<Vec<Lesson>> {
        let mut column = column.clone();
        let mut selected = is_training
            .and_then(|marks| both(Some(marks.values()), marks.nulls().map(|nulls| nulls.inner())));
        let count = selected.as_ref().map_or(column.len(), BooleanBuffer::count_set_bits);
        let rows_before = self.rows as usize;
        self.rows += count as u64;
        if let Subject::Texts(_) = self.subject {
            self.open_block.push(TrainingRows { column, selected, ordinals: 0..count });
            return Ok(self.close_block().into_iter().collect());
        }
        // A block must not keep many batches alive for the sake of a few rows in each.
        if let Some(few) = selected.take_if(|_| count < column.len() / 8) {
            column = filter(&column, &BooleanArray::new(few, None))?;
        }
        let tensor = TensorType::of(column.data_type());
        self.fills_float32 = tensor.as_ref().is_some_and(|tensor| tensor.dtype != Dtype::Float64);
        let width = tensor.map_or(1, |tensor| tensor.width());
        let block_rows = match column.data_type() {
            DataType::Struct(_) => KEYED_BLOCK_ROWS,
            _ => (BLOCK_ELEMENTS / width.max(1)).clamp(BLOCK_ROWS.start, BLOCK_ROWS.end),
        };
        let mut lessons = Vec::new();
        let mut start = 0;
        while start < count {
            let room = block_rows - (rows_before + start) % block_rows;
            let ordinals = start..count.min(start + room);
            start = ordinals.end;
            let fills_block = ordinals.len() == room;
            self.open_block.push(TrainingRows {
                column: column.clone(),
                selected: selected.clone(),
                ordinals,
            });
            if fills_block {
                lessons.extend(self.close_block());
            }
        }
        Ok(lessons)
    }

    /// The lesson for the rows that are in none yet. Call it once more after the last batch.
    pub fn close_block(&mut self) -> Option<Lesson> {
        let rows = std::mem::take(&mut self.open_block);
        let first_row = self.closed_rows;
        self.closed_rows += rows.iter().map(|own| own.ordinals.len() as u64).sum::<u64>();
        (!rows.is_empty()).then(|| Lesson { rows, first_row, subject: self.subject.clone() })
    }

    pub fn absorb(&mut self, result: LessonResult) -> Result<()> {
        match result.0 {
            Finding::Nothing => {}
            Finding::Moments(moments) => self.moments.merge(moments),
            Finding::Other(merge) => merge()?,
        }
        Ok(())
    }

    /// Call it on a worker, once every lesson has been absorbed.
    pub fn finish(&self) -> Result<Learned> {
        match (&self.subject, &self.method) {
            (Subject::Texts(counts), FitMethod::Vocabulary { min_count, max_size }) => {
                Ok(Learned::Vocabulary(Vocabulary::of_index(counts.most_frequent(*min_count, *max_size)?)))
            }
            (Subject::Other(subject), _) => subject.finish(),
            _ => statistics(&self.method, &self.moments),
        }
    }

    /// What `method` learns from the result of this call, which must be `impute`.
    pub fn finish_after_impute(&self, method: &FitMethod) -> Result<Learned> {
        let as_stored = |mean: f64| if self.fills_float32 { f64::from(mean as f32) } else { mean };
        statistics(
            method,
            &self.moments.filled_with(self.moments.means().into_iter().map(as_stored).collect()),
        )
    }
}

/// Fails if a statistic is not finite. An element that never had a value gets the center 0 and the scale 1.
pub(super) fn statistics(method: &FitMethod, moments: &Moments) -> Result<Learned> {
    let Moments { count, squares, min, max, .. } = moments;
    let mean = &moments.means();
    let elements = 0..count.len();
    let deviations = || elements.clone().map(|at| (squares[at] / count[at]).sqrt()).collect();
    let ranges = || elements.clone().map(|at| max[at] - min[at]).collect();
    let (centers, spreads): (&[f64], Option<Vec<f64>>) = match method {
        FitMethod::Standardize => (mean, Some(deviations())),
        FitMethod::StandardizeByRange => (mean, Some(ranges())),
        FitMethod::MinMax => (min, Some(ranges())),
        FitMethod::Impute => (mean, None),
        other => unreachable!("{other:?} is not learned from moments"),
    };
    let seen = |at: usize| count[at] > 0.0;
    let finite =
        |at: usize| mean[at].is_finite() && spreads.as_ref().is_none_or(|spreads| spreads[at].is_finite());
    if let Some(at) = elements.clone().find(|at| seen(*at) && !finite(*at)) {
        return Err(infinite_element(at));
    }
    let center = elements.clone().map(|at| if seen(at) { centers[at] } else { 0.0 }).collect();
    let Some(spreads) = spreads else {
        return Ok(Learned::Fill(center));
    };
    // As in scikit-learn, a constant is only shifted, which makes it 0.
    let scale =
        elements.map(|at| if seen(at) && spreads[at].is_normal() { spreads[at] } else { 1.0 }).collect();
    Ok(Learned::Scaling { center, scale })
}

pub(super) fn infinite_element(at: usize) -> Error {
    Error::data(format!(
        "element {} is infinite in some row. Drop such rows with WHERE, or bound it with least() and greatest()",
        at + 1
    ))
}
