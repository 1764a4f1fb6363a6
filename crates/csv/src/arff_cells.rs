//! Reads a cell of ARFF as text. Unlike CSV, it may have either quote, C's escapes, and a comment after it.

/// The cell's text, or `None` for a missing value. `scratch` holds the result if it is not a part of `written`.
pub(crate) fn text<'a>(written: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let cell = written.trim_ascii();
    if let [quote @ (b'\'' | b'"'), rest @ ..] = cell
        && let Some(after) = unescape(rest, *quote, scratch)
        && matches!(after.trim_ascii_start(), [] | [b'%', ..])
    {
        return Some(scratch);
    }
    // Some writers leave `50%` unquoted, so only a blank before the mark makes it a comment.
    let comment = cell.windows(2).position(|pair| pair[0].is_ascii_whitespace() && pair[1] == b'%');
    Some(cell[..comment.unwrap_or(cell.len())].trim_ascii_end()).filter(|text| *text != b"?")
}

/// Writes the text up to the closing `quote` to `text`, and returns what follows. `None` if there is no such quote.
fn unescape<'a>(rest: &'a [u8], quote: u8, text: &mut Vec<u8>) -> Option<&'a [u8]> {
    text.clear();
    let mut bytes = rest.iter();
    loop {
        match *bytes.next()? {
            byte if byte == quote => return Some(bytes.as_slice()),
            b'\\' => match *bytes.next()? {
                b'n' => text.push(b'\n'),
                b'r' => text.push(b'\r'),
                b't' => text.push(b'\t'),
                mark @ (b'\\' | b'\'' | b'"' | b'%') => text.push(mark),
                other => text.extend([b'\\', other]),
            },
            byte => text.push(byte),
        }
    }
}
