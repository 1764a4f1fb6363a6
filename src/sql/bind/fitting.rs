//! Registers the calls of *fitted* functions: those that first learn values, such as a mean or a vocabulary,
//! from the training rows. The script's `FitState` numbers each such call and keeps what it has learned, so
//! that a later binding of the same statement finds the values there.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use colfeed_common::shorten;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Function, FunctionArg, FunctionArguments, Ident, ObjectName, Value, VisitMut,
    VisitorMut,
};
use xxhash_rust::xxh3::xxh3_64;

use super::Binder;
use super::expr::{ExprBinder, break_on_error};
use super::scope::Env;
use super::syntax;
use crate::error::{Error, Result};
use crate::features::IdOptions;
use crate::features::fit::FitMethod;
use crate::roles::TRAIN_SPLIT;
use crate::sql::calls::Call;
use crate::sql::fitted_calls::FittedCall;

/// What the fitted calls of one `SELECT` share.
pub(super) struct FitScope {
    rows: FittedOn,
    /// The number of each fitted call so far. A call that is written both in the select list and in
    /// `GROUP BY` must get one number, or DataFusion would see two different expressions.
    calls: Rc<RefCell<HashMap<CallKey, usize>>>,
}

/// The rows that a call is fitted on.
enum FittedOn {
    /// Those for which this expression, which is not yet bound, is `'train'`.
    Split(Box<Expr>),
    /// All, since the `SELECT` has no split.
    NoSplit,
    /// All, since the call is a part of a stratified split.
    AllForSplit,
    /// None, since this is the split that another call is fitted by. Only a stratified split can stand here.
    Nothing,
}

impl FitScope {
    /// `split` is an item of the select list, or a column of `FROM`.
    pub fn new(split: Option<Expr>) -> Self {
        Self {
            rows: split.map_or(FittedOn::NoSplit, |split| FittedOn::Split(split.into())),
            calls: Rc::default(),
        }
    }

    fn on(&self, rows: FittedOn, env: &Env) -> Env {
        Env { fit_scope: Some(Rc::new(Self { rows, calls: self.calls.clone() })), ..env.clone() }
    }
}

/// Two fitted calls in one `SELECT` are the same call if their keys are equal.
#[derive(PartialEq, Eq, Hash)]
struct CallKey {
    /// The call's text in lower case. Unlike `spelled_out`, it tells `a.x` from `b.x`.
    as_written: String,
    /// See [`ExprBinder::spelled_out`].
    spelled_out: String,
}

/// A fitted call as it is written, with its options read.
pub(super) struct WrittenCall<'w> {
    pub function: &'w Function,
    pub method: FitMethod,
    pub ids: IdOptions,
    /// Its inputs, not yet bound. [`FittedCall`] lists them for each method.
    pub inputs: Vec<Expr>,
}

impl ExprBinder<'_, '_> {
    /// Binds a fitted call. Until it has learned its values, it takes the `split` as a last argument, so that
    /// fitting can pick out the training rows.
    pub(super) fn fitted(&mut self, written: WrittenCall) -> Result<Expr> {
        let name = syntax::function_name(written.function);
        let is_split = matches!(written.method, FitMethod::Strata(_));
        let Some(scope) =
            self.env.fit_scope.clone().filter(|scope| is_split || !matches!(scope.rows, FittedOn::Nothing))
        else {
            return Err(Error::sql(format!(
                "{name}() is fitted on its SELECT's rows, so it can stand only in the select list of a query or a subquery in FROM, and not in split itself"
            )));
        };
        let unknown_before = self.binder.bound.unknown_names.len();
        let mut args = written.inputs.clone();
        if is_split {
            let env = scope.on(FittedOn::AllForSplit, self.env);
            self.binder.expr_binder(&env).row_by_row(self.row_by_row).bind(&mut args)?;
        } else {
            self.bind(&mut args)?;
        }
        let number = self.call_number(&written, &scope).map_err(|mismatch| {
            // No saved fit can match a call whose column is missing. That column is the error to report.
            match self.binder.bound.unknown_names.get(unknown_before) {
                Some((_, missing_column)) => missing_column.clone(),
                None => mismatch,
            }
        })?;
        let WrittenCall { function, method, ids, .. } = written;
        let Binder { fitting, scans, .. } = &mut *self.binder;
        fitting.share(number, &method, &ids)?;
        let learned = fitting.learned(number);
        let sees_split = matches!(scope.rows, FittedOn::Split(_));
        let leaves_out_folds = matches!(method, FitMethod::TargetMeans { .. })
            && fitting.has_training_rows(number, scans.iter().map(|scan| &scan.table), sees_split)?;
        // A third input is `fold_by`. A row's number cannot stand in for it, because the fit pass has a plan
        // of its own, which may order the rows differently.
        if leaves_out_folds && args.len() == 2 {
            args.extend(self.row_addresses().ok_or_else(|| {
                Error::sql(
                    "target_encode() cannot tell these rows apart by their place in a table, as after GROUP BY, UNION \
                     or unnest. Add fold_by => id, with an id that is the same for rows that share a label",
                )
            })?);
        }

        let inputs = args.len();
        match &scope.rows {
            _ if is_split || learned.is_some() && !leaves_out_folds => {}
            FittedOn::AllForSplit | FittedOn::Nothing => {}
            FittedOn::NoSplit if learned.is_some() => {}
            FittedOn::NoSplit => self.binder.calls_without_split.push(shorten(&function.to_string(), 80)),
            FittedOn::Split(split) if self.in_window && syntax::has_window(split) => {
                return Err(Error::sql(format!(
                    "{name}() inside a window function cannot see a split that uses one too. Make split in a subquery, below this SELECT"
                )));
            }
            FittedOn::Split(split) => args.push(self.bound_split(split, &scope)?),
        }
        let has_split = args.len() > inputs;
        Ok(self.call(
            Call::Fitted(FittedCall { name, method, ids, number, learned, has_split, leaves_out_folds }),
            args,
        ))
    }

