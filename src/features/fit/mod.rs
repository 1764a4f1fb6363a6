//! Fitted functions: what they have learned, and which call each result belongs to.

mod input_type;
mod inputs;
mod learn;
mod saved;
mod unfitted;
mod usage;

use std::collections::BTreeSet;
use std::sync::Arc;

use colfeed_common::{counted, shorten};
use datafusion::sql::sqlparser::tokenizer::Location;

use input_type::InputType;
pub(crate) use inputs::InputName;
use inputs::Inputs;
pub(crate) use learn::{FitMethod, Learner};
pub use saved::Fit;
pub(crate) use saved::Learned;
use saved::{FORMAT_VERSION, SavedFit, SavedFunction, SavedSet};
pub(crate) use unfitted::Unfitted;
pub(crate) use usage::{ColumnUse, Usage, Usages};

use crate::error::{Error, Result};
use crate::source::{Observations, Table, TableRegistry};

/// Where a call stands in the script's text, and a number that tells apart the things at that place.
/// A view's calls keep their place wherever the view is used.
pub(crate) type CallSite = (Location, usize);

/// A column of one of a statement's scans, by the scan's name and its own.
pub(crate) type ScannedColumn = (String, String);

/// One script's fitted calls and column sets.
#[derive(Clone, Default)]
pub(crate) struct FitState {
    /// With this, nothing is learned from the data.
    given: Option<Fit>,
    calls: Vec<(CallSite, String, Option<Arc<Learned>>)>,
    sets: Vec<(CallSite, SavedSet)>,
    csv_widths: Vec<usize>,
    pub(crate) training_only: BTreeSet<ScannedColumn>,
    pub(crate) inputs: Inputs,
    /// Whether the script is to give new rows to score.
    pub for_prediction: bool,
}

/// The entry that corresponds to the `earlier + 1`th use of some text. A lone one serves them all.
fn nth_or_only<T>(mut saved: impl Iterator<Item = T> + Clone, earlier: usize) -> Option<T> {
    if saved.clone().count() == 1 { saved.next() } else { saved.nth(earlier) }
}

