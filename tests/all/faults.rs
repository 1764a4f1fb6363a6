//! Faults that users of other loaders have reported.

use colfeed::arrow::array::AsArray;
use colfeed::arrow::datatypes::{DataType, Float32Type};

use crate::support::{Folder, assert_has, numbers, wide};

fn late(rows: usize, last: &str) -> Folder {
    Folder::with(format!("x\n{}{last}\n", "2\n".repeat(rows)))
}

/// More than the sample that types are guessed from.
const PAST_THE_SAMPLE: usize = 600_000;

#[test]
fn a_decimal_after_twenty_million_integers_reaches_a_tensor() {
    let folder = late(20_000_000, "0.25");
    let last = folder.sql("SELECT tensor(x) FROM t").unwrap().batches().last().unwrap().unwrap();
    assert_eq!(numbers(last.column(0)).last(), Some(&0.25));
}

#[test]
fn a_late_decimal_widens_an_aggregate_and_an_export() {
    let folder = late(PAST_THE_SAMPLE, "0.25");
    assert_eq!(folder.text("SELECT min(x) AS m, sum(x) AS s FROM t"), "m | s\n0.25 | 1200000.25");
    folder.sql("SELECT x FROM t").unwrap().export(folder.path("out.parquet")).write().unwrap();
    assert_eq!(folder.text("SELECT min(x) AS m, count(*) AS n FROM out"), "m | n\n0.25 | 600001");
}

#[test]
fn a_late_decimal_stops_a_stream_that_has_handed_out_integers() {
    let folder = late(PAST_THE_SAMPLE, "0.25");
    let query = folder.sql("SELECT x FROM t").unwrap();
    let mut batches: Vec<_> = query.batches().collect();
    let error = batches.pop().unwrap().unwrap_err();
    assert_has(error.to_string(), &["t.csv, line 600002, column x: '0.25'", "types => {'x': 'DOUBLE'}"]);
    assert!(error.can_restart());
    assert_eq!(batches[0].as_ref().unwrap().column(0).data_type(), &DataType::Int64);
    assert_eq!(query.schema().field(0).data_type(), &DataType::Float64);
}

#[test]
fn a_late_decimal_that_changes_nothing_handed_out_lets_a_stream_go_on() {
    let folder = late(PAST_THE_SAMPLE, "0.25");
    let rows = |sql| {
        folder.sql(sql).unwrap().batches().map(|batch| Ok(batch?.num_rows())).sum::<colfeed::Result<usize>>()
    };
    assert_eq!(rows("SELECT tensor(x) FROM t WHERE x > 0").unwrap(), PAST_THE_SAMPLE + 1);
    // Integer division would have given other values to the rows that are out.
    assert!(rows("SELECT CAST(x / 4 AS DOUBLE) FROM t").is_err());
}

#[test]
fn other_late_cells_never_give_a_wrong_value() {
    let folder = late(PAST_THE_SAMPLE, "oops");
    assert_has(folder.error("SELECT sum(x) FROM t"), &["line 600002, column x: 'oops' is not a number"]);
    assert_has(folder.error("SELECT max(x) FROM t"), &["line 600002, column x: 'oops' is not a number"]);
    assert_eq!(folder.text("SELECT count(DISTINCT x) AS n FROM t"), "n\n2");

    let body = "1,,2024-01-01,1,1\n".repeat(70_000);
    let folder = Folder::with(format!("k,blank,day,p,q\n{body}2,text,2024-01-01 12:00:00,1.5,2.5\n"));
    let expected = "blank | day | p | q\ntext | 2024-01-01T12:00:00 | 1.5 | 2.5";
    assert_eq!(folder.text("SELECT * EXCLUDE (k) FROM t WHERE k = 2"), expected);
}

#[test]
fn null_spellings_keep_a_column_numeric() {
    let folder = Folder::with("w,y\n1.5,0\nNA,1\n?,0\n4,1");
    for source in ["t", "read_csv(t, nulls => ['NA', '?'])"] {
        assert_eq!(folder.text(&format!("SELECT w FROM {source}")), "w\n1.5\nNULL\nNULL\n4.0");
    }
}

#[test]
fn a_null_never_becomes_a_number() {
    let folder = Folder::with("a,y\n0,1\n,0\n6,1\n");
    folder.sql("SELECT * FROM t").unwrap().export(folder.path("p.parquet")).write().unwrap();
    for (table, place) in [("t", "t.csv, line 3, column a"), ("p", "p.parquet, line 2, column a")] {
        assert_eq!(folder.text(&format!("SELECT tensor(a) AS x FROM {table}")), "x\n[0.0]\n[NaN]\n[6.0]");
        assert_has(folder.warnings().concat(), &["1 missing cell", place]);
        let query = folder.sql(&format!("SELECT a AS label FROM {table}")).unwrap();
        let error = query.loader().build_arrow().unwrap().epoch().next().unwrap().unwrap_err();
        assert_has(error.to_string(), &[place, "missing"]);
    }
}

#[test]
fn ids_are_exact_in_int64_and_warned_of_in_float32() {
    let folder = Folder::with("id\n16777216\n16777217\n");
    assert_eq!(folder.text("SELECT tensor(id, dtype => 'int64') AS x FROM t"), "x\n[16777216]\n[16777217]");
    assert!(folder.warnings().is_empty());
    for sql in ["SELECT tensor(id) FROM t", "SELECT tensor(id + 0) FROM t"] {
        folder.text(sql);
        assert_has(folder.warnings().concat(), &["t.csv, line 3", "dtype => 'int64'"]);
    }
}

