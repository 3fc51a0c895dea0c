"""The line that a run prints for reading its shards can be run, wherever they lie and however many they are."""

import glob

import kit
import pytest
import webdataset

import wdsprep
from wdsprep.dataset import layout


def printed_reader(output):
    line = output.partition("Read them with: ")[2].splitlines()[0]
    assert len(line) < 600
    return eval(line, {"glob": glob, "wdsprep": wdsprep, "webdataset": webdataset})


@pytest.mark.parametrize("name", ["out", "out {a,b} [1]"])
def test_a_local_folder(tmp_path, cli, name):
    run = cli("encode", kit.write_tars(tmp_path / "in", 2, 2), "--out", tmp_path / name, "--vae", "none")
    assert sorted(sample["txt"] for sample in printed_reader(run.out)) == kit.numbered(range(4))
    pattern = wdsprep.prepare(tmp_path / "in", tmp_path / name, set={"vae": "none"}).shards
    assert len(list(webdataset.WebDataset(pattern, shardshuffle=False))) == 4


def test_many_units_that_are_split_into_several_shards(tmp_path, encode, capfd):
    fields = {"vae": "none", "image.keep": True, "shard_bytes": 1}
    encode(kit.write_tars(tmp_path / "in", 25, 2), fields, quiet=False)
    assert sorted(x["txt"] for x in printed_reader(capfd.readouterr().out)) == sorted(kit.numbered(range(50)))
    samples = webdataset.WebDataset(encode.result.shards, shardshuffle=False).decode()
    assert [sample["txt"] for sample in samples] == kit.numbered(range(50))


def test_the_pattern_is_exact_at_any_length():
    names = [layout.shard_name(unit, part) for unit in range(3000) for part in range(2)]
    assert webdataset.shardlists.expand_urls(layout.shard_pattern(names)) == names


def test_a_bucket(tmp_path, bucket, cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = cli("encode", kit.write_tars(tmp_path / "in", 2, 2), "--out", f"{bucket.url}/out", "--vae", "none")
    assert sorted(text for batch in printed_reader(run.out) for text in batch["txt"]) == kit.numbered(range(4))
