//! One input file, local or remote. A query reads its files many times, so each read makes sure that the
//! file has not changed since it was listed.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use colfeed_csv::ReadAt;
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use super::archive::ZipMember;
use crate::error::{Error, FILE_CHANGED, Result};
use crate::store::{Object, RangeReader};

const STANDARD_INPUT_PATHS: [&str; 2] = ["-", "/dev/stdin"];
pub(super) const STANDARD_INPUT_NAME: &str = "standard input";
const COMPRESSED_EXTENSIONS: [&str; 7] = ["gz", "gzip", "zst", "zstd", "bz2", "xz", "bzip2"];

/// The format that a file's extension stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileFormat {
    /// ARFF is among these, because the CSV reader knows its header.
    Csv,
    Parquet,
    Ipc,
    JsonLines,
}

/// The size and modification time of a local file, by which a change to it is noticed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileStamp {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl FileStamp {
    fn of(metadata: &Metadata) -> Self {
        Self { bytes: metadata.len(), modified: metadata.modified().ok() }
    }

    fn check(self, file: &File) -> io::Result<()> {
        if Self::of(&file.metadata()?) == self { Ok(()) } else { Err(io::Error::other(FILE_CHANGED)) }
    }
}

/// A file on this machine, with the stamp that it had when it was listed.
#[derive(Clone)]
pub(super) struct LocalFile {
    pub path: PathBuf,
    pub stamp: FileStamp,
    /// Set if `path` is a *spool*: our temporary copy of an input that cannot be read twice or in ranges,
    /// such as a pipe. Dropping the last of these deletes the copy.
    pub spool: Option<Arc<TempPath>>,
}

impl LocalFile {
    /// Fails if the file has changed. `name` is for the error.
    pub fn open(&self, name: &str) -> Result<File> {
        let unchanged = File::open(&self.path).and_then(|file| self.stamp.check(&file).map(|()| file));
        unchanged.map_err(|cause| Error::io(name, cause))
    }
}

/// Where a file's bytes are.
#[derive(Clone)]
pub(super) enum FileContent {
    Local(LocalFile),
    Remote(Object),
}

/// One file of a table.
pub(crate) struct InputFile {
    /// The path or URL as the user would write it. Messages show it, and its extension decides the format
    /// and the compression.
    pub name: String,
    pub(super) content: FileContent,
    /// Set if `content` is a zip archive, and the file is this part of it.
    pub(super) member: Option<ZipMember>,
}

/// Joins `Read` and `Seek` for a trait object. It is implemented for every such type.
pub(super) trait SeekableInput: Read + Seek + Send {}

impl<T: Read + Seek + Send> SeekableInput for T {}

impl InputFile {
    /// The local file at `path`. Standard input, a pipe or a device is read to its end here, into a spool.
    pub(super) fn at(path: &Path) -> Result<Self> {
        let name = path.to_string_lossy();
        let failed = |cause| Error::io(&name, cause);
        let copy = |name: &str, input: &mut dyn Read| {
            Self::spool(name, |mut copy| {
                io::copy(input, &mut copy).map(drop).map_err(|cause| copy_error(name, cause))
            })
        };
        if STANDARD_INPUT_PATHS.contains(&&*name) {
            return copy(STANDARD_INPUT_NAME, &mut io::stdin().lock());
        }
        let metadata = fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() {
            return copy(&name, &mut File::open(path).map_err(failed)?);
        }
        let path = std::path::absolute(path).map_err(failed)?;
        let stamp = FileStamp::of(&metadata);
        Ok(Self {
            name: name.into_owned(),
            content: FileContent::Local(LocalFile { path, stamp, spool: None }),
            member: None,
        })
    }

    pub(super) fn remote(object: Object) -> Self {
        Self { name: object.name(), content: FileContent::Remote(object), member: None }
    }

    pub(super) fn object(&self) -> Option<&Object> {
        if let FileContent::Remote(object) = &self.content { Some(object) } else { None }
    }

