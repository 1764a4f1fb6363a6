//! Sends a long run of the result's columns through the plan as one struct, called a bundle. Without this,
//! planning `SELECT *` over 10,000 columns takes half a minute.

use datafusion::sql::sqlparser::ast::SelectItem;

use super::scope::{BoundColumn, Relation};
use super::{Binder, ListItem, syntax};
use crate::roles::Role;
use crate::source::ScanOutput;

/// The start of every bundle's name, by which `Plan` tells a bundle from a struct of the user's.
pub(crate) const BUNDLE_PREFIX: &str = "#columns";
const MIN_BUNDLE_COLUMNS: usize = 64;

impl Binder<'_> {
    /// Replaces each long run of columns that one scan can bundle, both in `relation` and in its select
    /// list. `relation` must be the statement's result, whose select list was the last to be bound.
    pub(super) fn bundle_result(&mut self, relation: &mut Relation) {
        let scans: Vec<Option<usize>> =
            relation.columns.iter().map(|column| self.bundle_scan(column)).collect();
        if scans.iter().flatten().count() < MIN_BUNDLE_COLUMNS {
            return;
        }
        let list = self.lists.len() - 1;
        let items = std::mem::take(&mut self.lists[list].items);
        let mut outputs = std::mem::take(&mut relation.columns).into_iter().zip(items);
        for run in scans.chunk_by(|one, other| one == other) {
            let (mut columns, mut items): (Vec<_>, Vec<_>) = outputs.by_ref().take(run.len()).unzip();
            if let Some(scan) = run[0]
                && run.len() >= MIN_BUNDLE_COLUMNS
            {
                let name = format!("{BUNDLE_PREFIX}{}", relation.columns.len());
                let table_columns = columns.iter().filter_map(|column| column.table_column).collect();
                self.add_virtual_column(scan, &name, ScanOutput::Bundle(table_columns));
                // That has put the bundle at the end of the result's list, but it belongs where the run was.
                self.lists[list].virtual_columns.pop();
                let item = SelectItem::UnnamedExpr(syntax::column(None, &name));
                items = vec![ListItem { slot: None, item }];
                columns = vec![BoundColumn::opaque(name)];
            }
            self.lists[list].items.extend(items);
            relation.columns.extend(columns);
        }
    }

    /// The scan that can put `column` in a bundle, if any. The column must come unchanged from `*`, and
    /// nothing may have demanded it or have to check it later.
    fn bundle_scan(&self, column: &BoundColumn) -> Option<usize> {
        let scan = column.scan?;
        let table_column = column.table_column?;
        let slot = column.slot?;
        let table = &self.scans[scan].table;
        let is_untouched = table.names()[table_column] == *column.name && !self.slots[slot].demanded;
        let needs_no_check = !Role::Label.is_role_of(&column.name)
            && !table.data_type(table_column).is_nested()
            && table.caveat(table_column).is_none();
        (is_untouched && needs_no_check).then_some(scan)
    }
}
