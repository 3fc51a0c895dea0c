import errno
import json
import os
import re
import shutil
import tracemalloc

import kit
import numpy as np
import pytest
from grouped import move_into_group
from made_up import write_dataset
from PIL import Image

import wdsprep
from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.columns import CAPTION, Column, Role
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard import ShardWriter

SCORED = [Column.array("score", Role.OUTPUT, "float32", ()), CAPTION]


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 3, 4)


def rewrite(out, name, change):
    """Changes a shard's samples and vouches for the result, as if the writer itself had gone wrong."""
    manifest, reader = kit.manifest(out), Reader.open(str(out))
    number = [shard.name for shard in reader.shards].index(name)
    samples = change([(key, list(members)) for key, members in reader.shard(number).scan()])
    with open(out / name, "wb") as file:
        writer = ShardWriter(name, file, list(reader.columns.values()))
        for key, members in samples:
            writer.add(key, (32, 32), members)
        shard, index = writer.finish()
    kit.write(out / layout.index_name(name), index)
    manifest["shards"][number] |= shard.model_dump()
    kit.write(out / "manifest.json", json.dumps(manifest))


def with_latent(samples, latent):
    """The first sample gets this latent."""
    samples[0][1][0] = latent if isinstance(latent, bytes) else to_npy(latent)
    return samples


def flip_a_bit(path, at):
    data = path.read_bytes()
    kit.write(path, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def test_verify_finds_a_flipped_byte_and_a_missing_shard_and_repair_redoes_just_those(source, encode, cli):
    out = encode(source)
    assert "Good: 12 samples" in cli("verify", out).out
    expected, untouched = kit.digests(out), kit.receipt_times(out)["000001.json"]
    flip_a_bit(out / "shard-000000.tar", 700)
    (out / "shard-000002.tar").unlink()
    assert re.findall(r"Bad: (\S+): (.*)", cli("verify", out, status=1).out) == [
        ("shard-000000.tar", "it does not have its checksum"),
        ("shard-000002.tar", "it is missing"),
    ]
    cli("verify", out, "--repair", status=1)
    assert kit.digests(encode(source, out=out)) == expected
    assert kit.receipt_times(out)["000001.json"] == untouched
    cli("verify", out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda samples: with_latent(samples, np.full((4, 4, 4), np.nan, "f2")), "not finite"),
        (lambda samples: with_latent(samples, np.ones((4, 2, 8), "f2")), r"\[4, 2, 8\], not float16 \[4, 4, 4\]"),
        (lambda samples: [samples[0], *samples[:-1]], "keys are not unique"),
    ],
    ids=["nan", "shape", "keys"],
)
def test_verify_looks_past_the_checksum(source, encode, cli, change, message):
    rewrite(out := encode(source), "shard-000001.tar", change)
    assert re.search(f"Bad: shard-000001.tar: .*{message}", cli("verify", out, status=1).out)


def test_a_key_may_not_come_again_in_another_unit(source, encode, cli):
    out = encode(source)
    taken = kit.samples(out)[0]["key"]
    rewrite(out, "shard-000002.tar", lambda samples: [(taken, samples[0][1]), *samples[1:]])
    assert re.findall("Bad: .*", cli("verify", out, status=1).out) == ["Bad: shard-000002.tar: its keys are not unique"]


def test_repair_writes_lost_and_damaged_indexes_again_even_in_a_copy_with_no_plan(tmp_path, cli):
    out = write_dataset(tmp_path / "out", [2, 3, 1], SCORED)
    move_into_group(out, "words", ["txt"])
    before = kit.snapshot(out)
    bad = [layout.index_name(name) for name in ("shard-000000.tar", "columns/words/shard-000001.tar")]
    (out / bad[0]).unlink()
    shutil.copyfile(out / layout.index_name("columns/words/shard-000000.tar"), out / bad[1])
    said = cli("verify", out, status=1).out
    assert sorted(re.findall(r"Bad: (\S+):", said)) == sorted(bad)
    assert "add --repair" in said
    assert "Good: 6 samples" in cli("verify", out, "--repair").out
    assert {name: (out / name).read_bytes() for name in before} == before


def test_a_damaged_group_of_a_remix_is_named_and_costs_no_shard(source, encode, cli, tmp_path):
    cli("remix", encode(source), "--out", out := tmp_path / "remixed")
    cli("add", out, "--set", "measure=true", "--device", "cpu")
    flip_a_bit(out / "columns/measures/shard-000000.tar", 513)
    before = kit.snapshot(out)
    said = cli("verify", out, "--repair", status=1).out
    assert re.findall(r"Bad: (\S+):", said) == ["columns/measures/shard-000000.tar"]
    assert "cannot make columns/measures/shard-000000.tar again" in said
    assert kit.snapshot(out) == before


def test_verify_finds_a_damaged_past_but_a_copy_needs_none(source, encode, cli, tmp_path):
    cli("remix", encode(source), "--where", "txt != 'caption 1'", "--out", out := tmp_path / "remixed")
    (past,) = (out / ".wdsprep/past").iterdir()
    flip_a_bit(past, 9)
    assert f"cannot make .wdsprep/past/{past.name} again" in cli("verify", out, status=1).out
    shutil.rmtree(out / ".wdsprep")
    assert "Good: 11 samples" in cli("verify", out).out


