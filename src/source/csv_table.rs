//! One or more CSV files as a table, with column types that can widen.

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
use super::{ScannedRows, SplitPoints, Table, TableOrigin, TextForm, each_segment, match_columns};
use crate::error::{Error, Result};
use crate::exec::{Job, Jobs, RunContext, Segment, in_order};

/// Files whose first rows decide the types. The rest are looked at when the scan reaches them.
const FILES_SAMPLED: usize = 8;
/// Each widening costs a restart, so after this many the whole input is surveyed in one pass.
const WIDENINGS_BEFORE_A_SURVEY: usize = 2;
/// About a quarter of a gigabyte, which keeps `inspect` to a few seconds.
const CHUNKS_INSPECTED: usize = 512;
/// How far planning looks for the first value of a column, about 128 MB. A column can be empty to its
/// end, and the first batch must not wait for all of a huge input.
const CHUNKS_LOOKED_AHEAD: usize = 256;

/// A file's layout, and where it has each of the table's columns.
#[derive(Clone)]
struct MatchedFile {
    layout: Arc<FileLayout>,
    positions: Arc<[usize]>,
}

struct CsvFiles {
    files: Arc<[InputFile]>,
    options: CsvOptions,
    first: Arc<FileLayout>,
    /// For the files that were sampled. An empty file has none.
    sampled: Vec<Option<MatchedFile>>,
    declared: Vec<Option<ColumnKind>>,
    /// Types that another process has decided on, and that only it can widen.
    fixed: Option<Vec<ColumnType>>,
    known: Mutex<TypeEvidence>,
}

struct TypeEvidence {
    profiles: Vec<ColumnProfile>,
    widenings: usize,
    /// The columns whose first value planning has looked for.
    looked_for: HashSet<usize>,
}

/// The table with the types that were known at one time.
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
        let mut known = shared.known.lock();
        known.widenings += 1;
        if known.widenings == WIDENINGS_BEFORE_A_SURVEY + 1 {
            known.profiles = shared.survey(usize::MAX, false, run)?.0;
        }
        let profile = &mut known.profiles[self.column];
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
    pub fn open(
        files: Arc<[InputFile]>,
        options: CsvOptions,
        fixed: Option<Vec<ColumnType>>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        files.iter().take(FILES_SAMPLED).for_each(InputFile::expect);
        let buffers = BufferPool::default();
        let mut sampled: Vec<Option<MatchedFile>> = Vec::new();
        let mut found: Option<(Arc<FileLayout>, Vec<ColumnProfile>)> = None;
        for file in files.iter() {
            if found.is_some() && sampled.len() >= FILES_SAMPLED {
                break;
            }
            let first = found.as_ref().map(|(first, _)| &**first);
            let Some((matched, sample)) = look_at(file, &options, first, &buffers)? else {
                sampled.push(None);
                continue;
            };
            warnings.extend(matched.layout.doubts.iter().cloned());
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
            known: Mutex::new(TypeEvidence { profiles, widenings: 0, looked_for: HashSet::new() }),
            files,
            options,
            first,
            sampled,
            fixed,
        };
        Ok(Self::as_now_known(&Arc::new(shared)))
    }

    fn as_now_known(shared: &Arc<CsvFiles>) -> Self {
        let known = shared.known.lock();
        let column_type = |(profile, declared): (&ColumnProfile, &Option<ColumnKind>)| match *declared {
            Some(kind) => ColumnType { kind, basis: TypeBasis::Declared },
            None => ColumnType {
                kind: profile.kind(shared.options.skip_bad_rows),
                basis: if profile.is_blank() { TypeBasis::Unknown } else { TypeBasis::Sampled },
            },
        };
        let mut guessed: Vec<_> = known.profiles.iter().zip(&shared.declared).map(column_type).collect();
        for column in &shared.options.text_columns {
            guessed[*column] = ColumnType { kind: ColumnKind::Text, basis: TypeBasis::Sampled };
        }
        Self { types: shared.fixed.clone().unwrap_or(guessed), shared: shared.clone() }
    }

    fn decoder(&self, matched: &MatchedFile, wanted: &[ScanProjection]) -> Decoder {
        let at = |column: &usize| matched.positions[*column];
        let mut types = self.types.clone();
        for (position, column_type) in matched.positions.iter().zip(&self.types) {
            types[*position] = *column_type;
        }
        let wanted = wanted.iter().map(|wanted| match wanted {
            ScanProjection::Column(column) => ScanProjection::Column(at(column)),
            ScanProjection::Tensor(columns, packing) => {
                ScanProjection::Tensor(columns.iter().map(at).collect(), packing.clone())
            }
            ScanProjection::Hashed(columns, buckets) => {
                ScanProjection::Hashed(columns.iter().map(at).collect(), *buckets)
            }
        });
        Decoder::new(matched.layout.clone(), types, wanted.collect())
    }
}

