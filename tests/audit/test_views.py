"""A dataset with several pictures and captions for each sample, in the commands and in other people's readers."""

import json
import shutil

import datasets
import kit
import models
import numpy as np
import pytest
import webdataset
from PIL import Image

import wdsprep
from wdsprep.run.writing.unit_output import UnitOutput

VIEWS = {
    "hi": {"size": 64},
    "control": {"file": "source.png"},
    "ref": {"file": "source.png", "store": "pixels"},
    "mask": {"file": "mask.png", "store": "weights"},
}
FIELDS = {"views": VIEWS, "source.captions": 2, "image.crop": "random", "source.unit_size": 2, "measure": True}
COLUMNS = ["hi_latent", "control_latent", "ref.png", "mask_weights", "caption_1.txt", "measures.json"]


def files(count):
    made = {}
    for n in range(count):
        made[f"{n}.jpg"], made[f"{n}.txt"] = kit.jpeg(n), f"short {n}\nlong {n}"
        made[f"{n}.source.png"] = kit.saved(kit.picture(n + 100), "PNG")
        made[f"{n}.mask.png"] = kit.saved(kit.picture(n + 200).convert("L"), "PNG")
    return made


@pytest.fixture
def source(tmp_path):
    return kit.write_files(tmp_path / "in", files(4))


def test_inspect_and_a_dry_run_name_every_column(tmp_path, source, encode, cli, small):
    recipe = kit.write(
        tmp_path / "recipe.yaml", json.dumps({"views": VIEWS, "source": {"captions": 2}, "measure": True})
    )
    dry = cli("encode", source, "--recipe", recipe, "--out", tmp_path / "dry", *small, "--dry-run").out
    inspected = cli("inspect", encode(source, FIELDS)).out
    assert [name for name in COLUMNS if name not in dry or name not in inspected] == []


def test_a_preview_has_the_views_side_by_side(tmp_path, source, encode, cli):
    out = encode(source, FIELDS | {"source.unit_size": 4})
    cli("preview", out, "--out", tmp_path / "sheet.png", "--count", 1)
    sheet, sample = Image.open(tmp_path / "sheet.png"), kit.samples(out)[0]
    tiles = [sheet.crop((24 + 260 * n, 64, 280 + 260 * n, 320)) for n in range(6)]
    expected = [
        wdsprep.decode_latents(sample[name], out).permute(1, 2, 0).numpy() for name in ("hi_latent", "control_latent")
    ]
    expected += [sample["ref.png"], (sample["mask_weights"][0] * 255).astype(np.uint8).repeat(8, 0).repeat(8, 1)]
    for pixels in expected:
        enlarged = Image.fromarray(pixels).convert("RGB").resize((256, 256), Image.LANCZOS)
        assert sum(kit.psnr(tile, enlarged) > 40 for tile in tiles[2:]) == 1


@pytest.mark.parametrize("member", ["control_latent.npy", "ref.png", "mask_weights.npy", "caption_1.txt"])
@pytest.mark.slow
def test_only_deep_sees_a_view_or_a_caption_of_another_sample(tmp_path, source, encode, cli, monkeypatch, member):
    def swapped(self, batch, arrays):
        for made in (batch.members, arrays):
            made.update({name: made[name][::-1] for name in made.keys() & {member, member.removesuffix(".npy")}})
        add(self, batch, arrays)

    fields, add = FIELDS | {"vae.latent": "mean"}, UnitOutput.add
    cli("verify", encode(source, fields), "--deep", "--device", "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(UnitOutput, "add", swapped)
        out = encode(source, fields)
    cli("verify", out)
    assert member.removesuffix(".npy") in cli("verify", out, "--deep", "--device", "cpu", status=1).out


def test_stock_webdataset_and_datasets_read_them(tmp_path, source, encode):
    text = models.encoder_fields("t5 text", tmp_path / "t5") | {"text.t.padding": "trim"}
    out = encode(source, FIELDS | text | {"image.buckets.step": 8})
    shards, expected = sorted(map(str, out.glob("shard-*.tar"))), kit.samples(out)
    stock = webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8")
    loaded = datasets.load_dataset("webdataset", data_files=shards, split="train", cache_dir=tmp_path / "cache")
    for reader in (stock, loaded):
        for ours, theirs in zip(expected, reader, strict=True):
            for name in ("hi_latent", "control_latent", "mask_weights", "t_hidden_1"):
                assert np.array_equal(theirs[f"{name}.npy"], ours[name])
            assert np.array_equal(theirs["ref.png"], ours["ref.png"])
            assert (theirs["caption_1.txt"], theirs["measures.json"]) == (ours["caption_1.txt"], ours["measures.json"])


@pytest.mark.slow
def test_killed_and_resumed_under_torchrun(tmp_path, vae_path):
    """Both a job with views and captions, and one that adds columns to its dataset."""
    source = kit.write_files(tmp_path / "in", files(120))
    first = FIELDS | {"vae.model": str(vae_path), "image.size": 32}
    second = models.encoder_fields("dino", tmp_path / "dino") | {"views.top.size": 96}
    for name, fields in (("first", first), ("second", second)):
        expected, out = tmp_path / f"{name}-expected", tmp_path / name
        wdsprep.prepare(source, expected, set=fields, device="cpu", precision="fp32", threads=1, quiet=True)
        settings = [
            x for field, value in fields.items() for x in ("--set", f"{field}={json.dumps(value, default=str)}")
        ]
        flags = [source, "--out", out, *settings, "--device", "cpu", "--precision", "fp32", "--threads", 1]
        job = kit.start(*flags, launcher=kit.ranks(2))
        kit.wait_for(lambda out=out, job=job: len(kit.receipt_times(out)) >= 3 or job.poll() is not None)
        job.kill()
        job.communicate()
        assert 3 <= len(kit.receipt_times(out)) < 60
        kit.finish(kit.start(*flags, launcher=kit.ranks(2)))
        assert kit.digests(out) == kit.digests(expected)
        source = shutil.copytree(out, tmp_path / f"{name}-done")
