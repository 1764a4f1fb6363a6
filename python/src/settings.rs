//! Reads settings from Python's keyword arguments, with errors that name the setting.

use std::str::FromStr;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::waiting::{exception, raise};

/// A dict of settings, by name.
pub struct Keywords<'py>(pub Bound<'py, PyDict>);

impl<'py> Keywords<'py> {
    /// The setting `name`, or `None` if it is absent or is Python's `None`.
    pub fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<Option<T>> {
        let value = self.0.get_item(name)?.filter(|value| !value.is_none());
        value.map(|value| extract_setting(name, &value)).transpose()
    }

    /// The same as [`Self::get`], for a setting that is given as text and parsed by the library.
    pub fn parse<T: FromStr<Err = colfeed::Error>>(&self, name: &str) -> PyResult<Option<T>> {
        let parsed = self.get::<String>(name)?.map(|text| text.parse()).transpose();
        parsed.map_err(|error| exception(self.0.py(), &error))
    }
}

/// Converts `value`, or raises a `SettingError` that calls it `name`.
pub fn extract_setting<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<T> {
    value.extract::<T>().map_err(|cause| {
        let py = value.py();
        let cause: PyErr = cause.into();
        raise(py, "SettingError", format!("{name} cannot be {value:?}: {}", cause.value(py)))
    })
}

/// Lets a chain of builder calls skip the settings that were not given.
pub trait Given: Sized {
    /// Calls `set` if there is a value, and otherwise returns the builder as it is.
    fn given<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<B> Given for B {}
