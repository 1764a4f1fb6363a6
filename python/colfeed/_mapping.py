"""Runs the function of `Loader(map=...)` ahead of the loop."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

from . import _native

# More threads would mostly wait for the GIL, and each holds a batch.
MAX_THREADS = 8


def mapped(
    epoch: "_native.Epoch", convert: Callable[[Any], Any], function: Callable[[Any], Any], gpus: list[int]
) -> Iterator[Any]:
    """Yields what `function` makes of each batch, in order.

    Batches are taken from `epoch` early, but the loader moves past one only when its result is yielded. The
    threads are Python's own, so that the interpreter waits for them when it exits.
    """
    threads = min(epoch.hold_back(), MAX_THREADS)
    pool = ThreadPoolExecutor(threads, "colfeed-map")
    results = _started(epoch, lambda batch: pool.submit(_on_loops_streams(function, gpus), convert(batch)))
    ahead: deque[Future[Any]] = deque()
    try:
        while True:
            asked = time.perf_counter()
            # The first call runs alone, because a tokenizer changes its settings then, and no other thread
            # may be using it.
            first = ahead.popleft() if ahead else next(results, None)
            result = first.result() if first else None
            ahead.extend(islice(results, threads + 1 - len(ahead)))
            if not epoch.confirm(time.perf_counter() - asked):
                return
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def _started(epoch: "_native.Epoch", start: Callable[[Any], Future[Any]]) -> Iterator[Future[Any]]:
    """The loader's error becomes a failed future, so that it is raised after the batches before it."""
    try:
        while (batch := epoch.next_batch()) is not None:
            yield start(batch)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        yield failed


def _on_loops_streams(function: Callable[[Any], Any], gpus: list[int]) -> Callable[[Any], Any]:
    """A batch on a GPU is ready only on the loop's CUDA stream, and each thread has a stream of its own.

    Setting a stream also makes its GPU the current one, so the last of `gpus` is that for `function`.
    """
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return function
    streams = [torch.cuda.current_stream(gpu) for gpu in gpus] or [torch.cuda.current_stream()]

    def on_streams(batch: Any) -> Any:
        # They are not set back, which would open a CUDA context on GPU 0. The thread is ours alone.
        for stream in streams:
            torch.cuda.set_stream(stream)
        return function(batch)

    return on_streams
