import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import kit
import numpy as np
import pytest

from wdsprep import UsageError
from wdsprep.dataset.shard import ShardWriter
from wdsprep.jobs.progress import Totals
from wdsprep.jobs.ranks.messages import Status
from wdsprep.run.reporting.summary import describe_run


@pytest.fixture
def messy(tmp_path):
    """Three tars: one clean, one that keeps nothing, one with a corrupt image and late metadata."""
    kit.write_tar(tmp_path / "in/0.tar", kit.pairs(range(7)))
    kit.write_tar(tmp_path / "in/1.tar", {"bad.jpg": b"<html>"})
    late = {"00008.jpg": kit.jpeg(8)[:700], "x.jpg": kit.jpeg(0), "x.json": '{"url": "u", "n": [1]}'}
    kit.write_tar(tmp_path / "in/2.tar", kit.pairs(range(7, 10)) | late)
    return tmp_path / "in"


CAPTIONS = [*kit.numbered([0, 1, 2, 3, 4, 5, 6, 7, 9]), ""]


def test_every_sample_is_accounted_for(messy, encode):
    out = encode(messy)
    manifest, samples = kit.manifest(out), kit.samples(out)
    assert kit.captions(out) == CAPTIONS
    assert (manifest["format_version"], manifest["samples"], manifest["read"]) == (2, 10, 12)
    assert manifest["skipped"] == encode.result.skipped == {"unreadable_image": 2}
    assert [skip["key"] for skip in kit.skips(out)] == ["bad", "00008"]
    assert {s["name"]: s["sha256"] for s in manifest["shards"]} == kit.digests(out)
    sizes = {"shard-000000.tar": 7, "shard-000002.tar": 3}
    assert json.loads((out / "sizes.json").read_text()) == sizes
    assert {s["url"]: s["nsamples"] for s in json.loads((out / "wids.json").read_text())["shardlist"]} == sizes
    assert (manifest["columns"]["latent"]["dtype"], manifest["columns"]["latent"]["shape"]) == (
        "float16",
        [4, 4, 4],
    )
    latents = np.stack([sample["latent"] for sample in samples]).astype(float)
    np.testing.assert_allclose(manifest["latent_statistics"]["mean"], latents.mean((0, 2, 3)), rtol=1e-6)
    np.testing.assert_allclose(manifest["latent_statistics"]["std"], latents.std((0, 2, 3)), rtol=1e-6)
    expected = {"source": str(messy / "0.tar"), "url": "", "width": 48, "height": 40, "crop": [4, 0, 44, 40]}
    assert expected.items() <= samples[0]["json"].items()
    assert list((out / ".wdsprep/tmp").iterdir()) == []


@pytest.mark.parametrize("version", ["0.2.111", "1.0.2"])
def test_stock_webdataset_reads_it(messy, encode, version):
    folder = Path(sys.prefix) / f"webdataset-{version}"
    if not folder.exists():
        pytest.skip("`make test` installs this version")
    encode(messy)
    script = f"""
import json, webdataset
assert webdataset.__file__.startswith({str(folder)!r})
samples = webdataset.WebDataset({encode.result.shards!r}, shardshuffle=False).decode()
print(json.dumps([[s["txt"], s["latent.npy"].shape] for s in samples]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(folder)})
    assert json.loads(output) == [[caption, [4, 4, 4]] for caption in CAPTIONS]


def test_the_datasets_library_reads_it(messy, encode, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    out = encode(messy)
    table = datasets.load_dataset("webdataset", data_files=f"{out}/shard-*.tar", cache_dir=tmp_path / "c")["train"]
    assert list(table["txt"]) == CAPTIONS
    assert table[9]["json"]["url"] == "u"
    np.testing.assert_array_equal(table[3]["latent.npy"], kit.samples(out)[3]["latent"])


def test_a_unit_that_passes_the_size_cap_goes_on_in_parts(tmp_path, encode):
    out = encode(kit.write_tars(tmp_path / "in", 1, 10), {"shard_bytes": 14_000})
    assert sorted(kit.digests(out)) == ["shard-000000.tar", "shard-000000_001.tar", "shard-000000_002.tar"]
    assert all(path.stat().st_size <= 14_000 for path in out.glob("*.tar"))
    assert kit.captions(out) == kit.numbered(range(10))


def test_workers_do_not_change_the_bytes_but_the_seed_does(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 2, 11)
    expected = kit.digests(encode(source, workers=1))
    assert kit.digests(encode(source, workers=2)) == kit.digests(encode(source, workers=6)) == expected
    assert not set(kit.digests(encode(source, {"seed": 1})).values()) & set(expected.values())


def test_the_users_own_files_are_safe(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    for _ in range(2):
        assert kit.captions(encode(source, out=source)) == kit.numbered(range(4))
    assert kit.captions(encode(f"{source}/*.tar", out=source)) == kit.numbered(range(4))
    theirs = kit.write(tmp_path / "theirs/manifest.json", "mine")
    with pytest.raises(UsageError, match="already holds a manifest.json"):
        encode(source / "000.tar", out=theirs.parent)
    assert [path.read_text() for path in theirs.parent.iterdir()] == ["mine"]


def test_wide_columns_are_written_from_the_arrays_own_memory_with_the_same_bytes(tmp_path, encode, monkeypatch):
    source = kit.write_tars(tmp_path / "in", 2, 5)
    fields = {"image.flip": True, "vae.store": "uint8", "shard_bytes": 20_000}
    copied = encode(source, fields)
    monkeypatch.setattr("wdsprep.dataset.codecs.arrays._VIEW_FROM_BYTES", 0)
    viewed = encode(source, fields)
    assert (kit.digests(viewed), kit.manifest(viewed)) == (kit.digests(copied), kit.manifest(copied))
    assert kit.everything_in(viewed / "index") == kit.everything_in(copied / "index")


def test_two_units_are_written_at_the_same_time(tmp_path, encode, monkeypatch):
    both, flush, met = threading.Barrier(2), ShardWriter.flush, set()

    def flush_with_the_other(self):
        if self.name not in met:
            met.add(self.name)
            both.wait(60)
        flush(self)

    monkeypatch.setattr(ShardWriter, "flush", flush_with_the_other)
    assert kit.captions(encode(kit.write_tars(tmp_path / "in", 2, 6), workers=2, batch_size=1)) == kit.numbered(
        range(12)
    )


@pytest.mark.parametrize(("cpu", "disk", "advice"), [(9, 1, "more cores"), (1, 9, "a faster disk")])
def test_the_summary_blames_the_disk_only_if_the_writer_waited_for_it(cpu, disk, advice):
    status = Status(written=1, seconds={"writer": 9, "device": 1}, writer_seconds={"cpu": cpu, "disk": disk})
    assert advice in describe_run(Totals.of([status]), 1, "cpu", 10)[1]
