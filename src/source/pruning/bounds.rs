//! Decides from the smallest and largest values of each row group whether a filter could keep one of its rows.
//!
//! DataFusion has a `PruningPredicate` for this. It takes every cast between types that are not text to keep the
//! order of values, which one from integers to booleans does not, and it knows nothing of NaN.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, Operator};
use datafusion::physical_expr_common::datum::apply_cmp;

/// What is known of one column in each of some row groups. A null, or `None`, stands for what is not known.
#[derive(Clone)]
pub(crate) struct Bounds {
    /// No value is below `min` or above `max`, unless it is NaN.
    pub min: ArrayRef,
    pub max: ArrayRef,
    pub nulls: Vec<Option<u64>>,
}

fn without_dictionary(data_type: &DataType) -> &DataType {
    if let DataType::Dictionary(_, values) = data_type { values } else { data_type }
}

/// Whether a cast between these types never makes the smaller of two values the larger, or a value null.
fn keeps_order(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        _ if from == to => true,
        _ if from.is_floating() => to.is_floating(),
        _ if from.is_numeric() => to.is_numeric(),
        (Date32 | Date64, Date32 | Date64 | Timestamp(_, None)) | (Timestamp(_, None), Date32) => true,
        (Timestamp(_, zone), Timestamp(_, other_zone)) => zone.is_some() == other_zone.is_some(),
        _ => from.is_string() && to.is_string(),
    }
}

impl Bounds {
    pub fn unknown(data_type: &DataType, groups: usize) -> Self {
        let unknown = new_null_array(without_dictionary(data_type), groups);
        Self { min: unknown.clone(), max: unknown, nulls: vec![None; groups] }
    }

    /// The bounds of groups that each have nothing but this NaN, in the type of `self`.
    pub fn only(&self, nan: f64) -> Option<Self> {
        let nans: ArrayRef = Arc::new(Float64Array::from_value(nan, self.nulls.len()));
        Self { min: nans.clone(), max: nans, nulls: self.nulls.clone() }.cast(self.min.data_type())
    }

    /// `self`, without the bounds that are NaN. Old writers gave those, and the other bound is then in doubt too.
    pub fn without_nan(self) -> Option<Self> {
        if !self.min.data_type().is_floating() {
            return Some(self);
        }
        let [min, max] = [&self.min, &self.max].map(|bound| cast(bound, &DataType::Float64).ok());
        let (min, max) = (min?, max?);
        let pairs = min.as_primitive::<Float64Type>().iter().zip(max.as_primitive::<Float64Type>());
        let doubtful =
            pairs.map(|(min, max)| Some(min.is_none_or(f64::is_nan) || max.is_none_or(f64::is_nan)));
        let doubtful = doubtful.collect();
        let [min, max] = [&self.min, &self.max].map(|bound| arrow::compute::nullif(bound, &doubtful).ok());
        Some(Self { min: min?, max: max?, nulls: self.nulls })
    }

    /// The bounds of the column after a cast. `None` if those cannot be told.
    pub fn cast(&self, data_type: &DataType) -> Option<Self> {
        let data_type = without_dictionary(data_type);
        if !keeps_order(without_dictionary(self.min.data_type()), data_type) {
            return None;
        }
        Some(Self {
            min: cast(&self.min, data_type).ok()?,
            max: cast(&self.max, data_type).ok()?,
            nulls: self.nulls.clone(),
        })
    }

    pub fn concat(parts: &[Self]) -> Option<Self> {
        let joined =
            |bound: fn(&Self) -> &dyn Array| concat(&parts.iter().map(bound).collect::<Vec<_>>()).ok();
        let nulls = parts.iter().flat_map(|part| &part.nulls).copied().collect();
        Some(Self { min: joined(|part| &*part.min)?, max: joined(|part| &*part.max)?, nulls })
    }
}

