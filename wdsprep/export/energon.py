"""The format energon: the index and metadata that Megatron-Energon needs beside the shards."""

import json
from pathlib import Path

import yaml

from wdsprep.dataset.files import Files
from wdsprep.dataset.reader import Store
from wdsprep.export.feed import Export
from wdsprep.export.shards import check_size, copy_dataset, names_in_copy, sample_bounds
from wdsprep.export.splits import Split, Splits

_METADATA = ".nv-meta"
_ENERGON_VERSION = "7.4.1"  # whose layout this is


def _shard_paths(part: Split) -> list[str]:
    return [part.folder + shard.name for shard in part.store.shards]


def _write_indexes(store: Store, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for number, shard in enumerate(store.shards):
        check_size(store, shard)
        (folder / f"{shard.name}.idx").write_bytes(sample_bounds(store, number).astype("<u8").tobytes())
        store.forget()


def _write_metadata(splits: Splits, folder: Path) -> None:
    counts = {part.folder + shard.name: shard.samples for part in splits.parts for shard in part.store.shards}
    info = {"energon_version": _ENERGON_VERSION, "shard_counts": counts}
    split = {"split_parts": {part.name: _shard_paths(part) for part in splits.parts}, "exclude": []}
    dataset = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
    folder.mkdir()
    (folder / ".info.json").write_text(json.dumps(info, indent=1))
    (folder / "split.yaml").write_text(yaml.safe_dump(split, sort_keys=False))
    (folder / "dataset.yaml").write_text(yaml.safe_dump(dataset, sort_keys=False))


def _names(splits: Splits) -> list[str]:
    indexes = [f"{path}.idx" for part in splits.parts for path in _shard_paths(part)]
    if splits.in_place:
        return [*indexes, _METADATA]
    if splits.has_subfolders:
        return [*(part.name for part in splits.parts), _METADATA]
    return [*names_in_copy(splits.parts[0].store), *indexes, _METADATA]


def energon(splits: Splits) -> Export:
    splits.check_names(r"[A-Za-z0-9_.-]+", "made of letters, digits, dots, - and _")
    for column in splits.manifest.columns.values():
        if column.range_of and not column.mirrors:
            splits.warn(
                f"Energon gives {column.range_of} as uint8 codes; your cooker must scale them by {column.name}, "
                "as docs/exports.md shows"
            )

    def write(folder: Path) -> None:
        for part in splits.parts:
            target = folder / part.folder
            if splits.in_place:
                _write_indexes(part.store, target)
                splits.advance(part.store.manifest.samples)
            else:
                copy_dataset(part.store, target, splits.advance)
                _write_indexes(Store(Files(str(target))), target)
        _write_metadata(splits, folder / _METADATA)

    return Export(_names(splits), write)
