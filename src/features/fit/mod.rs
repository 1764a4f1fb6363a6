//! Fitted functions: those that learn from the data before they can be applied, such as `standardize()`,
//! `minmax()`, `impute()` and `vocab()`.
//!
//! # The life of a fitted call
//!
//! Take `SELECT standardize(x) FROM t`. The script's [`FitState`] outlives each plan, and so carries what
//! is known about the call from one plan to the next.
//!
//! 1. The binder (`sql/bind/feature_calls.rs`) registers the call with [`FitState::call`]. It gets a call
//!    number, which is the same each time the statement is bound.
//! 2. [`FitState::learned`] has nothing for that number yet, so `sql/calls.rs` plans the call as an
//!    [`Unfitted`] placeholder. That has the right return type, and cannot be evaluated.
//! 3. The fit pass (`query/fit_pass.rs`) finds the placeholders in the plan, runs the part of the plan that
//!    computes their inputs, and gives the rows to one [`Learner`] for each. If the call sees a `split`
//!    column, only the `train` rows count. The result is a [`Learned`], here a mean and a standard
//!    deviation, which [`FitState::learn`] stores.
//! 4. The statement is bound and planned again, and this time the call gets its real kernel, from
//!    `scale.rs` or `categories.rs`. A call whose input is another fitted call may have to wait for that one,
//!    so steps 3 and 4 repeat until no placeholder is left.
//! 5. [`FitState::fit`] collects the results in a [`Fit`], which can be saved as JSON (`saved.rs`).
//!
//! A script that is *given* a fit learns nothing. In step 1, each call takes the saved values of the call
//! with the same function, options and input, so it gets its real kernel at once. Identical calls are
//! matched in the order written. A call with no match is an error.
//!
//! # What else a fit records
//!
//! New rows get the features of training only if the rest of the query also keeps its meaning. So a fit
//! records the columns that each *column set* (such as `*` or a range of columns) stood for, the type of
//! each input column (`inputs.rs`), and the columns that only training needs.

mod by_key;
mod counts;
mod input_type;
mod inputs;
mod learn;
mod method;
mod moments;
mod sample;
mod saved;
mod selection;
mod unfitted;
mod usage;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use colfeed_common::{counted, shorten};
use datafusion::sql::sqlparser::tokenizer::Location;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use input_type::InputType;
use inputs::Inputs;
pub(crate) use inputs::{InputName, SavedColumn, ScanInput};
pub(crate) use learn::{Learner, Lesson, LessonResult};
pub(crate) use method::FitMethod;
pub use saved::Fit;
pub(crate) use saved::Learned;
use saved::{FORMAT_VERSION, SavedFit, SavedFunction, SavedSet};
pub(crate) use unfitted::Unfitted;
pub(crate) use usage::{ColumnUse, Usage, Usages};

use super::IdOptions;
use crate::error::{Error, Result};
use crate::source::{Observations, Table, TableReader, TableRegistry};

/// Where a call or a column set stands in the script's text, and a number that tells apart several at one
/// location: a hash of the call as written, or the set's position among the arguments. The calls in a view
/// have the same site wherever the view is used.
pub(crate) type CallSite = (Location, usize);

/// A column of one of a statement's scans: the scan's name, and then the column's name.
pub(crate) type ScannedColumn = (String, String);

/// One script's fitted calls, column sets and input tables. It is kept when the script is planned again.
#[derive(Clone, Default)]
pub(crate) struct FitState {
    /// The fit to apply. If there is one, nothing is learned from the data.
    given: Option<Fit>,
    /// Indexed by call number.
    calls: Vec<FittedCall>,
    /// In the order in which the binder first met them.
    sets: Vec<RecordedSet>,
    /// The distinct column counts of the CSV tables that the script reads.
    csv_widths: Vec<usize>,
    /// The columns that only labels, splits and weights use.
    pub(crate) training_only: BTreeSet<ScannedColumn>,
    pub(crate) inputs: Inputs,
    /// The hash of each table that has been asked for, by its name.
    table_hashes: HashMap<String, u128>,
    /// Whether the query is to be turned into one that scores new rows: see `analysis/prediction.rs`.
    pub for_prediction: bool,
    /// A hash of the script's text, with its parameters in place.
    pub text_hash: Option<u64>,
    /// Whether a saved fit of `target_encode` may meet its own training rows without knowing their folds.
    pub may_leak_target: bool,
    /// By the name of the scan. Only a transform has any.
    pub scan_overrides: HashMap<String, ScanOverride>,
}

/// What a scan reads in place of what the query says.
#[derive(Clone)]
pub(crate) enum ScanOverride {
    /// This table, so that no file is opened.
    Table(Arc<dyn Table>),
    /// Its own files, with this reader.
    Reader(TableReader),
}