#[test]
fn a_cell_is_rounded_once() {
    let folder = Folder::with("x\n1.0000000596046447753906250001\n");
    let batches = folder.sql("SELECT tensor(x) FROM t").unwrap().collect().unwrap();
    let values = batches[0].column(0).as_fixed_size_list().values().clone();
    assert_eq!(values.as_primitive::<Float32Type>().value(0).to_bits(), 0x3f80_0001);
}

#[test]
fn quoted_newlines_survive_a_parallel_scan() {
    let folder = Folder::with(format!("n,s\n{}", "1,\"p\n9,q\"\n".repeat(500_000)));
    let sql = "SELECT count(*) AS c, sum(n) AS s, max(_line) AS l, count(DISTINCT s) AS d FROM t";
    assert_eq!(folder.text(sql), "c | s | l | d\n500000 | 500000 | 1000000 | 1");
}

#[test]
fn small_faults_of_layout() {
    let cases = [
        ("\u{feff}y,a\n1,2\n", "y | a\n1 | 2"),
        ("p,q,y\n10,20,1,\n30,40,0,\n", "p | q | y\n10 | 20 | 1\n30 | 40 | 0"),
        ("f,f,f_1,y\n1,2,3,0\n", "f | f_2 | f_1 | y\n1 | 2 | 3 | 0"),
        (",f,y\n0,0.7,0\n1,0.2,0\n", "Col1 | f | y\n0 | 0.7 | 0\n1 | 0.2 | 0"),
        ("a,b,y\n1,2,0\n3,4,1", "a | b | y\n1 | 2 | 0\n3 | 4 | 1"),
        ("a,y\r8,0\r9,1\r", "a | y\n8 | 0\n9 | 1"),
        ("  1.5   20  0 \n 12.5  3  1\n", "Col1 | Col2 | Col3\n1.5 | 20 | 0\n12.5 | 3 | 1"),
        ("1.5, 20, 0\n12.5, 3, 1\n", "Col1 | Col2 | Col3\n1.5 | 20 | 0\n12.5 | 3 | 1"),
        ("Price,T,t\n9,300,1\n", "Price | T | t\n9 | 300 | 1"),
    ];
    for (content, expected) in cases {
        let folder = Folder::with(content);
        assert_eq!(folder.text("SELECT * FROM t"), expected, "{content:?}");
        assert_eq!(folder.warnings(), [""; 0], "{content:?}");
    }
}

#[test]
fn files_are_matched_by_column_name() {
    let folder = Folder::new();
    folder.write("d/2.csv", "y,f\n1,70\n");
    folder.write("d/1.csv", "f,y\n50,0\n");
    assert_eq!(
        folder.text("SELECT f, tensor(f .. y) AS x FROM './d/*.csv'"),
        "f | x\n50 | [50.0, 0.0]\n70 | [70.0, 1.0]"
    );
}

#[test]
fn a_cut_off_last_row_is_an_error() {
    assert_has(
        Folder::with("a,b,y\n1,2,0\n3,4").error("SELECT a FROM t"),
        &["t.csv, line 3, column y", "'3,4'"],
    );
}

#[test]
fn a_header_among_the_rows_is_left_out() {
    for repeat in ["a,y", "\u{feff}a,y", "\"a\",\"y\""] {
        let folder = Folder::with(format!("a,y\n1,0\n{repeat}\n2,1\n"));
        assert_eq!(folder.text("SELECT a + y AS s FROM t"), "s\n1\n3");
        assert_has(folder.warnings().concat(), &["1 repeated header", "line 3"]);
    }
}

#[test]
fn blank_lines_are_no_rows() {
    let folder = Folder::with("\na,y\n1,0\n\n2,1\n\n");
    assert_eq!(folder.text("SELECT count(*) AS n FROM t"), "n\n2");
    let mut loader = folder.sql("SELECT a FROM t").unwrap().loader().batch_size(1).build_arrow().unwrap();
    assert_eq!(loader.epoch().count(), 2);
}

/// The benchmark times this. Here, the plan shows that DataFusion sees none of the columns.
#[test]
fn the_plan_does_not_grow_with_the_number_of_columns() {
    let sql = "WITH c AS (SELECT * FROM t WHERE Col1 >= 0) SELECT tensor(*) AS x FROM c";
    let plan_size = |columns: usize| {
        let folder = Folder::with(wide(3, columns, |row, column| row + column));
        let batches = folder.sql(sql).unwrap().collect().unwrap();
        assert_eq!(numbers(batches.last().unwrap().column(0)).last(), Some(&(columns as f64 + 2.0)));
        folder.text(&format!("EXPLAIN {sql}")).replace(char::is_numeric, "").len()
    };
    assert_eq!(plan_size(1_000), plan_size(200_000));
}

#[test]
fn of_a_bad_cell_and_a_short_row_the_earlier_is_named() {
    let sql = "SELECT a FROM read_csv(t, header => true, types => {'a': 'BIGINT'})";
    for (first, second, cause) in [("x,1", "1", "'x' is not"), ("1", "x,1", "expected 2 cells")] {
        let folder = Folder::with(format!("a,b\n1,1\n{first}\n1,1\n{second}\n1,1\n"));
        assert_has(folder.error(sql), &["line 3", cause]);
    }
}
