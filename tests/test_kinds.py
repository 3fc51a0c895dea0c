"""Every kind of dataset goes through every reader, and gives the values that `tarfile` finds in its tars."""

import json
import operator
import re
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import datasets
import h5py
import kinds
import kit
import numpy as np
import pytest
import torch
from exported import assert_indexed, mds_samples
from PIL import Image, ImageOps
from releases import record

import wdsprep


@dataclass(frozen=True)
class Case:
    kind: kinds.Kind
    folder: Path
    location: str  # what the user names
    samples: dict[str, list[dict]]  # by side, as they are stored

    def of_side(self, side):
        return f"{self.location}/{side}".rstrip("/")

    @property
    def columns(self):
        return {name for sample in self.all_samples for name in sample} - {"key"}

    @property
    def all_samples(self):
        return [sample for samples in self.samples.values() for sample in samples]


@pytest.fixture(scope="module")
def maker(tmp_path_factory, vae_path):
    return kinds.Maker(tmp_path_factory.mktemp("kinds"), vae_path)


@pytest.fixture(params=kinds.KINDS)
def case(request, maker, monkeypatch, tmp_path):
    kind = kinds.KINDS[request.param]
    folder = location = maker.folder(kind)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if kind.is_remote:
        site = request.getfixturevalue("site")
        site.files, location = {f"data/{name}": data for name, data in kit.snapshot(folder).items()}, f"{site.url}/data"
    return Case(kind, folder, str(location), {side: kinds.stored(folder / side) for side in kinds.sides(folder)})


def assert_same(found, expected):
    for theirs, ours in zip(found, expected, strict=True):
        assert theirs.keys() == ours.keys()
        for name, value in ours.items():
            if not isinstance(value, np.ndarray):
                assert theirs[name] == value, name
            elif getattr(theirs[name], "dtype", None) == torch.bfloat16:
                np.testing.assert_array_equal(theirs[name].float().numpy(), value, name, strict=True)
            else:
                np.testing.assert_array_equal(np.asarray(theirs[name]), value, name, strict=True)


def without(samples, *names):
    return [{name: value for name, value in sample.items() if name not in names} for sample in samples]


def present(sample):
    """Without the views that an export marks as absent: by None, or by an array with no axis longer than 0."""
    return {
        name: value
        for name, value in sample.items()
        if value is not None and not (isinstance(value, np.ndarray) and value.ndim and not any(value.shape))
    }


def test_the_table_has_every_release():
    assert {kind.release for kind in kinds.KINDS.values()} - {""} == {
        path.name.removesuffix(".tar.xz") for path in kinds.RELEASES.glob("*.tar.xz")
    }


def test_verify(case, cli):
    before = kit.digests(case.folder)
    counts = re.findall(r"Good: (\d+) samples", cli("verify", case.location, "--repair").out)
    assert counts == [str(len(samples)) for samples in case.samples.values()]
    assert kit.digests(case.folder) == before


def test_inspect(case, cli):
    whole, text = json.loads(cli("inspect", case.location, "--json").out), cli("inspect", case.location).out
    assert (whole["complete"], whole["samples"]) == (True, len(case.all_samples))
    for side, samples in case.samples.items():
        report = whole["sides"][side] if side else whole
        assert report["columns"].keys() == case.columns
        assert report["bytes"] == sum(path.stat().st_size for path in (case.folder / side).rglob("shard-*.tar"))
        assert f"Complete: {len(samples)} samples" in text
    assert all(f"\n  {name} " in text for name in case.columns)
    assert ("6 samples lack the view rare" in text) == ("has 13 samples" in text) == (case.kind.name == "optional")
    if (case.folder / "columns").exists():
        (line,) = [line for line in text.splitlines() if "webdataset" in line]
        assert all(name in line for name in kit.samples(case.folder)[0].keys() - {"key"})


def _frames_of(latent, folder):
    """The five that a sheet shows of a clip, or else the one."""
    pixels = wdsprep.decode_latents(torch.from_numpy(latent), folder).movedim(-3, -1).numpy()
    frames = pixels.reshape(-1, *pixels.shape[-3:])
    return [Image.fromarray(frames[round(at)]) for at in np.linspace(0, len(frames) - 1, min(5, len(frames)))]


