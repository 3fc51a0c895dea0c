"""New columns for datasets of format 1, whose samples have no digest of their pictures."""

import tarfile
from pathlib import Path

import kit
import numpy as np
import pytest
from releases.derived import record

import wdsprep

OTHER_VIEW = {"views.w": {"size": 8, "store": "pixels"}}


@pytest.fixture
def root(tmp_path):
    """As if the parent of the others had always lain there. The photos have moved."""
    with tarfile.open(Path(__file__).with_name("0.2.0.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    for plan in tmp_path.glob("*/.wdsprep/plans/*.json"):
        plan.write_text(plan.read_text().replace(f"{record.ROOT}/plain", f"{tmp_path}/plain"))
    return tmp_path


def derive(parent, out, fields):
    return wdsprep.prepare(parent, out, set=fields, source=parent.with_name("photos"), **record.OPTIONS)


def by_name(out):
    return {sample["json"]["source_key"]: sample for sample in kit.samples(out)}


@pytest.mark.parametrize("name", ["plain", "shuffled", "viewed", "fewer"])
def test_a_new_view_has_the_random_crop_that_its_sample_had(root, cli, name):
    assert derive(root / name, new := root / "new", OTHER_VIEW).complete
    assert [x["key"] for x in kit.samples(new)] == [x["key"] for x in kit.samples(root / name)]
    for sample in kit.samples(new):
        np.testing.assert_array_equal(sample["w.png"], sample["png"])
    cli("verify", new, "--deep", "--source", root / "photos")
    cli("verify", root / name, "--deep", "--source", root / ("plain" if name == "shuffled" else "photos"))


def test_a_changed_source_is_refused(root):
    kit.write(root / "photos/p4.png", (root / "photos/p5.png").read_bytes())
    with pytest.raises(wdsprep.UsageError, match="has changed since.*no SHA-256"):
        derive(root / "plain", root / "new", OTHER_VIEW)


def test_a_new_template_replaces_the_stored_one(root):
    derive(root / "plain", root / "new", {"source.caption_template": "zwx, {caption}"})
    assert kit.captions(root / "new") == [f"zwx, caption {number}" for number in range(9)]


@pytest.mark.parametrize(("name", "fields"), [("viewed", record.VIEW), ("fewer", record.FEWER)])
def test_a_finished_one_stays_and_an_unfinished_one_goes_on(root, cli, name, fields):
    before = kit.digests(root / name)
    assert derive(root / "plain", root / name, fields).complete
    assert kit.digests(root / name) == before
    assert derive(root / "plain", half := root / f"half-{name}", fields).complete
    cli("verify", half)
    ours, theirs = by_name(half), by_name(root / name)
    assert ours.keys() == theirs.keys()
    for picture, sample in ours.items():
        assert sample.keys() == theirs[picture].keys()
        for column in sample.keys() - {"key", "json"}:
            np.testing.assert_array_equal(sample[column], theirs[picture][column])
