"""Samples that differ in how many controls they have. tests/test_kinds.py takes such a dataset through the exports."""

import shutil
from dataclasses import replace

import datasets
import kit
import numpy as np
import pytest
import webdataset
from grouped import forget_indexes, move_into_group

import wdsprep
from wdsprep.errors import Rejected
from wdsprep.pipeline import unit
from wdsprep.records import SampleFile, picture_name
from wdsprep.run.writing.unit_output import UnitOutput

CONTROLS = [1, 1, 1, 3, 2, 1, 2, 3, 1, 2]  # of each sample. The first ones, on which the models are checked, have one.
NAMES = ("first", "second", "third")
VIEWS = {name: {"file": f"{name}.png", "optional": name != "first", "keep": "png"} for name in NAMES}
FIELDS = {"views": VIEWS, "vae.latent": "moments", "image.flip": True, "image.size": 32}
OPTIONS = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True}


def picture(sample, control):
    return kit.picture(10 * sample + control, (32, 32))


def write_source(folder):
    files = {f"{n}.jpg": kit.jpeg(n, (32, 32)) for n in range(len(CONTROLS))}
    for n, count in enumerate(CONTROLS):
        files |= {f"{n}.{name}.png": kit.saved(picture(n, at), "PNG") for at, name in enumerate(NAMES[:count])}
    return kit.write_files(folder, files)


@pytest.fixture(scope="module")
def out(tmp_path_factory, vae_path):
    root = tmp_path_factory.mktemp("optional")
    wdsprep.prepare(write_source(root / "in"), root / "out", set=FIELDS | {"vae.model": vae_path}, **OPTIONS)
    return root / "out"


def number(record):
    return int(record["source_key"])


def assert_has_its_views(sample, suffixes=("_latent", "_latent_flip", ".png")):
    own = NAMES[: CONTROLS[number(sample["json"])]]
    assert {name for name in sample if name.startswith(NAMES)} == {name + x for name in own for x in suffixes}


def test_each_sample_has_its_own_controls(out, tmp_path, encode):
    samples, files = kit.samples(out), {}
    assert len(samples) == len(CONTROLS)
    for sample in samples:
        assert_has_its_views(sample)
        for at, name in enumerate(NAMES[: CONTROLS[n := number(sample["json"])]]):
            assert np.array_equal(sample[f"{name}.png"], picture(n, at))
            files[f"{name}{n}.png"] = kit.saved(picture(n, at), "PNG")
    alone = kit.samples(encode(kit.write_files(tmp_path / "alone", files), {"vae.latent": "moments"}))
    stored = {f"{name}{number(x['json'])}": x.get(f"{name}_latent") for x in samples for name in NAMES}
    assert max(kit.distance(stored[x["json"]["source_key"]], x["latent"]) for x in alone) < 2e-3


def test_stock_webdataset_decodes_every_sample_and_finds_no_absent_view(out):
    samples = list(webdataset.WebDataset(str(out / "shard-000000.tar"), shardshuffle=False).decode("rgb8"))
    assert len(samples) == len(CONTROLS)
    for sample in samples:
        has_second = CONTROLS[number(sample["json"])] > 1
        assert ("second.png" in sample, "second_latent.npy" in sample) == (has_second, has_second)


