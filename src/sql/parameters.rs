//! Parameters: the values that stand in a query's text as `$name`.
//!
//! Each becomes the token of a literal after the text has been cut into tokens. So it can stand wherever a
//! literal can, and no text that it holds is ever read as SQL.

use std::collections::BTreeMap;

use colfeed_common::suggestion;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The value of a parameter. See [`Session::param`](crate::Session::param).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Parameter {
    /// SQL's `NULL`.
    Null,
    /// `true` or `false`.
    Boolean(bool),
    /// A whole number.
    Integer(i64),
    /// A whole number that is too large for [`Self::Integer`].
    Unsigned(u64),
    /// A float, which must be finite.
    Float(f64),
    /// A text, which can also stand for a path or a date.
    Text(String),
    /// A list, as in `[1, 2]`.
    List(Vec<Parameter>),
}

pub(crate) type Parameters = BTreeMap<String, Parameter>;

macro_rules! parameter_from {
    ($($variant:ident: $($source:ty),*;)*) => {$($(
        impl From<$source> for Parameter {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

parameter_from! { Boolean: bool; Integer: i32, u32, i64; Unsigned: u64; Float: f64; Text: &str, String; }

impl<T: Into<Self>> From<Vec<T>> for Parameter {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl Parameter {
    /// Returns `None` for a float that is not finite, which has no literal.
    fn tokens(&self) -> Option<Vec<Token>> {
        let number = |text: String| match text.strip_prefix('-') {
            // The brackets keep the sign with its number, whatever operator is beside it.
            Some(size) => {
                vec![Token::LParen, Token::Minus, Token::Number(size.to_owned(), false), Token::RParen]
            }
            None => vec![Token::Number(text, false)],
        };
        Some(match self {
            Self::Null => vec![Token::make_keyword("NULL")],
            Self::Boolean(truth) => vec![Token::make_keyword(&truth.to_string())],
            Self::Integer(value) => number(value.to_string()),
            Self::Unsigned(value) => number(value.to_string()),
            Self::Float(value) => value.is_finite().then(|| number(format!("{value:?}")))?,
            Self::Text(text) => vec![Token::SingleQuotedString(text.clone())],
            Self::List(items) => {
                let items: Vec<Vec<Token>> = items.iter().map(Self::tokens).collect::<Option<_>>()?;
                [vec![Token::LBracket], items.join(&Token::Comma), vec![Token::RBracket]].concat()
            }
        })
    }
}

/// Puts the value of each parameter in its place. A script with `PREPARE` or `CREATE FUNCTION` has
/// placeholders of its own, which are left to DataFusion.
pub(super) fn with_values(tokens: Vec<TokenWithSpan>, parameters: &Parameters) -> Result<Vec<TokenWithSpan>> {
    let has_own_placeholders = tokens.iter().any(
        |token| matches!(&token.token, Token::Word(word) if matches!(word.keyword, Keyword::PREPARE | Keyword::FUNCTION)),
    );
    let mut replaced = Vec::with_capacity(tokens.len());
    for token in tokens {
        let name = match &token.token {
            Token::Placeholder(text) => text.strip_prefix('$'),
            _ => None,
        };
        match (name, name.and_then(|name| parameters.get(name))) {
            (Some(name), Some(value)) => {
                let literal = value
                    .tokens()
                    .ok_or_else(|| Error::setting(format!("the parameter {name} must be finite")))?;
                replaced.extend(literal.into_iter().map(|own| TokenWithSpan::new(own, token.span)));
            }
            (Some(name), None) if !has_own_placeholders => {
                let hint = suggestion(name, parameters.keys().map(String::as_str));
                let hint = if hint.ends_with('?') { hint } else { hint + "." };
                let message =
                    |how: String| format!("there is no parameter ${name}{hint} Give it a value with {how}");
                let error = Error::sql(message(format!("--param {name}=VALUE (Session::param in Rust)")));
                return Err(error.in_python(message(format!("params={{{name:?}: ...}}"))));
            }
            _ => replaced.push(token),
        }
    }
    Ok(replaced)
}
