//! The one error type.

use std::cell::Cell;
use std::sync::{Arc, Once};
use std::{fmt, panic};

use arrow::error::ArrowError;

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

/// A position in the input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The file's path, or the name of an in-memory table.
    pub file: String,
    /// From 1, as an editor counts. In a source with no lines, the row number.
    pub line: u64,
    /// The column's name, when one column is the cause.
    pub column: Option<String>,
}

impl Location {
    pub(crate) fn new(file: &str, line: u64, column: Option<&str>) -> Self {
        Self { file: file.to_owned(), line, column: column.map(str::to_owned) }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file, self.line)?;
        match &self.column {
            Some(column) => write!(f, ", column {column}"),
            None => Ok(()),
        }
    }
}

/// Corrects a guess that the plan was built on. Returns whether anything changed.
pub(crate) type Remedy = Arc<dyn Fn() -> Result<bool> + Send + Sync>;

/// A failure, with its cause and, for bad input, its position.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// The same for Python, where the advice names a keyword and not a flag.
    python_message: Option<String>,
    location: Option<Location>,
    remedy: Option<Remedy>,
    restartable: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.to_string(),
            python_message: None,
            location: None,
            remedy: None,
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

    pub(crate) fn io(subject: impl fmt::Display, cause: impl fmt::Display) -> Self {
        let (subject, cause) = (format!("{subject}: "), cause.to_string());
        // A cause that came through `io::Read` may be ours, and name the file already.
        Self::new(ErrorKind::Io, subject.clone() + cause.strip_prefix(&subject).unwrap_or(&cause))
    }

    /// One of ours that another library has wrapped in `error`.
    pub(crate) fn behind(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |error| error.source())
            .find_map(|cause| cause.downcast_ref())
            .cloned()
    }

    pub(crate) fn at(mut self, location: Location) -> Self {
        self.0.location = Some(location);
        self
    }

    pub(crate) fn in_python(mut self, message: impl fmt::Display) -> Self {
        self.0.python_message = Some(message.to_string());
        self
    }

    pub(crate) fn worded_for_python(mut self) -> Self {
        if let Some(message) = self.0.python_message.take() {
            self.0.message = message;
        }
        self
    }

    pub(crate) fn with_remedy(mut self, remedy: impl Fn() -> Result<bool> + Send + Sync + 'static) -> Self {
        self.0.remedy = Some(Arc::new(remedy));
        self
    }

    pub(crate) fn remedy(&self) -> Option<&Remedy> {
        self.0.remedy.as_ref()
    }

    pub(crate) fn restartable(mut self) -> Self {
        self.0.remedy = None;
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

    /// Whether a late cell widened a column's type after rows had been handed out. The query
    /// now has the wider type, so a caller that can discard those rows can run it again. The same
    /// holds for a cache entry that was found damaged, and has been removed.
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

impl std::error::Error for Error {}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::data(error)
    }
}

pub(crate) const CHANGED: &str = "the file changed while the query was using it. Run the query again";

pub(crate) fn no_thread(cause: impl fmt::Display) -> Error {
    Error::io("cannot start a thread", cause)
}

pub(crate) fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A cell as a message shows it: quoted, on one line, and short.
pub(crate) fn excerpt(cell: &[u8]) -> String {
    let text = String::from_utf8_lossy(&cell[..cell.len().min(256)]);
    let visible = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    let text: String = shorten(&text, 60).chars().map(visible).collect();
    format!("'{text}'")
}

/// "1 row", "2 rows".
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Runs `work`, and reports a panic in it as an error. A panic on a background thread must not look
/// like the end of the data.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    cause_of_panic(work).unwrap_or_else(|cause| Err(Error::data(format!("internal error: {cause}"))))
}

fn cause_of_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(panic::AssertUnwindSafe(work)).map_err(|panic| {
        let cause = (panic.downcast_ref::<String>().map(String::as_str))
            .or_else(|| panic.downcast_ref::<&str>().copied())
            .unwrap_or("unknown cause");
        cause.to_owned()
    })
}

/// Runs a decoder that answers damaged input with a panic, and returns that panic's text without
/// printing it. A panic anywhere else goes to the program's own hook, as before.
pub(crate) fn catch_expected_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    thread_local!(static IS_EXPECTED: Cell<bool> = const { Cell::new(false) });
    static INSTALL_HOOK: Once = Once::new();
    INSTALL_HOOK.call_once(|| {
        let programs_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                programs_hook(panic);
            }
        }));
    });
    let outer = IS_EXPECTED.replace(true);
    let outcome = cause_of_panic(work);
    IS_EXPECTED.set(outer);
    outcome
}
