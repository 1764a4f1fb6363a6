//! Finds the files behind a path, and reads them while making sure that they have not changed.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use tempfile::{NamedTempFile, TempPath};

use crate::error::{Error, Result, counted};

const STANDARD_INPUT: [&str; 2] = ["-", "/dev/stdin"];
const COMPRESSED: [&str; 7] = ["gz", "gzip", "zst", "zstd", "bz2", "xz", "bzip2"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Csv,
    Parquet,
    Ipc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        Self { bytes: metadata.len(), modified: metadata.modified().ok() }
    }

    fn check(self, file: &File) -> io::Result<()> {
        match Self::of(&file.metadata()?) == self {
            true => Ok(()),
            false => {
                Err(io::Error::other("the file changed while the query was using it. Run the query again"))
            }
        }
    }
}

pub(crate) struct InputFile {
    /// As the user would write it.
    pub name: String,
    pub path: PathBuf,
    stamp: Stamp,
    /// A pipe can be read only once, so its content is kept here.
    spool: Option<TempPath>,
}

impl InputFile {
    fn at(path: &Path) -> Result<Self> {
        let name = path.to_string_lossy();
        let failed = |cause| Error::io(&name, cause);
        if STANDARD_INPUT.contains(&&*name) {
            return Self::spool("standard input", &mut io::stdin().lock());
        }
        let metadata = fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() {
            return Self::spool(&name, &mut File::open(path).map_err(failed)?);
        }
        Ok(Self {
            path: std::path::absolute(path).map_err(failed)?,
            stamp: Stamp::of(&metadata),
            name: name.into_owned(),
            spool: None,
        })
    }

    fn spool(name: &str, input: &mut dyn Read) -> Result<Self> {
        let failed = |cause| Error::io(format!("cannot copy {name} to a temporary file"), cause);
        let mut copy = NamedTempFile::new().map_err(failed)?;
        io::copy(input, copy.as_file_mut()).map_err(failed)?;
        Ok(Self {
            name: name.to_owned(),
            path: copy.path().to_owned(),
            stamp: Stamp::of(&copy.as_file().metadata().map_err(failed)?),
            spool: Some(copy.into_temp_path()),
        })
    }

    pub fn is_spooled(&self) -> bool {
        self.spool.is_some()
    }

    pub fn is_compressed(&self) -> bool {
        COMPRESSED.contains(&extension(Path::new(&self.name)).as_str())
    }

    pub fn bytes(&self) -> u64 {
        self.stamp.bytes
    }

    pub(super) fn format(&self) -> Format {
        known_format(Path::new(&self.name)).unwrap_or(Format::Csv)
    }

    pub fn open(&self) -> Result<File> {
        let unchanged = File::open(&self.path).and_then(|file| self.stamp.check(&file).map(|()| file));
        unchanged.map_err(|cause| Error::io(&self.name, cause))
    }

    /// The content, decompressed and in UTF-8. A byte-order mark decides the encoding, if there is one.
    pub fn open_text(&self, encoding: Option<&'static Encoding>) -> Result<Box<dyn Read + Send>> {
        let file = Unchanged(self.open()?, self.stamp);
        let bytes: Box<dyn Read + Send> = match extension(Path::new(&self.name)).as_str() {
            "gz" | "gzip" => Box::new(flate2::read::MultiGzDecoder::new(file)),
            "zst" | "zstd" => {
                Box::new(zstd::Decoder::new(file).map_err(|cause| Error::io(&self.name, cause))?)
            }
            "bz2" | "bzip2" => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            "xz" => Box::new(liblzma::read::XzDecoder::new_multi_decoder(BufReader::new(file))),
            _ => Box::new(file),
        };
        let mut decoder = DecodeReaderBytesBuilder::new();
        // UTF-8 passes through untouched, so that a bad byte is reported and not replaced.
        decoder.encoding(encoding.filter(|encoding| *encoding != encoding_rs::UTF_8));
        Ok(Box::new(decoder.utf8_passthru(true).strip_bom(true).bom_override(true).build(bytes)))
    }
}

/// Fails a read that may have seen the file in the middle of a change.
struct Unchanged(File, Stamp);

impl Read for Unchanged {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.check(&self.0).map(|()| read)
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn known_format(path: &Path) -> Option<Format> {
    match extension(path).as_str() {
        "csv" | "tsv" | "psv" | "tab" => Some(Format::Csv),
        "parquet" | "parq" | "pq" => Some(Format::Parquet),
        "arrow" | "arrows" | "feather" | "ipc" => Some(Format::Ipc),
        other if COMPRESSED.contains(&other) => {
            known_format(&path.with_extension("")).filter(|format| *format == Format::Csv)
        }
        _ => None,
    }
}

/// The files that a path, folder or pattern stands for, in order of name.
pub(super) fn list(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<InputFile>> {
    let written = path.to_string_lossy();
    if let Some(local) = written.strip_prefix("file://") {
        return list(Path::new(local), warnings);
    }
    let is_pattern = !path.exists() && written.contains(['*', '?', '[']);
    if !path.exists() && written.contains("://") {
        return Err(Error::io(written, "only local files can be read"));
    }
    let mut paths = if path.is_dir() {
        in_folder(&written, warnings)?
    } else if is_pattern {
        matching(&written)?
    } else {
        vec![path.to_owned()]
    };
    if paths.is_empty() {
        return Err(Error::io(
            written,
            if is_pattern { "no file matches" } else { "the folder has no files" },
        ));
    }
    paths.sort();
    paths.iter().map(|path| InputFile::at(path)).collect()
}

fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths = glob::glob_with(pattern, options).map_err(|cause| Error::io(pattern, cause))?;
    let paths = paths.filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()));
    paths.collect::<Result<_, _>>().map_err(|cause| Error::io(pattern, cause))
}

fn in_folder(folder: &str, warnings: &mut Vec<String>) -> Result<Vec<PathBuf>> {
    let mut paths = matching(&format!("{}/**/*", glob::Pattern::escape(folder.trim_end_matches('/'))))?;
    // Spark and others keep their markers and unfinished work under such names.
    let is_marker = |part: &std::ffi::OsStr| part.as_encoded_bytes().starts_with(b"_");
    let depth = Path::new(folder).components().filter(|part| part.as_os_str() != ".").count();
    paths.retain(|path| !path.iter().filter(|part| *part != ".").skip(depth).any(is_marker));
    let (known, others): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| known_format(path).is_some());
    if known.is_empty() {
        return Ok(others);
    }
    if let Some(first) = others.first() {
        warnings.push(format!(
            "{folder}: left out {} with no CSV, Parquet or Arrow extension, such as {}. To choose the files, use a pattern",
            counted(others.len() as u64, "file"),
            first.display()
        ));
    }
    Ok(known)
}
