//! The tables that a script reads. In training, this records the types of their columns for the fit. With a
//! given fit, it converts the columns to those types.
//!
//! A CSV column's type is guessed from its cells. Without the types of training, `n / 2` would be a whole
//! number in a file where every `n` is whole, so a row's features would depend on the other rows.
//!
//! A conversion can fail, as 2.5 does for a column of integers, so it is made only where it matters. A
//! statement is first planned with every conversion. That plan shows how each column is used
//! ([`ColumnUse`]), and if some conversions turn out to be needless, the statement is planned again without
//! them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use colfeed_common::{listed, types_option};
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
pub(crate) struct SavedInput {
    /// The name that the table is bound to. `None` for a path in the query, because new data will have
    /// another path.
    pub table: Option<String>,
    pub columns: BTreeMap<String, SavedColumn>,
}

/// One column that the training query read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedColumn {
    #[serde(flatten)]
    pub(super) input_type: InputType,
    /// For a float column, the form that missing values in new data are converted to. `None` leaves them as
    /// they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing: Option<Missing>,
}

impl SavedColumn {
    /// Which values cannot be converted from the type `own` without a guess, and what the error says of one.
    pub fn refused(&self, name: &str, own: &DataType) -> Option<(Ambiguous, String)> {
        let own_input = InputType::of(own, Some(false));
        self.ambiguous_times(own_input.as_ref()).or_else(|| self.rounded_integers(name, own))
    }

    fn was_integer(&self) -> bool {
        matches!(self.input_type, InputType::Integer | InputType::UInt64)
    }

    fn rounded_integers(&self, name: &str, own: &DataType) -> Option<(Ambiguous, String)> {
        (self.was_integer() && own.is_floating()).then(|| {
            let reason = format!(
                "is a float past 2^53, so it may have been rounded, and {name} had exact integers in training. Read \
                 it as integers, as in read_csv(..., {})", types_option([name], "BIGINT")
            );
            (Ambiguous::LargeFloats, reason)
        })
    }

    fn ambiguous_times(&self, own: Option<&InputType>) -> Option<(Ambiguous, String)> {
        let reason = "could mean either of two hours, because only one of the training data and the new data \
                      says what zone its times are in. Write them as they were written in training";
        Some((self.input_type.ambiguous_times(own?)?, reason.to_owned()))
    }
}

/// What one scan of a query reads.
#[derive(Clone)]
pub(crate) struct ScanInput {
    pub scan: String,
    pub name: InputName,
    /// The table in the given fit that it corresponds to.
    pub trained: Option<Arc<SavedInput>>,
}

/// A table as the query names it.
#[derive(Clone, PartialEq)]
pub(crate) struct InputName {
    /// A bound name or a path.
    pub name: String,
    pub is_path: bool,
    pub reader: TableReader,
}

/// One table that the script reads, and how it relates to the given fit.
#[derive(Clone)]
struct InputTable {
    name: InputName,
    /// The table as the latest plan reads it, with its conversions applied.
    table: Arc<dyn Table>,
    observations: Arc<Observations>,
    /// The table in the given fit that this one corresponds to.
    trained: Option<Arc<SavedInput>>,
    /// The columns that are read, by position, each with the lowest use that has to be assumed for it.
    read: BTreeMap<usize, ColumnUse>,
    /// The columns that are being converted, each with the lowest use that needs the conversion.
    converted: HashMap<usize, ColumnUse>,
    /// The columns whose conversion was dropped because no feature depends on it, each with the query's use
    /// of it.
    unconverted: HashMap<usize, ColumnUse>,
    is_read_before_query: bool,
}

/// One scan in a statement. Several scans can read the same table.
#[derive(Clone)]
struct InputScan {
    name: String,
    /// The position of its table in `Inputs::tables`.
    input: usize,
}

/// All the tables that one script reads.
#[derive(Clone, Default)]
pub(crate) struct Inputs {
    /// The tables of the given fit, if there is one.
    given: Vec<Arc<SavedInput>>,
    /// In the order in which the script first names them.
    tables: Vec<InputTable>,
    /// The scans of the statement that was recorded last.
    scans: Vec<InputScan>,
}

