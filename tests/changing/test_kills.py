"""A kill at any step of a revision leaves the old version or the new one, and two revisions never mix."""

import shutil

import in_place
import kit
import pytest
from in_place import add

import wdsprep
from wdsprep.changing import dropping
from wdsprep.changing.committing import Change
from wdsprep.changing.current import Current
from wdsprep.errors import Overtaken
from wdsprep.jobs.console import Console
from wdsprep.jobs.leader import Leader


def version_of(dataset):
    return [{name: str(value) for name, value in sample.items()} for sample in wdsprep.Dataset(dataset)]


def take_out(current, rows):
    return dropping.take_out(current, Change(current.plan), rows, Leader.alone(Console(True), ""))


def drop_rows(dataset):
    current = Current.open(str(dataset))
    if not current.manifest.drops:
        take_out(current, {0: [1], 1: [0, 1, 2]})


def drop_pictures(dataset):
    wdsprep.drop(dataset, column="png", quiet=True)


CHANGES = {
    "add": lambda dataset: add(dataset, {"measure": True, "source.caption_template": "a {caption}"}),
    "drop a column": drop_pictures,
    "drop samples": drop_rows,
}


@pytest.fixture
def dataset(tmp_path, encode):
    return encode(kit.write_tars(tmp_path / "tars", 3, 3), {"image.keep": True})


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_kill_at_any_step(tmp_path, dataset, change, cli):
    done = shutil.copytree(dataset, tmp_path / "done")
    CHANGES[change](done)
    versions, seen = [version_of(dataset), version_of(done)], []
    for step in range(0, 1000, 3 if change == "add" else 1):
        copy = shutil.copytree(dataset, tmp_path / str(step))
        was_killed = kit.die_at(step, lambda copy=copy: CHANGES[change](copy))
        seen.append(versions.index(version_of(copy)))
        CHANGES[change](copy)
        assert in_place.visible_files(copy) == in_place.visible_files(done)
        assert not list(copy.glob(".wdsprep/aside/*"))
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert seen.count(0) > 3 < seen.count(1)
    cli("verify", copy)


def test_of_two_changes_that_start_together_only_one_is_made(dataset, cli):
    late = Current.open(str(dataset))
    drop_rows(dataset)
    after = in_place.visible_files(dataset)
    with pytest.raises(Overtaken, match="this change was not made"):
        take_out(late, {2: [0]})
    assert in_place.visible_files(dataset) == after
    assert kit.captions(dataset) == kit.numbered([0, 2, 6, 7, 8])
    assert [(gap["shard"][-5], gap["row"]) for gap in kit.manifest(dataset)["drops"][0]] == [
        ("0", 1),
        *(("1", row) for row in range(3)),
    ]
    latents = kit.stack(dataset).astype("float64")
    assert kit.manifest(dataset)["latent_statistics"]["std"] == pytest.approx(latents.std((0, 2, 3)))
    cli("verify", dataset)
