//! Writes a query that trains as it stands: it guesses the label, and makes features of the other columns.

use colfeed_common::{as_sql, counted, is_named_like_id, listed, sql_list, sql_text};
use colfeed_csv::Caveat;

use super::values::ValueCounts;
use super::{ColumnFacts, Inspection, span};

/// Names that people give to the column to be learned, whatever it is about.
const LABEL_NAMES: [&str; 4] = ["label", "labels", "target", "y"];
/// Names of things that are usually predicted. One of these may also be a feature beside a better name.
const OUTCOME_NAMES: &str = "class outcome response result survived survival died churn churned exited attrition \
    default fraud isfraud spam diagnosis disease species variety sentiment emotion click clicked income salary quality rating";
/// Columns with few values that describe a row, and are seldom what is predicted.
const DESCRIPTION_NAMES: &str = "year month day weekday hour season sex gender fold split set usage";
/// A column with up to this many values may be classes.
const MAX_CLASSES: usize = 30;
/// A category gets an element for at most this many of its values.
const MAX_CATEGORY_VALUES: usize = 100;
/// In fewer rows, integers can count up by chance, and a category can have a value for each row.
const MIN_ROWS_TO_JUDGE: u64 = 8;

/// The name in lower case, without spaces and punctuation.
fn simplified(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

fn is_among(words: &str, name: &str) -> bool {
    let name = simplified(name);
    words.split(' ').any(|word| word == name)
}

/// 0 for the likeliest names of a label, 1 for those that are likely, and `None` for any other.
pub(super) fn label_rank(name: &str) -> Option<u8> {
    match LABEL_NAMES.contains(&&*simplified(name)) {
        true => Some(0),
        false => is_among(OUTCOME_NAMES, name).then_some(1),
    }
}

/// What the query can make of a column.
#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Number,
    Vector,
    Category,
    Id,
    /// Free text, dates and whatever else needs a decision of the user's.
    Other,
}

fn treatment(column: &ColumnFacts, rows: u64) -> Treatment {
    let values = column.values.as_ref();
    let is_row_number = |values: &ValueCounts| {
        column.data_type.is_integer() && !values.has_jumps && rows >= MIN_ROWS_TO_JUDGE
    };
    if !column.is_usable || column.missing == rows && rows > 0 {
        Treatment::Other
    } else if let Some(length) = values.and_then(|values| values.vector_length) {
        if length.is_some_and(|length| length > 0) { Treatment::Vector } else { Treatment::Other }
    } else if is_named_like_id(&column.name)
        || column.name == "Unnamed: 0"
        || values.is_some_and(is_row_number)
    {
        Treatment::Id
    } else if column.is_number() {
        Treatment::Number
    } else if column.is_text() && matches!(column.caveat, None | Some(Caveat::TruthWords)) {
        let repeats = |values: &ValueCounts| {
            values.distinct().is_some_and(|distinct| {
                distinct > 0 && (2 * distinct as u64 <= values.rows || rows < MIN_ROWS_TO_JUDGE)
            })
        };
        if values.is_some_and(repeats) { Treatment::Category } else { Treatment::Other }
    } else {
        Treatment::Other
    }
}

/// Whether the column has a few values, of which no one is nearly all. The corner pixel of an image has few too.
fn could_be_classes(column: &ColumnFacts) -> bool {
    column.values.as_ref().is_some_and(|values| {
        let commonest = values.counts.values().copied().max().unwrap_or(0);
        values
            .distinct()
            .is_some_and(|distinct| (2..=MAX_CLASSES).contains(&distinct) && distinct < values.rows as usize)
            && (column.is_text() || 10 * commonest < 9 * values.rows)
            && !column.data_type.is_floating()
            && !is_among(DESCRIPTION_NAMES, &column.name)
    })
}

/// The label's position, and the words that say why it was chosen.
fn guess_label(columns: &[ColumnFacts], treatments: &[Treatment]) -> Option<(usize, &'static str)> {
    let is_candidate = |at: &usize| matches!(treatments[*at], Treatment::Number | Treatment::Category);
    let candidates: Vec<usize> = (0..columns.len()).filter(is_candidate).collect();
    let has_column = |name: &str| columns.iter().any(|column| column.name.eq_ignore_ascii_case(name));
    let rank = |at: usize| {
        let is_coordinate = columns[at].name.eq_ignore_ascii_case("y") && has_column("x") && has_column("z");
        let rank =
            label_rank(&columns[at].name).filter(|_| !is_coordinate && treatments[at] != Treatment::Other)?;
        // An outcome that is an amount, such as an income, is a feature unless it comes last.
        (rank == 0 || could_be_classes(&columns[at]) || candidates.last() == Some(&at)).then_some((rank, at))
    };
    if let Some((_, named)) =
        (0..columns.len()).filter(|at| treatments[*at] != Treatment::Vector).filter_map(rank).min()
    {
        return Some((named, "its name"));
    }
    let (first, last) = (*candidates.first()?, *candidates.last()?);
    // Measurements that end in a fraction are more often predicted than the category that they start with.
    let first_is_likely = could_be_classes(&columns[first]) && !columns[last].data_type.is_floating();
    Some(match (could_be_classes(&columns[last]), first_is_likely) {
        (true, _) => (last, "its few values and its place at the end"),
        (false, true) => (first, "its few values and its place at the start"),
        (false, false) => (last, "its place at the end"),
    })
}

