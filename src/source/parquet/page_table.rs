//! Finds the pages of one column chunk, and keeps each for as long as some job has yet to read it.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use colfeed_tensor::OutputPool;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{PageMetadata, PageReader};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::bytes::ByteSource;
use super::decompress::{decompress, knows_codec};
use super::group::{Patience, lock};
use super::page::DecodedPage;
use super::{damaged, too_few_rows};
use crate::exec::huge_page_pool;

/// What a scan keeps for reuse of the pages of one row group, for those of the next.
const IDLE_PAGE_BYTES: usize = 128 << 20;

// A page that only one job reads is decompressed into memory that this thread has used before.
thread_local!(static SCRATCH: OutputPool = OutputPool::default());

/// The memory of one scan's pages.
#[derive(Clone)]
pub(super) struct PageBuffers {
    /// For a page as the file has it, which is decompressed at once.
    pub for_reading: OutputPool,
    /// For a page or a dictionary that stays for later jobs.
    pub for_sharing: OutputPool,
}

impl Default for PageBuffers {
    fn default() -> Self {
        Self { for_reading: OutputPool::default(), for_sharing: huge_page_pool(IDLE_PAGE_BYTES) }
    }
}

/// With this in place of `chunk`, the parquet crate's reader leaves the pages as the file has them.
fn without_codec(chunk: &ColumnChunkMetaData) -> Result<ColumnChunkMetaData> {
    chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()
}

/// A page that is loaded by the first job that needs it.
pub(super) struct SharedPage {
    /// Where it is in the file, with its header.
    bytes: Range<u64>,
    /// Its slots, numbered through the chunk. It is empty for a dictionary.
    pub slots: Range<usize>,
    decoded: Mutex<Option<Arc<DecodedPage>>>,
}

impl SharedPage {
    /// Returns `None` if another job is loading the page, and this one would rather not wait. `pool`
    /// is for a page that other jobs will read too.
    pub fn load(
        &self,
        chunk: &ColumnChunkMetaData,
        source: &Arc<ByteSource>,
        pool: Option<&OutputPool>,
        patience: Patience,
    ) -> Result<Option<Arc<DecodedPage>>> {
        let Some(mut decoded) = lock(&self.decoded, patience) else {
            return Ok(None);
        };
        if decoded.is_none() {
            let location = PageLocation {
                offset: self.bytes.start as i64,
                compressed_page_size: (self.bytes.end - self.bytes.start).try_into()?,
                first_row_index: 0,
            };
            let raw = knows_codec(chunk).then(|| without_codec(chunk)).transpose()?;
            let described = raw.as_ref().unwrap_or(chunk);
            let mut reader = SerializedPageReader::new(source.clone(), described, 0, Some(vec![location]))?;
            // The reader takes whatever lies before the first location for a dictionary.
            if self.bytes.start != chunk.byte_range().0 {
                reader.skip_next_page()?;
            }
            let mut page = reader.get_next_page()?.ok_or_else(too_few_rows)?;
            if raw.is_some() {
                // Texts are copied out of their page anyway.
                let holds_texts = chunk.column_type() == Type::BYTE_ARRAY
                    && (page.is_dictionary_page() || page.encoding() == Encoding::PLAIN);
                let pool = pool.filter(|_| !holds_texts);
                SCRATCH.with(|scratch| decompress(&mut page, chunk, pool.unwrap_or(scratch)))?;
            }
            *decoded = Some(Arc::new(DecodedPage::new(page, chunk.column_descr())?));
        }
        Ok(decoded.clone())
    }
}

/// Notes where a page reader last looked for a header. The reader has no other way to tell where a page is.
struct HeaderWatch {
    source: Arc<ByteSource>,
    last_header: AtomicU64,
}

impl Length for HeaderWatch {
    fn len(&self) -> u64 {
        self.source.len()
    }
}

impl ChunkReader for HeaderWatch {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        self.last_header.store(start, Ordering::Relaxed);
        self.source.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.source.get_bytes(start, length)
    }
}