    fn bound_split(&mut self, split: &Expr, scope: &FitScope) -> Result<Expr> {
        let (mut split, env) = (split.clone(), scope.on(FittedOn::Nothing, self.env));
        self.binder.expr_binder(&env).row_by_row(self.row_by_row).bind(&mut split).map(|()| split)
    }

    /// Whether a row is one that a function would be fitted on, for a `call` that changes only those.
    pub(super) fn is_training_row(&mut self, call: &Function) -> Result<Expr> {
        let (scope, call) = (self.env.fit_scope.clone(), shorten(&call.to_string(), 80));
        match scope.as_deref().map(|scope| (scope, &scope.rows)) {
            Some((scope, FittedOn::Split(split))) => {
                if syntax::name_parts(split).is_some() {
                    self.binder.draws_by_input_split.push(call);
                }
                let train = Expr::value(Value::SingleQuotedString(TRAIN_SPLIT.to_owned()));
                let split = Expr::Nested(self.bound_split(split, scope)?.into());
                Ok(syntax::binary(split, BinaryOperator::Eq, train))
            }
            Some((_, FittedOn::NoSplit)) => {
                self.binder.calls_without_split.push(call);
                Ok(Expr::value(Value::Boolean(true)))
            }
            _ => Err(Error::sql(format!(
                "{call} is random, so it can stand only in a select list, and not in split"
            ))),
        }
    }

    /// The number of a fitted call in the script's `FitState`, where it is registered if it is new.
    pub(super) fn call_number(&mut self, written: &WrittenCall, scope: &FitScope) -> Result<usize> {
        let as_written = written.function.to_string();
        // The calls that `for_each_column` makes all have one location, so their text has to tell them apart.
        // The text as written does so even for columns of the same name in two tables.
        let site = (syntax::location_of(written.function), xxh3_64(as_written.as_bytes()) as usize);
        let text = self.spelled_out(written)?;
        let key = CallKey { as_written: as_written.to_lowercase(), spelled_out: text.clone() };
        let known = scope.calls.borrow().get(&key).copied();
        let call = known.map_or_else(|| self.binder.fitting.call(site, &text), Ok)?;
        scope.calls.borrow_mut().insert(key, call);
        Ok(call)
    }

    /// The text by which a saved fit knows a call: column sets are expanded, and each column is named as
    /// its table spells it, with no qualifier. Saved fits hold this text, so its form must not change.
    fn spelled_out(&mut self, WrittenCall { function, method, ids, inputs }: &WrittenCall) -> Result<String> {
        let mut inputs = inputs.clone();
        if let ControlFlow::Break(error) = inputs.visit(&mut SpellOut { expr_binder: self }) {
            return Err(error);
        }
        let mut options = method.spelled_options();
        if let Some(name) = &ids.name {
            options += &format!(", name => {}", Value::SingleQuotedString(name.clone()));
        }
        if ids.reserved > 0 {
            options += &format!(", reserved => {}", ids.reserved);
        }
        let inputs: Vec<String> = inputs.iter().map(Expr::to_string).collect();
        Ok(format!("{}({}{options})", syntax::function_name(function), inputs.join(", ")))
    }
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
            let takes_sets =
                matches!(&*function.name.to_string(), "tensor" | "vocab" | "hash_bucket" | "target_encode");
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
