//! Keyword arguments, read with errors that name them.

use std::str::FromStr;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::waiting::{exception, raise};

pub struct Keywords<'py>(pub Bound<'py, PyDict>);

impl<'py> Keywords<'py> {
    /// `None` if it is absent or None.
    pub fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<Option<T>> {
        let value = self.0.get_item(name)?.filter(|value| !value.is_none());
        value.map(|value| named(name, &value)).transpose()
    }

    pub fn parse<T: FromStr<Err = colfeed::Error>>(&self, name: &str) -> PyResult<Option<T>> {
        let parsed = self.get::<String>(name)?.map(|text| text.parse()).transpose();
        parsed.map_err(|error| exception(self.0.py(), &error))
    }
}

pub fn named<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<T> {
    value.extract::<T>().map_err(|cause| {
        let (py, cause): (_, PyErr) = (value.py(), cause.into());
        raise(py, "SettingError", format!("{name} cannot be {value:?}: {}", cause.value(py)))
    })
}

/// Calls a builder's method if there is a value for it.
pub trait Given: Sized {
    fn given<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<B> Given for B {}
