//! The tables that a script reads: records their columns' types for a fit, and applies a given fit's.
//!
//! A CSV column's type is guessed from its cells. Without the types of training, `n / 2` would be a
//! whole number in a file where every `n` is whole, so a row's features would depend on the other rows.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use colfeed_csv::{ColumnKind, CsvOptions, TypeBasis};
use colfeed_tensor::innermost;
use serde::{Deserialize, Serialize};

use super::input_type::InputType;
use super::{ColumnUse, Usage, Usages};
use crate::error::Result;
use crate::source::{
    Ambiguous, Conversion, Missing, Observations, Observed, Retyped, ScanTable, Table, TableReader,
    TableRegistry,
};

/// One table, as a fit stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedInput {
    /// `None` for a path in the query, which will be another path for new data.
    pub table: Option<String>,
    pub columns: BTreeMap<String, SavedColumn>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedColumn {
    #[serde(flatten)]
    pub input_type: InputType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    missing: Option<Missing>,
}

/// A table as the query names it.
#[derive(Clone, PartialEq)]
pub(crate) struct InputName {
    /// A bound name or a path.
    pub name: String,
    pub is_path: bool,
    pub reader: TableReader,
}

#[derive(Clone)]
struct InputTable {
    name: InputName,
    /// With the types of the last plan.
    table: Arc<dyn Table>,
    observations: Arc<Observations>,
    trained: Option<Arc<SavedInput>>,
    /// The columns that are read. Each has the least use that has to be assumed for it.
    read: BTreeMap<usize, ColumnUse>,
    /// The columns that are being converted, each with the least use that calls for that.
    converted: HashMap<usize, ColumnUse>,
    /// The columns that are left with their own types, because no feature depends on those, each with its use.
    unconverted: HashMap<usize, ColumnUse>,
}

#[derive(Clone, Default)]
pub(crate) struct Inputs {
    given: Vec<Arc<SavedInput>>,
    /// In the order in which the script first names them.
    tables: Vec<InputTable>,
    /// For each scan of the statement that was bound last, its name and its position in `tables`.
    scans: Vec<(String, usize)>,
}

impl Inputs {
    pub(super) fn new(given: &[SavedInput]) -> Self {
        Self { given: given.iter().cloned().map(Arc::new).collect(), ..Self::default() }
    }

