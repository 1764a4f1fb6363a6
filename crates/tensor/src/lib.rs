//! Tensors as Arrow arrays: their types, the buffers that hold them, and how a value becomes an element.
//!
//! A *cell* is one value of the input, and an *element* is one number of a tensor. To *pack* columns is to
//! write their cells as the elements of one row-major buffer. What was odd about a row's cells is kept
//! beside it, as a *note* ([`RowNote`]).
//!
//! Nothing here knows of files, SQL or libtorch. This crate is a part of `colfeed`, and has no stable API
//! of its own.

mod buckets;
mod dictionary_ids;
mod element;
mod error;
mod gaps;
mod keys;
mod layout;
mod lists;
mod logarithm;
mod nested_types;
mod notes;
mod number;
mod ordinary;
mod pack;
mod picker;
mod pool;
mod projection;
mod ragged;
mod rebase;
mod row_writer;
mod simd;
mod streaming;
mod take;
mod transpose;
mod vocabulary;
mod written_vectors;

pub use buckets::{Buckets, as_keys};
pub use dictionary_ids::{IdMapper, IdRule, as_dictionary};
pub use element::{CellValue, Dtype, Element, Fill, round_to_half};
pub use error::{Error, Result};
pub use gaps::expand;
#[doc(hidden)]
pub use half::f16;
pub use keys::KeyTable;
pub use layout::{TensorType, bytes_per_row, element_of, elements_of, primitive, row_bytes};
pub use lists::{Flattened, also_null, as_lists, flatten, innermost};
pub use logarithm::natural_log;
pub use nested_types::{map_dictionaries, map_fields};
pub use notes::{Notes, RowNote};
pub use number::{is_usual_null, parse_integer, parse_number};
pub use pack::{Packed, Packer, Packing, is_packable, list_item, pack};
pub use picker::{RowPicker, bytes_of};
pub use pool::{Allocator, OutputBuffer, OutputPool, Region};
pub use projection::ScanProjection;
pub use ragged::RaggedType;
pub use rebase::{has_offsets, rebased};
pub use row_writer::RowWriter;
#[cfg(target_arch = "aarch64")]
pub use simd::Neon;
#[cfg(target_arch = "x86_64")]
pub use simd::{Avx2, Avx512};
pub use simd::{InstructionSet, prefetch, prefetch_lines, set_bits};
pub use streaming::join_bytes;
pub use take::{filter_rows, take_rows};
pub use vocabulary::{VocabularyIndex, value_ranges};
pub use written_vectors::{are_vectors, is_written_vector, split_vectors};
