//! Each kind of source gives the same table.

use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;

use colfeed::arrow::array::{ArrayRef, Float32Array, Int32Array, ListArray, RecordBatch};
use colfeed::arrow::datatypes::Float64Type;
use colfeed::arrow::ipc::writer::{FileWriter, StreamWriter};
use parquet::arrow::ArrowWriter;

use crate::support::{Folder, Ran, assert_has, rows};

const CSV: &[u8] = b"a,b\n1,0.5\n2,1.5\n";
const PACKED: &str = "x\n[1.0, 0.5]\n[2.0, 1.5]";

fn batch() -> RecordBatch {
    let a: ArrayRef = Arc::new(Int32Array::from(vec![1, 2]));
    RecordBatch::try_from_iter([("a", a), ("b", Arc::new(Float32Array::from(vec![0.5, 1.5])))]).unwrap()
}

fn parquet(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_format_reads_and_a_cut_off_file_does_not() {
    let mut bzip = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip.write_all(CSV).unwrap();
    let mut file = FileWriter::try_new(Vec::new(), &batch().schema()).unwrap();
    file.write(&batch()).unwrap();
    let mut stream = StreamWriter::try_new(Vec::new(), &batch().schema()).unwrap();
    stream.write(&batch()).unwrap();
    for (name, content) in [
        ("t.CSV.GZ", [gzip(&CSV[..7]), gzip(&CSV[7..])].concat()),
        ("t.csv.zst", zstd::encode_all(CSV, 1).unwrap()),
        ("t.csv.Bz2", bzip.finish().unwrap()),
        ("t.tsv.xz", liblzma::encode_all(CSV, 1).unwrap()),
        ("t.PARQUET", parquet(&batch())),
        ("t.feather", file.into_inner().unwrap()),
        ("t.arrow", stream.into_inner().unwrap()),
    ] {
        let folder = Folder::new();
        folder.write(name, &content);
        assert_eq!(folder.text("SELECT tensor(a .. b) AS x FROM t"), PACKED, "{name}");
        assert_eq!(folder.text("SELECT count(*) AS n, max(_file) AS f FROM t"), format!("n | f\n2 | {name}"));
        folder.write(name, &content[..content.len() - 12]);
        assert_has(folder.error("SELECT * FROM t"), &[name]);
    }
}

#[test]
fn batches_in_memory() {
    let session = colfeed::Session::new().batches("m", batch().schema(), vec![batch(), batch().slice(1, 1)]);
    let result = session.sql("SELECT _line, tensor(*) FROM m WHERE A > 1").unwrap().collect().unwrap();
    assert_eq!(rows(&result), ["2 | [2.0, 1.5]", "3 | [2.0, 1.5]"]);
}

#[test]
fn parquet_lists_become_tensors() {
    let lists = [Some(vec![Some(1.0), Some(2.0)]), None, Some(vec![Some(3.0), None])];
    let column: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Float64Type, _, _>(lists));
    let folder = Folder::new();
    folder.write("p.parquet", parquet(&RecordBatch::try_from_iter([("v", column)]).unwrap()));
    assert_eq!(
        folder.text("SELECT tensor(v, fill => 0) * 2 AS x FROM p"),
        "x\n[2.0, 4.0]\n[0.0, 0.0]\n[6.0, 0.0]"
    );
    let mut loader = folder.sql("SELECT v FROM p").unwrap().loader().build_arrow().unwrap();
    assert_eq!(loader.schema()[0].shape, [2]);
    let batches: Vec<_> = loader.epoch().map(Result::unwrap).collect();
    assert_eq!(rows(&batches), ["[1.0, 2.0]", "[NaN, NaN]", "[3.0, NaN]"]);
    assert_has(folder.warnings().concat(), &["3 missing cells", "p.parquet, line 2, column v[1]"]);
}

#[test]
fn parquet_files_are_matched_by_name_and_widened() {
    let folder = Folder::new();
    folder.write("d/1.parquet", parquet(&batch()));
    let swapped =
        RecordBatch::try_from_iter([("b", batch().column(0).clone()), ("a", batch().column(1).clone())]);
    folder.write("d/2.parquet", parquet(&swapped.unwrap()));
    assert_eq!(folder.text("SELECT a FROM d"), "a\n1.0\n2.0\n0.5\n1.5");
}

#[test]
fn a_folder_is_read_in_order_of_name() {
    let folder = Folder::new();
    for part in (0..12).rev() {
        let content = if part == 11 { "b;a\n0;11,5\n".to_owned() } else { format!("a,b\n{part},0\n") };
        folder.write(&format!("d[1]/part-{part:02}.csv"), content);
    }
    for (name, content) in
        [("_SUCCESS", ""), (".hidden.csv", "z\n1\n"), ("empty.csv", ""), ("README.md", "# data")]
    {
        folder.write(&format!("d[1]/{name}"), content);
    }
    let expected: Vec<String> = (0..11).map(|part| format!("{part}.0")).chain(["11.5".to_owned()]).collect();
    assert_eq!(folder.text("SELECT a FROM './d[1]'"), format!("a\n{}", expected.join("\n")));
    assert_has(folder.warnings().concat(), &["left out 1 file", "README.md"]);

    folder.write("d[1]/part-99.csv", "a,c\n1,2\n");
    assert_has(folder.error("SELECT a FROM './d[1]'"), &["has a column b", "part-99.csv does not"]);
    assert_has(folder.error("SELECT * FROM './none/*.csv'"), &["no file matches"]);
}

#[test]
fn standard_input_can_be_read_more_than_once() {
    let folder = Folder::new();
    let mut command = folder.command(&[
        "query",
        "SELECT a FROM t UNION ALL SELECT a FROM '-'",
        "--table",
        "t=-",
        "--format",
        "csv",
    ]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(CSV).unwrap();
    assert_eq!(Ran::from(child.wait_with_output().unwrap()).out, "a\n1\n2\n1\n2\n");
}

#[test]
fn names_and_paths_stay_text() {
    let folder = Folder::new();
    let path = folder.write("it's; -- a \"file\".csv", "\"x\"\"); DROP\",select\n1,2\n");
    let starter = folder.session().inspect(&path).unwrap().query();
    assert_eq!(folder.text(&starter), "features | label\n[1.0] | 2");
}
