//! One or more CSV files as a table, with column types that can widen.
//!
//! Types are guessed from a sample: the first rows of the first few files. If a scan then meets a cell that
//! its column's type cannot hold, it fails with [`TypeTooNarrow`]. The query adds that cell to the
//! evidence, and plans again with the wider type. A [`CsvTable`] has the types of one plan, and all the
//! tables over the same files share the evidence through [`CsvFiles`].
//!
//! A *chunk* is a run of whole rows of text, about 512 KiB, which one job decodes. A *profile* is a tally
//! of the kinds of cell that have been seen in one column.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::DataType;
use colfeed_common::{find_name, suggestion};
use colfeed_csv::{
    BufferPool, Caveat, ChunkSize, ColumnKind, ColumnProfile, ColumnType, CsvOptions, DecodeError, Decoder,
    FileLayout, SniffInput, TextChunk, TypeBasis, profile_chunk, profile_columns, sniff,
};
use colfeed_tensor::{InstructionSet, ScanProjection};
use futures::executor::block_on_stream;
use parking_lot::Mutex;

use super::files::InputFile;
use super::inspect::{ColumnFacts, Inspection};
use super::{
    FileColumns, ScannedRows, SplitPoints, Table, TableOrigin, TextForm, each_segment, match_columns,
};
use crate::error::{Error, Result};
use crate::exec::{Job, Jobs, RunContext, Segment, in_order};

/// How many files are sampled for the types. The others are first opened when the scan reaches them.
const FILES_SAMPLED: usize = 8;
/// Each widening costs a restart, so after this many the whole input is surveyed in one pass.
const WIDENINGS_BEFORE_A_SURVEY: usize = 2;
/// How much `inspect` reads: about a quarter of a gigabyte, which takes a few seconds.
const CHUNKS_INSPECTED: usize = 512;
/// How far planning looks for the first value of a column, about 128 MB. A column can be empty to its
/// end, and the first batch must not wait for all of a huge input.
const CHUNKS_LOOKED_AHEAD: usize = 256;

/// A file's layout, and where it has each of the table's columns.
#[derive(Clone)]
struct MatchedFile {
    layout: Arc<FileLayout>,
    /// For each column of the table, its position in this file's rows.
    positions: Arc<[usize]>,
}

/// What every version of a CSV table shares: the files, their layouts and the evidence about types.
struct CsvFiles {
    files: Arc<[InputFile]>,
    options: CsvOptions,
    /// The layout of the first file that is not empty. It gives the table's column names and their order.
    first: Arc<FileLayout>,
    /// One entry for each file that was sampled, from the first file on. It is `None` for an empty file.
    sampled: Vec<Option<MatchedFile>>,
    /// For each column, the type that the query gave it, if any.
    declared: Vec<Option<ColumnKind>>,
    /// Types that another process has decided on, and that only it can widen.
    fixed: Option<Vec<ColumnType>>,
    evidence: Mutex<TypeEvidence>,
}

/// What the sample, the scans and the planner have found out about the columns' types.
struct TypeEvidence {
    profiles: Vec<ColumnProfile>,
    /// How many times a scan has failed with a type that was too narrow.
    widenings: usize,
    /// The columns whose first value planning has looked for.
    looked_for: HashSet<usize>,
}

/// The result of [`CsvFiles::survey`].
struct Survey {
    profiles: Vec<ColumnProfile>,
    rows: u64,
    /// Whether the survey reached the end of the input.
    is_complete: bool,
}

/// CSV files as a table, with the types that were known when this value was made.
pub(super) struct CsvTable {
    shared: Arc<CsvFiles>,
    types: Vec<ColumnType>,
}

/// The source of the error for a cell that its column's guessed type cannot hold.
#[derive(thiserror::Error)]
#[error("the type that was guessed for column {} is too narrow", table.names()[*column])]
pub(crate) struct TypeTooNarrow {
    table: Arc<CsvTable>,
    column: usize,
    /// The profile of that one cell.
    cell: ColumnProfile,
}

