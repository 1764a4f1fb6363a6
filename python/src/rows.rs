//! Turns the dicts that a transform is called with into Arrow columns.
//!
//! A column gets the type that its Python values have. The transform then converts it to the type of training.

use std::sync::Arc;

use colfeed::arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Float64Array, Int64Array, ListArray, NullArray, StringArray,
    StructArray,
};
use colfeed::arrow::buffer::{NullBuffer, OffsetBuffer};
use colfeed::arrow::datatypes::{DataType, Field, Fields};
use colfeed::binding::type_name;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString};

use crate::waiting::raise;

/// Lists and dicts may lie this deep in each other. It also ends a list that holds itself.
const MAX_DEPTH: usize = 32;

/// One value of one row.
pub enum Cell {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Cell>),
    Struct(Vec<(String, Cell)>),
}

impl Cell {
    pub fn of(value: &Bound<PyAny>, field: &str) -> PyResult<Self> {
        Self::at_depth(value, field, 0)
    }

    fn at_depth(value: &Bound<PyAny>, field: &str, depth: usize) -> PyResult<Self> {
        let inner = |value: Bound<PyAny>| Self::at_depth(&value, field, depth + 1);
        Ok(if let Ok(float) = value.cast::<PyFloat>() {
            Self::Float(float.value())
        } else if let Ok(text) = value.cast::<PyString>() {
            let unreadable = |cause| {
                raise(value.py(), "DataError", format!("the field {field} is not valid text: {cause}"))
            };
            Self::Text(text.to_str().map_err(unreadable)?.to_owned())
        } else if let Ok(truth) = value.cast::<PyBool>() {
            Self::Boolean(truth.is_true())
        } else if value.is_instance_of::<PyInt>() {
            // Text keeps every digit of a larger integer.
            value
                .extract()
                .map(Self::Integer)
                .or_else(|_| value.str().map(|text| Self::Text(text.to_string())))?
        } else if value.is_none() {
            Self::Null
        } else if depth == MAX_DEPTH {
            return Err(raise(
                value.py(),
                "DataError",
                format!("the field {field} nests deeper than the limit of {MAX_DEPTH}"),
            ));
        } else if let Ok(list) = value.cast::<PyList>() {
            Self::List(list.iter().map(inner).collect::<PyResult<_>>()?)
        } else if let Ok(dict) = value.cast::<PyDict>() {
            Self::Struct(
                dict.iter()
                    .map(|(key, value)| Ok((key.to_string(), inner(value)?)))
                    .collect::<PyResult<_>>()?,
            )
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            Self::Bytes(bytes.as_bytes().to_vec())
        } else {
            inner(value.py().import("colfeed._values")?.call_method1("plain_value", (value, field))?)?
        })
    }

    /// pandas has NaN for a missing value of any type.
    fn is_missing(&self) -> bool {
        matches!(self, Self::Null) || matches!(self, Self::Float(value) if value.is_nan())
    }

    fn flatten_into(self, items: &mut Vec<Self>) {
        match self {
            Self::List(own) => own.into_iter().for_each(|item| item.flatten_into(items)),
            other => items.push(other),
        }
    }
}

