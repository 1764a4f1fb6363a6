//! What `check` and `summarize` have found, as tuples in the order of the fields of the package's classes.

use colfeed::{ColumnSummary, Extreme, Finding};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

pub fn finding(
    py: Python,
    Finding { severity, kind, columns, problem, fix, .. }: Finding,
) -> PyResult<Bound<PyAny>> {
    (format!("{severity:?}").to_lowercase(), kind, columns, problem, fix).into_bound_py_any(py)
}

pub fn summary(py: Python, own: ColumnSummary) -> PyResult<Bound<PyAny>> {
    let extreme = |value: Option<Extreme>| match value {
        Some(Extreme::Integer(value)) => value.into_bound_py_any(py),
        Some(Extreme::Float(value)) => value.into_bound_py_any(py),
        Some(Extreme::Text(text)) => text.into_bound_py_any(py),
        _ => Ok(py.None().into_bound(py)),
    };
    let histogram = own.histogram.map(|bins| (bins.start, bins.width, bins.counts));
    let (min, max) = (extreme(own.min)?, extreme(own.max)?);
    (
        own.column,
        own.element,
        own.source,
        own.type_name,
        own.count,
        own.missing,
        min,
        max,
        own.mean,
        own.distinct,
        own.distinct_is_exact,
        histogram,
    )
        .into_bound_py_any(py)
}
