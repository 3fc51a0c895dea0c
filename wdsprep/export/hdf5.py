"""The format hdf5: two HDF5 files, a CSV and the settings."""

import contextlib
import csv
import json
from pathlib import Path
from typing import Any

from wdsprep.dataset.columns import Role
from wdsprep.dataset.manifest import Manifest
from wdsprep.errors import require
from wdsprep.export.feed import Export, Feed, as_half

_CHUNK_BYTES = 2**19


def _harmless(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and shows one that starts with ' as text."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text


def _settings(manifest: Manifest) -> dict[str, Any]:
    recipe, sources = manifest.recipe, list(dict.fromkeys(shard.source for shard in manifest.shards))
    width, height = map(int, next(iter(manifest.buckets)).split("x"))
    return {
        "data_link": sources[0] if len(sources) == 1 else sources,
        "caption_col": recipe["source"]["caption"] or "caption",
        "url_col": recipe["source"]["url"] or "url",
        "image_size": width if width == height else [width, height],
        "batch_size": manifest.runtimes[0].batch_size,
        "number_sample_per_shard": recipe["source"]["unit_size"] or max(s.samples for s in manifest.shards),
        "samples": manifest.samples,
        "models": manifest.models,
        "recipe": recipe,
    }


def hdf5(feed: Feed) -> Export:
    columns = {
        "image_latents": feed.latent(scaled=False),
        "text_encodings": feed.outputs("text", Role.POOLED)[0],
    }
    feed.need("txt", "source.store_captions=true")
    h5py = require("h5py", "the format hdf5", "hdf5")
    cell = _harmless if feed.spreadsheet_safe else str

    def write(folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context(h5py.File(folder / f"{name}.hdf5", "w")) for name in columns}
            encoding = "utf-8-sig" if feed.spreadsheet_safe else "utf-8"  # Excel needs the mark
            text = stack.enter_context(open(folder / "metadata.csv", "w", encoding=encoding, newline=""))
            text.write("text,url\n")
            table, done = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n"), 0
            for piece in feed.pieces([*columns.values(), "txt", "json"]):
                for name, column in columns.items():
                    values = as_half(piece[column])
                    if not done:
                        shape, rows = values.shape[1:], max(1, _CHUNK_BYTES // values[0].nbytes)
                        total = feed.manifest.samples
                        files[name].create_dataset(
                            name, (total, *shape), values.dtype, maxshape=(None, *shape), chunks=(rows, *shape)
                        )
                    files[name][name][done : done + len(values)] = values
                table.writerows(
                    (cell(x), cell(record["url"])) for x, record in zip(piece["txt"], piece["json"], strict=True)
                )
                done += len(piece["txt"])
        (folder / "config.json").write_text(json.dumps(_settings(feed.manifest), indent=2))

    return Export([*(f"{name}.hdf5" for name in columns), "metadata.csv", "config.json"], write)
