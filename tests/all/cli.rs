//! The command line.

use crate::support::{Folder, assert_has, wide};

const WIDE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sql/wide.sql");
#[cfg(feature = "torch")]
const NO_LEAK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sql/wide_no_leak.sql");

/// Col29 is a class, and each other column is 1 for one class.
fn learnable() -> Folder {
    Folder::with(wide(
        250,
        1623,
        |row, column| if column == 29 { row % 3 } else { usize::from(row % 3 == column % 3) },
    ))
}

#[test]
fn query_prints_each_format() {
    let folder = Folder::with("a,s\n1,\"x,y\"\n,\n2,\n,z\n");
    let print =
        |format| folder.run(&["query", "SELECT tensor(a, 2) AS x, s FROM 't.csv'", "--format", format]);
    assert_eq!(print("csv").out, "x,s\n\"[1.0, 2.0]\",\"x,y\"\n\"[2.0, 2.0]\",\n\"[NaN, 2.0]\",z\n");
    let jsonl = print("jsonl");
    assert_eq!(
        jsonl.out,
        "{\"x\":[1.0,2.0],\"s\":\"x,y\"}\n{\"x\":[2.0,2.0],\"s\":null}\n{\"x\":[null,2.0],\"s\":\"z\"}\n"
    );
    assert_has(jsonl.err, &["warning: 1 missing cell"]);
    assert_has(print("table").out, &["| [2.0, 2.0] | NULL |"]);
    assert_eq!(
        folder.run(&["query", "-- none\nSELECT a FROM 't.csv' LIMIT 0", "--format", "csv"]).out,
        "a\n"
    );
}

#[test]
fn failures_exit_with_1_and_bad_usage_with_2() {
    let folder = learnable();
    let typo = folder.run(&["query", "SELECT Col29x FROM 't.csv'"]);
    assert_eq!(
        (typo.status, &*typo.out, &*typo.err),
        (Some(1), "", "error: there is no column Col29x. Did you mean Col29?\n")
    );
    let absent = folder.run(&["query", "absent.sql"]);
    assert_eq!(absent.status, Some(1));
    assert_has(absent.err, &["absent.sql: No such file"]);
    for args in [
        &["query"][..],
        &["query", "--tabel"],
        &["bench", WIDE, "--batch-size", "0"],
        &["query", WIDE, "--table", "data"],
    ] {
        assert_eq!(folder.run(args).status, Some(2), "{args:?}");
    }
}

#[test]
fn bench_reports_each_epoch_and_the_leak() {
    let ran =
        learnable().run(&["bench", WIDE, "--table", "data=t.csv", "--epochs", "2", "--checksum", "--json"]);
    let cell =
        |row: usize, column: usize| if column == 29 { row % 3 } else { usize::from(row % 3 == column % 3) };
    let checksum: usize = (0..250).flat_map(|row| (4..=1620).map(move |column| cell(row, column))).sum();
    let lines = ran.json();
    assert_eq!(lines.len(), 2);
    for (line, epoch) in lines.iter().zip(1..) {
        assert_eq!([&line["epoch"], &line["rows"], &line["batches"]], [epoch, 250, 3]);
        assert_eq!(line["checksum"], checksum as f64);
        assert!(line["first_batch_seconds"].as_f64().unwrap() <= line["seconds"].as_f64().unwrap());
    }
    assert_eq!(ran.err.lines().count(), 1);
    assert_has(ran.err, &["tensor(Col4 .. Col1620 EXCLUDE (Col29))"]);
}

#[test]
fn inspect_folds_a_wide_table_and_gives_a_query_that_runs() {
    let folder = Folder::with(wide(5, 1623, |row, column| match (row, column) {
        (_, 2) => "text",
        (1, 700) => "",
        (3, 900) => "oops",
        _ => "7",
    }));
    let out = folder.run(&["inspect", "t.csv"]).out;
    assert!(out.lines().count() < 25, "{out}");
    assert_has(
        &out,
        &[
            "delimiter comma",
            "1623 columns, 5 rows",
            "Col3 .. Col899 (897)",
            "on line 5, 'oops' is not a number",
        ],
    );
    assert_eq!(folder.run(&["query", out.lines().last().unwrap(), "--format", "jsonl"]).json().len(), 5);
}

#[test]
fn the_query_that_inspect_suggests_trains_as_it_stands() {
    let row = |id: usize| {
        let (age, city) = (["31", "", "58", "NA", "17"][id % 5], ["Oslo", "Lima", "NA"][id % 3]);
        let bought = if id == 7 { "" } else { ["yes", "no"][usize::from(city == "Lima")] };
        format!("{id},person {id},{age},{city},{bought}\n")
    };
    let folder =
        Folder::with("id,name,age,city,bought\n".to_owned() + &(0..600).map(row).collect::<String>());
    let out = folder.run(&["inspect", "t.csv"]).out;
    assert_has(&out, &["The label is a guess: bought", "Left out as ids: id.", "categories: name."]);
    let trained = folder.run(&["train", out.lines().last().unwrap(), "--json", "--lr", "0.03"]);
    assert_eq!(trained.json().last().unwrap()["valid_accuracy"], 1.0);
    assert!(!trained.err.contains("warning"), "{}", trained.err);
}

#[test]
fn export_writes_one_file() {
    let folder = learnable();
    assert_eq!(folder.run(&["export", WIDE, "--table", "data=t.csv", "-o", "out.parquet"]).status, Some(0));
    assert_eq!(
        folder.text("SELECT count(*) AS n, max(array_length(features)) AS w FROM out"),
        "n | w\n250 | 1617"
    );
}

#[cfg(feature = "torch")]
#[test]
fn both_models_learn() {
    let folder = learnable();
    for (model, task) in [("linear", "auto"), ("mlp", "auto"), ("mlp", "regression")] {
        let common = [
            "--table",
            "data=t.csv",
            "--batch-size",
            "10",
            "--shuffle-window",
            "100",
            "--epochs",
            "4",
            "--json",
        ];
        let ran = folder.run(&[&["train", NO_LEAK, "--model", model, "--task", task][..], &common].concat());
        let losses: Vec<f64> = ran.json().iter().map(|line| line["train_loss"].as_f64().unwrap()).collect();
        assert!(losses.len() == 4 && losses[3] < losses[0] / 5.0, "{model}: {losses:?}");
        assert_has(&ran.err, &[if task == "auto" { "classification into 3 classes" } else { "regression" }]);
        assert!(!ran.err.contains("leak"));
    }
}
