"""A round's tasks on their way to the other ranks.

Rank 0 posts each task in the store once, and only the rank that claims it fetches it. If every rank got the whole
list, the traffic, the time and the memory would all grow with ranks times units.
"""

from collections.abc import Sequence
from typing import Protocol

from wdsprep.jobs.ranks.cluster import Ranks
from wdsprep.jobs.ranks.messages import Begun, Encode, PostedTask
from wdsprep.plan.plan import unit_as_json, unit_from_json
from wdsprep.records import Task
from wdsprep.sources import access_as_json, with_access


class Tasks(Protocol):
    """Those of a round, by their numbers."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Task: ...


def _as_message(task: Task) -> PostedTask:
    return PostedTask(
        unit=task.unit.index,
        planned=unit_as_json(task.unit),
        access=access_as_json(task.unit),
        cap=task.cap,
        staged=task.staged,
        failed_before=task.failed_before,
        was_given_up=task.was_given_up,
    )


def post_round(cluster: Ranks, tasks: Sequence[Task], begun: Begun | None) -> None:
    """On rank 0: posts the tasks, and then orders the other ranks to claim them."""
    cluster.post(map(_as_message, tasks))
    cluster.send(Encode(count=len(tasks), kinds=sorted({task.unit.kind for task in tasks}), begun=begun))


class PostedTasks:
    """On the other ranks: fetches a task from the store when it is asked for."""

    def __init__(self, cluster: Ranks, count: int) -> None:
        self._cluster, self._count = cluster, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Task:
        if not 0 <= number < self._count:
            raise IndexError(number)
        posted = self._cluster.posted(PostedTask, number)
        unit = with_access(unit_from_json(posted.unit, posted.planned), posted.access)
        return Task(unit, posted.cap, posted.staged, posted.failed_before, posted.was_given_up)
