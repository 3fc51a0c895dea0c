"""Memory and time per sample as units and datasets grow, with a very small VAE."""

import io
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.kit import Setup, alone, ceiling, line, peak_memory

_LARGE_SIDE = 820  # a PNG of noise of this size has 2 MB


def _small_vae(path: Path) -> None:
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, **blocks).save_pretrained(path)


def _milliseconds(tars: list[str], vae: Path, scratch: Path) -> float:
    """From the models being ready to the manifest, by the files' own times."""
    import wdsprep

    out = Path(tempfile.mkdtemp(dir=scratch))
    fields = {"vae.model": vae, "image.size": 16}
    result = wdsprep.prepare(tars, out, set=fields, device="cpu", batch_size=50, workers=1, threads=1, quiet=True)
    start = next((out / ".wdsprep/tuning").iterdir()).stat().st_mtime
    return 1000 * ((out / "manifest.json").stat().st_mtime - start) / result.samples


def _in_turns(sources: list[list[str]], vae: Path, scratch: Path, rounds: int) -> list[float]:
    """The small job lasts two seconds, which a busy machine distorts, so it runs thrice on each side of the large."""
    order = [0, 0, 0, *[1, 0, 0, 0] * rounds]
    times = np.array([_milliseconds(sources[which], vae, scratch) for which in order])
    return [float(np.median(times[np.equal(order, which)])) for which in (0, 1)]


def _large_samples(tars: list[str], scratch: Path) -> float:
    import wdsprep

    start, fields = time.perf_counter(), {"vae": "none", "image.size": _LARGE_SIDE, "image.keep": "png"}
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        samples = wdsprep.prepare(tars, out, set=fields, device="cpu", workers=1, quiet=True).samples
    return 1000 * (time.perf_counter() - start) / samples


def report_growth(name: str, times: Sequence[float], memory: Sequence[float]) -> None:
    """Each has the figure for the small case, and then that for ten times the samples."""
    for (small, large), unit, bound in zip((times, memory), ("ms a sample", "MB"), (10, 20), strict=True):
        growth = 100 * (large / small - 1)
        line(f"{name}: {small:.3g} to {large:.3g} {unit}", f"{growth:+.1f}%", ceiling(growth, bound, "%"))


def run(setup: Setup) -> None:
    alone(_small_vae, vae := setup.scratch / "small-vae")
    Image.open(io.BytesIO(setup.photos[0])).convert("RGB").resize((24, 20)).save(photo := io.BytesIO(), "JPEG")
    cases = {"5,000 to 50,000 samples a unit": [(1, 5000), (1, 50_000)], "100 to 1,000 units": [(100, 50), (1000, 50)]}
    for name, shapes in cases.items():
        sources = [setup.tars(f"growth-{units}-{size}", units, size, [photo.getvalue()]) for units, size in shapes]
        memory: Sequence[float] = [peak_memory(_milliseconds, tars, vae, setup.scratch)[1] for tars in sources]
        times: Sequence[float] = alone(_in_turns, sources, vae, setup.scratch, setup.rounds)
        report_growth(name, times, memory)
    noise = np.random.default_rng(0).integers(0, 256, (_LARGE_SIDE, _LARGE_SIDE, 3), np.uint8)
    Image.fromarray(noise).save(photo := io.BytesIO(), "PNG")
    sources = [setup.tars(f"large-{size}", 1, size, [photo.getvalue()]) for size in (100, 1000)]
    times, memory = zip(*(peak_memory(_large_samples, tars, setup.scratch) for tars in sources), strict=True)
    report_growth("100 to 1,000 samples of 2 MB", times, memory)
