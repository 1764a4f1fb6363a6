//! The cache on disk, with real kills and real damage.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use colfeed::{CacheMode, LoaderBuilder, Shuffle};

use crate::support::{Folder, Ran, assert_has, counting, epoch_ids, ids, numbers};

const BENCH: [&str; 5] =
    ["bench", "SELECT tensor(id) AS features FROM 't.csv'", "--shuffle", "--checksum", "--json"];

fn cache_files(folder: &Folder, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder.path(".cache")).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

/// The rows of one epoch, and whether the input had to be parsed for them.
fn read(builder: LoaderBuilder) -> (Vec<u64>, bool) {
    let mut loader = builder.cache(CacheMode::Disk).build_arrow().unwrap();
    (epoch_ids(&mut loader).concat(), !loader.stats().parse.is_zero())
}

fn sum_below(rows: u64) -> f64 {
    (rows * (rows - 1) / 2) as f64
}

#[test]
fn it_is_built_on_first_need_and_reused_with_its_warnings() {
    let folder = Folder::with("id,a\n0,\nbad\n1,5\n");
    let sql = "SELECT id, tensor(a) FROM read_csv(t, on_bad_row => 'skip')";
    epoch_ids(&mut folder.loader(sql).shuffle(Shuffle::Window(2)).build_arrow().unwrap());
    let expected = folder.warnings();
    assert_eq!(folder.loader(sql).shuffle(Shuffle::Global).build_arrow().unwrap().rows().unwrap(), 2);
    assert!(folder.cache().list().unwrap().is_empty());
    folder.warnings();

    for cold in [true, false] {
        let mut loader = folder.loader(sql).shuffle(Shuffle::Global).build_arrow().unwrap();
        assert_eq!(epoch_ids(&mut loader).concat().len(), 2);
        assert_eq!((!loader.stats().parse.is_zero(), loader.stats().skipped_rows), (cold, 1));
        assert_eq!((folder.warnings(), expected.len()), (expected.clone(), 2));
    }
}

#[test]
fn it_is_never_stale() {
    let folder = Folder::new();
    let path = folder.write("d/1.csv", "id\n1\n");
    let current = || read(folder.loader("SELECT id FROM d"));
    assert_eq!([current(), current()], [(vec![1], true), (vec![1], false)]);

    let modified = fs::metadata(&path).unwrap().modified().unwrap();
    folder.write("d/1.csv", "id\n2\n");
    File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    assert_eq!(current().0, [2]);
    folder.write("d/2.csv", "id\n3\n");
    assert_eq!(current().0, [2, 3]);
    for more in [1, 2] {
        let sql = format!("CREATE TABLE c AS SELECT id + {more} AS id FROM d; SELECT id FROM c");
        assert_eq!(read(folder.loader(&sql)).0, [2 + more, 3 + more]);
    }
}

#[test]
fn volatile_sql_is_kept_for_one_loader_only() {
    let folder = Folder::with(counting(3));
    for sql in [
        "SELECT CAST(random() * 1e15 AS BIGINT) FROM t",
        "SELECT CAST(now() AS BIGINT) % 1000000000000 FROM t",
    ] {
        let mut loader = folder.loader(sql).cache(CacheMode::Disk).build_arrow().unwrap();
        let first = epoch_ids(&mut loader).concat();
        assert_eq!(epoch_ids(&mut loader).concat(), first);
        assert_ne!(read(folder.loader(sql)).0, first);
    }
    assert_eq!(fs::read_dir(folder.path(".cache")).unwrap().count(), 0);
}

#[test]
fn a_late_decimal_is_in_the_cache() {
    let folder = Folder::with(format!("x\n{}0.25\n", "2\n".repeat(600_000)));
    for mode in [CacheMode::Memory, CacheMode::Disk, CacheMode::Disk] {
        let mut loader =
            folder.loader("SELECT x FROM t").cache(mode).batch_size(300_000).build_arrow().unwrap();
        assert_eq!(numbers(loader.epoch().last().unwrap().unwrap().column(0)), [0.25]);
    }
}

#[test]
fn damage_anywhere_leads_to_a_rebuild() {
    let folder = Folder::with(counting(100_000));
    let builder = || folder.loader("SELECT id FROM t").shuffle(Shuffle::Global).batch_size(10_000);
    let expected = read(builder()).0;
    let entry = cache_files(&folder, "arrows").remove(0);
    let (open, size) =
        (|| File::options().write(true).open(&entry).unwrap(), fs::metadata(&entry).unwrap().len());
    for at in [20, size / 2, size - 40, size - 12, size - 1] {
        open().write_all_at(&[!fs::read(&entry).unwrap()[at as usize]], at).unwrap();
        assert!(read(builder()) == (expected.clone(), true), "a flipped byte at {at}");
    }
    for length in [size - 1, size / 2, 0] {
        open().set_len(length).unwrap();
        assert!(read(builder()) == (expected.clone(), true), "cut to {length}");
    }

    let mut loader = builder().batch_size(1000).build_arrow().unwrap();
    let mut epoch = loader.epoch().map(|batch| ids(&batch.unwrap()));
    let first = epoch.next().unwrap();
    open().set_len(100).unwrap();
    assert!([first].into_iter().chain(epoch).flatten().eq(expected), "cut while in use");
    assert_has(folder.warnings().concat(), &["damaged, and is being rebuilt"]);
}

