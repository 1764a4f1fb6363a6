//! The errors of reading CSV text.

use std::{fmt, io};

use colfeed_common::Location;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a file could not be read as a table.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text is not a table, or a cell is not of its column's type. The message is for the user.
    #[error("{message}")]
    Data { message: String, location: Option<Location> },
    #[error("cannot read {file}")]
    Read { file: String, source: io::Error },
    #[error(transparent)]
    Tensor(#[from] colfeed_tensor::Error),
}

impl Error {
    pub(crate) fn data(message: impl fmt::Display) -> Self {
        Self::Data { message: message.to_string(), location: None }
    }

    /// Says where in the file a [`Self::Data`] error is.
    pub(crate) fn at(mut self, position: Location) -> Self {
        if let Self::Data { location, .. } = &mut self {
            *location = Some(position);
        }
        self
    }

    pub(crate) fn read(file: &str, source: io::Error) -> Self {
        Self::Read { file: file.to_owned(), source }
    }
}