def test_repair_deletes_no_shard_for_a_read_error(source, encode, cli, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    shards = kit.digests(out := encode(source))
    monkeypatch.setattr(os, "pread", fail)
    assert "Input/output error" in cli("verify", out, "--repair", status=1).err
    assert kit.digests(out) == shards


def test_a_split_is_only_as_good_as_each_of_its_sides(tmp_path, cli):
    for seed, side in enumerate(("train", "test", "val")):
        write_dataset(tmp_path / side, [2], SCORED, seed)
    flip_a_bit(tmp_path / "test/shard-000000.tar", 641)
    said = cli("verify", tmp_path, status=1).out
    assert re.findall(r"Side (\w+):\n(\w+)", said) == [("train", "Good"), ("test", "Bad"), ("val", "Good")]


def test_the_memory_of_verify_does_not_follow_the_size_of_a_shard(tmp_path, cli):
    large = [Column.array("x", Role.OUTPUT, "int64", (2**18,))]  # 2 MB
    cli("verify", write_dataset(tmp_path / "first", [1], SCORED))  # its imports do not count
    out = write_dataset(tmp_path / "large", [30], large)
    tracemalloc.start()
    try:
        cli("verify", out)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def test_the_seed_chooses_the_preview_of_kept_images(source, encode, cli, tmp_path):
    out, sheets = encode(source, {"image.keep": True}), set()
    for seed in range(6):
        cli("preview", out, "--out", tmp_path / "sheet.png", "--count", 1, "--seed", seed)
        sheets.add((tmp_path / "sheet.png").read_bytes())
    assert len(sheets) == 3


def test_only_deep_sees_a_latent_that_belongs_to_another_image(source, encode, cli, tmp_path):
    out = encode(source, {"vae.latent": "mean"})
    assert "Encoded 6 samples again: the largest error is 0.00%" in cli("verify", out, "--deep", "--device", "cpu").out
    rewrite(out, "shard-000001.tar", lambda samples: with_latent(samples, samples[1][1][0]))
    cli("verify", out)
    moved = shutil.move(source, tmp_path / "moved")
    assert "nothing matches" in cli("verify", out, "--deep", status=2).err
    assert (
        f"Bad: shard-000001.tar: {kit.samples(out)[4]['key']}'s latent is"
        in cli("verify", out, "--deep", "--source", moved, status=1).out
    )


def test_inspect_tells_the_state_of_a_running_and_a_finished_job(source, encode, cli):
    kit.write_tar(source / "003.tar", {"\x1b[31m<b>.jpg": b"", **kit.pairs([20])})
    whole = (source / "001.tar").read_bytes()
    kit.write(source / "001.tar", whole[:999])
    out = encode(source, complete=False)
    report = json.loads(cli("inspect", out, "--json").out)
    assert (report["complete"], report["samples"], report["units"]) == (False, 9, {"planned": 4, "finished": 3})
    assert "cut off" in report["failures"][0]["error"]
    assert "not complete" in cli("verify", out, status=1).out

    kit.write(source / "001.tar", whole)
    text = cli("inspect", encode(source, out=out)).out
    for part in (
        "Complete: 13 samples, 4 of 4 units",
        "kB a sample",
        "4 x 4 x 4",
        "32x32 (13)",
        "std",
        "the file is empty",
    ):
        assert part in text
    assert "\\x1b[31m<b> in" in text
    assert "no manifest.json" in cli("inspect", source, status=2).err


@pytest.mark.slow
def test_preview_and_decoding_with_the_real_vae(tmp_path, encode, cli, real):
    fields = {"vae.model": real("stabilityai/sd-vae-ft-mse"), "image.size": 64, "vae.store": "uint8"}
    out = encode(source := kit.write_tars(tmp_path / "in", 2, 1), fields)
    decoded = wdsprep.decode_latents(wdsprep.Dataset(out)[1]["latent"], out).permute(1, 2, 0)
    quality = kit.psnr(decoded, kit.center_crop(kit.picture(1), 64))
    assert quality > 22
    printed = re.search(r"2 samples, PSNR (\S+) to (\S+) dB", cli("preview", out, "--out", tmp_path / "a.png").out)
    assert min(abs(float(value) - quality) for value in printed.groups()) < 1
    shutil.rmtree(source)
    assert "latents alone" in cli("preview", out, "--out", tmp_path / "b.png").err
    assert Image.open(tmp_path / "a.png").size == Image.open(tmp_path / "b.png").size


def test_a_dry_run_estimates_and_writes_nothing(tmp_path, cli, small, monkeypatch):
    source = kit.write_tars(tmp_path / "in", 5, 40)
    run = cli("encode", source, "--out", tmp_path / "out", *small, "--dry-run")
    assert not (tmp_path / "out").exists()
    assert all(part in run.out for part in ("Sources: 5", "latent", "txt", "samples/s"))
    assert "About 200 samples of 3.1 kB: 614.4 kB" in run.out
    monkeypatch.setattr("wdsprep.run.sizing._free_bytes", lambda _: 1000)
    assert "too small" in cli("encode", source, "--out", tmp_path / "out", *small, "--dry-run").err
