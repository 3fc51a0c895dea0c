"""Clips come in batches of one length, and a cut one is the start of what tarfile gives."""

import dataclasses
import itertools
import json
from collections import Counter

import kit
import made_up
import numpy as np
import pytest
from grouped import move_into_group
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import CLIP_LATENT, write_clips

import wdsprep
from wdsprep.dataset.columns import CAPTION, CUT_FROM, CUT_STEP, Column, Role

SHAPES = [(16, 8), (16, 8, 5), (16, 8, 9), (16, 8, 17), (8, 16, 9), (16, 8, 13), (16, 8, 17)]


def clip_column(name, view, dtype="float16", role=Role.LATENT, channels=2, **settings):
    return Column.array(name, role, dtype, (channels, None, None, None), view=view, settings=CLIP_LATENT | settings)


# The control is a clip or one picture, by chance. `wide` is large enough to be read straight into its batch.
TIMED = [
    clip_column("latent", "image"),
    clip_column("control_latent", "control"),
    clip_column("wide", "image", "int64", Role.WEIGHTS, 1500),
]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips") / "out", [9, 1, 14], [*TIMED, CAPTION], SHAPES)


@pytest.fixture(scope="module")
def stored(clips):
    return {sample["key"]: sample for sample in kit.samples(clips)}


def frames_of(sample):
    return sample["json"].get("clip", {"frames": 1})["frames"]


def described(batch):
    return batch["key"], batch["frames"].tolist(), batch["latent"].numpy().tobytes()