    /// Opens a table with the types that it had in training. `also_text` are more columns that were text.
    pub(super) fn open<'a>(
        &mut self,
        registry: &TableRegistry,
        name: InputName,
        also_text: impl Iterator<Item = &'a str>,
    ) -> Result<(Arc<dyn Table>, Arc<Observations>)> {
        let mut table = registry.open(&name.name, name.reader.clone())?;
        let known = self.tables.iter().position(|input| input.name == name);
        let at = known.unwrap_or_else(|| self.add(name, table.clone()));
        let input = &mut self.tables[at];

        // A file with only `01` in a column would have the number 1 there, which is another key.
        let also_text: HashSet<&str> = also_text.collect();
        let needs_text = |column: &usize| {
            let parses_own_text = input.trained_column(&*table, *column).is_some_and(|trained| {
                matches!(trained.input_type, InputType::Text | InputType::Timestamp { zone: Some(_), .. })
            });
            (parses_own_text || also_text.contains(&*table.names()[*column])) && is_guessed(&*table, *column)
        };
        let text_columns: Vec<usize> = (0..table.names().len()).filter(needs_text).collect();
        if !text_columns.is_empty() {
            let options = if let TableReader::Csv(own) = &input.name.reader {
                own.clone()
            } else {
                CsvOptions::default()
            };
            table =
                registry.open(&input.name.name, TableReader::Csv(CsvOptions { text_columns, ..options }))?;
        }

        let warnings =
            (0..table.names().len()).filter_map(|column| input.respelling_warning(&*table, column));
        registry.tables.lock().warnings.extend(warnings);
        let conversions = (0..table.names().len()).filter_map(|column| {
            let conversion = input.conversion(&*table, column)?;
            Some((column, conversion))
        });
        let conversions = conversions.collect();
        input.table = Retyped::with(table, conversions);
        Ok((input.table.clone(), input.observations.clone()))
    }

    /// A table is the fit's table of the same name. If there is none, it is the one at the same position.
    fn add(&mut self, name: InputName, table: Arc<dyn Table>) -> usize {
        let has_name = |saved: &&Arc<SavedInput>| saved.table.as_ref() == Some(&name.name);
        let earlier = self.tables.iter().filter(|input| input.name.name == name.name).count();
        let by_name = self.given.iter().filter(has_name).take(earlier + 1).last();
        self.tables.push(InputTable {
            trained: by_name.or(self.given.get(self.tables.len())).cloned(),
            name,
            table,
            observations: Arc::default(),
            read: BTreeMap::new(),
            converted: HashMap::new(),
            unconverted: HashMap::new(),
        });
        self.tables.len() - 1
    }

    /// Takes note of what a statement reads. Where the rows of one that is not the query go, nothing shows.
    pub fn record(&mut self, scans: &[ScanTable], is_query: bool) {
        let least_use = if is_query { ColumnUse::PassedOn } else { ColumnUse::TypeDependent };
        self.scans.clear();
        for scan in scans {
            let is_own = |input: &InputTable| Arc::ptr_eq(&input.observations, &scan.observations);
            let at = self.tables.iter().position(is_own).expect("`open` gave the scan its table");
            let input = &mut self.tables[at];
            // The columns after these stand in for a label that new rows do not have.
            let width = input.table.names().len();
            for column in scan.columns().into_iter().filter(|column| *column < width) {
                let known = input.read.entry(column).or_default();
                *known = least_use.max(*known);
            }
            self.scans.push((scan.name.clone(), at));
        }
    }

    fn usage(&self, input: usize, column: usize, usages: &Usages) -> Usage {
        let own_scans = self.scans.iter().filter(|(_, own)| *own == input);
        let assumed = self.tables[input].read.get(&column).copied().unwrap_or_default();
        own_scans.filter_map(|(scan, _)| usages.get(&(scan.clone(), column))).fold(
            Usage { level: assumed, tests_for_nan: false },
            |all, one| Usage {
                level: all.level.max(one.level),
                tests_for_nan: all.tests_for_nan || one.tests_for_nan,
            },
        )
    }

    /// Whether the last statement has a conversion that its use of the column may not call for.
    pub fn has_optional_conversions(&self, scans: &[ScanTable]) -> bool {
        self.scans.iter().zip(scans).any(|((_, input), scan)| {
            let converted = &self.tables[*input].converted;
            scan.plain_columns().iter().any(|column| converted.get(column) > Some(&ColumnUse::PassedOn))
        })
    }

    /// Returns whether it dropped any, so that the statement has to be planned again.
    pub fn drop_needless_conversions(&mut self, usages: &Usages) -> bool {
        let mut any = false;
        for at in 0..self.tables.len() {
            let converted = std::mem::take(&mut self.tables[at].converted);
            for (column, least_use) in converted {
                let is_read = self.tables[at].read.contains_key(&column);
                let level = self.usage(at, column, usages).level;
                if is_read && level < least_use {
                    any |= self.tables[at].unconverted.insert(column, level).is_none();
                }
            }
        }
        any
    }

    /// Whether the query computes from a column of which only reading all the rows can tell the type,
    /// or how it spells a missing value.
    pub fn has_unsettled_columns(&self, usages: &Usages) -> bool {
        self.tables.iter().enumerate().any(|(at, input)| {
            input.read.keys().any(|&column| {
                (is_guessed(&*input.table, column) || input.table.data_type(column).is_floating())
                    && input.trained_column(&*input.table, column).is_none()
                    && !input.observations.of(column).is_complete
                    && self.usage(at, column, usages).level > ColumnUse::PassedOn
            })
        })
    }

    pub(super) fn saved(&self, usages: &Usages) -> Vec<SavedInput> {
        let save = |(at, input): (usize, &InputTable)| {
            let table = &*input.table;
            let save_column = |&column: &usize| {
                let own = || {
                    let usage = self.usage(at, column, usages);
                    let missing = missing_in_training(input.observations.of(column), usage);
                    let missing = missing.filter(|_| table.data_type(column).is_floating());
                    Some(SavedColumn { input_type: input_type(table, column)?, missing })
                };
                let saved = input.trained_column(table, column).cloned().or_else(own)?;
                Some((table.names()[column].clone(), saved))
            };
            let columns = input.read.keys().filter_map(save_column).collect();
            SavedInput { table: (!input.name.is_path).then(|| input.name.name.clone()), columns }
        };
        self.tables.iter().enumerate().map(save).collect()
    }
}

