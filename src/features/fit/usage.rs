//! How far a query's result depends on the type of a column. `analysis` works it out from the plan.

use std::collections::HashMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ColumnUse {
    /// It reaches the result as it is, or goes straight from the scan into a tensor.
    #[default]
    PassedOn,
    /// Something is computed from it, which is the same for the integer 3 and the float 3.0.
    Computed,
    /// It is a key of `vocab`, `hash_bucket` or `split`. The integer 3 and the float 3.0 are one key, but
    /// the decimal 3.00 is another.
    Key,
    /// It is divided as an integer or turned into text, where 3 and 3.0 give different results.
    TypeDependent,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub level: ColumnUse,
    /// Whether the query tells NaN from null by `isnan` or `nanvl`.
    pub tests_for_nan: bool,
}

/// By the name of a scan and a column of its table. A column that is only passed on has no entry.
pub(crate) type Usages = HashMap<(String, usize), Usage>;
