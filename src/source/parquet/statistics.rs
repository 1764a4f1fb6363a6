//! What a footer says of its row groups: their sizes, and the bounds of their values.

use arrow::array::{ArrayRef, BooleanArray};
use arrow::compute::nullif;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{PageType, SortOrder, Type};
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::Footer;
use crate::source::{Bounds, RowGroup};

/// The size at which most writers end a page.
const USUAL_PAGE_BYTES: u64 = 1 << 20;

/// The size of a chunk's dictionary in the file, or 0 if the footer tells of none.
pub(super) fn dictionary_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    chunk
        .dictionary_page_offset()
        .map_or(0, |start| chunk.data_page_offset().saturating_sub(start).max(0) as u64)
}

/// About how much memory it takes to be in the middle of a chunk: its dictionary, and two pages.
///
/// The order of a block shuffle depends on this, so it must not change.
fn reading_bytes(chunk: &ColumnChunkMetaData, is_local: bool) -> u64 {
    let (stored, whole) = (chunk.compressed_size() as u64, chunk.uncompressed_size().max(0) as u64);
    let counts = chunk.page_encoding_stats().into_iter().flatten();
    let counts = counts.filter(|pages| pages.page_type != PageType::DICTIONARY_PAGE);
    let pages: u64 = counts.map(|pages| pages.count.max(0) as u64).sum();
    let page = whole.checked_div(pages).unwrap_or(USUAL_PAGE_BYTES);
    let decompressed = dictionary_bytes(chunk).saturating_add(page.saturating_mul(2)).min(whole);
    // A remote chunk is fetched whole.
    decompressed.saturating_add(if is_local { 0 } else { stored })
}

impl Footer {
    /// The row groups of the file with the index `file`, with their sizes for a scan of the file's `columns`.
    pub fn row_groups(&self, file: usize, columns: &[usize], is_local: bool) -> Vec<RowGroup> {
        let describe = |group: usize| {
            let total = |bytes: &dyn Fn(&ColumnChunkMetaData) -> u64| {
                let chunks = columns.iter().flat_map(|column| self.chunks(group, *column));
                chunks.map(bytes).fold(0, u64::saturating_add)
            };
            RowGroup {
                file,
                rows: self.rows_of(group),
                has_deleted_rows: false,
                stored_bytes: self.group(group).compressed_size() as u64,
                uncompressed_bytes: total(&|chunk| chunk.uncompressed_size().max(0) as u64),
                reading_bytes: total(&|chunk| reading_bytes(chunk, is_local)),
            }
        };
        (0..self.group_count()).map(describe).collect()
    }

    /// The bounds of a column in each row group, in the file's type. `None` for a nested column.
    pub fn bounds(&self, column: usize) -> Result<Option<Bounds>> {
        let field = self.schema().field(column);
        if field.data_type().is_nested() {
            return Ok(None);
        }
        let leaf = self.leaves(column).start;
        let converter = StatisticsConverter::from_column_index(leaf, field, self.metadata.parquet_schema())?
            .with_missing_null_counts_as_zero(false);
        let groups = self.metadata.metadata().row_groups();
        let doubtful: BooleanArray =
            groups.iter().map(|group| Some(has_doubtful_order(group, leaf))).collect();
        let trusted = |bounds: ArrayRef| nullif(&bounds, &doubtful);
        Ok(Some(Bounds {
            min: trusted(converter.row_group_mins(groups)?)?,
            max: trusted(converter.row_group_maxes(groups)?)?,
            nulls: converter.row_group_null_counts(groups)?.iter().collect(),
        }))
    }
}

/// Whether a chunk's bounds may have been found in another order than its type's. Old writers compared
/// everything as signed numbers or bytes, and put the result in other fields.
fn has_doubtful_order(group: &RowGroupMetaData, leaf: usize) -> bool {
    let chunk = group.column(leaf);
    let is_bytes = matches!(chunk.column_type(), Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY);
    let is_old = chunk.statistics().is_some_and(|statistics| statistics.is_min_max_deprecated());
    match chunk.column_descr().sort_order() {
        _ if chunk.column_type() == Type::INT96 => true,
        SortOrder::SIGNED => is_old && is_bytes,
        SortOrder::UNSIGNED => is_old,
        SortOrder::UNDEFINED => true,
    }
}
