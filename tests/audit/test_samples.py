"""What `inspect`, `verify` and `preview` tell of single samples and their values."""

import json
import tarfile
from collections import Counter

import kit
import models
import numpy as np
import pytest
from grouped import move_into_group
from PIL import Image, ImageDraw
from with_fields import write_samples

from wdsprep.dataset import layout, sampling
from wdsprep.dataset.columns import CAPTION, MEASURES, Column, Role
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard import ShardWriter

SCORE = Column.array("score", Role.OUTPUT, "float32", ())


@pytest.fixture
def written(monkeypatch):
    """Each text that is drawn, with its place."""
    texts, draw = {}, ImageDraw.ImageDraw.text

    def noting(self, at, text, *more):
        texts[text] = at
        draw(self, at, text, *more)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", noting)
    return texts


@pytest.fixture
def greys(tmp_path):
    """The picture n has the grey 20n, and a `light` that sorts them in another order."""
    files = {f"grey/{n}.png": kit.saved(Image.new("RGB", (40, 40), (20 * n,) * 3), "PNG") for n in range(7)}
    files |= {f"grey/{n}.json": json.dumps({"light": str(n * 3 % 7 / 10)}) for n in range(7)}
    return kit.write_files(tmp_path / "in", files | {f"grey/{n}.txt": f"grey {n}" for n in range(7)})


def test_inspect_gives_sizes_tokens_and_enlarged_photos_and_names_a_cut_caption(tmp_path, cli, small):
    files = {"small.jpg": kit.jpeg(0, (16, 20)), "small.txt": "a cat", "big.jpg": kit.jpeg(1), "big.txt": "cat " * 30}
    model, out = models.encoder_fields("t5 text", tmp_path / "t5")["text.t"]["model"], tmp_path / "out"
    flags = "--text", f"t={model}", "--set", "text.t.max_length=20"
    said = cli("encode", kit.write_files(tmp_path / "in", files), "--out", out, *small, *flags).out
    text, report = cli("inspect", out).out, json.loads(cli("inspect", out, "--json").out)
    message = f'caption cut for t ({model}), which takes 20 tokens. One of the longest is that of big: "cat cat'
    assert message in said
    assert message in text
    assert not [
        path for path in (out / "manifest.json", *out.glob(".wdsprep/**/*.json*")) if "cat cat" in path.read_text()
    ]

    sizes = Counter()
    for member in tarfile.open(out / "shard-000000.tar"):
        sizes[member.name.partition(".")[2].removesuffix(".npy")] += 512 + member.size + -member.size % 512
    assert report["column_bytes"] == sizes
    lengths = sorted(map(len, models.t5_tokenizer()(kit.captions(out)).input_ids))
    assert report["token_lengths"]["fields"]["t_length"][::9] == lengths
    assert (report["enlarged"], report["estimated"]) == (1, False)
    assert "Enlarged: 1 of 2 pictures" in text


def test_inspect_estimates_a_large_dataset_and_spreads_only_quantities(tmp_path, cli, monkeypatch):
    def sample(n):
        metadata = {"text": f"{n},5", "inner": {"n": n}, "id": f"00{n}", "flag": True, "words": "a"}
        return {"score": n or None, "json": {"meta": json.dumps(metadata)}, "long.txt": "x" * n}

    dataset = write_samples(tmp_path / "set", [SCORE, Column.generated("long")], [list(map(sample, range(5)))] * 4)
    move_into_group(dataset, "later", ["score"])
    monkeypatch.setattr(sampling, "_ENOUGH_SAMPLES", 10)
    report, text = json.loads(cli("inspect", dataset, "--json").out), cli("inspect", dataset).out
    ends = {name: values[::9] for name, values in report["spread"]["fields"].items() if "." in name or name == "score"}
    assert ends == {"score": [1, 4], "meta.text": [0.5, 4.5], "meta.inner.n": [0, 4]}
    assert (report["estimated"], report["spread"]["samples"], report["missing"]) == (True, 10, {"score": 4, "long": 4})
    assert report["column_bytes"]["score"] == 4 * (4 * 1024 + 512)
    for part in ("Group columns/later", "4 samples have no value in score", "from long: about 4 samples"):
        assert part in text