impl Inputs {
    pub(super) fn new(given: &[SavedInput]) -> Self {
        Self { given: given.iter().cloned().map(Arc::new).collect(), ..Self::default() }
    }

    /// Opens a table with the types that it had in training. `also_text` names more columns that were text,
    /// as a fit of version 1 records them.
    pub(super) fn open<'a>(
        &mut self,
        registry: &TableRegistry,
        name: InputName,
        also_text: impl Iterator<Item = &'a str>,
    ) -> Result<(Arc<dyn Table>, Arc<Observations>)> {
        let mut table = registry.open(&name.name, name.reader.clone())?;
        let at = self.add(name, table.clone());
        let input = &mut self.tables[at];

        // Text columns are read as text from the start, and not converted afterwards. A file with only `01`
        // in a column would have the number 1 there, which is another key.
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
        let was_text = |column: &usize| {
            input.trained_column(&*table, *column).is_some_and(|own| own.input_type == InputType::Text)
        };
        let text_partitions: Vec<usize> = table.partitions().filter(was_text).collect();
        let table = table.with_folders_as_text(&text_partitions).unwrap_or(table);

        registry.tables.lock().warnings.extend(input.respelling_warning(&*table));
        let mut conversions = HashMap::new();
        for column in 0..table.names().len() {
            if let Some(conversion) = input.conversion(&*table, column) {
                conversions.insert(column, conversion);
            }
        }
        input.table = Retyped::with(table, conversions);
        Ok((input.table.clone(), input.observations.clone()))
    }

    /// Like [`Self::open`], for a table that has the types of training already.
    pub(super) fn stand_in(
        &mut self,
        name: InputName,
        table: Arc<dyn Table>,
    ) -> (Arc<dyn Table>, Arc<Observations>) {
        let at = self.add(name, table.clone());
        (table, self.tables[at].observations.clone())
    }

    /// What each scan of the last statement reads.
    pub fn of_scans(&self) -> Vec<ScanInput> {
        let of_scan = |scan: &InputScan| {
            let InputTable { name, trained, .. } = &self.tables[scan.input];
            ScanInput { scan: scan.name.clone(), name: name.clone(), trained: trained.clone() }
        };
        self.scans.iter().map(of_scan).collect()
    }

    /// The names of the tables that the statements before the query have read.
    pub fn read_before_query(&self) -> Vec<String> {
        self.tables
            .iter()
            .filter(|input| input.is_read_before_query)
            .map(|input| input.name.name.clone())
            .collect()
    }

    /// Registers a table if it is new, and returns its position. It corresponds to the given fit's table of the
    /// same name or, if there is none, to the one at the same position.
    fn add(&mut self, name: InputName, table: Arc<dyn Table>) -> usize {
        if let Some(known) = self.tables.iter().position(|input| input.name == name) {
            return known;
        }
        let has_name = |saved: &&Arc<SavedInput>| saved.table.as_ref() == Some(&name.name);
        // One name can be read with several sets of options. These are matched in order, and the fit's last
        // serves any that are left over.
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
            is_read_before_query: false,
        });
        self.tables.len() - 1
    }

    /// Records the columns that a statement reads. Unless the statement is the final query, nothing shows
    /// how its rows are used later, so its columns are assumed to have the highest use.
    pub fn record(&mut self, scans: &[ScanTable], is_query: bool) {
        let min_use = if is_query { ColumnUse::PassedOn } else { ColumnUse::TypeDependent };
        self.scans.clear();
        for scan in scans {
            let is_own = |input: &InputTable| Arc::ptr_eq(&input.observations, &scan.observations);
            let at = self.tables.iter().position(is_own).expect("`open` gave the scan its table");
            let input = &mut self.tables[at];
            input.is_read_before_query |= !is_query;
            // Columns past `width` are padding, which stands in for a label that new rows do not have.
            let width = input.table.names().len();
            for column in scan.columns().into_iter().filter(|column| *column < width) {
                let known = input.read.entry(column).or_default();
                *known = min_use.max(*known);
            }
            self.scans.push(InputScan { name: scan.name.clone(), input: at });
        }
    }

    /// The usage of one column, over all the scans of the table at position `input`.
    fn usage(&self, input: usize, column: usize, usages: &Usages) -> Usage {
        let assumed = self.tables[input].read.get(&column).copied().unwrap_or_default();
        let mut total = Usage { level: assumed, tests_for_nan: false };
        for scan in self.scans.iter().filter(|scan| scan.input == input) {
            if let Some(usage) = usages.get(&(scan.name.clone(), column)) {
                total.level = total.level.max(usage.level);
                total.tests_for_nan |= usage.tests_for_nan;
            }
        }
        total
    }

    /// Whether the last statement converts a column in a way that only some uses need. If it does not,
    /// there is no need to work out the usages.
    pub fn has_optional_conversions(&self, scans: &[ScanTable]) -> bool {
        self.scans.iter().zip(scans).any(|(recorded, scan)| {
            let converted = &self.tables[recorded.input].converted;
            scan.plain_columns().iter().any(|column| converted.get(column) > Some(&ColumnUse::PassedOn))
        })
    }

    /// Drops the conversions that `usages` do not need. Returns whether it dropped any, in which case the
    /// statement has to be planned again.
    pub fn drop_needless_conversions(&mut self, usages: &Usages) -> bool {
        let mut dropped_any = false;
        for at in 0..self.tables.len() {
            let converted = std::mem::take(&mut self.tables[at].converted);
            for (column, min_use) in converted {
                let is_read = self.tables[at].read.contains_key(&column);
                let level = self.usage(at, column, usages).level;
                if is_read && level < min_use {
                    dropped_any |= self.tables[at].unconverted.insert(column, level).is_none();
                }
            }
        }
        dropped_any
    }

    /// Whether the query computes from a column that has yet to be read to its end, and whose type or form
    /// of missing values could still change what the fit records.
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

    /// The tables as a fit stores them. A column that the given fit has keeps that fit's entry.
    pub(super) fn saved(&self, usages: &Usages) -> Vec<SavedInput> {
        let save = |(at, input): (usize, &InputTable)| {
            let table = &*input.table;
            let save_column = |&column: &usize| {
                let as_observed = || {
                    let usage = self.usage(at, column, usages);
                    let missing = missing_in_training(input.observations.of(column), usage);
                    let missing = missing.filter(|_| table.data_type(column).is_floating());
                    Some(SavedColumn { input_type: input_type(table, column)?, missing })
                };
                let saved = input.trained_column(table, column).cloned().or_else(as_observed)?;
                Some((table.names()[column].clone(), saved))
            };
            let columns = input.read.keys().filter_map(save_column).collect();
            SavedInput { table: (!input.name.is_path).then(|| input.name.name.clone()), columns }
        };
        self.tables.iter().enumerate().map(save).collect()
    }
}

