//! Each query in sql/, on a small table of the right form. The wide ones are run by `cli`.

use colfeed::arrow::array::RecordBatch;
use colfeed::{Column, Severity};

use crate::support::{Folder, numbers, rows, wide};

/// The schema and one batch of all the rows. No query may warn, or have a leak.
fn run(sql: &str, files: &[(&str, String)]) -> (Vec<Column>, RecordBatch) {
    let folder = Folder::new();
    files.iter().for_each(|(name, content)| drop(folder.write(name, content)));
    let query = folder.sql(sql).unwrap();
    let mut loader = query.loader().batch_size(1000).build_arrow().unwrap();
    let batch = loader.epoch().next().unwrap().unwrap();
    assert_eq!(folder.warnings(), [""; 0]);
    let findings = query.check().unwrap();
    assert!(
        findings
            .iter()
            .all(|found| found.severity != Severity::Leak && found.kind != "label_from_another_split"),
        "{findings:?}"
    );
    (loader.schema(), batch)
}

fn noise(row: usize, column: usize) -> usize {
    xxhash_rust::xxh3::xxh3_64(format!("{row} {column}").as_bytes()) as usize % 256
}

fn without_header(table: String) -> String {
    table.split_once('\n').unwrap().1.to_owned()
}

#[test]
fn wide_image() {
    let (schema, batch) =
        run(include_str!("../../sql/wide_image.sql"), &[("data.csv", wide(9, 1623, noise))]);
    assert_eq!((&schema[0].shape[..], &*schema[0].sources[60]), (&[24, 60][..], "Col90"));
    assert_eq!(numbers(batch.column(0))[1440 + 60], noise(1, 90) as f64);
}

#[test]
fn pixels() {
    let table = wide(20, 785, |row, column| if column == 1 { row % 10 } else { noise(row, column) })
        .replacen("Col1,", "label,", 1);
    let (schema, batch) = run(include_str!("../../sql/pixels.sql"), &[("data.csv", table)]);
    assert_eq!([&schema[0].shape[..], &schema[1].shape], [&[1, 28, 28][..], &[10]]);
    assert_eq!(
        (numbers(batch.column(0))[0], numbers(batch.column(1))[33]),
        (f64::from(noise(0, 2) as f32 / 255.0), 1.0)
    );
}

#[test]
fn housing() {
    let (_, batch) = run(
        include_str!("../../sql/housing.sql"),
        &[("data.txt", without_header(wide(506, 14, noise)).replace(',', "  "))],
    );
    assert_eq!(rows(&[batch.project(&[2]).unwrap()])[403..405], ["train", "valid"]);
    assert!(numbers(batch.column(0))[..404 * 13].iter().sum::<f64>().abs() < 1e-3);
}

#[test]
fn adult() {
    let cell = |row: usize, column: usize| match column {
        15 => [" <=50K.", " >50K"][noise(row, 0) % 2].to_owned(),
        2 | 4 | 6..=10 | 14 => format!(" kind-{}", noise(row, column) % column),
        _ => format!(" {}", noise(row, column)),
    };
    let (schema, _) =
        run(include_str!("../../sql/adult.sql"), &[("data.csv", without_header(wide(300, 15, cell)))]);
    assert_eq!(
        schema[1].vocabularies.iter().map(|ids| ids.size).collect::<Vec<_>>(),
        [3, 5, 7, 8, 9, 10, 11, 15]
    );
    assert_eq!((schema[0].shape[0], schema[2].vocabularies[0].size), (6, 2));
}

#[test]
fn daily_prices() {
    let day = |at: usize| {
        format!("{}-01-01,{},{},{},{}.5\n", 1980 + at, noise(at, 1), noise(at, 2), noise(at, 3), noise(at, 4))
    };
    let table = format!("DATE,OPEN,HIGH,LOW,CLOSE\n{}", (0..44).map(day).collect::<String>());
    let (schema, batch) = run(include_str!("../../sql/daily_prices.sql"), &[("data.csv", table)]);
    assert_eq!((&schema[1].shape[..], batch.num_rows()), (&[30, 4][..], 14));
    assert_eq!(
        rows(&[batch.project(&[0, 3]).unwrap()])[9..12],
        ["2018-01-01 | train", "2019-01-01 | NULL", "2020-01-01 | valid"]
    );
    assert_eq!(numbers(batch.column(2))[0], noise(30, 4) as f64 + 0.5);
}

#[test]
fn word_ngrams() {
    let files = [
        ("train.txt", " e d c b a c \n too short \n".to_owned()),
        ("valid.txt", " a b c d new \n".to_owned()),
    ];
    let (schema, batch) = run(include_str!("../../sql/word_ngrams.sql"), &files);
    assert_eq!(
        rows(&[batch]),
        ["[4, 3, 2, 1] | 0 | train", "[3, 2, 1, 0] | 2 | train", "[0, 1, 2, 3] | 7 | valid"]
    );
    assert_eq!([schema[0].vocabularies[0].size, schema[1].vocabularies[0].size], [8, 8]);
}