impl TypeTooNarrow {
    /// Adds the cell to what is known of its column. Returns whether the next plan will have another type.
    pub fn widen(&self, run: &RunContext) -> Result<bool> {
        let shared = &self.table.shared;
        if shared.fixed.is_some() {
            return Ok(false);
        }
        let mut evidence = shared.evidence.lock();
        evidence.widenings += 1;
        if evidence.widenings == WIDENINGS_BEFORE_A_SURVEY + 1 {
            evidence.profiles = shared.survey(usize::MAX, false, run)?.profiles;
        }
        let profile = &mut evidence.profiles[self.column];
        profile.merge(self.cell.clone());
        let ColumnType { kind, basis } = self.table.types[self.column];
        Ok(basis == TypeBasis::Unknown || profile.kind(shared.options.skip_bad_rows) != kind)
    }
}

impl fmt::Debug for TypeTooNarrow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl CsvTable {
    /// Samples the first files. `fixed` gives column types to use in place of the guesses.
    pub fn open(
        files: Arc<[InputFile]>,
        options: CsvOptions,
        fixed: Option<Vec<ColumnType>>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        files.iter().take(FILES_SAMPLED).for_each(InputFile::prefetch);
        let buffers = BufferPool::default();
        let mut sampled: Vec<Option<MatchedFile>> = Vec::new();
        let mut found: Option<(Arc<FileLayout>, Vec<ColumnProfile>)> = None;
        for file in files.iter() {
            if found.is_some() && sampled.len() >= FILES_SAMPLED {
                break;
            }
            let first = found.as_ref().map(|(first, _)| &**first);
            let Some((matched, sample)) = sniff_file(file, &options, first, &buffers)? else {
                sampled.push(None);
                continue;
            };
            warnings.extend(matched.layout.warnings.iter().cloned());
            match &mut found {
                Some((_, profiles)) => merge(profiles, sample, &matched),
                None => found = Some((matched.layout.clone(), sample)),
            }
            sampled.push(Some(matched));
        }
        let (first, profiles) =
            found.ok_or_else(|| Error::data(format!("{}: the file is empty", files[0].name)))?;
        let shared = CsvFiles {
            declared: declared_kinds(&options, &first)?,
            evidence: Mutex::new(TypeEvidence { profiles, widenings: 0, looked_for: HashSet::new() }),
            files,
            options,
            first,
            sampled,
            fixed,
        };
        Ok(Self::with_current_types(&Arc::new(shared)))
    }

    fn with_current_types(shared: &Arc<CsvFiles>) -> Self {
        let evidence = shared.evidence.lock();
        let column_type = |(profile, declared): (&ColumnProfile, &Option<ColumnKind>)| match *declared {
            Some(kind) => ColumnType { kind, basis: TypeBasis::Declared },
            None => ColumnType {
                kind: profile.kind(shared.options.skip_bad_rows),
                basis: if profile.is_blank() { TypeBasis::Unknown } else { TypeBasis::Sampled },
            },
        };
        let mut guessed: Vec<_> = evidence.profiles.iter().zip(&shared.declared).map(column_type).collect();
        for column in &shared.options.text_columns {
            guessed[*column] = ColumnType { kind: ColumnKind::Text, basis: TypeBasis::Sampled };
        }
        Self { types: shared.fixed.clone().unwrap_or(guessed), shared: shared.clone() }
    }

    /// A decoder for one file. The file may have its columns in another order than the table, so the types
    /// and the projections are translated to the file's positions.
    fn decoder(&self, matched: &MatchedFile, projections: &[ScanProjection]) -> Decoder {
        let at = |column: &usize| matched.positions[*column];
        let mut types = self.types.clone();
        for (position, column_type) in matched.positions.iter().zip(&self.types) {
            types[*position] = *column_type;
        }
        let in_file = projections.iter().map(|projection| match projection {
            ScanProjection::Column(column) => ScanProjection::Column(at(column)),
            ScanProjection::Tensor(columns, packing) => {
                ScanProjection::Tensor(columns.iter().map(at).collect(), packing.clone())
            }
            ScanProjection::Hashed(columns, buckets) => {
                ScanProjection::Hashed(columns.iter().map(at).collect(), *buckets)
            }
        });
        Decoder::new(matched.layout.clone(), types, in_file.collect())
    }
}

