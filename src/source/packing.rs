//! Packs Arrow columns into the tensor or the ids that a scan has asked for.

use arrow::array::{ArrayRef, BinaryArray};
use colfeed_tensor::{IdMapper, IdRule, OutputPool, Packed, Packer, RowWriter, ScanProjection, primitive};

use crate::error::Result;

/// A mapper for each column of `projection`, if it makes ids.
pub(super) fn id_mappers(projection: &ScanProjection) -> Vec<IdMapper> {
    let rules = match projection {
        ScanProjection::Hashed(columns, buckets) => vec![IdRule::Hashed(*buckets); columns.len()],
        ScanProjection::LookedUp(_, vocabularies) => {
            vocabularies.iter().cloned().map(IdRule::LookedUp).collect()
        }
        ScanProjection::Column(_) | ScanProjection::Dictionary(_) | ScanProjection::Tensor(..) => Vec::new(),
    };
    rules.into_iter().map(IdMapper::new).collect()
}

/// The column for a `projection` that has a packed type. `values_of` gives `rows` rows of one of its columns.
pub(super) fn packed(
    projection: &ScanProjection,
    mappers: &[IdMapper],
    rows: usize,
    pool: &OutputPool,
    values_of: impl Fn(usize) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let columns = projection.columns();
    let packed = if let ScanProjection::Tensor(_, packing) = projection {
        let mut packer = Packer::new(rows, columns.len(), packing, pool)?;
        for column in columns {
            packer.add(&values_of(*column)?, 1)?;
        }
        packer.finish()
    } else {
        let mut ids = RowWriter::<i64>::new(rows, columns.len(), pool)?;
        for (column, mapper) in columns.iter().zip(mappers) {
            let texts = values_of(*column)?;
            ids.add(1, |out| mapper.write_ids(&texts, out))?;
        }
        let elements = primitive(ids.finish().freeze(rows * columns.len()));
        Packed { elements, notes: BinaryArray::new_null(rows) }
    };
    Ok(packed.into_column(&projection.packed_type().expect("the caller has seen to that")))
}