def _shows(sheet, top, frames, has_source):
    """A picture stands beside its original, and a clip's frames below theirs."""
    height = 256 if len(frames) == 1 else min(256, round(256 * frames[0].height / frames[0].width))
    below = top + (height if has_source else 64) + 28
    corners = [(284, top)] if len(frames) == 1 else [(24 + 260 * at, below) for at in range(5)]
    tiles = [sheet.crop((x, y, x + 256, y + height)) for x, y in corners]
    expected = [ImageOps.pad(frame, (256, height), Image.LANCZOS, "#f0f2f4") for frame in frames]
    return min(map(kit.psnr, tiles, expected)) > 50


def test_preview(case, cli, tmp_path, request):
    if case.kind.release:
        record.serve_models(request.getfixturevalue("hub"), case.folder.parent)
    said = cli("preview", case.location, "--out", tmp_path / "sheet.png", "--count", 1, "--device", "cpu")
    sheet, top = Image.open(tmp_path / "sheet.png"), 0
    for side, samples in case.samples.items():
        decoded = (_frames_of(kinds.decoded(sample)["latent"], case.folder / side) for sample in samples)
        assert any(_shows(sheet, top + 64, frames, not case.kind.release) for frames in decoded)
        top += sheet.height // len(case.samples)
    if not case.kind.release and not case.kind.is_remote:
        assert said.out.count("PSNR") == len(case.samples), said.err


def test_remix(case, cli, tmp_path):
    cli("remix", case.location, "--shuffle", 3, "--shard-samples", 4, "--out", tmp_path / "x")
    assert kinds.sides(tmp_path / "x") == list(case.samples)
    by_key = operator.itemgetter("key")
    for side, samples in case.samples.items():
        assert_same(sorted(kit.samples(tmp_path / "x" / side), key=by_key), sorted(samples, key=by_key))
    cli("verify", tmp_path / "x")


def test_dataset(case):
    for side, samples in case.samples.items():
        assert_same(wdsprep.Dataset(case.of_side(side)), map(kinds.decoded, samples))


def test_loader(case):
    for side, samples in case.samples.items():
        expected, seen = {sample["key"]: kinds.decoded(sample) for sample in samples}, []
        for batch in wdsprep.Loader(case.of_side(side), batch_size=2, every_sample=True):
            for row, key in enumerate(batch["key"]):
                assert batch.keys() & case.columns == expected[key].keys() - {"key"}
                found = {name: batch[name][row] for name in expected[key]}
                for name in found:
                    mask = batch.get(re.sub("_(hidden|tokens)", "_mask", name))
                    if re.match("t_(hidden|tokens|mask)", name) and len(found[name]) > len(
                        expected[key][name]
                    ):  # it has been padded
                        found[name] = found[name][mask[row] != 0]
                assert_same([found], [expected[key]])
                seen += [] if batch["repeated"][row] else [key]
        assert Counter(seen) == {key: sample["json"].get("repeats", 1) for key, sample in expected.items()}


def test_energon(case, cli, tmp_path):
    cli("export", case.location, "--format", "energon", "--out", out := tmp_path / "x")
    assert list(assert_indexed(out)) == [side or "train" for side in case.samples]
    for side, samples in case.samples.items():
        assert_same(kit.samples(out / side), samples)
    cli("verify", out)


def test_webdataset(case, cli, tmp_path):
    cli("export", case.location, "--format", "webdataset", "--out", tmp_path / "x")
    for side, samples in case.samples.items():
        assert_same(kit.samples(tmp_path / "x" / side), samples)


def test_mds(case, cli, tmp_path):
    cli("export", case.location, "--format", "mds", "--out", tmp_path / "x")
    for side, samples in case.samples.items():
        assert_same(map(present, mds_samples(tmp_path / "x" / side)), map(kinds.decoded, samples))


