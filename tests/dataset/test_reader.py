"""The one reader gives what was stored, or an error that names the file. Python's tarfile is the oracle."""

import io
import json
import pickle
import shutil
import tarfile

import kit
import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from grouped import forget_indexes, move_into_group
from made_up import EVERY_KIND, PLAIN, write_dataset

from wdsprep.dataset import layout
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.files import DamagedFile, DatasetChanged
from wdsprep.dataset.index import TarIndex
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard import ShardWriter
from wdsprep.errors import UsageError

FIRST, SECOND = "shard-000000.tar", "shard-000001.tar"


def stored(file):
    """Each sample's members, by its KEY."""
    samples = {}
    with tarfile.open(fileobj=io.BytesIO(file)) as tar:
        for member in tar:
            samples.setdefault(member.name.partition(".")[0], []).append(tar.extractfile(member).read())
    return list(samples.items())


def in_two_groups(folder):
    return move_into_group(move_into_group(folder, "a", ["hi_latent", "txt"]), "b", ["control.png", "cls"])


def without_index_files(folder):
    shutil.rmtree(folder / layout.INDEX)


@pytest.mark.parametrize(
    "changes",
    [[], [in_two_groups], [forget_indexes], [in_two_groups, without_index_files]],
    ids=["plain", "groups", "never indexed", "groups with lost indexes"],
)
@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_every_kind_of_read_gives_what_was_stored(tmp_path, site, changes, is_remote):
    folder = write_dataset(tmp_path / "out", [3, 7], EVERY_KIND)
    tar, sizes = (folder / SECOND).read_bytes(), Reader.open(folder).shard(1).sizes
    for change in changes:
        change(folder)
    site.files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    shard, expected = pickle.loads(pickle.dumps(Reader.open(site.url if is_remote else folder).shard(1))), stored(tar)

    assert list(shard.scan()) == expected
    assert shard.keys == [key for key, _ in expected]
    assert shard.read(4, ["json", "hi_latent"]) == (expected[4][0], [expected[4][1][-1], expected[4][1][0]])
    assert shard.read(4, []) == (expected[4][0], [])
    assert shard.member_sizes("hi_latent").tolist() == [len(members[0]) for _, members in expected]
    assert np.array_equal(shard.sizes, sizes)
    pieces = shard.read_packed(shard.addresses()[::-1])
    assert b"".join(pieces[::-1]) + bytes(1024) == tar
    assert list(map(len, pieces[::-1])) == (shard.addresses()["blocks"] * 512).tolist()
    assert all(b"".join(each.chunks()) == site.files[each.name] for each in shard.tars)
    assert len(site.hits(".tar")) == is_remote * len(shard.tars)


def test_the_index_is_plain_parquet_that_describes_the_tar(tmp_path):
    folder = write_dataset(tmp_path / "out", [5])
    data = (folder / FIRST).read_bytes()
    rows = {row["key"]: row for row in pq.read_table(folder / "index/shard-000000.parquet").to_pylist()}
    assert list(rows) == [key for key, _ in stored(data)]
    for member in tarfile.open(fileobj=io.BytesIO(data)):
        key, _, suffix = member.name.partition(".")
        checksum = xxhash.xxh3_64_intdigest(data[member.offset : member.offset_data + member.size + -member.size % 512])
        found = [rows[key][f"{suffix}.{field}"] for field in ("offset", "size", "checksum")]
        assert found == [member.offset_data, member.size, checksum]
        assert (rows[key]["width"], rows[key]["height"]) == (8, 6)
    assert kit.everything_in(write_dataset(tmp_path / "again", [5])) == kit.everything_in(folder)


def test_a_packed_copy_gets_the_same_index_and_keys_may_differ_in_length():
    columns, keys = [PLAIN[1], RECORD], ["000001_00000002", "a" * 24, "b"]
    first = ShardWriter(FIRST, file := io.BytesIO(), columns)
    for key in keys:
        first.add(key, (8, 6), [key.encode() * 40, b"{}"])
    record, data = first.finish()
    index = TarIndex.from_parquet(data, record.sha256, columns)
    assert [key.decode() for key in index.keys] == keys
    places = np.stack([index.offsets, index.lengths], -1).reshape(3, -1)
    second = ShardWriter(FIRST, io.BytesIO(), columns)
    second.add_packed(memoryview(file.getvalue()[:-1024]), np.hstack([index.sizes[:, 0], places]))
    assert second.finish() == (record, data)


def flipped(data, at, bit=1):
    return data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]


def test_no_flipped_bit_of_a_sample_passes(tmp_path):
    folder = write_dataset(tmp_path / "out", [2])
    data, shard = (folder / FIRST).read_bytes(), Reader.open(folder).shard(0)
    for at in range(0, len(data) - 1024, 31):
        (folder / FIRST).write_bytes(flipped(data, at))
        for read in (lambda: list(shard.scan()), lambda: shard.read_packed(shard.addresses())):
            with pytest.raises(DamagedFile, match=f"{FIRST} does not have its checksum"):
                read()


