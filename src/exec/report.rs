//! Warnings: counted while a query runs, and given once each.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use colfeed_common::counted;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What a warning is about. The text in a variant tells one tensor or scan from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Topic {
    /// The text is the whole warning.
    Remark(String),
    BadRows(String),
    RepeatedHeaders(String),
    SeparatorRows(String),
    TotalRows(String),
    MissingCells(String),
    RoundedIntegers(String),
}

impl Topic {
    fn examples(&self) -> usize {
        if matches!(self, Self::BadRows(_)) { 5 } else { 1 }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    count: u64,
    examples: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Report(Mutex<BTreeMap<Topic, Tally>>);

impl Report {
    pub fn remark(&self, warning: &str) {
        self.count(Topic::Remark(warning.to_owned()), 1, String::new);
    }

    /// `example` says where, and is called only for the first few.
    pub fn count(&self, topic: Topic, count: u64, example: impl FnOnce() -> String) {
        let wanted = topic.examples();
        let mut tallies = self.0.lock();
        let tally = tallies.entry(topic).or_default();
        tally.count += count;
        if tally.examples.len() < wanted {
            tally.examples.push(example());
        }
    }

    pub fn tallies(&self) -> Vec<(Topic, Tally)> {
        self.0.lock().clone().into_iter().collect()
    }

    /// Takes in the tallies of later rows. `combine` gives the new count.
    pub fn absorb(&self, later: Vec<(Topic, Tally)>, combine: fn(u64, u64) -> u64) {
        let mut tallies = self.0.lock();
        for (topic, later) in later {
            let (wanted, tally) = (topic.examples(), tallies.entry(topic).or_default());
            tally.count = combine(tally.count, later.count);
            tally.examples.extend(later.examples);
            tally.examples.truncate(wanted);
        }
    }

    /// `complete` says whether the run reached the end of its input.
    pub fn warnings(&self, complete: bool) -> Vec<(Topic, String)> {
        let word = |(topic, tally): (&Topic, &Tally)| {
            let count =
                |noun| format!("{}{}", if complete { "" } else { "at least " }, counted(tally.count, noun));
            let first = &tally.examples[0];
            let warning = match topic {
                Topic::Remark(warning) => warning.clone(),
                Topic::BadRows(_) => {
                    format!("skipped {}:\n  {}", count("bad row"), tally.examples.join("\n  "))
                }
                Topic::RepeatedHeaders(_) => {
                    format!("left out {}, the first at {first}", count("repeated header"))
                }
                Topic::SeparatorRows(_) => {
                    format!("left out {} of only separators, the first at {first}", count("row"))
                }
                Topic::TotalRows(_) => format!(
                    "read {} with Total in front as data, the first at {first}. To drop such rows, use WHERE",
                    count("row")
                ),
                Topic::MissingCells(_) => format!(
                    "{} became NaN, the first at {first}. To give missing cells a value, use tensor(..., fill => 0)",
                    count("missing cell")
                ),
                Topic::RoundedIntegers(_) => {
                    format!("{first}. To keep large integers exact, use tensor(..., dtype => 'int64')")
                }
            };
            (topic.clone(), warning)
        };
        self.0.lock().iter().map(word).collect()
    }
}

/// Passes each warning on once, however many epochs meet it.
pub(crate) struct Warner {
    handler: Arc<dyn Fn(&str) + Send + Sync>,
    given: Mutex<HashSet<Topic>>,
}

impl Warner {
    pub fn new(handler: Arc<dyn Fn(&str) + Send + Sync>) -> Self {
        let given = Mutex::default();
        Self { handler, given }
    }

    pub fn remark(&self, warning: &str) {
        self.give([(Topic::Remark(warning.to_owned()), warning.to_owned())]);
    }

    pub fn give(&self, warnings: impl IntoIterator<Item = (Topic, String)>) {
        for (topic, warning) in warnings {
            let new_topic = self.given.lock().insert(topic.clone());
            let as_remark = Topic::Remark(warning.clone());
            // Two scans of one file have the same things to say.
            if new_topic && (as_remark == topic || self.given.lock().insert(as_remark)) {
                (self.handler)(&warning);
            }
        }
    }
}
