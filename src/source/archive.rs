//! Finds the table in a zip archive, and reads it as a stream. Nothing is ever written to a path that the archive
//! names.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use colfeed_common::{listed, sql_text};
use flate2::CrcReader;
use serde::{Deserialize, Serialize};
use zip::{CompressionMethod, ZipArchive};

use super::files::{FileFormat, InputFile, SeekableInput, extension, rank_as_data};
use super::listing::{MATCHING, data_files, is_hidden};
use crate::error::{Error, Result};
use crate::exec::cancel;

/// How a member is compressed.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Method {
    Stored,
    Deflate,
    /// Windows uses this for large files.
    Deflate64,
    Bzip2,
}

/// One file in an archive. The `zip` crate's own reader borrows its archive, and so cannot be handed to a job.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ZipMember {
    /// Where its compressed bytes are in the archive.
    stored: Range<u64>,
    method: Method,
    /// The size and the CRC-32 of its content.
    pub bytes: u64,
    pub checksum: u32,
}

impl ZipMember {
    /// The member's content. `file` is the input whose member this is.
    pub fn open(&self, file: &InputFile) -> Result<Box<dyn Read + Send>> {
        let stored = file.open_range(self.stored.clone())?;
        let content: Box<dyn Read + Send> = match self.method {
            Method::Stored => stored,
            Method::Deflate => Box::new(flate2::read::DeflateDecoder::new(stored)),
            Method::Deflate64 => Box::new(deflate64::Deflate64Decoder::new(stored)),
            Method::Bzip2 => Box::new(bzip2::read::BzDecoder::new(stored)),
        };
        Ok(Box::new(Verified {
            content: CrcReader::new(content),
            bytes_left: self.bytes,
            checksum: self.checksum,
        }))
    }
}

/// Fails as soon as the content shows that it is not what the archive's directory describes.
struct Verified {
    content: CrcReader<Box<dyn Read + Send>>,
    bytes_left: u64,
    checksum: u32,
}

impl Read for Verified {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.content.read(buffer)?;
        let is_sound = match self.bytes_left.checked_sub(read as u64) {
            None => false,
            Some(0) => self.content.crc().sum() == self.checksum,
            Some(_) => read > 0 || buffer.is_empty(),
        };
        self.bytes_left = self.bytes_left.saturating_sub(read as u64);
        match is_sound {
            true => Ok(read),
            false => Err(io::Error::other("the zip is damaged: the file's size or checksum is wrong")),
        }
    }
}

pub(super) fn is_archive(path: &Path) -> bool {
    extension(path) == "zip"
}

/// Splits `data.zip/train.csv` into the archive's path and the path within it.
pub(super) fn split_at_archive(path: &Path) -> Option<(&Path, &Path)> {
    let archive = path.ancestors().skip(1).filter(|outer| is_archive(outer) && !outer.is_dir()).last()?;
    Some((archive, path.strip_prefix(archive).ok()?))
}

