//! One or more CSV files as a table, with column types that can widen.
//!
//! Types are guessed from a sample: the first rows of the first few files. If a scan then meets a cell that
//! its column's type cannot hold, it fails with [`TypeTooNarrow`]. The query adds that cell to the
//! evidence, and plans again with the wider type. A [`CsvTable`] has the types of one plan, and all the
//! tables over the same files share the evidence through [`CsvFiles`].
//!
//! A *chunk* is a run of whole rows of text, about 512 KiB, which one job decodes. A *profile* is a tally
//! of the kinds of cell that have been seen in one column.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::DataType;
use colfeed_common::{find_name, suggestion};
use colfeed_csv::{
    BufferPool, Caveat, ColumnKind, ColumnProfile, ColumnType, CsvOptions, DecodeError, Decoder, Doubt,
    FileLayout, KeyUse, TextChunk, TypeBasis, profile_chunk, profile_columns,
};
use colfeed_tensor::{InstructionSet, ScanProjection};
use futures::executor::block_on_stream;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::csv_sample::{MatchedFile, Sample, match_later_file, sample_files};
use super::files::InputFile;
use super::inspect::{ColumnFacts, Inspection};
use super::text_form::TextInput;
use super::text_jobs::{OpenText, text_jobs};
use super::{ScannedMorsel, ScannedRows, Table, TableOrigin, TextForm, TypeTooNarrow};
use crate::error::{Error, Result};
use crate::exec::{Parts, RunContext, Segment, in_order};

/// Each widening costs a restart, so after this many the whole input is surveyed in one pass.
const WIDENINGS_BEFORE_A_SURVEY: usize = 2;
/// How much `inspect` reads: about a quarter of a gigabyte, which takes a few seconds.
const CHUNKS_INSPECTED: usize = 512;
/// How far planning looks for the first value of a column, about 128 MB. A column can be empty to its
/// end, and the first batch must not wait for all of a huge input.
const CHUNKS_LOOKED_AHEAD: usize = 256;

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
    /// The columns that some statement uses as keys.
    keys: Mutex<BTreeMap<usize, KeyUse>>,
    /// For each guess about a layout, the warning of the first file for which it was made.
    doubts: Mutex<HashMap<String, String>>,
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

impl CsvTable {
    /// Adds the profile of one `cell` to what is known of its column. See [`TypeTooNarrow::widen`].
    fn widen(&self, column: usize, cell: &ColumnProfile, run: &RunContext) -> Result<bool> {
        let shared = &self.shared;
        if shared.fixed.is_some() {
            return Ok(false);
        }
        let mut evidence = shared.evidence.lock();
        evidence.widenings += 1;
        if evidence.widenings == WIDENINGS_BEFORE_A_SURVEY + 1 {
            evidence.profiles = shared.survey(usize::MAX, false, run)?.profiles;
        }
        let profile = &mut evidence.profiles[column];
        profile.merge(cell.clone());
        let ColumnType { kind, basis } = self.types[column];
        Ok(basis == TypeBasis::Unknown || profile.kind(shared.options.skip_bad_rows) != kind)
    }

    /// Samples the first files. `fixed` gives column types to use in place of the guesses.
    pub fn open(
        files: Arc<[InputFile]>,
        options: CsvOptions,
        fixed: Option<Vec<ColumnType>>,
        workers: &ThreadPool,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let Sample { first, files: sampled, profiles } = sample_files(&files, &options, workers)?;
        let shared = CsvFiles {
            declared: declared_kinds(&options, &first)?,
            evidence: Mutex::new(TypeEvidence { profiles, widenings: 0, looked_for: HashSet::new() }),
            files,
            options,
            first,
            sampled,
            fixed,
            keys: Mutex::default(),
            doubts: Mutex::default(),
        };
        for warning in shared.sampled.iter().flatten().flat_map(|matched| shared.warnings_of(&matched.layout))
        {
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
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
        let mut types = self.types.clone();
        for (position, column_type) in matched.positions.iter().zip(&self.types) {
            types[*position] = *column_type;
        }
        let in_file =
            projections.iter().map(|projection| projection.moved(|column| matched.positions[column]));
        let mut decoder = Decoder::new(matched.layout.clone(), types, in_file.collect());
        let mut keys = self.shared.keys.lock().clone();
        for projection in
            projections.iter().filter(|projection| matches!(projection, ScanProjection::LookedUp(..)))
        {
            keys.extend(projection.columns().iter().map(|column| (*column, KeyUse::Category)));
        }
        // A column that this scan does not read is a key of another statement.
        keys.retain(|column, _| projections.iter().any(|projection| projection.columns().contains(column)));
        decoder.keys = keys.into_iter().map(|(column, usage)| (matched.positions[column], usage)).collect();
        decoder
    }
}

impl CsvFiles {
    /// The layout of a file, which is sniffed here unless it was sampled. `None` for an empty file.
    fn matched(&self, file: usize, input: &TextInput, buffers: &BufferPool) -> Result<Option<MatchedFile>> {
        match self.sampled.get(file) {
            Some(matched) => Ok(matched.clone()),
            None => match_later_file(input, &self.options, &self.first, buffers),
        }
    }

