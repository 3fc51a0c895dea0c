"""The storm proves nothing unless its oracle can tell a wrong dataset."""

import contextlib
import hashlib

import fsspec
import pytest

from stress.storm.oracle import Wrong, judge, read_dataset
from stress.storm.sources import SIZES, Server, Sources


def test_the_oracle_accepts_a_sound_dataset_and_no_other(tmp_path, encode):
    with Server("127.0.0.1") as server, contextlib.ExitStack() as exits:
        exits.callback(server.shutdown)
        sources = Sources(server, tmp_path / "in", remote_tars=0)
    fields = {"vae": "none", "image.size": 8, "image.buckets": SIZES, "image.keep": "png"}
    manifest, shards = read_dataset(fsspec.filesystem("file"), str(encode(sources.names[1:], fields)))
    judge(manifest, shards, sources.versions, {})

    def listing(shards):
        entries = [{"name": name, "sha256": hashlib.sha256(data).hexdigest()} for name, data in shards.items()]
        return manifest | {"shards": entries}, shards

    first, *others = sorted(shards)
    wrongs = {
        "disagree": (manifest, shards | {first: shards[others[0]]}),
        "nothing is there": listing({name: shards[name] for name in others}),
        "should be whole": listing(shards | {"shard-000099.tar": shards[first]}),
        "other pixels": listing(shards | {first: shards[first].replace(b"0 v0000", b"0 v0001")}),
        "given up": (manifest | {"damaged": ["a tar"]}, shards),
    }
    for message, dataset in wrongs.items():
        with pytest.raises(Wrong, match=message):
            judge(*dataset, sources.versions, {})
    with pytest.raises(Wrong, match="version 1 or later"):
        judge(manifest, shards, sources.versions | {"photo3": 1}, {})
