//! The options of `read_csv` and the other functions that read files.

use std::collections::HashSet;

use colfeed_csv::{ColumnKind, CsvOptions, Delimiter, MAX_COLUMNS, Quoting};
use datafusion::sql::sqlparser::ast::Expr;
use encoding_rs::Encoding;

use super::syntax::{Arguments, boolean_in, list_in, number_in, text_in};
use crate::error::{Error, Result};
use crate::source::{JsonOptions, LibsvmOptions, TableReader};

/// Takes the options out of `arguments`, and refuses any that `function` does not have.
pub(super) fn reader_for(function: &str, arguments: &mut Arguments) -> Result<TableReader> {
    let reader = match function {
        "read_files" => TableReader::Files,
        "read_parquet" => TableReader::Parquet,
        "read_delta" => TableReader::Delta(
            arguments.option("version", "a whole number", |value| number_in(value)?.parse().ok())?,
        ),
        "read_text" => TableReader::Text(encoding(arguments)?),
        "read_json" => {
            TableReader::Json(JsonOptions { encoding: encoding(arguments)?, types: types(arguments)? })
        }
        "read_libsvm" => TableReader::Libsvm(LibsvmOptions {
            width: arguments.option("width", &format!("a number from 1 to {MAX_COLUMNS}"), |value| {
                number_in(value)?.parse().ok().filter(|width| (1..=MAX_COLUMNS).contains(width))
            })?,
            zero_based: arguments.option("zero_based", "true or false", boolean_in)?,
        }),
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
    let delimiters =
        format!("a text of 1 to {} bytes with no line end, such as ';', '\\t' or '::'", Delimiter::MAX_BYTES);
    let options = CsvOptions {
        delimiter: arguments.option("delim", &delimiters, |value| Delimiter::named(&text_in(value)?))?,
        quoting: quoting(arguments)?,
        names: arguments.option("names", "a list of different names, such as ['a', 'b']", |value| {
            let names = list_in(value, |name| text_in(name).filter(|name| !name.is_empty()))?;
            (!names.is_empty() && names.iter().collect::<HashSet<_>>().len() == names.len()).then_some(names)
        })?,
        thousands: arguments.option("thousands", "',', '.', ' ', '''' or '_'", |value| {
            character_in(value).filter(|mark| b",. '_".contains(mark))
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
        types: types(arguments)?,
        all_text: arguments.option("all_text", "true or false", boolean_in)?.unwrap_or(false),
        skip_bad_rows: arguments
            .option("on_bad_row", "'error' or 'skip'", |value| match &*text_in(value)? {
                "error" => Some(false),
                "skip" => Some(true),
                _ => None,
            })?
            .unwrap_or(false),
    };
    refuse_clashes(&options).map(|()| options)
}

/// Fails if one character would have two meanings.
fn refuse_clashes(options: &CsvOptions) -> Result<()> {
    let Quoting { quote, escape } = options.quoting.unwrap_or(Quoting { quote: Some(b'"'), escape: None });
    let is_in_delimiter =
        |byte: Option<u8>| byte.zip(options.delimiter).is_some_and(|(byte, own)| own.contains(byte));
    let are_equal = |one: Option<u8>, other: Option<u8>| one.is_some() && one == other;
    let clashes = [
        (
            "comment and delim",
            options.comment.is_some() && options.comment.map(Delimiter::Byte) == options.delimiter,
        ),
        ("quote and delim", is_in_delimiter(quote)),
        ("escape and delim", is_in_delimiter(escape)),
        ("comment and quote", are_equal(options.comment, quote)),
        ("thousands and decimal", are_equal(options.thousands, options.decimal)),
        ("thousands and quote", are_equal(options.thousands, quote)),
    ];
    match clashes.into_iter().find(|(_, clash)| *clash) {
        Some((pair, _)) => Err(Error::sql(format!("{pair} in read_csv() must differ"))),
        None => Ok(()),
    }
}

/// `None` if neither `quote` nor `escape` is given.
fn quoting(arguments: &mut Arguments) -> Result<Option<Quoting>> {
    // The marks that are left out are parts of numbers, or delimiters that may yet be found.
    let mut mark = |option: &'static str, example: &str| {
        let expected = format!("'' or one punctuation mark that is none of + - . , ; | :, such as {example}");
        arguments.option(option, &expected, |value| match text_in(value)?.as_bytes() {
            [] => Some(None),
            [byte] if byte.is_ascii_punctuation() && !b"+-.,;|:".contains(byte) => Some(Some(*byte)),
            _ => None,
        })
    };
    let (quote, escape) = (mark("quote", "''''")?, mark("escape", "'\\'")?);
    if quote.is_none() && escape.is_none() {
        return Ok(None);
    }
    let quote = quote.unwrap_or(Some(b'"'));
    // A quote that escapes itself is the usual doubled quote.
    let escape = escape.flatten().filter(|escape| Some(*escape) != quote);
    if quote.is_none() && escape.is_some() {
        return Err(Error::sql(
            "escape in read_csv() stands before a quote, so it cannot go with quote => ''",
        ));
    }
    Ok(Some(Quoting { quote, escape }))
}

fn types(arguments: &mut Arguments) -> Result<Vec<(String, ColumnKind)>> {
    let expected = "like {'zip': 'VARCHAR'}, with BIGINT, DOUBLE, BOOLEAN, DATE, TIMESTAMP or VARCHAR";
    Ok(arguments.option("types", expected, types_in)?.unwrap_or_default())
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
