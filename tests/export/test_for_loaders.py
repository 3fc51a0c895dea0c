"""The formats for other loaders, with no outside package. test_outside_readers.py runs the projects' own readers."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import kit
import pytest
from exported import assert_indexed, mds_samples
from grouped import move_into_group
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import EVERY_KIND, assert_same_samples, write_dataset

import wdsprep
from wdsprep.export.api import export_dataset

FORMATS = ["webdataset", "energon", "mds", "hub"]
SPLITS = ["train", "test", "val"]


@pytest.fixture
def plain(tmp_path):
    return write_dataset(tmp_path / "plain", [3, 2])


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".wdsprep-export"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@settings(max_examples=25)
@given(
    counts=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    others=st.lists(st.sampled_from(EVERY_KIND[2:]), unique_by=lambda column: column.name),
    quantized=st.booleans(),
    shard_bytes=st.integers(1, 300_000),
    has_index=st.booleans(),
)
def test_any_columns_in_any_shards_are_exported_whole(counts, others, quantized, shard_bytes, has_index):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr("wdsprep.export.mds._SHARD_BYTES", 4 * shard_bytes)
        root = Path(scratch)
        dataset = write_dataset(root / "dataset", counts, EVERY_KIND[:2] * quantized + others, seed=shard_bytes)
        if not has_index:
            shutil.rmtree(dataset / "index")
        for format in ("mds", "energon"):
            export_dataset(dataset, root / format, format=format, quiet=True)
        assert_same_samples(mds_samples(root / "mds"), dataset, booleans="uint8")
        assert list(assert_indexed(root / "energon")) == ["train"]
        assert kit.digests(root / "energon") == kit.digests(dataset)


def test_splits_are_carried_over(split, cli, tmp_path):
    kit.write_files(split, {"notes.txt": "mine", "plots/a.png": "mine"})
    for format in ("webdataset", "energon", "mds"):
        said = cli("export", split, "--format", format, "--out", tmp_path / format)
        assert said.out.endswith("14 in train, 3 in test, 8 in val.\n")
    parts = assert_indexed(tmp_path / "energon")
    assert parts == {name: [f"{name}/{shard}" for shard in sorted(kit.digests(split / name))] for name in SPLITS}
    for name in SPLITS:
        assert kit.digests(tmp_path / "webdataset" / name) == kit.digests(split / name)
        assert_same_samples(mds_samples(tmp_path / "mds" / name), split / name, booleans="uint8")


def test_energon_in_place_changes_no_file(split, cli):
    before = contents(split)
    for _ in range(2):
        assert "hi_latent as uint8 codes" in cli("export", split, "--format", "energon", "--out", split).err
    assert before.items() < contents(split).items()
    assert list(assert_indexed(split)) == SPLITS


def test_energon_in_place_refuses_groups_of_columns_and_a_damaged_shard(plain, cli, tmp_path):
    grouped = shutil.copytree(plain, tmp_path / "grouped")
    move_into_group(grouped, "words", ["txt"])
    error = cli("export", grouped, "--format", "energon", "--out", grouped, status=2).err
    assert "keeps txt in separate tars" in error
    assert "another --out" in error
    flip_a_bit(plain / "shard-000001.tar", 641)
    assert "shard-000001.tar" in cli("export", plain, "--format", "energon", "--out", plain, status=1).err
    assert not [*grouped.glob("*.idx"), *plain.glob("*.idx")]


def test_an_update_removes_the_energon_index_and_says_so(tmp_path, cli):
    source, out = kit.write_files(tmp_path / "in", kit.pairs(range(4))), tmp_path / "out"
    command = "encode", source, "--out", out, "--vae", "none", "--size", 8, "--set", "image.keep=png"
    cli(*command)
    cli("export", out, "--format", "energon", "--out", out)
    cli(*command, "--update")
    assert_indexed(out)

    kit.write_files(source, {"00000.txt": "long " * 400} | kit.pairs([4]))
    said = cli(*command, "--update")
    assert "Energon index" in said.out + said.err
    assert not [*out.glob("*.idx"), *out.glob(".nv-meta/.info.json")]
    cli("export", out, "--format", "energon", "--out", out)
    assert_indexed(out)
    assert "Good: 5 samples" in cli("verify", out).out


def test_energons_shards_are_linked_or_else_copied_and_remain_a_dataset(encoded, cli, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another disk")

    cli("export", encoded, "--format", "energon", "--out", tmp_path / "linked")
    assert (tmp_path / "linked/shard-000000.tar").samefile(encoded / "shard-000000.tar")
    monkeypatch.setattr(os, "link", refuse)
    cli("export", encoded, "--format", "energon", "--out", tmp_path / "copied")
    assert contents(tmp_path / "copied") == contents(tmp_path / "linked")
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


def test_the_sides_of_a_split_are_found_in_an_object_store(split, cli, tmp_path):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/split"
    store.put(str(split), url, recursive=True)
    store.pipe(f"{url}/notes.txt", b"mine")
    cli("export", url, "--format", "energon", "--out", tmp_path / "x")
    assert list(assert_indexed(tmp_path / "x")) == SPLITS


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 2
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("damage", ["missing", "cut", "changed", "another shard"])
def test_damage_stops_an_export_and_the_earlier_one_stays(cli, tmp_path, format, damage):
    split = tmp_path / "split"
    write_dataset(split / "train", [2])
    write_dataset(split / "val", [2], seed=1)
    cli("export", split, "--format", format, "--out", tmp_path / "x")
    before, shard = contents(tmp_path / "x"), split / "val/shard-000000.tar"
    data = shard.read_bytes()
    if damage == "changed":
        flip_a_bit(shard, 641)
    else:
        shard.unlink()
    if damage == "cut":
        shard.write_bytes(data[:2048])
    if damage == "another shard":
        shutil.copyfile(split / "train/shard-000000.tar", shard)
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

    assert "leave out --encoder" in error("mds", "--encoder", "t")
    assert "a folder of its own" in error("hub", out=split)
    assert "cannot be a zip" in error("mds", out=tmp_path / "x.zip")
    assert "has no manifest.json" in error("hub", dataset=tmp_path / "nowhere")
    (split / "test").rename(split / "a{b,c}")
    assert "rename the folder" in error("hub")
    assert "rename the folder" in error("energon")
    write_dataset(split / "other", [1])
    assert "not sides of one split" in error("mds")
    (split / "other/manifest.json").unlink()
    assert "other has no manifest.json" in error("mds")
    assert not (tmp_path / "x").exists()
