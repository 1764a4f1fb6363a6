//! Parquet export.

use colfeed::Dtype;

use crate::support::{Folder, assert_has, counting};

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