/// One call of a fitted function in the script.
#[derive(Clone)]
struct FittedCall {
    site: CallSite,
    /// The call with its options and every column spelled out. A saved fit knows the call by this text.
    text: String,
    /// `None` until the call has been fitted.
    learned: Option<Arc<Learned>>,
    /// For a call of `vocab` with a name, its options, which all calls with that name must have.
    shared: Option<(FitMethod, IdOptions)>,
    /// See [`SavedFunction::training_data`].
    training_data: Option<String>,
}

/// One column set in the script, and the columns that it stands for.
#[derive(Clone)]
struct RecordedSet {
    site: CallSite,
    set: SavedSet,
}

/// Picks the saved entry for a call or a set, after `earlier` others with the same text. `saved` has the
/// fit's entries with that text. If there is only one, it serves every use.
fn nth_or_only<T>(mut saved: impl Iterator<Item = T> + Clone, earlier: usize) -> Option<T> {
    if saved.clone().count() == 1 { saved.next() } else { saved.nth(earlier) }
}

/// The names of those `columns` that belong to the scan called `scan`.
fn columns_of<'a>(
    columns: impl Iterator<Item = &'a ScannedColumn>,
    scan: &str,
) -> impl Iterator<Item = &'a str> {
    columns.filter(move |(its_scan, _)| its_scan == scan).map(|(_, column)| column.as_str())
}

impl FitState {
    pub fn new(given: Option<Fit>, for_prediction: bool) -> Self {
        let inputs = Inputs::new(given.as_ref().map_or(&[], |fit| &fit.0.inputs));
        Self { given, inputs, for_prediction, ..Self::default() }
    }

    /// Whether the user gave the fit, so that the rows may be others than those of training.
    pub(crate) fn is_applied_to_new_rows(&self) -> bool {
        self.given.as_ref().is_some_and(|fit| !fit.0.for_copies)
    }

    /// The columns that the table behind `scan` need not have: in prediction, those that only training used.
    pub(crate) fn may_be_absent(&self, scan: &str) -> impl Iterator<Item = &str> {
        let fit_for_prediction = self.given.iter().filter(|_| self.for_prediction);
        columns_of(fit_for_prediction.flat_map(|fit| &fit.0.training_only), scan)
    }

    /// Returns the number of the call at `site`, and registers the call if it is new. `text` is the call with
    /// every column spelled out. Fails if a fit is given and has no such call.
    pub(crate) fn call(&mut self, site: CallSite, text: &str) -> Result<usize> {
        if let Some(known) = self.calls.iter().position(|call| call.site == site && call.text == text) {
            return Ok(known);
        }
        let (mut learned, mut training_data) = (None, None);
        if let Some(fit) = &self.given {
            let earlier = self.calls.iter().filter(|call| call.text == text).count();
            let same_text = fit.0.functions.iter().filter(|saved| saved.call == text);
            let saved = nth_or_only(same_text, earlier).ok_or_else(|| mismatch(fit, text))?;
            (learned, training_data) = (Some(saved.learned.clone()), saved.training_data.clone());
        }
        self.calls.push(FittedCall { site, text: text.to_owned(), learned, shared: None, training_data });
        Ok(self.calls.len() - 1)
    }

    /// If `ids` has a name, makes `call` one of those that share that vocabulary. One that an earlier
    /// statement has fitted is used as it is.
    pub(crate) fn share(&mut self, call: usize, method: &FitMethod, ids: &IdOptions) -> Result<()> {
        let Some(name) = &ids.name else {
            return Ok(());
        };
        let options = Some((method.clone(), ids.clone()));
        let first = (0..self.calls.len()).find(|other| self.shared_name(*other) == Some(name));
        if let Some(first) = first.map(|first| &self.calls[first]) {
            if first.shared != options {
                return Err(Error::sql(format!(
                    "calls that share a vocabulary need the same options, and {} differs from {}",
                    self.name_of(call),
                    shorten(&first.text, 80)
                )));
            }
            self.calls[call].learned = self.calls[call].learned.clone().or(first.learned.clone());
        }
        self.calls[call].shared = options;
        Ok(())
    }

