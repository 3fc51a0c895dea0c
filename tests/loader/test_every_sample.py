"""Samples that fill no batch, and labels that are dropped."""

from collections import Counter

import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdsprep
from wdsprep.loader.order.census import Census
from wdsprep.loader.order.passes import Order

counts = st.dictionaries(st.sampled_from(["8x8", "8x16", "16x8"]), st.integers(1, 30), min_size=1)
shard_lists = st.lists(counts, min_size=1, max_size=12)


@given(shard_lists, st.integers(1, 40), st.integers(1, 5), st.none() | st.just((3, 0)))
def test_an_order_of_every_sample_has_each_once_and_fills_from_its_bucket(shards, batch_size, window, seed):
    order, totals = Order(Census(shards), batch_size, window, seed, fill=True), sum(map(Counter, shards), Counter())
    assert len(order) == sum(-(-total // batch_size) for total in totals.values())
    seen = []
    for bucket, picks in map(order.batch, range(len(order))):
        samples = list(zip(picks.shards, picks.nths, strict=True))
        assert len(samples) == batch_size
        assert len(set(samples)) == min(batch_size, totals[bucket])
        assert all(nth < shards[shard][bucket] for shard, nth in samples)
        seen += [(bucket, *sample) for sample in samples[: batch_size - picks.fillers]]
    assert len(set(seen)) == len(seen) == totals.total()


def test_more_ranks_than_batches(trio):
    loaders = [wdsprep.Loader(trio[2], 16, every_sample=True, rank=rank, world_size=3) for rank in range(3)]
    (first,), (second,), (third,) = map(list, loaders)
    assert sorted(first["txt"][:4]) == kit.captions(trio[2])
    assert first["repeated"].tolist() == [False] * 4 + [True] * 12
    assert second["repeated"].all()
    assert third["repeated"].all()
    assert third["png"].shape == (16, 3, 4, 16)


@pytest.mark.parametrize(("shuffle", "world", "never"), [(True, 1, 1), (False, 1, 7), (False, 3, 11)])
def test_with_every_sample_off_none_comes_twice_and_the_rest_sit_out(trio, shuffle, world, never):
    options = {"columns": ["txt", "png"], "shuffle": shuffle, "every_sample": False, "world_size": world}
    loaders, seen = [wdsprep.Loader(trio[0], 4, rank=rank, **options) for rank in range(world)], set()
    for _ in range(20):
        leftovers = loaders[0].leftovers
        captions = [caption for loader in loaders for batch in loader for caption in batch["txt"]]
        assert len(set(captions)) == len(captions) == 23 - leftovers
        seen.update(captions)
    assert len(seen) == 23 - never


@pytest.fixture
def classes(tmp_path, encode):
    files = {f"{name}/{n}.jpg": kit.jpeg(n) for n, name in enumerate(["cat", "dog", "owl"] * 4)}
    return encode(kit.write_files(tmp_path / "in", files), {"vae": "none", "image.keep": "png"})


def test_label_dropout_gives_that_share_the_label_after_the_last_class(classes):
    plain, dropping = (wdsprep.Loader(classes, 12, columns=["cls"], label_dropout=share) for share in (0, 0.25))
    labels, kept = (torch.cat([batch["cls"] for _ in range(100) for batch in x]) for x in (plain, dropping))
    dropped = kept == 3
    assert abs(dropped.float().mean() - 0.25) < 0.04
    assert torch.equal(kept[~dropped], labels[~dropped])


def test_label_dropout_changes_nothing_else_and_is_independent_of_the_captions(rich):
    options = {"draw": True, "flip": True, "caption_dropout": 0.5}
    dropping, pairs = wdsprep.Loader(rich, 4, label_dropout=0.5, num_classes=61, **options), set()
    for ours, plain in zip(dropping, wdsprep.Loader(rich, 4, **options), strict=True):
        assert torch.equal(ours["latent"], plain["latent"])
        assert ours["txt"] == plain["txt"]
        pairs |= set(zip((ours["cls"] == 61).tolist(), ours["dropped"].tolist(), strict=True))
    assert len(pairs) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_dropout": 0.1}, "no class names.*give num_classes"),
        ({"label_dropout": 0.1, "num_classes": 4}, "has the label 4, but label_dropout counts on labels below 4"),
        ({"label_dropout": 0.1, "num_classes": 5, "columns": ["txt"]}, "needs the labels"),
        ({"label_dropout": 10, "num_classes": 5}, "between 0 and 1"),
    ],
)
def test_a_dropped_label_can_never_be_a_real_one(trio, options, message):
    with pytest.raises(wdsprep.UsageError, match=message):
        list(wdsprep.Loader(trio[1], 1, **options))
