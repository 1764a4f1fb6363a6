//! How far a query's result depends on the type of a column. `analysis/column_use.rs` works that out from
//! the plan, and `inputs.rs` uses it to decide which columns to convert to their types in training.

use std::collections::HashMap;

/// What a query does with a column. The variants are ordered from the least dependent on the column's type
/// to the most, and a column with several uses counts as the highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ColumnUse {
    /// The column reaches the result unchanged, or goes straight from the scan into a tensor.
    #[default]
    PassedOn,
    /// Something is computed from the column, with the same result for the integer 3 and the float 3.0.
    Computed,
    /// The column is a key of `vocab`, `hash_bucket`, `one_hot` or `split`. The integer 3 and the float 3.0
    /// are one key, but the decimal 3.00 is another.
    Key,
    /// The column is divided as an integer, turned into text or the like, where 3 and 3.0 give different
    /// results.
    TypeDependent,
}

/// A summary of all the uses of one column.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub level: ColumnUse,
    /// Whether the query tells NaN from null by `isnan` or `nanvl`.
    pub tests_for_nan: bool,
}

/// The usage of each column, keyed by the scan's name and the column's position in its table. A column that
/// is only passed on has no entry.
pub(crate) type Usages = HashMap<(String, usize), Usage>;