/// Walks from one page header to the next, and reads no page.
struct HeaderWalk {
    reader: SerializedPageReader<HeaderWatch>,
    watch: Arc<HeaderWatch>,
    end_of_chunk: u64,
}

impl HeaderWalk {
    fn next_page(&mut self) -> Result<(PageMetadata, Range<u64>)> {
        let header = self.reader.peek_next_page()?.ok_or_else(too_few_rows)?;
        let start = self.watch.last_header.load(Ordering::Relaxed);
        self.reader.skip_next_page()?;
        // A page ends where the next header starts. The reader keeps that header for the next call.
        let end = match self.reader.peek_next_page()? {
            Some(_) => self.watch.last_header.load(Ordering::Relaxed),
            None => self.end_of_chunk,
        };
        Ok((header, start..end))
    }
}

/// A page that the scan has not finished with.
struct OpenPage {
    page: Arc<SharedPage>,
    unclaimed_slots: usize,
}

/// The pages that hold some slots, in order, and their dictionary.
pub(super) struct ClaimedPages {
    pub dictionary: Option<Arc<SharedPage>>,
    pub pages: Vec<Arc<SharedPage>>,
}

pub(super) struct PageTable {
    /// `None` after an error, which leaves the walk in the middle of nowhere.
    walk: Option<HeaderWalk>,
    /// How many slots the pages that have been found hold, and how many the footer promises.
    slots_found: usize,
    slots: usize,
    dictionary: Option<Arc<SharedPage>>,
    /// In order.
    open: Vec<OpenPage>,
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> usize {
    one.end.min(other.end).saturating_sub(one.start.max(other.start))
}

impl PageTable {
    pub fn new(chunk: &ColumnChunkMetaData, source: &Arc<ByteSource>) -> Result<Self> {
        let watch = Arc::new(HeaderWatch { source: source.clone(), last_header: AtomicU64::new(0) });
        // With its own codec, each column's reader would hold on to a decompressor that it never uses.
        let reader = SerializedPageReader::new(watch.clone(), &without_codec(chunk)?, 0, None)?;
        let (start, length) = chunk.byte_range();
        let walk = Some(HeaderWalk { reader, watch, end_of_chunk: start + length });
        Ok(Self {
            walk,
            slots_found: 0,
            slots: chunk.num_values() as usize,
            dictionary: None,
            open: Vec::new(),
        })
    }

    /// Hands out the pages that hold `slots`. `wanted` gives all the ranges that the scan reads of this chunk, and
    /// the claims must add up to those. The table forgets a page once all of its wanted slots are claimed.
    pub fn claim(
        &mut self,
        slots: &Range<usize>,
        wanted: impl Iterator<Item = Range<usize>> + Clone,
    ) -> Result<ClaimedPages> {
        while self.slots_found < slots.end {
            let mut walk = self.walk.take().ok_or_else(|| damaged("a page header cannot be read"))?;
            let (header, bytes) = walk.next_page()?;
            let own = self.slots_found..self.slots_found.saturating_add(header.num_levels.unwrap_or(0));
            if own.end > self.slots || header.is_dict && self.dictionary.is_some() {
                return Err(damaged("a column has more pages than the footer says"));
            }
            self.walk = Some(walk);
            self.slots_found = own.end;
            let unclaimed_slots = wanted.clone().map(|range| overlap(&range, &own)).sum();
            let page = Arc::new(SharedPage { bytes, slots: own, decoded: Mutex::default() });
            if header.is_dict {
                self.dictionary = Some(page);
            } else if unclaimed_slots > 0 {
                self.open.push(OpenPage { page, unclaimed_slots });
            }
        }
        let mut pages = Vec::new();
        self.open.retain_mut(|OpenPage { page, unclaimed_slots }| {
            let claimed = overlap(&page.slots, slots);
            if claimed > 0 {
                pages.push(page.clone());
                *unclaimed_slots -= claimed;
            }
            *unclaimed_slots > 0
        });
        let found: usize = pages.iter().map(|page| overlap(&page.slots, slots)).sum();
        assert_eq!(found, slots.len(), "only wanted slots are claimed");
        Ok(ClaimedPages { dictionary: self.dictionary.clone(), pages })
    }
}