/// The `cells` of `field` as a column. `trained` is the type that it had in training.
pub fn column(py: Python, field: &str, cells: Vec<Cell>, trained: &DataType) -> PyResult<ArrayRef> {
    /// Gives the column, if each cell is missing or matches one of the patterns.
    macro_rules! try_as {
        ($array:ty, $($pattern:pat $(if $guard:expr)? => $value:expr),+) => {
            let fits = |cell: &Cell| match cell {
                $($pattern $(if $guard)? => { let _ = $value; true })+
                other => other.is_missing(),
            };
            if cells.iter().all(fits) {
                let values = cells.iter().map(|cell| match cell {
                    $($pattern $(if $guard)? => Some($value),)+
                    _ => None,
                });
                return Ok(Arc::new(values.collect::<$array>()));
            }
        };
    }
    if cells.iter().all(|cell| matches!(cell, Cell::Null)) {
        return Ok(Arc::new(NullArray::new(cells.len())));
    }
    let is_exact = |value: i64| value.unsigned_abs() < 1 << f64::MANTISSA_DIGITS;
    if trained.is_floating() {
        try_as!(Float64Array, Cell::Float(value) => *value, Cell::Integer(value) if is_exact(*value) => *value as f64);
    }
    try_as!(Int64Array, Cell::Integer(value) => *value);
    try_as!(Float64Array, Cell::Float(value) if !value.is_nan() => *value, Cell::Integer(value) if is_exact(*value) => *value as f64);
    try_as!(StringArray, Cell::Text(text) => text);
    try_as!(BooleanArray, Cell::Boolean(truth) => *truth);
    try_as!(BinaryArray, Cell::Bytes(bytes) => bytes);
    // Text is the one type that holds a mixture of the others.
    try_as!(
        StringArray,
        Cell::Text(text) => text.clone(),
        Cell::Integer(value) => value.to_string(),
        Cell::Float(value) if !value.is_nan() => value.to_string(),
        Cell::Boolean(truth) => if trained.is_numeric() { u8::from(*truth).to_string() } else { truth.to_string() }
    );
    let nulls = Some(cells.iter().map(|cell| !cell.is_missing()).collect::<NullBuffer>());
    let is_all = |is_kind: fn(&Cell) -> bool| cells.iter().all(|cell| cell.is_missing() || is_kind(cell));
    match trained {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)
            if is_all(|cell| matches!(cell, Cell::List(_))) =>
        {
            // A tensor with a shape is stored flat.
            let is_tensor = matches!(trained, DataType::FixedSizeList(..)) && !item.data_type().is_nested();
            lists(py, field, cells, item.data_type(), is_tensor, nulls)
        }
        DataType::Struct(fields) if is_all(|cell| matches!(cell, Cell::Struct(_))) => {
            structs(py, field, cells, fields, nulls)
        }
        _ => Err(raise(
            py,
            "DataError",
            format!(
                "the field {field} has a list, a dict or bytes where training had {}. For many rows, give a list \
                 of dicts or a table",
                type_name(trained)
            ),
        )),
    }
}

fn lists(
    py: Python,
    field: &str,
    cells: Vec<Cell>,
    item: &DataType,
    flattens: bool,
    nulls: Option<NullBuffer>,
) -> PyResult<ArrayRef> {
    let (mut items, mut lengths) = (Vec::new(), Vec::new());
    for cell in cells {
        let before = items.len();
        match cell {
            Cell::List(_) if flattens => cell.flatten_into(&mut items),
            Cell::List(own) => items.extend(own),
            _ => {}
        }
        lengths.push(items.len() - before);
    }
    let items = column(py, field, items, item)?;
    let item = Field::new_list_field(items.data_type().clone(), true);
    Ok(Arc::new(ListArray::new(item.into(), OffsetBuffer::from_lengths(lengths), items, nulls)))
}

/// A key that a dict lacks is null there, as it is when JSON is read.
fn structs(
    py: Python,
    field: &str,
    mut cells: Vec<Cell>,
    trained: &Fields,
    nulls: Option<NullBuffer>,
) -> PyResult<ArrayRef> {
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for own in trained {
        let take = |cell: &mut Cell| match cell {
            Cell::Struct(entries) if let Some(at) = entries.iter().position(|(key, _)| key == own.name()) => {
                entries.swap_remove(at).1
            }
            _ => Cell::Null,
        };
        let values = column(
            py,
            &format!("{field}.{}", own.name()),
            cells.iter_mut().map(take).collect(),
            own.data_type(),
        )?;
        fields.push(Field::new(own.name(), values.data_type().clone(), true));
        columns.push(values);
    }
    let structs = StructArray::try_new_with_length(fields.into(), columns, nulls, cells.len());
    Ok(Arc::new(structs.expect("each column has a value for each cell")))
}
