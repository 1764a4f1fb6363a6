//! How a file is written, and what the user has said about it.

use colfeed_tensor::is_usual_null;
use serde::{Deserialize, Serialize};

use crate::{ColumnKind, arff_cells};

/// What separates the cells of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Delimiter {
    Byte(u8),
    /// Any run of spaces and tabs.
    Spaces,
    /// A row is one line.
    None,
    /// Several bytes, such as `::`. Where two matches overlap, the first counts.
    Long(LongDelimiter),
}

/// The bytes of a [`Delimiter::Long`], which hold no quote, escape or line end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LongDelimiter {
    bytes: [u8; Delimiter::MAX_BYTES],
    length: u8,
}

impl LongDelimiter {
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }
}

impl Delimiter {
    pub const MAX_BYTES: usize = 16;

    /// The delimiter that `text` stands for in the option `delim`. `None` if it cannot be one.
    pub fn named(text: &str) -> Option<Self> {
        match text.replace("\\t", "\t").as_bytes() {
            bytes if bytes.contains(&b'\r') || bytes.contains(&b'\n') => None,
            [] => None,
            [b' '] => Some(Self::Spaces),
            [byte] => Some(Self::Byte(*byte)),
            long => {
                let mut bytes = [0; Self::MAX_BYTES];
                bytes.get_mut(..long.len())?.copy_from_slice(long);
                Some(Self::Long(LongDelimiter { bytes, length: long.len() as u8 }))
            }
        }
    }

    /// The text that [`Self::named`] takes for this delimiter.
    pub fn name(self) -> String {
        match self {
            Self::Byte(byte) => char::from(byte).to_string(),
            Self::Spaces => " ".to_owned(),
            Self::None => String::new(),
            Self::Long(long) => String::from_utf8_lossy(long.as_bytes()).into_owned(),
        }
        .replace('\t', "\\t")
    }

    /// Whether `byte` is a part of the delimiter.
    pub fn contains(self, byte: u8) -> bool {
        match self {
            Self::Long(long) => long.as_bytes().contains(&byte),
            _ => self.first_bytes().contains(&byte),
        }
    }

    /// The bytes with which a delimiter can start.
    #[inline(always)]
    pub(crate) fn first_bytes(self) -> [u8; 2] {
        match self {
            Self::Byte(byte) => [byte; 2],
            Self::Spaces => [b' ', b'\t'],
            Self::None => [b'\n'; 2],
            Self::Long(long) => [long.bytes[0]; 2],
        }
    }

    /// How many bytes follow the first. A separator's offset is that of its first byte.
    #[inline(always)]
    pub(crate) fn extra_bytes(self) -> u32 {
        if let Self::Long(long) = self { u32::from(long.length) - 1 } else { 0 }
    }
}

/// What decides where cells and rows end. It is RFC 4180, with these departures:
///
/// - A line ends in LF, CRLF or CR.
/// - Spaces and tabs around a cell are not part of it, and may come before its opening quote.
/// - A quote inside an unquoted cell is an ordinary character.
/// - A cell with text after its closing quote is kept as it is written, quotes and all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syntax {
    pub delimiter: Delimiter,
    /// With `None`, no cell is quoted.
    pub quote: Option<u8>,
    /// Before a quote or before itself, this byte makes the next an ordinary character. Anywhere else it is one
    /// itself. A doubled quote keeps its meaning.
    pub escape: Option<u8>,
}

impl Syntax {
    /// The syntax with double quotes, or with none if a row is a line.
    pub fn new(delimiter: Delimiter) -> Self {
        Self { delimiter, quote: (delimiter != Delimiter::None).then_some(b'"'), escape: None }
    }

    /// The byte that the kernels look for. With no quotes, it is one that UTF-8 never has, and so costs no time.
    #[inline(always)]
    pub(crate) fn sought_quote(self) -> u8 {
        self.quote.unwrap_or(0xff)
    }
}

