//! Finds the pages of one column chunk, and keeps each for as long as some job has yet to read it.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use colfeed_tensor::OutputPool;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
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

/// Has the parquet crate read the page that `stored` holds, with its header, as if `chunk` had this `codec`.
fn parsed_page(stored: &Bytes, chunk: &ColumnChunkMetaData, codec: Compression) -> Result<Page> {
    let alone = chunk.clone().into_builder().set_dictionary_page_offset(None).set_data_page_offset(0);
    let location =
        PageLocation { offset: 0, compressed_page_size: stored.len().try_into()?, first_row_index: 0 };
    let alone = alone.set_compression(codec).build()?;
    let mut reader = SerializedPageReader::new(Arc::new(stored.clone()), &alone, 0, Some(vec![location]))?;
    reader.get_next_page()?.ok_or_else(too_few_rows)
}

/// `pool` is for a page that other jobs will read too.
fn decompressed_page(stored: &Bytes, chunk: &ColumnChunkMetaData, pool: Option<&OutputPool>) -> Result<Page> {
    if knows_codec(chunk) {
        let mut page = parsed_page(stored, chunk, Compression::UNCOMPRESSED)?;
        // Texts are copied out of their page anyway.
        let holds_texts = chunk.column_type() == Type::BYTE_ARRAY
            && (page.is_dictionary_page() || page.encoding() == Encoding::PLAIN);
        let pool = pool.filter(|_| !holds_texts);
        if SCRATCH.with(|scratch| decompress(&mut page, chunk, pool.unwrap_or(scratch)))? {
            return Ok(page);
        }
    }
    parsed_page(stored, chunk, chunk.compression())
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
            let stored = source.get_bytes(self.bytes.start, (self.bytes.end - self.bytes.start) as usize)?;
            let page = decompressed_page(&stored, chunk, pool)?;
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
        let uncompressed = chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
        let reader = SerializedPageReader::new(watch.clone(), &uncompressed, 0, None)?;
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

#[cfg(test)]
mod tests {
    use parquet::column::page::{CompressedPage, PageWriter};
    use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
    use parquet::schema::parser::parse_message_type;
    use parquet::schema::types::SchemaDescriptor;

    use super::*;

    /// Reads a page of zstd whose header gives `length` as its decompressed size.
    fn read_back(frames: &[u8], length: usize) -> Result<Bytes> {
        let schema = SchemaDescriptor::new(Arc::new(parse_message_type("message m { required int32 x; }")?));
        let chunk = ColumnChunkMetaData::builder(schema.column(0))
            .set_compression(Compression::ZSTD(Default::default()))
            .build()?;
        let buf = Bytes::copy_from_slice(frames);
        let page = Page::DictionaryPage { buf, num_values: 0, encoding: Encoding::PLAIN, is_sorted: false };
        let mut file = TrackedWrite::new(Vec::new());
        SerializedPageWriter::new(&mut file).write_page(CompressedPage::new(page, length))?;
        Ok(decompressed_page(&file.into_inner()?.into(), &chunk, None)?.buffer().clone())
    }

    #[test]
    fn zstd_is_read_and_checked_however_it_was_framed() {
        let numbers: Vec<u8> = (0..100_000u32).flat_map(u32::to_le_bytes).collect();
        let frame = |bytes: &[u8]| zstd::bulk::compress(bytes, 1).unwrap();
        let streamed = zstd::encode_all(&numbers[..], 1).unwrap();
        assert!(read_back(&streamed, numbers.len() - 4).is_err());
        let in_two = [frame(&numbers[..1000]), frame(&numbers[1000..])].concat();
        for frames in [frame(&numbers), streamed, in_two] {
            assert!(read_back(&frames[..frames.len() - 9], numbers.len()).is_err());
            assert_eq!(read_back(&frames, numbers.len()).unwrap(), numbers);
        }
    }
}
