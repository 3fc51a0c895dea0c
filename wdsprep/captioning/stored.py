"""The answers that a dataset's shards hold already, so that none of them is generated again."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence

from wdsprep.captioning.store import Store
from wdsprep.dataset.columns import FAULT, INPUTS, Column
from wdsprep.dataset.fields import generated_fields
from wdsprep.dataset.reader import Reader
from wdsprep.encoders.captioner.answers import Answer
from wdsprep.errors import SourceError, UsageError
from wdsprep.jobs.ledger import Ledger
from wdsprep.pipeline.work import Work
from wdsprep.plan.plan import Plan
from wdsprep.plan.unfinished import read_finished_units
from wdsprep.records import Sample, Unit
from wdsprep.storage import Folder


def columns_of(captioner: str, columns: Collection[str]) -> list[str]:
    """Those among `columns` that `as_answer` takes."""
    own = Column.generated(captioner), Column.note(captioner, FAULT), Column.note(captioner, INPUTS)
    return [column.name for column in own if column.name in columns]


def as_answer(key: str, members: Sequence[bytes]) -> dict[str, Answer]:
    """By its identity. Empty for a sample that was never asked about, since its picture was gone."""
    text, fault, *inputs = (member.decode() for member in members)
    return {key + "".join(inputs): Answer(text, fault)} if text or fault else {}


def _answers_in(reader: Reader, shard: int) -> dict[str, dict[str, Answer]]:
    """By captioner and by identity."""
    answers: dict[str, dict[str, Answer]] = {name: {} for name in generated_fields(reader.columns.values())}
    for name, own in answers.items():
        for key, members in reader.shard(shard).scan(columns_of(name, reader.columns)):
            own |= as_answer(key, members)
    return answers


def save_stored_answers(ledger: Ledger, stored: Plan | None, staying: Collection[int], answers: Folder) -> None:
    """Before the units that are not `staying` lose their receipts."""
    if not (stored and generated_fields(stored.columns)):
        return
    units = sorted(unit for unit in ledger.finished().difference(staying) if unit < len(stored.units))
    receipts = [x for x in ledger.receipts(units) if x and x.recipe == stored.digest]
    reader = read_finished_units(ledger.folder.location(""), stored, receipts)
    for number, shard in enumerate(reader.shards):
        found = {}
        with contextlib.suppress(OSError, SourceError, UsageError):  # it may be done again because it is damaged
            found = _answers_in(reader, number)
        for name in found.keys() & stored.recipe.captioners.keys():
            Store(answers, stored, name).save_of_a_shard(shard.digests, found[name])


def with_stored_answers(work: Work, reader: Reader, units: Collection[int]) -> Work:
    """For reading these finished units again, to compare them with what is stored."""
    if not work.captioners:
        return work
    shards = [_answers_in(reader, number) for number, shard in enumerate(reader.shards) if shard.unit in units]

    def recall(captioner: str, unit: Unit, sample: Sample, key: str, inputs: str) -> Answer | None:
        return next(filter(None, (answers[captioner].get(key + inputs) for answers in shards)), None)

    return dataclasses.replace(work, recall=recall)