pub(super) struct StarterQuery {
    pub sql: String,
    /// Sentences that say what was guessed and what was left out.
    pub notes: Vec<String>,
}

impl StarterQuery {
    pub fn of(inspection: &Inspection) -> Self {
        let Inspection { source, columns, rows, complete, .. } = inspection;
        let from = format!("FROM {}", sql_text(source));
        let mut treatments: Vec<Treatment> = columns.iter().map(|column| treatment(column, *rows)).collect();
        let label = guess_label(columns, &treatments);
        let label_at = label.map(|(at, _)| at);
        if let Some(at) = label_at {
            treatments[at] = Treatment::Other;
        }
        let those = |wanted: Treatment| -> Vec<usize> {
            (0..columns.len()).filter(|at| treatments[*at] == wanted && Some(*at) != label_at).collect()
        };
        // One row can be neither scaled nor split.
        let can_fit = *rows > 1;
        let numbers = those(Treatment::Number);
        let runs = numbers
            .chunk_by(|left, right| left + 1 == *right)
            .map(|run| span(&columns[run[0]..=run[run.len() - 1]]));
        let vectors = those(Treatment::Vector).into_iter().map(|at| as_sql(&columns[at].name));
        let numbers = runs.chain(vectors).collect::<Vec<_>>().join(", ");
        let numbers = match can_fit {
            _ if numbers.is_empty() => None,
            true => Some(format!("standardize(impute(tensor({numbers})))")),
            false => Some(format!("tensor({numbers})")),
        };
        let categories: Vec<String> =
            those(Treatment::Category).into_iter().map(|at| one_hot(&columns[at], *complete)).collect();
        let features = match (numbers, categories.is_empty()) {
            (numbers, true) => numbers,
            (numbers, false) => {
                Some(format!("tensor({})", Vec::from_iter(numbers.into_iter().chain(categories)).join(", ")))
            }
        };
        let (Some(features), Some((label, reason))) = (features, label) else {
            let note = "There is nothing to train on as it stands: that takes a label, and numbers or categories beside it.";
            return Self { sql: format!("SELECT * {from}"), notes: vec![note.to_owned()] };
        };

        let label = &columns[label];
        let mut sql = format!("SELECT {features} AS features, {} AS label", label_sql(label, *complete));
        if can_fit {
            sql += ", split(_line, train => 0.8, valid => 0.2) AS split";
        }
        sql += &format!(" {from}");
        if label.missing > 0 || label.values.as_ref().is_some_and(|values| values.missing_text.is_some()) {
            sql += &format!(" WHERE {} IS NOT NULL", with_gaps_as_null(label));
        }
        let values =
            label.values.as_ref().and_then(ValueCounts::distinct).filter(|distinct| *distinct <= MAX_CLASSES);
        let values = values
            .map(|distinct| format!(" It has {}.", counted(distinct as u64, "value")))
            .unwrap_or_default();
        let mut notes = vec![format!("The label is a guess: {}, for {reason}.{values}", as_sql(&label.name))];
        for (left_out, heading) in [
            (Treatment::Id, "Left out as ids"),
            (Treatment::Other, "Left out as neither numbers nor categories"),
        ] {
            let names: Vec<String> =
                those(left_out).into_iter().map(|at| as_sql(&columns[at].name)).collect();
            if !names.is_empty() {
                notes.push(format!("{heading}: {}.", listed(&names)));
            }
        }
        Self { sql, notes }
    }
}

/// The column, with NULL for any text that spells a missing value.
fn with_gaps_as_null(column: &ColumnFacts) -> String {
    let name = as_sql(&column.name);
    let spelling = column.values.as_ref().and_then(|values| values.missing_text);
    spelling.map_or_else(|| name.clone(), |spelling| format!("nullif({name}, {})", sql_text(spelling)))
}

/// The last element is for gaps, and for values that the training rows lack.
fn one_hot(column: &ColumnFacts, is_complete: bool) -> String {
    let distinct = column.values.as_ref().map_or(0, |values| values.counts.len());
    let size = distinct.min(MAX_CATEGORY_VALUES);
    let limit = if is_complete && size == distinct { String::new() } else { format!(", max_size => {size}") };
    format!("one_hot(vocab({}{limit}), {})", with_gaps_as_null(column), size + 1)
}

fn label_sql(column: &ColumnFacts, is_complete: bool) -> String {
    let Some(values) = column.values.as_ref().filter(|_| column.is_text()) else {
        // Training takes an integer for a class. Many classes are numbered without gaps, unlike prices.
        let is_amount = |values: &ValueCounts| {
            let distinct = values.counts.len();
            let is_class = |value: &String| value.parse::<usize>().is_ok_and(|class| class <= distinct);
            values.has_many || distinct > MAX_CLASSES && !values.counts.keys().all(is_class)
        };
        return match column.data_type.is_integer() && column.values.as_ref().is_some_and(is_amount) {
            true => format!("CAST({} AS DOUBLE)", as_sql(&column.name)),
            false => as_sql(&column.name),
        };
    };
    let mut classes: Vec<&String> = values.counts.keys().collect();
    classes.sort();
    // A fitted vocabulary would refuse a rare class that the split has kept out of the training rows.
    let has_rare_class = values.counts.values().any(|count| *count < 10);
    match is_complete && has_rare_class && classes.iter().all(|class| !class.contains(char::is_control)) {
        true => format!("vocab({}, values => {})", with_gaps_as_null(column), sql_list(classes)),
        false => format!("vocab({})", with_gaps_as_null(column)),
    }
}
