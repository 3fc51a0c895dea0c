import itertools
import json
import subprocess
import sys
from collections import Counter

import kit
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdsprep
from wdsprep.loader.order.census import Census
from wdsprep.loader.order.passes import Order

EVERYTHING = {"draw": True, "flip": True, "caption_dropout": 0.3, "window": 2}
counts = st.dictionaries(st.sampled_from(["8x8", "8x16", "16x8"]), st.integers(1, 30), min_size=1)


def same(first, second):
    assert len(first) == len(second)
    for a, b in zip(first, second, strict=True):
        assert list(a) == list(b)
        assert all(torch.equal(a[k], b[k]) if torch.is_tensor(a[k]) else a[k] == b[k] for k in a)


@given(st.lists(counts, min_size=1, max_size=12), st.integers(1, 9), st.integers(1, 5), st.none() | st.integers(0, 9))
def test_an_epoch_holds_every_full_batch_and_no_sample_twice(shards, batch_size, window, seed):
    order = Order(Census(shards), batch_size, window, None if seed is None else (seed, 0))
    batches = [order.batch(number) for number in range(len(order))]
    picks = [(bucket, *pick) for bucket, batch in batches for pick in zip(batch.shards, batch.nths, strict=True)]
    assert all(len(batch) == batch_size for _, batch in batches)
    assert len(set(picks)) == len(picks)
    assert all(0 <= nth < shards[shard][bucket] for bucket, shard, nth in picks)
    assert len(order) == sum(total // batch_size for total in sum(map(Counter, shards), Counter()).values())


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 8), st.integers(0, 3))
def test_ranks_get_equal_steps_and_share_nothing(rich, world, batch_size, window, seed):
    options = {"columns": ["cls"], "world_size": world, "window": window, "seed": seed}  # which makes one bucket
    loaders = [wdsprep.Loader(rich, batch_size, rank=rank, **options) for rank in range(world)]
    epochs = [list(loader) for loader in loaders]
    seen = [int(n) for epoch in epochs for batch in epoch for n in batch["cls"]]
    assert {len(epoch) for epoch in epochs} == {len(loaders[0])}
    assert len(set(seen)) == len(seen) == 61 - loaders[0].leftovers


@pytest.mark.slow
def test_two_gloo_ranks_finish_an_epoch(rich, tmp_path):
    script = f"""
import json, torch, torch.distributed as dist, wdsprep
dist.init_process_group("gloo")
loader, batches = wdsprep.Loader({str(rich)!r}, 4, workers=1, window=2), []
for batch in loader:
    dist.all_reduce(batch["latent"].sum())
    batches.append([batch["key"], [record["size"] for record in batch["json"]]])
json.dump([loader.leftovers, batches], open({str(tmp_path)!r} + f"/{{dist.get_rank()}}.json", "w"))
dist.destroy_process_group()
"""
    command = [sys.executable, "-m", "torch.distributed.run", *kit.ranks(2), kit.write(tmp_path / "epoch.py", script)]
    subprocess.run(command, check=True, timeout=200)
    (leftovers, first), (_, second) = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    keys = [key for batch, _ in first + second for key in batch]
    assert len(first) == len(second) == 7
    assert len(set(keys)) == 61 - leftovers
    assert all(sizes == sizes[:1] * 4 for _, sizes in first + second)


def test_resuming_at_every_step_gives_the_same_batches(rich):
    def batches(loader):
        while loader.epoch < 2:
            for batch in loader:
                yield batch, json.loads(json.dumps(loader.state_dict()))

    unbroken, states = zip(*batches(wdsprep.Loader(rich, 4, rank=1, world_size=2, **EVERYTHING)), strict=True)
    for step, state in enumerate(states, 1):
        loader = wdsprep.Loader(rich, 4, rank=1, world_size=2, workers=step % 3, **EVERYTHING)
        loader.load_state_dict(state)
        same([batch for batch, _ in batches(loader)], unbroken[step:])
    with pytest.raises(wdsprep.UsageError, match="another batch_size .stored 4, now 8"):
        wdsprep.Loader(rich, 8).load_state_dict(state)


