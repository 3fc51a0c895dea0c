"""How evenly units finish, on one rank and on eight, with a simulated device of fixed speed.

The ranks, workers, claims and writers are real. Only the model is replaced, by a pause for each batch.
"""

import io
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image

import wdsprep
from benchmarks.kit import Setup, ceiling, line
from wdsprep.encoders.vae.encoder import VaeEncoder
from wdsprep.run.rank import Rank

BATCH, BATCHES_PER_UNIT, BATCH_SECONDS = 2, 16, 0.25
UNIT_SAMPLES, UNIT_SECONDS = BATCH * BATCHES_PER_UNIT, BATCHES_PER_UNIT * BATCH_SECONDS


def _pause(encoder: Any, net: Any, tensors: Any) -> dict[str, torch.Tensor]:
    time.sleep(BATCH_SECONDS)
    return {"latent": torch.ones(len(tensors["pixels"]), 4, 4, 4)}


def _rank(variables: dict[str, str], tars: list[str], out: Path, fields: dict[str, Any], workers: int) -> None:
    os.environ.update(variables)
    run = Rank.run

    def noting_the_start(*arguments: Any) -> Any:
        (out / f"began-{time.time()}").touch()
        return run(*arguments)

    with (
        mock.patch.object(VaeEncoder, "load", lambda *_: torch.nn.Identity()),
        mock.patch.object(VaeEncoder, "encode", _pause),
        mock.patch.object(Rank, "run", noting_the_start),
    ):
        options: Any = {"device": "cpu", "precision": "fp32", "form": "library", "threads": 1, "quiet": True}
        sys.exit(not wdsprep.prepare(tars, out, set=fields, batch_size=BATCH, workers=workers, **options).complete)


def _commit_times(setup: Setup, tars: list[str], ranks: int, workers: int, limit: int | None = None) -> list[float]:
    """In seconds after the first rank began its first round."""
    out, vae = Path(tempfile.mkdtemp(dir=setup.scratch)), Path(tempfile.mkdtemp(dir=setup.scratch))
    (vae / "config.json").write_text(json.dumps({"_class_name": "AutoencoderKL", "block_out_channels": [8] * 4}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    fields = {"vae.model": vae, "image.size": 32, "limit": limit}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "diffusers.models.autoencoders"])
    processes = [
        context.Process(target=_rank, args=(launcher | {"RANK": str(rank)}, tars, out, fields, workers))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("a simulated job failed")
    began = min(float(path.name.removeprefix("began-")) for path in out.glob("began-*"))
    return sorted(path.stat().st_mtime - began for path in (out / ".wdsprep/receipts").iterdir())


def run(setup: Setup) -> None:
    Image.open(io.BytesIO(setup.photos[0])).convert("RGB").resize((32, 32)).save(photo := io.BytesIO(), "JPEG")
    tars = setup.tars("pacing", 100, UNIT_SAMPLES, [photo.getvalue()])
    times = _commit_times(setup, tars[:8], ranks=1, workers=8)
    share = 100 * times[0] / times[-1]
    line("8 units on 8 workers: the first commit", f"at {share:.0f}% of the job", ceiling(share, 40, "%"))
    ratio = _commit_times(setup, tars, ranks=8, workers=11)[-1] / (100 / 8 * UNIT_SECONDS)
    line("100 units on 8 ranks of 11 workers", f"{ratio:.2f}x of 12.5 units", ceiling(ratio, 1.15, "x"))
    units = _commit_times(setup, tars, ranks=8, workers=11, limit=10 * UNIT_SAMPLES)[-1] / UNIT_SECONDS
    line("the same with a limit of 10 units", f"the time of {units:.2f} units", ceiling(units, 3, ""))
