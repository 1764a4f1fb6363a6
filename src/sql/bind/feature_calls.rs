//! Binds the feature functions, such as `standardize()`, `vocab()`, `hash_bucket()` and `split()`.
//!
//! Some of them are *fitted*: they first learn values, such as a mean or a vocabulary, from the training
//! rows. The script's `FitState` numbers each fitted call and keeps what it has learned, so that a later
//! binding of the same statement finds the values there.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::ControlFlow;

use colfeed_common::shorten;
use colfeed_tensor::Buckets;
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, Value, VisitMut,
    VisitorMut,
};
use datafusion::sql::sqlparser::tokenizer::Location;

use xxhash_rust::xxh3::xxh3_64;

use super::expr::{ExprBinder, break_on_error};
use super::syntax::{self, Arguments, list_in, number_in, text_in};
use crate::error::{Error, Result};
use crate::features::fit::{FitMethod, Learned};
use crate::features::{IdOptions, MAX_ELEMENTS, SplitFunction, Vocabulary};
use crate::sql::calls::Call;

/// What the fitted calls of one `SELECT` share.
pub(super) struct FitScope {
    /// The `split` column, not yet bound: an item of the select list, or a column of `FROM`.
    pub split: Option<Expr>,
    /// The number of each fitted call so far. A call that is written both in the select list and in
    /// `GROUP BY` must get one number, or DataFusion would see two different expressions.
    pub calls: RefCell<HashMap<CallKey, usize>>,
}

/// Two fitted calls in one `SELECT` are the same call if their keys are equal.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CallKey {
    /// The call's text in lower case. Unlike `spelled_out`, it tells `a.x` from `b.x`.
    as_written: String,
    /// See [`ExprBinder::spelled_out`].
    spelled_out: String,
}

impl ExprBinder<'_, '_> {
    /// Binds a call of the function `name`. Returns `None` if that is no feature function.
    pub(super) fn feature_call(&mut self, name: &str, function: &mut Function) -> Result<Option<Expr>> {
        if !matches!(
            name,
            "standardize" | "minmax" | "impute" | "vocab" | "hash_bucket" | "one_hot" | "ngrams" | "split"
        ) {
            return Ok(None);
        }
        let written = function.clone();
        let mut arguments = Arguments::of(function)?;
        let bound = match name {
            "split" => self.split(arguments)?,
            "vocab" | "hash_bucket"
                if let Some(tensor) = self.for_each_column(name, &written, &arguments)? =>
            {
                tensor
            }
            "vocab" => self.vocab(&written, arguments)?,
            "hash_bucket" | "one_hot" | "ngrams" => {
                let call = match name {
                    "hash_bucket" => Call::HashBucket(buckets_argument(&mut arguments)?),
                    "one_hot" => Call::OneHot(size_argument(name, &mut arguments, MAX_ELEMENTS)?),
                    _ => Call::Ngrams(size_argument(name, &mut arguments, MAX_ELEMENTS)?),
                };
                let input = self.only_argument(name, arguments)?;
                self.call(call, vec![input])
            }
            "minmax" => self.fitted(FitMethod::MinMax, &written, arguments)?,
            "impute" => {
                let outer = std::mem::replace(&mut self.expects_missing, true);
                let bound = self.fitted(FitMethod::Impute, &written, arguments);
                self.expects_missing = outer;
                bound?
            }
            "standardize" => {
                let method =
                    arguments.option("scale", "'std' or 'range'", |value| match &*text_in(value)? {
                        "std" => Some(FitMethod::Standardize),
                        "range" => Some(FitMethod::StandardizeByRange),
                        _ => None,
                    })?;
                self.fitted(method.unwrap_or(FitMethod::Standardize), &written, arguments)?
            }
            _ => unreachable!("{name} is in the list above, and has no arm"),
        };
        Ok(Some(bound))
    }

    /// Binds the one input that must be left once the options and any count have been taken.
    pub(super) fn only_argument(&mut self, name: &str, arguments: Arguments) -> Result<Expr> {
        match <[Expr; 1]>::try_from(self.plain_arguments(name, arguments)?) {
            Ok([input]) => Ok(input),
            Err(inputs) => Err(Error::sql(format!("{name}() takes one input, not {}", inputs.len()))),
        }
    }

