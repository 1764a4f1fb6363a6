//! Warnings: counted while a query runs, and given once each.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use colfeed_common::counted;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What a warning is about. The text in a variant tells one tensor or scan from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum WarningKind {
    /// The text is the whole warning.
    Remark(String),
    BadRows(String),
    RepeatedHeaders(String),
    SeparatorRows(String),
    TotalRows(String),
    MissingCells(String),
    RoundedIntegers(String),
}

impl WarningKind {
    fn examples(&self) -> usize {
        if matches!(self, Self::BadRows(_)) { 5 } else { 1 }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct WarningCount {
    count: u64,
    examples: Vec<String>,
}

#[derive(Default)]
pub(crate) struct WarningCounts(Mutex<BTreeMap<WarningKind, WarningCount>>);

impl WarningCounts {
    pub fn remark(&self, warning: &str) {
        self.count(WarningKind::Remark(warning.to_owned()), 1, String::new);
    }

    /// `example` says where, and is called only for the first few.
    pub fn count(&self, topic: WarningKind, count: u64, example: impl FnOnce() -> String) {
        let wanted = topic.examples();
        let mut tallies = self.0.lock();
        let tally = tallies.entry(topic).or_default();
        tally.count += count;
        if tally.examples.len() < wanted {
            tally.examples.push(example());
        }
    }

    pub fn tallies(&self) -> Vec<(WarningKind, WarningCount)> {
        self.0.lock().clone().into_iter().collect()
    }

    /// Takes in the tallies of later rows. `combine` gives the new count.
    pub fn absorb(&self, later: Vec<(WarningKind, WarningCount)>, combine: fn(u64, u64) -> u64) {
        let mut tallies = self.0.lock();
        for (topic, later) in later {
            let (wanted, tally) = (topic.examples(), tallies.entry(topic).or_default());
            tally.count = combine(tally.count, later.count);
            tally.examples.extend(later.examples);
            tally.examples.truncate(wanted);
        }
    }

    /// `complete` says whether the run reached the end of its input.
    pub fn warnings(&self, complete: bool) -> Vec<(WarningKind, String)> {
        let word = |(topic, tally): (&WarningKind, &WarningCount)| {
            let count =
                |noun| format!("{}{}", if complete { "" } else { "at least " }, counted(tally.count, noun));
            let first = &tally.examples[0];
            let warning = match topic {
                WarningKind::Remark(warning) => warning.clone(),
                WarningKind::BadRows(_) => {
                    format!("skipped {}:\n  {}", count("bad row"), tally.examples.join("\n  "))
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
                WarningKind::MissingCells(_) => format!(
                    "{} became NaN, the first at {first}. To give missing cells a value, use tensor(..., fill => 0)",
                    count("missing cell")
                ),
                WarningKind::RoundedIntegers(_) => {
                    format!("{first}. To keep large integers exact, use tensor(..., dtype => 'int64')")
                }
            };
            (topic.clone(), warning)
        };
        self.0.lock().iter().map(word).collect()
    }
}

/// Passes each warning on once, however many epochs meet it.
pub(crate) struct WarningSink {
    handler: Arc<dyn Fn(&str) + Send + Sync>,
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

    pub fn give(&self, warnings: impl IntoIterator<Item = (WarningKind, String)>) {
        for (topic, warning) in warnings {
            let new_topic = self.given.lock().insert(topic.clone());
            let as_remark = WarningKind::Remark(warning.clone());
            // Two scans of one file have the same things to say.
            if new_topic && (as_remark == topic || self.given.lock().insert(as_remark)) {
                (self.handler)(&warning);
            }
        }
    }
}
