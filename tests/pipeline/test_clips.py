"""Whole jobs on videos, held against plain PyAV and diffusers."""

import kit
import numpy as np
import pytest
import torch
import video_vaes
import videos
from PIL import Image

import wdsprep

SIZE = 32, 32


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return video_vaes.saved("wan 2.1", tmp_path_factory.mktemp("wan"))


@pytest.fixture
def clips(encode, wan):
    """`encode` for lengths of 5, 9 and 17 at 16 frames a second."""
    usual = {"vae.model": wan, "vae.latent": "mean", "vae.store": "float32", "video.frames": "5,9,17", "video.fps": 16}
    return lambda sources, fields=None, **options: encode(sources, usual | (fields or {}), **options)


def mp4(seed, frames, fps=16, size=SIZE):
    return videos.mp4(seed, frames, size, fps)


def by_name(out):
    found = {}
    for sample in sorted(kit.samples(out), key=lambda sample: sample["json"].get("clip", {}).get("start", 0)):
        found.setdefault(sample["json"]["source_key"], []).append(sample)
    return found


def reasons(out):
    return sorted((skip["key"], skip["reason"]) for skip in kit.skips(out))


def assert_encodes(latent, frames):
    """PyAV's own conversion to RGB rounds a little otherwise, and a frame's shift in time is several times this far."""
    exact = video_vaes.means(video_vaes.build("wan 2.1"), torch.tensor(frames)[None])[0].numpy()
    assert latent.shape == exact.shape and kit.distance(latent, exact) < 0.01


def test_stills_and_clips_share_a_dataset_and_each_loss_is_counted(clips, tmp_path):
    files = {"long.mp4": mp4(0, 40), "mid.mp4": mp4(1, 12), "fast.mp4": mp4(2, 40, 32), "short.mp4": mp4(3, 3)}
    files |= {"photo.png": kit.saved(kit.picture(0, SIZE), "PNG"), "junk.mp4": b"no video", "long.txt": "waves"}
    out = clips(kit.write_files(tmp_path / "in", files))
    found = {name: sample for name, (sample,) in by_name(out).items()}
    assert kit.manifest(out)["buckets"] == {"32x32": 1, "32x32x9": 1, "32x32x17": 2}
    assert reasons(out) == [("junk", "unreadable_video"), ("short", "too_short")]
    assert found["long"]["txt"] == "waves" and "clip" not in found["photo"]["json"]
    assert found["fast"]["json"]["clip"] == {"start": 0, "frames": 17, "fps": 16, "source_fps": 32}
    assert_encodes(found["long"]["latent"], videos.frames_of(files["long.mp4"])[:17])
    assert_encodes(found["mid"]["latent"], videos.frames_of(files["mid.mp4"])[:9])
    assert_encodes(found["fast"]["latent"], videos.frames_of(files["fast.mp4"])[:34:2])
    assert_encodes(found["photo"]["latent"], np.array(kit.picture(0, SIZE))[None])


def test_a_limit_is_exact_within_a_video_and_keys_last(clips, tmp_path):
    source = kit.write_files(tmp_path / "in", {"a.mp4": mp4(0, 60), "b.mp4": mp4(1, 60)})
    whole = {x["key"]: x for x in kit.samples(clips(source, {"video.clips": "chunk"}))}
    assert sorted(x["json"]["clip"]["frames"] for x in whole.values()) == [9, 9, *[17] * 6]
    first = kit.samples(clips(source, {"video.clips": "chunk", "limit": 2}))
    assert [(x["json"]["source_key"], x["json"]["clip"]["start"]) for x in first] == [("a", 0), ("a", 17 / 16)]
    assert all(np.array_equal(x["latent"], whole[x["key"]]["latent"]) for x in first)
    shorter = kit.samples(clips(source, {"video.frames": 5}))
    assert whole.keys().isdisjoint(x["key"] for x in shorter)


def test_each_span_of_a_row_is_a_clip_with_its_own_caption(clips, tmp_path):
    spans = "\"[['0:00:00.500', '0:00:01.200'], ['0:00:02.000', '0:00:03.500'], ['0:00:02.000', '0:00:03.500']]\""
    table = f"file_name,timestamp,caption\na.mp4,{spans},\"['one', 'two', 'again']\"\n"
    source = kit.write_files(tmp_path / "in", {"a.mp4": (data := mp4(0, 60)), "metadata.csv": table})
    found = {x["txt"]: x for x in kit.samples(clips(source, {"video.start": "timestamp"}))}
    assert found.keys() == {"one", "two", "again"}
    assert_encodes(found["one"]["latent"], videos.frames_of(data)[8:17])
    assert_encodes(found["two"]["latent"], videos.frames_of(data)[32:49])