impl InputTable {
    /// The given fit's entry for a column of `table`.
    fn trained_column(&self, table: &dyn Table, column: usize) -> Option<&SavedColumn> {
        let (columns, name) = (&self.trained.as_ref()?.columns, &table.names()[column]);
        // An unquoted name in the query finds its column in any letter case.
        let in_other_case = || {
            let same = columns.iter().find(|(trained, _)| trained.eq_ignore_ascii_case(name));
            same.filter(|(trained, _)| !table.names().contains(trained)).map(|(_, saved)| saved)
        };
        columns.get(name).or_else(in_other_case)
    }

    /// How to bring a column to its type in training. Returns `None` if the column needs no conversion, or
    /// if the query declares its type. A change of type is also recorded in `converted`.
    fn conversion(&mut self, table: &dyn Table, column: usize) -> Option<Conversion> {
        if basis_of(table, column) == Some(TypeBasis::Declared) {
            return None;
        }
        let saved = self.trained_column(table, column)?.clone();
        let SavedColumn { input_type: trained, missing } = saved.clone();
        let own_type = table.data_type(column);
        let own = input_type(table, column);
        let name = &table.names()[column];
        let rounded_integers = saved.rounded_integers(name, &own_type);
        if let Some(level) = self.unconverted.get(&column) {
            // The column keeps its type. But if training had no floats here, it had no NaN either, so a NaN
            // has to become null.
            let is_exact = saved.was_integer() || matches!(trained, InputType::Decimal { .. });
            return (is_exact && own_type.is_floating()).then(|| Conversion {
                target: own_type,
                missing: Some(Missing::Null),
                explanation: String::new(),
                refused: rounded_integers.filter(|_| *level == ColumnUse::Key),
            });
        }
        let target = trained.data_type_for(&own_type);
        let refused = saved.ambiguous_times(own.as_ref()).or(rounded_integers);
        if target == own_type && refused.is_none() && missing.is_none() {
            return None;
        }
        if let Some(own) = own.filter(|own| *own != trained) {
            self.converted.insert(column, trained.converted_for(&own));
        }
        let explanation = format!(
            "does not fit {trained}, which {name} was in training. Correct it, or train again with a type that \
             holds it, as in read_csv(..., {})",
            types_option([name], if innermost(&own_type).is_numeric() { "DOUBLE" } else { "VARCHAR" })
        );
        Some(Conversion { missing: missing.filter(|_| target.is_floating()), target, explanation, refused })
    }

