"""Holds each shard against the manifest."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from wdsprep.audit.state import State
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.format import layout
from wdsprep.format.arrays import from_npy, to_npy
from wdsprep.format.columns import RECORD, Column, Role
from wdsprep.format.manifest import ShardEntry
from wdsprep.format.shard import bucket_name
from wdsprep.processes import usable_cores
from wdsprep.reader.members import decode_column
from wdsprep.reader.store import scan_offsets
from wdsprep.records import MAIN
from wdsprep.storage.files import File
from wdsprep.storage.streams import HashingReader


def _expected_shape(column: Column, size: Sequence[int]) -> list[int | None]:
    """A latent's sides follow from the sample's size."""
    shape = dict(zip(column.axes, column.shape, strict=True))
    if column.role is Role.LATENT and column.view == MAIN:
        shape["width"], shape["height"] = (side // column.settings["stride"] for side in size)
    return list(shape.values())


def _check_sample(key: str, members: Mapping[str, bytes], columns: Mapping[str, Column]) -> None:
    """Raises ValueError."""
    size = decode_column(RECORD.dtype, [members[RECORD.name]])[0]["size"]
    for name, column in columns.items():
        if not column.is_array:
            decode_column(column.dtype, [members[name]])
            continue
        array, shape = from_npy(members[name]), _expected_shape(column, size)
        fits = len(shape) == array.ndim and all(x in (None, side) for x, side in zip(shape, array.shape, strict=True))
        if array.dtype != column.dtype or not fits:
            raise ValueError(f"{key}.{column.member} is {array.dtype} {list(array.shape)}, not {column.dtype} {shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"{key}.{column.member} is not finite")


def _read_shard(state: State, shard: ShardEntry, seen: set[str]) -> tuple[str | None, Any]:
    folder, columns, fault, keys = state.ledger.folder, state.manifest.columns, None, list[str]()
    table: Any = None

    def check(key: str, members: list[bytes]) -> None:
        keys.append(key)
        _check_sample(key, dict(zip(columns, members, strict=True)), columns)

    try:
        file = File.at(folder.location(shard.name))
    except FileNotFoundError:
        return "it is missing", None
    if file.size != shard.bytes:
        return f"it has {file.size:,} bytes and should have {shard.bytes:,}", None
    with file.open(ahead=True) as handle:
        stream = HashingReader(handle)
        try:
            table = scan_offsets(stream.read_at, [column.member for column in columns.values()], check)
        except (SourceError, ValueError, KeyError, TypeError, SyntaxError, OSError) as error:
            fault = describe(error).removeprefix("ValueError: ")
        checksum = stream.finish()
    if stream.position != file.size:  # no verdict on the shard, or --repair would delete a good one
        raise OSError(f"{shard.name} could not be read to its end ({fault}); try again")
    if checksum != shard.sha256:
        return "its checksum is wrong" + (f" ({fault})" if fault else ""), None
    if fault:
        return fault, None
    if len(keys) != shard.samples or Counter(bucket_name((row[0], row[1])) for row in table) != shard.buckets:
        return f"its {len(keys):,} samples are not those that the manifest counts", None
    # Keys begin with their unit, so those that are unique in each unit are unique in the dataset.
    prefix, before = f"{shard.unit:06d}_", len(seen)
    seen.update(keys)
    if len(seen) - before < len(keys) or not all(key.startswith(prefix) for key in keys):
        return "its keys are not unique", None
    return None, table


def _check_shard(state: State, shard: ShardEntry, seen: set[str]) -> tuple[str, str | None]:
    """The shard or its offsets, and their fault if they have one. `seen` holds the keys of the unit's earlier parts."""
    fault, table = _read_shard(state, shard, seen)
    offsets = layout.offsets_name(shard.name)
    if not fault and state.ledger.folder.read(offsets) not in (None, to_npy(table)):
        return offsets, "it does not match its shard"
    return shard.name, fault


def verify(state: State, advance: Callable[[int], None]) -> dict[str, str]:
    """The fault of each bad file."""
    manifest, units = state.manifest, dict[int, list[ShardEntry]]()
    for shard in manifest.shards:
        units.setdefault(shard.unit, []).append(shard)

    def check_unit(shards: list[ShardEntry]) -> dict[str, str | None]:
        seen: set[str] = set()
        return dict(_check_shard(state, shard, seen) for shard in shards)

    faults: dict[str, str] = {}
    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        for checked in pool.map(check_unit, units.values()):
            faults |= {name: fault for name, fault in checked.items() if fault}
            advance(len(checked))
    if state.complete:
        listed = {shard.name for shard in manifest.shards}
        for name in set(state.ledger.folder.names()) - listed:
            if layout.unit_of_shard(name) is not None:
                faults[name] = "the manifest does not list it, but shard-*.tar would read it; move it away"
        written = sum(shard.samples for shard in manifest.shards)
        if (manifest.samples, manifest.read) != (written, written + sum(manifest.skipped.values())):
            faults[layout.MANIFEST] = "its counts do not add up"
        try:
            state.store.empty_caption()
        except OSError:
            faults[layout.EMPTY_CAPTION] = "it is missing or changed"
    return faults


def repair(state: State, faults: Mapping[str, str]) -> int:
    """Makes the bad shards' units pending again, and returns how many."""
    if not state.plan:
        raise UsageError(f"without its {layout.STATE} folder a dataset cannot be repaired; copy the bad files again")
    for number, shard in enumerate(state.store.shards):
        if (offsets := layout.offsets_name(shard.name)) in faults:
            state.ledger.folder.remove(offsets)
            state.store.forget()
            state.ledger.folder.write(offsets, to_npy(state.store.table(number)))
    listed = {shard.name for shard in state.manifest.shards}
    units = {layout.unit_of_shard(name) or 0 for name in faults if name in listed}
    if layout.EMPTY_CAPTION in faults:  # only a run that has a unit to encode loads the models
        units = units or {min(state.finished)}
        state.ledger.folder.remove(layout.EMPTY_CAPTION)
    if layout.MANIFEST in faults:
        state.ledger.retract_manifest()
    for unit in sorted(units):
        state.ledger.revoke(unit)
    return len(units)
