"""The formats energon, mds and hub, with no outside package. test_outside_readers.py runs the projects' own readers."""

import errno
import io
import json
import os
import shutil
import struct
import tarfile
import tempfile
from pathlib import Path

import kit
import numpy as np
import pytest
import xxhash
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import EVERY_KIND, assert_same_samples, write_dataset
from PIL import Image

import wdsprep
from wdsprep.export.api import export_dataset

FORMATS = ["energon", "mds", "hub"]
SPLITS = ["train", "test", "val"]


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    """It would wait for every other process's writes."""
    monkeypatch.setattr(os, "sync", lambda: None)


@pytest.fixture
def plain(tmp_path):
    return write_dataset(tmp_path / "plain", [3, 2])


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".wdsprep-export"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def mds_value(encoding, data):
    if encoding.startswith("ndarray:"):
        shape = struct.unpack_from(f"<{data[0] // 4}I", data, 1)
        return np.frombuffer(data[1 + 4 * len(shape) :], encoding[8:]).reshape(shape)
    if encoding in ("png", "jpeg"):
        return np.asarray(Image.open(io.BytesIO(data), formats=[encoding])).transpose(2, 0, 1)
    if encoding == "int":
        return struct.unpack("<q", data)[0]
    return {"str": bytes.decode, "json": json.loads}[encoding](data)


def mds_samples(folder):
    for shard in json.loads((folder / "index.json").read_text())["shards"]:
        data = (folder / shard["raw_data"]["basename"]).read_bytes()
        assert shard["raw_data"]["hashes"] == {"xxh64": xxhash.xxh64_hexdigest(data)}
        count, *offsets = struct.unpack_from(f"<{shard['samples'] + 2}I", data)
        assert (count, offsets[-1]) == (shard["samples"], len(data))
        for start, stop in zip(offsets, offsets[1:], strict=False):
            file = io.BytesIO(data[start:stop])
            sizes = [size or int.from_bytes(file.read(4), "little") for size in shard["column_sizes"]]
            columns = zip(shard["column_names"], shard["column_encodings"], sizes, strict=True)
            yield {name: mds_value(encoding, file.read(size)) for name, encoding, size in columns}


def assert_indexed(folder):
    """Each index must hold what `tarfile` finds, as Energon's own does. Returns the splits."""
    counts = json.loads((folder / ".nv-meta/.info.json").read_text())["shard_counts"]
    assert set(counts) == {str(path.relative_to(folder)) for path in folder.rglob("*.tar")}
    for name, count in counts.items():
        with tarfile.open(folder / name) as tar:
            starts = {}
            for member in tar:
                starts.setdefault(member.name.partition(".")[0], member.offset)
            assert np.fromfile(folder / f"{name}.idx", "<u8").tolist() == [*starts.values(), tar.offset]
        assert count == len(starts)
    return yaml.safe_load((folder / ".nv-meta/split.yaml").read_text())["split_parts"]


@settings(max_examples=25)
@given(
    counts=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    others=st.lists(st.sampled_from(EVERY_KIND[2:]), unique_by=lambda column: column.name),
    quantized=st.booleans(),
    shard_bytes=st.integers(1, 300_000),
    has_offsets=st.booleans(),
)
def test_any_columns_in_any_shards_are_exported_whole(counts, others, quantized, shard_bytes, has_offsets):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr("wdsprep.export.mds._SHARD_BYTES", 4 * shard_bytes)
        root = Path(scratch)
        dataset = write_dataset(root / "dataset", counts, EVERY_KIND[:2] * quantized + others, seed=shard_bytes)
        if not has_offsets:
            shutil.rmtree(dataset / ".wdsprep")
        for format in ("mds", "energon"):
            export_dataset(dataset, root / format, format=format, quiet=True)
        assert_same_samples(mds_samples(root / "mds"), dataset, booleans="uint8")
        assert list(assert_indexed(root / "energon")) == ["train"]
        assert kit.digests(root / "energon") == kit.digests(dataset)


def test_splits_are_carried_over(split, cli, tmp_path):
    kit.write_files(split, {"notes.txt": "mine", "plots/a.png": "mine"})
    for format in ("energon", "mds"):
        said = cli("export", split, "--format", format, "--out", tmp_path / format)
        assert said.out.endswith("14 in train, 3 in test, 8 in val.\n")
    parts = assert_indexed(tmp_path / "energon")
    assert parts == {name: [f"{name}/{shard}" for shard in sorted(kit.digests(split / name))] for name in SPLITS}
    for name in SPLITS:
        assert_same_samples(mds_samples(tmp_path / "mds" / name), split / name, booleans="uint8")


def test_energon_in_place_reads_no_tar_and_changes_no_file(split, cli, monkeypatch):
    before, read, pread = contents(split), [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: read.append(size) or pread(file, size, at))
    for _ in range(2):
        assert "hi_latent as uint8 codes" in cli("export", split, "--format", "energon", "--out", split).err
    assert sum(read) < 512
    assert before.items() < contents(split).items()
    assert list(assert_indexed(split)) == SPLITS


def test_a_dataset_can_grow_after_an_export_in_place(tmp_path, encode, cli):
    fields = {"vae": "none", "image.keep": "png"}
    out = encode(kit.write_tars(tmp_path / "in", 1, 2), fields)
    cli("export", out, "--format", "energon", "--out", out)
    encode(kit.write_tars(tmp_path / "more", 1, 3), fields, out=out)
    cli("export", out, "--format", "energon", "--out", out)
    assert assert_indexed(out) == {"train": ["shard-000000.tar", "shard-000001.tar"]}
    assert "Good: 5 samples" in cli("verify", out).out


