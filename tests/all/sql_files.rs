//! Runs the files in tests/sql. Each is a list of sections:
//!
//! - `== file NAME` writes a file, which is also a table.
//! - `== query` is followed by `== result` (exact) or `== error` (each line is a part of it).
//! - `== warning` lists parts of the query's warnings. Without it, there must be none.

use crate::support::Folder;

pub fn run(script: &str) {
    let folder = Folder::new();
    let sections =
        script.split("\n== ").skip(1).map(|section| section.split_once('\n').unwrap_or((section, "")));
    let mut sections =
        sections.map(|(title, body)| (title, body.split("\n# ").next().unwrap().trim_end())).peekable();
    let (mut queries, mut failures) = (0, Vec::new());
    while let Some((title, body)) = sections.next() {
        if let Some(name) = title.strip_prefix("file ") {
            folder.write(name, format!("{body}\n"));
            continue;
        }
        assert_eq!(title, "query");
        queries += 1;
        let outcome = folder.try_text(body).map_err(|error| folder.relative(&error.to_string()));
        let has_all = |text: &str, parts: &str| parts.lines().all(|part| text.contains(part));
        let as_expected = match (sections.next().unwrap(), &outcome) {
            (("result", expected), Ok(found)) => found == expected,
            (("error", parts), Err(found)) => has_all(found, parts),
            _ => false,
        };
        let warnings = folder.warnings().join("\n");
        let warned = match sections.next_if(|(title, _)| *title == "warning") {
            Some((_, parts)) => has_all(&warnings, parts),
            None => warnings.is_empty(),
        };
        if !(as_expected && warned) {
            failures.push(format!(
                "{body}\n-- gave --\n{}\n-- warned --\n{warnings}",
                outcome.unwrap_or_else(|error| error)
            ));
        }
    }
    assert!(queries > 0 && failures.is_empty(), "\n{}", failures.join("\n\n"));
}

macro_rules! sql_files {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            run(include_str!(concat!("../sql/", stringify!($name), ".txt")));
        }
    )*};
}

sql_files!(
    arithmetic,
    corrections,
    division,
    fitted,
    functions,
    leaks,
    messages,
    names,
    options,
    statements,
    tensor,
    traps,
    types
);
