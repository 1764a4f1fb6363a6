//! LIBSVM files as a table with a `label`, and `features` as a dense float32 tensor.

mod rows;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{ArrayRef, Float64Array, Int64Array};
use arrow::datatypes::DataType;
use colfeed_csv::{MAX_COLUMNS, TextChunk};
use colfeed_tensor::{Dtype, Element, OutputPool, ScanProjection, TensorType, primitive};
use futures::executor::block_on_stream;
use rayon::ThreadPool;
use serde::{Deserialize, Serialize};

pub(super) use self::rows::are_libsvm_rows;
use self::rows::{SparseRow, number, row_lines};
use super::csv_sample::FILES_SAMPLED;
use super::files::InputFile;
use super::other_formats::binary_format_error;
use super::text_jobs::{OpenText, text_jobs};
use super::{Inspection, ScannedMorsel, ScannedRows, Table, TableOrigin, TextForm, TypeTooNarrow};
use crate::error::{Error, Location, Result};
use crate::exec::{Parts, RunContext, Segment, cancel, in_order};

// The positions of the columns. The last is there only if the first rows have a query id.
const LABEL: usize = 0;
const FEATURES: usize = 1;
const NAMES: [&str; 3] = ["label", "features", "qid"];
/// Only the first guesses of where chunks lie depend on this.
const TYPICAL_LINE_BYTES: f64 = 400.0;

/// The options of `read_libsvm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct LibsvmOptions {
    pub width: Option<usize>,
    pub zero_based: Option<bool>,
}

/// What some rows show about the whole table.
#[derive(Clone, Copy, Default)]
struct Survey {
    has_rows: bool,
    has_index_zero: bool,
    largest_index: usize,
    has_fractional_label: bool,
    has_query_ids: bool,
}

impl Survey {
    fn of(chunk: &TextChunk, file: &str) -> Result<Self> {
        let mut survey = Self::default();
        for (text, line) in row_lines(chunk) {
            let at_line = |message: String| Error::data(message).at(Location::new(file, line, None));
            let row = SparseRow::of(text).map_err(at_line)?;
            let (first, last) = row.index_range().map_err(at_line)?.unwrap_or((1, 0));
            let largest = last.max(first);
            if largest > MAX_COLUMNS {
                return Err(at_line(format!(
                    "the index {largest} is past the limit of {MAX_COLUMNS} features"
                )));
            }
            survey = survey.with(Self {
                has_rows: true,
                has_index_zero: first == 0,
                largest_index: largest,
                has_fractional_label: !row.has_whole_label(),
                has_query_ids: row.query_id.is_some(),
            });
        }
        Ok(survey)
    }

    fn with(self, other: Self) -> Self {
        Self {
            has_rows: self.has_rows || other.has_rows,
            has_index_zero: self.has_index_zero || other.has_index_zero,
            largest_index: self.largest_index.max(other.largest_index),
            has_fractional_label: self.has_fractional_label || other.has_fractional_label,
            has_query_ids: self.has_query_ids || other.has_query_ids,
        }
    }

    fn of_samples(files: &[InputFile]) -> Result<Self> {
        let mut survey = Self::default();
        for (at, file) in files.iter().enumerate() {
            if at >= FILES_SAMPLED && survey.has_rows {
                break;
            }
            if let Some(sample) = TextForm::of_lines(None).sample(file)? {
                let own = Self::of(&sample, &file.name)
                    .map_err(|error| binary_format_error(file).unwrap_or(error))?;
                survey = survey.with(own);
            }
        }
        Ok(survey)
    }

    fn of_everything(files: &Arc<[InputFile]>, workers: &Arc<ThreadPool>) -> Result<Self> {
        let (run, own_files) = (RunContext::new(workers), files.clone());
        let jobs =
            text_jobs(files.clone(), TableOrigin::Files(files).everything(), &run, move |file, _, _| {
                let name = own_files[file].name.clone();
                Ok(Some(lines_for(move |chunk| Self::of(&chunk, &name))))
            });
        block_on_stream(in_order(jobs, &run, |_| 0)).try_fold(Self::default(), |survey, chunks| {
            cancel::check()?;
            Ok(chunks?.into_iter().fold(survey, Self::with))
        })
    }
}

fn lines_for<W>(work: W) -> OpenText<W> {
    OpenText { form: TextForm::of_lines(None), row_bytes: TYPICAL_LINE_BYTES, work }
}

#[derive(Clone)]
pub(super) struct LibsvmTable {
    files: Arc<[InputFile]>,
    names: Vec<String>,
    width: usize,
    /// The index of the first feature: 0 or 1.
    first_index: usize,
    has_whole_labels: bool,
    /// Whether some label with a fraction has been seen. All versions of the table share it.
    has_met_fraction: Arc<AtomicBool>,
}

impl LibsvmTable {
    /// With no width among the `options`, this reads all of the files to find it.
    pub fn open(
        files: Arc<[InputFile]>,
        options: LibsvmOptions,
        workers: &Arc<ThreadPool>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut survey = Survey::of_samples(&files)?;
        if !survey.has_rows {
            return Err(Error::data(format!("{}: the file is empty", files[0].name)));
        }
        if options.width.is_none() {
            survey = Survey::of_everything(&files, workers)?;
        }
        // A test file whose first feature is always zero would otherwise be shifted against its training file.
        let fits_both =
            options.width.is_some_and(|width| !survey.has_index_zero && survey.largest_index < width);
        if fits_both && options.zero_based.is_none() {
            warnings.push(format!(
                "{}: took the indices to count from 1, but they could count from 0, as scikit-learn writes them. Use \
                 read_libsvm(..., zero_based => false) or zero_based => true",
                files[0].name
            ));
        }
        let first_index = usize::from(!options.zero_based.unwrap_or(survey.has_index_zero));
        Ok(Self {
            files,
            names: NAMES[..2 + usize::from(survey.has_query_ids)]
                .iter()
                .map(|name| (*name).to_owned())
                .collect(),
            width: options.width.unwrap_or((survey.largest_index + 1 - first_index).max(1)),
            first_index,
            has_whole_labels: !survey.has_fractional_label,
            has_met_fraction: Arc::new(survey.has_fractional_label.into()),
        })
    }

