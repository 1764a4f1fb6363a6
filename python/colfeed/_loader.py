"""Batches for a training loop."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._errors import SettingError
from ._facts import Column, Stats, Vocabulary
from ._source import FitSource, Path, Source, Tables
from ._workers import EpochCoordinator, EpochPosition, in_any_worker, worker_info
from ._wrappers import refuse_second_sharding, second_batching_warning

if TYPE_CHECKING:
    import torch

PICKLE_VERSION = 1


@dataclass
class _Built:
    """What exists in one process only."""

    process: int
    share: tuple[int, int, int, int]
    query: _native.Query
    loader: _native.Loader
    convert: Callable[[Any], Any]


class Loader:
    """Yields a query's rows in batches. Each pass over it is the next epoch.

    A batch is a dict with a tensor for each numeric column and a list for any other. It is yours to
    keep or change.

    Args:
        sql: The query, or several statements with the query last.
        tables: Binds names to paths, or to pandas, Polars or pyarrow tables.
        batch_size: Rows in a batch, on each rank.
        drop_last: Leave out a last batch that is not full.
        shuffle: Permute all the rows, through a cache.
        shuffle_window: Stream, and permute each run of this many rows.
        seed: With the epoch's number, it decides the order.
        sample: Draw rows with replacement, by `weight` or evenly over the values of `label`.
        epoch_rows: How many rows an epoch draws, over all ranks.
        split: Keep only the rows whose column `split` has this value.
        fit: A saved fit's path, a `Fit` or another loader. The query then fits nothing.
        rank: This process's number. By default it is that of `torch.distributed`, or 0.
        world_size: The processes that share each epoch, with the same default.
        even: Give every rank the same number of batches. For evaluation, False keeps every row.
        cache: Where parsed rows are kept between epochs.
        cache_dir: The folder for a cache on disk, in place of `COLFEED_CACHE_DIR`.
        prefetch_bytes: How much is parsed ahead. The default is 32 MiB.
        format: "numpy" gives arrays, and "arrow" a `pyarrow.RecordBatch`. Neither needs torch.
        device: "cpu", "cuda", "cuda:N" or "auto".
        column_devices: Sends columns to devices of their own.
        transfer: How batches reach a GPU.
        threads: How many parse. The default is one for each core.
        memory_limit: Bytes for sorts, joins and aggregates.
    """

    def __init__(
        self,
        sql: str,
        tables: Tables | None = None,
        *,
        batch_size: int = 100,
        drop_last: bool = False,
        shuffle: bool = False,
        shuffle_window: int | None = None,
        seed: int = 0,
        sample: Literal["weighted", "balanced"] | None = None,
        epoch_rows: int | None = None,
        split: str | None = None,
        fit: FitSource | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        cache: Literal["auto", "disk", "memory", "off"] = "auto",
        cache_dir: Path | None = None,
        prefetch_bytes: int | None = None,
        format: Literal["torch", "numpy", "arrow"] = "torch",
        device: "str | torch.device" = "cpu",
        column_devices: "Mapping[str, str | torch.device] | None" = None,
        transfer: Literal["copy", "mapped", "resident"] = "copy",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> None:
        self._settings: dict[str, Any] = {
            "batch_size": batch_size,
            "drop_last": drop_last,
            "shuffle": shuffle,
            "shuffle_window": shuffle_window,
            "seed": seed,
            "sample": sample,
            "epoch_rows": epoch_rows,
            "split": split,
            "rank": rank,
            "world_size": world_size,
            "even": even,
            "cache": cache,
            "cache_dir": cache_dir and os.path.abspath(cache_dir),
            "prefetch_bytes": prefetch_bytes,
            "format": format,
            "device": str(device),
            "column_devices": {name: str(own) for name, own in (column_devices or {}).items()},
            "transfer": transfer,
        }
        _check(self._settings)
        self._source = Source.of(sql, tables, fit, threads=threads, memory_limit=memory_limit)
        self._place: EpochPosition = (0, 0, False)
        self._ranks_of_parent: tuple[int, int] | None = None
        self._files: str | None = None
        self._coordinator = EpochCoordinator()
        self._forget_process()
        self._build()

    def __iter__(self) -> Iterator[Any]:
        refuse_second_sharding(self._share()[1])
        if warning := second_batching_warning():
            self._source.warn_once(warning)
        # A worker has to join its pass even if it is never asked for a batch.
        if worker := worker_info():
            place, batch_size = self._coordinator.join(worker, self._place, self.batch_size)
            loader = self._build().loader
            if not self._moved_in_worker:
                loader.move_to(*place)
            loader.set_batch_size(batch_size)
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        """The pass starts with its first batch, so `set_epoch` still counts after `iter`."""
        built = self._build()
        self._catch_up()
        epoch = built.loader.epoch()
        self._publish()
        moves, self._moved_in_worker = self._moves, False
        try:
            while (batch := epoch.next_batch()) is not None:
                yield built.convert(batch)
            if self._moves != moves:
                raise SettingError(
                    "this pass was ended by another pass, set_epoch or load_state_dict. "
                    "For two passes at once, make two loaders"
                )
        finally:
            if built.process == os.getpid():
                epoch.close()

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. It may scan the input once."""
        return self._build().loader.batches()

    @property
    def rows(self) -> int:
        """The rows in a whole epoch, over all ranks. It may scan the input once."""
        return self._build().loader.rows()

    @property
    def batch_size(self) -> int:
        """Rows in a full batch."""
        return int(self._settings["batch_size"])

    def set_batch_size(self, rows: int) -> None:
        """Changes the size from the next batch on. Workers take it up with their next pass."""
        self._build().loader.set_batch_size(rows)
        self._settings["batch_size"] = rows
        self._coordinator.publish_batch_size(self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Gives the next pass this number, from 0. A restored position in that epoch is kept."""
        # accelerate calls this on every rank, before it starts any workers.
        refuse_second_sharding(self._share()[1])
        self._catch_up()
        self._build().loader.set_epoch(epoch)
        self._publish()

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Lightning calls `loader.batch_sampler.sampler.set_epoch`."""
        return SimpleNamespace(sampler=self)

    def state_dict(self) -> dict[str, Any]:
        """Names the next row that has not been taken. It is plain JSON, and the same on every rank."""
        if worker_info() or self._coordinator.moved_by_workers():
            raise SettingError(
                "the loader cannot tell how many batches were taken from DataLoader's workers. Use "
                "num_workers=0, which parses in parallel too, or call set_epoch to save an epoch's start"
            )
        state: dict[str, Any] = json.loads(self._build().loader.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass finish the saved epoch, at any world size and batch size."""
        self._build().loader.restore(json.dumps(state))
        self._publish()

    @property
    def schema(self) -> dict[str, Column]:
        """The columns of each batch, by name. It is known before the first one."""
        return {
            name: Column(
                name,
                dtype,
                tuple(shape),
                sources,
                [Vocabulary(range(start, end), size, values) for start, end, size, values in vocabularies],
            )
            for name, dtype, shape, sources, vocabularies in self._build().loader.schema()
        }

    @property
    def stats(self) -> Stats:
        """Counts and times of the current epoch, or the last, in this process."""
        counts, seconds, summary = self._build().loader.stats()
        fields: list[Any] = [*counts, *seconds, summary]
        return Stats(*fields)

    @property
    def fit(self) -> _native.Fit:
        """What the query's fitted functions have learned."""
        return self._build().query.fit()

    def __getstate__(self) -> dict[str, Any]:
        if moved := self._coordinator.moved_by_workers():
            self._place = (moved[0] + 1, 0, False)
        elif own := self._built_here():
            self._place = own.loader.place()
        board = self._coordinator.for_copy()
        return {
            "version": PICKLE_VERSION,
            "source": vars(self._source),
            "settings": self._settings,
            "place": self._place,
            "ranks": _distributed_ranks(),
            "board": board,
            # A pickle that is kept finds its files anew.
            "files": board and self._files,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != PICKLE_VERSION:
            raise SettingError(f"the pickled loader has format version {state['version']}. Upgrade colfeed")
        self._source, self._settings = Source(**state["source"]), dict(state["settings"])
        self._place, self._ranks_of_parent = state["place"], state["ranks"]
        self._coordinator = EpochCoordinator(state["board"])
        self._files = state.get("files")
        self._forget_process()
        _register_with_torch()

    def _forget_process(self) -> None:
        self._built: _Built | None = None
        # How often the loader has been moved, and whether that was since a worker's last pass.
        self._moves, self._moved_in_worker = 0, False

    def _catch_up(self) -> None:
        if not worker_info() and (place := self._coordinator.moved_by_workers()):
            self._build().loader.move_to(*place)

    def _publish(self) -> None:
        self._moves, self._moved_in_worker = self._moves + 1, bool(worker_info())
        if not worker_info():
            self._place = self._build().loader.place()
            self._coordinator.publish(self._place, self.batch_size)

    def _share(self) -> tuple[int, int, int, int]:
        """Rank, world size, worker and workers. A process group often starts after the loader is made."""
        worker, rank, world_size = worker_info(), self._settings["rank"], self._settings["world_size"]
        found = _distributed_ranks() or (self._ranks_of_parent if in_any_worker() else None)
        if world_size is None:
            world_size = found[1] if found else 1
        if rank is None and world_size != 1 and not found:
            raise SettingError("world_size needs a rank, because torch.distributed is not running")
        if rank is None:
            rank = found[0] if found and world_size != 1 else 0
        return (rank, world_size, worker.id, worker.num_workers) if worker else (rank, world_size, 0, 1)

    def _built_here(self) -> _Built | None:
        return self._built if self._built and self._built.process == os.getpid() else None

    def _build(self) -> _Built:
        """It is built again after a fork, which no thread survives, and when its share changes."""
        share = self._share()
        own = self._built_here()
        if own and own.share == share:
            return own
        convert, allocate = _converter(self._settings, self._source.warn_once)
        query = own.query if own else self._source.plan(self._files)
        self._files = self._files or query.files()
        settings = self._settings | {"rank": share[0], "world_size": share[1]}
        loader = _native.Loader(query, settings, share[2:], settings["format"] == "arrow", allocate)
        if columns := set(self._settings["column_devices"]):
            for name in columns - {column[0] for column in loader.schema()}:
                raise SettingError(f"column_devices names {name}, and the query has no such column")
        loader.move_to(*(own.loader.place() if own else self._place))
        self._built = _Built(os.getpid(), share, query, loader, convert)
        _register_with_torch()
        return self._built


def _check(settings: Mapping[str, Any]) -> None:
    if settings["batch_size"] is None:
        raise SettingError("batch_size must be a number. None is for a DataLoader around the loader")
    if settings["format"] not in ("torch", "numpy", "arrow"):
        raise SettingError(f"the format must be torch, numpy or arrow, not {settings['format']}")
    if settings["format"] != "torch" and (
        _devices(settings) - {"cpu", "auto"} or settings["transfer"] == "resident"
    ):
        raise SettingError(f"{settings['format']} batches are in main memory. Only tensors go to a device")


def _devices(settings: Mapping[str, Any]) -> set[str]:
    return {settings["device"], *settings["column_devices"].values()}


def _converter(
    settings: Mapping[str, Any], warn: Callable[[str], None]
) -> tuple[Callable[[Any], Any], Callable[[int], object] | None]:
    """What turns the library's batches into the caller's, and what gives memory for them."""
    if settings["format"] == "arrow":
        return (lambda batch: batch), None
    if settings["format"] == "numpy":
        return _numpy_batch, None
    try:
        from ._tensors import Tensors
    except ModuleNotFoundError as cause:
        cause.add_note('colfeed needs torch for tensors. Install it, or use format="numpy"')
        raise
    tensors = Tensors(settings["device"], settings["column_devices"], settings["transfer"], warn)
    return tensors, tensors.allocate


def _numpy_batch(batch: dict[str, Any]) -> dict[str, Any]:
    import numpy

    return {
        name: column
        if isinstance(column, list)
        else numpy.frombuffer(column, column.dtype).reshape(column.shape)
        for name, column in batch.items()
    }


def _distributed_ranks() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _register_with_torch() -> None:
    """DataLoader iterates only over an IterableDataset, and subclassing one would import torch."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(Loader)