def test_hub(case, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    cli("export", case.location, "--format", "hub", "--out", out := tmp_path / "x")
    card, tables = {}, datasets.load_dataset(str(out), streaming=True)
    exec(re.search(r"```python\n(.*?)\npath =", (out / "README.md").read_text(), re.DOTALL)[1], card)
    for side, samples in case.samples.items():
        rows = [present(card["decode"](row)) for row in tables[side or "train"]]
        for row in rows:  # a JSON member gets null in the fields that only other samples have
            row |= {name: present(value) for name, value in row.items() if name == "measures.json"}
        assert_same(without(rows, "json"), without(map(kinds.decoded, samples), "json"))
        records = [{name: value for name, value in row["json"].items() if value is not None} for row in rows]
        assert records == [x["json"] | {"source": f".../{Path(x['json']['source']).name}"} for x in samples]
    assert not re.search(rb"/tmp/|%b" % re.escape(bytes(tmp_path.parent)), kit.everything_in(out))
    cli("verify", out)


def _read_npz(folder):
    files = [np.load(path) for path in sorted(folder.glob("*.npz"))]
    return {
        column: np.concatenate([x[name] for x in files])
        for column, name in (("latent", "latents"), ("t_tokens", "tokens"))
    }


def _read_pt(folder):
    saved = torch.load(folder / "shard_00000.pt")
    return {"latent": saved["latents"].numpy(), "txt": saved["captions"]}


def _read_npy(folder):
    files = {"latent": "latents", "t_hidden": "text_seq", "t_pooled": "text_pool"}
    return {column: np.load(folder / f"{name}.npy") for column, name in files.items()}


def _read_hdf5(folder):
    found = {"txt": [json.loads(line)["text"] for line in (folder / "metadata.jsonl").read_text().splitlines()]}
    for column, name in {"latent": "image_latents", "t_pooled": "text_encodings"}.items():
        with h5py.File(folder / f"{name}.hdf5") as file:
            found[column] = file[name][:]
    return found


def _read_tree(folder, load):
    names, labels = zip(*json.loads((folder / "dataset.json").read_text())["labels"], strict=True)
    return [load(folder / name) for name in names], list(labels)


def _read_features(folder):
    return dict(zip(("v_patches", "cls"), _read_tree(folder, lambda path: np.load(path)[0]), strict=True))


def _read_edm2(folder):
    """Its trainer scales the moments, and so does this."""
    moments, labels = _read_tree(folder, np.load)
    return {"latent": (np.stack(moments) * np.float32(0.18215)).astype(np.float16), "cls": labels}


def _read_repa(folder):
    images, _ = _read_tree(folder / "images", lambda path: np.asarray(Image.open(path)).transpose(2, 0, 1))
    return _read_edm2(folder / "vae-sd") | {"png": images}


READERS = {"npz": _read_npz, "pt": _read_pt, "npy": _read_npy, "hdf5": _read_hdf5}
READERS |= {"features": _read_features, "edm2": _read_edm2, "repa": _read_repa}


def _at_full_length(name, value, case):
    """The scripts' files hold trimmed text with its padding."""
    if name not in ("t_tokens", "t_hidden"):
        return value
    column = kit.manifest(case.folder / next(iter(case.samples)))["columns"][name]
    sides = [(0, column["max_length"] - len(value)), (0, 0)][: value.ndim]
    return np.pad(value, sides, constant_values=column["pad_id"] if name == "t_tokens" else 0)


def test_the_formats_of_older_scripts(case, cli, tmp_path):
    for format, read in READERS.items():
        command = "export", case.location, "--format", format, "--out", tmp_path / format
        if format not in case.kind.formats:
            refusal = "; encode with|has no axis for time"
            if case.kind == kinds.KINDS["0.3.0 clips"]:  # its clips differ in length
                refusal += "|; keep one length"
            assert re.search(refusal, cli(*command, status=2).err)
            continue
        said, names = cli(*command).err, case.all_samples[0].keys()
        assert ("the view hi" in said) == ("hi_latent" in names)
        assert ("the repeats" in said) == (case.kind.name == "optional")
        assert ("all captions but the first" in said) == ("caption_1.txt" in names)
        for side, samples in case.samples.items():
            for name, values in read(tmp_path / format / side).items():
                expected = np.array([_at_full_length(name, kinds.decoded(sample)[name], case) for sample in samples])
                if name == "latent" and format == "hdf5":  # its readers scale for themselves
                    expected = expected / np.float32(0.18215)
                if name in ("latent", "t_hidden", "t_pooled"):
                    expected = expected.astype(np.float16)
                np.testing.assert_array_equal(values, expected, f"{format}: {name}")


@pytest.mark.parametrize("case", ["remote split"], indirect=True)
def test_each_side_gets_a_zip_of_its_own(case, cli, tmp_path):
    cli("export", case.location, "--format", "features", "--out", tmp_path / "x.zip")
    for side, samples in case.samples.items():
        zipfile.ZipFile(tmp_path / f"x-{side}.zip").extractall(tmp_path / side)
        np.testing.assert_array_equal(_read_features(tmp_path / side)["v_patches"], [x["v_patches"] for x in samples])


@pytest.mark.parametrize("case", ["split"], indirect=True)
def test_a_preview_of_a_condition_covers_all_sides(case, cli, tmp_path):
    said = cli("preview", case.location, "--where", "width < 100", "--out", tmp_path / "sheet.png", "--device", "cpu")
    assert "2 of 10 samples would be dropped" in said.out
