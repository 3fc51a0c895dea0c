"""The answers of captioners, from when they are written until the dataset that holds them is complete.

A captioner has a folder, named for all that decides its texts, with a file for each unit. An answer goes by its
question's identity, so no file can put one on another sample, and none needs a lock or a fence.
"""

import contextlib
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pydantic import BaseModel

from wdsprep.dataset import layout
from wdsprep.dataset.meaning import model_meaning
from wdsprep.encoders.captioner.answers import Answer
from wdsprep.plan.plan import Plan
from wdsprep.records import Sample, Unit
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint
from wdsprep.storage.output.database import build_database, query

_SCHEMA = "CREATE TABLE rows (identity TEXT, text TEXT, fault TEXT)"
_WHOLE, _PART = ".json", ".part.json"


class Saved(BaseModel):
    """One file."""

    answers: dict[str, tuple[str, str]] = {}  # by identity: the text and the fault
    # Under a limit, what the last reading of the unit has shown:
    kept: int | None = None  # how many samples it is sure to give. None if it could not be read.
    is_all: bool = False  # and that it has no more


def _digest(value: object) -> str:
    return fingerprint(json.dumps(value, sort_keys=True, default=repr), 16)


def _all_that_decides(plan: Plan, name: str) -> object:
    views, main = plan.recipe.all_views(), plan.recipe.image
    seen = [views[view] for view in plan.recipe.captioners[name].view]
    return model_meaning(plan.models[name]), seen, main.color, main.background, plan.recipe.seed


class Store:
    """Of one captioner of a plan."""

    def __init__(self, folder: Folder, plan: Plan, name: str) -> None:
        self._folder = folder
        self._directory = f"{layout.CAPTIONS}/{name}-{_digest(_all_that_decides(plan, name))}"
        self._reading = _digest([plan.recipe.digest(), plan.join])  # what chooses a unit's samples

    def _stem(self, unit: Unit) -> str:
        return _digest([self._reading, unit.source, unit.span, unit.version.text])

    def _load(self, name: str) -> Saved:
        """A file that is damaged only costs its answers."""
        with contextlib.suppress(ValueError):
            return Saved.model_validate_json(self._folder.read(f"{self._directory}/{name}") or b"{}")
        return Saved()

    def _names(self) -> list[str]:
        return [name for name in self._folder.names(self._directory) if name.endswith(_WHOLE)]

    @property
    def is_empty(self) -> bool:
        return not self._names()

    def unfinished(self, units: Iterable[Unit]) -> list[Unit]:
        names = set(self._names())
        return [unit for unit in units if self._stem(unit) + _WHOLE not in names]

    def answers(self, unit: Unit) -> dict[str, Answer]:
        files = (self._load(self._stem(unit) + ending) for ending in (_PART, _WHOLE))
        return {identity: Answer(*answer) for file in files for identity, answer in file.answers.items()}

    def last_reading(self, unit: Unit) -> Saved:
        return self._load(self._stem(unit) + _PART)

    def _write(self, name: str, answers: Mapping[str, Answer], saved: Saved) -> None:
        saved.answers = {identity: (answer.text, str(answer.fault)) for identity, answer in answers.items()}
        self._folder.write(f"{self._directory}/{name}", saved.model_dump_json().encode())

    def save_whole(self, unit: Unit, answers: Mapping[str, Answer]) -> None:
        """No later run reads this unit for the captioner again."""
        self._write(self._stem(unit) + _WHOLE, answers, Saved())

    def save_part(
        self, unit: Unit, answers: Mapping[str, Answer], kept: int | None = None, is_all: bool = False
    ) -> None:
        self._write(self._stem(unit) + _PART, answers, Saved(kept=kept, is_all=is_all))

    def save_of_a_shard(self, digests: Sequence[str], answers: Mapping[str, Answer]) -> None:
        """Those of a shard that is about to be replaced."""
        self._write(f"shard-{_digest(digests)}{_WHOLE}", answers, Saved())

    def index_strays(self, units: Iterable[Unit]) -> str:
        """Makes an index of the answers that belong to none of these units, and gives its name. Empty if none do.

        They are those of replaced shards, and of units that have changed or are cut otherwise now.
        """
        stems = set(map(self._stem, units))
        strays = [name for name in self._names() if name.partition(".")[0] not in stems]
        if not strays:
            return ""

        def rows() -> Iterator[tuple[str, str, str]]:
            for name in strays:
                yield from ((identity, *answer) for identity, answer in self._load(name).answers.items())

        index = f"{self._directory}/{uuid.uuid4().hex}.sqlite"
        build_database(self._folder, index, _SCHEMA, rows(), ["CREATE INDEX by_identity ON rows (identity)"])
        return index


class Recall:
    """Looks answers up in a worker, which reads one unit at a time."""

    def __init__(self, folder: Folder, plan: Plan, strays: Mapping[str, str] | None = None) -> None:
        """`strays` has the indexes that `Store.index_strays` has made, by captioner."""
        names = plan.recipe.captioners.keys() - plan.kept_encoders
        self._stores = {name: Store(folder, plan, name) for name in names}
        self._strays = {name: folder.local_copy(index) for name, index in (strays or {}).items() if index}
        self._recent: dict[str, tuple[Unit, dict[str, Answer]]] = {}

    def __call__(self, captioner: str, unit: Unit, sample: Sample, key: str, inputs: str) -> Answer | None:
        identity = key + inputs
        if captioner not in self._recent or self._recent[captioner][0] is not unit:
            self._recent[captioner] = unit, self._stores[captioner].answers(unit)
        answer = self._recent[captioner][1].get(identity)
        if answer or captioner not in self._strays:
            return answer
        found = query(
            self._strays[captioner], "SELECT text, fault FROM rows WHERE identity = ? ORDER BY fault", identity
        )
        return Answer(*found[0]) if found else None


def _pin_name(plan: Plan, name: str) -> str:
    spec = plan.recipe.captioners[name]
    return f"{layout.CAPTIONS}/{_digest([spec.model, spec.revision])}.revision"


def save_pin(folder: Folder, plan: Plan, name: str) -> None:
    """The plan is saved only after the captioners' passes, and a model may get a new commit before those are over."""
    folder.write(_pin_name(plan, name), plan.pins[name].encode())


def stored_pins(folder: Folder, plan: Plan) -> dict[str, str]:
    pins = {name: folder.read(_pin_name(plan, name)) for name in plan.recipe.captioners}
    return {name: pin.decode(errors="replace") for name, pin in pins.items() if pin}
