//! Puts Arrow's types and DataFusion's messages into the words that a user knows.

use std::sync::LazyLock;

use arrow::datatypes::DataType;
use regex::Regex;

/// Patterns, each with its replacement. They are applied in order, each to the output of the one before.
type Rewordings = Vec<(Regex, &'static str)>;

fn compiled(rewordings: &[(&str, &'static str)]) -> Rewordings {
    rewordings.iter().map(|(pattern, new)| (Regex::new(pattern).expect("a valid pattern"), *new)).collect()
}

fn rewritten(text: String, rewordings: &Rewordings) -> String {
    rewordings.iter().fold(text, |text, (pattern, new)| pattern.replace_all(&text, *new).into_owned())
}

/// Arrow's names for the common types, and those that SQL and our docs have for them.
static TYPE_NAMES: LazyLock<Rewordings> = LazyLock::new(|| {
    compiled(&[
        (r"FixedSizeList\((\d+) x (\w+)(, field: '[^']*')?\)", "a tensor of $1 $2"),
        (r"LargeList\((.*?), field: 'ragged'\)", "a ragged list of $1"),
        (r"\b(Large)?Utf8(View)?\b", "VARCHAR"),
        (r"\bInt64\b", "BIGINT"),
        (r"\bInt32\b", "INTEGER"),
        (r"\bFloat64\b", "DOUBLE"),
        (r"\bFloat32\b", "FLOAT"),
        (r"\bBoolean\b", "BOOLEAN"),
        (r"\bDate32\b", "DATE"),
    ])
});

/// The name of a type for use in a message, such as BIGINT for `Int64`.
pub fn type_name(data_type: &DataType) -> String {
    rewritten(data_type.to_string(), &TYPE_NAMES)
}

/// The phrases in DataFusion's messages that mean nothing to a user, and their replacements. DataFusion
/// reports these cases only as text, so there is no error type to match on.
static FOREIGN_PHRASES: LazyLock<Rewordings> = LazyLock::new(|| {
    compiled(&[
        // DataFusion reports an argument of the wrong type as a bug of its own.
        (
            r"(?s)^.*(requires|Expect\w*) \S*String.*No function matches the given name and argument types '([^'(]+)\(([^']*)\)'.*",
            "$2() takes text, and cannot take ($3). Convert the argument with CAST(... AS VARCHAR)",
        ),
        (
            r"(?s)^.*No function matches the given name and argument types '([^'(]+)\(([^']*)\)'.*",
            "$1() cannot take ($2). Check the number of arguments, or convert one with CAST",
        ),
        (
            r"(?s)^.*QUALIFY clause requires window functions.*",
            "QUALIFY must test the result of a window function. For other conditions, use WHERE",
        ),
        (r"(?s)\.?\s*This (issue )?was likely caused by a bug in DataFusion.*", ""),
        (r"^(Internal error|Error during planning|Schema error|Execution error): ", ""),
        (
            r#"(?s)^Column in (\w+( BY)?) must be in GROUP BY.*? column "[^ ]*#.*"#,
            "a column of tensor() in $1 must be in GROUP BY or in an aggregate function",
        ),
        (
            r"(?s)^.*does not support logical expression (InSubquery|Exists|SetComparison|ScalarSubquery|OuterRef).*",
            "this subquery is not supported here. Move it to WHERE, or write it as a join",
        ),
        // A syntax tree or a plan in Rust's debug form, of which the first word says enough.
        (r"(?s)\b([A-Z]\w*)(\(\[?[\w(\[]*)? \{ \w+: .*", "$1"),
        (
            r"^This feature is not implemented: Unsupported (ast node( in sqltorel)?:? )?",
            "this is not supported: ",
        ),
        // The names of the columns, scans and calls that our binder adds to a query.
        (r##"(, )?("?[\w#]+"?\.)?"?#(tensor|place|columns|horizon|fit|row|position|\w+_copy)[\d_]*"?"##, ""),
        (r##""?#scan\d+"?\.?"##, ""),
        (r"\b([a-z_]+)<[^<>()]*(\([^<>]*\)[^<>()]*)?>", "$1"),
        (r"\b(as_double|same_values|checked)\(", "("),
        // DataFusion prints a literal inside its type, as in `Int64(1)`.
        (r"\b(?:U?Int\d+|Float\d+|Boolean)\(([^()]*)\)", "$1"),
        (r#"\bUtf8\("([^"]*)"\)"#, "'$1'"),
    ])
});

/// Rewrites one of DataFusion's messages about a query, to remove internal names and Rust's debug text.
pub(super) fn reworded(message: &str) -> String {
    rewritten(rewritten(message.to_owned(), &FOREIGN_PHRASES), &TYPE_NAMES)
}
