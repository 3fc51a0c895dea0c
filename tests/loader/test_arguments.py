"""A wrong argument is named when the Loader is made, and not at some step of the training."""

import inspect
import io
import re
import shutil

import kit
import numpy as np
import pytest
import torch

import wdsprep


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number, 1 or more, and is 0"),
        ({"batch_size": 8 / 2}, "batch_size must be a whole number.* 4.0"),
        ({"seed": None}, "seed must be a whole number"),
        ({"workers": -1}, "workers must be a whole number, 0 or more"),
        ({"window": 0}, "window must be a whole number, 1 or more"),
        ({"num_classes": "10"}, "num_classes must be a whole number"),
        ({"rank": 0}, "both rank and world_size"),
        ({"rank": "0", "world_size": "2"}, "rank must be a whole number.* '0'"),
        ({"rank": 2, "world_size": 2}, "rank counts from 0"),
        ({"caption_dropout": "0.1"}, "caption_dropout must lie between 0 and 1"),
        ({"pad": True}, 'pad must be "max_length" or "longest"'),
    ],
)
def test_a_wrong_argument_is_named(plain, options, message):
    with pytest.raises(wdsprep.UsageError, match=message):
        wdsprep.Loader(plain, **{"batch_size": 4} | options)


@pytest.mark.parametrize("rank", ["1", "-1", "first"])
def test_a_wrong_rank_in_the_environment_is_named(plain, monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    with pytest.raises(wdsprep.UsageError, match=f"RANK={rank} and WORLD_SIZE=1"):
        wdsprep.Loader(plain, 4)


def test_a_wrong_epoch_or_state_is_named(plain):
    loader = wdsprep.Loader(plain, 4)
    with pytest.raises(wdsprep.UsageError, match="epoch must be a whole number"):
        loader.set_epoch(-1)
    for state in (None, {"model": {}, "loader": loader.state_dict()}):
        with pytest.raises(wdsprep.UsageError, match="not a Loader's state"):
            loader.load_state_dict(state)


def test_numpy_integers_give_a_state_that_torch_loads_safely(plain):
    loader = wdsprep.Loader(plain, np.int64(4), seed=np.int64(3), rank=np.int64(0), world_size=np.int64(2))
    loader.set_epoch(np.int64(1))
    next(iter(loader))
    torch.save(loader.state_dict(), file := io.BytesIO())
    resumed = wdsprep.Loader(plain, 4, seed=3, rank=0, world_size=2)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [batch["key"] for batch in resumed] == [batch["key"] for batch in loader]


def test_a_folder_of_splits_is_told_from_a_dataset(plain, tmp_path):
    shutil.copytree(plain, tmp_path / "train")
    with pytest.raises(wdsprep.UsageError, match=f"name one of them, such as {tmp_path}/train"):
        wdsprep.Loader(tmp_path, 4)


def test_the_manuals_table_has_every_argument():
    table = (kit.ROOT / "docs/training.md").read_text().partition("\n## Arguments\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]+)\|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == inspect.signature(wdsprep.Loader).parameters.keys()
