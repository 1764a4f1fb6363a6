//! Finds the objects of a chunk, and their types.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::LazyLock;

use colfeed_common::{as_sql, excerpt};
use colfeed_csv::{Caveat, TextChunk};
use indexmap::IndexMap;
use memchr::memmem;
use regex::bytes::{Captures, Regex};
use serde_json::Value;

use super::ONE_DOCUMENT;
use super::types::JsonType;
use crate::error::{Error, Location, Result};

/// The lines that are not blank, each with its number.
pub(super) fn object_lines(chunk: &TextChunk) -> impl Iterator<Item = (&[u8], u64)> {
    chunk.lines().zip(chunk.first_line..).filter(|(text, _)| !text.trim_ascii_start().is_empty())
}

/// Matches each string, `NaN` and `Infinity`. Matching whole strings keeps the words inside them from being changed.
const STRING_OR_WORD: &str = r#"(?-u)"(?:[^"\\]|\\.)*"|NaN|-?Infinity"#;

/// Applies `replace` to each match of `values` in `text`. Where it returns `None`, the match is kept.
fn rewritten<'a>(
    text: &'a [u8],
    values: &Regex,
    replace: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> Cow<'a, [u8]> {
    values.replace_all(text, |found: &Captures| replace(&found[0]).unwrap_or_else(|| found[0].to_vec()))
}

/// Whether `text` may have `NaN` or `Infinity`, which Python's `json` module writes and which are not JSON.
fn has_python_words(text: &[u8]) -> bool {
    memmem::find(text, b"NaN").is_some() || memmem::find(text, b"Infinity").is_some()
}

/// The text in a form from which arrow-json gets the right values. `Infinity` is put in quotes, because
/// arrow-json parses a string that it finds in a column of numbers.
pub(super) fn for_decoding(text: &[u8]) -> Cow<'_, [u8]> {
    static VALUES: LazyLock<Regex> = LazyLock::new(|| Regex::new(STRING_OR_WORD).expect("it is valid"));
    // JSON escapes a character past U+FFFF as two surrogates. arrow-json 59 joins them wrongly in Unicode's planes 2,
    // 4, 6 and so on, which hold the rarer Chinese characters. This matches the first surrogate of such a pair.
    static MISREAD_ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i-u)\\ud[89ab][4-7c-f]").expect("it is valid"));
    if !has_python_words(text) && !MISREAD_ESCAPE.is_match(text) {
        return text.into();
    }
    rewritten(text, &VALUES, |value| match value {
        b"NaN" => Some(b"null".to_vec()),
        b"Infinity" | b"-Infinity" => Some([b"\"", value, b"\""].concat()),
        _ if MISREAD_ESCAPE.is_match(value) => {
            serde_json::to_vec(&serde_json::from_slice::<String>(value).ok()?).ok()
        }
        _ => None,
    })
}

/// The text in a form from which serde_json gets the right types.
pub(super) fn for_typing(text: &[u8]) -> Cow<'_, [u8]> {
    static VALUES: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!("{STRING_OR_WORD}|-?[0-9][0-9.eE+-]*")).expect("it is valid"));
    static LONG_INTEGER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?-u)[^0-9."][0-9]{19}"#).expect("it is valid"));
    if !has_python_words(text) && !LONG_INTEGER.is_match(text) {
        return text.into();
    }
    let is_huge_integer = |value: &[u8]| {
        value.iter().skip(1).all(u8::is_ascii_digit)
            && value.len() >= 19
            && str::from_utf8(value).is_ok_and(|digits| digits.parse::<i64>().is_err())
    };
    rewritten(text, &VALUES, |value| match value {
        b"NaN" => Some(b"null".to_vec()),
        b"Infinity" | b"-Infinity" => Some(b"1.0".to_vec()),
        // serde_json would take a still larger integer for a float.
        _ => is_huge_integer(value).then(|| u64::MAX.to_string().into()),
    })
}

/// The type of each key in `lines`, which are those of [`object_lines`]. It fails at a line that is not one
/// object.
pub(super) fn key_types<'a>(
    lines: impl Iterator<Item = (&'a [u8], u64)>,
    file: &str,
) -> Result<IndexMap<String, JsonType>> {
    let mut rows = JsonType::Object(IndexMap::new());
    for (text, line) in lines {
        let text = text.trim_ascii();
        let refuse = |message: String| Error::data(message).at(Location::new(file, line, None));
        if str::from_utf8(text).is_err() {
            let fix = "Name the file's encoding, such as read_json(..., encoding => 'windows-1252')";
            return Err(refuse(format!("{} is not UTF-8. {fix}", excerpt(text))));
        }
        if text == b"{" || text == b"[" || text.starts_with(b"[{") {
            return Err(Error::data(format!("{file} {ONE_DOCUMENT}")));
        }
        if !text.starts_with(b"{") {
            return Err(refuse(format!("{} is not a JSON object, as each line must be", excerpt(text))));
        }
        rows.add_line(&for_typing(text)).map_err(|cause| {
            let cause = cause.to_string().replace(" line 1 column ", " byte ");
            refuse(format!("{} is not valid JSON: {cause}", excerpt(text)))
        })?;
    }
    let JsonType::Object(keys) = rows else { unreachable!("each line was an object") };
    Ok(keys)
}

/// The caveat for a key that holds numbers, apart from the value at `location`.
pub(super) fn dirty_number(location: Location) -> Caveat {
    let name = as_sql(location.column.as_deref().unwrap_or_default());
    let fix = format!("For floats, with any text as missing, use TRY_CAST({name} AS DOUBLE)");
    Caveat::Numbers(location, format!("the value is not a number, or is too large for BIGINT. {fix}"))
}

/// A caveat for each of `keys` whose values in `samples` are mostly numbers. Each sample has its file's name, and
/// its lines are valid.
pub(super) fn dirty_numbers<'a>(
    samples: &[(&str, TextChunk)],
    keys: &[&'a String],
) -> HashMap<&'a String, Caveat> {
    // For each key: its numbers less its other values, and where the first of those is.
    let mut tallies = vec![(0, None); keys.len()];
    for (file, sample) in samples.iter().filter(|_| !keys.is_empty()) {
        for (text, line) in object_lines(sample) {
            let row: Value = serde_json::from_slice(&for_typing(text)).unwrap_or_default();
            for (key, (lead, first_other)) in keys.iter().zip(&mut tallies) {
                match &row[key] {
                    Value::Null => {}
                    Value::Number(number) if number.is_i64() || number.is_f64() => *lead += 1,
                    _ => {
                        *lead -= 1;
                        first_other.get_or_insert_with(|| Location::new(file, line, Some(key)));
                    }
                }
            }
        }
    }
    let mostly_numbers = keys.iter().zip(tallies).filter(|(_, (lead, _))| *lead >= 0);
    mostly_numbers.filter_map(|(key, (_, first_other))| Some((*key, dirty_number(first_other?)))).collect()
}
