//! Binds the feature functions, such as `standardize()`, `vocab()`, `hash_bucket()` and `split()`: it reads
//! their options, and expands those that take several columns. `fitting.rs` does the rest for those that
//! learn from the data.

use std::sync::Arc;

use colfeed_tensor::Buckets;
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Value, WindowSpec, WindowType,
};

use super::expr::ExprBinder;
use super::fitting::WrittenCall;
use super::syntax::{self, Arguments, list_in, number_in, text_in};
use crate::error::{Error, Result};
use crate::features::fit::{FitMethod, Learned};
use crate::features::{IdOptions, MAX_ELEMENTS, SplitFunction, Vocabulary};
use crate::roles::TRAIN_SPLIT;
use crate::sql::calls::Call;

const FUNCTIONS: [&str; 12] = [
    "standardize",
    "minmax",
    "impute",
    "quantile_transform",
    "bucketize",
    "target_encode",
    "is_missing",
    "vocab",
    "hash_bucket",
    "one_hot",
    "ngrams",
    "split",
];
const MAX_FOLDS: usize = 100;
/// `fold_by` is hashed to a number below this. Saved fits depend on it.
const FOLD_KEY_BUCKETS: usize = 1 << 24;
const MAX_QUANTILES: usize = 100_000;

impl ExprBinder<'_, '_> {
    /// Binds a call of the function `name`. Returns `None` if that is no feature function.
    pub(super) fn feature_call(&mut self, name: &str, function: &mut Function) -> Result<Option<Expr>> {
        if !FUNCTIONS.contains(&name) {
            return Ok(None);
        }
        let written = function.clone();
        let window = function.over.take_if(|_| matches!(name, "standardize" | "minmax"));
        let mut arguments = Arguments::of(function)?;
        if matches!(name, "vocab" | "hash_bucket" | "target_encode")
            && let Some(tensor) = self.for_each_column(name, &written, &arguments)?
        {
            return Ok(Some(tensor));
        }
        let outer = self.expects_missing;
        self.expects_missing |= matches!(name, "impute" | "is_missing" | "bucketize");
        let bound = match (name, unfitted_call(name, &mut arguments, self.is_label)?) {
            (_, Some(call)) => self.only_argument(name, arguments).map(|input| self.call(call, vec![input])),
            ("split", _) => self.split(&written, arguments),
            ("vocab", _) => self.vocab(&written, arguments),
            _ => self.fitted_on_numbers(name, &written, arguments, window),
        };
        self.expects_missing = outer;
        bound.map(Some)
    }

    /// Binds the one input that must be left once the options and any count have been taken.
    pub(super) fn only_argument(&mut self, name: &str, arguments: Arguments) -> Result<Expr> {
        let mut input = inputs_of(name, arguments, 1)?.remove(0);
        self.bind(&mut input).map(|()| input)
    }

    fn fitted_on_numbers(
        &mut self,
        name: &str,
        function: &Function,
        mut arguments: Arguments,
        window: Option<WindowType>,
    ) -> Result<Expr> {
        let mut method = fit_method(name, &mut arguments)?;
        let is_of_target = matches!(method, FitMethod::TargetMeans { .. });
        let fold_key = match is_of_target {
            true => arguments.option("fold_by", "an expression", |value| Some(value.clone()))?,
            false => None,
        };
        let mut inputs = inputs_of(name, arguments, if is_of_target { 2 } else { 1 })?;
        let buckets = Expr::value(Value::Number(FOLD_KEY_BUCKETS.to_string(), false));
        inputs.extend(fold_key.map(|key| syntax::function("hash_bucket", vec![key, buckets])));
        match window {
            None => {}
            Some(_) if !method.is_scaling_by_moments() => {
                return Err(Error::sql("standardize() takes scale => 'iqr' or OVER, and not both"));
            }
            Some(WindowType::WindowSpec(WindowSpec {
                window_name: None,
                partition_by,
                order_by,
                window_frame: None,
            })) if order_by.is_empty() && !partition_by.is_empty() => {
                method = FitMethod::ByGroup(method.into());
                inputs.extend(partition_by);
            }
            Some(_) => {
                return Err(Error::sql(format!(
                    "{name}() takes OVER (PARTITION BY ...) and no other window"
                )));
            }
        }
        self.fitted(WrittenCall { function, method, ids: IdOptions::default(), inputs })
    }

    fn split(&mut self, function: &Function, mut arguments: Arguments) -> Result<Expr> {
        let seed =
            arguments.option("seed", "a whole number", |value| number_in(value)?.parse().ok())?.unwrap_or(0);
        let class = arguments.option("stratify", "an expression", |value| Some(value.clone()))?;
        let split = SplitFunction { fractions: split_fractions(&mut arguments)?, seed };
        let keys = arguments.unnamed.len();
        if keys == 0 {
            return Err(Error::sql("split() needs a key, such as an id column or _line"));
        }
        let Some(class) = class else {
            let keys = self.plain_arguments("split", arguments)?;
            return Ok(self.call(Call::Split(split), keys));
        };
        let inputs = [vec![class], inputs_of("split", arguments, keys)?].concat();
        self.fitted(WrittenCall {
            function,
            method: FitMethod::Strata(Arc::new(split)),
            ids: IdOptions::default(),
            inputs,
        })
    }

