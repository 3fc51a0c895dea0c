"""What the commands that read or change a stored dataset do with clips."""

import hashlib
import json
import re
import shutil
from collections import Counter

import kit
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import video_vaes
import videos
from PIL import Image, ImageSequence

import wdsprep

pytestmark = pytest.mark.slow

OPTIONS = {"device": "cpu", "precision": "fp32", "threads": 1, "workers": 1, "quiet": True}
FIELDS = {"image.size": 16, "video": {"frames": [5, 9], "fps": 16, "clips": "chunk", "cuts": "ignore"}, "measure": True}


def panning(seed, frames, size=(128, 96)):
    """Over a picture with enough detail for a perceptual hash."""
    noise = np.random.default_rng(seed).integers(0, 256, (12, 48, 3), np.uint8)
    wide = Image.fromarray(noise).resize((384, 96), Image.BICUBIC)
    return np.stack([wide.crop((6 * at, 0, 6 * at + 128, 96)).resize(size) for at in range(frames)])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, pan = tmp_path_factory.mktemp("clips"), panning(0, 18)
    files = {
        "pan.mp4": videos.encoded(pan),
        "same.mp4": videos.encoded(pan),
        "small.mp4": videos.encoded(panning(0, 18, (96, 72))),
        "backwards.mp4": videos.encoded(pan[8::-1]),  # it has the middle frame and the motion of pan's first clip
        "frame.png": kit.saved(Image.fromarray(pan[4]), "PNG"),
        "frozen.mp4": videos.encoded(panning(1, 1).repeat(18, 0)),
        "short.mp4": videos.encoded(panning(2, 6)),
    }
    for name, data in files.items():
        kit.write(root / "in" / name, data)
        kit.write((root / "in" / name).with_suffix(".txt"), f"about {name}")
        kit.write((root / "in" / name).with_suffix(".json"), json.dumps({"frames": 1000, "motion": "fast"}))
    fields = FIELDS | {"vae.model": video_vaes.saved("wan 2.1", root / "vae")}
    assert wdsprep.prepare(root / "in", root / "set", set=fields, **OPTIONS).complete
    return root


@pytest.fixture
def copy(made, tmp_path):
    return shutil.copytree(made / "set", tmp_path / "copy")


def names(folder):
    return Counter(sample["json"]["source_key"] for sample in kit.samples(folder))


ALL = Counter(pan=2, same=2, small=2, backwards=1, frame=1, frozen=2, short=1)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("clip.frames < 9", {"frame": 1, "short": 1}),
        ("clip.start > 0", {"pan": 1, "same": 1, "small": 1, "frozen": 1}),
        ("clip.motion < 0.1", {"frame": 1, "frozen": 2}),
        ("clip.source_fps == null", {"frame": 1}),
        ("motion == fast", ALL),
    ],
)
def test_a_condition_means_the_same_everywhere(made, tmp_path, where, expected):
    fields = FIELDS | {"vae": "none", "measure": False, "filter.where": where}
    result = wdsprep.prepare(made / "in", tmp_path / "encoded", set=fields, **OPTIONS)
    assert names(tmp_path / "encoded") == expected and kit.manifest(tmp_path / "encoded")["read"] == ALL.total()
    wdsprep.remix(made / "set", tmp_path / "remixed", where=[where], quiet=True)
    assert result.complete and names(tmp_path / "remixed") == expected
    loader = wdsprep.Loader(made / "set", batch_size=1, where=where)
    assert Counter(batch["json"][0]["source_key"] for batch in loader) == expected


def test_the_table_and_the_report_tell_of_the_clips(made, cli, tmp_path):
    cli("export", made / "set", "--format", "table", "--out", tmp_path / "table.parquet")
    for row, sample in zip(
        pq.read_table(tmp_path / "table.parquet").to_pylist(), kit.samples(made / "set"), strict=True
    ):
        clip = sample["json"].get("clip", {"start": None, "frames": 1, "fps": None, "source_fps": None})
        assert {name: row[f"clip.{name}"] for name in clip} == clip
        assert (row["clip.motion"], row["meta.frames"]) == (sample["measures.json"]["motion"], 1000)
    said = cli("inspect", made / "set").out
    assert "16x16x9 (9)" in said and "Video: 10 clips at 16 frames a second, 0:00:05 in all; 1 still" in said