fn columns_of<'a>(
    cells: impl Iterator<Item = &'a ScannedColumn>,
    scan: &str,
) -> impl Iterator<Item = &'a str> {
    cells.filter(move |(own, _)| own == scan).map(|(_, column)| column.as_str())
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

    /// The columns that a scan's table need not have.
    pub(crate) fn may_be_absent(&self, scan: &str) -> impl Iterator<Item = &str> {
        columns_of(
            self.given.iter().filter(|_| self.for_prediction).flat_map(|fit| &fit.0.training_only),
            scan,
        )
    }

    /// The number of the call at `site`, whose text with every column spelled out is `call`.
    pub(crate) fn call(&mut self, site: CallSite, call: &str) -> Result<usize> {
        if let Some(known) = self.calls.iter().position(|(known, text, _)| *known == site && text == call) {
            return Ok(known);
        }
        let earlier = self.calls.iter().filter(|(_, text, _)| text == call).count();
        let saved = |fit: &Fit| {
            let same = fit.0.functions.iter().filter(|saved| saved.call == call);
            nth_or_only(same, earlier).map(|saved| saved.learned.clone()).ok_or_else(|| mismatch(fit, call))
        };
        let learned = self.given.as_ref().map(saved).transpose()?;
        self.calls.push((site, call.to_owned(), learned));
        Ok(self.calls.len() - 1)
    }

    /// Calls of one text are matched in order, which holds only if the fit has as many.
    pub(crate) fn check_repeated_calls(&self) -> Result<()> {
        for (_, call, _) in &self.calls {
            let saved = self
                .given
                .iter()
                .flat_map(|fit| &fit.0.functions)
                .filter(|saved| saved.call == *call)
                .count();
            let own = self.calls.iter().filter(|(_, text, _)| text == call).count();
            if self.given.is_some() && saved != own {
                return Err(Error::sql(format!(
                    "the fit does not match the query: it has {} of {}, and the query has {own}",
                    counted(saved as u64, "call"),
                    shorten(call, 100)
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
        let text_columns = self.given.iter().flat_map(|fit| &fit.0.text_columns);
        self.inputs.open(registry, name, columns_of(text_columns, scan))
    }

    pub(crate) fn learned(&self, call: usize) -> Option<Arc<Learned>> {
        self.calls[call].2.clone()
    }

    pub(crate) fn learn(&mut self, call: usize, learned: Learned) {
        self.calls[call].2 = Some(Arc::new(learned));
    }

    pub(crate) fn name_of(&self, call: usize) -> String {
        shorten(&self.calls[call].1, 80)
    }

    /// The columns that the set at `site` stood for when the given fit was made.
    pub(crate) fn saved_columns(&self, site: CallSite, written: &str) -> Option<Vec<String>> {
        let same = self.given.as_ref()?.0.column_sets.iter().filter(|saved| saved.written == written);
        let before = self.sets.iter().take_while(|(known, _)| *known != site);
        nth_or_only(same, before.filter(|(_, set)| set.written == written).count())
            .map(|set| set.columns.clone())
    }

    pub(crate) fn record_set(&mut self, site: CallSite, written: &str, columns: &[Arc<str>]) {
        if self.sets.iter().all(|(known, _)| *known != site) {
            let columns = columns.iter().map(|name| name.to_string()).collect();
            self.sets.push((site, SavedSet { written: written.to_owned(), columns }));
        }
    }

    /// In a file with no header, names are positions, so they hold only at the same width.
    pub(crate) fn record_csv(&mut self, file: &str, width: usize, has_header: bool) -> Result<()> {
        let saved = self.given.as_ref().map(|fit| &fit.0.csv_widths).filter(|saved| !saved.is_empty());
        if let Some(saved) = saved.filter(|saved| !has_header && !saved.contains(&width)) {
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

    pub(crate) fn fit(&self, usages: &Usages) -> Fit {
        Fit(Arc::new(SavedFit { inputs: self.inputs.saved(usages), ..self.learned_so_far() }))
    }

    /// A fit with which another process plans this very query as this one has, and fits nothing.
    /// It fixes no type that a late cell could widen, so the copy widens just as the original does.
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

    /// Text that changes with all that fitting adds to the meaning of the SQL: what was learned, and
    /// the types that were imposed. A copy has the same as its original.
    pub fn identity(&self) -> String {
        let given = self.given.as_ref().filter(|_| self.is_applied_to_new_rows());
        let imposed = given.map(|fit| (&fit.0.inputs, &fit.0.text_columns));
        let learned = self.learned_so_far();
        serde_json::to_string(&(learned.functions, learned.column_sets, imposed)).expect("plain data")
    }

    /// The same for the learned values alone. `None` if there is no fitted function.
    pub fn learned_values(&self) -> Option<String> {
        let functions = self.learned_so_far().functions;
        (!functions.is_empty()).then(|| serde_json::to_string(&functions).expect("plain data"))
    }

    fn learned_so_far(&self) -> SavedFit {
        let function = |(_, call, learned): &(CallSite, String, Option<Arc<Learned>>)| {
            Some(SavedFunction { call: call.clone(), learned: learned.clone()? })
        };
        SavedFit {
            version: FORMAT_VERSION,
            functions: self.calls.iter().filter_map(function).collect(),
            column_sets: self.sets.iter().map(|(_, set)| set.clone()).collect(),
            csv_widths: self.csv_widths.clone(),
            training_only: self.training_only.clone(),
            inputs: Vec::new(),
            text_columns: BTreeSet::new(),
            for_copies: false,
        }
    }
}

/// Shows the call beside the most similar one that the fit has, from where they part.
fn mismatch(fit: &Fit, call: &str) -> Error {
    let shared =
        |saved: &str| saved.chars().zip(call.chars()).take_while(|(one, other)| one == other).count();
    let Some(nearest) = fit.0.functions.iter().map(|saved| &saved.call).max_by_key(|saved| shared(saved))
    else {
        return Error::sql(format!(
            "the fit has no fitted function, and the query has {}",
            shorten(call, 100)
        ));
    };
    let skipped = shared(nearest).saturating_sub(50);
    let show = |text: &str| shorten(&text.chars().skip(skipped).collect::<String>(), 100);
    let dots = if skipped > 0 { "..." } else { "" };
    Error::sql(format!(
        "the fit does not match the query: a function or its input columns differ\n  the query has {dots}{}\n  the fit has   {dots}{}",
        show(call),
        show(nearest)
    ))
}
