//! `Transform` from Rust. python/tests/test_transform.py has the cases for types, joins and windows.

use std::sync::Arc;

use colfeed::Transform;
use colfeed::arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch, StringArray};
use colfeed::arrow::datatypes::Float64Type;

use crate::support::{Folder, assert_has, rows};

#[test]
fn threads_get_the_rows_of_the_query_from_a_loaded_transform() {
    let line = |id: usize| format!("{id},k{},{}\n", id % 7, 3 * id);
    let folder = Folder::with(format!("a,s,y\n{}", (0..500).map(line).collect::<String>()));
    let features = "SELECT standardize(tensor(a, a % 9)) AS x, vocab(s) AS v";
    let expected = rows(&folder.sql(&format!("{features} FROM t")).unwrap().collect().unwrap());
    let query = folder.sql(&format!("{features}, minmax(y) AS label FROM t")).unwrap();
    query.transform().build().unwrap().save(folder.path("features.json")).unwrap();
    std::fs::remove_file(folder.path("t.csv")).unwrap();

    let transform = &Transform::load(folder.path("features.json")).unwrap();
    let row = |id: usize| {
        let (a, s) = (Float64Array::from(vec![id as f64]), StringArray::from(vec![format!("k{}", id % 7)]));
        RecordBatch::try_from_iter([("s", Arc::new(s) as ArrayRef), ("a", Arc::new(a))]).unwrap()
    };
    std::thread::scope(|threads| {
        for (part, expected) in expected.chunks(125).enumerate() {
            let apply = move |at: usize| transform.apply(&row(125 * part + at)).unwrap();
            threads.spawn(move || assert_eq!(rows(&(0..125).map(apply).collect::<Vec<_>>()), expected));
        }
    });
    assert_has(
        transform.apply(&row(0).project(&[0]).unwrap()).unwrap_err().to_string(),
        &["the field a is missing"],
    );
    let undone = transform.inverse("label", &Float64Array::from(vec![0.0, 1.0])).unwrap();
    let undone = undone.as_primitive::<Float64Type>().values();
    assert!(undone[0] == 0.0 && (undone[1] - 1497.0).abs() < 1e-9, "{undone:?}");
}
