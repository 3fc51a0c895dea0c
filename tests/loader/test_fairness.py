"""The default order: over the epochs all samples come equally often, however small their bucket."""

import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from changeable import Changeable, Photo
from hypothesis import example, given, settings
from hypothesis import strategies as st

import wdsprep
from wdsprep.loader.order.census import Census
from wdsprep.loader.order.passes import permutation, random_bits
from wdsprep.loader.order.schedule import EpochSchedule, Rule, Settings
from wdsprep.loader.order.shares import Place

counts = st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 12), min_size=1)
shard_lists = st.lists(counts, min_size=1, max_size=5)
forty = st.sets(st.integers(1, 39), max_size=25).map(lambda cuts: np.diff([0, *sorted(cuts), 40]).tolist())


def fair(datasets, batch_size, seed=0, weights=None):
    return EpochSchedule(list(map(Census, datasets)), weights, Settings(batch_size, True, seed, Rule.FAIR))


def batches_of(schedule, epoch, world_size, window=256):
    """Each is a list of samples: the dataset, the bucket, the shard, and the number in it."""
    plan, found = schedule.plan(Place(epoch), world_size), []
    for dataset, laps in enumerate(plan.laps):
        for lap in sorted({laps.lap_of(number) for number in range(laps.batches)}):
            order = plan.order(dataset, lap, window)
            for bucket, picks in map(order.batch, range(len(order))):
                found.append([(dataset, bucket, *pick) for pick in zip(picks.shards, picks.nths, strict=True)])
    assert len(found) == schedule.steps(world_size) * world_size
    return found


def every_sample(datasets):
    entries = ((d, s, b, n) for d, shards in enumerate(datasets) for s, x in enumerate(shards) for b, n in x.items())
    return [(dataset, bucket, shard, nth) for dataset, shard, bucket, count in entries for nth in range(count)]


@settings(max_examples=25)
@given(forty, st.sampled_from([1, 3]), st.integers(0, 99))
@example([1] * 40, 3, 0)
@example([33, 1, 1, 2, 3], 3, 0)
def test_forty_photos_in_any_buckets_come_16_to_24_times_in_20_epochs_worth(sizes, world_size, seed):
    shards = [{str(bucket): size for bucket, size in enumerate(sizes)}]
    schedule = fair([shards], 4, seed)
    batches = itertools.chain.from_iterable(batches_of(schedule, epoch, world_size) for epoch in itertools.count())
    seen = Counter(sample for batch in itertools.islice(batches, 200) for sample in batch)
    assert len(seen) == 40
    assert 16 <= min(seen.values()) <= max(seen.values()) <= 24


@settings(max_examples=25)
@given(st.lists(shard_lists, min_size=1, max_size=2), st.integers(1, 9), st.integers(1, 12), st.integers(1, 3))
def test_batches_are_full_and_a_buckets_samples_take_turns(datasets, batch_size, world_size, window):
    schedule, samples, seen = fair(datasets, batch_size), every_sample(datasets), Counter()
    sizes = Counter(sample[:2] for sample in samples)
    for epoch in range(6):
        batches = batches_of(schedule, epoch, world_size, window)
        assert all(len(x) == batch_size and len(set(x)) == min(batch_size, sizes[x[0][:2]]) for x in batches)
        shown = Counter(sample for batch in batches for sample in batch)
        assert len(samples) - len(shown) == schedule.leftovers(Place(epoch), world_size)
        seen += shown
        assert seen.keys() <= set(samples)
        for bucket in sizes:
            assert np.ptp([seen[sample] for sample in samples if sample[:2] == bucket]) <= 1


@settings(max_examples=30)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=30), st.integers(1, 300), st.integers(1, 16))
def test_each_bucket_keeps_to_its_share_and_a_large_one_shows_no_sample_twice(sizes, batch_size, world_size):
    schedule = fair([[{f"{at:02d}": size for at, size in enumerate(sizes)}]], batch_size)
    sizes, taken, epochs = np.array(sizes), 0, 60
    for epoch in range(epochs):
        laps = schedule.plan(Place(epoch), world_size).laps[0]
        taken += laps.arcs.batches
        if laps.count == 1:
            assert (laps.arcs.batches * batch_size <= sizes)[sizes >= 10 * batch_size].all()
    share = taken.sum() * sizes / sizes.sum()
    assert (0.9 * share - 2 < taken).all()
    assert (taken < share / 0.9 + 2).all()


@settings(max_examples=8)
@given(shard_lists, shard_lists, st.integers(1, 5), st.integers(1, 4), st.integers(1, 3))
def test_a_mix_by_weight_has_its_shares_however_small_its_buckets(first, second, batch_size, world_size, weight):
    schedule = fair([first, second], batch_size, weights=[Fraction(weight, 4), Fraction(4 - weight, 4)])
    given = Counter(batch[0][0] for epoch in range(8) for batch in batches_of(schedule, epoch, world_size))
    assert given[0] == pytest.approx(given.total() * weight / 4, abs=4)