/// The files of `archive` that hold a table. `within` is a name, a folder or a pattern. With none, the archive must
/// have only one such file.
pub(super) fn members(
    archive: &InputFile,
    within: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<Vec<InputFile>> {
    let unreadable = |cause| {
        Error::io(
            format!("{} cannot be read as a zip, and may be cut off or in another format", archive.name),
            cause,
        )
    };
    let mut zip = ZipArchive::new(BufReader::new(archive.open()?)).map_err(unreadable)?;
    let mut entries = Vec::new();
    for (index, name) in zip.file_names().enumerate() {
        // Old versions of Windows separate folders with backslashes.
        let name = name.map_err(unreadable)?.replace('\\', "/");
        if !name.ends_with('/') {
            entries.push((PathBuf::from(name.trim_start_matches('/')), index));
        }
    }
    entries.sort();
    let chosen = choose(&archive.name, entries, within, warnings)?;
    chosen.into_iter().map(|(path, index)| member_file(archive, &mut zip, &path, index)).collect()
}

/// An entry's path, and its index in the archive.
type Entry = (PathBuf, usize);

fn choose(
    archive: &str,
    entries: Vec<Entry>,
    within: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Entry>> {
    // `data_files` takes `..` for a hidden name.
    let visible =
        |(path, _): &Entry| path.iter().filter(|part| *part != ".." && *part != ".").collect::<PathBuf>();
    let names = |entries: &[Entry]| {
        listed(&entries.iter().map(|(path, _)| path.to_string_lossy()).collect::<Vec<_>>())
    };
    if entries.is_empty() {
        return Err(Error::io_message(archive, "the zip has no files"));
    }
    let Some(within) = within else {
        let mut tables: Vec<Entry> =
            entries.iter().filter(|(path, _)| !is_description(path)).cloned().collect();
        // In a folder the likeliest format wins, but Kaggle puts a sample in CSV beside tables in other formats.
        let may_be_table = |entry: &&Entry| {
            let path = visible(entry);
            let is_for_training = path.file_stem().is_some_and(|stem| stem == "train");
            !is_hidden(&path)
                && (rank_as_data(&path) > 0
                    || is_for_training
                    || matches!(&*extension(&path), "zip" | "json"))
        };
        tables = match Vec::from_iter(tables.iter().filter(may_be_table).cloned()) {
            several if several.len() > 1 => several,
            _ => data_files(archive, if tables.is_empty() { entries } else { tables }, visible, warnings)?,
        };
        if tables.len() > 1 {
            let is_usual = |(path, _): &&Entry| path.to_string_lossy().contains("train");
            let (example, _) = tables.iter().find(is_usual).unwrap_or(&tables[0]);
            return Err(Error::data(format!(
                "{archive} has several files: {}. Choose one, as in {}",
                names(&tables),
                sql_text(&format!("{archive}/{}", example.display()))
            )));
        }
        return Ok(tables);
    };
    let those = |is_chosen: &dyn Fn(&Path) -> bool| -> Vec<Entry> {
        entries.iter().filter(|(path, _)| is_chosen(path)).cloned().collect()
    };
    let (named, inside) = (those(&|path| path == within), those(&|path| path.starts_with(within)));
    if !named.is_empty() {
        return Ok(named);
    }
    if !inside.is_empty() {
        return data_files(archive, inside, visible, warnings);
    }
    let pattern = glob::Pattern::new(&within.to_string_lossy()).ok();
    match those(&|path| pattern.as_ref().is_some_and(|pattern| pattern.matches_path_with(path, MATCHING))) {
        none if none.is_empty() => Err(Error::io_message(
            archive,
            format!("the zip has no {}. It has {}", within.display(), names(&entries)),
        )),
        matched => Ok(matched),
    }
}

/// Whether `path` is of the kind that Kaggle and UCI put beside a table to describe it.
fn is_description(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_about_use = matches!(name.split('.').next(), Some("license" | "licence"));
    matches!(&*extension(path), "md" | "pdf" | "names")
        || matches!(&*name, "index" | "dataset-metadata.json" | "datapackage.json")
        || (name.starts_with("readme") || is_about_use) && rank_as_data(path) == 0
}

fn member_file(
    archive: &InputFile,
    zip: &mut ZipArchive<BufReader<Box<dyn SeekableInput>>>,
    path: &Path,
    index: usize,
) -> Result<InputFile> {
    let name = format!("{}/{}", archive.name, path.display());
    let entry = zip.by_index_raw(index).map_err(|cause| Error::io(&name, cause))?;
    let refuse = |cause: &str| Err(Error::data(format!("{name} {cause}. Unpack it first")));
    let method = match entry.compression() {
        _ if entry.encrypted() => return refuse("is encrypted"),
        CompressionMethod::STORE => Method::Stored,
        CompressionMethod::DEFLATE => Method::Deflate,
        CompressionMethod::DEFLATE64 => Method::Deflate64,
        CompressionMethod::BZIP2 => Method::Bzip2,
        _ => return refuse("is compressed with a method other than deflate or bzip2"),
    };
    let start = entry.data_start().expect("`by_index_raw` has found the data");
    let stored = start..start.saturating_add(entry.compressed_size());
    let member = ZipMember { stored, method, bytes: entry.size(), checksum: entry.crc32() };
    let file =
        InputFile { name: name.clone(), content: archive.content.clone(), member: Some(member.clone()) };
    if !matches!(file.format(), FileFormat::Parquet | FileFormat::Ipc) {
        return Ok(file);
    }
    // These formats are read in ranges, which a compressed stream does not allow.
    InputFile::spool(&name, |mut copy| {
        let mut content = member.open(&file)?;
        while io::copy(&mut content.by_ref().take(16 << 20), &mut copy)
            .map_err(|cause| Error::io(&name, cause))?
            > 0
        {
            cancel::check()?;
        }
        Ok(())
    })
}
