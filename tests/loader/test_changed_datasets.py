"""A state goes on after its dataset has changed in place, and samples that lack a value or fail `where` never come."""

import itertools
import json
import random
from collections import Counter

import pytest
import torch
from changeable import Changeable, Photo

import wdsprep


def random_shards(chance):
    keys, buckets, has_repeats = itertools.count(), chance.choice([1, 3]), chance.random() < 0.3

    def photo():
        hi, repeats = chance.choice([0, 0, 1, 1, 1, None]), chance.choice([1, 1, 3]) if has_repeats else 1
        return Photo(f"k{next(keys)}", chance.randrange(buckets), hi, repeats, chance.randrange(5))

    return [[photo() for _ in range(chance.choice([1, 2, 9, 20]))] for _ in range(chance.randint(1, 4))] + [
        [Photo("last", score=4)]  # it is never dropped, so the dataset is never empty
    ]


def ranks(path, options, world_size, state=None):
    loaders = [wdsprep.Loader(path, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else []:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def keys_in(batch):
    """Without fillers."""
    assert batch["txt"] == batch["key"]
    assert all(torch.is_tensor(batch[name]) for name in ("latent", "hi_latent") if name in batch)
    repeated = batch.get("repeated", [False] * len(batch["key"]))
    return [key for key, is_filler in zip(batch["key"], repeated, strict=True) if not is_filler]


def to_the_end(loaders, batch_size, allowed):
    """The keys of each step, and the state before each step and after the last."""
    steps, states = [], [loaders[0].state_dict()]
    for batches in zip(*loaders, strict=True):
        assert all(len(batch["key"]) == batch_size and set(batch["key"]) <= allowed.keys() for batch in batches)
        steps.append([key for batch in batches for key in keys_in(batch)])
        states.append(loaders[0].state_dict())
        assert loaders[-1].state_dict() == states[-1]
    return steps, states


def check_a_random_history(folder, seed):
    chance = random.Random(seed)
    dataset = Changeable(folder, random_shards(chance), has_hi=chance.random() < 0.5)
    size, every_sample, least = chance.randint(1, 4), chance.choice([None, True]), chance.choice([0, 2])
    options = {"batch_size": size, "every_sample": every_sample, "window": chance.randint(1, 3), "seed": seed}
    options |= {"shuffle": not every_sample or chance.random() < 0.7, "repeats": True}
    options["where"] = f"score >= {least}" if least else None

    def allowed():
        usable = (x for x in dataset.photos if x.score >= least and not (dataset.has_hi and x.hi is None))
        return Counter({photo.key: photo.repeats for photo in usable})

    seen, state, all_along, is_regrouped = Counter(), None, allowed(), False
    for _ in range(4):
        world_size = chance.randint(1, 3)
        loaders = ranks(folder, options, world_size, state)
        leftovers = loaders[0].leftovers
        steps, states = to_the_end(loaders, size, allowed())
        rest = Counter(itertools.chain(*steps))
        assert (all_along - seen - rest).total() <= leftovers or not steps
        if every_sample:
            assert not all_along - seen - rest
        if every_sample or is_regrouped:  # the default's own epoch shows a few samples twice
            assert not rest - (allowed() - seen)

        stop = chance.randint(0, len(steps))
        state = states[stop]
        assert to_the_end(ranks(folder, options, world_size, state), size, allowed())[0] == steps[stop:]
        seen.update(itertools.chain(*steps[:stop]))
        if stop == len(steps):
            return
        for change in chance.sample(["drop", "drop", "view", "none"], 2):
            if change == "view":
                dataset.toggle_hi()
            elif change == "drop" and len(dataset.photos) > 4:
                dataset.drop({photo.key for photo in chance.sample(dataset.photos[:-1], 3)})
                is_regrouped = bool(seen)
        all_along &= allowed()


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.slow)], ids=["few", "many"])
def test_over_any_changes_no_seen_sample_repeats_no_other_is_lost_and_no_dropped_one_comes(tmp_path, seeds):
    for seed in seeds:
        try:
            check_a_random_history(tmp_path, seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def in_shards(count, size, **fields):
    return [[Photo(f"k{shard}-{row}", **fields) for row in range(size)] for shard in range(count)]


def test_a_change_that_keeps_the_buckets_keeps_the_very_batches(tmp_path):
    dataset = Changeable(tmp_path, [[Photo(f"k{n}", n % 3, n % 3) for n in range(20)]])
    loader = wdsprep.Loader(tmp_path, 3)
    next(iter(loader))
    state, rest = loader.state_dict(), [batch["key"] for batch in loader]
    for has_hi in (True, False):
        dataset.toggle_hi()
        (resumed,) = ranks(tmp_path, {"batch_size": 3}, 1, state)
        batches = list(resumed)
        assert [batch["key"] for batch in batches] == rest
        assert {"hi_latent" in batch for batch in batches} == {has_hi}


def test_the_epoch_after_a_drop_is_an_ordinary_one(tmp_path):
    dataset, options = Changeable(tmp_path, in_shards(3, 4)), {"batch_size": 2}
    (loader,) = ranks(tmp_path, options, 1)
    states = [loader.state_dict() for _ in loader]
    dataset.drop({"k0-0", "k1-0", "k1-1", "k1-2", "k1-3"})
    for state in (states[0], states[-1]):
        (resumed,), (fresh,) = ranks(tmp_path, options, 1, state), ranks(tmp_path, options, 1)
        assert bool(list(resumed)) == (state is states[0])
        fresh.set_epoch(1)
        assert resumed.state_dict() == fresh.state_dict()
        assert [batch["key"] for batch in resumed] == [batch["key"] for batch in fresh]


def test_a_mix_by_weight_keeps_its_shares_after_a_drop(tmp_path):
    large = Changeable(tmp_path / "large", in_shards(4, 15))
    small = Changeable(tmp_path / "small", [[Photo(f"s{n}") for n in range(4)]])
    path, options = {large.folder: 1, small.folder: 1}, {"batch_size": 1, "window": 2}
    first = ranks(path, options, 2)
    before = Counter(key for loader in first for batch in itertools.islice(loader, 21) for key in batch["key"])
    large.drop({"k0-0"})
    small.drop({"s0"})
    after = Counter(batch["key"][0] for batch in ranks(path, options, 1, first[0].state_dict())[0])
    assert not after.keys() & {"k0-0", "s0"}
    assert [(before + after)[photo.key] for photo in large.photos + small.photos] == [1] * 59 + [15] * 3


def test_a_served_dataset_goes_on_as_a_local_one_and_fetches_no_shard_that_was_finished(tmp_path, site, serve):
    shards = [[Photo(f"k{shard}-{row}", row % 2) for row in range(4)] for shard in range(6)]
    dataset, options = Changeable(tmp_path / "set", shards), {"batch_size": 2, "window": 2, "cache_dir": tmp_path / "c"}
    (loader,) = ranks(dataset.folder, options, 1)
    list(itertools.islice(loader, 5))
    dataset.drop({"k0-0", "k3-1"})
    local, served = (ranks(x, options, 1, loader.state_dict())[0] for x in (dataset.folder, serve(dataset.folder)))
    assert [batch["key"] for batch in served] == [batch["key"] for batch in local] != []
    assert len({hit.path for hit in site.hits(".tar")}) == 4


def test_a_large_datasets_state_needs_the_view_that_formed_its_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsprep.loader.rosters.roster._MOST_LABELS", 5)
    dataset = Changeable(tmp_path, [[Photo(f"k{n}", hi=n % 2) for n in range(8)]], has_hi=True)
    state = wdsprep.Loader(tmp_path, 2).state_dict()
    dataset.toggle_hi()
    with pytest.raises(wdsprep.UsageError, match="formed by the sizes of image and hi.*add that view again"):
        wdsprep.Loader(tmp_path, 2).load_state_dict(state)
    dataset.toggle_hi()
    wdsprep.Loader(tmp_path, 2).load_state_dict(state)


def test_a_sample_with_no_value_is_left_out_only_where_that_column_is_read(tmp_path):
    dataset = Changeable(tmp_path, [[Photo("a"), Photo("b", hi=None)], [Photo("c", hi=None)], [Photo("d")]], True)

    def keys(**options):
        return sorted(key for batch in wdsprep.Loader(tmp_path, 1, **options) for key in batch["key"])

    assert keys() == keys(view="hi") == keys(view=[None, "hi"]) == ["a", "d"]
    assert keys(columns=["latent"]) == ["a", "b", "c", "d"]
    assert [sample["hi_latent"] is None for sample in wdsprep.Dataset(tmp_path)] == [False, True, True, False]
    dataset.drop({"a", "d"})
    with pytest.raises(wdsprep.UsageError, match="no sample of .* has a value in hi_latent; leave it out of columns"):
        keys()


@pytest.mark.parametrize("is_served", [False, True])
def test_where_gives_the_samples_that_meet_every_condition(tmp_path, site, serve, is_served):
    shards = [
        [Photo(f"k{shard}-{n}", n % 2, repeats=1 + n // 5, score=shard * n) for n in range(6)] for shard in range(3)
    ]
    dataset = Changeable(tmp_path / "set", shards)
    path, options = serve(dataset.folder) if is_served else dataset.folder, {"cache_dir": tmp_path / "cache"}
    loader = wdsprep.Loader(path, 1, where=["score > 3", "txt not contains '2-3'"], **options)
    assert len(loader) == 7
    assert sorted(batch["key"][0] for batch in loader) == ["k1-4", "k1-5", "k1-5", "k2-2", "k2-4", "k2-5", "k2-5"]
    assert not site.hits("shard-000000.tar")

    state = loader.state_dict()
    wdsprep.Loader(path, 1, where=("txt not contains 2-3", "score>3"), **options).load_state_dict(state)
    for other in ("score > 3", None):
        with pytest.raises(wdsprep.UsageError, match="the state has another where"):
            wdsprep.Loader(path, 1, where=other, **options).load_state_dict(state)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("scor > 1", "no sample of .* meets where=.*no scor among score"),
        ("score > 1", "score > 1 is false for 0"),
        ("score > 1 and width > 2", "one comparison per entry"),
        ("", "one comparison per entry"),
        (len, "where is a condition such as"),
    ],
)
def test_a_where_that_is_wrong_or_leaves_nothing_is_named(tmp_path, where, message):
    with pytest.raises(wdsprep.UsageError, match=message):
        wdsprep.Loader(Changeable(tmp_path, in_shards(1, 2)).folder, 1, where=where)
