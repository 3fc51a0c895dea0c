"""The pass that revises shards, and the folder in which a revision keeps its work until it is committed."""

import functools
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from wdsprep.changing.current import Current
from wdsprep.changing.rewriting import NewValues, Revised, ShardRevision
from wdsprep.dataset import layout
from wdsprep.dataset.files import DamagedFile, DatasetChanged
from wdsprep.dataset.manifest import Shard
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.errors import Blame, OutputError, SourceError, describe
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.passes import JobPart, Pass, UnitQueue, is_in_part
from wdsprep.jobs.progress import Progress
from wdsprep.jobs.ranks.messages import Message
from wdsprep.plan.plan import Plan
from wdsprep.plan.revision import files_put_aside
from wdsprep.records import Failure
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import fingerprint

Chores = Mapping[int, Collection[int]]  # by the number of each shard to revise: the rows that leave it
_THREADS = 32


class Workspace:
    """Each call has its own for each version of the dataset, so that no two changes share any work."""

    def __init__(self, dataset: Folder, name: str) -> None:
        self.dataset, self.name = dataset, name
        self.folder = open_folder(dataset.location(f"{layout.REVISING}/{name}"))

    @classmethod
    def of(cls, dataset: Folder, *call: object) -> "Workspace":
        return cls(dataset, fingerprint(repr(call), 24))

    def save(self, revised: Revised) -> None:
        self.folder.write(f"{revised.name}.json", revised.model_dump_json().encode())

    def revised(self, current: Current) -> dict[str, Revised]:
        """By name: the shards that are done, and whose new tars still wait aside."""
        names = [name for name in self.folder.names() if layout.unit_of_shard(name.removesuffix(".json")) is not None]
        with ThreadPoolExecutor(_THREADS) as pool:
            records = [Revised.model_validate_json(data) for data in pool.map(self.folder.read, names) if data]
        waiting = {f"{layout.ASIDE}/{name}" for name in self.dataset.names(layout.ASIDE)}
        before = {shard.name: shard for shard in current.manifest.shards}
        return {x.name: x for x in records if x.name in before and waiting >= new_files(x.shard, before[x.name])}

    def clear(self) -> None:
        self.dataset.remove(f"{layout.REVISING}/{self.name}")


def new_files(shard: Shard | None, before: Shard) -> set[str]:
    """Where the files wait that a shard did not have before."""
    if not shard:
        return set()
    return {place for place, _ in files_put_aside(shard)} - {place for place, _ in files_put_aside(before)}


class ReviseOrder(Message, frozen=True):
    plan: dict[str, Any]  # the outline of the revised one
    digest: str  # of the manifest that is revised
    workspace: str
    whereabouts: str = ""  # of new values


class RevisePass(Pass[tuple[int, list[int]]]):
    """Its units are a shard's number and the rows that leave it."""

    orders = (ReviseOrder,)

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self._folder = folder

    def obey(self, order: Message, rank: int) -> None:
        assert isinstance(order, ReviseOrder)
        self.order, self.plan = order, Plan.from_json(order.plan)

    def new_values(self, shard: ShardReader) -> NewValues | None:
        return None

    @functools.cached_property
    def _reader(self) -> Reader:
        reader = Reader.open(self._folder.location(""))
        if reader.manifest.digest != self.order.digest:
            raise DatasetChanged(f"another job has changed {reader.url}")
        return reader

    def _revise(self, number: int, leaving: list[int], workspace: Workspace) -> None:
        shard = self._reader.shard(number)
        try:
            workspace.save(ShardRevision(shard, self.plan, leaving, self.new_values(shard)).write_into(self._folder))
        except (DamagedFile, DatasetChanged):
            raise
        except OSError as error:
            raise OutputError(describe(error)) from error
        self.tally.units += 1
        self.tally.written += shard.record.samples - len(leaving)

    def work(self, units: UnitQueue[tuple[int, list[int]]]) -> None:
        workspace = Workspace(self._folder, self.order.workspace)
        for number, leaving in units:
            try:
                self._revise(number, leaving, workspace)
            except DatasetChanged as error:
                self.tally.failures[self._folder.url] = Failure(Blame.CALL, describe(error))
                self.tally.must_stop = True
            except (DamagedFile, SourceError) as error:
                self.tally.failures[self._reader.shards[number].name] = Failure(Blame.CALL, describe(error))


def pending(current: Current, workspace: Workspace, shards: Collection[int], part: JobPart | None) -> list[int]:
    """Those of these shards that fall to this part, and are not revised yet."""
    done, entries = workspace.revised(current), current.manifest.shards
    return [number for number in shards if is_in_part(number, part) and entries[number].name not in done]


def run_pass(leader: Leader, work: RevisePass, order: ReviseOrder, chores: Chores) -> None:
    if chores:
        leader.tell(work, order)
        work.obey(order, 0)
        leader.run(work, [(number, sorted(rows)) for number, rows in chores.items()], Progress(len(chores), 0, None))
