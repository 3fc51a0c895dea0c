"""Samples that have no value in some columns, through `remix`, new columns and the exports."""

import json
import shutil
import zipfile

import datasets
import kit
import numpy as np
import pytest
import torch
import webdataset
from exported import mds_samples
from grouped import move_into_group, without_values

import wdsprep

PLUGINS = """
import torch

class Means(torch.nn.Module):
    def __init__(self, axes):
        super().__init__()
        self.axes = axes

    def forward(self, images):
        return images.mean(self.axes)

def score(options):
    return Means((1, 2, 3))

def vector(options):
    return Means((1, 2))
"""
LATER = ["latent", "score", "vector", "png", "measures.json"]
LOST, WHOLE = [0, 4, 5], [1, 2, 3, 6, 7]  # the second shard has no value at all


@pytest.fixture(scope="module")
def holed(tmp_path_factory, vae_path):
    root = tmp_path_factory.mktemp("holed")
    for number, ids in enumerate([range(4), range(4, 6), range(6, 8)]):
        kit.write_tar(root / f"in/{number}.tar", kit.pairs(ids))
    plugins = kit.write(root / "plugins.py", PLUGINS)
    fields = {"vae.model": vae_path, "vae.latent": "moments", "image.size": 32, "image.keep": "png", "measure": True}
    fields |= {f"custom.{name}.use": f"{plugins}:{name}" for name in ("score", "vector")}
    wdsprep.prepare(root / "in", root / "set", set=fields, device="cpu", precision="fp32", threads=1, quiet=True)
    without_values(root / "set", LATER, lambda caption: caption in kit.numbered(LOST))
    return move_into_group(root / "set", "later", LATER)


def having(column, samples):
    return sorted(int(sample["txt"].split()[1]) for sample in samples if sample.get(column) is not None)


def test_a_remix_keeps_such_samples_and_counts_only_the_latents_that_are_there(holed, tmp_path, cli):
    said = cli("remix", holed, "--shuffle", 0, "--anonymous", "--out", out := tmp_path / "x").out
    assert "3 samples have no value in latent" in said
    samples = kit.samples(out)
    assert (len(samples), having("latent", samples), having("measures.json", samples)) == (8, WHOLE, WHOLE)
    latents = np.stack([sample["latent"] for sample in samples if "latent" in sample]).astype(float)
    np.testing.assert_allclose(kit.manifest(out)["latent_statistics"]["mean"], latents.mean((0, 2, 3)), atol=1e-6)
    assert "Good: 8 samples" in cli("verify", out).out


def test_a_missing_value_meets_no_condition_and_is_close_to_nothing(holed, tmp_path):
    for number, condition in enumerate(["score > -100", "sharpness >= 0"]):
        result = wdsprep.remix(holed, tmp_path / f"x{number}", where=condition, quiet=True)
        assert (kit.caption_numbers(tmp_path / f"x{number}"), result.skipped) == (WHOLE, {"missing_field": 3})
    for number, how in enumerate(["vector:0.001", "near"]):
        wdsprep.remix(holed, tmp_path / f"y{number}", dedup=how, quiet=True)
        assert set(LOST) <= set(kit.caption_numbers(tmp_path / f"y{number}"))


@pytest.mark.slow
def test_a_new_dataset_cuts_missing_crops_again_and_add_leaves_their_samples_without_a_value(holed, tmp_path):
    fields = {"custom.more.use": f"{holed.parent}/plugins.py:score"}
    assert wdsprep.prepare(holed, tmp_path / "x", set=fields, device="cpu", threads=1, quiet=True).complete
    samples = kit.samples(tmp_path / "x")
    assert (having("latent", samples), having("more", samples)) == (WHOLE, list(range(8)))
    in_place = shutil.copytree(tmp_path / "x", tmp_path / "in-place")
    without_values(in_place, ["png"], lambda caption: caption in kit.numbered(LOST))
    wdsprep.add(in_place, set={"custom.last.use": fields["custom.more.use"]}, device="cpu", threads=1, quiet=True)
    assert having("last", wdsprep.Dataset(in_place)) == WHOLE


def test_the_format_webdataset_gives_a_stock_reader_all_columns(holed, tmp_path, cli):
    said = cli("inspect", holed).out
    assert "Stock webdataset gives only txt, json from these shards" in said
    assert "`wdsprep export --format webdataset`" in said
    assert "no value in latent (3)" in cli("export", holed, "--format", "webdataset", "--out", tmp_path).err
    shards = sorted(map(str, tmp_path.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert [sample["txt"] for sample in samples] == kit.numbered(range(8))
    stored = kit.samples(holed / "columns/later")
    for theirs, ours in zip(samples, stored, strict=True):
        assert theirs["__key__"] == ours["key"]
        np.testing.assert_array_equal(theirs.get("latent.npy"), ours.get("latent"))
    sizes = [shard["filesize"] for shard in json.loads((tmp_path / "wids.json").read_text())["shardlist"]]
    assert sizes == [path.stat().st_size for path in sorted(tmp_path.glob("*.tar"))]
    assert "Stock webdataset" not in cli("inspect", tmp_path).out
    assert "Good: 8 samples" in cli("verify", tmp_path).out
    assert "a folder of its own" in cli("export", holed, "--format", "webdataset", "--out", holed, status=2).err


def test_mds_has_an_empty_value_for_a_missing_one(holed, tmp_path, cli):
    cli("export", holed, "--format", "mds", "--out", tmp_path)
    samples = list(mds_samples(tmp_path))
    for name in ("latent", "score", "vector"):
        assert [number for number, sample in enumerate(samples) if sample[name].size] == WHOLE
    assert having("png", samples) == having("measures.json", samples) == WHOLE


@pytest.mark.slow
def test_the_cards_code_gives_none_for_a_missing_value(holed, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    cli("export", holed, "--format", "hub", "--out", out := tmp_path / "x")
    code, names = (out / "README.md").read_text().split("```python\n")[1].split("```")[0], {}
    exec(code.replace("USER/NAME", str(out)), names)
    samples = list(map(names["decode"], datasets.load_dataset(str(out), split="train")))
    assert (len(samples), [having(name, samples) for name in LATER]) == (8, [WHOLE] * len(LATER))


def test_an_older_scripts_format_leaves_such_samples_out(holed, tmp_path, cli, encode):
    said = cli("export", holed, "--format", "repa", "--out", tmp_path / "x.zip")
    assert "leaves out 3 samples with no value in latent or png" in said.err
    assert "Exported 5 samples" in said.out
    with zipfile.ZipFile(tmp_path / "x.zip") as archive:
        assert [sum(name.endswith(end) for name in archive.namelist()) for end in (".npy", ".png")] == [5, 5]

    plain = encode(holed.parent / "in")
    latents = kit.stack(plain)
    empty = without_values(shutil.copytree(plain, tmp_path / "empty"), ["latent"], bool)
    assert "no sample of" in cli("export", empty, "--format", "pt", "--out", tmp_path / "pt", status=2).err
    without_values(plain, ["latent"], lambda caption: caption in kit.numbered(LOST))
    cli("export", plain, "--format", "pt", "--out", tmp_path / "pt")
    exported = torch.load(tmp_path / "pt/shard_00000.pt")
    assert exported["captions"] == kit.numbered(WHOLE)
    np.testing.assert_array_equal(exported["latents"], latents[WHOLE])
