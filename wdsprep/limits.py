"""Bounds on what one input may cost. Each is far above what real datasets hold."""

from pydantic import Field, PositiveInt

from wdsprep.records import Spec


class Limits(Spec):
    pixels: PositiveInt = 200_000_000
    member_bytes: PositiveInt = 256 * 2**20
    video_bytes: PositiveInt = 64 * 2**30
    frame_pixels: PositiveInt = 40_000_000
    frames: PositiveInt = 5_000_000
    caption_chars: PositiveInt = 100_000
    json_depth: int = Field(default=64, gt=0, le=500)
    decompressed_bytes: PositiveInt = 2**40
    expansion: PositiveInt = 1_000_000
    skipped: float = Field(default=0.99, gt=0, le=1)


def exceeds(what: str, limits: Limits, name: str) -> str:
    return f"{what} exceeds limits.{name} ({getattr(limits, name):,}); raise it with --set limits.{name}=N"
