//! Parquet export.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;

use colfeed::{Dtype, Export, Shuffle};
use parquet::file::metadata::ParquetMetaDataReader;

use crate::support::{Folder, Ran, assert_has, counting, epoch_ids, ids, numbers, wide};

#[test]
fn tensors_keep_their_values_shape_and_dtype() {
    let folder = Folder::with(counting(1000));
    let sql = "SELECT tensor(a, b, shape => [2, 1], dtype => 'int32') AS x, tensor(b, dtype => 'float16') AS h, id FROM t";
    assert_eq!(folder.sql(sql).unwrap().export(folder.path("out.parquet")).write().unwrap(), 1000);
    assert_eq!(folder.text("SELECT * FROM out"), folder.text(sql));
    let schema = folder.sql("SELECT * FROM out").unwrap().loader().build_arrow().unwrap().schema();
    assert_eq!((schema[0].dtype, &schema[0].shape[..]), (Some(Dtype::Int32), &[2, 1][..]));
    assert_eq!(schema[1].dtype, Some(Dtype::Float16));
}

#[test]
fn a_file_of_format_version_1_opens() {
    let folder = Folder::new();
    folder.write("old.parquet", include_bytes!("../formats/export-v1.parquet"));
    assert_eq!(folder.text("SELECT * FROM old"), "features | label\n[1.0, 2.5, 3.0, 4.0] | 7");
    assert_eq!(
        folder.sql("SELECT * FROM old").unwrap().loader().build_arrow().unwrap().schema()[0].shape,
        [2, 2]
    );
}

#[test]
fn nothing_is_lost() {
    let folder = Folder::with(counting(100_000) + "cut\n");
    let old = folder.write("out.parquet", "old");
    let query = folder.sql("SELECT * FROM t").unwrap();
    assert_has(query.export(&old).write().unwrap_err().to_string(), &["exists", "--overwrite"]);
    assert_has(query.export(&old).overwrite(true).write().unwrap_err().to_string(), &["line 100002"]);
    assert_has(
        query.export(folder.path("t.csv")).overwrite(true).write().unwrap_err().to_string(),
        &["its own input"],
    );
    assert_eq!(std::fs::read_to_string(&old).unwrap(), "old");
    assert_eq!(folder.names(), ["out.parquet", "t.csv"]);

    folder.sql("SELECT 1 AS one WHERE false").unwrap().export(&old).overwrite(true).write().unwrap();
    assert_eq!(folder.text("SELECT * FROM out"), "one");
}

fn rows_in(folder: &Folder, output: &str) -> String {
    folder.text(&format!("SELECT _file, count(*) AS n FROM './{output}' GROUP BY _file ORDER BY _file"))
}

#[test]
fn row_groups_are_capped_and_come_back_in_order_at_any_thread_count() {
    let folder = Folder::with(wide(3000, 1000, |row, column| row * 1000 + column));
    let sql = "SELECT tensor(*, dtype => 'float64') AS x, Col1 FROM t";
    for threads in [1, 3] {
        let query = folder.session().threads(threads).sql(sql).unwrap();
        query.export(folder.path(&format!("out{threads}.parquet"))).write().unwrap();
    }
    let bytes = |name| std::fs::read(folder.path(name)).unwrap();
    assert!(bytes("out1.parquet") == bytes("out3.parquet"));
    let footer =
        ParquetMetaDataReader::new().parse_and_finish(&File::open(folder.path("out1.parquet")).unwrap());
    assert_eq!(
        footer.unwrap().row_groups().iter().map(|group| group.num_rows()).collect::<Vec<_>>(),
        [1047, 1047, 906]
    );
    let batches = folder.sql("SELECT x FROM out1").unwrap().collect().unwrap();
    let values = batches.iter().flat_map(|batch| numbers(batch.column(0)));
    assert!(values.eq((1..=3_000_000).map(f64::from)));
}