def test_the_seed_and_the_epoch_decide_the_order(rich):
    def keys(loader):
        return [key for batch in loader for key in batch["key"]]

    loader = wdsprep.Loader(rich, 1, columns=[])
    first, second = keys(loader), keys(loader)
    loader.set_epoch(0)
    assert keys(loader) == first != second != keys(wdsprep.Loader(rich, 1, seed=1, columns=[]))
    assert len({key[:6] for key in first[:12]}) >= 3


def test_flip_dropout_and_padding_keep_a_sample_together(rich):
    dataset = wdsprep.Dataset(rich)
    stored, empty, flags = {sample["key"]: sample for sample in dataset}, dataset.empty_caption(), Counter()
    for batch in wdsprep.Loader(rich, 4, flip=True, caption_dropout=0.4):
        assert "latent_flip" not in batch
        assert batch["t_hidden"].shape == (4, 16, 32)
        for at, key in enumerate(batch["key"]):
            sample, flipped, dropped = stored[key], bool(batch["flipped"][at]), bool(batch["dropped"][at])
            text, (left, _, right, _) = empty | {"txt": ""} if dropped else sample, sample["json"]["crop"]
            flags[flipped, dropped] += 1
            assert torch.equal(batch["latent"][at], sample["latent_flip" if flipped else "latent"])
            assert torch.equal(batch["png"][at], sample["png"].flip(2) if flipped else sample["png"])
            assert batch["json"][at]["crop"][0] == (sample["json"]["width"] - right if flipped else left)
            assert batch["txt"][at] == text["txt"]
            mask = batch["t_mask"][at].bool()
            assert torch.equal(batch["t_hidden"][at][mask], text["t_hidden"])
            assert torch.equal(batch["t_tokens"][at][mask], text["t_tokens"])
            assert not batch["t_hidden"][at][~mask].any()
    assert len(flags) == 4
    assert all(batch["t_mask"][:, -1].any() for batch in wdsprep.Loader(rich, 4, pad="longest"))


def test_a_draw_is_fresh_and_has_the_stored_moments(rich):
    options = {"columns": ["latent"], "shuffle": False, "keep_place": True}
    plain, drawing = (wdsprep.Loader(rich, 4, draw=draw, **options) for draw in (False, True))
    noise = []
    for moments, drawn in zip(itertools.chain(plain, plain), itertools.chain(drawing, drawing), strict=True):
        mean, std = moments["latent"].chunk(2, 1)
        noise += ((drawn["latent"] - mean) / std).flatten().tolist()
    first, second = np.split(np.array(noise), 2)
    assert abs(first.mean()) < 0.08
    assert abs(first.std() - 1) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.08


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draw": True}, "vae.latent=moments"),
        ({"flip": True}, "image.flip"),
        ({"rank": 0, "world_size": 2, "every_sample": False}, "lower batch_size"),
    ],
)
def test_what_the_dataset_cannot_give_is_refused(tmp_path, encode, options, message):
    with pytest.raises(wdsprep.UsageError, match=message):
        wdsprep.Loader(encode(kit.write_tars(tmp_path / "in", 1, 3)), 2, **options)


def test_taking_exactly_an_epoch_leaves_no_empty_one(rich):
    loader, reference = wdsprep.Loader(rich, 4), wdsprep.Loader(rich, 4)
    for _ in range(3):
        same(list(itertools.islice(loader, len(loader))), list(reference))
    assert loader.columns == wdsprep.Dataset(rich).columns
    assert set(loader.empty_caption()) == {"t_tokens", "t_hidden", "t_mask"}


def test_the_indexes_of_a_window_are_read_once_however_large(plain, served, tmp_path, monkeypatch):
    monkeypatch.setattr("wdsprep.dataset.reader._MAX_INDEX_BYTES", 1)
    list(wdsprep.Loader(served.url, 4, cache_dir=tmp_path))
    assert list(Counter(hit.path for hit in served.hits(".parquet")).values()) == [1] * 6
