//! Where the decoders get the bytes of one row group. Any number of threads can read them at once.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use colfeed_tensor::OutputPool;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{ChunkReader, Length};

use super::external;
use crate::error::Result;
use crate::source::files::{FileContent, InputFile};
use crate::store::{Object, RangeRequest};

/// Column chunks that are closer together than this are fetched in one request.
const GAP_BYTES: u64 = 256 << 10;
/// The header of a page of numbers is shorter than this. A longer one takes more reads.
const HEADER_BYTES: usize = 80;

#[derive(Clone)]
pub(super) enum ByteSource {
    /// A file, its length, and the pool of the buffers that it is read into.
    Local(Arc<File>, u64, OutputPool),
    /// An object, and the requests that have been started for the ranges that will be read.
    Remote(Object, Arc<[Arc<RangeRequest>]>),
}

impl ByteSource {
    /// For a remote file, this starts to fetch `ranges`. Other bytes can still be read, at the cost of a
    /// request.
    pub fn of(file: &InputFile, mut ranges: Vec<Range<u64>>, buffers: &OutputPool) -> Result<Self> {
        let object = match &file.content {
            FileContent::Local(local) => {
                return Ok(Self::Local(Arc::new(local.open(&file.name)?), file.bytes(), buffers.clone()));
            }
            FileContent::Remote(object) => object,
        };
        ranges.sort_by_key(|range| range.start);
        let mut joined: Vec<Range<u64>> = Vec::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty() && range.end <= file.bytes()) {
            match joined.last_mut() {
                Some(last) if range.start < last.end + GAP_BYTES => last.end = range.end.max(last.end),
                _ => joined.push(range),
            }
        }
        Ok(Self::Remote(object.clone(), joined.into_iter().map(|range| object.request(range)).collect()))
    }

    fn range(&self, start: u64, length: usize) -> ParquetResult<Range<u64>> {
        let end = start.checked_add(length as u64).filter(|end| *end <= self.len());
        Ok(start
            ..end.ok_or_else(|| ParquetError::EOF("the file is shorter than its footer says".to_owned()))?)
    }
}

/// Waits for the bytes of `range`, and makes a new request if none of `requests` covers it. The result
/// starts at `range.start`, and may go on past `range.end`.
fn fetched(object: &Object, requests: &[Arc<RangeRequest>], range: Range<u64>) -> ParquetResult<Bytes> {
    let candidate = requests.get(requests.partition_point(|request| request.range.end < range.end));
    let covering = candidate.filter(|request| request.range.start <= range.start);
    let request = covering.cloned().unwrap_or_else(|| object.request(range.clone()));
    Ok(request.wait().map_err(external)?.slice((range.start - request.range.start) as usize..))
}

/// Reads on from an offset without moving the file's own position, which other threads share.
struct ReaderAt {
    file: Arc<File>,
    offset: u64,
}

impl Read for ReaderAt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_at(buffer, self.offset)?;
        self.offset += read as u64;
        Ok(read)
    }
}

impl Length for ByteSource {
    fn len(&self) -> u64 {
        match self {
            Self::Local(_, length, _) => *length,
            Self::Remote(object, _) => object.version.bytes,
        }
    }
}

impl ChunkReader for ByteSource {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(match self {
            Self::Local(file, ..) => Box::new(BufReader::with_capacity(
                HEADER_BYTES,
                ReaderAt { file: file.clone(), offset: start },
            )),
            Self::Remote(object, requests) => {
                Box::new(fetched(object, requests, self.range(start, 1)?)?.reader())
            }
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        let range = self.range(start, length)?;
        match self {
            _ if length == 0 => Ok(Bytes::new()),
            Self::Local(file, _, buffers) => {
                let mut buffer = buffers.buffer::<u8>(length).map_err(external)?;
                file.read_exact_at(&mut buffer, start)?;
                Ok(Bytes::from_owner(buffer.freeze(length)))
            }
            Self::Remote(object, requests) => Ok(fetched(object, requests, range)?.slice(..length)),
        }
    }
}
