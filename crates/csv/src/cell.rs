//! The slow path, which parses one cell. Each `cell` here has been through [`Syntax::bare`](crate::Syntax::bare).

use std::borrow::Cow;

use arrow_cast::parse::string_to_datetime;
use chrono::{DateTime, Utc};
use colfeed_tensor::{CellValue, Element, parse_integer, parse_number};

use crate::Dialect;

#[inline]
pub(crate) fn number<T: Element>(cell: &[u8], dialect: &Dialect) -> CellValue<T> {
    if dialect.is_null(cell) {
        return CellValue::Missing;
    }
    let mut cell = ungrouped(cell, dialect);
    if dialect.decimal == b',' {
        // With a decimal comma, `1.234` may mean 1234. Turning its point into a comma makes it fail to
        // parse.
        let swap = |byte: &u8| match *byte {
            b'.' => b',',
            b',' => b'.',
            other => other,
        };
        cell = cell.iter().map(swap).collect();
    }
    match parse_number(&cell) {
        CellValue::NotANumber => fortran_number(&cell),
        parsed => parsed,
    }
}

/// Parses a double as Fortran writes it: `1.5D-02`. It needs the point and the sign, because `12D3` is as likely
/// to be a code.
fn fortran_number<T: Element>(cell: &[u8]) -> CellValue<T> {
    match cell.iter().position(|byte| matches!(byte, b'D' | b'd')) {
        Some(at) if cell[..at].contains(&b'.') && matches!(cell.get(at + 1), Some(b'+' | b'-')) => {
            parse_number(&[&cell[..at], b"e", &cell[at + 1..]].concat())
        }
        _ => CellValue::NotANumber,
    }
}

/// The value of a cell that is written as an integer, with no decimal mark or exponent.
#[inline]
pub(crate) fn integer(cell: &[u8], dialect: &Dialect) -> Option<i128> {
    parse_integer(&ungrouped(cell, dialect))
}

/// The cell without the marks that group its digits. If they stand where no such mark can, as in `1,5`, it is
/// returned as it is, and so is no number.
#[inline]
fn ungrouped<'a>(cell: &'a [u8], dialect: &Dialect) -> Cow<'a, [u8]> {
    dialect
        .thousands
        .and_then(|mark| without_marks(cell, mark, dialect.decimal))
        .map_or(cell.into(), Cow::Owned)
}

fn without_marks(cell: &[u8], mark: u8, decimal: u8) -> Option<Vec<u8>> {
    let text = str::from_utf8(cell).ok()?;
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (whole, fraction) = unsigned.split_at(unsigned.find(char::from(decimal)).unwrap_or(unsigned.len()));
    let is_mark =
        |c: char| c == char::from(mark) || matches!((mark, c), (b' ', '\u{a0}' | '\u{202f}') | (b'\'', '’'));
    let (others, last) = whole.rsplit_once(is_mark)?;
    // India groups all but the last three digits in twos.
    let mut lengths = others.split(is_mark).map(str::len);
    let is_grouped = matches!(lengths.next(), Some(1..=3))
        && lengths.all(|length| matches!(length, 2 | 3))
        && last.len() == 3
        && whole.chars().all(|c| c.is_ascii_digit() || is_mark(c))
        && !whole.starts_with('0');
    let sign = &text[..text.len() - unsigned.len()];
    is_grouped
        .then(|| [sign].into_iter().chain(whole.split(is_mark)).chain([fraction]).collect::<String>().into())
}

/// Reads any usual spelling of a truth value. Only a column that is known to be boolean may be read with it.
pub(crate) fn truth(cell: &[u8]) -> Option<bool> {
    let is_among = |words: [&str; 4]| words.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()));
    match (is_among(["t", "yes", "y", "1"]), is_among(["f", "no", "n", "0"])) {
        (false, false) => boolean(cell),
        (is_true, _) => Some(is_true),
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
