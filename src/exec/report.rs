//! Counts warnings while a query runs ([`WarningCounts`]), and gives each to the user once ([`WarningSink`]).

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use colfeed_common::{as_sql, counted, listed, sql_list, types_option};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Result, catch_panic};

/// What a warning is about. Occurrences of the same kind are counted together, and become one warning.
///
/// Except in `Remark`, an unnamed text in a variant only tells one scan or tensor from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum WarningKind {
    /// A warning that has no count. The text is the whole message.
    Remark(String),
    BadRows(String),
    RepeatedHeaders(String),
    SeparatorRows(String),
    TotalRows(String),
    /// The example ends with the advice, because that depends on why the first cell is missing.
    MissingCells(String),
    RoundedIntegers(String),
    BlankLines(String),
    TextAfterQuote(String),
    SwallowedRows(String),
    LateKeys(String),
    BlankImages(String),
    /// All the columns of one table share a warning.
    LeadingZeros {
        table: String,
        column: String,
    },
    /// All the spellings in one table share a warning.
    SpelledMissing {
        table: String,
        spelling: String,
    },
}

impl WarningKind {
    /// For a kind that shares its warning with others, what they have in common and what it adds of its own.
    fn shared_cause(&self) -> Option<((Discriminant<Self>, &str), &str)> {
        match self {
            Self::LeadingZeros { table, column: own } | Self::SpelledMissing { table, spelling: own } => {
                Some(((discriminant(self), table), own))
            }
            _ => None,
        }
    }

    fn max_examples(&self) -> usize {
        if matches!(self, Self::BadRows(_) | Self::BlankImages(_)) { 5 } else { 1 }
    }
}

/// How often one kind of warning has occurred, and where it did first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct WarningCount {
    count: u64,
    examples: Vec<String>,
}

/// The warnings of one run, by kind. Any thread may add to them.
#[derive(Default)]
pub(crate) struct WarningCounts(Mutex<BTreeMap<WarningKind, WarningCount>>);

// While this is set, it takes the warnings that this thread counts. See `WarningCounts::held_back`.
thread_local!(static HELD_BACK: RefCell<Option<WarningCounts>> = const { RefCell::new(None) });

impl WarningCounts {
    /// Runs `work`, and returns the warnings that it counts instead of recording them. Workers run in any
    /// order and ahead of need, so what they find is [absorbed](Self::absorb) when their rows are used.
    pub fn held_back<T>(work: impl FnOnce() -> Result<T>) -> (Result<T>, Vec<(WarningKind, WarningCount)>) {
        let outer = HELD_BACK.replace(Some(Self::default()));
        let result = catch_panic(work);
        let held = HELD_BACK.replace(outer).expect("set above");
        (result, held.0.into_inner().into_iter().collect())
    }

    pub fn remark(&self, warning: &str) {
        self.count(WarningKind::Remark(warning.to_owned()), 1, String::new);
    }

    /// Records `count` occurrences of `kind`. `example` says where they are, and is called only until the
    /// kind has enough examples.
    pub fn count(&self, kind: WarningKind, count: u64, example: impl FnOnce() -> String) {
        let max_examples = kind.max_examples();
        HELD_BACK.with_borrow(|held_back| {
            let mut counts = held_back.as_ref().unwrap_or(self).0.lock();
            let seen = counts.entry(kind).or_default();
            seen.count += count;
            if seen.examples.len() < max_examples {
                seen.examples.push(example());
            }
        });
    }

    pub fn blank_images(&self) -> u64 {
        let counts = self.0.lock();
        counts
            .iter()
            .filter(|(kind, _)| matches!(kind, WarningKind::BlankImages(_)))
            .map(|(_, seen)| seen.count)
            .sum()
    }

    /// A copy of the counts, which [`Self::absorb`] can merge into others.
    pub fn tallies(&self) -> Vec<(WarningKind, WarningCount)> {
        self.0.lock().clone().into_iter().collect()
    }

    /// Merges in the counts from later rows. `combine` makes the new count from the present one and the later
    /// one.
    pub fn absorb(&self, later: Vec<(WarningKind, WarningCount)>, combine: fn(u64, u64) -> u64) {
        let mut counts = self.0.lock();
        for (kind, later) in later {
            let max_examples = kind.max_examples();
            let seen = counts.entry(kind).or_default();
            seen.count = combine(seen.count, later.count);
            seen.examples.extend(later.examples);
            seen.examples.truncate(max_examples);
        }
    }

