//! The rows of a sort in memory: collecting them, and copying them out in another order.

use std::collections::VecDeque;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use colfeed_tensor::{OutputPool, RowPicker, bytes_per_row};
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;

use crate::error::Result;
use crate::exec::{BatchStarts, RunContext, batch_of, huge_page_pool, jobs_in_flight, on_worker};

/// About how many bytes of rows one job copies.
pub(super) const JOB_BYTES: usize = 2 << 20;
/// Fewer bytes of rows than this are not worth huge pages.
pub(super) const MIN_HUGE_PAGE_BYTES: usize = 16 << 20;

/// Some batches, of which there is at least one, from which any rows can be copied.
pub(super) struct Pickers {
    schema: SchemaRef,
    starts: BatchStarts,
    columns: Vec<RowPicker>,
}

impl Pickers {
    pub fn new(batches: &[RecordBatch]) -> Self {
        let picker = |at| RowPicker::new(batches.iter().map(|batch| batch.column(at).clone()).collect());
        Self {
            schema: batches[0].schema(),
            starts: BatchStarts::new(batches.iter().map(|batch| batch.num_rows() as u64)),
            columns: (0..batches[0].num_columns()).map(picker).collect(),
        }
    }

    /// `rows` count over all the batches.
    pub fn copy(&self, rows: impl Iterator<Item = u64>, pool: &OutputPool) -> Result<RecordBatch> {
        let picks: Vec<(usize, usize)> = rows.map(|row| self.starts.locate(row)).collect();
        let columns =
            self.columns.iter().map(|picker| picker.pick(&picks, pool)).collect::<Result<_, _>>()?;
        batch_of(&self.schema, columns, picks.len())
    }
}

/// Reads all of `input`, and has the workers move it to huge pages if it is large. To read rows in no order from ordinary
/// pages takes several times as long as that copy. The error is DataFusion's, so that one from the input keeps its type.
pub(super) async fn collect_on_huge_pages(
    mut input: SendableRecordBatchStream,
    run: &RunContext,
) -> datafusion::error::Result<Vec<RecordBatch>> {
    let (row_bytes, pool) = (bytes_per_row(input.schema().fields()), huge_page_pool(0));
    let (mut collected, mut jobs, mut group) = (Vec::new(), VecDeque::new(), Vec::new());
    let (mut all_bytes, mut group_bytes) = (0, 0);
    while let Some(batch) = input.try_next().await? {
        all_bytes += batch.num_rows() * row_bytes;
        if all_bytes < MIN_HUGE_PAGE_BYTES {
            collected.push(batch);
            continue;
        }
        group_bytes += batch.num_rows() * row_bytes;
        group.push(batch);
        if group_bytes >= JOB_BYTES {
            let (pickers, pool, metrics) =
                (Pickers::new(&std::mem::take(&mut group)), pool.clone(), run.metrics.clone());
            jobs.push_back(on_worker(&run.workers, move || {
                metrics.query.time(|| pickers.copy(0..pickers.starts.rows(), &pool))
            }));
            group_bytes = 0;
        }
        if jobs.len() > jobs_in_flight(run.workers.current_num_threads())
            && let Some(oldest) = jobs.pop_front()
        {
            collected.push(oldest.await?);
        }
    }
    for job in jobs {
        collected.push(job.await?);
    }
    collected.extend(group);
    Ok(collected)
}
