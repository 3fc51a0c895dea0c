"""Holds each shard against the manifest, and a few samples against their sources."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from wdsprep.audit.state import State
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.format import layout, tar
from wdsprep.format.arrays import as_members, from_npy, to_npy
from wdsprep.format.shard import bucket_name
from wdsprep.processes import usable_cores
from wdsprep.reader.members import decode_column, decode_columns
from wdsprep.run.options import Options
from wdsprep.storage.files import File
from wdsprep.storage.streams import HashingReader

DEEP_TOLERANCE = 0.06  # above what a run accepts from a narrow precision, and far below any mix-up
_DEEP_SAMPLES = 2  # per unit


def _check_sample(key: str, members: Mapping[str, bytes], columns: Mapping[str, Any]) -> list[int]:
    """Returns its size in pixels. Raises ValueError."""
    size = decode_column("json", [members["json"]])[0]["size"]
    for name, column in columns.items():
        if not column["member"].endswith(".npy"):
            decode_column(column["dtype"], [members[name]])
            continue
        array, shape = from_npy(members[name]), list(column["shape"])
        if "stride" in column:
            shape[1:] = size[1] // column["stride"], size[0] // column["stride"]
        fits = len(shape) == array.ndim and all(x in (None, side) for x, side in zip(shape, array.shape, strict=True))
        if array.dtype != column["dtype"] or not fits:
            raise ValueError(
                f"{key}.{column['member']} is {array.dtype} {list(array.shape)}, not {column['dtype']} {shape}"
            )
        if not np.isfinite(array).all():
            raise ValueError(f"{key}.{column['member']} is not finite")
    return size


def _check_contents(stream: HashingReader, columns: Mapping[str, Any]) -> tuple[list[str], np.ndarray]:
    keys, rows, entries = list[str](), list[Any](), tar.entries(stream.read_at)
    while True:
        members, places, key = {}, list[int](), ""
        for (name, column), entry in zip(columns.items(), entries, strict=False):
            key = key or entry.name.partition(".")[0]
            if entry.name != f"{key}.{column['member']}":
                raise ValueError(f"{entry.name} stands where {key}.{column['member']} should")
            members[name] = stream.read_at(entry.offset, entry.size)
            places += entry.offset, entry.size
        if not members:
            return keys, np.array(rows, np.int64)
        if len(members) < len(columns):
            raise ValueError(f"{key} lacks members")
        keys.append(key)
        rows.append([*_check_sample(key, members, columns), *places])


def _check_shard(state: State, shard: Mapping[str, Any], seen: set[str]) -> str | None:
    """The shard's fault, if it has one. `seen` holds the keys of the unit's earlier parts."""
    folder, fault, keys = state.ledger.folder, None, list[str]()
    table: Any = None
    try:
        file = File.at(folder.location(shard["name"]))
    except FileNotFoundError:
        return "it is missing"
    if file.size != shard["bytes"]:
        return f"it has {file.size:,} bytes and should have {shard['bytes']:,}"
    with file.open(ahead=True) as handle:
        stream = HashingReader(handle)
        try:
            keys, table = _check_contents(stream, state.manifest["columns"])
        except (SourceError, ValueError, KeyError, TypeError, SyntaxError, OSError) as error:
            fault = describe(error).removeprefix("ValueError: ")
        if stream.finish() != shard["sha256"]:
            return "its checksum is wrong" + (f" ({fault})" if fault else "")
    if fault:
        return fault
    if len(keys) != shard["samples"] or Counter(bucket_name((row[0], row[1])) for row in table) != shard["buckets"]:
        return f"its {len(keys):,} samples are not those that the manifest counts"
    # Keys begin with their unit, so those that are unique in each unit are unique in the dataset.
    prefix, before = f"{layout.unit_of_shard(shard['name']):06d}_", len(seen)
    seen.update(keys)
    if len(seen) - before < len(keys) or not all(key.startswith(prefix) for key in keys):
        return "its keys are not unique"
    if folder.read(layout.offsets_name(shard["name"])) not in (None, to_npy(table)):
        return "its table of offsets is wrong"
    return None


def verify(state: State, advance: Callable[[int], None]) -> dict[str, str]:
    """The fault of each bad file."""
    manifest, units = state.manifest, dict[int | None, list[Any]]()
    for shard in manifest["shards"]:
        units.setdefault(layout.unit_of_shard(shard["name"]), []).append(shard)

    def check_unit(shards: list[Any]) -> dict[str, str | None]:
        seen: set[str] = set()
        return {shard["name"]: _check_shard(state, shard, seen) for shard in shards}

    faults: dict[str, str] = {}
    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        for checked in pool.map(check_unit, units.values()):
            faults |= {name: fault for name, fault in checked.items() if fault}
            advance(len(checked))
    if state.complete:
        listed = {shard["name"] for shard in manifest["shards"]}
        for name in set(state.ledger.folder.names()) - listed:
            if layout.unit_of_shard(name) is not None:
                faults[name] = "the manifest does not list it, but shard-*.tar would read it; move it away"
        written = sum(shard["samples"] for shard in manifest["shards"])
        if (manifest["samples"], manifest["read"]) != (written, written + sum(manifest["skipped"].values())):
            faults[layout.MANIFEST] = "its counts do not add up"
        try:
            state.store.empty_caption()
        except OSError:
            faults[layout.EMPTY_CAPTION] = "it is missing or changed"
    return faults


def _difference(name: str, stored: Any, fresh: Any) -> tuple[float, str | None]:
    if isinstance(fresh, np.ndarray) and fresh.dtype.kind == "f" and fresh.shape == stored.shape:
        error = float(np.linalg.norm(stored.astype(float) - fresh) / (np.linalg.norm(fresh.astype(float)) + 1e-12))
        return error, None if error <= DEEP_TOLERANCE else f"{name} is {error:.0%} away from its source's"
    return 0.0, None if np.array_equal(stored, fresh) else f"{name} is not its source's"


def verify_deeply(
    state: State, bad: set[str], sources: Sequence[str], options: Options, trusted: bool, seed: int
) -> tuple[dict[str, str], int, float]:
    """Faults by shard, the number of samples compared, and the largest relative error."""
    from wdsprep.audit.replay import choose_units, find_rows, replay

    units = [unit for unit in choose_units(state, seed) if unit not in map(layout.unit_of_shard, bad)]
    columns, faults, count, worst = state.manifest["columns"], {}, 0, 0.0
    names = [name for name, column in columns.items() if column["dtype"] not in ("json", "image")]
    with replay(state, units, _DEEP_SAMPLES, sources, options, trusted) as (startup, batches):
        rows = find_rows(state, [key for batch in batches for key in batch.keys])
        for batch in batches:
            arrays, _ = startup.engine.land(startup.engine.launch(batch))
            made = batch.members | as_members(arrays)
            for at, key in enumerate(batch.keys):
                if key not in rows:
                    faults[layout.shard_name(batch.unit, 0)] = f"it lacks {key}, which its source gives"
                    continue
                count += 1
                _, members = state.store.read(*rows[key], names)
                stored = decode_columns({name: [x] for name, x in zip(names, members, strict=True)}, columns)
                fresh = decode_columns({name: [made[columns[name]["member"]][at]] for name in names}, columns)
                for name in stored:
                    error, fault = _difference(f"{key}'s {name}", stored[name][0], fresh[name][0])
                    worst = max(worst, error)
                    if fault:
                        faults.setdefault(state.store.shards[rows[key][0]]["name"], fault)
    return faults, count, worst


def repair(state: State, faults: Mapping[str, str]) -> int:
    """Makes the bad shards' units pending again, and returns how many."""
    if not state.plan:
        raise UsageError(f"without its {layout.STATE} folder a dataset cannot be repaired; copy the bad files again")
    listed = {shard["name"] for shard in state.manifest["shards"]}
    units = {layout.unit_of_shard(name) or 0 for name in faults if name in listed}
    if layout.EMPTY_CAPTION in faults:  # only a run that has a unit to encode loads the models
        units = units or {min(state.finished)}
        state.ledger.folder.remove(layout.EMPTY_CAPTION)
    if layout.MANIFEST in faults:
        state.ledger.retract_manifest()
    for unit in sorted(units):
        state.ledger.revoke(unit)
    return len(units)
