//! The columns that Spark, Hive and pyarrow keep in the names of folders, as in `day=3/part-0.parquet`.

use std::collections::HashSet;
use std::path::{Component, Path};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use percent_encoding::percent_decode_str;

use super::extended::AddedColumn;
use super::files::InputFile;

/// The value that stands for null.
const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";

/// Each key, with its value in each of `files`. The folders that `written`, the path in the query, begins with
/// do not count. A file under no folder of some key has null there.
pub(super) fn partition_columns(written: &Path, files: &[InputFile]) -> Vec<(String, AddedColumn)> {
    fn parts(path: &Path) -> impl Iterator<Item = Component<'_>> {
        path.components().filter(|part| *part != Component::CurDir)
    }
    let written = written.to_str().and_then(|path| path.strip_prefix("file://")).map_or(written, Path::new);
    let mut columns: Vec<(String, Vec<Option<String>>)> = Vec::new();
    for (at, file) in files.iter().enumerate() {
        let folder = Path::new(&file.name).parent().unwrap_or(Path::new(""));
        let spelled_out =
            parts(folder).zip(parts(written)).take_while(|(own, written)| own == written).count();
        for part in parts(folder).skip(spelled_out) {
            let part = part.as_os_str().to_string_lossy();
            let Some((key, value)) = part.split_once('=').filter(|(key, _)| !key.is_empty()) else {
                continue;
            };
            let [key, value] =
                [key, value].map(|text| percent_decode_str(text).decode_utf8_lossy().into_owned());
            let column = columns.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
                columns.push((key, vec![None; files.len()]));
                columns.len() - 1
            });
            columns[column].1[at] = Some(value).filter(|value| value != NULL_FOLDER);
        }
    }
    let column = |texts: StringArray| AddedColumn { values: typed(texts.clone()), texts: Arc::new(texts) };
    columns.into_iter().map(|(key, texts)| (key, column(texts.into()))).collect()
}

/// The values in the first type that they are all written in, or as text.
fn typed(texts: StringArray) -> ArrayRef {
    let all = |test: fn(&str) -> bool| texts.iter().flatten().all(test);
    let is_digits =
        |text: &str| text.strip_prefix('-').unwrap_or(text).bytes().all(|byte| byte.is_ascii_digit());
    let data_type = if all(is_digits) {
        // Integers past int64 stay text, so that no two become one.
        DataType::Int64
    } else if all(|text| text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false")) {
        DataType::Boolean
    } else if all(|text| text.len() == "2024-01-31".len() && text.as_bytes()[4] == b'-') {
        DataType::Date32
    } else {
        DataType::Float64
    };
    let converted = cast(&texts, &data_type).ok();
    let converted =
        converted.filter(|values| values.null_count() == texts.null_count() && keeps_meaning(&texts, values));
    converted.unwrap_or_else(|| Arc::new(texts))
}

/// Whether `texts` are the numbers `values`, and not codes or versions that only look like them.
fn keeps_meaning(texts: &StringArray, values: &ArrayRef) -> bool {
    if let Some(integers) = values.as_primitive_opt::<Int64Type>() {
        // Months and hours are often padded, so a leading zero counts only if it tells two folders apart.
        return HashSet::<_>::from_iter(integers).len() == HashSet::<_>::from_iter(texts).len();
    }
    let Some(floats) = values.as_primitive_opt::<Float64Type>() else {
        return true;
    };
    let all_print_as = |print: &dyn Fn(f64, &str) -> bool| {
        floats
            .iter()
            .flatten()
            .zip(texts.iter().flatten())
            .all(|(float, text)| float.is_finite() && print(float, text))
    };
    // Among 1.9 and 1.10, the second is a version and not the number 1.1. So the values must be written as floats
    // are printed, or else all with the same number of places, as decimals are.
    let places = texts.iter().flatten().find_map(|text| Some(text.split_once('.')?.1.len())).unwrap_or(0);
    all_print_as(&|float, text| float.to_string() == text || format!("{float:?}") == text)
        || all_print_as(&|float, text| format!("{float:.places$}") == text)
}
