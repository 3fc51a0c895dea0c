"""The format mds: shards and an index for MosaicML streaming and for LitData."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from wdsprep.dataset import empty_caption, layout
from wdsprep.dataset.codecs.state_types import is_packed
from wdsprep.dataset.manifest import Checksummed
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.export.feed import Export
from wdsprep.export.mds_encodings import Field, SampleEncoder
from wdsprep.export.sides import Sides
from wdsprep.storage.addresses import fingerprint

_INDEX = "index.json"
_SHARD_BYTES = 64 * 2**20  # what both libraries advise
_MOST_BYTES = 2**32 - 1  # offsets are uint32
_MANIFEST = "source-manifest.json"  # under another name, since it describes tars that are not here


@dataclass(frozen=True)
class _Piece:
    """The rows of a tar that make one MDS shard."""

    name: str
    tar: int
    rows: range


def _pieces(reader: Reader) -> list[_Piece]:
    limit = _SHARD_BYTES
    if any(column.range_of for column in reader.columns.values()):
        limit //= 4  # a uint8 code becomes a float32
    elif any(map(is_packed, reader.columns.values())):
        limit //= 2
    pieces: list[_Piece] = []
    for number, shard in enumerate(reader.shards):
        step = math.ceil(shard.samples / math.ceil(shard.total_bytes / limit))
        for start in range(0, shard.samples, step):
            rows = range(start, min(start + step, shard.samples))
            pieces.append(_Piece(f"shard.{len(pieces):05d}.mds", number, rows))
    return pieces


def _settings(fields: Sequence[Field]) -> dict[str, Any]:
    return {
        "version": 2,
        "format": "mds",
        "compression": None,
        "hashes": ["xxh64"],
        "size_limit": None,
        "column_names": [field.name for field in fields],
        "column_encodings": [field.encoding for field in fields],
        "column_sizes": [field.size for field in fields],
    }


def _write_shard(path: Path, samples: Sequence[bytes], settings: dict[str, Any]) -> dict[str, Any]:
    """A count, the samples' offsets, the settings and the samples. Returns the shard's entry for the index."""
    described = json.dumps(settings, sort_keys=True).encode()
    first = 4 * (len(samples) + 2) + len(described)
    offsets = np.cumsum([first, *map(len, samples)])
    if offsets[-1] > _MOST_BYTES:
        raise UsageError("these samples are too large for an MDS shard, which holds 4 GiB; use --format energon")
    digest = xxhash.xxh64()
    with open(path, "wb") as file:
        for data in (np.array([len(samples), *offsets], "<u4").tobytes(), described, *samples):
            digest.update(data)
            file.write(data)
    raw_data = {"basename": path.name, "bytes": int(offsets[-1]), "hashes": {"xxh64": digest.hexdigest()}}
    return settings | {"samples": len(samples), "raw_data": raw_data, "zip_data": None}


def _litdata_index(shards: Sequence[dict[str, Any]], fields: Sequence[Field]) -> dict[str, Any]:
    """The same shards under LitData's own keys, which streaming ignores.

    LitData can work these out itself only for compressed shards, and it deletes those once it has unpacked them.
    """
    chunks = [
        {
            "filename": shard["raw_data"]["basename"],
            "chunk_bytes": shard["raw_data"]["bytes"],
            "chunk_size": shard["samples"],
            "column_sizes": shard["column_sizes"],
            "dim": None,
        }
        for shard in shards
    ]
    leaf: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
    names = json.dumps([field.name for field in fields])
    tree = {"type": "builtins.dict", "context": names, "children_spec": [leaf] * len(fields)}
    config = {
        "format": "mds",
        "data_format": [field.serializer for field in fields],
        "data_spec": json.dumps([1, tree]),
        "chunk_bytes": max(chunk["chunk_bytes"] for chunk in chunks),
        "chunk_size": None,
        "compression": None,
        "encryption": None,
    }
    # LitData empties its cache of a remote dataset when `updated_at` changes.
    return {"chunks": chunks, "config": config, "updated_at": fingerprint(json.dumps(shards), 32)}


def _write_empty_caption(reader: Reader, folder: Path) -> Checksummed | None:
    """Decoded, as the samples are."""
    if not reader.manifest.empty_caption:
        return None
    (folder / layout.EMPTY_CAPTION).write_bytes(data := empty_caption.to_bytes(reader.decoded_empty_caption()))
    return empty_caption.entry_for(data)


def _write_side(reader: Reader, folder: Path, sides: Sides) -> None:
    folder.mkdir(exist_ok=True)
    encoder, shards = SampleEncoder(reader.columns, sides.may_lack), []
    settings, names = _settings(encoder.fields), list(reader.columns)
    for piece in _pieces(reader):
        samples = [encoder.encode(*reader.read(piece.tar, row, names)) for row in piece.rows]
        shards.append(_write_shard(folder / piece.name, samples, settings))
        samples.clear()  # before the next shard's are read
        sides.advance(len(piece.rows))
    manifest = reader.manifest.model_copy(update={"empty_caption": _write_empty_caption(reader, folder), "past": []})
    (folder / _MANIFEST).write_text(json.dumps(manifest.as_json(), indent=1))
    index = {"version": 2, "shards": shards} | _litdata_index(shards, encoder.fields)
    (folder / _INDEX).write_text(json.dumps(index))


def mds(sides: Sides) -> Export:
    sides.check_for_copy("mds")
    for column in sides.manifest.columns.values():
        if column.dtype == "bool":
            sides.warn(f"MDS has no booleans, so {column.name} is written as uint8")

    def write(folder: Path) -> None:
        for part in sides.parts:
            _write_side(part.reader, folder / part.folder, sides)

    if sides.has_subfolders:
        return Export([part.name for part in sides.parts], write)
    optional = [layout.EMPTY_CAPTION] if sides.manifest.empty_caption else []
    return Export([*(piece.name for piece in _pieces(sides.parts[0].reader)), *optional, _MANIFEST, _INDEX], write)