def test_a_control_is_cut_as_its_target_is(clips, tmp_path):
    target = videos.encoded([*videos.scene(0, 3, SIZE), *videos.scene(1, 30, SIZE)])
    controls = {"same": mp4(5, 33), "doubled": mp4(6, 66, 32), "retimed": mp4(7, 33, 24), "short": mp4(8, 10)}
    files = {f"{name}.mp4": target for name in [*controls, "picture"]}
    files |= {f"control/{name}.mp4": data for name, data in controls.items()}
    files |= {"control/picture.png": kit.saved(kit.picture(1, SIZE), "PNG")}
    files |= {"still.jpg": kit.jpeg(2, SIZE), "control/still.mp4": mp4(9, 9)}
    out = clips(kit.write_files(tmp_path / "in", files), {"views.control.file": "control/{name}.*"})
    found = {name: sample for name, (sample,) in by_name(out).items()}
    assert reasons(out) == [("retimed", "other_rate"), ("short", "too_short"), ("still", "video_for_a_still")]
    assert_encodes(found["same"]["latent"], videos.frames_of(target)[3:20])
    assert_encodes(found["same"]["control_latent"], videos.frames_of(controls["same"])[3:20])
    assert_encodes(found["doubled"]["control_latent"], videos.frames_of(controls["doubled"])[6:40:2])
    assert_encodes(found["picture"]["control_latent"], np.array(kit.picture(1, SIZE))[None])


def test_a_mask_is_a_video_or_one_picture_for_all_frames(clips, tmp_path):
    moving = np.zeros((9, 32, 32, 3), np.uint8)
    moving[:3, :, :16] = 255
    files = {f"{name}.mp4": mp4(0, 9) for name in ("moving", "fixed", "none")}
    files |= {"mask/moving.mp4": videos.encoded(moving), "mask/fixed.png": kit.saved(Image.fromarray(moving[0]), "PNG")}
    out = clips(kit.write_files(tmp_path / "in", files), {"views.mask": {"file": "mask/{name}.*", "store": "weights"}})
    weights = {name: sample["mask_weights"] for name, (sample,) in by_name(out).items()}
    left = np.broadcast_to([1, 1, 0, 0], (1, 3, 4, 4))
    np.testing.assert_allclose(weights["moving"], left * np.array([1, 0.5, 0])[:, None, None], atol=0.02)
    assert np.array_equal(weights["fixed"], left) and np.array_equal(weights["none"], np.ones_like(left))


@pytest.mark.parametrize("file", [None, "{name}.webp"])
def test_an_alpha_channel_is_a_mask_in_a_video_too(clips, tmp_path, file):
    frames = np.concatenate([videos.scene(0, 5, SIZE), np.full((5, 32, 32, 1), 255, np.uint8)], -1)
    frames[:, :, 16:, 3], frames[1:, :, :8, 3] = 0, 51
    files = {"a.webp": videos.animation(frames, 100, "WEBP")} | ({"a.mp4": mp4(0, 5, 10)} if file else {})
    fields = {"views.mask": {"file": file, "store": "weights"}, "source.image": file and "mp4"}
    fields |= {"video.fps": 10, "video.cuts": "ignore"}
    (sample,) = kit.samples(clips(kit.write_files(tmp_path / "in", files), fields))
    np.testing.assert_allclose(sample["mask_weights"][0, :, 0], [[1, 1, 0, 0], [0.2, 1, 0, 0]], atol=0.01)


PLUGINS = """
import numpy as np
import torch

class Brightness(torch.nn.Module):
    @staticmethod
    def preprocess(picture):
        return np.array(picture.resize((8, 8)), np.float32)

    def forward(self, pixels):
        return pixels.mean((1, 2, 3))

def levels():
    def write(images, prompts):
        frames = [x if isinstance(x, list) else [x] for x in images]
        kinds = ["video" if "video" in prompt else "image" for prompt in prompts]
        return [" ".join([kind, *(str(round(np.mean(x) / 10)) for x in own)]) for kind, own in zip(kinds, frames)]
    return write
"""


def fading(frames):
    """Frame N has the level 10 N."""
    return videos.encoded([np.full((32, 32, 3), 10 * number, np.uint8) for number in range(frames)])


def test_captioners_see_several_frames_and_scorers_the_middle_one_also_when_they_are_added(clips, tmp_path):
    plugins = kit.write(tmp_path / "own.py", PLUGINS.encode())
    grey = kit.saved(Image.new("RGB", SIZE, (70, 70, 70)), "PNG")
    source = kit.write_files(tmp_path / "in", {"a.mp4": fading(26), "b.png": grey})
    models = {"captioners.long.use": f"{plugins}:levels", "scorers.light.use": f"{plugins}:Brightness", "measure": True}
    chunks = {"video.clips": "chunk", "video.cuts": "ignore"}
    out = clips(source, chunks | models)
    found = [*by_name(out)["a"], *by_name(out)["b"]]
    assert [x["txt"] for x in found] == ["video 2 6 10 14", "video 18 20 22 24", "image 7"]
    np.testing.assert_allclose([x["light"].item() for x in found], [80, 210, 70], atol=2)
    np.testing.assert_allclose([x["measures.json"]["motion"] for x in found], [10, 10, 0], atol=0.5)

    later = clips(source, chunks)
    assert wdsprep.add(later, set=models, device="cpu", threads=1, quiet=True).complete
    added = {x["key"]: x for x in wdsprep.Dataset(later)}
    assert [(added[x["key"]]["txt"], added[x["key"]]["light"]) for x in found] == [
        (x["txt"], x["light"]) for x in found
    ]