    /// An input whose content `fill` writes to a temporary file.
    pub(super) fn spool(name: &str, fill: impl FnOnce(File) -> Result<()>) -> Result<Self> {
        let failed = |cause| copy_error(name, cause);
        let (copy, spool) = NamedTempFile::new().map_err(failed)?.into_parts();
        fill(copy)?;
        let stamp = FileStamp::of(&fs::metadata(&spool).map_err(failed)?);
        let content =
            FileContent::Local(LocalFile { path: spool.to_path_buf(), stamp, spool: Some(spool.into()) });
        Ok(Self { name: name.to_owned(), content, member: None })
    }

    /// Whether the text can be read only from its start.
    pub fn is_compressed(&self) -> bool {
        self.member.is_some() || self.has_compression_extension()
    }

    pub(super) fn has_compression_extension(&self) -> bool {
        COMPRESSED_EXTENSIONS.contains(&extension(Path::new(&self.name)).as_str())
    }

    /// The size as stored, before any decompression.
    pub fn bytes(&self) -> u64 {
        match &self.content {
            FileContent::Local(local) => local.stamp.bytes,
            FileContent::Remote(object) => object.version.bytes,
        }
    }

    /// A file with no known extension is taken for CSV.
    pub(super) fn format(&self) -> FileFormat {
        let path = Path::new(&self.name);
        let is_json = matches!(&*inner_extension(path), "jsonl" | "ndjson" | "json");
        known_format(path).unwrap_or(if is_json { FileFormat::JsonLines } else { FileFormat::Csv })
    }

    /// Starts to fetch the first bytes of a remote file, so that many small objects do not each wait for a
    /// round trip.
    pub(super) fn prefetch(&self) {
        if let FileContent::Remote(object) = &self.content {
            object.head();
        }
    }

    /// Fails if a local file has changed. A remote object needs no such call, as each request checks it.
    pub(super) fn check(&self) -> Result<()> {
        match &self.content {
            FileContent::Local(local) => local.open(&self.name).map(drop),
            FileContent::Remote(_) => Ok(()),
        }
    }

    pub(super) fn open(&self) -> Result<Box<dyn SeekableInput>> {
        Ok(match &self.content {
            FileContent::Local(local) => {
                Box::new(CheckedFile { file: local.open(&self.name)?, stamp: local.stamp })
            }
            FileContent::Remote(object) => Box::new(RangeReader::new(object.clone(), 0..self.bytes())),
        })
    }

    /// The stored bytes in `range`, which may reach past the end of the file.
    pub(super) fn open_range(&self, range: Range<u64>) -> Result<Box<dyn Read + Send>> {
        if let FileContent::Remote(object) = &self.content {
            return Ok(Box::new(RangeReader::new(object.clone(), range.start..range.end.min(self.bytes()))));
        }
        let mut file = self.open()?;
        file.seek(SeekFrom::Start(range.start)).map_err(|cause| Error::io(&self.name, cause))?;
        Ok(Box::new(file.take(range.end.saturating_sub(range.start))))
    }

    /// Starts to fetch `range` of a remote file. `None` for a local one, and if there is nothing to fetch.
    pub(super) fn start_remote_range(&self, range: Range<u64>) -> Option<Box<dyn Read + Send>> {
        let range = range.start..range.end.min(self.bytes());
        match &self.content {
            FileContent::Remote(object) if !range.is_empty() => {
                Some(Box::new(RangeReader::started(object.clone(), range)))
            }
            _ => None,
        }
    }

