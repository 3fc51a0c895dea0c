"""The format energon: the index and metadata that Megatron-Energon needs beside the shards."""

import json
from pathlib import Path

import numpy as np
import yaml

from wdsprep.dataset.codecs.state_types import is_packed
from wdsprep.dataset.foreign import ENERGON_COUNTS, ENERGON_FOLDER, ENERGON_INDEX_SUFFIX
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.errors import UsageError
from wdsprep.export.copying import Advance, copy_dataset, names_in_copy
from wdsprep.export.feed import Export
from wdsprep.export.sides import OpenSide, Sides
from wdsprep.storage import tar
from wdsprep.text import first_few

_ENERGON_VERSION = "7.4.1"  # whose layout this is


def _shard_paths(part: OpenSide) -> list[str]:
    return [part.folder + shard.name for shard in part.reader.shards]


def _write_index(shard: ShardReader, folder: Path) -> None:
    """The offset of each sample's first tar header, and then the offset at which the last sample ends."""
    bounds = np.cumsum([0, *shard.addresses()["blocks"].tolist()]) * tar.BLOCK
    (folder / f"{shard.tars[0].name}{ENERGON_INDEX_SUFFIX}").write_bytes(bounds.astype("<u8").tobytes())


def _index_in_place(reader: Reader, folder: Path, advance: Advance) -> None:
    """Energon will read these tars with no check of its own."""
    folder.mkdir(exist_ok=True)
    for shard in reader.each_shard():
        shard.tars[0].check_digest()
        _write_index(shard, folder)
        advance(shard.record.samples)


def _copy_and_index(reader: Reader, folder: Path, advance: Advance) -> None:
    copy_dataset(reader, folder, advance)
    for shard in Reader.open(str(folder)).each_shard():
        _write_index(shard, folder)


def _metadata(sides: Sides) -> dict[str, str]:
    """The text of each file, by its name."""
    counts = {part.folder + shard.name: shard.samples for part in sides.parts for shard in part.reader.shards}
    split = {"split_parts": {part.name: _shard_paths(part) for part in sides.parts}, "exclude": []}
    dataset = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
    return {
        f"{ENERGON_FOLDER}/dataset.yaml": yaml.safe_dump(dataset, sort_keys=False),
        f"{ENERGON_FOLDER}/split.yaml": yaml.safe_dump(split, sort_keys=False),
        ENERGON_COUNTS: json.dumps({"energon_version": _ENERGON_VERSION, "shard_counts": counts}, indent=1),
    }


def _names(sides: Sides) -> list[str]:
    indexes = [path + ENERGON_INDEX_SUFFIX for part in sides.parts for path in _shard_paths(part)]
    if sides.in_place:
        return [*indexes, *_metadata(sides)]
    if sides.has_subfolders:
        return [*(part.name for part in sides.parts), *_metadata(sides)]
    return [*names_in_copy(sides.parts[0].reader), *indexes, *_metadata(sides)]


def _refuse_groups_in_place(sides: Sides) -> None:
    grouped = [name for part in sides.parts for names in part.reader.manifest.groups.values() for name in names]
    if grouped and sides.in_place:
        raise UsageError(
            f"{sides.url} keeps {', '.join(dict.fromkeys(grouped))} in separate tars, which Energon would not read; "
            "choose another --out, and the export joins all columns there"
        )


def energon(sides: Sides) -> Export:
    sides.check_names(r"[A-Za-z0-9_.-]+", "made of letters, digits, dots, - and _")
    _refuse_groups_in_place(sides)
    for column in sides.manifest.columns.values():
        if column.range_of and not column.mirrors:
            sides.warn(
                f"Energon gives {column.range_of} as uint8 codes; your cooker must scale them by {column.name}, "
                "as docs/exports.md shows"
            )
    if packed := [column.name for column in sides.manifest.columns.values() if is_packed(column)]:
        sides.warn(
            f"Energon gives {first_few(packed)} as stored; your cooker must unpack that, as docs/format.md shows"
        )

    def write(folder: Path) -> None:
        write_side = _index_in_place if sides.in_place else _copy_and_index
        for part in sides.parts:
            write_side(part.reader, folder / part.folder, sides.advance)
        (folder / ENERGON_FOLDER).mkdir()
        for name, text in _metadata(sides).items():
            (folder / name).write_text(text)

    return Export(_names(sides), write)
