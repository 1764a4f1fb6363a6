//! Recognises text that a person would read as a number or a date. It stays text, because its
//! meaning is a guess, but using it as if it were sorted or numeric must not pass in silence.

use chrono::NaiveDate;

use super::Kind;
use super::profile::Look;

/// Month-first comes before day-first, so a day-first match shows that the other failed. Two-digit
/// years come first, because `%Y` takes them too.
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

/// For a cell that is none of the real types.
pub(super) fn resemblance(cell: &[u8]) -> Look {
    let plain = Look::Is(Kind::Text);
    if cell.len() > 48 || !cell.iter().any(u8::is_ascii_digit) {
        return plain;
    }
    let Ok(text) = std::str::from_utf8(cell) else {
        return plain;
    };
    match date_format(text) {
        Some(format) => Look::LikeDate(format),
        None if is_formatted_number(text) => Look::LikeNumber,
        None => plain,
    }
}

fn date_format(text: &str) -> Option<&'static str> {
    // Trying every format is slow, and ids and hashes are common.
    let separators = text.bytes().filter(|byte| b"/.- ".contains(byte)).count();
    if separators < 2 && !(text.len() == 9 && text.as_bytes()[2].is_ascii_alphabetic()) {
        return None;
    }
    DATE_FORMATS.into_iter().find(|format| {
        NaiveDate::parse_and_remainder(text, format)
            .is_ok_and(|(_, time)| time.is_empty() || time.starts_with([' ', 'T']) && time.contains(':'))
    })
}

/// With a currency, a percent sign, brackets, a typographic minus or grouped digits.
fn is_formatted_number(text: &str) -> bool {
    let digits = text.trim_matches(|c: char| "$€£¥%()+-\u{2212}".contains(c) || c.is_whitespace());
    let groups: Vec<&str> = digits.split([',', '.', '\'', ' ', '\u{a0}', '\u{202f}']).collect();
    let inner = groups.get(1..groups.len() - 1).unwrap_or_default();
    groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()))
        && inner.iter().all(|group| group.len() == 3)
}
