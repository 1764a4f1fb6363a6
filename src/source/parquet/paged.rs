//! Decodes any rows of a column chunk straight from its pages.
//!
//! The parquet crate's reader goes through a chunk in order, and keeps a copy of the dictionary to itself. So neither
//! the workers nor the lanes of a block shuffle could share a chunk through it. It also moves values one by one to
//! make room for nulls, and works out the row of each element of a tensor.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow::array::{
    ArrayData, ArrayRef, BooleanBufferBuilder, DictionaryArray, FixedSizeListArray, Int32Array, make_array,
};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::compute::{CastOptions, cast, cast_with_options, concat};
use arrow::datatypes::DataType;
use colfeed_tensor::OutputPool;
use parquet::basic::{Encoding, Type};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;

use super::bytes::ByteSource;
use super::group::{Patience, lock};
use super::page::DecodedPage;
use super::page_table::{ClaimedPages, PageTable};
use super::{damaged, external};

/// A larger chunk of text might not fit the 32-bit offsets of the arrays that are made here.
const MAX_TEXT_BYTES: i64 = 1 << 30;

/// What the values of a chunk are.
#[derive(Clone)]
enum Content {
    /// Numbers whose stored bytes are those of this Arrow type.
    Numbers(DataType),
    Texts,
}

/// How a chunk that can be decoded here is laid out.
#[derive(Clone)]
pub(super) struct PagedLayout {
    content: Content,
    /// The column's type in the file.
    data_type: DataType,
    slots_per_row: usize,
}

impl PagedLayout {
    /// `None` if the column has to be left to the parquet crate's reader.
    pub fn of(data_type: &DataType, chunks: &[ColumnChunkMetaData], rows: u64) -> Option<Self> {
        use DataType::*;
        let [chunk] = chunks else {
            return None;
        };
        let column = chunk.column_descr();
        let (item, slots_per_row) = match (data_type, column.max_rep_level()) {
            (FixedSizeList(item, width @ 2..), 1) if item.data_type().is_numeric() => {
                (item.data_type(), *width as usize)
            }
            (Dictionary(_, values), 0) if values.is_string() => (&**values, 1),
            (plain, 0) => (plain, 1),
            _ => return None,
        };
        let content = match (chunk.column_type(), item) {
            (Type::INT32, Int8 | Int16 | UInt8 | UInt16) => Content::Numbers(Int32),
            (Type::INT32, Int32 | UInt32 | Date32 | Time32(_))
            | (Type::INT64, Int64 | UInt64 | Timestamp(..) | Time64(_) | Duration(_))
            | (Type::FLOAT, Float32)
            | (Type::DOUBLE, Float64) => Content::Numbers(item.clone()),
            (Type::FIXED_LEN_BYTE_ARRAY, Float16) if column.type_length() == 2 => Content::Numbers(Float16),
            (Type::BYTE_ARRAY, text) if text.is_string() && chunk.uncompressed_size() < MAX_TEXT_BYTES => {
                Content::Texts
            }
            _ => return None,
        };
        // A null tensor has one slot in place of its width, so this also shows that there is none.
        let has_every_slot = rows.checked_mul(slots_per_row as u64) == Some(chunk.num_values() as u64);
        // Parquet's numbers are little-endian, and are not converted here.
        (has_every_slot && has_known_encodings(chunk) && cfg!(target_endian = "little")).then(|| Self {
            content,
            data_type: data_type.clone(),
            slots_per_row,
        })
    }

    /// `None` for texts.
    pub fn number_bytes_per_row(&self) -> Option<usize> {
        match &self.content {
            Content::Numbers(stored) => Some(stored.primitive_width()? * self.slots_per_row),
            Content::Texts => None,
        }
    }
}

