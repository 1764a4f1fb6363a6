//! `hash_bucket` in the scan, against the same function on columns.

use proptest::prelude::*;

use crate::support::{Folder, assert_has, seeded};

/// The scan hashes only plain columns, so this goes through the function.
const ON_COLUMNS: &str = "hash_bucket(a || '', c || '', b || '', 1000003)";
const IN_THE_SCAN: &str = "hash_bucket(a, c, b, 1000003)";

#[track_caller]
fn assert_same_ids(folder: &Folder, from: &str) {
    let [on_columns, in_the_scan] =
        [ON_COLUMNS, IN_THE_SCAN].map(|ids| format!("SELECT {ids} AS ids FROM {from}"));
    assert!(!folder.text(&format!("EXPLAIN {on_columns}")).contains("fused"));
    assert_has(folder.text(&format!("EXPLAIN {in_the_scan}")), &["fused=[hash_bucket(a .. b) int64[3]]"]);
    assert_eq!(folder.text(&in_the_scan), folder.text(&on_columns));
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_cell_has_the_same_id(
        rows in prop::collection::vec(
            prop::array::uniform3("[a-f0-9!]{0,20}|[a-z]{100,300}|NA|-|[éa]{1,3}| ?[a-z]{0,3}\t?| ?\"([a ,\n]|\"\"){0,4}\" ?"),
            0..60,
        ),
        line_end in "\n|\r\n",
    ) {
        let body: String = rows.iter().map(|row| format!("1,{}{line_end}", row.join(","))).collect();
        let folder = Folder::with(format!("id,a,b,c\n0,x,y,z\n{body}"));
        for options in ["", ", nulls => ['-']", ", types => {'a': 'VARCHAR'}"] {
            assert_same_ids(&folder, &format!("read_csv('./t.csv', header => true{options})"));
        }
    }
}

#[test]
fn ids_follow_their_rows_through_filters_joins_and_files() {
    let folder = Folder::with("id,a,b,c\n1,red,x,p\n2,,y,q\n3,blue,x,\n");
    folder.write("u.csv", "c,id,b,a\nr,4,z,green\n");
    folder.write("keys.tsv", "key\tn\n3\t1\n9\t2\n1\t3\n");
    folder.write("ragged.txt", "id,a,b,c\n1,red,x,p\n2,short\n3,blue,y,q\n");
    folder.write("latin.txt", b"id a b c\n1  caf\xe9 x p\n2 \"a b\"  y q \n");
    for from in [
        "t WHERE id > 1",
        "keys LEFT JOIN t ON key = id ORDER BY n",
        "(SELECT * FROM t LIMIT 2)",
        "'./*.csv'",
        "keys FULL JOIN t ON key = id ORDER BY n, id",
        "read_csv('./ragged.txt', on_bad_row => 'skip')",
        "read_csv('./latin.txt', encoding => 'windows-1252', delim => ' ')",
    ] {
        assert_same_ids(&folder, from);
    }
}

#[test]
fn numbers_and_other_sizes_can_stand_beside_hashed_text() {
    let folder = Folder::with("a,b,n\nred,x,7.0\n,y,1e1\n");
    let ids = |wrap: &str| {
        let parts = format!("hash_bucket(a{wrap}, 10), hash_bucket(b{wrap}, 1000), hash_bucket(n, 1000), n");
        ["int64", "float32"]
            .map(|dtype| folder.text(&format!("SELECT tensor({parts}, dtype => '{dtype}') AS x FROM t")))
    };
    assert_eq!(ids(""), ids(" || ''"));
    let spelled =
        folder.text("SELECT hash_bucket(a || '', CAST(CAST(n AS BIGINT) AS VARCHAR), 99) AS x FROM t");
    assert_eq!(folder.text("SELECT hash_bucket(a, n, 99) AS x FROM t"), spelled);
}

#[test]
fn a_cell_that_is_not_utf8_is_named() {
    let folder = Folder::with(b"id,a,b,c\n1,x,y,z\n2,x,caf\xe9,z\n");
    assert_has(folder.error(&format!("SELECT {IN_THE_SCAN} FROM t")), &["line 3", "column b", "not UTF-8"]);
}

#[test]
fn a_late_text_makes_a_column_hashed_as_it_is_written() {
    let folder = Folder::with(format!("id,a,b,c\n{}2,A7,y,z\n", "1,007,y,z\n".repeat(150_000)));
    let ids = |ids: &str, from: &str| {
        folder.text(&format!("SELECT DISTINCT x FROM (SELECT {ids} AS x FROM {from})"))
    };
    assert_eq!(ids(IN_THE_SCAN, "t"), ids(ON_COLUMNS, "read_csv('./t.csv', types => {'a': 'VARCHAR'})"));
}
