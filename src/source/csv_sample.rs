//! Finds the layout of each of a table's CSV files, and samples the first few for the columns' types.

use std::io;
use std::sync::Arc;

use colfeed_csv::{
    BufferPool, ColumnProfile, CsvOptions, FileLayout, SniffInput, TextChunk, profile_part, sniff, sniff_like,
};
use rayon::ThreadPool;
use rayon::prelude::*;

use super::files::InputFile;
use super::other_formats::binary_format_error;
use super::text_form::TextInput;
use super::{FileColumns, match_columns};
use crate::error::{Error, Result};
use crate::exec::Segment;

/// How many files are sampled for the types. The others are first opened when the scan nears them.
pub(super) const FILES_SAMPLED: usize = 8;
/// A worker has to find the rows before its part of a sample too, so smaller parts would save no time.
const MIN_PART_BYTES: usize = 128 << 10;

/// A file's layout, and where it has each of the table's columns.
#[derive(Clone)]
pub(super) struct MatchedFile {
    pub layout: Arc<FileLayout>,
    /// For each column of the table, its position in this file's rows.
    pub positions: Arc<[usize]>,
}

impl MatchedFile {
    fn new(mut layout: FileLayout, first: &FileLayout) -> Result<Self> {
        if !Arc::ptr_eq(&layout.names, &first.names) {
            layout.take_names_of(first);
        }
        let positions = match_columns(
            FileColumns { file: &first.file, names: &first.names },
            FileColumns { file: &layout.file, names: &layout.names },
        )?;
        Ok(Self { layout: Arc::new(layout), positions: positions.into() })
    }

    /// Reorders profiles that are in the order of the file's columns.
    pub fn in_table_order(&self, mut profiles: Vec<ColumnProfile>) -> Vec<ColumnProfile> {
        self.positions.iter().map(|position| std::mem::take(&mut profiles[*position])).collect()
    }
}

/// What the first files of a table have shown.
pub(super) struct Sample {
    /// The layout of the first file that is not empty.
    pub first: Arc<FileLayout>,
    /// One entry for each file that was sampled, from the first file on. It is `None` for an empty file.
    pub files: Vec<Option<MatchedFile>>,
    pub profiles: Vec<ColumnProfile>,
}

pub(super) fn sample_files(
    files: &[InputFile],
    options: &CsvOptions,
    workers: &ThreadPool,
) -> Result<Sample> {
    files.iter().take(FILES_SAMPLED).for_each(InputFile::prefetch);
    let buffers = BufferPool::default();
    let sniff_file = |file: &InputFile, options: &CsvOptions| {
        let found =
            with_sniff_input(&TextInput::new(file), options, &buffers, |input| sniff(input, options))?;
        let with_profiles = |(layout, data): (FileLayout, Option<TextChunk>)| {
            profile_sample(data.as_ref(), &layout, workers).map(|profiles| (layout, profiles))
        };
        found.map(with_profiles).transpose()
    };
    let mut sampled = Vec::new();
    let (layout, mut profiles) = loop {
        let is_all_empty = || Error::data(format!("{}: the file is empty", files[0].name));
        match sniff_file(files.get(sampled.len()).ok_or_else(is_all_empty)?, options)? {
            Some(found) => break found,
            None => sampled.push(None),
        }
    };
    let mut first = MatchedFile::new(layout.clone(), &layout)?;
    sampled.push(Some(first.clone()));

    let options = options_after(&first.layout, options);
    let others = files.get(sampled.len()..FILES_SAMPLED.min(files.len())).unwrap_or_default();
    // A wait for a remote file can be interrupted only on this thread, and the files are being fetched already.
    let sniffed: Vec<_> = match others.iter().all(InputFile::is_local) {
        true => workers.install(|| others.par_iter().map(|file| sniff_file(file, &options)).collect()),
        false => others.iter().map(|file| sniff_file(file, &options)).collect(),
    };
    for found in sniffed {
        let Some((layout, own_profiles)) = found? else {
            sampled.push(None);
            continue;
        };
        let matched = MatchedFile::new(layout, &first.layout)?;
        for (profile, own) in profiles.iter_mut().zip(matched.in_table_order(own_profiles)) {
            profile.merge(own);
        }
        sampled.push(Some(matched));
    }
    // If the files differ in their quoting, an equal header says nothing about a later file's.
    let syntax = first.layout.dialect.syntax;
    if sampled.iter().flatten().any(|other| other.layout.dialect.syntax != syntax) {
        Arc::make_mut(&mut first.layout).plain_header = None;
    }
    Ok(Sample { first: first.layout, files: sampled, profiles })
}

/// Profiles each column of a file's sample, on several workers.
fn profile_sample(
    data: Option<&TextChunk>,
    layout: &FileLayout,
    workers: &ThreadPool,
) -> Result<Vec<ColumnProfile>> {
    let Some(data) = data else {
        return Ok(vec![ColumnProfile::default(); layout.names.len()]);
    };
    let parts = data.bytes().div_ceil(MIN_PART_BYTES).clamp(1, workers.current_num_threads());
    let merge = |mut earlier: Vec<ColumnProfile>, later: Vec<ColumnProfile>| {
        earlier.iter_mut().zip(later).for_each(|(profile, more)| profile.merge(more));
        Ok(earlier)
    };
    let profiled = (0..parts).into_par_iter().map(|part| profile_part(data, layout, part, parts));
    Ok(workers.install(|| profiled.try_reduce_with(merge)).expect("there is a part")?)
}

/// Finds the layout of a file that was not sampled. `None` if it is empty.
pub(super) fn match_later_file(
    input: &TextInput,
    options: &CsvOptions,
    first: &FileLayout,
    buffers: &BufferPool,
) -> Result<Option<MatchedFile>> {
    let options = options_after(first, options);
    let layout = with_sniff_input(input, &options, buffers, |input| sniff_like(first, input, &options))?;
    layout.map(|layout| MatchedFile::new(layout, first)).transpose()
}

/// If the first file has a header, the others are taken to have one too.
fn options_after(first: &FileLayout, options: &CsvOptions) -> CsvOptions {
    CsvOptions { header: options.header.or(first.has_header.then_some(true)), ..options.clone() }
}

fn with_sniff_input<T>(
    input: &TextInput,
    options: &CsvOptions,
    buffers: &BufferPool,
    sniff: impl FnOnce(&SniffInput) -> colfeed_csv::Result<T>,
) -> Result<T> {
    let open = || input.open(options.encoding, Segment::EVERYTHING).map_err(io::Error::other);
    let sniffed = sniff(&SniffInput { name: &input.file.name, open: &open, buffers });
    sniffed.map_err(|error| binary_format_error(input.file).unwrap_or_else(|| error.into()))
}
