//! `colfeed cache`, which lists or clears the disk cache of parsed tables.

use std::io::{self, Write};

use indicatif::{HumanBytes, HumanDuration};

use super::{CommandResult, note};
use crate::{CacheEntry, DiskCache};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each entry, from the one that was used longest ago
    List,
    /// Remove every entry that is not in use
    Clear,
}

pub fn run(command: &Command) -> CommandResult {
    let cache = DiskCache::from_env()?;
    match command {
        Command::List => {
            let entries = cache.list()?;
            for entry in &entries {
                writeln!(io::stdout(), "{}", describe(entry))?;
            }
            note(format_args!("{} in {}", total(&entries), cache.folder().display()));
        }
        Command::Clear => {
            note(format_args!("removed {}", total(&cache.clear()?)));
            let kept = cache.list()?;
            if !kept.is_empty() {
                note(format_args!("kept {}, in use", total(&kept)));
            }
        }
    }
    Ok(())
}

fn total(entries: &[CacheEntry]) -> String {
    let noun = if entries.len() == 1 { "entry" } else { "entries" };
    format!("{} {noun} ({})", entries.len(), HumanBytes(entries.iter().map(|entry| entry.bytes).sum()))
}

fn describe(entry: &CacheEntry) -> String {
    let key = entry.path.file_stem().unwrap_or_default().to_string_lossy();
    let used = match entry.in_use {
        true => "in use".to_owned(),
        false => format!("used {} ago", HumanDuration(entry.last_used.elapsed().unwrap_or_default())),
    };
    let contents = entry.contents.as_ref().map_or("unreadable".to_owned(), |(rows, query)| {
        format!(
            "{rows} rows  {}",
            query.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(100).collect::<String>()
        )
    });
    format!("{key:.12}  {:>10}  {used}  {contents}", HumanBytes(entry.bytes).to_string())
}