impl CsvFiles {
    /// The layout of a file, which is sniffed here unless it was sampled. `None` for an empty file.
    fn matched(&self, file: usize, buffers: &BufferPool) -> Result<Option<MatchedFile>> {
        match self.sampled.get(file) {
            Some(matched) => Ok(matched.clone()),
            None => Ok(sniff_file(&self.files[file], &self.options, Some(&self.first), buffers)?
                .map(|(matched, _)| matched)),
        }
    }

    fn form(&self, layout: &FileLayout) -> TextForm {
        TextForm {
            dialect: layout.dialect.clone(),
            encoding: self.options.encoding,
            lines_before_data: layout.lines_before_data,
        }
    }

    /// Makes one job for each chunk of `segments`. `prepare` is called once for each segment, with the
    /// file's index and layout, and returns the function that the jobs apply to that segment's chunks.
    fn jobs<T, W>(
        self: &Arc<Self>,
        segments: Vec<Segment>,
        run: &RunContext,
        prepare: impl Fn(usize, MatchedFile) -> W + Send + 'static,
    ) -> Jobs<T>
    where
        T: 'static,
        W: Fn(TextChunk) -> Result<T> + Send + Sync + 'static,
    {
        let (shared, run) = (self.clone(), run.clone());
        let buffers = BufferPool::default();
        // The count runs on from one segment to the next, so that chunks end at multiples of
        // `run.row_multiple` rows of the whole scan.
        let rows_before = Arc::new(Mutex::new(0));
        each_segment(self.files.clone(), segments, move |segment| {
            let at = segment.file;
            let Some(matched) = shared.matched(at, &buffers)? else {
                return Ok(Box::new(std::iter::empty()));
            };
            matched.layout.warnings.iter().for_each(|doubt| run.report.remark(doubt));
            let mut splitter = shared.form(&matched.layout).splitter(
                &shared.files[at],
                segment,
                ChunkSize::at_multiples_of(run.row_multiple).at_most(run.max_batch_rows),
                &buffers,
            )?;
            splitter.rows_before = *rows_before.lock();
            let work = Arc::new(prepare(at, matched));
            let rows_before = rows_before.clone();
            Ok(Box::new(std::iter::from_fn(move || {
                let chunk = splitter.next_chunk().map_err(Error::from).transpose()?;
                *rows_before.lock() = splitter.rows_before;
                let work = work.clone();
                Some(chunk.map(|chunk| Box::new(move || work(chunk)) as Job<T>))
            })))
        })
    }

    /// Profiles every cell of the first `max_chunks` chunks. A row of the wrong shape is an error if
    /// `strict`, and is skipped otherwise.
    fn survey(self: &Arc<Self>, max_chunks: usize, strict: bool, run: &RunContext) -> Result<Survey> {
        let jobs = self.jobs(TableOrigin::Files(&self.files).everything(), run, move |_, matched| {
            move |chunk| Ok((profile_chunk(&chunk, &matched.layout, strict)?, matched.clone()))
        });
        let mut chunks = block_on_stream(Box::pin(in_order(jobs, run))).fuse();
        let mut profiles = vec![ColumnProfile::default(); self.first.names.len()];
        let mut rows = 0;
        for chunk in chunks.by_ref().take(max_chunks) {
            crate::exec::cancel::check()?;
            let ((tallies, more_rows), matched) = chunk?;
            merge(&mut profiles, tallies, &matched);
            rows += more_rows;
        }
        Ok(Survey { profiles, rows, is_complete: chunks.next().is_none() })
    }
}

