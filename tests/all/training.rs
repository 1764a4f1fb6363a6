//! `train`, `predict` and `devices`, on small generated tables.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use colfeed::tch::Tensor;
use serde_json::Value;

use crate::support::{Folder, Ran, assert_has, wide};

const SPLIT: &str = "CASE WHEN _line % 5 = 0 THEN 'valid' ELSE 'train' END AS split";

fn noise(row: usize, column: usize) -> usize {
    xxhash_rust::xxh3::xxh3_64(format!("{row} {column}").as_bytes()) as usize % 100
}

/// `kind` says whether `a` or `b` is larger, and `y` is `2a - b`.
fn pairs(rows: usize) -> String {
    let row = |id: usize| {
        let (a, b) = (noise(id, 1) as i64, noise(id, 2) as i64);
        format!("{id},{a},{b},{},{}.5\n", if a > b { "left" } else { "right" }, 2 * a - b)
    };
    format!("id,a,b,kind,y\n{}", (0..rows).map(row).collect::<String>())
}

fn train(folder: &Folder, select: &str, flags: &str) -> Ran {
    let args =
        ["train", select, "--table", "data=t.csv", "--json"].into_iter().chain(flags.split_whitespace());
    folder.run(&args.collect::<Vec<_>>())
}

fn last(ran: &Ran, figure: &str) -> f64 {
    ran.json().last().unwrap()[figure].as_f64().unwrap()
}

fn predict(folder: &Folder, new_rows: &str) -> Vec<Value> {
    folder.write("new.csv", new_rows);
    folder.run(&["predict", "run", "--table", "data=new.csv", "--format", "jsonl"]).json()
}

#[test]
fn each_kind_of_label_is_learned() {
    let folder = Folder::with(pairs(400));
    for (label, chosen) in [
        ("vocab(kind)", "classification into 2 classes"),
        ("CASE WHEN a > b THEN 70 ELSE -3 END", "classification into 2 classes"),
        ("one_hot(vocab(kind), 2)", "classification into 2 classes"),
        ("tensor(a > 50, b > 50, a > b)", "multilabel classification with 3 labels"),
    ] {
        let select =
            format!("SELECT standardize(tensor(a, b)) AS features, {label} AS label, {SPLIT} FROM data");
        let ran = train(&folder, &select, "--lr 0.02 --batch-size 20 --shuffle");
        assert!(last(&ran, "valid_accuracy") > 0.93, "{label}: {ran:?}");
        assert_has(&ran.err, &[chosen, "features float32[20, 2] on cpu", "best epoch"]);
    }
}

#[test]
fn category_ids_are_embedded_and_predicted_from() {
    // The label depends on both categories, whose vocabularies have the same ids, and not on the feature.
    let class = |a: usize, b: usize| if a + 3 - b > 3 { "up" } else { "down" };
    let row = |id: usize| {
        let (a, b) = (noise(id, 1) % 4, noise(id, 2) % 4);
        format!("{},k{a},k{b},{}\n", noise(id, 3), class(a, b))
    };
    let folder = Folder::with(format!("x,a,b,y\n{}", (0..600).map(row).collect::<String>()));
    let select = format!(
        "SELECT standardize(tensor(x)) AS features, vocab(a, b) AS kinds, vocab(y) AS label, {SPLIT} FROM data"
    );
    for model in ["linear", "mlp"] {
        let ran = train(
            &folder,
            &select,
            &format!("--model {model} --lr 0.02 --batch-size 20 --shuffle --out run"),
        );
        assert_eq!(last(&ran, "valid_accuracy"), 1.0, "{ran:?}");
        let scored = predict(&folder, "b,a,x\nk0,k3,5\nk3,k0,5\nnew,k1,5\n");
        assert_eq!([&scored[0]["class"], &scored[1]["class"]], ["up", "down"]);
        assert!(scored[2]["class"].is_string() && scored[2].get("kinds").is_none());
        std::fs::remove_dir_all(folder.path("run")).unwrap();
    }
}