def test_an_epoch_is_the_same_however_it_is_reached():
    shards = [{"a": 7, "b": 1}, {"a": 6, "c": 3}]
    walked = fair([shards], 4)
    for epoch in (3, 4, 1, 1023, 1024, 1025, 10**12):
        assert batches_of(walked, epoch, 2) == batches_of(fair([shards], 4), epoch, 2)


@pytest.mark.parametrize("count", [0, 1, 512, 513, 5000])
def test_a_permutation_sorts_its_bits_even_where_the_high_ones_tie(count, monkeypatch):
    for bits in (random_bits(count, [1]), random_bits(count, [2]) >> np.uint64(44)):
        monkeypatch.setattr("wdsprep.loader.order.passes.random_bits", lambda *_, bits=bits: bits)
        np.testing.assert_array_equal(permutation(count, [0]), np.argsort(bits, kind="stable"))


def photos(folder, sizes, name="photo"):
    """A dataset of one shard, with so many photos in each bucket."""
    buckets = [bucket for bucket, size in enumerate(sizes) for _ in range(size)]
    return Changeable(folder, [[Photo(f"{name}{n}", bucket) for n, bucket in enumerate(buckets)]]).folder


@pytest.mark.parametrize("world_size", [1, 3])
def test_the_loaders_defaults_are_fair_to_forty_photos(tmp_path, world_size):
    folder = photos(tmp_path, [13, 7, 5, 3, 3, 2, 2, 2, 1, 1, 1])
    loaders, keys = [wdsprep.Loader(folder, 4, rank=rank, world_size=world_size) for rank in range(world_size)], []
    while len(keys) < 800:
        steps = list(zip(*loaders, strict=True))
        assert len(steps) == len(loaders[0]) == 9 // world_size  # the bucket of 13 asks for 12
        assert all(batch["latent"].shape[0] == 4 for step in steps for batch in step)
        keys += [key for step in steps for batch in step for key in batch["key"]]
    seen = Counter(keys[:800])
    assert len(seen) == 40
    assert 16 <= min(seen.values()) <= max(seen.values()) <= 24


def test_a_set_smaller_than_one_step_gives_one_step_and_resumes(tmp_path):
    folder = photos(tmp_path, [2, 1])
    loaders = [wdsprep.Loader(folder, 4, rank=rank, world_size=3) for rank in range(3)]
    seen = Counter(key for _ in range(5) for loader in loaders for batch in loader for key in batch["key"])
    assert seen == {"photo0": 20, "photo1": 20, "photo2": 20}
    resumed = wdsprep.Loader(folder, 4, rank=2, world_size=3)
    resumed.load_state_dict(loaders[0].state_dict())
    assert [batch["key"] for batch in resumed] == [batch["key"] for batch in loaders[2]] != []


def test_without_shuffling_each_loop_has_every_sample_once_with_the_same_draws(rich):
    def contents(batches):
        return [(x["key"], x["repeated"].tolist(), x["txt"], x["latent"].tolist()) for x in batches]

    options = {"shuffle": False, "flip": True, "draw": True, "caption_dropout": 0.3}
    loader = wdsprep.Loader(rich, 8, columns=["latent", "txt"], **options)
    whole = contents(loader)
    counted = [key for keys, repeated, *_ in whole for key, again in zip(keys, repeated, strict=True) if not again]
    assert len(counted) == len(set(counted)) == 61
    assert contents(itertools.islice(loader, 3)) == whole[:3]
    state = loader.state_dict()
    assert contents(loader) == contents(loader) == whole
    assert loader.epoch == 3
    loader.load_state_dict(state)
    assert contents(itertools.islice(loader, 2)) == whole[3:5]
    assert contents(loader) == whole


@pytest.mark.parametrize("world_size", [1, 2])
def test_each_batch_of_a_subject_is_paired_with_the_next_of_its_regularisation(tmp_path, world_size):
    paths = [photos(tmp_path / "dog", [3, 2], "dog"), photos(tmp_path / "dogs", [17, 6, 1], "any")]

    def loader(rank, **options):
        return wdsprep.Loader(paths, 2, paired=True, rank=rank, world_size=world_size, **options)

    ranks, seen = list(map(loader, range(world_size))), [Counter(), Counter()]
    assert len(ranks[0]) == len(wdsprep.Loader(paths[0], 2, rank=0, world_size=world_size))
    for pair in (pair for _ in range(30) for rank in ranks for pair in rank):
        assert [batch["dataset"].tolist() for batch in pair] == [[0, 0], [1, 1]]
        for counter, batch in zip(seen, pair, strict=True):
            counter.update(batch["key"])
    assert list(map(len, seen)) == [5, 24]
    assert np.ptp(list(seen[0].values())) <= 2
    assert np.ptp(list(seen[1].values())) <= 2

    resumed = loader(world_size - 1, workers=1)
    resumed.load_state_dict(ranks[0].state_dict())
    assert [[x["key"] for x in pair] for pair in resumed] == [[x["key"] for x in pair] for pair in ranks[-1]]
    for wrong in (paths[0], paths[:1], dict.fromkeys(paths, 1)):
        with pytest.raises(wdsprep.UsageError, match="paired=True takes a list of datasets"):
            wdsprep.Loader(wrong, 2, paired=True)