/// Adds the profiles of one file, which are in that file's column order, to those of the table.
fn merge(profiles: &mut [ColumnProfile], mut of_file: Vec<ColumnProfile>, matched: &MatchedFile) {
    for (profile, position) in profiles.iter_mut().zip(&*matched.positions) {
        profile.merge(std::mem::take(&mut of_file[*position]));
    }
}

/// Detects the layout of a file, matches its columns with those of the `first` file, and profiles its first
/// rows. `None` for an empty file.
fn sniff_file(
    file: &InputFile,
    options: &CsvOptions,
    first: Option<&FileLayout>,
    buffers: &BufferPool,
) -> Result<Option<(MatchedFile, Vec<ColumnProfile>)>> {
    let mut options = options.clone();
    // If the first file has a header, the others are taken to have one too.
    options.header = options.header.or(first.and_then(|first| first.has_header.then_some(true)));
    let open = || file.open_text(options.encoding, Segment::EVERYTHING).map_err(std::io::Error::other);
    let Some((layout, profiles)) = sniff(&SniffInput { name: &file.name, open: &open, buffers }, &options)?
    else {
        return Ok(None);
    };
    let first = first.unwrap_or(&layout);
    let positions = match_columns(
        FileColumns { file: &first.file, names: &first.names },
        FileColumns { file: &layout.file, names: &layout.names },
    )?
    .into();
    Ok(Some((MatchedFile { layout: Arc::new(layout), positions }, profiles)))
}

/// For each column, the type that the options `types` and `all_text` give it, if any.
fn declared_kinds(options: &CsvOptions, layout: &FileLayout) -> Result<Vec<Option<ColumnKind>>> {
    let mut kinds = vec![options.all_text.then_some(ColumnKind::Text); layout.names.len()];
    for (name, kind) in &options.types {
        let names = || layout.names.iter().map(String::as_str);
        let column = find_name(name, false, names()).ok_or_else(|| {
            Error::sql(format!(
                "types names a column {name}, which {} does not have{}",
                layout.file,
                suggestion(name, names())
            ))
        })?;
        kinds[column] = Some(*kind);
    }
    Ok(kinds)
}

impl Table for CsvTable {
    fn format(&self) -> String {
        format!("csv, kernel={}", InstructionSet::best().name())
    }

