//! Learns statistics and vocabularies from rows.
//!
//! The query thread gives each batch to a [`Learner`], which turns it into *lessons*: work that any thread can
//! do. For statistics, a lesson is a block of a fixed number of training rows, and the blocks' results are
//! merged in order. So the result is the same to the last bit whatever the number of threads, wherever batches
//! end, and whatever rows of other splits lie between.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter;
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use colfeed_tensor::{Dtype, TensorType, as_dictionary};

use super::Learned;
use super::counts::TextCounts;
use super::moments::{BlockSums, Moments};
use crate::error::{Error, Result};
use crate::features::{Texts, Vocabulary, floats_of};

/// A block has about this many elements, within the bounds of `BLOCK_ROWS`. Merging a block costs about as much
/// as adding a few rows, and has to be done in order.
const BLOCK_ELEMENTS: usize = 1 << 19;
const BLOCK_ROWS: Range<usize> = 64..2048;

/// What a fitted call has to learn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FitMethod {
    /// The center is the mean, and the scale is the standard deviation.
    Standardize,
    /// The center is the mean, and the scale is the range.
    StandardizeByRange,
    /// The center is the minimum, and the scale is the range.
    MinMax,
    /// The mean, to replace missing values with.
    Impute,
    /// The texts that occur at least `min_count` times, or the `max_size` most frequent of them.
    Vocabulary { min_count: u64, max_size: Option<usize> },
}

impl FitMethod {
    fn needs_extremes(self) -> bool {
        match self {
            Self::StandardizeByRange | Self::MinMax => true,
            Self::Standardize | Self::Impute | Self::Vocabulary { .. } => false,
        }
    }

    /// Whether a call on the result of `impute(input)` can be fitted from the statistics of `input`, and so
    /// needs no pass of its own. For large integers it cannot, because `impute` rounds them to floats.
    pub fn can_follow_impute(self, input: &DataType) -> bool {
        let is_rounded =
            TensorType::of(input).is_some_and(|own| matches!(own.dtype, Dtype::Int32 | Dtype::Int64));
        matches!(self, Self::Standardize | Self::StandardizeByRange | Self::MinMax) && !is_rounded
    }
}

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
}

/// Work for any thread. Its result goes to [`Learner::absorb`], in the order in which the lessons were made.
pub(crate) struct Lesson {
    rows: Vec<TrainingRows>,
    subject: Subject,
}

/// What lessons are about.
#[derive(Clone)]
enum Subject {
    Texts(Arc<TextCounts>),
    Numbers { track_extremes: bool },
}

/// What one lesson has shown. Texts are counted in place, and leave this empty.
#[derive(Default)]
pub(crate) struct LessonResult(Moments);

impl Lesson {
    pub fn study(self) -> Result<LessonResult> {
        match &self.subject {
            Subject::Texts(counts) => {
                self.rows.iter().try_for_each(|rows| count_texts(rows, counts))?;
                Ok(LessonResult::default())
            }
            Subject::Numbers { track_extremes } => self.sum_block(*track_extremes).map(LessonResult),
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
    moments: Moments,
    /// Whether the input is a tensor of which `impute` makes float32.
    fills_float32: bool,
}

impl Learner {
    /// `followers` are the methods that [`Self::finish_after_impute`] will be asked for. `memory` bounds the
    /// counts of a vocabulary.
    pub fn new(method: FitMethod, followers: &[FitMethod], workers: usize, memory: Option<usize>) -> Self {
        let subject = match method {
            FitMethod::Vocabulary { .. } => Subject::Texts(Arc::new(TextCounts::new(workers, memory))),
            _ => Subject::Numbers {
                track_extremes: followers.iter().chain([&method]).any(|own| own.needs_extremes()),
            },
        };
        Self::about(subject, method)
    }

    fn about(subject: Subject, method: FitMethod) -> Self {
        Self {
            method,
            rows: 0,
            subject,
            open_block: Vec::new(),
            moments: Moments::default(),
            fills_float32: false,
        }
    }

    /// A learner for another call of the same shared vocabulary. The two count into the same tables.
    pub fn sharing(&self) -> Self {
        Self::about(self.subject.clone(), self.method)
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
        let block_rows = (BLOCK_ELEMENTS / width.max(1)).clamp(BLOCK_ROWS.start, BLOCK_ROWS.end);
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
        (!rows.is_empty()).then(|| Lesson { rows, subject: self.subject.clone() })
    }

    pub fn absorb(&mut self, result: LessonResult) {
        self.moments.merge(result.0);
    }

    /// Call it on a worker, once every lesson has been absorbed.
    pub fn finish(&self) -> Result<Learned> {
        match (&self.subject, self.method) {
            (Subject::Texts(counts), FitMethod::Vocabulary { min_count, max_size }) => {
                Ok(Learned::Vocabulary(Vocabulary::of_index(counts.most_frequent(min_count, max_size)?)))
            }
            _ => statistics(self.method, &self.moments),
        }
    }

    /// What `method` learns from the result of this call, which must be `impute`.
    pub fn finish_after_impute(&self, method: FitMethod) -> Result<Learned> {
        let as_stored = |mean: f64| if self.fills_float32 { f64::from(mean as f32) } else { mean };
        statistics(
            method,
            &self.moments.filled_with(self.moments.means().into_iter().map(as_stored).collect()),
        )
    }
}

/// Fails if a statistic is not finite. An element that never had a value gets the center 0 and the scale 1.
fn statistics(method: FitMethod, moments: &Moments) -> Result<Learned> {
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
        FitMethod::Vocabulary { .. } => unreachable!("a vocabulary has no statistics"),
    };
    let seen = |at: usize| count[at] > 0.0;
    let finite =
        |at: usize| mean[at].is_finite() && spreads.as_ref().is_none_or(|spreads| spreads[at].is_finite());
    if let Some(at) = elements.clone().find(|at| seen(*at) && !finite(*at)) {
        return Err(Error::data(format!(
            "element {} is infinite in some row. Drop such rows with WHERE, or bound it with least() and greatest()",
            at + 1
        )));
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