impl InputTable {
    fn trained_column(&self, table: &dyn Table, column: usize) -> Option<&SavedColumn> {
        let (columns, name) = (&self.trained.as_ref()?.columns, &table.names()[column]);
        // An unquoted name in the query finds its column in any letter case.
        let in_other_case = || {
            let same = columns.iter().find(|(trained, _)| trained.eq_ignore_ascii_case(name));
            same.filter(|(trained, _)| !table.names().contains(trained)).map(|(_, saved)| saved)
        };
        columns.get(name).or_else(in_other_case)
    }

    /// `None` if the column is as it was in training.
    fn conversion(&mut self, table: &dyn Table, column: usize) -> Option<Conversion> {
        if basis_of(table, column) == Some(TypeBasis::Declared) {
            return None;
        }
        let SavedColumn { input_type: trained, missing } = self.trained_column(table, column)?.clone();
        let (own_type, own) = (table.data_type(column), input_type(table, column));
        let name = &table.names()[column];
        let was_integer = matches!(trained, InputType::Integer | InputType::UInt64);
        let rounded_integers = (was_integer && own_type.is_floating()).then(|| {
            let reason = format!(
                "is a float past 2^53, so it may have been rounded, and {name} had exact integers in training. Read \
                 it as integers, as in read_csv(..., types => {{'{name}': 'BIGINT'}})"
            );
            (Ambiguous::LargeFloats, reason)
        });
        if let Some(level) = self.unconverted.get(&column) {
            // Training had no floats here, so it had no NaN, and null was its only missing value.
            let is_exact = was_integer || matches!(trained, InputType::Decimal { .. });
            return (is_exact && own_type.is_floating()).then(|| Conversion {
                target: own_type,
                missing: Some(Missing::Null),
                explanation: String::new(),
                refused: rounded_integers.filter(|_| *level == ColumnUse::Key),
            });
        }
        let target = trained.data_type_for(&own_type);
        let ambiguous_times = own.as_ref().and_then(|own| trained.ambiguous_times(own)).map(|times| {
            let reason = "could mean either of two hours, because only one of the training data and the new data \
                          says what zone its times are in. Write them as they were written in training";
            (times, reason.to_owned())
        });
        let refused = ambiguous_times.or(rounded_integers);
        if target == own_type && refused.is_none() && missing.is_none() {
            return None;
        }
        if let Some(own) = own.filter(|own| *own != trained) {
            self.converted.insert(column, trained.converted_for(&own));
        }
        let explanation = format!(
            "does not fit {trained}, which {name} was in training. Correct it, or train again with a type that \
             holds it, as in read_csv(..., types => {{'{name}': '{}'}})",
            if innermost(&own_type).is_numeric() { "DOUBLE" } else { "VARCHAR" }
        );
        Some(Conversion { missing: missing.filter(|_| target.is_floating()), target, explanation, refused })
    }

    /// For a column that was text in training and is not now. Its old spelling cannot be known.
    fn respelling_warning(&self, table: &dyn Table, column: usize) -> Option<String> {
        let was_text = self.trained_column(table, column)?.input_type == InputType::Text;
        let own = input_type(table, column).filter(|own| was_text && *own != InputType::Text)?;
        (basis_of(table, column) != Some(TypeBasis::Declared)).then(|| format!(
            "{} was text in training, and is {own} here. It is turned into text, which may be spelled otherwise \
             than in training, as 2134 is for 02134. Give the column as text",
            table.names()[column]
        ))
    }
}

fn basis_of(table: &dyn Table, column: usize) -> Option<TypeBasis> {
    Some(table.guessed_types()?[column].basis)
}

/// Whether a later cell could still give the column another type.
fn is_guessed(table: &dyn Table, column: usize) -> bool {
    let column_type = table.guessed_types().map(|types| types[column]);
    column_type.is_some_and(|own| own.basis != TypeBasis::Declared && own.kind != ColumnKind::Text)
}

/// `None` also for a column with no value to show its type.
fn input_type(table: &dyn Table, column: usize) -> Option<InputType> {
    InputType::of(&table.data_type(column), table.moves_times_to_utc(column))
        .filter(|_| basis_of(table, column) != Some(TypeBasis::Unknown))
}

/// `None` if new data can be left as it is.
fn missing_in_training(observed: Observed, usage: Usage) -> Option<Missing> {
    match (observed.has_null, observed.has_nan) {
        _ if usage.level == ColumnUse::PassedOn => None,
        (true, false) => Some(Missing::Null),
        (false, true) => Some(Missing::Nan),
        (false, false) if !usage.tests_for_nan => Some(Missing::Null),
        _ => None,
    }
}
