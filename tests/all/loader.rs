//! Batch sizes, order, epochs and prefetch.

use colfeed::{CacheMode, Dtype, Sample, Shuffle};

use crate::support::{Folder, assert_has, counting, epoch_ids, ids, numbers, rows};

#[test]
fn every_batch_is_full_but_the_last() {
    let folder = Folder::with(counting(55_555));
    let builder = folder.sql("SELECT id FROM t").unwrap().loader().batch_size(1000);
    let mut loader = builder.clone().build_arrow().unwrap();
    for _ in 0..2 {
        let batches = epoch_ids(&mut loader);
        assert_eq!(batches.iter().map(Vec::len).collect::<Vec<_>>(), [vec![1000; 55], vec![555]].concat());
        assert!(batches.concat().into_iter().eq(0..55_555));
    }
    assert_eq!((loader.stats().rows, loader.stats().batches), (55_555, 56));
    assert!(
        epoch_ids(&mut builder.drop_last(true).build_arrow().unwrap()).concat().into_iter().eq(0..55_000)
    );
}

#[test]
fn a_filter_does_not_change_batch_sizes() {
    let folder = Folder::with(counting(100_000));
    let query = folder.sql("SELECT id FROM t WHERE b = 0").unwrap();
    let batches = epoch_ids(&mut query.loader().batch_size(5000).build_arrow().unwrap());
    assert_eq!(batches.iter().map(Vec::len).collect::<Vec<_>>(), [5000, 5000, 4286]);
    assert!(batches.concat().into_iter().eq((0..100_000).step_by(7)));
    assert!(
        epoch_ids(&mut folder.sql("SELECT id FROM t WHERE b = 9").unwrap().loader().build_arrow().unwrap())
            .is_empty()
    );
}

#[test]
fn a_window_permutes_its_own_rows_and_keeps_them_whole() {
    let folder = Folder::with(counting(2500));
    let query = folder.sql("SELECT id, tensor(a, b), 'r' || id, b = 0 FROM t").unwrap();
    let mut loader = query.loader().batch_size(64).shuffle(Shuffle::Window(1000)).build_arrow().unwrap();
    let batches: Vec<_> = loader.epoch().map(Result::unwrap).collect();
    let order: Vec<u64> = batches.iter().flat_map(ids).collect();
    let whole = |id: &u64| format!("{id} | [{}.0, {}.0] | r{id} | {}", 2 * id, id % 7, id.is_multiple_of(7));
    assert_eq!(rows(&batches), order.iter().map(whole).collect::<Vec<_>>());
    for (window, first) in order.chunks(1000).zip([0, 1000, 2000]) {
        assert!(!window.is_sorted());
        let mut sorted = window.to_vec();
        sorted.sort_unstable();
        assert!(sorted.into_iter().eq(first..first + window.len() as u64));
    }
}

#[test]
fn each_epoch_has_its_own_order_and_each_run_the_same_ones() {
    let folder = Folder::with(counting(100));
    let orders = |seed, batch_size| {
        let builder = folder.sql("SELECT id FROM t").unwrap().loader().shuffle(Shuffle::Window(100));
        let mut loader = builder.seed(seed).batch_size(batch_size).build_arrow().unwrap();
        [(); 3].map(|()| epoch_ids(&mut loader).concat())
    };
    let [first, second, third] = orders(0, 10);
    assert!(first != second && second != third && first != third);
    assert_ne!(orders(1, 10)[0], second);
    assert_eq!(orders(0, 33), [first, second, third]);
}

#[test]
fn a_pass_starts_the_next_epoch_even_after_a_break() {
    let folder = Folder::with(counting(100));
    let builder =
        folder.sql("SELECT id FROM t").unwrap().loader().batch_size(10).shuffle(Shuffle::Window(100));
    let (mut broken, mut direct) = (builder.clone().build_arrow().unwrap(), builder.build_arrow().unwrap());
    let mut abandoned = broken.epoch();
    abandoned.next();
    direct.set_epoch(1);
    assert_eq!(epoch_ids(&mut broken), epoch_ids(&mut direct));
    assert!(abandoned.next().is_none());
}

