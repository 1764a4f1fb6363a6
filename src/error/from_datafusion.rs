//! Carries our errors through DataFusion, and turns its own into ours.

use arrow::error::ArrowError;
use colfeed_common::{as_sql, shorten, suggestion};
use datafusion::common::SchemaError;
use datafusion::error::DataFusionError;
use indicatif::HumanBytes;

use super::wording::reworded;
use super::{Error, ErrorKind};

/// DataFusion prints whole schemas and expressions in its messages, which on a wide table run to
/// pages.
const MAX_FOREIGN_MESSAGE_CHARS: usize = 600;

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
            // These quote the user's own text or data, which must stay as it is.
            DataFusionError::SQL(cause, _) => cause.to_string(),
            DataFusionError::ArrowError(..) => {
                root.strip_backtrace().trim_start_matches("Arrow error: ").to_owned()
            }
            DataFusionError::SchemaError(cause, _)
                if let SchemaError::FieldNotFound { field, valid_fields } = &**cause =>
            {
                // A name with `#` is one of the binder's own columns, and one with `(` is an expression.
                let names =
                    valid_fields.iter().map(|field| field.name()).filter(|name| !name.contains(['#', '(']));
                format!("there is no column {}{}", as_sql(&field.name), suggestion(&field.name, names))
            }
            DataFusionError::Plan(_) | DataFusionError::Execution(_) => reworded(&root.message()),
            _ => reworded(&root.strip_backtrace()),
        };
        Self::new(kind, shorten(&message, MAX_FOREIGN_MESSAGE_CHARS)).caused_by(error)
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

/// Converts an error from a running plan. If the memory limit caused it, the message says what to change.
pub(crate) fn execution_error(error: DataFusionError, memory_limit: Option<usize>) -> Error {
    let Some(limit) = memory_limit.filter(|_| Error::behind(&error).is_none()) else {
        return error.into();
    };
    let limit = HumanBytes(limit as u64);
    // `message` is given the name of the setting, which is different in Python.
    let advise = |kind, message: &dyn Fn(&str) -> String| {
        Error::new(kind, message("--memory-limit (Session::memory_limit in Rust)"))
            .in_python(message("memory_limit"))
    };
    let cannot_spill = |cause: &dyn std::fmt::Display| {
        advise(ErrorKind::Io, &|setting| {
            format!(
                "the query passed its memory limit of {limit}, and cannot spill to {}: {cause}. \
                 Set TMPDIR to a folder with room, or raise {setting}",
                std::env::temp_dir().display()
            )
        })
    };
    let advice = match error.find_root() {
        DataFusionError::IoError(cause) => cannot_spill(cause),
        DataFusionError::ArrowError(cause, _) if let ArrowError::IoError(_, cause) = &**cause => {
            cannot_spill(cause)
        }
        // Only the text says which operator asked for the memory.
        DataFusionError::ResourcesExhausted(detail) if detail.contains("Join") => {
            advise(ErrorKind::Setting, &|setting| {
                format!(
                    "a join needs more than the memory limit of {limit}. It keeps its smaller side in \
                     memory, so take fewer rows or columns from that, or raise {setting}"
                )
            })
        }
        DataFusionError::ResourcesExhausted(_) => advise(ErrorKind::Setting, &|setting| {
            format!(
                "a sort, window or aggregate needs more than the memory limit of {limit}, even to spill. \
                 Raise {setting}"
            )
        }),
        _ => return error.into(),
    };
    advice.caused_by(error)
}
