"""Holds a dataset against its manifest, and repairs it."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Mapping

from wdsprep.audit.shard_check import ShardCheck
from wdsprep.audit.state import State
from wdsprep.audit.workers import check_all
from wdsprep.dataset import layout, past
from wdsprep.dataset.corrections import CORRECTED
from wdsprep.dataset.files import DamagedFile
from wdsprep.dataset.past import PAST
from wdsprep.errors import UsageError

Faults = Mapping[str, str]  # what is wrong with each bad file


class _KeyList:
    """Finds KEYs that come twice. SQLite keeps and sorts them in a temporary file, so that memory stays flat."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE keys (key TEXT, shard INTEGER)")

    def add(self, shard: int, keys: Iterable[str]) -> None:
        self._database.executemany("INSERT INTO keys VALUES (?, ?)", ((key, shard) for key in keys))

    def shards_with_repeats(self) -> list[int]:
        """Those that hold a KEY twice, or one that an earlier shard holds."""
        repeats = "SELECT max(shard) AS shard FROM keys GROUP BY key HAVING count(*) > 1"
        return [shard for (shard,) in self._database.execute(f"SELECT DISTINCT shard FROM ({repeats})")]

    def close(self) -> None:
        self._database.close()


def _shard_faults(state: State, advance: Callable[[int], None]) -> dict[str, str]:
    manifest, faults = state.manifest, dict[str, str]()
    check = ShardCheck(state.location, manifest.columns, manifest.groups, state.complete)
    with contextlib.closing(_KeyList()) as keys, contextlib.closing(check_all(check, manifest.shards)) as verdicts:
        try:
            for number, verdict in enumerate(verdicts):
                faults |= verdict.faults
                keys.add(number, verdict.keys)
                advance(1)
            repeating = keys.shards_with_repeats()
        except sqlite3.OperationalError as error:
            raise OSError(f"the KEYs cannot be sorted ({error}); set TMPDIR to a folder with more room") from None
    return faults | {manifest.shards[number].name: "its keys are not unique" for number in repeating}


def _summary_faults(state: State) -> dict[str, str]:
    manifest, faults = state.manifest, {}
    for name in set(state.file_names()) - {shard.name for shard in manifest.shards}:
        if layout.unit_of_shard(name) is not None:
            faults[name] = "the manifest does not list it, but shard-*.tar would read it; move it away"
    written = sum(shard.samples for shard in manifest.shards)
    if (manifest.samples, manifest.read) != (written, written + sum(manifest.skipped.values())):
        faults[layout.MANIFEST] = "its counts do not add up"
    try:
        state.reader.empty_caption()
    except DamagedFile:
        faults[layout.EMPTY_CAPTION] = "it is missing or changed"
    return faults | _past_faults(state)


def _past_faults(state: State) -> dict[str, str]:
    """A copy that left .wdsprep behind has no past, and is sound without one."""
    faults = {}
    for name in map(past.name_of, state.manifest.past):
        data = state.reader.files.read_optional(name)
        if data is None and state.plan:
            faults[name] = "it is missing"
        elif data is not None and not past.is_sound(name, data):
            faults[name] = "it does not have its checksum"
    return faults


def verify(state: State, advance: Callable[[int], None]) -> dict[str, str]:
    """The fault of each bad file."""
    faults = _shard_faults(state, advance)
    return faults | _summary_faults(state) if state.complete else faults


def _tar_names(state: State) -> list[tuple[int, str]]:
    """Every tar of the dataset, with the number of its shard."""
    return [
        (number, name)
        for number, shard in enumerate(state.manifest.shards)
        for name in (shard.name, *(layout.group_tar(group, shard.name) for group in state.manifest.groups))
    ]


def indexes(state: State, faults: Faults) -> list[str]:
    """The bad files that are indexes."""
    return [layout.index_name(tar) for _, tar in _tar_names(state) if layout.index_name(tar) in faults]


def irreplaceable(state: State, faults: Faults) -> list[str]:
    """The bad files that no command makes again: the dataset's past, and some that were changed in place."""
    if state.plan and state.plan.is_revised:
        return list(faults)
    bad = [shard for shard in state.manifest.shards if any(tar.name in faults for tar in shard.tars)]
    receipts = state.ledger.receipts([shard.unit for shard in bad]) if bad and CORRECTED in state.manifest.notes else []
    corrected = {receipt.unit for receipt in receipts if receipt and CORRECTED in receipt.notes}
    tars = {tar.name for shard in bad if shard.unit in corrected for tar in shard.tars}
    return [name for name in faults if name in tars or name.startswith(f"{PAST}/")]


def mend_indexes(state: State, bad: Iterable[str]) -> None:
    """Writes these indexes again from their tars, which are sound."""
    wanted = set(bad)
    for number, name in _tar_names(state):
        if layout.index_name(name) in wanted:
            (tar,) = (tar for tar in state.reader.shard(number).tars if tar.name == name)
            state.ledger.folder.write(tar.index_name, tar.index_file())


def repair(state: State, faults: Faults) -> int:
    """Makes the bad shards' units pending again, and returns how many."""
    if not state.plan:
        raise UsageError(f"without its {layout.STATE} folder a dataset cannot be repaired; copy the bad files again")
    units = {shard.unit for shard in state.manifest.shards if any(tar.name in faults for tar in shard.tars)}
    if layout.EMPTY_CAPTION in faults:  # only a run that has a unit to encode loads the models
        units = units or {min(state.finished)}
        state.ledger.folder.remove(layout.EMPTY_CAPTION)
    if layout.MANIFEST in faults:
        state.ledger.retract_manifest()
    if units:
        state.ledger.condemn(units)
    return len(units)


def start_over(state: State) -> int:
    """Makes all units pending again, those that wait beyond a limit too. Returns how many were finished."""
    for unit in sorted(state.ledger.finished(staged=True)):
        state.ledger.revoke(unit, staged=True)
    state.ledger.condemn(state.ledger.finished())
    return len(state.finished)
