"""What the device's process spends on a sample besides the model, and how soon the command answers."""

import functools
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import webdataset
from PIL import Image

import wdsprep
from benchmarks.kit import Setup, ceiling, line, race


def _milliseconds(tars: list[str], vae: Path, scratch: Path) -> float:
    """A real job in a GPU's batches of 32, whose model returns ready-made latents. Workers are not counted."""
    from wdsprep.encoders.vae.encoder import VaeEncoder
    from wdsprep.run.device.model import Model
    from wdsprep.run.rank import Rank

    latents, real, spent = torch.randn(32, 4, 32, 32), Rank.run, []

    def timed(*arguments: Any) -> Any:
        start, report = time.process_time(), real(*arguments)
        spent.append(time.process_time() - start)
        return report

    with (
        mock.patch.object(Model, "run", lambda _, tensors: {"latent": latents[: len(tensors["pixels"])]}),
        mock.patch.object(VaeEncoder, "load"),
        mock.patch.object(Rank, "run", timed),
    ):
        options: Any = {"device": "cpu", "precision": "fp32", "batch_size": 32, "workers": 1, "threads": 1}
        result = wdsprep.prepare(tars, tempfile.mkdtemp(dir=scratch), set={"vae.model": vae}, quiet=True, **options)
    return 1000 * sum(spent) / result.samples


def _stock_milliseconds(samples: int = 6400) -> float:
    """Only writing the same three members."""
    sample = {"latent.npy": np.zeros((4, 32, 32), np.float16), "txt": "a photo", "json": b" " * 300}
    with tempfile.TemporaryFile() as file, webdataset.TarWriter(file, mtime=0) as writer:
        start = time.process_time()
        for key in range(samples):
            writer.write({"__key__": f"{key:015d}", **sample})
        return 1000 * (time.process_time() - start) / samples


def _seconds(*arguments: Any) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "wdsprep", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def run(setup: Setup) -> None:
    Image.open(io.BytesIO(setup.photos[0])).convert("RGB").resize((256, 256)).save(photo := io.BytesIO(), "JPEG")
    tars, vae = setup.tars("overhead", 2, 3200, [photo.getvalue()]), setup.scratch / "config-only"
    vae.mkdir()
    (vae / "config.json").write_text(json.dumps({"_class_name": "AutoencoderKL", "block_out_channels": [8] * 4}))
    ours = functools.partial(_milliseconds, tars, vae, setup.scratch)
    cost, stock = race({"ours": ours, "stock": _stock_milliseconds}, setup.rounds).values()
    line("receive, store, hash and commit", f"{cost:.3f} ms of CPU", ceiling(cost, 0.2, " ms"))
    line("webdataset's TarWriter, only writing", f"{stock:.3f} ms of CPU")
    job = "encode", tars[0], "--out", setup.scratch / "finished", "--vae", "none", "--limit", 8
    _seconds(*job)
    for name, arguments in (("--help", ["--help"]), ("rerunning a finished job", job)):
        seconds = statistics.median(_seconds(*arguments) for _ in range(2 * setup.rounds + 1))
        line(name, f"{seconds:.2f} s", ceiling(seconds, 0.5, " s"))
