"""What `measure: true` adds to one worker's processor time, from a tar to pixels of 256 x 256."""

import io
import statistics
import time

import torch
from PIL import Image

from benchmarks.kit import Setup, alone, ceiling, line
from benchmarks.workers import batches
from wdsprep.run.device.hardware import keep_large_blocks

_TURNS_PER_ROUND = 25


def _seconds_per_image(tar: str, measure: bool) -> float:
    start = time.process_time()
    count = sum(len(batch.keys) for batch in batches(tar, measure=measure))
    return (time.process_time() - start) / count


def _take_turns(tars: list[str]) -> list[tuple[float, float]]:
    """Short turns, so that a busy moment of the machine hits both alike. The first only warms up."""
    torch.set_num_threads(1)
    keep_large_blocks()
    return [(_seconds_per_image(tar, False), _seconds_per_image(tar, True)) for tar in tars][1:]


def run(setup: Setup) -> None:
    side = statistics.median(max(Image.open(io.BytesIO(photo)).size) for photo in setup.photos)
    turns = alone(_take_turns, setup.tars("measure", _TURNS_PER_ROUND, 16) * setup.rounds)
    plain = statistics.median(without for without, _ in turns)
    cost = 100 * statistics.median(measured / without - 1 for without, measured in turns)
    line(f"without measures, photos of {side:.0f} px", f"{plain * 1000:.2f} ms an image")
    line("with measures", f"{cost:+.1f}%", ceiling(cost, 15, "%"))
