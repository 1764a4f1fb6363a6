"""A progress bar for a notebook. In a terminal the native module draws its own."""

import multiprocessing
import sys
import time
from importlib import import_module
from typing import Any

# A job that ends sooner than this shows no bar.
SECONDS_BEFORE_FIRST = 0.5
SECONDS_BETWEEN = 0.2


class NotebookProgress:
    """Shows the jobs of one query in turn. It is plain HTML, so that it needs no widget extension."""

    def __init__(self) -> None:
        self._next_time: float | None = None
        self._output: Any = None

    @staticmethod
    def if_in_notebook() -> "NotebookProgress | None":
        ipython = sys.modules.get("IPython")
        is_in_kernel = ipython and hasattr(ipython.get_ipython(), "kernel")
        # A worker that was forked from the kernel must not use the kernel's sockets.
        return NotebookProgress() if is_in_kernel and not multiprocessing.parent_process() else None

    def __call__(self, activity: str, rows: int, total: int | None, has_ended: bool) -> None:
        now = time.monotonic()
        if has_ended:
            if self._output:
                self._output.update({"text/plain": "", "text/html": ""}, raw=True)
            self._next_time = self._output = None
            return
        if self._next_time is None:
            self._next_time = now + SECONDS_BEFORE_FIRST
        if now < self._next_time:
            return
        self._next_time = now + SECONDS_BETWEEN
        text = f"{activity}: {rows:,}{f' of about {total:,}' if total else ''} rows"
        filled = f' value="{rows}" max="{total}"' if total else ""
        bar = {"text/plain": text, "text/html": f"<progress{filled}></progress> {text}"}
        if self._output:
            self._output.update(bar, raw=True)
        else:
            self._output = import_module("IPython.display").display(bar, raw=True, display_id=True)
