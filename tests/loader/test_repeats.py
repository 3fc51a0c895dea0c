"""A sample with repeats comes so many times in an epoch."""

import shutil
from collections import Counter

import kit
import pytest
from grouped import forget_indexes
from hypothesis import given, settings
from hypothesis import strategies as st
from kinds import with_repeats

import wdsprep

REPEATS = {"0": 10, "1": 2, "2": 7, "9": 3}  # the third tar has none
EXPECTED = {str(n): REPEATS.get(str(n), 1) for n in range(15)}
FIELDS = {"vae": "none", "image.size": 16, "image.buckets": ["16x16", "24x8"], "image.keep": "png"}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    root = tmp_path_factory.mktemp("repeats")
    for tar in range(3):
        numbers = range(5 * tar, 5 * tar + 5)
        kit.write_tar(
            root / f"in/{tar}.tar", {f"{n}.jpg": kit.jpeg(n, (90 if n in (2, 3) else 30, 30)) for n in numbers}
        )
    with with_repeats(REPEATS):
        wdsprep.prepare(root / "in", root / "out", set=FIELDS, quiet=True)
    return root / "out"


def shown(batches):
    return Counter(
        record["source_key"]
        for batch in batches
        for record, is_filler in zip(batch["json"], batch["repeated"], strict=True)
        if not is_filler
    )


def test_only_the_samples_that_have_repeats_store_them(out):
    assert {
        x["json"]["source_key"]: x["json"]["repeats"] for x in kit.samples(out) if "repeats" in x["json"]
    } == REPEATS
    assert [shard.get("showings") for shard in kit.manifest(out)["shards"]] == [
        {"16x16": 13, "24x8": 8},
        {"16x16": 7},
        None,
    ]
    assert len(wdsprep.Dataset(out)) == 15


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.integers(0, 2))
def test_an_epoch_that_other_ranks_finish_shows_each_sample_as_often_as_it_repeats(
    out, batch_size, before, after, window, shuffle, steps
):
    def loaders(world_size):
        options = {"every_sample": True, "window": window, "shuffle": shuffle, "world_size": world_size}
        return [wdsprep.Loader(out, batch_size, rank=rank, keep_place=True, **options) for rank in range(world_size)]

    first, batches = loaders(before), []
    for loader in first:
        batches += [batch for _, batch in zip(range(steps), loader, strict=False)]
    for loader in loaders(after):
        loader.load_state_dict(first[0].state_dict())
        batches += loader
    assert shown(batches) == EXPECTED


def test_resuming_gives_the_very_batches_and_reads_no_shard(out, tmp_path):
    loader = wdsprep.Loader(out, 3, seed=4)
    assert len(loader) == 10  # 25 and 8 showings
    batches = iter(loader)
    next(batches), next(batches)
    state, rest = loader.state_dict(), [batch["key"] for batch in batches]
    (tmp_path / "manifest.json").write_bytes((out / "manifest.json").read_bytes())
    resumed = wdsprep.Loader(tmp_path, 3, seed=4)
    resumed.load_state_dict(state)
    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    assert [batch["key"] for batch in resumed] == rest


def test_validation_can_count_each_sample_once(out):
    once = wdsprep.Loader(out, 4, every_sample=True, repeats=False)
    assert shown(once) == shown(wdsprep.Loader(out, 4, shuffle=False)) == dict.fromkeys(EXPECTED, 1)
    with pytest.raises(wdsprep.UsageError, match="the state has another repeats"):
        wdsprep.Loader(out, 4, every_sample=True).load_state_dict(once.state_dict())


def test_repeats_outlive_a_lost_index_new_columns_and_an_anonymous_remix(out, tmp_path):
    unindexed = forget_indexes(shutil.copytree(out, tmp_path / "unindexed"))
    assert shown(wdsprep.Loader(unindexed, 2, every_sample=True, cache_dir=tmp_path / "cache")) == EXPECTED
    wdsprep.prepare(out, tmp_path / "measured", set={"measure": True}, quiet=True)
    assert shown(wdsprep.Loader(tmp_path / "measured", 2, every_sample=True)) == EXPECTED
    wdsprep.remix(out, tmp_path / "anonymous", anonymous=True, shuffle=1, shard_samples=4, quiet=True)
    counts = Counter(key for batch in wdsprep.Loader(tmp_path / "anonymous", 1) for key in batch["key"])
    assert counts == {x["key"]: EXPECTED[x["json"]["source_key"]] for x in kit.samples(out)}


def test_verify_holds_the_manifests_counts_against_the_shards(out, tmp_path, cli):
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns(".wdsprep"))
    cli("verify", copy)
    manifest = kit.manifest(copy)
    manifest["shards"][1]["showings"]["16x16"] = 6
    kit.edit_json(copy / "manifest.json", lambda _: manifest)
    said = cli("verify", copy, status=1)
    assert "repeats are not those that the manifest counts" in said.out + said.err
