//! Binds the functions for sequences and recommenders: `history()`, `future()`, `pad()`, `ragged()`,
//! `negatives()` and `known()`.

use colfeed_tensor::Fill;
use datafusion::sql::sqlparser::ast::{Expr, Function, WindowSpec, WindowType};

use super::expr::ExprBinder;
use super::feature_calls::size_argument;
use super::syntax::{self, Arguments, number_in, text_in};
use crate::error::{Error, Result};
use crate::features::{MAX_ELEMENTS, Padding, WindowSpan};
use crate::sql::calls::Call;

impl ExprBinder<'_, '_> {
    /// Binds a call of the function `name`. Returns `None` if that is none of this file's.
    pub(super) fn sequence_call(&mut self, name: &str, function: &mut Function) -> Result<Option<Expr>> {
        match name {
            "history" | "future" => return self.row_window(name, function).map(Some),
            "pad" | "ragged" | "negatives" | "known" => {}
            _ => return Ok(None),
        }
        let mut arguments = Arguments::of(function)?;
        let call = match name {
            "pad" => Call::Pad(padding(&mut arguments)?),
            "ragged" => Call::Ragged,
            "known" => Call::Known,
            _ => Call::Negatives {
                size: arguments.option("size", "a whole number of at least 2", |value| {
                    number_in(value)?.parse().ok().filter(|size| *size >= 2)
                })?,
                seed: arguments
                    .option("seed", "a whole number", |value| number_in(value)?.parse().ok())?
                    .unwrap_or(0),
                count: size_argument(name, &mut arguments, MAX_ELEMENTS)?,
            },
        };
        let mut args = vec![self.only_argument(name, arguments)?];
        if matches!(call, Call::Negatives { .. }) {
            args.extend(self.row_identity());
        }
        Ok(Some(self.call(call, args)))
    }

    fn row_window(&mut self, name: &str, function: &mut Function) -> Result<Expr> {
        let mut over = function.over.take();
        match &over {
            None => return Err(Error::sql(format!("{name}() needs OVER (ORDER BY ...)"))),
            Some(WindowType::WindowSpec(window)) if window.window_frame.is_some() => {
                return Err(Error::sql(format!(
                    "{name}() takes no frame: its own arguments say which rows it has"
                )));
            }
            Some(_) => {}
        }
        let mut arguments = Arguments::of(function)?;
        refuse_unnamed_option(name, &arguments, "pad")?;
        let pad = arguments.option("pad", "a number", number_or_text)?;
        let rows = size_argument(name, &mut arguments, MAX_ELEMENTS)?;
        let last = match name {
            "future" => rows as i64,
            _ => {
                let lag = arguments
                    .option("lag", "a whole number of rows", |value| number_in(value)?.parse::<u32>().ok())?;
                -i64::from(lag.unwrap_or(0))
            }
        };
        let span = WindowSpan { rows, last, pad };
        if function.null_treatment.is_some() && !span.is_plain_history() {
            return Err(Error::sql(format!("{name}() takes no IGNORE NULLS. Drop such rows with WHERE")));
        }
        self.binder.has_newer_window |= !span.is_plain_history();
        let outer = std::mem::replace(&mut self.in_window, true);
        let input = self.only_argument(name, arguments);
        self.in_window = outer;
        // DataFusion plans the window for `first_value`, and `Call::RowWindow` then swaps in our function.
        let input = input?;
        self.bind(&mut over)?;
        Ok(self.call(Call::RowWindow(span), vec![window_call("first_value", vec![input], over)]))
    }

    /// Expressions whose values tell the rows of this `SELECT` apart, and are the same for a row in every
    /// split and shuffle. These are its addresses in the tables of `FROM` if it has them, since those need no
    /// order. Otherwise it is the row's number.
    pub(super) fn row_identity(&mut self) -> Vec<Expr> {
        self.row_addresses().unwrap_or_else(|| {
            let all_rows = WindowSpec {
                window_name: None,
                partition_by: Vec::new(),
                order_by: Vec::new(),
                window_frame: None,
            };
            vec![window_call("row_number", Vec::new(), Some(WindowType::WindowSpec(all_rows)))]
        })
    }

    /// A row's address in each table of `FROM`, if those tell the rows apart.
    pub(super) fn row_addresses(&mut self) -> Option<Vec<Expr>> {
        let is_by_row = self.row_by_row && !self.has_aggregate && !self.binder.may_repeat_addresses;
        let scans = self.scope().scans_of_all_tables().filter(|_| is_by_row)?;
        Some(
            scans
                .into_iter()
                .map(|scan| syntax::column(None, &self.binder.row_address_column(scan).name))
                .collect(),
        )
    }
}

fn window_call(name: &str, args: Vec<Expr>, over: Option<WindowType>) -> Expr {
    let mut call = syntax::function(name, args);
    if let Expr::Function(function) = &mut call {
        function.over = over;
    }
    call
}

/// Text is for `'nan'` and `'inf'`.
fn number_or_text(value: &Expr) -> Option<Fill> {
    number_in(value).or_else(|| text_in(value)).map(Fill)
}

fn refuse_unnamed_option(function: &str, arguments: &Arguments, option: &str) -> Result<()> {
    match arguments.unnamed.len() {
        0..=2 => Ok(()),
        _ => Err(Error::sql(format!(
            "{function}() takes one input and a length. Put several inputs in tensor(), and name an option, as in {option} => 0"
        ))),
    }
}

fn padding(arguments: &mut Arguments) -> Result<Padding> {
    refuse_unnamed_option("pad", arguments, "value")?;
    let value =
        arguments.option("value", "a number", number_or_text)?.unwrap_or_else(|| Fill("0".to_owned()));
    let fills_left = arguments.choice("side", [("right", false), ("left", true)])?;
    let keeps_last = arguments.choice("keep", [("first", false), ("last", true)])?;
    Ok(Padding { length: size_argument("pad", arguments, MAX_ELEMENTS)?, value, fills_left, keeps_last })
}