#[test]
fn the_batch_size_can_change_in_mid_epoch() {
    let folder = Folder::with(counting(400));
    let mut loader = folder.sql("SELECT id FROM t").unwrap().loader().batch_size(50).build_arrow().unwrap();
    let mut batches = Vec::new();
    for batch in loader.epoch() {
        batches.push(ids(&batch.unwrap()));
        loader.set_batch_size(50 * (batches.len() + 1)).unwrap();
    }
    assert_eq!(batches.iter().map(Vec::len).collect::<Vec<_>>(), [50, 100, 150, 100]);
    assert!(batches.concat().into_iter().eq(0..400));
}

#[test]
fn plain_columns_get_the_types_that_models_expect() {
    let folder = Folder::with("i,f,b,s\n1,0.1,true,x\n2,,false,y\n");
    let query = folder
        .sql("SELECT CAST(i AS TINYINT), f, b, s, tensor(i, i, shape => [1, 2], dtype => 'uint8') FROM t")
        .unwrap();
    let mut loader = query.loader().build_arrow().unwrap();
    let schema: Vec<_> = loader.schema().into_iter().map(|column| (column.dtype, column.shape)).collect();
    let plain = |dtype| (Some(dtype), vec![]);
    assert_eq!(
        schema,
        [
            plain(Dtype::Int64),
            plain(Dtype::Float32),
            plain(Dtype::Bool),
            (None, vec![]),
            (Some(Dtype::UInt8), vec![1, 2])
        ]
    );
    for _ in 0..2 {
        let batches: Vec<_> = loader.epoch().map(Result::unwrap).collect();
        assert_eq!(rows(&batches), ["1 | 0.1 | true | x | [1, 1]", "2 | NaN | false | y | [2, 2]"]);
    }
    let warnings = folder.warnings();
    assert_eq!(warnings.len(), 1);
    assert_has(&warnings[0], &["1 missing cell", "t.csv, line 3, column f"]);
}

#[test]
fn rows_before_a_late_error_arrive_first() {
    let folder = Folder::with(counting(200_000) + "1,2\n");
    let mut loader = folder.sql("SELECT id FROM t").unwrap().loader().batch_size(1000).build_arrow().unwrap();
    let mut batches: Vec<_> = loader.epoch().collect();
    assert_eq!(batches.pop().unwrap().unwrap_err().location().unwrap().line, 200_002);
    assert!(batches.len() > 150 && batches.iter().all(Result::is_ok));
}

/// Skipped rows are counted as they are scanned, so they show how far the scan has got.
#[test]
fn prefetch_stops_at_its_bound() {
    let folder = Folder::with(format!("x,y\n{}", format!("{}bad\n", "1,2\n".repeat(999)).repeat(1500)));
    let query = folder.sql("SELECT tensor(x, y) FROM read_csv(t, on_bad_row => 'skip')").unwrap();
    let mut loader = query.loader().prefetch_bytes(1 << 20).build_arrow().unwrap();
    let mut epoch = loader.epoch();
    assert_eq!(numbers(epoch.next().unwrap().unwrap().column(0)).len(), 200);
    std::thread::sleep(std::time::Duration::from_secs(2));
    epoch.next();
    assert!(loader.stats().skipped_rows < 250, "{}", loader.stats().skipped_rows);
    epoch.for_each(drop);
    assert_eq!(loader.stats().skipped_rows, 1500);
}

