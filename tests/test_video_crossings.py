"""Clips through two features at once. Every stored value is held against the frames that its record names."""

import csv
import json
import os
import re
import shutil
import signal
import zlib

import kit
import pipelines
import pytest
import video_vaes
import videos
from video_sets import lossless

import wdsprep
from wdsprep.media.video import decoding
from wdsprep.run import clip_count

pytestmark = pytest.mark.slow

SIZE, FPS = (32, 32), 16
RUNNING = "--device", "cpu", "--precision", "fp32", "--threads", 1, "--workers", 1
PLUGINS = """
import zlib
import numpy as np
import torch

class Brightness(torch.nn.Module):
    @staticmethod
    def preprocess(picture):
        return np.array(picture.resize((32, 32)), np.float32)

    def forward(self, pixels):
        return pixels.mean((1, 2, 3))

class Crc(torch.nn.Module):
    def forward(self, captions):
        return torch.tensor([[zlib.crc32(caption.encode())] for caption in captions])

def count():
    return lambda images, prompts: [f"{len(x) if isinstance(x, list) else 1} frames" for x in images]
"""


class Films:
    """A folder of lossless videos, each with a control."""

    def __init__(self, root, cli, wan):
        self.root, self.source, self._cli, self._wan, self.frames = root, root / "in", cli, wan, {}
        self.plugins = kit.write(root / "own.py", PLUGINS)
        self.text = "--set", f"custom.crc.use={self.plugins}:Crc", "--set", "custom.crc.input=text"

    def put(self, name, count, seed=None):
        for file in (name, f"control/{name}"):
            self.frames[file] = frames = videos.scene((file, seed), count, SIZE)
            kit.write(self.source / f"{file}.mp4", lossless(frames, FPS))

    def run(self, *arguments, status=0):
        return self._cli(*arguments, *RUNNING, status=status)

    def encode(self, out, *flags, status=0, **video):
        section = json.dumps({"frames": [5, 9], "fps": FPS, "cuts": "ignore"} | video)
        fields = f"video={section}", "vae.latent=mean", "vae.store=float32", "source.ignore=control/"
        usual = "--vae", self._wan, "--size", 32, *(x for field in fields for x in ("--set", field))
        return self.run("encode", self.source, "--out", self.root / out, *usual, *flags, status=status)

    def checked(self, out):
        """Each sample's name, first frame, length and caption."""
        vae, found = video_vaes.build("wan 2.1"), []
        for sample in wdsprep.Dataset(self.root / out):
            name, clip = sample["json"]["source_key"], sample["json"]["clip"]
            first = round(clip["start"] * FPS)
            own, control = (self.frames[x][first : first + clip["frames"]] for x in (name, f"control/{name}"))
            for column, frames in {"latent": own, "latent_flip": own[:, :, ::-1], "control_latent": control}.items():
                if sample.get(column) is not None:
                    assert kit.distance(sample[column], video_vaes.means(vae, frames.copy()[None])[0]) < 1e-3
            if "light" in sample:
                assert float(sample["light"]) == pytest.approx(own[len(own) // 2].mean(), abs=0.1)
            if "crc" in sample:
                assert sample["crc"].item() == zlib.crc32(sample["txt"].encode())
            found.append((name, first, clip["frames"], sample.get("txt")))
        manifest = kit.manifest(self.root / out)
        assert manifest["read"] == manifest["samples"] + sum(manifest["skipped"].values())
        return sorted(found)


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return video_vaes.saved("wan 2.1", tmp_path_factory.mktemp("wan"))


@pytest.fixture
def films(tmp_path, cli, wan):
    return Films(tmp_path, cli, wan)


CONTROL = "--set", "views.control.file=control/{name}.*"
SPANS = [("a", 0, 0.75, "one"), ("a", 1, 1.375, "two"), ("a", 1.5, 2.5, "three"), ("b", 0.25, 1, "four")]
CLIPS = [("a", 0, 9), ("a", 16, 5), ("a", 24, 9), ("b", 4, 9)]


def table(path, rows, header="file_name,start,end,caption"):
    lines = (",".join([f"{name}.mp4", *map(str, cells)]) for name, *cells in rows)
    return kit.write(path, "\n".join([header, *lines, ""]))


def captioned(*captions):
    return [(*clip, caption) for clip, caption in zip(CLIPS, captions, strict=True)]


@pytest.fixture
def spans(films):
    films.put("a", 40), films.put("b", 20)
    return films


def test_spans_are_edited_corrected_extended_and_taken_down(spans, cli, tmp_path):
    out = tmp_path / "set"
    table(spans.source / "metadata.csv", SPANS)
    spans.encode("set", *spans.text, "--set", "image.flip=true", start="start", end="end")
    assert spans.checked("set") == captioned("one", "two", "three", "four")

    cli("export", out, "--format", "table", "--out", tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="", encoding="utf-8-sig") as file:
        rows = [row | {"txt": row["txt"].replace("two", "2")} for row in csv.DictReader(file)]
    with open(tmp_path / "table.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader(), writer.writerows(rows)
    spans.run("add", out, "--join", tmp_path / "table.csv", "--join-on", "key", "--join-caption", "txt", *spans.text)
    scorer = "--set", f"scorers.light.use={spans.plugins}:Brightness"
    spans.run("add", out, *CONTROL, *scorer)
    assert spans.checked("set") == captioned("one", "2", "three", "four")
    assert {"control_latent", "light", "latent_flip"} <= wdsprep.Dataset(out)[0].keys()
    cli("verify", out, "--deep", "--device", "cpu", "--trust-remote-code")

    spans.put("b", 20, seed="replaced")
    table(spans.source / "metadata.csv", [("a", 0.125, 0.75, "one"), SPANS[1], ("a", 1.5, 2.5, "3"), SPANS[3]])
    spans.source = shutil.move(spans.source, kit.write(tmp_path / "moved/x", "").parent / "in")
    said = spans.run("encode", spans.source, "--out", out, "--update", *spans.text, *scorer).out
    assert "2 added, 2 changed, 2 removed" in said  # both records gain the digests of their controls
    assert spans.checked("set") == [("a", 2, 9, "one"), *captioned("", "2", "3", "four")[1:]]

    cli("drop", out, "--list", kit.write(tmp_path / "list.txt", "a.mp4"))
    table(spans.source / "metadata.csv", [*SPANS, ("b", 0, 0.375, "five")])
    spans.run("encode", "--out", out, "--update", *spans.text, *scorer)
    assert spans.checked("set") == [("b", 0, 5, "five"), ("b", 4, 9, "four")]


def test_a_stored_clip_takes_the_row_of_its_own_span(spans, cli, tmp_path):
    rows = [(*row, f"new {row[3]}", len(row[3])) for row in SPANS]
    joined = "--join", table(tmp_path / "spans.csv", rows, "file_name,start,end,caption,better,letters")
    joined += "--join-on", "key"
    spans.encode("set", *joined, "--join-caption", "caption", start="start", end="end")
    spans.run("encode", tmp_path / "set", "--out", tmp_path / "new", *joined, "--join-caption", "better", *spans.text)
    assert spans.checked("new") == captioned("new one", "new two", "new three", "new four")
    cli("remix", tmp_path / "set", "--out", tmp_path / "long", *joined, "--where", "letters > 3")
    assert spans.checked("long") == captioned("", "", "three", "four")[2:]

    table(tmp_path / "spans.csv", [("a", 0, 1.5, "wide"), ("a", 1, 1.375, "narrow"), ("b", 0, 0.3, "elsewhere")])
    spans.run("encode", tmp_path / "set", "--out", tmp_path / "few", *joined, "--join-caption", "caption")
    assert spans.checked("few") == [("a", 0, 9, "wide")]
    assert kit.manifest(tmp_path / "few")["skipped"] == {"ambiguous_join": 1, "not_in_join": 2}


def test_a_stored_clip_takes_its_own_entry_of_a_list(spans, tmp_path):
    lists = [str([list(row[1:3]) for row in SPANS[:3]]), "['one', 'two', 'three']", "['x', 'y', 'z']"]
    rows = [("a", *(f'"{cell}"' for cell in lists)), ("b", '"[[0.25, 1]]"', "['four']", "['w']")]
    table(spans.source / "metadata.csv", rows, "file_name,times,caption,other")
    spans.encode("set", start="times")
    spans.run(
        "encode", tmp_path / "set", "--out", tmp_path / "both", "--set", "source.caption_template='{other} {caption}'"
    )
    assert spans.checked("both") == captioned("x one", "y two", "z three", "w four")
    spans.run("add", tmp_path / "set", "--caption-col", "other")
    assert spans.checked("set") == captioned("x", "y", "z", "w")


def test_a_clip_that_begins_half_a_frame_early_lies_in_its_span(films, tmp_path):
    kit.write(films.source / "a.mp4", videos.mp4(0, 15, SIZE, fps=30))  # as long as the 8 steps between 9 frames
    table(films.source / "metadata.csv", [("a", 0, 0.5, "one", "other")], "file_name,start,end,caption,better")
    films.encode("set", start="start", end="end")
    films.run("add", tmp_path / "set", "--caption-col", "better")
    (sample,) = wdsprep.Dataset(tmp_path / "set")
    assert (sample["txt"], sample["json"]["clip"]["frames"]) == ("other", 9)
    assert sample["json"]["clip"]["start"] == pytest.approx(-1 / 60)


def test_each_clip_gets_its_new_column_once_although_its_videos_rows_lie_in_many_units(films, tmp_path):
    films.put("a", 80)
    table(films.source / "metadata.csv", [("a", n / 16, (n + 5) / 16, n) for n in range(70)])
    films.encode("set", "--set", "vae=none", start="start", end="end")
    assert len(kit.manifest(tmp_path / "set")["shards"]) > 1
    said = films.run("add", tmp_path / "set", "--set", f"scorers.light.use={films.plugins}:Brightness").out
    assert "This run: 70 samples" in said and len(films.checked("set")) == 70


def test_a_merge_of_two_ways_to_cut_the_same_videos_reads_them_once(spans, cli, tmp_path):
    spans.encode("heads", "--set", "vae=none", frames=[5])
    spans.encode("middles", "--set", "vae=none", clips="middle")
    cli("remix", tmp_path / "heads", tmp_path / "middles", "--out", tmp_path / "set", "--shuffle", 0)
    said = spans.run("add", tmp_path / "set", "--set", f"scorers.light.use={spans.plugins}:Brightness").out
    assert "This run: 4 samples" in said
    assert [clip[:3] for clip in spans.checked("set")] == [("a", 0, 5), ("a", 15, 9), ("b", 0, 5), ("b", 5, 9)]


def test_an_added_control_at_another_pace_is_refused_as_in_a_fresh_job(spans, tmp_path):
    kit.write(spans.source / "control/b.mp4", lossless(spans.frames["control/b"], 24))
    spans.encode("set")
    spans.run(
        "add",
        tmp_path / "set",
        *CONTROL,
        "--set",
        "views.control.aligned=false",
        "--set",
        "views.control.buckets=false",
    )
    missing = [shard.get("missing", {}) for shard in kit.manifest(tmp_path / "set")["shards"]]
    assert missing == [{}, {"control_latent": 1}] and len(spans.checked("set")) == 2


def test_a_captioner_goes_with_a_limit_and_measures(spans):
    flags = "--set", f"captioners.long.use={spans.plugins}:count", "--set", "measure=true", "--limit", 3
    spans.encode("set", *flags, clips="chunk")
    assert spans.checked("set") == [("a", first, 9, "4 frames") for first in (0, 9, 18)]
    spans.encode("set", *flags[:-1], 5, clips="chunk")
    assert [x[:2] for x in spans.checked("set")] == [("a", 0), ("a", 9), ("a", 18), ("a", 27), ("b", 0)]


def test_an_added_pipeline_gives_the_columns_of_a_fresh_job(spans, cli, tmp_path):
    kit.write_files(spans.source, {"a.txt": "a", "b.txt": "b", "c.txt": "c", "c.jpg": kit.jpeg(0)})
    model = "--model", pipelines.saved(tmp_path / "model", "Wan I2V")
    usual = "--set", "video={frames: [9, 17], fps: 16, clips: 2}", "--set", "source.ignore=control/", "--size", 32
    usual += "--set", "image.flip=true", "--set", "image.buckets=false"
    spans.run("encode", spans.source, "--out", tmp_path / "fresh", *usual, *model)
    spans.run("encode", spans.source, "--out", tmp_path / "set", *usual, "--vae", "none", "--set", "measure=true")
    adding = "add", tmp_path / "set", *model, "--size", 32, "--set", "video.fps=16", "--set", "image.buckets=false"
    assert "About 4 samples" in spans.run(*adding, "--dry-run").out
    spans.run(*adding)
    added = {sample["key"]: sample for sample in wdsprep.Dataset(tmp_path / "set")}
    for sample in wdsprep.Dataset(tmp_path / "fresh"):
        assert {"latent", "latent_flip", "first_latent", "first_latent_flip"} <= sample.keys()
        for name in sample.keys() - {"key", "json", "txt"}:
            assert kit.distance(added[sample["key"]][name], sample[name]) < 2e-3, name
    cli("verify", tmp_path / "set", "--deep", "--device", "cpu")


def test_a_dry_run_of_new_captions_needs_no_video(spans, tmp_path):
    kit.write_files(spans.source, {"a.txt": "a", "b.txt": "b"})
    spans.encode("set", clips="chunk")
    shutil.rmtree(spans.source)
    assert "About 6 samples" in spans.run("add", tmp_path / "set", *spans.text, "--dry-run").out
    assert "keeps its stills and its clips" in spans.run("add", tmp_path / "set", "--frames", 5, status=2).err


def test_a_dry_run_that_ends_within_a_video_tells_of_the_whole(films, monkeypatch):
    films.put("a", 90)
    said = films.encode("set", "--dry-run", "--limit", 2, clips="chunk").out
    assert "About 2 samples" in said and "of video (100%)" in said
    monkeypatch.setattr(clip_count, "_MOST_SECONDS", 0)
    said = films.encode("set", "--dry-run", clips="chunk").out
    assert "in the first 10.0%" in said and "About 10 samples" in said and "of video (100%)" in said


def test_a_dry_run_counts_what_the_run_stores(spans, tmp_path):
    spans.put("c", 3), spans.put("d", 26)
    (spans.source / "control/d.mp4").write_bytes(lossless(spans.frames["control/d"][:20], FPS))
    flags = *CONTROL, "--set", "filter.where=clip.start < 1.5"
    said = spans.encode("set", *flags, "--dry-run", clips="chunk").out
    real = spans.encode("set", *flags, clips="chunk").out
    assert len(spans.checked("set")) == 7 and re.search(r"32x32x9 +7 clips", said) and "(71%)" in said
    assert re.search("be skipped: (.*?)[.]", said)[1] == re.search("Skipped: (.*?)[.]", real)[1]


def test_a_video_that_crashes_its_worker_is_skipped_whole(spans, monkeypatch, tmp_path):
    real = decoding.Movie.frames

    def frames(movie, since):
        for frame in real(movie, since):
            if movie.duration > 2 and frame.time > 1.5:
                os.kill(os.getpid(), signal.SIGKILL)
            yield frame

    monkeypatch.setattr(decoding.Movie, "frames", frames)
    spans.encode("set", "--set", "source.unit_size=2", clips="chunk")
    assert spans.checked("set") == [("b", 0, 9, None), ("b", 9, 9, None)]
    assert kit.manifest(tmp_path / "set")["skipped"] == {"kills_worker": 1}
