//! Small pieces of messages.

/// The first `max_chars` characters of `text`, with `...` after them if there were more.
pub fn shorten(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A cell as a message shows it: quoted, on one line, and short.
pub fn excerpt(cell: &[u8]) -> String {
    let text = String::from_utf8_lossy(&cell[..cell.len().min(256)]);
    let visible = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    let text: String = shorten(&text, 60).chars().map(visible).collect();
    format!("'{text}'")
}

/// A count with its noun in the singular or the plural: "1 row", "2 rows".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `text` as a literal that can be pasted into a query.
pub fn sql_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// A list of texts that can be pasted into a query: `['a', 'b']`.
pub fn sql_list(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let items: Vec<String> = texts.into_iter().map(|text| sql_text(text.as_ref())).collect();
    format!("[{}]", items.join(", "))
}

/// The option that gives each of `columns` the type `sql_type`: `types => {'zip': 'VARCHAR'}`.
pub fn types_option(columns: impl IntoIterator<Item = impl AsRef<str>>, sql_type: &str) -> String {
    let entry = |column: &str| format!("{}: '{sql_type}'", sql_text(column));
    let entries: Vec<String> = columns.into_iter().map(|column| entry(column.as_ref())).collect();
    format!("types => {{{}}}", entries.join(", "))
}

/// Names for a sentence: `a`, `a and b`, or the first few and how many more there are.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    const MAX_SHOWN: usize = 8;
    let names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
    match &names[..] {
        [] => String::new(),
        [only] => (*only).to_owned(),
        [others @ .., last] if names.len() <= MAX_SHOWN => format!("{} and {last}", others.join(", ")),
        _ => format!("{} and {} more", names[..MAX_SHOWN].join(", "), names.len() - MAX_SHOWN),
    }
}