#[expect(deprecated, reason = "old files still list BIT_PACKED")]
fn has_known_encodings(chunk: &ColumnChunkMetaData) -> bool {
    use Encoding::*;
    let has_rle_levels = chunk.column_descr().max_def_level() == 0 || chunk.encodings().any(|own| own == RLE);
    chunk.encodings().all(|encoding| match encoding {
        PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY | BYTE_STREAM_SPLIT | RLE => true,
        // Spark lists this for levels that the column does not have.
        BIT_PACKED => has_rle_levels,
        _ => false,
    })
}

/// One chunk, shared by the jobs that read its rows.
pub(super) struct PagedChunk {
    layout: PagedLayout,
    /// It is made by the first job.
    table: Mutex<Option<PageTable>>,
}

/// A loaded page, and the slots in it that a job reads, numbered from the page's first.
type PagePart = (Arc<DecodedPage>, Range<usize>);

/// All that is needed to decode some rows of a chunk.
pub(super) struct LoadedRows {
    parts: Vec<PagePart>,
    dictionary: Option<Arc<DecodedPage>>,
}

impl PagedChunk {
    pub fn new(layout: PagedLayout) -> Self {
        Self { layout, table: Mutex::default() }
    }

    fn slots_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start * self.layout.slots_per_row..rows.end * self.layout.slots_per_row
    }

    /// See [`PageTable::claim`]. Rows are numbered from the row group's first.
    pub fn claim(
        &self,
        chunk: &ColumnChunkMetaData,
        source: &Arc<ByteSource>,
        rows: &Range<usize>,
        wanted: &[Range<usize>],
    ) -> Result<ClaimedPages> {
        let mut table = lock(&self.table, Patience::Wait).expect("it has waited");
        let table = match &mut *table {
            Some(table) => table,
            None => table.insert(PageTable::new(chunk, source)?),
        };
        table.claim(&self.slots_of(rows), wanted.iter().map(|rows| self.slots_of(rows)))
    }

    /// Loads the pages that were claimed for `rows`. Returns `None` if it would have had to wait for another job.
    /// `shared_pool` is for the pages that are mostly for other jobs, if the row group has any.
    pub fn load(
        &self,
        chunk: &ColumnChunkMetaData,
        source: &Arc<ByteSource>,
        rows: &Range<usize>,
        claimed: &ClaimedPages,
        shared_pool: Option<&OutputPool>,
        patience: Patience,
    ) -> Result<Option<LoadedRows>> {
        let slots = self.slots_of(rows);
        let mut parts = Vec::new();
        for page in &claimed.pages {
            let Range { start, end } = page.slots;
            let own = slots.start.max(start) - start..slots.end.min(end) - start;
            let pool = shared_pool.filter(|_| own.len() < page.slots.len() / 2);
            parts.extend(page.load(chunk, source, pool, patience)?.map(|page| (page, own)));
        }
        let needed = claimed.dictionary.as_ref().filter(|_| parts.iter().any(|(page, _)| page.has_keys()));
        let dictionary = needed.map(|page| page.load(chunk, source, shared_pool, patience)).transpose()?;
        let is_complete = parts.len() == claimed.pages.len() && !matches!(dictionary, Some(None));
        Ok(is_complete.then(|| LoadedRows { parts, dictionary: dictionary.flatten() }))
    }

    /// Text comes as `Utf8` or as a dictionary of that, and anything else in the file's type.
    pub fn decode(
        &self,
        LoadedRows { parts, dictionary }: &LoadedRows,
        pool: &OutputPool,
    ) -> Result<ArrayRef> {
        match &self.layout.content {
            Content::Numbers(stored) => self.numbers(stored, parts, dictionary.as_deref(), pool),
            Content::Texts => texts(parts, dictionary.as_deref(), pool),
        }
    }

    fn numbers(
        &self,
        stored: &DataType,
        parts: &[PagePart],
        dictionary: Option<&DecodedPage>,
        pool: &OutputPool,
    ) -> Result<ArrayRef> {
        let words = match stored.primitive_width() {
            Some(2) => words::<2>(parts, pool, |page, first, out| page.numbers(first, dictionary, out))?,
            Some(4) => words::<4>(parts, pool, |page, first, out| page.numbers(first, dictionary, out))?,
            _ => words::<8>(parts, pool, |page, first, out| page.numbers(first, dictionary, out))?,
        };
        let data =
            ArrayData::builder(stored.clone()).len(slot_count(parts)).add_buffer(words).nulls(nulls(parts));
        let numbers = make_array(data.build()?);
        let narrowed = |own: &DataType| match own == stored {
            true => Ok(numbers.clone()),
            false => cast_with_options(&numbers, own, &CastOptions { safe: false, ..CastOptions::default() }),
        };
        Ok(match &self.layout.data_type {
            DataType::FixedSizeList(item, width) => Arc::new(FixedSizeListArray::try_new(
                item.clone(),
                *width,
                narrowed(item.data_type())?,
                None,
            )?),
            plain => narrowed(plain)?,
        })
    }
}

