"""No wrong byte reaches a batch, whatever has happened to the dataset's files."""

import itertools
import json
import os
import shutil
import tracemalloc

import kit
import numpy as np
import pytest
import torch
from grouped import forget_indexes, move_into_group
from made_up import PLAIN, write_dataset

import wdsprep
from wdsprep.dataset.columns import Column, Role

FIRST = "shard-000000.tar"
LARGE = [Column.array("states", Role.OUTPUT, "float32", (40, 1000)), *PLAIN]


def contents(batches):
    return [{name: value.tolist() if torch.is_tensor(value) else value for name, value in x.items()} for x in batches]


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_large_arrays_come_as_tarfile_gives_them(tmp_path):
    out = write_dataset(tmp_path / "out", [2, 2], LARGE)
    (batch,) = wdsprep.Loader(out, 4, shuffle=False)
    assert np.array_equal(batch["states"], kit.stack(out, "states"))
    assert batch["txt"] == kit.captions(out)


@pytest.mark.parametrize("columns", [PLAIN, LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    "at", [3, 512 + 8, 512 + 23, 512 + 62, 512 + 140], ids=["key", "length", "type", "shape", "value"]
)
def test_a_flipped_bit_stops_the_loader_and_the_dataset(tmp_path, columns, at):
    out = write_dataset(tmp_path / "out", [2, 2], columns)
    flip_a_bit(out / FIRST, at)
    for reader in (wdsprep.Loader(out, 2), wdsprep.Dataset(out)):
        with pytest.raises(OSError, match=f"{FIRST} does not have its checksum; run `wdsprep verify`"):
            list(reader)


def test_a_worker_names_a_shard_that_was_copied_over(tmp_path):
    out = write_dataset(tmp_path / "out", [2, 2], PLAIN[:1])
    shutil.copyfile(out / "shard-000001.tar", out / FIRST)
    with pytest.raises(OSError, match=f"{FIRST} does not have its checksum"):
        list(wdsprep.Loader(out, 2, workers=1))


def test_a_damaged_index_is_named_and_changes_no_batch(tmp_path, caplog):
    out = write_dataset(tmp_path / "out", [2, 2])
    expected = contents(wdsprep.Loader(out, 2))
    index = out / "index/shard-000000.parquet"
    flip_a_bit(index, index.read_bytes().index(kit.samples(out)[0]["key"].encode()))
    assert contents(wdsprep.Loader(out, 2, cache_dir=tmp_path / "cache")) == expected
    assert f"shard-000000.parquet is damaged, so it is rebuilt from {FIRST}" in caplog.text


def test_shards_with_no_index_are_indexed_once_for_all_workers_and_epochs(tmp_path, monkeypatch):
    out, log, pread = write_dataset(tmp_path / "out", [4, 4, 4]), tmp_path / "log", os.pread
    indexed = wdsprep.Loader(out, 2)
    expected = contents([*indexed, *indexed])

    def note_each_pass(descriptor, size, offset):
        if offset + size > os.fstat(descriptor).st_size:  # only a whole pass reads to the end
            with open(log, "a") as file:
                print(os.fstat(descriptor).st_ino, file=file)
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", note_each_pass)
    loader = wdsprep.Loader(forget_indexes(out), 2, workers=2, cache_dir=tmp_path / "cache")
    assert contents([*loader, *loader]) == expected
    assert sorted(map(int, log.read_text().split())) == sorted(path.stat().st_ino for path in out.glob("*.tar"))
    flip_a_bit(out / FIRST, 512 + 140)
    for cache in ("cache", "another cache"):
        with pytest.raises(OSError, match=f"{FIRST} does not have its checksum"):
            list(wdsprep.Loader(out, 2, cache_dir=tmp_path / cache))


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    out = write_dataset(tmp_path / "out", [4, 4])
    expected = contents(wdsprep.Loader(out, 2))
    assert contents(wdsprep.Loader(forget_indexes(out), 2, cache_dir=kit.write(tmp_path / "a file", ""))) == expected


def test_a_loader_that_runs_through_an_update_gives_the_old_captions_or_says_so(tmp_path, encode, serve):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    out = encode(source, {"vae": "none", "image.keep": "png"})
    under_way, waiting = wdsprep.Loader(out, 2, shuffle=False), wdsprep.Loader(out, 2)
    remote = wdsprep.Loader(serve(out), 2, cache_dir=tmp_path / "cache")
    old = [caption for batch in under_way for caption in batch["txt"]]
    kit.write_tar(source / "000.tar", kit.pairs(range(2)) | {"00000.txt": "a much better caption"})
    encode(source, {"vae": "none", "image.keep": "png"}, out=out, update=True)
    serve(out)
    assert [caption for batch in under_way for caption in batch["txt"]] == old != kit.captions(out)
    for loader in (waiting, remote):
        with pytest.raises(OSError, match="has changed since it was opened"):
            list(loader)


@pytest.fixture(scope="module")
def in_groups(faceted, tmp_path_factory):
    out = shutil.copytree(faceted, tmp_path_factory.mktemp("groups") / "out")
    move_into_group(out, "hi", ["hi_latent", "hi_latent_range", "hi_latent_flip", "hi_latent_flip_range"])
    return move_into_group(out, "text", ["t_hidden", "t_hidden_1", "caption_2.txt", "ref.png"])


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_groups_of_columns_change_no_batch(faceted, in_groups, serve, tmp_path, is_remote):
    path, cache = serve(in_groups) if is_remote else in_groups, {"cache_dir": tmp_path}
    options = {"every_sample": True, "flip": True, "caption_weights": [1, 1, 1], "view": "hi", "window": 1}
    assert contents(wdsprep.Loader(path, 3, **options, **cache)) == contents(wdsprep.Loader(faceted, 3, **options))
    assert contents(wdsprep.Dataset(path, **cache)) == contents(wdsprep.Dataset(faceted))


def test_a_group_is_fetched_only_if_it_is_read(in_groups, site, serve, tmp_path):
    list(wdsprep.Loader(serve(in_groups), 3, columns=["latent", "t_hidden"], every_sample=True, cache_dir=tmp_path))
    assert {hit.path.rpartition("/")[0] for hit in site.hits(".tar")} == {"", "columns/text"}


def test_a_state_does_not_depend_on_a_group_that_is_added_later(tmp_path):
    out = move_into_group(write_dataset(tmp_path / "out", [5, 6]), "later", ["txt"])
    with_group = (out / "manifest.json").read_text()
    manifest = json.loads(with_group)
    del manifest["groups"], manifest["columns"]["txt"]
    manifest["shards"] = [shard | {"groups": {}} for shard in manifest["shards"]]
    kit.write(out / "manifest.json", json.dumps(manifest))
    before = wdsprep.Loader(out, 2)
    list(itertools.islice(before, 2))
    kit.write(out / "manifest.json", with_group)
    after = wdsprep.Loader(out, 2)
    after.load_state_dict(before.state_dict())
    rest = contents(after)
    assert [len(batch.pop("txt")) for batch in rest] == [2, 2, 2]
    assert rest == contents(before)


def test_a_column_with_no_value_is_an_error_that_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr("made_up.to_npy", lambda array: b"")
    out = move_into_group(write_dataset(tmp_path / "out", [2]), "later", ["latent"])
    assert len(list(wdsprep.Loader(out, 2, columns=["txt"]))) == 1
    with pytest.raises(wdsprep.UsageError, match="has a value in latent; leave it out"):
        list(wdsprep.Loader(out, 2))


def test_memory_holds_a_batch_and_not_a_shard(tmp_path):
    columns = [Column.array("states", Role.OUTPUT, "int64", (2**18,))]  # 2 MB
    loader = wdsprep.Loader(forget_indexes(write_dataset(tmp_path / "out", [20], columns)), 2, cache_dir=tmp_path)
    tracemalloc.start()
    try:
        assert sum(len(batch["key"]) for batch in loader) == 20
        assert tracemalloc.get_traced_memory()[1] < 12 * 2**20
    finally:
        tracemalloc.stop()


def test_large_arrays_of_any_shape_come_as_tarfile_gives_them(tmp_path):
    """A member's size tells its shape only if the column leaves at most one side open."""
    shapes = {"one": (None, 9000), "last": (9000, None), "two": (None, 3000, None)}
    columns = [Column.array(name, Role.OUTPUT, "float64", shape) for name, shape in shapes.items()]
    out = write_dataset(tmp_path / "out", [8], [*columns, *PLAIN])
    (batch,), stored = wdsprep.Loader(out, 8, shuffle=False), kit.samples(out)
    for name in shapes:
        assert len({sample[name].shape for sample in stored if sample[name].nbytes > 2**16}) > 1
        for ours, sample in zip(batch[name], stored, strict=True):
            np.testing.assert_array_equal(ours, sample[name], strict=True)


@pytest.mark.parametrize("batch_size", [1, 7, 64, 150])
def test_small_members_of_any_length_come_as_tarfile_gives_them_and_outlast_later_reads(tmp_path, batch_size):
    shapes = {"first": (3, 5), "loose": (None, 150), "after": (700,), "one": ()}
    columns = [Column.array(name, Role.OUTPUT, "int32", shape) for name, shape in shapes.items()]
    out = write_dataset(tmp_path / "out", [100, 3, 47], [*columns, *PLAIN])
    stored = {sample["key"]: sample for sample in kit.samples(out)}
    for batch in list(wdsprep.Loader(out, batch_size)):
        for name in [*shapes, "txt"]:
            for key, ours in zip(batch["key"], batch[name], strict=True):
                assert np.array_equal(ours, stored[key][name])


def test_a_shard_that_is_cut_short_while_it_is_open_gives_no_bytes_of_an_earlier_read(tmp_path):
    out = write_dataset(tmp_path / "out", [2])
    loader = wdsprep.Loader(out, 2, shuffle=False)
    list(loader)
    os.truncate(out / FIRST, 600)
    with pytest.raises(OSError, match=f"{FIRST} does not have its checksum"):
        list(loader)
