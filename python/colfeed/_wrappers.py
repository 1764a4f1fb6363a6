"""Notices when the code that iterates over a loader would share out or batch its rows a second time.

Neither DataLoader nor accelerate tells a dataset how it is being used, so we look at who is calling.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

from ._errors import SettingError

TRAINER_ADVICE = (
    "With Hugging Face's Trainer, return the loader itself from get_train_dataloader() in a subclass, "
    "as the manual's recipe does"
)


def _callers() -> Iterator[FrameType]:
    """The frames outside colfeed, from the innermost."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _is_method_of(frame: FrameType, package: str, *classes: str) -> bool:
    is_in_package = frame.f_globals.get("__name__", "").startswith(package + ".")
    return is_in_package and frame.f_code.co_qualname.split(".")[0] in classes


def refuse_second_sharding(world_size: int) -> None:
    """Raises if accelerate is about to share out rows that the loader has already shared among ranks.

    accelerate assumes that a dataset gives every row to every process. It then either reads on rank 0 alone
    and sends the batches round, or lets each rank skip the others' batches. Either way, a loader that has
    taken only its rank's share loses the rest.
    """
    if world_size == 1:
        return
    for frame in _callers():
        is_sharder = _is_method_of(frame, "accelerate", "DataLoaderDispatcher", "IterableDatasetShard")
        if is_sharder and sys.modules["accelerate"].PartialState().num_processes > 1:
            raise SettingError(
                f"this loader gives each of {world_size} processes its own share of the rows, and accelerate "
                "would share that out again, so most of them would never be seen. Iterate over the loader "
                "itself, with device=accelerator.device, and leave any DataLoader around it out of "
                f"accelerator.prepare(). {TRAINER_ADVICE}"
            )


def second_batching_warning() -> str | None:
    """Returns a warning if the direct caller is a DataLoader with a `batch_size`, and otherwise None."""
    caller = next(_callers(), None)
    if (
        caller
        and _is_method_of(caller, "torch", "_IterableDatasetFetcher")
        and caller.f_locals["auto_collation"]
    ):
        return (
            "the loader yields whole batches, and the DataLoader around it is batching those again, which "
            "adds a dimension. Give the DataLoader batch_size=None, and the loader the batch size that you "
            f"want. {TRAINER_ADVICE}"
        )
    return None
