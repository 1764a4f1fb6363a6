//! Recognises text that a person would read as a number or a date, such as `1,234` or `31/01/2024`.
//!
//! Such a column stays text, because its meaning would be a guess. It is recognised so that the user can be
//! told when a query sorts it or uses it as a number.

use chrono::{Month, NaiveDate, NaiveTime, Weekday};

use crate::ColumnKind;
use crate::profile::CellClass;

/// The formats in the order in which they are tried. Month-first comes before day-first, so a day-first
/// match shows that month-first failed. Two-digit years come first, because `%Y` accepts them too.
const DATE_FORMATS: [&str; 24] = [
    "%m/%d/%y",
    "%d/%m/%y",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%d.%m.%y",
    "%d.%m.%Y",
    "%m-%d-%y",
    "%d-%m-%y",
    "%m-%d-%Y",
    "%d-%m-%Y",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y-%m-%d",
    "%d-%b-%y",
    "%d-%b-%Y",
    "%d %B %Y",
    "%d/%b/%Y",
    "%d%b%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%b-%d-%Y",
    "%Y-%b-%d",
    "%A, %B %d, %Y",
    "%a, %d %b %Y",
];

/// Formats for a month with no day. A date needs a day, so `FIRST_DAY` is put before the text to be parsed.
const MONTH_FORMATS: [&str; 3] = ["%d|%B %Y", "%d|%b-%y", "%d|%m/%Y"];
const FIRST_DAY: &str = "1|";
/// Formats for a time of day that follows a date.
const TIME_FORMATS: [&str; 5] = [" %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p", "T%H:%M:%S%.f"];

/// Returns the SQL to suggest for turning `column` into dates or timestamps. `example` is one of its cells,
/// and `format` is the format of the date in it.
pub fn date_conversion(column: &str, example: &str, format: &str) -> String {
    if MONTH_FORMATS.contains(&format) {
        return format!("to_date('{FIRST_DAY}' || {column}, '{format}')");
    }
    let time = NaiveDate::parse_and_remainder(example, format).map_or("", |(_, time)| time);
    match TIME_FORMATS.into_iter().find(|format| NaiveTime::parse_from_str(time, format).is_ok()) {
        Some(time) => {
            format!("to_timestamp({column}, '{format}{time}') or to_date({column}, '{format}{time}')")
        }
        None => format!("to_date({column}, '{format}')"),
    }
}

/// Classifies a cell that is of no type but text: as `LikeDate`, `LikeNumber` or plain text.
pub(crate) fn classify_text(cell: &[u8]) -> CellClass {
    let plain = CellClass::Is(ColumnKind::Text);
    if cell.len() > 48 || !cell.iter().any(u8::is_ascii_digit) {
        return plain;
    }
    let Ok(text) = std::str::from_utf8(cell) else {
        return plain;
    };
    match date_format(text) {
        Some(format) => CellClass::LikeDate(format),
        None if !cell.iter().any(u8::is_ascii_alphabetic) && is_formatted_number(text) => {
            CellClass::LikeNumber
        }
        None => plain,
    }
}

fn date_format(text: &str) -> Option<&'static str> {
    // Trying every format is slow, so counting separators first rules out ids and hashes, which are common.
    let separators = text.bytes().filter(|byte| b"/.- ".contains(byte)).count();
    // This rules out ordinary words as quickly.
    let is_name = |start: &str| start.parse::<Month>().is_ok() || start.parse::<Weekday>().is_ok();
    if text.starts_with(char::is_alphabetic) && !text.get(..3).is_some_and(is_name) {
        return None;
    }
    if separators == 1 && !text.contains('.') {
        let first_day = format!("{FIRST_DAY}{text}");
        let is_month = |format: &&str| NaiveDate::parse_from_str(&first_day, format).is_ok();
        return MONTH_FORMATS.into_iter().find(is_month).filter(|_| text.len() > 5);
    }
    if separators < 2 && !(text.len() == 9 && text.as_bytes()[2].is_ascii_alphabetic()) {
        return None;
    }
    DATE_FORMATS.into_iter().find(|format| {
        NaiveDate::parse_and_remainder(text, format)
            .is_ok_and(|(_, time)| time.is_empty() || time.starts_with([' ', 'T']) && time.contains(':'))
    })
}

/// Whether `text` is a number with a currency, a percent sign, brackets, a typographic minus or grouped
/// digits.
fn is_formatted_number(text: &str) -> bool {
    let digits = text.trim_matches(|c: char| "$€£¥%()+-\u{2212}".contains(c) || c.is_whitespace());
    let groups: Vec<&str> = digits.split([',', '.', '\'', ' ', '\u{a0}', '\u{202f}']).collect();
    let inner = groups.get(1..groups.len() - 1).unwrap_or_default();
    groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()))
        && inner.iter().all(|group| group.len() == 3)
}
