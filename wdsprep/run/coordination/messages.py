"""What rank 0 tells the other ranks of `encode`, in this sequence, before they claim units.

Introduce  ->  Inventory    which cards and cores do you see?
ImportLibraries             use the time until the next order
Load                        here is your device: load the models
Check                       here are a few samples and their fp32 outputs: check and race your models
Start                       here is the plan as it was saved
"""

import base64
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from wdsprep.dataset.codecs.arrays import from_npy, to_npy
from wdsprep.jobs.ranks.messages import Message
from wdsprep.pipeline.stock import Stock
from wdsprep.run.device.tuning import Tuning


def _array_as_text(array: Any) -> str:
    return base64.b64encode(to_npy(array)).decode()


def _array_from_text(value: Any) -> Any:
    return from_npy(base64.b64decode(value)).copy() if isinstance(value, str) else value


Array = Annotated[Any, PlainValidator(_array_from_text), PlainSerializer(_array_as_text)]


class Inventory(Message, frozen=True):
    """What one rank can see of its machine."""

    host: str = ""
    cards: list[str] = []  # the UUIDs of its CUDA devices
    has_mps: bool = False
    affinity: list[int] = []  # the cores that it may run on
    cores: int = 1  # fewer than those, under a container's quota
    shared_memory: int | None = None  # free bytes, before any rank has started its workers


class Placement(Message, frozen=True):
    """One rank's share of its machine."""

    device: str
    cores: int
    ranks_on_host: int = 1
    is_first_on_host: bool = True
    shared_memory: int | None = None  # of the whole machine


class Introduce(Message, frozen=True):
    pass


class ImportLibraries(Message, frozen=True):
    pass


class Load(Message, frozen=True):
    plan: dict[str, Any]  # its outline, with the models and columns that are known so far
    is_new: bool  # so nothing in the output folder applies to it
    placements: list[Placement]
    file_digests: dict[str, str]  # of local models' files, so that a shared disk is hashed once
    stocks: list[Stock]
    deferred: list[str]  # the encoders whose models are not loaded until a batch needs them


class Check(Message, frozen=True):
    probes: list[dict[str, Array]]
    clips: dict[str, dict[str, Array]] = {}  # by encoder. One that takes clips has this one probe instead.
    references: dict[str, list[dict[str, Array]]]  # by encoder, one for each probe
    samples: int  # how many each device is likely to encode

    def of(self, encoder: str) -> list[dict[str, Array]]:
        """Its probes."""
        return [self.clips[encoder]] if encoder in self.clips else self.probes


class Start(Message, frozen=True):
    """What was settled while the other ranks loaded their models."""

    plan: dict[str, Any]  # its outline
    kinds: list[str]  # of its sources
    tuning_name: str
    tuning: Tuning