#[test]
fn a_checkpoint_keeps_its_parameters() {
    let folder = Folder::with(pairs(50));
    let select = "SELECT tensor(a) AS features, y AS label FROM data WHERE id < $rows";
    train(&folder, select, "--param rows=20 --out run").json();
    assert_eq!(predict(&folder, &pairs(50)).len(), 20);
    assert_eq!(folder.run(&["predict", "run", "--param", "rows=30", "--format", "jsonl"]).json().len(), 30);
}

#[test]
fn the_cnn_learns_from_either_shape() {
    // Col1 says which half of the picture is brighter.
    let folder = Folder::with(wide(200, 145, |row, column| match column {
        1 => row % 2,
        _ => noise(row, column) + if (column - 2) / 72 == row % 2 { 50 } else { 0 },
    }));
    let select = |shape| {
        format!(
            "SELECT tensor(Col2 .. Col145, shape => {shape}) / 150 AS features, Col1 AS label, {SPLIT} FROM data"
        )
    };
    for shape in ["[12, 12]", "[2, 8, 9]"] {
        let ran =
            train(&folder, &select(shape), "--model cnn --batch-size 16 --dropout 0.1 --conv-dropout 0.1");
        assert!(last(&ran, "valid_accuracy") > 0.95, "{ran:?}");
    }
    assert_has(train(&folder, &select("[144]"), "--model cnn").err, &["[h, w] or [c, h, w]"]);
}

#[test]
fn the_ngram_model_learns_a_cycle() {
    let folder = Folder::with("one two three four five six seven one two three four five\n".repeat(20));
    let sql = include_str!("../../sql/word_ngrams.sql");
    let ran = train(
        &folder,
        sql,
        "--table train=t.csv --table valid=t.csv --model ngram --lr 0.01 --batch-size 16",
    );
    assert_eq!(last(&ran, "valid_accuracy"), 1.0);
}

#[test]
fn a_killed_run_resumes_to_the_same_bits() {
    let folder = Folder::with(pairs(3000));
    let select = format!("SELECT standardize(tensor(a, b)) AS features, y AS label, {SPLIT} FROM data");
    let flags = |out: &str| format!("--epochs 6 --batch-size 8 --shuffle --dropout 0.3 --out {out} --resume");
    let unbroken = train(&folder, &select, &flags("whole")).json();

    let mut command = folder.command(&["train", &select, "--table", "data=t.csv", "--json"]);
    let mut child = command.args(flags("broken").split(' ')).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.nth(1).unwrap().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    let resumed = train(&folder, &select, &flags("broken")).json();
    assert!((1..=4).contains(&resumed.len()), "{resumed:?}");
    assert_eq!(resumed.last().unwrap()["valid_loss"], unbroken[5]["valid_loss"]);
    let tensors = |out: &str| {
        let mut tensors =
            Tensor::read_safetensors(folder.path(&format!("{out}/checkpoint.safetensors"))).unwrap();
        tensors.sort_by(|one, other| one.0.cmp(&other.0));
        tensors
    };
    assert!(tensors("whole").len() == 16 && tensors("whole") == tensors("broken"));

    assert_has(train(&folder, &select, "--out whole").err, &["has a checkpoint", "--resume"]);
    assert_has(
        train(&folder, &select, &(flags("whole") + " --lr 0.5")).err,
        &["trained with --lr 0.001, not 0.5"],
    );
    folder.write("t.csv", pairs(2999));
    assert_has(train(&folder, &select, &flags("whole")).err, &["other data"]);
}

