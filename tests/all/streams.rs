//! Plans and runs: fusion, repeatable order, and use from async code.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use futures::TryStreamExt;

use crate::support::{Folder, assert_has, counting, ids, numbers, wide};

#[test]
fn the_range_stays_in_the_scan() {
    let folder = Folder::with(wide(3, 1623, |row, column| row * column));
    let select = "SELECT tensor(Col4 .. Col1620) AS features, Col29 AS label FROM";
    for sql in [
        format!("EXPLAIN {select} t"),
        format!("EXPLAIN {select} t WHERE Col2 > 0 LIMIT 5"),
        format!("EXPLAIN WITH c AS (SELECT * FROM t WHERE Col2 > 0) {select} (SELECT * FROM c LIMIT 9)"),
        format!("CREATE VIEW v AS SELECT *, Col1 + 1 AS more FROM t; EXPLAIN {select} v WHERE Col2 > 0"),
    ] {
        let plan = folder.text(&sql);
        let parsed = if sql.contains("WHERE") { "columns=[Col2, Col29]" } else { "columns=[Col29]" };
        assert_has(&plan, &["fused=[tensor(Col4 .. Col1620) float32[1617]]", parsed]);
    }
}

#[test]
fn unused_columns_are_not_parsed() {
    let folder = Folder::with(b"a,b\n1,\xff\n2,x\n");
    assert_eq!(folder.text("SELECT a FROM (SELECT * FROM read_csv(t, types => {'b': 'DATE'}))"), "a\n1\n2");
}

#[test]
fn the_fused_scan_agrees_with_the_packing_function() {
    let cell = |row: usize, column: usize| match (row * 31 + column * 17) % 23 {
        0 => String::new(),
        n => format!("{}", (row * n) as f64 / 8.0 - column as f64),
    };
    let folder = Folder::with(wide(500, 40, cell));
    let values = |from: &str| {
        let sql = format!("SELECT tensor(Col2 .. Col39 EXCLUDE (Col7), fill => -7) FROM {from}");
        let batches = folder.sql(&sql).unwrap().collect().unwrap();
        let fused = folder.text(&format!("EXPLAIN {sql}")).contains("fused=");
        (fused, batches.iter().flat_map(|batch| numbers(batch.column(0))).collect::<Vec<_>>())
    };
    let (fused, unfused) = (values("t"), values("(SELECT * FROM t UNION ALL SELECT * FROM t WHERE false)"));
    assert_eq!((fused.0, unfused.0, fused.1.len()), (true, false, 500 * 37));
    assert_eq!(fused.1, unfused.1);
}

#[test]
fn values_and_order_do_not_depend_on_threads_or_batch_size() {
    let folder = Folder::with(counting(120_000));
    for sql in [
        "SELECT id FROM t WHERE b > 2 UNION ALL SELECT a FROM t WHERE b = 0",
        "SELECT tensor(sum(sqrt(a) / 3), dtype => 'float64') FROM t GROUP BY id % 1000",
        "SELECT l.id FROM t l JOIN t r ON l.a = r.id",
        "SELECT id FROM t ORDER BY b LIMIT 50000",
    ] {
        let run = |threads, batch_size| {
            let query = folder.session().threads(threads).sql(sql).unwrap();
            let mut loader = query.loader().batch_size(batch_size).build_arrow().unwrap();
            loader.epoch().flat_map(|batch| numbers(batch.unwrap().column(0))).collect::<Vec<_>>()
        };
        assert!(run(1, 1000) == run(7, 333), "{sql}");
    }
    let batches =
        folder.session().threads(7).sql("SELECT id FROM t WHERE b <> 3").unwrap().collect().unwrap();
    assert!(batches.iter().flat_map(ids).eq((0..120_000).filter(|id| id % 7 != 3)));
}

#[test]
fn a_sort_spills_under_a_memory_limit() {
    let folder = Folder::with(counting(300_000));
    let query =
        folder.session().memory_limit(4 << 20).sql("SELECT id, tensor(a, b) FROM t ORDER BY a DESC").unwrap();
    assert!(query.collect().unwrap().iter().flat_map(ids).eq((0..300_000).rev()));
}

#[tokio::test]
async fn everything_works_inside_a_callers_runtime() {
    let folder = Folder::with(counting(10));
    let query = folder.sql("SELECT id FROM t").unwrap();
    let streamed: Vec<_> = query.stream().try_collect().await.unwrap();
    assert!(streamed.iter().flat_map(ids).eq(0..10));
    assert_eq!(query.loader().batch_size(4).build_arrow().unwrap().epoch().count(), 3);
}

#[test]
fn dropping_a_run_stops_a_query_that_would_never_end() {
    let folder = Folder::with(counting(10));
    let endless = "SELECT id FROM t UNION ALL SELECT sum(value) FROM generate_series(1, 9000000000000000000)";
    // The thread that runs a query holds its warning handler, so the channel closes when that thread ends.
    let (held_by_the_query, closed) = mpsc::channel::<String>();
    let session =
        folder.session().on_warning(move |warning| drop(held_by_the_query.send(warning.to_owned())));
    let mut loader = session.sql(endless).unwrap().loader().batch_size(10).build_arrow().unwrap();
    assert_eq!(loader.epoch().next().unwrap().unwrap().num_rows(), 10);
    drop((loader, session));
    assert_eq!(closed.recv_timeout(Duration::from_secs(60)), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn a_wide_result_keeps_its_columns() {
    let folder = Folder::with(wide(2, 3000, |row, column| row * column));
    let sql = "SELECT k, * EXCLUDE (k, Col9) FROM (VALUES (1), (5)) v(k) LEFT JOIN t ON Col1 = k ORDER BY Col7 DESC";
    let columns = || (1..=3000).filter(|column| *column != 9);
    let names: String = columns().map(|column| format!(" | Col{column}")).collect();
    let cells: String = columns().map(|column| format!(" | {column}")).collect();
    assert_eq!(folder.text(sql), format!("k{names}\n5{}\n1{cells}", " | NULL".repeat(2999)));

    let folder = Folder::with(wide(2, 100, |row, column| row * column));
    let batch = folder
        .sql("SELECT * FROM t")
        .unwrap()
        .loader()
        .build_arrow()
        .unwrap()
        .epoch()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!((batch.num_columns(), numbers(batch.column(99))), (100, vec![0.0, 100.0]));
}
