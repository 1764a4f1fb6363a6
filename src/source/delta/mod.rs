//! Delta tables. `delta_kernel` replays the log (`log`), and the live files are then read as any Parquet is.
//!
//! A file need not look like the table. It lacks the partition columns and any that were added later, and with
//! *column mapping* it knows each column by a name or a number that stays when the column is renamed. A *deletion
//! vector* lists the rows of a file that have been deleted.

mod log;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use arrow::error::ArrowError;
use delta_kernel::schema::ColumnMetadataKey;
use delta_kernel::table_features::ColumnMappingMode;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

pub(super) use log::DeltaFolder;

use super::files::InputFile;

/// One version of a Delta table.
pub(super) struct DeltaTable {
    pub version: u64,
    /// In order of path. A table with no rows may have none.
    pub files: Arc<[InputFile]>,
    /// For each partition column, its value in each file. `None` for any other column.
    pub partition_values: Vec<Option<ArrayRef>>,
    /// The columns, with the metadata of column mapping.
    fields: Fields,
    mapping: ColumnMappingMode,
    /// For each file, the numbers of its deleted rows, from 0 and in order.
    deleted: Vec<Vec<u64>>,
}

/// `field` as a query sees it: with no metadata, and with nulls allowed wherever Arrow allows them.
fn plain_field(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(plain_field).collect()),
        DataType::List(item) => DataType::new_list(plain_field(item).data_type().clone(), true),
        DataType::Map(entries, sorted) if let DataType::Struct(pair) = entries.data_type() => {
            let key = (*plain_field(&pair[0])).clone().with_nullable(false);
            let entries = Field::new_struct(entries.name(), vec![key.into(), plain_field(&pair[1])], false);
            DataType::Map(entries.into(), *sorted)
        }
        other => other.clone(),
    };
    Arc::new(Field::new(field.name(), data_type, true))
}

impl DeltaTable {
    pub fn plain_schema(&self) -> Schema {
        Schema::new(self.fields.iter().map(plain_field).collect::<Fields>())
    }

    /// Those of a file's `rows` that have been deleted.
    pub fn deleted_in(&self, file: usize, rows: &Range<u64>) -> &[u64] {
        let deleted = &self.deleted[file];
        &deleted
            [deleted.partition_point(|row| *row < rows.start)..deleted.partition_point(|row| *row < rows.end)]
    }

    /// For each column, its position among the `stored` fields of a file. The log's value for a partition column
    /// counts, even if the file has that column too.
    pub fn positions_in(&self, stored: &Fields) -> Vec<Option<usize>> {
        let positions = self.matched(&self.fields, stored).into_iter().zip(&self.partition_values);
        positions.map(|(position, by_file)| position.filter(|_| by_file.is_none())).collect()
    }

    /// For each of the table's `fields`, or of a struct's, its position among those that a file has.
    fn matched(&self, fields: &Fields, stored: &Fields) -> Vec<Option<usize>> {
        let noted = |field: &Field, key: &str| field.metadata().get(key).cloned();
        // Delta's names ignore letter case.
        let key_in_file = |field: &Field| match self.mapping {
            ColumnMappingMode::Id => noted(field, PARQUET_FIELD_ID_META_KEY),
            ColumnMappingMode::Name | ColumnMappingMode::None => Some(field.name().to_lowercase()),
        };
        let key_in_table = |field: &Field| match self.mapping {
            ColumnMappingMode::Id => noted(field, ColumnMetadataKey::ColumnMappingId.as_ref()),
            ColumnMappingMode::Name => {
                Some(noted(field, ColumnMetadataKey::ColumnMappingPhysicalName.as_ref())?.to_lowercase())
            }
            ColumnMappingMode::None => Some(field.name().to_lowercase()),
        };
        let positions: HashMap<String, usize> =
            stored.iter().enumerate().filter_map(|(at, field)| Some((key_in_file(field)?, at))).collect();
        fields.iter().map(|field| positions.get(&key_in_table(field)?).copied()).collect()
    }

    /// Whether a file's columns can be told at all. By numbers, a file that has none would be all nulls.
    pub fn can_match(&self, stored: &Fields) -> bool {
        self.mapping != ColumnMappingMode::Id
            || stored.iter().any(|field| field.metadata().contains_key(PARQUET_FIELD_ID_META_KEY))
    }

    /// A file's `values` of `column`, with the structs in them given the table's fields.
    pub fn conformed(&self, column: usize, values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        let field = &self.fields[column];
        if field.data_type().is_nested() { self.conform(field, values) } else { Ok(values.clone()) }
    }

    fn conform(&self, field: &FieldRef, values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        let exactly = |data_type: &DataType| {
            cast_with_options(values, data_type, &CastOptions { safe: false, ..CastOptions::default() })
        };
        Ok(match (field.data_type(), plain_field(field).data_type(), values.data_type()) {
            (DataType::Struct(fields), DataType::Struct(plain), DataType::Struct(stored)) => {
                let child =
                    |((field, plain), position): ((&FieldRef, &FieldRef), Option<usize>)| match position {
                        Some(at) => self.conform(field, values.as_struct().column(at)),
                        None => Ok(new_null_array(plain.data_type(), values.len())),
                    };
                let children = fields.iter().zip(plain).zip(self.matched(fields, stored)).map(child);
                let children = children.collect::<Result<_, _>>()?;
                Arc::new(StructArray::try_new(plain.clone(), children, values.nulls().cloned())?)
            }
            (
                DataType::List(item),
                DataType::List(plain),
                DataType::List(stored) | DataType::LargeList(stored),
            ) => {
                let (_, offsets, items, nulls) =
                    exactly(&DataType::List(stored.clone()))?.as_list().clone().into_parts();
                Arc::new(ListArray::try_new(plain.clone(), offsets, self.conform(item, &items)?, nulls)?)
            }
            (DataType::Map(entries, sorted), DataType::Map(plain, _), DataType::Map(..))
                if let (DataType::Struct(pair), DataType::Struct(plain_pair)) =
                    (entries.data_type(), plain.data_type()) =>
            {
                let map = values.as_map();
                let children =
                    vec![self.conform(&pair[0], map.keys())?, self.conform(&pair[1], map.values())?];
                let entries = StructArray::try_new(plain_pair.clone(), children, None)?;
                Arc::new(MapArray::try_new(
                    plain.clone(),
                    map.offsets().clone(),
                    entries,
                    map.nulls().cloned(),
                    *sorted,
                )?)
            }
            (_, plain, _) => exactly(plain)?,
        })
    }
}
