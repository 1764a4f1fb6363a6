//! Input past a stated limit, and files that change.

use std::fs::File;
use std::io::Write;

use crate::support::{Folder, assert_has, counting};

#[test]
fn an_unclosed_quote_in_a_huge_file_is_refused_at_the_row_limit() {
    let folder = Folder::with("a,b\n1,x\n2,\"y\n");
    // A sparse file: the rest reads as zeros, and takes no disk.
    File::options().write(true).open(folder.path("t.csv")).unwrap().set_len(10 << 30).unwrap();
    assert_has(folder.error("SELECT count(*) FROM t"), &["t.csv, line", "limit of 256 MiB a row"]);
}

#[test]
fn a_row_of_many_megabytes_is_read() {
    let folder = Folder::with(format!("a,b\n1,\"{}\"\n2,z\n", "x\n".repeat(3 << 20)));
    assert_eq!(folder.text("SELECT a, length(b) AS n FROM t"), "a | n\n1 | 6291456\n2 | 1");
}

#[test]
fn too_many_columns_are_refused() {
    let long_row = "1,".repeat(1_100_000);
    for content in [format!("{long_row}\n"), format!("{}{long_row}\n", counting(100_000))] {
        assert_has(Folder::with(content).error("SELECT count(*) FROM t"), &["limit of 1000000 columns"]);
    }
}

#[test]
fn deep_sql_runs_up_to_the_limit_and_is_refused_past_it() {
    let folder = Folder::with("a\n1\n");
    let nested =
        |depth: usize| format!("SELECT a FROM {}t{}", "(SELECT * FROM ".repeat(depth), ")".repeat(depth));
    let chain = |terms: usize| format!("SELECT {} AS s FROM t", vec!["a"; terms].join(" + "));
    assert_eq!(folder.text(&nested(60)), "a\n1");
    assert_eq!(folder.text(&chain(300)), "s\n300");
    assert_has(folder.error(&nested(10_000)), &["limit of 64 brackets"]);
    for terms in [3_000, 1_000_000] {
        assert_has(folder.error(&chain(terms)), &["limit of 2000 operators"]);
    }
    assert_has(
        folder.error(&vec!["SELECT 1, 2"; 5_000].join(" UNION ALL ")),
        &["limit of 1000 set operations"],
    );
    let doubling: String = (0..40)
        .map(|at| format!(", v{} AS (SELECT * FROM v{at} UNION ALL SELECT * FROM v{at})", at + 1))
        .collect();
    assert_has(
        folder.error(&format!("WITH v0 AS (SELECT * FROM t){doubling} SELECT * FROM v40")),
        &["limit of 500 times"],
    );
}

#[test]
fn sql_that_would_plan_for_minutes_is_simplified_or_refused() {
    let folder = Folder::with("a,b\n1,\n");
    let select = |expr: String| format!("SELECT {expr} AS r FROM t");
    let nested =
        |depth, form: &str| select((0..depth).fold("b".to_owned(), |inner, _| form.replace("{}", &inner)));
    let excepts = |count: usize| format!("SELECT a AS r FROM t{}", " EXCEPT SELECT 2".repeat(count));
    assert_eq!(folder.text(&select(format!("0.5{}", " + a - a + a".repeat(666)))), "r\n666.5");
    assert_eq!(folder.text(&nested(60, "coalesce({}, a)")), "r\n1.0");
    // More joins lie above each other here than a task has budget to yield in.
    assert_eq!(folder.text(&excepts(200)), "r\n1");
    for (sql, limit) in [
        (excepts(999), "limit of 200 INTERSECT and EXCEPT"),
        (nested(20, "coalesce({} + 1, a)"), "limit of 8"),
        (nested(20, "CASE WHEN {} > 1 THEN a END"), "limit of 8"),
        (select(format!("a{}", " / a".repeat(1999))), "limit of 500 operators"),
        (select(format!("tensor(a){}", " + a".repeat(1990))), "limit of 100 operators on a tensor"),
    ] {
        assert_has(folder.error(&sql), &[limit]);
    }
}

#[test]
fn a_file_that_changes_during_a_read_is_an_error() {
    let changes: [fn(File); 2] =
        [|file| file.set_len(1000).unwrap(), |mut file| file.write_all(b"1,2,3\n").unwrap()];
    for change in changes {
        let folder = Folder::with(counting(600_000));
        let query = folder.session().threads(1).sql("SELECT id FROM t").unwrap();
        let mut loader = query.loader().prefetch_bytes(1).build_arrow().unwrap();
        let mut epoch = loader.epoch();
        epoch.next().unwrap().unwrap();
        change(File::options().append(true).open(folder.path("t.csv")).unwrap());
        assert_has(epoch.last().unwrap().unwrap_err().to_string(), &["t.csv", "changed"]);
    }
}

#[test]
fn an_empty_or_binary_file_is_a_clear_error() {
    assert_has(Folder::with("\n\n").error("SELECT * FROM t"), &["t.csv: the file is empty"]);
    assert_has(
        Folder::with(b"PK\x03\x04\x14\x00\x06\x00\xff\xfe").error("SELECT * FROM t"),
        &["t.csv, line 1", "is not UTF-8"],
    );
}