#[test]
fn nulls_and_every_dtype_survive_both_layouts_and_a_shuffle() {
    let folder = Folder::with(counting(300));
    for dtype in ["float32", "float64", "float16", "int64", "int32", "uint8"] {
        let sql = format!(
            "SELECT id, nullif(b, 3) AS gap, tensor(b, id % 5, dtype => '{dtype}') AS x,
                    history(tensor(b, dtype => '{dtype}'), 2) OVER (ORDER BY id) AS past,
                    arrow_cast('n' || b, 'Dictionary(Int32, Utf8)') AS name FROM t"
        );
        let export = || folder.sql(&sql).unwrap().export(folder.path("out.parquet")).overwrite(true);
        export().write().unwrap();
        assert_eq!(folder.text("SELECT * FROM out"), folder.text(&sql));
        export().flat(true).write().unwrap();
        let first_rows = folder.text("SELECT * FROM out LIMIT 2").replace(".0", "");
        assert_has(first_rows, &["0 | 0 | 0 | 0 | NULL | NULL | n0\n1 | 1 | 1 | 1 | 0 | 1 | n1"]);
        folder.run(&["export", &sql, "--table=t=t.csv", "-o", "out.parquet", "--overwrite", "--shuffle"]);
        assert_ne!(folder.text("SELECT * FROM out"), folder.text(&sql));
        assert_eq!(folder.text("SELECT * FROM out ORDER BY id"), folder.text(&sql));
    }
}

#[test]
fn flat_columns_have_their_sources_names() {
    let folder = Folder::with(counting(2));
    let query = folder.sql("SELECT tensor(id .. b) AS x, tensor(a) * 2 AS twice, b + 1 AS b FROM t").unwrap();
    query.export(folder.path("out.parquet")).flat(true).write().unwrap();
    assert_eq!(
        folder.text("SELECT * FROM out WHERE id = 1"),
        "id | a | b_1 | a_1 | b\n1.0 | 2.0 | 1.0 | 4.0 | 2"
    );
}

#[test]
fn shards_differ_by_at_most_one_row_and_keep_the_order() {
    let folder = Folder::with(counting(100_000));
    for (filter, shards) in [("b > 0", 7), ("id < 2", 4), ("id < 0", 2), ("random() < 0.5", 3)] {
        let sql = format!("SELECT id FROM t WHERE {filter}");
        let shards_flag = format!("--shards={shards}");
        assert_eq!(
            folder.run(&["export", &sql, "--table=t=t.csv", "-o", "out", "--overwrite", &shards_flag]).status,
            Some(0)
        );
        assert_eq!(std::fs::read_dir(folder.path("out")).unwrap().count(), shards);
        let shard = |at: usize| {
            let batches =
                folder.sql(&format!("SELECT id FROM './out/part-{at:05}.parquet'")).unwrap().collect();
            batches.unwrap().iter().flat_map(ids).collect::<Vec<u64>>()
        };
        let shards: Vec<_> = (0..shards).map(shard).collect();
        assert!(shards.iter().all(|shard| shards[0].len() - shard.len() <= 1), "{filter}");
        assert!(shards.concat().is_sorted());
        if !filter.contains("random") {
            assert_eq!(folder.text("SELECT id FROM out"), folder.text(&sql));
        }
    }
}

#[test]
fn each_split_has_a_folder_inside_the_export() {
    let folder = Folder::with("id,split\n0,train\n1,../up\n2,train\n3,\n4,_x\n5,train\n");
    let query = folder.sql("SELECT * FROM t").unwrap();
    query.export(folder.path("out")).by_split(true).shards(2).write().unwrap();
    let expected = [
        "_file | n",
        "out/%2E%2E%2Fup/part-00000.parquet | 1",
        "out/%5Fx/part-00000.parquet | 1",
        "out/(null)/part-00000.parquet | 1",
        "out/train/part-00000.parquet | 2",
        "out/train/part-00001.parquet | 1",
    ];
    assert_eq!(rows_in(&folder, "out"), expected.join("\n"));

    let refusal =
        |sql| folder.sql(sql).unwrap().export(folder.path("no")).by_split(true).write().unwrap_err();
    assert_has(refusal("SELECT id FROM t").to_string(), &["no column named split"]);
    assert_has(refusal("SELECT value AS split FROM range(100)").to_string(), &["over 32 values"]);
}

