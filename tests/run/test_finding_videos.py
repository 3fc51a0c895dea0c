"""Whole jobs under a video model, whose sources say whether they make clips."""

import json
import os
import shutil

import kit
import numpy as np
import pipelines
import pytest
import videos

pytestmark = pytest.mark.slow
CPU = ["--size", 32, "--device", "cpu", "--precision", "fp32", "--threads", 1]


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return pipelines.saved(tmp_path_factory.mktemp("wan"), "Wan")


@pytest.fixture
def run(cli, wan, tmp_path):
    return lambda *arguments, out="out", status=0: cli(
        "encode", *arguments, "--model", wan, "--out", tmp_path / out, *CPU, status=status
    )


def mp4(seed, frames=20):
    return videos.mp4(seed, frames, (32, 32))


def frames(out):
    return {x["json"]["source_key"]: x["json"].get("clip", {}).get("frames") for x in kit.samples(out)}


STILL = {"p.jpg": kit.jpeg(0), "p.txt": "a photo"}


def test_a_dataset_of_clips_is_found_kept_updated_and_moved(run, cli, tmp_path):
    source, out = kit.write_files(tmp_path / "in", STILL | {"a.mp4": mp4(0), "a.txt": "one"}), tmp_path / "out"
    assert "1 video, 1 main picture" in "".join(vars(run(source)).values())
    assert frames(out) == {"a": 17, "p": None}
    before, times = {x["json"]["source_key"]: x["latent"] for x in kit.samples(out)}, kit.receipt_times(out)
    moved = shutil.move(source, tmp_path / "elsewhere")
    os.utime(f"{moved}/a.mp4", (1, 1))
    run(moved)
    assert kit.receipt_times(out) == times
    kit.write_files(tmp_path / "elsewhere", {"a.mp4": mp4(1), "b.mp4": mp4(0), "b.txt": "two"})
    run(moved, "--update")
    after = {x["json"]["source_key"]: x["latent"] for x in kit.samples(out)}
    assert frames(out) == {"a": 17, "b": 17, "p": None} and not np.allclose(after["a"], before["a"], atol=0.01)
    for name in ("a.mp4", "a.txt", "b.mp4", "b.txt"):
        os.remove(f"{moved}/{name}")
    cli("encode", "--out", out, "--update", "--missing", "drop", *CPU[2:])
    assert frames(out) == {"p": None} and kit.samples(out)[0]["latent"].ndim == 4


@pytest.mark.parametrize("kind", ["animation", "tar.gz", "parquet"])
def test_other_sources_that_make_clips(run, tmp_path, kind):
    if kind == "animation":
        source = kit.packed(tmp_path, "zip", {"a.gif": videos.animation(videos.scene(0, 24)), "a.txt": "one"})
    elif kind == "parquet":
        source = kit.write(tmp_path / "t.parquet", kit.parquet_bytes({"id": ["a"], "clip": [mp4(0)], "text": ["one"]}))
    else:
        source = kit.packed(tmp_path, kind, {"a.mp4": mp4(0), "a.txt": "one"})
    run(source)
    assert frames(tmp_path / "out") == {"a": 17}


@pytest.mark.parametrize("packing", ["folder", "tar"])
def test_a_video_that_turns_up_among_stills_is_refused_with_the_fix(run, cli, tmp_path, packing):
    source, out = kit.packed(tmp_path, packing, STILL), tmp_path / "out"
    run(source)
    assert kit.samples(out)[0]["latent"].ndim == 3
    kit.packed(tmp_path, packing, STILL | {"a.mp4": mp4(0)})
    said = cli("encode", "--out", out, "--update", *CPU[2:], status=2).err
    assert "a.mp4 is a video" in said and "--set video=true" in said and "--set video=none" in said
    run(source, "--update", "--set", "video=none")
    assert frames(out) == {"p": None}
    if packing == "folder":
        cli("encode", "--out", out, "--update", *CPU[2:])
        kit.write(source / "a.txt", "one")
        run(source, "--set", "video=true", out="clips")
        assert frames(tmp_path / "clips") == {"a": 17, "p": None}


def test_the_spans_of_a_joined_table_are_cut_where_it_says(run, tmp_path):
    source = kit.write_files(tmp_path / "in", {"a.mp4": mp4(0, 80)})
    rows = [(0.5, 2, "one"), ("soon", 3, "bad"), (3, "0:00:04.5", "two"), (1, 4, "")]
    lines = (json.dumps({"video": "a.mp4", "from": start, "to": end, "text": text}) for start, end, text in rows)
    call = [
        source,
        "--join",
        kit.write(tmp_path / "t.jsonl", "\n".join(lines)),
        "--join-on",
        "key",
        "--join-caption",
        "text",
    ]
    assert "--set video.start=from --set video.end=to" in run(*call, status=2).err
    assert "nothing in form" in run(*call, "--set", "video.start=form", status=2).err
    run(*call, "--set", "video.start=from", "--set", "video.end=to")
    found = sorted((x["json"]["clip"]["start"], x["txt"]) for x in kit.samples(tmp_path / "out"))
    assert found == [(0.5, "one"), (3, "two")]
    assert sorted(skip["reason"] for skip in kit.skips(tmp_path / "out")) == ["bad_span", "no_caption"]


def test_a_tar_of_videos_asks_for_a_video_model(cli, small, tmp_path):
    source = kit.packed(tmp_path, "tar", {"a.json": "{}", "a.mp4": mp4(0)})
    assert "name a video model" in cli("encode", source, "--out", tmp_path / "out", *small, status=2).err