    /// A guess that an earlier file has shared gets that file's warning, which the user is given only once.
    fn warnings_of(&self, layout: &FileLayout) -> Vec<String> {
        let mut known = self.doubts.lock();
        let first =
            |doubt: &Doubt| known.entry(doubt.guess.clone()).or_insert_with(|| doubt.message.clone()).clone();
        layout.doubts.iter().map(first).collect()
    }

    fn form(&self, layout: &FileLayout) -> TextForm {
        TextForm {
            dialect: layout.dialect.clone(),
            encoding: self.options.encoding,
            lines_before_data: layout.lines_before_data,
        }
    }

    /// Makes the jobs that read `segments`. `prepare` is called once for each segment, with the file's index
    /// and layout, and returns the function that the jobs apply to that segment's chunks.
    fn jobs<T, W>(
        self: &Arc<Self>,
        segments: Vec<Segment>,
        run: &RunContext,
        prepare: impl Fn(usize, MatchedFile) -> W + Send + Sync + 'static,
    ) -> Parts<Vec<T>>
    where
        T: 'static,
        W: Fn(TextChunk) -> Result<T> + Send + Sync + 'static,
    {
        let shared = self.clone();
        // A block shuffle comes back to a file many times, and finding its layout costs more than reading a block.
        let in_parts = segments.iter().filter(|segment| segment.range != Segment::EVERYTHING);
        let layouts: HashMap<usize, OnceLock<_>> =
            in_parts.map(|segment| (segment.file, OnceLock::new())).collect();
        text_jobs(self.files.clone(), segments, run, move |file, input, buffers| {
            let find = || shared.matched(file, input, buffers);
            let matched = layouts.get(&file).map_or_else(find, |layout| layout.get_or_init(find).clone());
            Ok(matched?.map(|matched| OpenText {
                form: shared.form(&matched.layout),
                // With no row to measure, assume a short number in each cell.
                row_bytes: matched.layout.row_bytes.unwrap_or(8.0 * matched.positions.len() as f64),
                work: prepare(file, matched),
            }))
        })
    }

