//! The manual's examples that python/tests/test_manual.py cannot check: results of SQL, and commands that train.

use crate::sql_files::run;

/// The language and the body of each block of code.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

#[test]
fn the_queries_of_the_reference_give_their_results() {
    for page in [include_str!("../../docs/sql.md"), include_str!("../../docs/sequences.md")] {
        let section = |(language, body): (&str, &str)| {
            let title = match (language, language.strip_prefix("csv ")) {
                (_, Some(table)) => format!("file {table}.csv"),
                ("sql", _) => "query".to_owned(),
                ("text", _) => "result".to_owned(),
                _ => return String::new(),
            };
            format!("\n== {title}\n{body}")
        };
        run(&blocks(page).map(section).collect::<String>());
    }
}

#[test]
#[cfg(feature = "torch")]
fn the_commands_that_train_run() {
    use std::path::Path;

    let folder = tempfile::tempdir().unwrap();
    let pages = [include_str!("../../README.md"), include_str!("../../docs/training.md")];
    let scripts: Vec<_> =
        pages.into_iter().flat_map(blocks).filter(|(_, body)| body.starts_with("colfeed train")).collect();
    assert_eq!(scripts.len(), 2);
    let commands: String = scripts.into_iter().map(|(_, body)| body).collect();
    let set_up = r#"PATH="$1:$PATH"; ln -s "$0/sql" sql; python3 "$0/examples/make_tables.py""#;
    let output = std::process::Command::new("sh")
        .args(["-ec", &format!("{set_up}\n{commands}"), env!("CARGO_MANIFEST_DIR")])
        .arg(Path::new(env!("CARGO_BIN_EXE_colfeed")).parent().unwrap())
        .current_dir(&folder)
        .env("COLFEED_CACHE_DIR", folder.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(std::fs::read_to_string(folder.path().join("predictions.csv")).unwrap().lines().count(), 2001);
}