    /// The message for each kind. `complete` says whether the run reached the end of its input. If it did
    /// not, the messages say "at least" before their counts.
    pub fn warnings(&self, complete: bool) -> Vec<(WarningKind, String)> {
        let describe = |same_cause: &[(WarningKind, WarningCount)]| {
            let (kind, seen) = &same_cause[0];
            let parts: Vec<&str> =
                same_cause.iter().filter_map(|(kind, _)| Some(kind.shared_cause()?.1)).collect();
            let count =
                |noun| format!("{}{}", if complete { "" } else { "at least " }, counted(seen.count, noun));
            let first = &seen.examples[0];
            let warning = match kind {
                WarningKind::Remark(warning) => warning.clone(),
                WarningKind::BadRows(_) => {
                    format!("skipped {}:\n  {}", count("bad row"), seen.examples.join("\n  "))
                }
                WarningKind::BlankImages(_) => {
                    format!("left {} blank:\n  {}", count("bad image"), seen.examples.join("\n  "))
                }
                WarningKind::RepeatedHeaders(_) => {
                    format!("left out {}, the first at {first}", count("repeated header"))
                }
                WarningKind::SeparatorRows(_) => {
                    format!("left out {} of only separators, the first at {first}", count("row"))
                }
                WarningKind::TotalRows(_) => format!(
                    "read {} with Total in front as data, the first at {first}. To drop such rows, use WHERE",
                    count("row")
                ),
                WarningKind::MissingCells(_) => {
                    format!("{} became NaN, the first at {first}", count("missing cell"))
                }
                WarningKind::RoundedIntegers(_) => {
                    format!(
                        "{first}. To keep large integers exact, give them a tensor(..., dtype => 'int64') of their own"
                    )
                }
                WarningKind::BlankLines(_) => format!(
                    "left out {}, the first at {first}. In a table of one column they may be missing values. To have \
                     a row for every line, use read_text()",
                    count("blank line")
                ),
                WarningKind::TextAfterQuote(_) => format!(
                    "kept the quotes of a cell that goes on after them in {}, the first at {first}. If quotes are \
                     ordinary characters everywhere, use read_csv(..., quote => ''). If not, use quote => '\"'",
                    count("row")
                ),
                WarningKind::SwallowedRows(_) => format!(
                    "a quoted cell spans lines that look like whole rows in {}, the first at {first}. If quotes are \
                     ordinary characters, use read_csv(..., quote => ''). If not, use quote => '\"'",
                    count("row")
                ),
                WarningKind::LateKeys(_) => {
                    format!("left out keys that the first megabyte does not have, such as {first}")
                }
                WarningKind::LeadingZeros { .. } => format!(
                    "{first}: leading zeros are dropped from {}, so that 0117 and 117 are one key. To keep them, use \
                     read_csv(..., {})",
                    listed(&parts.iter().map(|column| as_sql(column)).collect::<Vec<_>>()),
                    types_option(&parts, "VARCHAR")
                ),
                WarningKind::SpelledMissing { .. } => format!(
                    "{first}: vocab() takes {} for a category. If it means that a value is missing, use \
                     read_csv(..., nulls => {})",
                    listed(&parts),
                    sql_list(&parts)
                ),
            };
            (kind.clone(), warning)
        };
        let tallies = self.tallies();
        tallies
            .chunk_by(|(one, _), (other, _)| {
                one.shared_cause().zip(other.shared_cause()).is_some_and(|(one, other)| one.0 == other.0)
            })
            .map(describe)
            .collect()
    }
}

/// Passes each of a query's warnings to the user's handler once, however many runs or epochs meet it.
pub(crate) struct WarningSink {
    pub handler: Arc<dyn Fn(&str) + Send + Sync>,
    given: Mutex<HashSet<WarningKind>>,
}

impl WarningSink {
    pub fn new(handler: Arc<dyn Fn(&str) + Send + Sync>) -> Self {
        let given = Mutex::default();
        Self { handler, given }
    }

    pub fn remark(&self, warning: &str) {
        self.give([(WarningKind::Remark(warning.to_owned()), warning.to_owned())]);
    }

    /// Calls the handler with each warning, unless one of the same kind or with the same text has been given.
    pub fn give(&self, warnings: impl IntoIterator<Item = (WarningKind, String)>) {
        for (kind, warning) in warnings {
            let is_new_kind = self.given.lock().insert(kind.clone());
            // Two scans of one file give the same text under different kinds. To catch that, the text is
            // recorded too, as a remark.
            let as_remark = WarningKind::Remark(warning.clone());
            if is_new_kind && (as_remark == kind || self.given.lock().insert(as_remark)) {
                (self.handler)(&warning);
            }
        }
    }
}