@pytest.mark.parametrize(("dedup", "gone"), [("exact", {"same": 2}), ("near", {"same": 2, "small": 2})])
def test_only_the_same_clip_is_a_duplicate(made, tmp_path, dedup, gone):
    wdsprep.remix(made / "set", tmp_path / "out", dedup=dedup, quiet=True)
    assert names(tmp_path / "out") == ALL - Counter(gone)


@pytest.mark.parametrize("options", [{}, {"split_by": "sha256"}, {"dedup": "near"}])
def test_a_split_keeps_a_videos_clips_together(made, tmp_path, options):
    wdsprep.remix(made / "set", tmp_path / "out", split={"val": 3}, shuffle=1, quiet=True, **options)
    train, val = (names(tmp_path / "out" / side) for side in ("train", "val"))
    assert val and not train.keys() & val.keys()


def test_an_anonymous_copy_keeps_its_clips_apart(made, cli, tmp_path):
    wdsprep.remix(made / "set", tmp_path / "public", anonymous=True, columns=["latent"], quiet=True)
    clips = [[x["json"].get("clip") for x in kit.samples(folder)] for folder in (made / "set", tmp_path / "public")]
    assert clips[0] == clips[1]
    wdsprep.remix(tmp_path / "public", tmp_path / "out", dedup="exact", quiet=True)
    assert kit.manifest(tmp_path / "out")["samples"] == ALL.total() - 2
    cli("verify", tmp_path / "out")


def test_a_merge_has_the_lengths_and_the_statistics_of_both(made, tmp_path):
    fields = FIELDS | {"vae.model": str(made / "vae"), "video": {"frames": [13], "fps": 16, "cuts": "ignore"}}
    wdsprep.prepare(made / "in", tmp_path / "long", set=fields, **OPTIONS)
    wdsprep.remix([made / "set", tmp_path / "long"], tmp_path / "out", shuffle=0, quiet=True)
    assert kit.manifest(tmp_path / "out")["recipe"]["video"]["frames"] == [5, 9, 13]
    assert_right_statistics(tmp_path / "out")


def assert_right_statistics(folder):
    values = np.hstack([x["latent"].reshape(len(x["latent"]), -1) for x in kit.samples(folder)]).astype(float)
    stated = kit.manifest(folder)["latent_statistics"]
    np.testing.assert_allclose([stated["mean"], stated["std"]], [values.mean(1), values.std(1)], atol=1e-4)


@pytest.mark.parametrize("by", ["name", "hash", "key"])
def test_a_takedown_takes_all_clips_of_a_video_for_good(made, copy, cli, tmp_path, by):
    entries = {
        "name": "small.mp4",
        "hash": hashlib.sha256((made / "in/small.mp4").read_bytes()).hexdigest(),
        "key": "\n".join(x["key"] for x in kit.samples(copy) if x["json"]["source_key"] == "small"),
    }
    if by == "key":  # a copy that has no receipts
        shutil.rmtree(copy / ".wdsprep")
    wdsprep.drop(copy, list=kit.write(tmp_path / "list.txt", entries[by]), quiet=True)
    assert names(copy) == ALL - Counter(small=2)
    assert_right_statistics(copy)
    if by != "key":
        kit.write(tmp_path / "more/renamed.mp4", (made / "in/small.mp4").read_bytes())
        kit.write(tmp_path / "more/new.mp4", videos.mp4(5, 9))
        assert wdsprep.prepare([made / "in", tmp_path / "more"], copy, update=True, **OPTIONS).complete
        assert names(copy) == ALL - Counter(small=2) + Counter(new=1)
    assert b"about small" not in kit.everything_in(copy)
    cli("verify", copy)


def test_single_clips_are_left_out_by_a_remix_and_never_cost_their_video(copy, cli, tmp_path):
    bad = next(x["key"] for x in kit.samples(copy) if x["json"]["source_key"] == "small")
    said = cli("drop", copy, "--list", kit.write(tmp_path / "bad.txt", bad), status=2).err
    assert "1 clip whose KEY is not listed, so nothing was dropped: small" in said and names(copy) == ALL
    good = kit.write(tmp_path / "good.txt", "\n".join(x["key"] for x in kit.samples(copy) if x["key"] != bad))
    cli("remix", copy, "--keep", good, "--out", tmp_path / "out")
    assert names(tmp_path / "out") == ALL - Counter(small=1)


