import hashlib
import io
import json
import re
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
from PIL import Image

import wdsprep


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 3, 4)


def rewrite(out, name, change, consistent):
    """With `consistent`, the manifest vouches for the new bytes, as if the writer itself had gone wrong."""
    kit.write(out / name, data := change((out / name).read_bytes()))
    if consistent:
        manifest = kit.manifest(out)
        next(s for s in manifest["shards"] if s["name"] == name)["sha256"] = hashlib.sha256(data).hexdigest()
        kit.write(out / "manifest.json", json.dumps(manifest))


def test_verify_finds_a_flipped_byte_and_a_missing_shard_and_repair_redoes_just_those(source, encode, cli):
    out = encode(source)
    assert "Good: 12 samples" in cli("verify", out).out
    expected, untouched = kit.digests(out), kit.receipt_times(out)["000001.json"]
    rewrite(out, "shard-000000.tar", lambda data: data[:700] + bytes([data[700] ^ 1]) + data[701:], False)
    (out / "shard-000002.tar").unlink()
    assert re.findall(r"Bad: (\S+): (.*)", cli("verify", out, status=1).out) == [
        ("shard-000000.tar", "its checksum is wrong"),
        ("shard-000002.tar", "it is missing"),
    ]
    cli("verify", out, "--repair", status=1)
    assert kit.digests(encode(source, out=out)) == expected
    assert kit.receipt_times(out)["000001.json"] == untouched
    cli("verify", out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:640] + np.float16("nan").tobytes() + data[642:], "not finite"),
        (lambda data: data.replace(b"(4, 4, 4)", b"(4, 2, 8)", 1), r"\[4, 2, 8\], not float16 \[4, 4, 4\]"),
        (lambda data: data[:3072] * 2 + data[6144:], "keys are not unique"),
    ],
    ids=["nan", "shape", "keys"],
)
def test_verify_looks_past_the_checksum(source, encode, cli, change, message):
    rewrite(out := encode(source), "shard-000001.tar", change, True)
    assert re.search(f"Bad: shard-000001.tar: .*{message}", cli("verify", out, status=1).out)


def test_repair_deletes_no_shard_for_bad_offsets_or_a_read_error(source, encode, cli, monkeypatch):
    out = encode(source)
    offsets, shards = next((out / ".wdsprep/offsets").iterdir()), kit.digests(out)
    right = offsets.read_bytes()
    kit.write(offsets, right[:128] + b"\1" + right[129:])
    assert "does not match its shard" in cli("verify", out, "--repair", status=1).out
    assert offsets.read_bytes() == right
    cli("verify", out)

    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() > 2000:
                self.read = lambda size: b""
                raise OSError(5, "Input/output error")
            return super().read(size)

    monkeypatch.setattr(
        "wdsprep.storage.files.File.open", lambda file, ahead: Failing(Path(file.location).read_bytes())
    )
    assert "Input/output error" in cli("verify", out, "--repair", status=1).err
    assert kit.digests(out) == shards


def test_the_seed_chooses_the_preview_of_kept_images(source, encode, cli, tmp_path):
    out, sheets = encode(source, {"image.keep": True}), set()
    for seed in range(6):
        cli("preview", out, "--out", tmp_path / "sheet.png", "--count", 1, "--seed", seed)
        sheets.add((tmp_path / "sheet.png").read_bytes())
    assert len(sheets) == 3


def test_only_deep_sees_a_latent_that_belongs_to_another_image(source, encode, cli, tmp_path):
    out = encode(source, {"vae.latent": "mean"})
    assert "Encoded 6 samples again: the largest error is 0.00%" in cli("verify", out, "--deep", "--device", "cpu").out
    rewrite(out, "shard-000001.tar", lambda data: data[:512] + data[3584:4096] + data[1024:], True)
    cli("verify", out)
    moved = shutil.move(source, tmp_path / "moved")
    assert "nothing matches" in cli("verify", out, "--deep", status=2).err
    assert (
        "Bad: shard-000001.tar: 000001_00000000's latent is"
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
    assert all(part in run.out for part in ("Sources: 5", "latent", "txt", "images/s"))
    assert "About 200 samples of 3.1 kB: 614.4 kB" in run.out
    monkeypatch.setattr("wdsprep.run.sizing._free_bytes", lambda _: 1000)
    assert "too small" in cli("encode", source, "--out", tmp_path / "out", *small, "--dry-run").err
