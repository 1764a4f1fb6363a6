//! Finds the columns of a table, and a type for each that suits all of its files.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use colfeed_tensor::{TensorType, list_item, map_dictionaries};

use super::fixed_shape::tensor_type;
use super::open_types::{TypeQuestion, has_nanoseconds};
use crate::error::{Error, Result};
use crate::source::{FileColumns, match_columns};

pub(super) fn names_of(schema: &Schema) -> Vec<String> {
    colfeed_common::distinct_names(
        &schema.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>(),
    )
}

pub(in crate::source) fn types_of(schema: &Schema) -> Vec<DataType> {
    let type_of = |field: &FieldRef| {
        // Polars marks a categorical in a list with metadata, which DataFusion's scalar values would lose.
        let unmarked = map_dictionaries(field, |keys, values| {
            DataType::Dictionary(keys.clone().into(), values.clone().into())
        });
        tensor_type(field)
            .map_or_else(|| TensorType::inside_plan(unmarked.data_type()), |own| own.data_type())
    };
    schema.fields().iter().map(type_of).collect()
}

/// Whether this is the name under which pandas stores an index that has none. It does so only if the rows have
/// been filtered or reordered, so some files of a table may have the column and others not.
pub(in crate::source) fn is_pandas_index(name: &str) -> bool {
    let level = name.strip_prefix("__index_level_").and_then(|rest| rest.strip_suffix("__"));
    level.is_some_and(|level| level.parse::<u32>().is_ok())
}

/// For each of a table's `names`, its position among those of `file`. Only an index may be missing on either side.
pub(super) fn positions_by_name(
    first_file: &str,
    names: &[String],
    file: &str,
    in_file: &[String],
) -> Result<Vec<Option<usize>>> {
    if names == in_file {
        return Ok((0..names.len()).map(Some).collect());
    }
    let without_index = |names: &[String]| -> (Vec<usize>, Vec<String>) {
        names.iter().cloned().enumerate().filter(|(_, name)| !is_pandas_index(name)).unzip()
    };
    let ((_, expected), (positions, found)) = (without_index(names), without_index(in_file));
    let matched = match_columns(
        FileColumns { file: first_file, names: &expected },
        FileColumns { file, names: &found },
    )?;
    let mut matched = matched.into_iter().map(|at| positions[at]);
    let position = |name: &String| match is_pandas_index(name) {
        true => in_file.iter().position(|own| own == name),
        false => matched.next(),
    };
    Ok(names.iter().map(position).collect())
}

/// The columns of the files that have been added so far.
pub(super) struct MergedSchema {
    pub names: Vec<String>,
    pub types: Vec<DataType>,
    /// For each column whose types have nothing in common, the error that its use gives.
    pub conflicts: Vec<Option<Error>>,
    pub questions: BTreeMap<usize, TypeQuestion>,
}

impl MergedSchema {
    pub fn of(schema: &Schema) -> Self {
        let conflicts = vec![None; schema.fields().len()];
        Self { names: names_of(schema), types: types_of(schema), conflicts, questions: BTreeMap::new() }
    }

    /// Returns the position of each column in the file.
    pub fn add(&mut self, first_file: &str, file: &str, schema: &Schema) -> Result<Vec<Option<usize>>> {
        let (names, types) = (names_of(schema), types_of(schema));
        for index in names.iter().filter(|name| is_pandas_index(name)) {
            if !self.names.contains(index) {
                self.names.push(index.clone());
                self.types.push(DataType::Null);
                self.conflicts.push(None);
            }
        }
        let positions = positions_by_name(first_file, &self.names, file, &names)?;
        for (column, position) in positions.iter().enumerate() {
            let Some(found) = position.map(|at| &types[at]) else {
                continue;
            };
            let known = &mut self.types[column];
            let Some(common) = common_type(known, found) else {
                let (name, found, known) = (&self.names[column], described(found), described(known));
                self.conflicts[column].get_or_insert_with(|| {
                    Error::data(format!(
                        "column {name} is {found} in {file}, but {known} in the files before it. Leave it out, or \
                         read the files apart and use UNION ALL"
                    ))
                });
                continue;
            };
            let is_exact = |own: &DataType| own.is_integer() || own.is_decimal();
            if (is_exact(known) || is_exact(found)) && common == DataType::Float64 {
                self.questions.insert(column, TypeQuestion::MixedNumbers);
            }
            *known = common;
        }
        Ok(positions)
    }

    /// Records the columns that have INT96 timestamps in the file that was added last.
    pub fn note_int96(&mut self, has_int96: impl Fn(usize) -> bool) {
        for column in 0..self.types.len() {
            if has_nanoseconds(&self.types[column]) && has_int96(column) {
                self.questions.insert(column, TypeQuestion::Int96);
            }
        }
    }
}

