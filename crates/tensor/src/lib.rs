//! Tensors as Arrow arrays: their types, and how a value becomes an element.

mod buckets;
mod dictionaries;
mod element;
mod layout;
mod lists;
mod notes;
mod number;
mod pack;
mod rebase;

pub(crate) use buckets::{Buckets, as_keys};
pub(crate) use dictionaries::map_dictionaries;
pub use element::Dtype;
pub(crate) use element::{Element, Entry, Fill, round_to_half, with_element};
pub(crate) use layout::{TensorType, bytes_a_row, elements_of, primitive, row_bytes};
pub(crate) use lists::{Flattened, also_null, as_lists, flatten, innermost};
pub(crate) use notes::{Notes, RowNote};
pub(crate) use number::{is_usual_null, parse_integer, parse_number};
pub(crate) use pack::{Packed, Packing, is_packable, list_item, pack};
pub(crate) use rebase::{has_offsets, rebased};