    /// Applies the functions that `prepare` gives to every chunk of the table, as [`Self::jobs`] does, and
    /// returns their results in order. Each has a profile for up to all of the columns.
    fn profiles<T, W>(
        self: &Arc<Self>,
        run: &RunContext,
        prepare: impl Fn(MatchedFile) -> W + Send + Sync + 'static,
    ) -> impl Iterator<Item = Result<(Vec<ColumnProfile>, T)>>
    where
        T: Send + 'static,
        W: Fn(TextChunk) -> Result<(Vec<ColumnProfile>, T)> + Send + Sync + 'static,
    {
        let jobs = self.jobs(TableOrigin::Files(&self.files).everything(), run, move |_, file| prepare(file));
        let results =
            in_order(jobs, run, |chunks| chunks.iter().map(|chunk| size_of_val(&chunk.0[..])).sum());
        block_on_stream(results).flat_map(|morsel| match morsel {
            Ok(chunks) => chunks.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// Profiles every cell of the first `max_chunks` chunks. A row of the wrong shape is an error if
    /// `strict`, and is skipped otherwise.
    fn survey(self: &Arc<Self>, max_chunks: usize, strict: bool, run: &RunContext) -> Result<Survey> {
        let mut chunks = self.profiles(run, move |matched| {
            move |chunk| {
                let (profiles, rows) = profile_chunk(&chunk, &matched.layout, strict)?;
                Ok((matched.in_table_order(profiles), rows))
            }
        });
        let mut profiles = vec![ColumnProfile::default(); self.first.names.len()];
        let mut rows = 0;
        for chunk in chunks.by_ref().take(max_chunks) {
            crate::exec::cancel::check()?;
            let (tallies, more_rows) = chunk?;
            profiles.iter_mut().zip(tallies).for_each(|(profile, tally)| profile.merge(tally));
            rows += more_rows;
        }
        Ok(Survey { profiles, rows, is_complete: chunks.next().is_none() })
    }
}

/// For each column, the type that the options `types` and `all_text` or the file itself give it, if any.
fn declared_kinds(options: &CsvOptions, layout: &FileLayout) -> Result<Vec<Option<ColumnKind>>> {
    let mut kinds = match &layout.declared {
        Some(own) if !options.all_text => own.to_vec(),
        _ => vec![options.all_text.then_some(ColumnKind::Text); layout.names.len()],
    };
    for (name, kind) in &options.types {
        let names = || layout.names.iter().map(String::as_str);
        // Release 0.1.0 kept the `# ` that numpy puts before a header.
        let unmarked = || find_name(name.strip_prefix("# ")?, false, names());
        let column = find_name(name, false, names()).or_else(unmarked).ok_or_else(|| {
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
            ColumnType { kind: ColumnKind::Text, .. } => {
                !self.shared.evidence.lock().profiles[column].has_vectors()
            }
            ColumnType { kind, .. } => matches!(kind, ColumnKind::Float | ColumnKind::Boolean),
        }
    }

    fn can_make_ids(&self, column: usize) -> bool {
        // Numbers are hashed by their value, and not as they are written.
        self.types[column].kind == ColumnKind::Text
    }

    fn text_form(&self, file: usize) -> Result<Option<TextForm>> {
        let matched =
            self.shared.matched(file, &TextInput::new(&self.shared.files[file]), &BufferPool::default())?;
        Ok(matched.map(|matched| self.shared.form(&matched.layout)))
    }

    fn guessed_types(&self) -> Option<&[ColumnType]> {
        Some(&self.types)
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        let own_run = run.clone();
        self.shared.clone().jobs(segments, run, move |file, matched| {
            let decoder = self.decoder(&matched, &projections);
            let (table, run, doubts) =
                (self.clone(), own_run.clone(), self.shared.warnings_of(&matched.layout));
            move |chunk| match decoder.decode(&chunk, &run.pool) {
                Ok(decoded) => Ok(ScannedRows {
                    file,
                    arrays: decoded.arrays,
                    lines: decoded.lines,
                    odd_lines: decoded.odd_lines,
                    doubts: doubts.clone(),
                }),
                Err(DecodeError { error, unfit_cell: None }) => Err(error.into()),
                Err(DecodeError { error, unfit_cell: Some(unfit) }) => {
                    let column = matched.positions.iter().position(|at| *at == unfit.column);
                    let column = column.expect("every column is matched");
                    let own = table.clone();
                    let widen = move |run: &RunContext| own.widen(column, &unfit.profile, run);
                    let cause = TypeTooNarrow::new(&table.names()[column], widen);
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
        let chunks = self.shared.profiles(run, move |matched| {
            let positions: Vec<usize> = sought.iter().map(|column| matched.positions[*column]).collect();
            move |chunk| Ok((profile_columns(&chunk, &matched.layout, &positions)?, ()))
        });
        let mut found = 0;
        // An error in the input is left for the scan, which may end before it.
        for (tallies, ()) in chunks.take(CHUNKS_LOOKED_AHEAD).map_while(Result::ok) {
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

    fn watch_key(&self, column: usize, usage: KeyUse) {
        self.shared.keys.lock().entry(column).and_modify(|known| *known = usage.max(*known)).or_insert(usage);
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
