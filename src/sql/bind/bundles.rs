//! Sends a long run of the result's columns through the plan as one struct. Without this,
//! planning `SELECT *` over 10,000 columns takes half a minute.

use datafusion::sql::sqlparser::ast::SelectItem;

use super::scope::{BoundColumn, Relation};
use super::{Binder, syntax};
use crate::roles::Role;
use crate::source::ScanOutput;

pub(crate) const BUNDLE_PREFIX: &str = "#columns";
const SHORTEST_BUNDLE: usize = 64;

impl Binder<'_> {
    /// `relation` is the statement's result, whose select list was the last to be bound.
    pub(super) fn bundle_result(&mut self, relation: &mut Relation) {
        let scans: Vec<Option<usize>> =
            relation.columns.iter().map(|column| self.bundle_scan(column)).collect();
        if scans.iter().flatten().count() < SHORTEST_BUNDLE {
            return;
        }
        let list = self.lists.len() - 1;
        let items = std::mem::take(&mut self.lists[list].items);
        let mut outputs = std::mem::take(&mut relation.columns).into_iter().zip(items);
        for run in scans.chunk_by(|one, other| one == other) {
            let (mut columns, mut items): (Vec<_>, Vec<_>) = outputs.by_ref().take(run.len()).unzip();
            if let Some(scan) = run[0].filter(|_| run.len() >= SHORTEST_BUNDLE) {
                let name = format!("{BUNDLE_PREFIX}{}", relation.columns.len());
                let cells = columns.iter().filter_map(|column| column.cell).collect();
                self.add_virtual_column(scan, &name, ScanOutput::Bundle(cells));
                // It goes in the run's place, and not at the end of the list.
                self.lists[list].virtual_columns.pop();
                items = vec![(None, SelectItem::UnnamedExpr(syntax::column(None, &name)))];
                columns = vec![BoundColumn::opaque(name)];
            }
            self.lists[list].items.extend(items);
            relation.columns.extend(columns);
        }
    }

    /// The scan that can bundle a column: one from `*` that nothing has used or has to check.
    fn bundle_scan(&self, column: &BoundColumn) -> Option<usize> {
        let (scan, cell, slot) = (column.scan?, column.cell?, column.slot?);
        let table = &self.scans[scan].table;
        let unchanged = table.names()[cell] == *column.name && !self.slots[slot].demanded;
        let unchecked = !Role::Label.is_role_of(&column.name)
            && !table.data_type(cell).is_nested()
            && table.caveat(cell).is_none();
        (unchanged && unchecked).then_some(scan)
    }
}
