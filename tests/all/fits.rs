//! Fitting, saved fits, and the schema that they give a loader.

use colfeed::Fit;

use crate::support::{Folder, assert_has, counting, numbers, rows};

const SQL: &str =
    "SELECT standardize(tensor(a .. c)) AS x, vocab(s) AS v, tensor(* EXCLUDE (s, y)) AS raw FROM t";
const TABLE: &str = "a,b,c,s,y\n1,0.1,7,u,0\n2,0.7,7,w,1\n6,0.3,7,u,1\n";

fn with_fit(content: &str, sql: &str, fit: &Fit) -> Result<Vec<String>, String> {
    let folder = Folder::with(content);
    let query = folder.session().fit(Fit::from_json(&fit.to_json()).unwrap()).sql(sql);
    query.and_then(|query| query.collect()).map(|batches| rows(&batches)).map_err(|error| error.to_string())
}

#[test]
fn a_saved_fit_repeats_the_transform_on_reordered_columns() {
    let folder = Folder::with(TABLE);
    let query = folder.sql(SQL).unwrap();
    let trained = rows(&query.collect().unwrap());
    assert_eq!(with_fit("c,new,s,a,b\n7,9,w,2,0.7\n", SQL, &query.fit()), Ok(trained[1..2].to_vec()));
    let respelled = "SELECT STANDARDIZE(tensor(t.A, b, \"c\")), vocab(s), tensor(a .. c) FROM t";
    assert_eq!(with_fit(TABLE, respelled, &query.fit()), Ok(trained));
}

#[test]
fn a_fit_of_format_version_1_is_applied() {
    let fit = Fit::from_json(include_str!("../formats/fit-v1.json")).unwrap();
    let expected = Folder::with(TABLE).text(SQL);
    assert_eq!(with_fit("b,a,c,s\n0.3,6,7,u\n", SQL, &fit).unwrap(), [expected.lines().last().unwrap()]);
}

#[test]
fn a_fit_of_format_version_1_keeps_its_text_columns() {
    let fit = Fit::from_json(include_str!("../formats/fit-v1-text.json")).unwrap();
    assert_eq!(with_fit("z\n01\n", "SELECT vocab(z) FROM t", &fit).unwrap(), ["0"]);
}

#[test]
fn a_fit_of_format_version_2_is_applied() {
    let fit = Fit::from_json(include_str!("../formats/fit-v2.json")).unwrap();
    let sql = "SELECT n / 2, vocab(z), date_part('hour', at), gap IS NULL FROM t";
    let new_rows = "n,z,at,gap\n3,01,2024-03-01T22:00:00Z,NaN\n";
    assert_eq!(with_fit(new_rows, sql, &fit).unwrap(), ["1.5 | 0 | 6 | true"]);
}

#[test]
fn prediction_does_not_share_the_training_querys_cache() {
    let folder = Folder::with("a,y\n1,0\n2,\n");
    let sql = "SELECT tensor(a) AS features, y AS label FROM t WHERE y IS NOT NULL";
    let session = folder.session().fit(folder.sql(sql).unwrap().fit());
    let cached = |query: colfeed::Query| {
        let builder = query.loader().cache(colfeed::CacheMode::Disk).disk_cache(folder.cache());
        rows(&builder.build_arrow().unwrap().epoch().map(Result::unwrap).collect::<Vec<_>>())
    };
    assert_eq!(cached(session.sql(sql).unwrap()), ["[1.0] | 0"]);
    let predicted = folder.relative(&cached(session.sql_for_prediction(sql).unwrap()).join("\n"));
    assert_eq!(predicted, "t.csv | 2 | [1.0]\nt.csv | 3 | [2.0]");
}

