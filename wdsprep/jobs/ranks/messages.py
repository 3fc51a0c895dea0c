"""What the ranks say to each other. Rank 0 sends orders, and the others reply with a Report.

    PassOrder   a message that belongs to a pass. It gets a reply only if it asks for one
    Round       claim and work on the units that have just been posted
    Finish      this is how the job ended

Messages travel as JSON. Anyone who can reach the store's port can write to it, so nothing is unpickled.
"""

import functools
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from wdsprep.jobs.outcome import Result
from wdsprep.records import Failure


class Message(BaseModel, frozen=True, defer_build=True):
    pass


class Status(Message, frozen=True):
    """One rank's counts for the pass that it works on. Every heartbeat carries them."""

    pass_name: str = ""
    written: int = 0
    skipped: dict[str, int] = {}
    skipped_ahead: dict[str, int] = {}  # those of `skipped` in staged units, which a limit may never reach
    examples: dict[str, str] = {}  # a skipped sample for each reason
    units: int = 0
    failed: int = 0
    progress: float = 0  # in units
    seconds: dict[str, float] = {}  # what the rank's own process spent its time on, or waiting for
    writer_seconds: dict[str, float] = {}  # what the writer's threads spent theirs on: `cpu` or `disk`
    time: float = 0  # on the rank's own clock


class Report(Message, frozen=True):
    failures: dict[str, Failure] = {}  # by source
    error: str | None = None  # ends the job
    answer: dict[str, Any] | None = None  # to a PassOrder
    status: Status = Status()


class PassOrder(Message, frozen=True):
    order: Literal["of a pass"] = "of a pass"
    pass_name: str
    kind: str  # the name of a class among the pass's `orders`
    fields: dict[str, Any]
    wants_answer: bool


class Round(Message, frozen=True):
    """Each unit is posted by itself, and fetched only by the rank that claims it.

    If every rank got the whole list, the traffic, the time and the memory would all grow with ranks times units.
    """

    order: Literal["round"] = "round"
    pass_name: str
    count: int  # of its units
    wants_answer: Literal[True] = True


class Finish(Message, frozen=True):
    order: Literal["finish"] = "finish"
    result: Result = Result(complete=False)
    usage_error: str | None = None


Order = PassOrder | Round | Finish


@functools.cache
def _order_parser() -> TypeAdapter[Order]:
    return TypeAdapter[Order](Annotated[Order, Field(discriminator="order")])


def parse_order(data: Any) -> Order:
    return _order_parser().validate_python(data)
