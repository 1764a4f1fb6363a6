//! What each fitted function has to learn.

use std::sync::Arc;

use arrow::datatypes::DataType;
use colfeed_tensor::{Dtype, TensorType};

use crate::features::SplitFunction;

/// What a fitted call has to learn, and the options that go with it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FitMethod {
    /// The center is the mean, and the scale is the standard deviation.
    Standardize,
    /// The center is the mean, and the scale is the range.
    StandardizeByRange,
    /// The center is the median, and the scale is the distance between the quartiles.
    StandardizeByQuartiles,
    /// The center is the minimum, and the scale is the range.
    MinMax,
    /// The mean, to replace missing values with.
    Impute,
    ImputeMedian,
    /// This many evenly spaced quantiles.
    Quantiles {
        knots: usize,
        is_normal: bool,
    },
    /// The edges of this many bins with equal counts.
    Bins(usize),
    /// The texts that occur at least `min_count` times, or the `max_size` most frequent of them.
    Vocabulary {
        min_count: u64,
        max_size: Option<usize>,
    },
    /// A scaling by means or ranges, for each group.
    ByGroup(Box<FitMethod>),
    /// The sum and the count of a target, for each key and fold.
    TargetMeans {
        folds: usize,
        smoothing: f64,
    },
    /// For each class, the hashes at which the splits' shares of its keys end.
    Strata(Arc<SplitFunction>),
}

impl FitMethod {
    pub(super) fn needs_extremes(&self) -> bool {
        matches!(self, Self::StandardizeByRange | Self::MinMax)
    }

    /// Whether it needs no more than counts, means, variances and ranges.
    pub fn is_scaling_by_moments(&self) -> bool {
        matches!(self, Self::Standardize | Self::StandardizeByRange | Self::MinMax)
    }

    /// Whether a call on the result of `impute(input)` can be fitted from the statistics of `input`, and so
    /// needs no pass of its own. For large integers it cannot, because `impute` rounds them to floats.
    pub fn can_follow_impute(&self, input: &DataType) -> bool {
        let is_rounded =
            TensorType::of(input).is_some_and(|own| matches!(own.dtype, Dtype::Int32 | Dtype::Int64));
        self.is_scaling_by_moments() && !is_rounded
    }

    /// The options as they follow the inputs in the text by which a saved fit knows a call, so this must not
    /// change.
    pub fn spelled_options(&self) -> String {
        match self {
            Self::Standardize | Self::MinMax | Self::Impute => String::new(),
            Self::Vocabulary { min_count: 1, max_size: None } => String::new(),
            Self::Vocabulary { min_count, max_size } => {
                let max_size = max_size.map_or("NULL".to_owned(), |size| size.to_string());
                format!(", min_count => {min_count}, max_size => {max_size}")
            }
            Self::StandardizeByRange => ", scale => 'range'".to_owned(),
            Self::StandardizeByQuartiles => ", scale => 'iqr'".to_owned(),
            Self::ImputeMedian => ", strategy => 'median'".to_owned(),
            Self::Quantiles { knots, is_normal } => {
                format!(", output => '{}', knots => {knots}", if *is_normal { "normal" } else { "uniform" })
            }
            Self::Bins(bins) => format!(", {bins}"),
            Self::ByGroup(method) => method.spelled_options() + ", by group",
            Self::TargetMeans { folds, smoothing } => format!(", folds => {folds}, smoothing => {smoothing}"),
            Self::Strata(split) => format!(", stratified, {}", split.options()),
        }
    }
}