    /// Binds `vocab`, `hash_bucket` or `target_encode` of several columns: `f(a .. c, n)` and `f(a, b, n)`
    /// are short for `tensor(f(a, n), f(b, n), ..., dtype => 'int64')`. Returns `None` for a call with one
    /// plain input.
    fn for_each_column(
        &mut self,
        name: &str,
        written: &Function,
        arguments: &Arguments,
    ) -> Result<Option<Expr>> {
        // The last argument of `hash_bucket` is the number of buckets, and that of `target_encode` is the
        // target.
        let inputs = arguments.unnamed.len().saturating_sub(usize::from(name != "vocab"));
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
        let dtype = if name == "target_encode" { "float32" } else { "int64" };
        let args = columns.into_iter().map(on_column).chain([syntax::named_text("dtype", dtype)]).collect();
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
            (VocabOptions::Fitted(method), ids) => self.fitted(WrittenCall {
                function: written,
                method,
                ids,
                inputs: inputs_of("vocab", arguments, 1)?,
            }),
        }
    }

    /// The vocabulary, if `expr` is a well-formed `vocab` of one input that `accepts`, and has no fitting
    /// left to do. A scan knows no [`IdOptions`], so a call with one does not count. The input is not bound,
    /// so its column is not demanded.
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
        let written =
            WrittenCall { function: written, method, ids: IdOptions::default(), inputs: vec![input.clone()] };
        let call = self.call_number(&written, &fit_scope).ok()?;
        match self.binder.fitting.learned(call).as_deref()? {
            Learned::Vocabulary(vocabulary) => Some((input, vocabulary.clone())),
            _ => None,
        }
    }
}

/// The unnamed arguments, of which there must be `count`. It refuses any option that is left.
pub(super) fn inputs_of(name: &str, arguments: Arguments, count: usize) -> Result<Vec<Expr>> {
    arguments.finish()?;
    let plain = |arg| match arg {
        FunctionArgExpr::Expr(input) => Ok(input),
        other => Err(Error::sql(format!("{name}() cannot take {other}"))),
    };
    let inputs: Vec<Expr> = arguments.unnamed.into_iter().map(plain).collect::<Result<_>>()?;
    match (inputs.len(), count) {
        (given, _) if given == count => Ok(inputs),
        (given, 1) => Err(Error::sql(format!("{name}() takes one input, not {given}"))),
        _ => Err(Error::sql(format!("{name}() takes a key and a target"))),
    }
}

/// The call, if it has one input and learns nothing.
fn unfitted_call(name: &str, arguments: &mut Arguments, is_label: bool) -> Result<Option<Call>> {
    let rising = |value: &Expr| {
        let edges = list_in(value, |edge| number_in(edge)?.parse::<f64>().ok())?;
        edges.is_sorted_by(|one, next| one < next).then_some(edges)
    };
    Ok(match name {
        "hash_bucket" => Some(Call::HashBucket(buckets_argument(arguments)?)),
        "one_hot" if arguments.unnamed.len() == 1 => Some(Call::OneHotBlocks { is_label }),
        "one_hot" => Some(Call::OneHot(size_argument(name, arguments, MAX_ELEMENTS)?)),
        "ngrams" => Some(Call::Ngrams(size_argument(name, arguments, MAX_ELEMENTS)?)),
        "is_missing" => Some(Call::IsMissing),
        "bucketize" => arguments
            .option("edges", "a list of rising numbers, such as [0, 18, 65]", rising)?
            .map(Call::Bucketize),
        _ => None,
    })
}

fn count_option(arguments: &mut Arguments, name: &'static str, max: usize) -> Result<Option<usize>> {
    let count = |value: &Expr| number_in(value)?.parse().ok().filter(|count| (2..=max).contains(count));
    arguments.option(name, &format!("a whole number from 2 to {max}"), count)
}

fn fit_method(name: &str, arguments: &mut Arguments) -> Result<FitMethod> {
    use FitMethod::*;
    Ok(match name {
        "minmax" => MinMax,
        "impute" => arguments.choice("strategy", [("mean", Impute), ("median", ImputeMedian)])?,
        "standardize" => arguments.choice(
            "scale",
            [("std", Standardize), ("range", StandardizeByRange), ("iqr", StandardizeByQuartiles)],
        )?,
        "quantile_transform" => Quantiles {
            is_normal: arguments.choice("output", [("normal", true), ("uniform", false)])?,
            knots: count_option(arguments, "knots", MAX_QUANTILES)?.unwrap_or(1000),
        },
        "bucketize" => Bins(size_argument(name, arguments, MAX_QUANTILES)?),
        "target_encode" => {
            let weight = |value: &Expr| {
                number_in(value)?.parse().ok().filter(|weight| (0.0..f64::INFINITY).contains(weight))
            };
            TargetMeans {
                folds: count_option(arguments, "folds", MAX_FOLDS)?.unwrap_or(5),
                smoothing: arguments.option("smoothing", "a number of 0 or more", weight)?.unwrap_or(20.0),
            }
        }
        _ => unreachable!("{name} is among the functions, and has no arm"),
    })
}

/// See [`SplitFunction::fractions`].
fn split_fractions(arguments: &mut Arguments) -> Result<Vec<(String, f64)>> {
    // With a fraction, `folds` is the name of a split like any other.
    if arguments
        .peek("folds")
        .and_then(number_in)
        .is_some_and(|folds| folds.parse::<f64>().is_ok_and(|folds| folds > 1.0))
    {
        let folds = count_option(arguments, "folds", MAX_FOLDS)?.expect("it is there");
        let expected = format!("the number of a fold, from 0 to {}", folds - 1);
        let valid = arguments.option("valid", &expected, |value| {
            number_in(value)?.parse::<usize>().ok().filter(|fold| *fold < folds)
        })?;
        let valid =
            valid.ok_or_else(|| Error::sql(format!("split() with folds needs valid => k, {expected}")))?;
        let share =
            |fold: usize| (if fold == valid { "valid" } else { TRAIN_SPLIT }.to_owned(), 1.0 / folds as f64);
        return Ok((0..folds).map(share).collect());
    }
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
    Ok(fractions)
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
