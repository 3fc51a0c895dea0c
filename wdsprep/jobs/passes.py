"""What a command supplies for a pass, and what it gets to work on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from wdsprep.errors import Blame, OutputError, UsageError
from wdsprep.jobs.claims import Claims
from wdsprep.jobs.ranks.cluster import Cluster
from wdsprep.jobs.ranks.messages import Message, Report
from wdsprep.jobs.tally import Tally
from wdsprep.records import Failure

T = TypeVar("T")
JobPart = tuple[int, int]  # I and N of `--part I/N`


def is_in_part(number: int, part: JobPart | None) -> bool:
    """Whether the unit with that number falls to this job."""
    index, count = part or (0, 1)
    return number % count == index


@dataclass(frozen=True)
class UnitQueue(Generic[T]):
    """A round's units, as one rank sees them. Iterating claims one after another, until none is left.

    Work that has several units open at once uses `claims` and `fetch` itself.
    """

    claims: Claims
    fetch: Callable[[int], T]  # the unit with a number that was claimed
    world: int  # the number of ranks that claim from it
    must_stop: Callable[[], bool]  # the job is ending, so even an open unit should be left

    def __iter__(self) -> Iterator[T]:
        while not self.must_stop() and (number := self.claims.take(held=0)) is not None:
            yield self.fetch(number)
            self.claims.finish()


class Pass(Generic[T]):
    """The work on units of type `T`. Every rank has an instance, whose constructor reads nothing and cannot fail."""

    orders: ClassVar[tuple[type[Message], ...]] = ()  # the kinds that `obey` takes

    def __init__(self) -> None:
        self.tally = Tally()

    @property
    def name(self) -> str:
        return type(self).__name__

    def work(self, units: UnitQueue[T]) -> None:
        """Works on the units that it claims, commits them, and counts them and their failures in `tally`.

        A UsageError ends the job. An OutputError ends this rank's work.
        """
        raise NotImplementedError

    def as_json(self, unit: T) -> Any:
        """A unit travels from rank 0 to the rank that claims it as JSON, so nothing is unpickled."""
        return unit

    def from_json(self, data: Any) -> T:
        return data

    def obey(self, order: Message, rank: int) -> Message | None:
        """On the other ranks: carries out what rank 0 tells or asks, and returns the answer if it asks."""
        raise NotImplementedError

    def close(self) -> None:
        """On the other ranks: the job is over."""


def work_on_round(work: Pass[T], count: int, fetch: Callable[[int], T], cluster: Cluster, out: str) -> Report:
    """One rank's share of a round of `count` units. It is the same on rank 0 as on the others."""
    tally, error = work.tally, None
    cluster.status = lambda: tally.status(work.name)
    units = UnitQueue(cluster.claims(count), fetch, cluster.world, lambda: cluster.stopping.is_set() or tally.must_stop)
    try:
        if not (units.claims.exhausted or units.must_stop()):
            work.work(units)
    except UsageError as problem:
        error = str(problem)
    except OutputError as problem:
        tally.failures[out] = Failure(Blame.OUTPUT, str(problem))
        tally.must_stop = True
    return Report(failures=tally.failures, error=error, status=cluster.status())
