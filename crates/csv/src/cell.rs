//! The slow path, which reads one cell: it takes off the padding and quotes, and parses what is left.
//!
//! A parameter named `written` is a cell as it stands in the file. One named `cell` has been through
//! [`bare`].

use std::borrow::Cow;

use arrow_cast::parse::string_to_datetime;
use chrono::{DateTime, NaiveDate, Utc};
use colfeed_common::excerpt;
use colfeed_tensor::{CellValue, Element, parse_number};

use crate::{Dialect, NOT_UTF8};

/// The cell's value as text: without padding or enclosing quotes, and with `""` unescaped. Spaces inside
/// the quotes are kept.
#[inline]
pub(crate) fn unquote(written: &[u8]) -> Cow<'_, [u8]> {
    match written.trim_ascii() {
        [b'"', inner @ .., b'"'] if !inner.contains(&b'"') => Cow::Borrowed(inner),
        [b'"', rest @ ..] => Cow::Owned(unescape(rest).text),
        plain => Cow::Borrowed(plain),
    }
}

/// The text of a quoted cell.
struct Unescaped {
    text: Vec<u8>,
    has_text_after_quote: bool,
}

/// Unescapes a quoted cell. `rest` is what follows its opening quote.
fn unescape(mut rest: &[u8]) -> Unescaped {
    let mut text = Vec::with_capacity(rest.len());
    while let Some(quote) = memchr::memchr(b'"', rest) {
        text.extend_from_slice(&rest[..quote]);
        rest = &rest[quote + 1..];
        let Some(after_pair) = rest.strip_prefix(b"\"") else {
            break;
        };
        text.push(b'"');
        rest = after_pair;
    }
    text.extend_from_slice(rest);
    Unescaped { text, has_text_after_quote: !rest.is_empty() }
}

/// Whether a cell spans lines and goes on after its closing quote. That is how a quote that was
/// never closed looks, once it has taken in the rows up to the next quote.
pub(crate) fn is_runaway(written: &[u8]) -> bool {
    match written.trim_ascii() {
        [b'"', rest @ ..] => {
            memchr::memchr2(b'\r', b'\n', rest).is_some() && unescape(rest).has_text_after_quote
        }
        _ => false,
    }
}

/// The cell without padding or enclosing quotes, ready to be parsed as any type but text. Unlike
/// [`unquote`], it also trims spaces inside the quotes, and does not unescape.
#[inline]
pub(crate) fn bare(written: &[u8]) -> &[u8] {
    match written.trim_ascii() {
        [b'"', inner @ .., b'"'] => inner.trim_ascii(),
        plain => plain,
    }
}

#[inline]
pub(crate) fn number<T: Element>(cell: &[u8], dialect: &Dialect) -> CellValue<T> {
    if dialect.is_null(cell) {
        CellValue::Missing
    } else if dialect.decimal == b'.' {
        parse_number(cell)
    } else {
        // With a decimal comma, `1.234` may mean 1234. Turning its point into a comma makes it fail to
        // parse.
        let swap = |byte: &u8| match *byte {
            b'.' => b',',
            b',' => b'.',
            other => other,
        };
        parse_number(&cell.iter().map(swap).collect::<Vec<u8>>())
    }
}

pub(crate) fn boolean(cell: &[u8]) -> Option<bool> {
    let is = |word: &[u8]| cell.eq_ignore_ascii_case(word);
    if is(b"true") {
        Some(true)
    } else if is(b"false") {
        Some(false)
    } else {
        None
    }
}

/// Parses a date such as `2024-01-31` into days since 1970.
pub(crate) fn date(cell: &[u8]) -> Option<i32> {
    let [year @ .., b'-', m1, m2, b'-', d1, d2] = cell else {
        return None;
    };
    let push_digit = |sum: u32, byte: &u8| Some(sum * 10 + char::from(*byte).to_digit(10)?);
    let value = |digits: &[u8]| digits.iter().try_fold(0, push_digit);
    let year = value(year.first_chunk::<4>().filter(|_| year.len() == 4)?)?;
    let date = NaiveDate::from_ymd_opt(year as i32, value(&[*m1, *m2])?, value(&[*d1, *d2])?)?;
    Some((date - DateTime::UNIX_EPOCH.date_naive()).num_days() as i32)
}

/// Parses the usual form of a time, `2024-01-31 12:00:00`, into seconds since 1970. It is several times as
/// fast as [`timestamp`], which has to read whatever this declines.
#[inline]
pub(crate) fn whole_seconds(cell: &[u8]) -> Option<i64> {
    let (day, time) = cell.split_first_chunk::<10>()?;
    let [b' ' | b'T', h1, h2, b':', m1, m2, b':', s1, s2] = *time else {
        return None;
    };
    let two_digits = |tens: u8, ones: u8, limit: i64| {
        let value = char::from(tens).to_digit(10)? * 10 + char::from(ones).to_digit(10)?;
        Some(i64::from(value)).filter(|value| *value < limit)
    };
    let hours = i64::from(date(day)?) * 24 + two_digits(h1, h2, 24)?;
    Some((hours * 60 + two_digits(m1, m2, 60)?) * 60 + two_digits(s1, s2, 60)?)
}

/// Parses an ISO date, or date and time. A time with an offset is moved to UTC.
pub(crate) fn timestamp(cell: &[u8]) -> Option<DateTime<Utc>> {
    date(cell.get(..10)?)?;
    let text = std::str::from_utf8(cell).ok()?;
    // Arrow insists on seconds, which spreadsheets leave out.
    match text.len() {
        16 => string_to_datetime(&Utc, &format!("{text}:00")).ok(),
        _ => string_to_datetime(&Utc, text).ok(),
    }
}

/// The UTC offset of a valid timestamp, such as `Z` or `+02:00`, if it has one. After the date, only an
/// offset can have a `Z`, `+` or `-`.
pub(crate) fn time_offset(timestamp: &[u8]) -> Option<&[u8]> {
    let time = timestamp.get(11..)?;
    time.iter().position(|byte| matches!(byte, b'Z' | b'z' | b'+' | b'-')).map(|start| &time[start..])
}

/// Says that `cell` is not `expected`, and what can be done about it.
pub(crate) fn mismatch_message(cell: &[u8], expected: &str, dialect: &Dialect) -> String {
    let shown = excerpt(cell);
    if std::str::from_utf8(cell).is_err() {
        return format!("{shown} {NOT_UTF8}");
    }
    let other_mark = if dialect.decimal == b'.' { b',' } else { b'.' };
    let with_other_mark = Dialect { decimal: other_mark, ..Dialect::new(dialect.delimiter) };
    if cell.contains(&other_mark) && number::<f64>(cell, &with_other_mark) != CellValue::NotANumber {
        let mark = char::from(other_mark);
        return format!(
            "{shown} is not {expected}: its '{mark}' may mark decimals or thousands. For \
             decimals use read_csv(..., decimal => '{mark}'); for thousands, remove it with \
             replace()"
        );
    }
    format!(
        "{shown} is not {expected}. Correct it, call it missing with read_csv(..., nulls => \
         [{shown}]), or drop such rows with on_bad_row => 'skip'"
    )
}
