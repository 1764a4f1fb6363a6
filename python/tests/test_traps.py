"""Settings that would lose, repeat or share rows, and the messages for running out of room."""

import ctypes
import os
import resource
import subprocess
import sys

import colfeed
import pandas as pd
import pyarrow as pa
import pytest
from support import counter, counting, ids, write

import torch

GROUPS = "SELECT min(id) AS id FROM t GROUP BY s"


def test_each_row_of_a_large_frame_gets_its_own_embedding():
    frame = pd.DataFrame({"id": range(100_000), "emb": [[id, 0] for id in range(100_000)]})
    batches = list(colfeed.Loader("SELECT id, emb FROM t", {"t": frame}, batch_size=999))
    assert torch.cat([batch["emb"][:, 0] for batch in batches]).tolist() == list(range(100_000))


def many_groups():
    return {
        "t": write("t.csv", "id,s\n" + "".join(f"{id},k{id * 7919 % 100_000}\n" for id in range(100_000)))
    }


def state_after(batches, loader):
    taken = [id for _, batch in zip(range(batches), loader, strict=False) for id in batch["id"].tolist()]
    return taken, loader.state_dict()


def test_a_state_is_refused_under_a_memory_limit_that_could_change_the_order():
    def loader(limit, sql=GROUPS):
        return colfeed.Loader(sql, many_groups(), batch_size=10_000, memory_limit=limit)

    taken, state = state_after(5, loader(4_000_000))
    with pytest.raises(
        colfeed.SettingError, match="with a memory limit of 4000000 bytes, and this loader has no"
    ):
        loader(None).load_state_dict(state)
    resumed = loader(4_000_000)
    resumed.load_state_dict(state)
    assert sorted(taken + ids(resumed)) == list(range(100_000))

    loader(4_000_000).load_state_dict(loader(None).state_dict())
    loader(4_000_000, "SELECT id FROM t").load_state_dict(state_after(1, loader(None, "SELECT id FROM t"))[1])


def test_a_cache_has_the_order_of_its_own_memory_limit():
    for limit in [None, 4_000_000]:
        cached, uncached = (
            ids(colfeed.Loader(GROUPS, many_groups(), batch_size=10_000, memory_limit=limit, cache=cache))
            for cache in ["disk", "off"]
        )
        assert cached == uncached


def test_a_state_is_refused_for_other_chunks_or_another_fit_that_could_change_the_order():
    whole = pa.table({"id": range(50)})
    chunked = pa.concat_tables([whole[:9], whole[9:]])
    tied = "SELECT id FROM t ORDER BY id % 2"
    with pytest.raises(colfeed.SettingError, match="other chunks"):
        colfeed.Loader(tied, {"t": chunked}).load_state_dict(
            state_after(1, colfeed.Loader(tied, {"t": whole}, batch_size=5))[1]
        )

    chosen = "SELECT id FROM (SELECT id, minmax(id) AS scaled FROM t) WHERE scaled > 0.5"
    state = state_after(1, colfeed.Loader(chosen, {"t": whole}, batch_size=5))[1]
    with pytest.raises(colfeed.SettingError, match="another fit"):
        colfeed.Loader(chosen, {"t": whole}, fit=colfeed.query(chosen, {"t": whole[:9]})).load_state_dict(
            state
        )


@pytest.mark.parametrize("wrapped", ["struct(x)", "struct(struct(x))"])
def test_changing_a_column_in_place_changes_no_other(wrapped):
    sql = f"SELECT x, {wrapped} AS s FROM (SELECT tensor(a, b) AS x FROM t)"
    batch = next(iter(colfeed.Loader(sql, {"t": counting(50)}, batch_size=10, format="arrow")))
    before, numbers = batch["s"].to_pylist(), batch["x"].values.buffers()[1]
    ctypes.memset(numbers.address, 0, 10 * 2 * 4)
    assert batch["x"].to_pylist() == [[0, 0]] * 10
    assert batch["s"].to_pylist() == before