#[test]
fn a_fit_that_does_not_match_is_refused() {
    let fit = Folder::with(TABLE).sql(SQL).unwrap().fit();
    for (content, sql, parts) in [
        ("a,c,s\n1,2,u\n", SQL, ["needs the column b", "a .. c"]),
        (TABLE, "SELECT minmax(tensor(a .. c)) FROM t", ["does not match", "the query has minmax("]),
        (TABLE, "SELECT standardize(tensor(a .. b)) FROM t", ["does not match", "\"b\", \"c\"))"]),
        (TABLE, "SELECT standardize(tensor(a .. c), scale => 'range') FROM t", ["does not match", "'range'"]),
    ] {
        assert_has(with_fit(content, sql, &fit).unwrap_err(), &parts);
    }
    let sql = "SELECT minmax(tensor(Col1 .. Col2)) FROM t";
    let fit = Folder::with("1,2,3\n4,5,6\n").sql(sql).unwrap().fit();
    assert_has(
        with_fit("2,3\n5,6\n", sql, &fit).unwrap_err(),
        &["made from 3 columns", "has 2 and no header"],
    );
    let newer = fit.to_json().replace("\"version\":3", "\"version\":9");
    assert_has(Fit::from_json(&newer).unwrap_err().to_string(), &["format version 9"]);
}

#[test]
fn neither_validation_rows_nor_threads_change_a_bit_of_a_fit() {
    let sql = "SELECT standardize(impute(tensor(x, id))), minmax(x), vocab(s), split FROM t";
    let fit = |valid: &str, threads| {
        let row = |id: u32| match id % 5 {
            0 => format!("{id},{valid},valid\n"),
            _ => format!("{id},{},w{},train\n", f64::from(id).sqrt(), id % 9),
        };
        let folder = Folder::with(format!("id,x,s,split\n{}", (1..60_000).map(row).collect::<String>()));
        folder.session().threads(threads).sql(sql).unwrap().fit().to_json()
    };
    assert_eq!(fit("0,w1", 1), fit("-123456789.123456789,something else", 6));
}

#[test]
fn the_schema_has_sources_and_vocabulary_sizes() {
    let sql = "SELECT history(tensor(a, b * 2) / 2, 2) OVER () AS x, tensor(vocab(s), hash_bucket(s, 50), c, dtype => 'int64') AS ids,
        one_hot(vocab(y), 2) AS label FROM t";
    let folder = Folder::with(TABLE);
    let schema = folder.loader(sql).build_arrow().unwrap().schema();
    assert_eq!(
        (&schema[0].shape[..], schema[0].sources.join(" ")),
        (&[2, 2][..], "a[-1] b[-1] a b".to_owned())
    );
    let sizes = |at: usize| {
        schema[at]
            .vocabularies
            .iter()
            .map(|ids| (ids.elements.clone(), ids.size, ids.values.join(" ")))
            .collect::<Vec<_>>()
    };
    assert_eq!(sizes(1), [(0..1, 3, "u w".to_owned()), (1..2, 50, String::new())]);
    assert_eq!(
        (sizes(2), schema[2].sources.join(" ")),
        (vec![(0..2, 2, "0 1".to_owned())], "y=0 y=1".to_owned())
    );
}

#[test]
fn a_cache_belongs_to_one_fit() {
    let (folder, sql) = (Folder::with("a\n0\n5\n10\n"), "SELECT minmax(a) FROM t");
    let wider = Folder::with("a\n0\n20\n").sql(sql).unwrap().fit();
    for (session, expected) in
        [(folder.session(), [0.0, 0.5, 1.0]), (folder.session().fit(wider), [0.0, 0.25, 0.5])]
    {
        let builder =
            session.sql(sql).unwrap().loader().cache(colfeed::CacheMode::Disk).disk_cache(folder.cache());
        assert_eq!(
            numbers(builder.build_arrow().unwrap().epoch().next().unwrap().unwrap().column(0)),
            expected
        );
    }
}

