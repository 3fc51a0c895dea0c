"""The whole job on the CPU against a plain diffusers loop, at 256 px."""

import functools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset

import wdsprep
from benchmarks import error
from benchmarks.kit import Setup, alone, line, plain_pixels, race, verdict
from wdsprep.processes import usable_cores
from wdsprep.run.device.hardware import DTYPES, cpu_has_bf16

BATCH = 16


@functools.cache
def plain_vae(model: str, device: str, precision: str) -> Any:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(model, torch_dtype=DTYPES[precision]).to(device).eval()
    with torch.inference_mode():
        vae.encode(torch.zeros(BATCH, 3, 256, 256, device=device, dtype=vae.dtype))  # warm-up
    return vae


def plain_loop(model: str, device: str, precision: str, tars: list[str]) -> float:
    vae = plain_vae(model, device, precision)
    count, start = 0, time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as pool, tempfile.TemporaryFile() as file, torch.inference_mode():
        for (files,) in webdataset.WebDataset(tars, shardshuffle=False).to_tuple("jpg").batched(BATCH):
            pixels = torch.stack(list(pool.map(plain_pixels, files))).to(device, vae.dtype)
            latents = vae.encode(pixels).latent_dist.sample() * vae.config.scaling_factor
            np.save(file, latents.half().cpu().numpy())
            count += len(files)
    return count / (time.perf_counter() - start)


def steady_rate(samples: int, out: Path) -> float:
    """From the first unit's receipt to the last one's, by the files' own times."""
    times = sorted(path.stat().st_mtime for path in (out / ".wdsprep/receipts").iterdir())
    return samples * (len(times) - 1) / len(times) / (times[-1] - times[0])


def whole_job(model: str, device: str, tars: list[str], scratch: Path) -> float:
    out = Path(tempfile.mkdtemp(dir=scratch))
    result = wdsprep.prepare(tars, out, set={"vae.model": model}, device=device, quiet=True)
    return steady_rate(result.samples, out)


def _error(setup: Setup) -> None:
    photos = setup.photos[:8]
    exact = error.plain_means(setup, [plain_pixels(photo, True) for photo in photos])
    ours = error.means(setup, setup.tars("few", 1, len(photos)))
    error.report(f"error against Pillow and diffusers in fp32, {len(photos)} photos", ours, exact)


def run(setup: Setup) -> None:
    if setup.device != "cpu":
        line("on a GPU, `make gpu-report` times the job in each form", "")
        return
    targets = {"fp32": 4, "bf16": 1.8} if cpu_has_bf16() else {"fp32": 1.4}
    tars = setup.tars("job", 5, 8 * max(1, usable_cores() // 4))
    contenders = {p: functools.partial(plain_loop, setup.vae, setup.device, p, tars[:2]) for p in targets}
    contenders["ours"] = functools.partial(whole_job, setup.vae, setup.device, tars, setup.scratch)
    rates = race(contenders, setup.rounds)
    line("wdsprep, steady state", f"{rates['ours']:.2f} images/s")
    for precision, target in targets.items():
        ratio = rates["ours"] / rates[precision]
        line(f"plain diffusers loop, {precision}", f"{rates[precision]:.2f} images/s", verdict(ratio, target))
    alone(_error, setup)
