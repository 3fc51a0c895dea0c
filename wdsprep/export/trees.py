"""The formats features, edm2 and repa: a file per sample, a thousand to a folder, and a dataset.json."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from wdsprep.export.feed import Export, Feed
from wdsprep.export.sinks import Put, folder_sink, zip_sink
from wdsprep.format.arrays import to_npy
from wdsprep.format.columns import Role

_MOMENTS = "img-mean-std-{}.npy"


def _name(pattern: str, index: int) -> str:
    return f"{index // 1000:05d}/{pattern.format(f'{index:08d}')}"


def _labels(feed: Feed, pattern: str) -> Iterator[bytes]:
    if "cls" not in feed.store.columns or feed.manifest.notes.get("missing_labels"):
        yield b'{"labels": null}'
        return
    labels = (label for piece in feed.pieces(["cls"], counted=False) for label in piece["cls"].tolist())
    yield b'{"labels": ['
    for index, label in enumerate(labels):
        yield b", " * bool(index) + json.dumps([_name(pattern, index), label]).encode()
    yield b"]}"


def _tree(feed: Feed, put: Put, prefix: str, pattern: str, files: Iterator[bytes]) -> None:
    for index, data in enumerate(files):
        put(prefix + _name(pattern, index), [data])
    put(f"{prefix}dataset.json", _labels(feed, pattern))


def _export(feed: Feed, fill: Callable[[Put], None], names: list[str] | None = None) -> Export:
    def write(path: Path) -> None:
        with folder_sink(path) as put:
            fill(put)

    def write_zip(path: Path, comment: Callable[[int], bytes]) -> None:
        with zip_sink(path, comment) as put:
            fill(put)

    folders = [f"{number:05d}" for number in range(math.ceil(feed.manifest.samples / 1000))]
    return Export(names or [*folders, "dataset.json"], write, write_zip)


def features(feed: Feed) -> Export:
    (column,) = feed.outputs("vision", Role.PATCHES)
    if None in feed.store.columns[column].shape:
        feed.one_size()
    files = (to_npy(x[None].astype(np.float32)) for piece in feed.pieces([column]) for x in piece[column])
    return _export(feed, lambda put: _tree(feed, put, "", "img-feature-{}.npy", files))


def _moments(feed: Feed, input_range: str) -> Iterator[bytes]:
    """Checks at once, and reads later. The trainers scale for themselves, so any scaling is undone."""
    column = feed.store.columns[feed.latent(moments=True)]
    if column.settings["input_range"] != input_range:
        pixels = "[0, 1]" if input_range == "unit" else "[-1, 1]"
        raise feed.refuse(f"a VAE that was fed {pixels}", f"vae.input_range={input_range}")
    normalization = column.settings["normalization"]
    shift, scale = (np.array(normalization[name], np.float32)[:, None, None] for name in ("shift", "scale"))
    shift, scale = np.concatenate([shift, 0 * shift]), np.concatenate([scale, np.abs(scale)])
    return (to_npy(x / scale + shift) for piece in feed.pieces([column.name]) for x in piece[column.name])


def edm2(feed: Feed) -> Export:
    files = _moments(feed, "unit")
    return _export(feed, lambda put: _tree(feed, put, "", _MOMENTS, files))


def repa(feed: Feed) -> Export:
    files, images = _moments(feed, "signed"), feed.members(feed.need("png", "image.keep=png"))

    def fill(put: Put) -> None:
        for index, (moments, image) in enumerate(zip(files, images, strict=True)):
            put(f"vae-sd/{_name(_MOMENTS, index)}", [moments])
            put(f"images/{_name('img{}.png', index)}", [image])
        for folder, pattern in (("vae-sd", _MOMENTS), ("images", "img{}.png")):
            put(f"{folder}/dataset.json", _labels(feed, pattern))

    return _export(feed, fill, ["images", "vae-sd"])
