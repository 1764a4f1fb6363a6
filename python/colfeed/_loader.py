"""`Loader`, which yields a query's rows in batches for a training loop.

The native loader makes the batches. It depends on threads, so it survives neither a fork nor a pickle.
`Loader` therefore keeps what is needed to build it, which is the query's `Source`, the settings and the
position, and builds it again in each process that uses it.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from . import _native
from ._display import COLUMNS
from ._errors import SettingError
from ._facts import Column, Stats, Vocabulary
from ._mapping import mapped
from ._params import Params
from ._ragged import as_numpy
from ._source import FitSource, Path, Source, Tables
from ._transform import Transform
from ._workers import EpochCoordinator, EpochPosition, in_any_worker, worker_info
from ._wrappers import refuse_second_sharding, second_batching_warning

if TYPE_CHECKING:
    import torch

    from ._devices import Device

PICKLE_VERSION = 2


class _Share(NamedTuple):
    """Which of an epoch's batches this process takes."""

    rank: int
    world_size: int
    worker: int
    workers: int


@dataclass
class _Built:
    """The native objects of a loader. They are valid only in the process that built them, for one share."""

    process: int
    share: _Share
    query: _native.Query
    loader: _native.Loader
    convert: Callable[[Any], Any]
    # What each name of a device stands for. It is empty unless batches are tensors.
    devices: "dict[str, Device]"
    # The GPUs in use, with that of `device` last. None until the first pass chooses them.
    gpus: list[int] | None = None