#[test]
fn a_killed_build_is_done_again_and_cleared_away() {
    let folder = Folder::with(counting(1_500_000));
    let mut child = folder.command(&BENCH).stdout(Stdio::null()).spawn().unwrap();
    while !cache_files(&folder, "partial")
        .iter()
        .any(|path| fs::metadata(path).is_ok_and(|file| file.len() > 0))
    {
        assert!(child.try_wait().unwrap().is_none(), "it ended before it could be killed");
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!((cache_files(&folder, "partial").len(), cache_files(&folder, "arrows").len()), (1, 0));
    assert_eq!(
        folder.run(&[&BENCH[..], &["--batch-size", "50000"]].concat()).json()[0]["checksum"],
        sum_below(1_500_000)
    );
    assert_eq!((cache_files(&folder, "partial").len(), cache_files(&folder, "arrows").len()), (0, 1));
}

/// A limit on file size fails a write as a full disk does, and needs no privileges.
#[test]
fn a_write_that_fails_is_a_clear_error_and_leaves_nothing() {
    let folder = Folder::with(counting(200_000));
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 400; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_colfeed")])
        .args(BENCH);
    let ran =
        Ran::from(limited.current_dir(folder.path("")).env("COLFEED_CACHE_DIR", ".cache").output().unwrap());
    assert_eq!((ran.status, &*ran.out), (Some(1), ""));
    assert_has(ran.err, &["the cache in .cache", "COLFEED_CACHE_DIR"]);
    assert!(cache_files(&folder, "partial").is_empty() && cache_files(&folder, "arrows").is_empty());
}

#[test]
fn free_space_is_checked_first() {
    let folder = Folder::with(format!("a\n{}", "1\n".repeat(600_000)));
    File::options().write(true).open(folder.path("t.csv")).unwrap().set_len(1 << 40).unwrap();
    let wide = format!("SELECT tensor({}) FROM t", ["a"; 500].join(", "));
    let error = folder
        .loader(&wide)
        .cache(CacheMode::Disk)
        .build_arrow()
        .unwrap()
        .epoch()
        .next()
        .unwrap()
        .unwrap_err();
    assert_has(error.to_string(), &["it needs", "and the disk has"]);
}

#[test]
fn eight_ranks_that_start_together_build_it_once() {
    let folder = Folder::with(counting(200_000));
    let start = |rank: usize| {
        let mut command = folder.command(&BENCH[..4]);
        command
            .args(["--world-size", "8", "--rank", &rank.to_string()])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = (0..8).map(start).collect();
    let outputs: Vec<String> =
        children.into_iter().map(|child| Ran::from(child.wait_with_output().unwrap()).out).collect();
    assert_eq!(outputs.iter().filter(|out| !out.contains("parse 0.000 s")).count(), 1, "{outputs:?}");
    let checksum =
        |out: &String| out.lines().next().unwrap().rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    assert_eq!(outputs.iter().map(checksum).sum::<f64>(), sum_below(200_000));
}

#[test]
fn eviction_takes_the_least_recently_used_and_spares_what_is_in_use() {
    let folder = Folder::with(counting(10_000));
    let sql = |name: &str| format!("SELECT id AS {name} FROM t");
    let builder = |name: &str| {
        folder.loader(&sql(name)).cache(CacheMode::Disk).disk_cache(folder.cache().max_bytes(260_000))
    };
    let cached = || {
        folder.cache().list().unwrap().into_iter().map(|entry| entry.contents.unwrap().1).collect::<Vec<_>>()
    };
    let mut held = builder("held").build_arrow().unwrap();
    held.epoch().next();
    for name in ["p", "q", "p", "r"] {
        read(builder(name));
    }
    assert_eq!(cached(), ["held", "p", "r"].map(sql));

    let listed = folder.run(&["cache", "list"]).out;
    assert_has(listed.lines().next().unwrap(), &["in use", "10000 rows", "SELECT id AS held FROM t"]);
    folder.write(".cache/mine.arrows", "not ours");
    assert_has(folder.run(&["cache", "clear"]).err, &["removed 2 entries", "kept 1 entry"]);
    assert_eq!(cached(), [sql("held")]);
    assert_eq!(epoch_ids(&mut held).concat().len(), 10_000);
    assert!(folder.path(".cache/mine.arrows").exists());
}
