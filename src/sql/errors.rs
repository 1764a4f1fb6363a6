//! Carries our errors through DataFusion, and turns its own into ours.

use datafusion::error::DataFusionError;

use crate::error::{Error, ErrorKind, shorten};

/// DataFusion prints whole schemas and expressions in its messages, which on a wide table run to
/// pages.
const LONGEST_FOREIGN_MESSAGE: usize = 600;

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        if let Some(ours) = Self::behind(&error) {
            return ours;
        }
        let root = error.find_root();
        let kind = match root {
            DataFusionError::IoError(_) | DataFusionError::ObjectStore(_) => ErrorKind::Io,
            DataFusionError::ResourcesExhausted(_) => ErrorKind::Setting,
            DataFusionError::ArrowError(..)
            | DataFusionError::ParquetError(_)
            | DataFusionError::Execution(_) => ErrorKind::Data,
            _ => ErrorKind::Sql,
        };
        let message = match root {
            DataFusionError::SQL(cause, _) => cause.to_string(),
            DataFusionError::Plan(_) | DataFusionError::Execution(_) => root.message().into_owned(),
            _ => root.strip_backtrace(),
        };
        Self::new(kind, shorten(&message, LONGEST_FOREIGN_MESSAGE))
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}
