//! Replaces types at any depth, such as the dictionaries that some writers cannot take as they are.

use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef};

/// Replaces each field in `field`, itself included, for which `replace` has another.
pub fn map_fields(field: &FieldRef, replace: &dyn Fn(&Field) -> Option<Field>) -> FieldRef {
    use DataType::*;
    if let Some(replaced) = replace(field) {
        return Arc::new(replaced);
    }
    let inner = |field| map_fields(field, replace);
    let data_type = match field.data_type() {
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

/// `replace` gets the key type and the value type of each dictionary in `field`. The metadata of a
/// dictionary's own field describes that dictionary, and is dropped.
pub fn map_dictionaries(field: &FieldRef, replace: fn(&DataType, &DataType) -> DataType) -> FieldRef {
    map_fields(field, &|field| match field.data_type() {
        DataType::Dictionary(keys, values) => {
            Some(Field::new(field.name(), replace(keys, values), field.is_nullable()))
        }
        _ => None,
    })
}
