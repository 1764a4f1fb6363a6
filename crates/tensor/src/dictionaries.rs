//! Replaces dictionary types at any depth, for the writers that cannot take them as they are.

use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef};

/// `replace` gets the key type and the value type of each dictionary in `field`. The metadata of a
/// dictionary's own field describes that dictionary, and is dropped.
pub fn map_dictionaries(field: &FieldRef, replace: fn(&DataType, &DataType) -> DataType) -> FieldRef {
    use DataType::*;
    let inner = |field| map_dictionaries(field, replace);
    let data_type = match field.data_type() {
        Dictionary(keys, values) => {
            return Arc::new(Field::new(field.name(), replace(keys, values), field.is_nullable()));
        }
        List(item) => List(inner(item)),
        LargeList(item) => LargeList(inner(item)),
        ListView(item) => ListView(inner(item)),
        LargeListView(item) => LargeListView(inner(item)),
        FixedSizeList(item, length) => FixedSizeList(inner(item), *length),
        Map(entries, sorted) => Map(inner(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(inner).collect()),
        _ => return field.clone(),
    };
    Arc::new((**field).clone().with_data_type(data_type))
}
