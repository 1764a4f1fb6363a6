//! The slow path, which reads one cell: it takes off the padding and quotes, and parses what is left.
//!
//! A parameter named `written` is a cell as it stands in the file. One named `cell` has been through
//! [`bare`].

use std::borrow::Cow;

use arrow_cast::parse::string_to_datetime;
use chrono::{DateTime, Utc};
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
#[inline]
pub(crate) fn date(cell: &[u8]) -> Option<i32> {
    /// The days of a year that is not a leap year, before each month and after the last.
    const DAYS_BEFORE: [u32; 13] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365];
    /// Counted from the first day of the year 0.
    const DAYS_BEFORE_1970: i32 = 719_528;
    let [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2] = *cell else {
        return None;
    };
    let digits = [y1, y2, y3, y4, m1, m2, d1, d2].map(|byte| byte.wrapping_sub(b'0'));
    let pair = |at: usize| u32::from(digits[at]) * 10 + u32::from(digits[at + 1]);
    let (year, month, day) = (pair(0) * 100 + pair(2), pair(4) as usize, pair(6));
    if digits.into_iter().fold(0, u8::max) > 9 || !(1..=12).contains(&month) {
        return None;
    }
    // Dates come in no order, so this avoids branches on the year and the month.
    let is_leap = year.is_multiple_of(4) & (!year.is_multiple_of(100) | year.is_multiple_of(400));
    let days_before = |month: usize| DAYS_BEFORE[month - 1] + u32::from(is_leap & (month > 2));
    let day_of_year = days_before(month) + day;
    let earlier_leap_years = year.div_ceil(4) - year.div_ceil(100) + year.div_ceil(400);
    (day > 0 && day_of_year <= days_before(month + 1))
        .then(|| (365 * year + earlier_leap_years + day_of_year - 1) as i32 - DAYS_BEFORE_1970)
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

#[cfg(test)]
mod tests {
    use chrono::NaiveDate;

    use super::*;

    #[test]
    fn every_date_is_read_as_chrono_reads_it() {
        for (year, month) in (0..=9999).flat_map(|year| (0..=13).map(move |month| (year, month))) {
            for day in [0, 1, 15, 28, 29, 30, 31, 32] {
                let days = |date: NaiveDate| (date - DateTime::UNIX_EPOCH.date_naive()).num_days() as i32;
                let text = format!("{year:04}-{month:02}-{day:02}");
                assert_eq!(
                    date(text.as_bytes()),
                    NaiveDate::from_ymd_opt(year, month, day).map(days),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn a_date_with_any_wrong_byte_is_declined() {
        for (at, byte) in (0..10).flat_map(|at| (0..=u8::MAX).map(move |byte| (at, byte))) {
            let mut text = *b"2024-01-11";
            if byte != text[at] && !(byte.is_ascii_digit() && text[at].is_ascii_digit()) {
                text[at] = byte;
                assert_eq!(date(&text), None, "{text:?}");
            }
        }
    }
}