def test_datasets_downloads_the_hub_export(out, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    cli("export", out, "--format", "hub", "--out", tmp_path / "x")
    rows = datasets.load_dataset(str(tmp_path / "x"), split="train", cache_dir=str(tmp_path / "cache"))
    assert {number(row["json"]): sum(row[f"{name}.png"] is not None for name in NAMES) for row in rows} == dict(
        enumerate(CONTROLS)
    )


@pytest.mark.parametrize("change", [None, forget_indexes, lambda x: move_into_group(x, "more", ["third_latent"])])
def test_a_batchs_samples_agree_in_their_views(out, tmp_path, change):
    if change:
        out = change(shutil.copytree(out, tmp_path / "copy"))
    seen = set()
    for batch in wdsprep.Loader(out, 3, every_sample=True, flip=True, draw=True, cache_dir=tmp_path / "cache"):
        for row, record in enumerate(batch["json"]):
            assert_has_its_views(batch | {"json": record}, ("_latent", ".png"))
            last = CONTROLS[n := number(record)] - 1
            pixels = batch[f"{NAMES[last]}.png"][row].permute(1, 2, 0).numpy()
            assert np.array_equal(pixels[:, ::-1] if batch["flipped"][row] else pixels, picture(n, last))
            seen.add(n)
    assert len(seen) == len(CONTROLS)


def test_a_view_that_is_not_read_does_not_part_the_batches(out):
    assert len(wdsprep.Loader(out, 10, columns=["latent", "first_latent"])) == 1
    with pytest.raises(wdsprep.UsageError, match="that view is optional"):
        wdsprep.Loader(out, 2, view="second")


def test_a_remix_that_rewrites_each_sample_keeps_what_is_absent(out, cli, tmp_path):
    cli("remix", out, "--columns", "latent,second.png", "--anonymous", "--out", tmp_path / "x")
    cli("verify", tmp_path / "x")
    expected = {x["key"]: "second.png" in x for x in kit.samples(out)}
    assert {x["key"]: "second.png" in x for x in kit.samples(tmp_path / "x")} == expected


def test_optional_views_as_new_columns(out, tmp_path, encode):
    """First from the files, and then from their kept crops, when the files are gone."""
    source = write_source(tmp_path / "in")
    pixels = {name: view | {"store": "pixels"} for name, view in VIEWS.items()}
    plain = encode(source, FIELDS | {"views": {"first": pixels["first"]}, "source.image": "jpg"})
    with_pixels = encode(plain, {"views": pixels}, recipe=None)
    shutil.rmtree(source)
    added = encode(with_pixels, {f"views.{name}.store": "latent" for name in NAMES}, recipe=None)
    expected = {sample["key"]: sample for sample in kit.samples(out)}
    for sample in kit.samples(added):
        ours = expected.pop(sample["key"])
        assert sample.keys() == ours.keys()
        assert all(kit.distance(sample[name], ours[name]) < 2e-3 for name in ours if name.startswith(NAMES))
    assert not expected


def test_a_file_that_is_named_and_missing_is_no_absent_view(tmp_path, encode, monkeypatch):
    """A source says so with an image that cannot be read."""

    def missing():
        raise Rejected("no_view", "it does not exist")

    def naming_a_file(samples, **arguments):
        named = {picture_name("second.png"): SampleFile(missing)}
        return select((replace(x, images=x.images | named) if x.key == "1" else x for x in samples), **arguments)

    select = unit.select
    monkeypatch.setattr(unit, "select", naming_a_file)
    out = encode(write_source(tmp_path / "in"), FIELDS)
    assert (kit.manifest(out)["samples"], kit.manifest(out)["skipped"]) == (len(CONTROLS) - 1, {"no_view": 1})


def test_only_deep_sees_a_view_that_was_lost(tmp_path, encode, cli, monkeypatch):
    def without_the_view(self, batch, arrays):
        batch.members["ref.png"] = [b""] * len(batch.keys)
        add(self, batch, arrays)

    source = kit.write_files(tmp_path / "in", {f"{n}.jpg": kit.jpeg(n) for n in range(2)} | {"1.ref.jpg": kit.jpeg(5)})
    fields, add = {"views.ref": {"file": "ref.jpg", "optional": True, "store": "pixels"}}, UnitOutput.add
    cli("verify", encode(source, fields | {"views.ref.store": "latent"}), "--deep", "--device", "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(UnitOutput, "add", without_the_view)
        out = encode(source, fields)
    cli("verify", out)
    assert "lacks ref.png, which its source gives" in cli("verify", out, "--deep", "--device", "cpu", status=1).out
