"""Stopping and resuming, on any number of ranks, loses no sample and repeats none."""

import itertools
import json
import pickle
from collections import Counter

import kit
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import wdsprep
from wdsprep.loader.order.shares import Leg, Shares

pytestmark = pytest.mark.filterwarnings("ignore:.*no class names")

worlds = st.integers(1, 4)


@given(st.integers(1, 400), st.booleans(), st.data())
def test_every_batch_is_taken_once_however_often_the_ranks_change(batches, every_sample, data):
    legs, taken = [], []
    for is_last in [False] * data.draw(st.integers(0, 5)) + [True]:
        world = data.draw(st.integers(1, 12))
        shares = Shares.after(legs, batches, world, every_sample)
        steps = shares.steps if is_last else data.draw(st.integers(0, shares.steps))
        turns = [shares.turn(rank, step) for rank in range(world) for step in range(steps)]
        assert all(0 <= turn.run.start < batches for turn in turns)
        assert sum(turn.is_filler for turn in turns) < world
        taken += [turn.run.start for turn in turns if not turn.is_filler]
        if steps:
            legs.append(Leg(world, steps))
    assert len(set(taken)) == len(taken) == batches - shares.unshared
    assert shares.unshared < (1 if every_sample else world)


class Run:
    """All the ranks of one training run, which starts from `state` and goes to the end of its epoch."""

    def __init__(self, path, options, world, state=None):
        loaders = [wdsprep.Loader(path, rank=rank, world_size=world, **options) for rank in range(world)]
        for loader in loaders if state else []:
            loader.load_state_dict(json.loads(json.dumps(state)))
        self.leftovers, self.steps, self.states = loaders[0].leftovers, [], [loaders[0].state_dict()]
        for batches in zip(*loaders, strict=True):
            self.steps.append([describe(batch, options["batch_size"]) for batch in batches])
            self.states.append(loaders[0].state_dict())
            assert all(loader.state_dict() == self.states[-1] for loader in loaders)

    def seen(self, steps=None):
        """The samples of the first steps, with their random choices, and without those that only fill a batch."""
        samples = (sample for step in self.steps[:steps] for batch in step for sample in batch)
        return Counter(sample[:-1] for sample in samples if not sample[-1])


def describe(batch, batch_size):
    assert len(batch["txt"]) == batch_size
    assert len(batch["png"]) == batch_size
    repeated = batch["repeated"].tolist() if "repeated" in batch else [False] * batch_size
    return list(zip(batch["txt"], batch["flipped"].tolist(), batch["cls"].tolist(), repeated, strict=True))


def captions(seen):
    return Counter(sample[0] for sample in seen.elements())


@pytest.mark.parametrize("kind", ["one", "by size", "by weight"])
@pytest.mark.parametrize("every_sample", [False, True])
@settings(max_examples=6)
@given(st.integers(2, 4), st.booleans(), st.integers(1, 4), st.integers(0, 99), worlds, worlds, worlds)
def test_stopping_at_every_step_twice(trio, kind, every_sample, batch_size, shuffle, window, seed, old, new, newer):
    a, b, c = trio
    path = {"one": a, "by size": [b, c, a], "by weight": {a: 3, c: 1 + seed % 2}}[kind]
    stored = {caption for each in ([a] if kind == "one" else path) for caption in kit.captions(each)}
    options = {"batch_size": batch_size, "shuffle": shuffle, "window": window, "seed": seed}
    options |= {"every_sample": every_sample, "columns": ["txt", "cls", "png"]}
    options |= {"flip": True, "label_dropout": 0.3, "num_classes": 5}
    assume(old != new)
    whole = Run(path, options, 1).seen()  # a single rank leaves no batch out

    def check(seen, leftovers):
        assert not seen - whole
        assert len(stored - set(captions(seen))) <= leftovers
        if kind != "by weight":
            assert max(captions(seen).values()) == 1
            assert seen.total() == len(stored) - leftovers
        if every_sample:
            assert (seen, leftovers) == (whole, 0)

    first = Run(path, options, old)
    check(first.seen(), first.leftovers)
    for stop, state in enumerate(first.states):
        assert Run(path, options, old, state).steps == first.steps[stop:]
        second = Run(path, options, new, state)
        check(first.seen(stop) + second.seen(), second.leftovers)
        for stop_again, state_again in enumerate(second.states):
            third = Run(path, options, newer, state_again)
            check(first.seen(stop) + second.seen(stop_again) + third.seen(), third.leftovers)
            if newer == new:
                assert third.steps == second.steps[stop_again:]


def test_the_epoch_after_a_change_is_an_ordinary_one(trio):
    old = wdsprep.Loader(trio[0], 2, rank=0, world_size=2)
    next(iter(old))
    resumed, fresh = (wdsprep.Loader(trio[0], 2, rank=2, world_size=3, workers=workers) for workers in (2, 0))
    resumed.load_state_dict(old.state_dict())
    assert len(resumed) == len(fresh) == 3
    assert len(list(resumed)) == (2 * len(old) - 2) // 3
    fresh.set_epoch(1)
    assert resumed.state_dict() == fresh.state_dict()
    assert [batch["key"] for batch in resumed] == [batch["key"] for batch in fresh]


def test_a_pickled_loader_keeps_its_place(trio):
    loader = wdsprep.Loader(trio, 2)
    next(iter(loader))
    assert [batch["txt"] for batch in pickle.loads(pickle.dumps(loader))] == [batch["txt"] for batch in loader]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"every_sample": True}, "another every_sample"),
        ({"weights": [0.5, 0.5]}, "another weights"),
        ({"step": 99}, "damaged.*99 of 10 steps"),
        ({"step": 1, "earlier": [[0, 1]]}, "damaged"),
        ({"window": None}, "damaged"),
        ({"rule": "new"}, "damaged"),
        ({"rosters": [[["image"], "", [[0, "AAAA"]], []]]}, "damaged"),
        ({"rosters": [[["image"], "", [[9, ""]], []]]}, "damaged"),
        ({"drops": [1]}, "after a drop that .* has not had"),
        ({"version": 3}, "a newer wdsprep"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(trio, change, message):
    loader = wdsprep.Loader(trio[0], 2)
    with pytest.raises(wdsprep.UsageError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


def test_without_keep_place_every_loop_starts_at_the_beginning(trio):
    def keys(batches):
        return [batch["key"] for batch in batches]

    loader, reference = wdsprep.Loader(trio[0], 2, keep_place=False), wdsprep.Loader(trio[0], 2)
    first, second, third = keys(reference), keys(reference), keys(reference)
    assert keys(itertools.islice(loader, 2)) == first[:2]
    loader.load_state_dict(loader.state_dict())
    assert keys(loader) == first
    assert keys(itertools.islice(loader, len(loader))) == second
    loader.load_state_dict(loader.state_dict())
    assert keys(loader) == third