def rewritten(out, change, added=()):
    """Changes the members of a dataset of one shard, as `add` may leave them."""
    reader, manifest = Reader.open(out), kit.manifest(out)
    samples = [(key, dict(zip(reader.columns, members, strict=True))) for key, members in reader.shard(0).scan()]
    with open(out / "shard-000000.tar", "wb") as file:
        writer = ShardWriter("shard-000000.tar", file, [*reader.columns.values(), *added])
        for row, (key, members) in enumerate(samples):
            writer.add(key, json.loads(members["json"])["size"], list((members | change(row, members)).values()))
        shard, index = writer.finish()
    kit.write(out / layout.index_name(shard.name), index)
    manifest["shards"][0] |= shard.model_dump()
    manifest["columns"] |= {column.name: column.as_json() for column in added}
    kit.write(out / "manifest.json", json.dumps(manifest))
    return out


def test_a_sample_with_missing_values_is_sound_and_is_drawn(greys, encode, cli, tmp_path, written):
    out = encode(greys, {"measure": True, "vae.store": "uint8", "source.unit_size": 8})
    rewritten(out, lambda row, _: dict.fromkeys(["latent", "latent_range", MEASURES.name] * (row == 0), b""))
    assert "Good: 7 samples" in cli("verify", out, "--deep", "--device", "cpu").out
    assert "no value in latent" in cli("inspect", out).out
    cli("preview", out, "--out", tmp_path / "sheet.png", "--count", 2)
    assert {"no value is stored", "sharpness missing, contrast missing", "grey/0", "grey 0"} <= written.keys()
    assert "6 samples with contrast" in cli("preview", out, "--out", tmp_path / "sheet.png", "--by", "contrast").out

    kit.edit_json(
        out / "manifest.json", lambda manifest: manifest | {"shards": [manifest["shards"][0] | {"missing": {}}]}
    )
    assert "missing values are not those" in cli("verify", out, status=1).out


def test_pictures_go_from_low_to_high_without_any_latents(greys, encode, cli, tmp_path, written):
    out, sheet = encode(greys, {"vae": None, "measure": True, "source.unit_size": 3}), tmp_path / "sheet.png"
    assert (
        "4 samples with light from 0 to 0.6" in cli("preview", out, "--out", sheet, "--by", "light", "--count", 4).out
    )
    assert np.asarray(Image.open(sheet))[200, 150::260, 0].tolist() == [0, 60, 120, 40]
    assert "light 0.4  (57%)" in written
    assert "meta.light" in cli("preview", out, "--out", sheet, "--by", "lihgt", status=2).err
    assert "only one" in cli("preview", out, "--out", sheet, "--by", "light", "--key", "a", status=2).err


def test_a_sample_is_found_by_its_key_or_its_name(greys, encode, cli, tmp_path):
    out, sheet = encode(greys, {"source.unit_size": 3}), tmp_path / "sheet.png"
    flags = "--key", "grey/5.png", "--key", kit.samples(out)[1]["key"]
    assert "2 samples, PSNR" in cli("preview", out, "--out", sheet, *flags).out
    assert np.asarray(Image.open(sheet))[200, [150, 690], 0].tolist() == [100, 20]
    assert "--key 5: no sample" in cli("preview", out, "--out", sheet, "--key", "5", status=2).err


def test_old_and_new_captions_stand_beside_the_picture(greys, encode, cli, tmp_path, written):
    def recaptioned(row, members):
        if row:
            return {"long.txt": b""}
        record = json.loads(members["json"]) | {"replaced_caption": "alt text"}
        return {CAPTION.name: new.encode(), "json": json.dumps(record).encode(), "long.txt": new.encode()}

    new = " ".join(f"word{n}" for n in range(100))
    out = rewritten(
        encode(greys, {"vae": None, "measure": True, "source.unit_size": 8}), recaptioned, [Column.generated("long")]
    )
    cli("preview", out, "--out", tmp_path / "sheet.png", "--count", 2)
    beside = [text for text, (x, _) in written.items() if x > 290 and text]
    assert " ".join(beside) == f"old caption alt text long, used as txt {new} txt grey 1 long (no caption: missing)"
