"""Feeds mutated inputs to the parsers that wdsprep has of its own. Any error but their own kinds is a bug.

python stress/fuzz.py --seconds 60 [--seed 0] [tar table filter pattern recipe image video]
"""

import argparse
import contextlib
import gzip
import io
import random
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from wdsprep.dataset.conditions import parse_condition
from wdsprep.errors import ReadAgain, Rejected, SourceError, UsageError
from wdsprep.limits import Limits
from wdsprep.media.images.decode import decode, pillow_settings, read_header
from wdsprep.media.images.spec import ImageSpec
from wdsprep.media.video.clips import choose_clips, take_clip
from wdsprep.media.video.reading import Video, is_video
from wdsprep.media.video.spec import VideoSpec
from wdsprep.recipe.loading import BUILT_IN, load_recipe, parse_assignment
from wdsprep.records import MAIN, Sample, Unit
from wdsprep.sources import read_unit
from wdsprep.sources.base import Context, Damage
from wdsprep.sources.finding import patterns
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.tables.table import read_table
from wdsprep.storage.files import File

LIMITS = Limits(member_bytes=2**20, pixels=2**20, frame_pixels=2**20, frames=2000, expansion=1000)
TOKENS = [
    b"\0",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\r",
    b"\n",
    b"\t",
    b"..",
    b"9" * 30,
    b"-1",
    b"null",
    b"\x80",
    b"\xc2\xb2",
]
TOKENS += [bytes([c]) for c in b"\"',;{}[]=<>./\\*&:!"]


def _tar_seed(format: int) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for name in ("a.jpg", "a.json", "a.cls", "é" * 60 + ".b.jpg", "d/c.txt", "d/c.png"):
            info, data = tarfile.TarInfo(name), b"7" if name.endswith("cls") else b'{"caption": ["x"], "url": 1}'
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue().rstrip(b"\0") + bytes(2048)


def _image_seed(mode: str, format: str) -> bytes:
    Image.linear_gradient("L").resize((9, 7)).convert(mode).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def _video_seed(format: str, codec: str = "") -> bytes:
    ramp = np.asarray(Image.linear_gradient("L").resize((32, 32)).convert("RGB"))
    pictures, buffer = [Image.fromarray(np.roll(ramp, at, 0)) for at in range(12)], io.BytesIO()
    if not codec:
        pictures[0].save(buffer, format, save_all=True, append_images=pictures[1:], duration=60)
        return buffer.getvalue()
    with av.open(buffer, "w", format, options={"fflags": "bitexact"}) as container:
        stream: Any = container.add_stream(codec, 16, options={"g": "5", "threads": "1"})
        stream.width = stream.height = 32
        for picture in [*map(av.VideoFrame.from_image, pictures), None]:
            container.mux(stream.encode(picture))
    return buffer.getvalue()


def _tar(data: bytes, path: Path) -> None:
    """With its checksums mended, or nearly every change would be caught by the same line."""
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in (block for block in blocks if b"ustar" in block[250:270]):
        block[148:156] = b"%06o\0 " % (sum(block[:148]) + 256 + sum(block[156:]))
    for content in (b"".join(blocks), gzip.compress(b"".join(blocks), 1)):
        path.write_bytes(content)
        unit = Unit("tar", "", access=File.local(str(path)))
        with contextlib.suppress(SourceError, ReadAgain):
            for sample in read_unit(unit, Context(SourceSpec(), LIMITS, damage=Damage.ACCEPTED_IF_LASTING)):
                with contextlib.suppress(Rejected):
                    if isinstance(sample, Sample):
                        sample.images[MAIN].read()


def _table(data: bytes, path: Path) -> None:
    for name in ("t.csv", "t.txt"):
        list(read_table(io.BufferedReader(io.BytesIO(data)), name, ["url"], LIMITS).rows())


def _filter(data: bytes, path: Path) -> None:
    try:
        condition = parse_condition.__wrapped__(data.decode(errors="replace"))
    except ValueError:
        return
    for value in (1, 10**400, 0.5, "x", "1e999", True, None, [1], {"b": 1}):
        condition.holds({condition.field: value, "a": value})


