//! The columns of an export's files, and how each is encoded.

use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use colfeed_common::distinct_names;
use colfeed_tensor::{Dtype, TensorType, element_of, map_dictionaries};
use parquet::arrow::ArrowSchemaConverter;
use parquet::basic::{Compression as Codec, Encoding, Type};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::formats::export::{FORMAT_VERSION, VERSION_KEY};
use crate::query::Query;
use crate::roles::{Role, Roles};

/// `BYTE_STREAM_SPLIT` stores a page of float32 as four streams, one for each byte of a value. At this page
/// size each stream fills one zstd block, and so gets a code table of its own.
const PAGE_BYTES: usize = 512 << 10;
const MAX_GROUP_ROWS: usize = 128 << 10;

/// How an export's pages are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Compression {
    /// Zstandard, at level 1.
    #[default]
    Zstd,
    /// Snappy, which gives larger files that any reader opens.
    Snappy,
    /// LZ4, which gives larger files that are the quickest to decompress.
    Lz4,
    /// Gzip, which is slow.
    Gzip,
    /// No compression.
    None,
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "zstd" => Ok(Self::Zstd),
            "snappy" => Ok(Self::Snappy),
            "lz4" => Ok(Self::Lz4),
            "gzip" => Ok(Self::Gzip),
            "none" => Ok(Self::None),
            _ => Err(Error::setting(format!(
                "the compression must be zstd, snappy, lz4, gzip or none, not {name}"
            ))),
        }
    }
}

/// The settings that decide the content of the files. [`super::Export`] has a method that describes each.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ExportSettings {
    pub flat: bool,
    pub compression: Compression,
    pub shards: Option<usize>,
    pub by_split: bool,
}

impl ExportSettings {
    /// The index of the column that decides each row's folder, or `None` if the export is not by split.
    pub fn split_column(&self, schema: &Schema) -> Result<Option<usize>> {
        if !self.by_split {
            return Ok(None);
        }
        match Roles::of(schema.fields()).find(Role::Split) {
            Some(column) => Ok(Some(column)),
            None => Err(Error::setting("the query has no column named split to make folders by")),
        }
    }
}

/// The schema and the writer's settings that an export's files share.
pub(super) struct ParquetLayout {
    pub schema: SchemaRef,
    pub properties: WriterProperties,
    pub max_group_rows: usize,
    flat: bool,
}

impl ParquetLayout {
    /// `queried` is the schema of the batches to be written. Its types may be wider than those of the query's
    /// first plan.
    pub fn new(query: &Query, queried: &SchemaRef, settings: &ExportSettings) -> Result<Self> {
        let schema = if settings.flat { &flattened(query, queried)? } else { &**queried };
        let schema = Arc::new(Schema::new(schema.fields().iter().map(writable).collect::<Vec<_>>()));
        let codec = match settings.compression {
            Compression::Zstd => Codec::ZSTD(Default::default()),
            Compression::Snappy => Codec::SNAPPY,
            Compression::Lz4 => Codec::LZ4_RAW,
            Compression::Gzip => Codec::GZIP(Default::default()),
            Compression::None => Codec::UNCOMPRESSED,
        };
        // An index of pages would stay in memory until the footer, and row groups are small anyway.
        let mut properties = WriterProperties::builder()
            .set_compression(codec)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_data_page_size_limit(PAGE_BYTES)
            .set_key_value_metadata(Some(vec![KeyValue::new(
                VERSION_KEY.to_owned(),
                FORMAT_VERSION.to_owned(),
            )]));
        let leaves = ArrowSchemaConverter::new().convert(&schema).map_err(Error::data)?;
        for (at, leaf) in leaves.columns().iter().enumerate() {
            let encoding = match TensorType::of(schema.field(leaves.get_column_root_idx(at)).data_type()) {
                // This encoding puts the exponents of the floats side by side, where they compress well.
                Some(TensorType { dtype: Dtype::Float32 | Dtype::Float64, .. }) => {
                    Encoding::BYTE_STREAM_SPLIT
                }
                None if settings.flat && matches!(leaf.physical_type(), Type::FLOAT | Type::DOUBLE) => {
                    // Features have too many values for a dictionary to pay.
                    properties = properties.set_column_dictionary_enabled(leaf.path().clone(), false);
                    continue;
                }
                Some(TensorType { dtype: Dtype::UInt8, .. }) | None => continue,
                Some(_) => Encoding::PLAIN,
            };
            properties = properties
                .set_column_dictionary_enabled(leaf.path().clone(), false)
                .set_column_statistics_enabled(leaf.path().clone(), EnabledStatistics::None)
                .set_column_encoding(leaf.path().clone(), encoding);
        }
        let max_group_rows = MAX_GROUP_ROWS.min(query.max_batch_rows());
        Ok(Self { schema, properties: properties.build(), max_group_rows, flat: settings.flat })
    }