fn described(data_type: &DataType) -> String {
    TensorType::of(data_type).map_or_else(|| data_type.to_string(), |tensor| tensor.to_string())
}

/// Whether the structs within two types of the same layout can be matched. Arrow's cast matches their fields by name
/// if it finds them all, and otherwise by position, whatever they are called.
fn have_same_field_names(one: &DataType, other: &DataType) -> bool {
    let agree =
        |field: &FieldRef, other: &FieldRef| have_same_field_names(field.data_type(), other.data_type());
    match (one, other) {
        (DataType::Struct(fields), DataType::Struct(others)) => {
            let by_name =
                |field: &FieldRef| others.find(field.name()).is_some_and(|(_, other)| agree(field, other));
            let by_position = |(field, other): (&FieldRef, &FieldRef)| {
                field.name().eq_ignore_ascii_case(other.name()) && agree(field, other)
            };
            fields.iter().all(by_name) || fields.iter().zip(others).all(by_position)
        }
        // Writers have their own names for a map's key and value.
        (DataType::Map(entries, _), DataType::Map(others, _))
            if let (DataType::Struct(pair), DataType::Struct(others)) =
                (entries.data_type(), others.data_type()) =>
        {
            pair.iter().zip(others).all(|(field, other)| agree(field, other))
        }
        _ => {
            list_item(one).zip(list_item(other)).is_none_or(|(one, other)| have_same_field_names(one, other))
        }
    }
}

/// The type in which to read a column that has these two types in two files. `None` if there is none.
fn common_type(one: &DataType, other: &DataType) -> Option<DataType> {
    use DataType::*;
    let both = |test: fn(&DataType) -> bool| test(one) && test(other);
    let shape =
        |own: &DataType| TensorType::of(own).map(|tensor| tensor.shape).filter(|shape| shape.len() > 1);
    match (one, other) {
        _ if one == other => Some(one.clone()),
        (Null, known) | (known, Null) => Some(known.clone()),
        _ if shape(one) != shape(other) => None,
        _ if one.equals_datatype(other) && have_same_field_names(one, other) => Some(one.clone()),
        (Dictionary(_, one), Dictionary(_, other)) if one.is_string() && other.is_string() => {
            Some(Dictionary(Box::new(Int32), Box::new(common_type(one, other)?)))
        }
        (Dictionary(_, values), plain) | (plain, Dictionary(_, values)) => exact_common_type(values, plain),
        _ if both(DataType::is_integer) => Some(Int64),
        _ if both(DataType::is_numeric) => Some(Float64),
        _ if both(DataType::is_string) => Some(LargeUtf8),
        _ if both(|own| matches!(own, Binary | LargeBinary | BinaryView)) => Some(LargeBinary),
        (Date32, Date64) | (Date64, Date32) => Some(Date64),
        // Times with a zone are instants, whichever zone it is. Times with none are not.
        (Timestamp(unit, zone), Timestamp(other_unit, other_zone))
            if zone.is_some() == other_zone.is_some() =>
        {
            Some(Timestamp(*unit.max(other_unit), zone.clone()))
        }
        (Duration(unit), Duration(other_unit)) => Some(Duration(*unit.max(other_unit))),
        (Struct(fields), Struct(other_fields)) if fields.len() == other_fields.len() => {
            let common = |(field, other): (&FieldRef, &FieldRef)| {
                let data_type = exact_common_type(field.data_type(), other.data_type())?;
                (field.name() == other.name()).then(|| Field::new(field.name(), data_type, true))
            };
            Some(Struct(fields.iter().zip(other_fields).map(common).collect::<Option<_>>()?))
        }
        _ => {
            let item = exact_common_type(list_item(one)?, list_item(other)?)?;
            let item = Arc::new(Field::new_list_field(item, true));
            match (one, other) {
                (FixedSizeList(_, width), FixedSizeList(_, other_width)) if width == other_width => {
                    let flat = FixedSizeList(item, *width);
                    let tensor = TensorType::of(&flat).zip(shape(one));
                    Some(tensor.map_or(flat, |(tensor, shape)| TensorType { shape, ..tensor }.data_type()))
                }
                (FixedSizeList(..), FixedSizeList(..)) => None,
                (LargeList(_), _) | (_, LargeList(_)) => Some(LargeList(item)),
                _ => Some(List(item)),
            }
        }
    }
}

/// Like [`common_type`], for the inside of a list, a struct or a dictionary. Nothing checks there whether a double would round a
/// large integer, so a type that could is refused.
fn exact_common_type(one: &DataType, other: &DataType) -> Option<DataType> {
    let could_be_rounded =
        |own: &DataType| own.is_decimal() || matches!(own, DataType::Int64 | DataType::UInt64);
    common_type(one, other)
        .filter(|common| *common != DataType::Float64 || !could_be_rounded(one) && !could_be_rounded(other))
}