def test_a_cache_that_freezes_random_says_so(recwarn):
    sql, table = "SELECT id, random() AS noise FROM t", {"t": counting(5)}
    colfeed.Loader(sql, table, shuffle_window=5)
    assert not recwarn
    with pytest.warns(colfeed.ColfeedWarning, match="drawn once, and every epoch gets the same values"):
        colfeed.Loader(sql, table, shuffle=True)


def test_batching_the_batches_gets_a_warning(recwarn):
    assert len(list(torch.utils.data.DataLoader(counter(8, batch_size=2), batch_size=None))) == 4
    assert not recwarn
    with pytest.warns(colfeed.ColfeedWarning, match="batching those again.*batch_size=None"):
        assert next(iter(torch.utils.data.DataLoader(counter(8, batch_size=2), batch_size=4)))[
            "id"
        ].shape == (4, 2)


def test_an_unknown_split_lists_those_that_there_are():
    sql = "SELECT id, split(id, train => 0.5, valid => 0.5) AS split FROM t"
    with pytest.warns(
        colfeed.ColfeedWarning, match="no row has the split 'val'. The splits are 'train', 'valid'"
    ):
        assert ids(colfeed.Loader(sql, {"t": counting(50)}, split="val")) == []


def test_advice_in_python_names_no_flag():
    with pytest.raises(colfeed.SqlError, match=r'Bind one with tables=\{"train": ...\},'):
        colfeed.query("SELECT * FROM train")
    colfeed.export("SELECT 1", "out.parquet")
    with pytest.raises(colfeed.Error, match="use overwrite=True"):
        colfeed.export("SELECT 1", "out.parquet")


def test_a_join_that_runs_out_of_memory_says_what_to_change():
    query = colfeed.query(
        "SELECT * FROM t l JOIN t r USING (id)", {"t": counting(200_000)}, memory_limit=1 << 20
    )
    with pytest.raises(
        colfeed.SettingError, match="limit of 1.00 MiB.*smaller side in memory.*, or raise memory_limit$"
    ):
        query.to_arrow()


@pytest.mark.parametrize("fault", ["no folder", "no room"])
def test_a_spill_that_fails_names_the_folder(fault, tmp_path):
    counting(300_000)
    sql = "SELECT * FROM 't.csv' ORDER BY -id"
    sort = f"import colfeed; colfeed.query({sql!r}, memory_limit=4 << 20).to_arrow()"
    folder = tmp_path / "absent" / "spills" if fault == "no folder" else tmp_path
    # A limit on the size of files fails a write as a full disk does.
    done = subprocess.run(
        [sys.executable, "-B", "-c", sort],
        env=os.environ | {"TMPDIR": str(folder)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
    )
    message = done.stderr.splitlines()[-1]
    assert (
        message.startswith("colfeed.IoError")
        and f"cannot spill to {folder}:" in message
        and "TMPDIR" in message
    )


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT tensor(a, b, count(*)) FROM t",
        "SELECT * FROM t WHERE tensor(a, b, shape => [1, 2])",
        "SELECT tensor(a, nope) FROM t, unnest([1, 2])",
        "SELECT upper(tensor(a / 2))  FROM t",
        "SELECT a IN (SELECT b FROM t) FROM t",
        "SELECT * FROM t PIVOT (sum(a) FOR b IN (1))",
        "SELECT * FROM t, LATERAL (SELECT tensor(t.a))",
        "SELECT array_length(a) FROM t",
        "SELECT DISTINCT tensor(a) FROM t ORDER BY hash_bucket(b + 1, 5)",
    ],
)
def test_no_message_has_an_internal_name_or_debug_text(sql):
    with pytest.raises(colfeed.Error) as raised:
        colfeed.query(sql, {"t": counting(3)}).to_arrow()
    for sign in [
        "#",
        "{",
        "<",
        "Int64",
        "Utf8",
        "FixedSizeList",
        "DataFusion",
        "Internal error",
        "as_double",
    ]:
        assert sign not in str(raised.value)