/// What is known of some row groups.
#[derive(Clone)]
pub(super) struct GroupFacts {
    /// How many rows each has.
    pub rows: Vec<u64>,
    /// By the name that the filter has for the column.
    pub columns: HashMap<String, Bounds>,
}

impl GroupFacts {
    /// The groups for which `filter` could be true of some row.
    pub fn may_match(&self, filter: &Expr) -> BooleanBuffer {
        self.judge(filter).unwrap_or_else(|| BooleanBuffer::new_set(self.rows.len()))
    }

    /// `None` for a filter that says nothing about bounds. DataFusion has simplified it, so a `NOT` is left only
    /// where it could not be moved inwards, and `BETWEEN` is two comparisons.
    fn judge(&self, filter: &Expr) -> Option<BooleanBuffer> {
        let each = |test: &dyn Fn(usize) -> bool| BooleanBuffer::collect_bool(self.rows.len(), test);
        match filter {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match (&**left, op, &**right) {
                (_, Operator::And, _) => Some(&self.may_match(left) & &self.may_match(right)),
                (_, Operator::Or, _) => Some(&self.judge(left)? | &self.judge(right)?),
                (_, _, Expr::Literal(value, _)) => self.compare(&self.bounds_of(left)?, *op, value),
                (Expr::Literal(value, _), _, _) => self.compare(&self.bounds_of(right)?, op.swap()?, value),
                _ => None,
            },
            Expr::InList(list) if !list.negated => {
                let bounds = self.bounds_of(&list.expr)?;
                list.list.iter().try_fold(each(&|_| false), |any, item| {
                    Some(&any | &self.compare(&bounds, Operator::Eq, item.as_literal()?)?)
                })
            }
            Expr::IsNull(operand) => {
                let nulls = self.bounds_of(operand)?.nulls;
                Some(each(&|group| nulls[group] != Some(0)))
            }
            Expr::IsNotNull(operand) => Some(self.has_values(&self.bounds_of(operand)?)),
            Expr::Column(_) => self.compare(&self.bounds_of(filter)?, Operator::Eq, &true.into()),
            Expr::Not(operand) => self.compare(&self.bounds_of(operand)?, Operator::Eq, &false.into()),
            _ => None,
        }
    }

    fn bounds_of(&self, operand: &Expr) -> Option<Bounds> {
        match operand {
            Expr::Column(column) => self.columns.get(&column.name).cloned(),
            Expr::Cast(cast) => self.bounds_of(&cast.expr)?.cast(cast.field.data_type()),
            _ => None,
        }
    }

    fn has_values(&self, bounds: &Bounds) -> BooleanBuffer {
        BooleanBuffer::collect_bool(self.rows.len(), |group| bounds.nulls[group] != Some(self.rows[group]))
    }

    /// The groups in which `column op value` could be true.
    fn compare(&self, bounds: &Bounds, op: Operator, value: &ScalarValue) -> Option<BooleanBuffer> {
        let value = if let ScalarValue::Dictionary(_, value) = value { value } else { value };
        // This is the comparison that the filter itself makes. It is true for a bound that is not known.
        let holds = |bound: &ArrayRef, op: Operator| {
            let truth = apply_cmp(op, &bound.clone().into(), &ColumnarValue::Scalar(value.clone())).ok()?;
            let truth = truth.into_array(bound.len()).ok()?;
            Some(truth.as_boolean().iter().map(|truth| truth.unwrap_or(true)).collect::<BooleanBuffer>())
        };
        let Bounds { min, max, .. } = bounds;
        let possible = match op {
            Operator::Lt | Operator::LtEq => holds(min, op)?,
            Operator::Gt | Operator::GtEq => holds(max, op)?,
            Operator::Eq => &holds(min, Operator::LtEq)? & &holds(max, Operator::GtEq)?,
            Operator::NotEq => &holds(min, op)? | &holds(max, op)?,
            _ => return None,
        };
        Some(&possible & &self.has_values(bounds))
    }
}
