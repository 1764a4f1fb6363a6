//! Binds the feature functions.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use colfeed_common::shorten;
use colfeed_tensor::Buckets;
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, Value, VisitMut,
    VisitorMut, WindowType,
};

use xxhash_rust::xxh3::xxh3_64;

use super::expr::Expressions;
use super::scope::Scope;
use super::syntax::{self, Arguments, list_in, number_in, text_in};
use crate::error::{Error, Result};
use crate::features::fit::FitMethod;
use crate::features::{MAX_ELEMENTS, SplitFunction};
use crate::sql::calls::Call;

/// What the fitted calls of one `SELECT` share.
pub(super) struct FitScope {
    /// Its `split`, not yet bound: an item of its own list, or a column of its `FROM`.
    pub split: Option<Expr>,
    /// So that one call in the list and in `GROUP BY` is the same call.
    pub calls: RefCell<HashMap<(String, String), usize>>,
}

impl Expressions<'_, '_> {
    /// `None` if `name` is not one of ours.
    pub(super) fn feature_call(&mut self, name: &str, function: &mut Function) -> Result<Option<Expr>> {
        if name == "history" {
            return self.history(function).map(Some);
        }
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
            _ => {
                let recipe =
                    arguments.option("scale", "'std' or 'range'", |value| match &*text_in(value)? {
                        "std" => Some(FitMethod::Standardize),
                        "range" => Some(FitMethod::StandardizeByRange),
                        _ => None,
                    })?;
                self.fitted(recipe.unwrap_or(FitMethod::Standardize), &written, arguments)?
            }
        };
        Ok(Some(bound))
    }

    fn only_argument(&mut self, name: &str, arguments: Arguments) -> Result<Expr> {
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
            (["train", "valid", "test"].iter().position(|known| known == name).unwrap_or(3), name.clone())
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

    /// `f(a .. c, n)` and `f(a, b, n)` are `tensor(f(a, n), f(b, n), ..., dtype => 'int64')`.
    fn for_each_column(
        &mut self,
        name: &str,
        written: &Function,
        arguments: &Arguments,
    ) -> Result<Option<Expr>> {
        let inputs = arguments.unnamed.len().saturating_sub(usize::from(name == "hash_bucket"));
        let (mut columns, mut several) = (Vec::new(), inputs > 1);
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
        let on_column = |column: Expr| {
            let mut call = written.clone();
            if let FunctionArguments::List(list) = &mut call.args {
                let mut unnamed = 0..inputs;
                list.args.retain(|arg| !matches!(arg, FunctionArg::Unnamed(_)) || unnamed.next().is_none());
                list.args.insert(0, FunctionArg::Unnamed(FunctionArgExpr::Expr(column)));
            }
            FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Function(call)))
        };
        let args = columns.into_iter().map(on_column).chain([syntax::named_text("dtype", "int64")]).collect();
        self.tensor(Arguments::new("tensor", args)?).map(Some)
    }

    fn vocab(&mut self, written: &Function, mut arguments: Arguments) -> Result<Expr> {
        let values =
            arguments.option("values", "a list of different texts, such as ['no', 'yes']", |value| {
                let values = list_in(value, |value| text_in(value).or_else(|| number_in(value)))?;
                (values.iter().collect::<HashSet<_>>().len() == values.len()).then_some(Arc::from(values))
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
            Some(values) => {
                let input = self.only_argument("vocab", arguments)?;
                Ok(self.call(Call::Vocab(values), vec![input]))
            }
            None => self.fitted(
                FitMethod::Vocabulary { min_count: min_count.unwrap_or(1), max_size: max_size.flatten() },
                written,
                arguments,
            ),
        }
    }

    fn history(&mut self, function: &mut Function) -> Result<Expr> {
        let mut over = function.over.take();
        match &over {
            None => return Err(Error::sql("history() needs OVER (ORDER BY ...)")),
            Some(WindowType::WindowSpec(window)) if window.window_frame.is_some() => {
                return Err(Error::sql("history() takes no frame: it always ends at the current row"));
            }
            Some(_) => {}
        }
        let mut arguments = Arguments::of(function)?;
        let rows = size_argument("history", &mut arguments, MAX_ELEMENTS)?;
        let outer = std::mem::replace(&mut self.in_window, true);
        let input = self.only_argument("history", arguments);
        self.in_window = outer;
        let mut stand_in = syntax::function("first_value", vec![input?]);
        self.bind(&mut over)?;
        if let Expr::Function(function) = &mut stand_in {
            function.over = over;
        }
        Ok(self.call(Call::History(rows), vec![stand_in]))
    }

    fn fitted(&mut self, recipe: FitMethod, written: &Function, arguments: Arguments) -> Result<Expr> {
        // As written, it keeps apart the columns of one name in two tables, and those of one range.
        let (name, as_written) = (syntax::function_name(written), written.to_string());
        let site = (arguments.location, xxh3_64(as_written.as_bytes()) as usize);
        let Some(fit_scope) = self.env.fit_scope.clone() else {
            return Err(Error::sql(format!(
                "{name}() is fitted on its SELECT's rows, so it can stand only in the select list of a query or a subquery in FROM, and not in split itself"
            )));
        };
        let unknown_before = self.binder.bound.unknown_names.len();
        let input = self.only_argument(&name, arguments)?;
        let text = self.spelled_out(recipe, written)?;
        let key = (as_written.to_lowercase(), text.clone());
        let known = fit_scope.calls.borrow().get(&key).copied();
        let call = known.map_or_else(|| self.binder.fitting.call(site, &text), Ok);
        // No fit can match a call whose column is missing, and the column is what to tell of.
        let call = call.map_err(|mismatch| {
            self.binder
                .bound
                .unknown_names
                .get(unknown_before)
                .map_or(mismatch, |(_, missing)| missing.clone())
        })?;
        fit_scope.calls.borrow_mut().insert(key, call);

        let learned = self.binder.fitting.learned(call);
        let mut args = vec![input];
        match (&learned, &fit_scope.split) {
            (Some(_), _) => {}
            (None, None) => self.binder.blind_calls.push(shorten(&as_written, 80)),
            (None, Some(split)) if self.in_window && syntax::has_window(split) => {
                return Err(Error::sql(format!(
                    "{name}() inside a window function cannot see a split that uses one too. Make split in a subquery, below this SELECT"
                )));
            }
            (None, Some(split)) => {
                let (mut split, env) = (split.clone(), self.env.without_fitting());
                self.binder.expressions(&env).row_by_row(self.row_by_row).bind(&mut split)?;
                args.push(split);
            }
        }
        Ok(self.call(Call::Fitted { name, recipe, call, learned }, args))
    }

    /// A call as a saved fit knows it: with its sets spread out, and its names as the table has them.
    fn spelled_out(&mut self, recipe: FitMethod, written: &Function) -> Result<String> {
        let mut inputs = Arguments::of(&mut written.clone())?.unnamed;
        if let ControlFlow::Break(error) = inputs.visit(&mut SpellOut(self)) {
            return Err(error);
        }
        let options = match recipe {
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
        Ok(format!("{}({}{options})", syntax::function_name(written), inputs[0]))
    }
}

struct SpellOut<'s, 'e, 'a>(&'s mut Expressions<'e, 'a>);