#[test]
fn a_shuffled_split_has_the_order_of_its_loader() {
    let folder = Folder::with(counting(500));
    let sql = "SELECT id, split(id, train => 0.6, valid => 0.4) AS split FROM t";
    folder.run(&[
        "export",
        sql,
        "--table=t=t.csv",
        "-o",
        "out",
        "--by-split",
        "--shuffle",
        "--seed=5",
        "--shards=3",
    ]);
    for split in ["train", "valid"] {
        let mut exported = folder.loader(&format!("SELECT id FROM './out/{split}'")).build_arrow().unwrap();
        let mut loader =
            folder.loader(sql).split(split).shuffle(Shuffle::Global).seed(5).build_arrow().unwrap();
        assert_eq!(epoch_ids(&mut exported), epoch_ids(&mut loader));
    }
}

#[test]
fn a_folder_is_replaced_only_if_it_is_an_export_and_only_by_a_whole_one() {
    let folder = Folder::with(counting(100_000) + "cut\n");
    let export = |sql| folder.sql(sql).unwrap().export(folder.path("out")).shards(1);
    let refusal = |export: Export| export.write().unwrap_err().to_string();
    std::fs::create_dir(folder.path("out")).unwrap();
    export("SELECT 1 AS id").shards(3).write().unwrap();
    assert_has(refusal(export("SELECT 2 AS id")), &["exists", "--overwrite"]);
    assert_has(refusal(export("SELECT id FROM t").overwrite(true)), &["line 100002"]);
    assert_has(refusal(export("SELECT id FROM './out/*0.parquet'").overwrite(true)), &["its own input"]);
    assert_has(refusal(export("SELECT 2 AS id").shards(0)), &["from 1 to 100000"]);
    let notes = folder.write("out/notes.txt", "mine");
    assert_has(refusal(export("SELECT 2 AS id").overwrite(true)), &["notes.txt", "no part of an export"]);
    std::fs::remove_file(notes).unwrap();
    assert_eq!(folder.text("SELECT id FROM out"), "id\n1");

    export("SELECT 2 AS id").overwrite(true).write().unwrap();
    assert_eq!(std::fs::read_dir(folder.path("out")).unwrap().count(), 1);
    assert_eq!(folder.text("SELECT id FROM out"), "id\n2");
    assert_eq!(folder.names(), ["out", "t.csv"]);
}

#[test]
fn a_late_decimal_widens_every_shard() {
    let folder = Folder::with("x\n".to_owned() + &"2\n".repeat(1_000_000) + "0.25\n");
    folder.sql("SELECT x FROM t").unwrap().export(folder.path("out")).shards(3).write().unwrap();
    assert_eq!(folder.text("SELECT arrow_typeof(x) AS t FROM './out/*0.parquet' LIMIT 1"), "t\nFloat64");
    assert_eq!(folder.text("SELECT count(*) AS n, min(x) AS least FROM out"), "n | least\n1000001 | 0.25");
}

#[test]
fn no_spelling_of_an_input_is_replaced_and_no_other_tools_folder() {
    let folder = Folder::with(counting(3));
    folder.write("q.sql", "SELECT 1");
    folder.write("lake/year=2020/part-00000.parquet", "theirs");
    let url = format!("file://{}", folder.path("t.csv").display());
    for (query, output, cause) in [
        ("SELECT id FROM 't.csv'", &*url, "its own input"),
        ("SELECT id FROM '-'", "t.csv", "its own input"),
        ("q.sql", "./q.sql", "its own query"),
        ("SELECT 1", "new/", "is a folder"),
    ] {
        let mut command = folder.command(&["export", query, "-o", output, "--overwrite"]);
        let ran = Ran::from(command.stdin(File::open(folder.path("t.csv")).unwrap()).output().unwrap());
        assert_has(ran.err, &[cause]);
    }
    assert_has(
        folder.run(&["export", "SELECT 1", "-o", "lake", "--shards=1", "--overwrite"]).err,
        &["year=2020"],
    );
    assert_eq!(std::fs::read_to_string(folder.path("t.csv")).unwrap(), counting(3));
}

#[test]
fn a_private_output_stays_private() {
    let folder = Folder::new();
    let path = folder.write("out.parquet", "old");
    std::fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    folder.sql("SELECT 1").unwrap().export(&path).overwrite(true).write().unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
