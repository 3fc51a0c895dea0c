"""What becomes of a unit whose worker has died or stalled.

The unit starts over in a new worker, which now handles one sample at a time and shows which. A sample on which two
such workers in a row are lost is the culprit, and is skipped from then on.
"""

import dataclasses
from dataclasses import dataclass

from wdsprep.errors import Blame, Unreachable
from wdsprep.records import End, Failure, Task
from wdsprep.sources.base import Context

MOST_LOSSES = 5  # of workers on one unit, with no culprit found
MOST_STALLS = 3  # among those, since each takes so long
MOST_CULPRITS = 100  # in one unit. With more, the installation is likelier to be broken than the data.


@dataclass(frozen=True, slots=True)
class Loss:
    how: str  # completes "its worker ..."
    position: int | None  # of the sample that it had in hand, if it was careful
    stalled: bool
    from_outside: bool  # it was killed or stopped, which says nothing about what it was reading


class Recovery:
    """Of one unit."""

    def __init__(self, task: Task) -> None:
        self.task = task  # as it is to be run next
        self._losses: list[Loss] = []  # since the last culprit

    def _confirms_a_culprit(self, loss: Loss) -> bool:
        return loss.position is not None and bool(self._losses) and self._losses[-1].position == loss.position

    def note(self, loss: Loss) -> None:
        culprits = dict(self.task.culprits)
        if loss.position is not None and self._confirms_a_culprit(loss) and len(culprits) < MOST_CULPRITS:
            reason = "stalls_worker" if loss.stalled else "kills_worker"
            culprits[loss.position] = reason, f"two workers in a row were lost on it; the last {loss.how}"
            self._losses.clear()
        else:
            self._losses.append(loss)
        self.task = dataclasses.replace(self.task, careful=True, culprits=culprits)

    @property
    def is_hopeless(self) -> bool:
        return len(self._losses) >= MOST_LOSSES or sum(loss.stalled for loss in self._losses) >= MOST_STALLS

    def last_word(self, context: Context) -> End:
        """For a hopeless unit. Its source is to blame only if every worker was lost while it was reading."""
        index = self.task.unit.index
        error = f"{len(self._losses)} workers in a row were lost on it; the last {self._losses[-1].how}"
        if any(loss.from_outside or loss.position is not None for loss in self._losses):
            return End(index, failure=Failure(Blame.WORKER, error))
        if context.for_task(self.task).accepts(Unreachable(error)):
            return End(index, damage=error)
        return End(index, failure=Failure(Blame.SOURCE, error))