class Loader:
    """Yields a query's rows in batches. Each pass over it is the next epoch.

    A batch is a dict with a tensor for each numeric column, a `Ragged` for each of `ragged()`, and a list
    for any other. It is yours to keep or change.

    Args:
        sql: The query, or several statements with the query last.
        tables: Binds names to paths, or to pandas, Polars or pyarrow tables.
        params: The value of each `$name` in the query. It is never read as SQL.
        batch_size: Rows in a batch, on each rank.
        drop_last: Leave out a last batch that is not full.
        shuffle: Permute all the rows, through a cache.
        shuffle_window: Stream, and permute each run of this many rows.
        shuffle_blocks: Shuffle with no cache: read blocks from all over the input, and mix about this many
            rows in memory, over all ranks. The input must be Parquet or uncompressed CSV.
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
        prefetch_bytes: How many bytes are parsed ahead. The default is 32 MiB.
        format: "numpy" gives arrays, and "arrow" a `pyarrow.RecordBatch`. Neither needs torch.
        device: "cpu", "cuda", "cuda:N" or "auto". "cuda" is the current GPU when the first pass begins.
        column_devices: Sends columns to devices of their own.
        transfer: How batches reach a GPU.
        map: A function of a batch, whose result the loop gets. It runs ahead, on several threads at a time.
        threads: How many threads read and run the SQL. The default is this rank's share of the cores.
        memory_limit: Bytes for sorts, joins, aggregates and fitting vocabularies.
    """

    def __init__(
        self,
        sql: str,
        tables: Tables | None = None,
        *,
        params: Params | None = None,
        batch_size: int = 100,
        drop_last: bool = False,
        shuffle: bool = False,
        shuffle_window: int | None = None,
        shuffle_blocks: int | None = None,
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
        map: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> None:
        self._settings: dict[str, Any] = {
            "batch_size": batch_size,
            "drop_last": drop_last,
            "shuffle": shuffle,
            "shuffle_window": shuffle_window,
            "shuffle_blocks": shuffle_blocks,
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
            "column_devices": {name: str(target) for name, target in (column_devices or {}).items()},
            "transfer": transfer,
            "map": map,
        }
        _check(self._settings)
        self._source = Source.of(sql, tables, params, fit, threads=threads, memory_limit=memory_limit)
        # Where a native loader starts when it is first built in a process.
        self._position: EpochPosition = (0, 0, False, False)
        # The rank and world size where this loader was pickled, for a worker that has no process group.
        self._ranks_of_parent: tuple[int, int] | None = None
        # The input files that planning found. Workers use this list, so that they all read the same files.
        self._files: str | None = None
        # The last state that was loaded in the middle of an epoch, as JSON, and the position that it gave.
        self._loaded: tuple[str, EpochPosition] | None = None
        self._coordinator = EpochCoordinator()
        self._reset_process_state()
        self._build()

    def __iter__(self) -> Iterator[Any]:
        refuse_second_sharding(self._share().world_size)
        if warning := second_batching_warning():
            self._source.warn_once(warning)
        # A worker joins its pass here and not in the generator, because it may never be asked for a batch.
        if worker := worker_info():
            position, batch_size = self._coordinator.join(worker, self._position, self.batch_size)
            loader = self._build().loader
            if not self._moved_in_worker:
                loader.move_to(*position)
            loader.set_batch_size(batch_size)
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        """Yields one pass. As a generator it starts late, so `set_epoch` still takes effect after `iter`."""
        built = self._build()
        self._catch_up_with_workers()
        self._check_loaded_state()
        if built.gpus is None:
            built.gpus = _use_devices(built, self._settings)
        epoch = built.loader.epoch()
        self._record_move()
        moves_at_start = self._moves
        self._moved_in_worker = False
        try:
            # An older pickle has no such setting.
            if (function := self._settings.get("map")) is not None:
                yield from mapped(epoch, built.convert, function, built.gpus)
            else:
                while (batch := epoch.next_batch()) is not None:
                    yield built.convert(batch)
            if self._moves != moves_at_start:
                raise SettingError(
                    "this pass was ended by another pass, set_epoch or load_state_dict. "
                    "For two passes at once, make two loaders"
                )
        finally:
            # A forked child inherits this generator, but may not use the parent's epoch.
            if built.process == os.getpid():
                epoch.close()

    def __repr__(self) -> str:
        def described(column: Column) -> str:
            sides = ["ragged" if column.ragged else self.batch_size, *column.shape]
            kind = f"{column.dtype}[{', '.join(map(str, sides))}]" if column.dtype else "list"
            return f"{column.name}: {kind}"

        columns = list(self.schema.values())
        shown = [*map(described, columns[:COLUMNS])] + (["…"] if len(columns) > COLUMNS else [])
        defaults = Loader.__init__.__kwdefaults__ or {}
        changed = (
            f"{name}={value!r}"
            for name, value in self._settings.items()
            if name == "batch_size" or value not in (defaults[name], {})
        )
        return f"Loader({', '.join(shown)}; {', '.join(changed)})"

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
        """Changes the batch size from the next batch on. DataLoader's workers use it from their next pass."""
        self._build().loader.set_batch_size(rows)
        self._settings["batch_size"] = rows
        self._coordinator.publish_batch_size(self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Gives the next pass this number, from 0. A restored position in that epoch is kept."""
        # accelerate calls this on every rank, before it starts any workers.
        refuse_second_sharding(self._share().world_size)
        self._catch_up_with_workers()
        self._build().loader.set_epoch(epoch)
        self._record_move()

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Lightning calls `loader.batch_sampler.sampler.set_epoch`."""
        return SimpleNamespace(sampler=self)

    def state_dict(self) -> dict[str, Any]:
        """Names the next row that has not been taken. It is plain JSON, and the same on every rank."""
        if worker_info() or self._coordinator.moved_by_workers():
            raise SettingError(
                "the loader cannot tell how many batches were taken from DataLoader's workers. Use "
                "num_workers=0, which parses in parallel too, and give your own work on each batch to "
                "Loader(map=...). Or call set_epoch to save an epoch's start"
            )
        self._check_loaded_state()
        state: dict[str, Any] = json.loads(self._build().loader.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass finish the saved epoch, at any world size and batch size."""
        loader, text = self._build().loader, json.dumps(state)
        loader.restore(text)
        self._loaded = (text, loader.place()) if state["position"] else None
        self._record_move()

    @property
    def schema(self) -> dict[str, Column]:
        """The columns of each batch, by name. They are known before the first batch is made."""
        return {
            name: Column(
                name,
                dtype,
                tuple(shape),
                sources,
                [Vocabulary(range(start, end), *others) for start, end, *others in vocabularies],
                ragged,
            )
            for name, dtype, shape, sources, vocabularies, ragged in self._build().loader.schema()
        }

    @property
    def stats(self) -> Stats:
        """Counts and times in this process, of the current epoch or, between epochs, of the last one."""
        (*counts, blank_images), (*seconds, query, serial), summary = self._build().loader.stats()
        fields: list[Any] = [*counts, *seconds, summary, query, serial, blank_images]
        return Stats(*fields)

    @property
    def fit(self) -> _native.Fit:
        """What the query's fitted functions have learned."""
        return self._build().query.fit()

    def transform(self, *, table: str | None = None, filters: bool = True) -> Transform:
        """The query as a function of new rows, without what only labels and splits need.

        Args:
            table: The table whose rows it is given. The default is the first in `FROM`, unless a larger one
                has the label and is needed for the features too. It loads any other that it joins.
            filters: Whether `WHERE` applies to the given rows. A condition on a label or a split never does.
        """
        return Transform(self._build().query.transform(table, filters))

    def __getstate__(self) -> dict[str, Any]:
        """The keys and values of this dict are a stored format, of version `PICKLE_VERSION`."""
        if moved := self._coordinator.moved_by_workers():
            # How far the workers have got is unknown, so the copy starts with the next epoch.
            self._position = (moved[0] + 1, 0, False, False)
        elif built := self._built_here():
            self._position = built.loader.place()
        shared_file = self._coordinator.for_copy()
        return {
            "version": PICKLE_VERSION,
            "source": vars(self._source),
            "settings": self._settings,
            "place": self._position,
            "loaded": self._loaded,
            "ranks": _distributed_ranks(),
            "board": shared_file,
            # Only a process that is being started gets the list of files. Any other copy lists them again.
            "files": shared_file and self._files,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in (1, PICKLE_VERSION):
            raise SettingError(f"the pickled loader has format version {state['version']}. Upgrade colfeed")
        self._source, self._settings = Source(**state["source"]), dict(state["settings"])
        self._position, self._ranks_of_parent = state["place"], state["ranks"]
        if state["version"] == 1:
            epoch, position, begun = state["place"]
            self._position = (epoch, position, begun, True)
        self._coordinator = EpochCoordinator(state["board"])
        self._files, self._loaded = state.get("files"), state.get("loaded")
        self._reset_process_state()
        _register_with_torch()

    def _reset_process_state(self) -> None:
        self._built: _Built | None = None
        # How often the loader has been moved. A pass that ends early can tell from this why it did.
        self._moves = 0
        # Whether code in this worker has moved the loader since its last pass. If so, the next pass starts
        # from there, and not from the position that the coordinator gives.
        self._moved_in_worker = False

    def _check_loaded_state(self) -> None:
        """A pickled copy looks up its files again. If they have changed, its position is refused here."""
        loader = self._build().loader
        if self._loaded and loader.place() == self._loaded[1]:
            loader.restore(self._loaded[0])

    def _catch_up_with_workers(self) -> None:
        """In the parent, moves the loader to the epoch that DataLoader's workers have begun, if any."""
        if not worker_info() and (position := self._coordinator.moved_by_workers()):
            self._build().loader.move_to(*position)

    def _record_move(self) -> None:
        """Notes that the native loader has moved. In the parent, this also tells future workers."""
        self._moves += 1
        self._moved_in_worker = bool(worker_info())
        if not worker_info():
            self._position = self._build().loader.place()
            self._coordinator.publish(self._position, self.batch_size)

    def _share(self) -> _Share:
        """Works out the share on each call, since a process group often starts after the loader is made."""
        worker = worker_info()
        rank, world_size = self._settings["rank"], self._settings["world_size"]
        distributed = _distributed_ranks() or (self._ranks_of_parent if in_any_worker() else None)
        if world_size is None:
            world_size = distributed[1] if distributed else 1
        if rank is None and world_size != 1 and not distributed:
            raise SettingError("world_size needs a rank, because torch.distributed is not running")
        if rank is None:
            rank = distributed[0] if distributed and world_size != 1 else 0
        if worker:
            return _Share(rank, world_size, worker.id, worker.num_workers)
        return _Share(rank, world_size, worker=0, workers=1)

    def _built_here(self) -> _Built | None:
        return self._built if self._built and self._built.process == os.getpid() else None

    def _build(self) -> _Built:
        """Returns the native objects for this process, and builds them if necessary.

        They are built again after a fork, which no thread survives, and when the process's share changes.
        """
        share = self._share()
        built = self._built_here()
        if built and built.share == share:
            return built
        convert = _converter(self._settings["format"])
        devices = built.devices if built else _checked_devices(self._settings, self._source.warn_once)
        query = built.query if built else self._source.plan(self._files, **_fit_cache(self._settings))
        self._files = self._files or query.files()
        settings = self._settings | {"rank": share.rank, "world_size": share.world_size}
        worker = (share.worker, share.workers)
        loader = _native.Loader(query, settings, worker, settings["format"] == "arrow")
        if columns := set(self._settings["column_devices"]):
            for name in columns - {column[0] for column in loader.schema()}:
                raise SettingError(f"column_devices names {name}, and the query has no such column")
        loader.move_to(*(built.loader.place() if built else self._position))
        self._built = _Built(os.getpid(), share, query, loader, convert, devices)
        _register_with_torch()
        return self._built


def _check(settings: Mapping[str, Any]) -> None:
    if settings["batch_size"] is None:
        raise SettingError("batch_size must be a number. None is for a DataLoader around the loader")
    if not (settings["map"] is None or callable(settings["map"])):
        raise SettingError(f"map must be a function of a batch, not {type(settings['map']).__name__}")
    if settings["format"] not in ("torch", "numpy", "arrow"):
        raise SettingError(f"the format must be torch, numpy or arrow, not {settings['format']}")
    if settings["format"] != "torch" and (
        _devices(settings) - {"cpu", "auto"} or settings["transfer"] == "resident"
    ):
        raise SettingError(f"{settings['format']} batches are in main memory. Only tensors go to a device")


def _fit_cache(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that tell `Source.plan` where another process may have left the query's fit."""
    return {"uses_cache": settings["cache"] in ("auto", "disk"), "cache_dir": settings["cache_dir"]}


def _devices(settings: Mapping[str, Any]) -> set[str]:
    return {settings["device"], *settings["column_devices"].values()}


def _converter(format: str) -> Callable[[Any], Any]:
    """The function that finishes native batches."""
    if format == "arrow":
        return lambda batch: batch
    if format == "numpy":
        return as_numpy
    try:
        from ._views import as_tensors
    except ModuleNotFoundError as cause:
        cause.add_note('colfeed needs torch for tensors. Install it, or use format="numpy"')
        raise
    return as_tensors


def _checked_devices(settings: Mapping[str, Any], warn: Callable[[str], None]) -> "dict[str, Device]":
    if settings["format"] != "torch":
        return {}
    from ._devices import Device

    return {name: Device(name, warn) for name in _devices(settings)}


def _use_devices(built: _Built, settings: Mapping[str, Any]) -> list[int]:
    """Chooses each column's GPU, and tells the native loader. Returns the value for `built.gpus`."""
    gpus = {name: device.gpu() for name, device in built.devices.items()}
    in_use = [gpus[name] for name in sorted(gpus, key=lambda name: name == settings["device"])]
    if settings["transfer"] == "resident" or any(gpu is not None for gpu in in_use):
        from ._torch_backend import Torch

        names = (
            settings["column_devices"].get(name, settings["device"]) for name, *_ in built.loader.schema()
        )
        built.loader.use_devices(Torch(), [gpus[name] for name in names])
    return [gpu for gpu in in_use if gpu is not None]


def _distributed_ranks() -> tuple[int, int] | None:
    """The rank and world size of `torch.distributed`, or None if it is not running."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _register_with_torch() -> None:
    """Makes `Loader` a virtual subclass of IterableDataset, if torch has been imported.

    DataLoader iterates only over an IterableDataset, and a real subclass would have to import torch.
    """
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(Loader)