fn slot_count(parts: &[PagePart]) -> usize {
    parts.iter().map(|(_, slots)| slots.len()).sum()
}

fn nulls(parts: &[PagePart]) -> Option<NullBuffer> {
    if let [(page, slots)] = parts {
        return page.valid(slots).map(NullBuffer::new).filter(|nulls| nulls.null_count() > 0);
    }
    parts.iter().find_map(|(page, slots)| page.valid(slots))?;
    let mut valid = BooleanBufferBuilder::new(slot_count(parts));
    for (page, slots) in parts {
        match page.valid(slots) {
            Some(own) => valid.append_buffer(&own),
            None => valid.append_n(slots.len(), true),
        }
    }
    Some(NullBuffer::new(valid.finish())).filter(|nulls| nulls.null_count() > 0)
}

/// A buffer of `N` bytes for each slot of `parts`. `decode` gets a page, its first slot, and the place for its words.
fn words<const N: usize>(
    parts: &[PagePart],
    pool: &OutputPool,
    decode: impl Fn(&DecodedPage, usize, &mut [[u8; N]]) -> Result<()>,
) -> Result<Buffer> {
    let bytes = slot_count(parts) * N;
    let mut words = pool.buffer::<u8>(bytes).map_err(external)?;
    let mut unfilled = words.as_chunks_mut().0;
    for (page, slots) in parts {
        decode(page, slots.start, unfilled.split_off_mut(..slots.len()).expect("counted above"))?;
    }
    Ok(words.freeze(bytes).into_inner())
}

/// A writer gives up its dictionary when that grows too large, so only the first pages may have keys.
fn texts(parts: &[PagePart], dictionary: Option<&DecodedPage>, pool: &OutputPool) -> Result<ArrayRef> {
    let as_dictionary = |parts: &[PagePart]| -> Result<ArrayRef> {
        let entries =
            dictionary.ok_or_else(|| damaged("a page has keys, and its column has no dictionary"))?;
        let entries = entries.stored_texts()?;
        let keys = words(parts, pool, |page, first, out| page.keys(first, entries.len(), out))?;
        let keys = Int32Array::new(keys.into(), nulls(parts));
        // SAFETY: `DecodedPage::keys` has checked that each key which is not null is below the number of entries. Arrow's
        // own check of that takes as long as decoding the keys.
        Ok(Arc::new(unsafe { DictionaryArray::new_unchecked(keys, entries.clone()) }))
    };
    if parts.iter().all(|(page, _)| page.has_keys()) {
        return as_dictionary(parts);
    }
    let spelled_out = |part @ (page, slots): &PagePart| match page.has_keys() {
        true => Ok(cast(&as_dictionary(std::slice::from_ref(part))?, &DataType::Utf8)?),
        false => page.texts(slots),
    };
    let arrays: Vec<ArrayRef> = parts.iter().map(spelled_out).collect::<Result<_>>()?;
    Ok(concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}
