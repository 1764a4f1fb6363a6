//! The options of `read_csv` and the other functions that read files.

use colfeed_csv::{ColumnKind, CsvOptions, Delimiter};
use datafusion::sql::sqlparser::ast::Expr;
use encoding_rs::Encoding;

use super::syntax::{Arguments, boolean_in, list_in, number_in, text_in};
use crate::error::{Error, Result};
use crate::source::TableReader;

/// Takes the options out of `arguments`, and refuses any that `function` does not have.
pub(super) fn reader_for(function: &str, arguments: &mut Arguments) -> Result<TableReader> {
    let reader = match function {
        "read_parquet" => TableReader::Parquet,
        "read_delta" => TableReader::Delta(
            arguments.option("version", "a whole number", |value| number_in(value)?.parse().ok())?,
        ),
        "read_text" => TableReader::Text(encoding(arguments)?),
        _ => TableReader::Csv(CsvOptions { encoding: encoding(arguments)?, ..csv_options(arguments)? }),
    };
    arguments.finish()?;
    Ok(reader)
}

fn encoding(arguments: &mut Arguments) -> Result<Option<&'static Encoding>> {
    arguments.option("encoding", "the name of an encoding, such as 'windows-1252'", |value| {
        // Python spells it latin-1, which the WHATWG list does not have.
        Encoding::for_label_no_replacement(text_in(value)?.replace("latin-", "latin").as_bytes())
    })
}

fn csv_options(arguments: &mut Arguments) -> Result<CsvOptions> {
    let null = |value: &Expr| text_in(value).or_else(|| number_in(value));
    let options = CsvOptions {
        delimiter: arguments.option("delim", "one ASCII character, such as ';' or '\\t'", |value| {
            match &*text_in(value)? {
                "\\t" => Some(Delimiter::Byte(b'\t')),
                " " => Some(Delimiter::Spaces),
                _ => character_in(value).map(Delimiter::Byte),
            }
        })?,
        header: arguments.option("header", "true or false", boolean_in)?,
        skip: arguments.option("skip", "a number of lines", |value| number_in(value)?.parse().ok())?,
        nulls: arguments.option("nulls", "a list such as ['NA', '?']", |value| {
            list_in(value, null).or_else(|| Some(vec![null(value)?]))
        })?,
        decimal: arguments.option("decimal", "'.' or ','", |value| {
            character_in(value).filter(|mark| b".,".contains(mark))
        })?,
        comment: arguments.option("comment", "one ASCII character, such as '#'", character_in)?,
        encoding: None,
        text_columns: Vec::new(),
        types: arguments
            .option(
                "types",
                "like {'zip': 'VARCHAR'}, with BIGINT, DOUBLE, BOOLEAN, DATE, TIMESTAMP or VARCHAR",
                types_in,
            )?
            .unwrap_or_default(),
        all_text: arguments.option("all_text", "true or false", boolean_in)?.unwrap_or(false),
        skip_bad_rows: arguments
            .option("on_bad_row", "'error' or 'skip'", |value| match &*text_in(value)? {
                "error" => Some(false),
                "skip" => Some(true),
                _ => None,
            })?
            .unwrap_or(false),
    };
    if options.comment.is_some() && options.comment.map(Delimiter::Byte) == options.delimiter {
        return Err(Error::sql("comment and delim in read_csv() must differ"));
    }
    Ok(options)
}

/// The byte of a one-character ASCII text, unless it is a double quote or a line break.
fn character_in(value: &Expr) -> Option<u8> {
    match text_in(value)?.as_bytes() {
        [byte] if !b"\"\r\n".contains(byte) => Some(*byte),
        _ => None,
    }
}

fn types_in(value: &Expr) -> Option<Vec<(String, ColumnKind)>> {
    let Expr::Dictionary(fields) = value else {
        return None;
    };
    fields
        .iter()
        .map(|field| Some((field.key.value.clone(), ColumnKind::named(&text_in(&field.value)?)?)))
        .collect()
}