#[test]
fn settings_out_of_range_are_refused() {
    let builder = Folder::new().sql("SELECT 1").unwrap().loader();
    for bad in [
        builder.clone().batch_size(0),
        builder.clone().shuffle(Shuffle::Window(0)),
        builder.clone().shuffle(Shuffle::Global).cache(CacheMode::Off),
        builder.clone().rank(2, 2),
        builder.clone().epoch_rows(5),
        builder.clone().sample(Sample::Weighted),
        builder.split("train"),
    ] {
        assert_eq!(bad.build_arrow().err().unwrap().kind(), colfeed::ErrorKind::Setting);
    }
}

#[test]
fn a_split_keeps_its_own_rows() {
    let folder = Folder::with(counting(30));
    let sql = "SELECT id, CASE b WHEN 0 THEN 'it''s' WHEN 1 THEN 'other' END AS split FROM t";
    let mut loader = folder.loader(sql).split("it's").batch_size(2).build_arrow().unwrap();
    assert_eq!((loader.rows().unwrap(), loader.batches().unwrap()), (5, 3));
    assert_eq!(epoch_ids(&mut loader).concat(), [0, 7, 14, 21, 28]);
    assert!(epoch_ids(&mut folder.loader(sql).split("vaild").build_arrow().unwrap()).is_empty());
    assert_eq!(folder.warnings(), ["no row has the split 'vaild'. The splits are 'it's', 'other'"]);
}

#[test]
fn a_global_shuffle_spreads_every_row_evenly() {
    let folder = Folder::with(counting(5));
    let builder = folder.loader("SELECT id FROM t").shuffle(Shuffle::Global).cache(CacheMode::Memory);
    let mut loader = builder.build_arrow().unwrap();
    let mut seen = std::collections::HashMap::new();
    (0..6000).for_each(|_| *seen.entry(epoch_ids(&mut loader)).or_insert(0.0) += 1.0);
    // With 119 degrees of freedom, chance passes 180 less than once in a thousand times.
    let chi_squared: f64 = seen.values().map(|count: &f64| (count - 50.0).powi(2) / 50.0).sum();
    assert!(seen.len() == 120 && chi_squared < 180.0, "{} orders, {chi_squared}", seen.len());
}

#[test]
fn sampling_follows_weights_or_balances_labels() {
    let folder = Folder::with("id,weight,label\n0,0,a\n1,1,a\n2,3,a\n3,4.0,b\n4,0,a\n");
    for (sample, expected) in
        [(Sample::Weighted, [0, 1000, 3000, 4000, 0]), (Sample::Balanced, [1000, 1000, 1000, 4000, 1000])]
    {
        let builder = folder.loader("SELECT * FROM t").sample(sample);
        assert_eq!(builder.clone().build_arrow().unwrap().rows().unwrap(), 5);
        let drawn = epoch_ids(&mut builder.epoch_rows(8000).build_arrow().unwrap()).concat();
        for (id, expected) in (0..).zip(expected) {
            let count = drawn.iter().filter(|drawn| **drawn == id).count();
            assert!(count.abs_diff(expected) <= expected / 10, "{sample:?}: {count} of row {id}");
        }
    }
    for (weight, part) in [("weight - 1", "row 1 of the result is -1"), ("0", "every weight is 0")] {
        let builder = folder.loader(&format!("SELECT {weight} AS weight FROM t")).sample(Sample::Weighted);
        assert_has(builder.build_arrow().unwrap().epoch().next().unwrap().unwrap_err().to_string(), &[part]);
    }
}

#[test]
fn stats_tell_waiting_from_working() {
    let folder = Folder::with(counting(300));
    let mut loader = folder.loader("SELECT id FROM t").build_arrow().unwrap();
    let pause = std::time::Duration::from_millis(20);
    loader.epoch().for_each(|_| std::thread::sleep(pause));
    let stats = loader.stats();
    assert!(
        stats.worked >= 3 * pause
            && !stats.waited.is_zero()
            && !stats.parse.is_zero()
            && stats.gather.is_zero()
    );
    assert_has(stats.to_string(), &["waited", "slowest stage: "]);
}
