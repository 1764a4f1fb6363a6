//! Turns the call of a fitted function into the expression that applies what it has learned or, until it has,
//! into a placeholder of the same type for the fit pass to find.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, ExprSchemable, cast, lit};

use crate::error::{Error, Result, type_name};
use crate::features::fit::{FitMethod, Learned, Unfitted};
use crate::features::{
    ElementOrigin, IdOptions, ListWidths, StratifiedSplit, TargetEncode, Texts, bins_type, bucketize, call,
    check_keys, describe_call, kernel_of, keyed_input, quantile_transform, scale, scale_by_group,
    scaled_type, vocab,
};
use crate::roles::TRAIN_SPLIT;

/// A call as the binder leaves it. Its arguments are its inputs, and then the split if it has one.
///
/// | Method | Inputs |
/// |---|---|
/// | `ByGroup` | the value, and the keys |
/// | `TargetMeans` | the key, the target, and the numbers that identify the row |
/// | `Strata` | the class, and the keys |
/// | any other | just one |
#[derive(Clone)]
pub(crate) struct FittedCall {
    pub name: String,
    pub method: FitMethod,
    /// Only `vocab()` has any.
    pub ids: IdOptions,
    /// Its number among the script's fitted calls.
    pub number: usize,
    /// `None` until it has been fitted.
    pub learned: Option<Arc<Learned>>,
    pub has_split: bool,
    /// Whether it has to tell the training rows from the others, because it is `target_encode` on the tables
    /// of training.
    pub leaves_out_folds: bool,
}

impl FittedCall {
    pub fn plan(self, mut inputs: Vec<Expr>, schema: &DFSchema) -> Result<Expr> {
        let split = inputs.pop_if(|_| self.has_split);
        if matches!(self.method, FitMethod::TargetMeans { .. }) {
            for part in &mut inputs[2..] {
                *part = part.clone().cast_to(&DataType::UInt64, schema)?;
            }
        }
        let (own_name, input_type) =
            (format!("{}<fit {}>", self.name, self.number), inputs[0].get_type(schema)?);
        let scaled = || scaled_type(&self.name, &input_type);
        let Some(learned) = self.learned.as_deref() else {
            let returns = self.return_type(&inputs, schema)?;
            let input = if inputs.len() == 1 { inputs.remove(0) } else { keyed_input(inputs, schema)? };
            let unfitted = Unfitted { call: self.number, method: self.method };
            return Ok(call(own_name, returns, unfitted, [input].into_iter().chain(split).collect()));
        };
        Ok(match (learned, &self.method) {
            (Learned::Vocabulary(values), FitMethod::Vocabulary { .. }) => {
                vocab(inputs.remove(0), &input_type, values, self.ids)?
            }
            (Learned::Quantiles(knots), FitMethod::Quantiles { is_normal, .. }) => {
                quantile_transform(own_name, inputs.remove(0), scaled()?, knots, *is_normal)
            }
            (Learned::Edges(edges), FitMethod::Bins(_)) => {
                bucketize(own_name, inputs.remove(0), &scaled()?, edges)
            }
            (Learned::Groups { keys, center, scale }, FitMethod::ByGroup(_)) => {
                scale_by_group(own_name, inputs, scaled()?, keys, center, scale)
            }
            (Learned::Targets { keys, sums, counts }, FitMethod::TargetMeans { folds, smoothing }) => {
                // The target's place goes to the test for a training row.
                inputs[1] = split.map_or(lit(true), |split| cast(split, DataType::Utf8).eq(lit(TRAIN_SPLIT)));
                inputs.truncate(if self.leaves_out_folds { usize::MAX } else { 1 });
                call(
                    own_name,
                    DataType::Float64,
                    TargetEncode::new(keys, sums, counts, *folds, *smoothing)?,
                    inputs,
                )
            }
            (Learned::Strata { classes, ends }, FitMethod::Strata(split)) => {
                let kernel =
                    StratifiedSplit { split: split.clone(), classes: classes.clone(), ends: ends.clone() };
                call(own_name, DataType::Utf8, kernel, inputs)
            }
            _ => scale(own_name, inputs.remove(0), scaled()?, learned)?,
        })
    }

    /// It also checks the types of the inputs.
    fn return_type(&self, inputs: &[Expr], schema: &DFSchema) -> Result<DataType> {
        let (name, input_type) = (&self.name, inputs[0].get_type(schema)?);
        match &self.method {
            FitMethod::Vocabulary { .. } => Texts::id_type(name, &input_type),
            FitMethod::Bins(_) => Ok(bins_type(&scaled_type(name, &input_type)?).data_type()),
            FitMethod::Strata(_) => check_keys(name, &inputs[..1], schema).map(|()| DataType::Utf8),
            FitMethod::TargetMeans { .. } => match inputs[1].get_type(schema)? {
                target if target.is_numeric() || target == DataType::Boolean => {
                    check_keys(name, &inputs[..1], schema).map(|()| DataType::Float64)
                }
                other => Err(Error::sql(format!(
                    "the target of target_encode() must be a number or a boolean, not {}. For a class, write y = 'yes'",
                    type_name(&other)
                ))),
            },
            _ => check_keys(name, &inputs[1..], schema)
                .and(scaled_type(name, &input_type))
                .map(|own| own.data_type()),
        }
    }
}

/// For `one_hot` with no size, the number of ids of each element of `ids`. A label's vocabularies refuse
/// unseen text, and so need no place for it.
pub(super) fn id_counts(ids: &Expr, is_label: bool, widths: &ListWidths) -> Result<Vec<usize>> {
    fn elements(expr: &Expr) -> Vec<ElementOrigin> {
        describe_call(expr, |args| args.iter().map(elements).collect())
            .unwrap_or_else(|| vec![ElementOrigin::named("", None)])
    }
    if ids.exists(|part| Ok(kernel_of::<Unfitted>(part).is_some()))? {
        widths.note_guess();
        return Ok(vec![1]);
    }
    let count = |element: ElementOrigin| {
        let ids = element.ids?;
        ids.refuses_unseen.fetch_or(is_label && ids.options.name.is_none(), Ordering::Relaxed);
        Some(ids.size())
    };
    elements(ids).into_iter().map(count).collect::<Option<_>>().ok_or_else(|| {
        Error::sql(
            "one_hot() with no size must stand right around vocab(), hash_bucket() or bucketize(). For other ids, the last \
             argument of one_hot() must be their number",
        )
    })
}
