//! `split`, which assigns rows to splits by a key.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, Expr};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::by_key::{arrays, positions_of};
use super::{FunctionKernel, Texts, Vocabulary, call};
use crate::error::Result;
use crate::exec::RunContext;

/// The kernel of `split()`. It hashes a row's keys to a number in `[0, 1)`, and gives the name of the split
/// whose share of that range has the number. A null key gives null.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SplitFunction {
    /// Each split's name and fraction, in the order in which they share out the range. Each fold has an entry
    /// of its own.
    pub fractions: Vec<(String, f64)>,
    pub seed: u64,
}

impl SplitFunction {
    pub fn plan(self, keys: Vec<Expr>) -> Expr {
        call(format!("split<{}>", self.options()), DataType::Utf8, self, keys)
    }

    /// Functions are compared by name, so the splits' names are quoted as JSON to keep different calls apart.
    pub fn options(&self) -> String {
        let describe = |(name, fraction): &(String, f64)| format!("({}, {})", json!(name), json!(fraction));
        format!(
            "[{}], seed {}",
            self.fractions.iter().map(describe).collect::<Vec<_>>().join(", "),
            self.seed
        )
    }

    /// The hash of each row's `keys`, unless one of them is null.
    pub fn hashes(&self, keys: &[ArrayRef]) -> Result<Vec<Option<u64>>> {
        let texts: Vec<Texts> = keys.iter().map(Texts::of).collect::<Result<_>>()?;
        let hash = |row: usize| {
            let mut parts = texts.iter().flat_map(|key| key.in_row(row));
            parts.try_fold(self.seed, |seed, text| Some(xxh3_64_with_seed(text?.as_bytes(), seed)))
        };
        Ok((0..keys[0].len()).map(hash).collect())
    }

    /// The first split that has rows, and of which `is_within` is true. It is given each one's position and
    /// fraction. If rounding leaves some of the range over, that goes to the last split.
    fn first_where(&self, mut is_within: impl FnMut(usize, f64) -> bool) -> Option<&String> {
        let mut used = self.fractions.iter().enumerate().filter(|(_, (_, fraction))| *fraction > 0.0);
        let found = used.clone().find(|(at, (_, fraction))| is_within(*at, *fraction));
        found.or_else(|| used.next_back()).map(|(_, (name, _))| name)
    }

    fn name_for(&self, hash: u64) -> Option<&String> {
        // The top 53 bits of the hash, which is all that a double holds, as a number in [0, 1).
        let mut rest = (hash >> 11) as f64 / (1u64 << 53) as f64;
        self.first_where(|_, fraction| {
            rest -= fraction;
            rest < 0.0
        })
    }
}

impl FunctionKernel for SplitFunction {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let hashes = self.hashes(&arrays(args, rows)?)?;
        Ok(Arc::new(hashes.into_iter().map(|hash| self.name_for(hash?)).collect::<StringArray>()))
    }
}

/// The kernel of `split()` with `stratify`. Its arguments are the class, and then the keys. A class that the
/// fit has not seen is split by the plain fractions.
pub(crate) struct StratifiedSplit {
    pub split: Arc<SplitFunction>,
    pub classes: Vocabulary,
    /// See [`Learned::Strata`](super::fit::Learned::Strata).
    pub ends: Vec<Vec<u64>>,
}

impl FunctionKernel for StratifiedSplit {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let args = arrays(args, rows)?;
        let name = |(class, hash): (i64, Option<u64>)| match (self.ends.get(class as usize), hash?) {
            (Some(ends), hash) => self.split.first_where(|at, _| ends.get(at).is_some_and(|end| hash < *end)),
            (None, hash) => self.split.name_for(hash),
        };
        let rows = positions_of(&args[..1], &self.classes)?.into_iter().zip(self.split.hashes(&args[1..])?);
        Ok(Arc::new(rows.map(name).collect::<StringArray>()))
    }
}