    /// Gives `write` each of the file's columns in turn, in one or more pieces.
    pub fn each_column(
        &self,
        batches: &[RecordBatch],
        mut write: impl FnMut(&[ArrayRef]) -> Result<()>,
    ) -> Result<()> {
        for (at, field) in batches[0].schema_ref().fields().iter().enumerate() {
            let data_type = writable(field).data_type().clone();
            let pieces = batches.iter().map(|batch| cast(batch.column(at), &data_type));
            let pieces: Vec<ArrayRef> = pieces.collect::<Result<_, _>>()?;
            let whole = || concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>());
            match TensorType::of(field.data_type()).map(|tensor| tensor.width()) {
                Some(width) if self.flat => {
                    let whole = whole()?;
                    for element in 0..width {
                        write(&[element_of(whole.as_fixed_size_list(), element)?])?;
                    }
                }
                // A wide table's batches have so few rows that it pays to join them, and write once.
                None if field.data_type().is_primitive() => write(&[whole()?])?,
                _ => write(&pieces)?,
            }
        }
        Ok(())
    }
}

/// The field with a type that the Parquet writer takes. Polars' categoricals are dictionaries of string
/// views, on which that writer panics.
fn writable(field: &FieldRef) -> FieldRef {
    map_dictionaries(field, |keys, values| {
        let values = match values {
            DataType::Utf8View => DataType::Utf8,
            DataType::BinaryView => DataType::Binary,
            other => other.clone(),
        };
        DataType::Dictionary(Box::new(keys.clone()), Box::new(values))
    })
}

/// A column of a flat export.
struct FlatColumn {
    name: String,
    data_type: DataType,
    is_tensor_element: bool,
}

/// The schema with one column for each element of each tensor, named after that element's source. If names
/// clash, a plain column keeps its name, and the element gets a suffix.
pub(super) fn flattened(query: &Query, schema: &Schema) -> Result<Schema> {
    let mut columns: Vec<FlatColumn> = Vec::new();
    let elements = query.with_plain_plan(async |plan, _| {
        let of = |(at, field): (usize, &Arc<Field>)| {
            TensorType::of(field.data_type()).map(|tensor| (tensor, plan.elements(at)))
        };
        Ok(schema.fields().iter().enumerate().map(of).collect::<Vec<_>>())
    })?;
    for (field, tensor) in schema.fields().iter().zip(elements) {
        match tensor {
            Some((tensor, elements)) => {
                columns.extend(elements.into_iter().map(|element| FlatColumn {
                    name: element.name,
                    data_type: tensor.dtype.data_type(),
                    is_tensor_element: true,
                }));
            }
            None => columns.push(FlatColumn {
                name: field.name().clone(),
                data_type: field.data_type().clone(),
                is_tensor_element: false,
            }),
        }
    }
    let mut by_priority: Vec<usize> = (0..columns.len()).collect();
    by_priority.sort_by_key(|at| columns[*at].is_tensor_element);
    let names = distinct_names(&by_priority.iter().map(|at| columns[*at].name.as_str()).collect::<Vec<_>>());
    for (at, name) in by_priority.into_iter().zip(names) {
        columns[at].name = name;
    }
    Ok(Schema::new(
        columns.into_iter().map(|column| Field::new(column.name, column.data_type, true)).collect::<Vec<_>>(),
    ))
}
