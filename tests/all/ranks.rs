//! Sharing an epoch among ranks, and stopping and resuming it, at any sizes.

use colfeed::arrow::array::RecordBatch;
use colfeed::{CacheMode, Loader, LoaderBuilder, Sample, Shuffle};
use proptest::prelude::*;

use crate::support::{Folder, counting, epoch_ids, ids, seeded};

fn world(builder: &LoaderBuilder, size: usize, batch_size: usize) -> Vec<Loader<RecordBatch>> {
    (0..size)
        .map(|rank| builder.clone().rank(rank, size).batch_size(batch_size).build_arrow().unwrap())
        .collect()
}

/// Up to `most` steps, each with the rows of all ranks in order of rank.
fn steps(ranks: &mut [Loader<RecordBatch>], most: usize) -> Vec<Vec<u64>> {
    let take = |loader: &mut Loader<RecordBatch>| {
        loader.epoch().take(most).map(|batch| ids(&batch.unwrap())).collect()
    };
    let by_rank: Vec<Vec<Vec<u64>>> = ranks.iter_mut().map(take).collect();
    assert!(
        by_rank.iter().all(|batches| batches.len() == by_rank[0].len()),
        "every rank has as many batches"
    );
    let step = |at: usize| {
        let sizes = || by_rank.iter().map(|batches| batches[at].len());
        assert!(sizes().max().unwrap() - sizes().min().unwrap() <= 1, "a step is shared out evenly");
        by_rank.iter().flat_map(|batches| batches[at].clone()).collect()
    };
    (0..by_rank[0].len()).map(step).collect()
}

fn orders() -> impl Strategy<Value = (Shuffle, CacheMode, Option<Sample>)> {
    use CacheMode::*;
    let streams = prop_oneof![Just(Shuffle::Off), (1..70usize).prop_map(Shuffle::Window)];
    prop_oneof![
        (streams, prop::sample::select(vec![Off, Memory, Disk]), Just(None)),
        (Just(Shuffle::Global), prop::sample::select(vec![Memory, Auto]), Just(None)),
        (
            Just(Shuffle::Off),
            Just(Auto),
            prop::sample::select(vec![Some(Sample::Weighted), Some(Sample::Balanced)])
        ),
    ]
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn every_row_comes_once_across_ranks_and_a_resume(
        rows in 2..150u64,
        (shuffle, cache, sample) in orders(),
        seed: u64,
        before in (1..5usize, 1..12usize),
        after in (1..5usize, 1..12usize),
        stop in 0..12usize,
    ) {
        let folder = Folder::with(counting(rows) + "bad\n");
        let sql = "SELECT id, a AS weight, b AS label FROM read_csv(t, on_bad_row => 'skip') WHERE b <> 3";
        let builder = folder.loader(sql).shuffle(shuffle).cache(cache).seed(seed);
        let builder = sample.into_iter().fold(builder, LoaderBuilder::sample);
        let alone = epoch_ids(&mut world(&builder, 1, before.0 * before.1)[0]);
        let kept: Vec<u64> = (0..rows).filter(|id| id % 7 != 3).collect();
        let mut sorted = alone.concat();
        sorted.sort_unstable();
        prop_assert!(sorted == kept || sample.is_some() && sorted.len() == kept.len());

        let mut first = world(&builder, before.0, before.1);
        let promised = first[0].batches().unwrap() as usize;
        let stop = stop.min(promised);
        let head = steps(&mut first, stop);
        prop_assert_eq!(&head[..], &alone[..stop]);
        let state = first[0].state().unwrap();
        prop_assert_eq!(&state, &first[before.0 - 1].state().unwrap());

        let mut second = world(&builder, after.0, after.1);
        second.iter_mut().for_each(|loader| loader.restore(&state).unwrap());
        let taken = [head.concat(), steps(&mut second, usize::MAX).concat()].concat();
        let left_out = second[0].stats().left_out_rows as usize;
        prop_assert!(left_out < after.0);
        prop_assert_eq!(&taken[..], &alone.concat()[..kept.len() - left_out]);
        prop_assert_eq!(steps(&mut first, usize::MAX).len(), promised);
    }
}

#[test]
fn uneven_files_give_even_batch_counts() {
    let folder = Folder::new();
    folder.write("d/1.csv", counting(7));
    folder.write("d/2.csv", "id,a,b\n7,0,0\n8,0,0\n");
    for (filter, batches, left_out) in [("", 2, 1), ("WHERE id < 7", 2, 0), ("WHERE id > 7", 0, 1)] {
        let mut ranks = world(&folder.loader(&format!("SELECT id FROM d {filter}")), 2, 2);
        assert_eq!(steps(&mut ranks, usize::MAX).len(), batches);
        assert_eq!(ranks[1].stats().left_out_rows, left_out);
    }
    let mut ranks = world(&folder.loader("SELECT id FROM d").even(false), 2, 2);
    assert_eq!([ranks[0].batches().unwrap(), ranks[1].batches().unwrap()], [3, 2]);
    assert_eq!(
        ranks.iter_mut().map(|rank| epoch_ids(rank).concat()).collect::<Vec<_>>(),
        [vec![0, 1, 4, 5, 8], vec![2, 3, 6, 7]]
    );

    let mut ranks = world(&folder.loader("SELECT id FROM d").drop_last(true), 2, 3);
    assert_eq!(
        (steps(&mut ranks, usize::MAX), ranks[0].stats().left_out_rows),
        (vec![vec![0, 1, 2, 3, 4, 5]], 3)
    );
}