    fn split(&mut self, mut arguments: Arguments) -> Result<Expr> {
        let seed =
            arguments.option("seed", "a whole number", |value| number_in(value)?.parse().ok())?.unwrap_or(0);
        let fraction =
            |value: &Expr| number_in(value)?.parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
        let mut fractions = arguments.other_options("a fraction from 0 to 1", fraction)?;
        if fractions.is_empty() {
            fractions = [("train", 0.8), ("valid", 0.1), ("test", 0.1)]
                .map(|(name, fraction)| (name.to_owned(), fraction))
                .into();
        }
        // The order in which they are written must not move a row to another split.
        fractions.sort_by_key(|(name, _)| {
            let usual = ["train", "valid", "test"];
            let rank = usual.iter().position(|known| known == name).unwrap_or(usual.len());
            (rank, name.clone())
        });
        let sum: f64 = fractions.iter().map(|(_, fraction)| fraction).sum();
        if (sum - 1.0).abs() > 1e-6 {
            return Err(Error::sql(format!(
                "the fractions in split() must sum to 1, and these sum to {}",
                sum as f32
            )));
        }
        let keys = self.plain_arguments("split", arguments)?;
        if keys.is_empty() {
            return Err(Error::sql("split() needs a key, such as an id column or _line"));
        }
        Ok(self.call(Call::Split(SplitFunction { fractions, seed }), keys))
    }

    /// Binds `vocab` or `hash_bucket` of several columns: `f(a .. c, n)` and `f(a, b, n)` are short for
    /// `tensor(f(a, n), f(b, n), ..., dtype => 'int64')`. Returns `None` for a call with one plain input.
    fn for_each_column(
        &mut self,
        name: &str,
        written: &Function,
        arguments: &Arguments,
    ) -> Result<Option<Expr>> {
        // The last argument of `hash_bucket` is the number of buckets.
        let inputs = arguments.unnamed.len().saturating_sub(usize::from(name == "hash_bucket"));
        let mut columns = Vec::new();
        let mut several = inputs > 1;
        for (at, arg) in arguments.unnamed[..inputs].iter().enumerate() {
            match (self.column_set((arguments.location, at), arg)?, arg) {
                (Some(members), _) => {
                    columns.extend(members.into_iter().map(|member| self.scope().entries[member].expr()));
                    several = true;
                }
                (None, FunctionArgExpr::Expr(expr)) => columns.push(expr.clone()),
                (None, other) => return Err(Error::sql(format!("{name}() cannot take {other}"))),
            }
        }
        if !several {
            return Ok(None);
        }
        let on_column = |column| syntax::unnamed(Expr::Function(with_one_input(written, inputs, column)));
        let args = columns.into_iter().map(on_column).chain([syntax::named_text("dtype", "int64")]).collect();
        self.tensor(Arguments::new("tensor", args)?).map(Some)
    }

    fn vocab(&mut self, written: &Function, mut arguments: Arguments) -> Result<Expr> {
        match (vocab_options(&mut arguments)?, id_options(&mut arguments)?) {
            (VocabOptions::Given(_), IdOptions { name: Some(_), .. }) => Err(Error::sql(
                "vocab() takes values or name, and not both. To share given values, repeat them in each call",
            )),
            (VocabOptions::Given(vocabulary), ids) => {
                let input = self.only_argument("vocab", arguments)?;
                Ok(self.call(Call::Vocab(vocabulary, ids), vec![input]))
            }
            (VocabOptions::Fitted(method), ids) => self.fitted_with(method, ids, written, arguments),
        }
    }

    /// The vocabulary, if `expr` is a well-formed `vocab` of one input that `accepts`, and has no fitting
    /// left to do. A scan knows no [`IdOptions`], so a call with one does not count. The input is not bound, so its column is not demanded.
    pub(super) fn known_vocabulary(
        &mut self,
        expr: &Expr,
        accepts: impl Fn(&Self, &Expr) -> bool,
    ) -> Option<(Expr, Vocabulary)> {
        let written = match expr {
            Expr::Function(call) if syntax::function_name(call) == "vocab" => call,
            _ => return None,
        };
        let mut arguments = Arguments::of(&mut written.clone()).ok()?;
        let options = vocab_options(&mut arguments).ok()?;
        arguments.finish().ok()?;
        let input = match &arguments.unnamed[..] {
            [FunctionArgExpr::Expr(input)] if accepts(self, input) => input.clone(),
            _ => return None,
        };
        let method = match options {
            VocabOptions::Given(vocabulary) => return Some((input, vocabulary)),
            VocabOptions::Fitted(method) => method,
        };
        let fit_scope = self.env.fit_scope.clone()?;
        let call =
            self.call_number(method, &IdOptions::default(), written, arguments.location, &fit_scope).ok()?;
        match self.binder.fitting.learned(call).as_deref()? {
            Learned::Vocabulary(vocabulary) => Some((input, vocabulary.clone())),
            _ => None,
        }
    }

    fn fitted(&mut self, method: FitMethod, written: &Function, arguments: Arguments) -> Result<Expr> {
        self.fitted_with(method, IdOptions::default(), written, arguments)
    }

