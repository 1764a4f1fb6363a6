"""Lets a loader and its copies in DataLoader's workers agree on where each pass starts.

A pass is one iteration over the loader. DataLoader usually starts new workers for each pass, each with a copy
of the parent's loader. The parent takes no batches itself and the workers cannot report to it, so every pass
would repeat the same epoch. The position is therefore kept in a file that they all have open.
"""

import fcntl
import json
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

# The epoch, the position in it, whether a pass over it has begun, and whether its rows are in the order of
# release 0.1.0. Pickles store it as a plain tuple.
EpochPosition: TypeAlias = tuple[int, int, bool, bool]
# How many recent passes the file remembers. It must cover those whose workers may still be starting.
PASSES_KEPT = 8


def in_any_worker() -> bool:
    """Whether this process is a DataLoader's worker, over any kind of dataset."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def worker_info() -> Any:
    """torch's `WorkerInfo` if this process is one of the workers that share out an IterableDataset.

    Otherwise it returns None. That includes a worker over a map-style dataset, which needs every row.
    """
    if not in_any_worker():
        return None
    data = sys.modules["torch.utils.data"]
    worker = data.get_worker_info()
    return worker if isinstance(worker.dataset, data.IterableDataset) else None


class EpochCoordinator:
    """One process's handle on the shared file.

    The file is JSON with an entry for each parent process, because ranks that were started from one process
    share the file. An entry has these keys:

    - "place" and "batch_size": the loader's `EpochPosition` and batch size.
    - "moved": whether workers have begun a pass since the parent last published its position.
    - "passes": the recent passes. Each has the "crew" that identifies its group of workers, the ids of the
      workers that have "joined" it, and the position and batch size at its "start".
    """

    def __init__(self, inherited: Any = None) -> None:
        """Makes a new file, or takes over the one that `for_copy` returned in another process."""
        if inherited is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = inherited.detach()
        weakref.finalize(self, os.close, self._descriptor)
        self._passes_joined = 0

    def for_copy(self) -> Any:
        """What a pickled copy of the loader needs to share the file, or None if it is to make its own.

        The file is shared only when the pickle is for a process that multiprocessing is starting.
        """
        starting = multiprocessing.context.get_spawning_popen()
        return multiprocessing.reduction.DupFd(self._descriptor) if starting else None

    @contextmanager
    def _entry(self, parent: int | None) -> Iterator[dict[str, Any]]:
        """Locks the file, yields the entry of the process `parent`, and writes back any changes to it."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            text = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
            entries = json.loads(text or "{}")
            yield entries.setdefault(str(parent), {"passes": []})
            # Spaces overwrite the end of any longer text that was there.
            os.pwrite(self._descriptor, json.dumps(entries).encode().ljust(len(text)), 0)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def publish(self, position: EpochPosition, batch_size: int) -> None:
        """Records the parent's position and batch size, from which the workers' next pass starts."""
        with self._entry(os.getpid()) as entry:
            entry.update(place=position, batch_size=batch_size, moved=False)

    def publish_batch_size(self, batch_size: int) -> None:
        with self._entry(os.getpid()) as entry:
            entry["batch_size"] = batch_size

    def moved_by_workers(self) -> EpochPosition | None:
        """The epoch that workers have begun since the last `publish`, or None if they have begun none."""
        with self._entry(os.getpid()) as entry:
            return tuple(entry["place"]) if entry.get("moved") else None

    def join(self, worker: Any, position: EpochPosition, batch_size: int) -> tuple[EpochPosition, int]:
        """Returns the position at which this worker's pass starts, and its batch size.

        The first worker of a pass to arrive decides both, and the others get the same answer. `position` and
        `batch_size` are used only if the file has none.
        """
        parent = multiprocessing.parent_process()
        # This identifies the workers of one pass. Workers that were started together have consecutive seeds.
        # Persistent workers keep their seeds, so their passes are told apart by a count.
        crew = [worker.seed - worker.id, worker.num_workers, self._passes_joined]
        self._passes_joined += 1
        with self._entry(parent.pid if parent else None) as entry:
            matching = [known for known in entry["passes"] if known["crew"] == crew]
            if matching and worker.id not in matching[-1]["joined"]:
                this_pass = matching[-1]
            else:
                position = entry.get("place", position)
                start = [position, entry.get("batch_size", batch_size)]
                this_pass = {"crew": crew, "joined": [], "start": start}
                passes = [*entry["passes"], this_pass][-PASSES_KEPT:]
                # As in the native loader, a pass moves on to the next epoch if the last one was begun.
                epoch, _, begun, _ = position
                this_epoch = epoch + 1 if begun else epoch
                entry.update(place=(this_epoch, 0, True, False), moved=True, passes=passes)
            this_pass["joined"].append(worker.id)
            start_position, start_batch_size = this_pass["start"]
            return tuple(start_position), start_batch_size
