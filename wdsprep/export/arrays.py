"""The formats npz, pt and npy."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from wdsprep.dataset.codecs.arrays import npy_header
from wdsprep.dataset.columns import CAPTION, Role
from wdsprep.export.feed import Export, Feed, as_half

_PT_SAMPLES = 10_000


def _append(file: IO[bytes], piece: np.ndarray, total: int, first: bool) -> None:
    if first:
        file.write(npy_header(piece.dtype, (total, *piece.shape[1:])))
    file.write(piece.tobytes())


def _numbered_sources(feed: Feed) -> dict[str, list[int]]:
    """File names, with the shards of each. A source's own number is kept, so that ranges can share a folder."""
    sources: dict[str, list[int]] = {}
    for number, shard in enumerate(feed.reader.shards):
        sources.setdefault(shard.source, []).append(number)
    digits = [re.findall(r"\d+", os.path.basename(source).partition(".tar")[0]) for source in sources]
    numbers = [int(found[-1]) for found in digits if found]
    if len(set(numbers)) < len(sources):
        feed.warn("the sources' names hold no distinct numbers, so the files are numbered from 0")
        numbers = list(range(len(sources)))
    return {f"shard_{number:04d}.npz": shards for number, shards in zip(numbers, sources.values(), strict=True)}


def npz(feed: Feed) -> Export:
    columns = {"latents": feed.latent(scaled=True), "tokens": feed.outputs("text", Role.TOKENS)[0]}
    files = {name: shards for name, shards in _numbered_sources(feed).items() if feed.count(shards)}

    def write(folder: Path) -> None:
        for name, shards in files.items():
            total = feed.count(shards)
            with zipfile.ZipFile(folder / name, "w") as archive:
                for key, column in columns.items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                        for number, piece in enumerate(feed.pieces([column], shards, key == "latents")):
                            values = piece[column]
                            if key == "latents":
                                values = as_half(values)
                            _append(file, values, total, not number)

    return Export(list(files), write)


def _samples(feed: Feed, latent: str, caption: str) -> Iterator[tuple[np.ndarray, str]]:
    for piece in feed.pieces([latent, caption]):
        yield from zip(as_half(piece[latent]), piece[caption], strict=True)


def pt(feed: Feed) -> Export:
    columns = feed.latent(scaled=True), feed.need(CAPTION.name, "source.store_captions=true")
    total = feed.count()
    counts = {
        f"shard_{start // _PT_SAMPLES:05d}.pt": min(_PT_SAMPLES, total - start)
        for start in range(0, total, _PT_SAMPLES)
    }

    def write(folder: Path) -> None:
        import torch

        samples = _samples(feed, *columns)
        for name, count in counts.items():
            latents: Any = None
            captions = []
            for at, (latent, caption) in zip(range(count), samples, strict=False):
                if latents is None:
                    latents = np.empty((count, *latent.shape), latent.dtype)
                latents[at] = latent
                captions.append(caption)
            with open(folder / name, "wb") as file:
                torch.save({"latents": torch.from_numpy(latents), "captions": captions}, file)

    return Export(list(counts), write)


def npy(feed: Feed) -> Export:
    latent, (hidden, pooled) = feed.latent(scaled=True), feed.outputs("text", Role.HIDDEN, Role.POOLED)
    columns = {"latents.npy": latent, "text_seq.npy": hidden, "text_pool.npy": pooled}
    empty = {"null_seq.npy": hidden, "null_pool.npy": pooled}
    total = feed.count()

    def write(folder: Path) -> None:
        for name, column in empty.items():
            np.save(folder / name, as_half(feed.reader.decoded_empty_caption("max_length")[column][None]))
        with contextlib.ExitStack() as stack:
            files = {column: stack.enter_context(open(folder / name, "wb")) for name, column in columns.items()}
            for number, piece in enumerate(feed.pieces(list(files))):
                for column, file in files.items():
                    _append(file, as_half(piece[column]), total, not number)

    return Export([*empty, *columns], write)
