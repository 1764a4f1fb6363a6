//! Saved states, and the orders that they depend on.

use colfeed::{CacheMode, LoaderBuilder, Sample, Shuffle};

use crate::support::{Folder, assert_has, counting, epoch_ids, ids};

/// States of every release rely on these. They must never be changed to make the test pass.
#[test]
fn the_orders_are_pinned() {
    let folder = Folder::with(counting(100_000));
    for threads in [1, 5] {
        let query =
            folder.session().threads(threads).sql("SELECT id, b AS label, a AS weight FROM t").unwrap();
        let builder = query.loader().disk_cache(folder.cache()).seed(7).batch_size(6);
        let start = |builder: LoaderBuilder| {
            let mut loader = builder.build_arrow().unwrap();
            loader.set_epoch(3);
            ids(&loader.epoch().next().unwrap().unwrap())
        };
        let found = [
            start(builder.clone().shuffle(Shuffle::Global)),
            start(builder.clone().shuffle(Shuffle::Window(10))),
            start(builder.clone().sample(Sample::Weighted)),
            start(builder.sample(Sample::Balanced)),
        ];
        let pinned = [
            [59878, 54077, 26414, 6202, 31932, 32958],
            [6, 4, 9, 0, 8, 5],
            [17361, 91577, 9816, 83079, 43094, 47744],
            [3014, 83865, 963, 69021, 18571, 22795],
        ];
        assert_eq!(found, pinned);
    }
}

#[test]
fn a_state_of_format_version_1_is_restored() {
    let folder = Folder::with(counting(10));
    let mut loader =
        folder.loader("SELECT id FROM t").shuffle(Shuffle::Window(4)).seed(5).build_arrow().unwrap();
    loader.set_epoch(2);
    let whole = epoch_ids(&mut loader).concat();
    loader.restore(include_str!("../formats/state-v1.json")).unwrap();
    assert_eq!(epoch_ids(&mut loader).concat(), whole[3..]);
}

#[test]
fn a_state_of_format_version_2_is_restored_under_its_own_memory_limit() {
    let folder = Folder::with(counting(10));
    let loader = |limit| {
        let query = folder.session().memory_limit(limit).sql("SELECT id FROM t ORDER BY -id").unwrap();
        query.loader().build_arrow().unwrap()
    };
    let (state, mut same) = (include_str!("../formats/state-v2.json"), loader(64 << 20));
    same.restore(state).unwrap();
    assert_eq!(epoch_ids(&mut same).concat(), [6, 5, 4, 3, 2, 1, 0]);
    assert_has(loader(32 << 20).restore(state).unwrap_err().to_string(), &["memory limit of 67108864 bytes"]);

    // Version 1 did not record the limit, so all that can be done is to say so.
    let old = state.replace("\"version\": 2", "\"version\": 1").replace("memory_limit", "unknown");
    loader(32 << 20).restore(&old).unwrap();
    assert_has(folder.warnings().concat(), &["does not say what memory limit"]);
}

#[test]
fn prefetched_rows_do_not_count_and_the_epochs_go_on() {
    let folder = Folder::with(counting(90_000));
    for (shuffle, cache) in [(Shuffle::Window(20_000), CacheMode::Off), (Shuffle::Global, CacheMode::Disk)] {
        let builder = folder.loader("SELECT id FROM t").batch_size(15_000).shuffle(shuffle).cache(cache);
        let mut unbroken = builder.clone().build_arrow().unwrap();
        let expected = [(); 3].map(|()| epoch_ids(&mut unbroken));

        let mut stopped = builder.clone().build_arrow().unwrap();
        stopped.epoch().for_each(drop);
        let between_epochs = stopped.state().unwrap();
        assert_eq!(stopped.epoch().take(3).count(), 3);
        let state = stopped.state().unwrap();
        assert!(state.len() < 300);

        let mut resumed = builder.build_arrow().unwrap();
        resumed.restore(&state).unwrap();
        resumed.set_epoch(1);
        assert!(epoch_ids(&mut resumed) == expected[1][3..]);
        assert_eq!(
            resumed.stats().parse.is_zero(),
            cache == CacheMode::Disk,
            "a cached loader replays nothing"
        );
        assert!(epoch_ids(&mut resumed) == expected[2]);
        resumed.restore(&between_epochs).unwrap();
        assert!(epoch_ids(&mut resumed) == expected[1]);
    }
}

#[test]
fn a_state_follows_a_copy_of_the_data_and_nothing_else() {
    let state =
        Folder::with(counting(20_000)).loader("SELECT id FROM t").build_arrow().unwrap().state().unwrap();
    let copy = Folder::with(counting(20_000));
    let restore = |builder: LoaderBuilder, state: &str| {
        builder.build_arrow().unwrap().restore(state).map_err(|error| error.to_string())
    };
    assert_eq!(restore(copy.loader("SELECT id -- the same\n  FROM t;"), &state), Ok(()));

    let edited = Folder::with(counting(20_000).replace("\n9999,19998", "\n9999,19997"));
    let same = || copy.loader("SELECT id FROM t");
    for (builder, state, part) in [
        (edited.loader("SELECT id FROM t"), &*state, "other data"),
        (copy.loader("SELECT id FROM t WHERE b > 0"), &state, "another query"),
        (same().seed(1), &state, "with seed 0, and this loader has 1"),
        (same().shuffle(Shuffle::Global), &state, "with shuffle \"off\""),
        (same(), &state.replace("\"version\":3", "\"version\":9"), "format version 9"),
        (same(), &state[..40], "not a loader state"),
    ] {
        assert_has(restore(builder, state).unwrap_err(), &[part]);
    }
}
