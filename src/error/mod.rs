//! The one error type, and the conversions to it from the errors of other crates.

mod from_datafusion;
mod panics;
mod wording;

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use arrow::error::ArrowError;
pub use colfeed_common::Location;

pub(crate) use from_datafusion::execution_error;
pub(crate) use panics::{catch_expected_panic, catch_panic};
pub use wording::type_name;

/// The result of a colfeed call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The query cannot be parsed or planned.
    Sql,
    /// The input holds something that the query cannot use.
    Data,
    /// A file cannot be read or written.
    Io,
    /// A setting is out of range, or does not go with another.
    Setting,
    /// A device is absent or has failed.
    Device,
}

/// An error of any type, such as the one that lies behind one of ours.
pub(crate) type BoxedError = Box<dyn StdError + Send + Sync>;

/// The result type of the `colfeed` command's code. Any error type will do there, since errors are only
/// printed.
pub(crate) type CommandResult<T = ()> = Result<T, Box<dyn StdError>>;

/// A failure, with its cause and, for bad input, its position.
///
/// The message is complete by itself. If another library's error lies behind it, such as an
/// [`std::io::Error`], [`source`](StdError::source) gives that one.
///
/// ```
/// use std::error::Error as _;
///
/// let error = colfeed::Fit::load("no-such-fit.json").unwrap_err();
/// assert_eq!(error.kind(), colfeed::ErrorKind::Io);
/// let cause = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
/// assert_eq!(cause.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

/// The fields of an [`Error`], which are boxed to keep every `Result` small.
#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// Replaces `message` in Python, where advice has to name a keyword argument and not a flag.
    python_message: Option<String>,
    location: Option<Location>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    restartable: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.to_string(),
            python_message: None,
            location: None,
            source: None,
            restartable: false,
        }))
    }

    pub(crate) fn sql(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Sql, message)
    }

    pub(crate) fn data(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    pub(crate) fn setting(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Setting, message)
    }

    /// An error that says that `subject`, such as a file's name, could not be read or written. `cause` is
    /// another library's error, and becomes the source.
    pub(crate) fn io(subject: impl fmt::Display, cause: impl Into<BoxedError>) -> Self {
        let cause = cause.into();
        Self::io_message(subject, &cause).caused_by(cause)
    }

    /// Like [`Self::io`], for a reason that we put into words ourselves.
    pub(crate) fn io_message(subject: impl fmt::Display, reason: impl fmt::Display) -> Self {
        let prefix = format!("{subject}: ");
        let reason = reason.to_string();
        // A reason that came through `io::Read` may be one of our errors, which names the file already.
        Self::new(ErrorKind::Io, prefix.clone() + reason.strip_prefix(&prefix).unwrap_or(&reason))
    }

    /// Finds an error of this type in the chain of sources of `error`, where another library has wrapped it.
    pub(crate) fn behind(error: &(dyn StdError + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |&error| error.source())
            .find_map(|cause| cause.downcast_ref())
            .cloned()
    }

    pub(crate) fn at(mut self, location: Location) -> Self {
        self.0.location = Some(location);
        self
    }

    /// Sets the message that Python users get in place of the usual one.
    pub(crate) fn in_python(mut self, message: impl fmt::Display) -> Self {
        self.0.python_message = Some(message.to_string());
        self
    }

    /// Switches to the message from [`Self::in_python`], if there is one.
    pub(crate) fn worded_for_python(mut self) -> Self {
        if let Some(message) = self.0.python_message.take() {
            self.0.message = message;
        }
        self
    }

    /// Sets what [`StdError::source`] gives.
    pub(crate) fn caused_by(mut self, cause: impl Into<BoxedError>) -> Self {
        self.0.source = Some(Arc::from(cause.into()));
        self
    }

    /// Marks an error whose cause has been dealt with: see [`Self::can_restart`]. The cause is
    /// dropped, so that nothing tries to deal with it again.
    pub(crate) fn restartable(mut self) -> Self {
        self.0.source = None;
        self.0.restartable = true;
        self
    }

    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Where in the input the cause is, when that is known.
    pub fn location(&self) -> Option<&Location> {
        self.0.location.as_ref()
    }

    /// Whether running the query again will get past this error. That is so in two cases:
    ///
    /// - A cell late in a file needed a wider type for its column, after rows had been handed out. The query
    ///   has taken the wider type, so a caller that can discard those rows can run it again.
    /// - A cache entry was found damaged, and has been removed.
    pub fn can_restart(&self) -> bool {
        self.0.restartable
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = &self.0.location {
            write!(f, "{location}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

// `main` and `unwrap` print this form, so it has to be readable too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as &dyn StdError)
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::data(&error).caused_by(error)
    }
}

#[doc(hidden)]
impl From<colfeed_tensor::Error> for Error {
    fn from(error: colfeed_tensor::Error) -> Self {
        match error {
            colfeed_tensor::Error::Arrow(cause) => cause.into(),
            colfeed_tensor::Error::Allocation(reason) => Self::new(ErrorKind::Device, reason),
        }
    }
}

#[doc(hidden)]
impl From<colfeed_csv::Error> for Error {
    fn from(error: colfeed_csv::Error) -> Self {
        match error {
            colfeed_csv::Error::Data { message, location: Some(location) } => {
                Self::data(message).at(location)
            }
            colfeed_csv::Error::Data { message, location: None } => Self::data(message),
            colfeed_csv::Error::Read { file, source } => Self::io(file, source),
            colfeed_csv::Error::Tensor(cause) => cause.into(),
        }
    }
}

/// The reason that is given when a file or object differs from the one that the query was planned on.
pub(crate) const FILE_CHANGED: &str = "the file changed while the query was using it. Run the query again";

/// The error for a thread or pool that could not be started.
pub(crate) fn no_thread(cause: impl Into<BoxedError>) -> Error {
    Error::io("cannot start a thread", cause)
}