impl SpellOut<'_, '_, '_> {
    fn spell(&mut self, expr: &mut Expr) -> Result<()> {
        let own_name = |scope: &Scope, at: usize| syntax::column(None, &scope.entries[at].column.name);
        if let Some(at) = syntax::name_parts(expr).and_then(|parts| self.0.scope().find(parts).ok()) {
            *expr = own_name(self.0.scope(), at);
        } else if let Expr::Function(function) = expr {
            let location = syntax::location_of(function);
            function.name = ObjectName::from(vec![Ident::new(syntax::function_name(function))]);
            if let FunctionArguments::List(list) = &mut function.args {
                let takes_sets = matches!(&*function.name.to_string(), "tensor" | "vocab" | "hash_bucket");
                let mut unnamed = 0..;
                for arg in std::mem::take(&mut list.args) {
                    let members = match &arg {
                        FunctionArg::Unnamed(set) if takes_sets => {
                            self.0.column_set((location, unnamed.next().unwrap_or(0)), set)?
                        }
                        _ => None,
                    };
                    let spread =
                        |at| FunctionArg::Unnamed(FunctionArgExpr::Expr(own_name(self.0.scope(), at)));
                    list.args.extend(
                        members
                            .map_or_else(|| vec![arg], |members| members.into_iter().map(spread).collect()),
                    );
                }
            }
        }
        Ok(())
    }
}

impl VisitorMut for SpellOut<'_, '_, '_> {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        super::expr::flow(self.spell(expr))
    }
}

/// The input and the buckets, if `expr` is a well-formed `hash_bucket` of one expression.
pub(super) fn as_hash_bucket(expr: &Expr) -> Option<(Expr, Buckets)> {
    let mut arguments = match expr {
        Expr::Function(call) if syntax::function_name(call) == "hash_bucket" => {
            Arguments::of(&mut call.clone()).ok()?
        }
        _ => return None,
    };
    let buckets = arguments.finish().and_then(|()| buckets_argument(&mut arguments)).ok()?;
    match <[FunctionArgExpr; 1]>::try_from(arguments.unnamed) {
        Ok([FunctionArgExpr::Expr(input)]) => Some((input, buckets)),
        _ => None,
    }
}

fn buckets_argument(arguments: &mut Arguments) -> Result<Buckets> {
    size_argument("hash_bucket", arguments, i64::MAX as usize).map(|count| Buckets::new(count as u64))
}

/// Takes the last unnamed argument, which has to be a count.
fn size_argument(name: &str, arguments: &mut Arguments, most: usize) -> Result<usize> {
    let size = match arguments.unnamed.pop() {
        Some(FunctionArgExpr::Expr(size)) => number_in(&size).and_then(|size| size.parse().ok()),
        _ => None,
    };
    size.filter(|size| (1..=most).contains(size)).ok_or_else(|| {
        Error::sql(format!("the last argument of {name}() must be a whole number from 1 to {most}"))
    })
}