def test_a_takedown_of_copies_goes_by_one_frame_and_takes_whole_videos(made, tmp_path):
    wdsprep.remix(
        made / "set", tmp_path / "out", drop=[kit.write(tmp_path / "list.txt", "frame")], dedup="near", quiet=True
    )
    assert names(tmp_path / "out") == {"frozen": 2, "short": 1}


def test_a_dataset_with_no_latents_keeps_its_buckets(copy, cli, tmp_path):
    buckets = kit.manifest(copy)["buckets"]
    cli("drop", copy, "--column", "latent")
    assert kit.manifest(copy)["buckets"] == buckets and "latent" not in kit.samples(copy)[0]
    cli("verify", copy)
    cli("preview", copy, "--out", tmp_path / "sheet.png")


def test_a_damaged_shard_is_made_again_and_a_deep_check_encodes_clips(made, copy, cli):
    said = cli("verify", copy, "--deep", "--device", "cpu").out
    assert float(re.search(r"Encoded [1-9]\d* samples again: the largest error is ([\d.]+)%", said)[1]) < 0.2
    shard = next(copy.glob("shard-*.tar"))
    shard.write_bytes((sound := shard.read_bytes())[:700] + b"!" + sound[701:])
    cli("verify", copy, "--repair", status=1)
    assert wdsprep.prepare(made / "in", copy, set=FIELDS | {"vae.model": str(made / "vae")}, **OPTIONS).complete
    assert shard.read_bytes() == sound


def test_a_preview_shows_the_clips_own_frames_in_a_row_or_in_motion(made, cli, tmp_path):
    key = next(
        x["key"] for x in kit.samples(made / "set") if x["json"]["source_key"] == "pan" and x["json"]["clip"]["start"]
    )
    expected = [
        Image.fromarray(x[:, 16:-16]).resize((16, 16)).resize((256, 256), Image.LANCZOS) for x in panning(0, 18)
    ]

    def number_of(tile):
        return int(np.argmax([kit.psnr(tile.convert("RGB"), frame) for frame in expected]))

    cli("preview", made / "set", "--key", key, "--out", tmp_path / "sheet.png", "--device", "cpu")
    row = Image.open(tmp_path / "sheet.png")
    assert [number_of(row.crop((24 + 260 * at, 64, 280 + 260 * at, 320))) for at in range(5)] == [9, 11, 13, 15, 17]

    cli("preview", made / "set", "--key", key, "--out", tmp_path / "sheet.webp", "--device", "cpu")
    steps = [
        (number_of(x.crop((24, 64, 280, 320))), x.info["duration"])
        for x in ImageSequence.Iterator(Image.open(tmp_path / "sheet.webp"))
    ]
    numbers, milliseconds = zip(*steps, strict=True)
    assert numbers == tuple(range(9, 18)) and sum(milliseconds) == pytest.approx(9000 / 16, abs=1)
    assert "animated" in cli("preview", made / "set", "--by", "clip.motion", "--out", tmp_path / "by.webp").out


def test_formats_with_one_shape_take_clips_of_one_length(made, cli, tmp_path):
    assert "clip.frames == 9" in cli("export", made / "set", "--format", "pt", "--out", tmp_path / "x", status=2).err
    assert "no axis for time" in cli("export", made / "set", "--format", "edm2", "--out", tmp_path / "x", status=2).err
    cli("remix", made / "set", "--where", "clip.frames == 9", "--out", tmp_path / "long")
    cli("export", tmp_path / "long", "--format", "pt", "--out", tmp_path / "x")
    saved = torch.load(tmp_path / "x/shard_00000.pt")["latents"]
    np.testing.assert_array_equal(saved, [sample["latent"] for sample in kit.samples(tmp_path / "long")])
    cli("export", made / "set", "--format", "hub", "--out", tmp_path / "hub")
    assert "a video dataset of 10 clips and 1 still" in (tmp_path / "hub/README.md").read_text()
