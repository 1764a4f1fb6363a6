//! How a name that the user typed finds a column or a table.

use std::collections::{HashMap, HashSet};

/// The position of `typed` among `names`. An exact match wins. Failing that, an unquoted name matches in
/// any letter case, provided that only one name does.
pub fn find_name<'a>(
    typed: &str,
    quoted: bool,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Option<usize> {
    let exact = names.clone().position(|name| name == typed);
    if exact.is_some() || quoted {
        return exact;
    }
    let typed = typed.to_lowercase();
    let mut matches = names.enumerate().filter(|(_, name)| name.to_lowercase() == typed);
    let (position, _) = matches.next()?;
    let is_only_match = matches.next().is_none();
    is_only_match.then_some(position)
}

/// The end of a message about an unknown name: the closest one, or a few of those that exist.
pub fn suggestion<'a>(typed: &str, names: impl Iterator<Item = &'a str> + Clone) -> String {
    let lower = typed.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&lower, &name.to_lowercase());
    let near = names.clone().filter(|name| name.len().abs_diff(typed.len()) < 8);
    let closest = near.map(|name| (distance(name), name)).min_by_key(|(distance, _)| *distance);
    if let Some((_, name)) = closest.filter(|(distance, _)| *distance <= typed.len().div_ceil(3)) {
        return format!(". Did you mean {}?", as_sql(name));
    }
    let names: Vec<String> = names.map(as_sql).collect();
    match &names[..] {
        [] => String::new(),
        [first, second, .., last] if names.len() > 8 => {
            format!(". The names are {first}, {second}, ..., {last}")
        }
        all => format!(". The names are {}", all.join(", ")),
    }
}

/// The name as it has to be written in a query.
pub fn as_sql(name: &str) -> String {
    const RESERVED: &str = "all and array as between by case cast distinct else end except exclude \
        false from group having in interval is join like limit not null on or order select then \
        true union when where with user current_date current_time current_timestamp";
    let plain = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !RESERVED.split(' ').any(|word| word.eq_ignore_ascii_case(name));
    match plain {
        true => name.to_owned(),
        false => format!("\"{}\"", name.replace('"', "\"\"")),
    }
}

/// Whether a column's name says that it only identifies its row: `id`, `user_id`, `PassengerId`, `_line`.
pub fn is_named_like_id(name: &str) -> bool {
    let last_word = name.rsplit(['_', ' ', '.']).next().unwrap_or(name).to_lowercase();
    matches!(&*last_word, "id" | "idx" | "index" | "key")
        || name == "_line"
        || name.ends_with("Id")
        || name.ends_with("ID")
}

/// Makes a file's column names distinct. An empty name becomes `Col` and its position, counted from 1. A
/// repeated name gets the first suffix (`_1`, `_2`, ...) that gives a name which no other column has.
pub fn distinct_names(written: &[&str]) -> Vec<String> {
    let reserved: HashSet<&str> = written.iter().copied().collect();
    if reserved.len() == written.len() && !reserved.contains("") {
        return written.iter().map(|name| (*name).to_owned()).collect();
    }
    let mut taken = HashSet::with_capacity(written.len());
    let mut suffixes = HashMap::new();
    let mut names = Vec::with_capacity(written.len());
    for (position, &original) in written.iter().enumerate() {
        let base = match original {
            "" => format!("Col{}", position + 1),
            original => original.to_owned(),
        };
        let mut name = base.clone();
        // A made-up name must also avoid the written names of the columns that are still to come.
        while taken.contains(&name) || (name != original && reserved.contains(name.as_str())) {
            let suffix = suffixes.entry(base.clone()).or_insert(0);
            *suffix += 1;
            name = format!("{base}_{suffix}");
        }
        taken.insert(name.clone());
        names.push(name);
    }
    names
}
