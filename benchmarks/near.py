"""`--dedup near` on copies of the photos, and its search over ten million made-up hashes."""

import hashlib
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import wdsprep
from benchmarks.kit import Setup, line, peak_memory
from wdsprep.remixing.decide import duplicates

_HASHES, _PLANTED = 10_000_000, 1_000_000
_MOST_FLIPS = 12
# The share of each side, the format and its quality.
_COPIES = (1, "JPEG", 75), (1, "JPEG", 30), (0.75, "WEBP", 60), (0.5, "JPEG", 85), (0.25, "JPEG", 75)


def _write_copies(photos: list[bytes], folder: Path) -> None:
    folder.mkdir()
    for number, data in enumerate(photos):
        (folder / f"{number}-0.jpg").write_bytes(data)
        photo = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        for variant, (share, kind, quality) in enumerate(_COPIES, 1):
            copy = photo.resize((round(photo.width * share), round(photo.height * share)), Image.Resampling.LANCZOS)
            copy.save(folder / f"{number}-{variant}.{kind.lower()}", kind, quality=quality)


def _real_copies(setup: Setup) -> None:
    photos = list({hashlib.sha256(data).digest(): data for data in setup.photos}.values())
    folder, measured, out = (setup.scratch / name for name in ("copies", "measured", "deduplicated"))
    _write_copies(photos, folder)
    wdsprep.prepare(folder, measured, set={"vae": None, "measure": True}, quiet=True)
    wdsprep.remix(measured, out, dedup="near", quiet=True)
    dataset = wdsprep.Dataset(out)
    stayed = [dataset[number]["json"]["source_key"].partition("-")[0] for number in range(len(dataset))]
    copies = len(photos) * len(_COPIES)
    removed = copies - (len(stayed) - len(set(stayed)))
    line(f"copies of {len(photos)} photos that are removed", f"{removed} of {copies}", f"{removed / copies:.1%}")
    line("different photos that are lost", str(len(photos) - len(set(stayed))))


def _search() -> tuple[float, int, int]:
    """The seconds, the planted copies that were found, and the other hashes that were dropped."""
    random = np.random.default_rng(0)
    hashes = random.integers(0, 256, (_HASHES, 32), np.uint8)
    hashes[-_PLANTED:] = hashes[:_PLANTED]
    flips = random.integers(0, _MOST_FLIPS + 1, _PLANTED)
    for number in range(_MOST_FLIPS):
        rows = _HASHES - _PLANTED + np.flatnonzero(flips > number)
        bits = random.integers(0, 256, len(rows))
        hashes[rows, bits // 8] ^= (1 << bits % 8).astype(np.uint8)
    files = random.integers(0, 256, (_HASHES, 16), np.uint8).view("S16")[:, 0]
    contrasts, areas = np.full(_HASHES, 50, np.float32), np.ones(_HASHES, np.int64)
    start = time.perf_counter()
    twins = duplicates.similar_pictures(files, hashes, contrasts, areas, lambda _: None)
    found = int((twins[-_PLANTED:] == np.arange(_PLANTED)).sum())
    return time.perf_counter() - start, found, int((twins != duplicates.NONE).sum()) - found


def run(setup: Setup) -> None:
    _real_copies(setup)
    (seconds, found, others), megabytes = peak_memory(_search)
    line(f"a search over {_HASHES:,} hashes", f"{seconds:.0f} s", f"{megabytes:,.0f} MB")
    line(f"planted copies found, with up to {_MOST_FLIPS} bits flipped", f"{found / _PLANTED:.1%}", f"{others} others")