def ranks(path, world_size, state=None, **options):
    loaders = [wdsprep.Loader(path, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else []:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def real_keys(batch):
    return list(itertools.compress(batch["key"], ~batch["repeated"]))


lengths = st.none() | st.lists(st.sampled_from([1, 5, 9, 13, 17]), min_size=1, unique=True)


@settings(max_examples=12)
@given(lengths, st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_every_sample_comes_once_as_the_start_of_its_stored_clip(clips, stored, frames, size, world_size, shuffle):
    seen = []
    loaders = ranks(clips, world_size, batch_size=size, frames=frames, shuffle=shuffle, every_sample=True)
    for step in zip(*loaders, strict=True):
        for batch in step:
            (length,) = set(batch["frames"].tolist())
            seen += real_keys(batch)
            for at, sample in enumerate(stored[key] for key in batch["key"]):
                fitting = [x for x in frames or [] if x <= frames_of(sample)]
                assert length in (fitting or [frames_of(sample)])
                assert (frames_of({"json": batch["json"][at]}), batch["fps"][at]) == (length, 16)
                assert batch["latent"].shape[2] == (length + 3) // 4
                for name in (column.name for column in TIMED):
                    assert batch[name].is_contiguous()
                    assert np.array_equal(batch[name][at], sample[name][:, : (length + 3) // 4])
        if shuffle:  # a rank is below the step's length only if its clips have no longer one
            longest = max(batch["frames"][0] for batch in step)
            for batch in step if frames else []:
                own = frames_of(stored[batch["key"][0]])
                assert not any(batch["frames"][0] < x <= min(longest, own) for x in frames)
    assert sorted(seen) == sorted(stored)


def test_clips_that_are_cut_to_one_length_share_batches_and_come_equally_often(clips, stored):
    loader = wdsprep.Loader(clips, 3, frames=9, columns=["latent"])
    batches = [batch for _ in range(20) for batch in loader]
    together = {frozenset(frames_of(stored[key]) for key in batch["key"]) for batch in batches}
    assert {1} in together
    assert {5} in together
    assert {9, 13, 17} in together
    seen = Counter(key for batch in batches for key in batch["key"])
    assert len(seen) == len(stored)
    assert 18 <= min(seen.values()) <= max(seen.values()) <= 22


def test_lengths_take_turns_by_their_weights_in_every_view(tmp_path):
    out = write_clips(tmp_path / "out", [40], [TIMED[0], clip_column("hi_latent", "hi")], [(8, 8, 9)])
    loader = wdsprep.Loader(out, 1, frames={9: 3, 1: 1}, view=[None, "hi"], columns=["latent"])
    drawn = Counter((x["view"].item(), x["frames"].item()) for _ in range(5) for x in loader)
    assert drawn == pytest.approx({(0, 1): 25, (1, 1): 25, (0, 9): 75, (1, 9): 75}, abs=4)


@settings(max_examples=8)
@given(lengths, lengths, st.integers(1, 2), st.integers(1, 3), st.data())
def test_a_state_resumes_exactly_and_loses_nothing_under_other_lengths(clips, stored, then, now, old, new, data):
    options = {"batch_size": 2, "every_sample": True, "columns": ["latent"]}
    loaders = ranks(clips, old, frames=then, **options)
    steps, states = zip(*((step, loaders[0].state_dict()) for step in zip(*loaders, strict=True)), strict=True)
    stop = data.draw(st.integers(1, len(steps) - 1))
    again = zip(*ranks(clips, old, states[stop - 1], frames=then, **options), strict=True)
    assert [list(map(described, step)) for step in again] == [list(map(described, step)) for step in steps[stop:]]
    rest = [batch for loader in ranks(clips, new, states[stop - 1], frames=now, **options) for batch in loader]
    assert all(batch["latent"].shape[2] == (frames + 3) // 4 for batch in rest for frames in batch["frames"])
    assert sorted(key for batch in itertools.chain(*steps[:stop], rest) for key in real_keys(batch)) == sorted(stored)


def test_a_validation_has_the_same_lengths_on_any_ranks_and_in_any_loop(clips):
    options = {"batch_size": 2, "frames": [1, 5, 9], "shuffle": False, "columns": ["latent"]}
    (alone,) = ranks(clips, 1, **options)
    expected = list(map(described, alone))
    assert list(map(described, alone)) == expected
    assert [described(x) for loader in ranks(clips, 3, **options) for x in loader if real_keys(x)] == expected


def test_mixes_pairs_and_conditions_hold(clips, stored, tmp_path):
    other = write_clips(tmp_path / "other", [4], shapes=[(8, 8, 9)], seed=1)
    options = {"batch_size": 2, "frames": [5, 9], "columns": ["latent"], "where": "clip.frames >= 9"}
    mixed = list(wdsprep.Loader([clips, other], every_sample=True, **options))
    assert {batch["frames"][0].item() for batch in mixed} == {5, 9}
    keys = {key for batch in mixed if not batch["dataset"][0] for key in batch["key"]}
    assert keys == {key for key, sample in stored.items() if frames_of(sample) >= 9}
    assert all(x["frames"][0] == y["frames"][0] for x, y in wdsprep.Loader([clips, other], paired=True, **options))


def test_flips_and_moments_in_uint8_are_cut_as_their_whole_clips_are(tmp_path, monkeypatch):
    record = made_up._record
    crop = {"crop": [0, 0, 8, 8], "crop_top_left": [0, 0], "width": 8}
    monkeypatch.setattr(made_up, "_record", lambda *given: record(*given) | crop)
    codes = dataclasses.replace(clip_column("latent", "image", "uint8", content="moments"), encoder="latent")
    ranges = Column.array("latent_range", Role.RANGE, "float32", (2, 2), view="image", range_of="latent")
    mirrored = dataclasses.replace(ranges, member="latent_flip_range.npy", range_of="latent_flip", mirrors=ranges.name)
    columns = [codes, codes.mirrored(), ranges, mirrored, clip_column("weights", "image", role=Role.WEIGHTS)]
    recipe = {"video": {"frames": [9, 13], "fps": "native"}, "image": {"flip": True}}
    out = write_clips(tmp_path / "out", [9], columns, [(16, 8, 9), (16, 8, 13), (16, 8)], recipe=recipe)
    whole = {sample["key"]: sample for sample in wdsprep.Dataset(out)}
    cut, still = sorted(wdsprep.Loader(out, 6, frames=5, flip=True, shuffle=False), key=lambda x: -x["frames"][0])
    assert 0 < cut["flipped"].sum() < 6
    for key, is_flipped, latent, weights in zip(*map(cut.get, ("key", "flipped", "latent", "weights")), strict=True):
        assert np.array_equal(latent, whole[key]["latent_flip" if is_flipped else "latent"][:, :2], equal_nan=True)
        assert np.array_equal(weights.flip(-1) if is_flipped else weights, whole[key]["weights"][:, :2])
    assert (set(cut["fps"].tolist()), set(still["fps"].tolist())) == ({16}, {25})
    shapes = {batch["latent"].shape for batch in wdsprep.Loader(out, 6, frames=5, draw=True, shuffle=False)}
    assert shapes == {(6, 1, 1, 1, 2), (6, 1, 2, 1, 2)}


@pytest.mark.slow
def test_workers_and_a_server_with_groups_give_the_same_batches(tmp_path, serve):
    out = write_clips(tmp_path / "out", [9, 5], [*TIMED, CAPTION], SHAPES)
    options = {"batch_size": 2, "frames": [1, 9], "columns": ["latent", "wide"], "window": 2}
    expected = list(map(described, wdsprep.Loader(out, **options)))
    url = serve(move_into_group(out, "later", ["latent", "wide"]))
    assert list(map(described, wdsprep.Loader(url, workers=2, cache_dir=tmp_path / "cache", **options))) == expected


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ({}, {"frames": 10}, "frames=10: .* choose 9 or 13$"),
        ({}, {"frames": [5, 16]}, "frames=16: .* choose 13 or 17$"),
        ({CUT_STEP: 8, CUT_FROM: 1}, {"frames": 1}, "choose 9$"),
        ({CUT_STEP: 8, CUT_FROM: 1}, {"frames": 13}, "choose 9 or 17$"),
        ({CUT_STEP: None}, {"frames": 9}, "choose 17$"),
        ({}, {"frames": 21}, "no clip is that long.* 17 or fewer"),
        ({}, {"frames": 5, "columns": ["txt"]}, "add latent to columns"),
        ({}, {"frames": "5,9"}, "frames must be a whole number"),
        ({}, {"frames": 0}, "frames must be a whole number, 1 or more"),
        ({}, {"frames": []}, "frames is empty"),
        ({}, {"frames": [5, 5]}, "names 5 twice"),
        ({}, {"frames": {5: 0}}, "to leave a length out, remove it"),
    ],
)
def test_a_length_that_cannot_be_given_is_refused(tmp_path, rule, options, message):
    columns = [clip_column("weights", "image", role=Role.WEIGHTS), clip_column("latent", "image", **rule), CAPTION]
    with pytest.raises(wdsprep.UsageError, match=message):
        wdsprep.Loader(write_clips(tmp_path / "out", [1], columns, [(8, 8, 17)]), 1, **options)


def test_a_dataset_of_stills_has_no_frames(tmp_path):
    out = made_up.write_dataset(tmp_path / "out", [1])
    assert not {"frames", "fps"} & next(iter(wdsprep.Loader(out, 1))).keys()
    with pytest.raises(wdsprep.UsageError, match="is a dataset of stills"):
        wdsprep.Loader(out, 1, frames=1)
