"""Whatever happens to a cached shard, training gets the bytes that were stored."""

import os
import shutil

import kit
import pytest

import wdsprep

FIRST = "shard-000000.tar"


def cached(plain, cache, name=FIRST):
    return cache / f"{kit.digests(plain)[name]}.shard"


def write_in_place(path, data):
    """Keeps the file, its size and its modification time."""
    status = path.stat()
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    other = next(shard for shard in sorted(path.parent.glob("*.shard")) if shard != path)
    write_in_place(path, other.read_bytes())


def flip_a_bit(path):
    write_in_place(path, path.read_bytes().replace(b"caption 6", b"caption 7"))


def contents(samples):
    return [(sample["key"], sample["txt"], sample["png"].tolist()) for sample in samples]


@pytest.mark.parametrize("damage", [truncate, overwrite, flip_a_bit])
@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
@pytest.mark.parametrize("reader", ["Loader", "Dataset"])
def test_a_damaged_shard_is_fetched_again(plain, served, tmp_path, caplog, damage, is_open, reader):
    def open_reader(path):
        if reader == "Loader":
            return wdsprep.Loader(path, 4, shuffle=False, cache_dir=tmp_path)
        return wdsprep.Dataset(path, cache_dir=tmp_path)

    expected, remote = contents(open_reader(plain)), open_reader(served.url)
    assert contents(remote) == expected
    if not is_open:
        remote = open_reader(served.url)
    damage(cached(plain, tmp_path))
    served.log.clear()
    assert contents(remote) == expected
    assert [hit.path for hit in served.hits(".tar")] == [FIRST]
    assert cached(plain, tmp_path).read_bytes() == served.files[FIRST]
    assert f"{FIRST} is damaged" in caplog.text


def test_workers_mend_a_shard_with_one_download(plain, served, tmp_path):
    list(wdsprep.Loader(served.url, 8, cache_dir=tmp_path))
    overwrite(cached(plain, tmp_path))
    served.log.clear()
    assert contents(wdsprep.Loader(served.url, 8, workers=2, cache_dir=tmp_path)) == contents(wdsprep.Loader(plain, 8))
    assert len(served.hits(".tar")) == 1


def test_an_index_is_not_rebuilt_from_a_damaged_shard(plain, served, tmp_path):
    served.files = {name: data for name, data in served.files.items() if not name.startswith("index/")}
    wdsprep.Dataset(served.url, cache_dir=tmp_path)[0]
    truncate(cached(plain, tmp_path))
    truncate(cached(plain, tmp_path).with_suffix(".shard-index"))
    assert contents(wdsprep.Dataset(served.url, cache_dir=tmp_path)) == contents(wdsprep.Dataset(plain))


def test_a_cache_of_bare_shards_is_checked_and_used(plain, served, tmp_path):
    """Release 0.1.0 filled its cache with nothing but the shards."""
    for name, digest in kit.digests(plain).items():
        shutil.copyfile(plain / name, tmp_path / f"{digest}.shard")
    flip_a_bit(cached(plain, tmp_path))
    assert contents(wdsprep.Loader(served.url, 4, cache_dir=tmp_path)) == contents(wdsprep.Loader(plain, 4))
    assert [hit.path for hit in served.hits(".tar")] == [FIRST]


def test_a_disk_that_damages_every_copy_is_named(served, tmp_path, monkeypatch):
    dataset, real = wdsprep.Dataset(served.url, cache_dir=tmp_path), os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: real(*arguments).replace(b"caption", b"baption"))
    with pytest.raises(OSError, match=f"keeps damaging the copy of {FIRST}; choose a cache_dir on another disk"):
        dataset[0]
