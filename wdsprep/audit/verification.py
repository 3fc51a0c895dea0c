"""Holds a dataset against its manifest, and repairs it."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from wdsprep.audit.shards import check_shard
from wdsprep.audit.state import State
from wdsprep.audit.workers import check_all
from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.errors import UsageError


def _check_shards(state: State, advance: Callable[[int], None]) -> dict[str, str]:
    """The fault of each bad shard or table of offsets."""
    shards = sorted(state.manifest.shards, key=lambda shard: shard.unit)
    check = functools.partial(check_shard, state.ledger.folder.location(""), state.manifest.columns)
    faults: dict[str, str] = {}
    unit, unit_keys = None, set[str]()
    with contextlib.closing(check_all(check, shards)) as verdicts:
        for shard, verdict in zip(shards, verdicts, strict=True):
            if shard.unit != unit:
                unit, unit_keys = shard.unit, set()
            expected = len(unit_keys) + len(verdict.keys)
            unit_keys.update(verdict.keys)
            if verdict.fault:
                faults[shard.name] = verdict.fault
            elif len(unit_keys) < expected:
                faults[shard.name] = "its keys are not unique"
            elif verdict.has_wrong_offsets:
                faults[layout.offsets_name(shard.name)] = "it does not match its shard"
            advance(1)
    return faults


def verify(state: State, advance: Callable[[int], None]) -> dict[str, str]:
    """The fault of each bad file."""
    manifest, faults = state.manifest, _check_shards(state, advance)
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


def start_over(state: State) -> int:
    """Makes all units pending again, those that wait beyond a limit too. Returns how many were finished."""
    for staged in (True, False):
        for unit in sorted(state.ledger.finished(staged)):
            state.ledger.revoke(unit, staged)
    return len(state.finished)
