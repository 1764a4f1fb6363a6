//! The fields that a transform reads, and how a caller's values are brought to their types in training.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringArray};
use arrow::compute::nullif;
use arrow::datatypes::{DataType, Field};
use colfeed_common::{excerpt, types_option};
use colfeed_csv::CsvOptions;
use colfeed_tensor::{ScanProjection, as_keys, is_packable};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

use crate::error::{Error, Location, Result, type_name};
use crate::exec::WarningCounts;
use crate::features::fit::{SavedColumn, ScanInput};
use crate::source::{Conversion, TableReader};
use crate::sql::scan_at;

/// What the fields of one table have in common.
pub(super) struct GivenTable {
    pub input: ScanInput,
    pub was_csv: bool,
    /// The number of its columns.
    pub width: usize,
}

pub(super) struct InputField {
    pub field: Field,
    /// Its position in the table.
    pub column: usize,
    /// Whether it only goes straight into tensors, which take any number, whatever type training had.
    takes_any_number: bool,
    trained: Option<SavedColumn>,
    conversion: Conversion,
}

/// The fields that the scans of stand-ins in `optimized` read, in the table's order.
pub(super) fn fields_read(optimized: &LogicalPlan, table: &GivenTable) -> Vec<InputField> {
    let mut fields = BTreeMap::new();
    let _ = optimized.apply_with_subqueries(|node| {
        let (Some(scan), LogicalPlan::TableScan(node)) =
            (scan_at(node).filter(|scan| scan.table.is_stand_in()), node)
        else {
            return Ok(TreeNodeRecursion::Continue);
        };
        for projection in scan.projections_of(node.projection.as_deref()) {
            for &column in projection.columns() {
                let field = fields.entry(column).or_insert_with(|| {
                    let field = Field::new(&scan.table.names()[column], scan.table.data_type(column), true);
                    // Any other type, such as float32, has changed the values on their way to the tensor.
                    let own = field.data_type();
                    let takes_any_number =
                        own.is_integer() || own.is_string() || own.is_null() || *own == DataType::Float64;
                    InputField { column, takes_any_number, ..InputField::new(field, table) }
                });
                field.takes_any_number &= matches!(projection, ScanProjection::Tensor(..));
            }
        }
        Ok(TreeNodeRecursion::Continue)
    });
    fields.into_values().collect()
}

impl InputField {
    pub fn new(field: Field, table: &GivenTable) -> Self {
        let (name, target) = (field.name(), field.data_type().clone());
        let trained = table.input.trained.as_ref().and_then(|trained| trained.columns.get(name).cloned());
        let mut explanation = format!("does not fit {}, which {name} was in training", type_name(&target));
        if table.was_csv && target.is_integer() {
            explanation += &format!(
                ". If it can have fractions, train with read_csv(..., {})",
                types_option([name], "DOUBLE")
            );
        }
        let missing = trained.as_ref().and_then(|trained| trained.missing).filter(|_| target.is_floating());
        let conversion = Conversion { target, missing, explanation, refused: None };
        Self { field, column: 0, takes_any_number: false, trained, conversion }
    }

    /// Looks for texts that training's CSV reader would have read in another way than a cast does.
    fn check_text(&self, texts: &StringArray, table: &GivenTable, report: &WarningCounts) -> Result<()> {
        let (name, mut texts) = (self.field.name(), texts.iter().flatten());
        if self.field.data_type().is_string() {
            if texts.any(|text| text.starts_with(' ') || text.ends_with(' ')) {
                report.remark(&format!(
                    "{name} has spaces around its text. Training's CSV reader dropped those unless they were in \
                     quotes, so the text may count as unseen"
                ));
            }
        } else if let TableReader::Csv(CsvOptions { thousands: Some(b'.'), .. }) = table.input.name.reader
            && let Some(text) =
                texts.find(|text| text.contains('.')).filter(|_| self.field.data_type().is_numeric())
        {
            return Err(Error::data(format!(
                "the field {name} is the text {}, whose point could group thousands, as it did in training. Give a \
                 number",
                excerpt(text.as_bytes())
            )));
        }
        Ok(())
    }

    /// `values` as the plan needs them. Doubts about them go to `report`.
    pub fn prepared(
        &self,
        values: &ArrayRef,
        table: &GivenTable,
        report: &WarningCounts,
    ) -> Result<ArrayRef> {
        let values = table.with_nulls(values)?;
        let (name, own, target) = (self.field.name(), values.data_type(), &self.conversion.target);
        let locate = |row: usize| Some(Location::new(super::GIVEN_ROWS, row as u64 + 1, Some(name)));
        if table.was_csv && own.is_string() {
            self.check_text(&as_keys(&values)?, table, report)?;
        }
        let refused = |own| self.trained.as_ref().and_then(|trained| trained.refused(name, own));
        if self.takes_any_number && is_packable(own) {
            return match if own == target { None } else { refused(own) } {
                Some(refused) => {
                    Conversion { target: own.clone(), refused: Some(refused), ..self.conversion.clone() }
                        .apply(&values, locate)
                }
                None => Ok(values),
            };
        }
        if own == target {
            return self.conversion.apply(&values, locate);
        }
        let converted =
            Conversion { refused: refused(own), ..self.conversion.clone() }.apply(&values, locate);
        match converted {
            // Programs that keep integers as floats write them as `41.0`.
            Err(error) if own.is_string() && target.is_integer() => {
                let as_doubles = Conversion { target: DataType::Float64, ..self.conversion.clone() };
                as_doubles
                    .apply(&values, locate)
                    .and_then(|doubles| self.prepared(&doubles, table, report))
                    .map_err(|_| error)
            }
            Ok(texts)
                if target.is_string()
                    && (own.is_numeric() || *own == DataType::Boolean)
                    && texts.null_count() < texts.len() =>
            {
                report.remark(&format!(
                    "{name} was text in training, and is {} here. It is turned into text, which may be spelled otherwise \
                     than in training, as 2134 is for 02134. Give the field as text",
                    type_name(own)
                ));
                Ok(texts)
            }
            other => other,
        }
    }
}

impl GivenTable {
    /// Makes null what training's CSV reader took for a missing cell in any column: the empty text, and the
    /// spellings of its `nulls` option.
    fn with_nulls(&self, values: &ArrayRef) -> Result<ArrayRef> {
        let spellings = match &self.input.name.reader {
            TableReader::Csv(options) => options.nulls.as_deref().unwrap_or_default(),
            _ => &[],
        };
        let own = values.data_type();
        let is_text = own.is_string() || matches!(own, DataType::Dictionary(_, values) if values.is_string());
        if !self.was_csv || !is_text && (spellings.is_empty() || !own.is_numeric()) {
            return Ok(values.clone());
        }
        let is_missing = |text: Option<&str>| {
            // A number has lost its spelling, so -999 has to stand for `-999.0` too.
            let is_spelled = |text: &str, own: &String| match is_text {
                true => own == text,
                false => own.parse::<f64>().is_ok_and(|own| text.parse() == Ok(own)),
            };
            text.is_some_and(|text| text.is_empty() || spellings.iter().any(|own| is_spelled(text, own)))
        };
        let texts = match values.as_string_opt::<i32>() {
            Some(texts) => texts,
            None => &as_keys(values)?,
        };
        if !texts.iter().any(is_missing) {
            return Ok(values.clone());
        }
        Ok(nullif(values, &BooleanArray::from(texts.iter().map(is_missing).collect::<Vec<_>>()))?)
    }
}