    /// Binds a fitted call. Until it has learned its values, it takes the `split` as a second argument, so
    /// that fitting can pick out the training rows.
    fn fitted_with(
        &mut self,
        method: FitMethod,
        ids: IdOptions,
        written: &Function,
        arguments: Arguments,
    ) -> Result<Expr> {
        let name = syntax::function_name(written);
        let as_written = written.to_string();
        let location = arguments.location;
        let Some(fit_scope) = self.env.fit_scope.clone() else {
            return Err(Error::sql(format!(
                "{name}() is fitted on its SELECT's rows, so it can stand only in the select list of a query or a subquery in FROM, and not in split itself"
            )));
        };
        let unknown_before = self.binder.bound.unknown_names.len();
        let input = self.only_argument(&name, arguments)?;
        let call = self.call_number(method, &ids, written, location, &fit_scope).map_err(|mismatch| {
            // No saved fit can match a call whose column is missing. That column is the error to report.
            match self.binder.bound.unknown_names.get(unknown_before) {
                Some((_, missing_column)) => missing_column.clone(),
                None => mismatch,
            }
        })?;
        self.binder.fitting.share(call, method, &ids)?;

        let learned = self.binder.fitting.learned(call);
        let mut args = vec![input];
        match (&learned, &fit_scope.split) {
            (Some(_), _) => {}
            (None, None) => self.binder.calls_without_split.push(shorten(&as_written, 80)),
            (None, Some(split)) if self.in_window && syntax::has_window(split) => {
                return Err(Error::sql(format!(
                    "{name}() inside a window function cannot see a split that uses one too. Make split in a subquery, below this SELECT"
                )));
            }
            (None, Some(split)) => {
                let mut split = split.clone();
                let env = self.env.without_fitting();
                self.binder.expr_binder(&env).row_by_row(self.row_by_row).bind(&mut split)?;
                args.push(split);
            }
        }
        Ok(self.call(Call::Fitted { name, method, ids, call, learned }, args))
    }

    /// The number of a fitted call in the script's `FitState`, where it is registered if it is new.
    fn call_number(
        &mut self,
        method: FitMethod,
        ids: &IdOptions,
        written: &Function,
        location: Location,
        fit_scope: &FitScope,
    ) -> Result<usize> {
        let as_written = written.to_string();
        // The calls that `for_each_column` makes all have one location, so their text has to tell them apart.
        // The text as written does so even for columns of the same name in two tables.
        let site = (location, xxh3_64(as_written.as_bytes()) as usize);
        let text = self.spelled_out(method, ids, written)?;
        let key = CallKey { as_written: as_written.to_lowercase(), spelled_out: text.clone() };
        let known = fit_scope.calls.borrow().get(&key).copied();
        let call = known.map_or_else(|| self.binder.fitting.call(site, &text), Ok)?;
        fit_scope.calls.borrow_mut().insert(key, call);
        Ok(call)
    }

    /// The text by which a saved fit knows a call: column sets are expanded, and each column is named as
    /// its table spells it, with no qualifier. Saved fits hold this text, so its form must not change.
    fn spelled_out(&mut self, method: FitMethod, ids: &IdOptions, written: &Function) -> Result<String> {
        let mut inputs = Arguments::of(&mut written.clone())?.unnamed;
        if let ControlFlow::Break(error) = inputs.visit(&mut SpellOut { expr_binder: self }) {
            return Err(error);
        }
        let mut options = match method {
            FitMethod::StandardizeByRange => ", scale => 'range'".to_owned(),
            FitMethod::Vocabulary { min_count: 1, max_size: None } => String::new(),
            FitMethod::Vocabulary { min_count, max_size } => {
                format!(
                    ", min_count => {min_count}, max_size => {}",
                    max_size.map_or("NULL".to_owned(), |size| size.to_string())
                )
            }
            FitMethod::Standardize | FitMethod::MinMax | FitMethod::Impute => String::new(),
        };
        if let Some(name) = &ids.name {
            options += &format!(", name => {}", Value::SingleQuotedString(name.clone()));
        }
        if ids.reserved > 0 {
            options += &format!(", reserved => {}", ids.reserved);
        }
        Ok(format!("{}({}{options})", syntax::function_name(written), inputs[0]))
    }
}

/// Where a call of `vocab` gets its texts.
enum VocabOptions {
    Given(Vocabulary),
    Fitted(FitMethod),
}

fn vocab_options(arguments: &mut Arguments) -> Result<VocabOptions> {
    let values = arguments.option("values", "a list of different texts, such as ['no', 'yes']", |value| {
        Vocabulary::new(list_in(value, |value| text_in(value).or_else(|| number_in(value)))?)
    })?;
    let min_count =
        arguments.option("min_count", "a whole number", |value| number_in(value)?.parse().ok())?;
    let max_size = arguments.option("max_size", "a whole number or NULL", |value| match value {
        Expr::Value(value) if value.value == Value::Null => Some(None),
        _ => number_in(value)?.parse().ok().map(Some),
    })?;
    match values {
        Some(_) if min_count.is_some() || max_size.is_some() => {
            Err(Error::sql("vocab() takes values, or min_count and max_size, and not both"))
        }
        Some(vocabulary) => Ok(VocabOptions::Given(vocabulary)),
        None => Ok(VocabOptions::Fitted(FitMethod::Vocabulary {
            min_count: min_count.unwrap_or(1),
            max_size: max_size.flatten(),
        })),
    }
}