impl CsvFiles {
    /// `None` for an empty file.
    fn matched(&self, file: usize, buffers: &BufferPool) -> Result<Option<MatchedFile>> {
        match self.sampled.get(file) {
            Some(matched) => Ok(matched.clone()),
            None => Ok(look_at(&self.files[file], &self.options, Some(&self.first), buffers)?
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

    /// A job for each chunk. `prepare` is called once a file, and gives the work for its chunks.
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
        let (shared, run, buffers) = (self.clone(), run.clone(), BufferPool::default());
        let rows_before = Arc::new(Mutex::new(0));
        each_segment(self.files.clone(), segments, move |segment| {
            let at = segment.file;
            let Some(matched) = shared.matched(at, &buffers)? else {
                return Ok(Box::new(std::iter::empty()));
            };
            matched.layout.doubts.iter().for_each(|doubt| run.report.remark(doubt));
            let mut splitter = shared.form(&matched.layout).splitter(
                &shared.files[at],
                segment,
                ChunkSize::at_multiples_of(run.row_multiple).at_most(run.max_batch_rows),
                &buffers,
            )?;
            splitter.rows_before = *rows_before.lock();
            let (work, rows_before) = (Arc::new(prepare(at, matched)), rows_before.clone());
            Ok(Box::new(std::iter::from_fn(move || {
                let chunk = splitter.next_chunk().map_err(Error::from).transpose()?;
                *rows_before.lock() = splitter.rows_before;
                let work = work.clone();
                Some(chunk.map(|chunk| Box::new(move || work(chunk)) as Job<T>))
            })))
        })
    }

    /// Tallies every cell of up to `max_chunks`. Also returns the rows, and whether that was all.
    fn survey(
        self: &Arc<Self>,
        max_chunks: usize,
        strict: bool,
        run: &RunContext,
    ) -> Result<(Vec<ColumnProfile>, u64, bool)> {
        let jobs = self.jobs(TableOrigin::Files(&self.files).everything(), run, move |_, matched| {
            move |chunk| Ok((profile_chunk(&chunk, &matched.layout, strict)?, matched.clone()))
        });
        let mut chunks = block_on_stream(Box::pin(in_order(jobs, run))).fuse();
        let (mut profiles, mut rows) = (vec![ColumnProfile::default(); self.first.names.len()], 0);
        for chunk in chunks.by_ref().take(max_chunks) {
            crate::exec::cancel::check()?;
            let ((tallies, more_rows), matched) = chunk?;
            merge(&mut profiles, tallies, &matched);
            rows += more_rows;
        }
        Ok((profiles, rows, chunks.next().is_none()))
    }
}

fn merge(profiles: &mut [ColumnProfile], mut of_file: Vec<ColumnProfile>, matched: &MatchedFile) {
    for (profile, position) in profiles.iter_mut().zip(&*matched.positions) {
        profile.merge(std::mem::take(&mut of_file[*position]));
    }
}

/// Sniffs a file, and matches its columns with those of the `first` one.
fn look_at(
    file: &InputFile,
    options: &CsvOptions,
    first: Option<&FileLayout>,
    buffers: &BufferPool,
) -> Result<Option<(MatchedFile, Vec<ColumnProfile>)>> {
    let mut options = options.clone();
    options.header = options.header.or(first.and_then(|first| first.has_header.then_some(true)));
    let open = || file.open_text(options.encoding, Segment::EVERYTHING).map_err(std::io::Error::other);
    let Some((layout, profiles)) = sniff(&SniffInput { name: &file.name, open: &open, buffers }, &options)?
    else {
        return Ok(None);
    };
    let first = first.unwrap_or(&layout);
    let positions = match_columns((&first.file, &first.names), (&layout.file, &layout.names))?.into();
    Ok(Some((MatchedFile { layout: Arc::new(layout), positions }, profiles)))
}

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
        wanted: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Jobs<ScannedRows> {
        let own_run = run.clone();
        self.shared.clone().jobs(segments, run, move |file, matched| {
            let (decoder, table, run) = (self.decoder(&matched, &wanted), self.clone(), own_run.clone());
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

    /// A column with no value in the sample takes its type from the chunk that has its first.
    fn look_ahead(&self, columns: &[usize], run: &RunContext) -> Result<bool> {
        let is_blank = |column: &usize| self.types[*column].basis == TypeBasis::Unknown;
        let is_new = |column: &usize| self.shared.known.lock().looked_for.insert(*column);
        let blank: Arc<[usize]> = columns.iter().copied().filter(is_blank).filter(is_new).collect();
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
            let profiles = &mut self.shared.known.lock().profiles;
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
        self.shared.known.lock().profiles[column].moves_times_to_utc()
    }

    fn widened(&self) -> Option<Arc<dyn Table>> {
        Some(Arc::new(Self::as_now_known(&self.shared)))
    }

    fn caveat(&self, column: usize) -> Option<Caveat> {
        let guessed_text =
            self.types[column] == ColumnType { kind: ColumnKind::Text, basis: TypeBasis::Sampled };
        guessed_text.then(|| self.shared.known.lock().profiles[column].caveat())?
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        let (profiles, rows, complete) = self.shared.survey(CHUNKS_INSPECTED, true, run)?;
        let missing: Vec<u64> = profiles.iter().map(ColumnProfile::missing).collect();
        self.shared.known.lock().profiles = profiles;
        let table = Self::as_now_known(&self.shared);
        let facts = |(column, missing): (usize, u64)| ColumnFacts {
            type_name: table.types[column].kind.sql_name().to_owned(),
            ..ColumnFacts::of(&table, column, missing)
        };
        let columns = missing.into_iter().enumerate().map(facts).collect();
        Ok(Inspection::new(&table, Some(&self.shared.first), rows, complete, columns))
    }
}