    /// The text in `range`, decompressed and in UTF-8. A byte-order mark decides the encoding, if
    /// there is one. Only plain UTF-8 can be read from the middle.
    pub(super) fn open_text(
        &self,
        encoding: Option<&'static Encoding>,
        range: Range<u64>,
    ) -> Result<Box<dyn Read + Send>> {
        let from_start = range.start == 0;
        let file = match &self.member {
            Some(member) => member.open(self)?,
            None => self.open_range(range)?,
        };
        if from_start { self.decode_text(file, encoding) } else { Ok(file) }
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.content, FileContent::Local(_))
    }

    /// A local file for several threads to read at once. `None` for a remote one.
    pub(super) fn open_shared(&self) -> Result<Option<Arc<dyn ReadAt>>> {
        let FileContent::Local(local) = &self.content else {
            return Ok(None);
        };
        // Each read checks the stamp, so opening need not.
        let file = File::open(&local.path).map_err(|cause| Error::io(&self.name, cause))?;
        Ok(Some(Arc::new(CheckedFile { file, stamp: local.stamp })))
    }

    /// Turns the file's stored bytes, from its start, into text as [`Self::open_text`] does.
    pub(super) fn decode_text(
        &self,
        file: Box<dyn Read + Send>,
        encoding: Option<&'static Encoding>,
    ) -> Result<Box<dyn Read + Send>> {
        let bytes: Box<dyn Read + Send> = match extension(Path::new(&self.name)).as_str() {
            "gz" | "gzip" => Box::new(flate2::read::MultiGzDecoder::new(file)),
            "zst" | "zstd" => {
                Box::new(zstd::Decoder::new(file).map_err(|cause| Error::io(&self.name, cause))?)
            }
            "bz2" | "bzip2" => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            "xz" => Box::new(liblzma::read::XzDecoder::new_multi_decoder(BufReader::new(file))),
            _ => file,
        };
        let mut decoder = DecodeReaderBytesBuilder::new();
        // UTF-8 passes through untouched, so that a bad byte is reported and not replaced.
        decoder.encoding(encoding.filter(|encoding| *encoding != encoding_rs::UTF_8));
        Ok(Box::new(decoder.utf8_passthru(true).strip_bom(true).bom_override(true).build(bytes)))
    }
}

fn copy_error(name: &str, cause: io::Error) -> Error {
    Error::io(format!("cannot copy {name} to a temporary file"), cause)
}

/// A local file whose stamp is checked after each read, which fails if it may have seen the file in the
/// middle of a change.
struct CheckedFile {
    file: File,
    stamp: FileStamp,
}

impl Read for CheckedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read(buffer)?;
        self.stamp.check(&self.file).map(|()| read)
    }
}

impl ReadAt for CheckedFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let read = self.file.read_at(buffer, offset)?;
        self.stamp.check(&self.file).map(|()| read)
    }
}

impl Seek for CheckedFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The extension before any that names a compression: `jsonl` for `a.jsonl.gz`.
pub(super) fn inner_extension(path: &Path) -> String {
    let last = extension(path);
    if COMPRESSED_EXTENSIONS.contains(&&*last) { extension(&path.with_extension("")) } else { last }
}

/// How surely a file in a folder holds the folder's rows. Only the files of the highest rank are read, so that a
/// download does not count beside what was unpacked from it, nor a `metadata.json` beside the data.
pub(super) fn rank_as_data(path: &Path) -> u8 {
    match &*inner_extension(path) {
        _ if known_format(path).is_some() => 2,
        "jsonl" | "ndjson" | "arff" => 1,
        // Spark gives its JSON Lines this extension.
        "json" if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"part-")) => 1,
        _ => 0,
    }
}

/// Which of CSV, Parquet and Arrow the extension of `path` names. CSV can have a compression extension after its own, as in
/// `.csv.gz`. So can Parquet, where it only tells how the pages are compressed, as in `.parquet.gzip`.
pub(super) fn known_format(path: &Path) -> Option<FileFormat> {
    match extension(path).as_str() {
        "csv" | "tsv" | "psv" | "tab" => Some(FileFormat::Csv),
        "parquet" | "parq" | "pq" => Some(FileFormat::Parquet),
        "arrow" | "arrows" | "feather" | "ipc" => Some(FileFormat::Ipc),
        other if COMPRESSED_EXTENSIONS.contains(&other) => {
            known_format(&path.with_extension("")).filter(|format| *format != FileFormat::Ipc)
        }
        "snappy" | "lz4" | "br" | "brotli" => {
            known_format(&path.with_extension("")).filter(|format| *format == FileFormat::Parquet)
        }
        _ => None,
    }
}

/// Whether the extension names a format other than Parquet, which would be misleading on an export.
pub(crate) fn is_named_like_another_format(path: &Path) -> bool {
    known_format(path).is_some_and(|format| format != FileFormat::Parquet)
}
