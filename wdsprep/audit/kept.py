"""`verify --deep` of a dataset that was made from prepared ones: holds its kept columns against theirs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from wdsprep.audit.state import State
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.migrations import places
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.errors import UsageError
from wdsprep.records import Unit


def _copied_shard(unit: Unit) -> ShardReader | None:
    """None if the parent is gone, or no longer has the shard as it was."""
    with contextlib.suppress(UsageError, OSError):
        parent = Reader.open(unit.source.rpartition("/")[0])
        for number, shard in enumerate(parent.shards):
            if shard.sha256 in unit.version.text and not places.numbers_samples([unit]):
                return parent.shard(number)
    return None


def _unlike(own: ShardReader, parent: ShardReader, names: Sequence[str], count: int) -> Iterator[str]:
    rows = {key: row for row, key in enumerate(parent.keys)}
    for key, members in itertools.islice(own.scan(names), count):
        if key in rows and parent.read(rows[key], names)[1] != members:
            yield f"{key} is not the sample that it was copied from"


def unlike_the_parents(state: State, units: Sequence[int], count: int) -> dict[str, str]:
    """Faults by shard, among the first samples of these units."""
    plan, faults = state.plan, dict[str, str]()
    names = [column.name for column in plan.kept if column != RECORD] if plan else []
    for number, shard in enumerate(state.reader.shards):
        if plan and names and shard.unit in units and (parent := _copied_shard(plan.units[shard.unit])):
            for fault in _unlike(state.reader.shard(number), parent, names, count):
                faults.setdefault(shard.name, fault)
    return faults