def _pattern(data: bytes, path: Path) -> None:
    assert len(patterns.expand_braces(data.replace(b"\0", b"").decode(errors="replace"), LIMITS)) <= LIMITS.expansion


def _recipe(data: bytes, path: Path) -> None:
    path.write_bytes(data)
    load_recipe(path, [parse_assignment(data.decode(errors="replace"))] if data.startswith(b"image.") else []).digest()


def _image(data: bytes, path: Path) -> None:
    with pillow_settings():
        header = read_header(data, LIMITS)
        assert decode(data, header, ImageSpec()).shape == (*header.size[::-1], 3)


def _video(data: bytes, path: Path) -> None:
    file, spec = io.BytesIO(data), VideoSpec(frames=(3, 5), fps=12, clips=("chunk", 2)[len(data) % 2])
    if not is_video(file):
        return
    with Video(file, LIMITS) as video:
        for taken in list(choose_clips(video, spec, (0, None), lambda frame: frame.whole(), lambda _: [])):
            assert np.shape(taken.frames) == (taken.clip.frames, *video.size[::-1], 3)
            take_clip(video, taken.clip, lambda frame: None, lambda _: [])


TARGETS: dict[str, tuple[Callable[[bytes, Path], None], list[bytes]]] = {
    "tar": (_tar, [_tar_seed(tarfile.GNU_FORMAT), _tar_seed(tarfile.PAX_FORMAT)]),
    "table": (
        _table,
        [
            b'title\nurl,caption\nhttp://a/b,"x ""y""\nz"\nhttp://c,d\n',
            b'"a\thttp://a/b\nb"\thttp://c\n',
            b'{"url": "http://a", "n": [1]}\n{"url": null}\n',
            b'[{"url": "http://a"}]',
            gzip.compress(b"http://a/b,c\nhttp://d\n"),
        ],
    ),
    "filter": (_filter, [b"a.b >= -5.5e1", b"lang == 'en'", b"a != null"]),
    "pattern": (_pattern, [b"a{00..12}{x,{1..9..2},y}{a..c}.tar"]),
    "recipe": (
        _recipe,
        [b"image.buckets={step: 8, sizes: [64x8]}", *(path.read_bytes() for path in BUILT_IN.values())],
    ),
    "image": (
        _image,
        [_image_seed(*x) for x in (("RGB", "JPEG"), ("CMYK", "JPEG"), ("P", "GIF"), ("I;16", "PNG"), ("LA", "PNG"))],
    ),
    "video": (
        _video,
        [
            *map(_video_seed, ("mp4", "matroska", "webm", "avi"), ("libx264", "libx264", "libvpx-vp9", "mpeg4")),
            *map(_video_seed, ("GIF", "WEBP")),
        ],
    ),
}


def mutate(data: bytes, dice: random.Random, keep_length: bool) -> bytes:
    changed = bytearray(data)
    for _ in range(dice.randint(1, 6)):
        filled = [at for at, byte in enumerate(changed) if byte] or [0]
        at, other = dice.choice(filled), dice.choice(filled)
        piece = dice.choice([dice.choice(TOKENS), dice.randbytes(1), b"", changed[other : other + dice.randint(1, 12)]])
        changed[at : at + (len(piece) if keep_length else dice.randint(0, 3))] = piece
    return bytes(changed[: dice.randrange(len(changed) + 1) if dice.random() < 0.1 else None])


def fuzz(name: str, seed: int, go_on: Callable[[int], bool]) -> int:
    """Returns how many inputs it tried."""
    (target, seeds), dice, count = TARGETS[name], random.Random(seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        while go_on(count := count + 1):
            data = mutate(dice.choice(seeds), dice, keep_length=name in ("tar", "image", "video"))
            try:
                with contextlib.suppress(UsageError, SourceError, Rejected):
                    target(data, Path(scratch, "input"))
            except Exception as error:
                error.add_note(f"{name}, seed {seed}, input {count}: {data[:600]!r}")
                raise
    return count - 1


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.targets:
        end = time.monotonic() + options.seconds
        print(f"{name}: {fuzz(name, options.seed, lambda _, end=end: time.monotonic() < end):,} inputs", flush=True)  # type: ignore[misc]


if __name__ == "__main__":
    main()
