//! Takes the keys out of flat objects: `{"a": 1, "b": "x"}` becomes `[1,"x"]`.
//!
//! arrow-json copies and hashes every key of every line, which is a third of its time. Nearly all files have
//! their keys in one order, and then comparing each with the one that is due is enough. The values are left as they are
//! written, for arrow-json to check and to parse.

/// Rewrites each line of `text` as a list with a value for each of `keys`, which are written as JSON strings. A key
/// that a line lacks gives null. Returns `None` unless every line is blank, or an object of plain values with its keys
/// in that order.
pub(super) fn as_lists(text: &[u8], keys: &[Vec<u8>]) -> Option<Vec<u8>> {
    let (mut lists, mut start) = (Vec::with_capacity(text.len()), 0);
    for end in memchr::memchr2_iter(b'\r', b'\n', text).chain([text.len()]) {
        let line = text[start..end].trim_ascii_start();
        start = end + 1;
        if line.is_empty() {
            continue;
        }
        let mut rest = after_mark(line, b'{')?;
        let mut has_more = true;
        lists.push(b'[');
        for key in keys {
            match rest.strip_prefix(&key[..]).filter(|_| has_more) {
                Some(after_key) => {
                    let (value, after) = split_value(after_mark(after_key, b':')?)?;
                    lists.extend_from_slice(value);
                    (rest, has_more) = after_mark(after, b',').map_or((after, false), |next| (next, true));
                }
                None => lists.extend_from_slice(b"null"),
            }
            lists.push(b',');
        }
        if has_more || !after_mark(rest, b'}')?.is_empty() {
            return None;
        }
        *lists.last_mut()? = b']';
    }
    Some(lists)
}

/// What follows `mark` and the blanks around it, if `text` starts with them.
#[inline]
fn after_mark(text: &[u8], mark: u8) -> Option<&[u8]> {
    Some(text.trim_ascii_start().strip_prefix(&[mark])?.trim_ascii_start())
}

/// Splits off the string, number or word that `text` starts with.
#[inline]
fn split_value(text: &[u8]) -> Option<(&[u8], &[u8])> {
    if text.first() != Some(&b'"') {
        let end = text.iter().position(|byte| !matches!(byte, b'+' | b'-'..=b'9' | b'E' | b'a'..=b'z'))?;
        return (end > 0).then(|| text.split_at(end));
    }
    let mut searched = 1;
    loop {
        let at = searched + memchr::memchr2(b'"', b'\\', text.get(searched..)?)?;
        if text[at] == b'"' {
            return Some(text.split_at(at + 1));
        }
        searched = at + 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(line: &str) -> Option<String> {
        let keys = [b"\"a\"".to_vec(), b"\"ab\"".to_vec()];
        as_lists(line.as_bytes(), &keys).map(|lists| String::from_utf8(lists).unwrap())
    }

    #[test]
    fn values_keep_their_spelling() {
        assert_eq!(rewritten(r#" { "a" : -1.5E+3 , "ab":"},\"\\" } "#).unwrap(), r#"[-1.5E+3,"},\"\\"]"#);
        assert_eq!(rewritten(r#"{"ab":true}"#).unwrap(), "[null,true]");
        assert_eq!(rewritten(r#"{"a":null}"#).unwrap(), "[null,null]");
    }

    #[test]
    fn any_other_line_is_declined() {
        let valid = r#"{"ab":1,"a":2} {"a":1,"a":2} {"a":1,"c":2} {"a":[1]} [1,2]"#;
        let damaged = r#"{"a":} {"a":1,} {"a":1"ab":2} {"a":1}{"a":2} {"a":"\"} {"a":1"#;
        for line in valid.split(' ').chain(damaged.split(' ')) {
            assert_eq!(rewritten(line), None, "{line}");
        }
    }
}
