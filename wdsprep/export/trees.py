"""The formats features, edm2 and repa: a file per sample, a thousand to a folder, and a dataset.json."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.columns import Role
from wdsprep.export.feed import Export, Feed
from wdsprep.export.sinks import Put, folder_sink, zip_sink

_MOMENTS = "img-mean-std-{}.npy"


def _name(pattern: str, index: int) -> str:
    return f"{index // 1000:05d}/{pattern.format(f'{index:08d}')}"


class _Labels:
    """Noted during the one pass over the shards, which may be downloads. They wait on disk, since they may be many."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._are_whole = "cls" in feed.reader.columns and not feed.manifest.notes.get("missing_labels")
        self._file = tempfile.TemporaryFile()

    def beside(self, column: str) -> Iterator[np.ndarray]:
        """Each sample's value in that column."""
        names = [column, "cls"] if self._are_whole else [column]
        for piece in self._feed.pieces(names):
            self._file.writelines(b"%d\n" % label for label in piece.get("cls", ()))
            yield from piece[column]

    def as_json(self, pattern: str) -> Iterator[bytes]:
        if not self._are_whole:
            yield b'{"labels": null}'
            return
        self._file.seek(0)
        yield b'{"labels": ['
        for index, label in enumerate(self._file):
            yield b", " * bool(index) + json.dumps([_name(pattern, index), int(label)]).encode()
        yield b"]}"


def _tree(labels: _Labels, put: Put, pattern: str, files: Iterator[bytes]) -> None:
    for index, data in enumerate(files):
        put(_name(pattern, index), [data])
    put("dataset.json", labels.as_json(pattern))


def _export(feed: Feed, fill: Callable[[Put], None], names: list[str] | None = None) -> Export:
    def write(path: Path) -> None:
        with folder_sink(path) as put:
            fill(put)

    def write_zip(path: Path, comment: Callable[[int], bytes]) -> None:
        with zip_sink(path, comment) as put:
            fill(put)

    folders = [f"{number:05d}" for number in range(math.ceil(feed.count() / 1000))]
    return Export(names or [*folders, "dataset.json"], write, write_zip)


def features(feed: Feed) -> Export:
    (column,) = feed.outputs("vision", Role.PATCHES)
    if None in feed.reader.columns[column].shape:
        feed.one_size()
    labels = _Labels(feed)
    files = (to_npy(x[None].astype(np.float32)) for x in labels.beside(column))
    return _export(feed, lambda put: _tree(labels, put, "img-feature-{}.npy", files))


def _moments(feed: Feed, labels: _Labels, input_range: str) -> Iterator[bytes]:
    """Checks at once, and reads later. The trainers scale for themselves, so any scaling is undone."""
    feed.only_stills()
    column = feed.reader.columns[feed.latent(moments=True)]
    if column.settings["input_range"] != input_range:
        pixels = "[0, 1]" if input_range == "unit" else "[-1, 1]"
        raise feed.refuse(f"a VAE that was fed {pixels}", f"vae.input_range={input_range}")
    normalization = column.settings["normalization"]
    shift, scale = (np.array(normalization[name], np.float32)[:, None, None] for name in ("shift", "scale"))
    shift, scale = np.concatenate([shift, 0 * shift]), np.concatenate([scale, np.abs(scale)])
    return (to_npy(x / scale + shift) for x in labels.beside(column.name))


def edm2(feed: Feed) -> Export:
    labels = _Labels(feed)
    files = _moments(feed, labels, "unit")
    return _export(feed, lambda put: _tree(labels, put, _MOMENTS, files))


def repa(feed: Feed) -> Export:
    labels = _Labels(feed)
    files, images = _moments(feed, labels, "signed"), feed.scan([feed.need("png", "image.keep=png")])

    def fill(put: Put) -> None:
        for index, (moments, (image,)) in enumerate(zip(files, images, strict=True)):
            put(f"vae-sd/{_name(_MOMENTS, index)}", [moments])
            put(f"images/{_name('img{}.png', index)}", [image])
        for folder, pattern in (("vae-sd", _MOMENTS), ("images", "img{}.png")):
            put(f"{folder}/dataset.json", labels.as_json(pattern))

    return _export(feed, fill, ["images", "vae-sd"])