#[test]
fn predict_binds_by_name_and_needs_no_label() {
    let folder = Folder::with(pairs(400));
    let select = "SELECT id, standardize(tensor(* EXCLUDE (id, kind, y))) AS features, vocab(kind) AS label FROM data WHERE kind <> '' AND id < 900";
    train(&folder, select, "--lr 0.02 --batch-size 20 --out run").json();
    let scored = predict(&folder, "b,id,a\n10,7,90\n\n90,8,10\n5,9,\n1,999,1\n");
    let brief = |row: &Value| {
        ["_file", "_line", "id", "prediction", "class"].map(|name| row[name].to_string()).join(" ")
    };
    let expected = [r#""new.csv" 2 7 0 "left""#, r#""new.csv" 4 8 1 "right""#, r#""new.csv" 5 9 null null"#];
    assert_eq!(scored.iter().map(brief).collect::<Vec<_>>(), expected);
    assert!(scored[0]["probability"].as_f64().unwrap() > 0.9);
    assert_eq!(predict(&folder, "id,a,b,kind\n1,90,10,unheard of\n")[0]["class"], "left");
    assert!(predict(&folder, "id,a,b\n").is_empty());

    for name in ["p.csv", "q.parquet"] {
        assert_eq!(folder.run(&["predict", "run", "-o", name]).status, Some(0));
        assert_eq!(folder.text(&format!("SELECT count(probability) AS n FROM './{name}'")), "n\n400");
    }
    assert_has(folder.run(&["predict", "run", "-o", "p.csv"]).err, &["--overwrite"]);
    assert_has(folder.run(&["predict", "run", "-o", "t.csv", "--overwrite"]).err, &["is an input"]);
    folder.write("new.csv", "id,a\n1,2\n");
    assert_has(folder.run(&["predict", "run", "--table", "data=new.csv"]).err, &["needs the column b"]);
}

#[test]
fn the_newest_row_of_a_forecast_is_scored() {
    let days = |days: std::ops::Range<usize>| {
        days.fold("day,v\n".to_owned(), |text, day| text + &format!("{day},{}.0\n", day % 2))
    };
    let folder = Folder::with(days(0..200));
    let select = "SELECT day, history(tensor(v), 2) OVER (ORDER BY day) AS features, lead(v) OVER (ORDER BY day) AS label
        FROM 't.csv' QUALIFY features IS NOT NULL AND label IS NOT NULL";
    train(&folder, select, "--model linear --optimizer sgd --lr 0.2 --batch-size 10 --out run").json();
    let scored = predict(&folder, &days(300..303));
    let rounded =
        |row: &Value| (row["day"].as_i64().unwrap(), row["prediction"].as_f64().unwrap().round().abs());
    assert_eq!(scored.iter().map(rounded).collect::<Vec<_>>(), [(301, 0.0), (302, 1.0)]);
}

#[test]
fn a_forecast_of_several_steps_scores_the_newest_window() {
    let days = |days: std::ops::Range<u32>| {
        days.fold("day,v\n".to_owned(), |text, day| text + &format!("{day},{}.0\n", 2 * (day % 2)))
    };
    let folder = Folder::with(days(0..200));
    let select = "SELECT day, history(v, 2) OVER w AS features, future(v, 3) OVER w AS label FROM 't.csv'
        WINDOW w AS (ORDER BY day) QUALIFY features IS NOT NULL AND label IS NOT NULL";
    train(&folder, select, "--model linear --optimizer sgd --lr 0.1 --batch-size 10 --out run").json();
    let scored = predict(&folder, &days(300..303));
    let rounded = |row: &Value| -> (i64, Vec<i64>) {
        let steps =
            row["prediction"].as_array().unwrap().iter().map(|step| step.as_f64().unwrap().round() as i64);
        (row["day"].as_i64().unwrap(), steps.collect())
    };
    assert_eq!(scored.iter().map(rounded).collect::<Vec<_>>(), [(301, vec![0, 2, 0]), (302, vec![2, 0, 2])]);
}

#[test]
fn a_folder_of_images_trains_and_is_predicted_from() {
    let folder = Folder::new();
    for id in 0..200 {
        // The bright half is at the top or at the bottom.
        let pixel = |at: usize| (noise(id, at) + 100 * usize::from(at / 200 == id % 2)) as u8;
        let mut file = Vec::new();
        let mut writer = png::Encoder::new(&mut file, 20, 20).write_header().unwrap();
        writer.write_image_data(&(0..400).map(pixel).collect::<Vec<_>>()).unwrap();
        writer.finish().unwrap();
        folder.write(&format!("images/{}/{id}.png", ["top", "bottom"][id % 2]), file);
    }
    let select = format!(
        "SELECT image(path, mode => 'gray', flip => true) / 255 AS features, vocab(folder) AS label, path, {SPLIT}
        FROM read_files('images')"
    );
    let ran = train(&folder, &select, "--model cnn --batch-size 20 --shuffle --out run");
    assert_eq!(last(&ran, "valid_accuracy"), 1.0, "{ran:?}");
    let scored = folder.run(&["predict", "run", "--format", "jsonl"]).json();
    assert_eq!(scored.len(), 200);
    assert!(scored.iter().all(|row| row["path"].as_str().unwrap().contains(row["class"].as_str().unwrap())));
}

#[test]
fn a_checkpoint_of_format_version_1_with_categories_and_a_parameter_predicts() {
    let folder = Folder::new();
    folder.write(
        "run/checkpoint.safetensors",
        include_bytes!("../formats/checkpoint-v1-categories.safetensors"),
    );
    let scored = predict(&folder, "x,a\n1,k0\n1,k1\n");
    assert_eq!(scored.iter().map(|row| &row["class"]).collect::<Vec<_>>(), ["down", "up"]);
}

#[test]
fn a_prediction_is_also_given_in_the_labels_own_units() {
    let folder = Folder::with(pairs(400));
    let select = "SELECT standardize(tensor(a, b)) AS features, standardize(2 * a - b) AS label FROM data";
    train(&folder, select, "--model linear --optimizer sgd --lr 0.1 --batch-size 10 --out run").json();
    let scored = predict(&folder, "a,b\n90,10\n5,70\n");
    let unscaled = scored.iter().map(|row| row["prediction_unscaled"].as_f64().unwrap().round());
    assert_eq!(unscaled.collect::<Vec<_>>(), [170.0, -60.0]);
}

#[test]
fn a_checkpoint_of_format_version_1_predicts_and_a_damaged_one_does_not() {
    let folder = Folder::new();
    let mut bytes = include_bytes!("../formats/checkpoint-v1.safetensors").to_vec();
    folder.write("run/checkpoint.safetensors", &bytes);
    assert_eq!(
        predict(&folder, "b,a\n9,1\n1,9\n").iter().map(|row| &row["class"]).collect::<Vec<_>>(),
        ["right", "left"]
    );
    *bytes.last_mut().unwrap() ^= 1;
    folder.write("run/checkpoint.safetensors", &bytes);
    assert_has(folder.run(&["predict", "run"]).err, &["damaged"]);
}

#[test]
fn train_says_what_is_wrong() {
    let folder = Folder::with("a,y,s\n1,-1,u\n,1,v\n");
    for (select, flags, part) in [
        ("tensor(a) AS x, y AS label", "", "needs a column named features"),
        ("tensor(y) AS features, s AS label", "", "label must be numeric"),
        ("tensor(a) AS features, tensor(a) AS more, y AS label", "", "would not use the tensor more"),
        ("tensor(y, a) AS features, 1.5 AS label", "--batch-size 1", "at step 2: a in features is NaN"),
        ("tensor(y * 1e6) AS features, 1.5 AS label", "--optimizer sgd --lr 1e6", "training diverged"),
        ("tensor(y, dtype => 'int64') AS features, 1 AS label", "--model ngram", "these go from -1 to 1"),
    ] {
        let ran = train(&folder, &format!("SELECT {select} FROM data"), flags);
        assert_eq!(ran.status, Some(1));
        assert_has(ran.err, &[part]);
    }
}

#[test]
fn devices_are_listed_and_timed() {
    assert_has(
        Folder::new().run(&["devices"]).out,
        &["libtorch 2.", "cpu: ", "threads", "small step", "large step", "cuda"],
    );
}