fn id_options(arguments: &mut Arguments) -> Result<IdOptions> {
    const MAX_RESERVED: usize = 1 << 16;
    let name = arguments.option("name", "a text, such as 'item'", text_in)?;
    let reserved =
        arguments.option("reserved", &format!("a whole number up to {MAX_RESERVED}"), |value| {
            number_in(value)?.parse().ok().filter(|count| *count <= MAX_RESERVED)
        })?;
    Ok(IdOptions { name, reserved: reserved.unwrap_or(0) })
}

/// The visitor of [`ExprBinder::spelled_out`].
struct SpellOut<'s, 'e, 'a> {
    expr_binder: &'s mut ExprBinder<'e, 'a>,
}

impl SpellOut<'_, '_, '_> {
    /// Rewrites `expr` itself, and leaves its children to the visitor.
    fn spell(&mut self, expr: &mut Expr) -> Result<()> {
        let scope = self.expr_binder.scope();
        let own_name = |at: usize| syntax::column(None, &scope.entries[at].column.name);
        if let Some(at) = syntax::name_parts(expr).and_then(|parts| scope.find(parts).ok()) {
            *expr = own_name(at);
        } else if let Expr::Function(function) = expr {
            let location = syntax::location_of(function);
            function.name = ObjectName::from(vec![Ident::new(syntax::function_name(function))]);
            let takes_sets = matches!(&*function.name.to_string(), "tensor" | "vocab" | "hash_bucket");
            if takes_sets && let FunctionArguments::List(list) = &mut function.args {
                // A set's site counts unnamed arguments only, as it does when the call is bound.
                let mut unnamed_before = 0;
                for arg in std::mem::take(&mut list.args) {
                    let mut members = None;
                    if let FunctionArg::Unnamed(set) = &arg {
                        members = self.expr_binder.column_set((location, unnamed_before), set)?;
                        unnamed_before += 1;
                    }
                    match members {
                        Some(members) => {
                            list.args.extend(members.into_iter().map(own_name).map(syntax::unnamed))
                        }
                        None => list.args.push(arg),
                    }
                }
            }
        }
        Ok(())
    }
}

impl VisitorMut for SpellOut<'_, '_, '_> {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        break_on_error(self.spell(expr))
    }
}

/// A copy of `call` in which `input` takes the place of the first `inputs` unnamed arguments.
fn with_one_input(call: &Function, inputs: usize, input: Expr) -> Function {
    let mut call = call.clone();
    if let FunctionArguments::List(list) = &mut call.args {
        let mut args = vec![syntax::unnamed(input)];
        let mut dropped = 0;
        for arg in std::mem::take(&mut list.args) {
            if dropped < inputs && matches!(arg, FunctionArg::Unnamed(_)) {
                dropped += 1;
            } else {
                args.push(arg);
            }
        }
        list.args = args;
    }
    call
}

/// The input and the buckets, if `expr` is a well-formed `hash_bucket` of one expression.
pub(super) fn as_hash_bucket(expr: &Expr) -> Option<(Expr, Buckets)> {
    let mut arguments = match expr {
        Expr::Function(call) if syntax::function_name(call) == "hash_bucket" => {
            Arguments::of(&mut call.clone()).ok()?
        }
        _ => return None,
    };
    arguments.finish().ok()?;
    let buckets = buckets_argument(&mut arguments).ok()?;
    match <[FunctionArgExpr; 1]>::try_from(arguments.unnamed) {
        Ok([FunctionArgExpr::Expr(input)]) => Some((input, buckets)),
        _ => None,
    }
}

fn buckets_argument(arguments: &mut Arguments) -> Result<Buckets> {
    size_argument("hash_bucket", arguments, i64::MAX as usize).map(|count| Buckets::new(count as u64))
}

/// Takes the last unnamed argument, which has to be a whole number from 1 to `max`.
pub(super) fn size_argument(name: &str, arguments: &mut Arguments, max: usize) -> Result<usize> {
    let size = match arguments.unnamed.pop() {
        Some(FunctionArgExpr::Expr(size)) => number_in(&size).and_then(|size| size.parse().ok()),
        _ => None,
    };
    size.filter(|size| (1..=max).contains(size)).ok_or_else(|| {
        Error::sql(format!("the last argument of {name}() must be a whole number from 1 to {max}"))
    })
}