    fn origin(&self) -> TableOrigin<'_> {
        TableOrigin::Files(&self.shared.files)
    }

    fn has_header(&self) -> Option<bool> {
        Some(self.shared.first.has_header)
    }

    /// Divides the files' size by the length of the first file's sampled rows. `None` if a file is
    /// compressed.
    fn estimated_rows(&self) -> Option<u64> {
        let bytes = self
            .shared
            .files
            .iter()
            .map(|file| (!file.is_compressed()).then(|| file.bytes()))
            .sum::<Option<u64>>()?;
        Some((bytes as f64 / self.shared.first.row_bytes?) as u64)
    }

    fn names(&self) -> &[String] {
        &self.shared.first.names
    }

    fn data_type(&self, column: usize) -> DataType {
        self.types[column].kind.data_type()
    }

    fn can_pack(&self, column: usize) -> bool {
        match self.types[column] {
            // A declared integer has to be checked as one.
            ColumnType { kind: ColumnKind::Integer, basis } => basis != TypeBasis::Declared,
            ColumnType { kind, .. } => {
                matches!(kind, ColumnKind::Float | ColumnKind::Boolean | ColumnKind::Text)
            }
        }
    }

    fn can_hash(&self, column: usize) -> bool {
        // Numbers are hashed by their value, and not as they are written.
        self.types[column].kind == ColumnKind::Text
    }

    fn split_points(&self, file: usize) -> Result<SplitPoints> {
        Ok(self
            .shared
            .matched(file, &BufferPool::default())?
            .map_or(SplitPoints::None, |matched| SplitPoints::Text(self.shared.form(&matched.layout))))
    }

    fn guessed_types(&self) -> Option<&[ColumnType]> {
        Some(&self.types)
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Jobs<ScannedRows> {
        let own_run = run.clone();
        self.shared.clone().jobs(segments, run, move |file, matched| {
            let decoder = self.decoder(&matched, &projections);
            let (table, run) = (self.clone(), own_run.clone());
            move |chunk| match decoder.decode(&chunk, &run.pool) {
                Ok(decoded) => Ok(ScannedRows {
                    file,
                    arrays: decoded.arrays,
                    lines: decoded.lines,
                    odd_lines: decoded.odd_lines,
                }),
                Err(DecodeError { error, unfit_cell: None }) => Err(error.into()),
                Err(DecodeError { error, unfit_cell: Some(unfit) }) => {
                    let column = matched.positions.iter().position(|at| *at == unfit.column);
                    let column = column.expect("every column is matched");
                    let cause = TypeTooNarrow { table: table.clone(), column, cell: unfit.profile };
                    Err(Error::from(error).caused_by(cause))
                }
            }
        })
    }

    /// A column with no value in the sample takes its type from the chunk that holds its first value.
    fn look_ahead(&self, columns: &[usize], run: &RunContext) -> Result<bool> {
        // Each column is looked for only once, whether or not a value is found.
        let mut blank = Vec::new();
        for &column in columns {
            if self.types[column].basis == TypeBasis::Unknown
                && self.shared.evidence.lock().looked_for.insert(column)
            {
                blank.push(column);
            }
        }
        if blank.is_empty() || self.shared.fixed.is_some() {
            return Ok(false);
        }
        let sought = blank.clone();
        let jobs = self.shared.jobs(self.origin().everything(), run, move |_, matched| {
            let positions: Vec<usize> = sought.iter().map(|column| matched.positions[*column]).collect();
            move |chunk| Ok(profile_columns(&chunk, &matched.layout, &positions)?)
        });
        let mut found = 0;
        // An error in the input is left for the scan, which may end before it.
        for tallies in
            block_on_stream(Box::pin(in_order(jobs, run))).take(CHUNKS_LOOKED_AHEAD).map_while(Result::ok)
        {
            crate::exec::cancel::check()?;
            let profiles = &mut self.shared.evidence.lock().profiles;
            for (column, tally) in blank.iter().zip(tallies).filter(|(_, tally)| !tally.is_blank()) {
                found += usize::from(profiles[*column].is_blank());
                profiles[*column].merge(tally);
            }
            if found == blank.len() {
                break;
            }
        }
        Ok(found > 0)
    }

    fn moves_times_to_utc(&self, column: usize) -> Option<bool> {
        self.shared.evidence.lock().profiles[column].moves_times_to_utc()
    }

    fn widened(&self) -> Option<Arc<dyn Table>> {
        Some(Arc::new(Self::with_current_types(&self.shared)))
    }

    fn caveat(&self, column: usize) -> Option<Caveat> {
        let guessed_text =
            self.types[column] == ColumnType { kind: ColumnKind::Text, basis: TypeBasis::Sampled };
        if guessed_text { self.shared.evidence.lock().profiles[column].caveat() } else { None }
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        let Survey { profiles, rows, is_complete } = self.shared.survey(CHUNKS_INSPECTED, true, run)?;
        let missing: Vec<u64> = profiles.iter().map(ColumnProfile::missing).collect();
        self.shared.evidence.lock().profiles = profiles;
        let table = Self::with_current_types(&self.shared);
        let facts = |(column, missing): (usize, u64)| ColumnFacts {
            type_name: table.types[column].kind.sql_name().to_owned(),
            ..ColumnFacts::of(&table, column, missing)
        };
        let columns = missing.into_iter().enumerate().map(facts).collect();
        Ok(Inspection::new(&table, Some(&self.shared.first), rows, is_complete, columns))
    }
}