    /// A warning for the columns that were text in training and have another type here. Converting them to text
    /// may not give the spelling that training had.
    fn respelling_warning(&self, table: &dyn Table) -> Option<String> {
        let respelled = |column: usize| {
            let was_text = self.trained_column(table, column)?.input_type == InputType::Text;
            let own = input_type(table, column).filter(|own| was_text && *own != InputType::Text)?;
            (basis_of(table, column) != Some(TypeBasis::Declared)).then(|| (&table.names()[column], own))
        };
        let mut columns = (0..table.names().len()).filter_map(respelled);
        let (name, own) = columns.next()?;
        let others: Vec<&String> = columns.map(|(name, _)| name).collect();
        let others = if others.is_empty() {
            String::new()
        } else {
            format!(". The same goes for {}", listed(&others))
        };
        Some(format!(
            "{name} was text in training, and is {own} here. It is turned into text, which may be spelled otherwise \
             than in training, as 2134 is for 02134. Give the column as text{others}"
        ))
    }
}

/// What the column's type is based on. `None` if the type is not guessed from cells.
fn basis_of(table: &dyn Table, column: usize) -> Option<TypeBasis> {
    Some(table.guessed_types()?.get(column)?.basis)
}

/// Whether a later cell could still give the column another type.
fn is_guessed(table: &dyn Table, column: usize) -> bool {
    let column_type = table.guessed_types().and_then(|types| types.get(column));
    column_type.is_some_and(|own| own.basis != TypeBasis::Declared && own.kind != ColumnKind::Text)
}

/// The column's type as a fit records it. `None` if a fit does not record such a type, or if the column has
/// had no value to show its type.
fn input_type(table: &dyn Table, column: usize) -> Option<InputType> {
    InputType::of(&table.data_type(column), table.moves_times_to_utc(column))
        .filter(|_| basis_of(table, column) != Some(TypeBasis::Unknown))
}

/// The form that missing values in new data must take for the query to treat them as it did in training.
/// `None` if they can be left as they are.
fn missing_in_training(observed: Observed, usage: Usage) -> Option<Missing> {
    match (observed.has_null, observed.has_nan) {
        _ if usage.level == ColumnUse::PassedOn => None,
        (true, false) => Some(Missing::Null),
        (false, true) => Some(Missing::Nan),
        (false, false) if !usage.tests_for_nan => Some(Missing::Null),
        _ => None,
    }
}