def test_no_flipped_bit_of_an_index_gives_other_rows(tmp_path):
    folder = write_dataset(tmp_path / "out", [3], PLAIN[1:])
    tar, data = Reader.open(folder).shard(0).tars[0], (folder / layout.index_name(FIRST)).read_bytes()
    for at in range(0, len(data), 3):
        index = TarIndex.from_parquet(flipped(data, at, 1 << at % 8), tar.record.sha256, tar.columns)
        assert index is None or (np.array_equal(index.table, tar.index.table) and (index.keys == tar.index.keys).all())


@pytest.mark.parametrize("damage", ["lost", "empty", "another shard's"])
def test_a_bad_index_is_rebuilt_from_a_sound_shard_only(tmp_path, damage):
    folder = write_dataset(tmp_path / "out", [3, 3])
    index, data = folder / layout.index_name(FIRST), (folder / FIRST).read_bytes()
    right = index.read_bytes()
    index.unlink()
    if damage != "lost":
        index.write_bytes(b"" if damage == "empty" else (folder / layout.index_name(SECOND)).read_bytes())
    shard = Reader.open(folder).shard(0)
    assert list(shard.scan()) == stored(data)
    assert shard.tars[0].has_bad_index()
    assert shard.tars[0].index_file() == right
    for at in (0, 130, 600, len(data) - 1):
        (folder / FIRST).write_bytes(flipped(data, at))
        with pytest.raises(DamagedFile, match=f"{FIRST} does not have its checksum"):
            Reader.open(folder).read(0, 2, ["txt"])


@pytest.mark.parametrize("with_its_index", [False, True])
def test_a_shard_that_was_copied_over_another_is_named(tmp_path, with_its_index):
    folder = write_dataset(tmp_path / "out", [3, 3], PLAIN[:1])
    for old, new in list(zip(layout.files_of(SECOND), layout.files_of(FIRST), strict=True))[: 1 + with_its_index]:
        shutil.copyfile(folder / old, folder / new)
    with pytest.raises(DamagedFile, match=FIRST) as caught:
        Reader.open(folder).read(0, 0, ["latent"])
    assert pickle.loads(pickle.dumps(caught.value)).fault == "does not have its checksum"


def test_a_group_with_other_keys_is_refused(tmp_path):
    folder = move_into_group(write_dataset(tmp_path / "out", [3, 3]), "g", ["latent"])
    manifest = json.loads((folder / layout.MANIFEST).read_text())
    manifest["shards"][0]["groups"] = manifest["shards"][1]["groups"]
    kit.write(folder / layout.MANIFEST, json.dumps(manifest))
    for old, new in zip(layout.files_of(SECOND, ["g"])[2:], layout.files_of(FIRST, ["g"])[2:], strict=True):
        shutil.copyfile(folder / old, folder / new)
    with pytest.raises(DamagedFile, match=f"columns/g/{FIRST} does not have the KEYs of {FIRST}"):
        Reader.open(folder).read(0, 0, ["latent"])


@pytest.mark.parametrize("groups", [{"../g": ["latent"]}, {"g": ["other"]}, {"g": ["json"]}, {"g": []}, {}])
def test_a_manifest_whose_groups_do_not_add_up_is_refused(tmp_path, groups):
    folder = move_into_group(write_dataset(tmp_path / "out", [3]), "g", ["latent"])
    manifest = json.loads((folder / layout.MANIFEST).read_text())
    kit.write(folder / layout.MANIFEST, json.dumps(manifest | {"groups": groups}))
    with pytest.raises(UsageError, match="manifest.json is damaged"):
        Reader.open(folder)


@pytest.mark.parametrize("replaced", [[FIRST], [layout.index_name(FIRST)], layout.files_of(FIRST)])
@pytest.mark.parametrize("is_complete", [False, True], ids=["under way", "complete"])
def test_a_reader_that_meets_a_newer_file_says_that_the_dataset_has_changed(tmp_path, replaced, is_complete):
    folder, newer = write_dataset(tmp_path / "out", [3]), write_dataset(tmp_path / "newer", [3], seed=1)
    reader = Reader.open(folder)
    for name in [*replaced, *[layout.MANIFEST] * is_complete]:
        (newer / name).replace(folder / name)
    if not is_complete:
        kit.write(folder / layout.CHANGING, "token")
        with pytest.raises(UsageError, match="middle of a change; .* run its command again"):
            Reader.open(folder)
    with pytest.raises(DatasetChanged, match=f"has changed since it was opened, and {FIRST}"):
        reader.read(0, 0, ["latent"])