    /// Whether `tables`, which the call's rows come from, are those that it is or was fitted on. It also sets
    /// [`Self::may_leak_target`].
    pub(crate) fn has_training_rows<'t>(
        &mut self,
        call: usize,
        tables: impl Iterator<Item = &'t Arc<dyn Table>>,
        has_split: bool,
    ) -> Result<bool> {
        if self.for_prediction || self.given.as_ref().is_some_and(|fit| fit.0.for_copies) {
            return Ok(!self.for_prediction);
        }
        let mut hashes = BTreeSet::new();
        for origin in tables.map(|table| table.origin()) {
            if !self.table_hashes.contains_key(origin.name(0)) {
                let mut own = Xxh3Default::new();
                origin.hash_content(&mut own)?;
                self.table_hashes.insert(origin.name(0).to_owned(), own.digest128());
            }
            hashes.insert(self.table_hashes[origin.name(0)].to_le_bytes());
        }
        let of_tables = format!("{:032x}", xxh3_128(Vec::from_iter(hashes).as_flattened()));
        let with_query = format!("{of_tables} {:016x}", self.text_hash.unwrap_or(0));
        let trained_on = self.calls[call].training_data.get_or_insert_with(|| with_query.clone());
        if self.given.is_none() {
            return Ok(true);
        }
        let are_the_same = trained_on.starts_with(&of_tables);
        // Another query may put the same rows in other splits or folds. Other tables with no split are taken
        // for a test set.
        self.may_leak_target |= if are_the_same { *trained_on != with_query } else { has_split };
        Ok(are_the_same)
    }

    /// The name of the vocabulary that `call` shares with others, if it has one.
    pub(crate) fn shared_name(&self, call: usize) -> Option<&String> {
        self.calls[call].shared.as_ref()?.1.name.as_ref()
    }

    /// Fails unless the given fit has each call as many times as the script does. Identical calls are matched
    /// in order, which is right only if the counts agree.
    pub(crate) fn check_repeated_calls(&self) -> Result<()> {
        let Some(fit) = &self.given else {
            return Ok(());
        };
        for FittedCall { text, .. } in &self.calls {
            let in_fit = fit.0.functions.iter().filter(|saved| saved.call == *text).count();
            let in_query = self.calls.iter().filter(|call| call.text == *text).count();
            if in_fit != in_query {
                return Err(Error::sql(format!(
                    "the fit does not match the query: it has {} of {}, and the query has {in_query}",
                    counted(in_fit as u64, "call"),
                    shorten(text, 100)
                )));
            }
        }
        Ok(())
    }

    /// Opens the table behind the scan called `scan`, with the types that a given fit has for it.
    pub(crate) fn open_input(
        &mut self,
        registry: &TableRegistry,
        name: InputName,
        scan: &str,
    ) -> Result<(Arc<dyn Table>, Arc<Observations>)> {
        let name = match self.scan_overrides.get(scan) {
            Some(ScanOverride::Table(table)) => return Ok(self.inputs.stand_in(name, table.clone())),
            Some(ScanOverride::Reader(reader)) => InputName { reader: reader.clone(), ..name },
            None => name,
        };
        let text_columns = self.given.iter().flat_map(|fit| &fit.0.text_columns);
        self.inputs.open(registry, name, columns_of(text_columns, scan))
    }

    /// What the call with this number has learned, or `None` if it has yet to be fitted.
    pub(crate) fn learned(&self, call: usize) -> Option<Arc<Learned>> {
        self.calls[call].learned.clone()
    }

    /// Stores the values for `call`, and for every call that shares them.
    pub(crate) fn learn(&mut self, call: usize, learned: Learned) {
        let (learned, shared) = (Arc::new(learned), self.calls[call].shared.clone());
        for (number, other) in self.calls.iter_mut().enumerate() {
            if number == call || shared.is_some() && other.shared == shared {
                other.learned = Some(learned.clone());
            }
        }
    }

    pub(crate) fn has_unfitted_calls(&self) -> bool {
        self.calls.iter().any(|call| call.learned.is_none())
    }

    /// Takes what another process has learned for the same script, in the form of [`Self::learned_values`].
    /// Returns false, and changes nothing, unless that has the same calls.
    pub(crate) fn adopt(&mut self, learned_values: &str) -> bool {
        let functions: Vec<SavedFunction> = serde_json::from_str(learned_values).unwrap_or_default();
        let is_same = functions.iter().map(|saved| &saved.call).eq(self.calls.iter().map(|call| &call.text));
        if is_same {
            self.calls.iter_mut().zip(functions).for_each(|(call, saved)| call.learned = Some(saved.learned));
        }
        is_same
    }

    /// The call's text, shortened for a message.
    pub(crate) fn name_of(&self, call: usize) -> String {
        shorten(&self.calls[call].text, 80)
    }

    /// The columns that the set at `site` stood for when the given fit was made.
    pub(crate) fn saved_columns(&self, site: CallSite, written: &str) -> Option<Vec<String>> {
        let same_text = self.given.as_ref()?.0.column_sets.iter().filter(|saved| saved.written == written);
        let before = self.sets.iter().take_while(|recorded| recorded.site != site);
        let earlier = before.filter(|recorded| recorded.set.written == written).count();
        nth_or_only(same_text, earlier).map(|set| set.columns.clone())
    }

    /// Records the columns that the set at `site` stands for, the first time that the binder meets it.
    pub(crate) fn record_set(&mut self, site: CallSite, written: &str, columns: &[Arc<str>]) {
        if self.sets.iter().all(|recorded| recorded.site != site) {
            let columns = columns.iter().map(|name| name.to_string()).collect();
            self.sets.push(RecordedSet { site, set: SavedSet { written: written.to_owned(), columns } });
        }
    }

    /// Records how many columns a CSV file has. In a file with no header, columns are named by position, so
    /// such a file is refused unless a given fit was made from a file of the same width.
    pub(crate) fn record_csv(&mut self, file: &str, width: usize, has_header: bool) -> Result<()> {
        let saved = self.given.as_ref().map_or(&[][..], |fit| &fit.0.csv_widths);
        if !has_header && !saved.is_empty() && !saved.contains(&width) {
            return Err(Error::sql(format!(
                "the fit was made from {} columns, and {file} has {width} and no header, so they cannot be matched. Give it a header",
                saved[0]
            )));
        }
        if !self.csv_widths.contains(&width) {
            self.csv_widths.push(width);
        }
        Ok(())
    }

    /// The fit to save: what has been learned, and the types of the input columns.
    pub(crate) fn fit(&self, usages: &Usages) -> Fit {
        Fit(Arc::new(SavedFit { inputs: self.inputs.saved(usages), ..self.learned_so_far() }))
    }

    /// A fit for *copies*: other processes that run this same query on the same data. With it, a copy plans
    /// the query as this process has, and needs no fit pass.
    ///
    /// It records only the types of text columns. A later cell could still widen any other type, and the
    /// copy must then widen it just as the original does.
    pub fn fit_for_copies(&self) -> Fit {
        if let Some(given) = &self.given {
            return given.clone();
        }
        let mut inputs = self.inputs.saved(&Usages::new());
        for input in &mut inputs {
            input.columns.retain(|_, column| column.input_type == InputType::Text);
        }
        Fit(Arc::new(SavedFit { inputs, for_copies: true, ..self.learned_so_far() }))
    }

    /// Text that identifies all that fitting adds to the meaning of the SQL: what was learned, what the
    /// column sets stand for, and the types that a given fit imposed. A copy has the same text as its
    /// original.
    pub fn identity(&self) -> String {
        let given = self.given.as_ref().filter(|_| self.is_applied_to_new_rows());
        let imposed = given.map(|fit| (&fit.0.inputs, &fit.0.text_columns));
        let learned = self.learned_so_far();
        serde_json::to_string(&(learned.functions, learned.column_sets, imposed)).expect("plain data")
    }

    /// Like [`Self::identity`], for the learned values alone. `None` if there is no fitted function.
    pub fn learned_values(&self) -> Option<String> {
        let functions = self.learned_so_far().functions;
        (!functions.is_empty()).then(|| serde_json::to_string(&functions).expect("plain data"))
    }

    /// A fit with the calls that have been fitted so far, and without the types of the inputs.
    fn learned_so_far(&self) -> SavedFit {
        let function = |call: &FittedCall| {
            Some(SavedFunction {
                call: call.text.clone(),
                learned: call.learned.clone()?,
                training_data: call.training_data.clone(),
            })
        };
        SavedFit {
            version: FORMAT_VERSION,
            functions: self.calls.iter().filter_map(function).collect(),
            column_sets: self.sets.iter().map(|recorded| recorded.set.clone()).collect(),
            csv_widths: self.csv_widths.clone(),
            training_only: self.training_only.clone(),
            inputs: Vec::new(),
            text_columns: BTreeSet::new(),
            for_copies: false,
        }
    }
}

/// The error for a call that the fit does not have. It shows the call beside the fit's most similar one,
/// starting shortly before their first difference.
fn mismatch(fit: &Fit, call: &str) -> Error {
    let common_prefix =
        |saved: &str| saved.chars().zip(call.chars()).take_while(|(one, other)| one == other).count();
    let Some(nearest) =
        fit.0.functions.iter().map(|saved| &saved.call).max_by_key(|saved| common_prefix(saved))
    else {
        return Error::sql(format!(
            "the fit has no fitted function, and the query has {}",
            shorten(call, 100)
        ));
    };
    let skipped = common_prefix(nearest).saturating_sub(50);
    let show = |text: &str| shorten(&text.chars().skip(skipped).collect::<String>(), 100);
    let dots = if skipped > 0 { "..." } else { "" };
    Error::sql(format!(
        "the fit does not match the query: a function or its input columns differ\n  the query has {dots}{}\n  the fit has   {dots}{}",
        show(call),
        show(nearest)
    ))
}
