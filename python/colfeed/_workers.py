"""Lets a loader and its copies in DataLoader's workers agree on where each pass starts.

The workers are usually made anew for each pass, from a parent that has not moved, and they can tell
it nothing. So the place is kept in a file that they all have open.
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

# The epoch, the position in it, and whether a pass over it has begun.
EpochPosition: TypeAlias = tuple[int, int, bool]
# Enough for the passes whose workers may still be starting.
PASSES_KEPT = 8


def in_any_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def worker_info() -> Any:
    """None unless workers share out a stream. Over a dataset with indices, each needs every row."""
    if not in_any_worker():
        return None
    data = sys.modules["torch.utils.data"]
    worker = data.get_worker_info()
    return worker if isinstance(worker.dataset, data.IterableDataset) else None


class EpochCoordinator:
    def __init__(self, inherited: Any = None) -> None:
        if inherited is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = inherited.detach()
        weakref.finalize(self, os.close, self._descriptor)
        self._passes_joined = 0

    def for_copy(self) -> Any:
        """Only a process that is being started shares the file. Any other copy makes its own."""
        starting = multiprocessing.context.get_spawning_popen()
        return multiprocessing.reduction.DupFd(self._descriptor) if starting else None

    @contextmanager
    def _entry(self, parent: int | None) -> Iterator[dict[str, Any]]:
        """Ranks that were started from one process share the file, and have an entry each."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            text = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
            entries = json.loads(text or "{}")
            yield entries.setdefault(str(parent), {"passes": []})
            os.pwrite(self._descriptor, json.dumps(entries).encode().ljust(len(text)), 0)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def publish(self, place: EpochPosition, batch_size: int) -> None:
        with self._entry(os.getpid()) as entry:
            entry.update(place=place, batch_size=batch_size, moved=False)

    def publish_batch_size(self, batch_size: int) -> None:
        with self._entry(os.getpid()) as entry:
            entry["batch_size"] = batch_size

    def moved_by_workers(self) -> EpochPosition | None:
        """The epoch that workers have begun, if they have since the last `publish`."""
        with self._entry(os.getpid()) as entry:
            return tuple(entry["place"]) if entry.get("moved") else None

    def join(self, worker: Any, place: EpochPosition, batch_size: int) -> tuple[EpochPosition, int]:
        """Where this worker's pass starts, and its batch size. The first to arrive decides."""
        parent = multiprocessing.parent_process()
        # Workers that were started together have consecutive seeds, and persistent ones keep them.
        crew = [worker.seed - worker.id, worker.num_workers, self._passes_joined]
        self._passes_joined += 1
        with self._entry(parent.pid if parent else None) as entry:
            own = [known for known in entry["passes"] if known["crew"] == crew]
            if own and worker.id not in own[-1]["joined"]:
                found = own[-1]
            else:
                epoch, _, begun = place = entry.get("place", place)
                start = [place, entry.get("batch_size", batch_size)]
                found = {"crew": crew, "joined": [], "start": start}
                passes = [*entry["passes"], found][-PASSES_KEPT:]
                entry.update(place=(epoch + begun, 0, True), moved=True, passes=passes)
            found["joined"].append(worker.id)
            return tuple(found["start"][0]), found["start"][1]