@pytest.mark.parametrize("format", ["energon", "hub"])
def test_shards_are_linked_or_else_copied_and_remain_a_dataset(encoded, cli, tmp_path, monkeypatch, format):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another disk")

    cli("export", encoded, "--format", format, "--out", tmp_path / "linked")
    assert (tmp_path / "linked/shard-000000.tar").samefile(encoded / "shard-000000.tar")
    monkeypatch.setattr(os, "link", refuse)
    cli("export", encoded, "--format", format, "--out", tmp_path / "copied")
    assert contents(tmp_path / "copied") == contents(tmp_path / "linked")
    assert os.listdir(tmp_path / "copied/.wdsprep") == ["offsets"]
    assert "Good: 24 samples" in cli("verify", tmp_path / "copied").out
    assert wdsprep.Dataset(tmp_path / "copied").empty_caption().keys() == {"t_tokens", "t_hidden"}


def test_an_export_that_took_its_datasets_place_keeps_its_shards(plain, cli, tmp_path):
    cli("export", plain, "--format", "energon", "--out", tmp_path / "x")
    shutil.rmtree(plain)
    (tmp_path / "x").rename(plain)
    before = contents(plain)
    cli("export", plain, "--format", "energon", "--out", plain, status=2)
    assert contents(plain) == before


def test_a_journal_cannot_name_a_file_outside_its_folder(plain, cli, tmp_path):
    cli("export", plain, "--format", "mds", "--out", tmp_path / "x")
    journal = tmp_path / "x/.wdsprep-export"
    journal.write_text(journal.read_text().replace('"index.json"', '"../index.json"'))
    (tmp_path / "x/index.json").rename(tmp_path / "index.json")
    cli("export", plain, "--format", "mds", "--out", tmp_path / "x")
    assert (tmp_path / "index.json").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_a_remote_dataset_gives_the_same_export(plain, site, cli, tmp_path, format):
    site.files = contents(plain)
    cli("export", site.url, "--format", format, "--out", tmp_path / "remote")
    cli("export", plain, "--format", format, "--out", tmp_path / "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_splits_are_found_in_an_object_store_but_not_over_http(split, site, cli, tmp_path):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/split"
    store.put(str(split), url, recursive=True)
    store.pipe(f"{url}/notes.txt", b"mine")
    cli("export", url, "--format", "energon", "--out", tmp_path / "x")
    assert list(assert_indexed(tmp_path / "x")) == SPLITS
    site.files = contents(split)
    assert "download a folder of splits" in cli("export", site.url, "--format", "mds", "--out", tmp_path, status=2).err


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 2
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("damage", ["missing", "cut", "changed", "offsets"])
def test_damage_stops_an_export_and_the_earlier_one_stays(split, cli, tmp_path, monkeypatch, format, damage):
    monkeypatch.setattr("wdsprep.export.shards._link", lambda *_: False)
    cli("export", split, "--format", format, "--out", tmp_path / "x")
    before, shard = contents(tmp_path / "x"), split / "val/shard-000000.tar"
    if damage == "missing":
        shard.unlink()
    elif damage == "cut":
        os.truncate(shard, 2048)
    elif damage == "changed":
        flip_a_bit(shard, 641)
    else:
        flip_a_bit(split / "val/.wdsprep/offsets/shard-000000.npy", 128 + 8 * 4 + 1)
    error = cli("export", split, "--format", format, "--out", tmp_path / "x", status=1).err
    assert "shard-000000" in error
    assert "wdsprep verify" in error
    assert contents(tmp_path / "x") == before


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_export_drops_what_the_dataset_no_longer_has(split, cli, tmp_path, format):
    cli("export", split, "--format", format, "--out", tmp_path / "x")
    shutil.rmtree(split / "test")
    for out in ("x", "fresh"):
        cli("export", split, "--format", format, "--out", tmp_path / out)
    assert contents(tmp_path / "x") == contents(tmp_path / "fresh")


def test_an_empty_split_is_left_out_with_a_warning(split, cli, tmp_path):
    write_dataset(split / "extra", [], EVERY_KIND)
    assert "extra has no samples" in cli("export", split, "--format", "energon", "--out", tmp_path / "x").err
    assert list(assert_indexed(tmp_path / "x")) == SPLITS
    assert "nothing to export" in cli("export", split / "extra", "--format", "mds", "--out", tmp_path, status=2).err


def test_wrong_calls_name_the_fix(split, cli, tmp_path):
    def error(format, *flags, dataset=split, out=tmp_path / "x"):
        return cli("export", dataset, "--format", format, "--out", out, *flags, status=2).err

    assert "export one at a time" in error("pt")
    assert "leave out --encoder" in error("mds", "--encoder", "t")
    assert "a folder of its own" in error("hub", out=split)
    assert "cannot be a zip" in error("mds", out=tmp_path / "x.zip")
    assert "has no manifest.json" in error("hub", dataset=tmp_path / "nowhere")
    (split / "test").rename(split / "a{b,c}")
    assert "rename the folder" in error("hub")
    assert "rename the folder" in error("energon")
    write_dataset(split / "other", [1])
    assert "different columns" in error("mds")
    (split / "other/manifest.json").unlink()
    assert "other has no manifest.json" in error("mds")
    assert not (tmp_path / "x").exists()
