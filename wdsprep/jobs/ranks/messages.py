"""What the ranks say to each other. Rank 0 sends orders, in this sequence, and some get a reply.

    Introduce    ->  Seat       which cards and cores do you see?
    Load                        here is your device: load the models
    Check                       here are a few samples and their fp32 outputs: check and race your models
    Encode ...   ->  Report     claim and encode the units of this round
    Finish       ->  Report     this is how the job ended

`remix` sends only a Remix for each of its passes, and then Finish.

Messages travel as JSON. Anyone who can reach the store's port can write to it, so nothing is unpickled.
"""

import base64
import functools
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, TypeAdapter

from wdsprep.records import Failure
from wdsprep.run.device.tuning import Tuning
from wdsprep.run.options import Result


def _array_as_text(array: Any) -> str:
    from wdsprep.dataset.codecs.arrays import to_npy  # rerunning a finished job loads no numpy

    return base64.b64encode(to_npy(array)).decode()


def _array_from_text(value: Any) -> Any:
    from wdsprep.dataset.codecs.arrays import from_npy

    return from_npy(base64.b64decode(value)).copy() if isinstance(value, str) else value


Array = Annotated[Any, PlainValidator(_array_from_text), PlainSerializer(_array_as_text)]


class Message(BaseModel, frozen=True, defer_build=True):
    pass


class Seat(Message, frozen=True):
    """What one rank can see of its machine."""

    host: str = ""
    cards: list[str] = []  # the UUIDs of its CUDA devices
    has_mps: bool = False
    affinity: list[int] = []  # the cores that it may run on
    cores: int = 1  # fewer than those, under a container's quota
    shared_memory: int | None = None  # free bytes, before any rank has started its workers
    error: str | None = None


class Placement(Message, frozen=True):
    """One rank's share of its machine."""

    device: str
    cores: int
    ranks_on_host: int = 1
    is_first_on_host: bool = True
    shared_memory: int | None = None  # of the whole machine


class Status(Message, frozen=True):
    """One rank's counts for this run. Every heartbeat carries them."""

    written: int = 0
    skipped: dict[str, int] = {}
    skipped_ahead: dict[str, int] = {}  # those of `skipped` in staged units, which a limit may never reach
    examples: dict[str, str] = {}  # a skipped sample for each reason
    units: int = 0
    failed: int = 0
    progress: float = 0  # in units
    seconds: dict[str, float] = {}  # what the device's process spent its time on, or waiting for
    writer_seconds: dict[str, float] = {}  # what the writer's threads spent theirs on: `cpu` or `disk`
    time: float = 0  # on the rank's own clock


class Report(Message, frozen=True):
    failures: dict[str, Failure] = {}  # by source
    error: str | None = None  # ends the job
    status: Status = Status()


class Introduce(Message, frozen=True):
    order: Literal["introduce"] = "introduce"


class Load(Message, frozen=True):
    order: Literal["load"] = "load"
    plan: dict[str, Any]  # its outline, with the models and columns that are known so far
    is_new: bool  # so nothing in the output folder applies to it
    placements: list[Placement]
    file_digests: dict[str, str]  # of local models' files, so that a shared disk is hashed once


class Check(Message, frozen=True):
    order: Literal["check"] = "check"
    probes: list[dict[str, Array]]
    references: dict[str, list[dict[str, Array]]]  # by encoder, one for each probe
    samples: int  # how many each device is likely to encode


class PostedTask(Message, frozen=True):
    """A task of `encode`. It waits in the store for the one rank that claims it."""

    unit: int
    planned: list[Any]  # the unit's row of the plan
    access: Any  # as JSON
    cap: int | None
    staged: bool
    failed_before: bool
    was_given_up: bool = False


class Chore(Message, frozen=True):
    """A task of `remix`, posted in the same way: a shard to survey, or units to write in one go through the inputs."""

    shard: int | None = None
    units: list[tuple[str, int]] = []  # the side and the number of each


class Begun(Message, frozen=True):
    """What was settled while the other ranks loaded their models."""

    plan: dict[str, Any]  # its outline
    tuning_name: str
    tuning: Tuning


class Encode(Message, frozen=True):
    """A round whose tasks are posted one by one, so that the order's size does not depend on their number."""

    order: Literal["encode"] = "encode"
    count: int  # of its tasks
    kinds: list[str]  # of their sources
    begun: Begun | None = None  # in the first round


class Remix(Message, frozen=True):
    """One of the two passes of `remix`."""

    order: Literal["remix"] = "remix"
    count: int  # of its chores
    is_survey: bool


class Finish(Message, frozen=True):
    order: Literal["finish"] = "finish"
    result: Result = Result(complete=False)
    usage_error: str | None = None


Order = Introduce | Load | Check | Encode | Remix | Finish


@functools.cache
def _order_parser() -> TypeAdapter[Order]:
    return TypeAdapter[Order](Annotated[Order, Field(discriminator="order")])


def parse_order(data: Any) -> Order:
    return _order_parser().validate_python(data)
