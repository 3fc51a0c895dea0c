"""The format hdf5: two HDF5 files, the captions and the settings."""

import contextlib
import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wdsprep.dataset.columns import Role
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.spreadsheets import is_a_formula
from wdsprep.errors import require
from wdsprep.export.feed import Export, Feed, as_half
from wdsprep.storage.addresses import without_credentials

_CHUNK_BYTES = 2**19
_CSV, _EXACT = "metadata.csv", "metadata.jsonl"


def _harmless(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and shows one that starts with ' as text."""
    if is_a_formula(text):
        return f"'{text}"
    return text


@contextlib.contextmanager
def _metadata_files(folder: Path) -> Iterator[Callable[[str, str], None]]:
    """Gives a function that appends a caption and a URL: to the CSV as harmless cells, and to the JSONL as they are."""
    with (
        open(folder / _CSV, "w", encoding="utf-8", newline="") as for_spreadsheets,
        open(folder / _EXACT, "w") as exact,
    ):
        for_spreadsheets.write("text,url\n")
        table = csv.writer(for_spreadsheets, quoting=csv.QUOTE_ALL, lineterminator="\n")

        def append(text: str, url: str) -> None:
            table.writerow([_harmless(text), _harmless(url)])
            exact.write(json.dumps({"text": text, "url": url}) + "\n")

        yield append


def _settings(manifest: Manifest, samples: int) -> dict[str, Any]:
    recipe, sources = manifest.recipe, list(dict.fromkeys(shard.source for shard in manifest.shards))
    width, height = map(int, next(iter(manifest.buckets)).split("x"))
    return {
        "data_link": sources[0] if len(sources) == 1 else sources,
        "caption_col": recipe["source"]["caption"] or "caption",
        "url_col": recipe["source"]["url"] or "url",
        "image_size": width if width == height else [width, height],
        "batch_size": manifest.runtimes[0].batch_size,
        "number_sample_per_shard": recipe["source"]["unit_size"] or max(s.samples for s in manifest.shards),
        "samples": samples,
        "models": manifest.models,
        "recipe": recipe | {"vae": recipe["vae"] | {"normalize": False}},
    }


def hdf5(feed: Feed) -> Export:
    feed.only_stills()
    latent = feed.latent()
    feed.warn_of_input_range(latent)
    columns = {"image_latents": latent, "text_encodings": feed.outputs("text", Role.POOLED)[0]}
    normalization = feed.reader.columns[latent].settings["normalization"]
    shift, scale = (np.array(normalization[name], np.float32)[:, None, None] for name in ("shift", "scale"))
    feed.need("txt", "source.store_captions=true")
    h5py = require("h5py", "the format hdf5", "hdf5")

    def write(folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context(h5py.File(folder / f"{name}.hdf5", "w")) for name in columns}
            append, done = stack.enter_context(_metadata_files(folder)), 0
            for piece in feed.pieces([*columns.values(), "txt", "json"]):
                piece[latent] = piece[latent] / scale + shift  # the script's latents are not scaled
                for name, column in columns.items():
                    values = as_half(piece[column])
                    if not done:
                        shape, rows = values.shape[1:], max(1, _CHUNK_BYTES // values[0].nbytes)
                        total = feed.count()
                        files[name].create_dataset(
                            name, (total, *shape), values.dtype, maxshape=(None, *shape), chunks=(rows, *shape)
                        )
                    files[name][name][done : done + len(values)] = values
                for text, record in zip(piece["txt"], piece["json"], strict=True):
                    append(text, without_credentials(record["url"]))
                done += len(piece["txt"])
        (folder / "config.json").write_text(json.dumps(_settings(feed.manifest, done), indent=2))

    return Export([*(f"{name}.hdf5" for name in columns), _CSV, _EXACT, "config.json"], write)