    fn tensor(&self) -> TensorType {
        TensorType::flat(Dtype::Float32, self.width)
    }

    fn decode(
        &self,
        file: usize,
        chunk: &TextChunk,
        columns: &[usize],
        pool: &OutputPool,
    ) -> Result<ScannedRows> {
        let (texts, lines): (Vec<&[u8]>, Vec<u64>) = row_lines(chunk).unzip();
        let error = |row: usize, column: Option<&str>, message: String| {
            Error::data(message).at(Location::new(&self.files[file].name, lines[row], column))
        };
        let parse = |at: usize| SparseRow::of(texts[at]).map_err(|cause| error(at, None, cause));
        let rows: Vec<SparseRow> = (0..texts.len()).map(parse).collect::<Result<_>>()?;
        let array = |column: &usize| -> Result<ArrayRef> {
            let in_column = |(row, message)| error(row, Some(NAMES[*column]), message);
            Ok(match *column {
                LABEL if !self.has_whole_labels => {
                    Arc::new(Float64Array::from(labels::<f64>(&rows).map_err(in_column)?))
                }
                LABEL => {
                    Arc::new(Int64Array::from(labels::<i64>(&rows).map_err(|(row, _)| {
                        match number::<f64>(rows[row].label) {
                            Ok(label) => self.too_narrow(in_column((row, late_fraction_message(label)))),
                            Err(message) => in_column((row, message)),
                        }
                    })?))
                }
                FEATURES => {
                    let mut elements = pool.buffer::<f32>(rows.len() * self.width)?;
                    for (at, (row, out)) in rows.iter().zip(elements.chunks_exact_mut(self.width)).enumerate()
                    {
                        self.scatter(row, out).map_err(|message| in_column((at, message)))?;
                    }
                    self.tensor().array(primitive(elements.freeze(rows.len() * self.width)), None)
                }
                _ => Arc::new(rows.iter().map(|row| row.query_id).collect::<Int64Array>()),
            })
        };
        let arrays = columns.iter().map(array).collect::<Result<_>>()?;
        Ok(ScannedRows { file, arrays, lines, odd_lines: Vec::new(), doubts: Vec::new() })
    }

    /// Writes the row's entries to `out`, and zero to all other elements.
    fn scatter(&self, row: &SparseRow, out: &mut [f32]) -> Result<(), String> {
        out.fill(0.0);
        let mut least = self.first_index;
        for entry in row.entries() {
            let (index, value) = entry?;
            if index < least {
                return Err(match index < self.first_index {
                    true => "the index 0 is used, and the others were counted from 1. Use read_libsvm(..., zero_based => true)".to_owned(),
                    false => format!("the index {index} follows {}, but the indices of a row must rise", least - 1),
                });
            }
            let Some(element) = out.get_mut(index - self.first_index) else {
                return Err(format!("the index {index} does not fit a width of {}", self.width));
            };
            (*element, least) = (number(value)?, index + 1);
        }
        Ok(())
    }

    fn too_narrow(&self, error: Error) -> Error {
        let has_met_fraction = self.has_met_fraction.clone();
        error.caused_by(TypeTooNarrow::new(NAMES[LABEL], move |_| {
            has_met_fraction.store(true, Ordering::Relaxed);
            Ok(true)
        }))
    }
}

/// An error has the row's position and the message.
fn labels<T: Element>(rows: &[SparseRow]) -> Result<Vec<T>, (usize, String)> {
    rows.iter().enumerate().map(|(at, row)| number(row.label).map_err(|message| (at, message))).collect()
}

/// The query plans again if it can, so this is written for the case where it cannot.
fn late_fraction_message(label: f64) -> String {
    format!(
        "{label} is not an integer, and earlier rows were already handed out as BIGINT. Use \
         CAST(label AS DOUBLE) AS label"
    )
}

impl Table for LibsvmTable {
    fn format(&self) -> String {
        "LIBSVM".to_owned()
    }

    fn origin(&self) -> TableOrigin<'_> {
        TableOrigin::Files(&self.files)
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn data_type(&self, column: usize) -> DataType {
        match column {
            LABEL if !self.has_whole_labels => DataType::Float64,
            FEATURES => self.tensor().data_type(),
            _ => DataType::Int64,
        }
    }

    fn can_pack(&self, _: usize) -> bool {
        false
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        let columns: Arc<[usize]> = projections.iter().map(|projection| projection.columns()[0]).collect();
        let run = run.for_rows_of(self.width);
        let pool = run.pool.clone();
        text_jobs(self.files.clone(), segments, &run, move |file, _, _| {
            let (table, columns, pool) = (self.clone(), columns.clone(), pool.clone());
            Ok(Some(lines_for(move |chunk| table.decode(file, &chunk, &columns, &pool))))
        })
    }

    fn widened(&self) -> Option<Arc<dyn Table>> {
        Some(Arc::new(Self {
            has_whole_labels: !self.has_met_fraction.load(Ordering::Relaxed),
            ..self.clone()
        }))
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