#[test]
fn history_crosses_batches_under_a_memory_limit() {
    let folder = Folder::with(counting(120_000));
    let sql = "SELECT history(tensor(id), 3) OVER (PARTITION BY b ORDER BY -a DESC) AS h FROM t QUALIFY h IS NOT NULL";
    let batches = folder.session().memory_limit(2 << 20).sql(sql).unwrap().collect().unwrap();
    let values: Vec<f64> = batches.iter().flat_map(|batch| numbers(batch.column(0))).collect();
    assert_eq!(values.len(), 3 * (120_000 - 2 * 7));
    assert!(values.chunks(3).all(|row| row[1] == row[0] + 7.0 && row[2] == row[0] + 14.0));
}

#[test]
fn the_command_line_saves_and_uses_a_fit() {
    let folder = Folder::with("a\n0\n10\n");
    folder.write("new.csv", "a\n5\n");
    let run = |file: &str, flags: [&str; 2]| {
        folder.run(
            &[
                &[
                    "query",
                    "SELECT minmax(a) AS m FROM d",
                    "--format",
                    "csv",
                    "--table",
                    &format!("d={file}"),
                ][..],
                &flags,
            ]
            .concat(),
        )
    };
    assert_eq!(run("t.csv", ["--save-fit", "fit.json"]).out, "m\n0.0\n1.0\n");
    assert_eq!(run("new.csv", ["--fit", "fit.json"]).out, "m\n0.5\n");
    folder.write("other.json", "{}");
    assert_has(run("t.csv", ["--save-fit", "other.json"]).err, &["is not a saved fit"]);
}

#[test]
fn text_stays_text_in_a_file_where_it_looks_like_numbers() {
    let folder = Folder::with("z\n01\n1A\nB\n");
    for sql in ["SELECT vocab(z), hash_bucket(z, 1000) FROM t", "SELECT hash_bucket(z .. z, 1000) FROM t"] {
        let query = folder.sql(sql).unwrap();
        assert_eq!(with_fit("z\n01\n", sql, &query.fit()).unwrap(), rows(&query.collect().unwrap())[..1]);
    }
}

#[test]
fn one_of_two_like_calls_cannot_be_told_from_the_other() {
    let folder = Folder::with(TABLE);
    let fit =
        folder.sql("SELECT minmax(a) FROM t UNION ALL SELECT minmax(a) FROM t WHERE a > 1").unwrap().fit();
    assert_has(
        with_fit(TABLE, "SELECT minmax(a) FROM t", &fit).unwrap_err(),
        &["2 calls", "the query has 1"],
    );
}

#[test]
fn prediction_skips_the_filters_that_only_training_needs() {
    let scored = |sql: &str, new_rows: &str| {
        let fit = Folder::with("id,a,y\n1,5,0\n2,6,1\n").sql(sql).unwrap().fit();
        let folder = Folder::with(new_rows);
        let batches = folder.session().fit(fit).sql_for_prediction(sql).unwrap().collect().unwrap();
        (
            batches.iter().flat_map(|batch| numbers(batch.column(1))).collect::<Vec<_>>(),
            folder.warnings().concat(),
        )
    };
    let past_labels = "SELECT tensor(a, lag(y) OVER (ORDER BY id), fill => 0) AS features, y AS label FROM t WHERE y IS NOT NULL AND a > 0";
    assert_eq!(scored(past_labels, "id,a,y\n1,0,1\n2,5,1\n3,6,\n"), (vec![3.0, 4.0], String::new()));
    let by_split = "SELECT tensor(a) AS features, y AS label, split FROM (SELECT *, split(id) AS split FROM t) WHERE split = 'none'";
    assert_eq!(scored(by_split, "id,a\n1,5\n"), (vec![2.0], String::new()));
    let (lines, warnings) = scored("SELECT tensor(a) AS features, y AS label FROM t WHERE y < a", "a\n5\n");
    assert_eq!(
        (&lines[..], &*warnings),
        (&[2.0][..], "a filter on y was skipped, because the input has no such column")
    );
}
