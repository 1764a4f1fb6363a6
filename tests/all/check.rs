//! `check` finds each kind of leak, and raises no false alarm.

use colfeed::{Finding, Severity};

use crate::support::{Folder, assert_has};

/// `y` is a class; `copy` and `line` give it away; `close` rises steadily; `u` and `v` are noise.
fn table() -> Folder {
    let row = |at: u32| {
        let (y, gap) = (at * at % 7 % 2, if at.is_multiple_of(3) { at.to_string() } else { String::new() });
        format!(
            "{at},{},{},{y},{y},{},{},4,{gap}\n",
            at * 37 % 101,
            at * at % 89,
            3.5 - 0.1 * f64::from(y),
            100 + 2 * at
        )
    };
    Folder::with(format!(",u,v,y,copy,line,close,four,gap\n{}", (0..60).map(row).collect::<String>()))
}

/// Each finding but the notes, as its kind and columns.
fn findings(sql: &str) -> Vec<String> {
    let all = table().sql(sql).unwrap().check().unwrap();
    let brief = |finding: &Finding| {
        assert!(!finding.fix.is_empty());
        format!("{:?} {} {}", finding.severity, finding.kind, finding.columns.join(","))
    };
    all.iter().filter(|finding| finding.severity != Severity::Note).map(brief).collect()
}

#[test]
fn leaks_in_the_plan() {
    let view = "CREATE VIEW w AS SELECT u, v, v > 40 AS big FROM t;
        WITH c AS (SELECT *, sqrt(v) AS root FROM w) SELECT standardize(tensor(u, root)) AS features, big AS label FROM c";
    assert_eq!(findings(view), ["Leak label_in_features v"]);
    for ahead in [
        "lead(v) OVER (ORDER BY Col1)",
        "avg(v) OVER (ORDER BY Col1 ROWS BETWEEN 1 PRECEDING AND 2 FOLLOWING)",
        "lag(v) OVER (ORDER BY Col1 DESC)",
    ] {
        assert_eq!(
            findings(&format!("SELECT tensor(u, {ahead}) AS features, y AS label FROM t")),
            ["Leak looks_ahead v"]
        );
    }
}

#[test]
fn leaks_and_bad_features_in_the_data() {
    let expected = [
        "Leak copies_label copy",
        "Leak linear_in_label line",
        "Warning row_number Col1",
        "Warning mostly_missing gap",
        "Warning constant four",
    ];
    let mut found =
        findings("SELECT tensor(* EXCLUDE (y, close, gap), ln(gap + 1)) AS features, y AS label FROM t");
    assert_eq!(found, expected);
    found = findings("SELECT standardize(tensor(u, copy)) AS features, one_hot(y, 2) AS label FROM t");
    assert_eq!(found, ["Leak linear_in_label copy"]);
    assert_eq!(findings("SELECT tensor(u) AS features, v = 0 AS label FROM t"), ["Warning label_balance v"]);
    assert_eq!(
        findings("SELECT tensor(u % 5) AS features, y AS label, split(Col1) AS split FROM t"),
        ["Warning row_in_two_splits u"]
    );
}

#[test]
fn a_forecast_is_no_leak() {
    let sql = |split: &str, more: &str| {
        format!(
            "SELECT history(tensor(close, u), 3) OVER (PARTITION BY Col1 % 2 ORDER BY Col1) AS features,
                lead(close) OVER (PARTITION BY Col1 % 2 ORDER BY Col1) AS label, {split} AS split FROM t {more}"
        )
    };
    let leaks_and_crossings = |sql: String| {
        findings(&sql).into_iter().filter(|found| !found.contains("row_number")).collect::<Vec<_>>()
    };
    let cut = "CASE WHEN Col1 < 40 THEN 'train' ELSE 'valid' END";
    assert_eq!(leaks_and_crossings(sql(cut, "")), ["Warning label_from_another_split close"]);
    assert_eq!(leaks_and_crossings(sql(cut, "QUALIFY label > 0 AND Col1 NOT IN (38, 39)")), [""; 0]);
    assert_eq!(
        leaks_and_crossings(sql("CASE WHEN Col1 < 38 THEN 'train' WHEN Col1 >= 40 THEN 'valid' END", "")),
        [""; 0]
    );
    assert_eq!(
        findings("SELECT tensor(u, avg(v) OVER (PARTITION BY Col1 % 5)) AS features, y AS label FROM t"),
        [""; 0]
    );
}

#[test]
fn plain_numeric_columns_are_features_too() {
    for (columns, expected) in [
        ("tensor(u) AS x, ln(1 + y) AS z, y AS label", "Leak label_in_features y"),
        ("vocab(y) AS c, y = 1 AS label", "Leak label_in_features y"),
        ("u, y, y AS label", "Leak label_in_features y"),
        ("u, line, y AS label", "Leak linear_in_label line"),
        ("tensor(u, y) AS x, y AS labels", "Leak label_in_features y"),
    ] {
        assert_eq!(findings(&format!("SELECT {columns} FROM t")), [expected], "{columns}");
    }
}

#[test]
fn what_is_only_passed_along_raises_no_alarm() {
    for columns in [
        "Col1, four, gap, tensor(u) AS x, y AS label",
        "Col1, tensor(u) AS x, Col1 % 2 AS label",
        "v AS user_id, tensor(u) AS x, v % 2 AS label",
        "tensor(u) AS x, y AS label, 1 + y AS weight",
    ] {
        assert_eq!(findings(&format!("SELECT {columns} FROM t")), [""; 0], "{columns}");
    }
    let repeated = "SELECT Col1, v, tensor(u % 5) AS features, y AS label, split(Col1) AS split FROM t";
    assert_eq!(findings(repeated), ["Warning row_in_two_splits u"]);
}

#[test]
fn it_says_when_there_is_no_label() {
    let found = table().sql("SELECT tensor(u, y) AS x, y AS target FROM t").unwrap().check().unwrap();
    assert_eq!(found.iter().map(|finding| finding.kind).collect::<Vec<_>>(), ["no_label"]);
}

#[test]
fn a_statistic_of_the_training_rows_takes_nothing_from_another_split() {
    let sql = |only: &str| {
        format!(
            "WITH days AS (SELECT *, CASE WHEN Col1 < 38 THEN 'train' WHEN Col1 >= 40 THEN 'valid' END AS split FROM t),
            centered AS (SELECT *, v - avg(v) {only} OVER (PARTITION BY Col1 % 2) AS z FROM days)
            SELECT history(tensor(z, u), 3) OVER w AS features, lead(z) OVER w AS label, split FROM centered
            WINDOW w AS (PARTITION BY Col1 % 2 ORDER BY Col1)"
        )
    };
    assert_eq!(findings(&sql("FILTER (WHERE split = 'train')")), [""; 0]);
    assert_eq!(findings(&sql("")), ["Leak label_in_features v", "Warning label_from_another_split v"]);
}

#[test]
fn the_command_fails_only_for_a_leak() {
    let folder = table();
    let leaky = folder.run(&["check", "SELECT tensor(u .. y) AS features, y AS label FROM 't.csv'"]);
    assert_eq!(leaky.status, Some(1));
    assert_has(leaky.out, &["leak: y feeds both label and features", "tensor(u .. y EXCLUDE (y))"]);
    let warned = folder
        .run(&["check", "SELECT tensor(u, four) AS features, y AS label FROM 't.csv'", "--json"])
        .json();
    assert_eq!(
        [&warned[0]["severity"], &warned[0]["columns"][0], &warned[1]["kind"]],
        ["warning", "four", "label_balance"]
    );
}