/// How one file is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub syntax: Syntax,
    /// The decimal mark: `.` or `,`.
    pub decimal: u8,
    /// The mark that groups digits. A space also stands for those that do not break, and `'` for `’`.
    pub thousands: Option<u8>,
    /// A row that starts with this byte is a comment.
    pub comment: Option<u8>,
    /// The user's spellings of a missing value, which replace the usual ones.
    pub nulls: Option<Vec<String>>,
    /// Whether text follows the rules of ARFF.
    pub is_arff: bool,
}

impl Dialect {
    pub fn new(delimiter: Delimiter) -> Self {
        Self {
            syntax: Syntax::new(delimiter),
            decimal: b'.',
            thousands: None,
            comment: None,
            nulls: None,
            is_arff: false,
        }
    }

    pub(crate) fn with_syntax(&self, syntax: Syntax) -> Self {
        Self { syntax, ..self.clone() }
    }

    /// Whether `cell` is missing in a column of any type but text.
    #[inline]
    pub(crate) fn is_null(&self, cell: &[u8]) -> bool {
        match &self.nulls {
            _ if cell.is_empty() => true,
            Some(_) => self.is_named_null(cell),
            None => !cell[0].is_ascii_digit() && is_usual_null(cell),
        }
    }

    /// The value of a cell in a column of text, or `None` if it is a spelling of a missing value. `scratch` holds the
    /// result if it is not a part of `written`.
    #[inline]
    pub(crate) fn text<'a>(&self, written: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        match self.is_arff {
            // ARFF's own `?` is missing only without quotes.
            true => {
                arff_cells::text(written, scratch).filter(|text| *text == b"?" || !self.is_named_null(text))
            }
            false => Some(self.syntax.unquote(written, scratch)).filter(|text| !self.is_named_null(text)),
        }
    }

    /// Whether `cell` is one of the user's spellings of a missing value. These apply to text columns too.
    pub(crate) fn is_named_null(&self, cell: &[u8]) -> bool {
        self.nulls.iter().flatten().any(|null| null.as_bytes() == cell)
    }
}

/// What the user has said about quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Quoting {
    pub quote: Option<u8>,
    pub escape: Option<u8>,
}

/// The options of `read_csv`. Whatever is unset is found from the file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct CsvOptions {
    pub delimiter: Option<Delimiter>,
    pub quoting: Option<Quoting>,
    /// The columns' names, which replace those of any header.
    pub names: Option<Vec<String>>,
    pub thousands: Option<u8>,
    pub header: Option<bool>,
    /// The number of lines to discard at the start of the file.
    pub skip: Option<u64>,
    pub nulls: Option<Vec<String>>,
    pub decimal: Option<u8>,
    pub comment: Option<u8>,
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// The declared types, by column name.
    pub types: Vec<(String, ColumnKind)>,
    pub all_text: bool,
    /// The positions of columns to read as text whatever their cells look like. They count as guessed and
    /// not as declared, so `""` in them is a missing value.
    pub text_columns: Vec<usize>,
    pub skip_bad_rows: bool,
}

impl CsvOptions {
    /// The dialect that these options give with `delimiter`, before anything else has been guessed.
    pub(crate) fn dialect(&self, delimiter: Delimiter) -> Dialect {
        let syntax = match self.quoting {
            Some(Quoting { quote, escape }) if delimiter != Delimiter::None => {
                Syntax { delimiter, quote, escape }
            }
            _ => Syntax::new(delimiter),
        };
        Dialect {
            syntax,
            decimal: self.known_decimal().unwrap_or(b'.'),
            thousands: self.thousands,
            comment: self.comment,
            nulls: self.nulls.clone(),
            is_arff: false,
        }
    }

    /// The decimal mark, if it is given or follows from the mark for thousands.
    pub(crate) fn known_decimal(&self) -> Option<u8> {
        self.decimal.or(match self.thousands {
            Some(b'.') => Some(b','),
            Some(b',') => Some(b'.'),
            _ => None,
        })
    }
}