def test_an_added_view_has_the_clip_and_the_random_crop_of_a_fresh_job(clips, tmp_path):
    wide = {f"{number}.mp4": mp4(number, 30, 24, (96, 32)) for number in range(2)}
    source = kit.write_files(tmp_path / "in", wide | {f"control/{name}": data for name, data in wide.items()})
    usual = {"image.crop": "random", "video.clips": 2, "video.frames": "5,9", "source.ignore": "control/"}
    views = {"views.low.size": 16, "views.own": {"file": "control/{name}.*", "aligned": False, "buckets": False}}
    later = clips(source, usual)
    fresh = {x["key"]: x for x in kit.samples(clips(source, usual | views))}
    assert wdsprep.add(later, set=views, device="cpu", precision="fp32", threads=1, quiet=True).complete
    assert len(fresh) == len(wdsprep.Dataset(later)) == 4
    for sample in wdsprep.Dataset(later):
        for name in ("latent", "low_latent", "own_latent"):
            assert kit.distance(np.asarray(sample[name]), fresh[sample["key"]][name]) < 1e-5


def test_an_update_encodes_only_the_clips_that_changed(clips, cli, tmp_path):
    files = {"a.mp4": mp4(0, 26), "a.txt": "old", "b.mp4": mp4(1, 26), "b.txt": "b", "c.mp4": mp4(2, 9), "c.txt": "c"}
    source, chunks = kit.write_files(tmp_path / "in", files), {"video.clips": "chunk", "vae.latent": "sample"}
    out = clips(source, chunks)
    kit.write_files(source, {"a.txt": "a new caption", "c.mp4": mp4(3, 17)})
    flags = "--out", out, "--update", "--device", "cpu", "--precision", "fp32", "--threads", 1
    assert "latent on 1 sample." in cli("encode", *flags, "--dry-run").out
    assert "1 added, 2 changed, 1 removed" in cli("encode", *flags).out
    assert kit.digests(out) == kit.digests(clips(source, chunks))


def test_a_dry_run_counts_the_clips_and_the_footage(cli, wan, tmp_path):
    files = {"a.mp4": mp4(0, 160), "b.mp4": mp4(1, 16), "c.mp4": mp4(2, 160), "d.mp4": mp4(3, 4), "e.jpg": kit.jpeg(0)}
    source, out = kit.write_files(tmp_path / "in", files), tmp_path / "out"
    flags = "--vae", wan, "--size", 32, "--frames", "9,81", "--device", "cpu", "--threads", 1, "--dry-run"
    words = " ".join(cli("encode", source, "--out", out, *flags).out.split())
    assert "Buckets: 32x32x81 2 clips 32x32x9 1 clip 32x32 1 still" in words
    assert "use 0:00:11 of 0:00:21 of video (50%)" in words and "skipped: 1 too_short" in words
    assert "About 4 samples" in words and not out.exists()


@pytest.mark.slow
def test_a_kill_and_a_resume_on_other_ranks_give_the_same_bytes(wan, tmp_path):
    files = {f"{n:02}.mp4": mp4(n, 20 + 5 * n, (16, 24, 30)[n % 3], (96, 64)) for n in range(16)}
    source = kit.write_files(
        tmp_path / "in", files | {"03-still.jpg": kit.jpeg(0), "07-broken.mp4": files["07.mp4"][:900]}
    )
    flags = source, "--vae", wan, "--size", 48, "--frames", "5,9,17", "--device", "cpu", "--threads", 1
    flags += "--precision", "fp32", "--set", "video={frames: [5, 9, 17], fps: 16, clips: chunk}"
    flags += "--set", "source.unit_size=2", "--set", "image.crop=random"
    whole, out = tmp_path / "whole", tmp_path / "out"
    kit.finish(kit.start(*flags, "--out", whole))
    process = kit.start(*flags, "--out", out)
    kit.wait_for(lambda: kit.receipt_times(out))
    process.kill()
    process.communicate()
    assert len(before := kit.receipt_times(out)) < 8
    kit.finish(kit.start(*flags, "--out", out, launcher=kit.ranks(2)))
    assert len(kit.digests(out)) == 9 and kit.digests(out) == kit.digests(whole) and kit.skips(out) == kit.skips(whole)
    assert before.items() <= kit.receipt_times(out).items()
    assert {x["latent"].shape[1] for x in kit.samples(out) if x["latent"].std() > 0} == {1, 2, 3, 5}
