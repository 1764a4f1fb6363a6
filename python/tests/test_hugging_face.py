"""accelerate and Trainer on two processes: each row once, or an error that shows the right way."""

import json
import os
from pathlib import Path

from support import counting, python, torchrun

ROWS = 46


def test_every_way_gives_each_row_once_or_shows_the_right_one():
    counting(ROWS)
    python(
        *torchrun(2, Path(__file__).with_name("hugging_face_job.py")),
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    every_row = list(range(ROWS))

    for way in ["prepare(loader)", "world_size=1"]:
        assert sorted(first.pop(way) + second.pop(way)) == every_row, way
    trained = [rank.pop("get_train_dataloader") for rank in [first, second]]
    epochs = [trained[0][:23] + trained[1][:23], trained[0][23:] + trained[1][23:]]
    assert [sorted(epoch) for epoch in epochs] == [every_row] * 2 and epochs[0] != epochs[1]
    assert [sorted(rank.pop("get_eval_dataloader")) for rank in [first, second]] == [every_row] * 2

    assert len(first) == 7 and first == second
    for way, refusal in first.items():
        assert "Iterate over the loader itself" in refusal and "get_train_dataloader()" in refusal, way
