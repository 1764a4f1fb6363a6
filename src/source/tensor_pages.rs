//! Copies a tensor column out of its Parquet pages. A general reader works out each element's row
//! and whether it is null, which takes several times as long as the copy.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, make_array};
use colfeed_tensor::{Dtype, InstructionSet, OutputPool, TensorType};
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::parquet::ByteSource;

/// Reads one column chunk of `rows` tensors into a buffer of `pool`. `None` if the chunk has a null, or a
/// type or an encoding that is not handled here. The caller then falls back on arrow's reader.
pub(super) fn read_tensor(
    source: &ByteSource,
    chunk: &ColumnChunkMetaData,
    rows: usize,
    tensor: &TensorType,
    pool: &OutputPool,
) -> Result<Option<ArrayRef>> {
    let element_bytes = match (tensor.dtype, chunk.column_type()) {
        (Dtype::Float16, Type::FIXED_LEN_BYTE_ARRAY) => 2,
        (Dtype::Float32, Type::FLOAT) | (Dtype::Int32, Type::INT32) => 4,
        (Dtype::Float64, Type::DOUBLE) | (Dtype::Int64, Type::INT64) => 8,
        _ => return Ok(None),
    };
    let elements = rows * tensor.width();
    if chunk.num_values() != elements as i64 || cfg!(target_endian = "big") {
        return Ok(None);
    }
    let mut block =
        pool.buffer::<u8>(elements * element_bytes).map_err(|error| ParquetError::External(error.into()))?;
    let mut unfilled = &mut block[..];
    for page in SerializedPageReader::new(Arc::new(source.clone()), chunk, rows, None)? {
        let Page::DataPage {
            buf,
            num_values,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            ..
        } = page?
        else {
            return Ok(None);
        };
        // A null has levels and no value, so a page of the full length has none.
        let values = after_levels(&buf)
            .and_then(after_levels)
            .filter(|values| values.len() == num_values as usize * element_bytes);
        let Some(values) = values else {
            return Ok(None);
        };
        let Some(out) = unfilled.split_off_mut(..values.len()) else {
            return Ok(None);
        };
        match (encoding, element_bytes) {
            (Encoding::PLAIN, _) => out.copy_from_slice(values),
            (Encoding::BYTE_STREAM_SPLIT, 4) => join_streams::<4>(values, out),
            (Encoding::BYTE_STREAM_SPLIT, 8) => join_streams::<8>(values, out),
            _ => return Ok(None),
        }
    }
    if !unfilled.is_empty() {
        return Ok(None);
    }
    let bytes = block.freeze(elements * element_bytes).into_inner();
    let data = ArrayData::builder(tensor.dtype.data_type()).len(elements).add_buffer(bytes).build()?;
    Ok(Some(tensor.array(make_array(data), None)))
}

/// Skips one run of levels. A page starts with two, the repetition levels and the definition levels, and
/// each has its length in front.
fn after_levels(page: &[u8]) -> Option<&[u8]> {
    let (length, rest) = page.split_first_chunk()?;
    rest.get(u32::from_le_bytes(*length) as usize..)
}

/// Decodes `BYTE_STREAM_SPLIT` for values of `N` bytes. `streams` has every value's first byte, then every
/// value's second byte, and so on.
fn join_streams<const N: usize>(streams: &[u8], out: &mut [u8]) {
    let out = out.as_chunks_mut::<N>().0;
    let streams: [&[u8]; N] = std::array::from_fn(|byte| &streams[byte * out.len()..][..out.len()]);
    InstructionSet::best().vectorise(
        #[inline(always)]
        || {
            let streams = streams.map(|stream| &stream[..out.len()]);
            for at in 0..out.len() {
                out[at] = std::array::from_fn(|byte| streams[byte][at]);
            }
        },
    );
}
