//! One input file, local or not, which is read while making sure that it has not changed.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use crate::error::{CHANGED, Error, Result};
use crate::store::{Object, RangeReader};

const STANDARD_INPUT: [&str; 2] = ["-", "/dev/stdin"];
pub(super) const STANDARD_INPUT_NAME: &str = "standard input";
const COMPRESSED: [&str; 7] = ["gz", "gzip", "zst", "zstd", "bz2", "xz", "bzip2"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileFormat {
    Csv,
    Parquet,
    Ipc,
}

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
        if Self::of(&file.metadata()?) == self { Ok(()) } else { Err(io::Error::other(CHANGED)) }
    }
}

pub(super) struct LocalFile {
    pub path: PathBuf,
    pub stamp: FileStamp,
    /// A pipe can be read only once, so its content is kept here.
    pub spool: Option<TempPath>,
}

impl LocalFile {
    pub fn open(&self, name: &str) -> Result<File> {
        let unchanged = File::open(&self.path).and_then(|file| self.stamp.check(&file).map(|()| file));
        unchanged.map_err(|cause| Error::io(name, cause))
    }
}

pub(super) enum FileContent {
    Local(LocalFile),
    Remote(Object),
}

pub(crate) struct InputFile {
    /// As the user would write it.
    pub name: String,
    pub(super) content: FileContent,
}

pub(super) trait SeekableInput: Read + Seek + Send {}

impl<T: Read + Seek + Send> SeekableInput for T {}

impl InputFile {
    pub(super) fn at(path: &Path) -> Result<Self> {
        let name = path.to_string_lossy();
        let failed = |cause| Error::io(&name, cause);
        let copy = |name: &str, input: &mut dyn Read| {
            Self::spool(name, |mut copy| {
                io::copy(input, &mut copy).map(drop).map_err(|cause| no_copy(name, cause))
            })
        };
        if STANDARD_INPUT.contains(&&*name) {
            return copy(STANDARD_INPUT_NAME, &mut io::stdin().lock());
        }
        let metadata = fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() {
            return copy(&name, &mut File::open(path).map_err(failed)?);
        }
        let (path, stamp) = (std::path::absolute(path).map_err(failed)?, FileStamp::of(&metadata));
        Ok(Self {
            name: name.into_owned(),
            content: FileContent::Local(LocalFile { path, stamp, spool: None }),
        })
    }

    pub(super) fn remote(object: Object) -> Self {
        Self { name: object.name(), content: FileContent::Remote(object) }
    }

    pub(super) fn spool(name: &str, fill: impl FnOnce(File) -> Result<()>) -> Result<Self> {
        let failed = |cause| no_copy(name, cause);
        let (copy, spool) = NamedTempFile::new().map_err(failed)?.into_parts();
        fill(copy)?;
        let stamp = FileStamp::of(&fs::metadata(&spool).map_err(failed)?);
        let content = FileContent::Local(LocalFile { path: spool.to_path_buf(), stamp, spool: Some(spool) });
        Ok(Self { name: name.to_owned(), content })
    }

    pub fn is_compressed(&self) -> bool {
        COMPRESSED.contains(&extension(Path::new(&self.name)).as_str())
    }

    pub fn bytes(&self) -> u64 {
        match &self.content {
            FileContent::Local(local) => local.stamp.bytes,
            FileContent::Remote(object) => object.version.bytes,
        }
    }

    pub(super) fn format(&self) -> FileFormat {
        known_format(Path::new(&self.name)).unwrap_or(FileFormat::Csv)
    }

    /// Starts to fetch what will be read first, so that small objects do not wait for each other.
    pub(super) fn expect(&self) {
        if let FileContent::Remote(object) = &self.content
            && (self.format() != FileFormat::Parquet || object.is_small())
        {
            object.head();
        }
    }

    /// Fails if a local file has changed. An object is checked with each request.
    pub(super) fn check(&self) -> Result<()> {
        match &self.content {
            FileContent::Local(local) => local.open(&self.name).map(drop),
            FileContent::Remote(_) => Ok(()),
        }
    }

    pub(super) fn open(&self) -> Result<Box<dyn SeekableInput>> {
        Ok(match &self.content {
            FileContent::Local(local) => Box::new(Unchanged(local.open(&self.name)?, local.stamp)),
            FileContent::Remote(object) => Box::new(RangeReader::new(object.clone(), 0..self.bytes())),
        })
    }

    pub(super) fn open_range(&self, range: Range<u64>) -> Result<Box<dyn Read + Send>> {
        if let FileContent::Remote(object) = &self.content {
            return Ok(Box::new(RangeReader::new(object.clone(), range.start..range.end.min(self.bytes()))));
        }
        let mut file = self.open()?;
        file.seek(SeekFrom::Start(range.start)).map_err(|cause| Error::io(&self.name, cause))?;
        Ok(Box::new(file.take(range.end.saturating_sub(range.start))))
    }

    /// The text in `range`, decompressed and in UTF-8. A byte-order mark decides the encoding, if
    /// there is one. Only plain UTF-8 can be read from the middle.
    pub(super) fn open_text(
        &self,
        encoding: Option<&'static Encoding>,
        range: Range<u64>,
    ) -> Result<Box<dyn Read + Send>> {
        let (from_start, file) = (range.start == 0, self.open_range(range)?);
        let bytes: Box<dyn Read + Send> = match extension(Path::new(&self.name)).as_str() {
            _ if !from_start => return Ok(file),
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

fn no_copy(name: &str, cause: io::Error) -> Error {
    Error::io(format!("cannot copy {name} to a temporary file"), cause)
}

/// Fails a read that may have seen the file in the middle of a change.
struct Unchanged(File, FileStamp);

impl Read for Unchanged {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.check(&self.0).map(|()| read)
    }
}

impl Seek for Unchanged {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn known_format(path: &Path) -> Option<FileFormat> {
    match extension(path).as_str() {
        "csv" | "tsv" | "psv" | "tab" => Some(FileFormat::Csv),
        "parquet" | "parq" | "pq" => Some(FileFormat::Parquet),
        "arrow" | "arrows" | "feather" | "ipc" => Some(FileFormat::Ipc),
        other if COMPRESSED.contains(&other) => {
            known_format(&path.with_extension("")).filter(|format| *format == FileFormat::Csv)
        }
        _ => None,
    }
}

pub(crate) fn is_named_like_another_format(path: &Path) -> bool {
    known_format(path).is_some_and(|format| format != FileFormat::Parquet)
}
