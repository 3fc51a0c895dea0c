"""One worker on videos, on one core, against a loop that decodes each whole file and resizes it with torchvision."""

import functools
import io
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from benchmarks.kit import Setup, line, race, verdict
from benchmarks.workers import WantsPixels
from wdsprep.dataset.columns import CAPTION, RECORD
from wdsprep.pipeline.unit import run_unit
from wdsprep.pipeline.work import Work
from wdsprep.recipe import Recipe
from wdsprep.records import Batch, Task, Unit
from wdsprep.run.device.hardware import keep_large_blocks
from wdsprep.sources.base import Context
from wdsprep.storage.files import File

SOURCE, SOURCE_FPS, BITS_A_SECOND = (1280, 720), 30, 4_000_000
SIZE, FRAMES, FPS = (832, 480), 81, 16  # Wan's
CASES = {"videos of 20 s": 600, "videos of 10 s": 300, "videos that are no longer than the clip": 152}  # in frames
COPIES = 2
_TURN = 300  # the frame at which the camera turns back


def _footage(photo: bytes, frames: int) -> bytes:
    """H.264 of a camera that drifts over a photo, with grain."""
    scene = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((2000, 1200), Image.Resampling.LANCZOS))
    grain = np.random.default_rng(0).integers(0, 8, (7, SOURCE[1], SOURCE[0], 1), np.uint8)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream: Any = container.add_stream("libx264", SOURCE_FPS, options={"preset": "veryfast", "colorspace": "bt709"})
        (stream.width, stream.height), stream.bit_rate = SOURCE, BITS_A_SECOND
        for at in range(frames):
            top = _TURN - abs(_TURN - at)
            pixels = scene[top : top + SOURCE[1], 2 * top : 2 * top + SOURCE[0]]
            pixels = np.minimum(pixels, 248) + grain[at % len(grain)]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _tar(path: Path, video: bytes) -> str:
    with tarfile.open(path, "w") as tar:
        for number in range(COPIES):
            for suffix, data in ("mp4", video), ("txt", b"a drifting camera"):
                info = tarfile.TarInfo(f"{number}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return str(path)


def _ours(tar: str) -> Iterator[np.ndarray]:
    recipe = Recipe.model_validate({"image": {"size": SIZE}, "video": {"frames": FRAMES, "fps": FPS}})
    encoder = WantsPixels()
    (encoder.view,) = recipe.all_views().values()
    work = Work(recipe, [encoder], [CAPTION, RECORD], Context(recipe.source, recipe.limits, video=recipe.video), 1)
    for event in run_unit(Task(Unit("tar", tar, index=0, access=File.local(tar))), work):
        if isinstance(event, Batch) and event.keys:
            yield from event.tensors["pixels"]


def _plain(tar: str, resizes_all: bool) -> Iterator[np.ndarray]:
    """In uint8 and with the channels last, which is torchvision's fastest way."""
    from torchvision.transforms.v2 import InterpolationMode, functional

    def resized(frame: Any) -> torch.Tensor:
        pixels = torch.from_numpy(frame.to_ndarray(format="rgb24", threads=1)).permute(2, 0, 1)
        middle = functional.center_crop(pixels, [SOURCE[1], round(SOURCE[1] * SIZE[0] / SIZE[1])])
        packed = middle[None].contiguous(memory_format=torch.channels_last)
        return functional.resize(packed, [SIZE[1], SIZE[0]], InterpolationMode.BICUBIC)[0].permute(1, 2, 0)

    chosen = [round(at * SOURCE_FPS / FPS - 1e-6) for at in range(FRAMES)]
    with tarfile.open(tar) as members:
        for member in filter(lambda member: member.name.endswith(".mp4"), members):
            with av.open(members.extractfile(member), "r") as container:
                container.streams.video[0].thread_count = 1
                decoded = enumerate(container.decode(video=0))
                frames = {at: resized(frame) for at, frame in decoded if resizes_all or at in chosen}
            yield torch.stack([frames[at] for at in chosen]).numpy()


def _clips_a_second(clips: Any, *arguments: Any) -> float:
    torch.set_num_threads(1)
    keep_large_blocks()
    next(clips(*arguments))  # imports are not timed
    start = time.perf_counter()
    assert sum(len(clip) == FRAMES for clip in clips(*arguments)) == COPIES
    return COPIES / (time.perf_counter() - start)


def run(setup: Setup) -> None:
    for case, frames in CASES.items():
        tar = _tar(setup.scratch / f"video-{frames}.tar", _footage(setup.photos[0], frames))
        contenders = {"ours": (_ours, tar), "whole": (_plain, tar, True), "chosen": (_plain, tar, False)}
        rates = race(
            {name: functools.partial(_clips_a_second, *call) for name, call in contenders.items()}, setup.rounds
        )
        line(f"wdsprep, {case}", f"{rates['ours']:.2f} clips/s")
        line("  the loop", f"{rates['whole']:.2f} clips/s", verdict(rates["ours"] / rates["whole"], 2))
        beside = f"{rates['ours'] / rates['chosen']:.2f}x"
        line("  a loop that resizes only the clip's frames", f"{rates['chosen']:.2f} clips/s", beside)
    apart = np.abs(np.asarray(next(_ours(tar)), np.int16) - next(_plain(tar, False))).mean()
    line("the mean difference from the loop's pixels", f"{apart:.3f} levels")
